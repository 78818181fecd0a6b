"""Collects the rows of one table, whichever way each was decoded."""

from collections.abc import Callable

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.encoding.fields import UnreadableError
from streamsgd.encoding.messages import TOMBSTONE, Messages
from streamsgd.encoding.table import Fields, Table, assemble, frame_of


class Batch:
    def __init__(self, messages: Messages) -> None:
        self.messages = messages
        self.faults: dict[int, str] = {}
        self._skipped: list[int] = np.flatnonzero(messages.lengths == TOMBSTONE).tolist()
        self._parts: list[tuple[Ints, pl.DataFrame]] = []
        self._singles: dict[int, Fields] = {}

    def bodies(self, rows: Ints) -> Messages:
        return self.messages if len(rows) == len(self.messages) else self.messages[rows]

    def add(self, rows: Ints, frame: pl.DataFrame) -> None:
        self._parts.append((rows, frame))

    def decode_singly(self, rows: Ints, meaning: Callable[[bytes], Fields | None]) -> None:
        """Overrule whatever was added for these rows. A meaning of None skips the row."""
        for row in rows.tolist():
            fields = None
            try:
                if (fields := meaning(self.messages.value(row) or b"")) is None:
                    self._skipped.append(row)
            except UnreadableError as error:
                self.faults[row] = str(error)
            self._singles[row] = fields or {}

    def table(self) -> Table:
        if self._singles:
            rows = np.array(list(self._singles), np.int64)
            self.add(rows, frame_of(list(self._singles.values())))
        frame = assemble(self._parts, len(self.messages))
        faults = dict(sorted(self.faults.items()))
        return Table(frame, len(self.messages), faults, sorted(self._skipped))
