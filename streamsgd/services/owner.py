"""The owner of one input partition: its state, and the transactions that publish it."""

import logging
import time
from collections import deque
from concurrent.futures import Executor, Future

from streamsgd.encoding.decoder import Decoder
from streamsgd.encoding.messages import Messages
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.log import Entry
from streamsgd.engine.partition import Partition
from streamsgd.engine.progress import Output, Progress
from streamsgd.engine.published import with_plan
from streamsgd.errors import printable
from streamsgd.kafka.reader import GroupReader
from streamsgd.kafka.writer import Writer
from streamsgd.services.store import Packed
from streamsgd.services.topics import Topics

log = logging.getLogger(__name__)

_REFRESH_S = 60.0  # of an idle checkpoint, so that it stays near the end of the state topic
_HISTORY_S = 60.0
_HISTORY_AFTER_PAUSE_S = 2.0  # where a feed has ended is a likely place to return to
_WARN_S = 10.0


class Owner:
    def __init__(self, topics: Topics, writer: Writer, state: Checkpoint, decoder: Decoder) -> None:
        self.writer = writer
        self.partition = Partition(state, decoder)
        self.decoding: deque[Future[list[Entry]]] = deque()
        self.end_offset: int | None = None  # of the log, when it was last seen
        self.committed_s = time.monotonic()
        self.is_stored = True  # false while the state topic lacks even the state it began with
        self.must_archive = False
        self._topics, self._decoder = topics, decoder
        self._committed = self._archived = self._position()
        self._archived_s = self._warned_s = -_HISTORY_S
        self._reported_offset = state.next_offset
        self._sending: Future[None] | None = None

    @property
    def state(self) -> Checkpoint:
        return self.partition.state

    @property
    def is_caught_up(self) -> bool:
        return self.end_offset is not None and self.state.next_offset >= self.end_offset

    def _position(self) -> tuple[object, ...]:
        """Whatever else changes in the state, one of these changes with it."""
        state = self.state
        return state.next_offset, state.generation, state.plan is None, state.awaited is None

    @property
    def has_news(self) -> bool:
        return self._position() != self._committed or not self.is_stored

    @property
    def is_archived(self) -> bool:
        return self._position() == self._archived

    def is_due(self, interval_s: float) -> bool:
        waited_s = time.monotonic() - self.committed_s
        if self.must_archive and not self.state.rewind:
            return True
        if not self.has_news:
            return waited_s > (_REFRESH_S if self.is_archived else _HISTORY_AFTER_PAUSE_S)
        is_urgent = self.state.awaited is not None
        return is_urgent or waited_s > interval_s

    def commit(self, reader: GroupReader, partitions: int, senders: Executor) -> None:
        """Publish the state as it is now. Learning goes on while it is being sent."""
        self.await_commit()
        state, now = self.state, time.monotonic()
        output, self.partition.output = self.partition.output, Output()
        output.rejected += self._provisional_rejections()
        is_quiet = not self.has_news or now - self._archived_s > _HISTORY_S
        archive = self.must_archive or (is_quiet and not self.is_archived)
        archive &= state.rewind is None  # part of the way back is no version
        progress = output.progress(state, self._reported_offset) if self.has_news else None
        packed = Packed.of(state, partitions)
        self._sending = senders.submit(self._send, packed, progress, output, archive, reader)
        self._committed, self._reported_offset = self._position(), state.next_offset
        self.committed_s, self.is_stored = now, True
        if archive:
            self._archived, self._archived_s, self.must_archive = self._position(), now, False

    def _send(
        self,
        packed: Packed,
        progress: Progress | None,
        output: Output,
        archive: bool,
        reader: GroupReader,
    ) -> None:
        """The commit. All of it becomes visible, or none; a later owner's start fences it."""
        writer, topics, head = self.writer, self._topics, packed.head
        rejections = Messages.of(list(output.rejections(head.partition)))
        writer.begin()
        # 1. What the messages up to the checkpoint gave rise to.
        if len(rejections):
            writer.send_many(topics.rejected, rejections)
        if progress:
            for record in progress.in_parts():
                writer.send(topics.progress, record.model_dump_json().encode())
        # 2. The checkpoint, which alone says where to go on, and its copy for rollbacks.
        if archive:
            packed.send(writer, topics.history)
        packed.send(writer, topics.state)
        # 3. The group's offset, for lag tools, and the end of the transaction.
        writer.commit((reader, head.partition, head.next_offset))
        self._warn_of(output, head.partition)

    def await_commit(self, only_if_done: bool = False) -> None:
        """Raise what the last commit raised."""
        if self._sending and (self._sending.done() or not only_if_done):
            sending, self._sending = self._sending, None
            sending.result()

    def _provisional_rejections(self) -> list[tuple[Messages, list[str]]]:
        """Of held messages, so that nobody waits for a plan to hear of a bad one."""
        state = self.state
        if state.plan or not state.held.values or not self.partition.sample().is_learnable:
            return []
        rejected = with_plan(state, self.partition.sample().plan, self._decoder).output.rejected
        for messages, _ in rejected:
            state.held.reported.extend(messages.offsets.tolist())
        return rejected

    def _warn_of(self, output: Output, partition: int) -> None:
        first = next(((m, reasons) for m, reasons in output.rejected if reasons), None)
        if first and time.monotonic() - self._warned_s > _WARN_S:
            self._warned_s = time.monotonic()
            others = sum(len(reasons) for _, reasons in output.rejected) - 1
            log.warning(
                "%s[%d] offset %d: %s. Sent to %s%s.",
                self._topics.input, partition, first[0].offsets[0], printable(first[1][0]),
                self._topics.rejected, f", with {others:,} more" * bool(others),
            )  # fmt: skip
