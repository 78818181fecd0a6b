"""How well each row was predicted before it was learned, beside always predicting the mean."""

import math
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

from streamsgd.compiled import Bind, Floats, kernel
from streamsgd.learning.examples import Rows
from streamsgd.learning.losses import has_classes, mean_of
from streamsgd.learning.state import Array, State

CURVE_ROWS = 100  # costs averaged into one point of the cost curve

# Weighted sums. The model's errors start at MODEL and the baseline's at BASELINE.
WEIGHT, COST, SCORED, MODEL, BASELINE = 0, 1, 2, 3, 5
_SUMS = 7
_ROWS, _CURVE_SUM, _TARGET_WEIGHT, _TARGET_MEAN, _TARGET_SQUARES = range(5)


class Scores(State):
    sums: Array  # two rows: of the open epoch, and of the finished ones that still count
    window: Array  # the latest costs; a running sum would never recover from a huge one
    running: Array

    @classmethod
    def empty(cls, window: int) -> Self:
        return cls(sums=np.zeros((2, _SUMS)), window=np.zeros(window), running=np.zeros(5))

    def add(self, kind: int, rows: Rows) -> Floats:
        """Take in some rows, and return the points of the cost curve that they complete."""
        curve = np.empty(len(rows.costs) // CURVE_ROWS + 1)
        return curve[: self.adder(kind, rows, curve, partial)()]

    def adder(self, kind: int, rows: Rows, curve: Floats, bind: Bind) -> Callable[[], int]:
        given = rows.scores, rows.costs, rows.target, rows.weight, curve
        return bind(_add_rows, self.sums, self.window, self.running, kind, given)

    def end_epoch(self, replaces: bool) -> Floats:
        """Close the open epoch, and return its sums."""
        sums: Floats = self.sums[0].copy()
        self.sums[1] = sums if replaces else self.sums[1] + sums
        self.sums[0] = 0
        return sums

    def recent_costs(self) -> Floats:
        return self.window[: int(self.running[_ROWS])]

    @property
    def target_deviation(self) -> float:
        """Or the target's size, where it does not vary."""
        _, _, weight, mean, squares = self.running.tolist()
        return float((math.sqrt(squares / weight) if weight else 0) or abs(mean) or 1.0)

    @property
    def target_mean(self) -> float:
        return self.running.item(_TARGET_MEAN)


def metrics(kind: int, sums: Floats) -> tuple[dict[str, float], dict[str, float]]:
    """The model's scores and the baseline's."""
    if not sums[SCORED]:
        return {}, {}
    means = (sums / sums[SCORED]).tolist()

    def named(first: float, second: float) -> dict[str, float]:
        if has_classes(kind):
            return {"log_loss": first, "accuracy": second}
        explained = 1 - first / means[BASELINE] if means[BASELINE] else 0.0
        return {"rmse": math.sqrt(first), "mae": second, "r2": explained}

    return named(*means[MODEL : MODEL + 2]), named(*means[BASELINE : BASELINE + 2])


@kernel
def _add_rows(
    all_sums: Floats, window: Floats, running: Floats, kind: int, given: tuple[Floats, ...]
) -> int:
    scores, costs, target, weight, curve = given
    # In local variables, since a sum that is kept in an array waits for its own last store.
    total, cost, scored, model, model_second, baseline, baseline_second = all_sums[0]
    rows, curve_sum, seen, mean, squares = running
    points, place, in_point = 0, int(rows) % len(window), int(rows) % CURVE_ROWS
    for i in range(len(costs)):
        y, w = target[i], weight[i]
        total += w
        cost += w * costs[i]
        if seen > 0:  # for the very first row, neither has anything to go by
            scored += w
            if has_classes(kind):
                chance = (mean * seen + 0.5) / (seen + 1)
                model += w * costs[i]
                model_second += w * ((scores[i] > 0) == (y > 0))
                least = 0.5 / (seen + 1)  # after a huge weight, `chance` rounds to 0 or 1
                baseline -= w * math.log(max(chance if y > 0 else 1 - chance, least))
                baseline_second += w * ((chance > 0.5) == (y > 0))
            else:
                error = mean_of(kind, scores[i]) - y
                model += w * error * error
                model_second += w * abs(error)
                baseline += w * (mean - y) * (mean - y)
                baseline_second += w * abs(mean - y)
        seen, apart = seen + w, y - mean
        mean += apart * (w / seen)
        squares += max(w * apart * (y - mean), 0.0)  # a huge weight can round the mean past `y`

        window[place] = costs[i]
        place = place + 1 if place + 1 < len(window) else 0
        curve_sum += costs[i]
        in_point += 1
        if in_point == CURVE_ROWS:
            curve[points] = curve_sum / CURVE_ROWS
            points, in_point, curve_sum = points + 1, 0, 0.0
    sums = total, cost, scored, model, model_second, baseline, baseline_second
    for k, value in enumerate(sums):
        all_sums[0, k] = value
    for k, value in enumerate((rows + len(costs), curve_sum, seen, mean, squares)):
        running[k] = value
    return points
