"""Follows a model until there is a verdict on it."""

import logging
import threading
from collections.abc import Callable

from streamsgd.engine.progress import Curves
from streamsgd.kafka.cluster import Cluster
from streamsgd.model.published import Published
from streamsgd.store.following import Follower, is_in_step
from streamsgd.store.outages import outlasting
from streamsgd.store.topics import Topics
from streamsgd_producer.dataset import most_epochs

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self, topics: Topics, epsilon: float | None, max_epochs: int | None, follow: bool
    ) -> None:
        self.model: Published | None = None
        self.curves = Curves()
        self._topics, self._epsilon = topics, epsilon
        self._max_epochs, self._follow = max_epochs, follow

    def run(self, stop: threading.Event, show: Callable[[Published, Curves], None]) -> None:
        with Cluster(self._topics.connection) as cluster:  # a wrong address is no outage
            if cluster.describe(self._topics.state) is None:
                log.warning("There is no model in %s yet. Waiting for one.", self._topics.state)
        outlasting(lambda: self._watch(stop, show), stop)

    def _watch(self, stop: threading.Event, show: Callable[[Published, Curves], None]) -> None:
        with Follower(self._topics, details=True, epsilon=self._epsilon) as follower:
            while not stop.is_set():
                if follower.poll(0.25) and (model := follower.model()):
                    self.model, self.curves = model, follower.curves
                    show(model, follower.curves)
                    if not self._follow and is_in_step(model) and self._is_decided(model):
                        follower.catch_up()  # the progress topic may be a step behind
                        return

    def _is_decided(self, model: Published) -> bool:
        epochs = model.epochs[-1].epoch if model.epochs else 0
        most = self._max_epochs or (None if model.is_live else most_epochs(model.plan.loss))
        return model.verdict.name != "learning" or (most is not None and epochs >= most)
