"""Rows as JSON messages."""

import io
import math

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


def message_of(table: Table, row: int) -> bytes:
    record = table.record(row)
    infinite = {name: str(cell) for name, cell in record.items() if cell in (math.inf, -math.inf)}
    return orjson.dumps(record | infinite)
