"""How far theta has moved, and how much of that chance would explain."""

from typing import Any, NamedTuple

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import IS_STRAY, Coordinates
from streamsgd.learning.learner import Learner
from streamsgd.learning.merging import Move
from streamsgd.learning.optimizer import by_class

WITHDRAWING_MOVE = 4.0  # standard errors
_RELATIVE_EPSILON = 1e-4


class Point(NamedTuple):
    """Where a learner stood, and how far each of its terms may move by chance."""

    coordinates: Coordinates
    theta: Floats
    uncertainty: Floats

    @classmethod
    def of(cls, learner: Learner, cost: float) -> Point:
        problem = learner.problem()
        theta, uncertainty, *_ = learner.estimate(problem, cost)
        return cls(problem.coordinates, theta, uncertainty)

    def has_classes_of(self, other: Point) -> bool:
        return self.theta.shape[:-1] == other.theta.shape[:-1]

    def moved_since(self, earlier: Point | None, with_strays: bool = False) -> Floats:
        """By how much each term has changed, both being on today's scaling.

        On a stream each row of a stray category moves its term, and that says nothing of the model.
        """
        now = self.coordinates
        before: Any = 0.0
        if earlier and earlier.has_classes_of(self):
            before = by_class(Move(earlier.coordinates, now).theta, earlier.theta)
        moved = np.abs(by_class(now.to_terms, self.theta - before))
        return moved if with_strays else np.where(now.units[IS_STRAY], 0.0, moved)

    def standard_moves(self, earlier: Point | None, floor: float, moved: Any = None) -> float:
        """The largest move of a term, in standard errors. Infinite if the model is another one."""
        if earlier is None or not earlier.has_classes_of(self):
            return np.inf
        is_stray = self.coordinates.units[IS_STRAY] > 0
        if (self.coordinates.is_term & ~is_stray).sum() > earlier.coordinates.is_term.sum():
            return np.inf
        moved = self.moved_since(earlier) if moved is None else moved
        # Data without noise has no standard errors, and rounding must not pass for drift.
        return float((moved / np.maximum(self.uncertainty, floor / 100)).max())


class Target(NamedTuple):
    mean: float
    deviation: float


def default_epsilon(learner: Learner, target: Target) -> float:
    return _RELATIVE_EPSILON * (1.0 if learner.loss.traits.is_unitless else target.deviation)
