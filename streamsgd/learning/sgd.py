"""Plain stochastic gradient descent: `theta -= alpha * slope * x`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np

from streamsgd.compiled import Bind, Floats, Step, inlined, kernel
from streamsgd.learning.coordinates import CENTRE, FACTOR, IS_STRAY, MEAN
from streamsgd.learning.examples import Rows, add_scaled, dot, row_at
from streamsgd.learning.losses import evaluate, follow_spread
from streamsgd.learning.merging import Move, weighted_mean
from streamsgd.learning.optimizer import Estimate, Optimizer, Problem, Stride, jitter
from streamsgd.learning.state import Array, widened

RateSchedule = Literal["constant", "inverse-sqrt", "inverse"]
DECAY_ROWS = 10_000  # a decaying rate is alpha / (1 + rows / DECAY_ROWS) ** power
_POWERS = {"constant": 0.0, "inverse-sqrt": 0.5, "inverse": 1.0}

THETA, AVERAGE, EPOCH_START = range(3)
# PULL and CURVATURE are sums over the epoch, of rate times curvature and of curvature.
ALPHA, POWER, AVERAGED, DIVERGED, DATASET_ROWS, STEPS, EPOCH_STEPS, PULL, CURVATURE = range(9)

_TOO_LARGE = 1e110  # beyond any score that data may hold, and still safe to square


class Sgd(Optimizer):
    name: Literal["sgd"] = "sgd"
    has_rate: ClassVar[bool] = True
    thetas: Array
    pace: Array

    @classmethod
    def empty(cls, alpha: float, schedule: RateSchedule, averaged: bool) -> Self:
        pace = np.array([alpha, _POWERS[schedule], averaged, 0, 0, 0, 0, 0, 0], float)
        return cls(thetas=np.zeros((3, 1)), pace=pace)

    def updater(self, rows: Rows, problem: Problem, bind: Bind) -> Step:
        penalty, loss = problem.penalty, problem.loss.values
        return bind(_descend, self.thetas, self.pace, loss, penalty.l1, penalty.l2, tuple(rows))

    @property
    def diverged(self) -> bool:
        return bool(self.pace[DIVERGED])

    @property
    def theta(self) -> Floats:
        theta: Floats = self.thetas[AVERAGE if self.pace[AVERAGED] else THETA]
        return theta

    def theta_source(self, problem: Problem) -> Callable[[], Floats]:
        theta = self.theta
        return lambda: theta

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        curvature = self.pace[CURVATURE] / self.pace[EPOCH_STEPS] if self.pace[CURVATURE] else 0.25
        rates = np.full(len(self.theta), _rate(self.pace))
        return Estimate(self.theta.copy(), jitter(rates, problem.loss.noise(cost, curvature)))

    def widen(self, at: int, count: int) -> None:
        self.thetas = widened(self.thetas, at, count)

    @classmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        counts = [move.sums(move.source.scaler.counts) for _, move in parts]
        thetas = [
            weighted_mean([move.theta(part.thetas[k]) for part, move in parts], counts)
            for k in (THETA, AVERAGE, EPOCH_START)
        ]
        pace = parts[0][0].pace.copy()
        pace[DIVERGED] = any(part.diverged for part, _ in parts)
        pace[STEPS:] = np.mean([part.pace[STEPS:] for part, _ in parts], axis=0)
        return cls(thetas=np.array(thetas), pace=pace)

    def scale(self, share: float) -> None:
        """Plain SGD keeps no evidence beside theta."""

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        self.thetas[EPOCH_START] = self.thetas[THETA]
        self.pace[DATASET_ROWS] = dataset_rows
        self.pace[EPOCH_STEPS:] = 0

    def go_live(self) -> None:
        self.begin_epoch(repeats=False, dataset_rows=0)

    def end_live_epoch(self, problem: Problem) -> float:
        shortfall = self.end_epoch(problem, cost=0.0).shortfall
        self.go_live()
        return shortfall

    def end_epoch(self, problem: Problem, cost: float) -> Stride:
        """A small step may only show a small rate. Over the rate, it is the mean gradient."""
        if not self.pace[PULL] > 0:
            return Stride(self.theta)
        coordinates, scaler = problem.coordinates, problem.coordinates.scaler
        centres, factors = coordinates.units[[CENTRE, FACTOR]]
        means = np.minimum(scaler.counts / scaler.counts[0], 1)
        variances = means * (1 - means) * (1 - coordinates.units[IS_STRAY])
        numbers = coordinates.numbers
        means[numbers] = ((coordinates.units[MEAN] - centres) * factors)[numbers]
        variances[numbers] = np.square(scaler.deviations() * factors)[numbers]
        gradient = (self.thetas[EPOCH_START] - self.thetas[THETA]) / self.pace[PULL]
        centred = (gradient - means * gradient[0])[variances > 0]
        with np.errstate(over="ignore"):
            gain = np.max(centred * centred / variances[variances > 0], initial=gradient[0] ** 2)
        return Stride(self.theta, float(gain * self.pace[CURVATURE] / self.pace[EPOCH_STEPS] / 2))


@kernel
def _descend(
    thetas: Floats, pace: Floats, loss: Floats, l1: float, l2: float, given: tuple[Any, ...]
) -> None:
    rows, theta, average = Rows(*given), thetas[THETA], thetas[AVERAGE]
    target, weight, scores, costs = rows.target, rows.weight, rows.scores, rows.costs
    for i in range(len(target)):
        x = row_at(rows, i)
        score = scores[i] = dot(theta, x)
        costs[i], slope, curvature = evaluate(loss, score, target[i])
        rate = _rate(pace)
        step = -rate * weight[i] * slope
        if pace[DIVERGED] or not (abs(score) < _TOO_LARGE and abs(step) < _TOO_LARGE):
            pace[DIVERGED] = True  # from here on theta stays the last finite one
            scores[i], costs[i] = _TOO_LARGE, _TOO_LARGE**2
            continue
        if pace[AVERAGED]:  # what is served, and so what is scored
            scores[i] = dot(average, x)
            costs[i] = evaluate(loss, scores[i], target[i])[0]
        add_scaled(theta, step, x)

        follow_spread(loss, score - target[i], True)
        pace[STEPS] += 1
        pace[EPOCH_STEPS] += 1
        pace[PULL] += rate * weight[i] * curvature
        pace[CURVATURE] += weight[i] * curvature
        if l1 > 0 or l2 > 0:  # each row bears its share of the penalty
            share = rate / (pace[DATASET_ROWS] or pace[STEPS])
            for j in range(1, len(theta)):
                kept = max(abs(theta[j]) - share * l1, 0.0) / (1 + share * l2)
                theta[j] = math.copysign(kept, theta[j])
        if pace[AVERAGED]:  # later steps count for more, so the start is soon forgotten
            for j in range(len(theta)):
                average[j] += (theta[j] - average[j]) * (4 / (pace[STEPS] + 3))


@inlined
def _rate(pace: Floats) -> float:
    slowing = 1 + pace[STEPS] / DECAY_ROWS
    rate: float = pace[ALPHA]
    if pace[POWER] == 0:
        return rate
    return rate / (slowing if pace[POWER] == 1 else math.sqrt(slowing))
