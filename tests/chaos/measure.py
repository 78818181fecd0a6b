"""The figures of docs/guarantees.md, at default settings: python -m tests.chaos.measure"""

import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import psutil
from confluent_kafka import Producer

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.writer import Writer
from streamsgd.services.broker import LocalBroker
from streamsgd.store.checkpoints import Packed
from streamsgd.store.following import Follower
from streamsgd.store.model_store import ModelStore
from streamsgd.store.topics import Topics
from tests.chaos.feed import feed
from tests.support.clients import client_properties, create_topic, eventually
from tests.support.learners import await_caught_up, checkpoints_of, rows, send, started

_REPEATS = 3
_OLD_CHECKPOINTS = 100_000  # seven hours' worth


def _learner(topics: Topics):
    return started(topics, "learn", "--target", "y")


@contextmanager
def _flowing(topics: Topics, partitions: int) -> Iterator[None]:
    stop, servers = threading.Event(), topics.connection.bootstrap_servers
    feeding = threading.Thread(target=feed, args=(servers, topics.input, partitions, 0, stop))
    feeding.start()
    try:
        yield
    finally:
        stop.set()
        feeding.join()


def _print(what: str, seconds: list[float]) -> None:
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}, {len(seconds)} runs"
    print(f"{what}: {statistics.median(seconds):.2f} s ({spread})", flush=True)


def _recovery_s(topics: Topics, standby: bool) -> float:
    """From SIGKILL until a checkpoint holds a message that was sent after it."""
    with _learner(topics) as first, ExitStack() as later, ModelStore(topics) as store:
        eventually(lambda: "Learning" in first.stderr.readline())
        if standby:
            later.enter_context(_learner(topics))
            eventually(lambda: len(store.cluster.group_members(topics.prefix)) == 2)
        time.sleep(1.5)
        first.kill()
        killed_s = time.monotonic()
        if not standby:
            later.enter_context(_learner(topics))
        send(topics, rows(1))
        await_caught_up(topics)
        return time.monotonic() - killed_s


def recovery(topics: Topics) -> None:
    send(topics, rows(2000))
    with _flowing(topics, 1):
        _print("restart", [_recovery_s(topics, False) for _ in range(_REPEATS)])
        _print("standby", [_recovery_s(topics, True) for _ in range(_REPEATS)])
        with Writer(topics.connection, topics.transactional_id(0)) as writer:
            packed = Packed.of(checkpoints_of(topics)[0])
            for _ in range(_OLD_CHECKPOINTS // 1000):
                writer.begin()
                for _ in range(1000):
                    packed.send(writer, topics.state)
                writer.commit()
        _print("restart, old topic", [_recovery_s(topics, False) for _ in range(_REPEATS)])


def _cpu_share(process: psutil.Process, seconds: float) -> float:
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def quiet(topics: Topics) -> None:
    send(topics, rows(2000))
    producer, delays = Producer(client_properties(topics.connection.bootstrap_servers)), []
    with _learner(topics) as learner, Follower(topics) as follower:
        await_caught_up(topics)
        for count in range(2001, 2022):
            time.sleep(0.37)
            sent_s = time.monotonic()
            producer.produce(topics.input, b'{"x": 1, "y": 3}')
            producer.flush()
            while not (follower.poll(1) and follower.model().version.offset(0) == count):
                pass
            delays.append(time.monotonic() - sent_s)
        _print("from a message to the published model", delays[1:])  # the first one connects
        time.sleep(3)
        print(f"idle: {_cpu_share(psutil.Process(learner.pid), 10):.1%} of a core", flush=True)


def partitions(topics: Topics) -> None:
    for count in (1, 100):
        _cost_of(replace(topics, input=f"{topics.input}-{count}"), count)


def _cost_of(topics: Topics, count: int) -> None:
    create_topic(topics.connection.bootstrap_servers, topics.input, count)
    with _learner(topics) as learner, ModelStore(topics) as store:
        process, began_s = psutil.Process(learner.pid), time.monotonic()
        with _flowing(topics, count):
            time.sleep(0.5)
            send(topics, rows(1500), partition=0)
            await_caught_up(topics)
            print(f"{count} partitions: all learning after {time.monotonic() - began_s:.1f} s")
            time.sleep(3)
            first = store.cluster.bounds(topics.state, [0])[0].end
            busy = _cpu_share(process, 10)
            commits = (store.cluster.bounds(topics.state, [0])[0].end - first) / 3 / 10
        await_caught_up(topics)
        time.sleep(6)
        print(
            f"  {process.memory_info().rss >> 20} MiB, {process.num_threads()} threads, "
            f"{process.num_fds()} descriptors, {commits:.0f} commits a second, {busy:.0%} of a "
            f"core, {_cpu_share(process, 10):.1%} when idle, "
            f"{len(checkpoints_of(topics)[0].to_bytes()):,} bytes a checkpoint",
            flush=True,
        )


if __name__ == "__main__":
    with LocalBroker() as broker:
        for measure in (recovery, quiet, partitions):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(Topics(Connection.load(broker.bootstrap_servers), measure.__name__))
