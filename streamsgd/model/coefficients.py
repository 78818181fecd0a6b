"""Theta by name, in the data's own units."""

from functools import cached_property, partial

import numpy as np

from streamsgd.compiled import Floats, Ints, kernel
from streamsgd.learning.coordinates import (
    CENTRE,
    FACTOR,
    MEAN,
    SEEN,
    Coordinates,
    is_always_present,
)
from streamsgd.learning.layout import BASELINE, COLUMN, FIRST_INDICATOR, FIRST_SPARSE
from streamsgd.learning.scaler import COUNT

MISSING = "(missing)"
# The rows of a scoring table. It has a place for each slot and then, for each column of categories,
# one for all those that are unseen. FILL is a number's mean, and there the effect of the column
# being missing. REQUIRED marks what every learned row had.
VALUE, FILL, REQUIRED, ABSENT_EFFECT = range(4)


class Coefficients:
    def __init__(self, coordinates: Coordinates, theta: Floats) -> None:
        self._coordinates = coordinates
        self.terms = coordinates.to_terms(theta)
        self.values = self.in_own_units(self.terms)

    def in_own_units(self, terms: Floats) -> Floats:
        values = np.empty(len(terms))
        _to_own_units(np.ascontiguousarray(terms), self._coordinates.units, values)
        return values

    @cached_property
    def slots(self) -> dict[str, int]:
        """Each coefficient's name, intercept apart. Hashed categories have none."""
        layout = self._coordinates.layout
        slots = dict(layout.number_slots)
        is_term = self._coordinates.is_term
        for column in sorted(layout.labels.keys() - set(layout.hashed)):
            baseline, *others = sorted(layout.labels[column].items())
            slots |= {f"{column}={label}": layout.first_indicator + i for label, i in others}
            if is_term[slot := layout.first_indicator + baseline[1]]:
                slots[f"{column}={MISSING}"] = slot
        return slots

    def named(self, values: Floats) -> dict[str, float]:
        found = values[np.array(list(self.slots.values()), np.int64)] + 0.0
        return dict(zip(self.slots, found.tolist(), strict=True))


class ScoringTable:
    """All that scoring needs, and a model file holds."""

    def __init__(self, coordinates: Coordinates) -> None:
        layout, self._to_terms = coordinates.layout, coordinates.to_terms
        self.table = np.empty((4, layout.size + len(layout.labels)))
        self._tabulate = partial(
            _tabulate, coordinates.units, coordinates.scaler.moments, layout.links, self.table
        )

    def fill(self, theta: Floats) -> Floats:
        self._tabulate(self._to_terms(theta))
        return self.table


@kernel
def _to_own_units(terms: Floats, units: Floats, values: Floats) -> None:
    intercept = terms[0]
    for slot in range(1, len(terms)):
        values[slot] = terms[slot] * units[FACTOR, slot]
        intercept -= values[slot] * units[CENTRE, slot]
    values[0] = intercept


@kernel
def _tabulate(units: Floats, moments: Floats, links: Ints, table: Floats, terms: Floats) -> None:
    for row in range(len(table)):
        for place in range(table.shape[1]):
            table[row, place] = 0.0
    values, counts, last = table[VALUE], moments[COUNT], len(terms) - 1
    _to_own_units(terms, units, values)
    for slot in range(1, links[FIRST_INDICATOR]):
        table[FILL, slot] = units[MEAN, slot]
        table[REQUIRED, slot] = is_always_present(counts[slot], counts[0])
    for slot in range(links[FIRST_INDICATOR], len(terms)):
        column = links[COLUMN, slot]
        if slot == links[BASELINE, column]:  # which holds the coefficient of being missing
            table[FILL, last + column], values[slot] = values[slot], 0.0
        elif links[BASELINE, column]:
            values[last + column] += values[slot] * counts[slot] / (units[SEEN, column] or 1.0)
    for column in range(1, len(values) - last):
        if is_always_present(units[SEEN, column], counts[0]):
            table[REQUIRED, last + column], table[FILL, last + column] = True, values[last + column]
    sum_absent(links, table)


@kernel
def sum_absent(links: Ints, table: Floats) -> None:
    """Complete a table, so that a row costs only what it holds.

    The intercept's place gets the score of a row without pairs, and how many features are required.
    Each pair takes back its own ABSENT_EFFECT.
    """
    effects, required, size = table[ABSENT_EFFECT], table[REQUIRED], links.shape[1]
    for slot in range(links[FIRST_SPARSE], links[FIRST_INDICATOR]):
        effects[slot] = table[VALUE, slot] * table[FILL, slot]
    for place in range(size, len(effects)):
        effects[place] = table[FILL, place]
    effects[0] = table[VALUE, 0]
    for place in range(1, len(effects)):
        effects[0] += effects[place]
        required[0] += required[place]
    for slot in range(links[FIRST_INDICATOR], size):
        column = links[COLUMN, slot]
        if column:
            effects[slot], required[slot] = effects[size - 1 + column], required[size - 1 + column]
