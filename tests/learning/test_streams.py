"""What is served on live streams is right, and the report says what callers got."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pytest import approx

from benchmarks import streams
from benchmarks.streams import STREAMS, judged
from streamsgd import Model
from streamsgd.formats.table import Table
from streamsgd.model.export import export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from tests.support.streams import Topic

pytestmark = pytest.mark.slow

VARIANTS = {
    "steady": {"width": 30, "rows": 50_000},
    "flip": {"at": 9000, "width": 12},
    "creep": {"rows": 150_000, "width": 2},
    "bad feed": {"at": 20_000, "bad": 150, "times": 1 / 60},
    "bad feed, 2,000 shops": {"bad": 2000, "shops": 1000},
    "absurd targets": {"at": 3000},
    "absurd features": {"at": 3000},
    "heavy tail": {"spread": 1.0},
    "skewed counts": {"rows": 10_000},
    "2,000 shops": {"shops": 700, "rows": 25_000},
    "labels every 2,000": {"width": 4, "mixed": 0.02},
    "labels every 20,000": {"width": 6},
}
CASES = [pytest.param(name, {}, id=name) for name in STREAMS] + [
    pytest.param(name, shape, id=f"{name} {shape}") for name, shape in VARIANTS.items()
]


class Partitioned:
    """Rows go to partitions at random, and predictions come from the merged model."""

    def __init__(self, partitions, **settings):
        self._topic, self._random = (
            Topic(partitions=partitions, **settings),
            np.random.default_rng(0),
        )
        self.report = self._topic.report

    def learn_many(self, rows):
        self._topic.send(rows, self._random.integers(len(self._topic.partitions), size=len(rows)))

    def predict_many(self, rows):
        model = Published(partition.state for partition in self._topic.partitions)
        return Predictor(export_of(model, with_state=False)).predict_table(Table.of(rows)).values


@pytest.mark.parametrize("partitions", [1, 12])
@pytest.mark.parametrize(("name", "shape"), CASES)
def test_what_is_served_is_within_the_limit(name, shape, partitions):
    stream = STREAMS[name](np.random.default_rng(0), **shape)
    if partitions == 1:
        model, step = Model(**stream.settings), 197
    else:
        model, step = (
            Partitioned(partitions, **stream.settings),
            min(stream.rows.height - stream.judged_from, 1970),
        )
    assert judged(stream, model, step).ratio <= stream.limit
    assert not (stream.is_steady and model.report().changes)


@pytest.mark.parametrize("name", STREAMS)
def test_the_reported_score_is_the_one_that_callers_got(name):
    stream = STREAMS[name](np.random.default_rng(1))
    assert_callers_got_what_is_reported(stream, Model(**stream.settings))


@pytest.mark.parametrize(("partitions", "lag"), [(1, 31), (1, 997), (12, 997)])
@pytest.mark.parametrize(("bad", "times"), [(300, 10), (700, 60)])
def test_a_bad_feed_costs_callers_the_same_at_any_lag(bad, times, partitions, lag):
    stream = streams.bad_feed(np.random.default_rng(0), 9000, bad, times)
    stream = replace(stream, rows=stream.rows.head(12_000), judged_from=11_000)
    assert_callers_got_what_is_reported(
        stream, Model() if partitions == 1 else Partitioned(partitions), lag
    )


def assert_callers_got_what_is_reported(stream, model, lag=197):
    y, answers = stream.rows["y"].to_numpy(), judged(stream, model, lag, asks=True).answers
    is_sane = stream.rows.select(pl.max_horizontal(pl.col(pl.Float64).abs()) < 9e4).to_series()
    asked = np.flatnonzero(is_sane.to_numpy() & ~np.isnan(answers))
    report = model.report()
    for scores, rows in ((report.scores, asked), (report.recent_scores, asked[-10_000:])):
        if "log_loss" in scores:
            assert scores["log_loss"] == approx(streams.log_loss(answers[rows], y[rows]), rel=0.1)
        else:
            assert scores["rmse"] == approx(np.sqrt(np.mean((answers - y)[rows] ** 2)), rel=0.1)


def test_batches_of_labels_among_other_rows_are_soon_taken_for_swings():
    stream = streams.batched_labels(np.random.default_rng(0), every=20_000, mixed=0.005)
    assert judged(stream, Model(**stream.settings)).ratio <= 1.01


@pytest.mark.parametrize(
    ("shops", "loss"), [(150, "squared"), (400, "squared"), (400, "logistic"), (150, "poisson")]
)
def test_scores_on_many_partitions_are_those_of_the_merge(shops, loss):
    """One partition that has had all the rows stands for the merge."""
    random, rows = np.random.default_rng(0), 15_000
    shop, x = random.integers(shops, size=rows), random.normal(size=rows)
    score = random.normal(size=shops)[shop] + x / 4
    y = {
        "squared": 5 * score + random.normal(size=rows),
        "logistic": random.logistic(size=rows) < 2 * score,
        "poisson": random.poisson(np.exp(3 + score / 2)),
    }[loss]
    frame = pl.DataFrame({"shop": [f"shop {k}" for k in shop], "x": x, "y": y * 1.0})
    one, many = (Topic(partitions=n, loss=loss).send(frame).report() for n in (1, 12))
    name = {"squared": "rmse", "logistic": "log_loss", "poisson": "deviance"}[loss]
    assert many.recent_scores[name] == approx(one.recent_scores[name], rel=0.05)
    assert many.scores[name] == approx(one.scores[name], rel=0.1)


def test_what_a_merge_spares_callers_does_not_hide_a_bad_feed():
    stream = streams.many_categories(np.random.default_rng(0), 20_000, 300)
    rows = stream.spoiled("y", slice(18_000, 18_300), lambda y: y * 5).rows
    one, many = (Topic(partitions=n).send(rows).report() for n in (1, 12))
    assert many.recent_scores["rmse"] == approx(one.recent_scores["rmse"], rel=0.1)
