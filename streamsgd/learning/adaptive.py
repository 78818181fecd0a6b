"""The optimizer for models too wide for a factor: ridge regression, shrunk as the data asks.

Each row moves theta by a cheap step, in which each coefficient goes by its own precision, and then
joins the evidence. Whenever that has grown by a good share, theta becomes the batch fit to it.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from streamsgd.compiled import Bind, Flags, Floats, Ints, Step, inlined, kernel
from streamsgd.learning import losses
from streamsgd.learning.coordinates import FACTOR, SHIFTED_MEAN, Coordinates
from streamsgd.learning.evidence import (
    EXAMPLE,
    KIND,
    NUMBERS,
    PAIRS,
    TARGET,
    WEIGHT,
    Evidence,
    in_own_units,
    in_slots,
)
from streamsgd.learning.examples import Rows, ScaledRow, dot
from streamsgd.learning.factor import Factor
from streamsgd.learning.layout import COLUMN, GAP
from streamsgd.learning.merging import Move, weighted_mean
from streamsgd.learning.optimizer import Estimate, Optimizer, Problem, Stride, jitter
from streamsgd.learning.ridge import YOUNG, Ridge, groups_of, least_curvature
from streamsgd.learning.state import Array, State, widened
from streamsgd.learning.sums import Design, core_of
from streamsgd.learning.vectors import add_multiple

# The rows of `Adaptive.core`, as of the last fit: where a missing number stands, the rate of its
# steps, and its variance in its slot.
_MEAN, _RATE, _VARIANCE = range(3)
_STALENESS = 0.005  # the share of the cost that waiting for the next fit may add
_LEAST_GROWTH, _MOST_GROWTH = 1 / 16, 1 / 2  # of the rows, from one fit to the next
_WORK_A_ROW = 1 << 20
_NEGLIGIBLE = 1e-4  # a share of the cost


class Search(State):
    """Where a replay stands. Theta rests during each of its later epochs, which is one step."""

    best: Array
    best_cost: float = math.inf  # without the penalty
    reach: float = 1.0  # the share of a whole step that led from the best to theta


class Adaptive(Optimizer):
    """Until it has evidence, theta is in slots and `precision` is all that is known of it."""

    name: Literal["adaptive"] = "adaptive"
    theta: Array  # in the evidence's own units
    precision: Array  # in slots, with the prior; 0 where no row has been
    evidence: Evidence | None = None
    earlier: Evidence | None = None  # the part of it from before the dataset that is replayed
    shrinkage: dict[str, float] = {}
    centre: Array | None = None  # of the prior, after a change
    core: Array = Field(default_factory=lambda: np.zeros((3, 1)))
    growth: float = _MOST_GROWTH
    due: int = 1  # the rows until the next fit
    search: Search | None = None

    @classmethod
    def empty(cls, size: int = 1) -> Self:
        return cls(theta=np.zeros(size), precision=np.zeros(size))

    @classmethod
    def after(cls, factor: Factor, earlier: Factor | None, offset: float, problem: Problem) -> Self:
        """One that knows all that the second-order optimizer's factors do."""
        coordinates, layout = problem.coordinates, problem.coordinates.layout
        new = cls.empty(layout.size)
        if not factor.rows and not earlier:
            return new
        new.theta[0], core, numbers = offset, core_of(layout), coordinates.numbers
        evidence = new.evidence = Evidence.empty(layout, offset)
        means = coordinates.units[SHIFTED_MEAN]
        for part in filter(None, (earlier, factor)):
            new.earlier = evidence.clone() if evidence.rows else None
            rows, weights = part.as_rows()
            rows, weights = rows[weights > 0], weights[weights > 0]
            columns, targets = rows[:, :-1].copy(), rows[:, -1] + rows[:, 0] * offset
            scaled = coordinates.to_term_columns(columns)
            gaps = layout.links[GAP, 1:core]
            columns[:, 1:core] += columns[:, gaps] * (gaps > 0) * means[1:core]
            columns[:, core : numbers.stop] = scaled[:, core : numbers.stop]
            columns[:, numbers.stop :] *= layout.links[COLUMN, numbers.stop :] > 0
            evidence.hold_parabolas(columns, targets, weights)
            evidence.rows += part.rows
            evidence.weight += part.rows * part.mean_weight
        new._refit(problem)
        return new

    @property
    def room(self) -> int:
        return sys.maxsize if self.search else self.due

    def updater(self, rows: Rows, problem: Problem, bind: Bind) -> Step:
        return partial(self._learn, rows, problem)

    def _learn(self, rows: Rows, problem: Problem) -> None:
        coordinates, count = problem.coordinates, len(rows.target)
        layout, evidence = coordinates.layout, self.evidence or self._open(coordinates)
        sums, room = evidence.sums, evidence.room
        if not (evidence.rows or sums.diagonal[0]) and not self.search:
            self.theta[0] = sums.offset = losses.first_score(problem.loss.kind, rows.target.item(0))
        bounds, slots, scaled, values = _pairs_of(rows, sums.core)
        given = Design(np.empty((count, sums.core)), bounds, slots, scaled)
        tally = np.array([evidence.rows, evidence.weight, sums.squares])
        curvatures = np.empty(count)
        table = np.empty((min(count, room // (NUMBERS + sums.core)), NUMBERS + sums.core))
        pairs = np.empty(min(2 * len(values), room))
        model = (
            self.theta, self.precision, self.core, coordinates.scaler.shifts,
            np.array([self.shrinkage.get(group, 1.0) for group in groups_of(layout)]),
            layout.links[COLUMN], sums.crossed(layout), problem.penalty.l2,
            problem.loss.values, self.search is not None, sums.offset, sums.responses, tally,
        )  # fmt: skip
        out = curvatures, table, pairs, room
        held, paired = _update(model, tuple(rows), tuple(given), values, out)
        sums.add(given, curvatures, layout)
        evidence.rows, evidence.weight, sums.squares = tally.tolist()
        if held:
            evidence.hold(table[:held].ravel(), pairs[:paired])
        self.due -= 0 if self.search else count
        if self.due <= 0:
            coordinates.refresh()
            self._refit(problem)

    def _open(self, coordinates: Coordinates) -> Evidence:
        self.evidence = self._evidence_in(Move(coordinates, coordinates))
        self.theta = in_own_units(self.theta, coordinates)
        self.core = np.zeros((3, self.evidence.sums.core))
        self.core[_MEAN] = coordinates.units[SHIFTED_MEAN, : self.evidence.sums.core]
        return self.evidence

    def _evidence_in(self, move: Move) -> Evidence:
        """No more than that each coefficient is where it is, with its precision."""
        target, precision = move.target, move.sums(self.precision)
        theta = in_own_units(move.theta(self._in_slots(move.source)), target)
        evidence = Evidence.empty(target.layout, theta.item(0))
        sums, factors = evidence.sums, target.units[FACTOR]
        sums.diagonal, centred = precision, slice(1, sums.core)
        means = target.units[SHIFTED_MEAN, centred]
        sums.diagonal[centred] /= np.where(factors > 0, factors**2, np.inf)[centred]
        sums.diagonal[centred] += precision[0] * means * means
        sums.lower[centred] = np.tril(precision[0] * np.outer(means, np.append(1, means)))
        sums.touch(theta, np.zeros(len(theta)), 0.0)
        evidence.rows = evidence.weight = float(np.count_nonzero(precision))
        return evidence

    def _ridge(self, evidence: Evidence, problem: Problem) -> Ridge:
        return Ridge(evidence, problem, self.shrinkage, self.centre)

    def _refit(self, problem: Problem, folds_all: bool = False) -> Ridge:
        """Make theta the batch fit. Fits come as seldom as the cost of a stale theta allows."""
        evidence, units = self.evidence, problem.coordinates.units
        assert evidence
        evidence.rescale(problem.coordinates)
        ridge, core = self._ridge(evidence, problem), evidence.sums.core
        self.theta = ridge.solve(self.theta)
        ridge.fold(folds_all)
        self.shrinkage, self.precision = ridge.shrinkage, ridge.precision
        squared = np.square(units[FACTOR, :core])
        variances = ridge.core_variances / np.where(squared > 0, squared, np.inf)
        rates = self._rates()[:core] / ridge.crowding
        self.core = np.array([units[SHIFTED_MEAN, :core], rates, variances])
        self.precision[:core] *= squared
        growth = self.growth * _STALENESS / max(1e-9, ridge.gain)
        # With other losses a stale theta also spoils the parabolas of the rows that meet it.
        most = _MOST_GROWTH if problem.loss.traits.is_quadratic else _MOST_GROWTH / 2
        self.growth = min(max(growth, _LEAST_GROWTH), most)
        rows, slots = evidence.rows, int(np.count_nonzero(self.theta))
        work = (evidence.sums.products.size if evidence.sums.products else 0) ** 3 / _WORK_A_ROW
        least = max(slots / 16, min(8 * rows, core + work), 1)  # for a fit's work
        self.due = int(min(max(rows * self.growth, least), 64 * max(slots, 1024, 4 * work)))
        return ridge

    def outline(self, problem: Callable[[], Problem]) -> Self:
        theta = self._in_slots(problem().coordinates)
        return type(self)(theta=theta, precision=self.precision, core=self.core)

    def settle(self, problem: Problem) -> None:
        if self.evidence and not self.search:
            self._refit(problem)

    def _in_slots(self, coordinates: Coordinates) -> Floats:
        return in_slots(self.theta, coordinates) if self.evidence else self.theta.copy()

    def theta_source(self, problem: Problem) -> Callable[[], Floats]:
        return partial(self._thresholded, problem)

    def _thresholded(self, problem: Problem) -> Floats:
        theta = self._in_slots(problem.coordinates)
        if problem.penalty.l1:
            threshold = problem.penalty.l1 * self._rates()[1:]
            theta[1:] = np.sign(theta[1:]) * np.maximum(np.abs(theta[1:]) - threshold, 0)
        return theta

    def _rates(self) -> Floats:
        return 1 / np.where(self.precision > 0, self.precision, np.inf)

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        coordinates, variances = problem.coordinates, self._rates()
        core = slice(1, self.core.shape[1])
        variances[core] = np.maximum(variances[core], self.core[_VARIANCE, 1:])
        own, columns = variances.copy(), coordinates.layout.links[COLUMN]
        for baseline in coordinates.baselines.values():  # whose moves the terms share
            variances[columns == columns[baseline]] += own[baseline]
            variances[0] += own[baseline]
        curvature = self.precision.item(0) / max(coordinates.scaler.counts[0], 1) or 1.0
        noise = problem.loss.noise(cost, curvature)
        return Estimate(self._thresholded(problem), jitter(variances, noise))

    def widen(self, at: int, count: int) -> None:
        self.theta = widened(self.theta, at, count)
        self.precision = widened(self.precision, at, count)
        for evidence in filter(None, (self.evidence, self.earlier)):
            evidence.widen(at, count)
        if self.centre is not None:
            self.centre = widened(self.centre, at, count)
        if self.search:
            self.search.best = widened(self.search.best, at, count)

    @classmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        """Its theta is only a start for `settle`, unless a replay has all parts at the same."""
        (first, first_move), target = parts[0], parts[0][1].target
        precisions = [move.sums(part.precision) for part, move in parts]
        thetas = [move.theta(part._in_slots(move.source)) for part, move in parts]
        new = cls(theta=weighted_mean(thetas, precisions), precision=np.sum(precisions, axis=0))
        informed = [part for part, _ in parts if part.precision.any()]
        if informed and not any(part.evidence for part in informed):
            return new
        theta = new.theta = in_own_units(new.theta, target)
        new.shrinkage = max((part for part, _ in parts), key=lambda p: p.precision[0]).shrinkage
        new.core = np.zeros((3, core_of(target.layout)))
        new.core[_MEAN] = target.units[SHIFTED_MEAN, : new.core.shape[1]]
        if first.search and all(part.search for part, _ in parts):
            best = first_move.theta(in_slots(first.search.best, first_move.source))
            new.search = first.search.model_copy(update={"best": in_own_units(best, target)})
        if centred := [(part.centre, move) for part, move in parts if part.centre is not None]:
            counts = [move.sums(move.source.scaler.counts * (c != 0)) for c, move in centred]
            new.centre = weighted_mean([move.theta(c) for c, move in centred], counts)
            new.centre[: 1 + target.layout.dense] = 0.0

        evidence = new.evidence = Evidence.empty(target.layout, theta.item(0))
        for part, move in parts:
            if not (part.evidence and move.keeps(evidence.sums.core)):
                evidence.take(part._evidence_in(move), Move(target, target))
                continue
            own = part.evidence.clone()
            if not new.search:
                own.hold_levels(part.theta, move.source.layout)
            evidence.take(own, move)
            if part.earlier:
                new.earlier = new.earlier or Evidence.empty(target.layout, theta.item(0))
                new.earlier.take(part.earlier, move)
        return new

    def scale(self, share: float) -> None:
        for evidence in filter(None, (self.evidence, self.earlier)):
            evidence.scale(share)
        self.precision *= share
        self.core[_RATE:] /= share
        self.due = math.ceil(self.due * share)

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        """A row seen twice is not more evidence, so each epoch gathers it afresh."""
        if not repeats:
            self.search, self.earlier = None, self.evidence and self.evidence.clone()
        elif self.earlier:
            self.evidence = self.earlier.clone()
        elif self.evidence:
            self.evidence.scale(0.0)

    def go_live(self) -> None:
        self.search = self.earlier = None

    def end_epoch(self, problem: Problem, cost: float) -> Stride:
        """Step to the fit, or halve the last step if it made things worse; or rest."""
        if self.evidence is None:
            return Stride(self._thresholded(problem))
        search, theta, layout = self.search, self.theta, problem.coordinates.layout
        if search:
            self.evidence.hold_levels(theta, layout)
            cost += self._ridge(self.earlier, problem).cost(theta) if self.earlier else 0.0
        ridge = self._refit(problem, folds_all=True)
        if search is None:
            self.search = Search(best=self.theta.copy())
            return Stride(self._thresholded(problem))
        total = cost + ridge.penalty(theta)
        gained = search.best_cost + ridge.penalty(search.best) - total
        rounding = 1e-13 * self.evidence.sums.squares
        if ridge.gain <= _NEGLIGIBLE or abs(gained) <= _NEGLIGIBLE * total + rounding:
            self.theta = theta
        elif gained > 0:
            reach = min(2 * search.reach, 1.0)
            self.search = Search(best=theta, best_cost=cost, reach=reach)
            self.theta = theta + reach * (self.theta - theta)
        else:
            self.theta, search.reach = (theta + search.best) / 2, search.reach / 2
        return Stride(self._thresholded(problem))

    def restarted(self, problem: Problem, lost: Ints) -> Self:
        """The prior's mean moves to the present values. Later rows say how firm it is."""
        layout, centre = problem.coordinates.layout, self.theta.copy()
        centre[lost] = 0.0
        fresh = type(self)(theta=centre.copy(), precision=np.zeros(layout.size), centre=centre)
        fresh._open(problem.coordinates)
        return fresh


def _pairs_of(rows: Rows, core: int) -> tuple[Ints, Ints, Floats, Floats]:
    """Bounds, slots, scaled values and values: the pairs, with dense numbers beyond the core."""
    if rows.numbers.shape[1] < core:
        return rows.bounds, rows.slots, rows.scaled_values, rows.values
    row, j = np.nonzero(~np.isnan(rows.numbers[:, core - 1 :]))
    at, extra = rows.bounds[row], (row, j + core - 1)
    return (
        rows.bounds + row.searchsorted(np.arange(len(rows.bounds))),
        np.insert(rows.slots, at, j + core),
        np.insert(rows.scaled_values, at, rows.scaled[extra]),
        np.insert(rows.values, at, rows.numbers[extra]),
    )


class _Stepping(NamedTuple):
    """The model as the loop takes it."""

    theta: Floats
    precision: Floats
    core: Floats
    shifts: Floats
    shrinkage: Floats  # by a column's count
    columns: Ints
    is_crossed: Flags
    l2: float
    loss: Floats
    rests: bool
    offset: float
    responses: Floats
    tally: Floats  # the evidence's rows and weight, and its sums' squares


@kernel
def _update(
    model: tuple[Any, ...], given: tuple[Any, ...], design: Any, raw: Floats, out: Any
) -> tuple[int, int]:
    """Step for each row. Then copy it for the buffer, or add its responses to the sums.

    It fills in the design's numbers, and the curvature with which each row is to enter the sums.
    Returns how many rows and values of pairs were copied.
    """
    fit, rows, (numbers, bounds, slots, values) = _Stepping(*model), Rows(*given), design
    (curvatures, table, pairs, room), loss, held, paired = out, fit.loss, 0, 0
    for i in range(len(rows.target)):
        x, y, weight = numbers[i], rows.target[i], rows.weight[i]
        _shift(fit, rows.numbers[i], x)
        row = ScaledRow(x[1:], slots, values, bounds[i], bounds[i + 1])
        score = rows.scores[i] = dot(fit.theta, row)
        losses.follow_spread(loss, score - y, not fit.rests)
        fit.tally[0] += 1
        fit.tally[1] += weight
        rows.costs[i], slope, curvature = losses.evaluate(loss, score, y)
        is_young = fit.rests
        if not fit.rests:
            slope, curvature, variance = _step(fit, row, score, y, weight)
            is_young = variance * weight * max(curvature, least_curvature(loss)) > YOUNG
        size = table.shape[1] + 2 * (row.end - row.start)
        if is_young and size <= room and not _is_exact(fit, row):
            room, curvatures[i] = room - size, 0.0
            paired = _copy(row, raw, y, weight, table[held], pairs, paired)
            held += 1
        else:
            curvatures[i] = weight * curvature
            _respond(fit, x, row, -slope / curvature, weight * curvature)
    return held, paired


@inlined
def _shift(fit: _Stepping, numbers: Floats, x: Floats) -> None:
    x[0], shifted, shifts, means = 1.0, x[1:], fit.shifts[1:], fit.core[_MEAN, 1:]
    for j in range(len(shifted)):
        shifted[j] = numbers[j] - shifts[j] if numbers[j] == numbers[j] else means[j]


@inlined
def _step(
    fit: _Stepping, row: ScaledRow, score: float, target: float, weight: float
) -> tuple[float, float, float]:
    """An implicit step. Returns the slope and curvature after it, and the variance before."""
    theta, precision, x, slopes = fit.theta, fit.precision, row.dense, fit.theta[1:]
    means, rates = fit.core[_MEAN, 1:], fit.core[_RATE, 1:]
    unit = losses.unit_curvature(fit.loss) * fit.tally[1] / fit.tally[0]
    rate = 1 / (precision[0] + unit / 100)
    variance, lever = rate, rate
    for j in range(len(x)):
        moved = (x[j] - means[j]) * rates[j]
        variance, lever = variance + moved * (x[j] - means[j]), lever - moved * means[j]
    for k in range(row.start, row.end):
        slot = row.slots[k]
        if precision[slot] == 0:
            precision[slot] = fit.shrinkage[fit.columns[slot]] * unit + fit.l2
        variance += row.values[k] ** 2 / precision[slot]

    settled = losses.settled_score(fit.loss, score, target, variance * weight)
    _, slope, curvature = losses.evaluate(fit.loss, settled, target)
    slope = (slope + curvature * (score - settled)) / (1 + weight * curvature * variance)
    step = -weight * slope
    theta[0] += step * lever
    precision[0] += weight * curvature
    for j in range(len(x)):
        slopes[j] += step * (x[j] - means[j]) * rates[j]
    for k in range(row.start, row.end):
        slot, value = row.slots[k], row.values[k]
        theta[slot] += step * value / precision[slot]
        precision[slot] += weight * curvature * value * value
    return slope, curvature, variance


@inlined
def _is_exact(fit: _Stepping, row: ScaledRow) -> bool:
    """Whether the sums take all that this row says."""
    for k in range(row.start, row.end):
        if not fit.is_crossed[row.slots[k]]:
            return False
    return losses.is_quadratic(fit.loss)


@inlined
def _copy(
    row: ScaledRow, raw: Floats, y: float, weight: float, copy: Floats, pairs: Floats, paired: int
) -> int:
    for k in range(row.start, row.end):
        pairs[paired], pairs[paired + 1], paired = row.slots[k], raw[k] + 0.0, paired + 2
    copy[TARGET], copy[WEIGHT], copy[KIND] = y + 0.0, weight, EXAMPLE
    copy[PAIRS], copy[NUMBERS] = row.end - row.start, 1.0
    for j in range(len(row.dense)):
        copy[NUMBERS + 1 + j] = row.dense[j] + 0.0
    return paired


@inlined
def _respond(fit: _Stepping, x: Floats, row: ScaledRow, residual: float, weight: float) -> None:
    """Each block of the row is to explain what it does now, and the residual."""
    arrow, squares = dot(fit.theta, row) - fit.offset + residual, 0.0
    for k in range(row.start, row.end):
        slot, value = row.slots[k], row.values[k]
        if not fit.is_crossed[slot]:
            own = fit.theta[slot] * value
            arrow, squares = arrow - own, squares + own * (own + 2 * residual)
            fit.responses[slot] += weight * value * (own + residual)
    for k in range(row.start, row.end):
        if fit.is_crossed[row.slots[k]]:
            fit.responses[row.slots[k]] += weight * arrow * row.values[k]
    add_multiple(fit.responses, weight * arrow, x)
    fit.tally[2] += weight * (squares + arrow * arrow)
