"""Finding the last checkpoint, however the state topic has come to look."""

import json
from dataclasses import replace

import numpy as np
import pytest

from streamsgd.engine.migration import FORMAT
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.writer import Writer
from streamsgd.services.broker import LocalBroker
from streamsgd.store.checkpoints import Packed
from streamsgd.store.model_store import ModelStore
from tests.support.clients import consume, create_topic, eventually, produce
from tests.support.learners import (
    bits_of,
    checkpoints_of,
    learn_until_idle,
    report,
    rows,
    send,
    unbroken_bits,
)


def rewrite(topics, checkpoint, times: int) -> None:
    """Commit a checkpoint again and again, as a learner does over time."""
    packed = Packed.of(checkpoint)
    with Writer(topics.connection, topics.transactional_id(packed.head.partition)) as writer:
        for _ in range(times):
            writer.begin()
            packed.send(writer, topics.state)
            writer.commit()


def test_k5_a_checkpoint_above_a_megabyte_is_restored_whole(topics):
    x = np.random.default_rng(0).normal(size=(1300, 560)).round(3).tolist()
    data = [{f"x{j}": value for j, value in enumerate(row)} | {"y": sum(row)} for row in x]
    for part in (data[:1100], data[1100:]):
        send(topics, part)
        learn_until_idle(topics, max_terms=600)
    assert len(checkpoints_of(topics)[0].to_bytes()) > 2**20
    assert bits_of(topics) == unbroken_bits(topics, max_terms=600)


@pytest.mark.parametrize("ending", ["aborted", "left open"])
def test_k9_a_checkpoint_that_was_not_committed_is_not_used(topics, ending):
    send(topics, rows(1500))
    learn_until_idle(topics)
    wrong = checkpoints_of(topics)[0]
    wrong.position.next_offset = 1900
    servers = topics.connection.bootstrap_servers
    with Writer(topics.connection, topics.transactional_id(0)) as crashing:
        crashing.begin()
        Packed.of(wrong).send(crashing, topics.state)
        eventually(
            lambda: (
                b":1900" in consume(servers, topics.state, isolation="read_uncommitted")[-1].value()
            )
        )
        if ending == "aborted":
            crashing.close()
        send(topics, rows(500, seed=1))
        learn_until_idle(topics)
    assert report(topics).rows_learned == 2000
    assert bits_of(topics) == unbroken_bits(topics)


@pytest.mark.slow
def test_k9_a_compacted_state_topic_gives_the_last_checkpoints(topics):
    eager = {"log.cleaner.backoff.ms": "100", "log.cleaner.min.cleanable.ratio": "0.01"}
    with LocalBroker(properties=eager, heap_mb=400) as broker:
        servers = broker.bootstrap_servers
        topics = replace(topics, connection=Connection.load(servers))
        configs = {"cleanup.policy": "compact", "segment.ms": "50", "delete.retention.ms": "0"}
        create_topic(servers, topics.state, configs=configs)
        for seed in range(3):
            send(topics, rows(1000, seed), partitions=2)
            learn_until_idle(topics)
        busy = checkpoints_of(topics)[0]

        def is_compacted() -> bool:
            rewrite(topics, busy, times=1)
            return [message.key() for message in consume(servers, topics.state)].count(b"1") == 1

        eventually(is_compacted, 60)
        send(topics, rows(1000, seed=3), partitions=2)
        learn_until_idle(topics)
        assert bits_of(topics) == unbroken_bits(topics)


def test_only_the_end_of_an_old_state_topic_is_read(topics):
    send(topics, rows(1500))
    learn_until_idle(topics)
    checkpoint, servers = checkpoints_of(topics)[0], topics.connection.bootstrap_servers
    produce(servers, topics.state, [b"a checkpoint of long ago"], keys=[b"5"])
    rewrite(topics, checkpoint, times=30)
    with ModelStore(topics) as store:
        assert store.stored([0, 1]).keys() == {0}  # 1 has never had a checkpoint
        assert 5 not in store.latest.stored


def test_a_quiet_partition_is_found_behind_a_busy_one(topics):
    send(topics, rows(3000), partitions=2)
    learn_until_idle(topics)
    before = bits_of(topics)
    rewrite(topics, checkpoints_of(topics)[0], times=60)
    assert bits_of(topics) == before


def test_a_newer_format_is_refused(topics):
    send(topics, rows(100))
    learn_until_idle(topics)
    head = json.dumps({"format": FORMAT + 1}).encode()
    produce(topics.connection.bootstrap_servers, topics.state, [head], keys=[b"0"])
    for use in (learn_until_idle, report):
        with pytest.raises(StreamsgdError, match=rf"format {FORMAT + 1}.*Upgrade streamsgd"):
            use(topics)


def test_a_state_topic_that_would_expire_is_refused(topics):
    create_topic(topics.connection.bootstrap_servers, topics.state)
    send(topics, rows(10))
    with pytest.raises(StreamsgdError, match=r"cleanup\.policy=delete"):
        learn_until_idle(topics)
