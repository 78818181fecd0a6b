"""With nothing but the target, a fit ends where a statistician's batch fit does."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy.optimize import minimize
from sklearn import datasets, linear_model

from benchmarks.quality import TARGETS, Design, table
from tests.support.streams import fit, generated, line, live


def mean_loss(design, scores, report, quantile=0.5):
    error = np.abs(scores - design.y)
    if report.loss == "poisson":
        surprise = design.y * (np.log(np.maximum(design.y, 1e-300)) - scores)
        return np.mean(np.exp(scores) - design.y + surprise)
    if report.loss == "huber":
        within = np.minimum(error, report.huber_threshold)
        return np.mean(within * (error - within / 2))
    if report.loss == "quantile":
        return np.mean(error * np.where(scores < design.y, quantile, 1 - quantile))
    return design.loss(scores)


def excess(frame, report, quantile=0.5):
    """The share by which the report's loss is above that of another library's batch fit."""
    design = Design.of(frame, report)
    x, y = sm.add_constant(design.standardised), design.y
    if report.loss == "poisson":
        scores = x @ sm.GLM(y, x, sm.families.Poisson()).fit().params
    elif report.loss == "quantile":
        scale = np.median(np.abs(y - np.median(y))) or 1.0
        scores = scale * x @ sm.QuantReg(y / scale, x).fit(quantile, max_iter=300).params
    elif report.loss == "huber":
        weights = np.ones(len(y))
        for _ in range(60):
            scores = x @ np.linalg.lstsq(x.T * weights @ x, x.T * weights @ y)[0]
            weights = report.huber_threshold / np.maximum(abs(scores - y), report.huber_threshold)
    else:
        return design.loss(design.scores(report)) / design.optimum() - 1
    ours, best = (mean_loss(design, s, report, quantile) for s in (design.scores(report), scores))
    return ours / best - 1


@pytest.mark.parametrize(("name", "target"), TARGETS.items())
def test_each_public_table_converges_to_the_batch_optimum(data_dir, name, target):
    frame = table(data_dir / name)
    report = fit(frame, target)
    assert report.verdict == "converged"
    assert excess(frame, report) < 1e-4
    if report.loss == "squared":
        first, design = fit(frame, target, epochs=1), Design.of(frame, report)
        assert excess(frame, first) < 1e-4
        errors = sm.OLS(design.y, sm.add_constant(design.x)).fit().bse
        assert list(first.standard_errors.values()) == approx(errors, rel=1e-4)


@pytest.mark.parametrize(("name", "target"), TARGETS.items())
def test_a_shuffled_table_as_a_live_stream_is_no_change(data_dir, name, target):
    frame = table(data_dir / name).sample(fraction=1, shuffle=True, seed=1)
    report = live(frame, target)
    assert report.changes == 0
    assert excess(frame, report) < (1e-4 if report.loss == "squared" else 5e-3)


def test_longley_has_its_certified_coefficients(data_dir):
    lines = (data_dir / "Longley.dat").read_text().splitlines()
    certified = np.array([row.split()[1:] for row in lines[30:37]], float)
    frame = pl.DataFrame(np.loadtxt(lines[60:]), schema=["y", *(f"x{j}" for j in range(6))])
    for report in (fit(frame), live(frame)):
        assert [report.intercept, *report.coefficients.values()] == approx(certified[:, 0], 1e-8)
        assert list(report.standard_errors.values()) == approx(certified[:, 1], 1e-8)


OTHER_LOSSES = [
    {"loss": "poisson"},
    {"loss": "huber"},
    {"quantile": 0.5},
    {"quantile": 0.1},
    {"quantile": 0.99},
]


@pytest.mark.filterwarnings("ignore:Maximum number of iterations")
@pytest.mark.parametrize("options", OTHER_LOSSES, ids=str)
@pytest.mark.parametrize("name", ["insurance.csv", "abalone.data", "winequality-white.csv"])
def test_the_other_losses_converge_to_their_optimum(data_dir, name, options):
    frame = table(data_dir / name)
    report = fit(frame, TARGETS[name], **options)
    assert report.verdict == "converged"
    assert excess(frame, report, options.get("quantile")) < 0.01


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["logistic", "poisson", "huber", "quantile"])
@pytest.mark.slow
def test_a_live_stream_ends_near_the_batch_optimum(loss, seed):
    frame = generated(loss, 20_000, width=20, seed=seed)
    report = live(frame, loss=loss)
    assert report.changes == 0
    assert excess(frame, report) < 0.005
    assert report.scores.get("r2", 1) > 0.5


@pytest.mark.parametrize("quantile", [0.1, 0.9, 0.99])
def test_a_live_stream_finds_a_tail(quantile):
    frame = generated("quantile", 30_000)
    assert excess(frame, live(frame, quantile=quantile), quantile) < 0.02


def test_a_live_stream_learns_a_rare_class():
    x, luck = np.random.default_rng(0).normal(size=60_000), np.random.default_rng(1).random(60_000)
    frame = pl.DataFrame({"x": x, "y": 1 * (luck < np.exp(1.5 * x - 8))})
    assert excess(frame, live(frame)) < 0.02


@pytest.mark.parametrize("learn", [fit, live])
def test_outlying_features_do_not_blow_up_poisson_scores(data_dir, learn):
    frame = table(data_dir / "diamonds.csv").sample(fraction=1, shuffle=True, seed=0)
    report = learn(frame, "price", loss="poisson")
    assert (report.first_epoch_scores or report.scores)["r2"] > 0.8
    assert excess(frame, report) < 0.05


@pytest.mark.parametrize(("l1", "l2"), [(300, 0), (0, 500), (300, 500)])
@pytest.mark.parametrize("learn", [fit, live])
def test_penalties_match_the_elastic_net(learn, l1, l2):
    frame = generated("squared", 500, width=9).drop("zone")
    report = learn(frame, l1=l1, l2=l2)
    design = Design.of(frame, report)
    net = linear_model.ElasticNet((l1 + l2) / 500, l1_ratio=max(l1 / (l1 + l2), 1e-12), tol=1e-12)
    net.fit(design.standardised, design.y)
    assert report.theta == approx([net.intercept_, *net.coef_], abs=1e-6)
    assert (0 in report.theta) == (l1 > 0)


def test_a_logistic_lasso_reaches_its_optimum():
    frame = generated("logistic", 1000, width=9).drop("zone")
    report = fit(frame, l1=20, l2=0)
    design = Design.of(frame, report)

    def cost(theta):
        scores = theta[0] + design.standardised @ theta[1:]
        return 1000 * design.loss(scores) + 20 * np.abs(theta[1:]).sum()

    assert report.verdict == "converged"
    assert 0 in report.theta
    assert cost(np.array(report.theta)) < minimize(cost, np.zeros(10), method="Powell").fun + 1e-4


@pytest.mark.parametrize(
    ("loss", "family"),
    [("squared", "Gaussian"), ("logistic", "Binomial"), ("poisson", "Poisson")],
)
def test_row_weights_match_a_weighted_batch_fit(loss, family):
    weights = np.random.default_rng(1).integers(1, 9, 2000).astype(float)
    frame = generated(loss, 2000).with_columns(w=weights)
    report = fit(frame, loss=loss, weight="w", l2=0)
    design = Design.of(frame, report)
    family = getattr(sm.families, family)()
    batch = sm.GLM(design.y, sm.add_constant(design.x), family, var_weights=weights).fit()
    assert [report.intercept, *report.coefficients.values()] == approx(batch.params, rel=1e-4)
    assert list(report.standard_errors.values()) == approx(batch.bse, rel=1e-3)


def bundled(name):
    if hasattr(datasets, f"load_{name}"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    else:
        data = getattr(sm.datasets, name).load()
        x, y = np.asarray(data.exog, float), np.asarray(data.endog, float)
    return pl.DataFrame(x, orient="row").with_columns(y=y.astype(float))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("breast_cancer", "diabetes", "digits", "spector", "scotland")),
        *((name, {"loss": "poisson"}) for name in ("randhie", "cpunish", "committee")),
        *((name, {"loss": "huber"}) for name in ("stackloss", "engel", "longley")),
        *((name, {"quantile": 0.5}) for name in ("stackloss", "engel", "randhie", "fair")),
        *((name, {"quantile": 0.9}) for name in ("stackloss", "engel", "digits")),
    ],
    ids=str,
)
def test_textbook_tables_converge_to_their_optimum(name, options):
    frame = bundled(name)
    report = fit(frame, **options)
    assert report.verdict == "converged"
    assert excess(frame, report, options.get("quantile")) < (0.01 if options else 1e-4)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_units_change_nothing(loss, unit):
    frame = generated(loss, 1000)
    plain = fit(frame, loss=loss)
    scaled = fit(frame.with_columns(pl.col("y") * unit, pl.col("x0") / unit), loss=loss)
    assert (plain.verdict, scaled.verdict) == ("converged", "converged")
    assert np.array(scaled.theta) / unit == approx(plain.theta, abs=0.01)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
@pytest.mark.parametrize("optimizer", ["second-order", "adaptive"])
def test_units_change_nothing_on_a_stream(optimizer, loss, unit):
    frame, options = generated(loss, 2000), {"loss": loss, "optimizer": optimizer}
    scaled = live(frame.with_columns(pl.col("y") * unit, pl.col("x0") / unit), **options)
    assert np.array(scaled.theta) / unit == approx(live(frame, **options).theta, abs=0.01)


@pytest.mark.parametrize("mean", [1e-2, 1e9, 1e15])
def test_poisson_takes_counts_of_any_size(mean):
    x = np.random.default_rng(0).normal(size=5000)
    counts = np.random.default_rng(1).poisson(mean * np.exp(x)).astype(float)
    report = fit(pl.DataFrame({"x": x, "y": counts}), loss="poisson")
    assert report.verdict == "converged"
    assert report.coefficients["x"] == approx(1, abs=4 * report.standard_errors["x"] + 1e-9)


@pytest.mark.parametrize("learn", [fit, live])
@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_gross_outliers_do_not_move_a_robust_fit(learn, loss):
    frame = line(5000).with_columns(pl.col("y") + 1e9 * (pl.int_range(5000) % 50 == 0))
    report = learn(frame, loss=loss)
    assert (report.intercept, report.coefficients["x"]) == approx((1, 2), abs=0.15)
    assert learn is live or report.verdict == "converged"


@pytest.mark.parametrize("loss", ["squared", "poisson", "huber", "quantile"])
@pytest.mark.parametrize("shape", ["one row", "constant target", "no noise", "wide"])
def test_a_table_that_can_be_fitted_exactly_is(shape, loss):
    x = np.random.default_rng(0).normal(
        size={"one row": (1, 2), "wide": (9, 30)}.get(shape, (50, 2))
    )
    y = np.full(len(x), 7.0) if shape == "constant target" else 5 + x[:, 0]
    frame = pl.DataFrame(x, orient="row").with_columns(y=np.exp(y) if loss == "poisson" else y)
    report = fit(frame, loss=loss)
    assert report.verdict == "converged"
    assert Design.of(frame, report).scores(report) == approx(y, abs=1e-2)


@pytest.mark.parametrize(
    ("loss", "cities"), [("squared", 600), ("logistic", 300), ("squared", 2000)]
)
def test_many_categories_reach_the_optimum_or_do_not_claim_to(loss, cities):
    city = np.random.default_rng(0).integers(cities, size=3 * cities + 1500)
    frame = generated(loss, len(city)).with_columns(city=pl.Series(city).cast(pl.String) + "c")
    report = fit(frame)
    if cities < 1000:
        assert report.verdict == "converged"
        assert excess(frame, report) < 1e-4
    else:
        assert report.optimizer == "adaptive"
        assert report.advice != "The model is ready to use."
