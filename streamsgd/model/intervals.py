"""95% intervals around predictions, from an exported model's covariance."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from streamsgd.compiled import Floats, Ints, kernel
from streamsgd.learning.examples import Examples, Given
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import mean_of
from streamsgd.learning.scoring import limited
from streamsgd.model.export import Export

_LEVEL = 0.95
_NORMAL = 1.959963984540054
_LARGEST = 1e300
_MANY_DEGREES = 300  # from here on a series in their inverse is exact to ten digits


class Intervals:
    def __init__(self, export: Export, layout: Layout, kind: int, limit: float) -> None:
        self._export, self._layout, self._kind, self._limit = export, layout, float(kind), limit

    def around(self, scores: Floats, examples: Examples, places: Ints) -> Floats:
        ends, work = np.empty((len(scores), 2)), np.empty((2, len(self._model[0])))
        _bound(self._model, examples.arrays, places, scores, work, ends)
        return ends

    @cached_property
    def _model(self) -> tuple[Any, ...]:
        """By place in the scoring table, it has numbers' means and terms, and what categories add.

        The intercept's place has the terms of a row without categories.
        """
        uncertainty = self._export.uncertainty
        assert uncertainty
        covariance, degrees = np.array(uncertainty.covariance), uncertainty.degrees_of_freedom
        numbers = [self._export.numbers[name] for name in self._layout.numbers]
        bare, of_labels, of_unseen = np.zeros((1 + len(numbers), len(covariance))), [], []
        for category in self._export.categories.values():
            terms = [category.missing_term, None, *map(category.terms.get, category.coefficients)]
            rows = 1.0 * (np.array(terms, float)[:, None] == np.arange(len(covariance)))
            for label, term in category.terms.items():
                rows[1, term] = category.shares.get(label, 0.0)
            missing = rows[1 if category.required else 0]
            bare[0] += missing
            of_labels.append(rows[2:] - missing)
            of_unseen.append(rows[1:2] - missing)
        return (
            np.triu(covariance) + np.triu(covariance, 1),
            np.array([0.0, *(number.mean for number in numbers)]),
            np.array([0, *(number.term or 0 for number in numbers)]),  # 0 for a constant
            np.concatenate([bare, *of_labels, *of_unseen]),
            uncertainty.noise_variance,
            _NORMAL if degrees is None else student_quantile(round(degrees)),
            self._kind,
            self._limit,
        )


@kernel
def _bound(
    model: tuple[Any, ...], given: Given, places: Ints, scores: Floats, work: Floats, ends: Floats
) -> None:
    upper, means, of_numbers, of_places, noise_variance, quantile, kind, limit = model
    (numbers, bounds, codes, amounts), x, product = given, work[0], work[1]
    for row in range(len(scores)):
        for term in range(len(x)):
            x[term], product[term] = of_places[0, term], 0.0
        for slot, value in enumerate(numbers[row], 1):
            x[of_numbers[slot]] = value - means[slot] if value == value else 0.0
        for k in range(bounds[row], bounds[row + 1]):
            place = places[codes[k]]
            if place < len(means):
                x[of_numbers[place]] = amounts[k] - means[place]
            for term in range(len(x) if place >= len(means) else 0):
                x[term] += of_places[place, term]
        x[0], variance = 1.0, 0.0
        for term, value in enumerate(x):
            for k in range(term, len(x) if value else 0):  # most categories are 0
                product[np.uint64(k)] += value * upper[term, np.uint64(k)]
            variance += value * product[term]
        reach = min(quantile * math.sqrt(max(variance, 0.0) + noise_variance), _LARGEST)
        ends[row, 0] = mean_of(kind, limited(kind, limit, scores[row] - reach))
        ends[row, 1] = mean_of(kind, limited(kind, limit, scores[row] + reach))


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
