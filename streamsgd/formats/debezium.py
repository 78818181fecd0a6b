"""Debezium's change events: only `after` is an example, and only once for each database row."""

from typing import Literal, Protocol

import numpy as np
import polars as pl

from streamsgd.compiled import Flags
from streamsgd.errors import StreamsgdError
from streamsgd.formats.table import Table, assemble


class Learning(Protocol):
    @property
    def target(self) -> str: ...
    @property
    def updates(self) -> Literal["learn", "skip"] | None: ...


def unwrapped(table: Table, columns: Learning | None) -> Table:
    """The table with each event replaced by its `after`. Updates are judged by `columns`."""
    if "op" not in table.bulk or (frame := table.frame)["op"].dtype != pl.String:
        return table

    def is_op(*ops: str) -> Flags:
        return frame["op"].is_in(ops).fill_null(False).to_numpy()

    def has_any(*prefixes: str) -> Flags:
        found = np.zeros(table.rows, bool)
        for column in frame:
            if column.name.startswith(prefixes):
                found |= column.is_not_null().to_numpy()
        return found

    has_after, has_before = has_any("after."), has_any("before.")
    is_event = is_op(*"crud") & (has_after | has_before) | is_op(*"dtm") & has_any("source.")
    if not is_event.any():
        return table
    skipped = is_event & ~has_after
    if columns:
        is_update = is_event & is_op("u")
        if f"before.{columns.target}" in frame:
            skipped |= is_update & frame[f"before.{columns.target}"].is_not_null().to_numpy()
        if columns.updates is None and (is_update & ~has_before).any():
            raise StreamsgdError(
                'A Debezium update has no "before", so its row may have been learned already. '
                "Choose with --updates learn or --updates skip, or set REPLICA IDENTITY FULL on "
                "the table."
            )
        skipped |= is_update & ~has_before & (columns.updates == "skip")
    after = pl.DataFrame([c.alias(c.name[6:]) for c in frame if c.name.startswith("after.")])
    learned = is_event & ~skipped
    parts = [
        (np.flatnonzero(rows), part if rows.all() else part.filter(rows))
        for rows, part in ((~is_event, frame), (learned, after))
        if rows.any()
    ]
    skipped_rows = [*table.skipped, *np.flatnonzero(skipped).tolist()]
    return Table(assemble(parts, table.rows), table.rows, table.faults, skipped_rows)
