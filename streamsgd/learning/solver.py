"""From a factor to coefficients: here scaling, baselines and penalties are applied."""

import math
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, kernel
from streamsgd.learning.coordinates import IS_TERM, Coordinates, row_to_terms
from streamsgd.learning.factor import Factor, back_substitute, set_aside, take_row, weight_and_mean
from streamsgd.learning.state import State

_DEPENDENT = 1e-18  # the share of a term's squared length below which the others explain it all
_BARELY = 5e-3
_SPARE_ROWS = 8  # beyond one for each term, from which least squares is tame
_RIDGES = 10.0 ** np.arange(2, -11, -1)  # as shares of all the rows' curvature


class Penalty(State):
    """`l2 / 2 * sum(theta ** 2) + l1 * sum(|theta|)`, on the summed loss, intercept apart."""

    l1: float = 0.0
    l2: float = 0.0
    is_relative: bool = False  # whether weights count as if their mean were 1

    def clone(self) -> Self:
        return self

    def ridge(self, mean_weight: float) -> float:
        return self.l2 * mean_weight if self.is_relative else self.l2

    def cost(self, terms: Floats, mean_weight: float) -> float:
        squares, sizes = np.square(terms[1:]).sum(), np.abs(terms[1:]).sum()
        return float(self.ridge(mean_weight) / 2 * squares + self.l1 * sizes)


class Solution:
    """It costs the square of the terms; or the cube, with a ridge or with leading categories."""

    def __init__(
        self, factor: Factor, coordinates: Coordinates, penalty: Penalty, offset: float
    ) -> None:
        """`offset` is added to the intercept."""
        layout, size = coordinates.layout, len(factor.triangle)
        work = np.empty((size + 2, factor.triangle.shape[1]))
        self.terms = np.empty(size - 1)
        self._own_terms: Any = self.terms.data  # one number is far quicker to reach through this
        self.is_dependent = np.empty(size - 1, bool)  # on the slots before it; or it is no term
        self.triangle = work[:size]  # a factor's, over the terms
        self._given, self._penalty, self.offset = factor, penalty, offset
        triangle = factor.triangle, factor.places, factor.leading
        measures, out = (coordinates.units, layout.links), (self.terms, self.is_dependent)
        self._solve = partial(_solve, *triangle, *measures, work, *out)

    def solve(self, more_ridge: float = 0.0) -> Floats:
        """Again too, once the factor has taken in more rows."""
        penalty = self._penalty
        self._solve(more_ridge + (penalty.l2 and penalty.ridge(self._given.mean_weight)))
        if penalty.l1:
            rows, weights = self.factor.as_rows()
            residuals = rows[:, -1] - (rows[:, :-1] * self.terms).sum(axis=1)
            _descend(np.ascontiguousarray(rows.T), weights, penalty.l1, self.terms, residuals)
        self._own_terms[0] += self.offset
        return self.terms

    @property
    def is_tame(self) -> bool:
        return self._given.rows >= len(self.terms) + _SPARE_ROWS

    def taming_ridge(self) -> float:
        """With hardly more rows than terms, least squares is wild unless there is no noise.

        Then this is the ridge with the greatest marginal likelihood. Where the rows can't tell,
        a prior leans to the greater.
        """
        factor = self._given
        if self.is_tame:
            return 0.0
        self._solve(0.0)
        if factor.rows >= self.rank + _SPARE_ROWS or self.rank < 2:
            return 0.0
        curvature, _ = weight_and_mean(factor.triangle, factor.leading)
        if not curvature:  # there are only priors
            return 0.0

        def surprise(share: float) -> float:
            self._solve(share * curvature)
            _, *pivots, squares = self.triangle.diagonal().tolist()
            volume = sum(math.log(pivot / (share * curvature)) for pivot in pivots if pivot)
            fit = (factor.rows - 1) * math.log(squares or 1.0)
            return fit + volume + math.log1p(1 / share) / 2

        share: float = min(_RIDGES, key=surprise)
        return 0.0 if share == _RIDGES[-1] else share * curvature

    @cached_property
    def factor(self) -> Factor:
        size = len(self.triangle)
        blank = {"largest": np.zeros(size), "count": np.zeros(2)}
        return Factor(triangle=self.triangle, places=np.arange(size), **blank)

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.triangle.diagonal()[:-1]))

    def barely_known(self, precision: float) -> Flags:
        """Slots that occur often, and yet have only so much precision beside those before them."""
        rows, weights = self.factor.as_rows()
        lengths, pivots = (weights[:, None] * rows * rows).sum(axis=0)[:-1], weights[:-1]
        is_barely_known: Flags = (pivots <= precision) & (pivots <= _BARELY * lengths)
        return is_barely_known

    @cached_property
    def variance_root(self) -> Floats:
        """A row for each slot; `root @ root.T` times the noise is the covariance of the terms."""
        return self.factor.variance_root()


@kernel
def _solve(
    given: Floats,
    places: Ints,
    leading: int,
    units: Floats,
    links: Ints,
    work: Floats,
    terms: Floats,
    is_dependent: Flags,
    l2: float,
) -> None:
    """Take the factor's rows into another as rows of terms, and then the ridge."""
    size = len(given)
    triangle, row, limits, is_term = work[:size], work[size], work[size + 1], units[IS_TERM]
    for i in range(len(work)):
        for k in range(work.shape[1]):
            work[i, k] = 0.0
    for i in range(size):
        source, weight = given[i], given[i, i]
        if weight > 0:
            if leading:
                for slot in range(size):
                    row[slot] = source[places[slot]] if places[slot] != i else 1.0
            else:  # each slot is in its own place, and a plain copy is much quicker
                for slot in range(size):
                    row[slot] = source[slot]
                row[i] = 1.0
            row_to_terms(row, units, links)
            for slot in range(len(is_term)):
                value = row[slot] = row[slot] * is_term[slot]
                limits[slot] += _DEPENDENT * weight * value * value
            take_row(triangle, row, weight)
    set_aside(triangle, limits[: size - 1], row, is_dependent)
    for slot in range(1, size - 1 if l2 > 0 else 0):
        for k in range(size):
            row[k] = 0.0
        row[slot] = is_term[slot]
        take_row(triangle, row, l2)
    back_substitute(triangle, terms)


@kernel
def _descend(columns: Floats, weights: Floats, l1: float, theta: Floats, residuals: Floats) -> None:
    """The lasso by coordinate descent, which gives exact zeros."""
    for _ in range(10_000):
        gained = total = 0.0
        for j in range(len(theta)):
            length = pull = 0.0
            for i in range(j + 1):
                length += weights[i] * columns[j, i] * columns[j, i]
                pull += weights[i] * columns[j, i] * residuals[i]
            pull += length * theta[j]
            best = np.sign(pull) * max(abs(pull) - l1 * (j > 0), 0.0) / (length or 1.0)
            for i in range(j + 1):
                residuals[i] -= (best - theta[j]) * columns[j, i]
            gained += length * (best - theta[j]) ** 2
            total += length * best * best
            theta[j] = best
        if gained <= 1e-22 * total:
            break
