"""How well each row was predicted before it was learned, beside a baseline that has no features.

All is kept as weighted sums, so that stretches of rows and partitions merge by adding.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
from pydantic import Field

from streamsgd.compiled import Bind, Floats, inlined, kernel
from streamsgd.learning.examples import Rows
from streamsgd.learning.losses import (
    KIND,
    TAU,
    TRAITS,
    Loss,
    has_classes,
    has_many_classes,
    has_rate,
    mean_of,
)
from streamsgd.learning.multinomial.design import place_of, signed
from streamsgd.learning.state import Array, State

CURVE_ROWS = 100  # costs averaged into one point of the cost curve

# The places in a row of sums. MODEL and BASELINE each have two: the squared and the absolute error,
# or the log loss and the hits. So do OWN_MODEL and OWN_BASELINE, over OWN_SCORED: the deviance or
# the pinball loss, and the targets that were covered. ROWS and POSITIVES are not weighted. LEADS
# has the squares of the model's lead over the baseline, in the loss that it is judged by.
WEIGHT, COST, SCORED, MODEL, BASELINE, ROWS, POSITIVES, LEADS = 0, 1, 2, 3, 5, 7, 8, 9
OWN_SCORED, OWN_MODEL, OWN_BASELINE = 10, 11, 13
# Two classes also have histograms over the logit: a coarse one of the probability less the target,
# and a fine one for each class.
_BINS, _COARSE = 256, 8
RESIDUALS = 15
CLASSES = RESIDUALS + _BINS // _COARSE
_SUMS = CLASSES + 2 * _BINS
_FINE_LOGITS = 8.0  # half of the bins lie within this, so rare classes are told apart too

# The latest rows are kept in rings of blocks, each ring's so many rows long. Unlike a decaying sum,
# they are rid of a huge error once it has passed.
_BLOCK_ROWS, _BLOCKS = (250, 750, 2250), 5
_ROWS, _CURVE_SUM, _TARGET_WEIGHT, _TARGET_MEAN, _TARGET_SQUARES, _TARGET_QUANTILE = range(6)
_HUBER, _QUANTILE = TRAITS["huber"].kind, TRAITS["quantile"].kind


class Scores(State):
    sums: Array  # two rows: of the open epoch, and of the finished ones that still count
    window: Array  # the latest costs; a running sum would never recover from a huge one
    running: Array
    # The sums of the last few rows, which are in neither `sums` nor `rings` yet.
    pending: Array = Field(default_factory=lambda: np.zeros(_SUMS))
    rings: Array = Field(default_factory=lambda: np.zeros((len(_BLOCK_ROWS) * _BLOCKS, _SUMS)))
    classes: Array | None = None  # of more than two: their ids, and the weight that each has had

    @classmethod
    def empty(cls, window: int) -> Self:
        return cls(sums=np.zeros((2, _SUMS)), window=np.zeros(window), running=np.zeros(6))

    def add(self, loss: Loss, rows: Rows) -> Floats:
        """Take in some rows, and return the points of the cost curve that they complete."""
        if loss.traits.has_many_classes:
            rows = rows._replace(target=self._baseline(rows))
        curve = np.empty(len(rows.costs) // CURVE_ROWS + 1)
        return curve[: self.adder(loss, rows, curve, partial)()]

    def _baseline(self, rows: Rows) -> Floats:
        """Its scores, which among many classes take the place of the targets."""
        known, scores = (
            np.empty((2, 0)) if self.classes is None else self.classes,
            np.empty(len(rows.target)),
        )
        if len(new := np.unique(rows.target[~np.isin(rows.target, known[0])] + 0.0)):
            known = self.classes = np.insert(known, known[0].searchsorted(new), [new, 0 * new], 1)
        _score_by_shares(known, self.running[_ROWS], rows.target, rows.weight, scores)
        return scores

    def expect_more_classes(self, two: Floats) -> None:
        """Than the negative and the positive one, which have these ids."""
        weights = self.running[_TARGET_WEIGHT] * np.array([1 - self.target_mean, self.target_mean])
        self.classes = np.array([two, weights])[:, two.argsort()].copy()

    def adder(self, loss: Loss, rows: Rows, curve: Floats, bind: Bind) -> Callable[[], int]:
        own = self.pending, self.sums, self.rings, self.window, self.running
        given = rows.scores, rows.costs, rows.target, rows.weight, curve
        return bind(_add_rows, *own, loss.values, given)

    def end_epoch(self, replaces: bool) -> Floats:
        """Close the open epoch, and return its sums."""
        _flush(self.pending, self.sums, self.rings, int(self.running[_ROWS]), _SUMS)
        sums: Floats = self.sums[0].copy()
        self.sums[1] = sums if replaces else self.sums[1] + sums
        self.sums[0] = 0
        return sums

    def stand_for(self, sums: Floats, latest: Floats) -> None:
        """Take the place of several partitions, which have these sums together."""
        self.sums[:], self.pending[:], self.rings[:] = 0.0, 0.0, 0.0
        self.sums[1] = sums
        newest = int(self.running[_ROWS]) // _BLOCK_ROWS[-1]
        self.rings[len(self.rings) - _BLOCKS + (newest - 1) % _BLOCKS] = latest

    def of_open_epoch(self) -> Floats:
        sums: Floats = self.sums[0] + self.pending
        return sums

    def of_all(self) -> Floats:
        sums: Floats = self.of_open_epoch() + self.sums[1]
        return sums

    def of_latest(self, rows: float) -> Floats:
        """The sums of about so many of the latest rows, scaled to stand for just so many."""
        newest = self.running[_ROWS] // np.array(_BLOCK_ROWS)[:, None] - np.arange(_BLOCKS)
        places = newest.astype(int) % _BLOCKS + np.arange(0, len(self.rings), _BLOCKS)[:, None]
        spans = self.rings[places, ROWS].cumsum(axis=1) + self.pending[ROWS]
        if not (rows and spans.any()):
            return np.zeros(_SUMS)
        ring, last = divmod(np.minimum(spans / rows, rows / spans.clip(1)).argmax(), _BLOCKS)
        sums: Floats = self.rings[places[ring, : last + 1]].sum(axis=0) + self.pending
        scale = min(rows / sums[ROWS], 2.0)  # a few rows can't stand for many
        sums[LEADS] *= scale
        return sums * scale

    def recent_costs(self, most: int | None = None) -> Floats:
        rows = int(self.running[_ROWS])
        if most is None or most >= min(rows, len(self.window)):
            return self.window[:rows]
        return self.window.take(range(rows - most, rows), mode="wrap")

    @property
    def target_deviation(self) -> float:
        """Or the target's size, where it does not vary."""
        weight, mean, squares = self.running[_TARGET_WEIGHT:_TARGET_QUANTILE].tolist()
        return float((math.sqrt(squares / weight) if weight else 0) or abs(mean) or 1.0)

    @property
    def mean_weight(self) -> float:
        return self.running.item(_TARGET_WEIGHT) / (self.running.item(_ROWS) or 1.0) or 1.0

    @property
    def target_mean(self) -> float:
        return self.running.item(_TARGET_MEAN)


def judged_losses(loss: Loss, sums: Floats) -> tuple[float, float]:
    """The model's summed loss and the baseline's. Huber's are absolute errors."""
    if has_rate(loss.values) or loss.kind == _QUANTILE:
        return sums.item(OWN_MODEL), sums.item(OWN_BASELINE)
    return sums.item(MODEL + (loss.kind == _HUBER)), sums.item(BASELINE + (loss.kind == _HUBER))


@kernel
def _add_rows(
    pending: Floats,
    sums: Floats,
    rings: Floats,
    window: Floats,
    running: Floats,
    loss: Floats,
    given: tuple[Floats, ...],
) -> int:
    scores, costs, target, weight, curve = given
    points, start = _add_costs(window, running, costs, curve), 0
    while start < len(costs):
        part = slice(start, start + _BLOCK_ROWS[0] - int(running[_ROWS]) % _BLOCK_ROWS[0])
        _add_errors(pending, running, loss, scores[part], costs[part], target[part], weight[part])
        start, rows = part.stop, int(running[_ROWS])
        if rows % _BLOCK_ROWS[0] == 0:
            _flush(pending, sums, rings, rows, _SUMS if has_classes(loss[KIND]) else RESIDUALS)
    return points


@inlined
def _add_costs(window: Floats, running: Floats, costs: Floats, curve: Floats) -> int:
    rows, curve_sum = int(running[_ROWS]), running[_CURVE_SUM]
    points, place, in_point = 0, rows % len(window), rows % CURVE_ROWS
    for cost in costs:
        window[place] = cost
        place = place + 1 if place + 1 < len(window) else 0
        curve_sum += cost
        in_point += 1
        if in_point == CURVE_ROWS:
            curve[points] = curve_sum / CURVE_ROWS
            points, in_point, curve_sum = points + 1, 0, 0.0
    running[_CURVE_SUM] = curve_sum
    return points


@inlined
def _add_errors(
    sums: Floats,
    running: Floats,
    loss: Floats,
    scores: Floats,
    costs: Floats,
    target: Floats,
    weight: Floats,
) -> None:
    # In local variables, since a sum that is kept in an array waits for its own last store.
    total, cost, scored, model, model_second, baseline, baseline_second = sums[:ROWS]
    rows, curve_sum, seen, mean, squares, quantile = running
    kind, tau, leads = loss[KIND], loss[TAU], sums[LEADS]
    for i, score in enumerate(scores):
        y, w = target[i], weight[i]
        total += w
        cost += w * costs[i]
        if seen > 0 and abs(score) < np.inf:  # for the very first row there is nothing to go by
            if has_classes(kind):
                ours, ours_second = _add_class(sums, score, y, w), 1.0 * ((score > 0) == (y > 0))
                chance = (mean * rows + 0.5) / (rows + 1)
                theirs = -math.log(chance if y > 0 else 1 - chance)
                theirs_second = 1.0 * ((chance > 0.5) == (y > 0))
            elif has_many_classes(kind):
                ours, ours_second, theirs, theirs_second = (
                    abs(score),
                    1.0 * (score >= 0),
                    abs(y),
                    1.0 * (y >= 0),
                )
            else:
                predicted = mean_of(kind, score)
                ours_second, theirs_second = abs(predicted - y), abs(mean - y)
                ours, theirs = ours_second * ours_second, theirs_second * theirs_second
            scored, model, baseline = scored + w, model + w * ours, baseline + w * theirs
            model_second += w * ours_second
            baseline_second += w * theirs_second
            if kind == _HUBER:
                ours, theirs = ours_second, theirs_second
            elif kind == _QUANTILE:
                ours, theirs = _pinball(tau, score, y), _pinball(tau, quantile, y)
                _add_own(sums, w, ours, y <= score, theirs, y <= quantile)
            elif has_rate(loss):
                rate, log_y = max(mean, 0.5 / (rows + 1)), math.log(y) if y > 0 else 0.0
                ours = 2 * (y * (log_y - score) + predicted - y)
                theirs = 2 * (y * (log_y - math.log(rate)) + rate - y)
                _add_own(sums, w, ours, y <= predicted, theirs, y <= rate)
            leads += (w * (theirs - ours)) ** 2
        rows, seen, apart = rows + 1, seen + w, y - mean
        mean += apart * (w / seen)
        squares += max(w * apart * (y - mean), 0.0)  # a huge weight can round the mean past `y`
        if has_classes(kind):
            sums[POSITIVES] += y
        elif kind == _QUANTILE:  # Robbins and Monro's steps, of a standard error of the mean
            step = w / seen * math.sqrt(squares / seen * rows)
            quantile = quantile + step * (tau - (y <= quantile)) if rows > 1 else y
    for k, value in enumerate(
        (total, cost, scored, model, model_second, baseline, baseline_second)
    ):
        sums[k] = value
    for k, value in enumerate((rows, curve_sum, seen, mean, squares, quantile)):
        running[k] = value
    sums[ROWS], sums[LEADS] = sums[ROWS] + len(scores), leads


@kernel
def _score_by_shares(
    known: Floats, rows: float, target: Floats, weight: Floats, out: Floats
) -> None:
    """Each class so far gets half a row more than it has had, and so does one that is to come."""
    ids, weights = known[0], known[1]
    for i, y in enumerate(target):
        own, total, classes = place_of(ids, y), 0.0, 1
        for had in weights:
            total, classes = total + had, classes + (had > 0)
        chance = (weights[own] / (total or 1.0) * (rows + i) + 0.5) / (rows + i + classes / 2)
        out[i] = signed(-math.log(chance), weights, own)
        weights[own] += weight[i]


@inlined
def _add_class(sums: Floats, logit: float, y: float, weight: float) -> float:
    """Put a row in the histograms. Returns its log loss."""
    place = min(int((1 + logit / (abs(logit) + _FINE_LOGITS)) * (_BINS // 2)), _BINS - 1)
    odds = math.exp(-abs(logit))  # of the less likely class
    sums[RESIDUALS + place // _COARSE] += weight * ((1.0 if logit > 0 else odds) / (1 + odds) - y)
    sums[CLASSES + _BINS * (y > 0) + place] += weight
    return max(-logit if y > 0 else logit, 0.0) + math.log(1 + odds)


@inlined
def _pinball(tau: float, predicted: float, y: float) -> float:
    return max(tau * (y - predicted), (1 - tau) * (predicted - y))


@inlined
def _add_own(
    sums: Floats, weight: float, ours: float, we_cover: bool, theirs: float, they_cover: bool
) -> None:
    for k, value in enumerate((1.0, ours, 1.0 * we_cover, theirs, 1.0 * they_cover)):
        sums[OWN_SCORED + k] += weight * value


@kernel
def _flush(pending: Floats, sums: Floats, rings: Floats, rows: int, width: int) -> None:
    """Move the first `width` pending sums on, after so many rows in all."""
    for ring, size in enumerate(_BLOCK_ROWS):
        block = rings[ring * _BLOCKS + (rows - 1) // size % _BLOCKS]
        oldest = rings[ring * _BLOCKS + rows // size % _BLOCKS]
        for k in range(width):
            block[k] += pending[k]
        for k in range(width if rows % size == 0 else 0):
            oldest[k] = 0.0
    for k in range(width):
        sums[0, k] += pending[k]
        pending[k] = 0.0
