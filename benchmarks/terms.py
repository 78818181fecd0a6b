"""The error of `--terms auto` on held-out rows, beside other learners at their defaults.

python -m benchmarks.terms DATA_DIR [LEARNER ...]
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks.deliveries import by_hand
from benchmarks.quality import TARGETS, table
from benchmarks.streams import log_loss
from streamsgd import Model
from streamsgd.compiled import Floats
from streamsgd.model.export import export_of
from streamsgd.model.published import Published
from streamsgd_producer.demo import deliveries
from tests.support.streams import Topic, fitting

TABLES = [
    "housing.csv", "diamonds.csv", "insurance.csv", "abalone.data", "winequality-white.csv",
    "adult.data",
]  # fmt: skip
TARGET = "target"
_PARTITIONS, _MESSAGES_AT_ONCE = 3, 5000
_EVENTS, _LATER_EVENTS = 100_000, 20_000


class Split(NamedTuple):
    learned: pl.DataFrame
    held_out: pl.DataFrame
    has_classes: bool = False

    @classmethod
    def of(cls, path: Path) -> Split:
        """A random fifth is held out."""
        frame = (
            table(path)
            .rename({TARGETS[path.name]: TARGET})
            .sample(fraction=1, shuffle=True, seed=0)
        )
        if has_classes := frame[TARGET].dtype == pl.String:
            frame = frame.with_columns(pl.col(TARGET).rank("dense").cast(pl.Int64) - 1)
        return cls(frame[frame.height // 5 :], frame[: frame.height // 5], has_classes)

    def error(self, predictions: Floats) -> float:
        y = self.held_out[TARGET].to_numpy()
        return (
            log_loss(predictions, y)
            if self.has_classes
            else float(np.mean((predictions - y) ** 2) ** 0.5)
        )

    def standardised(self) -> Split:
        """With a missing number at the mean, and categories as indicators."""
        numbers = [c for c in self.learned.drop(TARGET) if c.dtype.is_numeric()]
        scaled = [((pl.col(c.name) - c.mean()) / c.std()).fill_null(0) for c in numbers]
        frame = pl.concat(self[:2]).with_columns(scaled).to_dummies(pl.selectors.string())
        return Split(frame[: self.learned.height], frame[self.learned.height :], self.has_classes)


# Each learner returns its predictions for the held-out rows.


def _served(model: Published, split: Split) -> Floats:
    return Model.of(export_of(model)).predict_many(split.held_out.drop(TARGET), impute=True)


def as_a_file(split: Split, terms: str | None) -> Floats:
    with TemporaryDirectory() as folder:
        split.learned.write_parquet(path := Path(folder, "learned.parquet"))
        return _served(fitting(table(path), TARGET, terms=terms)[0], split)


def live(split: Split) -> Floats:
    topic = Topic(TARGET, _PARTITIONS, terms="auto")
    for rows in split.learned.iter_slices(_MESSAGES_AT_ONCE):
        topic.send(rows.to_dicts())
    return _served(Published(partition.state for partition in topic.partitions), split)


def wabbit_with_pairs(split: Split) -> Floats:
    from vowpalwabbit import Workspace

    def line(row: dict[str, Any]) -> str:
        return "|x " + " ".join(f"f{j}:{x:.7g}" for j, x in enumerate(row.values()) if x)

    learned, held_out, has_classes = split.standardised()
    model = Workspace("--quiet -q xx" + " --loss_function logistic --link logistic" * has_classes)
    centre, scale = (0.5, 0.5) if has_classes else (learned[TARGET].mean(), learned[TARGET].std())
    for row in learned.iter_rows(named=True):
        model.learn(f"{(row.pop(TARGET) - centre) / scale} {line(row)}")
    scores = np.array(
        [model.predict(line(row)) for row in held_out.drop(TARGET).iter_rows(named=True)]
    )
    return scores if has_classes else centre + scale * scores


def rivers_forest(split: Split) -> Floats:
    from river import forest

    learned, held_out, has_classes = split.standardised()
    kind = forest.ARFClassifier if has_classes else forest.ARFRegressor
    model = kind(seed=0)
    for row in learned.iter_rows(named=True):
        y = row.pop(TARGET)
        model.learn_one(row, y)
    rows = held_out.drop(TARGET).iter_rows(named=True)
    if has_classes:
        return np.array([model.predict_proba_one(row)[1] for row in rows])
    return np.array([model.predict_one(row) for row in rows])


def boosted_trees(split: Split) -> Floats:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    frame = pl.concat(split[:2]).drop(TARGET)
    x = frame.with_columns(pl.col(pl.String).rank("dense")).cast(pl.Float64).to_numpy()
    kind = HistGradientBoostingClassifier if split.has_classes else HistGradientBoostingRegressor
    model = kind(categorical_features=[c.dtype == pl.String for c in frame], random_state=0)
    learned, held_out = np.split(x, [split.learned.height])
    model.fit(learned, split.learned[TARGET].to_numpy())
    return model.predict_proba(held_out)[:, 1] if split.has_classes else model.predict(held_out)


OURS: dict[str, Callable[[Split], Floats]] = {
    "linear": partial(as_a_file, terms=None),
    "file": partial(as_a_file, terms="auto"),
    "live": live,
}
LEARNERS = OURS | {"wabbit": wabbit_with_pairs, "forest": rivers_forest, "trees": boosted_trees}
_TITLES = {
    "linear": "streamsgd, linear",
    "file": "`--terms auto`, as a file",
    "live": f"`--terms auto`, one live pass over {_PARTITIONS} partitions",
    "wabbit": "Vowpal Wabbit, all pairs",
    "forest": "River's forest",
    "trees": "boosted trees, in batch",
}


def _shown(error: float) -> str:
    return f"{error:,.0f}" if error >= 1000 else f"{error:#.4g}"


def rows_of(directory: Path, names: Sequence[str]) -> Iterator[list[str]]:
    yield ["Data", *map(_TITLES.__getitem__, names)]
    yield ["---"] + ["--:"] * len(names)
    errors = []
    for file in TABLES:
        split = Split.of(directory / file)
        errors.append([split.error(LEARNERS[name](split)) for name in names])
        yield [file, *map(_shown, errors[-1])]
    means = np.exp(np.log(errors).mean(axis=0))
    yield ["geometric mean, over the last column's", *(f"{x:.3f}" for x in means / means[-1])]

    events = deliveries(_EVENTS + _LATER_EVENTS)
    frames = (f.rename({"minutes": TARGET}) for f in (events, by_hand(events, _EVENTS)))
    raw, made = (Split(frame[:_EVENTS], frame[_EVENTS:]) for frame in frames)
    errors = [raw.error(LEARNERS[name](raw if name in OURS else made)) for name in names]
    yield ["delivery events: raw for streamsgd, made by hand for the others", *map(_shown, errors)]


if __name__ == "__main__":
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(LEARNERS):
        sys.exit(f"{__doc__}\nA learner is one of: {', '.join(LEARNERS)}")
    logging.disable(logging.WARNING)
    print("RMSE on held-out rows, or log loss for adult.data\n")
    for row in rows_of(Path(sys.argv[1]), sys.argv[2:] or list(LEARNERS)):
        print(f"| {' | '.join(row)} |", flush=True)
