"""The compiled loops against plain arithmetic."""

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import brentq

from streamsgd.learning import factor as factors
from streamsgd.learning import losses
from streamsgd.learning.factor import Factor
from streamsgd.learning.losses import SPREAD, Loss
from tests.support.kernels import callable_
from tests.support.streams import fitting, generated, live

evaluate, settled_score = callable_(losses.evaluate), callable_(losses.settled_score)
back_substitute = callable_(factors.back_substitute)
LOSSES = ["squared", "logistic", "poisson", "huber", "quantile"]


def loss_values(name):
    values = Loss.named(name, quantile=0.8).values
    values[SPREAD] = 1.5
    return values


@pytest.mark.parametrize("name", LOSSES)
def test_slopes_and_curvatures_are_the_numerical_ones(name):
    values, step = loss_values(name), 1e-6
    for score in np.linspace(-6, 6, 25):
        for target in (0.0, 1.0):
            below, at, above = (evaluate(values, score + d, target) for d in (-step, 0, step))
            assert at[1] == approx((above[0] - below[0]) / (2 * step), rel=1e-5, abs=1e-7)
            if name not in ("huber", "quantile") or abs(score - target) < 1:  # else it is damped
                assert at[2] == approx((above[1] - below[1]) / (2 * step), rel=1e-5)


@pytest.mark.parametrize("name", LOSSES[1:])
@pytest.mark.parametrize("variance", [0.01, 1.0, 1e4])
def test_the_settled_score_solves_its_equation(name, variance):
    values = loss_values(name)
    for score in (-200.0, -3.0, 0.5, 8.0, 200.0):
        exact = brentq(
            lambda s, start: s - start + variance * evaluate(values, s, 1.0)[1],
            -300, 300, (score,), maxiter=999,
        )  # fmt: skip
        assert settled_score(values, score, 1.0, variance) == approx(exact, abs=0.3)


def test_a_factor_is_weighted_least_squares():
    random = np.random.default_rng(0)
    rows, weights = random.normal(size=(60, 6)), random.random(60)
    factor, other = Factor.empty(5), Factor.empty(5)
    factor.take(rows[:20], weights[:20])
    other.take(rows[20:], weights[20:])
    factor.add(other)
    x, root = rows[:, :-1], factor.variance_root()
    covariance = np.linalg.inv(x.T * weights @ x)
    solution = np.empty(5)
    back_substitute(factor.triangle, solution)
    assert solution == approx(covariance @ (x.T * weights @ rows[:, -1]))
    assert root @ root.T == approx(covariance)


SLOPES = {
    "squared": lambda score, y: score - y,
    "logistic": lambda score, y: 1 / (1 + np.exp(-score)) - y,
    "poisson": lambda score, y: np.exp(score) - y,
}


@pytest.mark.parametrize("loss", SLOPES)
@pytest.mark.parametrize(
    ("schedule", "power"), [("constant", 0), ("inverse-sqrt", 0.5), ("inverse", 1)]
)
def test_plain_sgd_on_a_stream_is_the_naive_loop(loss, schedule, power):
    frame = generated(loss, 200, width=6).drop("zone")
    x, y, theta = frame.drop("y").to_numpy(), frame["y"].to_numpy(), np.zeros(7)
    for i in range(200):
        scaled = (x[i] - x[: i + 1].mean(0)) / x[: i + 1].std(0, ddof=1) if i else np.zeros(6)
        row = np.append(1, scaled)
        theta -= 0.01 / (1 + i / 10_000) ** power * SLOPES[loss](row @ theta, y[i]) * row
    assert live(frame, loss=loss, alpha=0.01, schedule=schedule).theta == approx(theta, rel=1e-9)


def test_each_row_is_scored_by_least_squares_on_the_rows_before_it():
    frame = generated("squared", 300).drop("zone")
    x, y = np.column_stack((np.ones(300), frame.drop("y"))), frame["y"].to_numpy()
    errors = np.array([x[i] @ np.linalg.lstsq(x[:i], y[:i])[0] - y[i] for i in range(100, 300)])
    curve = fitting(frame, shuffle="never", max_epochs=1)[1].curves.costs[0]
    assert curve[1:] == approx((errors**2 / 2).reshape(2, 100).mean(axis=1))
