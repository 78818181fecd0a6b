"""Some of the rows themselves, kept while the parabolas that stand for them may go stale.

A row's parabola is true only near the score at which it touched the loss, and theta can end far
from there: in a young stream, where a class is rare, or where rows come in no random order. So the
first rows are all kept, and later ones by importance sampling, with Horvitz-Thompson weights.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined
from streamsgd.learning.factor import Factor
from streamsgd.learning.merging import Move
from streamsgd.learning.state import Array, State

KEPT_ROWS, _ROOM = 1024, 1536
BY_WEIGHT = 0.25  # of the sample: a row that has no influence now may have under another theta

# The rows of `facts`. WEIGHT is a row's own over its CHANCE of being here. Its parabola, as the
# factor has it, is lowest at the score RESPONSE, and has CURVATURE for each unit of weight.
TARGET, WEIGHT, CHANCE, RESPONSE, CURVATURE = range(5)
# The `dials`. A new row's chance is set by PER_WEIGHT and PER_INFLUENCE, and added to the CREDIT
# of the rows whose slope has its sign. At a DUE of 1 it is time for a check.
IS_OPEN, SIZE, DUE, PER_WEIGHT, PER_INFLUENCE, CREDIT = range(6)

Kept = tuple[Floats, Floats, Floats]  # a sample as kernels take it
CLOSED: Kept = np.empty((0, 0)), np.empty((0, 0)), np.zeros(1)


class RowSample(State):
    columns: Array  # by slot, the shifted values that the factor was given
    facts: Array
    dials: Array
    base: Factor  # the evidence from before the sample began
    refitted: float = 0.0  # the rows so far when it last had to replace the factor

    @classmethod
    def after(cls, base: Factor) -> Self:
        dials = np.array([1, 0, 0, math.inf, 0, 0.5, 0.5])
        columns = np.zeros((len(base.triangle) - 1, _ROOM))
        return cls(columns=columns, facts=np.zeros((5, _ROOM)), dials=dials, base=base)

    @classmethod
    def pooled(cls, parts: Sequence[tuple[Self, Move]], base: Factor) -> Self:
        """It has no room for more rows until it has been thinned."""
        pool = cls.after(base)
        columns = np.hstack([move.rows(part.rows[0].T).T for part, move in parts])
        facts = np.hstack([part.rows[1] for part, _ in parts])
        pool.columns, pool.facts = (x.compress(facts[WEIGHT] > 0, axis=1) for x in (columns, facts))
        pool.dials[SIZE] = pool.facts.shape[1]
        pool.refitted = sum(part.refitted for part, _ in parts)
        return pool

    @property
    def arrays(self) -> Kept:
        return self.columns, self.facts, self.dials

    @property
    def rows(self) -> tuple[Floats, Floats]:
        """The columns and the facts that are in use."""
        size = int(self.dials[SIZE])
        return self.columns[:, :size], self.facts[:, :size]

    def widen(self, at: int, count: int) -> None:
        self.columns = np.insert(self.columns, [at] * count, 0.0, axis=0)

    def scale(self, share: float) -> None:
        self.facts[WEIGHT] *= share
        self.refitted *= share

    def thin(self, influence: Floats, order: Ints) -> None:
        """Keep about KEPT_ROWS by systematic sampling, which spreads them evenly over `order`."""
        columns, facts = self.rows
        if len(order) > KEPT_ROWS:
            weights = facts[WEIGHT]
            by_influence = (1 - BY_WEIGHT) / ((weights * influence).sum() or math.inf)
            by_weight = BY_WEIGHT / weights.sum()
            shares = weights * (by_weight + by_influence * influence)
            rate = rate_to_keep(KEPT_ROWS, shares)
            self.dials[[PER_WEIGHT, PER_INFLUENCE]] = rate * by_weight, rate * by_influence
            chances = np.minimum(rate * shares, 1.0)
            passed = np.diff(np.floor(np.cumsum(chances[order]) + 0.5), prepend=0.0)
            kept = np.sort(order[passed > 0])
            columns, facts = columns[:, kept], facts[:, kept]
            facts[WEIGHT] /= chances[kept]
            facts[CHANCE] *= chances[kept]
        self.dials[SIZE], self.dials[DUE] = facts.shape[1], 0.0
        self.columns, self.facts = _refilled(self.columns, columns), _refilled(self.facts, facts)


def rate_to_keep(count: int, shares: Floats) -> float:
    """By which shares become chances, of at most 1, that add up to this count."""
    largest = np.sort(shares)[::-1]  # the first few of these are kept for certain
    rests = np.cumsum(largest[::-1])[::-1][:count]
    return float(((count - np.arange(count)) / rests).max())


def _refilled(room: Floats, kept: Floats) -> Floats:
    """In place if it can be, since an updater may hold the array."""
    room = room if room.shape[1] == _ROOM else np.empty((len(room), _ROOM))
    room[:, : kept.shape[1]], room[:, kept.shape[1] :] = kept, 0.0
    return np.ascontiguousarray(room)


@inlined
def influence_of[Amount: (float, Floats)](
    slope: Amount, curvature: Amount, variance: Amount, bend: float
) -> Amount:
    """How far a row pulls theta, now or after a move of its score, in standard errors."""
    influence: Amount = (np.abs(slope) + curvature * bend) * np.sqrt(variance)
    return influence


@inlined
def offer(sample: Kept, weight: float, slope: float, influence: float, progress: float) -> int:
    """Where a new row is to be written, with its weight and chance already there; or -1.

    `progress` is how much nearer it brings the next check.
    """
    _, facts, dials = sample
    dials[DUE] += progress
    chance = min(weight * (dials[PER_WEIGHT] + dials[PER_INFLUENCE] * influence), 1.0)
    credit, at = CREDIT + (slope > 0), int(dials[SIZE])
    dials[credit] += chance
    if not dials[credit] >= 1:
        return -1
    dials[credit] -= 1
    dials[SIZE] += 1
    dials[DUE] += at + 1 == _ROOM
    facts[WEIGHT, at], facts[CHANCE, at] = weight / chance, chance
    return at
