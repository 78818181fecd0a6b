import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kafka import errors as library

from streamsgd.errors import StreamsgdError
from streamsgd.formats.messages import CONTROL_HEADER, Messages
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.errors import Fenced, Unavailable
from streamsgd.kafka.internals import producer
from streamsgd.kafka.reader import GroupReader
from streamsgd.kafka.writer import Writer
from tests.support.clients import committed_offset, consume, create_topic, eventually
from tests.support.reading import await_shares, numbered


@pytest.fixture
def writer(connection, topic):
    create_topic(connection.bootstrap_servers, topic, partitions=4)
    with Writer(connection, topic) as writer:
        yield writer


@pytest.fixture
def committed(connection, topic):
    """The topic's messages once no transaction is open in it."""

    def read():
        with Cluster(connection) as cluster:
            bounds = lambda: cluster.bounds(topic, range(4)).values()  # noqa: E731
            eventually(lambda: all(b.stable_end == b.end for b in bounds()))
        return consume(connection.bootstrap_servers, topic)

    return read


def test_single_and_many_messages_keep_their_order(writer, topic, committed):
    many = [b"%0100d" % i for i in range(120_000)]  # more than may be unconfirmed
    writer.begin()
    writer.send(topic, b"first", control=True)
    writer.send_many(topic, Messages.of(many))
    writer.send(topic, b"x" * 700_000, key=b"large")
    writer.send(topic, None)
    writer.send_many(topic, Messages.of([b"a", b"skipped", b"b"], keys=[b"k", b"l", None])[::2])
    writer.send_many(topic, Messages.of([]))
    writer.commit()
    messages = committed()
    assert [m.value() for m in messages] == [b"first", *many, b"x" * 700_000, None, b"a", b"b"]
    assert messages[0].headers() == [(CONTROL_HEADER, b"")]
    assert (messages[1].headers(), messages[-4].key()) == (None, b"large")
    assert [m.key() for m in messages[-2:]] == [b"k", None]
    assert abs(messages[1].timestamp()[1] / 1000 - time.time()) < 600


def test_an_empty_transaction_commits(writer):
    for _ in range(2):
        writer.begin()
        writer.commit()


def test_closing_without_a_commit_publishes_nothing(connection, writer, topic, committed):
    writer.begin()
    writer.send(topic, b"never")
    eventually(lambda: consume(connection.bootstrap_servers, topic, isolation="read_uncommitted"))
    writer.close()
    assert committed() == []


@pytest.mark.parametrize("mid_transaction", [False, True])
def test_a_newer_writer_fences_the_older(connection, writer, topic, committed, mid_transaction):
    servers = connection.bootstrap_servers
    writer.begin()
    if mid_transaction:
        writer.send(topic, b"zombie")
        eventually(lambda: consume(servers, topic, isolation="read_uncommitted"))
    with Writer(connection, topic) as newer:
        with pytest.raises(Fenced, match=topic):
            writer.send_many(topic, Messages.of([b"zombie"]))
            writer.commit()
        writer.close()
        newer.begin()
        newer.send(topic, b"owner")
        newer.commit()
    assert [m.value() for m in committed()] == [b"owner"]


def test_a_refused_message_fails_the_whole_transaction(connection, writer, topic, committed):
    small = f"{topic}.small"
    create_topic(connection.bootstrap_servers, small, configs={"max.message.bytes": "1000"})
    writer.begin()
    writer.send(topic, b"fits")
    writer.send_many(small, Messages.of(numbered(1000)))
    with pytest.raises(StreamsgdError, match=r"max\.message\.bytes") as refusal:
        writer.commit()
    assert not isinstance(refusal.value, Unavailable)
    writer.close()
    assert committed() == []


def send_singly(writer, topic, values):
    for value in values:
        writer.send_many(topic, Messages.of([value]))


@pytest.mark.parametrize("fault", ["refusal", "lost connection"])
def test_batches_in_flight_are_repeated_in_order(monkeypatch, writer, topic, committed, fault):
    class PassingError(library.CorruptRecordError, library.RetriableError):
        """Lets a damaged copy stand for any refusal that is worth another try."""

    sender, whole, sendings = writer._producer._sender, producer._Prebuilt.buffer, itertools.count()
    followers = []

    def buffer(batch):
        if next(sendings) % 13 != 12:
            return whole(batch)
        followers.append(sum(map(len, sender._in_flight_batches.values())) - 1)
        if fault == "refusal":
            return bytes(whole(batch))[:-2] + b"!\0"
        for connection in sender._client._manager._conns.values():
            if connection.in_flight_requests:
                connection.transport._sock.shutdown(socket.SHUT_RDWR)
        return whole(batch)

    monkeypatch.setitem(library.kafka_errors, PassingError.errno, PassingError)
    monkeypatch.setattr(producer._Prebuilt, "buffer", buffer)
    writer.begin()
    send_singly(writer, topic, values := numbered(200))
    writer.commit()
    assert max(followers) > 0, "no fault came while several batches were in flight"
    assert [message.value() for message in committed()] == values


def test_batches_behind_a_refused_one_do_not_hide_its_cause(connection, writer, topic):
    small = f"{topic}.small"
    create_topic(connection.bootstrap_servers, small, configs={"max.message.bytes": "1000"})
    writer.begin()
    writer.send(small, b"fits")
    writer.commit()
    writer.begin()
    with pytest.raises(StreamsgdError, match=r"max\.message\.bytes"):
        send_singly(writer, small, [b"x" * 2000, *numbered(20)])
        writer.commit()


def test_threads_commit_offsets_through_a_rebalance(connection, topic, committed):
    create_topic(connection.bootstrap_servers, topic, partitions=4)
    rebalanced = threading.Event()

    def work(partition):
        with Writer(connection, f"{topic}-{partition}") as writer:
            count = 0
            while count < 5 or not rebalanced.is_set():
                count += 1
                writer.begin()
                writer.send(topic, b"x", partition=partition)
                writer.commit((reader, partition, count))
            return count

    with GroupReader(connection, topic, topic) as reader, ThreadPoolExecutor(4) as pool:
        await_shares([reader], 4)
        counts = pool.map(work, range(4))
        try:
            with GroupReader(connection, topic, topic) as newcomer:
                await_shares([reader, newcomer], 4)
        finally:
            rebalanced.set()
        counts = list(counts)
    assert len(committed()) == sum(counts)
    assert committed_offset(connection.bootstrap_servers, topic, topic, 3) == counts[3]


def test_closing_leaves_no_thread_behind(connection, topic):
    before = set(threading.enumerate())
    Writer(connection, topic).close()
    eventually(lambda: set(threading.enumerate()) <= before)
