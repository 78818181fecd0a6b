"""Reading committed messages, from offsets that the caller chooses."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from kafka import TopicPartition

from streamsgd.kafka.closing import Closing
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.eviction import evict_dead_members, own_client_id
from streamsgd.kafka.internals.consumer import Consumer, Fetched
from streamsgd.kafka.internals.membership import Member
from streamsgd.kafka.translation import translated

__all__ = ["Fetched", "GroupReader", "Reader"]


class Reader(Closing):
    """Follows partitions, and reads ranges of them. It connects at its first use."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._assigned: set[TopicPartition] = set()
        self._consumers: list[Consumer] = []

    def assign(self, topic: str, offsets: Mapping[int, int]) -> None:
        """Follow these partitions too, or move on in them, each from its offset."""
        if not offsets:
            return
        starts = {TopicPartition(topic, p): int(offset) for p, offset in offsets.items()}
        with translated(f"reading {topic}", topic=topic):
            self._following.assign(self._assigned | starts.keys())
        self._assigned.update(starts)
        for where, offset in starts.items():
            self._following.seek(where, offset)

    def set_paused(self, topic: str, partition: int, paused: bool) -> None:
        self._following.set_paused(TopicPartition(topic, partition), paused)

    def poll(self, timeout_s: float) -> list[Fetched]:
        with translated("reading"):
            return self._following.poll(timeout_s)

    def read(
        self, topic: str, partition: int, start: int, end: int, timeout_s: float = 30
    ) -> Iterator[Fetched]:
        """Offsets from `start` and below `end`. It waits `timeout_s` at most for each step."""
        where, start, end = TopicPartition(topic, partition), int(start), int(end)
        while start < end:
            with translated(f"reading {topic}", topic=topic):
                # Another range may have been read since the last step.
                self._ranging.assign([where])
                self._ranging.seek(where, start)
                fetched = self._ranging.poll(timeout_s, end)
            if not fetched:
                raise Unavailable(
                    f"{topic}[{partition}] gave nothing from offset {start} for {timeout_s:g} s. "
                    "A transaction may still be open there."
                )
            start = fetched[0].next_offset
            yield fetched[0]

    def close(self) -> None:
        while self._consumers:
            self._consumers.pop().close()

    @cached_property
    def _following(self) -> Consumer:
        return self._connect()

    @cached_property
    def _ranging(self) -> Consumer:
        """Has connections of its own, where no long poll is in the way."""
        return self._connect()

    def _connect(self) -> Consumer:
        self._consumers.append(Consumer(self._connection))
        return self._consumers[-1]


class GroupReader(Closing):
    """Shares a topic's partitions with the other members of a consumer group.

    Partitions come and go in the background. One that is won yields nothing until `seek`, and
    calls about one that has just gone do nothing.
    """

    def __init__(self, connection: Connection, group: str, topic: str) -> None:
        self.group, self.topic = group, topic
        with translated(f"joining group {group}", topic=topic, group=group):
            self._member = Member(connection, own_client_id(connection), group, topic)
        try:
            evict_dead_members(connection, group)
        except BaseException:
            self.close()
            raise

    def poll(self, timeout_s: float) -> list[Fetched]:
        """Returns early, perhaps with nothing, after a rebalance."""
        with translated(f"reading {self.topic}", topic=self.topic, group=self.group):
            self._member.check()
            return self._member.consumer.poll(timeout_s)

    def assignment(self) -> dict[int, int]:
        """Each owned partition with a token, which changes if it was away in between."""
        return self._member.assignment()

    def seek(self, partition: int, offset: int) -> None:
        """Read on from this offset, also if the partition was paused."""
        self._member.seek(partition, int(offset))

    def pause(self, partition: int) -> None:
        self._member.consumer.set_paused(TopicPartition(self.topic, partition), True)

    def resume(self, partition: int) -> None:
        self._member.consumer.set_paused(TopicPartition(self.topic, partition), False)

    def close(self) -> None:
        """Leave the group at once."""
        self._member.close()
