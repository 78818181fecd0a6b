"""The library's consumer, handing over whole fetch responses instead of single records.

It keeps the connections, leader changes and the detection of truncated logs. Its `poll` is not
used: that can spin for ever after a bad batch, and fails on markers that compaction has emptied.
"""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from kafka import KafkaConsumer, TopicPartition
from kafka import errors as library
from kafka.consumer.fetcher import Fetcher
from kafka.protocol.consumer import FetchRequest
from kafka.structs import OffsetAndMetadata

from streamsgd.errors import StreamsgdError
from streamsgd.formats.messages import Messages
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.internals.network import TIMEOUT_S, client_config, close_client
from streamsgd.kafka.record_batches import NO_LIMIT, DamagedBatch, Records, UnreadableBatch

# What is asked for at a time, in bytes after decompression: of one partition, and of all brokers.
_PARTITION_BYTES = 16 * 2**20
_FETCH_BYTES = 32 * 2**20
_OVERSHOOT = 1.5  # what decompresses to more than so many times that is left for the next fetch
_LONGEST_POLL_S = 0.5
_FETCH_BY_ID_VERSION = 13
_RETRY_S = 0.02


@dataclass(frozen=True)
class Fetched:
    """The next committed messages of one partition; none if only markers were passed."""

    topic: str
    partition: int
    messages: Messages
    next_offset: int  # past markers and aborted batches
    end_offset: int  # the last stable offset


class Consumer:
    def __init__(self, connection: Connection, **config: Any) -> None:
        self.library = KafkaConsumer(
            **client_config(connection) | config,
            isolation_level="read_committed",
            enable_auto_commit=False,
            auto_offset_reset="none",
            # So that every response speaks of every partition, and silence means an outage.
            enable_incremental_fetch_sessions=False,
            metadata_max_age_ms=3000,
        )
        self._subscription = self.library._subscription
        self._fetcher = _Fetcher(self.library._client, self._subscription, **self.library.config)
        self._cluster = self.library._client.cluster
        # It would fail inside the library's metadata loop, where nobody hears of it.
        self._cluster._listeners.clear()
        self._silent_s: dict[TopicPartition, float] = {}
        self._checked_at = self._moved_at = self._retry_at = time.monotonic()
        self._woken = threading.Event()
        self._interrupted = False
        self._compression_ratio = 1.0  # of the last messages

    def assign(self, partitions: Collection[TopicPartition]) -> None:
        self.library.assign(partitions)

    def seek(self, where: TopicPartition, offset: int) -> None:
        if state := self._touch(where):
            state.seek(offset)

    def set_paused(self, where: TopicPartition, paused: bool) -> None:
        state = self._subscription.assignment.get(where)
        if state and state.paused != paused:
            self._touch(where)
            state.paused = paused

    def interrupt(self) -> None:
        """Make the present or next `poll` return. Any thread may call this."""
        self._interrupted = True
        self._moved_at = time.monotonic()
        self._woken.set()

    def poll(self, timeout_s: float, end: int = NO_LIMIT) -> list[Fetched]:
        """What has arrived below offset `end`. The next fetch is under way on return.

        It is at most `_OVERSHOOT * _FETCH_BYTES` and one record batch, however they are compressed.
        """
        deadline = time.monotonic() + timeout_s
        while True:
            self._woken.clear()
            self._check_cluster()
            self._check_positions()
            fetched = self._take_responses(end)
            if any(part.next_offset >= end for part in fetched):
                return fetched
            all_asked = self._send_fetches()
            left_s = deadline - time.monotonic()
            if fetched or left_s <= 0 or self._interrupted:
                self._interrupted = False
                return fetched
            self._woken.wait(min(left_s, _LONGEST_POLL_S if all_asked else _RETRY_S))

    def close(self) -> None:
        close_client(self.library._client)

    def _touch(self, where: TopicPartition) -> Any:
        self._moved_at = time.monotonic()
        self._silent_s.pop(where, None)
        return self._subscription.assignment.get(where)

    def _wanted(self) -> dict[TopicPartition, Any]:
        with self._subscription._lock:
            states = self._subscription.assignment.items()
            return {where: state for where, state in states if state.position and not state.paused}

    def _send_fetches(self) -> bool:
        """Ask each broker that has no fetch outstanding. False if some cannot be asked yet."""
        leaders = set(map(self._cluster.leader_for_partition, self._wanted()))
        if leaders <= self._fetcher._nodes_with_pending_fetch_requests:
            return True
        if time.monotonic() < self._retry_at:
            return False
        # A partition that is added or resumed waits behind the long poll of the others. Such
        # moves come in bursts, so polls are short after one and then grow.
        wait_s = min(max((time.monotonic() - self._moved_at) / 4, 0.005), _LONGEST_POLL_S)
        self._fetcher.config.update(
            fetch_max_wait_ms=int(wait_s * 1000),
            # A broker counts compressed bytes. It sends one batch, whatever the limits.
            max_partition_fetch_bytes=int(self._partition_bytes() / self._compression_ratio),
            fetch_max_bytes=int(_FETCH_BYTES / len(leaders) / self._compression_ratio),
        )
        for response in self._fetcher.send_fetches():
            response.add_both(lambda _: self._woken.set())
        return bool(leaders <= self._fetcher._nodes_with_pending_fetch_requests)

    def _partition_bytes(self) -> int:
        """Less while some are paused: all may come to wait, each with its last fetch in memory."""
        with self._subscription._lock:
            paused = [state.paused for state in self._subscription.assignment.values()]
        share = 2 * _FETCH_BYTES // len(paused) if any(paused) else _PARTITION_BYTES
        return min(share, _PARTITION_BYTES)

    def _take_responses(self, end: int) -> list[Fetched]:
        taken, taken_bytes, used_bytes = [], 0, 0
        most_bytes = _OVERSHOOT * self._partition_bytes()
        while self._fetcher._completed_fetches:
            response = self._fetcher._completed_fetches.popleft()
            where, data = response.topic_partition, response.partition_data
            with self._subscription._lock:
                state = self._subscription.assignment.get(where)
                own_reader = self._fetcher._parse_fetched_data(response)
            if own_reader is not None:
                own_reader.drain()  # or its cycle of references would keep the response's bytes
                self._silent_s.pop(where, None)
                room_bytes = int(min(most_bytes, _OVERSHOOT * _FETCH_BYTES - taken_bytes))
                if data.records and room_bytes > 0:
                    records = _records(where, data, response.fetched_offset, end, room_bytes)
                    taken.append((where, state, records, data.last_stable_offset))
                    taken_bytes += len(records.messages.data)
                    used_bytes += records.used_bytes
            elif data.error_code:
                self._retry_at = time.monotonic() + _RETRY_S
        if taken:
            self._compression_ratio = max(taken_bytes / used_bytes, 1.0)
        # Positions move last, so that an error in one partition skips nothing in another.
        fetched = []
        for where, state, records, end_offset in taken:
            state.position = OffsetAndMetadata(records.next_offset, "", records.leader_epoch)
            # A response has a size limit, so the partitions must take turns at its front.
            self._subscription.move_partition_to_end(where)
            topic, partition = where
            fetched.append(
                Fetched(topic, partition, records.messages, records.next_offset, end_offset)
            )
        return fetched

    def _check_positions(self) -> None:
        """After a change of leader, the library compares logs in the background."""
        self._fetcher.maybe_validate_positions()
        try:
            self._fetcher.validate_offsets_if_needed()
        except library.LogTruncationError as error:
            where = next(iter(error.divergent_offsets))
            if state := self._wanted().get(where):
                raise OffsetGap(where.topic, where.partition, state.position.offset) from None

    def _check_cluster(self) -> None:
        """Raise for the troubles that the library would only log, and retry for ever."""
        if denied := self._cluster.unauthorized_topics & self._cluster._topics:
            raise library.TopicAuthorizationFailedError(denied)
        now = time.monotonic()
        # Time that the caller spent elsewhere is not the cluster's silence.
        waited_s, self._checked_at = min(now - self._checked_at, 1.0), now
        self._silent_s = {
            where: self._silent_s.get(where, 0) + waited_s for where in self._wanted()
        }
        for (topic, partition), silent_s in self._silent_s.items():
            if silent_s > TIMEOUT_S:
                raise Unavailable(
                    f"No broker has served {topic}[{partition}] for {silent_s:.0f} s."
                )
        for topic in {where.topic for where in self._silent_s}:
            topic_id = self._cluster.topic_id(topic)
            if topic_id and self._fetcher.topic_ids.setdefault(topic, topic_id) != topic_id:
                raise Unavailable(f"Topic {topic} was deleted and created again while being read.")


class _Fetcher(Fetcher):  # type: ignore[misc]
    """Asks for topics by the id that they first had, where the brokers allow (from Kafka 3.1).

    By name, a topic that was deleted and created again would be read on from the old offset.
    """

    def __init__(self, *parts: Any, **config: Any) -> None:
        super().__init__(*parts, **config)
        self.topic_ids: dict[str, UUID] = {}

    def _create_fetch_requests(self) -> Any:
        requests = super()._create_fetch_requests()
        if self._manager.broker_version_data.api_version(FetchRequest) >= _FETCH_BY_ID_VERSION:
            for request, _ in requests.values():
                request.API_VERSION = _FETCH_BY_ID_VERSION
                for asked in request.topics:
                    present_id = self._manager.cluster.topic_id(asked.topic)
                    asked.topic_id = self.topic_ids.setdefault(asked.topic, present_id)
        return requests

    def _handle_fetch_response(self, node: int, offsets: Any, sent: float, response: Any) -> None:
        names = {topic_id: topic for topic, topic_id in self.topic_ids.copy().items()}
        for answered in response.responses:
            answered.topic = answered.topic or names[answered.topic_id]
        super()._handle_fetch_response(node, offsets, sent, response)


def _records(where: TopicPartition, data: Any, start: int, end: int, enough_bytes: int) -> Records:
    aborted = [(t.producer_id, t.first_offset) for t in data.aborted_transactions or ()]
    try:
        return Records(data.records, start, end, aborted, enough_bytes)
    except UnreadableBatch as error:
        kind = Unavailable if isinstance(error, DamagedBatch) else StreamsgdError
        raise kind(f"Cannot read {where.topic}[{where.partition}]: {error}.") from None
