"""How sure a wide model is of theta. None of this reaches a checkpoint, so it may use BLAS."""

from functools import cached_property

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.layout import COLUMN
from streamsgd.learning.optimizer import Problem
from streamsgd.learning.ridge import Ridge

_DRAWS = 64  # with so many, a standard error is off by about 9%
_ROUNDING = 1e-11  # on a diagonal of ones


def directions(size: int) -> Floats:
    """A few columns whose outer product is the identity: exactly if they suffice, else on average.

    A covariance's root times these is as good as the root, and far smaller (a random projection).
    """
    if size <= _DRAWS:
        return np.eye(size)
    columns, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(size, _DRAWS)))
    return np.asarray(columns * np.sqrt(size / _DRAWS))


class Posterior(Ridge):
    """Laplace's approximation, in the evidence's own units and for a noise of 1.

    It is joint among the `slots` of the cells and the core. Any other slot is taken by itself.
    """

    def __init__(self, optimizer: Adaptive, problem: Problem) -> None:
        assert optimizer.evidence
        super().__init__(optimizer.evidence, problem, optimizer.shrinkage, optimizer.centre)
        point = self._point(optimizer.theta)
        self._blocks, self.squares = self._blocks_at(point), max(point.squares, 0.0)
        self.penalised_squares = self.squares + 2 * self.penalty(optimizer.theta)
        self.rows, self.mean_weight = optimizer.evidence.rows, self._mean_weight
        self.slots = np.r_[self._layout.cells, : self._blocks.core]

    @cached_property
    def curvature(self) -> Floats:
        """Of the rows alone, among the `slots`."""
        sums, upper = self._blocks, np.zeros((len(self.slots),) * 2)
        upper[-sums.core :, -sums.core :] = sums.lower.T
        if sums.products:
            sums.products.unpack(upper)
        return np.asarray(upper + upper.T + np.diag(sums.diagonal[self.slots]))

    @cached_property
    def _root_given_others(self) -> Floats:
        from scipy.linalg import solve_triangular

        precision = self.curvature + np.diag(self.prior[self.slots])
        if self._of_cells:
            precision[self._of_cells[:2]] += self._of_cells[2]
        is_known = self._is_free[self.slots] & (precision.diagonal() > 0)
        scales = 1 / np.sqrt(np.where(is_known, precision.diagonal(), np.inf))
        precision *= np.outer(scales, scales)
        np.fill_diagonal(precision, 1 + _ROUNDING)
        upper = np.linalg.cholesky(precision).T
        return np.asarray(solve_triangular(upper, directions(len(upper))) * scales[:, None])

    @cached_property
    def variances(self) -> Floats:
        """Of each other slot. What the rest of a row leaves uncertain is noise to it."""
        is_other = self._is_free.copy()
        is_other[self.slots] = False
        seen, prior = self._blocks.diagonal[is_other], self.prior[is_other]
        columns, worth = self._layout.links[COLUMN, is_other], np.ones(len(seen))
        spare = max(1 - self._joint_degrees / self.rows, 1 / self.rows)
        for _ in range(8):  # the cavity method, as for the shrinkage
            unsure = np.bincount(columns, seen / (worth * seen + prior)) / self.rows
            own = unsure[columns] * (columns > 0)  # a row has only one category of a column
            worth = spare / (1 + unsure.sum() - own)
        variances = np.zeros(len(is_other))
        variances[is_other] = 1 / (worth * seen + prior)
        return variances

    @property
    def root(self) -> Floats:
        """`root @ root.T` stands for the covariance of the `slots`, to which others are noise."""
        unsure = self._blocks.diagonal @ self.variances / self.rows
        return np.asarray(self._root_given_others * np.sqrt(1 + unsure))

    @property
    def degrees(self) -> float:
        """The effective number of coefficients."""
        is_other = self.variances > 0
        return self._joint_degrees + float((1 - self.prior * self.variances)[is_other].sum())

    @cached_property
    def _joint_degrees(self) -> float:
        root = self._root_given_others
        return float((root * (self.curvature @ root)).sum())
