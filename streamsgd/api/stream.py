"""A live stream of one partition, whose rows come from Python."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from streamsgd.api.live import LiveClassScorer, LiveScorer, PlainRows
from streamsgd.api.recent import RecentRows
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.choosing import Chooser
from streamsgd.engine.log import Batch
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.progress import Output
from streamsgd.engine.replanning import news_of, strays_of
from streamsgd.errors import UsageError
from streamsgd.features.classes import in_order
from streamsgd.features.plan import Plan
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.records import TableBuilder
from streamsgd.formats.table import Table
from streamsgd.model.published import Published

log = logging.getLogger("streamsgd")

WEIGHT = "(weight)"  # the column of weights that are given apart from the rows
_QUEUED_ROWS = 1000
_KEPT_REASONS = 100


class LiveStream:
    """Single rows are queued. Whatever reads the state learns them first."""

    def __init__(self, state: Checkpoint) -> None:
        self._partition = Partition(state, Decoder())
        self._queue = TableBuilder()
        self._recent = RecentRows(state)
        self._chooser = Chooser(state.settings)
        self._reasons: deque[tuple[int, str]] = deque(maxlen=_KEPT_REASONS)
        self._scorer: LiveScorer | None = None
        self._plain: PlainRows | None = None
        self._target = state.settings.target
        self._plain_numbers, self._plain_targets = bytearray(), list[Any]()  # for `_recent`
        self._is_fresh = False  # whether the scorer has all rows so far

    @property
    def state(self) -> Checkpoint:
        self._flush()
        return self._partition.state

    def stored(self) -> Checkpoint:
        """The state, with the rows that its terms are yet to be chosen from."""
        state = self.state.clone()
        if state.features.plan and self._chooser.is_open(state.features.plan):
            state.features.kept = self._recent.as_held()
        return state

    def published(self) -> Published:
        return Published([self.state.clone()])

    def rejections(self) -> list[str]:
        self._flush()
        return [f"row {offset}: {reason}" for offset, reason in self._reasons]

    def scorer(self) -> LiveScorer:
        """Of all rows so far. Learning more changes it."""
        if self._queue.rows:
            self._flush()
        if self._scorer is None:
            partition, state = self._partition, self._partition.served().state
            served = state.model.learner
            learner = served if served and served.rows else self.published().learner
            given = learner, self._target, state.features.roles
            if learner.classes is None or not learner.rows:
                self._scorer = LiveScorer(*given)
            else:
                classes = in_order(state.features.classes, learner.classes)
                self._scorer = LiveClassScorer(*given, classes)
            if PlainRows.suit(partition, learner):
                self._plain = PlainRows(partition, self._scorer)
        if not self._is_fresh:
            self._scorer.refresh()
            self._is_fresh = True
        return self._scorer

    def predict_if_plain(self, x: Mapping[Any, Any]) -> float:
        """Or else NaN."""
        self.scorer()
        return self._plain.predict(x) if self._plain else math.nan

    def learn_if_plain(self, x: Mapping[Any, Any], y: Any) -> bool:
        """Only after a prediction: rows that come one after another are quicker in the queue."""
        if not (self._is_fresh and self._plain and self._plain.learn(x, y)):
            return False
        self._is_fresh = False
        if self._recent.is_kept:
            self._plain_numbers += self._plain.numbers
            self._plain_targets.append(x[self._target] if y is None else y)
            if len(self._plain_targets) == _QUEUED_ROWS:
                self._flush()
        return True

    def learn_one(self, record: Mapping[Any, Any]) -> None:
        self._queue.add(record)
        self._is_fresh = False
        if self._queue.rows >= _QUEUED_ROWS:
            self._flush()

    def learn_table(self, table: Table) -> None:
        self._flush()
        if table.rows:
            self._learn(table)

    def start_weighing(self) -> None:
        """Give rows a weight from now on. Those that are held for a plan had the weight 1."""
        state = self.stored()
        state.settings = state.settings.model_copy(update={"weight": WEIGHT})
        for held in (state.features.held, state.features.kept):
            held.values = [
                orjson.dumps(orjson.loads(v or b"{}") | {WEIGHT: 1}) for v in held.values
            ]
        self._partition, self._scorer, self._plain = Partition(state, Decoder()), None, None
        self._recent, self._is_fresh = RecentRows(state), False
        self._chooser = Chooser(state.settings)

    def _flush(self) -> None:
        if self._plain:
            self._plain.settle()
        if self._scorer and self._plain_targets:
            layout = self._scorer.layout
            names = [*layout.numbers[: layout.dense], self._target]
            self._recent.add_plain(names, self._plain_numbers, self._plain_targets)
            self._recent.trim(self._partition.state)
            self._plain_numbers, self._plain_targets = bytearray(), []
        if self._queue.rows:
            self._learn(self._queue.table())

    def _learn(self, table: Table) -> None:
        partition, self._is_fresh = self._partition, False
        was_live = partition.state.features.plan and not partition.state.model.is_consensus
        batch = Batch(table, partition.state.position.next_offset + len(table.starts))
        self._recent.add(batch)
        try:
            plan = None
            with suppress(UsageError):  # which is raised again once the rows are safe
                plan = self._chosen()
            if plan:
                partition.unread.append(batch)
                self._replan(plan)
            elif partition.state.features.plan:
                partition.learn(batch)
            else:
                partition.unread.append(batch)
                advance([partition], first_proposal([partition]))
            while plan := partition.revision or self._chosen():
                self._replan(plan)
            self._recent.trim(partition.state)
        finally:
            partition.unread.clear()
            self._take_output()
            learner = partition.state.model.learner
            if not (was_live and self._scorer and self._scorer.follows(learner)):
                self._scorer = self._plain = None
            elif self._plain:
                self._plain.settle()

    def _chosen(self) -> Plan | None:
        state, chooser = self._partition.state, self._chooser
        if not chooser.is_open(state.features.plan):
            return None
        return chooser.next_plan(
            state.features.plan, [self._recent.log(state.position.first_offset)]
        )

    def _replan(self, plan: Plan) -> None:
        partition, features = self._partition, self._partition.state.features
        log.info("A new plan: %s.", news_of(plan))
        self._take_output()
        learned = set(strays_of(features, plan).offsets.tolist())
        self._reasons = deque((r for r in self._reasons if r[0] not in learned), _KEPT_REASONS)
        unread = [entry for entry in partition.unread if isinstance(entry, Batch)]
        reached = partition.state.position.next_offset
        self._recent.trim(partition.state)
        partition.replan(plan, self._recent.start)
        again = self._recent.between(partition.state.position.next_offset, reached)
        partition.feed([*again, *unread])

    def _take_output(self) -> None:
        output, self._partition.output = self._partition.output, Output()
        for messages, reasons in output.rejected:
            pairs = list(zip(messages.offsets.tolist(), reasons, strict=True))
            if pairs and not self._reasons:
                log.warning("Rejected row %d: %s. Model.rejections has the later ones.", *pairs[0])
            self._reasons.extend(pairs)
