"""Kafka Connect's `{"schema": ..., "payload": ...}` wrapper, and the decimals that it describes."""

import binascii
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from streamsgd.compiled import Bytes, Flags, Ints, kernel
from streamsgd.errors import quoted
from streamsgd.formats.json.plain import parse_object, read_objects
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import UnreadableError, flatten
from streamsgd.formats.table import NOWHERE, Cell, Fields, Table

_KEYS = frozenset(("schema", "payload"))

_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_BEFORE_PAYLOAD = re.compile(rb'\{\s*"schema"\s*:.*?,\s*"payload"\s*:', re.DOTALL)
_LONG_INTEGER = re.compile(r"-?[0-9]{16,}")  # which `flatten` has made text
_CLOSE = ord("}")
_PROBES = (0.0, 0.5, 0.99, 0.25, 0.75, 0.1)  # several, since any one may hit a bad message

# By the name of a logical type, what its numbers count. Their magnitude tells the epoch's unit.
TIME_UNITS = {
    "org.apache.kafka.connect.data.Date": "days",
    "org.apache.kafka.connect.data.Timestamp": "epoch",
    "io.debezium.time.Date": "days",
    **{f"io.debezium.time.{unit}Timestamp": "epoch" for unit in ("", "Micro", "Nano")},
}

Scales = Mapping[str, int | None]  # by field; None where each value carries its own


def is_wrapped(message: Mapping[str, Any]) -> bool:
    return message.keys() == _KEYS and isinstance(message["schema"], dict | None)


def read_bare(bodies: Messages) -> tuple[Table, Flags]:
    """A row is surely not wrapped if it has a value under some other key."""
    table, is_right = read_objects(bodies)
    if _KEYS.issubset(table.names):
        others = [name is not None and name.partition(".")[0] not in _KEYS for name in table.names]
        is_right &= table.marks(np.array(others, int), np.zeros(len(table.text_fields), int)) != 0
    return table, is_right


def payload_of(message: Mapping[str, Any]) -> Fields | None:
    """None is a wrapped tombstone."""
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

    size: int
    scales: Scales
    time_units: Mapping[str, str]

    def read(self, wrapped: Messages) -> tuple[Table, Flags]:
        """The payloads, with their decimals as numbers, and which of them are right."""
        starts, lengths = wrapped.starts + self.size, wrapped.lengths - self.size - len(b"}")
        table, is_right = read_objects(replace(wrapped, starts=starts, lengths=lengths))
        table.time_units = self.time_units
        for name, scale in self.scales.items():
            source, scaling = (f"{name}.value", f"{name}.scale") if scale is None else (name, None)
            places = table.places(source)
            scales = table.places(scaling) if scaling else places
            is_right &= (places == NOWHERE) == (scales == NOWHERE)
            if scaling:
                is_right &= table.places(name) == NOWHERE
            for row in np.flatnonzero((places != NOWHERE) & is_right).tolist():
                place = places.item(row)
                own_scale = table.cell(scales.item(row))[1] if scale is None else scale
                try:
                    table.values[place] = _decimal(name, table.cell(place)[1], own_scale)
                except UnreadableError:
                    is_right[row] = False
            if source in table.names:
                table.fields[places[places != NOWHERE]] = table.names.index(source)
            renamed: dict[str | None, str | None] = {name: None, scaling: None, source: name}
            table.names = tuple(renamed.get(old, old) for old in table.names)
        return table, is_right


def by_wrapper(messages: Messages) -> Iterator[tuple[Wrapper | None, Ints]]:
    """The rows of each wrapper that a few probes find, and then all others under None."""
    rows = np.arange(len(messages))
    for share in _PROBES:
        match = _BEFORE_PAYLOAD.match(messages.value(rows[int(share * len(rows))]) or b"")
        if match and (wrapper := _wrapper_of(match[0])):
            wrapped, prefix = np.empty(len(rows), bool), np.frombuffer(match[0], np.uint8)
            own = messages.only(rows)
            _find_wrapped(own.data, own.starts, own.lengths, prefix, wrapped)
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
        if not is_wrapped(message):
            return None
        scales, fields = _scales(message["schema"]), _named_fields(message["schema"] or {}, "")
        units = {name: unit for name, field in fields if (unit := TIME_UNITS.get(field["name"]))}
        return Wrapper(len(prefix), scales, units)
    except UnreadableError:
        return None


@kernel
def _find_wrapped(data: Bytes, starts: Ints, lengths: Ints, prefix: Bytes, found: Flags) -> None:
    for row in range(len(starts)):
        value = data[starts[row] : starts[row] + max(lengths[row], 0)]
        found[row] = len(prefix) < len(value) and value[-1] == _CLOSE
        if found[row]:
            differences = np.uint8(0)
            for i in range(len(prefix)):
                differences = np.uint8(differences | (value[i] ^ prefix[i]))
            found[row] = differences == 0


def _scales(schema: Mapping[str, Any] | None) -> Scales:
    try:
        return {
            name: int(np.int32(int(field["parameters"]["scale"]))) if is_fixed else None
            for name, field in _named_fields(schema or {}, prefix="")
            if (is_fixed := field["name"] == _DECIMAL) or field["name"] == _VARIABLE_DECIMAL
        }
    except AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError:
        raise UnreadableError('the "schema" of the Kafka Connect message is malformed') from None


def _named_fields(schema: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Those whose type has a name."""
    for field in schema.get("fields") or ():
        name = prefix + field["field"]
        if isinstance(field.get("name"), str):
            yield name, field
        if field.get("name") not in (_DECIMAL, _VARIABLE_DECIMAL):
            yield from _named_fields(field, name + ".")


def _decimal(name: str, value: Cell, scale: Cell) -> float:
    if isinstance(value, float) or _LONG_INTEGER.fullmatch(value):
        return float(value)  # written with decimal.format=NUMERIC
    try:
        unscaled = int.from_bytes(binascii.a2b_base64(value, strict_mode=True), signed=True)
        return float(f"{unscaled}e{-int(scale)}")
    except ValueError, OverflowError:
        raise UnreadableError(f"{quoted(name)} is {quoted(value)}, not a base64 decimal") from None
