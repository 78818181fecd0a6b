"""Notices when the world changes, and covers for the model while it does.

Beside the model run two cheap corrections to it, one quick and one slow, that never stop
forgetting. In a steady world they only add noise. When one of them has been cheaper than the
model for a while it is served on top of it; when the slow one has been so beyond doubt, that is a
change, and the model is told to forget.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from streamsgd.compiled import Floats, inlined
from streamsgd.learning.examples import ScaledRow, add_scaled, dot, squared_length
from streamsgd.learning.losses import KIND, evaluate, has_classes, has_rate
from streamsgd.learning.merging import Move
from streamsgd.learning.state import Array, State

QUICK_LEAD, SLOW_LEAD, SLOPES, CURVATURE, AGE, CHANGES = range(6)

# The share of a row's error that a correction takes up. The quick one takes more into its
# intercept, since errors that follow one another are mostly a shift of level.
_RATES, _LEVEL_RATES = (0.3, 0.03), (0.15, 0.0)
# A lead is the log-likelihood that a correction has gained on the model since it last trailed.
_SERVING_LEADS = (8.0, 20.0)
_CHANGE_LEAD = 40.0
_LARGEST_GAIN = 4.0  # of one row, so that outliers alone are no change
_MEMORY = 0.01
SLOWEST_TERMS = 95  # a model of more terms is given no more rows to settle
Tracked = tuple[Floats, Floats]  # a tracker's corrections and status, as kernels take them


class Tracker(State):
    corrections: Array  # the quick and the slow one, in slots
    status: Array

    @classmethod
    def empty(cls, size: int = 1) -> Self:
        return cls(corrections=np.zeros((2, size)), status=np.zeros(6))

    @classmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        """Each correction counts by its partition's lead: by nothing, where the world is steady."""
        status = np.mean([part.status for part, _ in parts], axis=0)
        status[CHANGES] = sum(part.changes for part, _ in parts)
        corrections = cls.empty(parts[0][1].target.layout.size).corrections
        for part, move in parts:
            for k in (QUICK_LEAD, SLOW_LEAD):
                if part.status[k] > 0:
                    share = part.status[k] / (status[k] * len(parts))
                    corrections[k] += move.theta(part.corrections[k]) * share
        return cls(corrections=corrections, status=status)

    @property
    def changes(self) -> int:
        return int(self.status[CHANGES])

    @property
    def rows_since_change(self) -> int:
        return int(self.status[AGE])

    def served(self) -> Floats | None:
        """The correction that is clearly better than the model alone, if any."""
        status = self.status
        for k in (QUICK_LEAD, SLOW_LEAD):
            if status.item(k) > _SERVING_LEADS[k]:
                return np.asarray(self.corrections[k])
        return None

    def corrected(self, theta: Floats) -> Floats:
        correction = self.served()
        return theta if correction is None else theta + correction


NO_TRACKER = Tracker.empty()  # for kernels that are told to leave it alone


@inlined
def track(
    tracked: Tracked, loss: Floats, x: ScaledRow, score: float, target: float, terms: int
) -> tuple[float, bool]:
    """The score that was served for this row, and whether the world has now changed."""
    corrections, status = tracked
    cost, slope, curvature = evaluate(loss, score, target)
    status[AGE] += 1
    settling = 50 + 10 * min(terms, SLOWEST_TERMS)
    memory = _MEMORY if status[AGE] > settling or status[CHANGES] else 0.1
    # The noise is floored at rounding, or data without noise would seem to change.
    noise = status[SLOPES] / status[CURVATURE] + 1e-18 * curvature * score * score
    status[SLOPES] += memory * (slope * slope - status[SLOPES])
    status[CURVATURE] += memory * (curvature - status[CURVATURE])
    if memory > _MEMORY or not noise > 0:
        return score, False

    gain = -1 / max(status[CURVATURE], 0.1 if has_classes(loss[KIND]) else 0.0)
    noise = 1.0 if has_classes(loss[KIND]) else max(noise, 1.0 * has_rate(loss))
    served, per_noise, per_length = score, 1 / noise, 1 / squared_length(x)
    for k in range(SLOW_LEAD, QUICK_LEAD - 1, -1):
        corrected = score + dot(corrections[k], x)
        served = corrected if status[k] > _SERVING_LEADS[k] else served
        own_cost, own_slope, _ = evaluate(loss, corrected, target)
        lead = status[k] + _clipped((cost - own_cost) * per_noise, _LARGEST_GAIN)
        status[k] = min(max(lead, 0.0), _CHANGE_LEAD)
        step = _clipped(gain * own_slope, 3.0 if has_rate(loss) else np.inf)
        add_scaled(corrections[k], step * (_RATES[k] * per_length), x)
        corrections[k, 0] += step * _LEVEL_RATES[k]

    changed = status[SLOW_LEAD] >= _CHANGE_LEAD and status[AGE] > settling
    if changed:
        corrections[:] = 0.0
        status[QUICK_LEAD] = status[SLOW_LEAD] = status[AGE] = 0.0
        status[CHANGES] += 1
    return served, changed


@inlined
def is_change_near(status: Floats, rows: int) -> bool:
    """Whether one of the next so many rows could show a change."""
    return bool(status[SLOW_LEAD] + rows * _LARGEST_GAIN >= _CHANGE_LEAD)


@inlined
def _clipped(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
