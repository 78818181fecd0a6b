"""Generated rows, and topics that hold them."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl
from confluent_kafka import Producer

from streamsgd.formats.json.writing import messages_of
from streamsgd.formats.messages import Messages
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.writer import Writer

WIDTHS = (1, 20, 100)
_DISTINCT_VALUES = 2_000_000  # generated; a longer topic repeats them


def table(rows: int, features: int) -> pl.DataFrame:
    """Normal features with five decimals, and a linear target `y` with noise."""
    random = np.random.default_rng(features)
    x = random.normal(size=(rows, features))
    y = x @ random.normal(size=features) / features**0.5 + random.normal(size=rows)
    columns = {f"x{j}": x[:, j] for j in range(features)} | {"y": y}
    return pl.DataFrame({name: values.round(5) for name, values in columns.items()})


def counted(features: int) -> str:
    return f"{features} feature{'s' * (features > 1)}"


@dataclass(frozen=True)
class Feed:
    """A topic to drain."""

    servers: str
    topic: str
    rows: int
    features: int
    partitions: int


@contextmanager
def filled(
    servers: str,
    rows: int,
    features: int,
    encode: Callable[[pl.DataFrame], Messages] = messages_of,
    partitions: int = 1,
    producer: dict[str, object] | None = None,
) -> Iterator[Feed]:
    """A topic in batches of 1 MB, or as confluent-kafka writes it with the `producer` settings."""
    connection, topic = Connection.load(servers), f"bench-{uuid.uuid4().hex[:8]}"
    messages = encode(table(min(rows, _DISTINCT_VALUES // (features + 1)), features))
    rounds = -(-rows // len(messages))
    with Cluster(connection) as cluster:
        cluster.ensure([TopicSpec(topic, partitions)])
        if producer is None:
            with Writer(connection, topic) as writer:
                for _ in range(rounds):
                    writer.begin()
                    for partition in range(partitions):
                        dealt = np.arange(partition, len(messages), partitions)
                        writer.send_many(topic, messages[dealt], partition)
                    writer.commit()
        else:
            client = Producer(
                {"bootstrap.servers": servers, "queue.buffering.max.messages": 0, **producer}
            )
            for _ in range(rounds):
                for row in range(len(messages)):
                    client.produce(topic, messages.value(row))
                client.flush()
        yield Feed(servers, topic, rounds * len(messages), features, partitions)
        cluster.delete([topic])
