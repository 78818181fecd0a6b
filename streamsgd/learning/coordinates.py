"""The coordinates that theta is written in, and how to go from one learner's to another's."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints
from streamsgd.learning.examples import ABSENT
from streamsgd.learning.layout import Arrival, Layout, bucket_of
from streamsgd.learning.scaler import CENTRE, COUNT, FACTOR, FIXED, SHIFT, SQUARES, Scaler


class Baseline(NamedTuple):
    slot: int  # of the column's alphabetically first category
    slots: Ints  # of all its categories
    has_missing: bool


def is_always_present(count: float, rows: float) -> bool:
    """Merging partitions leaves rounding in the counts."""
    return bool(count >= rows * (1 - 1e-12))


class Coordinates:
    """A layout with its scaling.

    Optimizers give every category a slot. Users get *terms*, in which a column's first category
    is its baseline. A vector of terms has the same slots, and keeps in the baseline's slot the
    coefficient of the category being missing.
    """

    def __init__(self, layout: Layout, scaler: Scaler) -> None:
        self.layout, self.scaler = layout, scaler
        self.numbers = slice(1, layout.first_indicator)

    @cached_property
    def units(self) -> tuple[Floats, Floats]:
        """Each slot is scaled as `(value - centre) * factor`."""
        centres, factors = self.scaler.units()
        factors[0] = factors[self.layout.first_indicator :] = 1
        return centres, factors

    @cached_property
    def baselines(self) -> list[Baseline]:
        baselines = []
        for column, known in self.layout.labels.items():
            if column not in self.layout.hashed:
                slots, counts = self.layout.slots(column), self.scaler.counts
                has_missing = not is_always_present(counts[slots].sum(), counts[0])
                first = known[min(known)] + self.layout.first_indicator
                baselines.append(Baseline(first, slots, has_missing))
        return baselines

    @cached_property
    def is_term(self) -> Flags:
        """False for gaps, for constants and for baselines with nothing missing."""
        is_term: Flags = self.scaler.counts > 0
        is_term[self.numbers] = self.scaler.deviations()[self.numbers] > 0
        for baseline in self.baselines:
            is_term[baseline.slot] = baseline.has_missing
        return is_term

    def to_terms(self, theta: Floats) -> Floats:
        terms = theta.copy()
        for slot, slots, has_missing in self.baselines:
            terms[0] += theta[slot]
            terms[slots] -= theta[slot]
            terms[slot] = -theta[slot] * has_missing
        return terms

    def from_terms(self, terms: Floats) -> Floats:
        theta = terms.copy()
        for slot, slots, _ in self.baselines:
            theta[0] += terms[slot]
            theta[slots] -= terms[slot]
            theta[slot] = -terms[slot]
        return theta

    def presence(self, rows: Floats) -> Floats:
        """Given rows in slots, the column that is 1 where each number is present."""
        present = np.repeat(rows[:, :1], len(self.layout.numbers), axis=1)
        for j, name in enumerate(self.layout.numbers if self.layout.gaps else ()):
            if name in self.layout.gaps:
                gap = rows[:, self.layout.first_indicator + self.layout.gaps[name]]
                present[:, j] = gap if name in self.layout.late else present[:, j] - gap
        return present

    def to_term_columns(self, rows: Floats) -> Floats:
        """Rows of shifted values as rows of terms, a missing number being at its mean."""
        centres, factors = (unit[self.numbers] for unit in self.units)
        shifts, means = self.scaler.refreshed()[[SHIFT, CENTRE], self.numbers]
        columns = rows.copy()
        columns[:, self.numbers] -= self.presence(rows) * means
        columns[:, self.numbers] += rows[:, :1] * (shifts + means - centres)
        columns[:, self.numbers] *= factors
        for slot, slots, _ in self.baselines:
            columns[:, slot] = rows[:, 0] - rows[:, slots].sum(axis=1)
        return columns


class Move:
    """Rewrites what was learned in one frame for another, matching features by name."""

    def __init__(self, source: Coordinates, target: Coordinates) -> None:
        self.source, self.target = source, target
        places = _places(source.layout, target.layout)
        self._from = np.flatnonzero(places != ABSENT)
        self._to = places[self._from]

    def sums(self, amounts: Floats) -> Floats:
        """For amounts that add up, such as counts. Categories that hash alike are summed."""
        return np.bincount(self._to, amounts[self._from], self.target.layout.size).astype(float)

    def theta(self, theta: Floats) -> Floats:
        """The coefficients that give the same scores."""
        (old_centres, old_factors), (centres, factors) = self.source.units, self.target.units
        slopes = np.zeros(self.target.layout.size)
        slopes[self._to] = (theta * old_factors)[self._from]
        shifts = centres[self._to] - old_centres[self._from]
        slopes[0] += (slopes[self._to] * shifts).sum()
        return np.divide(slopes, factors, out=np.zeros_like(slopes), where=factors > 0)

    def rows(self, rows: Floats) -> Floats:
        """Rows of shifted values, for a target that has no late numbers."""
        moved = np.zeros((len(rows), self.target.layout.size))
        np.add.at(moved.T, self._to, rows[:, self._from].T)
        presence = dict(zip(self.source.layout.numbers, self.source.presence(rows).T, strict=True))
        shifts = dict(zip(presence, self.source.scaler.moments[SHIFT, 1:], strict=False))
        layout = self.target.layout
        for slot, name in enumerate(layout.numbers, start=1):
            if name in presence:
                shift = shifts[name] - self.target.scaler.moments[SHIFT, slot]
                moved[:, slot] += presence[name] * shift
            if name in layout.gaps:
                gap = layout.first_indicator + layout.gaps[name]
                moved[:, gap] = rows[:, 0] - presence.get(name, 0)
        return moved


def united(
    frames: Sequence[Coordinates], hashed: Collection[str], dropped: Collection[str]
) -> Coordinates:
    """The frame that has every feature of these, with their statistics pooled."""
    layouts = [frame.layout for frame in frames]
    layout = Layout(hashed=sorted({*hashed, *(name for old in layouts for name in old.hashed)}))
    layout.numbers = list(dict.fromkeys(name for old in layouts for name in old.numbers))
    for name in layout.numbers:
        if any(name in old.gaps or name not in old.numbers for old in layouts):
            layout.admit(Arrival(0, "gap", name))
    for old in layouts:
        for column in [c for c in old.labels if c not in dropped and c not in layout.numbers]:
            known = layout.labels.setdefault(column, {})
            new = [key for key in dict.fromkeys(_keys(old, layout, column)) if key not in known]
            known.update(
                zip(new, range(layout.indicators, layout.indicators + len(new)), strict=True)
            )
            layout.indicators += len(new)
    scaler = Scaler.empty(frames[0].scaler.standardize, layout.size)
    pooled = Coordinates(layout, scaler)
    for frame in frames:
        slots = _places(frame.layout, layout)[frame.numbers]
        _pool(scaler.moments, slots, frame.scaler.refreshed()[:, frame.numbers])
        scaler.moments[COUNT] += Move(frame, pooled).sums(frame.scaler.counts)
    return pooled


def _pool(moments: Floats, slots: Ints, other: Floats) -> None:
    """Add another learner's means and deviations; a dataset record's stay as they are."""
    own = np.where(moments[COUNT, slots] == 0, other, moments[:, slots])
    count = moments[COUNT, slots]
    pooled = (count > 0) & (own[FIXED] == 0)
    share = np.divide(other[COUNT], count + other[COUNT], out=np.zeros(len(slots)), where=pooled)
    apart = other[SHIFT] - own[SHIFT] + other[CENTRE] - own[CENTRE]
    own[CENTRE] += apart * share
    own[SQUARES] += (share > 0) * other[SQUARES] + apart * apart * count * share
    moments[SHIFT:FACTOR, slots] = own[SHIFT:FACTOR]


def _keys(old: Layout, new: Layout, column: str) -> list[str]:
    rehash = column in new.hashed and column not in old.hashed
    return [bucket_of(k) for k in old.labels[column]] if rehash else list(old.labels[column])


def _places(old: Layout, new: Layout) -> Ints:
    """The new slot of each old one; ABSENT for gaps and for features that are gone."""
    if old.numbers == new.numbers and not old.indicators:
        return np.arange(old.size)
    places = np.full(old.size, ABSENT)
    slot_of = {name: slot for slot, name in enumerate(new.numbers, start=1)}
    places[: old.first_indicator] = [0, *(slot_of.get(name, ABSENT) for name in old.numbers)]
    for column in old.labels.keys() & new.labels.keys():
        known = new.labels[column]
        indexes = np.array([known.get(key, ABSENT) for key in _keys(old, new, column)], np.int64)
        places[old.slots(column)] = np.where(indexes < 0, ABSENT, indexes + new.first_indicator)
    return places
