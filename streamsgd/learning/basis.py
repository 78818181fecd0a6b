"""The cells of each term that a row lies in, with its share of each."""

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.examples import Examples
from streamsgd.learning.terms import Terms

_NOWHERE = -1.0  # the position of a row that has none of an axis's labels


class Basis:
    """A row has a position on each axis. At 2.25 it is three parts in cell 2, and one in cell 3."""

    def __init__(self, terms: Terms) -> None:
        self._terms, placed = terms, list(zip(terms.terms, terms.starts, strict=False))
        grids = [(term, start) for term, start in placed if not term.labels]
        used = dict.fromkeys(axis for term, _ in grids for axis in term.axes)
        numbers, columns = [a for a in used if a.knots], [a for a in used if a.labels]
        self.numbers = [axis.column for axis in numbers]
        self.most_cells = sum(2 ** sum(bool(a.knots) for a in term.axes) for term, _ in grids)

        cells = {
            (term.axes[0].column, label): cell
            for term, start in placed
            for cell, label in enumerate(term.labels, start)
        }
        levels = np.full((len(columns), terms.size), _NOWHERE)
        for own, axis in zip(levels, columns, strict=True):
            own[[cells[axis.column, label] for label in axis.labels]] = range(axis.size)
        self._axes = (
            np.array([knot for axis in numbers for knot in axis.knots], float),
            np.cumsum([0, *(len(axis.knots) for axis in numbers)]),
            np.array([math.nan if axis.fill is None else axis.fill for axis in numbers]),
            levels,
        )
        axes = numbers + columns
        self._axis_count = len(axes)
        self._grids = (
            np.array([start for _, start in grids], np.int64),
            np.cumsum([0, *(len(term.axes) for term, _ in grids)]),
            np.array(
                [axes.index(axis) for term, _ in grids for axis in term.axes[::-1]], np.uint64
            ),
            np.array(
                [s for term, _ in grids for s in np.cumprod([1, *term.shape[:0:-1]])], np.int64
            ),
        )

    def expanded(self, examples: Examples, slots: Ints, first: int, dense: Ints) -> Examples:
        """With slots for codes, and each row's cells after its own pairs.

        `first` is the slot of the first cell, and `dense` has the column of each of `numbers`.
        """
        room = len(examples) * self.most_cells + examples.bounds[-1] - examples.bounds[0]
        out = np.empty(len(examples) + 1, np.int64), np.empty(room, np.int64), np.empty(room)
        work = np.empty(self._axis_count)
        _expand(self._axes, self._grids, dense, first, examples.arrays, slots, work, out)
        given = examples.target, examples.weight, examples.complete
        return Examples(examples.numbers, *out, {}, *given)

    @cached_property
    def prior(self) -> tuple[Ints, Ints, Floats]:
        """The rows, columns and values of the non-zeros in all cells' prior precision."""
        found = []
        for term, start in zip(self._terms.terms, self._terms.starts, strict=False):
            rows, columns = (prior := term.prior()).nonzero()
            found.append((rows + start, columns + start, prior[rows, columns]))
        rows, columns, values = map(np.concatenate, zip(*found, strict=True))
        return rows, columns, values


basis_of = lru_cache(maxsize=4)(Basis)


@kernel
def _expand(
    axes: Any, grids: Any, dense: Ints, first: int, given: Any, slots: Ints, at: Floats, out: Any
) -> None:
    (knots, knot_bounds, fills, levels), (numbers, bounds, codes, values) = axes, given
    (starts, axis_bounds, members, strides), (new_bounds, cells, shares) = grids, out
    end = new_bounds[0] = 0
    for i in range(len(numbers)):
        for a, j in enumerate(dense):
            value = numbers[i, j] if numbers[i, j] == numbers[i, j] else fills[a]
            at[a] = _position(knots[knot_bounds[a] : knot_bounds[a + 1]], value)
        for a in range(len(dense), len(at)):
            at[a] = _NOWHERE
        for k in range(bounds[i], bounds[i + 1]):
            slot = cells[end] = slots[codes[k]]
            shares[end], end = values[k], end + 1
            for a in range(len(levels) if 0 <= slot - first < levels.shape[1] else 0):
                at[len(dense) + a] = max(at[len(dense) + a], levels[a, slot - first])
        for t, start in enumerate(starts):
            begin, end = end, end + 1
            cells[begin], shares[begin] = first + start, 1.0
            for m in range(axis_bounds[t], axis_bounds[t + 1]):
                end = _spread(at[members[m]], strides[m], cells, shares, begin, end)
        new_bounds[i + 1] = end


@inlined
def _position(knots: Floats, value: float) -> float:
    """A missing value is in the cell after the knots."""
    if value != value:
        return float(len(knots))
    below = 0
    for k in range(len(knots)):
        below += knots[k] <= value
    if below == 0 or below == len(knots):
        return float(max(below - 1, 0))
    return float(below - 1 + (value - knots[below - 1]) / (knots[below] - knots[below - 1]))


@inlined
def _spread(at: float, stride: int, cells: Ints, shares: Floats, begin: int, end: int) -> int:
    """Spread a term's cells so far along one more axis, in ascending order. Returns their end."""
    if at == _NOWHERE:
        return begin
    lower = int(at)
    upper_share, count = at - lower, np.uint64(end - begin)
    for k in range(np.uint64(begin), np.uint64(end)):
        cells[k] += lower * stride
        if upper_share:
            cells[k + count], shares[k + count] = cells[k] + stride, shares[k] * upper_share
            shares[k] *= 1 - upper_share
    return 2 * end - begin if upper_share else end
