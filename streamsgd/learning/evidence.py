"""What a wide model knows: sums of most rows, and a bounded buffer of those that sums would spoil.

Here theta is in its *own* units: the core's numbers are only shifted, so that their sums stay exact
while the scaling moves. All other slots are scaled as usual.
"""

from typing import Self

import numpy as np
from pydantic import Field

from streamsgd.compiled import Flags, Floats
from streamsgd.learning.coordinates import CENTRE, FACTOR, Coordinates
from streamsgd.learning.examples import ABSENT
from streamsgd.learning.layout import Layout
from streamsgd.learning.merging import Move
from streamsgd.learning.state import Array, State
from streamsgd.learning.sums import Design, Sums, core_of
from streamsgd.learning.vectors import inner

MOST_BUFFERED = 1 << 19  # values
# The columns of the buffer's table. PAIRS is how many a row has, and the core begins at NUMBERS.
TARGET, WEIGHT, KIND, PAIRS, NUMBERS = range(5)
# An EXAMPLE is a row as it came. A PARABOLA is a row of least squares whose pairs are scaled, and
# it stands for examples only together with all the others. A LEVEL is one of `Sums.levels`.
EXAMPLE, PARABOLA, LEVEL = range(3)
_DAMPED = 0.99  # so that errors of the tangents can't drive a column against the intercept


def in_slots(theta: Floats, coordinates: Coordinates) -> Floats:
    core, scaled = slice(1, core_of(coordinates.layout)), theta.copy()
    centres, factors = coordinates.units[CENTRE, core], coordinates.units[FACTOR, core]
    scaled[0] += inner(theta[core], centres - coordinates.scaler.shifts[core])
    scaled[core] /= np.where(factors > 0, factors, np.inf)
    return scaled


def in_own_units(theta: Floats, coordinates: Coordinates) -> Floats:
    core, own = slice(1, core_of(coordinates.layout)), theta.copy()
    own[core] *= coordinates.units[FACTOR, core]
    own[0] -= inner(own[core], coordinates.units[CENTRE, core] - coordinates.scaler.shifts[core])
    return own


class Evidence(State):
    sums: Sums
    table: Array = Field(default_factory=lambda: np.empty(0))  # flat
    pairs: Array = Field(default_factory=lambda: np.empty(0))  # a slot and a value by turns
    factors: Array = Field(default_factory=lambda: np.empty(0))  # of the numbers beyond the core
    rows: float = 0.0
    weight: float = 0.0

    @classmethod
    def empty(cls, layout: Layout, offset: float) -> Self:
        return cls(sums=Sums.empty(layout, offset))

    @property
    def buffer(self) -> Floats:
        return self.table.reshape(-1, NUMBERS + self.sums.core)

    @property
    def room(self) -> int:
        return max(MOST_BUFFERED - len(self.table) - len(self.pairs), 0)

    def design(self, coordinates: Coordinates) -> Design:
        """Of the buffer, with its examples' pairs scaled as they would be now."""
        buffer, slots, values = self.buffer, self.pairs[::2].astype(np.int64), self.pairs[1::2]
        counts = buffer[:, PAIRS].astype(np.int64)
        scaled = (values - coordinates.units[CENTRE][slots]) * coordinates.units[FACTOR][slots]
        values = np.where((buffer[:, KIND] == EXAMPLE).repeat(counts), scaled, values)
        return Design(buffer[:, NUMBERS:].copy(), np.append(0, counts.cumsum()), slots, values)

    def rescale(self, coordinates: Coordinates) -> None:
        """Bring the sums of the numbers beyond the core to their present deviations."""
        if coordinates.scaler.standardize:
            first, old = self.sums.core, self.factors
            new = coordinates.units[FACTOR, first : coordinates.numbers.stop]
            ratios = np.divide(new[: len(old)], old, out=np.ones(len(old)), where=old > 0)
            self.sums.diagonal[first : first + len(old)] *= ratios * ratios
            self.sums.responses[first : first + len(old)] *= ratios
            self.factors = np.trim_zeros(new, "b").copy()  # some slots are ahead of their rows

    def hold(self, table: Floats, pairs: Floats) -> None:
        self.table, self.pairs = extended(self.table, table), extended(self.pairs, pairs)

    def hold_parabolas(
        self, rows: Floats, targets: Floats, weights: Floats, kind: int = PARABOLA
    ) -> None:
        """Given rows in slots."""
        numbers, rest = np.hsplit(rows, [self.sums.core])
        columns = targets, weights, np.full(len(rows), kind), np.count_nonzero(rest, axis=1)
        pairs = np.column_stack((rest.nonzero()[1] + self.sums.core, rest[rest != 0]))
        self.hold(np.column_stack((*columns, numbers)).ravel(), pairs.ravel().astype(float))

    def hold_levels(self, theta: Floats, layout: Layout) -> None:
        """For a fit that will move far from this theta, about which the tangents were taken."""
        rows, weights = self.sums.levels(layout)
        targets = np.array([inner(row, theta) for row in rows])
        self.hold_parabolas(rows, targets, _DAMPED * weights, LEVEL)

    def keep(self, is_kept: Flags) -> None:
        of_pairs = is_kept.repeat(2 * self.buffer[:, PAIRS].astype(np.int64))
        self.table, self.pairs = self.buffer[is_kept].flatten(), self.pairs[of_pairs]

    def widen(self, at: int, count: int) -> None:
        if at < len(self.sums.diagonal):
            self.pairs[::2] += count * (self.pairs[::2] >= at)
        self.sums.widen(at, count)

    def scale(self, share: float) -> None:
        self.sums.scale(share)
        self.buffer[:, WEIGHT] *= share
        self.rows, self.weight = self.rows * share, self.weight * share

    def take(self, other: Evidence, move: Move) -> None:
        """Add another's, which has the same core."""
        shifts, ratios = move.shifts(self.sums.core), move.ratios()
        ratios[: self.sums.core] = 1.0
        self.sums.take(other.sums, move, shifts, ratios)
        buffer, slots = other.buffer.copy(), other.pairs[::2].astype(np.int64)
        buffer[:, NUMBERS:] += buffer[:, NUMBERS, None] * shifts
        is_scaled = (buffer[:, KIND] != EXAMPLE).repeat(buffer[:, PAIRS].astype(np.int64))
        places = move.places[slots]
        values = other.pairs[1::2] * np.where(is_scaled, ratios[slots], 1.0) * (places != ABSENT)
        self.hold(buffer.ravel(), np.column_stack((places.clip(0), values)).ravel())
        self.rows, self.weight = self.rows + other.rows, self.weight + other.weight


def extended(array: Floats, more: Floats) -> Floats:
    """It grows into the rest of its base, which a clone or a checkpoint does not copy."""
    size, base = len(array) + len(more), array.base
    if base is None or len(base) < size:
        base = np.empty(2 * size)
        base[: len(array)] = array
    base[len(array) : size] = more
    return base[:size]
