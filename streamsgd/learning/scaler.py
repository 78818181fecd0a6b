"""Each number's mean and deviation, row by row, and how often each slot has been used."""

import math
from typing import Self

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.examples import ABSENT
from streamsgd.learning.state import Array, State

# MEAN and SQUARES (of deviations) are of the number less SHIFT, its first value, so that a large
# offset costs no digits. FIXED is a deviation from a dataset record, whose mean is then SHIFT.
COUNT, SHIFT, MEAN, SQUARES, FIXED = range(5)

_ROUNDING = 1e-15  # a deviation below this share of the values is no variation


class Scaler(State):
    moments: Array  # a column for each slot; the intercept's counts the rows
    standardize: bool

    @classmethod
    def empty(cls, standardize: bool, size: int = 1) -> Self:
        return cls(moments=np.zeros((5, size)), standardize=standardize)

    @property
    def counts(self) -> Floats:
        counts: Floats = self.moments[COUNT]
        return counts

    def scale(self, share: float) -> None:
        self.moments[[COUNT, SQUARES]] *= share

    def means(self) -> Floats:
        means: Floats = self.moments[SHIFT] + self.moments[MEAN]
        return means

    def deviations(self) -> Floats:
        """0 for a constant, and for slots that hold no number."""
        deviations = np.empty(self.moments.shape[1])
        _deviations(self.moments, deviations)
        return deviations

    def units(self) -> tuple[Floats, Floats]:
        """The centre and the factor by which each slot's value is scaled."""
        deviations = self.deviations()
        if not self.standardize:
            return np.zeros_like(deviations), np.ones_like(deviations)
        return self.means(), np.divide(1, deviations, out=deviations, where=deviations > 0)


@kernel
def scale_rows(
    moments: Floats,
    standardize: bool,
    observe: bool,
    numbers: Floats,
    indicators: Ints,
    scaled: Floats,
    shifted: Floats,
) -> None:
    """Take each row into the statistics (Welford's way), and then standardise it."""
    count, shift, mean = moments[COUNT, 1:], moments[SHIFT, 1:], moments[MEAN, 1:]
    squares, fixed = moments[SQUARES, 1:], moments[FIXED, 1:]
    for row in range(len(numbers)):
        moments[COUNT, 0] += observe
        for slot in indicators[row]:
            moments[COUNT, slot] += observe and slot != ABSENT
        values, z, x = numbers[row], scaled[row], shifted[row]
        # Loads, then selections in place of branches, then stores: so it takes many columns a step.
        for j in range(len(values)):
            value, n, first, centre, spread = values[j], count[j], shift[j], mean[j], squares[j]
            is_free, present = fixed[j] == 0, value == value
            first = value if present & (n == 0) & is_free else first
            apart = value - first + 0.0 if present else 0.0
            n += 1.0 if present & observe else 0.0
            change = apart - centre if present & observe & is_free else 0.0
            centre += change / max(n, 1.0)
            spread += change * (apart - centre)
            deviation = _deviation(n, first, spread, fixed[j])
            standard = (apart - centre) / deviation
            z[j], x[j] = standard if present & (deviation > 0) else 0.0, apart
            count[j], shift[j], mean[j], squares[j] = n, first, centre, spread
        if not standardize:
            for j in range(len(values)):
                z[j] = values[j] if values[j] == values[j] else shift[j] + mean[j]


@kernel
def add_in_own_units(
    moments: Floats, standardize: bool, numbers: int, theta: Floats, values: Floats
) -> None:
    """Add to `values` the coefficients that score unscaled rows as `theta` scores scaled ones."""
    for slot in range(len(theta)):
        value = theta[slot]
        if standardize and 0 < slot <= numbers:
            count, shift, mean, squares, fixed = moments[:, slot]
            deviation = _deviation(count, shift, squares, fixed)
            value = value / deviation if deviation > 0 else 0.0
            values[0] -= value * (shift + mean)
        values[slot] += value


@inlined
def _deviation(count: float, shift: float, squares: float, fixed: float) -> float:
    deviation = math.sqrt(squares / max(count - 1, 1.0)) + fixed
    return deviation if deviation > _ROUNDING * abs(shift) else 0.0


@kernel
def _deviations(moments: Floats, deviations: Floats) -> None:
    for slot in range(len(deviations)):
        count, shift, _, squares, fixed = moments[:, slot]
        deviations[slot] = _deviation(count, shift, squares, fixed)
