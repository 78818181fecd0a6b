"""The compiled loop's cells as columns that equal what fastavro makes of the same bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Bytes, Flags, Ints
from streamsgd.formats.avro import records
from streamsgd.formats.fields import scaled
from streamsgd.formats.table import EXACT_INTEGERS

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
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
class Columns:
    """Makes the columns of one batch, and marks as `irregular` the rows to leave to fastavro."""

    data: Bytes
    body_bytes: int
    irregular: Flags

    def of(self, kind: int, schema: Mapping[str, Any], cells: Ints, absent: Flags) -> pl.Series:
        if gaps := absent.any():
            cells[absent] = 0
        if kind in (records.DOUBLE, records.FLOAT):
            return _floats(cells, kind, absent if gaps else None)
        column = self._converted(kind, schema, cells, absent)
        return column.scatter(np.flatnonzero(absent), None) if gaps else column

    def _converted(
        self, kind: int, schema: Mapping[str, Any], cells: Ints, absent: Flags
    ) -> pl.Series:
        if kind == records.BOOLEAN:
            return _chosen(("false", "true"), cells)
        if kind == records.ENUM:
            return _chosen(schema["symbols"], cells)
        if kind == records.DECIMAL:
            numbers, inexact = scaled(cells, schema.get("scale", 0))
            self._mark(inexact | (np.abs(cells) >= 10 ** min(schema["precision"], 18)))
            return pl.Series(numbers)
        if kind == records.STRING:
            strings = self._strings(cells)
            if schema.get("logicalType") == "uuid":
                self._mark(~strings.str.contains(_UUID).to_numpy() & ~absent)
            return strings
        if moment := _MOMENTS.get((schema["type"], schema.get("logicalType", ""))):
            return self._moments(cells, *moment)
        exact = cells.min() > -EXACT_INTEGERS and cells.max() < EXACT_INTEGERS
        return pl.Series(cells).cast(pl.Float64 if exact else pl.String)

    def _strings(self, cells: Ints) -> pl.Series:
        """Split from one text, since Polars has no other way in without an object for each."""
        joined = np.empty(self.body_bytes + len(cells), np.uint8)
        size = records.join_strings(self.data, cells, joined, self.irregular)
        text = str(joined[: size - 1].data, "utf-8", "replace")
        strings: pl.Series = pl.Series([text]).str.split(chr(records.SEPARATOR))[0]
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


def _floats(bits: Ints, kind: int, absent: Flags | None) -> pl.Series:
    if kind == records.DOUBLE:
        numbers = bits.view(np.float64)
    else:
        with np.errstate(invalid="ignore"):  # a signalling NaN is missing like any other
            numbers = bits.astype(np.uint32).view(np.float32).astype(np.float64)
    if absent is not None:
        numbers[absent] = np.nan
    return pl.Series(numbers, nan_to_null=bool(np.isnan(numbers).any()))


def _chosen(symbols: Sequence[str], indices: Ints) -> pl.Series:
    return pl.Series(symbols, dtype=pl.String).gather(indices)
