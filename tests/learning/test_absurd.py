"""One absurd value is rejected, large values that are real are not, and a new unit is followed."""

import pickle

import numpy as np
import polars as pl
import pytest
from pytest import approx

from streamsgd import Model
from streamsgd.model.published import Published
from tests.support.streams import Topic, fit, fitting, generated, line, live

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("learn", [fit, live])
ROW = pl.int_range(pl.len())


def with_value(frame, column, value, where):
    return frame.with_columns(pl.when(where).then(value).otherwise(column).alias(column))


@both
@pytest.mark.parametrize("rows", [300, 60_000])
@pytest.mark.parametrize(("column", "value"), [("x", 2147483647.0), ("y", 1e12), ("y", -99_999.0)])
def test_an_absurd_value_is_as_if_its_row_never_came(learn, rows, column, value):
    frame, where = line(rows), rows * 5 // 6 == ROW
    report, clean = learn(with_value(frame, column, value, where)), learn(frame.filter(~where))
    assert report.rows_rejected == (report.epochs if learn is fit else 1)
    assert report.coefficients == approx(clean.coefficients, rel=1e-9)
    assert report.scores == approx(clean.scores, rel=0.01)


def test_the_reason_names_the_column_and_the_value():
    frame = with_value(line(3000), "x", 2147483647.0, ROW == 2500)
    for reason in (Topic().send(frame).reasons()[0], fitting(frame)[1].rejections[0]):
        assert reason.startswith('"x" is 2147483647, absurdly far from its other values')


@both
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "quantile"])
def test_a_sentinel_that_comes_now_and_then_stays_rejected(learn, loss):
    frame, where = generated(loss, 20_000), ROW % 100 == 99
    report = learn(with_value(frame, "x1", -9_999_999.0, where), loss=loss)
    assert report.rows_rejected * 99 == report.rows_learned
    assert report.coefficients["x1"] == approx(fit(frame, loss=loss).coefficients["x1"], abs=0.03)


def test_a_rare_number_is_watched_too():
    rows = line(6000).with_columns(rare=pl.when(ROW % 20 == 0).then(ROW % 7 + 0.5)).to_dicts()
    rows[5000]["rare"] = 2147483647
    [reason] = Topic().send(rows).reasons()
    assert reason.startswith('"rare" is 2147483647')


@both
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("share", [1.0, 0.002])
def test_large_values_that_are_real_are_learned(learn, seed, share):
    random = np.random.default_rng(seed)
    amounts = random.lognormal(5, 2, (2, 30_000)) * (random.random((2, 30_000)) < share)
    frame = pl.DataFrame({"x": amounts[0], "z": random.normal(size=30_000), "y": amounts[1]})
    assert learn(frame, loss="squared").rows_rejected == 0


@pytest.mark.parametrize("partitions", [1, 4])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("unit", [1e-6, 1e-3, 1e3, 1e6])
def test_a_features_new_unit_is_followed(unit, loss, partitions):
    before, after = generated(loss, 30_000), generated(loss, 10_000, seed=1)
    topic = Topic(partitions=partitions).send(before)
    report = topic.send(after.with_columns(pl.col("x3") * unit)).report()
    best = fit(pl.concat([before, after]))
    assert report.coefficients["x3"] * unit == approx(best.coefficients["x3"], rel=0.1)
    assert report.rows_rejected <= 80 * partitions


def test_a_new_unit_is_followed_in_a_column_that_is_mostly_zero():
    frame = (
        line(60_000)
        .with_columns(pl.col("x") * (ROW % 25 == 0))
        .with_columns(y=20 * pl.col("x") + line(60_000, slope=0)["y"])
    )
    report = live(with_value(frame, "x", pl.col("x") * 1e6, ROW > 30_000))
    assert report.coefficients["x"] == approx(20e-6, rel=0.02)


def test_single_rows_are_watched_like_batches():
    rows = with_value(line(3000), "y", 1e12, ROW == 2000).to_dicts()
    rows[2500:] = line(500, slope=-2).to_dicts()
    singly, together = Model(), Model()
    for row in rows:
        singly.predict_one(rows[0]) if row is not rows[0] else None
        singly.learn_one(row)
    together.learn_many(rows)
    assert singly.report() == together.report()
    assert (singly.report().rows_rejected, singly.report().changes) == (1, 1)


@pytest.mark.parametrize("partitions", [1, 12])
@pytest.mark.parametrize("unit", [1e-6, 1e-2])
def test_a_weak_feature_is_followed_into_a_smaller_unit(unit, partitions):
    frame = line(60_000, slope=0.5).with_columns(
        pl.col("x") * pl.when(ROW < 50_000).then(1).otherwise(unit)
    )
    report = Topic(partitions=partitions).send(frame).report()
    assert report.coefficients["x"] * unit == approx(0.5, abs=0.1)


@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize(("column", "value"), [("x", 2147483647.0), ("y", 1e12), ("y", -99_999.0)])
def test_an_absurd_value_that_comes_too_early_to_be_told_is_soon_forgotten(column, value, row):
    report = live(with_value(line(5000), column, value, row == ROW))
    assert (report.intercept, report.coefficients["x"]) == approx((1, 2), abs=0.1)


def test_values_that_go_on_in_one_column_leave_the_others_guarded():
    frame = with_value(generated("squared", 40_000), "x1", -1e7, ROW.is_between(30_000, 30_080))
    report = live(with_value(frame, "x2", 2147483647.0, ROW == 38_000), forgetting="never")
    assert report.coefficients["x2"] == approx(0.133, abs=0.05)


def test_a_prediction_between_an_alarm_and_an_absurd_row_changes_nothing():
    rows = pl.concat([line(2000), line(300, seed=1).with_columns(pl.col("y") + 30)])
    for at in range(2002, 2006):
        spoiled, asked, plain = with_value(rows, "y", 1e12, at == ROW).to_dicts(), Model(), Model()
        asked.learn_many(spoiled[:2000])
        for row in spoiled[2000:]:
            asked.predict_one(row)
            asked.learn_one(row)
        plain.learn_many(spoiled)
        assert pickle.dumps(asked) == pickle.dumps(plain)


@pytest.mark.parametrize(("column", "value"), [("x", 2147483647.0), ("y", 1e12), ("y", -9999.0)])
@pytest.mark.parametrize("row", [0, 5])
def test_a_quiet_partition_whose_first_rows_hold_an_absurd_value_has_no_say(column, value, row):
    topic = Topic(partitions=3).send(line(6000), np.arange(6000) % 2)
    report = topic.send(with_value(line(30), column, value, row == ROW), 2).report()
    assert (report.intercept, report.coefficients["x"]) == approx((1, 2), abs=0.1)


def test_a_sentinel_stays_absurd_when_one_more_would_do_no_harm():
    report = live(with_value(line(300_000), "y", -9999.0, ROW % 1000 == 999))
    assert (report.rows_rejected, report.intercept) == (300, approx(1, abs=0.01))


@pytest.mark.parametrize("unit", [1e3, 1e6])
def test_a_feature_that_is_far_from_zero_is_followed_into_a_larger_unit(unit):
    frame = line(40_000).with_columns(pl.col("x") + 10)
    report = live(with_value(frame, "x", pl.col("x") * unit, ROW >= 30_000))
    assert report.coefficients["x"] * unit == approx(2, abs=0.05)


@pytest.mark.parametrize(("start", "rows"), [(0, 300), (30_000, 2000), (30_000, 9000)])
def test_a_feature_that_was_stuck_at_a_sentinel_recovers(start, rows):
    frame = generated("squared", start + rows + 5000, width=8)
    report = live(with_value(frame, "x0", -999.0, ROW.is_between(start, start + rows)))
    assert report.coefficients["x0"] == approx(fit(frame).coefficients["x0"], rel=0.05)


def test_rare_numbers_that_partitions_meet_in_another_order_leave_none_out_of_the_merge():
    def rows(count, first, seed):
        rare = {0: {first: 1.0}, 25: {"small": 1.0, "large": 1.0}}
        for i, row in enumerate(line(count, seed=seed).to_dicts()):
            yield row | {
                n: (i % 7 + 1) * (1e9 if n == "large" else 1) for n in rare.get(i % 50, ())
            }

    topic = (
        Topic(partitions=2).send([*rows(20_000, "small", 0)], 0).send([*rows(1200, "large", 1)], 1)
    )
    assert Published(partition.state for partition in topic.partitions).learner.rows == 21_200
