"""Values so far from the rest of their column that learning one would undo all the others."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, inlined, kernel, routine
from streamsgd.learning import scaler
from streamsgd.learning.examples import ABSENT, Examples, Given
from streamsgd.learning.losses import Loss

TARGET = 0  # its place among the limits, where the numbers have their slots
# The rows of limits. A SENTINEL has been absurd before, and stays so as the reach grows.
MEAN, REACH, SENTINEL, DEVIATION = range(4)
_FEWEST_VALUES = 16  # that say what a column is like
_HARM, _THIN_TAIL = 100.0, 100.0
ORDINARY_FOR_ONE = 8  # with fewer ordinary values than so many for each, absurd ones are data
RUN = 64  # so many are no longer absurd, but a new unit
_SOON_FORGOTTEN = 4000  # rows, by which an absurd value among the first has been, as a change
_GLANCE = 256  # values
_OUT_OF_RANGE = 10.0  # deviations


class Absurdity(NamedTuple):
    place: int
    value: float
    mean: float  # of its column


def reach_of(count: Floats, squares: Floats, peak: Floats) -> Floats:
    """How far from the mean a value may lie, given the squared and the largest deviations so far.

    Absurd is measured by harm: the value's square is over 100 times the sum of all the others.
    Where a few values make up most of that sum, as with revenue or an amount that is mostly 0,
    the next may well dwarf them, and the reach is up to 100 times longer.
    """
    with np.errstate(all="ignore"):
        reach = np.sqrt(_HARM * squares) * np.hypot(1, _THIN_TAIL * (peak * peak / squares))
    return np.where((count >= _FEWEST_VALUES) & (reach > 0), reach, np.inf)


def moments_of(numbers: scaler.Scaler, places: int, target: Sequence[float]) -> Floats:
    """For each place its count, mean, squared deviations and largest deviation."""
    moments = numbers.refreshed(places)
    moments[scaler.CENTRE] += moments[scaler.SHIFT]
    known = moments[[scaler.VALUES, scaler.CENTRE, scaler.SQUARES, scaler.PEAK]]
    known[:, TARGET] = target
    return known


def limits_of(moments: Floats) -> Floats:
    counts, means, squares, peaks = moments
    sentinels, deviations = np.full(len(means), np.nan), np.sqrt(squares.clip(0) / counts.clip(1))
    return np.array([means, reach_of(counts, squares, peaks), sentinels, deviations])


def has_slipped_in(moments: Floats, limits: Floats) -> bool:
    """Whether a few of these first values are absurd by the limits of another partition."""
    places = min(moments.shape[1], limits.shape[1])
    counts, means, squares, peaks = moments[:, :places]
    is_far = np.abs(means - limits[MEAN, :places]) + peaks > limits[REACH, :places]
    are_few = (counts < RUN) | (peaks * peaks * _FEWEST_VALUES > squares)
    return bool((is_far & are_few & (counts > 0) & (counts < _SOON_FORGOTTEN)).any())


def is_out_of_range(target: float, limits: Floats) -> bool:
    """Whether a target, absurd or not, is of another size than those so far."""
    mean, reach, _, deviation = limits[:, TARGET].tolist()
    return bool(reach < np.inf and abs(target - mean) > _OUT_OF_RANGE * deviation)


def spare_classes(limits: Floats, loss: Loss) -> None:
    """A class is no magnitude, however rare."""
    if loss.traits.has_classes:
        limits[REACH, TARGET] = np.inf


def among(values: Floats) -> Flags | None:
    """Those of a file's values that are beyond the reach of all the nearer ones, if any are."""
    glance = np.sort(values[:: len(values) // _GLANCE + 1])
    low, middle, high = glance[[len(glance) // 4, len(glance) // 2, len(glance) * 3 // 4]]
    if values.max() - values.min() <= (high - low) * len(values) ** 0.5:
        return None
    distances = np.abs(values - middle)
    varied = np.sort(distances[distances > 0])
    nearer = np.arange(1.0, len(varied))
    reaches = reach_of(nearer, np.square(varied[:-1]).cumsum(), varied[:-1])
    are_few = nearer >= ORDINARY_FOR_ONE * (len(varied) - nearer)
    beyond = varied[1:][(varied[1:] > reaches) & are_few]
    return distances >= beyond[0] if len(beyond) else None


@routine
def value_at(given: Given, target: Floats, places: Ints, row: int, place: int) -> float:
    """NaN if the row has none there."""
    numbers, bounds, codes, values = given
    if place <= numbers.shape[1]:
        return float(numbers[row, place - 1] if place else target[row])
    for k in range(bounds[row], bounds[row + 1]):
        if places[codes[k]] == place:
            return float(values[k])
    return np.nan


def described(
    examples: Examples, places: Ints, culprits: Ints, limits: Floats
) -> dict[int, Absurdity]:
    """By row, the values that `mark` has found."""
    value_of = partial(value_at, examples.arrays, examples.target, places)
    rows = np.flatnonzero(culprits != ABSENT)
    return {
        row: Absurdity(place, value_of(row, place), limits.item(MEAN, place))
        for row, place in zip(rows.tolist(), culprits[rows].tolist(), strict=True)
    }


@kernel
def mark(given: Given, target: Floats, places: Ints, limits: Floats, culprits: Ints) -> int:
    """`culprits` gets the place of each row's absurd value, or ABSENT. Returns how many have one.

    `places` is by code.
    """
    (numbers, bounds, codes, values), count = given, 0
    for i in range(len(target)):
        culprit = ABSENT
        for j in range(numbers.shape[1]):
            is_absurd = _is_absurd(numbers[i, j], limits, np.uint64(j + 1))
            culprit = max(culprit, j + 1 if is_absurd else ABSENT)
        culprits[i] = culprit
    for i in range(len(target) if len(places) else 0):
        for k in range(bounds[i], bounds[i + 1]):
            place = places[codes[k]]
            if place < limits.shape[1] and _is_absurd(values[k], limits, place):
                culprits[i] = place
    for i in range(len(target)):  # apart from the rest, so that it takes many rows a step
        culprits[i] = TARGET if _is_absurd(target[i], limits, TARGET) else culprits[i]
        count += culprits[i] != ABSENT
    return count


@inlined
def _is_absurd(value: float, limits: Floats, place: Any) -> bool:
    is_far = abs(value - limits[MEAN, place]) > limits[REACH, place]
    return bool(is_far | (value == limits[SENTINEL, place]))
