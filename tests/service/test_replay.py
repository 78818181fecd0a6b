"""A file through Kafka gives what `fit` gives, whatever befalls the replay."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from confluent_kafka import OFFSET_END

from streamsgd.engine.log import Batch
from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.kafka.cluster import Cluster
from streamsgd.model.report import report_of
from streamsgd.services.fit import Fitting
from streamsgd.services.run import run_through_kafka
from streamsgd.sources import Source, read
from streamsgd_producer.dataset import Dataset, Schedule
from streamsgd_producer.replay import Replay
from tests.support.clients import consume, create_topic, delete_records, eventually
from tests.support.learners import (
    await_caught_up,
    bits_of,
    finished,
    learn_until_idle,
    learning,
    learning_together,
    replay,
    report,
    rows,
    send,
    started,
    unbroken_bits,
)

LONG = 600_000  # rows, which a replay sends in several parcels


def mixed(count: int, logistic: bool = False, seed: int = 0) -> pl.DataFrame:
    """Numbers and a category, with missing values, and a few rows that can't be learned."""
    draw = np.random.default_rng(seed)
    x, zone, noise = draw.normal(size=count), draw.integers(3, size=count), draw.normal(size=count)
    score = x - zone / 2 + noise
    frame = pl.DataFrame({"x": x, "size": draw.integers(900, size=count), "y": score})
    return frame.with_columns(
        x=pl.when(pl.col.x > 2.5).then(1e200).when(pl.col.x > -2).then("x"),
        zone=pl.Series(np.array(["north", "south", None])[zone].tolist()),
        y=pl.Series(np.where(score > 0, "yes", "no")) if logistic else "y",
    )


def fitted(data: pl.DataFrame | Path, schedule: Schedule, **settings):
    with Dataset(read(Source(str(data))) if isinstance(data, Path) else [data]) as dataset:
        *_, model = Fitting(dataset, Settings(target="y", **settings), schedule)
    return report_of(model)


def without_offsets(report) -> dict:
    return report.model_dump(exclude={"model_version", "partitions"})


@pytest.mark.parametrize(
    ("logistic", "schedule", "settings"),
    [
        (False, Schedule(), {}),
        (False, Schedule(partitions=3, epochs=4, shuffle="each-epoch"), {"alpha": 0.01}),
        (True, Schedule(partitions=4), {}),
        (True, Schedule(epochs=2, seed=5), {"optimizer": "adaptive"}),
        (False, Schedule(epochs=1, shuffle="never"), {}),
    ],
    ids=["defaults", "sgd on 3 partitions", "logistic on 4", "adaptive", "as a live stream"],
)
def test_run_equals_fit_bit_for_bit(topics, logistic, schedule, settings):
    frame = mixed(3000, logistic)
    with Dataset([frame]) as dataset:
        model = run_through_kafka(
            dataset, Settings(target="y", **settings), schedule, topics, threading.Event(), id
        )
    assert without_offsets(report_of(model)) == without_offsets(fitted(frame, schedule, **settings))


def test_run_refuses_a_topic_that_exists(topics):
    create_topic(topics.connection.bootstrap_servers, topics.input)
    with Dataset([mixed(10)]) as dataset, pytest.raises(UsageError, match="fresh"):
        run_through_kafka(dataset, Settings(target="y"), Schedule(), topics, threading.Event(), id)


@pytest.mark.slow
def test_one_two_and_four_learners_give_the_same_bits_on_a_replay(topics):
    frame, schedule = mixed(4000, logistic=True), Schedule(partitions=4, epochs=4)
    create_topic(topics.connection.bootstrap_servers, topics.input, 4)
    two, four = (replace(topics, name=f"{topics.input}-{count}") for count in (2, 4))
    with learning_together(two, 2, partitions=4), learning_together(four, 4, partitions=4):
        replay(topics, frame, schedule)
        await_caught_up(two)
        await_caught_up(four)
    assert bits_of(two) == bits_of(four) == unbroken_bits(topics)
    assert report(four).theta == fitted(frame, schedule).theta


def test_a_partition_that_waits_for_another_leaves_its_backlog_in_kafka(topics):
    replay(topics, pl.DataFrame(rows(2000)), Schedule(partitions=2, epochs=1))
    delete_records(topics.connection.bootstrap_servers, topics.input, OFFSET_END, partition=1)
    with learning(topics) as status:
        waiting = eventually(lambda: status.owners.get(0))
        eventually(lambda: waiting.state.model.awaited and waiting.partition.unread)
        send(topics, rows(5000), partition=0)
        for seed in range(3):  # each shows that the learner has fetched since
            send(topics, rows(10, seed), partition=1)
            eventually(
                lambda count=10 * (seed + 1): status.owners[1].state.position.rows_learned == count
            )
        assert not any(isinstance(entry, Batch) for entry in waiting.partition.unread)


def test_nobody_waits_at_an_epoch_end_that_retention_took_from_another_partition(topics):
    replay(topics, pl.DataFrame(rows(2000)), Schedule(partitions=2, epochs=4))
    delete_records(topics.connection.bootstrap_servers, topics.input, below=1500, partition=1)
    learn_until_idle(topics)
    assert report(topics).coefficients["x"] == pytest.approx(2, abs=0.1)


def send_part(topics, frame: pl.DataFrame, schedule: Schedule) -> None:
    """Replay until the first transaction of rows is committed."""
    stop = threading.Event()

    class Interrupted(Dataset):
        def chunks(self, *position):
            stop.set()
            return super().chunks(*position)

    with Interrupted([frame]) as dataset:
        sending = Replay(dataset, topics, schedule)
        sending.run(stop)
    assert sending.epochs_sent == 0


@pytest.fixture(scope="module")
def long_frame() -> pl.DataFrame:
    x, noise = np.random.default_rng(0).normal(size=(2, LONG)).round(3)
    return pl.DataFrame({"x": x, "y": (2 * x + noise).round(3)})


def test_a_replay_stopped_inside_an_epoch_resumes_at_its_row(topics, long_frame):
    schedule = Schedule(epochs=1, partitions=2)
    send_part(topics, long_frame, schedule)
    learn_until_idle(topics)
    assert report(topics).epochs == 0
    replay(topics, long_frame, schedule)
    learn_until_idle(topics)
    assert without_offsets(report(topics)) == without_offsets(fitted(long_frame, schedule))


def test_a_killed_replay_sends_each_row_once(topics, long_frame, tmp_path):
    long_frame[:100_000].write_parquet(file := tmp_path / "rows.parquet")
    create_topic(topics.connection.bootstrap_servers, topics.input)
    with Cluster(topics.connection) as cluster, started(topics, "replay", file, "--epochs", 1000):
        eventually(lambda: cluster.bounds(topics.input, [0])[0].end)
    learn_until_idle(topics)
    schedule = Schedule(epochs=2 + (report(topics).epochs if bits_of(topics) else 0))
    assert finished(topics, "replay", file, "--epochs", schedule.epochs).returncode == 0
    learn_until_idle(topics)
    assert without_offsets(report(topics)) == without_offsets(fitted(file, schedule))


def test_a_twin_takes_over_and_no_epoch_is_doubled(topics):
    frame, schedule = pl.DataFrame(rows(2000)), Schedule(max_epochs=3)
    servers, stop = topics.connection.bootstrap_servers, threading.Event()
    create_topic(servers, topics.replay)

    def senders(epochs_sent: int) -> set[str]:
        positions = [json.loads(message.value()) for message in consume(servers, topics.replay)]
        return {p["sender"] for p in positions if p["epochs_sent"] == epochs_sent}

    with ThreadPoolExecutor(2) as pool, ExitStack() as ending:
        ending.callback(stop.set)
        first = pool.submit(replay, topics, frame, schedule, stop)
        eventually(lambda: senders(epochs_sent=1))
        twin = pool.submit(replay, topics, frame, schedule, stop)
        eventually(lambda: len(senders(epochs_sent=1)) == 2)
        with learning(topics, alpha=0.0001):
            twin.result(60)
            with pytest.raises(StreamsgdError, match="Another replay has taken over"):
                first.result(60)
    assert report(topics).theta == fitted(frame, schedule, alpha=0.0001).theta


def test_part_of_one_file_never_passes_for_an_epoch_when_another_follows(topics, long_frame):
    send_part(topics, long_frame, Schedule(epochs=1))
    replay(topics, pl.DataFrame(rows(2000)), Schedule(epochs=2))
    learn_until_idle(topics)
    model = report(topics)
    assert (model.epochs, model.verdict) == (2, "converged")
    assert model.coefficients["x"] == pytest.approx(2, abs=0.05)


def test_the_same_file_again_adds_epochs(topics):
    frame = pl.DataFrame(rows(2000))
    for _ in range(2):
        replay(topics, frame, Schedule(epochs=2))
    learn_until_idle(topics, alpha=0.001)
    assert report(topics).theta == fitted(frame, Schedule(epochs=4), alpha=0.001).theta


def test_monitors_before_during_and_after_all_give_the_verdict(topics, tmp_path):
    frame = pl.DataFrame(rows(5000))
    frame.write_parquet(file := tmp_path / "rows.parquet")
    expected = fitted(file, Schedule(), alpha=0.0005)
    with (
        started(topics, "monitor", "--json") as before,
        started(topics, "replay", file, "--until-converged") as sending,
        started(topics, "learn", "--target", "y", "--alpha", 0.0005) as learner,
    ):
        eventually(lambda: "Learning" in learner.stderr.readline())
        during = finished(topics, "monitor", "--json")
        outputs = [before.communicate(timeout=60)[0], during.stdout]
        assert (sending.wait(60), before.returncode, during.returncode) == (0, 0, 0)
    after = finished(topics, "monitor", "--json")
    for output in (*outputs, after.stdout):
        model = json.loads(output)
        assert (model["verdict"], model["epochs"]) == ("converged", expected.epochs)
        assert model["theta"] == expected.theta
