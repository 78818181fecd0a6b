"""Decoded messages as columns, in which a number and its plain spelling mean the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from streamsgd.compiled import Ints

EXACT_INTEGERS = 2.0**53
LIST = "[]"  # stands for any list: lists are not learned

Fields = dict[str, float | str]


@dataclass(frozen=True)
class Table:
    """One row per message. Columns are numbers or text, and null where a field is absent."""

    frame: pl.DataFrame
    rows: int
    faults: Mapping[int, str] = field(default_factory=dict)  # why a row could not be decoded
    skipped: Sequence[int] = ()  # rows that hold no example, such as tombstones

    @classmethod
    def of(cls, frame: pl.DataFrame) -> "Table":
        return cls(frame, frame.height)


def frame_of(records: Sequence[Fields]) -> pl.DataFrame:
    """Flat records as a frame. A column that holds any text is all text."""
    columns = []
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [record.get(name) for record in records]
        column = pl.Series(name, [None if isinstance(c, str) else c for c in cells], pl.Float64)
        if any(isinstance(cell, str) for cell in cells):
            words = pl.Series(name, [c if isinstance(c, str) else None for c in cells], pl.String)
            column = words.zip_with(words.is_not_null(), spelled(column))
        columns.append(column)
    return pl.DataFrame(columns)


def assemble(parts: Sequence[tuple[Ints, pl.DataFrame]], rows: int) -> pl.DataFrame:
    """Put each frame at its row numbers. A later part wins; a row of no part is null."""
    parts = [(places, frame) for places, frame in parts if frame.width]
    if not parts:
        return pl.DataFrame()
    if len(parts) == 1 and len(parts[0][0]) == rows:
        return parts[0][1]
    text = {n for _, frame in parts for n, dtype in frame.schema.items() if dtype == pl.String}
    frames = [
        frame.with_columns(spelled(frame[name]) for name in text.intersection(frame.columns))
        for _, frame in parts
    ]
    stacked = pl.concat([*frames, frames[0].clear(1)], how="diagonal_relaxed")
    source = np.full(rows, stacked.height - 1)
    first = 0
    for places, _ in parts:
        source[places] = np.arange(first, first + len(places))
        first += len(places)
    return stacked[source]


def spelled(column: pl.Series) -> pl.Series:
    """The column as text, with numbers in their shortest form and without an exponent."""
    if not column.dtype.is_float():
        return column.cast(pl.String)
    text = (column + 0.0).cast(pl.String).str.strip_suffix(".0")
    exponents = text.filter(text.str.contains("e", literal=True)).unique()
    if exponents.is_empty():
        return text
    return text.replace({t: np.format_float_positional(float(t), trim="-") for t in exponents})


def as_numbers(column: pl.Series) -> tuple[pl.Series, Ints]:
    """The column as floats, and the rows whose text is no number. Empty text is missing."""
    if column.dtype != pl.String:
        return column.cast(pl.Float64), np.empty(0, np.int64)
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return numbers, np.empty(0, np.int64)
    rows = (numbers.is_null() & column.is_not_null()).arg_true()
    text = column.gather(rows).str.strip_chars().str.to_lowercase()
    retried = text.replace(["true", "false", ""], ["1", "0", "nan"]).cast(pl.Float64, strict=False)
    return numbers.scatter(rows, retried), rows.filter(retried.is_null()).to_numpy().astype(
        np.int64
    )
