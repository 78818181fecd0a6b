"""A model's latest rows. They stand in for a topic, when a new plan has to learn them again."""

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.choosing import MOST_MESSAGES
from streamsgd.engine.feature_state import Held
from streamsgd.engine.log import Batch, decoded
from streamsgd.engine.sampling import Log
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.records import cell_of
from streamsgd.formats.table import Table, stacked

_MOST_CELLS, _MOST_ROWS, _FEWEST_ROWS = 4_000_000, 250_000, 10_000
_SHORT = 64  # rows; so many tables of fewer are joined, as each costs as much as that many rows


class RecentRows:
    """All rows while the model is young. Later only a new loss or new terms need the latest."""

    def __init__(self, state: Checkpoint) -> None:
        features = state.features
        held, features.kept = features.kept if features.plan else features.held, Held()
        self._batches = deque([decoded(held.messages(), Decoder())] if held.values else [])
        self._end = state.position.next_offset
        self.start, self._short = self._end - len(held.values), 0
        self.trim(state)

    @property
    def is_kept(self) -> bool:
        return self.start < sys.maxsize

    def add(self, batch: Batch) -> None:
        if not self.is_kept:
            return
        self._batches.append(batch)
        self._end = batch.next_offset
        self._short = self._short + 1 if batch.table.rows < _SHORT else 0
        if self._short == _SHORT:
            tables = [self._batches.pop().table for _ in range(_SHORT)][::-1]
            self.add(Batch(stacked(tables), self._end))

    def add_plain(self, names: list[str], numbers: bytearray, targets: list[Any]) -> None:
        """Rows of packed numbers. The target is the last of the names."""
        rows, text = len(targets), {}
        if not {float, int, np.float64}.issuperset(map(type, targets)):
            text = {len(names) - 1: pl.Series([str(cell_of(target)) for target in targets])}
        last = np.full(rows, np.nan) if text else np.array(targets, float)
        matrix = np.column_stack([np.frombuffer(numbers).reshape(rows, -1), last])
        self.add(Batch(Table.of_matrix(names, matrix, text), self._end + rows))

    def trim(self, state: Checkpoint) -> None:
        """The `start` that this leaves does not depend on how the rows were split."""
        if not (self.is_kept and (plan := state.features.plan)):
            return
        fields = len(plan.roles) + len(state.features.late_roles) + 1
        rows = min(max(_MOST_CELLS // fields, _FEWEST_ROWS), _MOST_ROWS)
        awaits_terms = bool(state.settings.terms) and not plan.is_final
        rows = 2 * MOST_MESSAGES if awaits_terms else rows
        self.start = max(self.start, state.position.next_offset - rows)
        is_whole = self.start <= state.position.first_offset
        if not (plan.guesses_classes or awaits_terms or (plan.is_guess and is_whole)):
            self.start = sys.maxsize
        while self._batches and self._batches[0].next_offset <= self.start:
            self._batches.popleft()
        self._short = min(self._short, len(self._batches))

    def log(self, first_offset: int) -> Log:
        """Of a model that began at this offset."""
        return Log.at((), self.start, self._end, self.between, self.start - first_offset)

    def as_held(self) -> Held:
        held = Held()
        for batch in self.between(self.start, self._end):
            held.add(batch.messages_at(np.arange(batch.table.rows)))
        return held

    def between(self, start: int, end: int) -> Iterator[Batch]:
        for batch in self._batches:
            first = batch.next_offset - batch.table.rows
            if max(first, start) < min(batch.next_offset, end):
                yield batch[max(start - first, 0) : end - first]
