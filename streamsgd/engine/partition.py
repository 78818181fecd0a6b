"""Learns one partition's log. The same log gives the same checkpoint, however it is batched."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from streamsgd.engine import planning
from streamsgd.engine.checkpoint import Checkpoint, Consensus, OpenEpoch, Stream
from streamsgd.engine.feature_state import Held
from streamsgd.engine.log import Batch, Control, Entry, EpochEnd, EpochStart, decoded
from streamsgd.engine.planning import GuessSchedule, Sample
from streamsgd.engine.progress import Output
from streamsgd.engine.tally import targets_of
from streamsgd.engine.training import Training
from streamsgd.errors import StreamsgdError
from streamsgd.features.encoder import Encoder
from streamsgd.features.featurizer import Featurized
from streamsgd.features.plan import Plan, decide, role_of
from streamsgd.formats.decoder import Decoder
from streamsgd.learning.learner import Learner

AnEntry = TypeVar("AnEntry", bound=Entry)


class Partition:
    """Give it entries with `feed`. It stops where it needs a word from the other partitions:

    at a `proposal` until it is told to `adopt` a plan, and at an epoch's end until `resume`.
    """

    def __init__(self, state: Checkpoint, decoder: Decoder) -> None:
        self.state = state
        self.output = Output()
        self.proposal: Plan | None = None
        self.unread: deque[Entry] = deque()
        self._position, self._features, self._model = state.position, state.features, state.model
        self.decoder = decoder
        self._encoder: Encoder | None = None
        self.training = Training(state)
        self.held_bytes = sum(len(value or b"") for value in state.features.held.values)
        self._samples: dict[int, Sample] = {}
        self._schedule: GuessSchedule | None = None
        self._provisional: Partition | None = None

    @property
    def is_blocked(self) -> bool:
        return self.proposal is not None or self._model.awaited is not None

    def feed(self, entries: Iterable[Entry] = ()) -> None:
        self.unread.extend(entries)
        while self.unread and not self.is_blocked:
            if self._position.rewind:
                self._rewind(self.unread.popleft())
            else:
                self._take(self.unread.popleft())

    def _take(self, entry: Entry) -> None:
        if isinstance(entry, Batch):
            (self.learn if self._features.plan else self._hold)(entry)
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

    def served(self) -> "Partition":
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
        """Take the model's plan, and learn the messages that were held for it."""
        features, held = self._features, self._features.held
        features.plan, features.held, self.proposal = plan, Held(), None
        self._samples, self._provisional, self.held_bytes = {}, None, 0
        if held.values:
            self.learn(decoded(held.messages(), self.decoder), reported=held.reported)

    # Rows

    def _learner(self, dataset_rows: int | None = None) -> Learner:
        if self._model.learner is None:
            assert self._features.plan
            self._model.learner = self.state.settings.new_learner(self._features.plan, dataset_rows)
        return self._model.learner

    def encoded_ahead(self, entry: AnEntry) -> AnEntry:
        """Any thread may do this for an entry that is to come. It only saves time."""
        if (encoder := self._encoder) and isinstance(entry, Batch):
            with suppress(StreamsgdError):  # which is raised again when the batch is due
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

    def learn(self, batch: Batch, reported: Iterable[int] = ()) -> None:
        """For a partition that has its plan, and nothing unread or awaited."""
        position, table = self._position, batch.table
        encoded, messages = self._encode(batch), len(table.starts)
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
            reasons = {row: fault.reason for row, fault in encoded.faults.items()}
            reasons |= {**table.faults, **absurd}
            rows = np.array(sorted(reasons))
            targets = targets_of(table, rows, self.state.settings, self._features.plan)
            tally.note_rejections(first + rows, targets)
            rows = rows[~np.isin(batch.offsets()[rows], list(reported))] if reported else rows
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
            features.late_roles[name] = role_of(name, record.columns[name], settings, whole=True)
        learner, self._encoder = self._learner(record.rows), None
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

    # A rollback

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
            self.output = output
        else:
            position.rows_skipped += entry.table.rows if isinstance(entry, Batch) else 0
            position.next_offset = entry.next_offset
        if position.next_offset >= max(rewind.learn_until, rewind.skip_until):
            position.rewind = None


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
    partition = Partition(checkpoint.clone(), decoder)
    partition.adopt(plan)
    return partition
