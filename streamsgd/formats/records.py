"""Python's mappings as fields, and as the rows of a table."""

import math
import struct
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from streamsgd.formats.lists import LIST_TYPES, list_cell
from streamsgd.formats.table import (
    EXACT_INTEGERS,
    NO_CODES,
    NO_TEXTS,
    Cell,
    Fields,
    Table,
    Texts,
)

MAX_NESTING = 32
MAX_FIELDS = 10_000
MAX_NAME_LENGTH = 1000  # each field of a nested object repeats that object's name
_FLAT = {float, int, str, bool, type(None), np.float64}


class UnreadableError(ValueError):
    """Why a message cannot be decoded."""


class TableBuilder:
    """Takes records one at a time, most quickly while they have the same keys and types."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}
        self._names: tuple[str, ...] = ()
        self._keys: list[Any] | None = None
        self._types: list[type] = []
        self._clear()

    def _clear(self) -> None:
        self.rows = 0
        self._fields, self._values, self._bounds = bytearray(), bytearray(), [0]
        self._texts: dict[tuple[int, str], int] = {}

    def add(self, record: Mapping[Any, Any]) -> None:
        values = [*record.values()]
        keys, types = [*record], [*map(type, values)]
        if keys != self._keys or types != self._types:
            is_flat = _FLAT.issuperset(types) and {str}.issuperset(map(type, keys))
            if not is_flat or len(keys) > MAX_FIELDS:
                record = flatten(record)
                values = [*record.values()]
            self._expect([*record], [*map(type, values)])
        fields = self._packed_fields
        if self._others:
            codes = self._codes.copy()
            for j in self._others:
                cell = cell_of(values[j])
                values[j] = cell if isinstance(cell, float) else math.nan
                if isinstance(cell, str):
                    codes[j] = ~self._texts.setdefault((codes[j], cell), len(self._texts))
            fields = struct.pack(f"{len(codes)}i", *codes)
        self._fields += fields
        self._values += self._pack(*values)
        self._bounds.append(self._bounds[-1] + len(values))
        self.rows += 1

    def _expect(self, keys: list[str], types: list[type]) -> None:
        ids = self._ids if self.rows else {}
        new = [checked_name(key) for key in keys if key not in ids]
        ids.update(zip(new, range(len(ids), len(ids) + len(new)), strict=True))
        self._codes = codes = [ids[key] for key in keys]
        self._ids, self._names, self._keys, self._types = ids, (), keys, types
        self._others = [j for j, kind in enumerate(types) if not issubclass(kind, float)]
        self._packed_fields = struct.pack(f"{len(codes)}i", *codes)
        self._pack = struct.Struct(f"{len(codes)}d").pack

    def table(self) -> Table:
        """Of the records that were added since the last call."""
        names = self._names = self._names or tuple(self._ids)
        bounds = np.array(self._bounds)
        fields, values = np.frombuffer(self._fields, np.int32), np.frombuffer(self._values)
        texts, text_fields = NO_TEXTS, NO_CODES
        if self._texts:
            texts = Texts([text for _, text in self._texts])
            text_fields = np.array([field for field, _ in self._texts], np.int32)
        self._clear()
        if len(names) > len(self._keys or ()):  # so that names which are gone stop costing time
            self._keys = None
        return Table(names, bounds[:-1], bounds[1:], fields, values, texts, text_fields)


def table_of(records: Iterable[Any]) -> Table:
    """A record that can't be a row is a row with a fault."""
    builder, faults = TableBuilder(), {}
    for record in records:
        try:
            if not hasattr(record, "items"):
                raise UnreadableError("the row is not an object with named fields")
            builder.add(record if type(record) is dict else dict(record.items()))
        except UnreadableError as error:
            faults[builder.rows] = str(error)
            builder.add({})
    return builder.table().without(faults) if faults else builder.table()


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
        name = checked_name(f"{prefix}{key}")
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


def cell_of(value: object) -> Cell | None:
    if isinstance(value, float):
        return value if value == value else None
    if value is None:
        return None
    if isinstance(value, str):
        return _checked(value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, timedelta | np.timedelta64):
        return cell_of(value / np.timedelta64(1, "s"))
    if isinstance(value, int | Integral):  # a long id would lose digits as a float
        return float(value) if abs(int(value)) < EXACT_INTEGERS else str(value)
    if isinstance(value, Real | Decimal):
        return cell_of(float(value))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, np.ndarray) and not value.ndim:
        return cell_of(value.item())
    return _checked(list_cell(value) if isinstance(value, LIST_TYPES) else str(value))


def checked_name(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH:
        raise UnreadableError(f"a field's name has more than {MAX_NAME_LENGTH:,} characters")
    return _checked(name)


def _checked(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UnreadableError("the message holds half of a surrogate pair") from None
    return text


def _too_deep() -> UnreadableError:
    return UnreadableError(f"the message is nested more than {MAX_NESTING} deep")
