"""A live stream of one partition, whose rows come from Python."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

import orjson
import polars as pl

from streamsgd.api.block import Block
from streamsgd.api.inputs import fields_of
from streamsgd.api.lane import Lane, suits_a_lane
from streamsgd.api.line import Line
from streamsgd.api.serving import served_values
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.log import Batch
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.progress import Output
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.table import Fields, Table, frame_of
from streamsgd.model.published import Published

log = logging.getLogger("streamsgd")

WEIGHT = "(weight)"  # the column of weights that are given apart from the rows
_QUEUED_RECORDS = 1000
_KEPT_REASONS = 100


class LiveStream:
    """Single rows wait in a lane or, from the first unusual one on, in a list of records.

    Whatever reads the state learns them first, so only the speed shows that they waited.
    """

    def __init__(self, state: Checkpoint, warns: bool = True) -> None:
        self._partition, self._warns = Partition(state, Decoder()), warns
        self._reasons: deque[str] = deque(maxlen=_KEPT_REASONS)
        self._records: list[Fields] = []
        self._lane: Lane | None = None
        self._line: Line | None = None
        self._is_line_current = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (self.state.to_bytes(),)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(Checkpoint.from_bytes(stored))

    @property
    def state(self) -> Checkpoint:
        self._flush()
        return self._partition.state

    @property
    def has_plan(self) -> bool:
        return self._partition.state.features.plan is not None

    def published(self) -> Published:
        return Published([self.state.clone()])

    def rejections(self) -> list[str]:
        self._flush()
        return list(self._reasons)

    def learn_one(self, x: Mapping[Any, Any], y: Any, weight: Any) -> None:
        lane = self._lane or self._open_lane()
        if lane and lane.add(x, y, weight):
            if lane.queued == lane.capacity:
                self._learn_lane(lane)
            return
        settings = self._partition.state.settings
        apart = {settings.target: y} | ({settings.weight: weight} if settings.weight else {})
        record = {name: cell for name, cell in fields_of(x).items() if name not in apart}
        record |= fields_of(apart)
        self._close_lane()
        self._records.append(record)
        if len(self._records) >= _QUEUED_RECORDS:
            self._flush()

    def line(self) -> Line | None:
        """What predicts from all rows so far, until the next is learned. None before the first."""
        lane = self._lane
        if lane and lane.queued:
            self._learn_lane(lane)
        elif self._records:
            self._flush()
        if not self._is_line_current and (line := self._line or self._open_line()):
            line.values[:] = served_values(line.learner)
            self._is_line_current = True
        return self._line

    def learn_frame(self, frame: pl.DataFrame, rows: int) -> None:
        self._flush()
        self._feed(frame, rows)

    def learn_block(self, block: Block) -> None:
        """The block's names must all be numbers of the plan."""
        self._flush()
        self._learn_block(block)

    def learn_if_complete(self, block: Block) -> bool:
        """Like `learn_block`, unless a number is missing or a row is unfit."""
        learner = self.state.model.learner
        examples = block.examples(learner.loss.values) if learner else None
        if examples is None or not examples.complete:
            return False
        self._partition.learn_examples(examples)
        self._take_output()
        return True

    def start_weighing(self) -> None:
        """Give rows a weight from now on. Those that are held for a plan had the weight 1."""
        state = self.state
        state.settings = state.settings.model_copy(update={"weight": WEIGHT})
        held = (orjson.loads(value or b"{}") | {WEIGHT: 1} for value in state.features.held.values)
        state.features.held.values = [orjson.dumps(record) for record in held]
        self._partition = Partition(state, Decoder())

    def _open_line(self) -> Line | None:
        learner = self._partition.state.model.learner
        if learner and learner.rows:
            self._line = Line(learner)
        return self._line

    def _open_lane(self) -> Lane | None:
        state = self._partition.state
        if not self._records and (line := self._line or self._open_line()) and suits_a_lane(state):
            self._lane = Lane(state, line.values)
        return self._lane

    def _learn_lane(self, lane: Lane) -> None:
        if lane.learn_in_place():
            self._is_line_current = lane.has_served
        else:
            self._close_lane()

    def _close_lane(self) -> None:
        lane, self._lane = self._lane, None
        if lane and (block := lane.close()):
            self._learn_block(block)

    def _flush(self) -> None:
        self._close_lane()
        if self._records:
            records, self._records = self._records, []
            self._feed(frame_of(records), len(records))

    def _learn_block(self, block: Block) -> None:
        partition, state = self._partition, self._partition.state
        if state.model.learner and (examples := block.examples(state.model.learner.loss.values)):
            partition.learn_examples(examples)
            self._take_output()
        else:
            self._feed(block.frame(state), len(block.target))

    def _feed(self, frame: pl.DataFrame, rows: int) -> None:
        partition = self._partition
        if not rows:
            return
        if not frame.width:  # a frame without columns has no rows either
            frame = pl.DataFrame([pl.Series(self.state.settings.target, [None] * rows, pl.Float64)])
        partition.unread.append(
            Batch(Table(frame, rows), partition.state.position.next_offset + rows)
        )
        try:
            advance([partition], first_proposal([partition]))
        finally:
            partition.unread.clear()
            self._take_output()

    def _take_output(self) -> None:
        self._line, self._is_line_current = None, False
        output, self._partition.output = self._partition.output, Output()
        for messages, reasons in output.rejected:
            pairs = zip(messages.offsets.tolist(), reasons, strict=True)
            described = [f"row {offset}: {reason}" for offset, reason in pairs]
            if self._warns and described and not self._reasons:
                log.warning("Rejected %s. Model.rejections has the later ones.", described[0])
            self._reasons.extend(described)
