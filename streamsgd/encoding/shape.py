"""The fields that messages are expected to have, so that Polars can parse a batch of them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.encoding.connect import is_wrapped
from streamsgd.encoding.fields import MAX_FIELDS, cell_of
from streamsgd.encoding.lines import OBJECT, Lines
from streamsgd.encoding.table import EXACT_INTEGERS

Path = tuple[str, ...]


class Shape:
    """A guess that only speed depends on: `parse` names every line that does not fit it."""

    def __init__(self, is_text: Mapping[Path, bool]) -> None:
        self._is_text = is_text
        self._schema = _schema_of(is_text)

    def extended(self, messages: Iterable[Mapping[str, Any]]) -> "Shape":
        """A shape that these messages fit too, or this one if they add nothing."""
        is_text = dict(self._is_text)
        names = {".".join(path) for path in is_text}
        objects = {path[:depth] for path in is_text for depth in range(1, len(path))}
        for message in messages:
            for path, cell in () if is_wrapped(message) else _leaves(message):
                text = isinstance(cell, str) or abs(cell) >= EXACT_INTEGERS
                parents = {path[:depth] for depth in range(1, len(path))}
                clashes = ".".join(path) in names or path in objects or parents & is_text.keys()
                if path in is_text:
                    is_text[path] |= text
                elif not clashes and len(is_text) < MAX_FIELDS:
                    is_text[path] = text
                    names.add(".".join(path))
                    objects |= parents
        return self if is_text == self._is_text else Shape(is_text)

    def parse(self, lines: Lines) -> tuple[pl.DataFrame, Ints]:
        """A row for each line, and the rows that are not to be trusted."""
        every_row = np.arange(len(lines.counts))
        nested = self._read(lines, every_row) if self._schema else None
        if nested is None:
            return pl.DataFrame(), every_row
        found = np.zeros(len(every_row), np.int64)
        columns = list(_counted_columns(nested, found))
        doubtful = np.flatnonzero(found != lines.counts)
        lines.count_exactly(doubtful)
        misfit = found != lines.counts
        for column in columns:
            if column.dtype == pl.Float64 and _is_inexact(column):
                misfit |= (column.abs() >= EXACT_INTEGERS).fill_null(False).to_numpy()
        return pl.DataFrame(columns), np.flatnonzero(misfit)

    def _read(self, lines: Lines, every_row: Ints) -> pl.DataFrame | None:
        """Parse, after ever closer looks for the invalid lines that fail the whole batch."""
        for look in (lambda: None, lambda: lines.count_exactly(every_row), lines.blank_invalid):
            look()
            try:
                frame = pl.read_ndjson(lines.text(), schema=self._schema, ignore_errors=True)
            except pl.exceptions.PolarsError:
                continue
            if frame.height == len(every_row):
                return frame
        return None


def _leaves(record: Mapping[str, Any], parents: Path = ()) -> Iterator[tuple[Path, float | str]]:
    for key, value in record.items():
        if key.startswith("^") or key == "*":  # Polars would take the name for a pattern
            continue
        if isinstance(value, dict):
            yield from _leaves(value, (*parents, key))
        elif (cell := cell_of(value)) is not None:
            yield (*parents, key), cell


def _schema_of(is_text: Mapping[Path, bool]) -> dict[str, pl.DataType]:
    schema: dict[str, pl.DataType] = {}
    children: dict[str, dict[Path, bool]] = {}
    for (key, *rest), text in is_text.items():
        if rest:
            children.setdefault(key, {})[tuple(rest)] = text
        else:
            schema[key] = pl.String() if text else pl.Float64()
    return schema | {key: pl.Struct(_schema_of(inner)) for key, inner in children.items()}


def _counted_columns(frame: pl.DataFrame, found: Ints, prefix: str = "") -> Iterator[pl.Series]:
    """The leaf columns by dotted name, while `found` counts each row's values as Lines does."""
    complete = 0
    for column in frame.get_columns():
        is_object = isinstance(column.dtype, pl.Struct)
        worth = OBJECT if is_object else 1
        if column.has_nulls():
            found += column.is_not_null().to_numpy() * worth
        else:
            complete += worth
        if is_object:
            yield from _counted_columns(column.struct.unnest(), found, f"{prefix}{column.name}.")
        else:
            yield column.alias(prefix + column.name) if prefix else column
    found += complete


def _is_inexact(column: pl.Series) -> bool:
    ends = (column.min(), column.max())
    return any(isinstance(end, float) and abs(end) >= EXACT_INTEGERS for end in ends)
