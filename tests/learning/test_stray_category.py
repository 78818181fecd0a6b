"""A category with a handful of rows is no baseline, and is no drift."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

from streamsgd.model.export import export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from tests.support.streams import Topic, fit, generated, line

STRAY = {"x": 0.0, "zone": "?!", "y": 9.0}


def zoned(rows: int, zones: int, seed: int = 0) -> pl.DataFrame:
    zone = np.random.default_rng(seed + 100).integers(zones, size=rows)
    names = [f"z{number:03}" for number in zone]
    return line(rows, seed=seed).with_columns(pl.col("y") + zone % 5, zone=pl.Series(names))


@pytest.mark.parametrize(("zones", "partitions", "strays"), [(3, 1, 1), (3, 4, 5), (60, 1, 2)])
def test_the_report_stays_as_it_would_have_been(zones, partitions, strays):
    clean, topic = (Topic(partitions=partitions, epoch_size=4000 // partitions) for _ in "ab")
    before = topic.send(zoned(120_000, zones)).report()
    after = topic.send([STRAY] * strays).report()
    assert (before.verdict, after.verdict) == ("converged", "converged")
    assert after.coefficients.pop("zone=?!") == approx(8, abs=0.2)
    assert after.coefficients == approx(before.coefficients, abs=1e-6)
    assert after.intercept == approx(before.intercept, abs=1e-6)

    clean.send(zoned(120_000, zones)).send(zoned(strays, zones, seed=2))
    without, later = (t.send(zoned(4000, zones, seed=1)).report() for t in (clean, topic))
    assert (later.verdict, later.drift) == ("converged", approx(without.drift, rel=0.3))


@pytest.mark.parametrize("options", [{"optimizer": "adaptive"}, {"alpha": 0.001}], ids=str)
def test_no_optimizer_s_verdict_notices(options):
    frame, topic = generated("squared", 130_000), Topic(**options)
    topic.send(frame[:120_000]).send(frame[:1].with_columns(pl.col("y") + 5, zone=pl.lit("?!")))
    assert topic.report().verdict == topic.send(frame[120_000:]).report().verdict == "converged"


def test_one_row_without_the_column_is_a_stray_too():
    topic = Topic(epoch_size=4000).send(zoned(60_000, 3))
    assert topic.send([{"x": 0.0, "y": 9.0}]).report().verdict == "converged"


def test_a_real_category_that_sorts_first_is_the_baseline_and_withdraws_the_verdict():
    topic = Topic(epoch_size=4000).send(zoned(60_000, 3))
    report = topic.send(line(20).with_columns(pl.col("y") + 3, zone=pl.lit("a"))).report()
    assert report.verdict == "learning"
    assert report.coefficients["zone=z000"] == approx(-3, abs=0.7)


def test_the_stray_is_predicted_with_a_wide_interval():
    topic = Topic().send(zoned(5000, 3)).send([STRAY])
    predictor = Predictor(export_of(Published([topic.partitions[0].state])))
    found = predictor.predict_records([STRAY, STRAY | {"zone": "z000"}])
    assert found.values == approx([9, 1], abs=0.1)
    assert np.diff(found.intervals()).ravel() == approx([3.92 * 2**0.5, 3.92], rel=0.05)


def test_a_replay_takes_a_stray_to_its_optimum():
    frame = generated("poisson", 4000)
    stray = frame[:1].with_columns(zone=pl.lit("a"), y=pl.lit(30.0))
    report = fit(pl.concat([frame, stray]), loss="poisson")
    numbers = sum(report.coefficients[f"x{j}"] * stray[f"x{j}"][0] for j in range(4))
    assert np.exp(report.intercept + numbers + report.coefficients["zone=a"]) == approx(30, 0.01)
