"""From the scores of the partitions' own models to those of their merge, which callers get.

A partition has only its share of the rows, so it meets more categories for the first time, and
knows every coefficient less well. What that is expected to cost follows from how often it has had
each feature (the learning curve of Bayesian linear regression), and likewise for the merge. Only
that part of the measured loss is exchanged, so the cost of a change or a bad feed stays in.

Losses here are deviances: squared errors, or twice the negative log-likelihood.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.coordinates import FACTOR
from streamsgd.learning.factor import weight_and_mean
from streamsgd.learning.learner import Learner
from streamsgd.learning.optimizer import Estimate, Problem
from streamsgd.learning.posterior import Posterior
from streamsgd.learning.scores import BASELINE, MODEL, OWN_BASELINE, OWN_MODEL, ROWS, SCORED
from streamsgd.learning.second_order import SecondOrder

_FROZEN_SHARE = 0.81  # of the rows so far, that a copy has which is renewed as they grow by half
_LUCK = 1.25  # by so much may a partition's curve lie above the expected one


class _RowMeans(NamedTuple):
    """A row's means, under the merge."""

    deviance: float  # that no amount of rows would lower
    curvature: float


class LearningCurve:
    def __init__(
        self, parts: Sequence[Learner], merge: Learner, problem: Problem, estimate: Estimate
    ) -> None:
        self._parts, self._merge = parts, merge
        self._fit = _fit_of(merge, problem, estimate)
        self._spreads = dict(_spreads(merge, problem, estimate.theta)) if self._fit else {}

    def as_merged(self, sums: Floats) -> Floats:
        """`sums` are of the latest rows, as the parts scored them."""
        traits, rows, sums = self._merge.loss.traits, sums.item(ROWS), sums.copy()
        if not (self._fit and self._fit.deviance > 0 and rows and sums[SCORED]):
            return sums
        place, baseline = (OWN_MODEL, OWN_BASELINE) if traits.link == "exp" else (MODEL, BASELINE)
        unit = 2.0 if traits.has_classes else 1.0
        noise = sums.item(SCORED) / rows if traits.has_classes else self._fit.deviance
        unknown = unit * sums.item(baseline) / rows  # no feature explains more
        firsts = {c: min(self._fit.curvature * v, unknown) for c, v in self._spreads.items()}
        since = max(1 - rows / self._merge.rows, 0.0)
        own = sum(_excess(part, firsts, noise, since, _FROZEN_SHARE) for part in self._parts)
        merged = _excess(self._merge, firsts, noise, since, 1.0)
        explained = min(unit * sums.item(place) - rows * self._fit.deviance, _LUCK * own)
        if explained > 0 and own > merged:
            kept = 1 - explained * (1 - merged / own) / unit / sums.item(place)
            sums[[MODEL, place]] *= kept
            if not traits.has_classes:  # absolute errors go no lower than normal noise has them
                least = math.sqrt(2 / math.pi * noise * rows * sums[SCORED]) * traits.is_quadratic
                sums[MODEL + 1] = np.clip(least, sums[MODEL + 1] * kept**0.5, sums[MODEL + 1])
        return sums


def _fit_of(merge: Learner, problem: Problem, estimate: Estimate) -> _RowMeans | None:
    optimizer, solution = merge.optimizer, estimate.solution
    if not merge.loss.traits.is_likelihood:
        return None
    if isinstance(optimizer, Adaptive) and optimizer.evidence and optimizer.evidence.rows > 1:
        posterior = Posterior(optimizer, problem)
        squares = posterior.squares + 2 * posterior.penalty(optimizer.theta)
        return _RowMeans(
            squares / (posterior.rows - 1), optimizer.precision.item(0) / posterior.rows
        )
    if isinstance(optimizer, SecondOrder) and solution and optimizer.factor.rows > solution.rank:
        factor, squares = optimizer.factor, solution.triangle.item(-1, len(estimate.theta))
        weight, _ = weight_and_mean(factor.triangle, factor.leading)
        return _RowMeans(squares / (factor.rows - solution.rank), weight / factor.rows)
    return None


def _spreads(merge: Learner, problem: Problem, theta: Floats) -> Iterator[tuple[str | None, float]]:
    """The variance that each column of categories gives the score; under None, the numbers'."""
    layout, dense = merge.layout, slice(1, 1 + merge.layout.dense)
    slopes = theta * problem.coordinates.units[FACTOR] * merge.scaler.deviations()
    yield None, float(np.square(slopes[dense]).sum())
    for column in layout.labels:
        slots = layout.slots(column)
        if (counts := merge.scaler.counts[slots]).any():
            apart = theta[slots] - np.average(theta[slots], weights=counts)
            yield column, float(np.average(apart * apart, weights=counts))


def _excess(
    learner: Learner, firsts: dict[str | None, float], noise: float, since: float, share: float
) -> float:
    """What the rows after the share `since` have cost beyond the noise.

    Each was scored with that `share` of the rows before it. A category's first row costs as in
    `firsts`, and one after k others `noise / (k + shrinkage)`. The numbers are learned much as so
    many categories would be that had the rows in turn.
    """
    layout, total = learner.layout, 0.0
    for column, first in firsts.items():
        if column is None:
            counts = np.full(layout.dense, learner.rows / (layout.dense or 1))
        elif column in layout.labels:
            counts = learner.scaler.counts[layout.slots(column)]
        else:
            continue
        shrinkage = 0.0 if learner.optimizer.is_exact else noise / max(first, 1e-9 * noise)
        shares, counts = share * np.array([[since], [1.0]]), counts[counts > 0]
        seen = 1 - (1 - shares) ** counts
        if_seen = np.maximum(shares * counts / np.maximum(seen, 1e-300), 1.0)
        later = np.log((if_seen + shrinkage - 0.5) / (shrinkage + 0.5))  # the harmonic sum
        before, after = (seen * (first + noise * later)).sum(axis=1)
        total += (after - before) / share
    return total
