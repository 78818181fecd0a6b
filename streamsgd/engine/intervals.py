"""95% intervals around predictions, from an exported model's covariance."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.engine.export import Export
from streamsgd.learning.losses import means_of

_LEVEL = 0.95
_NORMAL = 1.959963984540054
_MANY_DEGREES = 300  # from here on a series in their inverse is exact to ten digits


class Intervals:
    def __init__(self, export: Export, kind: float, first_slots: Sequence[int]) -> None:
        """`first_slots` has each category column's slot for missing. Unseen and labels follow."""
        assert export.uncertainty
        self._export, self._uncertainty = export, export.uncertainty
        self._kind, self._first_slots = kind, first_slots

    def around(self, scores: Floats, numbers: Floats, slots: Ints) -> Floats:
        means, of_numbers, of_columns = self._terms
        rows = np.zeros((len(scores), len(self._covariance)))
        rows[:, 0] = 1
        with np.errstate(all="ignore"):  # rows that were refused may hold anything
            centred = numbers - means
            rows += np.where(centred == centred, centred, 0.0) @ of_numbers
            for j, (first, of_slots) in enumerate(zip(self._first_slots, of_columns, strict=True)):
                rows += of_slots[slots[:, j] - first]
            variances = np.maximum(((rows @ self._covariance) * rows).sum(axis=1), 0)
            reach = self._quantile * np.sqrt(variances + self._uncertainty.noise_variance)
            ends: Floats = np.nan_to_num(scores[:, None] + reach[:, None] * (-1.0, 1.0))
        means_of(self._kind, ends.reshape(-1))
        return ends

    @cached_property
    def _covariance(self) -> Floats:
        return np.array(self._uncertainty.covariance)

    @cached_property
    def _quantile(self) -> float:
        degrees = self._uncertainty.degrees_of_freedom
        return _NORMAL if degrees is None else student_quantile(round(degrees))

    @cached_property
    def _terms(self) -> tuple[Floats, Floats, list[Floats]]:
        """The numbers' means, and what each number and each category adds to a row of terms."""
        size = len(self._covariance)

        def unit_rows(terms: Sequence[int | None]) -> Floats:
            places = np.array([-1 if term is None else term for term in terms], np.int64)
            rows: Floats = (places[:, None] == np.arange(size)).astype(float)
            return rows

        of_columns = []
        for category in self._export.categories.values():
            labels = map(category.terms.get, category.coefficients)
            rows = unit_rows([category.missing_term, None, *labels])
            for label, term in category.terms.items():
                rows[1, term] = category.shares.get(label, 0.0)
            rows[0] = rows[1] if category.required else rows[0]
            of_columns.append(rows)
        numbers = self._export.numbers.values()
        means = np.array([number.mean for number in numbers], float)
        return means, unit_rows([number.term for number in numbers]), of_columns


def student_quantile(degrees: int) -> float:
    """The distance from 0 within which Student's t falls 95% of the time."""
    if degrees >= _MANY_DEGREES:
        z = _NORMAL
        first, second = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96
        third = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
        return z + (first + (second + third / degrees) / degrees) / degrees
    # With t = sqrt(degrees) tan(angle), the density is a power of the angle's cosine.
    angles, weights = np.polynomial.legendre.leggauss(32)
    whole = math.exp(math.lgamma(degrees / 2) - math.lgamma(degrees / 2 + 0.5)) * math.pi**0.5
    end = math.atan(_NORMAL / math.sqrt(degrees))
    for _ in range(12):  # Newton's method, which climbs a concave function from below
        area = end * float(weights @ np.cos(end * angles) ** (degrees - 1))
        end += (_LEVEL * whole - area) / (2 * math.cos(end) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(end)
