"""Follows concept drift on a live stream, by trials between whole learners.

Rows come in blocks. At the review between two blocks each learner is frozen, and its frozen copy
scores the next block. An alarm starts a trial, in which the served learner has up to three rivals:

- the challenger, which has learned only the rows since the alarm;
- the fallback, a copy from before the alarm, for when the cause was a short bad stretch;
- the whole, which has learned every row. It exists from the first change on.

A rival that clearly predicts later rows better is served from then on, and that is a change.
Until the first, nothing else alters what is served, so a false alarm throws nothing away.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import Field

from streamsgd.compiled import Bind, Floats, Ints, Step
from streamsgd.learning import absurd
from streamsgd.learning.alarm import Alarm, Cause
from streamsgd.learning.examples import ABSENT, Examples, Rows
from streamsgd.learning.frozen import Frozen
from streamsgd.learning.learner import Learner, Note
from streamsgd.learning.rival import Rival
from streamsgd.learning.state import Array, State

# A block is a third of the rows since the last alarm, so that its model is never much out of date.
_SHORTEST_BLOCK, _LONGEST_BLOCK, _LONGEST_WITH_NEW_FEATURES = 8, 1 << 15, 1 << 11
_TRIAL_ROWS, _TRIAL_ROWS_A_TERM = 2048, 4
_YOUNG_ROWS, _YOUNG_ROWS_A_TERM = 32, 3
_PUBLISHING_ROWS = 160  # no server follows a trial's every block
_NEWS_ROWS = 64  # into a trial, from which a sharp alarm starts it anew
_MOST_PATIENCE = 500  # so that a real change is still followed within a thousand rows
_FADED_ROWS_A_TERM = 50
_OVERTIME = 4  # trials, for as long as a rival is ahead


class Screening(NamedTuple):
    """Arrays for some rows, and the steps that fill them."""

    places: Ints
    culprits: Ints
    scores: Floats
    mark_absurd: Step  # tells how many rows are
    score: Step
    listen: Step  # tells how many rows come before the next review


class Tracker(State):
    alarm: Alarm = Field(default_factory=Alarm)
    frozen: Frozen | None = None
    published: Frozen | None = None  # what the reported scores go by, while blocks are short
    published_at: float = 0.0
    limits: Array = Field(default_factory=lambda: np.zeros((2, 0)))  # of values that are not absurd
    challenger: Rival | None = None
    fallback: Rival | None = None
    whole: Rival | None = None
    alarmed_at: float = 0.0  # the rows that had come by then
    is_on_trial: bool = False
    left_at: float = 0.0  # the rows that had come when the whole was last served
    swings: int = 0  # the changes that the whole has undone
    patience: float = 0.0  # rows: twice the last of those, and at least twice what it was
    noise: float = 0.0  # in the long run, before the trial

    @property
    def rivals(self) -> list[Rival]:
        rivals = self.whole, self.fallback if self.is_on_trial else None, self.challenger
        return [rival for rival in rivals if rival]

    @property
    def learning_rivals(self) -> list[Learner]:
        return [rival.learner for rival in (self.whole, self.challenger) if rival]

    # Within a block

    def learn(
        self, learner: Learner, examples: Examples, unvetted: Collection[str], note: Note
    ) -> tuple[int, dict[int, absurd.Absurdity]]:
        """Learn rows until a review is due. Returns how many were taken, and the absurd ones."""
        examples = examples.part(0, min(len(examples), self.alarm.due, learner.rows_at_once))
        screening = self.screening(examples, partial)
        has_absurd = screening.mark_absurd()
        screening.score()
        taken: int = screening.listen()  # type: ignore[assignment]
        examples, culprits = examples.part(0, taken), screening.culprits[:taken]
        scores, found = screening.scores[:taken], {}
        if has_absurd:
            found = absurd.described(examples, screening.places, culprits, self.limits)
            examples, scores = examples.only(culprits == ABSENT), scores[culprits == ABSENT]

        for rival in self.rivals:
            for step in rival.comparers(examples, scores, partial):
                step()
        for other in self.learning_rivals:
            other.learn(examples, unvetted, lambda rows: None)

        scores, steps = self.reported(examples, scores, partial)
        for step in steps:
            step()

        def note_as_served(rows: Rows) -> None:
            nonlocal scores
            served, scores = scores[: len(rows.target)], scores[len(rows.target) :]
            note(rows._replace(scores=served))

        learner.learn(examples, unvetted, note_as_served)
        return taken, found

    def reported(self, examples: Examples, scores: Floats, bind: Bind) -> tuple[Floats, list[Step]]:
        """The scores that callers would have had, given the frozen learner's; and what fills them."""
        if self.published is None:
            return scores, []
        scores, score = self.published.scorer(examples, self.published.places(examples), bind)
        return scores, [score]

    def followers(self, plain: Examples, scores: Floats, bind: Bind) -> list[Step]:
        """What the rivals do with rows that have only dense numbers, once those are scored."""
        steps = [step for rival in self.rivals for step in rival.comparers(plain, scores, bind)]
        for other in self.learning_rivals:
            steps += other.steps(plain.placed(np.empty(0, int), other.layout.size), bind)
        return steps

    def screening(self, examples: Examples, bind: Bind) -> Screening:
        assert self.frozen
        places, culprits = self.frozen.places(examples), np.empty(len(examples), np.int64)
        mark = bind(absurd.mark, examples.arrays, examples.target, places, self.limits, culprits)
        scores, score = self.frozen.scorer(examples, places, bind)
        found = places, culprits, scores
        listen = self.alarm.listener(self.frozen, self.limits[0], examples, found, bind)
        return Screening(*found, mark, score, listen)

    # Between blocks

    def review(self, learner: Learner, forgets: bool, numbers: Floats) -> Learner:
        """Begin a block whose first row has these numbers. Returns the learner to serve."""
        cause, rows = self.alarm.take_cause(), self.alarm.rows - self.alarmed_at
        if cause and self.whole and self.challenger and self.challenger.is_promising:
            _fade(learner)
        patience = self._patience(learner)
        if winners := [r for r in self.rivals if r.lead_rows > patience and r.wins(self.noise)]:
            learner = self._promote(max(winners, key=lambda rival: rival.latest_gain), learner)
        elif forgets and cause and self._is_news(cause, rows):
            self.challenger = Rival(learner=learner.restarted(absent=np.isnan(numbers)))
            if not self.is_on_trial:
                self.published_at = self.alarm.rows - _PUBLISHING_ROWS / 2
            self.alarmed_at, self.is_on_trial = self.alarm.rows, True
        elif self.is_on_trial:
            self._end_trial_if_over(
                rows / (_TRIAL_ROWS + _TRIAL_ROWS_A_TERM * learner.layout.size + patience)
            )
        self._freeze(learner, forgets, anew=bool(winners))
        if cause == Cause.ABSURD_VALUES:  # they go on, so they are the new normal
            self.limits[1] = np.inf
        return learner

    def _patience(self, learner: Learner) -> float:
        """For how many rows a rival must lead to unseat the whole.

        Data that has twice come back to its long-run mean only swings, and a model that chases the
        swings comes late to each. A quantile's coverage suffers from that however slow they are.
        """
        if self.whole or self.swings < 2:
            return 0.0
        return min(self.patience, np.inf if learner.loss.traits.has_coverage else _MOST_PATIENCE)

    def _is_news(self, cause: Cause, rows: float) -> bool:
        """The signs of a change go on while it is on trial. Only sharper ones are another."""
        return self.challenger is None or (cause > Cause.GRADIENT and rows > _NEWS_ROWS)

    def _promote(self, winner: Rival, served: Learner) -> Learner:
        if winner is self.whole:
            self.whole, self.swings = None, self.swings + 1
            self.patience = 2 * max(self.alarm.rows - self.left_at, self.patience)
        elif self.whole is None:
            self.whole, self.left_at = Rival(learner=served, longest_run=16), self.alarm.rows
        if winner is self.challenger:
            self.challenger = None
        elif winner is self.fallback:
            self.fallback = None
        self.noise = min(self.noise, winner.noise)
        self.alarm.restart(winner.learner.layout.dense)
        return winner.learner

    def _end_trial_if_over(self, trials: float) -> None:
        """`trials` is how long it has gone on, in the usual length of one."""
        is_open = any(rival.lead_rows for rival in self.rivals if rival is not self.whole)
        if trials > (_OVERTIME if is_open else 1):
            if self.challenger:
                self.alarm.was_false()
            self.challenger, self.is_on_trial = None, False

    def _freeze(self, learner: Learner, forgets: bool, anew: bool) -> None:
        alarm, before = self.alarm, self.frozen
        self.frozen = Frozen.of(learner)
        if self.is_on_trial and alarm.rows < self.published_at + _PUBLISHING_ROWS:
            self.published = self.published or before
        else:
            self.published, self.published_at = None, alarm.rows
        if before is None:
            alarm.restart(learner.layout.dense)
        if alarm.rows_since_restart < _YOUNG_ROWS + _YOUNG_ROWS_A_TERM * min(
            learner.layout.size, learner.max_terms
        ):
            alarm.forget_errors()  # a young model's say nothing of the noise
        if forgets and learner.rows and alarm.is_calm and not self.is_on_trial:
            self.fallback = Rival(learner=learner.snapshot(), frozen=self.frozen)
            self.noise = alarm.noise
        for rival in self.rivals:
            rival.frozen = rival.frozen if rival is self.fallback else Frozen.of(rival.learner)
            rival.begin_block(anew)

        longest = _LONGEST_BLOCK
        if before and before.layout.size != learner.layout.size:
            longest = max(_LONGEST_WITH_NEW_FEATURES, _TRIAL_ROWS_A_TERM * learner.layout.size)
        shortest = _SHORTEST_BLOCK if self.alarmed_at else 1
        rows = int(min(max((alarm.rows - self.alarmed_at) / 3, shortest), longest))
        moments = learner.scaler.refreshed()[:, : learner.layout.first_indicator]
        self.limits = absurd.limits_of(moments, alarm.begin_block(rows))
        if learner.loss.traits.has_classes:
            self.limits[1, absurd.TARGET] = np.inf


def win_together(trackers: Sequence[Tracker | None]) -> dict[int, Learner]:
    """The challengers, by their place, if they win as one. Each partition has few of the rows."""
    trials = {
        k: (tracker.challenger, tracker.noise)
        for k, tracker in enumerate(trackers)
        if tracker and tracker.challenger and tracker.swings < 2
    }
    rivals = [rival for rival, _ in trials.values()]
    if sum(rival.is_promising for rival in rivals) <= max(len(rivals) / 2, 1):
        return {}
    wins = Rival.pooled(rivals).wins(max(noise for _, noise in trials.values()))
    return {k: rival.learner for k, (rival, _) in trials.items() if wins}


def _fade(learner: Learner) -> None:
    """Some data never stops changing, so that alarms keep coming and no trial is clear.

    Halving the evidence at each makes the memory as short as the drift is quick.
    """
    fewest, rows = _FADED_ROWS_A_TERM * learner.layout.size, learner.scaler.evidence_rows
    if rows > fewest:
        learner.scale(max(fewest / rows, 0.5))
