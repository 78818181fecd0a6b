"""Sends a dataset to a topic, exactly: a restart resumes, and a twin is fenced."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

from streamsgd.ahead import Ahead
from streamsgd.engine.log import Epoch
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.writer import Writer
from streamsgd.model.published import Published
from streamsgd.store.cursor import Cursor, CursorPosition
from streamsgd.store.following import Follower, is_in_step
from streamsgd.store.outages import outlasting
from streamsgd.store.topics import Topics, compacted
from streamsgd_producer.dataset import Dataset, Schedule
from streamsgd_producer.parcels import Parcel, Parcels

log = logging.getLogger(__name__)

_PATIENCE_POLLS = 20
_TRANSACTION_S = 0.25  # nothing is sent during a commit, and nothing is learned before it


class ReplayPosition(CursorPosition):
    schedule: Schedule
    epoch: Epoch  # that is being sent, or was last
    epochs_sent: int = 0  # by this run
    next_row: int | None = None  # None between epochs
    is_finished: bool = False


class Replay:
    def __init__(self, dataset: Dataset, topics: Topics, schedule: Schedule) -> None:
        self._dataset, self._topics, self._schedule = dataset, topics, schedule
        lost = f"Another replay has taken over {topics.input}."
        self._cursor = Cursor(topics.connection, topics.replay, ReplayPosition, lost)
        self._model: Published | None = None  # as of the last verdict that was awaited
        self._preparations: list[Future[object]] = []

    @property
    def epochs_sent(self) -> int:
        return self._cursor.committed.epochs_sent if self._cursor.committed else 0

    def run(
        self, stop: threading.Event, on_epoch: Callable[[Published], None] | None = None
    ) -> Published | None:
        """Send until the schedule is done. Returns the last model that was awaited, if any.

        Each epoch's verdict is awaited unless the schedule names its epochs and nobody listens.
        """
        dataset, schedule, topics = self._dataset, self._schedule, self._topics
        with ThreadPoolExecutor(2) as pool:  # the dataset keeps what these find while we connect
            self._preparations = [
                pool.submit(lambda: dataset.content_hash),
                pool.submit(lambda: dataset.columns),
                pool.submit(dataset.prepare_order, schedule),
            ]
            with Cluster(topics.connection) as cluster:
                rows = TopicSpec(topics.input, schedule.partitions or 1)
                cluster.ensure([rows, compacted(topics.replay)])
            outlasting(lambda: self._attempt(stop, on_epoch), stop)
        return self._model

    def _attempt(self, stop: threading.Event, on_epoch: Callable[[Published], None] | None) -> None:
        topics = self._topics
        with ExitStack() as held:
            cluster = held.enter_context(Cluster(topics.connection))
            position = self._resumed(cluster, held.enter_context(self._cursor.claimed(cluster)))
            self._cursor.commit(position)
            awaits = on_epoch is not None or not self._schedule.epochs
            follower = held.enter_context(Follower(topics)) if awaits else None
            parcels = held.enter_context(closing(Parcels(self._dataset, self._schedule)))
            while not position.is_finished and not stop.is_set():
                is_between_epochs = position.next_row is None
                if is_between_epochs and position.epochs_sent and follower:
                    self._model = self._await_verdict(follower, position.epoch, stop)
                    if self._model is None:
                        return
                    if on_epoch:
                        on_epoch(self._model)
                if is_between_epochs and self._is_done(position):
                    position.is_finished = True
                    self._cursor.commit(position)
                else:
                    self._send_epoch(parcels, position, stop)

    def _is_done(self, position: ReplayPosition) -> bool:
        model = self._model
        verdict, loss = (model.verdict.name, model.plan.loss) if model else ("learning", None)
        return self._schedule.is_done(position.epochs_sent, verdict, loss)

    def _await_verdict(
        self, follower: Follower, epoch: Epoch, stop: threading.Event
    ) -> Published | None:
        quiet_polls = 0
        while not stop.is_set():
            model = follower.model()
            end = model.consensus.end if model and model.consensus and is_in_step(model) else None
            if end and (end.run_id, end.epoch) == (epoch.run_id, epoch.epoch):
                return model
            quiet_polls = 0 if follower.poll(0.5) else quiet_polls + 1
            if quiet_polls == _PATIENCE_POLLS:
                log.warning(
                    "Waiting for a verdict on epoch %d. Is `streamsgd learn` running?", epoch.epoch
                )
            if end and end.run_id == epoch.run_id and end.epoch > epoch.epoch:
                raise self._cursor.lost
        return None

    def _resumed(self, cluster: Cluster, last: ReplayPosition | None) -> ReplayPosition:
        """The unfinished replay of the same rows in the same order, or else a new one."""
        topic, schedule = self._topics.input, self._schedule
        info, own = cluster.describe(topic), self._cursor.committed
        if info is None or schedule.partitions not in (None, info.partitions):
            found = f"has {info.partitions} partitions" if info else "is gone"
            raise StreamsgdError(f"Topic {topic} {found}. Check --topic and --partitions.")
        last = last if last and last.topic_id == info.topic_id else None
        for preparation in self._preparations:
            preparation.result()
        order = schedule.seed, schedule.shuffle, self._dataset.content_hash
        if last and (not last.is_finished or (own and own.epoch.run_id == last.epoch.run_id)):
            if order == (last.schedule.seed, last.schedule.shuffle, last.epoch.content_hash):
                done = last.epochs_sent, last.next_row or 0
                log.info("Resuming the replay after %d epochs and %d rows.", *done)
                return last.model_copy(update={"schedule": schedule})
            log.warning("Giving up an unfinished replay of other rows, or in another order.")
        epoch = Epoch(
            run_id=uuid.uuid4().hex,
            content_hash=self._dataset.content_hash,
            epoch=last.epoch.epoch if last else 0,
            partitions=info.partitions,
        )
        return ReplayPosition(topic_id=info.topic_id, schedule=schedule, epoch=epoch)

    def _send_epoch(
        self, parcels: Parcels, position: ReplayPosition, stop: threading.Event
    ) -> None:
        if position.next_row is None:
            position.epoch = position.epoch.model_copy(update={"epoch": position.epoch.epoch + 1})
        with Ahead(parcels.of(position.epoch, position.next_row or 0), most=2) as coming:
            for first in coming:
                deadline = time.monotonic() + _TRANSACTION_S
                with self._cursor.transaction(position) as writer:
                    self._send(writer, first, position)
                    while (
                        position.next_row is not None
                        and not stop.is_set()
                        and coming.comes_within(deadline - time.monotonic())
                    ):
                        self._send(writer, next(coming), position)
                if stop.is_set():
                    return

    def _send(self, writer: Writer, parcel: Parcel, position: ReplayPosition) -> None:
        """An epoch's dataset records go with its first rows, and its ends with the last."""
        dataset, topic = self._dataset, self._topics.input
        epoch, partitions = position.epoch, range(position.epoch.partitions)
        for partition in partitions if position.next_row is None else ():
            record = dataset.start_of(epoch, self._schedule).model_dump_json()
            writer.send(topic, record.encode(), partition=partition, control=True)
        for partition, batches in enumerate(parcel.batches):
            writer.send_batches(topic, batches, partition)
        position.next_row = parcel.next_row
        if parcel.next_row == dataset.rows:
            for partition in partitions:
                record = dataset.end_of(epoch, partition).model_dump_json()
                writer.send(topic, record.encode(), partition=partition, control=True)
            position.next_row, position.epochs_sent = None, position.epochs_sent + 1
