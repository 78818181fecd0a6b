"""Live verdicts, and a world that changes."""

import polars as pl
import pytest
from pytest import approx

from benchmarks.quality import table
from tests.support.streams import Topic, fit, generated, line, live


def test_electricity_prices_are_followed(data_dir):
    frame = table(data_dir / "elec.csv")
    for report in (fit(frame, "class", epochs=1, shuffle="never"), live(frame, "class")):
        assert report.scores["log_loss"] <= 0.28
        assert report.changes > 0


@pytest.mark.parametrize("optimizer", ["second-order", "adaptive"])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "huber", "quantile"])
def test_readiness_to_forget_costs_little_on_a_steady_stream(loss, optimizer):
    frame = generated(loss, 30_000, width=8)
    options = {"loss": loss, "optimizer": optimizer, "shuffle": "never"}
    ready = fit(frame, epochs=1, **options)
    fixed = fit(frame, max_epochs=1, **options)
    score = "log_loss" if loss == "logistic" else "rmse"
    assert ready.changes == 0
    assert ready.scores[score] < 1.005 * fixed.scores[score]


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
