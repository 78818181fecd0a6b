"""What the learner asks of an optimizer."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import Coordinates, Move
from streamsgd.learning.examples import Rows
from streamsgd.learning.losses import Loss
from streamsgd.learning.solver import Penalty, Solution
from streamsgd.learning.state import State
from streamsgd.learning.tracker import Tracker


@dataclass(frozen=True)
class Problem:
    """What is being minimised, and in which coordinates."""

    frame: Coordinates
    loss: Loss
    penalty: Penalty


class Estimate(NamedTuple):
    theta: Floats  # in slots
    uncertainty: Floats  # how far each term may move by chance alone
    solution: Solution | None = None  # where the optimizer knows the covariance
    noise: float = 1.0  # what that covariance is multiplied by


class Stride(NamedTuple):
    """How an optimizer ends a replay's epoch."""

    proposal: Floats  # the theta that drift is measured to
    shortfall: float = 0.0  # the mean cost that is evidently still to be gained


class Optimizer(State):
    @abstractmethod
    def learn(self, rows: Rows, problem: Problem, tracker: Tracker | None) -> None:
        """One update for each row, in order."""

    @abstractmethod
    def estimate(self, problem: Problem, cost: float) -> Estimate:
        """The model, given what a row has lately cost."""

    @abstractmethod
    def widen(self, at: int, count: int) -> None:
        """Make room for new features."""

    @classmethod
    @abstractmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        """What all these know, in the frame that the moves lead to."""

    @abstractmethod
    def scale(self, share: float) -> None:
        """Keep this share of the evidence."""

    @abstractmethod
    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        """A replay's epoch begins, which may repeat the rows of the last one."""

    @abstractmethod
    def end_epoch(self, problem: Problem, cost: float) -> Stride:
        """A replay's epoch has ended, at this summed cost."""

    @property
    def diverged(self) -> bool:
        return False

    def end_live_epoch(self, problem: Problem) -> float:
        """The shortfall that so many rows of a stream have shown."""
        return 0.0

    def go_live(self) -> None:
        """Rows that belong to no replay follow."""

    def forget(self) -> None:
        """The world has changed: keep what is known only as a starting point."""


def jitter(rates: Floats, noise: float) -> Floats:
    """At a given rate theta never rests: it strays from the optimum by up to this much."""
    return 3 * math.sqrt(noise / 2) * np.sqrt(rates)


def weighted_mean(values: Sequence[Floats], weights: Sequence[Floats]) -> Floats:
    total = np.sum(weights, axis=0)
    shares = np.divide(weights, total, out=np.zeros(np.shape(weights)), where=total > 0)
    mean: Floats = (np.array(values) * shares).sum(axis=0)
    return mean
