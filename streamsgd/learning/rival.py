"""A learner that is not served, and how its predictions compare with those that are."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field

from streamsgd.compiled import Bind, Floats, Step, kernel
from streamsgd.learning.examples import Examples
from streamsgd.learning.frozen import Frozen
from streamsgd.learning.learner import Learner
from streamsgd.learning.losses import evaluate
from streamsgd.learning.state import Array, State

# A tally, since the rival last trailed. GAIN is the cost that it would have saved, and LATEST that
# since the last review. SQUARES is of the gains of runs of equal targets, but for the open RUN.
# SPREAD is their sum as of the last review.
_ROWS, _GAIN, _LATEST, _SQUARES, _RUN, _SPREAD, _TARGET, _SLOPES, _CURVATURE = range(9)
_PROMISING, _BEYOND_DOUBT = 1.05, 3.0  # standard errors
_LOG_LIKELIHOOD = 8.0
_NEGLIGIBLE = 1e-4
_HEAVIEST_TAIL = 1000.0  # times quieter still, and the usual noise was a fault of the model's
_ROUNDING = 1e-18  # of a squared score: the least noise, or data without any would seem to change


class Rival(State):
    learner: Learner
    frozen: Frozen | None = None
    longest_run: float = math.inf  # of rows that count as one
    tally: Array = Field(default_factory=lambda: np.zeros(_CURVATURE + 1))

    @classmethod
    def pooled(cls, rivals: Sequence[Self]) -> Self:
        """One with the tallies of all."""
        tallies = np.array([rival.tally for rival in rivals])
        tally = tallies.sum(axis=0)
        tally[_SQUARES], tally[_RUN] = tally[_SQUARES] + np.square(tallies[:, _RUN]).sum(), 0.0
        return cls(learner=rivals[0].learner, tally=tally)

    @property
    def lead_rows(self) -> float:
        """For how many rows it has been ahead."""
        return self.tally.item(_ROWS) if self.tally[_GAIN] > 0 else 0.0

    @property
    def latest_gain(self) -> float:
        return self.tally.item(_LATEST)

    @property
    def noise(self) -> float:
        return self.tally.item(_SLOPES) / (self.tally.item(_CURVATURE) or 1.0)

    @property
    def is_promising(self) -> bool:
        return self._is_ahead_by(_PROMISING)

    def wins(self, usual_noise: float, is_favoured: bool = False) -> bool:
        """Whether its gain is large beside the noise, and beyond doubt unless it is favoured.

        Under a heavy tail most stretches are far quieter than the `usual_noise` of the long run.
        """
        noise = min(max(self.noise, usual_noise), _HEAVIEST_TAIL * self.noise)
        is_large = self.tally.item(_GAIN) > _LOG_LIKELIHOOD * noise
        return is_large and self._is_ahead_by(_PROMISING if is_favoured else _BEYOND_DOUBT)

    def _is_ahead_by(self, standard_errors: float) -> bool:
        """A run of equal targets counts as one observation, so one run is one standard error.

        Labels are often confirmed in batches, and neither a batch of positives nor the wait for
        the next one says that anything has changed.
        """
        return self.tally.item(_GAIN) > standard_errors * math.sqrt(self._spread)

    @property
    def _spread(self) -> float:
        run = self.tally.item(_RUN)
        return self.tally.item(_SQUARES) + run * run

    def begin_block(self) -> None:
        """As in a CUSUM, a rival that trails starts again.

        So does one whose first few gains were so large that no later ones could add certainty.
        """
        is_drowned = 0 <= self._spread - self.tally[_SPREAD] < _NEGLIGIBLE * self.tally[_SPREAD]
        if is_drowned or not self.lead_rows:
            self.tally[:] = 0.0
        self.tally[_LATEST], self.tally[_SPREAD] = 0.0, self._spread

    def comparers(self, examples: Examples, served: Floats, bind: Bind) -> list[Step]:
        """What scores the rows, and tallies that against the scores that were served."""
        assert self.frozen
        scores, score = self.frozen.scorer(examples, self.frozen.places(examples), bind)
        rows = served, scores, examples.target, examples.weight
        return [score, bind(_compare, self.tally, self.longest_run, self.frozen.loss, rows)]


@kernel
def _compare(tally: Floats, longest_run: float, loss: Floats, rows: Any) -> None:
    served, own, target, weight = rows
    for i, y in enumerate(target):
        cost, slope, curvature = evaluate(loss, own[i], y)
        gain = weight[i] * (evaluate(loss, served[i], y)[0] - cost)
        if gain != gain:
            continue
        if y != tally[_TARGET] or tally[_ROWS] % longest_run == 0:
            tally[_SQUARES] += tally[_RUN] * tally[_RUN]
            tally[_RUN], tally[_TARGET] = 0.0, y + 0.0
        tally[_ROWS] += 1
        tally[_GAIN] += gain
        tally[_LATEST] += gain
        tally[_RUN] += gain
        tally[_SLOPES] += weight[i] ** 2 * (slope * slope + _ROUNDING * (curvature * own[i]) ** 2)
        tally[_CURVATURE] += weight[i] * curvature
