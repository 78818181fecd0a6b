"""Kafka Connect's `{"schema": ..., "payload": ...}` wrapper, and the decimals that it describes."""

import base64
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Bytes, Flags, Ints, kernel
from streamsgd.errors import quoted
from streamsgd.formats.fields import (
    MAX_MESSAGE_BYTES,
    UnreadableError,
    flatten,
    parse_object,
    scaled,
)
from streamsgd.formats.messages import Messages
from streamsgd.formats.table import Fields

KEYS = frozenset(("schema", "payload"))

_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_BEFORE_PAYLOAD = re.compile(rb'\{\s*"schema"\s*:.*?,\s*"payload"\s*:', re.DOTALL)
_LONG_INTEGER = re.compile(r"-?[0-9]{16,}")  # which `flatten` has made text
_CLOSE = ord("}")
_PROBES = (0.0, 0.5, 0.99, 0.25, 0.75, 0.1)  # several, since any one may hit a bad message

Scales = Mapping[str, int | None]  # by field; None where each value carries its own


def is_wrapped(message: Mapping[str, Any]) -> bool:
    return message.keys() == KEYS and isinstance(message["schema"], dict | None)


def message_fields(value: bytes) -> Fields | None:
    """What one JSON message means, wrapped or not. None is a wrapped tombstone."""
    message = parse_object(value)
    if not is_wrapped(message):
        return flatten(message)
    payload = message["payload"]
    if payload is None:
        return None
    if not isinstance(payload, dict):
        raise UnreadableError('the "payload" of the Kafka Connect message is not an object')
    fields = flatten(payload)
    for name, scale in _scales(message["schema"]).items():
        if scale is None and f"{name}.value" in fields:
            own_scale = fields.pop(f"{name}.scale", 0)
            fields[name] = _decimal(name, fields.pop(f"{name}.value"), own_scale)
        elif scale is not None and name in fields:
            fields[name] = _decimal(name, fields[name], scale)
    return fields


@dataclass(frozen=True)
class Wrapper:
    """The bytes before the payload, which all messages of one schema share."""

    prefix: bytes
    scales: Scales

    def wraps(self, messages: Messages) -> Flags:
        found = np.empty(len(messages), bool)
        prefix = np.frombuffer(self.prefix, np.uint8)
        _find_wrapped(messages.data, messages.starts, messages.lengths, prefix, found)
        return found

    def payloads(self, wrapped: Messages) -> Messages:
        lengths = wrapped.lengths - len(self.prefix) - len(b"}")
        return replace(wrapped, starts=wrapped.starts + len(self.prefix), lengths=lengths)

    def with_decimals(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Ints]:
        """The frame with its decimals as numbers, and the rows for which that did not work."""
        columns = frame.to_dict()
        failed = np.zeros(frame.height, bool)
        for name, scale in self.scales.items():
            if scale is None:
                failed |= _join_variable_decimals(columns, name, frame.height)
            elif name in columns:
                columns[name], undecoded = _decimals(columns[name], scale)
                failed |= undecoded
        return pl.DataFrame(columns), np.flatnonzero(failed)


def by_wrapper(messages: Messages) -> Iterator[tuple[Wrapper | None, Ints]]:
    """The rows of each wrapper that a few probes find, and then all others under None."""
    rows = np.arange(len(messages))
    for share in _PROBES:
        match = _BEFORE_PAYLOAD.match(messages.value(rows[int(share * len(rows))]) or b"")
        if match and (wrapper := _wrapper_of(match[0])):
            wrapped = wrapper.wraps(messages if len(rows) == len(messages) else messages[rows])
            if wrapped.any():
                yield wrapper, rows[wrapped]
            if wrapped.all():
                return
            rows = rows[~wrapped]
    yield None, rows


@lru_cache(maxsize=16)
def _wrapper_of(prefix: bytes) -> Wrapper | None:
    try:
        message = parse_object(prefix + b"{}}")
        return Wrapper(prefix, _scales(message["schema"])) if is_wrapped(message) else None
    except UnreadableError:
        return None


@kernel
def _find_wrapped(data: Bytes, starts: Ints, lengths: Ints, prefix: Bytes, found: Flags) -> None:
    for row in range(len(starts)):
        value = data[starts[row] : starts[row] + max(lengths[row], 0)]
        found[row] = len(prefix) < len(value) <= MAX_MESSAGE_BYTES and value[-1] == _CLOSE
        if found[row]:
            differences = np.uint8(0)
            for i in range(len(prefix)):
                differences = np.uint8(differences | (value[i] ^ prefix[i]))
            found[row] = differences == 0


def _scales(schema: Mapping[str, Any] | None) -> Scales:
    try:
        return dict(_decimal_fields(schema or {}, prefix=""))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise UnreadableError('the "schema" of the Kafka Connect message is malformed') from None


def _decimal_fields(schema: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, int | None]]:
    for field in schema.get("fields") or ():
        name = prefix + field["field"]
        if field.get("name") == _DECIMAL:
            yield name, int(np.int32(int(field["parameters"]["scale"])))
        elif field.get("name") == _VARIABLE_DECIMAL:
            yield name, None
        else:
            yield from _decimal_fields(field, name + ".")


def _decimal(name: str, value: float | str, scale: float | str) -> float:
    if isinstance(value, float) or _LONG_INTEGER.fullmatch(value):
        return float(value)  # written with decimal.format=NUMERIC
    try:
        unscaled = int.from_bytes(base64.b64decode(value, validate=True), signed=True)
        return float(f"{unscaled}e{-int(scale)}")
    except (ValueError, OverflowError):
        raise UnreadableError(f"{quoted(name)} is {quoted(value)}, not a base64 decimal") from None


def _decimals(column: pl.Series, scales: Ints | int) -> tuple[pl.Series, Flags]:
    """`_decimal` for a column, and the rows that it has to be asked about after all."""
    if column.dtype != pl.String:
        return column, np.zeros(len(column), bool)
    text = pl.col("text")
    digits = text.str.decode("base64", strict=False).bin.encode("hex")
    bits = 4 * digits.str.len_bytes().cast(pl.Int64)
    # In a column of text, the number 1234 looks just like the base64 "1234".
    plain = bits.is_between(8, 56) & text.cast(pl.Float64, strict=False).is_null()
    parts = pl.DataFrame({"text": column}).select(
        unsigned=digits.str.to_integer(base=16, strict=False).fill_null(0),
        bits=bits.fill_null(8).clip(8, 56),
        plain=plain.fill_null(False),
        absent=text.is_null(),
    )
    unsigned, width, is_plain, absent = (part.to_numpy() for part in parts)
    numbers, inexact = scaled(unsigned << 64 - width >> 64 - width, scales)
    numbers[absent] = np.nan
    return pl.Series(numbers, nan_to_null=True), ~absent & (inexact | ~is_plain)


def _join_variable_decimals(columns: dict[str, pl.Series], name: str, rows: int) -> Flags:
    """Put `name` in place of its value and scale, and give the rows for which that is wrong."""
    values, scales = columns.get(f"{name}.value"), columns.get(f"{name}.scale")
    if values is None:
        return np.zeros(rows, bool)
    if scales is None or scales.dtype != pl.Float64 or name in columns:
        return np.ones(rows, bool)
    del columns[f"{name}.value"], columns[f"{name}.scale"]
    whole_scales = np.nan_to_num(scales.to_numpy()).clip(-1, 1000).astype(np.int64)
    columns[name], undecoded = _decimals(values, whole_scales)
    lone_scales: Flags = values.is_null().to_numpy() & scales.is_not_null().to_numpy()
    return undecoded | lone_scales
