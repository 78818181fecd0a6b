"""The coefficients that a learner serves, quickly enough to ask for after every row."""

import numpy as np

from streamsgd.compiled import ZERO, Floats, Ints, kernel
from streamsgd.learning.factor import back_substitute
from streamsgd.learning.learner import Learner
from streamsgd.learning.rotations import rotate_in
from streamsgd.learning.scaler import COUNT, SHIFT, add_in_own_units
from streamsgd.learning.second_order import SecondOrder

_WELL_DETERMINED = 1e-9  # the share of a term's squared length that the others must leave
_CERTAIN = 1e100  # the weight of a row that holds a coefficient at 0


def served_values(learner: Learner) -> Floats:
    """By slot, for rows in the data's own units."""
    scaler, numbers = learner.scaler, len(learner.layout.numbers)
    values = np.zeros(learner.layout.size)
    theta = learner.tracker.served()
    if not _solved_in_place(learner, values):
        theta = learner.estimate(learner.problem(), 0.0).theta
    if theta is not None:
        add_in_own_units(scaler.moments, scaler.standardize, numbers, theta, values)
    return values


def solvable_in_place(learner: Learner) -> SecondOrder | None:
    """Where no term needs imputing, dropping or a lasso, the factor needs no change of frame."""
    optimizer, layout = learner.optimizer, learner.layout
    if not isinstance(optimizer, SecondOrder) or optimizer.earlier or optimizer.newton:
        return None
    return None if layout.gaps or layout.hashed or learner.penalty.l1 else optimizer


def _solved_in_place(learner: Learner, values: Floats) -> bool:
    optimizer, layout, scaler = solvable_in_place(learner), learner.layout, learner.scaler
    if optimizer is None:
        return False
    baselines = np.zeros(layout.size, np.int64)
    for column, known in layout.labels.items():
        baselines[layout.slots(column)] = layout.first_indicator + known[min(known)]
    triangle = optimizer.factor.triangle.copy()
    return solve_in_place(
        triangle, optimizer.factor.places, scaler.moments, scaler.deviations(), scaler.standardize,
        baselines, learner.penalty.l2, optimizer.offset or 0.0, np.empty(triangle.shape[1]), values,
    )  # fmt: skip


@kernel
def solve_in_place(
    triangle: Floats,
    places: Ints,
    moments: Floats,
    deviations: Floats,
    standardize: bool,
    baselines: Ints,
    l2: float,
    offset: float,
    row: Floats,
    values: Floats,
) -> bool:
    """Take in the ridge as a row for each term, and solve. False if terms are nearly dependent."""
    for slot in range(1, len(values)):
        baseline, weight = baselines[slot], l2
        for k in range(len(row)):
            row[k] = 0.0
        row[places[slot]] = deviations[slot] if standardize and deviations[slot] else 1.0
        if baseline and baseline != slot:
            row[places[baseline]] = -1.0
        elif baseline and _rows_with(moments, baselines, slot) == moments[COUNT, 0]:
            weight = _CERTAIN  # where the column is never missing, its baseline is no term
        if weight:
            rotate_in(triangle, ZERO, triangle[-1], row, weight)
    for slot in range(len(values)):
        length, place = 0.0, places[slot]
        for above in range(place):
            length += triangle[above, above] * triangle[above, place] ** 2
        is_constant = slot > 0 and not baselines[slot] and not deviations[slot]
        if length and (is_constant or triangle[place, place] <= _WELL_DETERMINED * length):
            return False
    back_substitute(triangle, row[: len(values)])
    for slot in range(len(values)):
        values[slot] = row[places[slot]]
    values[0] += offset
    for slot in range(1, len(values)):
        values[0] -= values[slot] * moments[SHIFT, slot]
    return True


@kernel
def _rows_with(moments: Floats, baselines: Ints, baseline: int) -> float:
    rows = 0.0
    for slot in range(len(baselines)):
        rows += moments[COUNT, slot] * (baselines[slot] == baseline)
    return rows
