"""Collects the rows of one table, whichever way each was decoded."""

from collections.abc import Callable

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.formats.fields import UnreadableError
from streamsgd.formats.messages import TOMBSTONE, Messages
from streamsgd.formats.table import Fields, Stray, Table, assemble, frame_of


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
        strays: list[Stray] = []
        if self._singles:
            strays = self._take_strays()
            rows = np.array(list(self._singles), np.int64)
            self.add(rows, frame_of(list(self._singles.values())))
        frame = assemble(self._parts, len(self.messages))
        faults = dict(sorted(self.faults.items()))
        return Table(frame, len(self.messages), faults, sorted(self._skipped), strays)

    def _take_strays(self) -> list[Stray]:
        columns = [column for _, frame in self._parts for column in frame.get_columns()]
        numeric = {c.name for c in columns} - {c.name for c in columns if c.dtype != pl.Float64}
        strays = [
            Stray(row, name, cell)
            for row, fields in self._singles.items()
            for name, cell in fields.items()
            if isinstance(cell, str) and name in numeric
        ]
        for stray in strays:
            del self._singles[stray.row][stray.column]
        return strays
