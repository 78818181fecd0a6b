"""The library's transactional producer, with prebuilt batches and with timeouts."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaProducer, TopicPartition
from kafka import errors as library
from kafka.producer.future import FutureRecordMetadata
from kafka.producer.producer_batch import ProducerBatch
from kafka.structs import OffsetAndMetadata

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.internals.network import TIMEOUT_S, client_config
from streamsgd.kafka.internals.window import pipeline
from streamsgd.kafka.record_batches import RecordBatch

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
        pipeline(self._sender)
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
            self._sender._client.cluster.request_update()
            time.sleep(0.02)

    def send_batch(self, where: TopicPartition, batch: RecordBatch) -> Any:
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

    def confirm(self, future: Any) -> int:
        """Wait until the broker has a message, and give its offset."""
        self._wait(future._produce_future.wait)
        if future.failed():
            raise future.exception
        return int(future.value.offset)

    def send_offset(self, group: str, where: TopicPartition, offset: int) -> None:
        offsets = {where: OffsetAndMetadata(offset, "", -1)}
        self._await(self._transactions.send_offsets_to_transaction(offsets, group))

    def end(self, commit: bool, timeout_s: float = TIMEOUT_S) -> None:
        """Commit or abort. If the connection is lost meanwhile, this producer is spent.

        The library would ask again and go on. The first request might then reach the broker in
        the middle of the next transaction, and end that one half way. Only a new epoch stops it.
        """
        transactions = self._transactions
        with transactions._lock:
            result = transactions.begin_commit() if commit else transactions.begin_abort()
            [handler] = [h for *_, h in transactions._pending_requests if h.result is result]
            handle = handler.on_complete

            def handle_once(correlation_id: int, answer: object) -> None:
                if isinstance(answer, library.KafkaConnectionError):
                    handler.fatal_error(library.KafkaError("connection lost, outcome unknown"))
                else:
                    handle(correlation_id, answer)

            handler.on_complete = handle_once
        self._await(result, timeout_s)

    def close(self) -> None:
        """Return at once. The library's own `close` first waits for all that is unsent."""
        self.library._closed = True
        self.library._unregister_cleanup()
        self._sender.force_close()

    def _await(self, result: Any, timeout_s: float = TIMEOUT_S) -> None:
        self._sender.wakeup()
        self._wait(lambda seconds: result.wait(seconds * 1000), timeout_s)

    def _wait(self, is_done_within: Callable[[float], bool], timeout_s: float = TIMEOUT_S) -> None:
        """A producer that has failed or is closed leaves what it was asked pending for ever."""
        deadline = time.monotonic() + timeout_s
        while not is_done_within(0.05):
            if self._transactions.has_error() or self.library._closed:
                raise library.KafkaError("the transaction was given up")
            if time.monotonic() > deadline:
                raise library.KafkaTimeoutError(f"no answer in {timeout_s:.0f} s, outcome unknown")


class _Prebuilt:
    """A finished batch in the place of the library's MemoryRecordsBuilder."""

    producer_id = producer_epoch = base_sequence = -1

    def __init__(self, batch: RecordBatch) -> None:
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
