"""Sums of products for a wide model. They merge by addition, and grow with the terms alone.

The *core* is the intercept and the dense numbers, each less its first value. All its products are
kept, and so are those with the categories of one *leading* column: an arrow-shaped matrix, which is
exact while a row has no other pair. In a model with curves and crosses, their cells take the place
of that column. Any other pair keeps only its own square. The products that it lacks are replaced by
their tangent at the theta with which its row was taken in.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, kernel
from streamsgd.learning.examples import ABSENT
from streamsgd.learning.layout import COLUMN, Layout
from streamsgd.learning.merging import Move
from streamsgd.learning.products import Products
from streamsgd.learning.state import Array, State, widened
from streamsgd.learning.vectors import add_multiple, inner

_LARGEST_CORE = 512  # a row costs the square of it
_MOST_CROSS_SUMS = 1 << 20
_LINE, _WORTH_ALIGNING = 8, 64  # values in a cache line; rows and numbers


class Design(NamedTuple):
    """Row `i` has `numbers[i]` in the core, and the pairs from `bounds[i]` to `bounds[i + 1]`."""

    numbers: Floats
    bounds: Ints
    slots: Ints
    values: Floats

    def times(self, theta: Floats) -> Floats:
        scores = np.empty(len(self.numbers))
        _score(*self, theta, scores)
        return scores

    def summed(self, amounts: Floats, size: int) -> Floats:
        """The sum of the rows, each multiplied by its amount."""
        total = np.zeros(size)
        _accumulate(*self, amounts, total)
        return total


def core_of(layout: Layout) -> int:
    return min(1 + layout.dense, _LARGEST_CORE)


class Sums(State):
    core: int
    leader: str | None = None
    products: Products | None = None
    below: Array  # what lies below the diagonal, flat; without a leader, only the core's rows
    diagonal: Array
    offset: float  # taken off the intercept, so that a large target costs no digits
    responses: Array
    squares: float = 0.0  # of the responses

    @classmethod
    def empty(cls, layout: Layout, offset: float) -> Self:
        core = core_of(layout)
        return cls(
            core=core,
            products=Products.empty(core, layout.cells) if layout.basis else None,
            below=np.zeros(core * core),
            diagonal=np.zeros(layout.size),
            offset=offset,
            responses=np.zeros(layout.size),
        )

    def crossed(self, layout: Layout) -> Flags:
        """The slots whose products with the core, and with each other, are all kept."""
        is_crossed: Flags = layout.links[COLUMN] == _lead_of(layout, self.leader)
        is_crossed[: self.core] = is_crossed[layout.cells] = True
        return is_crossed

    @property
    def lower(self) -> Floats:
        return self.below.reshape(-1, self.core)

    def add(self, rows: Design, curvatures: Floats, layout: Layout) -> None:
        """The products of these rows, and nothing of their responses."""
        numbers, corner = rows.numbers, self.lower[: self.core]
        if min(numbers.shape) >= _WORTH_ALIGNING:
            numbers, corner = _aligned(numbers), _aligned(corner)
        _add_core(numbers, curvatures, corner, self.diagonal)
        self.lower[: self.core] = corner[:, : self.core]
        leader, sums = _lead_of(layout, self.leader), (self.lower, self.diagonal)
        _add_pairs(tuple(rows), curvatures, layout.links[COLUMN], leader, sums)
        if self.products:
            self.products.add(tuple(rows), curvatures)

    def times(self, theta: Floats) -> Floats:
        product = self.diagonal * theta
        _multiply(self.lower, theta, product)
        if self.products:
            self.products.multiply(theta, product)
        return product

    def at(self, theta: Floats) -> tuple[Floats, float]:
        """The pull on theta, which is the gradient's opposite, and the squared residuals."""
        theta = self._offset_from(theta)
        pull = self.responses - self.times(theta)
        return pull, self.squares - inner(self.responses + pull, theta)

    def touch(self, theta: Floats, pull: Floats, squares: float) -> None:
        """Choose the responses for which `at` gives this."""
        theta = self._offset_from(theta)
        self.responses = pull + self.times(theta)
        self.squares = squares + inner(self.responses + pull, theta)

    def _offset_from(self, theta: Floats) -> Floats:
        return np.append(theta[0] - self.offset, theta[1:])

    def choose_leader(self, layout: Layout, is_used: Flags, theta: Floats) -> None:
        """The widest column, or none if its sums would be too many."""
        _, *widths = np.bincount(layout.links[COLUMN], is_used).tolist()
        if is_used.sum() * self.core <= _MOST_CROSS_SUMS and any(widths) and not self.products:
            self._lead_with(list(layout.labels)[widths.index(max(widths))])
        elif self.leader is not None:
            pull, squares = self.at(theta)
            self.leader, self.below = None, self.below[: self.core**2].copy()
            self.touch(theta, pull, squares)

    def _lead_with(self, column: str) -> None:
        lacking = len(self.diagonal) * self.core - len(self.below)
        self.leader, self.below = column, widened(self.below, len(self.below), lacking)

    def widen(self, at: int, count: int) -> None:
        self.diagonal = widened(self.diagonal, at, count)
        self.responses = widened(self.responses, at, count)
        if self.leader is not None:
            self.below = widened(self.below, at * self.core, count * self.core)
        if self.products and at <= self.products.first:
            self.products.first += count

    def scale(self, share: float) -> None:
        for sums in (self.below, self.diagonal, self.responses):
            sums *= share
        self.squares *= share
        if self.products:
            self.products.scale(share)

    def take(self, other: Sums, move: Move, shifts: Floats, ratios: Floats) -> None:
        """Add another's, whose core gains these shifts, and whose pairs grow by these ratios."""
        core, origin = self.core, np.zeros(len(ratios))
        origin[0] = self.offset
        pull, squares = other.at(origin)
        pull[:core] += pull[0] * shifts
        self.responses += move.sums(pull * ratios)
        self.squares += squares

        lower, diagonal = other.lower.copy(), other.diagonal * ratios * ratios
        totals = np.append(diagonal[0], lower[1:core, 0])
        lower[core:] += lower[core:, :1] * shifts
        gained = np.outer(shifts, totals + totals[0] * shifts) + np.outer(totals, shifts)
        lower[:core] += np.tril(gained, -1)
        diagonal[:core] += gained.diagonal()
        self.diagonal += move.sums(diagonal)
        if self.products and other.products:
            self.products.take(other.products, shifts)
        if other.leader is None:
            self.lower[:core] += lower
        else:
            self._lead_with(other.leader)
            self.below += np.column_stack([move.sums(column) for column in lower.T]).ravel()

    def levels(self, layout: Layout) -> tuple[Floats, Floats]:
        """Rows in slots, and their weights, that supply the products of the columns' means.

        Without them nothing says that a column's categories can trade with the intercept.
        """
        weight, columns = self.diagonal.item(0), layout.links[COLUMN]
        crossed = widened(self.lower[:, 0], len(self.lower), len(columns) - len(self.lower))
        if self.products:
            crossed[self.products.cells] = self.products.totals
        apart = np.where(columns > 0, self.diagonal - crossed, 0.0)
        crossed[0] = weight
        blocks = [np.where(columns == c, apart, 0.0) for c in np.unique(columns[apart > 0])]
        if not (blocks and weight):
            return np.empty((0, len(columns))), np.empty(0)
        rows = np.array([crossed + apart, crossed, *blocks]) / weight
        return rows, np.array([weight] + [-weight] * (1 + len(blocks)))


def _lead_of(layout: Layout, leader: str | None) -> int:
    """The column's count, as `Layout.links` has it."""
    return list(layout.labels).index(leader) + 1 if leader in layout.labels else ABSENT


def _aligned(array: Floats) -> Floats:
    """A copy whose rows each begin a cache line, which nearly halves the time of their products."""
    width = -(-array.shape[1] // _LINE) * _LINE
    space = np.empty(len(array) * width + _LINE)
    copy = space[-space.ctypes.data // 8 % _LINE :][: len(array) * width].reshape(-1, width)
    copy[:, : array.shape[1]] = array
    return copy


@kernel
def _score(
    numbers: Floats, bounds: Ints, slots: Ints, values: Floats, theta: Floats, scores: Floats
) -> None:
    for i in range(len(scores)):
        score = inner(numbers[i], theta)
        for k in range(bounds[i], bounds[i + 1]):
            score += values[k] * theta[slots[k]]
        scores[i] = score


@kernel
def _accumulate(
    numbers: Floats, bounds: Ints, slots: Ints, values: Floats, amounts: Floats, total: Floats
) -> None:
    for i, amount in enumerate(amounts):
        add_multiple(total, amount, numbers[i])
        for k in range(bounds[i], bounds[i + 1]):
            total[slots[k]] += amount * values[k]


@kernel
def _multiply(lower: Floats, theta: Floats, product: Floats) -> None:
    for slot in range(len(lower)):
        product[slot] += inner(lower[slot], theta)
        add_multiple(product, theta[slot], lower[slot])


@kernel
def _add_core(numbers: Floats, weights: Floats, corner: Floats, diagonal: Floats) -> None:
    """Four rows in one pass, to the same bits as one at a time."""
    last = len(weights) - 1
    for i in range(0, len(weights), 4):
        a, b = numbers[i], numbers[min(i + 1, last)]
        c, d = numbers[min(i + 2, last)], numbers[min(i + 3, last)]
        of_a, of_b = weights[i], weights[i + 1] if i + 1 <= last else 0.0
        of_c = weights[i + 2] if i + 2 <= last else 0.0
        of_d = weights[i + 3] if i + 3 <= last else 0.0
        for j in range(len(corner) if of_a or of_b or of_c or of_d else 0):
            p, q, r, s, sums = of_a * a[j], of_b * b[j], of_c * c[j], of_d * d[j], corner[j]
            diagonal[j] = diagonal[j] + p * a[j] + q * b[j] + r * c[j] + s * d[j]
            for k in range(j):
                sums[k] = sums[k] + p * a[k] + q * b[k] + r * c[k] + s * d[k]


@kernel
def _add_pairs(
    rows: tuple[Any, ...], weights: Floats, columns: Ints, leader: int, sums: tuple[Floats, Floats]
) -> None:
    (numbers, bounds, slots, values), (lower, diagonal) = rows, sums
    for i, weight in enumerate(weights):
        for k in range(bounds[i], bounds[i + 1] if weight else 0):
            diagonal[slots[k]] += weight * values[k] * values[k]
            if columns[slots[k]] == leader:
                add_multiple(lower[slots[k]], weight * values[k], numbers[i])
