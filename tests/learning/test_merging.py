"""Several partitions add up to one model."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

from benchmarks.quality import TARGETS, Design, table
from tests.support.streams import Topic, fit, generated, line, live

ROW = pl.int_range(pl.len())


def assert_as_good(frame, report, single, share):
    losses = [(d := Design.of(frame, r)).loss(d.scores(r)) for r in (report, single)]
    assert losses[0] == approx(losses[1], rel=share)


@pytest.mark.parametrize("name", ["housing.csv", "auto-mpg.data", "adult.data"])
def test_eight_partitions_of_a_replay_match_one(data_dir, name):
    frame = table(data_dir / name)
    report = fit(frame, TARGETS[name], partitions=8)
    assert report.verdict == "converged"
    assert_as_good(frame, report, fit(frame, TARGETS[name]), 1e-6)


@pytest.mark.parametrize("rows", [5, 2000])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "huber", "quantile"])
def test_every_loss_merges_on_a_replay(loss, rows):
    frame = generated(loss, rows, width=1).drop("zone")
    report = fit(frame, loss=loss, partitions=8)
    assert report.verdict == "converged"
    assert report.theta == approx(fit(frame, loss=loss).theta, abs=0.05 if rows > 5 else 0.5)


@pytest.mark.parametrize("key", ["category", "range", "time"])
def test_a_keyed_stream_merges_exactly(key):
    frame = generated("squared", 16_000).with_columns(
        pl.when(ROW % 13 > 0).then("x1"),
        late=pl.when(ROW > 9000).then(ROW % 17 + 100),
        late_kind=pl.when(ROW > 11_000).then("k" + (ROW % 3).cast(pl.String)),
    )
    keys = {
        "category": frame["zone"].rank("dense") * 2 - 1,
        "range": (frame["x2"].rank("ordinal") - 1) // 2000,
        "time": np.arange(16_000) // 2000,
    }[key]
    report, single = Topic(partitions=8).send(frame, np.asarray(keys)).report(), fit(frame)
    assert report.coefficients == approx(single.coefficients, rel=1e-7)
    assert report.standard_errors == approx(single.standard_errors, rel=1e-7)


def test_a_keyed_logistic_stream_merges_closely():
    frame = generated("logistic", 20_000)
    report = Topic(partitions=8).send(frame, frame["zone"].rank("dense").to_numpy()).report()
    assert_as_good(frame, report, fit(frame), 0.005)


def test_plain_sgd_keyed_by_a_category_never_passes_for_converged():
    frame = generated("squared", 100_000).with_columns(pl.col("y") + 9 * (pl.col("zone") == "n"))
    keyed, dealt = (Topic(partitions=4, alpha=0.01, epoch_size=2000) for _ in range(2))
    for part in frame.iter_slices(10_000):
        keys = part["zone"].rank("dense").to_numpy() - 1
        assert keyed.send(part, keys).report().verdict in ("learning", "stalled")
    assert dealt.send(frame).report().verdict == "converged"


@pytest.mark.slow
def test_partitions_agree_on_the_loss_and_merge_past_the_width_limit():
    random, keys = np.random.default_rng(0), np.arange(60_000) % 12
    x = random.normal(size=60_000)
    y = random.random(60_000) < np.exp(1.5 * x - 8)
    shop = random.integers(np.where(keys < 3, 400, 5))
    frame = pl.DataFrame({"x": x, "shop_id": shop, "y": y.astype(int)})
    topic = Topic(partitions=12).send(frame, keys)
    report = topic.report()
    assert (
        len({partition.state.model.learner.optimizer.name for partition in topic.partitions}) == 2
    )
    assert (report.loss, report.optimizer, report.rows_learned) == ("logistic", "adaptive", 60_000)
    design = Design.of(frame, report)
    assert design.loss(design.scores(report)) < design.loss(np.log(y.mean()))


def test_a_column_that_only_some_partitions_hash_merges():
    frame = generated("squared", 8000).with_columns(
        pl.when(ROW % 2 == 0).then("zone").otherwise(pl.lit("n"))
    )
    report = Topic(partitions=2, max_categories=2).send(frame).report()
    assert report.columns["zone"].kind == "hashed"
    assert report.coefficients["x0"] == approx(live(frame).coefficients["x0"])


@pytest.mark.parametrize("optimizer", ["second-order", "adaptive"])
def test_quiet_partitions_do_not_hold_back_a_change(optimizer):
    def messages_to_follow(partitions, busy):
        topic = Topic(partitions=partitions, optimizer=optimizer).send(line(3000 * partitions))
        for step in range(1, 60):
            topic.send(line(80, slope=-2, seed=step), np.arange(80) % busy)
            if topic.report().coefficients["x"] == approx(-2, abs=0.3):
                later = topic.send(line(2000 * busy, slope=-2), np.arange(2000 * busy) % busy)
                assert later.report().coefficients["x"] == approx(-2, abs=0.1)
                return 80 * step
        pytest.fail("the model never followed")

    assert messages_to_follow(12, busy=8) <= 3 * messages_to_follow(1, busy=1)
