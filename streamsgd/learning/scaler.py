"""Each number's mean and deviation, row by row, and how often each slot has been used."""

import math
from typing import Any, Self

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel, routine
from streamsgd.learning.examples import Rows
from streamsgd.learning.layout import Layout
from streamsgd.learning.state import Array, State, widened

# CENTRE is the mean as of the last refresh, of the number less SHIFT, its first value, so that a
# large offset costs no digits. SUM and SQUARES are of the distances from it. FIXED is a deviation
# from a dataset record, whose mean is then SHIFT. Rows are scaled by CENTRE and FACTOR, which are
# refreshed when VALUES or SQUARES pass their limits. COUNT is of the rows that had the slot, and
# VALUES of those that the moments cover. PEAK is the largest distance.
COUNT, SHIFT, CENTRE, SUM, SQUARES, FIXED, FACTOR, VALUES_LIMIT, SQUARES_LIMIT = range(9)
VALUES, PEAK = 9, 10

_ROUNDING = 1e-15  # a deviation below this share of the values is no variation
# A refresh takes a root and divisions. It follows each of a number's first values, and then
# every so many, or sooner if the squares grow: so an outlier is scaled with itself counted.
_FIRST_VALUES, _REFRESH_VALUES, _REFRESH_GROWTH = 1024, 512, 1 / 64
_ROWS_AT_ONCE = 64  # that stay in the nearest cache while their columns take turns


class Scaler(State):
    moments: Array  # a column for each slot; the intercept's counts the rows
    standardize: bool
    ends: Array | None = None  # each number's lowest and highest value, for a model with terms

    @classmethod
    def empty(cls, standardize: bool, layout: Layout) -> Self:
        ends = np.full((2, layout.first_indicator), np.nan) if layout.terms else None
        return cls(moments=np.zeros((PEAK + 1, layout.size)), standardize=standardize, ends=ends)

    @property
    def counts(self) -> Floats:
        counts: Floats = self.moments[COUNT]
        return counts

    @property
    def evidence_rows(self) -> float:
        """Those since the last restart."""
        return self.moments.item(VALUES, 0)

    @property
    def shifts(self) -> Floats:
        shifts: Floats = self.moments[SHIFT]
        return shifts

    def widen(self, at: int, count: int, are_numbers: bool) -> None:
        self.moments = widened(self.moments, at, count)
        if self.ends is not None and are_numbers:
            self.ends = np.insert(self.ends, [at] * count, np.nan, axis=1)

    def reach(self, slots: Ints, lowest: Floats, highest: Floats) -> None:
        """Note that these numbers have gone so far. NaN says nothing."""
        assert self.ends is not None
        np.fmin.at(self.ends[0], slots, lowest + 0.0)
        np.fmax.at(self.ends[1], slots, highest + 0.0)

    def note_ends(self, rows: Rows) -> None:
        assert self.ends is not None
        dense, are_sparse = rows.numbers, rows.slots < self.ends.shape[1]
        self.reach(np.arange(dense.shape[1]) + 1, np.fmin.reduce(dense), np.fmax.reduce(dense))
        self.reach(rows.slots[are_sparse], *[rows.values[are_sparse]] * 2)

    def scale(self, share: float) -> None:
        self.moments[[COUNT, VALUES, SUM, SQUARES]] *= share
        self.moments[VALUES_LIMIT] = 0

    def restart(self, slots: Ints) -> None:
        """Forget what these numbers were like, but not how many rows had them."""
        slots = slots[self.moments[FIXED, slots] == 0]
        self.moments[SHIFT, slots] += self.moments[CENTRE, slots]
        self.moments[CENTRE:, slots] = 0.0

    def refreshed(self, slots: int | None = None) -> Floats:
        """A copy of so many slots' moments, with CENTRE the mean and SQUARES about it."""
        moments = self.moments[:, :slots].copy()
        _refresh_all(moments)
        return moments

    def deviations(self) -> Floats:
        """0 for a constant, and for slots that hold no number."""
        factors = self.refreshed()[FACTOR]
        deviations: Floats = np.divide(1, factors, out=factors, where=factors > 0)
        return deviations


@kernel
def scale_rows(
    moments: Floats, standardize: bool, observe: bool, first_indicator: int, given: tuple[Any, ...]
) -> None:
    """Take each row into the statistics, if it is to be observed, and then standardise it."""
    rows = Rows(*given)
    count, evidence = moments[COUNT, 0], moments[VALUES, 0]
    for _ in range(len(rows.target) * observe):  # a count with a fraction rounds at each step
        count, evidence = count + 1, evidence + 1
    moments[COUNT, 0], moments[VALUES, 0] = count, evidence
    for start in range(0, len(rows.target), _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        numbers, scaled = rows.numbers[block], rows.scaled[block]
        for j in range(numbers.shape[1]):
            _scale(moments, j + 1, standardize, observe, numbers[:, j], scaled[:, j])
    for k, slot in enumerate(rows.slots):
        if slot >= first_indicator:
            moments[COUNT, slot] += observe * rows.values[k]
            rows.scaled_values[k] = rows.values[k]
            continue
        one = slice(k, k + 1)
        _scale(moments, slot, standardize, observe, rows.values[one], rows.scaled_values[one])
        if not standardize:  # a sparse number is centred all the same
            rows.scaled_values[k] -= moments[SHIFT, slot] + moments[CENTRE, slot]


@inlined
def _scale(
    moments: Floats, slot: int, standardize: bool, observe: bool, values: Floats, scaled: Floats
) -> None:
    """One number's values. Its moments stay in registers from one refresh to the next."""
    own, is_free = moments[:, slot], moments[FIXED, slot] == 0
    rows, shift, centre, sums, squares, _, factor, count_limit, squares_limit, count, peak = own
    for i, value in enumerate(values):
        if value != value:
            scaled[i] = 0.0 if standardize or (is_free and count == 0) else shift + centre
            continue
        if observe and is_free:
            if count == 0:
                shift = own[SHIFT] = value + 0.0  # a zero's sign depends on how it was decoded
            change = value - shift - centre
            sums, squares, peak = sums + change, squares + change * change, max(peak, abs(change))
        rows, count = rows + observe, count + observe
        if count > count_limit or squares > squares_limit:
            own[VALUES], own[SUM], own[SQUARES] = count, sums, squares
            _refresh(moments, slot)
            _, _, centre, sums, squares, _, factor, count_limit, squares_limit, _, _ = own
        scaled[i] = (value - shift - centre) * factor if standardize else value
    own[COUNT], own[VALUES], own[SUM], own[SQUARES], own[PEAK] = rows, count, sums, squares, peak


@routine
def _refresh(moments: Floats, slot: int) -> None:
    count = moments[VALUES, slot]
    centre, squares, deviation = statistics(moments, slot)
    moments[CENTRE, slot], moments[SUM, slot], moments[SQUARES, slot] = centre, 0.0, squares
    moments[FACTOR, slot] = 1 / deviation if deviation > 0 else 0.0
    moments[SQUARES_LIMIT, slot] = squares * (1 + _REFRESH_GROWTH)
    steps = math.floor(count / _REFRESH_VALUES) + 1
    moments[VALUES_LIMIT, slot] = 0.0 if count < _FIRST_VALUES else steps * _REFRESH_VALUES


@inlined
def statistics(moments: Floats, slot: int) -> tuple[float, float, float]:
    """The mean less the shift, the squares about the mean, and the deviation."""
    count, sums = moments[VALUES, slot], moments[SUM, slot]
    move = sums / count if sums else 0.0
    squares = max(moments[SQUARES, slot] - sums * move, 0.0)
    deviation = math.sqrt(squares / max(count - 1, 1.0)) + moments[FIXED, slot]
    varies = deviation > _ROUNDING * abs(moments[SHIFT, slot])
    return moments[CENTRE, slot] + move, squares, deviation if varies else 0.0


@kernel
def _refresh_all(moments: Floats) -> None:
    for slot in range(moments.shape[1]):
        _refresh(moments, slot)
