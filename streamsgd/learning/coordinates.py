"""The coordinates that theta is written in: a layout with its scaling.

Optimizers give every category a slot. Users get *terms*, in which a column's first category is its
baseline. A vector of terms has the same slots, and keeps in the baseline's slot the coefficient of
the category being missing.
"""

from functools import partial

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, inlined, kernel
from streamsgd.learning.layout import (
    BASELINE,
    COLUMN,
    FIRST_INDICATOR,
    FIRST_SPARSE,
    NUMBER,
    Layout,
)
from streamsgd.learning.scaler import COUNT, SHIFT, Scaler, statistics

# The rows of `Coordinates.units`. A slot is scaled as `(value - CENTRE) * FACTOR`. SHIFTED_MEAN is
# the MEAN less the scaler's shift. IS_TERM is 0 for gaps, for constants, and for baselines of a
# column that was never missing. SEEN is by a column's count: the rows that had it.
CENTRE, FACTOR, MEAN, SHIFTED_MEAN, IS_TERM, SEEN = range(6)


class Coordinates:
    """As they were at the last `refresh`: learning leaves `units` alone."""

    def __init__(self, layout: Layout, scaler: Scaler) -> None:
        self.layout, self.scaler = layout, scaler
        self.units = np.zeros((6, layout.size))
        self.refresh = partial(
            _measure, scaler.moments, scaler.standardize, layout.links, self.units
        )
        self.refresh()

    @property
    def numbers(self) -> slice:
        return slice(1, self.layout.first_indicator)

    @property
    def is_term(self) -> Flags:
        return np.array(self.units[IS_TERM], bool)

    def to_terms(self, theta: Floats) -> Floats:
        """Without categories this is `theta` itself, and no copy."""
        if not self.layout.labels:
            return theta
        terms = self.from_terms(theta)  # which is its own inverse
        baselines = self.layout.links[BASELINE, 1 : 1 + len(self.layout.labels)]
        terms[baselines] *= np.where(baselines, self.units[IS_TERM, baselines], 1)
        return terms

    def from_terms(self, terms: Floats) -> Floats:
        if not self.layout.labels:
            return terms
        theta = terms.copy()
        _rebase(terms, self.layout.links, theta)
        return theta

    def to_term_columns(self, rows: Floats) -> Floats:
        """Rows of shifted values as rows of terms, a missing number being at its mean."""
        columns = np.array(rows, order="C")
        for row in columns:
            row_to_terms(row, self.units, self.layout.links)
        return columns


@inlined
def is_always_present(count: float, rows: float) -> bool:
    """Merging partitions leaves rounding in the counts."""
    return count > 0 and count >= rows * (1 - 1e-12)


@kernel
def _measure(moments: Floats, standardize: bool, links: Ints, units: Floats) -> None:
    for slot in range(units.shape[1]):
        units[FACTOR, slot], units[SEEN, slot] = 1, 0
        units[IS_TERM, slot] = moments[COUNT, slot] > 0
    for slot in range(links[FIRST_INDICATOR], units.shape[1]):
        units[SEEN, links[COLUMN, slot]] += moments[COUNT, slot]
    for slot in range(1, links[FIRST_INDICATOR]):
        units[SHIFTED_MEAN, slot], _, deviation = statistics(moments, slot)
        units[MEAN, slot] = moments[SHIFT, slot] + units[SHIFTED_MEAN, slot]
        units[IS_TERM, slot] = deviation > 0
        if standardize:
            units[FACTOR, slot] = 1 / deviation if deviation > 0 else 0.0
        if (
            standardize or slot >= links[FIRST_SPARSE]
        ):  # so that a sparse number is 0 where it is missing
            units[CENTRE, slot] = units[MEAN, slot]
    for column in range(1, units.shape[1]):
        baseline = links[BASELINE, column]
        if baseline:
            units[IS_TERM, baseline] = not is_always_present(units[SEEN, column], moments[COUNT, 0])


@kernel
def to_own_units(terms: Floats, units: Floats, values: Floats) -> None:
    intercept = terms[0]
    for slot in range(1, len(terms)):
        values[slot] = terms[slot] * units[FACTOR, slot]
        intercept -= values[slot] * units[CENTRE, slot]
    values[0] = intercept


@kernel
def _rebase(given: Floats, links: Ints, rebased: Floats) -> None:
    """Move each baseline's coefficient into the intercept."""
    for slot in range(len(given)):
        baseline = links[BASELINE, links[COLUMN, slot]]
        if baseline:
            rebased[slot] = (given[slot] if slot != baseline else 0.0) - given[baseline]
            rebased[0] += given[slot] if slot == baseline else 0.0


@kernel
def row_to_terms(row: Floats, units: Floats, links: Ints) -> None:
    ones = row[0]
    for slot in range(1, links[FIRST_SPARSE] if ones else 0):
        row[slot] -= ones * units[SHIFTED_MEAN, slot]
    for column in range(1, units.shape[1] - links[FIRST_INDICATOR] + 1):
        baseline = links[BASELINE, column]
        if baseline:
            row[baseline] = ones - row[baseline]
    for slot in range(links[FIRST_INDICATOR], units.shape[1]):
        number, baseline = links[NUMBER, slot], links[BASELINE, links[COLUMN, slot]]
        if number:
            mark = row[slot] if number < links[FIRST_SPARSE] else -row[slot]
            row[number] += mark * units[SHIFTED_MEAN, number]
        elif baseline and baseline != slot:
            row[baseline] -= row[slot]
    numbers, factors = row[: links[FIRST_INDICATOR]], units[FACTOR]
    for slot in range(links[FIRST_INDICATOR] if ones else 0):
        numbers[slot] += ones * (units[MEAN, slot] - units[CENTRE, slot])
    for slot in range(len(numbers)):
        numbers[slot] *= factors[slot]
