"""The story of `demo --live`: orders, their late labels, and a learner that joins them."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import polars as pl

from streamsgd.engine.settings import Settings
from streamsgd.errors import UsageError
from streamsgd.formats.json.writing import messages_of
from streamsgd.join.options import spelled_duration
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.writer import Writer
from streamsgd.services.learner import LearnerJob, learn
from streamsgd.store.topics import Topics
from streamsgd_producer.demo import endless_deliveries

log = logging.getLogger(__name__)

_TICK_S, _CHECKPOINT_S = 0.25, 2.0
_WAIT_MINUTES, _ROADWORKS_MINUTES_A_KM = 100, 2
# So that the disk holds only the last minutes, however long the demo runs.
_BRIEF = {"retention.ms": "600000", "segment.ms": "60000"}


@dataclass(frozen=True)
class Pace:
    minute_s: float = 0.2  # how long a minute of a delivery takes
    orders_a_tick: int = 200
    orders_a_change: int = 60_000  # enough for the last choice of terms to come first


@contextmanager
def live_demo(topics: Topics, pace: Pace, stop: threading.Event) -> Iterator[None]:
    """It runs while the block does, and then its topics are deleted. A failure sets `stop`."""
    wait = spelled_duration(round(_WAIT_MINUTES * pace.minute_s * 1000))
    labels = f"{topics.input}-delivered"
    settings = Settings(target="minutes", terms="auto", labels=labels, key="order_id", wait=wait)
    job = LearnerJob(topics, settings, checkpoint_interval_s=_CHECKPOINT_S)
    specs = [TopicSpec(topics.input), TopicSpec(labels), *topics.learner_specs()]
    with Cluster(topics.connection) as cluster:
        if topic := next((spec.name for spec in specs if cluster.describe(spec.name)), None):
            raise UsageError(f"Topic {topic} exists already, and the demo needs a fresh one.")
        try:
            cluster.ensure([replace(spec, optional_configs=_BRIEF) for spec in specs])
            log.info(
                "Orders go to %s, and the minutes that each took to %s when it arrives. "
                "An hour takes %g s here.", topics.input, labels, 60 * pace.minute_s,
            )  # fmt: skip
            log.info(
                "streamsgd learn --topic %s --labels %s --key order_id --wait %s --target minutes "
                "--terms auto", topics.input, labels, wait,
            )  # fmt: skip
            with ThreadPoolExecutor(2, "demo") as pool:
                parts = [pool.submit(learn, job, stop), pool.submit(_send, job, pace, stop)]
                for part in parts:
                    part.add_done_callback(lambda _: stop.set())
                try:
                    yield
                finally:
                    stop.set()
            for part in parts:
                part.result()
        finally:
            cluster.delete(spec.name for spec in specs)


def _send(job: LearnerJob, pace: Pace, stop: threading.Event) -> None:
    topics, under_way = job.topics, pl.DataFrame()
    with Writer(topics.connection, topics.transactional_id("demo")) as writer:
        for orders in _orders(pace):
            began_s = time.monotonic()
            due_s = began_s + pl.col("minutes") * pace.minute_s
            under_way = under_way.vstack(orders.select("order_id", "minutes", due_s=due_s))
            arrived = under_way.filter(pl.col("due_s") <= began_s).drop("due_s")
            under_way = under_way.filter(pl.col("due_s") > began_s)
            writer.begin()
            writer.send_many(topics.input, messages_of(orders.drop("minutes")))
            if arrived.height:
                writer.send_many(job.settings.labels or "", messages_of(arrived))
            writer.commit()
            if stop.wait(began_s + _TICK_S - time.monotonic()):
                return


def _orders(pace: Pace) -> Iterator[pl.DataFrame]:
    """A tick's worth at a time. Roadworks begin and end in turn."""
    sent, had_roadworks = 0, False
    for month in endless_deliveries():
        for orders in month.iter_slices(pace.orders_a_tick):
            has_roadworks = sent // pace.orders_a_change % 2 == 1
            if has_roadworks != had_roadworks:
                log.info(
                    "Roadworks %s: from order %s on, each km takes %d minutes %s. The learner can "
                    "find out only as those orders arrive.",
                    "begin" if has_roadworks else "end", f"{sent:,}", _ROADWORKS_MINUTES_A_KM,
                    "more" if has_roadworks else "less",
                )  # fmt: skip
            delay = has_roadworks * _ROADWORKS_MINUTES_A_KM * pl.col("distance_km")
            yield orders.with_columns((pl.col("minutes") + delay).round(2))
            sent, had_roadworks = sent + orders.height, has_roadworks
