"""Curves and crosses: functions of a few columns that are linear in theta.

A term has a coefficient for each cell of a grid. A row lies between two knots of each of the grid's
numbers, so it touches few cells. The prior keeps neighbouring cells alike, as in Eilers and Marx's
P-splines (1996).
"""

import math
from collections.abc import Collection, Iterator
from functools import cached_property, reduce
from itertools import accumulate
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from streamsgd.compiled import Floats

_TIE = 10  # the step between the ends of a cycle counts so many times its length


class _Fixed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Axis(_Fixed):
    """A dense number, which is flat beyond its knots; or some of a column's categories."""

    column: str
    knots: tuple[float, ...] = ()
    fill: float | None = None  # stands for a missing number; else that has a cell after the knots
    labels: tuple[str, ...] = ()  # a row with none of them adds nothing to the term
    is_cycle: bool = False  # so that its first and last knots are one place

    @property
    def size(self) -> int:
        return len(self.labels) or len(self.knots) + (self.fill is None)

    def roughness(self) -> Floats:
        """The quadratic form of the squared steps between neighbouring knots."""
        cells = np.eye(len(self.knots), self.size)
        steps = np.diff(cells, axis=0)
        if self.is_cycle:
            steps = np.vstack([steps, _TIE * (cells[-1] - cells[0])])
        return np.asarray(np.einsum("ki,kj->ij", steps, steps))


class Term(_Fixed):
    """Its cells are in row-major order. With one axis of labels, they are those labels' slots."""

    axes: tuple[Axis, ...]
    strengths: tuple[float, ...]  # of its first so many penalties, in rows

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.axes[0].labels if len(self.axes) == 1 else ()

    def penalties(self) -> Iterator[Floats]:
        """Quadratic forms of its coefficients: their size, each number's steps, and its bends."""
        yield np.eye(self.size)
        steps = {k: axis.roughness() for k, axis in enumerate(self.axes) if axis.knots}
        bends = {k: np.einsum("ik,kj->ij", form, form) for k, form in steps.items()}
        for k, form in (*steps.items(), *bends.items()):
            before, after = (
                np.eye(math.prod(self.shape[:k])),
                np.eye(math.prod(self.shape[k + 1 :])),
            )
            yield np.asarray(np.kron(np.kron(before, form), after), float)

    def prior(self) -> Floats:
        """The precision of its coefficients, in rows."""
        weighted = map(np.multiply, self.strengths, self.penalties(), strict=False)
        return np.asarray(reduce(np.add, weighted))


class Terms(_Fixed):
    """What a model has beside a line for each number and an effect for each category.

    Every label of a cross is also in its column's own term. Without any term a model is linear.
    """

    terms: tuple[Term, ...] = ()
    bags: tuple[str, ...] = ()  # columns of which a row has any number of labels, such as words
    cycles: tuple[str, ...] = ()  # numbers that wrap around, such as the hour, and so have no line

    def without(self, columns: Collection[str]) -> Self:
        kept = (t for t in self.terms if not any(axis.column in columns for axis in t.axes))
        return type(self)(terms=tuple(kept), bags=self.bags, cycles=self.cycles)

    @cached_property
    def starts(self) -> list[int]:
        """Each term's first cell among all, and then how many there are."""
        return [0, *accumulate(term.size for term in self.terms)]

    @property
    def size(self) -> int:
        return self.starts[-1]
