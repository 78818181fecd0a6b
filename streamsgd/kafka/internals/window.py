"""Several batches in flight to one partition. The library would wait for each one's answer.

The broker appends batches only in the order of their sequence numbers, and recognises a repeat
of any of the last five. So all that is needed here is to repeat them in order.
"""

from collections import defaultdict, deque
from typing import Any

from kafka import TopicPartition
from kafka import errors as library
from kafka.producer.producer_batch import FinalState

_MOST_BATCHES = 4


def pipeline(sender: Any) -> None:
    window = _Window(sender)
    sender._accumulator.muted = window
    sender._accumulator.reenqueue = window.reenqueue
    sender._dispatch_error = window.dispatch_error


class _Window:
    """Takes the place of the library's set of muted partitions. Only its sender calls it."""

    def __init__(self, sender: Any) -> None:
        self._sender, self._accumulator = sender, sender._accumulator
        # In the order of their sequence numbers, from the first that the broker may not have.
        self._sent: dict[TopicPartition, deque[Any]] = defaultdict(deque)
        self._acknowledged: set[TopicPartition] = set()
        self._causes: dict[TopicPartition, Exception] = {}  # why that first one last failed
        self._dispatch = sender._dispatch_error

    def __contains__(self, where: TopicPartition) -> bool:
        """Whether the next batch must wait.

        Batches go singly after an error, and at first, when a broker takes any sequence number.
        """
        if not self._in_flight(where):
            return False
        sent = self._sent[where]
        is_smooth = where in self._acknowledged and not any(batch.in_retry() for batch in sent)
        return not is_smooth or len(sent) >= _MOST_BATCHES

    def add(self, where: TopicPartition) -> None:
        """A batch is about to be sent."""
        sent = self._sent[where]
        sent.extend([batch for batch in self._in_flight(where) if batch not in sent])

    def discard(self, where: TopicPartition) -> None:
        """A batch has had its answer."""
        sent = self._sent[where]
        while sent and sent[0].final_state == FinalState.SUCCEEDED:
            sent.popleft()
            self._acknowledged.add(where)

    def _in_flight(self, where: TopicPartition) -> list[Any]:
        return [batch for _, batch in self._sender._in_flight_batches.get(where, ())]

    def reenqueue(self, batch: Any) -> None:
        where = batch.topic_partition
        batch.retry()
        with self._accumulator._tp_lock(where):
            queue, sent = self._accumulator._batches[where], list(self._sent[where])
            queue.insert(sum(earlier in queue for earlier in sent[: sent.index(batch)]), batch)

    def dispatch_error(self, batch: Any, error: Exception, partition_response: Any) -> None:
        """A batch that is refused because an earlier one is missing shares that one's fate."""
        where = batch.topic_partition
        first = next(iter(self._sent[where]), batch)
        if first is batch:
            self._causes[where] = error
        elif isinstance(error, library.OutOfOrderSequenceNumberError):
            error = self._causes.get(where, error) if first.is_done else library.RetriableError()
        self._dispatch(batch, error, partition_response)
