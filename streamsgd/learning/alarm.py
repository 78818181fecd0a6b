"""Signs that the data may have changed. An alarm only starts a trial, so a false one is cheap.

There are three, and none assumes anything of the noise or that the model is the true one:

- Page's CUSUM on rows that cost far more than is usual, which notices a sharp change in a few rows.
- A score test, at three time scales: the loss's gradient has mean zero for as long as the rows are
  like those that were learned. It notices slow and mild changes.
- A column whose steps are all tiny beside its deviation: its unit has shrunk, or a few values have
  drowned the rest. Then it is too faint to show in the gradient, and would never be learned.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
from pydantic import Field

from streamsgd.compiled import Bind, Floats, Ints, inlined, kernel, routine
from streamsgd.learning.absurd import (
    DEVIATION,
    MEAN,
    ORDINARY_FOR_ONE,
    RUN,
    TARGET,
    is_out_of_range,
    value_at,
)
from streamsgd.learning.examples import ABSENT, Examples
from streamsgd.learning.frozen import Frozen
from streamsgd.learning.losses import evaluate, has_rate
from streamsgd.learning.scoring import LIMIT
from streamsgd.learning.state import Array, State


class Cause(IntEnum):
    NONE, GRADUAL, SUDDEN, ABSURD_VALUES = range(4)


# The status. DUE counts down the rows until the next review, and CAUSE says why that came early.
_ROWS, _DUE, _CAUSE, _CAUTION = range(4)
# All else is since the model last changed. Two CUSUMs; and the scored rows, with their sums.
_SURPRISE, _ABSURDITY, _SCORED, _SLOPES, _CURVATURE = range(4, 9)
# The open tick's largest cost and its sum of scores; and what is usual of those.
_DEAREST, _SCORES, _USUAL_COST, _USUAL_SCORE = range(9, 13)
# The place of the last absurd value, that value, and the last ordinary one there.
_SUSPECT, _ABSURD_VALUE, _ORDINARY_VALUE = 13, 14, 15
# Whether a rate has been cut off in this block; and the ticks since the fit may have been dragged.
_IS_CUT_OFF, _DRAGGED_TICKS = 16, 17
# The last target, and how many runs of equal ones have begun since they were last taken.
_LAST_TARGET, _RUNS = 18, 19
# The targets: how many, their mean as of the last review, and sums of the distances from that.
_TARGETS, _MEAN, _SUM, _SQUARES, _PEAK = range(20, 25)

_TICK = 64  # rows between score tests
_MAXIMA = 7  # the median of so many ticks' largest costs is exceeded by about 1% of the rows
# Log-likelihood ratios, for half the rows being that dear: of an ordinary row, of a dear one, and
# of one that is a hundred times dearer still.
_ORDINARY, _DEAR, _FAR_DEARER = -0.7, 3.9, 8.0
_SURPRISING = 24.0
_DECAYS = tuple(0.5 ** (_TICK / half_life) for half_life in (128, 1024, 8192))
_SIGNIFICANT = 18.0  # a squared z, beyond what the number of directions explains
_FIRST_ROWS = 1000  # say too little of the gradient's variance
_GLANCE, _TINY_STEP, _TINY_STEPS = 8, 1 / 30, 48  # rows between looks; of a deviation; in a row
_MORE_CAUTION = 1.5
_BUCKETS = 16  # that the categories and sparse numbers share
# The rows of `gradients`: a sum and a sum of squares for the open tick and for each time scale,
# the sum since the fit may have been dragged, and the sum of squares of all ticks.
_OPEN, _SCALES, _PULL = 0, 2, 2 + 2 * len(_DECAYS)
_LIFETIME = _PULL + 1


class Alarm(State):
    status: Array = Field(default_factory=lambda: np.zeros(_PEAK + 1))
    maxima: Array = Field(default_factory=lambda: np.zeros(_MAXIMA))
    # By the intercept, the score itself, each dense number and each bucket.
    gradients: Array = Field(default_factory=lambda: np.zeros((_LIFETIME + 1, 0)))
    steps: Array = Field(default_factory=lambda: np.zeros((2, 0)))  # last values, and tiny steps

    @property
    def rows(self) -> float:
        return self.status.item(_ROWS)

    @property
    def rows_since_restart(self) -> float:
        return self.status.item(_TARGETS)

    @property
    def due(self) -> int:
        return int(self.status.item(_DUE))

    @property
    def is_calm(self) -> bool:
        return not self.status.item(_SURPRISE)

    @property
    def noise(self) -> float:
        """What turns a cost into a log-likelihood, in the long run."""
        return self.status.item(_SLOPES) / (self.status.item(_CURVATURE) or 1.0)

    def restart(self, dense: int) -> None:
        """For another model, whose errors will be of another size."""
        self.status[_SURPRISE:], self.status[_CAUTION] = 0.0, 1.0
        self.gradients = np.zeros((_LIFETIME + 1, 2 + dense + _BUCKETS))
        self.steps = np.zeros((2, 1 + dense))
        self.maxima[:] = self.status[_USUAL_COST] = self.status[_DRAGGED_TICKS] = np.inf

    def forget_errors(self) -> None:
        self.gradients[:] = self.status[_SCORED:_USUAL_COST] = 0.0

    def allow_for_drag(self, is_young: bool) -> None:
        """Under an exponential link one far row can drag the fit, and outweigh thousands.

        The rows after it cost more and keep pulling back, though nothing has changed. It shows as
        a rate that is cut off, or not at all while the model is young. So what is usual is then
        measured anew.
        """
        if is_young or self.status[_IS_CUT_OFF]:
            self.gradients[:_LIFETIME] = self.status[_IS_CUT_OFF:_LAST_TARGET] = 0.0
            self.maxima[:] = self.status[_USUAL_COST] = np.inf

    def was_false(self) -> None:
        """Some streams are always like this, and trials cost time. So the next one takes more."""
        self.status[_CAUTION] *= _MORE_CAUTION

    def take_cause(self) -> Cause:
        """Why it was raised, if it was. The same signs will not raise it again."""
        cause, self.status[_CAUSE] = Cause(int(self.status[_CAUSE])), Cause.NONE
        if cause:
            self.gradients[:_PULL] = 0.0
        if cause > Cause.GRADUAL:
            self.maxima[:] = self.status[_USUAL_COST] = np.inf
            self.status[_SURPRISE] = 0.0
        return cause

    def blames_target(self, cause: Cause, limits: Floats) -> bool:
        """Whether it was raised by targets that are out of their range."""
        if cause == Cause.ABSURD_VALUES:
            return self.status.item(_SUSPECT) == TARGET
        return cause == Cause.SUDDEN and is_out_of_range(self.status.item(_LAST_TARGET), limits)

    def take_absurd(self) -> tuple[int, float] | None:
        """The place and the value of the last absurd one since this was asked."""
        value, self.status[_ABSURD_VALUE] = self.status.item(_ABSURD_VALUE), 0.0
        return (int(self.status[_SUSPECT]), value) if value else None

    def take_runs(self) -> float:
        runs, self.status[_RUNS] = self.status.item(_RUNS), 0.0
        return runs

    @property
    def target(self) -> tuple[float, float, float, float]:
        """Its count, mean, squared deviations and largest deviation."""
        count, mean, sums, squares, peak = self.status[_TARGETS:].tolist()
        move = sums / (count or 1.0)
        return count, mean + move, squares - sums * move, peak

    def begin_block(self, rows: int) -> None:
        _, mean, squares, _ = self.target
        self.status[_DUE], self.status[_MEAN:_PEAK] = rows, (mean, 0.0, squares)

    def listener(
        self,
        frozen: Frozen,
        limits: Floats,
        examples: Examples,
        found: tuple[Ints, Ints, Floats],
        bind: Bind,
    ) -> Callable[[], int]:
        """What takes in rows until a review is due, and tells how many.

        `found` has the places of the codes, and each row's absurd place and score.
        """
        own = self.status, self.maxima, self.gradients, self.steps
        rows = examples.arrays, examples.target, examples.weight
        return bind(_listen, own, (frozen.loss, frozen.table.item(LIMIT), limits), rows, found)


@kernel
def _listen(own: tuple[Floats, ...], model: Any, rows: Any, found: Any) -> int:
    loss, highest_score, limits = model
    means = limits[MEAN]
    (status, maxima, gradients, steps), (places, culprits, scores) = own, found
    given, target, weight = rows
    numbers, bounds, codes, values = given
    sums, squares, first_bucket = gradients[_OPEN], gradients[_OPEN + 1], 2 + numbers.shape[1]
    dense_sums, dense_squares, dense_means = sums[2:], squares[2:], means[1:]
    for i in range(len(target)):
        if status[_DUE] <= 0:
            return i
        if culprits[i] != ABSENT:
            status[_ABSURDITY] = min(status[_ABSURDITY] + 1, RUN)
            status[_SUSPECT] = culprits[i]
            status[_ABSURD_VALUE] = value_at(given, target, places, i, culprits[i])
            _raise_if(status[_ABSURDITY] >= RUN, status, Cause.ABSURD_VALUES.value)
            continue
        status[_ROWS] += 1
        status[_DUE] -= 1
        if status[_ABSURDITY]:
            _note_ordinary(status, value_at(given, target, places, i, int(status[_SUSPECT])))
        score, y, w = scores[i], target[i], weight[i]  # or each store would reload them
        _note_target(status, y)
        if score != score:
            continue
        cost, slope, curvature = evaluate(loss, score, y)
        slope *= w
        if status[_SCORED] == 0:
            status[_USUAL_SCORE] = score
        status[_SCORED] += 1
        status[_SLOPES] += slope * slope
        status[_CURVATURE] += curvature * w
        status[_SCORES] += score
        _note_cost(status, cost)
        if has_rate(loss) and score >= highest_score:
            status[_IS_CUT_OFF] = True
        _add(sums, squares, 0, slope)
        _add(sums, squares, 1, slope * (score - status[_USUAL_SCORE]))
        for j in range(numbers.shape[1]):
            value = numbers[i, j]
            apart = value - dense_means[j] if value == value else 0.0
            _add(dense_sums, dense_squares, j, slope * apart)
        for k in range(bounds[i], bounds[i + 1]):
            place = places[codes[k]]
            value = values[k] - means[place] if place < len(means) else 1.0
            _add(sums, squares, first_bucket + place % _BUCKETS, slope * value)
        if int(status[_SCORED]) % _GLANCE == 0:
            for place in range(steps.shape[1]):
                value = numbers[i, place - 1] if place else target[i]
                _note_step(status, steps[:, place], value, limits[DEVIATION, place])
            if int(status[_SCORED]) % _TICK == 0:
                _end_tick(status, maxima, gradients)
    return len(target)


@inlined
def _add(sums: Floats, squares: Floats, direction: int, gradient: float) -> None:
    sums[np.uint64(direction)] += gradient
    squares[np.uint64(direction)] += gradient * gradient


@inlined
def _raise_if(is_raised: bool, status: Floats, cause: int) -> None:
    if is_raised:
        status[_DUE], status[_CAUSE] = 0.0, max(status[_CAUSE], cause)


@inlined
def _note_ordinary(status: Floats, value: float) -> None:
    """Only a value that differs from the last speaks for the old scale: zeros fit any."""
    if value == value and value != status[_ORDINARY_VALUE]:
        status[_ABSURDITY] = max(status[_ABSURDITY] - 1 / ORDINARY_FOR_ONE, 0.0)
        status[_ORDINARY_VALUE] = value + 0.0


@inlined
def _note_target(status: Floats, target: float) -> None:
    if status[_TARGETS] == 0:
        status[_MEAN] = target + 0.0
    apart = target - status[_MEAN]
    status[_RUNS] += target != status[_LAST_TARGET]
    status[_LAST_TARGET] = target + 0.0
    status[_TARGETS] += 1
    status[_SUM] += apart
    status[_SQUARES] += apart * apart
    status[_PEAK] = max(status[_PEAK], abs(apart))


@inlined
def _note_cost(status: Floats, cost: float) -> None:
    status[_DEAREST] = max(status[_DEAREST], cost)
    if cost > status[_USUAL_COST]:
        status[_SURPRISE] += _FAR_DEARER if cost > 100 * status[_USUAL_COST] else _DEAR
        _raise_if(status[_SURPRISE] >= _SURPRISING * status[_CAUTION], status, Cause.SUDDEN.value)
    elif status[_SURPRISE] > 0:
        status[_SURPRISE] = max(status[_SURPRISE] + _ORDINARY, 0.0)


@inlined
def _note_step(status: Floats, own: Floats, value: float, deviation: float) -> None:
    """A column that always moves slowly, such as a clock, raises the alarm only once."""
    step = abs(value - own[0])
    if step > 0:
        own[0], own[1] = value + 0.0, own[1] + 1 if step < _TINY_STEP * deviation else 0.0
        _raise_if(own[1] == _TINY_STEPS, status, Cause.SUDDEN.value)


@routine
def _end_tick(status: Floats, maxima: Floats, gradients: Floats) -> None:
    ticks = status[_SCORED] / _TICK
    maxima[int(ticks) % _MAXIMA] = status[_DEAREST]
    status[_USUAL_COST] = _median(maxima)
    status[_USUAL_SCORE] = status[_SCORES] / _TICK
    status[_DEAREST] = status[_SCORES] = 0.0
    sums, squares, lifetime = gradients[_OPEN], gradients[_OPEN + 1], gradients[_LIFETIME]
    limit = (_SIGNIFICANT + 2 * math.log(len(sums))) * status[_CAUTION]
    status[_DRAGGED_TICKS] += 1
    pull, significant = gradients[_PULL], 0
    for j in range(len(sums)):
        lifetime[j] += squares[j]
        pull[j] += sums[j]
    for scale, decay in enumerate(_DECAYS):
        total, variance = gradients[_SCALES + 2 * scale], gradients[_SCALES + 2 * scale + 1]
        # Where a few large errors balance many small ones, most windows have none of them and
        # far too small a variance. So it is at least the long run's.
        share = 1 / (ticks * max(1 - decay * decay, 1 / ticks))
        pull_share = 1 / max(status[_DRAGGED_TICKS] * (1 - decay), 1.0)
        for j in range(len(sums) * (status[_ROWS] > _FIRST_ROWS)):
            total[j] = decay * total[j] + sums[j]
            variance[j] = decay * decay * variance[j] + squares[j]
            usual = pull_share * pull[j]
            news = max(total[j] - max(usual, 0.0), min(usual, 0.0) - total[j], 0.0)
            significant += news * news > limit * max(variance[j], share * lifetime[j])
    for j in range(len(sums)):
        sums[j] = squares[j] = 0.0
    _raise_if(significant > 0, status, Cause.GRADUAL.value)


@inlined
def _median(values: Floats) -> float:
    median = np.inf
    for value in values:
        not_above = 0
        for other in values:
            not_above += other <= value
        median = min(median, value if 2 * not_above > len(values) else np.inf)
    return median
