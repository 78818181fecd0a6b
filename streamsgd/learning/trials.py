"""Which learner is served, when the data may have changed.

An alarm starts a trial, in which the served learner has up to three rivals:

- the challenger, which has learned only the rows since the alarm;
- the fallback, a copy from before a sudden alarm, for when the cause was a short bad stretch;
- the whole, which has learned every row. It exists from the first change on, trial or not.

A rival that clearly predicts later rows better is served from then on, and that is a change.
Until the first, nothing else alters what is served, so a false alarm throws nothing away.

Targets of quite another size are more often a fault of the feed than a change. A model that ran
after them would be as wrong once they end, for as long as its callers lag. So such a trial begins
with a quarantine, which only the fallback can win.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Flags
from streamsgd.learning.absurd import RUN
from streamsgd.learning.alarm import Alarm, Cause
from streamsgd.learning.frozen import Frozen
from streamsgd.learning.learner import Learner
from streamsgd.learning.rival import Rival
from streamsgd.learning.state import State

_TRIAL_ROWS, _TRIAL_ROWS_A_TERM = 2048, 4
_OVERTIME = 4  # trials, for as long as a rival is ahead
_NEWS_ROWS = 64  # into a trial, from which a sudden alarm starts it anew
_LONGEST_RUN_OF_THE_WHOLE = 16  # so that a lull in the labels can bring it back
_MOST_PATIENCE = 500  # rows, so that a real change is still followed within a thousand
_QUARANTINE_ROWS = 800  # likewise
_FADING_RUNS = 8  # of equal targets between two halvings, which no batch of labels gives
_FADED_ROWS_A_TERM = 60


class News(NamedTuple):
    """What a review knows of the latest rows."""

    cause: Cause
    is_out_of_range: bool  # whether the targets that raised the alarm are
    absent: Flags  # the dense numbers that the next row lacks


class Trials(State):
    """Its times are counts of the rows so far."""

    challenger: Rival | None = None
    fallback: Rival | None = None
    whole: Rival | None = None
    cause: Cause = Cause.NONE  # the gravest of the trial that is under way
    began_at: float = 0.0
    is_in_quarantine: bool = False
    noise: float = 0.0  # in the long run, before that trial
    left_whole_at: float = 0.0
    fadings: int = 0  # since alarms began to keep coming
    returned_at: float = 0.0  # to the whole
    has_amended: bool = False  # whether the last winner only bettered the whole, just after its win
    swings: int = 0  # the changes that the whole has undone
    patience: float = 0.0  # twice the length of the last of those, and at least twice what it was

    @property
    def rivals(self) -> list[Rival]:
        fallback = self.fallback if self.cause > Cause.GRADUAL else None
        return [rival for rival in (self.whole, fallback, self.challenger) if rival]

    @property
    def learners(self) -> list[Learner]:
        """Those of the rivals that go on learning."""
        return [rival.learner for rival in (self.whole, self.challenger) if rival]

    @property
    def trial_rows(self) -> float:
        """With the absurd ones that raised the alarm."""
        learned = self.challenger.learner.scaler.evidence_rows if self.challenger else 0.0
        return learned + RUN * (self.cause == Cause.ABSURD_VALUES)

    @property
    def stand_in(self) -> Learner | None:
        """The fallback, while only a quarantine keeps the challenger from winning.

        Rows that the served learner can explain, as by a new category, have no such challenger.
        """
        is_held = self.is_in_quarantine and self.challenger and self.challenger.wins(self.noise)
        return self.fallback.learner if is_held and self.fallback else None

    def decide(self, served: Learner, alarm: Alarm, news: News) -> Learner:
        """The learner to serve from now on."""
        cause, rows, patience = news.cause, alarm.rows - self.began_at, self._patience(served)
        if self._is_amending(alarm):
            patience = 0.0
        if cause and self.cause and self.whole and alarm.take_runs() >= _FADING_RUNS:
            _fade(served)
            self.fadings += 1
        if winners := [r for r in self.rivals if r.lead_rows > patience and self._wins(r)]:
            return self._promote(max(winners, key=lambda rival: rival.latest_gain), served, alarm)
        # The signs of a change go on while it is on trial, and only sudden ones mean another.
        if cause and (not self.challenger or (cause > Cause.GRADUAL and rows > _NEWS_ROWS)):
            self.challenger = Rival(learner=served.restarted(news.absent))
            self.is_in_quarantine = news.is_out_of_range
            self.cause, self.began_at = max(self.cause, cause), alarm.rows
        elif self.cause and rows > self._length(served) + patience:
            if self.challenger:
                alarm.was_false()
            if self.cause > Cause.GRADUAL:  # whatever it was, its errors are not the usual noise
                alarm.forget_errors()
            self.challenger, self.cause, self.fadings = None, Cause.NONE, 0
            self.is_in_quarantine = False
        return served

    def begin_block(self, served: Learner, frozen: Frozen, alarm: Alarm) -> None:
        if served.rows and alarm.is_calm and self.cause <= Cause.GRADUAL:
            self.fallback = Rival(learner=served.snapshot(), frozen=frozen)
            self.noise = self.noise if self.cause else alarm.noise or self.noise
        for rival in self.rivals:
            rival.frozen = rival.frozen if rival is self.fallback else Frozen.of(rival.learner)
            rival.begin_block()

    def _wins(self, rival: Rival) -> bool:
        if rival is self.fallback:
            return rival.wins(self.noise, is_favoured=self.is_in_quarantine)
        return rival.wins(self.noise) and _is_cleared(rival, [self])

    def _length(self, served: Learner) -> int:
        is_open = any(rival.lead_rows for rival in self.rivals if rival is not self.whole)
        rows = _TRIAL_ROWS + _TRIAL_ROWS_A_TERM * served.layout.size
        return rows * _OVERTIME if is_open else rows

    def _patience(self, served: Learner) -> float:
        """For how many rows a rival must lead.

        Data that has twice come back to its long-run mean only swings, and a model that chases the
        swings comes late to each. A quantile's coverage suffers from that however slow they are.
        Where data never stops changing, a young challenger's lead soon passes too.
        """
        if self.whole and self.fadings > 2:
            return _MOST_PATIENCE
        if self.whole or self.swings < 2:
            return 0.0
        return min(self.patience, np.inf if served.loss.traits.has_coverage else _MOST_PATIENCE)

    def _is_amending(self, alarm: Alarm) -> bool:
        """After a sudden change the whole often wins first, being the only rival that is ready."""
        is_soon = self.cause > Cause.GRADUAL and alarm.rows < self.began_at + 2 * _NEWS_ROWS
        return is_soon and not self.whole and self.returned_at > self.began_at

    def _promote(self, winner: Rival, served: Learner, alarm: Alarm) -> Learner:
        self.has_amended, self.is_in_quarantine = self._is_amending(alarm), False
        self.swings -= self.has_amended
        if winner is self.whole:
            self.returned_at = alarm.rows
            self.whole, self.swings = None, self.swings + 1
            self.patience = 2 * max(alarm.rows - self.left_whole_at, self.patience)
        elif self.whole is None:
            self.whole = Rival(learner=served, longest_run=_LONGEST_RUN_OF_THE_WHOLE)
            self.left_whole_at = alarm.rows
        if winner is self.challenger:
            self.challenger = None
        elif winner is self.fallback:
            self.fallback = None
        self.noise = min(self.noise, winner.noise)
        for rival in self.rivals:
            rival.tally[:] = 0.0
        alarm.restart(winner.learner.layout.dense)
        return winner.learner


def win_together(partitions: Sequence[Trials | None]) -> dict[int, Learner]:
    """The challengers, by their place, if they win as one. Each partition has few of the rows."""
    found = {
        k: (trials.challenger, trials)
        for k, trials in enumerate(partitions)
        if trials and trials.challenger and trials.swings < 2
    }
    rivals = [rival for rival, _ in found.values()]
    if sum(rival.is_promising for rival in rivals) <= max(len(rivals) / 2, 1):
        return {}
    pooled, trials = Rival.pooled(rivals), [own for _, own in found.values()]
    wins = pooled.wins(max(own.noise for own in trials)) and _is_cleared(pooled, trials)
    return {k: rival.learner for k, (rival, _) in found.items() if wins}


def _is_cleared(rival: Rival, trials: Sequence[Trials]) -> bool:
    """Whether the new rows have outlasted any quarantine, and still go on."""
    if not any(own.is_in_quarantine for own in trials):
        return True
    return sum(own.trial_rows for own in trials) >= _QUARANTINE_ROWS and rival.latest_gain > 0


def _fade(learner: Learner) -> None:
    """Some data never stops changing, so that alarms keep coming and no trial is clear.

    Halving the evidence at each makes the memory as short as the drift is quick.
    """
    fewest, rows = _FADED_ROWS_A_TERM * learner.layout.size, learner.scaler.evidence_rows
    if rows > fewest:
        learner.scale(max(fewest / rows, 0.5))
