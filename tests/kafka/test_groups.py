import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.reader import GroupReader
from tests.support.clients import add_partitions, create_topic, eventually, produce
from tests.support.reading import await_shares, numbered, poll_until, values_of

MEMBER = """
import sys
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.reader import GroupReader

servers, topic, session_ms = sys.argv[1:]
reader = GroupReader(Connection(servers, session_timeout_ms=int(session_ms)), topic, topic)
while not reader.assignment():
    reader.poll(1)
print("joined", flush=True)
while True:
    reader.poll(1)
"""
LONGER_THAN_ANY_TEST_MS = 600_000


@contextmanager
def member_process(connection, topic, session_ms):
    command = [sys.executable, "-c", MEMBER, connection.bootstrap_servers, topic, str(session_ms)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"joined"
            yield process
        finally:
            process.kill()


@pytest.fixture
def join(connection, topic):
    create_topic(connection.bootstrap_servers, topic, partitions=2)
    # Only leaving, never a timeout, can end these memberships.
    patient = replace(connection, session_timeout_ms=LONGER_THAN_ANY_TEST_MS)
    return lambda: GroupReader(patient, topic, topic)


def test_a_partition_yields_nothing_until_sought_or_while_paused(bootstrap_servers, join, topic):
    produce(bootstrap_servers, topic, numbered(6), partitions=2)
    with join() as reader:
        await_shares([reader], 2)
        assert reader.poll(0.1) == []
        reader.seek(1, 1)
        assert values_of(poll_until(reader, 2)) == [b"3", b"5"]
        reader.pause(1)
        produce(bootstrap_servers, topic, [b"later"], partition=1)
        assert reader.poll(0.1) == []
        reader.resume(1)
        assert values_of(poll_until(reader, 1)) == [b"later"]


def test_only_a_partition_that_was_away_gets_a_new_token(bootstrap_servers, join, topic):
    with join() as first:
        [before] = await_shares([first], 2)
        first.seek(0, 0)
        first.seek(1, 0)
        with join() as second:  # comes and goes while the first does not poll
            [moved] = eventually(second.assignment)
        [after] = await_shares([first], 2)
        kept = 1 - moved
        assert (after[kept] == before[kept], after[moved] == before[moved]) == (True, False)
        produce(bootstrap_servers, topic, numbered(2), partitions=2)
        assert [part.partition for part in poll_until(first, 1) + first.poll(0.1)] == [kept]


def test_a_member_that_the_group_dropped_joins_again_with_new_tokens(connection, join, topic):
    with join() as reader, Cluster(connection) as cluster:
        [before] = await_shares([reader], 2)
        cluster.remove_members(topic, list(cluster.group_members(topic)))
        eventually(lambda: reader.assignment() != before)
        [after] = await_shares([reader], 2)
        assert not set(before.values()) & set(after.values())


def test_closing_leaves_the_group(connection, join, topic):
    with Cluster(connection) as cluster:
        assert not cluster.group_is_active(topic)
        with join() as reader:
            await_shares([reader], 2)
            assert cluster.group_is_active(topic)
        assert not cluster.group_is_active(topic)


def test_added_partitions_are_picked_up(bootstrap_servers, join, topic):
    with join() as reader:
        await_shares([reader], 2)
        add_partitions(bootstrap_servers, topic, 3)
        await_shares([reader], 3)


def test_a_restart_does_not_wait_for_the_session_of_its_killed_self(connection, join, topic):
    with member_process(connection, topic, LONGER_THAN_ANY_TEST_MS):
        pass
    with join() as reader:
        await_shares([reader], 2)


def test_a_live_process_keeps_its_share_until_it_falls_silent(connection, join, topic):
    with member_process(connection, topic, 2000) as process, Cluster(connection) as cluster:
        [other] = cluster.group_members(topic)
        with join() as reader:
            assert len(eventually(reader.assignment)) == 1
            assert other in cluster.group_members(topic)
            psutil.Process(process.pid).suspend()
            await_shares([reader], 2)
