"""The batch fit of some terms to a sample, and the evidence for having one more or one fewer.

Evidence is the log of the marginal likelihood. Strengths climb it by the Fellner-Schall update
(Wood and Fasiolo, 2017).
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import linalg

from streamsgd.compiled import Floats
from streamsgd.terms.response import Response
from streamsgd.terms.summands import Matrix, Summand, products

_MOST_STRENGTH, _LONGEST_STEP = 1e6, 10.0
_SCALES = np.logspace(-6, 6, 37)[:, None]
_RIDGES = np.logspace(-2, 3, 11)


class BatchFit:
    """`wide` are matrices with too many columns for exact sums. They are taken off the response."""

    _gram: Floats
    _pull: Floats

    def __init__(self, response: Response, summands: list[Summand], wide: Sequence[Matrix]) -> None:
        self._response, self.summands, self._wide = response, summands, wide
        self.weights, self._working = response.about()
        self.freedom = response.freedom
        self._offsets = np.zeros((len(wide), *self._working.shape))
        self._sum_pulls()
        self._sum_products()
        self._solve()
        self._score()

    @property
    def size(self) -> int:
        return len(self._gram)

    def settle(self, rounds: int, steps: int = 1) -> None:
        """Each round is a Newton step, with so many for the strengths."""
        for _ in range(rounds):
            if not self._response.is_quadratic:
                self.weights, self._working = self._response.about(self._scores)
                self._sum_products()
            self._backfit()
            self._sum_pulls()
            for _ in range(steps):
                self._tune()
                self._solve()
            self._score()

    def gain(self, summand: Summand) -> float:
        """Of adding the summand, whose strengths are scaled to make the most of it."""
        weights, freedom = self.weights, self._response.freedom
        across = self._across(summand)
        explained = linalg.blas.dtrmm(1.0, self._root, across, lower=True)
        left = products(summand.matrix, summand.matrix, weights) - explained.T @ explained
        whiten = summand.rotation / np.sqrt(summand.precisions)
        values, vectors = np.linalg.eigh(whiten.T @ left @ whiten)
        values, vectors = values.clip(0), whiten @ vectors
        pulls = vectors.T @ (summand.matrix.T @ self.pulls)
        scales = _SCALES.clip(self._response.least_strength)
        fits = (np.square(pulls).sum(axis=1) / (values + scales)).sum(axis=1)
        prices = freedom * np.log1p(values / scales).sum(axis=1)
        best = np.argmax(fits / self.noise - prices)
        summand.strengths = summand.strengths * scales[best]
        gain = float(fits[best] / self.noise - prices[best]) / 2
        if gain <= 0 or self._response.has_classes:
            return gain
        # Where noise is uneven, what counts is the noise of the rows that the summand moves.
        theta = vectors @ (pulls / (values + scales[best])[:, None])
        others = self._root.T @ (explained @ theta)
        moves = summand.matrix @ theta - self._times(others)
        say = weights * np.square(moves).sum(axis=1)
        squares = weights * np.square(self.residuals - moves).sum(axis=1) / freedom
        noise = max(self.noise, say @ squares / say.sum())
        return float(fits[best] / noise - prices[best]) / 2

    def loss(self, summand: Summand) -> float:
        """Of leaving it out, by the Savage-Dickey ratio."""
        own = dict(self._places())[summand]
        root = self._root[own.start :, own]
        factor = linalg.cholesky(root.T @ root, lower=True)
        fit = np.square(linalg.solve_triangular(factor, self._theta[own], lower=True)).sum()
        price = -2 * np.log(factor.diagonal()).sum() - np.log(summand.precisions).sum()
        return float(fit / self.noise - self.freedom * price) / 2

    def change(self, new: Sequence[Summand], old: Summand | None = None) -> None:
        self._tune()
        if old:
            own = dict(self._places())[old]
            self._gram = np.delete(np.delete(self._gram, own, axis=0), own, axis=1)
            self._pull = np.delete(self._pull, own, axis=0)
            self.summands.remove(old)
        for summand in new:
            across, corner = (
                self._across(summand),
                products(summand.matrix, summand.matrix, self.weights),
            )
            self._gram = np.block([[self._gram, across], [across.T, corner]])
            self._pull = np.vstack([self._pull, summand.matrix.T @ self._weighted])
            self.summands.append(summand)
        self._solve()
        self._score()

    def _places(self) -> Iterator[tuple[Summand, slice]]:
        end = 0
        for summand in self.summands:
            end += summand.size
            yield summand, slice(end - summand.size, end)

    def _across(self, summand: Summand) -> Floats:
        return np.vstack([products(s.matrix, summand.matrix, self.weights) for s in self.summands])

    def _times(self, theta: Floats) -> Floats:
        return np.asarray(sum(summand.matrix @ theta[own] for summand, own in self._places()))

    def _sum_pulls(self) -> None:
        self._offset = self._offsets.sum(axis=0)
        self._weighted = self.weights[:, None] * (self._working - self._offset)
        self._pull = np.vstack([summand.matrix.T @ self._weighted for summand in self.summands])

    def _sum_products(self) -> None:
        self._gram, places = np.empty((len(self._pull),) * 2), list(self._places())
        for k, (one, rows) in enumerate(places):
            for other, columns in places[k:]:
                self._gram[rows, columns] = products(one.matrix, other.matrix, self.weights)
                self._gram[columns, rows] = self._gram[rows, columns].T

    def _solve(self) -> None:
        """`root.T @ root` is the covariance of theta, in units of the noise."""
        precision = self._gram.copy().T
        precision[np.diag_indices(self.size)] *= 1 + 1e-11  # more than rounding can take away
        for summand, own in self._places():
            precision[own, own] += summand.prior()
        factor = linalg.cholesky(precision, lower=True, overwrite_a=True, check_finite=False)
        self._root = linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
        self._theta = self._root.T @ (self._root @ self._pull)
        self._learned = {}  # by how much the rows have lowered each eigenvector's variance
        for summand, own in self._places():
            variances = np.square(self._root[own.start :, own] @ summand.rotation).sum(axis=0)
            self._learned[summand] = (1 / summand.precisions - variances).clip(0)

    def _score(self) -> None:
        self._scores = self._times(self._theta) + self._offset
        self.residuals = self._working - self._scores
        self.pulls = self.weights[:, None] * self.residuals
        spent = sum(learned @ summand.precisions for summand, learned in self._learned.items())
        left = max(1 - spent / len(self.weights), 0.1) * self.freedom
        noise = np.square(self.pulls).sum() / self.weights.sum() / left
        self.noise = max(float(noise), self._response.least_noise)

    def _tune(self) -> None:
        for summand, own in self._places():
            if summand.is_tuned:
                squares = np.square(summand.rotation.T @ self._theta[own]).sum(axis=1)
                squares /= self.freedom * self.noise
                expected, found = [self._learned[summand], squares] @ summand.spectra.T + 1e-30
                steps = (expected / found).clip(1 / _LONGEST_STEP, _LONGEST_STEP)
                strengths = summand.strengths * steps
                summand.strengths = strengths.clip(self._response.least_strength, _MOST_STRENGTH)

    def _backfit(self) -> None:
        """Each row's effect comes from the other rows, or its noise would seem to be explained."""
        weights, left = self.weights[:, None], self._working - self._scores
        for matrix, offset in zip(self._wide, self._offsets, strict=True):
            left += offset
            squared, least = matrix.power(2), np.inf
            pulls, seen = matrix.T @ (weights * left), squared.T @ weights
            for ridge in _RIDGES:
                leverage = weights * (squared @ (1 / (seen + ridge)))
                guess = matrix @ (pulls / (seen + ridge)) - leverage * left
                guess /= 1 - leverage / np.diff(matrix.indptr).clip(1)[:, None]
                # Labels that come together have each claimed the same effect.
                slope = np.sum(weights * guess * left) / (np.sum(weights * guess**2) or 1)
                guess *= np.clip(slope, 0, 1)
                if (squares := np.sum(weights * np.square(left - guess))) < least:
                    least, offset[:] = squares, guess
            left -= offset
