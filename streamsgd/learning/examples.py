"""What the learner is given: rows of dense numbers and sparse pairs, all of them fit to learn."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, inlined, kernel

ABSENT = -1
_ONE, _TWO, _THREE = np.arange(1, 4, dtype=np.uint64)
Feature = tuple[str, str]  # a column and one of its categories; or a sparse number, and ""
Given = tuple[Floats, Ints, Ints, Floats]  # the features of examples, as kernels take them


@dataclass(slots=True)
class Examples:
    """Row `i` has `numbers[i]`, and the pairs from `bounds[i]` up to `bounds[i + 1]`."""

    numbers: Floats  # a column for each of the model's dense numbers; NaN where missing
    bounds: Ints
    codes: Ints
    values: Floats  # 1 for a category
    features: Mapping[int, Feature]  # by code
    target: Floats
    weight: Floats
    complete: bool  # whether no dense number is missing
    found: dict[int, tuple[object, Ints]] = field(default_factory=dict)  # see `Layout.find`

    def __len__(self) -> int:
        return len(self.target)

    @property
    def arrays(self) -> Given:
        return self.numbers, self.bounds, self.codes, self.values

    def part(self, start: int, end: int) -> Examples:
        if start == 0 and end == len(self.target):
            return self
        return Examples(
            self.numbers[start:end], self.bounds[start : end + 1], self.codes, self.values,
            self.features, self.target[start:end], self.weight[start:end], self.complete,
            self.found,
        )  # fmt: skip

    def only(self, is_kept: Flags) -> Examples:
        counts, own = np.diff(self.bounds), slice(*self.bounds[[0, -1]])
        pairs = is_kept.repeat(counts)
        return Examples(
            self.numbers[is_kept], np.append(0, counts[is_kept].cumsum()), self.codes[own][pairs],
            self.values[own][pairs], self.features, self.target[is_kept], self.weight[is_kept],
            self.complete, self.found,
        )  # fmt: skip

    def without(self, columns: Collection[str]) -> Examples:
        gone = [code for code, (column, _) in self.features.items() if column in columns]
        own = slice(*self.bounds[[0, -1]])
        is_kept = ~np.isin(self.codes[own], gone)
        bounds = np.append(0, np.cumsum(is_kept))[self.bounds - self.bounds[0]]
        codes, values = self.codes[own][is_kept], self.values[own][is_kept]
        return replace(self, bounds=bounds, codes=codes, values=values)

    def placed(self, slots: Ints, terms: int) -> Rows:
        """Given the slot of each code."""
        own = slice(self.bounds.item(0), self.bounds.item(-1))
        values, scores = self.values[own], np.empty((2, len(self.target)))
        return Rows(
            self.numbers, np.empty(self.numbers.shape),
            self.bounds - own.start if own.start else self.bounds,
            slots[self.codes[own]], values, np.empty(len(values)),
            self.target, self.weight, scores[0], scores[1], terms,
        )  # fmt: skip

    def first_rows(self, codes: int) -> Ints:
        """For each of so many codes, the row at which it first occurs, or ABSENT."""
        first_rows = np.full(codes, ABSENT)
        _find_first_rows(self.bounds, self.codes, first_rows)
        return first_rows


class Rows(NamedTuple):
    """Examples as kernels take them. Slot 0 is the intercept, and dense number `j` is `j + 1`."""

    numbers: Floats
    scaled: Floats  # filled in by the scaler; a missing number is at its mean
    bounds: Ints
    slots: Ints
    values: Floats
    scaled_values: Floats
    target: Floats
    weight: Floats
    scores: Floats  # filled in by the optimizer, before it learns the row
    costs: Floats  # likewise
    terms: int  # the slots that the log has needed so far; the model may have more ready


class ScaledRow(NamedTuple):
    """One scaled row: its dense numbers, and the pairs from `start` up to `end`."""

    dense: Floats
    slots: Ints
    values: Floats
    start: int
    end: int


@inlined
def row_at(rows: Rows, i: int) -> ScaledRow:
    return ScaledRow(
        rows.scaled[i], rows.slots, rows.scaled_values, rows.bounds[i], rows.bounds[i + 1]
    )


@inlined
def dot(theta: Floats, x: ScaledRow) -> float:
    score: float = theta[0] + _product(theta[1:], x.dense)
    for k in range(x.start, x.end):
        score += theta[x.slots[k]] * x.values[k]
    return score


@inlined
def _product(slopes: Floats, dense: Floats) -> float:
    """In four sums, since each has to wait for its last addition."""
    a = b = c = d = 0.0
    for j in range(len(dense) // 4):
        k = np.uint64(4 * j)
        a, b = a + slopes[k] * dense[k], b + slopes[k + _ONE] * dense[k + _ONE]
        c, d = c + slopes[k + _TWO] * dense[k + _TWO], d + slopes[k + _THREE] * dense[k + _THREE]
    for j in range(len(dense) & -4, len(dense)):
        a += slopes[np.uint64(j)] * dense[np.uint64(j)]
    return a + b + (c + d) if len(dense) >= 4 else a


@inlined
def add_scaled(theta: Floats, step: float, x: ScaledRow) -> None:
    """`theta += step * x`."""
    theta[0] += step
    for j in range(len(x.dense)):
        theta[np.uint64(j + 1)] += x.dense[j] * step
    for k in range(x.start, x.end):
        theta[x.slots[k]] += x.values[k] * step


@kernel
def _find_first_rows(bounds: Ints, codes: Ints, first_rows: Ints) -> None:
    for row in range(len(bounds) - 2, -1, -1):
        for k in range(bounds[row], bounds[row + 1]):
            first_rows[codes[k]] = row
