"""Scores one topic into another, exactly once: the position is committed with the predictions."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from streamsgd.engine.progress import Output
from streamsgd.errors import StreamsgdError, UsageError, quoted, suggestion
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.json.writing import messages_with
from streamsgd.formats.kept import kept
from streamsgd.formats.messages import Messages
from streamsgd.formats.names import has_field
from streamsgd.formats.table import Table
from streamsgd.kafka.cluster import Cluster, TopicInfo, TopicSpec
from streamsgd.kafka.errors import OffsetGap
from streamsgd.kafka.reader import Fetched, Reader
from streamsgd.model.export import export_of, require_rows
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from streamsgd.model.scored import columns_of
from streamsgd.store.cursor import Cursor, CursorPosition
from streamsgd.store.following import Follower, decoder_for, latest_model
from streamsgd.store.outages import outlasting
from streamsgd.store.topics import Topics, compacted

log = logging.getLogger(__name__)

_POLL_S, _LOOK_FOR_PARTITIONS_S = 0.2, 5.0
_MOST_COPIED_BYTES = 900_000  # so that a record batch has room for the answer too


@dataclass(frozen=True)
class ScorerJob:
    source: Topics  # only its connection, input and registry count
    destination: str
    model: Predictor | Topics  # a fixed model, or the live one to follow
    intervals: bool = False
    impute: bool = False
    until_idle: bool = False
    explain: bool = False
    keep: tuple[str, ...] = ()  # fields of the messages, for their answers

    @property
    def own(self) -> Topics:
        """Names the topics of the position and of the messages that can't be scored."""
        name = f"{self.destination}.from.{self.source.input}"
        return Topics(self.source.connection, self.source.input, name)


class ScorerPosition(CursorPosition):
    next_offsets: dict[int, int] = {}
    rows_scored: int = 0
    rows_rejected: int = 0


class Scorer:
    def __init__(self, job: ScorerJob) -> None:
        if job.destination == job.source.input:
            raise UsageError("--from-topic and --to-topic must differ.")
        self._job, self._decoder = job, decoder_for(job.source)
        lost = f"Another `predict` has taken over {job.destination}."
        topic = job.own.transactional_id("position")
        self._cursor = Cursor(job.source.connection, topic, ScorerPosition, lost)
        self._has_warned = False
        self._fields: set[str] | None = set()  # of the first messages, until --keep is checked

    def run(self, stop: threading.Event) -> ScorerPosition | None:
        """Until `stop` is set or, if the job says so, until it has caught up."""
        job = self._job
        with Cluster(job.source.connection) as cluster:
            partitions = self._input(cluster).partitions
            if isinstance(job.model, Topics):  # without a model, create nothing
                require_rows(latest_model(job.model))
            positions = compacted(self._cursor.topic)
            cluster.ensure(
                [TopicSpec(job.destination, partitions), TopicSpec(job.own.rejected), positions]
            )
        try:
            return outlasting(lambda: self._attempt(stop), stop)
        except OffsetGap as gap:
            remedy = f"Delete {self._cursor.topic} to score again all that is there now."
            raise StreamsgdError(f"{gap} {remedy}") from None

    def _attempt(self, stop: threading.Event) -> ScorerPosition:
        job = self._job
        with ExitStack() as closing:
            cluster = closing.enter_context(Cluster(job.source.connection))
            reader = closing.enter_context(Reader(job.source.connection))
            latest_predictor = self._predictors(closing)
            position = self._resumed(cluster, closing.enter_context(self._cursor.claimed(cluster)))
            self._cursor.commit(position)
            outlets = (cluster.describe(job.destination) or TopicInfo("", 1)).partitions
            for news in self._polls(cluster, reader, position):
                while (predictor := latest_predictor()) is None:
                    if stop.wait(_POLL_S):
                        return position  # this poll is not committed, so the next run scores it
                if scored := [(f, *self._score(f, predictor)) for f in news if len(f.messages)]:
                    self._check_kept(is_first=not position.rows_scored)
                    with self._cursor.transaction(position) as writer:
                        for fetched, answers, rejections in scored:
                            writer.send_many(job.destination, answers, fetched.partition % outlets)
                            writer.send_many(job.own.rejected, rejections)
                            position.rows_scored += len(answers)
                            position.rows_rejected += len(rejections)
                if stop.is_set():
                    break
        return position

    def _polls(
        self, cluster: Cluster, reader: Reader, at: ScorerPosition
    ) -> Iterator[list[Fetched]]:
        """What each poll brings, with the position moved past it. New partitions are picked up."""
        topic, offsets = self._job.source.input, at.next_offsets
        ends: dict[int, int] = {}
        looked = -math.inf
        while True:
            if time.monotonic() - looked > _LOOK_FOR_PARTITIONS_S:
                new = [p for p in range(self._input(cluster).partitions) if p not in ends]
                for partition, bounds in cluster.bounds(topic, new).items() if new else ():
                    if offsets.setdefault(partition, bounds.start) > bounds.end:
                        raise OffsetGap(topic, partition, offsets[partition])
                    reader.assign(topic, {partition: offsets[partition]})
                    ends[partition] = bounds.stable_end
                looked = time.monotonic()
            if self._job.until_idle and all(offsets[p] >= end for p, end in ends.items()):
                return
            news = reader.poll(_POLL_S)
            offsets.update((fetched.partition, fetched.next_offset) for fetched in news)
            ends.update((fetched.partition, fetched.end_offset) for fetched in news)
            yield news

    def _score(self, fetched: Fetched, predictor: Predictor) -> tuple[Messages, Messages]:
        """The messages for the destination, and those for the rejected topic."""
        job, export = self._job, predictor.export
        messages = fetched.messages[~fetched.messages.is_control]
        if not len(messages):
            return messages, messages
        table = self._decoder.decode(messages)
        predictions, errors = predictor.try_table(table, job.impute)
        reasons = {error.row: str(error) for error in errors}
        is_scored = predictions.is_scored
        columns = columns_of(predictions, export, job.intervals, job.explain)
        answers = pl.DataFrame(columns).with_columns(
            partition=pl.lit(fetched.partition),
            offset=messages.offsets,
            model_version=pl.lit(export.model_version),
        )
        values = self._kept(table, messages, answers.columns)
        if messages.keys or values:
            keys = [messages.keys.lengths] if messages.keys else []
            sizes = np.sum([*keys, *(value.str.len_bytes().to_numpy() for value in values)], axis=0)
            too_long = np.flatnonzero(is_scored & (sizes > _MOST_COPIED_BYTES))
            what = "Its key and kept fields have" if values else "Its key has"
            reasons |= dict.fromkeys(too_long, f"{what} over {_MOST_COPIED_BYTES:,} bytes.")
            is_scored[too_long] = False
        rejected = messages[np.array(list(reasons), np.int64)]
        if reasons and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s[%d] offset %d: %s Such messages are sent to %s.",
                fetched.topic, fetched.partition, rejected.offsets[0],
                next(iter(reasons.values())), job.own.rejected,
            )  # fmt: skip
        output = Output(rejected=[(rejected, [*reasons.values()])])
        written = messages_with([v.filter(is_scored) for v in values], answers.filter(is_scored))
        keyed = replace(written, keys=messages[is_scored].keys)
        return keyed, Messages.of([*output.rejections(fetched.partition)])

    def _kept(self, table: Table, messages: Messages, taken: list[str]) -> list[pl.Series]:
        if not (names := self._job.keep):
            return []
        if name := next((name for name in names if name in taken), None):
            raise UsageError(
                f"--keep: each answer has its own {quoted(name)}. Leave that name out."
            )
        table = unwrapped(table, None)
        if self._fields is not None:
            self._fields.update(filter(None, table.names))
        return [kept(name, table, messages, self._decoder) for name in names]

    def _check_kept(self, is_first: bool) -> None:
        """Answers can't be taken back, so a misspelling stops before the first of them."""
        if not (fields := sorted(self._fields or ())):
            return
        for name in (name for name in self._job.keep if not has_field(fields, name)):
            problem = f"--keep: no message in {self._job.source.input} has had {quoted(name)}"
            if is_first:
                raise UsageError(f"{problem}. {suggestion(name, fields)}")
            log.warning("%s since this start. Answers have null where it is absent.", problem)
        self._fields = None

    def _predictors(self, closing: ExitStack) -> Callable[[], Predictor | None]:
        """A function that gives the newest predictor, or None while the model has no rows."""
        model = self._job.model
        if isinstance(model, Predictor):
            return lambda: model
        follower = closing.enter_context(Follower(model))
        follower.catch_up()
        predictor = self._predictor_of(follower.model(even_rolling_back=True))

        def latest() -> Predictor | None:
            nonlocal predictor
            if follower.poll(0) and (newer := follower.model()):
                had_rows, predictor = predictor is not None, self._predictor_of(newer)
                if had_rows and predictor is None:
                    log.warning("Version %s has learned no row. Waiting for one.", newer.version)
            return predictor

        return latest

    def _input(self, cluster: Cluster) -> TopicInfo:
        if info := cluster.describe(self._job.source.input):
            return info
        raise StreamsgdError(f"There is no topic {self._job.source.input}. Check --from-topic.")

    def _resumed(self, cluster: Cluster, last: ScorerPosition | None) -> ScorerPosition:
        topic_id = self._input(cluster).topic_id
        if last and last.topic_id != topic_id:
            raise StreamsgdError(
                f"Topic {self._job.source.input} has been created anew since it was scored. Delete "
                f"{self._cursor.topic} to score it from its start, or name another --to-topic."
            )
        return last or ScorerPosition(topic_id=topic_id)

    def _predictor_of(self, model: Published | None) -> Predictor | None:
        if not (model and model.learner.rows):
            return None
        return Predictor(export_of(model, with_state=False, with_intervals=self._job.intervals))
