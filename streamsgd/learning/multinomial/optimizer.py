"""Multinomial logistic regression, a row at a time.

Each row joins the memory, and moves theta by a cheap step. Whenever the rows have grown by a good
share, theta becomes the batch fit to the memory.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from streamsgd.compiled import Bind, Floats, Ints, Step, inlined, kernel
from streamsgd.learning.coordinates import CENTRE, FACTOR, Coordinates
from streamsgd.learning.examples import Rows
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import CERTAIN
from streamsgd.learning.merging import Move, weighted_mean
from streamsgd.learning.multinomial.design import place_of, score_row, signed, softmax
from streamsgd.learning.multinomial.memory import (
    CLASS,
    PAIRS,
    WEIGHT,
    Memory,
    leverage_of,
    ratios_of,
    rebased,
    sift,
    units_of,
)
from streamsgd.learning.multinomial.newton import Prior, SoftmaxFit
from streamsgd.learning.optimizer import Estimate, Optimizer, Problem, Stride, jitter
from streamsgd.learning.state import Array, widened

_GROWTH, _MOST_ROWS = 1 / 3, 1 << 16  # from one fit to the next
# Shares of the cost: what a stream's fit may leave to be gained, and what a replay's may.
_ROUGH, _NEGLIGIBLE = 3e-3, 1e-5
_TINY, _ROUNDING = 1 << 13, 1e-20  # with so few products, a fit to the last digit costs nothing


class Multinomial(Optimizer):
    """Its thetas, as others get them, have a row for each class."""

    name: Literal["multinomial"] = "multinomial"
    memory: Memory
    earlier: Memory | None = None  # the part of it from before the dataset that is replayed
    curvature: Array  # of each coefficient by itself
    shrinkage: dict[str, float] = {}
    mean_weight: float = 1.0  # as of the last fit
    due: int = 1  # the rows until the next fit
    # Theta rests during each of a replay's later epochs, which is one step.
    reach: float | None = None  # the share of a whole step that is taken
    gain: float = math.inf  # that the last one promised

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        memory = Memory.empty(np.outer((0.0, 1.0), np.ones(layout.size)), np.empty(0))
        return cls(memory=memory, curvature=memory.theta.copy())

    @classmethod
    def after(cls, theta: Floats, two: Floats, mean_weight: float, problem: Problem) -> Self:
        """One that goes on from a model of these two classes, which serves this theta."""
        coordinates, order = problem.coordinates, two.argsort()
        memory = Memory.empty(coordinates.units[[CENTRE, FACTOR]], two[order])
        memory.theta = np.outer(theta, np.array([-0.5, 0.5])[order])
        new = cls(memory=memory, curvature=memory.stiffness, mean_weight=mean_weight)
        return new.with_made_up_rows(problem)

    def with_made_up_rows(self, problem: Problem) -> Self:
        """One that serves the same and can go on, and holds none of the real rows."""
        memory = Memory.empty(units_of(problem.coordinates), self.classes)
        memory.theta = rebased(self.memory.theta, self.memory.units, memory.units)
        curvature = memory.make_up_rows(problem.coordinates, self.mean_weight)
        new = self.model_copy(update={"memory": memory, "earlier": None, "curvature": curvature})
        memory.pull += new._prior(problem).times(memory.theta)
        return new

    @property
    def classes(self) -> Floats:
        return self.memory.classes

    @property
    def room(self) -> int:
        return sys.maxsize if self.reach else self.due

    def updater(self, rows: Rows, problem: Problem, bind: Bind) -> Step:
        return partial(self._learn, rows, problem)

    def _learn(self, rows: Rows, problem: Problem) -> None:
        memory, count, start = self.memory, len(rows.target), 0
        cells, is_live = problem.coordinates.layout.cells, self.reach is None
        pairs = count + rows.numbers.size + len(rows.slots)
        slots, values, scaled = np.empty(pairs, np.int64), np.empty(pairs), np.empty(pairs)
        while start < count:
            table = np.empty((min(count, max(memory.most_rows - len(memory.sample), 1)), PAIRS + 1))
            tally, work = np.array([memory.rows, memory.weight]), np.empty((3, len(memory.classes)))
            prior = self._prior(problem).diagonal
            how = self.curvature, prior[:, 0].copy(), cells.start, cells.stop, is_live
            model, out = (
                (memory.classes, memory.allowances, memory.units, memory.sieve, how),
                (table, slots, values),
            )
            start, held, paired = _update(model, tuple(rows), start, (tally, scaled, work), out)
            memory.rows, memory.weight = tally.tolist()
            memory.hold(table[:held], slots[:paired], values[:paired])
            if is_live and not memory.allowances.all():  # steps know too little of the older rows
                self._fit(problem, _ROUGH)
            if held and len(memory.sample) >= memory.most_rows:
                memory.thin(self.curvature + self._prior(problem).diagonal, is_thrifty=is_live)
            if start < count and rows.target[start] not in memory.classes:
                self._admit(rows.target.item(start))
        self.due -= count * is_live
        if self.due <= 0:
            problem.coordinates.refresh()
            self.settle(problem)

    def _admit(self, new: float) -> None:
        """A class, which begins about as likely as one row among all."""
        at = self.memory.admit(new)
        self.memory.theta[0, at] = -math.log(1 + self.memory.rows)
        self.curvature = widened(self.curvature, at, 1)
        if self.earlier:
            self.earlier.admit(new)

    def _prior(self, problem: Problem) -> Prior:
        return Prior(problem, self.memory.units, self.shrinkage, self.mean_weight)

    def _fit(self, problem: Problem, tolerance: float) -> float:
        """Returns the share of the cost that it gained."""
        memory, self.mean_weight = self.memory, self.memory.mean_weight
        memory.renew_allowances()
        newton = SoftmaxFit(memory, prior := self._prior(problem))
        memory.theta, self.curvature = newton.solve(tolerance), newton.curvature
        used = np.unique(prior.groups[self.curvature.any(axis=1)])
        self.shrinkage = {prior.names[group]: prior.shrinkage.item(group) for group in used}
        return newton.gain

    def settle(self, problem: Problem) -> None:
        if self.reach is None and len(self.memory.sample):
            self.memory.rebase(units_of(problem.coordinates))
            self._fit(problem, _ROUGH)
        self.due = max(math.ceil(min(self.memory.rows * _GROWTH, _MOST_ROWS)), 1)

    def _in_slots(self, coordinates: Coordinates) -> Floats:
        """Only differences between classes count, so each slot's mean over them is made 0."""
        if not len(self.classes):
            return np.zeros(coordinates.layout.size)
        theta = rebased(self.memory.theta, self.memory.units, coordinates.units)
        theta -= theta.mean(axis=1, keepdims=True)
        return theta.T.copy()

    def theta_source(self, problem: Problem) -> Callable[[], Floats]:
        return partial(self._in_slots, problem.coordinates)

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        coordinates, precision = problem.coordinates, self.curvature + self._prior(problem).diagonal
        variances = self.mean_weight / precision.T * ratios_of(self.memory.units, coordinates)
        return Estimate(self._in_slots(coordinates), jitter(variances, 1.0))

    def widen(self, at: int, count: int) -> None:
        for memory in filter(None, (self.memory, self.earlier)):
            memory.widen(at, count)
        self.curvature = np.insert(self.curvature, [at] * count, 0.0, axis=0)

    def arrange(self, layout: Layout, leader: str | None = None) -> None:
        for memory in filter(None, (self.memory, self.earlier)):
            memory.units[FACTOR, layout.first_indicator :] = 1.0

    @classmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        """Its theta is only a start for `settle`, unless a replay has all parts at the same."""
        classes = np.unique(np.concatenate([part.classes for part, _ in parts]))
        fullest = max((part for part, _ in parts), key=lambda part: part.memory.rows)
        units = units_of(parts[0][1].target)
        memory, earlier = Memory.empty(units, classes), Memory.empty(units.copy(), classes)
        bare = [p.memory.without_rows(p.curvature).moved(move, classes) for p, move in parts]
        curvatures = [own.stiffness for own in bare]
        for part, move in parts:
            memory.add(part.memory.moved(move, classes))
            if part.earlier:
                earlier.add(part.earlier.moved(move, classes))
        weights = [own.stiffness + 1e-300 * (own.theta != 0) for own in bare]
        memory.theta = earlier.theta = weighted_mean([own.theta for own in bare], weights)
        new = {
            "memory": memory,
            "earlier": earlier.clone() if earlier.rows else None,
            "curvature": np.sum(curvatures, axis=0),
            "reach": fullest.reach if all(part.reach for part, _ in parts) else None,
        }
        return fullest.model_copy(update=new)

    def scale(self, share: float) -> None:
        for memory in filter(None, (self.memory, self.earlier)):
            memory.scale(share)
        self.curvature *= share
        self.due = math.ceil(self.due * share)

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        """A row seen twice is not more evidence, so each epoch gathers it afresh."""
        memory = self.memory
        if not repeats:
            self.go_live()
            self.earlier = memory.clone() if memory.rows else None
            return
        self.memory = Memory.empty(memory.units, memory.classes)
        self.memory.theta = memory.theta
        if self.earlier:
            self.earlier.rebase(memory.units.copy())
            self.memory.add(self.earlier)

    def go_live(self) -> None:
        self.reach, self.earlier, self.gain = None, None, math.inf

    def end_epoch(self, problem: Problem, cost: float) -> Stride:
        """Step toward the fit, and only half as far once a step has left more to gain; or rest."""
        memory, shrinkage = self.memory, self.shrinkage
        if len(memory.sample):
            memory.rebase(units_of(problem.coordinates))
            theta, is_tiny = memory.theta, len(memory.slots) * len(memory.classes) <= _TINY
            gain = self._fit(problem, _ROUNDING if is_tiny else _NEGLIGIBLE)
            if self.reach is None:
                self.reach = 1.0
            elif gain <= 10 * _NEGLIGIBLE:
                memory.theta, self.shrinkage = theta, shrinkage
            else:
                self.reach, self.gain = self.reach / (2 if gain > self.gain else 1), gain
                memory.theta = theta + self.reach * (memory.theta - theta)
        return Stride(self._in_slots(problem.coordinates))

    def outline(self, problem: Callable[[], Problem]) -> Self:
        return self._without_rows(problem())

    def _without_rows(self, problem: Problem) -> Self:
        against = self._prior(problem).times(self.memory.theta)
        memory = self.memory.without_rows(self.curvature, against)
        return self.model_copy(update={"memory": memory, "earlier": None})

    def restarted(self, problem: Problem, lost: Ints) -> Self:
        """A logit is seldom off by more than 1, so that is how firmly the other slots stay."""
        memory = Memory.empty(self.memory.units, self.classes)
        memory.theta = self.memory.theta.copy()
        memory.theta[lost] = 0.0
        curvature = self.mean_weight * (memory.theta != 0)
        fresh = type(self)(memory=memory, curvature=curvature, mean_weight=self.mean_weight)
        return fresh._without_rows(problem)


@kernel
def _update(
    model: Any, given: tuple[Any, ...], start: int, spare: Any, out: Any
) -> tuple[int, int, int]:
    """Learn rows until a class is new or has used its allowance, or the sample is full.

    Returns where it stopped, and how many rows and pairs it copied.
    """
    (classes, allowances, units, sieve, how), rows, (tally, scaled, work) = (
        model,
        Rows(*given),
        spare,
    )
    (table, slots, values), held, paired = out, 0, 0
    theta, chances, variances, amounts = sieve[0], work[0], work[1], work[2]
    for i in range(start, len(rows.target)):
        own, weight = place_of(classes, rows.target[i]), rows.weight[i]
        if own == len(classes) or held == len(table):
            return i, held, paired
        tally[0], tally[1] = tally[0] + 1, tally[1] + weight
        count = _copy(rows, i, slots[paired:], values[paired:])
        at, x = slots[paired : paired + count], scaled[:count]
        for j, slot in enumerate(at):
            x[j] = (values[paired + j] - units[CENTRE, slot]) * units[FACTOR, slot]
        score_row(at, x, theta, chances)
        rows.costs[i] = softmax(chances, own, CERTAIN)
        rows.scores[i] = signed(rows.costs[i], chances, own)
        _find_variances(how[0], how[1], at, x, variances)
        row = own, weight, chances, leverage_of(chances, variances, own, weight)
        kept = sift(sieve, at, x, row, amounts)
        if kept:
            table[held, CLASS], table[held, WEIGHT], table[held, PAIRS] = classes[own], kept, count
            held, paired = held + 1, paired + count
        if how[-1]:
            _step(theta, how, at, x, row, variances)
            allowances[own] -= 1
            if not allowances[own]:
                return i + 1, held, paired
    return len(rows.target), held, paired


@inlined
def _copy(rows: Rows, i: int, slots: Ints, values: Floats) -> int:
    """All that a row has, as pairs. Returns how many."""
    slots[0], values[0], count = 0, 1.0, 1
    for slot, value in enumerate(rows.numbers[i], 1):
        slots[count], values[count] = slot, value + 0.0
        count += value == value
    for k in range(rows.bounds[i], rows.bounds[i + 1]):
        slots[count], values[count], count = rows.slots[k], rows.values[k] + 0.0, count + 1
    return count


@inlined
def _find_variances(curvature: Floats, prior: Floats, slots: Ints, x: Floats, out: Floats) -> None:
    for k in range(len(out)):
        out[k] = 0.0
    for j, slot in enumerate(slots):
        curvatures, square, least = curvature[slot], x[j] * x[j], prior[slot]
        for k in range(len(out)):
            out[k] += square / (curvatures[k] + least)


@inlined
def _step(theta: Floats, how: Any, slots: Ints, x: Floats, row: Any, steps: Floats) -> None:
    """Each coefficient goes by its own precision, and no score moves by more than 1.

    Half a slope is the curvature on average, and unlike that it does not vanish for a new class.
    `steps` comes with the scores' variances. It is used up, and so are the row's chances.
    """
    (curvature, prior, first_cell, end_of_cells), (own, weight, chances) = how[:4], row[:3]
    for k, chance in enumerate(chances):
        slope = weight * (chance - (k == own))
        steps[k], chances[k] = -slope / (1 + steps[k] * abs(slope)), abs(slope) / 2
    for j, slot in enumerate(slots):
        coefficients, curvatures, least = theta[slot], curvature[slot], prior[slot]
        value = 0.0 if first_cell <= slot < end_of_cells else x[j]  # terms overlap, and overshoot
        for k in range(len(steps)):
            coefficients[k] += steps[k] * value / (curvatures[k] + least)
            curvatures[k] += chances[k] * (x[j] * x[j])
