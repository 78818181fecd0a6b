"""The long-running consumer: one member of a model's group of learners."""

import logging
import threading
import time
from contextlib import ExitStack

from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster
from streamsgd.services.learner.job import LearnerJob, Status
from streamsgd.services.learner.session import Session
from streamsgd.store.outages import outlasting

__all__ = ["LearnerJob", "Status", "learn"]

log = logging.getLogger(__name__)

_LOOK_FOR_TOPIC_S = 0.25


def learn(job: LearnerJob, stop: threading.Event, status: Status | None = None) -> None:
    """Learn until `stop` is set, and then checkpoint. Only the first connection must succeed."""
    status = status or Status()
    Cluster(job.topics.connection).close()  # a wrong address is an error, and no outage

    def attempt() -> None:
        with Cluster(job.topics.connection) as cluster:
            for option, topic in (("--topic", job.topics.input), ("--labels", job.settings.labels)):
                if topic and not _await_topic(cluster, topic, option, job, stop, status):
                    return
            job.topics.create(cluster)
        with ExitStack() as closing:
            Session(job, status, closing).run(stop)

    def on_outage(error: Exception) -> None:
        status.outage, status.outages, status.owners = str(error), status.outages + 1, {}
        status.alive_s = time.monotonic()

    outlasting(attempt, stop, on_outage)


def _await_topic(
    cluster: Cluster,
    topic: str,
    option: str,
    job: LearnerJob,
    stop: threading.Event,
    status: Status,
) -> bool:
    if cluster.describe(topic):
        return True
    if job.until_idle:
        raise StreamsgdError(f"There is no topic {topic}. Check {option}.")
    log.warning("There is no topic %s yet. Waiting for it.", topic)
    while not stop.wait(_LOOK_FOR_TOPIC_S):
        status.alive_s = time.monotonic()
        if cluster.describe(topic):
            return True
    return False
