"""The diagonal adaptive method, for models too wide for a factor.

Each coefficient keeps its own precision, the curvature that it has seen, and steps by the inverse
of it. A row costs only as much as it has features.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np

from streamsgd.compiled import Bind, Floats, Step, inlined, kernel
from streamsgd.learning import losses
from streamsgd.learning.examples import Rows, dot, row_at, squared_length
from streamsgd.learning.merging import Move, weighted_mean
from streamsgd.learning.optimizer import Estimate, Optimizer, Problem, Stride, jitter
from streamsgd.learning.state import Array, widened

# The precision that a coefficient starts with: among thousands of categories, most matter little.
_PRIOR = 3.0
_PATIENCE = 20.0  # the precision, for each feature of a row, from which steps shrink more slowly
Amount = TypeVar("Amount", float, Floats)


class Adaptive(Optimizer):
    name: Literal["adaptive"] = "adaptive"
    theta: Array
    precision: Array  # without the prior
    prior: float = _PRIOR  # with the ridge, as of the last row
    priors: float = 1.0  # how often that counts: once for each time that the rows have come

    @classmethod
    def empty(cls) -> Self:
        return cls(theta=np.zeros(1), precision=np.zeros(1))

    def updater(self, rows: Rows, problem: Problem, bind: Bind) -> Step:
        loss, l2 = problem.loss, problem.penalty.l2
        if self.precision[0] == 0:
            self.theta[0] = losses.first_score(loss.kind, rows.target[0])
        adapt = bind(_adapt, self.theta, self.precision, self.priors, l2, loss.values, tuple(rows))
        return lambda: setattr(self, "prior", adapt())

    def theta_source(self, problem: Problem) -> Callable[[], Floats]:
        return lambda: self._thresholded(problem)

    def _thresholded(self, problem: Problem) -> Floats:
        if not problem.penalty.l1:
            return self.theta
        threshold = problem.penalty.l1 / (self.precision / self.priors + self.prior)
        threshold[0] = 0
        theta: Floats = np.sign(self.theta) * np.maximum(np.abs(self.theta) - threshold, 0)
        return theta

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        theta, precision = self._thresholded(problem).copy(), self.precision[0] / self.priors
        curvature = (precision + self.prior) / max(problem.coordinates.scaler.counts[0], 1)
        layout = problem.coordinates.layout
        patience = _patience(problem.loss.values, 1 + layout.dense + len(layout.labels))
        rates = _rate(self.precision, self.prior, patience)
        return Estimate(theta, jitter(rates, problem.loss.noise(cost, curvature)))

    def widen(self, at: int, count: int) -> None:
        self.theta = widened(self.theta, at, count)
        self.precision = widened(self.precision, at, count)

    @classmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        precisions = [move.sums(part.precision) for part, move in parts]
        theta = weighted_mean([move.theta(part.theta) for part, move in parts], precisions)
        prior, priors = max(p.prior for p, _ in parts), max(p.priors for p, _ in parts)
        return cls(theta=theta, precision=np.sum(precisions, axis=0), prior=prior, priors=priors)

    def scale(self, share: float) -> None:
        self.precision *= share

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        """Rows seen again bring the prior again, or rare categories would be fitted to noise."""
        if repeats:
            known = self.precision[1:] + self.prior * self.priors
            self.theta[1:] *= known / (known + self.prior)
            self.priors += 1
        else:
            self.go_live()

    def go_live(self) -> None:
        self.precision /= self.priors
        self.priors = 1.0

    def end_epoch(self, problem: Problem, cost: float) -> Stride:
        return Stride(self.estimate(problem, 0.0).theta)

    def restarted(self, problem: Problem) -> Self:
        fresh, common = self.clone(), slice(1 + problem.coordinates.layout.dense)
        fresh.precision[:], fresh.theta[common], fresh.priors = 0.0, 0.0, 1.0
        return fresh


@inlined
def prior_of(loss: Floats, l2: float) -> float:
    return _PRIOR * losses.unit_curvature(loss) + l2


@inlined
def _patience(loss: Floats, squared_length: float) -> float:
    return _PATIENCE * losses.unit_curvature(loss) * squared_length


@inlined
def _rate(precision: Amount, prior: float, patience: float) -> Amount:
    """The inverse of the precision at first, and later only of its root, as in AdaGrad.

    Correlated features tell less than their precisions say, and would stop far from the optimum.
    """
    rate: Amount = 1 / (prior + np.minimum(precision, np.sqrt(precision * patience)))
    return rate


@kernel
def _adapt(
    theta: Floats,
    precision: Floats,
    priors: float,
    l2: float,
    loss: Floats,
    given: tuple[Any, ...],
) -> float:
    """Returns the prior as of the last row."""
    rows, slopes, known = Rows(*given), theta[1:], precision[1:]
    target, weight, scores = rows.target, rows.weight, rows.scores
    for i in range(len(target)):
        row, x, y = row_at(rows, i), rows.scaled[i], target[i]
        score = scores[i] = dot(theta, row)
        losses.follow_spread(loss, score - y, True)
        prior = prior_of(loss, l2) * priors
        patience = _patience(loss, squared_length(row))
        variance = _rate(precision[0], prior / 100, patience)
        for j in range(len(x)):
            variance += x[j] * x[j] * _rate(known[j], prior, patience)
        for k in range(row.start, row.end):
            variance += row.values[k] ** 2 * _rate(precision[row.slots[k]], prior, patience)

        settled = losses.settled_score(loss, score, y, variance * weight[i])
        _, slope, curvature = losses.evaluate(loss, settled, y)
        slope, curvature = weight[i] * slope, weight[i] * curvature
        step = -(slope + curvature * (score - settled)) / (1 + curvature * variance)
        # What the other features leave uncertain is noise to this one, and it learns the less.
        learned = curvature / (1 + curvature * variance / 2)
        theta[0] += step * _rate(precision[0], prior / 100, patience)
        precision[0] += learned
        for j in range(len(x)):
            slopes[j] += step * x[j] * _rate(known[j], prior, patience)
            known[j] += learned * x[j] * x[j]
        for k in range(row.start, row.end):
            slot, value = row.slots[k], row.values[k]
            theta[slot] += step * value * _rate(precision[slot], prior, patience)
            precision[slot] += learned * value * value

        rows.costs[i] = losses.evaluate(loss, scores[i], y)[0]
    return prior_of(loss, l2)
