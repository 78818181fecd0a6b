"""The learner's own kernels, composed so that one call from Python does the work of several."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba

from streamsgd.api.serving import solve_in_place
from streamsgd.compiled import YES, ZERO, Floats, Ints, inlined, kernel
from streamsgd.features.cells import count_present
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.learning.examples import Rows, dot
from streamsgd.learning.losses import KIND, POISSON, mean_of
from streamsgd.learning.parabolas import WORK_ROWS, Fit, update
from streamsgd.learning.scaler import add_in_own_units, scale_rows, write_deviations
from streamsgd.learning.scores import add_rows
from streamsgd.learning.sgd import descend
from streamsgd.learning.tracker import is_change_near, served_correction

REFUSED = -1
DECLINED, LEARNED, SERVED = range(3)  # what became of a lane's rows


def bound(function: Any, *arguments: Any, last: object) -> Callable[[Any], Any]:
    """A kernel with all arguments but one like `last`. Their types are then checked only once."""
    return partial(function.compile(tuple(map(numba.typeof, (*arguments, last)))), *arguments)


@kernel
def predict_row(values: Floats, numbers: Floats, slots: Ints, kind: float, extra: float) -> float:
    """NaN if a number is missing or out of bounds."""
    score = dot(values, numbers, slots) + extra
    return mean_of(kind, score) if _are_usable(numbers) and math.isfinite(score) else math.nan


@kernel
def fewest_present(
    loss: Floats, numbers: Floats, target: Floats, weight: Floats, present: Ints
) -> int:
    """How many numbers the emptiest row has, or REFUSED if the encoder might not take one."""
    lowest = 0.0 if loss[KIND] == POISSON else -MAX_MAGNITUDE
    is_fit = True
    for row in range(len(target)):
        y, w = target[row], weight[row]
        is_fit &= (y >= lowest) & (y <= MAX_MAGNITUDE) & (w > 0) & (w <= MAX_MAGNITUDE)
    fewest: int = numbers.shape[1]
    if not (fewest and _are_usable(numbers)):
        is_fit &= not count_present(numbers, present)
        for row in range(len(target)):
            fewest = min(fewest, present[row])
    return fewest if is_fit else REFUSED


@inlined
def _are_usable(numbers: Floats) -> bool:
    """Whether none is missing or out of bounds."""
    values, unusable = numbers.flat, 0
    for k in range(numbers.size):
        unusable += not abs(values[k]) <= MAX_MAGNITUDE
    return unusable == 0


@kernel
def descend_and_serve(
    moments: Floats,
    standardize: bool,
    thetas: Floats,
    pace: Floats,
    loss: Floats,
    l1: float,
    l2: float,
    sums: Floats,
    window: Floats,
    running: Floats,
    served: Floats,
    values: Floats,
    matrices: Floats,
    vectors: Floats,
    indicators: Ints,
    present: Ints,
    rows: int,
) -> int:
    """Learn the first rows of a lane by plain SGD and write the coefficients to `values`.

    If any of the rows lacks a number or is unfit, it does nothing.
    """
    numbers, scaled = matrices[0][:rows], matrices[1][:rows]
    target, weight = vectors[0][:rows], vectors[1][:rows]
    scores, costs, curve = vectors[2][:rows], vectors[3][:rows], vectors[4]
    if fewest_present(loss, numbers, target, weight, present) < numbers.shape[1]:
        return DECLINED
    scale_rows(moments, standardize, YES, numbers, indicators[:rows], scaled)
    descend(thetas, pace, loss, l1, l2, scaled, indicators, target, weight, scores, costs)
    add_rows(sums, window, running, int(loss[KIND]), scores, costs, target, weight, curve)
    for slot in range(len(values)):
        values[slot] = 0.0
    add_in_own_units(moments, standardize, numbers.shape[1], served, values)
    return SERVED


@kernel
def rotate_and_serve(
    moments: Floats,
    standardize: bool,
    triangle: Floats,
    places: Ints,
    largest: Floats,
    count: Floats,
    offset: float,
    corrections: Floats,
    status: Floats,
    loss: Floats,
    l2: float,
    sums: Floats,
    window: Floats,
    running: Floats,
    values: Floats,
    work: Floats,
    matrices: Floats,
    vectors: Floats,
    indicators: Ints,
    integers: Ints,
    rows: int,
) -> int:
    """The same for the second-order optimizer, which also declines rows that may show a change."""
    numbers, scaled, none = matrices[0][:rows], matrices[1][:rows], indicators[:rows]
    target, weight = vectors[0][:rows], vectors[1][:rows]
    scores, costs, curve = vectors[2][:rows], vectors[3][:rows], vectors[4]
    present, no_baselines, terms, no_anchor = integers[0], integers[1], len(values), values[:0]
    fewest = fewest_present(loss, numbers, target, weight, present)
    if fewest < numbers.shape[1] or is_change_near(status, rows):
        return DECLINED
    scale_rows(moments, standardize, YES, numbers, none, scaled)
    fit = Fit(
        triangle, places, ZERO, largest, count, offset, no_anchor, moments, loss,
        YES, corrections, status, work[:WORK_ROWS],
    )  # fmt: skip
    update(fit, Rows(numbers, scaled, none, none, target, weight, scores, costs, terms), ZERO)
    add_rows(sums, window, running, int(loss[KIND]), scores, costs, target, weight, curve)

    deviations, row, copy = work[WORK_ROWS][:terms], work[WORK_ROWS + 1], work[WORK_ROWS + 2 :]
    for i in range(len(triangle) if l2 else 0):  # only a ridge changes it
        for k in range(triangle.shape[1]):
            copy[i, k] = triangle[i, k]
    write_deviations(moments, deviations)
    if not solve_in_place(
        copy if l2 else triangle, places, moments, deviations, standardize, no_baselines,
        l2, offset, row, values,
    ):  # fmt: skip
        return LEARNED
    k = served_correction(status)
    if k >= 0:
        add_in_own_units(moments, standardize, numbers.shape[1], corrections[k][:terms], values)
    return SERVED
