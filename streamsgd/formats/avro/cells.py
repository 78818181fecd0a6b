"""The compiled loop's cells as columns that equal what fastavro makes of the same bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Bytes, Flags, Floats, Ints
from streamsgd.formats.avro import loop
from streamsgd.formats.table import EXACT_INTEGERS

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_EXACT_POWERS_OF_TEN = 22
_UUID = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_TO_SECONDS = "%Y-%m-%dT%H:%M:%S%.6f"

# By Avro type and logical type: the unit, and the form in which Python writes such a moment.
_MOMENTS = {
    ("int", "date"): (timedelta(days=1), "%Y-%m-%d"),
    ("long", "timestamp-millis"): (timedelta(milliseconds=1), _TO_SECONDS + "+00:00"),
    ("long", "timestamp-micros"): (_MICROSECOND, _TO_SECONDS + "+00:00"),
    ("long", "local-timestamp-millis"): (timedelta(milliseconds=1), _TO_SECONDS),
    ("long", "local-timestamp-micros"): (_MICROSECOND, _TO_SECONDS),
}


@dataclass(frozen=True)
class CellReader:
    """Makes the columns of one batch, and marks as `irregular` the rows to leave to fastavro."""

    data: Bytes
    body_bytes: int
    irregular: Flags

    def column(
        self, kind: int, schema: Mapping[str, Any], cells: Ints, absent: Flags
    ) -> Floats | pl.Series:
        """Numbers, or else text."""
        column = self._converted(kind, schema, np.where(absent, 0, cells), absent)
        if isinstance(column, pl.Series):
            return column.scatter(np.flatnonzero(absent), None)
        return np.where(absent, np.nan, column)

    def _converted(
        self, kind: int, schema: Mapping[str, Any], cells: Ints, absent: Flags
    ) -> Floats | pl.Series:
        if kind == loop.FLOAT:
            with np.errstate(invalid="ignore"):  # a signalling NaN is missing like any other
                return cells.astype(np.uint32).view(np.float32).astype(np.float64)
        if kind == loop.BOOLEAN:
            return _chosen(("false", "true"), cells)
        if kind == loop.ENUM:
            return _chosen(schema["symbols"], cells)
        if kind == loop.DECIMAL:
            scale, limit = schema.get("scale", 0), 10 ** min(schema["precision"], 18)
            is_exact = 0 <= scale <= _EXACT_POWERS_OF_TEN  # or one division may miss the nearest
            self._mark(np.abs(cells) >= min(limit, EXACT_INTEGERS) * is_exact)
            return cells / float(10 ** (scale * is_exact))
        if kind == loop.STRING:
            strings = self._strings(cells)
            if schema.get("logicalType") == "uuid":
                self._mark(~strings.str.contains(_UUID).to_numpy() & ~absent)
            return strings
        if moment := _MOMENTS.get((schema["type"], schema.get("logicalType", ""))):
            return self._moments(cells, *moment)
        exact = cells.min() > -EXACT_INTEGERS and cells.max() < EXACT_INTEGERS
        return cells.astype(float) if exact else pl.Series(cells).cast(pl.String)

    def _strings(self, cells: Ints) -> pl.Series:
        """Split from one text, since Polars has no other way in without an object for each."""
        joined = np.empty(self.body_bytes + len(cells), np.uint8)
        size = loop.join_strings(self.data, cells, joined, self.irregular)
        text = str(joined[: size - 1].data, "utf-8", "replace")
        strings: pl.Series = pl.Series([text]).str.split(chr(loop.SEPARATOR))[0]
        if "\N{REPLACEMENT CHARACTER}" in text:
            self._mark(strings.str.contains("\N{REPLACEMENT CHARACTER}").to_numpy())
        return strings

    def _moments(self, cells: Ints, unit: timedelta, form: str) -> pl.Series:
        first, last = ((moment - _EPOCH) // unit for moment in (datetime.min, datetime.max))
        within = cells.clip(first, last)
        self._mark(within != cells)
        moments = pl.Series(within * (unit // _MICROSECOND)).cast(pl.Datetime("us"))
        return moments.dt.to_string(form).str.replace(".000000", "", literal=True)

    def _mark(self, rows: Flags) -> None:
        self.irregular[:] |= rows


def _chosen(symbols: Sequence[str], indices: Ints) -> pl.Series:
    return pl.Series(symbols, dtype=pl.String).gather(indices)
