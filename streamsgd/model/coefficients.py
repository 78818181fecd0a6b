"""Theta by name, in the data's own units."""

from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import Coordinates, to_own_units

MISSING = "(missing)"


class Coefficients:
    def __init__(self, coordinates: Coordinates, theta: Floats) -> None:
        self._coordinates = coordinates
        self.terms = coordinates.to_terms(theta)
        self.values = self.in_own_units(self.terms)

    def in_own_units(self, terms: Floats) -> Floats:
        values = np.empty(len(terms))
        to_own_units(np.ascontiguousarray(terms), self._coordinates.units, values)
        return values

    @cached_property
    def slots(self) -> dict[str, int]:
        """Each coefficient's name, intercept apart. Hashed categories have none."""
        layout = self._coordinates.layout
        slots = dict(layout.number_slots)
        is_term = self._coordinates.is_term
        for column, baseline in sorted(self._coordinates.baselines.items()):
            known = sorted(zip(layout.labels[column], layout.slots(column).tolist(), strict=True))
            slots |= {f"{column}={label}": slot for label, slot in known if slot != baseline}
            if is_term[baseline]:
                slots[f"{column}={MISSING}"] = baseline
        return slots

    def named(self, values: Floats) -> dict[str, float]:
        found = values[np.array(list(self.slots.values()), np.int64)] + 0.0
        return dict(zip(self.slots, found.tolist(), strict=True))
