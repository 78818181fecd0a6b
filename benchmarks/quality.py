"""How near each learner comes to the best fit, at its defaults.

python -m benchmarks.quality DATA_DIR
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks.streams import STREAMS, Stream, judged, log_loss
from streamsgd import Model
from streamsgd.compiled import Floats
from streamsgd.engine.settings import Settings
from streamsgd.model.report import Report, report_of
from streamsgd.services.fit import Fitting
from streamsgd.sources import Source, read
from streamsgd_producer.dataset import Dataset, Schedule

_SEEDS, _RIVERS_SEEDS = 10, 3
TARGETS = {
    "SOCR-HeightWeight.csv": "Weight",
    "winequality-white.csv": "quality",
    "housing.csv": "median_house_value",
    "diamonds.csv": "price",
    "insurance.csv": "charges",
    "abalone.data": "c9",
    "auto-mpg.data": "c1",
    "adult.data": "c15",
    "elec.csv": "class",
}


def table(path: Path) -> pl.DataFrame:
    return pl.concat(read(Source(str(path))), how="diagonal_relaxed")


def fitted(frame: pl.DataFrame, target: str, schedule: Schedule) -> Report:
    with Dataset([frame]) as dataset:
        *_, model = Fitting(dataset, Settings(target=target), schedule)
    return report_of(model)


class Design(NamedTuple):
    """A table as a batch fit takes it, with a column for each of a report's coefficients."""

    x: Floats
    y: Floats
    is_logistic: bool

    @classmethod
    def of(cls, frame: pl.DataFrame, report: Report) -> Design:
        def column(name: str) -> pl.Series:
            if name in frame:
                numbers = frame[name].cast(pl.Float64, strict=False).fill_nan(None)
                return numbers.fill_null(numbers.mean())
            source, label = name.split("=", 1)
            return frame[source].cast(pl.String).fill_null("(missing)") == label

        x = np.column_stack([column(name).to_numpy() for name in report.coefficients])
        y = frame[report.target]
        if report.labels:
            y = y == (report.labels[1] if y.dtype == pl.String else float(report.labels[1]))
        return cls(x.astype(float), y.to_numpy().astype(float), report.loss == "logistic")

    @property
    def standardised(self) -> Floats:
        spread = self.x.std(axis=0, ddof=1)
        return (self.x - self.x.mean(axis=0)) / np.where(spread > 0, spread, 1)

    def scores(self, report: Report) -> Floats:
        return report.intercept + self.x @ np.array(list(report.coefficients.values()))

    def loss(self, scores: Floats) -> float:
        if self.is_logistic:
            return float(np.mean(np.logaddexp(0, scores) - self.y * scores))
        return float(np.mean(np.square(scores - self.y)) / 2)

    def optimum(self) -> float:
        """The batch fit's loss. Logistic has streamsgd's ridge, with indicators unscaled."""
        from sklearn.linear_model import LinearRegression, LogisticRegression

        x = np.where(np.isin(self.x, (0, 1)).all(axis=0), self.x, self.standardised)
        if not self.is_logistic:
            return self.loss(LinearRegression(tol=1e-14).fit(x, self.y).predict(x))
        model = LogisticRegression(alpha=0.01, solver="newton-cholesky", tol=1e-10).fit(x, self.y)
        return self.loss(model.decision_function(x))


# Each peer makes one pass, and returns every row's score by the final model.


def river_scores(design: Design) -> Floats:
    frame = pl.DataFrame(design.x, orient="row")
    model = River("logistic" if design.is_logistic else "squared")
    model.learn_many(frame.with_columns(y=design.y))
    if not design.is_logistic:
        return model.predict_many(frame)
    chances = np.clip(model.predict_many(frame), 1e-15, 1 - 1e-15)
    return np.log(chances / (1 - chances))


def wabbit(lines: list[str], held_out: list[str], is_logistic: bool) -> tuple[Floats, Floats]:
    """Vowpal Wabbit's scores for the lines, before learning each, and then for the held out."""
    from vowpalwabbit import Workspace

    model = Workspace("--quiet" + " --loss_function logistic" * is_logistic)
    early = []
    for line in lines:
        example = model.parse(line)
        model.learn(example)
        early.append(example.get_simplelabel_prediction())
        model.finish_example(example)
    return np.array(early), np.array([model.predict(line[line.index("|") :]) for line in held_out])


def wabbit_scores(design: Design) -> Floats:
    # It normalises each feature's size but does not centre it, so it too is given a scaler.
    x = np.where(np.isin(design.x, (0, 1)).all(axis=0), design.x, design.standardised)
    labels = 2 * design.y - 1 if design.is_logistic else design.y
    lines = [
        f"{label} | " + " ".join(f"f{j}:{value:.7g}" for j, value in enumerate(row) if value)
        for label, row in zip(labels.tolist(), x.tolist(), strict=True)
    ]
    return wabbit(lines, lines, design.is_logistic)[1]


def sklearn_scores(design: Design) -> Floats:
    from sklearn.linear_model import SGDClassifier, SGDRegressor

    x, y = design.standardised, design.y
    if not design.is_logistic:
        return np.array(SGDRegressor(shuffle=False).partial_fit(x, y).predict(x))
    model = SGDClassifier(loss="log_loss", shuffle=False)
    return np.array(model.partial_fit(x, y, classes=[0, 1]).decision_function(x))


PEERS: dict[str, Callable[[Design], Floats]] = {
    "River": river_scores,
    "Vowpal Wabbit": wabbit_scores,
    "scikit-learn": sklearn_scores,
}


def above(loss: float, optimum: float) -> str:
    percent = 100 * (loss / optimum - 1)
    if not percent < 1e6:
        return "diverged"
    return "< 0.001" if percent < 0.001 else f"{percent:,.0f}" if percent > 99 else f"{percent:.2g}"


def rows_of(directory: Path) -> Iterator[list[str]]:
    yield ["Data", "streamsgd, to its verdict", "streamsgd, one pass", *PEERS]
    yield ["---"] * (3 + len(PEERS))
    for name, target in TARGETS.items():
        frame = table(directory / name).sample(fraction=1, shuffle=True, seed=0)
        final, first = fitted(frame, target, Schedule()), fitted(frame, target, Schedule(epochs=1))
        design = Design.of(frame, final)
        scores = [design.scores(final), design.scores(first)]
        scores += [peer(design) for peer in PEERS.values()]
        optimum = design.optimum()
        cells = [above(design.loss(each), optimum) for each in scores]
        yield [name, f"{cells[0]} ({final.verdict}, {final.epochs} epochs)", *cells[1:]]


class River:
    """Its linear model behind its scaler, with categories as indicators."""

    def __init__(self, loss: str = "squared") -> None:
        from river import linear_model, optim, preprocessing

        self._is_logistic, self._scaler = loss == "logistic", preprocessing.StandardScaler()
        self._model: Any = {
            "squared": linear_model.LinearRegression,
            "logistic": linear_model.LogisticRegression,
            "poisson": lambda: linear_model.LinearRegression(loss=optim.losses.Poisson()),
        }[loss]()

    def _features(self, row: dict[str, Any], learns: bool) -> dict[str, float]:
        numbers = {name: value for name, value in row.items() if not isinstance(value, str)}
        if learns:
            self._scaler.learn_one(numbers)
        labels = {value: 1.0 for value in row.values() if isinstance(value, str)}
        return self._scaler.transform_one(numbers) | labels

    def learn_one(self, x: dict[str, Any], y: float) -> None:
        self._model.learn_one(self._features(x, True), bool(y) if self._is_logistic else y)

    def predict_one(self, x: dict[str, Any]) -> float:
        features = self._features(x, False)
        if self._is_logistic:
            return self._model.predict_proba_one(features)[True]
        return self._model.predict_one(features)

    def learn_many(self, rows: pl.DataFrame) -> None:
        for x, y in zip(rows.drop("y").iter_rows(named=True), rows["y"], strict=True):
            self.learn_one(x, y)

    def predict_many(self, rows: pl.DataFrame) -> Floats:
        return np.array([self.predict_one(x) for x in rows.iter_rows(named=True)])


def _rivers_ratio(stream: Stream) -> float:
    try:
        return judged(stream, River(**stream.settings)).ratio
    except OverflowError:
        return np.inf


def stream_rows() -> Iterator[list[str]]:
    yield ["Stream", "Limit", "streamsgd, median", "worst", "Changes", "River, median"]
    yield ["---"] * 6
    for name, make in STREAMS.items():
        ours, changes, theirs = [], [], []
        for seed in range(_SEEDS):
            stream = make(np.random.default_rng(seed))
            ours.append(judged(stream, model := Model(**stream.settings)).ratio)
            changes.append(model.report().changes)
            if seed < _RIVERS_SEEDS:
                theirs.append(_rivers_ratio(stream))
        ratios = (
            f"{x:.4g}" if x < 1e6 else "diverged"
            for x in (np.median(ours), max(ours), np.median(theirs))
        )
        median, worst, river = ratios
        counts = " to ".join(map(str, sorted({min(changes), max(changes)})))
        yield [name, f"{stream.limit:g}", median, worst, counts, river]


def ahead(frame: pl.DataFrame, model: Model | River, rows: int = 48) -> Floats:
    """Each row's prediction, by a model that has yet to learn the `rows` before it."""
    chances, features, y = np.full(frame.height, 0.5), frame.drop("y").to_dicts(), frame["y"]
    for row in range(frame.height - rows - 1):
        model.learn_one(features[row], y[row])
        chances[row + rows + 1] = model.predict_one(features[row + rows + 1])
    return chances


def electricity(directory: Path) -> pl.DataFrame:
    frame = table(directory / "elec.csv")
    return frame.drop("class").with_columns(y=1.0 * (frame["class"].rank("dense") == 2))


def changing_rows_of(directory: Path) -> Iterator[list[str]]:
    frame = electricity(directory)
    y = frame["y"].to_numpy()
    yield ["Learner", "Log loss", "Accuracy"]
    yield ["---"] * 3
    for name, model in (("streamsgd", Model(loss="logistic")), ("River", River("logistic"))):
        chances = ahead(frame, model)
        yield [name, f"{log_loss(chances, y):.3f}", f"{np.mean((chances > 0.5) == y):.1%}"]


def main(directory: Path) -> None:
    logging.disable(logging.WARNING)  # of the rows that streams spoil on purpose
    warnings.simplefilter("ignore", RuntimeWarning)  # a peer that diverges overflows
    for title, rows in (
        ("Loss above the batch optimum, in percent", rows_of(directory)),
        ("What is served on live streams, over the best possible", stream_rows()),
        ("elec.csv in file order, scored 48 rows ahead", changing_rows_of(directory)),
    ):
        print(f"\n{title}\n")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
