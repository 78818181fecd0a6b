"""Scores that callers could have had, when labels come long after their rows.

By the time that a row is learned, the model knows labels that came after it. So the row is scored
by a copy that knows only those from before.
"""

from functools import partial

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.learning.examples import Examples
from streamsgd.learning.frozen import MOST_ROWS, Frozen
from streamsgd.learning.learner import Learner
from streamsgd.learning.state import State

_COPIES_A_DELAY, _MOST_COPIES = 4, 8
_FEWEST_ROWS, _ROWS_IN_A_TRIAL, _MOST_ROWS_APART = 8, 256, 8192  # between copies
_GROWTH = 1 / 16


class Hindsight(State):
    copies: list[tuple[int, Frozen]] = []  # each with the time of the latest label that it knows
    known_ms: int = 0  # that time for the learner itself
    due: int = _FEWEST_ROWS  # the rows before which no copy is made

    def score(
        self,
        learner: Learner,
        examples: Examples,
        times_ms: Ints,
        known_ms: Ints,
        is_restless: bool,
    ) -> Floats:
        """For the first examples, which are then to be learned. NaN where there was no model."""
        times_ms, known_ms = times_ms[:MOST_ROWS], known_ms[:MOST_ROWS]
        known = np.maximum.accumulate(np.append(self.known_ms, known_ms))  # before each row
        if self._rows_until_a_copy(times_ms[:1], known) == 0:
            stale = sum(as_of_ms <= times_ms[0] for as_of_ms, _ in self.copies) - 2
            self.copies = [*self.copies[max(stale, 0) :], (self.known_ms, Frozen.of(learner))]
            del self.copies[_MOST_COPIES - 1 : -1]
            most = _ROWS_IN_A_TRIAL if is_restless else _MOST_ROWS_APART
            self.due = int(min(max(learner.rows * _GROWTH, _FEWEST_ROWS), most))
        count = self._rows_until_a_copy(times_ms, known)
        self.known_ms, self.due = known.item(count), max(self.due - count, 0)
        scores = np.full(count, np.nan)
        used = np.searchsorted([as_of_ms for as_of_ms, _ in self.copies], times_ms[:count], "right")
        for k in np.flatnonzero(np.bincount(used)[1:]).tolist():
            rows, (_, frozen) = np.flatnonzero(used == k + 1), self.copies[k]
            part = examples.part(rows[0], rows[-1] + 1)
            found, score = frozen.scorer(part, frozen.places(part), partial)
            score()
            scores[rows] = found[rows - rows[0]]
        return scores

    def _rows_until_a_copy(self, times_ms: Ints, known: Ints) -> int:
        """Copies are a share of the delay apart, so that few of them cover it."""
        last_ms, known = self.copies[-1][0] if self.copies else 0, known[: len(times_ms)]
        is_due = (known - last_ms) * _COPIES_A_DELAY >= known - times_ms
        is_due[: self.due] = False
        return int(is_due.argmax()) if is_due.any() else len(times_ms)
