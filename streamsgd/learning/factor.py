"""A square-root information factor: all that least squares needs to know of any number of rows.

It is the QR factor of the weighted rows `[x, y]`: the diagonal holds each pivot's weight, and
above it stands a unit triangle. The last pivot is the residual sum of squares. Unlike a
covariance, it does not square the condition number, and two factors merge exactly.

The categories of one column may *lead*, which is to come before all other terms. No row has two of
them, so their corner of the triangle stays diagonal, and a row meets only one of their pivots.
"""

from typing import Self

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, kernel, routine
from streamsgd.learning.rotations import ROUNDING, UNDERFLOW, eliminate, rotate_at
from streamsgd.learning.state import Array, Indexes, State, widened


class Factor(State):
    triangle: Array  # by place
    places: Indexes  # of each slot, and last of the target
    leading: int = 0  # how many places lead; the other slots follow them in order
    largest: Array  # by slot, each number's largest magnitude; last, the largest count or spread
    count: Array  # of the rows and of their weights, in an array so that kernels can move it

    @classmethod
    def empty(cls, terms: int) -> Self:
        size = terms + 1
        triangle, places = np.zeros((size, size)), np.arange(size)
        return cls(triangle=triangle, places=places, largest=np.zeros(size), count=np.zeros(2))

    def emptied(self) -> Self:
        """A factor of no rows, with its terms in the same places."""
        order = {"places": self.places.copy(), "leading": self.leading}
        return self.empty(len(self.triangle) - 1).model_copy(update=order)

    @property
    def rows(self) -> float:
        return self.count.item(0)

    @property
    def mean_weight(self) -> float:
        return self.count.item(1) / self.rows if self.rows else 1.0

    def widen(self, at: int, count: int) -> None:
        following = self.places[at:]
        place = following[following >= self.leading].min()
        before = np.arange(len(self.triangle))
        after = before + count * (before >= place)
        self._move(before, after, len(before) + count)
        self.places = np.insert(after[self.places], at, np.arange(place, place + count))
        self.largest = widened(self.largest, at, count)

    def lead_with(self, slots: Ints) -> None:
        """Put these slots first, in this order."""
        leads = np.zeros(len(self.places), bool)
        leads[slots] = True
        places = np.argsort(np.concatenate((slots, np.flatnonzero(~leads))))
        is_used = np.count_nonzero(self.triangle, axis=0)[self.places] > 0
        before, after = self.places[is_used], places[is_used]
        if np.array_equal(before.argsort(), after.argsort()):
            # Only empty terms move, which must change no bit: they may be ahead of their rows.
            self._move(before, after, len(places))
            self.places = places
        else:
            rows, weights = self.as_rows()
            self.triangle, self.places = np.zeros_like(self.triangle), places
            self.take(rows, weights)
            self.drop_rounding()
        self.leading = len(slots)

    def _move(self, before: Ints, after: Ints, size: int) -> None:
        triangle = np.zeros((size, size))
        triangle[np.ix_(after, after)] = self.triangle[np.ix_(before, before)]
        self.triangle = triangle

    def as_rows(self) -> tuple[Floats, Floats]:
        """Rows in slots, and their weights, that stand for all the rows taken in."""
        rows = self.triangle.take(self.places, axis=1)
        rows[self.places, np.arange(len(rows))] = 1.0
        return rows, self.triangle.diagonal().copy()

    def take(self, rows: Floats, weights: Floats) -> None:
        work = np.zeros(len(self.triangle))
        _take_rows(self.triangle, self.places, np.ascontiguousarray(rows), weights, work)

    def add(self, other: Factor) -> None:
        self.take(*other.as_rows())
        np.maximum(self.largest, other.largest, out=self.largest)
        self.count += other.count
        self.drop_rounding()

    def drop_rounding(self) -> None:
        """Merging leaves pivots of mere rounding, by which later rows would be scored wildly."""
        rows, weights = self.as_rows()
        limits = ROUNDING**2 * (weights[:, None] * rows * rows).sum(axis=0)[self.places.argsort()]
        set_aside(self.triangle, limits[:-1], np.zeros(len(limits)), np.zeros(len(limits), bool))

    def scale(self, share: float) -> None:
        """Count each row taken in so far as `share` of a row."""
        np.fill_diagonal(self.triangle, self.triangle.diagonal() * share)
        self.count *= share

    def solution(self) -> Floats:
        """By slot, the least squares coefficients of the values as they were taken in."""
        solution = np.empty(len(self.triangle) - 1)
        back_substitute(self.triangle, solution)
        return solution[self.places[:-1]]

    def variances(self, columns: Floats) -> Floats:
        """Of the score of each row of these columns, for a noise of 1."""
        rows, variances = columns[self.places[:-1].argsort()], np.zeros(columns.shape[1])
        _add_variances(self.triangle, rows, variances)
        return variances

    def variance_root(self) -> Floats:
        """`root @ root.T` is the inverse of the information."""
        size = len(self.triangle) - 1
        inverse = np.eye(size)
        _invert(self.triangle, inverse)
        pivots = self.triangle.diagonal()[:size]
        root: Floats = inverse[self.places[:-1]] / np.sqrt(np.where(pivots > 0, pivots, np.inf))
        return root


@kernel
def weight_and_mean(triangle: Floats, leading: int) -> tuple[float, float]:
    """The weight of all rows and their mean target. The intercept's place is `leading`."""
    last = len(triangle) - 1
    weight = triangle[leading, leading]
    weighted = weight * triangle[leading, last]
    for term in range(leading):
        share = triangle[term, term] * triangle[term, leading]
        weight += share * triangle[term, leading]
        weighted += share * triangle[term, last]
    return weight, weighted / weight if weight else 0.0


@routine
def eliminate_others(triangle: Floats, leading: int, lead: int, row: Floats) -> None:
    """Take from a row what the other leading categories explain on average."""
    weight = 0.0
    for term in range(leading):
        weight += triangle[term, term] if term != lead else 0.0
    for term in range(leading):
        if term != lead and triangle[term, term] > 0:
            eliminate(triangle[term], leading, triangle[term, term] / weight, row)


@routine
def score_and_variance(
    triangle: Floats, leading: int, lead: int, row: Floats, least: Floats, spare: Floats
) -> tuple[float, float]:
    """What the factor predicts for a row, and how unsure it is. The row is used up.

    `lead` is the place of its leading category, if not negative. A term whose pivot is below its
    `least` is first made surer of its present value. This is the prior, and it outlasts any
    forgetting.
    """
    last = len(triangle) - 1
    variance = 0.0
    for step in range(leading - (lead >= 0), last):
        term, value = (lead, 1.0) if step < leading else (step, row[step])
        if value != 0 and least[term] > UNDERFLOW:
            if triangle[term, term] < least[term]:
                _pin(triangle, term, 2 * least[term], spare)
            variance += value * value / triangle[term, term]
            eliminate(triangle[term], step + 1, value, row)
    return -row[last], variance


@routine
def _pin(triangle: Floats, term: int, weight: float, row: Floats) -> None:
    """Take in a row which says that the term's coefficient is what it now is."""
    last = len(triangle) - 1
    back_substitute(triangle, row[:last])
    row[last] = row[term]
    for k in range(last):
        row[k] = k == term
    take_row(triangle, row, weight)


@routine
def take_row(triangle: Floats, row: Floats, weight: float) -> None:
    """Take in a row in which no value is noise, and use it up. An empty pivot takes all of it."""
    last = len(triangle) - 1
    for term in range(last):
        if row[term] != 0:
            weight = rotate_at(triangle[term], term, term + 1, row[term], 0.0, row, weight)
            if weight == 0:
                return
    triangle[last, last] += weight * row[last] * row[last]


@kernel
def _take_rows(triangle: Floats, places: Ints, rows: Floats, weights: Floats, row: Floats) -> None:
    for i in range(len(rows)):
        if weights[i] > 0:
            for slot in range(len(places)):
                row[places[slot]] = rows[i, slot]
            take_row(triangle, row, weights[i])


@kernel
def set_aside(triangle: Floats, limits: Floats, row: Floats, dependent: Flags) -> None:
    """Give no say to terms whose pivot is within its limit, and mark them."""
    for i in range(len(limits)):
        dependent[i] = triangle[i, i] <= limits[i]
        if dependent[i] and triangle[i, i] > 0:
            # A pivot of rounding noise has absorbed a real row, which the later terms need.
            weight, triangle[i, i] = triangle[i, i], 0.0
            for k in range(len(row)):
                row[k], triangle[i, k] = triangle[i, k], 0.0
            take_row(triangle, row, weight)


@kernel
def back_substitute(triangle: Floats, solution: Floats) -> None:
    for i in range(len(solution) - 1, -1, -1):
        value = triangle[i, len(solution)]
        for k in range(i + 1, len(solution)):
            value -= triangle[i, k] * solution[k]
        solution[i] = value


@kernel
def _add_variances(triangle: Floats, columns: Floats, variances: Floats) -> None:
    """The columns are by place, and are used up."""
    for term in range(len(columns)):
        own, pivot = columns[term], triangle[term, term]
        for i in range(len(own) if pivot > 0 else 0):
            variances[i] += own[i] * own[i] / pivot
        for later in range(term + 1, len(columns)):
            other, share = columns[later], triangle[term, later]
            for i in range(len(own) if share != 0 else 0):
                other[i] -= share * own[i]


@kernel
def _invert(triangle: Floats, inverse: Floats) -> None:
    for i in range(len(inverse) - 1, -1, -1):
        for k in range(i + 1, len(inverse)):
            own, below = inverse[i, k:], inverse[k, k:]
            for j in range(len(own)):
                own[j] -= triangle[i, k] * below[j]
