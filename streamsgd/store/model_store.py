"""A model's own topics, as every reader of them needs them."""

from collections.abc import Collection, Iterable

from streamsgd.kafka.closing import Closing
from streamsgd.kafka.cluster import Bounds, Cluster, TopicInfo
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.reader import Reader
from streamsgd.kafka.writer import Writer
from streamsgd.store.barrier import ReadBarrier
from streamsgd.store.checkpoints import Latest, Stored
from streamsgd.store.commands import Commands
from streamsgd.store.topics import Topics


class ModelStore(Closing):
    def __init__(self, topics: Topics) -> None:
        self.topics = topics
        self.cluster = Cluster(topics.connection)
        self.reader = Reader(topics.connection)
        self.commands = Commands(self.cluster, self.reader, topics.commands)
        self.latest = Latest(self.cluster, self.reader, topics.state)

    def close(self) -> None:
        self.reader.close()
        self.cluster.close()

    def barrier(self, writer: Writer | None = None) -> ReadBarrier:
        return ReadBarrier(self.cluster, self.topics.commands, self.topics.state, writer=writer)

    def stored(
        self, partitions: Iterable[int], reached: ReadBarrier | None = None
    ) -> dict[int, Stored]:
        """The latest checkpoints of those of these partitions that have one."""
        self.commands.catch_up(reached)
        if not (wanted := self.commands.enrolled.intersection(partitions)):
            return {}
        self.latest.catch_up(wanted, reached)
        return {p: stored for p, stored in self.latest.stored.items() if p in wanted}

    def readable(self, partitions: Collection[int]) -> dict[int, Stored]:
        """The same without the corrupt ones, which are for their own learners to report."""
        found = self.stored(partitions) if partitions else {}
        return {p: stored for p, stored in found.items() if stored.is_intact}

    def read_all(self) -> None:
        """Bring `latest` up to all that was committed before this call, for every partition."""
        enrolled = None
        while enrolled != self.commands.enrolled:  # one may begin while the others are read
            self.barrier().wait()
            self.commands.catch_up()
            enrolled = set(self.commands.enrolled)
            self.latest.catch_up(enrolled)
            self.commands.catch_up()

    def describe_input(self) -> TopicInfo:
        if info := self.cluster.describe(self.topics.input):
            return info
        raise Unavailable(f"Topic {self.topics.input} is gone.")

    def input_bounds(self) -> dict[int, Bounds]:
        return self.cluster.bounds(self.topics.input, range(self.describe_input().partitions))
