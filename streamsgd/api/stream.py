"""A live stream of one partition, whose rows come from Python."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

import orjson

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.log import Batch
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.progress import Output
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.records import TableBuilder
from streamsgd.formats.table import Table
from streamsgd.learning.learner import Learner
from streamsgd.model.coefficients import scoring_table
from streamsgd.model.published import Published
from streamsgd.model.scorer import RowScorer

log = logging.getLogger("streamsgd")

WEIGHT = "(weight)"  # the column of weights that are given apart from the rows
_QUEUED_ROWS = 1000
_KEPT_REASONS = 100


class LiveStream:
    """Single rows are queued. Whatever reads the state learns them first."""

    def __init__(self, state: Checkpoint) -> None:
        self._partition = Partition(state, Decoder())
        self._queue = TableBuilder()
        self._reasons: deque[str] = deque(maxlen=_KEPT_REASONS)
        self._scorer: RowScorer | None = None
        self._is_scorer_current = False

    @property
    def state(self) -> Checkpoint:
        self._flush()
        return self._partition.state

    def published(self) -> Published:
        return Published([self.state.clone()])

    def rejections(self) -> list[str]:
        self._flush()
        return list(self._reasons)

    def scorer(self) -> RowScorer:
        """Of all rows so far. Learning more changes it."""
        self._flush()
        if self._scorer is None or not self._is_scorer_current:
            learner = self._served_learner()
            problem = learner.problem()
            table = scoring_table(problem.coordinates, learner.theta(problem))
            if self._scorer is None or self._scorer.layout is not learner.layout:
                target = self._partition.state.settings.target
                self._scorer = RowScorer(learner.layout, table, learner.loss.kind, target)
            self._scorer.table, self._is_scorer_current = table, True
        return self._scorer

    def _served_learner(self) -> Learner:
        learner = self._partition.served().state.model.learner
        return learner if learner and learner.rows else self.published().learner

    def learn_one(self, record: Mapping[Any, Any]) -> None:
        self._queue.add(record)
        if self._queue.rows >= _QUEUED_ROWS:
            self._flush()

    def learn_table(self, table: Table) -> None:
        self._flush()
        if table.rows:
            self._learn(table)

    def start_weighing(self) -> None:
        """Give rows a weight from now on. Those that are held for a plan had the weight 1."""
        state, held = self.state, self.state.features.held
        state.settings = state.settings.model_copy(update={"weight": WEIGHT})
        held.values = [orjson.dumps(orjson.loads(v or b"{}") | {WEIGHT: 1}) for v in held.values]
        self._partition = Partition(state, Decoder())

    def _flush(self) -> None:
        if self._queue.rows:
            self._learn(self._queue.table())

    def _learn(self, table: Table) -> None:
        partition, self._is_scorer_current = self._partition, False
        batch = Batch(table, partition.state.position.next_offset + len(table.starts))
        try:
            if partition.state.features.plan:
                partition.learn(batch)
            else:
                partition.unread.append(batch)
                advance([partition], first_proposal([partition]))
        finally:
            partition.unread.clear()
            if partition.output.costs or partition.output.rejected or partition.output.epochs:
                self._take_output()

    def _take_output(self) -> None:
        output, self._partition.output = self._partition.output, Output()
        for messages, reasons in output.rejected:
            pairs = zip(messages.offsets.tolist(), reasons, strict=True)
            described = [f"row {offset}: {reason}" for offset, reason in pairs]
            if described and not self._reasons:
                log.warning("Rejected %s. Model.rejections has the later ones.", described[0])
            self._reasons.extend(described)
