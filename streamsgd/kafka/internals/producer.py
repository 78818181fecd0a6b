"""The library's transactional producer, with prebuilt batches and with timeouts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaProducer, TopicPartition
from kafka import errors as library
from kafka.producer.future import FutureRecordMetadata
from kafka.producer.producer_batch import ProducerBatch
from kafka.structs import OffsetAndMetadata

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.internals.network import TIMEOUT_S, client_config
from streamsgd.kafka.record_batches import Batch

_TRANSACTION_TIMEOUT_MS = 10_000  # how long a dead writer can hold up the readers of its topics


class Producer:
    def __init__(self, connection: Connection, transactional_id: str) -> None:
        config = client_config(connection) | {"retry_backoff_ms": 3}
        self.library = KafkaProducer(
            **config,
            transactional_id=transactional_id,
            transaction_timeout_ms=_TRANSACTION_TIMEOUT_MS,
            max_block_ms=int(TIMEOUT_S * 1000),
            batch_size=2**18,
        )
        self._transactions = self.library._transaction_manager
        self._sender = self.library._sender
        # Splitting would leave a prebuilt batch's future waiting for ever.
        self._sender._can_split = lambda *_: False
        # After some errors the library takes a new epoch by itself, which fences the rightful
        # owner of the id without this one having reloaded anything.
        self._transactions._supports_epoch_bump = lambda: False

    @contextmanager
    def first_cause(self) -> Iterator[None]:
        """Once a transaction has failed, the library's later errors no longer say why."""
        try:
            yield
        except library.KafkaError as error:
            cause = self._transactions.last_error or error
            wrapped = cause.args[0] if cause.args else None
            raise (wrapped if isinstance(wrapped, library.KafkaError) else cause) from None

    def require(self, where: TopicPartition) -> None:
        """Wait until the partition is known, which it is not at once if it was added lately."""
        deadline = time.monotonic() + TIMEOUT_S
        while where.partition not in self.library.partitions_for(where.topic):
            if time.monotonic() > deadline:
                raise library.UnknownTopicOrPartitionError(f"no partition {where.partition}")
            self.library._metadata.request_update()
            time.sleep(0.02)

    def send_batch(self, where: TopicPartition, batch: Batch) -> Any:
        """Queue the batch behind all that was sent before. Returns its future."""
        self._transactions.maybe_add_partition_to_transaction(where)
        queued = ProducerBatch(where, _Prebuilt(batch))
        future = FutureRecordMetadata(queued.produce_future, 0, None, None, -1, -1, -1)
        accumulator = self.library._accumulator
        with accumulator._tp_lock(where):
            accumulator._batches[where].append(queued)
            accumulator._incomplete.add(queued)
        self._sender.wakeup()
        return future

    def confirm(self, future: Any) -> None:
        """Wait until the broker has a message. A failed transaction can leave it pending."""
        deadline = time.monotonic() + TIMEOUT_S
        while not future.is_done and not future._produce_future.wait(0.05):
            if self._transactions.has_error() or time.monotonic() > deadline:
                raise library.KafkaTimeoutError(f"no answer in {TIMEOUT_S:.0f} s")
        if future.failed():
            raise future.exception

    def send_offset(self, group: str, where: TopicPartition, offset: int) -> None:
        offsets = {where: OffsetAndMetadata(offset, "", -1)}
        self._await(self._transactions.send_offsets_to_transaction(offsets, group))

    def commit(self) -> None:
        self._await(self._transactions.begin_commit())

    def abort(self, timeout_s: float) -> None:
        self._await(self._transactions.begin_abort(), timeout_s)

    def close(self) -> None:
        """Return at once. The library's own `close` first waits for all that is unsent."""
        self.library._closed = True
        self.library._unregister_cleanup()
        self._sender.force_close()

    def _await(self, result: Any, timeout_s: float = TIMEOUT_S) -> None:
        self._sender.wakeup()
        if not result.wait(timeout_s * 1000):
            raise library.KafkaTimeoutError(f"no answer in {timeout_s:.0f} s, outcome unknown")


class _Prebuilt:
    """A finished batch in the place of the library's MemoryRecordsBuilder."""

    producer_id = producer_epoch = base_sequence = -1

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def set_producer_state(self, producer_id: int, epoch: int, sequence: int, _: bool) -> None:
        self.producer_id, self.producer_epoch, self.base_sequence = producer_id, epoch, sequence
        self._batch.seal(producer_id, epoch, sequence)

    def append(self, *_: object) -> None:
        """Returning None tells the library that the record needs a new batch."""

    def is_full(self) -> bool:
        return True

    def close(self) -> None:
        pass

    def next_offset(self) -> int:
        return self._batch.count

    def size_in_bytes(self) -> int:
        return len(self._batch.data)

    def buffer(self) -> memoryview:
        return self._batch.data.data
