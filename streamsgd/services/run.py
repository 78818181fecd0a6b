"""A replay, a learner and the wait for a verdict, together in one process."""

import logging
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.model.published import Published
from streamsgd.services.learner import LearnerJob, learn
from streamsgd.store.topics import Topics, compacted
from streamsgd_producer.dataset import Dataset, Schedule
from streamsgd_producer.replay import Replay

log = logging.getLogger(__name__)


def fresh_topic(stem: str = "streamsgd") -> str:
    return f"{stem}-{uuid.uuid4().hex[:8]}"


def run_through_kafka(
    dataset: Dataset,
    settings: Settings,
    schedule: Schedule,
    topics: Topics,
    stop: threading.Event,
    on_epoch: Callable[[Published], None],
) -> Published:
    """`stop` ends it early, and is set when it has ended."""
    with Cluster(topics.connection) as cluster:
        if topic := next(filter(cluster.describe, (topics.input, topics.state)), None):
            raise UsageError(f"Topic {topic} exists already, and `run` needs a fresh one.")
        rows = TopicSpec(topics.input, schedule.partitions or 1)
        cluster.ensure([rows, compacted(topics.replay), *topics.learner_specs()])
    log.info("Replaying %s rows to topic %s.", f"{dataset.rows:,}", topics.input)
    with ThreadPoolExecutor(1, "learn") as pool:
        learning = pool.submit(learn, LearnerJob(topics, settings), stop)
        learning.add_done_callback(lambda _: stop.set())
        try:
            model = Replay(dataset, topics, schedule).run(stop, on_epoch)
            was_stopped = stop.is_set()
        finally:
            stop.set()
        learning.result()
    if model is None or was_stopped:
        raise StreamsgdError("Stopped before a verdict.")
    if not model.learner.rows:
        raise StreamsgdError("No row can be learned. `streamsgd fit` names the reasons.")
    return model
