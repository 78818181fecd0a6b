"""Where the served model comes from: a file, or a thread that follows it in Kafka."""

import logging
import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.progress import Rejection
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.errors import Denied
from streamsgd.model.joins import JoinReport, first_wait, join_report
from streamsgd.store.following import Follower
from streamsgd.store.outages import outlasting
from streamsgd.store.topics import Topics
from streamsgd.web.curves import Sketch, sketch_of
from streamsgd.web.joins import lag_of
from streamsgd.web.served import Served

log = logging.getLogger(__name__)

_POLL_S = 0.1
_MEASURE_S = 1.0  # between looks at the lag, which also show that Kafka is there
_KEPT_COUNTS = 120
_REBUILD_SHARE = 0.1  # of the time, at most: requests need the same interpreter
_AFTER_FAULT_S = 5.0
_SILENT_S = 3.0  # users hear of an outage well before the client's timeout


class Count(NamedTuple):
    time_s: float
    rows_learned: int


@dataclass
class Feed:
    """What requests read. Each field is replaced whole, so no reader needs a lock."""

    name: str  # of the topic or the file
    served: Served | None = None
    join: JoinReport | None = None  # known even while there is nothing to serve
    waiting: str | None = None  # why there is not, if that is for want of labels
    answer_due_s: float | None = None  # by when Kafka must next answer; None for a file
    problem: str | None = None  # why the model is not being kept up to date
    sketch: Sketch = field(default_factory=Sketch)
    rejections: tuple[Rejection, ...] = ()
    counts: tuple[Count, ...] = ()
    lag: dict[int, int] = field(default_factory=dict)  # offsets, by partition

    @property
    def kafka_reachable(self) -> bool | None:
        return None if self.answer_due_s is None else time.monotonic() < self.answer_due_s


class Following:
    """Keeps a feed up to date. Once there is a model, no fault takes it away."""

    def __init__(self, topics: Topics) -> None:
        Cluster(topics.connection).close()  # a wrong address is an error, and no outage
        self.feed = Feed(topics.input, answer_due_s=math.inf)
        self._topics = topics
        self._checkpoints: list[Checkpoint] = []
        self._counts: deque[Count] = deque(maxlen=_KEPT_COUNTS)
        self._rebuilds_s = deque([0.0], maxlen=4)  # what the latest ones cost

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                outlasting(lambda: self._follow(stop), stop, self._on_outage)
            except StreamsgdError as error:
                if self.feed.served is None:
                    raise
                self.feed.answer_due_s, self.feed.problem = math.inf, str(error)
                log.warning("%s Still serving the last model.", error)
                stop.wait(_AFTER_FAULT_S)

    def _on_outage(self, error: Exception) -> None:
        self.feed.answer_due_s, self.feed.problem = -math.inf, str(error)

    def _follow(self, stop: threading.Event) -> None:
        with Follower(self._topics, details=True) as follower:
            has_news, rebuild_s, measure_s = False, 0.0, 0.0
            while not stop.is_set():
                has_news |= follower.poll(_POLL_S)
                if has_news and time.monotonic() >= rebuild_s:
                    has_news, rebuild_s = False, self._paced_rebuild(follower)
                if time.monotonic() >= measure_s:
                    self._measure(follower.cluster)
                    measure_s = time.monotonic() + _MEASURE_S
                    self.feed.answer_due_s, self.feed.problem = measure_s + _SILENT_S, None

    def _paced_rebuild(self, follower: Follower) -> float:
        """Returns when the next is affordable. One that had to compile says nothing of the next."""
        self.feed.answer_due_s = math.inf  # a slow rebuild is no outage
        began_s, worked_s = time.monotonic(), time.thread_time()
        self._rebuild(follower)
        self._rebuilds_s.append(time.thread_time() - worked_s)
        self.feed.answer_due_s = time.monotonic() + _SILENT_S
        return began_s + min(self._rebuilds_s) / _REBUILD_SHARE

    def _rebuild(self, follower: Follower) -> None:
        feed, model = self.feed, follower.model()
        feed.sketch, feed.rejections = sketch_of(follower.curves), tuple(follower.rejections)
        if model is None or (feed.served and feed.served.model is model):
            return
        # A model that has learned nothing, as after a rollback to the start, would only say 0.
        served = Served.of(model, (follower.written_ms or 0) / 1000) if model.learner.rows else None
        if served and not feed.served:
            log.info("Serving version %s, and each one after it.", model.version)
        self._checkpoints, feed.join = model.checkpoints, join_report(model.checkpoints)
        feed.served, feed.waiting = served, None if served else first_wait(model.checkpoints)

    def _measure(self, cluster: Cluster) -> None:
        rows = sum(c.position.rows_learned for c in self._checkpoints)
        self._counts.append(Count(time.monotonic(), rows))
        self.feed.counts = tuple(self._counts)
        try:
            topic = cluster.describe(self._topics.input)
        except Denied:
            return  # serving needs no right to the input topic, and can do without the lag
        bounds = cluster.bounds(self._topics.input, range(topic.partitions)) if topic else {}
        lag = {p: max(log_of.stable_end - log_of.start, 0) for p, log_of in bounds.items()}
        for checkpoint in self._checkpoints:
            if log_of := bounds.get((at := checkpoint.position).partition):
                lag[at.partition] = lag_of(checkpoint, max(log_of.stable_end - at.next_offset, 0))
        self.feed.lag = lag
