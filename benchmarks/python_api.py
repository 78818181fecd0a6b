"""The Python API beside River's and scikit-learn's, on the same rows, with plain SGD."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from river import linear_model, optim, preprocessing
from sklearn.linear_model import SGDRegressor
from sklearn.preprocessing import StandardScaler

from streamsgd import Model
from streamsgd.sklearn import Regressor

WIDTHS = (1, 20, 100)
ALPHA = 0.001
RIVER = "River with its scaler"

Race = tuple[str, str, int, Callable[[], object], Callable[[], object]]
Rows = list[tuple[dict[str, float], float]]


def measure(repeats: int) -> list[tuple[str, str, list[float], list[float]]]:
    """Each case and its peer, with our rows a second in each repeat, and the peer's."""
    results = []
    for width in WIDTHS:
        for case, peer, rows, ours, theirs in (*_batches(width), *_single_rows(width)):
            ours(), theirs()  # compiles, and takes a new model past its first rows
            rates = [(rows / _seconds(ours), rows / _seconds(theirs)) for _ in range(repeats)]
            features = f"{width} feature{'s' * (width > 1)}"
            results.append((f"{case}, {features}", peer, *map(list, zip(*rates, strict=True))))
    return results


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def _data(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Standardised already, or SGDRegressor could not do without a scaler."""
    rng = np.random.default_rng(width)
    X = rng.normal(size=(rows, width))
    return X, X @ rng.normal(size=width) + rng.normal(size=rows)


def _batches(width: int) -> Iterator[Race]:
    for size, count in ((100, 100), (10_000, 10)):
        X, y = _data(size * count, width)
        batches = list(zip(np.split(X, count), np.split(y, count), strict=True))
        for peer, scaler in (
            ("SGDRegressor", None),
            ("SGDRegressor with its scaler", StandardScaler()),
        ):
            theirs = SGDRegressor(penalty=None, learning_rate="constant", eta0=ALPHA, shuffle=False)
            yield (
                f"partial_fit of {size:,} rows",
                peer,
                len(y),
                partial(_fit_batches, Regressor(alpha=ALPHA), None, batches),
                partial(_fit_batches, theirs, scaler, batches),
            )


def _fit_batches(estimator: Any, scaler: Any, batches: list[Any]) -> None:
    for X, y in batches:
        estimator.partial_fit(scaler.partial_fit(X).transform(X) if scaler else X, y)


def _single_rows(width: int) -> Iterator[Race]:
    X, y = _data(200_000 // (width + 10) + 1000, width)
    names = [f"x{j}" for j in range(width)]
    rows = list(
        zip([dict(zip(names, x, strict=True)) for x in X.tolist()], y.tolist(), strict=True)
    )
    ours = Model(alpha=ALPHA)
    river = preprocessing.StandardScaler() | linear_model.LinearRegression(optim.SGD(ALPHA / 2))
    for case, model, loop in (
        ("learn_one", ours, _learn),
        ("predict_one", ours, _predict),
        ("predict_one then learn_one", ours, _predict_then_learn),
        ("predict_one then learn_one, default optimizer", Model(), _predict_then_learn),
    ):
        yield case, RIVER, len(rows), partial(loop, model, rows), partial(loop, river, rows)


def _learn(model: Any, rows: Rows) -> None:
    for x, y in rows:
        model.learn_one(x, y)
    model.predict_one(rows[0][0])  # so that rows which are still queued are paid for


def _predict(model: Any, rows: Rows) -> None:
    for x, _ in rows:
        model.predict_one(x)


def _predict_then_learn(model: Any, rows: Rows) -> None:
    for x, y in rows:
        model.predict_one(x)
        model.learn_one(x, y)


if __name__ == "__main__":
    for case, peer, ours, theirs in measure(repeats=3):
        own, other = np.median(ours), np.median(theirs)
        print(f"{case:62} {own:>12,.0f} rows/s {own / other:5.1f}x {peer}")
