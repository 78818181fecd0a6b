"""How far theta has moved, and how much of that chance would explain."""

from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import Coordinates, Move
from streamsgd.learning.learner import Learner
from streamsgd.learning.losses import LOGISTIC, POISSON

WITHDRAWING_MOVE = 4.0  # standard errors
_RELATIVE_EPSILON = 1e-4


class Point(NamedTuple):
    """Where a learner stood, and how far each of its terms may move by chance."""

    frame: Coordinates
    theta: Floats
    uncertainty: Floats
    changes: int

    @classmethod
    def of(cls, learner: Learner, cost: float) -> "Point":
        problem = learner.problem()
        estimate = learner.estimate(problem, cost)
        return cls(problem.frame, estimate.theta, estimate.uncertainty, learner.tracker.changes)

    def moved_since(self, earlier: "Point | None") -> Floats:
        """By how much each term has changed, both being on today's scaling."""
        before = Move(earlier.frame, self.frame).theta(earlier.theta) if earlier else 0.0
        return np.abs(self.frame.to_terms(self.theta - before))


class Target(NamedTuple):
    mean: float
    deviation: float


def default_epsilon(learner: Learner, target: Target) -> float:
    is_unitless = learner.loss.kind in (LOGISTIC, POISSON)
    return _RELATIVE_EPSILON * (1.0 if is_unitless else target.deviation)


def standard_moves(
    now: Point, earlier: Point | None, floor: float, moved: Floats | None = None
) -> float:
    """The largest move of a term, in standard errors. Infinite if the model is another one.

    `moved` is `now.moved_since(earlier)`, for a caller that has it.
    """
    if earlier is None or now.changes > earlier.changes:
        return np.inf
    if now.frame.is_term.sum() > earlier.frame.is_term.sum():
        return np.inf
    moved = now.moved_since(earlier) if moved is None else moved
    # Data without noise has no standard errors, and rounding must not pass for drift.
    return float((moved / np.maximum(now.uncertainty, floor / 100)).max())
