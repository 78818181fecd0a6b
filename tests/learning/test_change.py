"""Live verdicts, and a world that changes."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

from benchmarks.quality import River, ahead, electricity
from benchmarks.streams import log_loss
from streamsgd import Model
from streamsgd.model.export import export_of
from streamsgd.model.published import Published
from tests.support.streams import Topic, fit, generated, line, live

pytestmark = pytest.mark.slow


def test_electricity_prices_are_followed_better_than_by_river(data_dir):
    frame = electricity(data_dir)
    ours, theirs = (
        log_loss(ahead(frame, model), frame["y"].to_numpy())
        for model in (Model(loss="logistic"), River("logistic"))
    )
    assert ours < theirs
    assert fit(frame, epochs=1, shuffle="never").changes > 0


@pytest.mark.parametrize("optimizer", ["second-order", "adaptive"])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "huber", "quantile"])
def test_readiness_to_forget_costs_nothing_on_a_steady_stream(loss, optimizer):
    frame = generated(loss, 30_000, width=8)
    ready = live(frame, loss=loss, optimizer=optimizer)
    fixed = live(frame, loss=loss, optimizer=optimizer, forgetting="never")
    assert ready.changes == 0
    assert ready.theta == fixed.theta


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_converged_is_withdrawn_by_a_change_and_then_earned_again(loss, partitions):
    topic = Topic(loss=loss, partitions=partitions, epoch_size=2000)
    assert topic.send(line(1500 * partitions)).report().verdict == "learning"
    assert topic.send(line(20_000 * partitions, seed=1)).report().verdict == "converged"
    changed = topic.send(line(300 * partitions, slope=-2, seed=2)).report()
    assert (changed.verdict, changed.changes > 0) == ("learning", True)
    assert changed.coefficients["x"] == approx(-2, abs=0.3)
    assert changed.without_forgetting.coefficients["x"] > 1.5
    again = topic.send(line(20_000 * partitions, slope=-2, seed=3)).report()
    assert (again.verdict, again.coefficients["x"]) == ("converged", approx(-2, abs=0.03))


@pytest.mark.parametrize("options", [{}, {"alpha": 0.001}, {"optimizer": "adaptive"}], ids=str)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_steady_stream_converges_and_stays_so(loss, options):
    frame, topic = generated(loss, 200_000), Topic(**options)
    verdicts = [topic.send(part).report().verdict for part in frame.iter_slices(12_500)]
    assert set(verdicts[-6:]) == {"converged"}


def test_plain_sgd_that_crawls_is_not_converged_on_a_stream():
    assert live(line(40_000), alpha=1e-8).verdict == "stalled"


def test_the_same_dataset_again_is_not_more_evidence():
    frame = generated("squared", 500)
    once, thrice = Topic().replay(frame).report(), Topic().replay(frame, 3).report()
    assert (thrice.epochs, thrice.verdict) == (3, "converged")
    assert thrice.standard_errors == approx(once.standard_errors)


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("is_replay", [True, False], ids=["dataset", "live rows"])
def test_new_rows_after_a_replay_add_evidence(loss, partitions, is_replay):
    first = generated(loss, 1500)
    second = generated(loss, 1500, seed=1).with_columns(pl.col("zone").replace("n", "a"))
    topic = Topic(partitions=partitions).replay(first, 6)
    report = (topic.replay(second, 6) if is_replay else topic.send(second)).report()
    union, tolerance = fit(pl.concat([first, second])), 1e-9 if loss == "squared" else 0.1
    assert report.verdict == ("converged" if is_replay else "learning")
    assert report.coefficients == approx(union.coefficients, rel=tolerance, abs=tolerance)
    # A young stream discounts its rows, so its standard errors err on the high side.
    assert report.standard_errors == approx(union.standard_errors, rel=3 * tolerance)


@pytest.mark.parametrize("optimizer", ["second-order", "adaptive"])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "huber", "quantile"])
def test_a_change_is_followed_within_a_thousand_messages_unless_forgetting_is_off(loss, optimizer):
    before, after = generated(loss, 30_000), generated(loss, 1000, seed=1)
    after = after.with_columns(x3=600 - pl.col("x3"))
    both, best = pl.concat([before, after]), fit(after, loss=loss)
    followed = live(both, loss=loss, optimizer=optimizer)
    assert followed.coefficients["x3"] == approx(best.coefficients["x3"], rel=0.2)
    [change] = followed.latest_changes
    assert 30_000 < change.offset < 30_600
    fixed = live(both, loss=loss, optimizer=optimizer, forgetting="never")
    assert (fixed.changes, fixed.without_forgetting) == (0, None)
    assert followed.without_forgetting.coefficients == fixed.coefficients


@pytest.mark.parametrize("partitions", [1, 12])
def test_a_mild_change_is_followed(partitions):
    topic = Topic(partitions=partitions).send(line(50_000))
    report = topic.send(line(1000 * partitions, slope=2.5, seed=1)).report()
    assert report.coefficients["x"] == approx(2.5, abs=0.1)


@pytest.mark.parametrize("partitions", [1, 3])
def test_without_forgetting_is_the_batch_fit_to_all_rows(partitions):
    parts = [generated("logistic", 15_000, seed=seed) for seed in range(4)]
    frame = pl.concat(p.with_columns(pl.col("x0") * (-1) ** k) for k, p in enumerate(parts))
    report, batch = Topic(partitions=partitions).send(frame).report(), fit(frame)
    assert report.changes >= 3
    assert report.without_forgetting.intercept == approx(batch.intercept, rel=0.05)
    assert report.without_forgetting.coefficients == approx(batch.coefficients, rel=0.05, abs=0.4)


@pytest.mark.parametrize("partitions", [2, 12])
@pytest.mark.parametrize(("rows", "spoil"), [(12, -9999), (40, -9999), (15, 500), (600, 500)])
def test_a_partition_that_ends_badly_has_no_more_say_than_its_rows(partitions, rows, spoil):
    topic = Topic(partitions=partitions).send(line(3000 * partitions))
    topic.send(line(rows).with_columns(pl.col("y") + spoil), 0)
    report = topic.send(line(100_000, seed=1), 1 + np.arange(100_000) % (partitions - 1)).report()
    assert report.intercept == approx(1, abs=0.1)


@pytest.mark.parametrize("history", [2000, 50_000])
@pytest.mark.parametrize("partitions", [2, 12])
def test_a_partition_whose_clock_runs_ahead_does_not_outweigh_the_others(partitions, history):
    """Its rows are the latest by their timestamps, as when they really come last."""
    topic = Topic(partitions=partitions).send(line(history * 2))
    topic.send(line(100_000, seed=1), 1 + np.arange(100_000) % (partitions - 1))
    report = topic.send(line(1000, slope=-2, seed=2), 0).report()
    assert (report.changes, report.coefficients["x"]) == (1, approx(2, abs=0.08))


def test_a_change_in_the_only_busy_partition_wins_as_its_rows_come():
    topic = Topic(partitions=2).send(line(20_000))
    assert topic.send(line(20_000, slope=-2), 0).report().coefficients["x"] == approx(-2, abs=0.05)


@pytest.mark.parametrize("period", [288, 1440, 10_000])
def test_a_quantile_covers_its_share_through_daily_swings(period):
    frame = line(100_000).with_columns(
        pl.col("y") + 2 * (pl.int_range(100_000) * 2 * np.pi / period).sin()
    )
    model, covered = Model(quantile=0.9), []
    for part in frame.iter_slices(200):
        if covered or model.report().rows_learned:
            covered.append((part["y"].to_numpy() <= model.predict_many(part)).mean())
        model.learn_many(part)
    assert np.mean(covered[-400:]) == approx(0.9, abs=0.01)


def test_each_of_many_flips_is_one_change():
    report = live(pl.concat(line(5000, slope=2 * (-1) ** k, seed=k) for k in range(7)))
    assert [change.offset // 100 for change in report.latest_changes] == [*range(50, 350, 50)]


def test_a_model_that_is_taken_from_several_partitions_has_the_scores_of_all():
    topic = Topic(partitions=4).send(line(20_000))
    topic.send(line(600).with_columns(pl.col("y") + 500)).send(line(20_000, seed=1))
    taken = Model.of(export_of(Published(p.state for p in topic.partitions))).report()
    assert taken.scores == approx(topic.report().scores)
    assert taken.recent_scores == approx(topic.report().recent_scores, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tailed_features_that_no_line_fits_are_no_change(seed):
    logs = np.random.default_rng(seed).normal(size=(100_000, 4))
    model = Model()
    model.learn_many(np.exp(2 * logs[:, :3]), logs.sum(axis=1))
    assert model.report().changes == 0


def skewed_counts(rows, far_row):
    """With one spend that is far beyond the others."""
    random = np.random.default_rng(0)
    spend, z = random.lognormal(size=rows), random.normal(size=rows)
    spend[far_row], z[far_row] = 70, 0
    counts = random.poisson(200 * spend**0.8 * np.exp(z / 2))
    return pl.DataFrame({"spend": spend, "z": z, "y": counts})


@pytest.mark.parametrize("far_row", [3, 22, 300, 450, 700, 1500])
def test_a_far_row_that_drags_a_rate_is_no_change(far_row):
    assert live(skewed_counts(6000, far_row), loss="poisson").changes == 0


def test_a_change_is_still_noticed_after_a_far_row_has_dragged_a_rate():
    factor = np.where(np.arange(11_000) < 10_000, 1, 0.5)
    frame = skewed_counts(11_000, 700).with_columns(pl.col("y") * factor)
    assert live(frame, loss="poisson").changes == 1


@pytest.mark.parametrize("partitions", [1, 12])
@pytest.mark.parametrize("times", [60, 1e6])
def test_a_new_unit_of_the_target_is_followed_once_it_has_outlasted_a_bad_feed(times, partitions):
    topic = Topic(partitions=partitions).send(line(24_000).with_columns(pl.col("y") + 30))
    new = line(1000, seed=1).with_columns((pl.col("y") + 30) * times)
    assert topic.send(new[:700]).report().intercept < 3 * times
    assert topic.send(new[700:]).report().intercept == approx(31 * times, rel=0.02)


@pytest.mark.parametrize("partitions", [1, 4])
def test_a_new_category_with_far_higher_targets_is_served_at_once(partitions):
    topic = Topic(partitions=partitions).send(line(20_000).with_columns(zone=pl.lit("north")))
    for seed in range(1, 6):
        south = line(100, seed=seed).with_columns(pl.col("y") + 100, zone=pl.lit("south"))
        assert topic.send(south).report().coefficients["zone=south"] == approx(100, abs=1)
