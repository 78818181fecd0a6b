"""What the learner asks of an optimizer."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from streamsgd.compiled import Bind, Floats, Ints, Step
from streamsgd.learning.coordinates import Coordinates
from streamsgd.learning.examples import Rows
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import Loss
from streamsgd.learning.merging import Move
from streamsgd.learning.solver import Penalty, Solution
from streamsgd.learning.state import State


@dataclass(slots=True)
class Problem:
    """What is being minimised, and in which coordinates."""

    coordinates: Coordinates
    loss: Loss
    penalty: Penalty


class Estimate(NamedTuple):
    theta: Floats  # in slots; with more than two classes, a row for each
    uncertainty: Floats  # how far each term may move by chance alone
    solution: Solution | None = None  # where the optimizer knows the covariance
    noise: float = 1.0  # what that covariance is multiplied by


class Stride(NamedTuple):
    """How an optimizer ends a replay's epoch."""

    proposal: Floats  # the theta that drift is measured to
    shortfall: float = 0.0  # the mean cost that is evidently still to be gained


class Optimizer(State):
    # Whether it keeps all the curvature. Then it reaches the optimum, needs a slot for each gap,
    # and costs too much past some number of terms.
    is_exact: ClassVar[bool] = False
    # Whether the user sets its rate. Then it can diverge or stall, and a merge is a mere average.
    has_rate: ClassVar[bool] = False

    @abstractmethod
    def updater(self, rows: Rows, problem: Problem, bind: Bind) -> Step:
        """What makes one update for each row, in order."""

    @abstractmethod
    def theta_source(self, problem: Problem) -> Callable[[], Floats]:
        """What gives theta, in slots, for as long as nothing happens but live rows being learned.

        The coordinates must be refreshed first. The array is to be read, and not kept.
        """

    @abstractmethod
    def estimate(self, problem: Problem, cost: float) -> Estimate:
        """Theta with its uncertainty, given what a row has lately cost."""

    @abstractmethod
    def widen(self, at: int, count: int) -> None:
        """Make room for new features."""

    @classmethod
    @abstractmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        """What all these know, in the coordinates that the moves lead to."""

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

    @property
    def room(self) -> int:
        """The most rows that an update may be given. The scaler is not to run ahead of those."""
        return sys.maxsize

    def without_sample(self) -> Self:
        """It may share its arrays, as may the `outline`."""
        return self

    def outline(self, problem: Callable[[], Problem]) -> Self:
        return self.without_sample()

    def settle(self, problem: Problem) -> None:
        """Finish a merge, whose parts had each taken their rows in at a theta of their own."""

    def for_many_terms(self, problem: Problem) -> Optimizer:
        """One that goes on from here at a cost that does not grow with the terms."""
        return self

    def would_lead(self, column: str, labels: Mapping[str, int]) -> bool:
        """Whether it gains by putting this column first, given how many categories each has."""
        return False

    def arrange(self, layout: Layout, leader: str | None = None) -> None:
        """Follow a new layout, or put another column first."""

    def end_live_epoch(self, problem: Problem) -> float:
        """The shortfall that so many rows of a stream have shown."""
        return 0.0

    def go_live(self) -> None:
        """Rows that belong to no replay follow."""

    def restarted(self, problem: Problem, lost: Ints) -> Optimizer:
        """One for after a change, which keeps only a weak prior, and nothing of the `lost` slots.

        So features that few rows have stay as they were until rows say otherwise.
        """
        raise NotImplementedError


def by_class(function: Callable[[Floats], Floats], theta: Floats) -> Floats:
    """Of one theta, or of each class's."""
    return function(theta) if theta.ndim == 1 else np.array([function(own) for own in theta])


def jitter(rates: Floats, noise: float) -> Floats:
    """At a given rate theta never rests: it strays from the optimum by up to this much."""
    return 3 * math.sqrt(noise / 2) * np.sqrt(rates)
