"""`replay` beside confluent-kafka with Polars: read a CSV file, shuffle it and send it."""

import gc
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
from confluent_kafka import Producer

from benchmarks.contest import Contest, Measured
from benchmarks.data import WIDTHS, counted, table
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.connection import Connection
from streamsgd.process import prepare_process
from streamsgd.services.broker import LocalBroker
from streamsgd.sources import Source, read
from streamsgd.store.topics import Topics
from streamsgd_producer.dataset import Dataset, Schedule
from streamsgd_producer.replay import Replay

_ROWS = {1: 4_000_000, 20: 1_000_000, 100: 200_000}


def measure(repeats: int) -> Iterator[Measured]:
    with (
        LocalBroker(long_lived=True) as broker,  # as `streamsgd broker` starts it
        Contest(repeats) as contest,
        tempfile.TemporaryDirectory() as folder,
    ):
        for width in WIDTHS:
            table(_ROWS[width], width).write_csv(file := Path(folder, "rows.csv"))
            for epochs in (1, 3):
                work = file, broker.bootstrap_servers, epochs
                rates = contest.rates({"ours": partial(ours, *work), "peer": partial(peer, *work)})
                case = f"{counted(width)}, {epochs} epoch{'s' * (epochs > 1)}"
                yield case, "confluent-kafka with Polars", rates["ours"], rates["peer"]


def ours(file: Path, servers: str, epochs: int) -> float:
    prepare_process()
    topics = _fresh_topics(servers)
    began = time.perf_counter()
    with Dataset(read(Source(str(file)))) as dataset:
        Replay(dataset, topics, Schedule(epochs=epochs)).run(threading.Event())
    return dataset.rows * epochs / (time.perf_counter() - began)


def peer(file: Path, servers: str, epochs: int) -> float:
    gc.disable()
    topic = _fresh_topics(servers).input
    began = time.perf_counter()
    producer = Producer(
        {
            "bootstrap.servers": servers,
            "enable.idempotence": True,
            "linger.ms": 20,
            "batch.num.messages": 100_000,
            "queue.buffering.max.messages": 0,
            "delivery.report.only.error": True,
        }
    )
    producer.list_topics(topic)
    frame, produce = pl.read_csv(file).sample(fraction=1, shuffle=True), producer.produce
    for _ in range(epochs):
        for part in frame.iter_slices(20_000):
            for line in part.write_ndjson().encode().splitlines():
                produce(topic, line)
    producer.flush()
    return frame.height * epochs / (time.perf_counter() - began)


def _fresh_topics(servers: str) -> Topics:
    topics = Topics(Connection.load(servers), f"bench-{uuid.uuid4().hex[:8]}")
    with Cluster(topics.connection) as cluster:
        cluster.ensure([TopicSpec(topics.input)])
    return topics
