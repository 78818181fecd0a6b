"""The coordinates that theta is written in: a layout with its scaling.

Optimizers give every category a slot. Users get *terms*, in which each column has a baseline: its
alphabetically first category that is no stray. A vector of terms has the same slots, and keeps in
the baseline's slot the coefficient of the category being missing.
"""

from functools import partial

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, inlined, kernel
from streamsgd.learning.layout import (
    COLUMN,
    FIRST_INDICATOR,
    FIRST_LABEL,
    FIRST_SPARSE,
    NEXT_LABEL,
    NUMBER,
    Layout,
)
from streamsgd.learning.scaler import COUNT, SHIFT, Scaler, statistics

# The rows of `Coordinates.units`. A slot is scaled as `(value - CENTRE) * FACTOR`. SHIFTED_MEAN is
# the MEAN less the scaler's shift. IS_TERM is 0 for gaps, for constants, and for baselines of a
# column that was never missing. The last three are by a column's count: the rows that had it, how
# many categories those had, and its baseline's slot, which is 0 if it is hashed.
CENTRE, FACTOR, MEAN, SHIFTED_MEAN, IS_TERM, IS_STRAY, SEEN, CATEGORIES, BASELINE = range(9)

# A stray category has fewer rows than this, and than this share of its column's mean.
_STRAY_ROWS, _STRAY_SHARE = 10.0, 0.02


class Coordinates:
    """As they were at the last `refresh`: learning leaves `units` alone."""

    def __init__(self, layout: Layout, scaler: Scaler) -> None:
        self.layout, self.scaler = layout, scaler
        self.units = np.zeros((9, layout.size))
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

    @property
    def baselines(self) -> dict[str, int]:
        """The slot of each column's, hashed ones apart."""
        slots = zip(self.layout.labels, self.units[BASELINE, 1:], strict=False)
        return {column: int(slot) for column, slot in slots if slot}

    def to_terms(self, theta: Floats) -> Floats:
        """Without categories this is `theta` itself, and no copy."""
        if not self.layout.labels:
            return theta
        terms = self.from_terms(theta)  # which is its own inverse
        baselines = list(self.baselines.values())
        terms[baselines] *= self.units[IS_TERM, baselines]
        return terms

    def from_terms(self, terms: Floats) -> Floats:
        if not self.layout.labels:
            return terms
        theta = terms.copy()
        _rebase(terms, self.units, self.layout.links, theta)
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
        units[FACTOR, slot], units[SEEN, slot], units[CATEGORIES, slot] = 1, 0, 0
        units[IS_TERM, slot] = moments[COUNT, slot] > 0
    for slot in range(links[FIRST_INDICATOR], units.shape[1]):
        units[SEEN, links[COLUMN, slot]] += moments[COUNT, slot]
        units[CATEGORIES, links[COLUMN, slot]] += moments[COUNT, slot] > 0
    for slot in range(links[FIRST_INDICATOR], units.shape[1]):
        rows, column = moments[COUNT, slot], links[COLUMN, slot]
        is_loose = column == 0 and links[NUMBER, slot] == 0  # a cell, or a bag's label
        units[IS_STRAY, slot] = rows < _STRAY_ROWS if is_loose else _is_stray(rows, units, column)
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
        baseline, rows = links[FIRST_LABEL, column], moments[COUNT, 0]
        while units[IS_STRAY, baseline]:
            baseline = links[NEXT_LABEL, baseline]
        if baseline:
            units[BASELINE, column] = baseline
            units[IS_TERM, baseline] = not is_always_present(units[SEEN, column], rows)
            units[IS_STRAY, baseline] = _is_stray(rows - units[SEEN, column], units, column)


@inlined
def _is_stray(rows: float, units: Floats, column: int) -> bool:
    mean = units[SEEN, column] / max(units[CATEGORIES, column], 1.0)
    return bool(column > 0 and rows < min(_STRAY_ROWS, _STRAY_SHARE * mean))


@kernel
def to_own_units(terms: Floats, units: Floats, values: Floats) -> None:
    intercept = terms[0]
    for slot in range(1, len(terms)):
        values[slot] = terms[slot] * units[FACTOR, slot]
        intercept -= values[slot] * units[CENTRE, slot]
    values[0] = intercept


@kernel
def _rebase(given: Floats, units: Floats, links: Ints, rebased: Floats) -> None:
    """Move each baseline's coefficient into the intercept."""
    for slot in range(len(given)):
        baseline = int(units[BASELINE, links[COLUMN, slot]])
        if baseline:
            rebased[slot] = (given[slot] if slot != baseline else 0.0) - given[baseline]
            rebased[0] += given[slot] if slot == baseline else 0.0


@kernel
def row_to_terms(row: Floats, units: Floats, links: Ints) -> None:
    ones = row[0]
    for slot in range(1, links[FIRST_SPARSE] if ones else 0):
        row[slot] -= ones * units[SHIFTED_MEAN, slot]
    for column in range(1, units.shape[1] - links[FIRST_INDICATOR] + 1):
        baseline = int(units[BASELINE, column])
        if baseline:
            row[baseline] = ones - row[baseline]
    for slot in range(links[FIRST_INDICATOR], units.shape[1]):
        number, baseline = links[NUMBER, slot], int(units[BASELINE, links[COLUMN, slot]])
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
