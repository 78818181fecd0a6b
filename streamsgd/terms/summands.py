"""A term on the rows of a sample: its columns of the design matrix, and its prior."""

from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from streamsgd.compiled import Floats, kernel
from streamsgd.learning.terms import Axis, Term

Axes = tuple[Axis, ...]
Matrix = Any  # sparse by rows, or dense


class Summand:
    """All its penalties have the eigenvectors `rotation`, so that its prior is diagonal in them.

    Without axes, it is dense columns under a ridge.
    """

    def __init__(self, matrix: Matrix, axes: Axes = ()) -> None:
        self.matrix, self.axes, self.is_tuned = matrix, axes, True
        self.size: int = matrix.shape[1]
        self.rotation, steps = np.eye(self.size), []
        if axes:
            values, vectors = zip(*map(_eigen, axes), strict=True)
            self.rotation = reduce(lambda one, other: np.asarray(np.kron(one, other)), vectors)
            grids = np.meshgrid(*values, indexing="ij")
            steps = [grid.ravel() for grid, axis in zip(grids, axes, strict=True) if axis.knots]
        # The eigenvalues of each of `Term.penalties`.
        self.spectra = np.array([np.ones(self.size), *steps, *np.square(steps)])
        self.strengths = np.array([0.5, *np.ones(2 * len(steps))])

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(axis.column for axis in self.axes)

    @property
    def precisions(self) -> Floats:
        return np.asarray(self.strengths @ self.spectra)

    def prior(self) -> Floats:
        return (self.rotation * self.precisions) @ self.rotation.T

    def term(self) -> Term:
        strengths = tuple(float(f"{strength:.3g}") for strength in self.strengths)
        return Term(axes=self.axes, strengths=strengths)

    def inherit(self, coarser: Summand) -> None:
        """Strengths that mean the same for the function, on closer knots."""
        pairs = zip(self.axes, coarser.axes, strict=True)
        ratios = np.array([(new.size - 1) / (old.size - 1 or 1) for new, old in pairs if new.knots])
        scales = [1, *ratios**2, *ratios**4]
        self.strengths = coarser.strengths * scales / ratios.prod()


def _eigen(axis: Axis) -> tuple[Floats, Floats]:
    values, vectors = np.linalg.eigh(axis.roughness())
    return values.clip(0), vectors


def products(one: Matrix, other: Matrix, weights: Floats) -> Floats:
    """`one.T @ diag(weights) @ other`."""
    if not sparse.issparse(other):
        if not sparse.issparse(one):
            return np.asarray(one.T @ (other * weights[:, None]))
        shares = one.data * weights.repeat(np.diff(one.indptr))
        return np.asarray(
            sparse.csc_array((shares, one.indices, one.indptr), one.shape[::-1]) @ other
        )
    if not sparse.issparse(one):
        return products(other, one, weights).T
    out = np.zeros((one.shape[1], other.shape[1]))
    _add_products(_arrays(one), _arrays(other), weights, out)
    return out


def _arrays(matrix: Matrix) -> tuple[Any, Any, Floats]:
    """Unsigned indices spare the kernel its checks for negative ones."""
    bounds, cells = (a.astype(np.int32, copy=False) for a in (matrix.indptr, matrix.indices))
    return bounds.view(np.uint32), cells.view(np.uint32), matrix.data


@kernel
def _add_products(one: Any, other: Any, weights: Floats, out: Floats) -> None:
    """SciPy's product is for sparse results, and takes several times as long."""
    (bounds, cells, shares), (other_bounds, other_cells, other_shares) = one, other
    for i, weight in enumerate(weights):
        for j in range(bounds[i], bounds[i + 1]):
            cell, share = cells[j], shares[j] * weight
            for k in range(other_bounds[i], other_bounds[i + 1]):
                out[cell, other_cells[k]] += share * other_shares[k]
