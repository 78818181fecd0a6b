"""95% intervals around predictions, from an exported model's covariance."""

import math
from typing import Any

import numpy as np

from streamsgd.compiled import Floats, Ints, kernel
from streamsgd.learning.examples import Examples, Given
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import mean_of
from streamsgd.learning.scoring import LIMIT, limited
from streamsgd.learning.vectors import add_multiple
from streamsgd.model.effects import grids_of
from streamsgd.model.export import Export, FittedTerm
from streamsgd.model.uncertainty import LEVEL, NORMAL

_LARGEST = 1e300
_MANY_DEGREES = 300  # from here on a series in their inverse is exact to ten digits
_NO_TERM = -1  # the root's last row is 0


class Intervals:
    """A score's variance is the squared length of a sum of the root's rows, and a little more."""

    def __init__(self, export: Export, layout: Layout, table: Floats, kind: float) -> None:
        assert export.uncertainty
        places, root = table.shape[1], export.uncertainty.as_root()
        # By place: the row that it adds, and the one of its column's absence that it takes back.
        terms, absent = np.full((2, places), _NO_TERM)
        means, alone = np.zeros((2, places))
        for name, slot in layout.number_slots.items():
            number = export.numbers[name]
            terms[slot], means[slot] = number.term or _NO_TERM, number.mean
            alone[slot] = number.variance or 0.0
        for term, slots in grids_of(layout):
            assert isinstance(term, FittedTerm)
            terms[slots] = (term.term or 0) + np.arange(len(slots))
        self._root = np.vstack((root, np.zeros((len(layout.labels) + 1, root.shape[1]))))
        for row, (name, place) in enumerate(layout.unseen_places.items(), len(root)):
            column, labels, slots = export.categories[name], layout.labels[name], layout.slots(name)
            shares = [column.shares.get(label, 0.0) for label in column.terms]
            self._root[row] = shares @ root[list(column.terms.values())]
            terms[slots], terms[place] = [column.terms.get(k, _NO_TERM) for k in labels], row
            alone[slots] = [column.variances.get(label, 0.0) for label in labels]
            alone[place], own = column.unseen_variance, np.append(slots, place)
            absent[own] = row if column.required else column.missing_term or _NO_TERM
            self._root[0] += self._root[absent[place]]
            alone[0] += column.unseen_variance * column.required
            alone[own] -= column.unseen_variance * column.required
        known = export.uncertainty
        degrees, noise = known.degrees_of_freedom, known.noise_variance + alone.item(0)
        quantile = NORMAL if degrees is None else student_quantile(round(degrees))
        self._model = self._root, terms, absent, means, alone
        self._rule = noise, known.tails, known.usual_variance, quantile, kind, table.item(LIMIT)

    @property
    def by_place(self) -> Floats:
        """Rows whose inner products are the covariances of numbers' slopes and of cells."""
        return self._root[self._model[1]]

    def around(self, scores: Floats, examples: Examples, places: Ints) -> Floats:
        ends, work = np.empty((len(scores), 2)), np.empty(self._root.shape[1])
        _bound(self._model, self._rule, examples.arrays, places, scores, work, ends)
        return ends


@kernel
def _bound(
    model: Any, rule: Any, given: Given, places: Ints, scores: Floats, total: Floats, ends: Floats
) -> None:
    (root, terms, absent, means, alone), (numbers, bounds, codes, amounts) = model, given
    noise, tails, usual, quantile, kind, limit = rule
    for row, score in enumerate(scores):
        variance = noise
        for j in range(len(total)):
            total[j] = root[0, j]
        for slot, value in enumerate(numbers[row], 1):
            amount = value - means[slot] if value == value else 0.0
            add_multiple(total, amount, root[terms[slot]])
            variance += amount * amount * alone[slot]
        for k in range(bounds[row], bounds[row + 1]):
            place = places[codes[k]]
            amount = amounts[k] - means[place]
            add_multiple(total, amount, root[terms[place]])
            if absent[place] != _NO_TERM:
                add_multiple(total, -1.0, root[absent[place]])
            variance += amount * amount * alone[place]
        for part in total:
            variance += part * part
        # Theta's error is normal, and dilutes the noise's squared skewness by the cube.
        variance *= 1 + (tails - 1) * ((usual / variance) ** 3 if variance > usual else 1.0)
        reach = min(quantile * math.sqrt(max(variance, 0.0)), _LARGEST)
        ends[row, 0] = mean_of(kind, limited(kind, limit, score - reach))
        ends[row, 1] = mean_of(kind, limited(kind, limit, score + reach))


def student_quantile(degrees: int) -> float:
    """The distance from 0 within which Student's t falls 95% of the time."""
    if degrees >= _MANY_DEGREES:
        z = NORMAL
        first, second = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96
        third = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
        return z + (first + (second + third / degrees) / degrees) / degrees
    # With t = sqrt(degrees) tan(angle), the density is a power of the angle's cosine.
    angles, weights = np.polynomial.legendre.leggauss(32)
    whole = math.exp(math.lgamma(degrees / 2) - math.lgamma(degrees / 2 + 0.5)) * math.pi**0.5
    end = math.atan(NORMAL / math.sqrt(degrees))
    for _ in range(12):  # Newton's method, which climbs a concave function from below
        area = end * float(weights @ np.cos(end * angles) ** (degrees - 1))
        end += (LEVEL * whole - area) / (2 * math.cos(end) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(end)
