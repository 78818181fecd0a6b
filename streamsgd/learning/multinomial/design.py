"""Standardised rows times a theta that has a row for each slot and a column for each class."""

import math
from typing import Any, NamedTuple

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.vectors import add_multiple, inner


class Pairs(NamedTuple):
    """Row `i` is the pairs from `bounds[i]` up to `bounds[i + 1]`, the intercept's among them."""

    bounds: Ints
    slots: Ints
    values: Floats

    @classmethod
    def of(cls, matrix: Floats) -> Pairs:
        rows, width = matrix.shape
        return cls(np.arange(rows + 1) * width, np.tile(np.arange(width), rows), matrix.ravel())

    def dense(self, slots: int) -> Floats:
        """The first so many, as a matrix."""
        rows, are_in = np.arange(len(self.bounds) - 1), self.slots < slots
        matrix = np.zeros((len(rows), slots))
        matrix[rows.repeat(np.diff(self.bounds))[are_in], self.slots[are_in]] = self.values[are_in]
        return matrix

    def times(self, theta: Floats) -> Floats:
        scores = np.zeros((len(self.bounds) - 1, theta.shape[1]))
        _score(tuple(self), theta, scores)
        return scores

    def summed(self, amounts: Floats, size: int) -> Floats:
        """For each class, the sum of the rows, each multiplied by its amount."""
        total = np.zeros((size, amounts.shape[1]))
        _accumulate(tuple(self), amounts, total)
        return total

    def squared(self) -> Pairs:
        return self._replace(values=self.values * self.values)


class ClassRows(NamedTuple):
    pairs: Pairs
    classes: Ints  # each row's column of theta
    weights: Floats

    def at(self, theta: Floats) -> tuple[float, Floats]:
        """The summed cost, and each row's probabilities."""
        chances = self.pairs.times(theta)
        return _to_chances(chances, self.classes, self.weights), chances

    def slopes(self, chances: Floats) -> Floats:
        slopes = chances * self.weights[:, None]
        slopes[np.arange(len(slopes)), self.classes] -= self.weights
        return slopes

    def curvatures(self, chances: Floats) -> Floats:
        """Of each class's score by itself."""
        return chances * (1 - chances) * self.weights[:, None]

    def bent(self, chances: Floats, direction: Floats) -> Floats:
        """The whole Hessian times a direction."""
        total, work = np.zeros_like(direction), np.empty(direction.shape[1])
        _bend(tuple(self.pairs), self.weights, chances, direction, work, total)
        return total


def dot(one: Floats, other: Floats) -> float:
    return inner(one.ravel(), other.ravel())


@inlined
def place_of(classes: Floats, wanted: float) -> int:
    """How many there are, if it is not among them."""
    for place, known in enumerate(classes):
        if known == wanted:
            return place
    return len(classes)


@inlined
def score_row(slots: Ints, values: Floats, theta: Floats, scores: Floats) -> None:
    for k in range(len(scores)):
        scores[k] = 0.0
    for j in range(len(slots)):
        add_multiple(scores, values[j], theta[np.uint64(slots[j])])


@inlined
def spread_row(slots: Ints, values: Floats, amounts: Floats, total: Floats) -> None:
    for j in range(len(slots)):
        add_multiple(total[np.uint64(slots[j])], values[j], amounts)


@inlined
def softmax(scores: Floats, own: int, limit: float) -> float:
    """Make them probabilities, as if none were over `limit` below the highest.

    Returns the log loss, were `own` the true class.
    """
    highest, total = -math.inf, 0.0
    for score in scores:
        highest = max(highest, score)
    shortfall = min(highest - scores[own], limit)
    for k in range(len(scores)):
        scores[k] = math.exp(max(scores[k] - highest, -limit))
        total += scores[k]
    for k in range(len(scores)):
        scores[k] /= total
    return float(shortfall + math.log(total))


@inlined
def signed(cost: float, chances: Floats, own: int) -> float:
    """What stands for a row's score: its log loss, negative unless its class was the likeliest."""
    for k, chance in enumerate(chances):
        if chance > chances[own] or (chance == chances[own] and k < own):
            return -cost
    return cost


@kernel
def _score(pairs: Any, theta: Floats, scores: Floats) -> None:
    bounds, slots, values = pairs
    for i in range(len(scores)):
        own = slice(bounds[i], bounds[i + 1])
        score_row(slots[own], values[own], theta, scores[i])


@kernel
def _accumulate(pairs: Any, amounts: Floats, total: Floats) -> None:
    bounds, slots, values = pairs
    for i in range(len(amounts)):
        own = slice(bounds[i], bounds[i + 1])
        spread_row(slots[own], values[own], amounts[i], total)


@kernel
def _to_chances(scores: Floats, classes: Ints, weights: Floats) -> float:
    cost = 0.0
    for i in range(len(scores)):
        cost += weights[i] * softmax(scores[i], classes[i], math.inf)
    return cost


@kernel
def _bend(
    pairs: Any, weights: Floats, chances: Floats, direction: Floats, moves: Floats, total: Floats
) -> None:
    bounds, slots, values = pairs
    for i, weight in enumerate(weights):
        own, of_row = slice(bounds[i], bounds[i + 1]), chances[i]
        score_row(slots[own], values[own], direction, moves)
        mean = inner(of_row, moves)
        for k in range(len(moves)):
            moves[k] = weight * of_row[k] * (moves[k] - mean)
        spread_row(slots[own], values[own], moves, total)
