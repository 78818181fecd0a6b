"""How near each learner comes to the best fit, at its defaults.

python -m benchmarks.quality DATA_DIR
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamsgd.compiled import Floats
from streamsgd.engine.settings import Settings
from streamsgd.model.report import Report, report_of
from streamsgd.services.fit import Fitting
from streamsgd.sources import Source, read
from streamsgd_producer.dataset import Dataset, Schedule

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
    def of(cls, frame: pl.DataFrame, report: Report) -> "Design":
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
        model = LogisticRegression(C=100, solver="newton-cholesky", tol=1e-10).fit(x, self.y)
        return self.loss(model.decision_function(x))


# Each peer makes one pass. It returns every row's score from before the row was learned, or else
# from the final model.


def river_scores(design: Design, before_learning: bool) -> Floats:
    from river import linear_model, preprocessing

    is_logistic = design.is_logistic
    learner = linear_model.LogisticRegression if is_logistic else linear_model.LinearRegression
    model: Any = preprocessing.StandardScaler() | learner()
    rows = [dict(enumerate(row)) for row in design.x.tolist()]

    def score(row: dict[int, float]) -> float:
        if not is_logistic:
            return float(model.predict_one(row))
        chance = np.clip(model.predict_proba_one(row)[True], 1e-15, 1 - 1e-15)
        return float(np.log(chance / (1 - chance)))

    early = []
    for row, y in zip(rows, design.y.tolist(), strict=True):
        early.append(score(row) if before_learning else 0.0)
        model.learn_one(row, bool(y) if is_logistic else y)
    return np.array(early if before_learning else [score(row) for row in rows])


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


def wabbit_scores(design: Design, before_learning: bool) -> Floats:
    # It normalises each feature's size but does not centre it, so it too is given a scaler.
    x = np.where(np.isin(design.x, (0, 1)).all(axis=0), design.x, design.standardised)
    labels = 2 * design.y - 1 if design.is_logistic else design.y
    lines = [
        f"{label} | " + " ".join(f"f{j}:{value:.7g}" for j, value in enumerate(row) if value)
        for label, row in zip(labels.tolist(), x.tolist(), strict=True)
    ]
    early, final = wabbit(lines, [] if before_learning else lines, design.is_logistic)
    return early if before_learning else final


def sklearn_scores(design: Design, before_learning: bool) -> Floats:
    from sklearn.linear_model import SGDClassifier, SGDRegressor

    x, y = design.standardised, design.y
    if not design.is_logistic:
        return np.array(SGDRegressor(shuffle=False).partial_fit(x, y).predict(x))
    model = SGDClassifier(loss="log_loss", shuffle=False)
    if not before_learning:
        return np.array(model.partial_fit(x, y, classes=[0, 1]).decision_function(x))
    early = np.zeros(len(y))
    for i in range(len(y)):
        early[i] = x[i] @ model.coef_[0] + model.intercept_[0] if i else 0.0
        model.partial_fit(x[i : i + 1], y[i : i + 1], classes=[0, 1])
    return early


PEERS: dict[str, Callable[[Design, bool], Floats]] = {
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
        scores += [peer(design, False) for peer in PEERS.values()]
        optimum = design.optimum()
        cells = [above(design.loss(each), optimum) for each in scores]
        yield [name, f"{cells[0]} ({final.verdict}, {final.epochs} epochs)", *cells[1:]]


def changing_rows_of(directory: Path) -> Iterator[list[str]]:
    frame = table(directory / "elec.csv")
    report = fitted(frame, "class", Schedule(epochs=1, shuffle="never"))
    yield ["Learner", "Log loss", "Accuracy"]
    yield ["---"] * 3
    yield ["streamsgd", f"{report.scores['log_loss']:.3f}", f"{report.scores['accuracy']:.1%}"]
    design = Design.of(frame, report)
    for name, peer in PEERS.items():
        scores = peer(design, True)
        yield [name, f"{design.loss(scores):.3f}", f"{np.mean((scores > 0) == design.y):.1%}"]


def main(directory: Path) -> None:
    warnings.simplefilter("ignore", RuntimeWarning)  # a peer that diverges overflows
    for title, rows in (
        ("Loss above the batch optimum, in percent", rows_of(directory)),
        ("elec.csv in file order, scored before learning", changing_rows_of(directory)),
    ):
        print(f"\n{title}\n")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
