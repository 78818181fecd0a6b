"""A square-root information factor: all that least squares needs to know of any number of rows.

It is the QR factor of the weighted rows `[x, y]`, kept by Gentleman's rotations without square
roots: the diagonal holds each pivot's weight, and above it stands a unit triangle. The last
pivot is the residual sum of squares. Unlike a covariance, it does not square the condition
number, and two factors merge exactly.
"""

from typing import Self

import numpy as np

from streamsgd.compiled import Flags, Floats, inlined, kernel
from streamsgd.learning.state import Array, State, widened

_ROUNDING = 1e-11  # what is left of a value, as a share of its column's largest, is noise below
_UNDERFLOW = 1e-250


class Factor(State):
    triangle: Array
    largest: Array  # each term's largest magnitude; last, the largest count or spread of errors
    count: Array  # of rows, in an array so that kernels can move it

    @classmethod
    def empty(cls, terms: int) -> Self:
        size = terms + 1
        return cls(triangle=np.zeros((size, size)), largest=np.zeros(size), count=np.zeros(1))

    @property
    def rows(self) -> float:
        return self.count.item()

    def widen(self, at: int, count: int) -> None:
        self.triangle = widened(widened(self.triangle, at, count).T, at, count).T.copy()
        self.largest = widened(self.largest, at, count)

    def as_rows(self) -> tuple[Floats, Floats]:
        """Rows and their weights that stand for all the rows taken in."""
        rows = self.triangle.copy()
        np.fill_diagonal(rows, 1.0)
        return rows, self.triangle.diagonal().copy()

    def take(self, rows: Floats, weights: Floats) -> None:
        _take_rows(self.triangle, np.array(rows, order="C"), weights)

    def add(self, other: "Factor") -> None:
        self.take(*other.as_rows())
        self.largest = np.maximum(self.largest, other.largest)
        self.count += other.count
        self.drop_rounding()

    def drop_rounding(self) -> None:
        """Merging leaves pivots of mere rounding, by which later rows would be scored wildly."""
        rows, weights = self.as_rows()
        self.set_aside(_ROUNDING**2 * (weights[:, None] * rows * rows).sum(axis=0)[:-1])

    def scale(self, share: float) -> None:
        """Count each row taken in so far as `share` of a row."""
        np.fill_diagonal(self.triangle, self.triangle.diagonal() * share)
        self.count *= share

    def set_aside(self, limits: Floats) -> Flags:
        """Give no say to terms whose pivot is within its limit, and tell which they are."""
        dependent = np.zeros(len(limits), bool)
        _set_aside(self.triangle, limits, np.empty(len(self.triangle)), dependent)
        return dependent

    def solve(self) -> Floats:
        solution = np.zeros(len(self.triangle) - 1)
        back_substitute(self.triangle, solution)
        return solution

    def variance_root(self) -> Floats:
        """`root @ root.T` is the inverse of the information."""
        size = len(self.triangle) - 1
        inverse = np.eye(size)
        _invert(self.triangle, inverse)
        pivots = self.triangle.diagonal()[:size]
        root: Floats = inverse / np.sqrt(np.where(pivots > 0, pivots, np.inf))
        return root


@inlined
def rotate_in(triangle: Floats, largest: Floats, row: Floats, weight: float) -> float:
    """Take in one row: the whole update of recursive least squares.

    It leaves in the row's last place the error of the fit to the earlier rows. It returns the
    share of the weight that went to that error, which is small if the row was unlike them.
    """
    remaining = weight
    for i in range(len(row) - 1):
        value, pivot = row[i], triangle[i, i]
        if value == 0 or (pivot == 0 and _is_noise(value, largest[i], remaining)):
            continue
        grown = triangle[i, i] = pivot + remaining * value * value
        keep, add = pivot / grown, remaining * value / grown
        remaining *= keep
        above, rest = triangle[i, i + 1 :], row[i + 1 :]
        for k in range(len(rest)):
            old, new = above[k], rest[k]
            rest[k] = new - value * old
            above[k] = keep * old + add * new
    triangle[-1, -1] += remaining * row[-1] * row[-1]
    return remaining / weight


@inlined
def score_and_variance(
    triangle: Floats, row: Floats, least: Floats, spare: Floats
) -> tuple[float, float]:
    """What the factor predicts for a row, and how unsure it is. The row is used up.

    A term whose pivot is below its `least` is first made surer of its present value. This is the
    prior, and it outlasts any forgetting.
    """
    variance = row[-1] = 0.0
    for i in range(len(row) - 1):
        value = row[i]
        if value != 0 and least[i] > _UNDERFLOW:
            if triangle[i, i] < least[i]:
                _pin(triangle, i, 2 * least[i], spare)
            variance += value * value / triangle[i, i]
            above, rest = triangle[i, i + 1 :], row[i + 1 :]
            for k in range(len(rest)):
                rest[k] -= value * above[k]
    return -row[-1], variance


@kernel
def _pin(triangle: Floats, term: int, weight: float, row: Floats) -> None:
    """Take in a row which says that the term's coefficient is what it now is."""
    back_substitute(triangle, row[:-1])
    row[-1] = row[term]
    for k in range(len(row) - 1):
        row[k] = k == term
    rotate_in(triangle, triangle[-1], row, weight)


@inlined
def _is_noise(value: float, largest: float, weight: float) -> bool:
    return abs(value) <= _ROUNDING * largest or weight * value * value < _UNDERFLOW


@kernel
def _take_rows(triangle: Floats, rows: Floats, weights: Floats) -> None:
    nothing = triangle[-1]  # zeros, left of the diagonal: no value is taken for noise
    for i in range(len(rows)):
        if weights[i] > 0:
            rotate_in(triangle, nothing, rows[i], weights[i])


@kernel
def _set_aside(triangle: Floats, limits: Floats, row: Floats, dependent: Flags) -> None:
    for i in range(len(limits)):
        dependent[i] = triangle[i, i] <= limits[i]
        if dependent[i] and triangle[i, i] > 0:
            # A pivot of rounding noise has absorbed a real row, which the later terms need.
            weight, triangle[i, i] = triangle[i, i], 0.0
            for k in range(len(row)):
                row[k], triangle[i, k] = triangle[i, k], 0.0
            rotate_in(triangle, triangle[-1], row, weight)


@kernel
def back_substitute(triangle: Floats, solution: Floats) -> None:
    for i in range(len(solution) - 1, -1, -1):
        solution[i] = triangle[i, -1]
        for k in range(i + 1, len(solution)):
            solution[i] -= triangle[i, k] * solution[k]


@kernel
def _invert(triangle: Floats, inverse: Floats) -> None:
    for i in range(len(inverse) - 1, -1, -1):
        for k in range(i + 1, len(inverse)):
            own, below = inverse[i, k:], inverse[k, k:]
            for j in range(len(own)):
                own[j] -= triangle[i, k] * below[j]
