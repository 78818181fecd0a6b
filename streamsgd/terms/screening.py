"""Quick score tests on the residuals, which say what is worth a proper look."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from streamsgd.compiled import Floats
from streamsgd.learning.terms import Axis
from streamsgd.terms.batch import BatchFit
from streamsgd.terms.summands import products
from streamsgd.terms.variables import Labelled, Numeric, Variable, Variables

Singles = NDArray[np.float32]
_WAVES, _LABELS = 4, 12
_FINE_KNOTS, _ROWS_A_KNOT, _SURE = 256, 20, 12.0  # a chi-square that few of so many reach


def waves(variable: Variable, count: int = _WAVES) -> Singles:
    """A few centred functions of a column, each in a row: slow cosines, or frequent labels."""
    if isinstance(variable, Labelled):
        count = min(count * _LABELS // _WAVES, variable.levels - (variable.levels == 2))
        found = variable.matrix[:, :count].toarray().T
    else:
        knots = variable.knots(17)
        at = np.interp(variable.values, knots, np.linspace(0, np.pi, len(knots)))
        turns = np.arange(1, min(count + 1, max(len(knots), 2)))[:, None]
        found = np.cos(turns * np.nan_to_num(at, nan=np.pi / 2).astype(np.float32))
        if variable.has_gaps and count > 1:
            found = np.vstack([found, np.isnan(variable.values)])
    return np.asarray(found - found.mean(axis=1, keepdims=True), np.float32)


class Screen:
    def __init__(self, variables: Sequence[Variable], count: int = _WAVES) -> None:
        self._waves = {variable.name: waves(variable, count) for variable in variables}
        self.names, self._all = list(self._waves), np.vstack(list(self._waves.values()))
        self._sizes = [len(each) for each in self._waves.values()]
        self._squares = np.square(self._all)

    def alone(self, fit: BatchFit) -> Floats:
        """A score for each column's curve."""
        return self._scores(fit, np.ones_like(self._all[:1]), [1]).ravel()

    def pairs(self, fit: BatchFit) -> Floats:
        return self._scores(fit, self._all, self._sizes)

    def with_cross(self, fit: BatchFit, columns: Sequence[str]) -> Floats:
        """A score for each column as one more of this cross."""
        parent = np.ones_like(self._all[:1])
        for column in columns:
            own = self._waves[column][: _WAVES - 1]
            parent = (parent[:, None] * own).reshape(-1, own.shape[1])
        return self._scores(fit, parent, [len(parent)]).ravel()

    def _scores(self, fit: BatchFit, others: Singles, sizes: list[int]) -> Floats:
        """The standardised chi-square of each column's waves times each group of the others."""
        pulls = fit.pulls.T.astype(np.float32)
        noise = (np.square(pulls).sum(axis=0) + fit.weights * fit.noise * fit.freedom) / 2
        variances = (np.square(others) * noise.astype(np.float32)) @ self._squares.T
        squares = sum(np.square((others * pull) @ self._all.T) for pull in pulls)
        excess = squares / (variances + 1e-30) - 1
        for axis, own in enumerate((sizes, self._sizes)):
            excess = np.add.reduceat(excess, np.cumsum(own) - own, axis)
        return np.asarray(excess / np.sqrt(np.outer(sizes, self._sizes)), float)


def with_kinks(variables: Variables, number: Numeric, axis: Axis, fit: BatchFit) -> Axis:
    """A curve's axis with more knots, wherever the residuals surely bend or jump.

    They are what backward elimination leaves of a fine grid, as in Friedman's MARS (1991).
    """
    count = min(_FINE_KNOTS, len(fit.weights) // _ROWS_A_KNOT + 2)
    knots = np.union1d(number.knots(count, tail=0), axis.knots)
    is_new = ~np.isin(knots, axis.knots)
    is_new[[0, -1]] = False
    design = variables.design((number.axis_at(knots),))[:, : len(knots)]
    gram = products(design, design, fit.weights)
    covariance = np.linalg.inv(gram + np.eye(len(gram)) * 1e-2 * fit.weights.mean())
    slopes = np.diff(np.eye(len(knots)), axis=0) / np.diff(knots)[:, None]
    contrasts = np.diff(slopes, axis=0)[is_new[1:-1]]
    contrasts /= np.abs(contrasts).sum(axis=1, keepdims=True)
    kinks = contrasts @ (covariance @ (design.T @ fit.pulls))
    covariance = np.asfortranarray(contrasts @ covariance @ contrasts.T)
    local = design.T @ np.square(fit.pulls).sum(axis=1) / (design.T @ fit.weights + 1e-30)
    noise = np.maximum(local[is_new], fit.noise * fit.freedom)
    is_kept = np.ones(len(kinks), bool)
    while is_kept.any():
        evidence = np.square(kinks).sum(axis=1) / noise / covariance.diagonal().clip(1e-300)
        weakest = np.argmin(np.where(is_kept, evidence, np.inf))
        if evidence[weakest] > _SURE:
            break
        column = covariance[:, weakest].copy()
        shares = column / max(column[weakest], 1e-300)
        kinks -= shares[:, None] * kinks[weakest]
        covariance = linalg.blas.dger(-1.0, shares, column, a=covariance, overwrite_a=True)
        is_kept[weakest] = False
    return number.axis_at(np.union1d(axis.knots, knots[is_new][is_kept]))
