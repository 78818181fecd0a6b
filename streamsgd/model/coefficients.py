"""Theta by name, in the data's own units."""

from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import Coordinates

MISSING = "(missing)"


class Coefficients:
    def __init__(self, frame: Coordinates, theta: Floats) -> None:
        self._frame = frame
        self.terms = frame.to_terms(theta)
        self.values = self.in_own_units(self.terms)

    def in_own_units(self, terms: Floats) -> Floats:
        """For a vector of terms, or for a matrix with a row for each."""
        centres, factors = self._frame.units
        values: Floats = (terms.T * factors).T
        values[0] -= (values.T * centres).T.sum(axis=0)
        return values

    @cached_property
    def slots(self) -> dict[str, int]:
        """Each coefficient's name, intercept apart. Hashed categories have none."""
        layout = self._frame.layout
        slots = {name: slot for slot, name in enumerate(layout.numbers, start=1)}
        for column in sorted(layout.labels.keys() - set(layout.hashed)):
            baseline, *others = sorted(layout.labels[column].items())
            slots |= {f"{column}={label}": layout.first_indicator + i for label, i in others}
            if self._frame.is_term[slot := layout.first_indicator + baseline[1]]:
                slots[f"{column}={MISSING}"] = slot
        return slots

    def named(self, values: Floats) -> dict[str, float]:
        found = values[np.array(list(self.slots.values()), np.int64)] + 0.0
        return dict(zip(self.slots, found.tolist(), strict=True))
