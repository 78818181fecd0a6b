"""Learns one partition's log. The same log gives the same checkpoint, however it is batched."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from streamsgd.engine import planning, replanning
from streamsgd.engine.checkpoint import Checkpoint, Consensus, OpenEpoch, Stream
from streamsgd.engine.feature_state import Held
from streamsgd.engine.log import (
    Batch,
    Control,
    Entry,
    EpochEnd,
    EpochStart,
    decoded,
    keyed,
    settled,
)
from streamsgd.engine.planning import GuessSchedule, Sample
from streamsgd.engine.progress import Output
from streamsgd.engine.tally import targets_of
from streamsgd.engine.training import Training
from streamsgd.errors import StreamsgdError
from streamsgd.features.classes import admitted
from streamsgd.features.doubts import Inquiry
from streamsgd.features.encoder import Encoder
from streamsgd.features.featurizer import Featurized
from streamsgd.features.plan import CATEGORY, Plan, decide, late_role_of
from streamsgd.formats.decoder import Decoder
from streamsgd.join.joiner import Joiner
from streamsgd.learning.learner import Learner


class Partition:
    """Give it entries with `feed`. It stops where it needs a word from the other partitions:

    at a `proposal` until it is told to `adopt` a plan, at a `revision` until it is told to
    `replan`, and at an epoch's end until `resume`. One that is only a preview asks for no revision.
    With a `joiner` it also stops at a row that has to wait for its label.
    """

    def __init__(
        self,
        state: Checkpoint,
        decoder: Decoder,
        is_preview: bool = False,
        joiner: Joiner | None = None,
    ) -> None:
        self.output = Output()
        self.unread: deque[Entry] = deque()
        self.decoder, self._is_preview = decoder, is_preview
        self.joiner = joiner
        self.awaited_row_ms: int | None = None  # the time of the row that waits
        self._begin(state)

    def _begin(self, state: Checkpoint) -> None:
        self.state = state
        self.proposal: Plan | None = None
        self._position, self._features, self._model = state.position, state.features, state.model
        self._encoder: Encoder | None = None
        self._inquiry: Inquiry | None = None
        self.training = Training(state)
        self.held_bytes = sum(len(value or b"") for value in state.features.held.values)
        self._samples: dict[int, Sample] = {}
        self._schedule: GuessSchedule | None = None
        self._provisional: Partition | None = None

    @property
    def revision(self) -> Plan | None:
        return self._features.revision

    @property
    def is_blocked(self) -> bool:
        return bool(self.proposal or self.revision or self._model.awaited)

    def feed(self, entries: Iterable[Entry] = ()) -> None:
        self.unread.extend(entries)
        self.awaited_row_ms = None
        while self.unread and not self.is_blocked and self.awaited_row_ms is None:
            if self._position.rewind:
                self._rewind(self.unread.popleft())
            else:
                self._take(self.unread.popleft())

    def _take(self, entry: Entry) -> None:
        if isinstance(entry, Batch):
            (self._join if self.joiner else self._take_rows)(entry)
            return
        if isinstance(entry, Control) and isinstance(entry.record, EpochEnd):
            self._end_epoch(entry.record)
        elif isinstance(entry, Control) and isinstance(entry.record, EpochStart):
            if self._features.plan is None:
                settings = self.state.settings
                settings.check_against(entry.record.columns)
                self.proposal, _ = decide(entry.record.columns, settings, settings.loss, whole=True)
                self.unread.appendleft(entry)
                return
            self._begin_epoch(entry.record)
        self._position.next_offset = max(self._position.next_offset, entry.next_offset)

    def _take_rows(self, batch: Batch) -> None:
        (self.learn if self._features.plan else self._hold)(batch)

    def _join(self, batch: Batch) -> None:
        """Take the rows that are settled. Only those that are really taken count as joined."""
        assert self.joiner and self.state.join and batch.messages
        joined, outcomes = settled(batch, self.joiner, self.state.join)
        if joined is None:
            self.awaited_row_ms, taken = batch.messages.timestamps_ms.item(0), 0
        else:
            later, self.unread = self.unread, deque()
            self._take_rows(joined)
            self.unread, taken = (
                later,
                int(batch.offsets().searchsorted(self._position.next_offset)),
            )
            if taken < joined.table.rows:
                _, outcomes = settled(batch[:taken], self.joiner, self.state.join)
            self.state.join.outcomes = outcomes
        if taken < batch.table.rows:
            self.unread.appendleft(batch[taken:] if taken else batch)

    # Before there is a plan

    def _hold(self, batch: Batch) -> None:
        held, size = self._features.held, planning.SAMPLE_MESSAGES
        while size <= len(held.values):
            size *= 2
        messages = batch.messages_at(np.arange(min(size - len(held.values), batch.table.rows)))
        held_bytes = self.held_bytes + messages.lengths.clip(0).cumsum()
        rows = min(int(held_bytes.searchsorted(planning.MOST_HELD_BYTES)) + 1, len(messages))
        if rows < batch.table.rows:
            self.unread.appendleft(batch[rows:])
            batch, messages = batch[:rows], messages[:rows]
        held.add(messages)
        self._position.next_offset, self.held_bytes = batch.next_offset, held_bytes.item(rows - 1)
        if self._schedule:
            self._schedule.add(batch.table)
        if self._provisional:
            self._provisional.unread.append(batch)
        if (
            self.held_bytes >= planning.MOST_HELD_BYTES
            or len(held.values) == planning.MOST_HELD_MESSAGES
        ):
            self.proposal = self.sample().final_plan()
        elif len(held.values) == size and self.sample().is_enough and self.sample().is_learnable:
            self.proposal = self.sample().plan

    def sample(self, most: int | None = None) -> Sample:
        """What the messages that are held say, or the first so many of them."""
        held = self._features.held
        count = len(held.values) if most is None else min(most, len(held.values))
        if count not in self._samples:
            table = self.decoder.decode(held.messages()[:count])
            self._samples = {count: Sample(table, self.state.settings)}
        return self._samples[count]

    def guess(self) -> Sample:
        """What the model goes by until it has a plan."""
        if self._schedule is None:
            self._schedule = GuessSchedule(self.state.settings)
            self._schedule.add(self.decoder.decode(self._features.held.messages()))
        return self.sample(self._schedule.size)

    def served(self) -> Partition:
        """Itself or, until it has a plan, what it would be by its guess."""
        if self._features.plan:
            return self
        plan, copy = self.guess().plan, self._provisional
        if copy is None or (copy._features.plan is not plan and copy._features.plan != plan):
            copy = self._provisional = with_plan(self.state, plan, self.decoder)
        copy._features.plan = plan
        copy.feed()
        return copy

    def adopt(self, plan: Plan) -> None:
        """Take the model's plan, and learn the messages that were held for it.

        If they disprove it, they stay held and nothing is reported of them.
        """
        features, held = self._features, self._features.held
        before, unread = None if self._is_preview else self.state.clone(), self.unread.copy()
        features.plan, features.held, self.proposal = plan, Held(), None
        self._samples, self._provisional, self.held_bytes = {}, None, 0
        if held.values:
            self.learn(decoded(held.messages(), self.decoder), reported=held.reported)
        if before and self.revision:
            before.features.revision, self.unread, self.output = self.revision, unread, Output()
            self._begin(before)

    # A new plan

    def heed(self, worded: Iterable[str]) -> None:
        """Of late fields that other partitions have as categories, which it may have as numbers."""
        features, late = self._features, self._features.late_roles
        names = [name for name in worded if name in late and late[name].may_be_codes]
        if names and features.plan and not features.revision:
            features.revision = features.plan.revised_by(dict.fromkeys(names, CATEGORY))

    def replan(self, plan: Plan, log_start: int) -> None:
        """Go on under a plan that replaces its own. The log is then to be fed from its position."""
        self.unread.clear()
        self.awaited_row_ms = None
        was_disproved, self._features.revision = self.revision, None
        if self._features.plan is None:
            self.adopt(plan)
        elif not was_disproved and replanning.is_confirmed(self._features.plan, plan):
            self._features.plan = plan
            self._begin(self.state)
        elif replanning.must_relearn(self.state, plan, log_start):
            self._begin(replanning.begun_again(self.state, plan, log_start))
        else:
            state, strays = replanning.retyped(self.state, plan)
            if len(strays):
                preview = Partition(state, self.decoder, is_preview=True)
                preview.learn(decoded(strays, self.decoder))
                self.output.rejected += preview.output.withdraw(self._features.unreported)
            self._begin(state)

    # Rows

    def _learner(self, dataset_rows: int | None = None) -> Learner:
        if self._model.learner is None:
            assert self._features.plan
            self._model.learner = self.state.settings.new_learner(self._features.plan, dataset_rows)
        return self._model.learner

    def encoded_ahead[AnEntry: Entry](self, entry: AnEntry) -> AnEntry:
        """Any thread may do this for an entry that is to come. It only saves time."""
        with suppress(StreamsgdError):  # which is raised again when the batch is due
            if self.joiner and isinstance(entry, Batch):
                keyed(entry, self.joiner.reading)
            elif (encoder := self._encoder) and isinstance(entry, Batch):
                entry.ahead = encoder.by_known_fields(entry.table)
        return entry

    def _encode(self, batch: Batch) -> Featurized:
        if self._encoder is None:
            plan, learner = self._features.plan, self._learner()
            assert plan
            if not learner.rows:
                learner.expect(plan.numbers)
            dense = learner.layout.numbers[: learner.layout.dense]
            self._encoder = Encoder(self.state.settings, plan, self._features.late_roles, dense)
        return self._encoder.encode(batch.table, batch.ahead)

    def learn(self, batch: Batch, reported: Sequence[int] = ()) -> None:
        """For a partition that has its plan, and is not blocked. A revision leaves rows unread."""
        features, late, rows = self._features, self._features.late_roles, batch.table.rows
        encoded = self._encode(batch)
        assert features.plan
        if self._inquiry is None or encoded.admitted:
            self._inquiry = Inquiry(features.doubts, features.plan, late, self.state.settings)
        if self._model.epoch or not self._inquiry.concerns(encoded):
            self._learn_encoded(batch, encoded, reported)
            return
        ends = [row + 1 for row in self._inquiry.stops(encoded) if row + 1 < rows]
        if not ends:
            self._learn_encoded(batch, encoded, reported)
            self._judge(self._inquiry, batch, encoded)
            return
        if encoded.admitted:  # each part is to admit its own fields
            features.late_roles = dict(list(late.items())[: -len(encoded.admitted)])
            self._encoder = self._inquiry = None
        for start, end in pairwise([0, *ends, rows]):
            if self.revision:
                self.unread.appendleft(batch[start:])
                return
            self.learn(batch[start:end], reported)

    def _judge(self, inquiry: Inquiry, batch: Batch, encoded: Featurized) -> None:
        features, position, mean = self._features, self._position, self._model.scores.target_mean
        strays = {row: f.field or "" for row, f in encoded.faults.items() if inquiry.is_stray(f)}
        if strays:
            features.strays.keep(batch.messages_at(np.array([*strays])), [*strays.values()])
        rows = position.rows_learned + position.rows_rejected
        revision = inquiry.revision(encoded, rows, min(mean, 1 - mean), self._learner())
        if revision and features.plan and not self._is_preview:
            features.revision = replanning.with_fitting_terms(features.plan, revision)
            if not position.rewind:
                costs = self.output.withdraw(
                    replanning.strays_of(features, revision).offsets.tolist()
                )
                features.unreported = [
                    o for messages, _ in costs for o in messages.offsets.tolist()
                ]

    def _learn_encoded(self, batch: Batch, encoded: Featurized, reported: Sequence[int]) -> None:
        position, table, messages = self._position, batch.table, batch.table.rows
        if self._features.plan and self._features.plan.has_many_classes:
            encoded = admitted(encoded, table, self._features.classes, self.state.settings)
        absurd = self.training.learn(encoded, batch, self.output)
        learned = len(encoded.rows) - len(absurd)
        rejected = len(table.faults) + len(encoded.faults) + len(absurd)
        tally, first = self._model.tally, position.messages
        if batch.messages:
            tally.note_times(first, batch.messages.timestamps_ms)
        position.rows_learned += learned
        position.rows_rejected += rejected
        position.rows_skipped += messages - learned - rejected
        position.next_offset = max(position.next_offset, batch.next_offset)
        if rejected:
            if (rewind := position.rewind) and rewind.retyped:
                news = [row for row, f in encoded.faults.items() if f.field in rewind.retyped]
                rewind.unreported = rewind.unreported + batch.offsets()[news].tolist()
            reasons = {row: fault.reason for row, fault in encoded.faults.items()}
            reasons |= {**table.faults, **absurd}
            rows = np.array(sorted(reasons))
            targets = targets_of(table, rows, self.state.settings, self._features.plan)
            tally.note_rejections(first + rows, targets)
            rows = rows[~np.isin(batch.offsets()[rows], reported)] if reported else rows
            self.output.rejected.append(
                (batch.messages_at(rows), [reasons[r] for r in rows.tolist()])
            )

    # A replay's epochs

    def _begin_epoch(self, record: EpochStart) -> None:
        model, features, settings = self._model, self._features, self.state.settings
        consensus = model.consensus if model.is_consensus else None
        if model.epoch and consensus:  # a repeat that was given up
            self._go_on_from(consensus)
        repeats = consensus is not None and consensus.end.content_hash == record.content_hash
        unknown = record.columns.keys() - features.roles.keys() - {settings.target, settings.weight}
        for name in sorted(unknown):
            features.late_roles[name] = late_role_of(name, record.columns[name], settings, True)
        learner, self._encoder, self._inquiry = self._learner(record.rows), None, None
        if not learner.rows:
            numbers = {name for name, role in features.roles.items() if role.kind == "number"}
            known = {n: (c.mean, c.deviation) for n, c in record.columns.items() if n in numbers}
            learner.fix_scaling(known)
        self.training.begin_epoch(record, repeats)

    def _end_epoch(self, record: EpochEnd) -> None:
        if self._features.plan is None:  # the log begins part way through a replay
            return
        self._learner()
        self._model.epoch = self._model.epoch or OpenEpoch()
        self._model.epoch.end = record

    def resume(self, consensus: Consensus) -> None:
        """Go on from an epoch's end, now that every partition has reached it."""
        self._go_on_from(consensus)
        self._model.scores.end_epoch(replaces=True)
        self._model.stream = Stream()
        self.training = Training(self.state)
        self.output.epochs.append(consensus.epochs[-1])

    def _go_on_from(self, consensus: Consensus) -> None:
        model = self._model
        model.learner, self._encoder = consensus.learner.share(consensus.end.partitions), None
        model.consensus, model.is_consensus, model.epoch = consensus, True, None

    # A rollback, or the way back to where a new plan was made

    def _rewind(self, entry: Entry) -> None:
        position, rewind = self._position, self._position.rewind
        assert rewind
        is_learning = position.next_offset < rewind.learn_until
        limit = rewind.learn_until if is_learning else rewind.skip_until
        if entry.next_offset > limit:
            rows = int(entry.offsets().searchsorted(limit)) if isinstance(entry, Batch) else 0
            if isinstance(entry, Batch) and rows:
                self.unread.extendleft([entry[rows:], entry[:rows]])
                return
            self.unread.appendleft(entry)
            position.next_offset = max(position.next_offset, limit)
        elif is_learning:
            output, self.output = self.output, Output()  # all this was reported the first time
            self._take(entry)
            if rewind.is_for_plan:  # but for what the new plan makes of it
                output.costs += self.output.costs
                output.epochs += self.output.epochs
                output.rejected += self.output.withdraw(rewind.unreported)
            self.output = output
        else:
            position.rows_skipped += entry.table.rows if isinstance(entry, Batch) else 0
            position.next_offset = entry.next_offset
        position.rewind = rewind.at(position.next_offset)


def pooled(checkpoints: Sequence[Checkpoint], decoder: Decoder) -> Partition:
    """One that holds the messages of all these."""
    whole = Checkpoint.new(checkpoints[0].settings)
    for checkpoint in checkpoints:
        whole.features.held.add(checkpoint.features.held.messages())
    return Partition(whole, decoder)


def with_plan(checkpoint: Checkpoint, plan: Plan, decoder: Decoder) -> Partition:
    """The partition as it would be if the messages that it holds were learned by this plan."""
    if checkpoint.features.plan:
        return Partition(checkpoint, decoder)
    partition = Partition(checkpoint.clone(), decoder, is_preview=True)
    partition.state.features.revision = None
    partition.adopt(plan)
    return partition
