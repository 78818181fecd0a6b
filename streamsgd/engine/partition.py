"""Learns one partition's log. The same log gives the same checkpoint, however it is batched."""

from collections import deque
from collections.abc import Iterable

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.engine import planning
from streamsgd.engine.checkpoint import Checkpoint, Consensus, Held, OpenEpoch, Stream
from streamsgd.engine.log import Batch, Control, Entry, EpochEnd, EpochStart, Undecoded, decoded
from streamsgd.engine.planning import Sample
from streamsgd.engine.progress import Output
from streamsgd.engine.stream import LiveEpochs
from streamsgd.features.encoder import Encoded, Encoder
from streamsgd.features.plan import Plan, decide, role_of
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.table import Table
from streamsgd.learning.examples import Examples
from streamsgd.learning.learner import Learner

_NO_COLUMNS = pl.DataFrame()


class Partition:
    """Give it entries with `feed`. It stops where it needs a word from the other partitions:
    at a `proposal` until it is told to `adopt` a plan, and at an epoch's end until `resume`.
    """

    def __init__(self, state: Checkpoint, decoder: Decoder) -> None:
        self.state = state
        self.output = Output()
        self.proposal: Plan | None = None
        self.unread: deque[Entry] = deque()
        self._decoder = decoder
        self._live_epochs = LiveEpochs(state)
        self._samples: dict[int, Sample] = {}

    @property
    def is_blocked(self) -> bool:
        return self.proposal is not None or self.state.model.awaited is not None

    def feed(self, entries: Iterable[Entry] = ()) -> None:
        self.unread.extend(entries)
        while self.unread and not self.is_blocked:
            entry = self.unread.popleft()
            if isinstance(entry, Undecoded):
                self.unread.extendleft(reversed(entry.begun(self._decoder)))
            elif self.state.position.rewind:
                self._rewind(entry)
            else:
                self._take(entry)

    def _take(self, entry: Entry) -> None:
        if isinstance(entry, Batch) and self.state.features.plan is None:
            self._hold(entry)
            return
        if isinstance(entry, Batch):
            self._learn(entry)
        elif isinstance(entry, Control) and isinstance(entry.record, EpochEnd):
            self._end_epoch(entry.record)
        elif isinstance(entry, Control) and isinstance(entry.record, EpochStart):
            if self.state.features.plan is None:
                settings = self.state.settings
                settings.check_against(entry.record.columns)
                self.proposal, _ = decide(entry.record.columns, settings, settings.loss, whole=True)
                self.unread.appendleft(entry)
                return
            self._begin_epoch(entry.record)
        self.state.position.next_offset = max(self.state.position.next_offset, entry.next_offset)

    # Before there is a plan

    def _hold(self, batch: Batch) -> None:
        held, size = self.state.features.held, planning.SAMPLE_MESSAGES
        while size <= len(held.values):
            size *= 2
        room = size - len(held.values)
        if batch.table.rows > room:
            batch, rest = batch.split(room)
            self.unread.appendleft(rest)
        held.add(batch.messages_at(np.arange(batch.table.rows)))
        self.state.position.next_offset = batch.next_offset
        if len(held.values) < size:
            return
        sample = self.sample()
        is_full = sum(len(value or b"") for value in held.values) > planning.MOST_HELD_BYTES / 2
        if sample.is_enough and sample.is_learnable:
            self.proposal = sample.plan
        elif is_full or size >= planning.MOST_HELD_MESSAGES:
            if not sample.is_learnable:
                raise sample.failure()
            self.proposal = sample.final_plan()

    def sample(self, most: int | None = None) -> Sample:
        """What the messages that are held say, or the first so many of them."""
        count = len(self.state.features.held.values[:most])
        if count not in self._samples:
            table = self._decoder.decode(self.state.features.held.messages()[:count])
            self._samples = {count: Sample(table, self.state.settings)}
        return self._samples[count]

    def adopt(self, plan: Plan) -> None:
        """Take the model's plan, and learn the messages that were held for it."""
        state, held = self.state, self.state.features.held
        state.features.plan, state.features.held, self.proposal = plan, Held(), None
        if held.values:
            self._learn(decoded(held.messages(), self._decoder), reported=held.reported)

    # Rows

    def _learner(self, dataset_rows: int | None = None) -> Learner:
        assert self.state.features.plan
        if self.state.model.learner is None:
            self.state.model.learner = self.state.settings.new_learner(
                self.state.features.plan, dataset_rows
            )
        return self.state.model.learner

    def encode(self, table: Table) -> Encoded:
        """Within a replay's epoch, one other thread may do this for the coming tables in turn."""
        state = self.state
        assert state.features.plan
        encoder = Encoder(state.settings, state.features.plan, state.features.late_roles)
        return encoder.encode(table, self._learner().layout.numbers)

    def _learn(self, batch: Batch, reported: Iterable[int] = ()) -> None:
        state, learner = self.state, self._learner()
        encoded = batch.encoded or self.encode(batch.table)
        if state.model.epoch:
            state.model.epoch.messages += batch.table.rows
            self._update(encoded.examples, state.model.epoch.live and not learner.repeating)
        else:
            self._learn_live(encoded, batch)
        state.position.rows_learned += len(encoded.rows)
        state.position.rows_rejected += len(encoded.rejected)
        state.position.rows_skipped += batch.table.rows - len(encoded.rows) - len(encoded.rejected)
        if encoded.rejected:
            messages = batch.messages_at(np.array(list(encoded.rejected)))
            is_new = ~np.isin(messages.offsets, list(reported))
            reasons = np.array(list(encoded.rejected.values()), object)[is_new].tolist()
            self.output.rejected.append((messages[is_new], reasons))

    def learn_examples(self, examples: Examples) -> None:
        """Learn live rows that need no encoding, as if each had been a message."""
        state, rows = self.state, len(examples)
        batch = Batch(Table(_NO_COLUMNS, rows), state.position.next_offset + rows)
        self._learn_live(Encoded(examples, np.arange(rows), {}), batch)
        state.position.rows_learned += rows
        state.position.next_offset = batch.next_offset

    def _learn_live(self, encoded: Encoded, batch: Batch) -> None:
        """Learn rows that no replay sent. Their epochs are so many messages."""
        stream, size = self.state.model.stream, self.state.settings.epoch_size
        timestamps = batch.timestamps_ms()[encoded.rows]
        start = done = 0
        while start < batch.table.rows:
            end = min(start + size - stream.messages % size, batch.table.rows)
            upto = int(encoded.rows.searchsorted(end))
            if upto > done:
                self._update_live(encoded.examples[done:upto], timestamps[done:upto])
            stream.messages += end - start
            if stream.messages % size == 0 and (summary := self._live_epochs.end()):
                self.output.epochs.append(summary)
            start, done = end, upto

    def _update_live(self, examples: Examples, timestamps_ms: Ints) -> None:
        learner = self._learner()
        if self.state.model.is_consensus:
            learner.go_live()
            self.state.model.is_consensus = False
        changes = learner.tracker.changes
        self._update(examples, live=True)
        self._live_epochs.note_times(timestamps_ms, changed=learner.tracker.changes > changes)

    def _update(self, examples: Examples, live: bool) -> None:
        state, learner = self.state, self._learner()
        for rows in learner.learn(examples, live, unvetted=state.features.late_roles):
            self.output.costs.append(state.model.scores.add(learner.loss.kind, rows))

    # A replay's epochs

    def _begin_epoch(self, record: EpochStart) -> None:
        state, settings, consensus = self.state, self.state.settings, self.state.model.consensus
        assert state.features.plan
        if (
            state.model.epoch and state.model.is_consensus and consensus
        ):  # a repeat that was given up
            self._go_on_from(consensus)
        repeats = bool(
            state.model.is_consensus
            and consensus
            and consensus.end.content_hash == record.content_hash
        )
        for name in sorted(record.columns.keys() - {settings.target, settings.weight}):
            if name not in state.features.plan.roles and name not in state.features.late_roles:
                state.features.late_roles[name] = role_of(
                    name, record.columns[name], settings, whole=True
                )
        learner = self._learner(record.rows)
        if not learner.rows:
            roles = state.features.roles
            numbers = [
                name for name in record.columns if name in roles and roles[name].kind == "number"
            ]
            learner.fix_scaling(
                {n: (record.columns[n].mean, record.columns[n].deviation) for n in numbers}
            )
        learner.begin_epoch(repeats, record.rows // record.partitions)
        state.model.scores.end_epoch(replaces=False)
        state.model.epoch = OpenEpoch(live=record.live)
        state.model.is_consensus = repeats

    def _end_epoch(self, record: EpochEnd) -> None:
        if self.state.features.plan is None:  # the log begins part way through a replay
            return
        self._learner()
        self.state.model.epoch = self.state.model.epoch or OpenEpoch()
        self.state.model.epoch.end = record

    def resume(self, consensus: Consensus) -> None:
        """Go on from an epoch's end, now that every partition has reached it."""
        self._go_on_from(consensus)
        self.state.model.scores.end_epoch(replaces=True)
        self.state.model.stream = Stream()
        self._live_epochs = LiveEpochs(self.state)
        self.output.epochs.append(consensus.epochs[-1])

    def _go_on_from(self, consensus: Consensus) -> None:
        state = self.state
        state.model.learner = consensus.learner.share(consensus.end.partitions)
        state.model.consensus, state.model.is_consensus, state.model.epoch = consensus, True, None

    # A rollback

    def _rewind(self, entry: Entry) -> None:
        state, rewind = self.state, self.state.position.rewind
        assert rewind
        is_learning = state.position.next_offset < rewind.learn_until
        limit = rewind.learn_until if is_learning else rewind.skip_until
        if entry.next_offset > limit:
            self.unread.appendleft(entry)
            rows = int(entry.offsets().searchsorted(limit)) if isinstance(entry, Batch) else 0
            if isinstance(entry, Batch) and rows:
                self.unread.popleft()
                self.unread.extendleft(reversed(entry.split(rows)))
                return
            state.position.next_offset = max(state.position.next_offset, limit)
        elif is_learning:
            output, self.output = self.output, Output()  # all this was reported the first time
            self._take(entry)
            self.output = output
        else:
            state.position.rows_skipped += entry.table.rows if isinstance(entry, Batch) else 0
            state.position.next_offset = entry.next_offset
        if state.position.next_offset >= max(rewind.learn_until, rewind.skip_until):
            state.position.rewind = None
