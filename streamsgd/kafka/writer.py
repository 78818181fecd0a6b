"""Writing in transactions."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from kafka import TopicPartition
from kafka.errors import KafkaError

from streamsgd.formats.messages import CONTROL_HEADER, Messages
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.internals.producer import Producer
from streamsgd.kafka.reader import GroupReader
from streamsgd.kafka.record_batches import RecordBatch, batches_of
from streamsgd.kafka.translation import translated

_MAX_UNCONFIRMED_BYTES = 8 * 2**20
_FUTURE_BYTES = 256  # so that many tiny messages are bounded too
_ABORT_TIMEOUT_S = 0.5


class Writer(Closing):
    """The one owner of a transactional id: constructing it fences every earlier one.

    A transaction must commit within 10 s of its first message. After any error the writer is
    spent, and only a new one can tell what was committed. One thread may use it at a time,
    and any may close it.
    """

    def __init__(self, connection: Connection, transactional_id: str) -> None:
        self._id = transactional_id
        self._unconfirmed: deque[tuple[Any, int]] = deque()
        self._unconfirmed_bytes = 0
        self._in_transaction = False
        with translated("connecting"):
            self._producer = Producer(connection, transactional_id)
        try:
            with self._translated(f"taking over {transactional_id}"):
                self._producer.library.init_transactions()
        except BaseException:
            self.close()
            raise

    def begin(self) -> None:
        with self._translated("beginning a transaction"):
            self._producer.library.begin_transaction()
        self._in_transaction = True

    def send(
        self,
        topic: str,
        value: bytes | None,
        key: bytes | None = None,
        partition: int = 0,
        control: bool = False,
    ) -> None:
        if value is None and key is None:  # the library refuses what Kafka allows
            tombstone = Messages.of([None])
            tombstone.is_control[0] = control
            self.send_many(topic, tombstone, partition)
            return
        headers = [(CONTROL_HEADER, b"")] if control else []
        with self._translated(f"writing to {topic}", topic=topic):
            self._producer.require(TopicPartition(topic, partition))
            future = self._producer.library.send(topic, value, key, headers, partition)
            self._track(future, len(value or b"") + len(key or b""))

    def send_many(self, topic: str, messages: Messages, partition: int = 0) -> None:
        """Send them with their keys, stamped with the present. Waits while the broker lags."""
        self.send_batches(topic, batches_of(messages), partition)

    def send_batches(self, topic: str, batches: Iterable[RecordBatch], partition: int = 0) -> None:
        """As `send_many`, for messages that are in batches already. Each is sent only once."""
        where = TopicPartition(topic, partition)
        with self._translated(f"writing to {topic}", topic=topic):
            self._producer.require(where)
            for batch in batches:
                self._track(self._producer.send_batch(where, batch), len(batch.data))

    def commit(self, offsets: tuple[GroupReader, int, int] | None = None) -> None:
        """Commit, together with a reader's next offset in one partition if that is given."""
        with self._translated("writing a transaction"):
            # The library would commit even though a message has timed out.
            self._confirm(down_to_bytes=0)
        if offsets:
            reader, partition, next_offset = offsets
            # Without the group's generation: the transactional id already fences earlier owners,
            # and with it every rebalance would fail the commits of those who stay.
            topic, group = reader.topic, reader.group
            with self._translated("committing offsets", "Read", topic=topic, group=group):
                self._producer.send_offset(group, TopicPartition(topic, partition), next_offset)
        self._in_transaction = False
        with self._translated("committing"):
            self._producer.end(commit=True)

    def ends_of(self, topics: Sequence[str]) -> dict[str, int]:
        """Where these topics of one partition end, found by a write that is then aborted.

        A broker that has been replaced, and has yet to hear of it, would name an earlier end if
        asked. It can't have a write acknowledged.
        """
        self.begin()
        for topic in topics:
            self.send(topic, None, key=b"probe")
        with self._translated("writing a transaction"):
            offsets = [self._producer.confirm(future) for future, _ in self._unconfirmed]
            self._confirm(down_to_bytes=0)
            self._in_transaction = False
            self._producer.end(commit=False)
        return dict(zip(topics, offsets, strict=True))

    def close(self) -> None:
        """Abort an open transaction if that is quick, so that readers need not wait for it."""
        if self._in_transaction:
            self._in_transaction = False
            with suppress(KafkaError):
                self._producer.end(commit=False, timeout_s=_ABORT_TIMEOUT_S)
        self._producer.close()

    def _track(self, future: Any, size: int) -> None:
        self._unconfirmed.append((future, size + _FUTURE_BYTES))
        self._unconfirmed_bytes += size + _FUTURE_BYTES
        self._confirm(down_to_bytes=_MAX_UNCONFIRMED_BYTES)

    def _confirm(self, down_to_bytes: int) -> None:
        while self._unconfirmed_bytes > down_to_bytes:
            future, size = self._unconfirmed[0]
            self._producer.confirm(future)  # a failed one stays, and fails any later commit too
            self._unconfirmed.popleft()
            self._unconfirmed_bytes -= size

    @contextmanager
    def _translated(self, doing: str, operation: str = "Write", **names: str) -> Iterator[None]:
        with translated(doing, operation, owner=self._id, **names), self._producer.first_cause():
            yield
