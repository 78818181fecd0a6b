"""Checks a factor's parabolas against a sample of its rows, and makes them anew if they are stale.

Nothing here may depend on the scaler or on empty slots, which can be ahead of the rows.
"""

from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats, kernel
from streamsgd.learning import losses
from streamsgd.learning.factor import Factor
from streamsgd.learning.optimizer import Problem
from streamsgd.learning.sample import (
    CHANCE,
    CURVATURE,
    RESPONSE,
    TARGET,
    WEIGHT,
    RowSample,
    influence_of,
)

_MOST_STEPS, _MOST_HALVINGS = 30, 60
_SETTLED = 0.05  # a Newton step that moves scores by less, in bends of the loss, is the last
_NEGLIGIBLE = 0.01  # of the variance that theta would have if all rows were kept
_YOUNG_RIDGE, _EVENTS_PER_TERM = 4.0, 6.0  # an event is a row of the rarer class, or a count over 0
_FAINT = 1e-9  # of a row: a ridge that only settles what the rows leave open
_LEAST_SPREAD = 1e-6  # as a share of how far targets typically lie from their median, if at all
_INTERCEPT_RIDGE = 0.01  # keeps the intercept finite while there has been only one class


class Relinearisation:
    """Its thetas are in slots, for shifted values, and leave the offset out."""

    def __init__(
        self, sample: RowSample, factor: Factor, problem: Problem, offset: float, terms: int
    ) -> None:
        self._sample, self._factor, self._offset, self._terms = sample, factor, offset, terms
        self._problem, self._loss = problem, problem.loss
        columns, self._facts = sample.rows
        self._columns = np.ascontiguousarray(columns)
        self._target, self._weights = self._facts[TARGET], self._facts[WEIGHT]

    @np.errstate(all="ignore")
    def run(self) -> float:
        """Returns the ridge that keeps a young model from overconfidence, for weights near 1."""
        sample, young_ridge = self._sample, self._young_ridge()
        ridge = self._ridge_rows(young_ridge)
        known = _with(self._factor, *ridge)
        scores = self._scores(known.solution())
        self._measure_spread(scores)
        variances = known.variances(self._columns)
        if self._is_stale(known, scores, variances):
            self._refit(known, ridge)
            known, sample.refitted = _with(self._factor, *ridge), self._factor.rows
            scores, variances = self._scores(known.solution()), known.variances(self._columns)
        slopes, curvatures = self._derivatives(scores)
        influence = influence_of(slopes, curvatures, variances, losses.bend(self._loss.values))
        sample.thin(np.nan_to_num(influence, posinf=0.0), np.lexsort((scores, slopes > 0)))
        return young_ridge

    def _young_ridge(self) -> float:
        """It fades as events come, and from six for each term on the batch fit is served."""
        traits, base = self._loss.traits, self._sample.base
        if not traits.is_unitless:
            return 0.0
        weights = self._weights / self._factor.mean_weight
        events = weights[self._target > 0].sum()
        if traits.has_classes:
            events = min(events, weights[self._target <= 0].sum())
        new_terms = self._terms - base.rows
        return _YOUNG_RIDGE * max(new_terms / (float(events) + 1) - 1 / _EVENTS_PER_TERM, 0.0)

    def _ridge_rows(self, young_ridge: float) -> tuple[Floats, Floats]:
        """The ridge that will be served, near enough: by the sample's own deviations."""
        problem, columns, unit = self._problem, self._columns, self._factor.mean_weight
        shares = self._weights / self._weights.sum()
        means, squares = (columns * shares).sum(axis=1), (columns * columns * shares).sum(axis=1)
        scales, numbers = np.ones(len(means)), problem.coordinates.numbers
        if problem.coordinates.scaler.standardize:
            scales[numbers] = np.maximum(squares - means * means, 0.0)[numbers]
        weights = (problem.penalty.ridge(unit) + young_ridge * unit) * scales * (squares > 0)
        weights += _FAINT * unit * losses.unit_curvature(self._loss.values) * squares
        rows = np.eye(len(means), len(means) + 1)
        rows[0, :-1], weights[0] = means, _INTERCEPT_RIDGE * unit * self._loss.traits.is_unitless
        return rows, weights

    def _is_stale(self, known: Factor, scores: Floats, variances: Floats) -> bool:
        """Whether the parabolas put theta further off than the luck of the sample would.

        Both are squared lengths of an error in the gradient, measured by theta's covariance.
        """
        facts, (slopes, _) = self._facts, self._derivatives(scores)
        errors = self._weights * (slopes - facts[CURVATURE] * (scores - facts[RESPONSE]))
        gradient = (self._columns * errors).sum(axis=1, keepdims=True)
        luck = (1 - facts[CHANCE] + _NEGLIGIBLE) * (self._weights * slopes) ** 2 * variances
        return not known.variances(gradient).item() < luck.sum()

    def _refit(self, known: Factor, ridge: tuple[Floats, Floats]) -> None:
        """Newton's method on the sample. Its last parabolas become the factor's."""
        rows, weights = _with(self._sample.base, *ridge).as_rows()
        prior = np.ascontiguousarray(rows[weights > 0].T), weights[weights > 0]
        theta = known.solution()  # stale parabolas can put it anywhere, so it is a step from zero
        theta *= self._reach(np.zeros(len(theta)), theta, *prior)
        for steps in range(1, _MOST_STEPS + 1):
            scores = self._scores(theta)
            self._measure_spread(scores)
            slopes, curvatures = self._derivatives(scores)
            responses, weights = scores - slopes / curvatures, self._weights * curvatures
            fresh = self._factor_of(responses, weights)
            step = _with(fresh, *ridge).solution() - theta
            moves = _products(self._columns, step)
            tolerance = _SETTLED * losses.bend(self._loss.values)
            if not (weights * moves * moves).sum() > tolerance**2 * weights.sum():
                break
            reach = self._reach(theta, step, *prior)
            theta += reach * step
            if steps == _MOST_STEPS or not reach:  # the whole step, to be served, may be wild
                responses -= (1 - reach) * moves
                fresh = self._factor_of(responses, weights)
                break
        if np.isfinite(fresh.triangle).all():
            fresh.drop_rounding()
            self._factor.triangle[:] = fresh.triangle
            self._facts[RESPONSE], self._facts[CURVATURE] = responses, curvatures

    def _factor_of(self, responses: Floats, weights: Floats) -> Factor:
        rows = np.column_stack((self._columns.T, responses - self._offset))
        return _with(self._sample.base, rows, weights)

    def _reach(self, theta: Floats, step: Floats, prior: Floats, weights: Floats) -> float:
        """A share of the step that lowers the cost, told by slopes, since outliers drown costs."""
        scores, moves = self._scores(theta), _products(self._columns, step)
        errors, changes = _products(prior, theta) - prior[-1], _products(prior, step)

        def slope_at(reach: float) -> float:
            of_rows = self._weights * self._derivatives(scores + reach * moves)[0] * moves
            return float(of_rows.sum() + (weights * (errors + reach * changes) * changes).sum())

        reach, far = 1.0, slope_at(1.0)
        for _ in range(_MOST_HALVINGS):
            if far <= 0 or far + (near := slope_at(reach / 2)) <= 0:  # the cost is convex
                return reach
            reach, far = reach / 2, near
        return 0.0

    def _measure_spread(self, scores: Floats) -> None:
        """The median absolute error, without the smallest one for each term (Hill and Holland)."""
        if not losses.has_spread(self._loss.values):
            return
        errors = np.abs(scores - self._target)
        order = errors.argsort(kind="stable")
        below = np.cumsum(self._weights[order])
        level = min((1 + self._terms / self._factor.rows) / 2, 1.0)
        if median := max(errors[order[below.searchsorted(level * below[-1])]], self._least_spread):
            self._loss.values[losses.MEDIAN] = median
            losses.take_up_median(self._loss.values, self._factor.rows / self._terms)

    @cached_property
    def _least_spread(self) -> float:
        """Where most targets are the same, the spread and their errors would shrink without end."""
        apart = np.sort(np.abs(self._target - np.sort(self._target)[len(self._target) // 2]))
        return _LEAST_SPREAD * float(apart[(np.count_nonzero(apart == 0) + len(apart) - 1) // 2])

    def _scores(self, theta: Floats) -> Floats:
        return _products(self._columns, theta) + self._offset

    def _derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        slopes, curvatures = np.empty((2, len(scores)))
        _differentiate(self._loss.values, scores, self._target, slopes, curvatures)
        return slopes, curvatures


def _with(factor: Factor, rows: Floats, weights: Floats) -> Factor:
    total = factor.clone()
    total.take(rows, weights)
    return total


def _products(columns: Floats, theta: Floats) -> Floats:
    products = np.zeros(columns.shape[1])
    _add_products(columns, theta, products)
    return products


@kernel
def _add_products(columns: Floats, theta: Floats, products: Floats) -> None:
    for slot in range(len(theta)):
        for i in range(len(products)):
            products[i] += theta[slot] * columns[slot, i]


@kernel
def _differentiate(
    loss: Floats, scores: Floats, target: Floats, slopes: Floats, curvatures: Floats
) -> None:
    for i in range(len(scores)):
        _, slopes[i], curvatures[i] = losses.evaluate(loss, scores[i], target[i])
