"""From one learner's coordinates to another's, with features matched by name."""

from collections.abc import Collection, Sequence

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.learning import scaler as moment
from streamsgd.learning.coordinates import CENTRE, FACTOR, MEAN, Coordinates
from streamsgd.learning.examples import ABSENT
from streamsgd.learning.layout import GAP, Arrival, Layout
from streamsgd.learning.scaler import Scaler


class Move:
    """Rewrites what was learned in the source's coordinates for the target's."""

    def __init__(self, source: Coordinates, target: Coordinates) -> None:
        self.source, self.target = source, target
        self.places = _places(source.layout, target.layout)
        self._from = np.flatnonzero(self.places != ABSENT)
        self._to = self.places[self._from]

    def keeps(self, slots: int) -> bool:
        """Whether the first so many are dense on both sides and stay there, as all cells do."""
        old, new = self.source.layout, self.target.layout
        are_alike = old.dense >= slots - 1 and old.terms == new.terms
        return are_alike and np.array_equal(self.places[:slots], np.arange(slots))

    def shifts(self, slots: int) -> Floats:
        """What a shifted value gains in each of those. One that was never seen goes to its mean."""
        source, target = self.source.scaler, self.target
        was = np.where(source.counts[:slots] > 0, source.shifts[:slots], target.units[MEAN, :slots])
        shifts: Floats = was - target.scaler.shifts[:slots]
        return shifts

    def ratios(self) -> Floats:
        """By how much a scaled value grows, for each of the source's slots."""
        old, new = self.source.units[FACTOR], self.target.units[FACTOR][self.places]
        ratios: Floats = new / np.where(old > 0, old, np.inf)
        return ratios

    def sums(self, amounts: Floats) -> Floats:
        """For amounts that add up, such as counts. Categories that hash alike are summed."""
        return np.bincount(self._to, amounts[self._from], self.target.layout.size).astype(float)

    def theta(self, theta: Floats) -> Floats:
        """The coefficients that give the same scores."""
        old, new = self.source.units, self.target.units
        slopes = np.zeros(self.target.layout.size)
        slopes[self._to] = (theta * old[FACTOR])[self._from]
        slopes[0] += (slopes[self._to] * (new[CENTRE, self._to] - old[CENTRE, self._from])).sum()
        moved: Floats = np.divide(
            slopes, new[FACTOR], out=np.zeros(len(slopes)), where=new[FACTOR] > 0
        )
        return moved

    def rows(self, rows: Floats) -> Floats:
        """Rows of shifted values."""
        source, old, new = self.source, self.source.layout, self.target.layout
        moved = np.zeros((len(rows), new.size))
        np.add.at(moved.T, self._to, rows[:, self._from].T)
        for name, slot in new.number_slots.items():
            present = np.zeros(len(rows))
            if (before := old.number_slots.get(name)) and source.scaler.counts[before]:
                marked = rows[:, gap] if (gap := old.links[GAP, before]) else 0.0
                present += rows[:, 0] - marked if before <= old.dense else marked
                shift = source.scaler.shifts[before] - self.target.scaler.shifts[slot]
                moved[:, slot] += present * shift
            if gap := new.links[GAP, slot]:
                moved[:, gap] = rows[:, 0] - present if slot <= new.dense else present
        return moved


def united(
    parts: Sequence[Coordinates], hashed: Collection[str], dropped: Collection[str], with_gaps: bool
) -> Coordinates:
    """The coordinates that have every feature of these, with their statistics pooled."""
    olds = [part.layout for part in parts]
    dense = dict.fromkeys(name for old in olds for name in old.numbers[: old.dense])
    numbers = dense | dict.fromkeys(name for old in olds for name in old.numbers)
    for name in dropped:
        dense.pop(name, None)
        numbers.pop(name, None)
    hashed = sorted({*hashed, *(name for old in olds for name in old.hashed)})
    terms = olds[0].terms
    bare = Layout.of(
        terms and terms.without(dropped), numbers=list(numbers), dense=len(dense), hashed=hashed
    )
    arrivals = [
        Arrival(0, "gap", name)
        for name in numbers
        if with_gaps and any(name in old.gaps or name not in old.number_slots for old in olds)
    ]
    for old in olds:
        for column in [c for c in old.labels if c not in dropped and c not in numbers]:
            arrivals += [Arrival(0, "label", column, key) for key in _keys(old, bare, column)]
    layout = bare.with_(arrivals)
    scaler = Scaler.empty(parts[0].scaler.standardize, layout)
    for part in parts:
        places = _places(part.layout, layout)
        kept = np.arange(part.layout.size)[part.numbers][places[part.numbers] != ABSENT]
        _pool(scaler.moments, places[kept], part.scaler.refreshed()[:, kept])
        if part.scaler.ends is not None:
            scaler.reach(places[kept], *part.scaler.ends[:, kept])
        scaler.moments[moment.VALUES, 0] += part.scaler.evidence_rows
        np.add.at(scaler.counts, places[places != ABSENT], part.scaler.counts[places != ABSENT])
    return Coordinates(layout, scaler)


def _pool(moments: Floats, slots: Ints, other: Floats) -> None:
    """Add another learner's means and deviations; a dataset record's stay as they are."""
    count, more = moments[moment.VALUES, slots], other[moment.VALUES]
    own = np.where(count == 0, other, moments[:, slots])
    pooled = (count > 0) & (own[moment.FIXED] == 0)
    share = np.divide(more, count + more, out=np.zeros(len(slots)), where=pooled)
    apart = other[moment.SHIFT] - own[moment.SHIFT] + other[moment.CENTRE] - own[moment.CENTRE]
    own[moment.CENTRE] += apart * share
    own[moment.SQUARES] += (share > 0) * other[moment.SQUARES] + apart * apart * count * share
    own[moment.VALUES_LIMIT] = 0
    own[moment.VALUES], own[moment.PEAK] = count + more, np.maximum(own, other)[moment.PEAK]
    moments[moment.SHIFT :, slots] = own[moment.SHIFT :]


def _keys(old: Layout, new: Layout, column: str) -> list[str]:
    known = old.labels[column]
    return list(known) if column in old.hashed else [new.key(column, label) for label in known]


def _places(old: Layout, new: Layout) -> Ints:
    """The new slot of each old one; ABSENT for features that are gone."""
    if old is new:
        return np.arange(old.size)
    places = np.full(old.size, ABSENT)
    places[: old.first_indicator] = [0, *(new.number_slots.get(n, ABSENT) for n in old.numbers)]
    for column in old.labels.keys() & new.labels.keys():
        known = new.labels[column]
        indexes = np.array([known.get(key, ABSENT) for key in _keys(old, new, column)], np.int64)
        places[old.slots(column)] = np.where(indexes < 0, ABSENT, indexes + new.first_indicator)
    if old.terms and new.terms:
        starts = dict(zip(new.terms.terms, new.terms.starts, strict=False))
        for term, start in zip(old.terms.terms, old.terms.starts, strict=False):
            if term in starts:
                own = slice(start, start + term.size)
                places[old.cells][own] = np.arange(term.size) + new.cells.start + starts[term]
    return places


def weighted_mean(values: Sequence[Floats], weights: Sequence[Floats]) -> Floats:
    total = np.sum(weights, axis=0)
    shares = np.divide(weights, total, out=np.zeros(np.shape(weights)), where=total > 0)
    mean: Floats = (np.array(values) * shares).sum(axis=0)
    return mean
