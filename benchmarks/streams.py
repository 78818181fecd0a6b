"""Live streams as they really come, and what a learner serves on them.

Each stream knows the best prediction at every moment. A learner is asked about fresh rows every so
often, and its figure is its mean loss on them over the best possible, so 1 is perfect.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl
from numpy.random import Generator

from streamsgd.compiled import Floats

_FRESH_ROWS = 500


class Served(Protocol):
    def learn_many(self, rows: pl.DataFrame, /) -> None: ...
    def predict_many(self, rows: pl.DataFrame, /) -> Floats: ...


def squared_error(noise: float, served: Floats, best: Floats) -> float:
    return float(np.mean(np.square(served - best))) + noise**2


def log_loss(served: Floats, best: Floats) -> float:
    served = np.clip(served, 1e-15, 1 - 1e-15)
    return float(-np.mean(best * np.log(served) + (1 - best) * np.log1p(-served)))


def deviance(served: Floats, counts: Floats) -> float:
    return float(2 * np.mean(counts * np.log(np.maximum(counts, 1) / served) - counts + served))


@dataclass
class Stream:
    rows: pl.DataFrame  # with the target `y`
    fresh: pl.DataFrame
    best: Callable[[int], Floats]  # for the fresh rows, after so many others
    loss: Callable[[Floats, Floats], float]  # of predictions, given the best ones
    judged_from: int
    limit: float
    is_steady: bool = True  # so that no change may be reported
    settings: dict[str, Any] = field(default_factory=dict)

    def spoiled(self, column: str, rows: slice, spoil: Callable[[Floats], Any]) -> Stream:
        values = self.rows[column].to_numpy().copy()
        values[rows] = spoil(values[rows])
        return replace(self, rows=self.rows.with_columns(pl.Series(column, values)))


class Outcome(NamedTuple):
    ratio: float
    answers: Floats  # what callers got for the stream's own rows, if that was asked


def judged(stream: Stream, model: Served, step: int = 197, asks: bool = False) -> Outcome:
    """With `asks`, each step's rows are also predicted before they are learned."""
    served = least = 0.0
    answers = np.full(stream.rows.height, np.nan)
    for start in range(0, stream.rows.height, step):
        part = stream.rows.slice(start, step)
        if asks and start:
            answers[start : start + step] = model.predict_many(part.drop("y"))
        model.learn_many(part)
        if start >= stream.judged_from:
            best = stream.best(start + part.height)
            served += stream.loss(model.predict_many(stream.fresh), best)
            least += stream.loss(best, best)
    return Outcome(served / least, answers)


def _normal(random: Generator, rows: int, width: int) -> tuple[Floats, pl.DataFrame]:
    x = random.normal(size=(rows, width))
    return x, pl.DataFrame(x, [f"x{j}" for j in range(width)], orient="row")


def steady(
    random: Generator, rows: int = 60_000, width: int = 5, gain: Callable[[Any], Any] = np.ones_like
) -> Stream:
    """A level of 30 and noise of 3. `gain` multiplies the slopes, by the row's number."""
    slopes = random.normal(size=width)
    slopes *= 5.5 / np.linalg.norm(slopes)
    (x, frame), (new, fresh) = _normal(random, rows, width), _normal(random, _FRESH_ROWS, width)
    y = 30 + x @ slopes * gain(np.arange(rows)) + random.normal(0, 3, rows)
    return Stream(
        frame.with_columns(y=y), fresh, lambda row: 30 + new @ slopes * gain(row),
        partial(squared_error, 3), 1000 * width, 1.005,
    )  # fmt: skip


def flip(random: Generator, at: int = 50_000, width: int = 5) -> Stream:
    """The slopes change sign."""
    stream = steady(random, at + 20_000, width, lambda row: np.where(row < at, 1, -1))
    return replace(stream, judged_from=at + 2000, limit=1.05, is_steady=False)


def creep(random: Generator, rows: int = 100_000, width: int = 5) -> Stream:
    """The slopes double, little by little."""
    stream = steady(random, rows, width, lambda row: 1 + row / rows)
    return replace(stream, judged_from=rows // 5, limit=1.05, is_steady=False)


def bad_feed(random: Generator, at: int = 50_000, bad: int = 600, times: float = 60) -> Stream:
    """For a while the target comes in another unit."""
    stream = steady(random, at + 30_000).spoiled("y", slice(at, at + bad), lambda y: y * times)
    return replace(stream, judged_from=at + bad + 5000, limit=1.05, is_steady=False)


def many_categories(random: Generator, rows: int = 60_000, shops: int = 2000) -> Stream:
    effects = 30 + random.normal(0, 5, shops)

    def drawn(count: int) -> tuple[pl.DataFrame, Floats]:
        shop, x = random.integers(shops, size=count), random.normal(size=count)
        return pl.DataFrame({"shop": [f"shop {k}" for k in shop], "x": x}), effects[shop] + 2 * x

    (frame, mean), (fresh, best) = drawn(rows), drawn(2000)
    frame = frame.with_columns(y=mean + random.normal(size=rows))
    return Stream(frame, fresh, lambda row: best, partial(squared_error, 1), 25 * shops, 1.08)


def bad_feed_wide(random: Generator, bad: int = 600, shops: int = 2000) -> Stream:
    """Most of the shops come only once in a while, so nothing can be learned again soon."""
    stream, at = many_categories(random, 50 * shops, shops), 35 * shops
    stream = stream.spoiled("y", slice(at, at + bad), lambda y: y * 60)
    return replace(stream, judged_from=at + 10_000, limit=1.5, is_steady=False)


def absurd(column: str, random: Generator, at: int = 20_000) -> Stream:
    stream = replace(steady(random, 3 * at), judged_from=max(at, 5000))
    return stream.spoiled(column, slice(at, None, at), lambda _: (1e12, -99_999))


def heavy_tail(random: Generator, rows: int = 100_000, spread: float = 1.5) -> Stream:
    """Large targets that are real, as revenue has, and so must count toward the mean."""
    x, new = random.random(rows), random.random(_FRESH_ROWS)
    y = (1 + 2 * x) * random.lognormal(-(spread**2) / 2, spread, rows)
    frames = pl.DataFrame({"x": x, "y": y}), pl.DataFrame({"x": new})
    return Stream(*frames, lambda row: 1 + 2 * new, partial(squared_error, 0.3), 30_000, 1.1)


def skewed_counts(random: Generator, rows: int = 30_000) -> Stream:
    """No log-linear model fits these exactly, so the last one is compared with the batch fit."""
    from statsmodels.api import GLM, families

    spend, z = random.lognormal(size=rows), random.normal(size=rows)
    y = random.poisson(200 * spend**0.8 * np.exp(z / 2)).astype(float)
    best = GLM(y, np.column_stack((np.ones(rows), spend, z)), families.Poisson()).fit().mu
    frame = pl.DataFrame({"spend": spend, "z": z, "y": y})
    return Stream(
        frame, frame.drop("y"), lambda row: best, lambda served, _: deviance(served, y),
        rows - 200, 1.5, settings={"loss": "poisson"},
    )  # fmt: skip


def batched_labels(random: Generator, every: int, width: int = 1, mixed: float = 0.0) -> Stream:
    """1% of rows are positive, and those are confirmed together, as chargebacks are.

    A batch is `mixed` into that share of the rows that follow it.
    """
    rows, slopes = 120_000, np.full(width, width**-0.5)
    (x, frame), (new, fresh) = _normal(random, rows, width), _normal(random, _FRESH_ROWS, width)
    y, place = random.logistic(size=rows) < x @ slopes - 5.1, np.arange(rows)
    confirmed = (place // every + 1 + mixed * random.random(rows)) * every - 0.5
    frame = frame.with_columns(y=y * 1.0)[np.where(y, confirmed, place).argsort(kind="stable")]
    best, limit = 1 / (1 + np.exp(5.1 - new @ slopes)), 1.03 if every < 10_000 else 1.1
    settings = {"loss": "logistic"}
    return Stream(frame, fresh, lambda row: best, log_loss, rows // 2, limit, not mixed, settings)


STREAMS: dict[str, Callable[..., Stream]] = {
    "steady": steady,
    "flip": flip,
    "creep": creep,
    "bad feed": bad_feed,
    "bad feed, 2,000 shops": bad_feed_wide,
    "absurd targets": partial(absurd, "y"),
    "absurd features": partial(absurd, "x0"),
    "heavy tail": heavy_tail,
    "skewed counts": skewed_counts,
    "2,000 shops": many_categories,
    **{f"labels every {n:,}": partial(batched_labels, every=n) for n in (500, 2000, 20_000)},
}
