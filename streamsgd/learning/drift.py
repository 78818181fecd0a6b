"""How far theta has moved, and how much of that chance would explain."""

from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import Coordinates
from streamsgd.learning.learner import Learner
from streamsgd.learning.merging import Move

WITHDRAWING_MOVE = 4.0  # standard errors
_RELATIVE_EPSILON = 1e-4


class Point(NamedTuple):
    """Where a learner stood, and how far each of its terms may move by chance."""

    coordinates: Coordinates
    theta: Floats
    uncertainty: Floats
    changes: int

    @classmethod
    def of(cls, learner: Learner, cost: float) -> "Point":
        problem = learner.problem()
        estimate = learner.estimate(problem, cost)
        return cls(
            problem.coordinates, estimate.theta, estimate.uncertainty, learner.tracker.changes
        )

    def moved_since(self, earlier: "Point | None") -> Floats:
        """By how much each term has changed, both being on today's scaling."""
        before = (
            Move(earlier.coordinates, self.coordinates).theta(earlier.theta) if earlier else 0.0
        )
        return np.abs(self.coordinates.to_terms(self.theta - before))


class Target(NamedTuple):
    mean: float
    deviation: float


def default_epsilon(learner: Learner, target: Target) -> float:
    return _RELATIVE_EPSILON * (1.0 if learner.loss.traits.is_unitless else target.deviation)


def standard_moves(
    now: Point, earlier: Point | None, floor: float, moved: Floats | None = None
) -> float:
    """The largest move of a term, in standard errors. Infinite if the model is another one.

    `moved` is `now.moved_since(earlier)`, for a caller that has it.
    """
    if earlier is None or now.changes > earlier.changes:
        return np.inf
    if now.coordinates.is_term.sum() > earlier.coordinates.is_term.sum():
        return np.inf
    moved = now.moved_since(earlier) if moved is None else moved
    # Data without noise has no standard errors, and rounding must not pass for drift.
    return float((moved / np.maximum(now.uncertainty, floor / 100)).max())
