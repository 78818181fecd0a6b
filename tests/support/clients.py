"""Producing and consuming as a foreign program would: with librdkafka, not with our adapter."""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic, OffsetSpec

TIMEOUT_S = 30


def eventually(condition: Callable[[], Any], timeout_s: float = TIMEOUT_S) -> Any:
    """The condition's first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s"
        time.sleep(0.02)
    return result


def client_properties(bootstrap_servers: str) -> dict[str, Any]:
    return {"bootstrap.servers": bootstrap_servers, "log_level": 0, "retry.backoff.ms": 10}


def create_topic(
    bootstrap_servers: str, topic: str, partitions: int = 1, configs: dict[str, str] | None = None
) -> None:
    """Leaves an existing topic alone."""
    admin = AdminClient(client_properties(bootstrap_servers))
    try:
        creation = admin.create_topics([NewTopic(topic, partitions, config=configs or {})])
        creation[topic].result(TIMEOUT_S)
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            raise
    eventually(lambda: _led_partitions(admin, topic))


def add_partitions(bootstrap_servers: str, topic: str, total: int) -> None:
    admin = AdminClient(client_properties(bootstrap_servers))
    admin.create_partitions([NewPartitions(topic, total)])[topic].result(TIMEOUT_S)
    eventually(lambda: _led_partitions(admin, topic) == total)


def delete_records(bootstrap_servers: str, topic: str, below: int, partition: int = 0) -> None:
    """Move the log's start, as retention would."""
    admin = AdminClient(client_properties(bootstrap_servers))
    for deletion in admin.delete_records([TopicPartition(topic, partition, below)]).values():
        deletion.result(TIMEOUT_S)


def produce(
    bootstrap_servers: str,
    topic: str,
    values: Iterable[Any],
    partitions: int = 1,
    *,
    partition: int | None = None,
    keys: Sequence[bytes | None] | None = None,
    timestamps_ms: Sequence[int] | None = None,
    headers: dict[str, bytes] | None = None,
    compression: str = "none",
    transaction: str | None = None,
    properties: dict[str, Any] | None = None,
) -> None:
    """Send bytes and None as they are, and other values as JSON. Creates a missing topic.

    Value `i` goes to `partition`, or else to partition `i % partitions`. A `transaction` is
    "commit", "abort" or "open".
    """
    create_topic(bootstrap_servers, topic, partitions)
    config = client_properties(bootstrap_servers) | {
        "enable.idempotence": True,
        "delivery.report.only.error": True,
        "compression.type": compression,
        "queue.buffering.max.messages": 0,
        **({"transactional.id": uuid.uuid4().hex} if transaction else {}),
        **(properties or {}),
    }
    failures = []
    producer = Producer(config | {"on_delivery": lambda error, _: failures.append(error)})
    producer.list_topics(topic, TIMEOUT_S)  # or it would wait a second before it first asks
    if transaction:
        producer.init_transactions(TIMEOUT_S)
        producer.begin_transaction()
    for i, value in enumerate(values):
        data = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
        to = i % partitions if partition is None else partition
        key, time_ms = keys[i] if keys else None, timestamps_ms[i] if timestamps_ms else 0
        producer.produce(topic, data, key, to, timestamp=time_ms, headers=headers)
    assert producer.flush(TIMEOUT_S) == 0
    assert not any(failures), failures
    if transaction == "commit":
        producer.commit_transaction(TIMEOUT_S)
    elif transaction == "abort":
        producer.abort_transaction(TIMEOUT_S)


def consume(
    bootstrap_servers: str, topic: str, *, isolation: str = "read_committed"
) -> list[Message]:
    """All that the topic holds now, by partition and offset."""
    config = client_properties(bootstrap_servers) | {
        "group.id": uuid.uuid4().hex,
        "isolation.level": isolation,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "check.crcs": True,
        "fetch.wait.max.ms": 10,
        "fetch.queue.backoff.ms": 10,
    }
    messages = []
    with closing(Consumer(config)) as consumer:
        unfinished = set(_partitions(consumer, topic))
        consumer.assign([TopicPartition(topic, p, OFFSET_BEGINNING) for p in unfinished])
        while unfinished:
            message = consumer.poll(TIMEOUT_S)
            assert message is not None, f"{topic} gave nothing for {TIMEOUT_S} s"
            if message.error() is None:
                messages.append(message)
            elif message.error().code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.partition())
            else:
                raise KafkaException(message.error())
    return sorted(messages, key=lambda message: (message.partition(), message.offset()))


def committed_offset(bootstrap_servers: str, group: str, topic: str, partition: int = 0) -> int:
    """The group's offset as a lag tool sees it; negative if there is none."""
    with closing(Consumer(client_properties(bootstrap_servers) | {"group.id": group})) as consumer:
        return consumer.committed([TopicPartition(topic, partition)], TIMEOUT_S)[0].offset


def _led_partitions(admin: AdminClient, topic: str) -> int:
    """0 until every leader answers, which can be a while after the metadata names it.

    A leader that refuses a new producer's first batch may take its second. librdkafka then reports
    the first as delivered too, and it is lost.
    """
    ends = {TopicPartition(topic, p): OffsetSpec.latest() for p in _partitions(admin, topic)}
    answers = admin.list_offsets(ends).values() if ends else ()
    return 0 if any(answer.exception(TIMEOUT_S) for answer in answers) else len(ends)


def _partitions(client: AdminClient | Consumer, topic: str) -> list[int]:
    # Asking for this one topic alone could create it.
    found = client.list_topics(timeout=TIMEOUT_S).topics.get(topic)
    return list(found.partitions) if found else []
