"""Each number's mean and deviation, row by row, and how often each slot has been used."""

import math
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from streamsgd.compiled import NO, YES, ZERO, Bind, Floats, Ints, inlined, kernel, routine
from streamsgd.learning.examples import Rows
from streamsgd.learning.lanes import LANES, Lanes, load, prefetch, repeated, store, where
from streamsgd.learning.state import Array, State

# CENTRE is the mean as of the last refresh, of the number less SHIFT, its first value, so that a
# large offset costs no digits. SUM and SQUARES are of the distances from it. FIXED is a deviation
# from a dataset record, whose mean is then SHIFT. Rows are scaled by CENTRE and FACTOR, which are
# refreshed when COUNT or SQUARES pass their limits.
COUNT, SHIFT, CENTRE, SUM, SQUARES, FIXED, FACTOR, COUNT_LIMIT, SQUARES_LIMIT = range(9)

_ROUNDING = 1e-15  # a deviation below this share of the values is no variation
# A refresh takes a root and divisions. It follows each of a number's first values, and then
# every so many, or sooner if the squares grow: so an outlier is scaled with itself counted.
_FIRST_VALUES, _REFRESH_VALUES, _REFRESH_GROWTH = 1024, 512, 1 / 64
_ROWS_AT_ONCE = 64  # that stay in the nearest cache while their columns take turns


class Scaler(State):
    moments: Array  # a column for each slot; the intercept's counts the rows
    standardize: bool

    @classmethod
    def empty(cls, standardize: bool, size: int = 1) -> Self:
        return cls(moments=np.zeros((9, size)), standardize=standardize)

    @property
    def counts(self) -> Floats:
        counts: Floats = self.moments[COUNT]
        return counts

    @property
    def shifts(self) -> Floats:
        shifts: Floats = self.moments[SHIFT]
        return shifts

    def fillers(
        self, rows: Rows, first_indicator: int, observe: bool, bind: Bind
    ) -> Iterator[Callable[[], None]]:
        """What takes each row into the statistics, if it is to be observed, and standardises it."""
        how = self.moments, self.standardize, observe
        yield bind(scale_dense, *how, rows.numbers, rows.scaled)
        if len(rows.slots):
            values, scaled = rows.values[:, None], rows.scaled_values[:, None]
            yield bind(_scale_pairs, *how, first_indicator, rows.slots, values, scaled)

    def scale(self, share: float) -> None:
        self.moments[[COUNT, SUM, SQUARES]] *= share
        self.moments[COUNT_LIMIT] = 0

    def refreshed(self) -> Floats:
        """A copy of the moments in which CENTRE is the mean, and SQUARES are about it."""
        moments = self.moments.copy()
        _refresh_all(moments)
        return moments

    def deviations(self) -> Floats:
        """0 for a constant, and for slots that hold no number."""
        factors = self.refreshed()[FACTOR]
        deviations: Floats = np.divide(1, factors, out=factors, where=factors > 0)
        return deviations


@kernel
def scale_dense(
    moments: Floats, standardize: bool, observe: bool, numbers: Floats, scaled: Floats
) -> None:
    rows, width = numbers.shape
    count = moments[COUNT, 0]
    for _ in range(rows if observe else 0):  # all at once, a share of a count would round otherwise
        count += 1
    moments[COUNT, 0] = count
    for j in range(width if observe else 0):
        _take_shift(moments, j + 1, numbers[:, j])
    for start in range(0, rows, _ROWS_AT_ONCE):
        given, out = numbers[start : start + _ROWS_AT_ONCE], scaled[start : start + _ROWS_AT_ONCE]
        for at in range(0, width, LANES):
            if not _scale_lanes(moments, at + 1, standardize, observe, given, out, at, NO):
                _scale_carefully(moments, at + 1, standardize, observe, given, out, at)


@kernel
def _scale_pairs(
    moments: Floats,
    standardize: bool,
    observe: bool,
    first_indicator: int,
    slots: Ints,
    values: Floats,
    scaled: Floats,
) -> None:
    """A sparse number is scaled as a table of one cell would be, and is always centred."""
    for k, slot in enumerate(slots):
        if slot >= first_indicator:
            moments[COUNT, slot] += observe
            scaled[k, 0] = 1.0
            continue
        if observe:
            _take_shift(moments, slot, values[k])
        given, out = values[k : k + 1], scaled[k : k + 1]
        _scale_carefully(moments, slot, standardize, observe, given, out, ZERO)
        if not standardize:
            out[0, 0] -= moments[SHIFT, slot] + moments[CENTRE, slot]


@routine
def _scale_carefully(
    moments: Floats,
    slot: int,
    standardize: bool,
    observe: bool,
    numbers: Floats,
    scaled: Floats,
    at: int,
) -> None:
    _scale_lanes(moments, slot, standardize, observe, numbers, scaled, at, YES)


@inlined
def _scale_lanes(
    moments: Floats,
    slot: int,
    standardize: bool,
    observe: bool,
    numbers: Floats,
    scaled: Floats,
    at: int,
    careful: bool,
) -> bool:
    """The columns from `at` on. Their moments stay in registers from one refresh to the next.

    Unless `careful`, it takes for granted that no value is missing and no refresh is due. If that
    turns out wrong, it leaves the moments as they were and returns False.
    """
    columns = min(LANES, numbers.shape[1] - at)
    in_use, seen = (1 << columns) - 1, repeated(1.0 if observe else 0.0)
    shift, is_free = load(moments[SHIFT], slot), load(moments[FIXED], slot) == 0.0
    is_observed = is_free if observe else 0
    count, every_value = load(moments[COUNT], slot), repeated(0.0)
    centre, sums, squares, factor, count_limit, squares_limit = _loaded(moments, slot)
    for row in range(len(numbers)):
        prefetch(numbers[row], at + _ROWS_AT_ONCE * numbers.shape[1])
        values = load(numbers[row], at)
        present = (values == values) & in_use if careful else in_use
        change = where(present & is_observed, values - shift - centre, 0.0)
        count, every_value = where(present, count + seen, count), every_value + values
        sums, squares = sums + change, squares + change * change
        due = ((count > count_limit) | (squares > squares_limit)) & present
        if careful and due:
            _keep(moments, slot, count, sums, squares)
            for lane in range(columns):
                if due >> lane & 1:
                    _refresh(moments, slot + lane)
            centre, sums, squares, factor, count_limit, squares_limit = _loaded(moments, slot)
        if standardize:
            store(scaled[row], at, where(present, (values - shift - centre) * factor, 0.0))
        else:
            mean = where((count > 0.0) | ~is_free, shift + centre, 0.0)
            store(scaled[row], at, where(present, values, mean))
    is_right = careful or not (due or ~(every_value == every_value) & in_use)
    if is_right:
        _keep(moments, slot, count, sums, squares)
    return is_right


@inlined
def _loaded(moments: Floats, slot: int) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]:
    return (
        load(moments[CENTRE], slot), load(moments[SUM], slot), load(moments[SQUARES], slot),
        load(moments[FACTOR], slot),
        load(moments[COUNT_LIMIT], slot), load(moments[SQUARES_LIMIT], slot),
    )  # fmt: skip


@inlined
def _keep(moments: Floats, slot: int, count: Lanes, sums: Lanes, squares: Lanes) -> None:
    store(moments[COUNT], slot, count)
    store(moments[SUM], slot, sums)
    store(moments[SQUARES], slot, squares)


@inlined
def _take_shift(moments: Floats, slot: int, values: Floats) -> None:
    if moments[COUNT, slot] == 0 and moments[FIXED, slot] == 0:
        for value in values:
            if value == value:
                moments[SHIFT, slot] = value + 0.0  # a zero's sign depends on how it was decoded
                return


@routine
def _refresh(moments: Floats, slot: int) -> None:
    count = moments[COUNT, slot]
    centre, squares, deviation = statistics(moments, slot)
    moments[CENTRE, slot], moments[SUM, slot], moments[SQUARES, slot] = centre, 0.0, squares
    moments[FACTOR, slot] = 1 / deviation if deviation > 0 else 0.0
    moments[SQUARES_LIMIT, slot] = squares * (1 + _REFRESH_GROWTH)
    steps = math.floor(count / _REFRESH_VALUES) + 1
    moments[COUNT_LIMIT, slot] = 0.0 if count < _FIRST_VALUES else steps * _REFRESH_VALUES


@inlined
def statistics(moments: Floats, slot: int) -> tuple[float, float, float]:
    """The mean less the shift, the squares about the mean, and the deviation."""
    count, sums = moments[COUNT, slot], moments[SUM, slot]
    move = sums / count if sums else 0.0
    squares = max(moments[SQUARES, slot] - sums * move, 0.0)
    deviation = math.sqrt(squares / max(count - 1, 1.0)) + moments[FIXED, slot]
    varies = deviation > _ROUNDING * abs(moments[SHIFT, slot])
    return moments[CENTRE, slot] + move, squares, deviation if varies else 0.0


@kernel
def _refresh_all(moments: Floats) -> None:
    for slot in range(moments.shape[1]):
        _refresh(moments, slot)
