"""Ways to learn a topic. Each returns its messages a second.

Each is timed once it has its partitions. Ours runs to the end of a `learn --until-idle`, with its
checkpoints. Peers checkpoint nothing, run without the garbage collector, and are timed from their
first message, for a few seconds at most.
"""

import gc
import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
import polars as pl
from confluent_kafka import Consumer, Message, TopicPartition

from benchmarks.data import Feed

_PEER_SECONDS = 2.0


def streamsgd(
    feed: Feed,
    registry: str | None = None,
    checkpoint_interval_s: float = 0.25,
    with_set_up: bool = False,
    **settings: Any,
) -> float:
    """`with_set_up` also counts creating the topics, joining the group and taking over."""
    from streamsgd.engine.settings import Settings
    from streamsgd.kafka.connection import Connection
    from streamsgd.model.report import report_of
    from streamsgd.process import prepare_process
    from streamsgd.services.learner import LearnerJob, Status, learn
    from streamsgd.store.following import latest_model
    from streamsgd.store.topics import Topics

    logging.disable(logging.WARNING)
    prepare_process()
    topics = Topics(Connection.load(feed.servers), feed.topic, uuid.uuid4().hex, registry)
    job = LearnerJob(
        topics,
        Settings(target="y", **settings),
        until_idle=True,
        checkpoint_interval_s=checkpoint_interval_s,
    )
    status, began = Status(), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(learn, job, threading.Event(), status)
        while not (with_set_up or status.owners or learning.done()):
            began = time.perf_counter()
            time.sleep(0.001)
        learning.result()
    seconds = time.perf_counter() - began
    report = report_of(latest_model(topics))
    assert report.rows_learned + report.rows_rejected == feed.rows
    assert report.rows_rejected <= feed.rows / 50
    return feed.rows / seconds


def only_fetching(feed: Feed) -> float:
    """The limit: our reader, with nothing done to the messages."""
    from streamsgd.kafka.connection import Connection
    from streamsgd.kafka.reader import Reader

    began, rows = time.perf_counter(), 0
    with Reader(Connection.load(feed.servers)) as reader:
        reader.assign(feed.topic, dict.fromkeys(range(feed.partitions), 0))
        while rows < feed.rows:
            rows += sum(len(fetched.messages) for fetched in reader.poll(1))
        return rows / (time.perf_counter() - began)


def river_learner(kind: str) -> Callable[[dict[str, Any], Any], None]:
    """Scale, predict, learn; by hand, which is quicker than River's pipeline."""
    from river import linear_model, optim, preprocessing

    scaler = preprocessing.StandardScaler()
    model = getattr(linear_model, f"{kind}Regression")(optim.SGD(0.001))
    predict = model.predict_one if kind == "Linear" else model.predict_proba_one

    def learn_one(x: dict[str, Any], y: Any) -> None:
        scaler.learn_one(x)
        x = scaler.transform_one(x)
        predict(x)
        model.learn_one(x, y)

    return learn_one


def river(
    feed: Feed, prepare: Callable[[Any], dict[str, Any]] | None = None, kind: str = "Linear"
) -> float:
    learn_one = river_learner(kind)

    def learn(messages: list[Message]) -> None:
        for message in messages:
            try:
                x = orjson.loads(message.value())
                x = prepare(x) if prepare else x
                learn_one(x, x.pop("y"))
            except ValueError, TypeError, AttributeError:
                continue

    return drain(feed, learn, 2000)


def tuned_script(feed: Feed) -> float:
    """The fastest that we could assemble: whole batches through Polars into scikit-learn."""
    from sklearn import set_config
    from sklearn.linear_model import SGDRegressor

    set_config(assume_finite=True, skip_parameter_validation=True)
    model = SGDRegressor(penalty=None, learning_rate="constant", eta0=0.001, shuffle=False)
    schema = dict.fromkeys([*(f"x{j}" for j in range(feed.features)), "y"], pl.Float64)

    def learn(messages: list[Message]) -> None:
        frame = pl.read_ndjson(b"\n".join(map(Message.value, messages)), schema=schema)
        model.partial_fit(frame.drop("y").to_numpy(order="c"), frame["y"].to_numpy())

    return drain(feed, learn, 10_000)


def consumer_of(feed: Feed) -> Consumer:
    consumer = Consumer(
        {
            "bootstrap.servers": feed.servers,
            "group.id": uuid.uuid4().hex,
            "enable.auto.commit": False,
            "fetch.queue.backoff.ms": 1,
            "max.partition.fetch.bytes": 4 << 20,
        }
    )
    consumer.assign([TopicPartition(feed.topic, p, 0) for p in range(feed.partitions)])
    return consumer


def drain(
    feed: Feed, learn: Callable[[list[Message]], None], batch: int, untimed: int = 100
) -> float:
    gc.collect()
    gc.disable()
    consumer = consumer_of(feed)
    learn(first := consumer.consume(untimed, 30))
    began, rows, left = time.perf_counter(), 0, feed.rows - len(first)
    while rows < left and time.perf_counter() - began < _PEER_SECONDS:
        learn(messages := consumer.consume(min(batch, left - rows), 30))
        rows += len(messages)
    seconds = time.perf_counter() - began
    consumer.close()
    return rows / seconds
