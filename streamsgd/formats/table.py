"""Decoded messages as columns, in which a number and its plain spelling mean the same."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.errors import StreamsgdError

MAX_CELLS = 1 << 24
MAX_LABEL_LENGTH = 256
EXACT_INTEGERS = 2.0**53
LIST = "[]"  # stands for any list: lists are not learned
_PROBED_ROWS = 1000

Fields = dict[str, float | str]


class Stray(NamedTuple):
    """Text in a column of numbers."""

    row: int
    column: str
    text: str


@dataclass(frozen=True)
class Table:
    """One row per message. Columns are numbers or text, and null where a field is absent.

    Strays are kept out of the `bulk`, so that one of them does not turn a column into text.
    """

    bulk: pl.DataFrame
    rows: int
    faults: Mapping[int, str] = field(default_factory=dict)  # why a row could not be decoded
    skipped: Sequence[int] = ()  # rows that hold no example, such as tombstones
    strays: Sequence[Stray] = ()

    @cached_property
    def frame(self) -> pl.DataFrame:
        """All the cells."""
        return pl.DataFrame(self.columns()) if self.strays else self.bulk

    def columns(self, strays_apart: Container[str] = ()) -> dict[str, pl.Series]:
        """By name, each with its strays unless it is one of `strays_apart`."""
        columns = self.bulk.to_dict()
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for row, name, text in self.strays:
            if name not in strays_apart:
                found[name][row] = text
        for name, texts in found.items():
            columns[name] = spelled(columns[name]).scatter(list(texts), list(texts.values()))
        return columns

    @classmethod
    def of(cls, frame: pl.DataFrame) -> "Table":
        return cls(frame, frame.height)


class TooSparseError(StreamsgdError):
    """A table has a cell for every row and field, however few of the rows have the field."""


def check_size(rows: int, fields: int) -> None:
    if rows * fields > MAX_CELLS:
        raise TooSparseError(
            f"{rows:,} rows have {fields:,} different fields among them, which is too many. Send "
            "what varies as a value, and not as a field's name."
        )


def frame_of(records: Sequence[Fields]) -> pl.DataFrame:
    """Flat records as a frame. A column that holds any text is all text."""
    check_size(len(records), len(set().union(*records)))
    cells: dict[str, list[float | str | None]] = defaultdict(lambda: [None] * len(records))
    for row, record in enumerate(records):
        for name, cell in record.items():
            cells[name][row] = cell
    columns = {}
    for name, column in cells.items():
        kinds = set(map(type, column))
        if str in kinds and float in kinds:
            numbers = pl.Series(
                [None if isinstance(c, str) else c for c in column], dtype=pl.Float64
            )
            column = [text or cell for text, cell in zip(spelled(numbers), column, strict=True)]
        columns[name] = pl.Series(column, dtype=pl.String if str in kinds else pl.Float64)
    return pl.DataFrame(columns)


def assemble(parts: Sequence[tuple[Ints, pl.DataFrame]], rows: int) -> pl.DataFrame:
    """Put each frame at its row numbers. A later part wins; a row of no part is null."""
    if len(parts) == 1 and np.array_equal(parts[0][0], np.arange(rows)):
        return parts[0][1]
    frames = [frame for _, frame in parts if frame.width]
    if not frames:
        return pl.DataFrame()
    check_size(rows, len({name for frame in frames for name in frame.columns}))
    nowhere = sum(frame.height for frame in frames)
    source = np.full(rows, nowhere, np.uint32)
    first = 0
    for places, frame in parts:
        source[places] = np.arange(first, first + len(places)) if frame.width else nowhere
        first += frame.height
    return _stacked(frames)[source]


def _stacked(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The frames one below the other, and then a row of nulls."""
    names = dict.fromkeys(name for frame in frames for name in frame.columns)
    aliases = {name: str(i) for i, name in enumerate(names)}  # Polars takes "*" for a pattern
    text = {c.name for frame in frames for c in frame.get_columns() if c.dtype == pl.String}
    aliased = [
        pl.DataFrame(
            {aliases[c.name]: spelled(c) if c.name in text else c for c in f.get_columns()}
        )
        for f in frames
    ]
    stacked = pl.concat([*aliased, pl.DataFrame({"0": [None]})], how="diagonal_relaxed")
    stacked.columns = list(names)
    return stacked


def spelled(column: pl.Series) -> pl.Series:
    """The column as text, with numbers in their shortest form and without an exponent."""
    if not column.dtype.is_float():
        return column.cast(pl.String)
    text, numbers = column.alias("").cast(pl.String), column.to_numpy()
    # What needs mending is asked of the numbers, which is far quicker than searching the text.
    sizes = np.abs(numbers)
    if (sizes == np.floor(sizes)).any():
        text = text.str.strip_suffix(".0")
    rows = np.flatnonzero((sizes >= 1e13) | (sizes < 1e-4) & ((sizes > 0) | np.signbit(numbers)))
    if len(rows):
        odd = text.gather(rows).replace("-0", "0")
        exponents = odd.filter(odd.str.contains("e", literal=True)).unique()
        plain = {t: np.format_float_positional(float(t), trim="-") for t in exponents}
        text = text.scatter(rows, odd.replace(plain) if plain else odd)
    return text.alias(column.name)


def label_of(text: str) -> str:
    return text.strip()[:MAX_LABEL_LENGTH]


def as_numbers(column: pl.Series) -> tuple[pl.Series, Ints]:
    """The column as floats, and the rows whose text is no number. Empty text is missing."""
    if not isinstance(dtype := column.dtype, pl.String):
        is_float = isinstance(dtype, pl.Float64)
        return column if is_float else column.cast(pl.Float64), np.empty(0, np.int64)
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return numbers, np.empty(0, np.int64)
    rows = (numbers.is_null() & column.is_not_null()).arg_true()
    retried = by_distinct(column.gather(rows), _as_lenient_numbers)
    not_numbers = rows.filter(retried.is_null()).to_numpy().astype(np.int64)
    return numbers.scatter(rows, retried) if retried.count() else numbers, not_numbers


def _as_lenient_numbers(text: pl.Series) -> pl.Series:
    text = text.str.strip_chars().str.to_lowercase()
    return text.replace(["true", "false", ""], ["1", "0", "nan"]).cast(pl.Float64, strict=False)


def by_distinct(text: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """`convert`, which keeps nulls and the order, is given each value once if values recur."""
    if len(text) < 4 * _PROBED_ROWS or text.head(_PROBED_ROWS).n_unique() > _PROBED_ROWS / 4:
        return convert(text)
    distinct = text.unique().drop_nulls()
    converted = convert(distinct)
    if converted.equals(distinct, check_dtypes=True):
        return text
    if not converted.count():
        return converted.clear(len(text))
    return converted.gather(text.cast(pl.Enum(distinct)).to_physical())
