"""Watches the rows of a live stream: scores each as a server would, and listens for a change.

Rows come in blocks. At the review between two blocks the learner is frozen, and the frozen copy
scores the next block.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import Field

from streamsgd.compiled import Bind, Floats, Ints, Step
from streamsgd.learning import absurd
from streamsgd.learning.alarm import Alarm, Cause
from streamsgd.learning.examples import ABSENT, Examples, Rows
from streamsgd.learning.frozen import MOST_ROWS, Frozen
from streamsgd.learning.learner import Learner, Note
from streamsgd.learning.state import Array, State
from streamsgd.learning.trials import News, Trials

# A block is half the rows since the last alarm, and a third in a trial, so it is never much behind.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 8, 1 << 17
_LONGEST_WITH_NEW_FEATURES, _LONGEST_A_TERM, _LONGEST_IN_QUARANTINE = 2048, 4, 64
_YOUNG_ROWS, _YOUNG_ROWS_A_TERM = 32, 3
_PUBLISHING_ROWS = 160  # no server follows a trial's every block


def with_scores(note: Note, scores: Floats) -> Note:
    """One that gives rows these scores in turn, in place of their own."""

    def noted(rows: Rows) -> None:
        nonlocal scores
        note(rows._replace(scores=scores[: len(rows.target)]))
        scores = scores[len(rows.target) :]

    return noted


class Screening(NamedTuple):
    """Arrays for some rows, and the steps that fill them."""

    places: Ints
    culprits: Ints
    scores: Floats
    mark_absurd: Callable[[], int]  # tells how many rows are
    score: Step
    listen: Callable[[], int]  # tells how many rows come before the next review


class Tracker(State):
    alarm: Alarm = Field(default_factory=Alarm)
    trials: Trials = Field(default_factory=Trials)
    frozen: Frozen | None = None
    published: Frozen | None = None  # an older one for the reported scores, while blocks are short
    published_at: float = 0.0
    limits: Array = Field(default_factory=lambda: np.zeros((4, 0)))  # of values that are not absurd

    # Within a block

    def learn(
        self,
        learner: Learner,
        examples: Examples,
        unvetted: Collection[str],
        note: Note,
        told: Floats | None = None,
    ) -> tuple[int, dict[int, absurd.Absurdity]]:
        """Learn rows until a review is due. Returns how many were taken, and the absurd ones.

        `told` has the scores to report, if those are not its own.
        """
        most = min(self.alarm.due, learner.rows_at_once, MOST_ROWS)
        assert self.frozen
        new = self.frozen.first_of_a_new_class(examples.target[:most])
        examples = examples.part(0, min(len(examples), most, new + 1))
        screening = self.screening(examples, partial)
        has_absurd = screening.mark_absurd()
        screening.score()
        taken = screening.listen()
        if taken > new:
            self.alarm.begin_block(0)
        examples, scores, found = examples.part(0, taken), screening.scores[:taken], {}
        if has_absurd:
            culprits = screening.culprits[:taken]
            found = absurd.described(examples, screening.places, culprits, self.limits)
            examples, scores = examples.only(culprits == ABSENT), scores[culprits == ABSENT]
            told = None if told is None else told[:taken][culprits == ABSENT]
        reported, steps = self.comparison(examples, scores, partial)
        for step in steps:
            step()
        for rival in self.trials.learners:
            rival.learn(examples, unvetted, lambda rows: None)
        learner.learn(examples, unvetted, with_scores(note, reported if told is None else told))
        return taken, found

    def screening(self, examples: Examples, bind: Bind) -> Screening:
        assert self.frozen
        places, culprits = self.frozen.places(examples), np.empty(len(examples), np.int64)
        mark = bind(absurd.mark, examples.arrays, examples.target, places, self.limits, culprits)
        if (frozen := self.frozen).classes is None:
            scores, score = frozen.scorer(examples, places, bind)
            heard = scores
        else:
            (scores, frozen, examples, heard), score = frozen.as_two_classes(examples, places), int
        listen = self.alarm.listener(frozen, self.limits, examples, (places, culprits, heard), bind)
        return Screening(places, culprits, scores, mark, score, listen)

    def comparison(self, sane: Examples, scores: Floats, bind: Bind) -> tuple[Floats, list[Step]]:
        """The scores to report, and the steps that fill them and tally the rivals against these."""
        steps = [step for r in self.trials.rivals for step in r.comparers(sane, scores, bind)]
        if self.published:
            scores, score = self.published.scorer(sane, self.published.places(sane), bind)
            steps.append(score)
        return scores, steps

    # Between blocks

    def review(self, learner: Learner, forgets: bool, numbers: Floats) -> Learner:
        """Begin a block whose first row has these numbers. Returns the learner to serve."""
        alarm, cause, before = self.alarm, self.alarm.take_cause(), self.frozen
        if before is None:
            alarm.restart(learner.layout.dense)
            for rival in self.trials.learners:  # one that came with a stored model
                rival.go_live()
        elif forgets:
            news = News(cause, alarm.blames_target(cause, self.limits), np.isnan(numbers))
            learner = self.trials.decide(learner, alarm, news)
        young_rows = _YOUNG_ROWS + _YOUNG_ROWS_A_TERM * min(learner.layout.size, learner.max_terms)
        if alarm.rows_since_restart < young_rows:
            alarm.forget_errors()  # a young model's say nothing of the noise
        if learner.loss.traits.link == "exp":
            alarm.allow_for_drag(is_young=learner.scaler.evidence_rows < young_rows)
        self.frozen = Frozen.of(learner)
        if forgets:
            self.trials.begin_block(learner, self.frozen, alarm)
        self._publish(before)
        is_new_normal = cause == Cause.ABSURD_VALUES  # they go on, so a short block has no limits
        alarm.begin_block(_SHORTEST_BLOCK if is_new_normal else self._block_rows(learner, before))
        self._set_limits(learner, is_new_normal)
        return learner

    def moments(self, learner: Learner) -> Floats:
        return absurd.moments_of(learner.scaler, learner.layout.first_indicator, self.alarm.target)

    def _set_limits(self, learner: Learner, is_new_normal: bool) -> None:
        limits, sentinels = absurd.limits_of(self.moments(learner)), self.limits[absurd.SENTINEL]
        absurd.spare_classes(limits, learner.loss)
        if latest := self.alarm.take_absurd():
            sentinels[latest[0]] = latest[1]
        if is_new_normal:
            limits[absurd.REACH] = np.inf
        elif len(sentinels) <= limits.shape[1]:
            limits[absurd.SENTINEL, : len(sentinels)] = sentinels
        self.limits = limits

    def _publish(self, before: Frozen | None) -> None:
        if not self.trials.cause:
            self.published, self.published_at = None, 0.0
        elif not self.published_at:  # a trial begins half way between two publications
            self.published, self.published_at = before, self.alarm.rows - _PUBLISHING_ROWS / 2
        elif self.alarm.rows < self.published_at + _PUBLISHING_ROWS:
            self.published = self.published or before
        else:
            self.published, self.published_at = None, self.alarm.rows

    def _block_rows(self, learner: Learner, before: Frozen | None) -> int:
        began_at, longest = self.trials.began_at, _LONGEST_BLOCK
        if self.trials.is_in_quarantine:
            longest = _LONGEST_IN_QUARANTINE
        elif before and self.frozen and before.size != self.frozen.size:
            longest = max(_LONGEST_WITH_NEW_FEATURES, _LONGEST_A_TERM * learner.layout.size)
        shortest = _SHORTEST_BLOCK if began_at else 1
        rows = (self.alarm.rows - began_at) / (3 if self.trials.cause else 2)
        return int(min(max(rows, shortest), longest, _LONGEST_BLOCK))
