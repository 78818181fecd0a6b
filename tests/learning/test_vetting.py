"""A model that should not be used is never called ready, and the advice says why."""

import numpy as np
import polars as pl
import pytest

from tests.support.streams import Topic, fit, generated, line, live

both = pytest.mark.parametrize("learn", [fit, live])


def is_ready(report) -> bool:
    return report.verdict == "converged" and "ready to use" in report.advice


def leak_note(report) -> str:
    return "".join(note for note in report.notes if "leak" in note)


def fraud(rows: int, share: float = 0.02, seed: int = 0) -> list[dict]:
    random = np.random.default_rng(seed)
    y = random.random(rows) < share
    return pl.DataFrame({"x": random.normal(size=rows) + y, "y": y * 1}).to_dicts()


@pytest.mark.parametrize("partitions", [1, 6])
def test_a_still_model_that_has_lately_been_worse_than_the_baseline_is_stalled(partitions):
    topic = Topic(partitions=partitions, forgetting="never", epsilon=1.0, epoch_size=2000)
    assert is_ready(topic.send(line(200_000)).report())
    flipped = line(12_000, slope=-2, seed=1)
    report = topic.send(flipped).report()
    assert "worse than the baseline" in report.advice and not is_ready(report)
    assert report.scores["r2"] > 0.5 > 0 > report.recent_scores["r2"]
    assert "baseline" not in topic.send(line(15_000, seed=2)).report().advice


def test_a_noise_floor_above_the_baseline_is_not_offered_for_use():
    report = live(line(100_000, slope=0), alpha=0.3)
    assert (report.verdict, "worse than the baseline" in report.advice) == ("stalled", True)


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "huber", "quantile"])
def test_features_that_tell_nothing_are_worse_only_by_chance(loss):
    for seed in range(3):
        frame = generated(loss, 30_000, seed=seed).with_columns(pl.col("y").shuffle(seed))
        assert "baseline" not in live(frame, loss=loss).advice


def test_a_quantile_is_not_judged_by_its_squared_error():
    report = fit(line(5000, slope=0.3), quantile=0.95)
    assert report.scores["r2"] < -1 and is_ready(report)


@pytest.mark.parametrize("partitions", [1, 6])
def test_a_feed_that_has_broken_withdraws_the_verdict_until_it_is_mended(partitions):
    topic = Topic(partitions=partitions, epsilon=1.0, epoch_size=2000).send(line(60_000))
    report = topic.send([b"{broken"] * 1500).report()
    assert (report.verdict, "Most messages have lately" in report.advice) == ("stalled", True)
    assert is_ready(topic.send(line(3000, seed=1)).report())
    assert "Most messages have been" in topic.send([b"{broken"] * 70_000).report().advice


def test_a_file_that_is_mostly_rejected_is_stalled():
    report = fit(line(2000).with_columns(pl.col("y").round() - 3), loss="poisson")
    assert (report.verdict, "Most messages" in report.advice) == ("stalled", True)


@pytest.mark.parametrize("partitions", [1, 6])
@pytest.mark.parametrize("spoilt", [{"x": 1e200}, {"y": "yes"}], ids=["feature", "target"])
def test_the_loss_of_a_rare_class_is_named(spoilt, partitions):
    topic = Topic(partitions=partitions, epsilon=1.0, epoch_size=2000)
    assert is_ready(topic.send(fraud(40_000)).report())
    rows = [row | spoilt if row["y"] else row for row in fraud(3000, seed=1)]
    report = topic.send(rows).report()
    assert not is_ready(report)
    assert ('class "1"' if "x" in spoilt else 'not "0"') in report.advice


def test_a_few_rejections_of_both_classes_are_no_fault():
    rows = [row | {"x": 1e200} if i % 10 == 0 else row for i, row in enumerate(fraud(40_000))]
    assert is_ready(live([*rows, {"x": 0, "y": 2}], epsilon=1.0))


def test_the_tally_does_not_depend_on_batches():
    rows = [
        row | {"y": 2} if i % 7 == 6 and i > 2000 else row for i, row in enumerate(fraud(15_000))
    ]
    whole, pieces = Topic(loss="logistic").send(rows), Topic(loss="logistic")
    for start in range(0, len(rows), 613):
        pieces.send(rows[start : start + 613]).restart()
    assert whole.stored() == pieces.stored()


@both
@pytest.mark.parametrize("rows", [300, 30_000])
@pytest.mark.parametrize("loss", ["squared", "huber", "logistic", "poisson"])
def test_a_copy_of_the_target_is_named(learn, loss, rows):
    rows *= 10 if rows < 1000 and loss != "squared" else 1
    report = learn(generated(loss, rows).with_columns(copy=pl.col("y")), loss=loss)
    assert '"copy"' in leak_note(report) and '"x' not in leak_note(report)
    assert "ready to use" not in report.advice


@both
def test_the_parts_of_a_sum_are_named(learn):
    tax = pl.Series(np.random.default_rng(5).uniform(0, 1, 30_000))
    frame = generated("squared", 30_000).with_columns(net=pl.col("y"), tax=tax)
    report = learn(frame.with_columns(y=(pl.col("net") + pl.col("tax")).round(2)))
    assert '"net", "tax", which' in leak_note(report) and "ready to use" not in report.advice


@both
def test_a_category_that_gives_the_class_away_is_named(learn):
    status = pl.when(pl.col("y") > 0).then(pl.lit("refunded")).otherwise(pl.lit("paid"))
    report = learn(generated("logistic", 20_000).with_columns(status=status))
    assert '"status", which' in leak_note(report)


@pytest.mark.parametrize("partitions", [1, 3])
@both
def test_the_parts_of_a_count_are_named(learn, partitions):
    frame = generated("poisson", 9000).rename({"y": "casual"})
    frame = frame.with_columns(registered=3 * generated("poisson", 9000, seed=1)["y"])
    frame = frame.with_columns(y=pl.col("casual") + pl.col("registered"))
    report = learn(frame, loss="poisson", partitions=partitions, forgetting="never")
    assert '"registered", "casual", which' in leak_note(report)


def test_a_baseline_that_is_far_off_or_small_weights_make_no_leak():
    shifted = line(30_000, seed=1).with_columns(pl.col("y") + 2000)
    assert not leak_note(Topic().send(line(50_000)).send(shifted).report())
    assert not leak_note(live(line(5000).with_columns(w=1e-8), weight="w"))
    quiet = [row | {"y": 0} for row in fraud(40_000, seed=1)]
    assert not leak_note(Topic().send(fraud(20_000, share=0.5)).send(quiet).report())


def test_an_exact_line_converges_and_a_good_fit_is_no_leak():
    assert fit(line(1000, noise=0)).verdict == "converged"
    good = fit(line(1000, noise=0.02))
    assert is_ready(good) and not leak_note(good)
