"""From a factor to coefficients: here scaling, baselines and penalties are applied."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats, Ints, kernel
from streamsgd.learning.coordinates import Coordinates
from streamsgd.learning.factor import Factor
from streamsgd.learning.state import State

_DEPENDENT = 1e-18  # the share of a term's squared length below which the others explain it all
_BARELY = 5e-3


class Penalty(State):
    """`l2 / 2 * sum(theta ** 2) + l1 * sum(|theta|)`, on the summed loss, intercept apart."""

    l1: float = 0.0
    l2: float = 0.0

    def cost(self, terms: Floats) -> float:
        return float(self.l2 / 2 * np.square(terms[1:]).sum() + self.l1 * np.abs(terms[1:]).sum())


@dataclass(frozen=True)
class Solution:
    terms: Floats
    dependent: Ints  # slots that the slots before them determine
    solved: Ints  # slots that took part
    factor: Factor  # over those

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.factor.triangle.diagonal()[:-1]))

    def barely_known(self, precision: float) -> Ints:
        """Slots that occur often, and yet have only so much precision beside those before them."""
        rows, weights = self.factor.as_rows()
        lengths, pivots = (weights[:, None] * rows * rows).sum(axis=0)[:-1], weights[:-1]
        return self.solved.compress((pivots <= precision) & (pivots <= _BARELY * lengths))

    @cached_property
    def variance_root(self) -> Floats:
        """A row for each slot; `root @ root.T` times the noise is the covariance of the terms."""
        root = np.zeros((len(self.terms), len(self.solved)))
        root[self.solved] = self.factor.variance_root()
        return root


def solve(factor: Factor, frame: Coordinates, penalty: Penalty) -> Solution:
    rows, weights = factor.as_rows()
    columns = np.column_stack((frame.to_term_columns(rows[:, :-1]), rows[:, -1]))
    lengths = (weights[:, None] * columns * columns).sum(axis=0)

    slots = np.flatnonzero(frame.is_term)
    reduced = Factor.empty(len(slots))
    reduced.take(columns[:, np.append(slots, -1)], weights)
    dependent = slots[reduced.set_aside(_DEPENDENT * lengths[slots])]
    if penalty.l2 > 0:
        reduced.take(np.eye(len(slots) + 1)[1:-1], np.full(max(len(slots) - 1, 0), penalty.l2))
    solution = reduced.solve()
    if penalty.l1 > 0 and len(slots):
        rows, weights = reduced.as_rows()
        residuals = rows[:, -1] - (rows[:, :-1] * solution).sum(axis=1)
        _descend(np.ascontiguousarray(rows.T), weights, penalty.l1, solution, residuals)
    terms = np.zeros(frame.layout.size)
    terms[slots] = solution
    return Solution(terms, dependent, slots, reduced)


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
