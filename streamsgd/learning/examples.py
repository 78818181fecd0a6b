"""What the learner is given: rows with named features, all of them fit to learn."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.lanes import LANES, load, repeated, store, total

ABSENT = -1


class Categories(NamedTuple):
    labels: Sequence[str]
    codes: Ints  # for each row an index into `labels`, or ABSENT


@dataclass(frozen=True)
class Examples:
    names: Sequence[str]
    numbers: Floats  # a row for each example and a column for each name; NaN where missing
    target: Floats
    weight: Floats
    categories: Mapping[str, Categories] = field(default_factory=dict)
    complete: bool = False  # true if it is known that no number is missing

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: slice | Ints) -> "Examples":
        categories = {n: Categories(c.labels, c.codes[rows]) for n, c in self.categories.items()}
        numbers, target, weight = self.numbers[rows], self.target[rows], self.weight[rows]
        return Examples(self.names, numbers, target, weight, categories, self.complete)

    def without(self, columns: Collection[str]) -> "Examples":
        kept = {name: found for name, found in self.categories.items() if name not in columns}
        return replace(self, categories=kept)


class Rows(NamedTuple):
    """Examples as kernels take them. Slot 0 is the intercept, and number `j` is slot `j + 1`."""

    numbers: Floats  # NaN where missing
    scaled: Floats  # filled in by the scaler; a missing number is at its mean
    indicators: Ints  # the slots of the row's categories, padded with ABSENT
    gaps: Ints  # the slots that mark which numbers are missing, padded with ABSENT
    target: Floats
    weight: Floats
    scores: Floats  # filled in by the optimizer, before it learns the row
    costs: Floats  # likewise
    terms: int  # the slots that the log has needed so far; the model may have more ready


@inlined
def dot(theta: Floats, scaled: Floats, indicators: Ints) -> float:
    score: float = theta[0] + _product(theta[1:], scaled)
    for slot in indicators:
        if slot != ABSENT:
            score += theta[slot]
    return score


@inlined
def squared_length(scaled: Floats, indicators: Ints) -> float:
    length = 1.0 + _product(scaled, scaled)
    for slot in indicators:
        length += slot != ABSENT
    return length


@inlined
def _product(slopes: Floats, scaled: Floats) -> float:
    """Each number keeps its lane when more columns arrive, so a column of zeros changes no bit."""
    if len(scaled) == 1:  # summing the lanes would take longer than all the rest of an update
        return float(slopes[0] * scaled[0])
    slopes, sums = slopes[: len(scaled)], repeated(0.0)
    for at in range(0, len(scaled), LANES):
        sums = sums + load(slopes, at) * load(scaled, at)
    return total(sums)


@inlined
def add_scaled(theta: Floats, step: float, scaled: Floats, indicators: Ints) -> None:
    """`theta += step * x`."""
    theta[0] += step
    slopes = theta[1 : 1 + len(scaled)]
    if len(scaled) == 1:
        slopes[0] += scaled[0] * step
    else:
        for at in range(0, len(scaled), LANES):
            store(slopes, at, load(slopes, at) + load(scaled, at) * step)
    for slot in indicators:
        if slot != ABSENT:
            theta[slot] += step


def first_appearances(categories: Categories) -> tuple[Ints, Ints]:
    """The codes that occur, and the row at which each first does."""
    first_rows = np.full(len(categories.labels), ABSENT)
    _find_first_rows(categories.codes, first_rows)
    codes = np.flatnonzero(first_rows != ABSENT)
    return codes, first_rows[codes]


@kernel
def _find_first_rows(codes: Ints, first_rows: Ints) -> None:
    for row in range(len(codes) - 1, -1, -1):
        if codes[row] != ABSENT:
            first_rows[codes[row]] = row
