"""Knowing when a reader can see all that has been committed."""

import time

from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.writer import Writer

_OPEN_TRANSACTION_TIMEOUT_S = 30.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.1


class ReadBarrier:
    """The present ends of some of our topics.

    An open transaction hides all that follows it, committed or not. So what was committed before
    now can be read only once the transactions that are open now have ended.

    Whoever is to write on from what it reads gives its `writer`, so that the ends are certain.
    """

    def __init__(self, cluster: Cluster, *topics: str, writer: Writer | None = None) -> None:
        self._cluster = cluster
        self._deadline = time.monotonic() + _OPEN_TRANSACTION_TIMEOUT_S
        if writer:
            self.ends = writer.ends_of(topics)
            self._hidden_ends = dict(self.ends)
        else:
            bounds = {topic: cluster.bounds(topic, [0])[0] for topic in topics}
            self.ends = {topic: b.end for topic, b in bounds.items()}
            self._hidden_ends = {t: b.end for t, b in bounds.items() if b.stable_end < b.end}

    def is_reached(self) -> bool:
        for topic, end in list(self._hidden_ends.items()):
            if self._cluster.bounds(topic, [0])[0].stable_end >= end:
                del self._hidden_ends[topic]
            elif time.monotonic() > self._deadline:
                raise Unavailable(f"A transaction has stayed open on {topic}.")
        return not self._hidden_ends

    def wait(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self.is_reached():
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)


def readable_range(
    cluster: Cluster, topic: str, reached: ReadBarrier | None = None
) -> tuple[int, int]:
    """The offsets of one of our topics that can be read without waiting."""
    bounds = cluster.bounds(topic, [0])[0]
    return bounds.start, max(bounds.stable_end, reached.ends[topic] if reached else 0)


def committed_range(cluster: Cluster, topic: str, writer: Writer | None = None) -> tuple[int, int]:
    """Offsets that hold every transaction which was committed before this call."""
    barrier = ReadBarrier(cluster, topic, writer=writer)
    barrier.wait()
    return readable_range(cluster, topic, barrier)
