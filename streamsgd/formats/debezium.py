"""Debezium's change events: only `after` is an example, and only once for each database row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np
import polars as pl

from streamsgd.compiled import Flags
from streamsgd.errors import StreamsgdError
from streamsgd.formats.table import Table, joined

_OPERATION, _AFTER = "op", "after."
# What a row may show. A change names its row, and other events at least their source.
_HAS_AFTER, _HAS_BEFORE, _HAS_SOURCE, _HAD_TARGET, _CHANGE, _UPDATE, _OTHER = 1 << np.arange(7)
_PARTS = {_AFTER: _HAS_AFTER, "before.": _HAS_BEFORE, "source.": _HAS_SOURCE}
_OPERATIONS = {"c": _CHANGE, "r": _CHANGE, "u": _CHANGE | _UPDATE, "d": _CHANGE | _OTHER}
_OPERATIONS |= {"t": _OTHER, "m": _OTHER}


class UpdateRule(Protocol):
    @property
    def target(self) -> str: ...
    @property
    def updates(self) -> Literal["learn", "skip"] | None: ...


def unwrapped(table: Table, rule: UpdateRule | None) -> Table:
    """The table with each event replaced by its `after`. Without a rule, updates count too."""
    if _OPERATION not in table.names:
        return table
    names = [name or "" for name in table.names]
    of_fields = np.array([_PARTS.get(name[: name.find(".") + 1], 0) for name in names])
    if rule and f"before.{rule.target}" in names:
        of_fields[names.index(f"before.{rule.target}")] |= _HAD_TARGET
    of_texts = np.zeros(len(table.text_fields), np.int64)
    operations = np.flatnonzero(table.text_fields == names.index(_OPERATION))
    of_texts[operations] = [_OPERATIONS.get(text, 0) for text in table.texts.take(operations)]
    marks = table.marks(of_fields, of_texts)

    def has(bits: int) -> Flags:
        return (marks & bits).astype(bool)

    is_event = has(_CHANGE) & has(_HAS_AFTER | _HAS_BEFORE) | has(_OTHER) & has(_HAS_SOURCE)
    if not is_event.any():
        return table
    skipped = is_event & ~has(_HAS_AFTER)
    if rule:
        is_update = is_event & has(_UPDATE)
        is_doubtful = is_update & ~has(_HAS_BEFORE)
        if rule.updates is None and is_doubtful.any():
            raise StreamsgdError(
                'A Debezium update has no "before", so its row may have been learned already. '
                "Choose with --updates learn or --updates skip, or set REPLICA IDENTITY FULL on "
                "the table."
            )
        skipped |= is_update & has(_HAD_TARGET) | is_doubtful & (rule.updates == "skip")
    inner = tuple(name.removeprefix(_AFTER) if name.startswith(_AFTER) else None for name in names)
    units = {name.removeprefix(_AFTER): unit for name, unit in table.time_units.items()}
    after = replace(table, names=inner, time_units=units)
    if len(plain := np.flatnonzero(~is_event & (table.starts < table.ends))):
        starts, ends = table.starts[plain], table.ends[plain]
        rest = replace(table, starts=starts, ends=ends, faults={}, skipped=())
        after = joined([(np.arange(table.rows), after), (plain, rest)], table.rows)
    return after.without({}, np.flatnonzero(skipped).tolist()) if skipped.any() else after


def unwrapped_frame(frame: pl.DataFrame) -> tuple[pl.DataFrame, Sequence[int]]:
    """The same for a file's rows, with those that hold no example."""
    if _OPERATION in frame and (table := Table.of(frame)) is not (after := unwrapped(table, None)):
        return after.frame(), after.skipped
    return frame, ()


def unwrapped_record(record: dict[str, Any]) -> dict[str, Any]:
    """The `after` of one event that is still nested, or else the record itself."""
    after = record.get(_AFTER.removesuffix("."))
    return after if _OPERATION in record and isinstance(after, dict) else record
