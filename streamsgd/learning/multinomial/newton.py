"""The theta that fits a memory best, by truncated Newton steps, with the shrinkage it favours."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.factor import Factor
from streamsgd.learning.layout import COLUMN
from streamsgd.learning.multinomial.design import Pairs, dot
from streamsgd.learning.multinomial.memory import Memory, ratios_of
from streamsgd.learning.optimizer import Problem
from streamsgd.learning.ridge import INTERCEPTS_PRIOR, groups_of
from streamsgd.learning.state import widened
from streamsgd.learning.sums import core_of

_MOST_STEPS, _MOST_HALVINGS, _MOST_DIRECTIONS = 100, 30, 100
_MOST_FOR_NUMBERS = 1.0  # the shrinkage of dense ones, and that which scikit-learn gives them
_TRUNCATED = 0.25  # of the mean gain of the directions so far, as in Nash and Sofer (1990)


class Prior:
    """The same for every class. What shares a shrinkage, in rows, is as for two classes."""

    def __init__(
        self, problem: Problem, units: Floats, shrinkage: Mapping[str, float], weight: float
    ) -> None:
        layout = problem.coordinates.layout
        self._layout, self.unit = layout, weight if problem.penalty.is_relative else 1.0
        self.core = core_of(layout)
        self.names, self.groups = groups_of(layout), layout.links[COLUMN].copy()
        self.groups[: 1 + layout.dense] = len(self.names) - 1
        self.shrinkage = np.array([shrinkage.get(name, 1.0) for name in self.names])
        self.is_shrunk = np.ones(layout.size, bool)
        self.is_shrunk[0] = self.is_shrunk[layout.cells] = False
        self._l2 = problem.penalty.ridge(weight) * ratios_of(units, problem.coordinates)
        self._l2[layout.cells] = 0.0
        self._l2[0] = INTERCEPTS_PRIOR * self.unit

    @property
    def _own(self) -> Floats:
        own: Floats = np.maximum(self.shrinkage[self.groups] * self.unit * self.is_shrunk, self._l2)
        return own[:, None]

    @property
    def diagonal(self) -> Floats:
        diagonal = self._own
        if basis := self._layout.basis:
            rows, columns, values = basis.prior
            diagonal[self._layout.cells, 0] = values[rows == columns] * self.unit
        return diagonal

    def times(self, theta: Floats) -> Floats:
        product, cells = self._own * theta, self._layout.cells
        if basis := self._layout.basis:
            rows, columns, values = basis.prior
            bounds = rows.searchsorted(np.arange(cells.stop - cells.start + 1))
            product[cells] = Pairs(bounds, columns, values * self.unit).times(theta[cells])
        return product

    def favoured(self, theta: Floats, curvature: Floats) -> Floats:
        """MacKay's (1992) update, which counts one more effect so that none is shut out for good.

        Only differences between classes show, so one class's effects don't count. Each coefficient
        is judged by its own curvature, which overrates what is known of correlated numbers.
        """
        classes, count = theta.shape[1], len(self.names)
        known = (curvature / (curvature + self.diagonal)).sum(axis=1) * (1 - 1 / classes)
        effects = np.bincount(self.groups, known * self.is_shrunk, count)
        squares = np.bincount(self.groups, np.square(theta).sum(axis=1) * self.is_shrunk, count)
        favoured: Floats = (effects + 1) / (squares + 1)
        favoured[-1] = min(favoured[-1], _MOST_FOR_NUMBERS)
        return favoured


class _Guess(NamedTuple):
    theta: Floats
    cost: float  # of the sample
    chances: Floats


class SoftmaxFit:
    def __init__(self, memory: Memory, prior: Prior) -> None:
        self._memory, self._prior, self._design = memory, prior, memory.design()
        self._squares = self._design.pairs.squared()
        self._correlation: tuple[Pairs, Floats] | None = None

    def solve(self, tolerance: float) -> Floats:
        """Until a step gains less than this share of the cost. Afterwards `gain` is the share that
        all steps gained, and `curvature` is that of each coefficient, without the prior.
        """
        point, prior, self.gain = self._at(self._memory.theta), self._prior, 0.0
        for _ in range(_MOST_STEPS):
            curvatures = self._design.curvatures(point.chances)
            self.curvature = self._squares.summed(curvatures, len(point.theta))
            self.curvature += self._memory.stiffness
            self._correlation = self._correlation or self._correlated(curvatures.mean(axis=1))
            point, gained = self._stepped(point)
            gain = gained / (point.cost + prior.unit)
            self.gain += gain
            if gain <= tolerance:
                break
            prior.shrinkage = prior.favoured(point.theta, self.curvature)
        return point.theta

    def _correlated(self, curvatures: Floats) -> tuple[Pairs, Floats]:
        """The inverse of the classes' mean curvature among the core, and that one's diagonal."""
        core = self._prior.core
        factor, numbers = Factor.empty(core), self._design.pairs.dense(core)
        factor.take(widened(numbers, core, 1), curvatures)
        factor.take(
            np.eye(core, core + 1),
            (self._memory.stiffness + self._prior.diagonal).mean(axis=1)[:core],
        )
        root = factor.variance_root()
        inverse = Pairs.of(Pairs.of(root).times(root.T.copy()))
        return inverse, (self.curvature + self._prior.diagonal).mean(axis=1, keepdims=True)[:core]

    def _preconditioner(self) -> Callable[[Floats], Floats]:
        """Each coefficient has its own curvature, and all classes' numbers the same correlation."""
        assert self._correlation
        (inverse, mean), inverses = self._correlation, 1 / (self.curvature + self._prior.diagonal)
        scales = np.sqrt(mean * inverses[: len(mean)])

        def preconditioned(pull: Floats) -> Floats:
            step: Floats = pull * inverses
            step[: len(mean)] = scales * inverse.times(scales * pull[: len(mean)])
            return step

        return preconditioned

    def _at(self, theta: Floats) -> _Guess:
        return _Guess(theta, *self._design.at(theta))

    def _stiffened(self, theta: Floats) -> Floats:
        return self._prior.times(theta) + self._memory.stiffness * theta

    def _stepped(self, point: _Guess) -> tuple[_Guess, float]:
        """With what the step was expected to gain."""
        pull = self._memory.pull - self._stiffened(point.theta)
        slopes = self._design.pairs.summed(self._design.slopes(point.chances), len(pull))
        step = self._newton_step(point, pull - slopes)
        for _ in range(_MOST_HALVINGS):
            reached, saved = (
                self._at(point.theta + step),
                dot(pull - self._stiffened(step) / 2, step),
            )
            if reached.cost - saved <= point.cost * (1 + 1e-12):
                return reached, dot(pull - slopes, step) / 2
            step /= 2
        return point, 0.0

    def _newton_step(self, point: _Guess, left: Floats) -> Floats:
        """By conjugate gradients."""
        preconditioned, step = self._preconditioner(), np.zeros_like(left)
        direction, gained = preconditioned(left), 0.0
        length = dot(left, direction)
        for count in range(1, _MOST_DIRECTIONS + 1):
            bent = self._design.bent(point.chances, direction) + self._stiffened(direction)
            if not 0 < (curvature := dot(direction, bent)) < np.inf:
                break
            reach = length / curvature
            step += reach * direction
            left -= reach * bent
            gained += reach * length
            if reach * length <= _TRUNCATED * gained / count:
                break
            downhill = preconditioned(left)
            before, length = length, dot(left, downhill)
            direction = downhill + length / before * direction
        return step
