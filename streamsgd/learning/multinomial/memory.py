"""What a model of several classes knows: a weighted sample of its rows, and the gradient of all.

Sums of products would take the square of the terms for each pair of classes. The sample stands in
for them, as in subsampled Newton methods. Whatever gradient it loses by being thinned is kept as a
control variate, so the luck of the sample only shows in how far theta moves afterwards.
"""

from typing import Any, Self

import numpy as np
from pydantic import Field

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.coordinates import CENTRE, FACTOR, MEAN, Coordinates
from streamsgd.learning.evidence import extended
from streamsgd.learning.examples import ABSENT
from streamsgd.learning.merging import Move
from streamsgd.learning.multinomial.design import ClassRows, Pairs, spread_row
from streamsgd.learning.sample import BY_WEIGHT, rate_to_keep
from streamsgd.learning.state import Array, State, widened

CLASS, WEIGHT, PAIRS = range(3)  # the columns of `table`
# The `dials`. A row's chance of being kept is set by the first two, and is added to the last.
_PER_WEIGHT, _PER_LEVERAGE, _CREDIT = range(3)
_ROWS_A_COEFFICIENT, _FEWEST_ROWS, _MOST_PAIRS = 16, 2048, 1 << 18
_MADE_UP_ROWS, _FEW = 1024, 8.0
_SAFE = 1 / 8  # the leverage up to which the sample has every direction well enough


def _nothing() -> Floats:
    return np.empty(0)


def _keeping_all() -> Floats:
    return np.array([np.inf, 0.0, 0.5])


def units_of(coordinates: Coordinates) -> Floats:
    """Each slot's centre and factor, which standardise a number whatever the settings are."""
    layout, numbers = coordinates.layout, coordinates.numbers
    units, deviations = coordinates.units[[MEAN, FACTOR]], coordinates.scaler.deviations()[numbers]
    units[FACTOR, numbers] = 1 / np.where(deviations > 0, deviations, np.inf)
    units[FACTOR, layout.cycles] = 0.0
    return units


def ratios_of(units: Floats, coordinates: Coordinates) -> Floats:
    """The square of each slot's coefficient, as users get it, for one of 1 in these units."""
    factors = units[FACTOR]
    return np.ones(len(factors)) if coordinates.scaler.standardize else factors * factors


def rebased(theta: Floats, old: Floats, new: Floats) -> Floats:
    """The theta that gives the same scores in other units."""
    slopes = theta * old[FACTOR, :, None]
    slopes[0] += (slopes * (new[CENTRE] - old[CENTRE])[:, None]).cumsum(axis=0)[-1]  # in order
    return slopes / np.where(new[FACTOR] > 0, new[FACTOR], np.inf)[:, None]


class Memory(State):
    """Beside the sample's cost it has `stiffness / 2 * theta ** 2 - pull * theta`."""

    classes: Array = Field(default_factory=_nothing)  # their ids, in ascending order
    units: Array  # of what follows; the sample's values are as they came
    theta: Array
    stiffness: Array
    pull: Array
    allowances: Array  # by class, how many more of its rows would be out of proportion
    table: Array = Field(default_factory=_nothing)  # flat
    slots: Array = Field(default_factory=_nothing)
    values: Array = Field(default_factory=_nothing)
    dials: Array = Field(default_factory=_keeping_all)
    most_rows: int = 1  # of the sample, at which it is next looked at
    rows: float = 0.0
    weight: float = 0.0

    @classmethod
    def empty(cls, units: Floats, classes: Floats) -> Self:
        theta, stiffness, pull = (np.zeros((units.shape[1], len(classes))) for _ in range(3))
        arrays = {"theta": theta, "stiffness": stiffness, "pull": pull}
        return cls(classes=classes, units=units, allowances=np.full(len(classes), _FEW), **arrays)

    @property
    def sample(self) -> Floats:
        return self.table.reshape(-1, PAIRS + 1)

    @property
    def mean_weight(self) -> float:
        return self.weight / self.rows if self.rows else 1.0

    def _wanted(self, is_thrifty: bool) -> int:
        """How many rows the sample is thinned to."""
        ample = max(_ROWS_A_COEFFICIENT * int(np.count_nonzero(self.theta)), _FEWEST_ROWS)
        most = _MOST_PAIRS * len(self.sample) // len(self.slots) + 1
        return min(ample, most) if is_thrifty else most

    @property
    def sieve(self) -> tuple[Floats, ...]:
        """What `sift` takes."""
        return self.theta, self.stiffness, self.pull, self.dials

    def design(self) -> ClassRows:
        sample, slots = self.sample, self.slots.astype(np.int64)
        bounds = np.append(0, sample[:, PAIRS].astype(np.int64).cumsum())
        values = (self.values - self.units[CENTRE].take(slots)) * self.units[FACTOR].take(slots)
        classes = self.classes.searchsorted(sample[:, CLASS])
        return ClassRows(Pairs(bounds, slots, values), classes, sample[:, WEIGHT].copy())

    def renew_allowances(self) -> None:
        """Each class may grow by half, which is more than the rows do from one fit to the next."""
        places = self.classes.searchsorted(self.sample[:, CLASS])
        weights = np.bincount(places, self.sample[:, WEIGHT], len(self.classes))
        self.allowances = _FEW + np.floor(weights / self.mean_weight / 2)

    def hold(self, table: Floats, slots: Any, values: Floats) -> None:
        self.table = extended(self.table, table.ravel())
        self.slots, self.values = extended(self.slots, slots), extended(self.values, values)

    def thin(self, precision: Floats, is_thrifty: bool) -> None:
        """If the sample is large, keep a share of its rows; and of later rows, the same share."""
        if len(self.sample) >= 2 * (wanted := self._wanted(is_thrifty)):
            design = self.design()
            (_, chances), weights = design.at(self.theta), design.weights
            variances, leverages = design.pairs.squared().times(1 / precision), 0 * weights
            _leverages(chances, variances, design.classes, weights, leverages)
            parts = BY_WEIGHT / weights.sum(), (1 - BY_WEIGHT) / (leverages.sum() or 1.0)
            rate = rate_to_keep(wanted, parts[0] * weights + parts[1] * leverages)
            self.dials[:_CREDIT] = rate * np.array(parts)
            rows = design.classes, weights, chances, leverages
            _sift_all(self.sieve, tuple(design.pairs), rows, np.empty(len(self.classes)))
            self.sample[:, WEIGHT], of_pairs = weights, weights.repeat(np.diff(design.pairs.bounds))
            self.table = self.sample[weights > 0].flatten()
            self.slots, self.values = self.slots[of_pairs > 0], self.values[of_pairs > 0]
        self.most_rows = max(2 * wanted, len(self.sample) + 1)

    def make_up_rows(self, coordinates: Coordinates, mean_weight: float) -> Floats:
        """In place of those that gave theta, and are gone. Returns each coefficient's curvature.

        Each column is drawn by itself. Without such rows, nothing would speak against a new class.
        """
        layout, scaler, count = coordinates.layout, coordinates.scaler, _MADE_UP_ROWS
        core, shares = np.arange(1 + layout.dense), scaler.counts / scaler.counts[0]
        draws = np.random.default_rng(0).standard_normal((count, len(core)))
        numbers = np.where(core, self.units[CENTRE, core] + draws * scaler.deviations()[core], 1.0)
        ends = shares[layout.first_indicator :].cumsum()
        evenly = (np.arange(count * int(ends.max(initial=0) + 1e-9)) + 0.25) / count
        labels = (layout.first_indicator + ends.searchsorted(evenly)).reshape(-1, count).T
        slots = np.hstack((np.tile(core, (count, 1)), labels))
        self.rows, self.weight = scaler.evidence_rows, scaler.evidence_rows * mean_weight
        table = np.tile([self.classes[0], self.weight / count, slots.shape[1]], (count, 1))
        self.hold(table, slots.ravel(), np.hstack((numbers, np.ones(labels.shape))).ravel())

        _, chances = self.design().at(self.theta)
        self.sample[:, CLASS] = self.classes[chances.argmax(axis=1)]
        design = self.design()
        curvature = np.outer(shares, design.curvatures(chances).sum(axis=0))
        self.stiffness[len(core) :] = curvature[len(core) :]  # so few rows miss most categories
        self.pull = design.pairs.summed(design.slopes(chances), len(shares))
        self.pull += self.stiffness * self.theta
        return curvature

    def without_rows(self, stiffness: Floats, against: Floats | float = 0.0) -> Self:
        """One that only holds each coefficient where it is, so firmly, `against` a prior's pull."""
        bare = {
            "table": _nothing(),
            "slots": _nothing(),
            "values": _nothing(),
            "dials": _keeping_all(),
        }
        parabola = {"stiffness": stiffness, "pull": stiffness * self.theta + against}
        return self.model_copy(update=bare | parabola).clone()

    def rebase(self, units: Floats) -> None:
        """Take other units. The stiffness, which need not be exact, stays as it is."""
        old, pull = self.units, self.pull - self.stiffness * self.theta
        raw = pull / np.where(old[FACTOR] > 0, old[FACTOR], np.inf)[:, None]
        raw += np.outer((old[CENTRE] - units[CENTRE]) * (old[FACTOR] > 0), pull[0])
        self.units, self.theta = units, rebased(self.theta, old, units)
        self.pull = raw * units[FACTOR, :, None] + self.stiffness * self.theta

    def admit(self, new: float) -> int:
        """A class. Returns its column."""
        at = int(self.classes.searchsorted(new))
        self.classes = np.insert(self.classes, at, new + 0.0)
        self.allowances = np.insert(self.allowances, at, _FEW)
        self.theta, self.stiffness, self.pull = (
            widened(array, at, 1) for array in (self.theta, self.stiffness, self.pull)
        )
        return at

    def widen(self, at: int, count: int) -> None:
        if at < len(self.theta):
            self.slots += count * (self.slots >= at)
        self.units = widened(self.units, at, count)
        self.theta, self.stiffness, self.pull = (
            np.insert(array, [at] * count, 0.0, axis=0)
            for array in (self.theta, self.stiffness, self.pull)
        )

    def scale(self, share: float) -> None:
        for amounts in (self.stiffness, self.pull, self.sample[:, WEIGHT]):
            amounts *= share
        self.rows, self.weight = self.rows * share, self.weight * share

    def moved(self, move: Move, classes: Floats) -> Self:
        """In the slots and the units that the move leads to, and with all these classes."""
        units, is_kept = units_of(move.target), move.places != ABSENT
        new = self.empty(units.copy(), classes)
        new.units[:, move.places[is_kept]] = self.units[:, is_kept]
        own = np.ix_(move.places[is_kept], classes.searchsorted(self.classes))
        new.theta[own] = self.theta[is_kept]
        np.add.at(new.stiffness, own, self.stiffness[is_kept])
        np.add.at(new.pull, own, self.pull[is_kept])
        new.rebase(units)
        places = move.places[self.slots.astype(np.int64)]
        new.hold(self.table, places.clip(0), self.values * (places != ABSENT))
        new.rows, new.weight = self.rows, self.weight
        return new

    def add(self, other: Memory) -> None:
        """Of one with the same slots, units and classes."""
        self.stiffness += other.stiffness
        self.pull += other.pull
        self.hold(other.table, other.slots, other.values)
        self.rows, self.weight = self.rows + other.rows, self.weight + other.weight


@inlined
def leverage_of(chances: Floats, variances: Floats, own: int, weight: float) -> float:
    """Given the variance of each class's score. On average, a slope is twice the curvature."""
    total = 0.0
    for k, chance in enumerate(chances):
        total += abs(chance - (k == own)) * variances[k]
    return weight * total / 2


@inlined
def sift(sieve: Any, slots: Ints, x: Floats, row: Any, work: Floats) -> float:
    """A row's Horvitz-Thompson weight in the sample, or 0. The rest of its gradient joins the pull.

    A row that few others are like can't be stood for by them. So up to half of its curvature goes
    to the stiffness instead, which keeps theta from running off.
    """
    (theta, stiffness, pull, dials), (own, weight, chances, leverage) = sieve, row
    odds: float = dials[_PER_WEIGHT] * weight + dials[_PER_LEVERAGE] * leverage
    if not odds < 1:
        return float(weight)
    is_kept, alone = dials[_CREDIT] + odds >= 1, min(max(leverage / odds - _SAFE, 0.0), 0.5)
    dials[_CREDIT] += odds - is_kept
    kept: float = weight * (1 + (1 - alone) * (1 / odds - 1)) if is_kept else 0.0
    for k, chance in enumerate(chances):
        work[k] = (kept - weight) * (chance - (k == own))
    spread_row(slots, x, work, pull)
    for j in range(0 if is_kept or not alone else len(slots)):
        for k, chance in enumerate(chances):
            more = alone * weight * chance * (1 - chance) * x[j] * x[j]
            stiffness[slots[j], k] += more
            pull[slots[j], k] += more * theta[slots[j], k]
    return kept


@kernel
def _leverages(chances: Floats, variances: Floats, own: Ints, weights: Floats, out: Floats) -> None:
    for i, weight in enumerate(weights):
        out[i] = leverage_of(chances[i], variances[i], own[i], weight)


@kernel
def _sift_all(sieve: Any, pairs: Any, rows: Any, work: Floats) -> None:
    (bounds, slots, values), (classes, weights, chances, leverages) = pairs, rows
    for i, weight in enumerate(weights):
        own, row = slice(bounds[i], bounds[i + 1]), (classes[i], weight, chances[i], leverages[i])
        weights[i] = sift(sieve, slots[own], values[own], row, work)
