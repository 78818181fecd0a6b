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
from streamsgd.formats.json.plain import parse_object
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

Scales = Mapping[str, int | None]  # by field; None where each value carries its own


def is_wrapped(message: Mapping[str, Any]) -> bool:
    return message.keys() == _KEYS and isinstance(message["schema"], dict | None)


def are_bare(table: Table) -> Flags:
    """The rows that are surely not wrapped, since they have a value under some other key."""
    if not _KEYS.issubset(table.names):
        return np.ones(table.rows, bool)
    others = [name is not None and name.partition(".")[0] not in _KEYS for name in table.names]
    return np.not_equal(
        table.marks(np.array(others, int), np.zeros(len(table.text_fields), int)), 0
    )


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

    def decode_decimals(self, table: Table, is_right: Flags) -> None:
        """Make them numbers, in place. A row for which that does not work is no longer right."""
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


def by_wrapper(messages: Messages) -> Iterator[tuple[Wrapper | None, Ints]]:
    """The rows of each wrapper that a few probes find, and then all others under None."""
    rows = np.arange(len(messages))
    for share in _PROBES:
        match = _BEFORE_PAYLOAD.match(messages.value(rows[int(share * len(rows))]) or b"")
        if match and (wrapper := _wrapper_of(match[0])):
            wrapped = wrapper.wraps(messages.only(rows))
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
        found[row] = len(prefix) < len(value) and value[-1] == _CLOSE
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


def _decimal(name: str, value: Cell, scale: Cell) -> float:
    if isinstance(value, float) or _LONG_INTEGER.fullmatch(value):
        return float(value)  # written with decimal.format=NUMERIC
    try:
        unscaled = int.from_bytes(binascii.a2b_base64(value, strict_mode=True), signed=True)
        return float(f"{unscaled}e{-int(scale)}")
    except (ValueError, OverflowError):
        raise UnreadableError(f"{quoted(name)} is {quoted(value)}, not a base64 decimal") from None
