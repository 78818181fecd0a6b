"""Sums of products for the cells of curves and crosses: with the core, and with each other."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from pydantic import field_serializer

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.state import Array, State, dump_array
from streamsgd.learning.vectors import add_multiple, inner

_ROWS_AT_ONCE = 768  # whose cells stay in the second cache
_WORTH_A_THREAD = 20_000  # pairs


class Products(State):
    """A row costs the square of the cells that it lies in, however many there are.

    That is half of all its work, and only a fit reads the result. So rows are added on another
    thread, one batch after the other, while learning goes on.
    """

    core: int
    first: int  # the slot of the first cell
    size: int
    packed: Array  # for each cell, its products with the core and then with the cells before it
    _adding: Future[None] | None = None

    @classmethod
    def empty(cls, core: int, cells: slice) -> Self:
        size = cells.stop - cells.start
        return cls(core=core, first=cells.start, size=size, packed=np.zeros(_start(core, size)))

    def _whole(self) -> Floats:
        if adding := self._adding:
            adding.result()
            self._adding = None
        return self.packed

    @field_serializer("packed")
    def _stored(self, _: Floats) -> dict[str, Any]:
        return dump_array(self._whole())

    def clone(self) -> Self:
        return type(self)(**dict(self) | {"packed": self._whole().copy()})

    @property
    def cells(self) -> slice:
        return slice(self.first, self.first + self.size)

    @property
    def totals(self) -> Floats:
        """The products with the intercept."""
        return self._whole()[self._with_core[:, 0]]

    @property
    def _with_core(self) -> Ints:
        places: Ints = _start(self.core, np.arange(self.size))[:, None] + np.arange(self.core)
        return places

    def add(self, rows: tuple[Any, ...], weights: Floats) -> None:
        """Their arrays must stay as they are."""
        job: tuple[Any, ...] = *rows, weights, self.cells, self._whole()
        if len(rows[-1]) < _WORTH_A_THREAD:
            _add_rows(*job)
        else:
            thread = ThreadPoolExecutor(1, "products")  # a lasting one would not survive a fork
            self._adding = thread.submit(_add_rows, *job)
            thread.shutdown(wait=False)

    def scale(self, share: float) -> None:
        self._whole()[:] *= share

    def multiply(self, theta: Floats, product: Floats) -> None:
        """Add its part of the whole matrix times theta."""
        core, cells = slice(self.core), self.cells
        _multiply(self._whole(), theta[core], theta[cells], product[core], product[cells])

    def take(self, other: Products, shifts: Floats) -> None:
        """Add another's, whose core gains these shifts."""
        self._whole()[:] += other._whole()
        self.packed[self._with_core] += np.outer(other.totals, shifts)

    def unpack(self, upper: Floats) -> None:
        """Fill in above the diagonal of a matrix that has the cells first and the core last."""
        _unpack(self._whole(), self.size, upper)
        upper[: self.size, self.size :] = self.packed[self._with_core]


def _add_rows(
    numbers: Floats,
    bounds: Ints,
    slots: Ints,
    values: Floats,
    weights: Floats,
    cells: slice,
    packed: Floats,
) -> None:
    for start in range(0, len(weights), _ROWS_AT_ONCE):
        part, ends = slice(start, start + _ROWS_AT_ONCE), bounds[start : start + _ROWS_AT_ONCE + 1]
        room = ends[-1] - ends[0]
        found = np.empty_like(ends), np.empty(room, np.uint16), np.empty(room)
        visits = np.zeros(cells.stop - cells.start + 2, np.int64), np.empty((room, 2), np.uint32)
        _gather((ends, slots, values), weights[part], cells.start, found, visits)
        _add(numbers[part], weights[part], found, visits, packed)


@inlined
def _start(core: int, cell: Any) -> Any:
    return cell * core + cell * (cell - 1) // 2


@kernel
def _gather(pairs: Any, weights: Floats, first: int, found: Any, visits: Any) -> None:
    """`found` gets each row's cells in order, and `visits` each cell's rows and places there."""
    (given_bounds, slots, values), (bounds, cells, shares), (ends, places) = pairs, found, visits
    end = bounds[0] = 0
    for i, weight in enumerate(weights):
        for k in range(given_bounds[i], given_bounds[i + 1] if weight else 0):
            cell, at = slots[np.uint64(k)] - first, end
            if 0 <= cell < len(ends) - 2:
                while at > bounds[i] and cells[at - 1] > cell:  # only labels can be out of order
                    cells[at], shares[at], at = cells[at - 1], shares[at - 1], at - 1
                cells[at], shares[at], end = cell, values[np.uint64(k)], end + 1
                ends[cell + 2] += 1
        bounds[i + 1] = end
    for cell in range(2, len(ends)):
        ends[cell] += ends[cell - 1]
    filled = ends[1:]
    for i in range(len(weights)):
        for k in range(bounds[i], bounds[i + 1]):
            cell = cells[np.uint64(k)]
            places[np.uint64(filled[cell]), 0], places[np.uint64(filled[cell]), 1] = i, k
            filled[cell] += 1


@kernel
def _add(numbers: Floats, weights: Floats, found: Any, visits: Any, packed: Floats) -> None:
    """Cell by cell, so that its sums stay in the nearest cache. Each still goes row by row."""
    (bounds, cells, shares), (ends, places), core = found, visits, numbers.shape[1]
    for cell in range(len(ends) - 2):
        with_core, with_cells = packed[_start(core, cell) :], packed[_start(core, cell) + core :]
        for visit in range(ends[cell], ends[cell + 1]):
            i, at = places[np.uint64(visit), 0], places[np.uint64(visit), 1]
            amount = weights[i] * shares[at]
            add_multiple(with_core, amount, numbers[i])
            for k in range(np.uint64(bounds[i]), np.uint64(at)):
                with_cells[cells[k]] += amount * shares[k]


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
