"""Theta by name, in the data's own units."""

from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import Coordinates, to_own_units
from streamsgd.learning.examples import ABSENT
from streamsgd.model.effects import grids_of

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
        """Each coefficient's name, intercept apart.

        Hashed categories have none. Nor has a column in a curve or cross: it would mislead.
        """
        layout = self._coordinates.layout
        in_terms = {axis.column for term, _ in grids_of(layout) for axis in term.axes}
        lines = layout.number_slots.items()
        slots = {n: slot for n, slot in lines if n not in in_terms and slot not in layout.cycles}
        is_term = self._coordinates.is_term
        bags = {bag: ABSENT for bag in layout.bags if bag in layout.labels.keys() - layout.hashed}
        for column, baseline in sorted((self._coordinates.baselines | bags).items()):
            if column in in_terms:
                continue
            known = sorted(zip(layout.labels[column], layout.slots(column).tolist(), strict=True))
            slots |= {f"{column}={label}": slot for label, slot in known if slot != baseline}
            if baseline != ABSENT and is_term[baseline]:
                slots[f"{column}={MISSING}"] = baseline
        return slots

    def named(self, values: Floats) -> dict[str, float]:
        found = values[np.array(list(self.slots.values()), np.int64)] + 0.0
        return dict(zip(self.slots, found.tolist(), strict=True))
