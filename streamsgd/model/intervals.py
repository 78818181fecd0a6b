"""95% intervals around predictions, from an exported model's covariance."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.examples import Examples
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import mean_of
from streamsgd.model.export import Export

_LEVEL = 0.95
_NORMAL = 1.959963984540054
_LARGEST = 1e300
_MANY_DEGREES = 300  # from here on a series in their inverse is exact to ten digits


class Intervals:
    def __init__(self, export: Export, layout: Layout, kind: int) -> None:
        assert export.uncertainty
        self._export, self._uncertainty = export, export.uncertainty
        self._layout, self._kind = layout, float(kind)

    def around(self, scores: Floats, examples: Examples, places: Ints) -> Floats:
        ends, work = np.empty((len(scores), 2)), np.empty((2, len(self._covariance)))
        _bound(
            self._covariance, self._uncertainty.noise_variance, self._quantile, self._kind,
            *self._terms, scores,
            examples.numbers, examples.bounds, examples.codes, examples.values, places, work, ends,
        )  # fmt: skip
        return ends

    @cached_property
    def _covariance(self) -> Floats:
        """Its upper triangle, doubled off the diagonal, and padded to a multiple of four terms."""
        covariance = np.array(self._uncertainty.covariance)
        covariance = np.pad(covariance, (0, -len(covariance) % 4))
        upper: Floats = np.triu(covariance) + np.triu(covariance, 1)
        return upper

    @cached_property
    def _quantile(self) -> float:
        degrees = self._uncertainty.degrees_of_freedom
        return _NORMAL if degrees is None else student_quantile(round(degrees))

    @cached_property
    def _terms(self) -> tuple[Floats, Ints, Floats]:
        """By place in the scoring table: each number's mean and term, and what a category adds.

        The intercept's place has the terms of a row without categories.
        """
        size = len(self._covariance)

        def unit_rows(terms: Sequence[int | None]) -> Floats:
            places = np.array([-1 if term is None else term for term in terms], np.int64)
            rows: Floats = (places[:, None] == np.arange(size)).astype(float)
            return rows

        numbers = [self._export.numbers[name] for name in self._layout.numbers]
        bare, of_labels, of_unseen = np.zeros((1 + len(numbers), size)), [], []
        for category in self._export.categories.values():
            labels = map(category.terms.get, category.coefficients)
            rows = unit_rows([category.missing_term, None, *labels])
            for label, term in category.terms.items():
                rows[1, term] = category.shares.get(label, 0.0)
            missing = rows[1 if category.required else 0]
            bare[0] += missing
            of_labels.append(rows[2:] - missing)
            of_unseen.append(rows[1:2] - missing)
        means = np.array([0.0, *(number.mean for number in numbers)])
        terms = np.array([0, *(number.term or 0 for number in numbers)])  # 0 for a constant
        return means, terms, np.concatenate([bare, *of_labels, *of_unseen])


@kernel
def _bound(
    covariance: Floats,
    noise_variance: float,
    quantile: float,
    kind: float,
    means: Floats,
    of_numbers: Ints,
    of_places: Floats,
    scores: Floats,
    numbers: Floats,
    bounds: Ints,
    codes: Ints,
    amounts: Floats,
    places: Ints,
    work: Floats,
    ends: Floats,
) -> None:
    x, product = work[0], work[1]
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
        x[0] = 1.0
        variance = _quadratic_form(covariance, x, product)
        reach = min(quantile * math.sqrt(max(variance, 0.0) + noise_variance), _LARGEST)
        ends[row, 0] = mean_of(kind, scores[row] - reach)
        ends[row, 1] = mean_of(kind, scores[row] + reach)


@inlined
def _quadratic_form(upper: Floats, x: Floats, product: Floats) -> float:
    """`x @ upper @ x`, four rows at a time, which loads and stores `product` a quarter as often."""
    total = 0.0
    for i in range(0, len(x), 4):
        a, b, c, d = x[i], x[i + 1], x[i + 2], x[i + 3]
        if a or b or c or d:  # most categories are 0
            sums = product[i:]
            p, q, r, s = upper[i, i:], upper[i + 1, i:], upper[i + 2, i:], upper[i + 3, i:]
            for k in range(len(sums)):
                sums[k] = sums[k] + a * p[k] + b * q[k] + c * r[k] + d * s[k]
            total = total + a * sums[0] + b * sums[1] + c * sums[2] + d * sums[3]
    return total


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
