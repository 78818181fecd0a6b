"""Sums of products for the cells of curves and crosses: with the core, and with each other."""

from typing import Any, Self

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.state import Array, State
from streamsgd.learning.vectors import add_multiple, inner


class Products(State):
    """A row costs the square of the cells that it lies in, however many there are."""

    core: int
    first: int  # the slot of the first cell
    size: int
    packed: Array  # for each cell, its products with the core and then with the cells before it

    @classmethod
    def empty(cls, core: int, cells: slice) -> Self:
        size = cells.stop - cells.start
        return cls(core=core, first=cells.start, size=size, packed=np.zeros(_start(core, size)))

    @property
    def cells(self) -> slice:
        return slice(self.first, self.first + self.size)

    @property
    def totals(self) -> Floats:
        """The products with the intercept."""
        return self.packed[self._with_core[:, 0]]

    @property
    def _with_core(self) -> Ints:
        places: Ints = _start(self.core, np.arange(self.size))[:, None] + np.arange(self.core)
        return places

    def add(self, rows: tuple[Any, ...], weights: Floats) -> None:
        work = np.empty(self.size, np.uint64), np.empty(self.size)
        _add(rows, weights, self.first, work, self.packed)

    def multiply(self, theta: Floats, product: Floats) -> None:
        """Add its part of the whole matrix times theta."""
        core, cells = slice(self.core), self.cells
        _multiply(self.packed, theta[core], theta[cells], product[core], product[cells])

    def take(self, other: "Products", shifts: Floats) -> None:
        """Add another's, whose core gains these shifts."""
        self.packed += other.packed
        self.packed[self._with_core] += np.outer(other.totals, shifts)

    def unpack(self, upper: Floats) -> None:
        """Fill in above the diagonal of a matrix that has the cells first and the core last."""
        _unpack(self.packed, self.size, upper)
        upper[: self.size, self.size :] = self.packed[self._with_core]


@inlined
def _start(core: int, cell: Any) -> Any:
    return cell * core + cell * (cell - 1) // 2


@kernel
def _add(rows: tuple[Any, ...], weights: Floats, first: int, work: Any, packed: Floats) -> None:
    (numbers, bounds, slots, values), (cells, shares), core = rows, work, rows[0].shape[1]
    for i, weight in enumerate(weights):
        count = 0
        for k in range(bounds[i], bounds[i + 1] if weight else 0):
            if 0 <= slots[k] - first < len(cells):
                cell, place = np.uint64(slots[k] - first), count
                while place and cells[place - 1] > cell:  # only labels can be out of order
                    cells[place], shares[place] = cells[place - 1], shares[place - 1]
                    place -= 1
                cells[place], shares[place], count = cell, values[k], count + 1
        for a in range(count):
            amount, own = weight * shares[a], packed[_start(core, np.int64(cells[a])) :]
            add_multiple(own, amount, numbers[i])
            with_cells = own[core:]
            for b in range(a):
                with_cells[cells[b]] += amount * shares[b]


@kernel
def _multiply(
    packed: Floats, core: Floats, cells: Floats, to_core: Floats, to_cells: Floats
) -> None:
    for cell, coefficient in enumerate(cells):
        own = packed[_start(len(core), cell) : _start(len(core), cell + 1)]
        with_core, with_cells = own[: len(core)], own[len(core) :]
        to_cells[cell] += inner(with_core, core) + inner(with_cells, cells)
        add_multiple(to_core, coefficient, with_core)
        add_multiple(to_cells, coefficient, with_cells)


@kernel
def _unpack(packed: Floats, size: int, upper: Floats) -> None:
    core = len(upper) - size
    for cell in range(size):
        with_cells = packed[_start(core, cell) + core :]
        for other in range(cell):
            upper[other, cell] = with_cells[other]
