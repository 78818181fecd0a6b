"""Rows as JSON messages."""

import io
import math
from collections.abc import Sequence

import orjson
import polars as pl

from streamsgd.formats.messages import Messages
from streamsgd.formats.table import Table
from streamsgd.formats.text import spelled


def messages_of(frame: pl.DataFrame, first_offset: int = 0) -> Messages:
    """One JSON message for each row."""
    suspects = (c for c in frame if c.dtype.is_float() and not math.isfinite(c.sum()))
    if infinite := [spelled(c) for c in suspects if c.is_infinite().any()]:
        frame = frame.with_columns(infinite)  # JSON has no infinite number
    text = io.BytesIO()
    frame.write_ndjson(text)
    return Messages.of_lines(text.getbuffer().toreadonly(), first_offset)


def messages_with(values: Sequence[pl.Series], frame: pl.DataFrame) -> Messages:
    """The same, each with these fields first, whose values are JSON already."""
    if not (values and frame.height):
        return messages_of(frame)
    lines = pl.Series([messages_of(frame).data.tobytes()[1:-1].decode()]).str.split("\n{")[0]
    parts = [
        part
        for j, value in enumerate(values)
        for part in (pl.lit(f"{',' if j else '{'}{orjson.dumps(value.name).decode()}:"), value)
    ]
    whole = pl.select(pl.concat_str(*parts, pl.lit(","), lines, pl.lit("\n")).str.join())
    return Messages.of_lines(whole.item().encode())


def message_of(table: Table, row: int) -> bytes:
    record = table.record(row)
    infinite = {name: str(cell) for name, cell in record.items() if cell in (math.inf, -math.inf)}
    return orjson.dumps(record | infinite)
