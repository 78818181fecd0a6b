"""One message to its fields. This is what a message means; the batch decoder only equals it."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from datetime import date, time
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints
from streamsgd.formats.table import EXACT_INTEGERS, LIST, Fields

MAX_MESSAGE_BYTES = 1 << 20
MAX_NESTING = 32
MAX_FIELDS = 10_000

_EXACT_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])


class UnreadableError(ValueError):
    """Why a message cannot be decoded."""


def check_size(value: bytes) -> None:
    if len(value) > MAX_MESSAGE_BYTES:
        raise UnreadableError(f"the message has more than {MAX_MESSAGE_BYTES:,} bytes")


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated key, the last value that is not null counts."""
    record = dict(pairs)
    if len(record) < len(pairs):
        record.update(pair for pair in pairs if pair[1] is not None)
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_object_of)


def parse_object(value: bytes) -> dict[str, Any]:
    check_size(value)
    try:
        parsed = _JSON.decode(value.removeprefix(BOM_UTF8).decode())
    except UnicodeDecodeError:
        raise UnreadableError("the message is not UTF-8 text") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        cause = f"is not one JSON object: {error}" if value.strip() else "is empty"
        raise UnreadableError(f"the message {cause}") from None
    if not isinstance(parsed, dict):
        kind = "list" if isinstance(parsed, list) else "value"
        raise UnreadableError(f"the message is a bare JSON {kind}, not an object")
    return parsed


def flatten(record: Mapping[Any, Any]) -> Fields:
    """The values that are present, by dotted name, each as a float or as text."""
    fields: Fields = {}
    _add_fields(fields, record, prefix="", depth=1)
    if len(fields) > MAX_FIELDS:
        raise UnreadableError(f"the message has more than {MAX_FIELDS:,} fields")
    return fields


def _add_fields(fields: Fields, record: Mapping[Any, Any], prefix: str, depth: int) -> None:
    if depth > MAX_NESTING:
        raise _too_deep()
    for key, value in record.items():
        name = _checked(f"{prefix}{key}")
        if isinstance(value, dict):
            _add_fields(fields, value, name + ".", depth + 1)
        elif (cell := cell_of(value)) is not None:
            fields[name] = cell
            if isinstance(value, list):
                _check_depth(value, depth + 1)


def _check_depth(items: Iterable[object], depth: int) -> None:
    """Without this, the limit within lists would be however much stack the parser had left."""
    if depth > MAX_NESTING:
        raise _too_deep()
    for item in items:
        if isinstance(item, list | dict):
            _check_depth(item.values() if isinstance(item, dict) else item, depth + 1)


def cell_of(value: object) -> float | str | None:
    if isinstance(value, float):
        return value if value == value else None
    if value is None:
        return None
    if isinstance(value, str):
        return _checked(value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | Integral):  # a long id would lose digits as a float
        return float(value) if abs(int(value)) < EXACT_INTEGERS else str(value)
    if isinstance(value, Real | Decimal):
        return cell_of(float(value))
    if isinstance(value, date | time):
        return value.isoformat()
    return LIST if isinstance(value, list | tuple) else _checked(str(value))


def scaled(unscaled: Ints, scales: Ints | int) -> tuple[Floats, Flags]:
    """Decimals as the nearest floats, and the rows for which one division may miss that."""
    usable = np.clip(scales, 0, len(_EXACT_POWERS_OF_TEN) - 1)
    inexact = (np.abs(unscaled) >= EXACT_INTEGERS) | (usable != scales)
    return unscaled / _EXACT_POWERS_OF_TEN[usable], inexact


def _checked(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UnreadableError("the message holds half of a surrogate pair") from None
    return text


def _too_deep() -> UnreadableError:
    return UnreadableError(f"the message is nested more than {MAX_NESTING} deep")
