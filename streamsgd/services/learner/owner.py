"""The owner of one input partition: its state, and the transactions that publish it."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from streamsgd.engine.checkpoint import Checkpoint, Position, time_of
from streamsgd.engine.log import Batch, Entry
from streamsgd.engine.partition import Partition, with_plan
from streamsgd.engine.progress import Output, Progress, rejections_of
from streamsgd.errors import printable
from streamsgd.formats.messages import Messages
from streamsgd.join.state import JoinState
from streamsgd.kafka.reader import GroupReader
from streamsgd.kafka.writer import Writer
from streamsgd.store import commands
from streamsgd.store.checkpoints import Packed
from streamsgd.store.topics import Topics

log = logging.getLogger(__name__)

_REFRESH_S = 60.0  # of an idle checkpoint, so that it stays near the end of the state topic
_HISTORY_S = 60.0
_HISTORY_AFTER_PAUSE_S = 2.0  # where a feed has ended is a likely place to return to
_WARN_S = 10.0
_MOST_WAITING_BATCHES, _MOST_WAITING_OFFSETS, _MOST_WAITING_BYTES = 64, 50_000, 4 << 20


class Decoding(NamedTuple):
    entries: Future[list[Entry]]
    size_bytes: int


class _Commit(NamedTuple):
    checkpoint: Packed
    progress: Progress | None
    rejections: list[bytes]
    is_first: bool
    is_archived: bool


def _fingerprint(state: Checkpoint) -> tuple[object, ...]:
    """Whatever else changes in a state, one of these changes with it."""
    at = state.position
    phase = state.features.plan is None, state.model.awaited is None, at.rewind is None
    join = state.join and (
        state.join.waiting.clone(),
        sum(state.join.decisions.audit.next_offsets.values()),
    )
    return (
        at.next_offset,
        at.generation,
        at.origin,
        state.settings,
        state.features.revision,
        phase,
        join,
    )


class Owner:
    def __init__(
        self,
        topics: Topics,
        writer: Writer,
        partition: Partition,
        stored: Checkpoint | None,
    ) -> None:
        """Go on with `partition`. What the state topic holds is `stored`."""
        self.partition, self.writer = partition, writer
        self.number = self.position.partition
        self.decoding: deque[Decoding] = deque()
        self.end_offset: int | None = None  # of the log, when it was last seen
        self.committed_s = time.monotonic()
        self.packing_s = 0.0  # what the last commit cost the learning thread
        self.must_archive = False
        self.rejected_bytes = 0  # that wait for the next commit
        self._rejections: list[bytes] = []
        self._topics = topics
        self._committed = self._archived = _fingerprint(stored) if stored else None
        self._archived_s = self._warned_s = -math.inf
        self._reported_offset = self.position.next_offset
        self._sending: Future[None] | None = None

    @property
    def state(self) -> Checkpoint:
        return self.partition.state

    @property
    def position(self) -> Position:
        return self.state.position

    @property
    def join(self) -> JoinState:
        assert self.state.join
        return self.state.join

    @property
    def fetched_offset(self) -> int:
        unread = self.partition.unread
        return unread[-1].next_offset if unread else self.position.next_offset

    @property
    def is_full(self) -> bool:
        """Whether more of what it can't learn yet is better left in Kafka than in memory."""
        partition = self.partition
        if partition.awaited_row_ms is None:
            return partition.is_blocked and bool(partition.unread)
        held = [e.messages for e in partition.unread if isinstance(e, Batch) and e.messages]
        return (
            len(held) >= _MOST_WAITING_BATCHES
            or self.fetched_offset - self.position.next_offset >= _MOST_WAITING_OFFSETS
            or sum(int(messages.lengths.sum()) for messages in held) >= _MOST_WAITING_BYTES
        )

    @property
    def is_caught_up(self) -> bool:
        return self.end_offset is not None and self.position.next_offset >= self.end_offset

    @property
    def lag(self) -> int:
        return max((self.end_offset or 0) - self.position.next_offset, 0)

    @property
    def has_news(self) -> bool:
        return _fingerprint(self.state) != self._committed

    @property
    def is_archived(self) -> bool:
        return _fingerprint(self.state) == self._archived

    def is_due(self, interval_s: float) -> bool:
        waited_s = time.monotonic() - self.committed_s
        if self.must_archive and not self.position.rewind:
            return True
        if self.has_news:
            is_awaited = self.state.model.awaited is not None  # by the other partitions
            return is_awaited or waited_s > interval_s
        is_worth_archiving = not (self.is_archived or self.position.rewind)
        return waited_s > (_HISTORY_AFTER_PAUSE_S if is_worth_archiving else _REFRESH_S)

    def gather_rejections(self) -> None:
        """Copy them out of their fetches, each of which one bad message would keep in memory."""
        output = self.partition.output
        self._keep(output.rejections(self.number))
        self._warn_of(self._topics.input, self.number, output.rejected)
        self._tell_changes(output)
        output.rejected.clear()

    def reject(self, topic: str, partition: int, labels: Messages, reasons: list[str]) -> None:
        """Messages of another topic."""
        self._keep(rejections_of(labels, reasons, topic=topic, partition=partition))
        self._warn_of(topic, partition, [(labels, reasons)])

    def _keep(self, rejections: Iterable[bytes]) -> None:
        records = list(rejections)
        self._rejections += records
        self.rejected_bytes += sum(map(len, records))

    def commit(self, reader: GroupReader, senders: Executor) -> None:
        """Publish the state as it is now. Learning goes on while it is being sent."""
        self.await_commit()
        state, now, began_s = self.state, time.monotonic(), time.thread_time()
        self.partition.output.rejected += self._provisional_rejections()
        self.gather_rejections()
        output, self.partition.output = self.partition.output, Output()
        commit = _Commit(
            checkpoint=Packed.of(state),
            progress=output.progress(state, self._reported_offset) if self.has_news else None,
            rejections=self._rejections,
            is_first=self._committed is None,
            is_archived=self._is_time_to_archive(),
        )
        self._sending = senders.submit(self._send, commit, reader)
        self._committed, self._reported_offset = _fingerprint(state), state.position.next_offset
        self._rejections, self.rejected_bytes = [], 0
        self.committed_s, self.packing_s = now, time.thread_time() - began_s
        if commit.is_archived:
            self._archived, self._archived_s, self.must_archive = self._committed, now, False

    def _is_time_to_archive(self) -> bool:
        if self.position.rewind:  # part of the way back is no version
            return False
        is_timely = not self.has_news or time.monotonic() - self._archived_s > _HISTORY_S
        return self.must_archive or (is_timely and not self.is_archived)

    def _send(self, commit: _Commit, reader: GroupReader) -> None:
        """The commit. All of it becomes visible, or none; a later owner's start fences it."""
        writer, topics = self.writer, self._topics
        writer.begin()
        # 1. What the messages up to the checkpoint gave rise to.
        if commit.rejections:
            writer.send_many(topics.rejected, Messages.of(commit.rejections))
        for record in commit.progress.in_parts() if commit.progress else ():
            writer.send(topics.progress, record.model_dump_json().encode())
        # 2. The checkpoint, which alone says where to go on, and its copy for rollbacks.
        if commit.is_first:
            commands.append(writer, topics.commands, commands.Enrolment(partition=self.number))
        if commit.is_archived:
            commit.checkpoint.send(writer, topics.history)
        commit.checkpoint.send(writer, topics.state)
        # 3. The group's offset, for lag tools, and the end of the transaction.
        writer.commit((reader, self.number, commit.checkpoint.head.next_offset))

    def is_sending(self) -> bool:
        """Whether a commit is under way. Raises what the last one raised."""
        if self._sending and self._sending.done():
            self.await_commit()
        return self._sending is not None

    def await_commit(self) -> None:
        """Raises what the last commit raised, however often it is asked."""
        if self._sending:
            self._sending.result()
            self._sending = None

    def _provisional_rejections(self) -> list[tuple[Messages, list[str]]]:
        """Of held messages, so that nobody waits for a plan to hear of a bad one.

        Those that are bad only by a guess do wait.
        """
        state, features = self.state, self.state.features
        if features.plan or not features.held.values or not self.partition.sample().is_learnable:
            return []
        preview = with_plan(state, self.partition.sample().plan, self.partition.decoder)
        preview.output.withdraw(preview.state.features.strays.offsets)
        for messages, _ in preview.output.rejected:
            features.held.reported.extend(messages.offsets.tolist())
        return preview.output.rejected

    def _warn_of(
        self, topic: str, partition: int, rejected: list[tuple[Messages, list[str]]]
    ) -> None:
        first = next(((m, reasons) for m, reasons in rejected if reasons), None)
        if first and time.monotonic() - self._warned_s > _WARN_S:
            self._warned_s = time.monotonic()
            others = sum(len(reasons) for _, reasons in rejected) - 1
            log.warning(
                "%s[%d] offset %d: %s. Sent to %s%s.",
                topic, partition, first[0].offsets[0], printable(first[1][0]),
                self._topics.rejected, f", with {others:,} more" * bool(others),
            )  # fmt: skip

    def _tell_changes(self, output: Output) -> None:
        for change in output.changes:
            log.info(
                "%s[%d] offset %d: the data has changed (at %s), and the model follows.",
                self._topics.input, self.number, change.offset,
                time_of(change.time_ms) or "an unknown time",
            )  # fmt: skip
        output.changes.clear()
