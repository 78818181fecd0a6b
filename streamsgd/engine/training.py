"""Gives a partition's examples to its model, in a replay's epochs or as a live stream."""

from dataclasses import dataclass, field

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.engine.checkpoint import Change, Checkpoint, OpenEpoch
from streamsgd.engine.log import Batch, EpochStart
from streamsgd.engine.progress import Output
from streamsgd.engine.stream import LiveEpochs
from streamsgd.errors import quoted
from streamsgd.features.featurizer import Featurized
from streamsgd.learning import absurd
from streamsgd.learning.examples import ABSENT, Examples, Rows
from streamsgd.learning.hindsight import Hindsight
from streamsgd.learning.learner import Learner
from streamsgd.learning.tracker import Tracker, with_scores

_KEPT_CHANGES = 20


@dataclass(slots=True)
class _Lesson:
    """A batch while it is being learned."""

    batch: Batch
    output: Output
    rejected: dict[int, str] = field(default_factory=dict)  # by the table's row


class Training:
    """The model must have its learner before any of this is called."""

    def __init__(self, state: Checkpoint) -> None:
        self._state, self._model = state, state.model
        self._live_epochs = LiveEpochs(state)

    @property
    def _learner(self) -> Learner:
        assert self._model.learner
        return self._model.learner

    def begin_epoch(self, record: EpochStart, repeats: bool) -> None:
        model = self._model
        self._learner.begin_epoch(repeats, record.rows // record.partitions)
        model.scores.end_epoch(replaces=False)
        limits = {name: (c.mean, c.reach) for name, c in record.columns.items() if c.reach}
        model.epoch, model.is_consensus = OpenEpoch(live=record.live, limits=limits), repeats
        model.tracker = None

    def learn(self, encoded: Featurized, batch: Batch, output: Output) -> dict[int, str]:
        """Returns, by the table's row, why some of the examples were too absurd to learn."""
        lesson = _Lesson(batch, output)
        if epoch := self._model.epoch:
            epoch.messages += len(batch.table.starts)
            examples, rows = self._within(epoch, encoded, lesson)
            self._update(examples, rows, lesson, epoch.live and not self._learner.repeating)
        else:
            self._learn_live(encoded, lesson)
        return lesson.rejected

    def room(self) -> int:
        """How many live rows can come before more than an update follows one."""
        model, size = self._model, self._state.settings.epoch_size
        is_watched = self._learner.optimizer.has_rate or (model.tracker and model.tracker.frozen)
        return (
            size - 1 - model.stream.messages % size if is_watched and not model.is_consensus else 0
        )

    def count_learned(self, rows: int) -> None:
        """For live rows within that room, which a caller has given to the learner itself."""
        self._model.stream.messages += rows
        self._state.position.next_offset += rows
        self._state.position.rows_learned += rows

    def _learn_live(self, encoded: Featurized, lesson: _Lesson) -> None:
        """Learn rows that no replay sent. Their epochs are so many messages."""
        model, stream, size = self._model, self._model.stream, self._state.settings.epoch_size
        messages, start, done = len(lesson.batch.table.starts), 0, 0
        while start < messages:
            end = min(start + size - stream.messages % size, messages)
            upto = len(encoded.rows) if end == messages else int(encoded.rows.searchsorted(end))
            if upto > done:
                if model.is_consensus:
                    self._learner.go_live()
                    model.is_consensus = False
                self._update_live(
                    encoded.examples.part(done, upto), encoded.rows[done:upto], lesson
                )
            stream.messages += end - start
            if stream.messages % size == 0:
                lesson.output.epochs += self._live_epochs.end()
            start, done = end, upto
        lesson.output.epochs += self._live_epochs.judged()

    def _update_live(self, examples: Examples, rows: Ints, lesson: _Lesson) -> None:
        model, messages = self._model, lesson.batch.messages
        if not (messages and messages.targets):
            self._update(examples, rows, lesson, True)
            return
        hindsight = model.hindsight = model.hindsight or Hindsight()
        times_ms, known_ms, done = messages.timestamps_ms[rows], messages.targets.known_ms[rows], 0
        while done < len(rows):
            rest, is_restless = (
                examples.part(done, len(rows)),
                bool(model.trials and model.trials.cause),
            )
            told = hindsight.score(
                self._learner, rest, times_ms[done:], known_ms[done:], is_restless
            )
            self._update(rest.part(0, len(told)), rows[done : done + len(told)], lesson, True, told)
            done += len(told)

    def _update(
        self,
        examples: Examples,
        rows: Ints,
        lesson: _Lesson,
        is_live: bool,
        told: Floats | None = None,
    ) -> None:
        model, unvetted = self._model, self._state.features.unvetted(self._state.settings)

        def note(scored: Rows) -> None:
            lesson.output.costs.append(model.scores.add(self._learner.loss, scored))

        if not is_live or self._learner.optimizer.has_rate:
            self._learner.learn(
                examples, unvetted, note if told is None else with_scores(note, told)
            )
            return
        while len(rows):
            tracker = model.tracker = model.tracker or Tracker()
            if not tracker.alarm.due:
                forgets = self._state.settings.forgetting == "auto"
                served = tracker.review(self._learner, forgets, examples.numbers[0])
                if served is not model.learner:
                    model.learner = served
                    self._note_change(rows.item(0), lesson, tracker.trials.has_amended)
            taken, found = tracker.learn(self._learner, examples, unvetted, note, told)
            told = None if told is None else told[taken:]
            if found and tracker.frozen:
                self._reject(found, tracker.frozen.layout.numbers, rows, lesson)
            examples, rows = examples.part(taken, len(rows)), rows[taken:]

    def _note_change(self, row: int, lesson: _Lesson, amends_the_last: bool) -> None:
        model, messages = self._model, lesson.batch.messages
        time_ms = messages.timestamps_ms.item(row) if messages else 0
        change = Change(offset=lesson.batch.offsets().item(row), time_ms=time_ms)
        model.stream.changed_ms, model.stream.unsettled_epochs = time_ms, model.stream.epochs + 2
        if not amends_the_last:
            model.changes += 1
            model.latest_changes = [*model.latest_changes, change][-_KEPT_CHANGES:]
            lesson.output.changes.append(change)

    def _within(
        self, epoch: OpenEpoch, encoded: Featurized, lesson: _Lesson
    ) -> tuple[Examples, Ints]:
        """The examples and their rows, but for those that the dataset record calls absurd."""
        examples, layout = encoded.examples, self._learner.layout
        if not epoch.limits:
            return examples, encoded.rows
        names = list(dict.fromkeys([*layout.numbers[: layout.dense], *epoch.limits]))
        places = {(name, ""): place for place, name in enumerate(names, start=1)}
        by_code = np.full(max(examples.features, default=0) + 1, len(names) + 1)
        by_code[[*examples.features]] = [
            places.get(f, len(names) + 1) for f in examples.features.values()
        ]
        known = [epoch.limits.get(n, (0, np.inf)) for n in (self._state.settings.target, *names)]
        limits = np.array([*zip(*known, strict=True), [np.nan] * len(known)], float)
        absurd.spare_classes(limits, self._learner.loss)
        culprits = np.empty(len(examples), np.int64)
        absurd.mark(examples.arrays, examples.target, by_code, limits, culprits)
        self._reject(
            absurd.described(examples, by_code, culprits, limits), names, encoded.rows, lesson
        )
        return examples.only(culprits == ABSENT), encoded.rows[culprits == ABSENT]

    def _reject(
        self, found: dict[int, absurd.Absurdity], numbers: list[str], rows: Ints, lesson: _Lesson
    ) -> None:
        for row, (place, value, mean) in found.items():
            name = numbers[place - 1] if place else self._state.settings.target
            lesson.rejected[rows.item(row)] = (
                f"{quoted(name)} is {value:.10g}, absurdly far from its other values, whose mean "
                f"is {mean:.4g}"
            )
