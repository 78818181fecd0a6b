from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from streamsgd.formats.messages import Messages
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.reader import GroupReader, Reader
from streamsgd.kafka.writer import Writer
from streamsgd.services.broker import LocalBroker
from tests.support.brokers import ThreeBrokers
from tests.support.clients import consume, eventually, produce
from tests.support.reading import await_shares, numbered, poll_until, values_of


@pytest.mark.kafka
@pytest.mark.slow
def test_a_frozen_broker_makes_every_call_unavailable_and_no_close_hang(topic):
    with LocalBroker(heap_mb=300) as broker:
        connection = Connection.load(broker.bootstrap_servers)
        produce(broker.bootstrap_servers, topic, [b"a"])
        with (
            Cluster(connection) as cluster,
            Reader(connection) as reader,
            GroupReader(connection, topic, topic) as standby,
            Writer(connection, "sending") as sending,
            Writer(connection, "committing") as committing,
            ThreadPoolExecutor(5) as pool,
        ):
            reader.assign(topic, {0: 0})
            poll_until(reader, 1)
            await_shares([standby], 1)
            for writer in (sending, committing):
                writer.begin()
                writer.send(topic, b"b")
            psutil.Process(broker.pid).suspend()
            sending.send(topic, b"c")
            calls = [
                pool.submit(cluster.describe, topic),
                pool.submit(poll_until, reader, 1),
                pool.submit(poll_until, standby, 1),
                pool.submit(sending.commit),
                pool.submit(committing.commit, (standby, 0, 1)),
            ]
            assert [type(call.exception()) for call in calls] == [Unavailable] * len(calls)


@pytest.mark.kafka
@pytest.mark.slow
def test_a_log_that_lost_its_end_is_a_gap_even_after_it_has_grown_again(topic):
    with LocalBroker(heap_mb=300) as broker, Reader(Connection(broker.bootstrap_servers)) as reader:
        produce(broker.bootstrap_servers, topic, numbered(3))
        [segment] = (broker.directory / "data" / f"{topic}-0").glob("*.log")
        durable = segment.read_bytes()
        produce(broker.bootstrap_servers, topic, numbered(3))
        reader.assign(topic, {0: 0})
        poll_until(reader, 6)
        reader.poll(0.1)  # an empty fetch must not make it forget the leader's epoch
        broker.kill()
        segment.write_bytes(durable)
        broker.start()
        produce(broker.bootstrap_servers, topic, numbered(9))
        with pytest.raises(OffsetGap, match="offset 6"):
            poll_until(reader, 1)


@pytest.mark.kafka
@pytest.mark.slow
def test_nothing_is_lost_or_repeated_when_one_of_three_brokers_dies(topic):
    with ThreeBrokers() as three:
        connection = Connection.load(three.bootstrap_servers)
        with Cluster(connection) as cluster:
            cluster.ensure([TopicSpec(topic, 3)])  # each broker leads one partition
        received = []

        def write(step, crash=None):
            with Writer(connection, topic) as writer:
                writer.begin()
                for partition in range(3):
                    writer.send_many(topic, Messages.of([b"%d" % step]), partition)
                if crash:
                    crash()
                writer.commit()

        with Reader(connection) as reader:
            reader.assign(topic, dict.fromkeys(range(3), 0))
            write(0)
            received += values_of(poll_until(reader, 3))
            with suppress(Unavailable):  # then it is committed everywhere or nowhere
                write(1, crash=three.brokers[0].kill)
            write(2)
            while received.count(b"2") < 3:
                received += values_of(poll_until(reader, 1))
        stored = [message.value() for message in consume(three.bootstrap_servers, topic)]
        assert stored in ([b"0", b"1", b"2"] * 3, [b"0", b"2"] * 3)
        assert sorted(received) == sorted(stored)


@pytest.mark.kafka
@pytest.mark.slow
def test_batches_in_flight_keep_their_order_when_their_leader_dies(topic):
    values, is_committed = numbered(3000), False
    with ThreeBrokers() as three:
        connection = Connection.load(three.bootstrap_servers)
        with (
            suppress(Unavailable),  # if a new leader is slow to come
            Cluster(connection) as cluster,
            Writer(connection, topic) as writer,
        ):
            cluster.ensure([TopicSpec(topic, 3)])  # each broker leads one partition
            writer.begin()
            for number, value in enumerate(values):
                writer.send_many(topic, Messages.of([value]), number % 3)
                if number == len(values) // 2:
                    eventually(lambda: all(b.end for b in cluster.bounds(topic, range(3)).values()))
                if number == len(values) * 3 // 4:
                    three.brokers[0].kill()
            writer.commit()
            is_committed = True
        Writer(connection, topic).close()  # which waits for the transaction's end
        stored = consume(three.bootstrap_servers, topic)
    dealt = [[m.value() for m in stored if m.partition() == partition] for partition in range(3)]
    assert dealt == [values[partition::3] for partition in range(3)] or not (stored or is_committed)
