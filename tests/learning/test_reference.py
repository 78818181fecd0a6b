"""The figures of Chan's "Gradient Descent #2" in R, and cases where its drift rule misleads."""

import polars as pl
import pytest
from pytest import approx

from benchmarks.quality import table
from streamsgd.engine.settings import Settings
from streamsgd.services.tune import tuned
from streamsgd_producer.dataset import Dataset, Schedule
from tests.support.streams import checked_report, fit, fitting, line

HEIGHT = "Height(Inches)"


@pytest.fixture(scope="module")
def people(data_dir):
    return table(data_dir / "SOCR-HeightWeight.csv").select(HEIGHT, y="Weight")


@pytest.mark.parametrize(
    ("epochs", "theta"),
    [(1, [126.75589462150441, 5.9884291842654269]), (2, [126.7558946232229, 5.98842918435383])],
)
def test_theta_is_the_references(people, epochs, theta):
    assert fit(people, alpha=0.001, epochs=epochs, shuffle="never").theta == approx(theta, abs=1e-9)


def test_the_cost_curve_is_the_references(people):
    curve = fitting(people, alpha=0.001, epochs=2, shuffle="never")[1].curves.costs[0]
    expected = [7641.0067406699081, 5864.4000409871524, 4863.976537464504, 43.416199066827225]
    assert len(curve) == 500
    assert [*curve[:3], curve[-1]] == approx(expected, abs=1e-9)


def test_learning_stops_where_the_reference_does(people):
    model, run = fitting(people, alpha=0.0001, epsilon=0.0001, shuffle="never")
    report = checked_report(model)
    assert (report.verdict, report.epochs) == ("converged", 7)
    assert report.theta == approx([126.99101103460845, 5.8660650508697669], abs=1e-9)
    drifts = [116.569583, 9.566204, 0.785044, 0.0644241, 0.00528692, 0.000433868, 0.0000356050]
    assert [epoch.drift for epoch in run.curves.epochs.values()] == approx(drifts, rel=1e-5)
    faster = fit(people, alpha=0.001, epsilon=0.0001, shuffle="never")
    assert (faster.verdict, faster.epochs) == ("converged", 2)


def test_the_default_optimizer_gives_what_lm_does(people):
    report = fit(people)
    assert report.theta == approx([127.0794211608, 5.8637816977353516], abs=1e-9)
    assert report.intercept == approx(-82.575743064542095, abs=1e-9)
    assert report.coefficients == approx({HEIGHT: 3.0834764454029724}, abs=1e-9)
    errors = {"intercept": 2.2802158393657805, HEIGHT: 0.033522873570313354}
    assert report.standard_errors == approx(errors, abs=1e-9)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"alpha": 1e-8, "standardize": False}, "stalled"),
        ({"alpha": 0.0001, "shuffle": "each-epoch"}, "noise_floor"),
        ({"alpha": 0.001, "standardize": False}, "diverged"),
    ],
)
def test_the_verdict_is_right_where_drift_alone_misleads(people, options, verdict):
    assert fit(people, epsilon=0.0001, **options).verdict == verdict


def test_tiny_units_do_not_pass_for_convergence(people):
    tiny = people.with_columns(pl.col("y") / 1e6)
    assert fit(tiny, alpha=1e-5, epsilon=0.0001).verdict != "converged"


def test_tune_picks_an_alpha_between_stalling_and_diverging():
    candidates = [Settings(target="y", alpha=alpha) for alpha in (1e-9, 0.001, 0.1, 10)]
    with Dataset([line(3000)]) as dataset:
        tuning = tuned(dataset, candidates, Schedule())
        hopeless = tuned(dataset, candidates[::3], Schedule())
    assert [t.verdict for t in tuning.trials] == ["stalled", "converged", "converged", "diverged"]
    assert (tuning.best_alpha, hopeless.best_alpha) == (0.001, None)
