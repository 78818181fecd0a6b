"""Learners for tests, in a thread or in a process, and what they have left in Kafka."""

import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace

import numpy as np
import polars as pl

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.progress import Progress, Rejection
from streamsgd.engine.settings import Settings
from streamsgd.kafka.errors import Unavailable
from streamsgd.model.report import Report, report_of
from streamsgd.services.learner import LearnerJob, Status, learn
from streamsgd.store.following import latest_model
from streamsgd.store.model_store import ModelStore
from streamsgd.store.topics import Topics
from streamsgd_producer.dataset import Dataset, Schedule
from streamsgd_producer.replay import Replay
from tests.support.clients import TIMEOUT_S, consume, eventually, produce

_JOB_OPTIONS = {field.name for field in fields(LearnerJob)}


def rows(count: int, seed: int = 0, slope: float = 2.0) -> list[dict]:
    """`y = slope * x + 1`, with normal noise."""
    x, noise = np.random.default_rng(seed).normal(size=(2, count)).tolist()
    return [{"x": a, "y": slope * a + 1 + b} for a, b in zip(x, noise, strict=True)]


def send(topics: Topics, values, partitions: int = 1, **options) -> None:
    produce(topics.connection.bootstrap_servers, topics.input, values, partitions, **options)


def job_of(topics: Topics, target: str = "y", **options) -> LearnerJob:
    """Each option is the job's or else a setting."""
    own = {name: options.pop(name) for name in _JOB_OPTIONS & options.keys()}
    return LearnerJob(topics, Settings(target=target, **options), **own)


@contextmanager
def learning(topics: Topics, **options) -> Iterator[Status]:
    """A learner in a thread. It stops as on SIGTERM, and what it raised is raised here."""
    stop, status = threading.Event(), Status()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(learn, job_of(topics, **options), stop, status)
        try:
            yield status
        finally:
            stop.set()
            running.result()


def learn_until_idle(topics: Topics, **options) -> Status:
    stop, status = threading.Event(), Status()
    timer = threading.Timer(4 * TIMEOUT_S, stop.set)
    timer.start()
    try:
        learn(job_of(topics, until_idle=True, **options), stop, status)
    finally:
        timer.cancel()
    assert not stop.is_set(), "the learner never became idle"
    return status


def command_line(topics: Topics, command: str, *arguments: object) -> list[str]:
    place = ["--topic", topics.input, "--bootstrap-servers", topics.connection.bootstrap_servers]
    name = ["--name", topics.name] if topics.name else []
    return [sys.executable, "-m", "streamsgd", command, *map(str, arguments), *place, *name]


@contextmanager
def started(topics: Topics, command: str, *arguments: object) -> Iterator[subprocess.Popen]:
    """A command in a process, which is killed at the end if it still runs."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command_line(topics, command, *arguments), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(topics: Topics, command: str, *arguments: object) -> subprocess.CompletedProcess:
    line = command_line(topics, command, *arguments)
    return subprocess.run(line, capture_output=True, text=True, timeout=4 * TIMEOUT_S)


def await_caught_up(topics: Topics, timeout_s: float = 2 * TIMEOUT_S) -> None:
    """Wait until the published model has all that the input holds now."""
    with ModelStore(topics) as store:
        ends = {partition: b.stable_end for partition, b in store.input_bounds().items()}

        def is_caught_up() -> bool:
            with suppress(Unavailable):
                found = store.readable(ends)
                heads = [stored.head for stored in found.values()]
                return len(heads) == len(ends) and all(
                    head.next_offset >= ends[head.partition]
                    and head.generation == store.commands.generation
                    for head in heads
                )
            return False

        eventually(lambda: store.cluster.describe(topics.commands) and is_caught_up(), timeout_s)


def checkpoints_of(topics: Topics) -> dict[int, Checkpoint]:
    with ModelStore(topics) as store:
        store.read_all()
        return {
            checkpoint.position.partition: checkpoint for checkpoint in store.latest.checkpoints()
        }


def bits_of(topics: Topics) -> dict[int, str]:
    """All that is in each checkpoint, to compare with another model of the same topic."""
    return {p: checkpoint.model_dump_json() for p, checkpoint in checkpoints_of(topics).items()}


def report(topics: Topics) -> Report:
    return report_of(latest_model(topics))


def progress_of(topics: Topics) -> list[Progress]:
    messages = consume(topics.connection.bootstrap_servers, topics.progress)
    return [Progress.model_validate_json(message.value()) for message in messages]


def rejections_of(topics: Topics) -> list[Rejection]:
    messages = consume(topics.connection.bootstrap_servers, topics.rejected)
    return [Rejection.model_validate_json(message.value()) for message in messages]


def unbroken_bits(topics: Topics, **options) -> dict[int, str]:
    """Those of a new model that learns the same input in one go."""
    unbroken = replace(topics, name=f"unbroken-{uuid.uuid4().hex}")
    learn_until_idle(unbroken, **options)
    return bits_of(unbroken)


@contextmanager
def learning_together(topics: Topics, count: int, partitions: int, **options) -> Iterator[None]:
    """So many learners, each of which has its share of the partitions."""
    with ExitStack() as learners:
        statuses = [learners.enter_context(learning(topics, **options)) for _ in range(count)]
        await_shares(statuses, partitions)
        yield


def await_shares(statuses: list[Status], partitions: int) -> None:
    def is_shared() -> bool:
        shares = [list(status.owners) for status in statuses]
        return all(shares) and sorted(p for own in shares for p in own) == list(range(partitions))

    eventually(is_shared)


def replay(
    topics: Topics, frame: pl.DataFrame, schedule: Schedule, stop: threading.Event | None = None
) -> None:
    with Dataset([frame]) as dataset:
        Replay(dataset, topics, schedule).run(stop or threading.Event())
