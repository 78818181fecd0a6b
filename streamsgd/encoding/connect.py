"""Kafka Connect's `{"schema": ..., "payload": ...}` wrapper, and the decimals that it describes."""

import base64
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Bytes, Flags, Ints, kernel
from streamsgd.encoding.fields import UnreadableError, flatten, parse_object
from streamsgd.encoding.messages import Messages
from streamsgd.encoding.table import Fields
from streamsgd.errors import quoted

_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_BEFORE_PAYLOAD = re.compile(rb'\{\s*"schema"\s*:.*?,\s*"payload"\s*:', re.DOTALL)
_CLOSE = ord("}")

Scales = Mapping[str, int | None]  # by field; None where each value carries its own


def is_wrapped(message: Mapping[str, Any]) -> bool:
    return message.keys() == {"schema", "payload"} and isinstance(message["schema"], dict | None)


def payload_fields(message: Mapping[str, Any]) -> Fields | None:
    """The fields inside the wrapper, or None for a tombstone."""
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

    @classmethod
    def of(cls, value: bytes) -> "Wrapper | None":
        """The wrapper of this message, if its payloads can be decoded a batch at a time."""
        match = _BEFORE_PAYLOAD.match(value)
        try:
            message = parse_object(match[0] + b"{}}") if match else {}
            if not match or not is_wrapped(message):
                return None
            scales = _scales(message["schema"])
        except UnreadableError:
            return None
        return None if None in scales.values() else cls(match[0], scales)

    def wraps(self, messages: Messages) -> Flags:
        found = np.empty(len(messages), bool)
        prefix = np.frombuffer(self.prefix, np.uint8)
        _find_wrapped(messages.data, messages.starts, messages.lengths, prefix, found)
        return found

    def with_decimals(self, frame: pl.DataFrame) -> pl.DataFrame:
        for name, scale in self.scales.items():
            if frame.schema.get(name) == pl.String:
                values = {v: _decimal(name, v, scale or 0) for v in frame[name].drop_nulls()}
                decoded = frame[name].replace_strict(values, default=None, return_dtype=pl.Float64)
                frame = frame.with_columns(decoded)
        return frame


@kernel
def _find_wrapped(data: Bytes, starts: Ints, lengths: Ints, prefix: Bytes, found: Flags) -> None:
    for row in range(len(starts)):
        value = data[starts[row] : starts[row] + max(lengths[row], 0)]
        found[row] = len(value) > len(prefix) and value[-1] == _CLOSE
        if found[row]:
            differences = np.uint8(0)
            for i in range(len(prefix)):
                differences = np.uint8(differences | (value[i] ^ prefix[i]))
            found[row] = differences == 0


def _scales(schema: Mapping[str, Any] | None) -> Scales:
    try:
        return dict(_decimal_fields(schema or {}, prefix=""))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise UnreadableError('the "schema" of the Kafka Connect message is malformed') from None


def _decimal_fields(schema: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, int | None]]:
    for field in schema.get("fields") or ():
        name = prefix + field["field"]
        if field.get("name") == _DECIMAL:
            yield name, int(field["parameters"]["scale"])
        elif field.get("name") == _VARIABLE_DECIMAL:
            yield name, None
        else:
            yield from _decimal_fields(field, name + ".")


def _decimal(name: str, value: float | str, scale: float | str) -> float:
    if isinstance(value, float):  # written with decimal.format=NUMERIC
        return value
    try:
        unscaled = int.from_bytes(base64.b64decode(value, validate=True), signed=True)
        return float(Decimal(unscaled).scaleb(-int(scale)))
    except (ValueError, ArithmeticError):
        raise UnreadableError(f"{quoted(name)} is {quoted(value)}, not a base64 decimal") from None
