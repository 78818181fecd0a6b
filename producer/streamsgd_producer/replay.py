"""Sends a dataset to a topic, exactly: a restart resumes, and a twin is fenced."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

from pydantic import BaseModel

from streamsgd.ahead import Ahead
from streamsgd.engine.log import Epoch
from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster, TopicSpec
from streamsgd.kafka.reader import Reader
from streamsgd.kafka.writer import Writer
from streamsgd.model.published import Published
from streamsgd.store.barrier import last_committed
from streamsgd.store.following import Follower, is_in_step
from streamsgd.store.outages import outlasting
from streamsgd.store.topics import Topics
from streamsgd_producer.dataset import Dataset, Schedule
from streamsgd_producer.parcels import Parcel, Parcels

log = logging.getLogger(__name__)

_PATIENCE_POLLS = 20
_TRANSACTION_S = 0.25  # nothing is sent during a commit, and nothing is learned before it


class ReplayPosition(BaseModel):
    """How far a replay has come. It is committed with the rows that it counts."""

    sender: str  # the process that wrote it
    topic_id: str
    schedule: Schedule
    epoch: Epoch  # that is being sent, or was last
    epochs_sent: int = 0  # by this run
    next_row: int | None = None  # None between epochs
    is_finished: bool = False


class Replay:
    def __init__(self, dataset: Dataset, topics: Topics, schedule: Schedule) -> None:
        self._dataset, self._topics, self._schedule = dataset, topics, schedule
        self._sender = uuid.uuid4().hex
        self._run_id: str | None = None
        self._model: Published | None = None  # as of the last verdict that was awaited
        self._preparations: list[Future[object]] = []
        self.epochs_sent = 0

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
                cluster.ensure([rows, topics.replay_spec()])
            outlasting(lambda: self._attempt(stop, on_epoch), stop)
        return self._model

    def _attempt(self, stop: threading.Event, on_epoch: Callable[[Published], None] | None) -> None:
        topics = self._topics
        with ExitStack() as held:
            cluster = held.enter_context(Cluster(topics.connection))
            reader = held.enter_context(Reader(topics.connection))
            self._give_way(cluster, reader)
            writer = held.enter_context(Writer(topics.connection, topics.replay))
            position = self._resumed(cluster, reader, writer)
            self._commit(writer, position)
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
                    self._commit(writer, position)
                else:
                    self._send_epoch(writer, parcels, position, stop)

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
                raise self._taken_over()
        return None

    def _taken_over(self) -> StreamsgdError:
        return StreamsgdError(f"Another replay has taken over {self._topics.input}.")

    def _give_way(self, cluster: Cluster, reader: Reader) -> None:
        """After an error, don't fence a twin that has taken over."""
        last = self._run_id and self._last_position(cluster, reader)
        if last and last.sender != self._sender:
            raise self._taken_over()

    def _last_position(
        self, cluster: Cluster, reader: Reader, writer: Writer | None = None
    ) -> ReplayPosition | None:
        last = last_committed(cluster, reader, self._topics.replay, writer)
        return ReplayPosition.model_validate_json(last) if last else None

    def _resumed(self, cluster: Cluster, reader: Reader, writer: Writer) -> ReplayPosition:
        """The unfinished replay of the same rows in the same order, or else a new one."""
        topic, schedule = self._topics.input, self._schedule
        info, last = cluster.describe(topic), self._last_position(cluster, reader, writer)
        if info is None or schedule.partitions not in (None, info.partitions):
            found = f"has {info.partitions} partitions" if info else "is gone"
            raise StreamsgdError(f"Topic {topic} {found}. Check --topic and --partitions.")
        last = last if last and last.topic_id == info.topic_id else None
        for preparation in self._preparations:
            preparation.result()
        order = schedule.seed, schedule.shuffle, self._dataset.content_hash
        if last and (last.epoch.run_id == self._run_id or not last.is_finished):
            if order == (last.schedule.seed, last.schedule.shuffle, last.epoch.content_hash):
                done = last.epochs_sent, last.next_row or 0
                log.info("Resuming the replay after %d epochs and %d rows.", *done)
                return last.model_copy(update={"sender": self._sender, "schedule": schedule})
            log.warning("Giving up an unfinished replay of other rows, or in another order.")
        epoch = Epoch(
            run_id=uuid.uuid4().hex,
            content_hash=self._dataset.content_hash,
            epoch=last.epoch.epoch if last else 0,
            partitions=info.partitions,
        )
        return ReplayPosition(
            sender=self._sender, topic_id=info.topic_id, schedule=schedule, epoch=epoch
        )

    def _send_epoch(
        self, writer: Writer, parcels: Parcels, position: ReplayPosition, stop: threading.Event
    ) -> None:
        if position.next_row is None:
            position.epoch = position.epoch.model_copy(update={"epoch": position.epoch.epoch + 1})
        with Ahead(parcels.of(position.epoch, position.next_row or 0), most=2) as coming:
            for first in coming:
                deadline = time.monotonic() + _TRANSACTION_S
                writer.begin()
                self._send(writer, first, position)
                while (
                    position.next_row is not None
                    and not stop.is_set()
                    and coming.comes_within(deadline - time.monotonic())
                ):
                    self._send(writer, next(coming), position)
                self._commit(writer, position, begun=True)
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

    def _commit(self, writer: Writer, position: ReplayPosition, begun: bool = False) -> None:
        if not begun:
            writer.begin()
        writer.send(self._topics.replay, position.model_dump_json().encode(), key=b"position")
        writer.commit()
        self._run_id, self.epochs_sent = position.epoch.run_id, position.epochs_sent
