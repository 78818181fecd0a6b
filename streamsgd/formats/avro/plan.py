"""Decodes a batch of records of one schema, where that schema is within the compiled loop."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.formats.avro import records
from streamsgd.formats.avro.columns import Columns
from streamsgd.formats.fields import MAX_FIELDS, MAX_MESSAGE_BYTES, MAX_NESTING
from streamsgd.formats.messages import Messages

Definitions = Mapping[str, Any]  # named types by their full names

_KINDS = {
    "double": records.DOUBLE,
    "float": records.FLOAT,
    "long": records.LONG,
    "int": records.LONG,
    "boolean": records.BOOLEAN,
    "string": records.STRING,
}
_LEFT_TO_FASTAVRO = ("time-millis", "time-micros")


class _UnsupportedError(Exception):
    pass


@dataclass(frozen=True)
class _Field:
    name: str
    schema: Mapping[str, Any]
    kind: int
    null_branch: int
    size: int


class Plan:
    def __init__(self, fields: list[_Field]) -> None:
        self._fields = fields
        self._steps = np.array([(f.kind, f.null_branch, f.size) for f in fields], records.STEP)

    @classmethod
    def of(cls, record: Mapping[str, Any], definitions: Definitions) -> Self | None:
        try:
            fields = _fields_of(record, definitions, prefix="", depth=1)
        except _UnsupportedError:
            return None
        return cls(fields) if len({field.name for field in fields}) == len(fields) else None

    def decode(self, bodies: Messages) -> tuple[pl.DataFrame, Ints, Ints]:
        """A row for each body, how many bytes each left unread, and the rows not to be trusted."""
        rows = len(bodies)
        # An odd width, because columns a power of two apart would evict each other from the cache.
        cells = np.empty((len(self._steps), rows | 1), np.int64)
        absent = np.zeros(cells.shape, bool)
        unread = np.empty(rows, np.int64)
        lengths = np.minimum(bodies.lengths, MAX_MESSAGE_BYTES)
        records.read_records(
            bodies.data, bodies.starts, lengths, self._steps, cells, absent, unread
        )
        absent[:, np.flatnonzero(unread != 0)] = True
        columns = Columns(bodies.data, int(lengths.sum()), lengths != bodies.lengths)
        frame = {
            field.name: columns.of(field.kind, field.schema, cells[i, :rows], absent[i, :rows])
            for i, field in enumerate(self._fields)
            if field.kind != records.RECORD
        }
        return pl.DataFrame(frame), unread, np.flatnonzero(columns.irregular)


def _fields_of(
    record: Mapping[str, Any], definitions: Definitions, prefix: str, depth: int
) -> list[_Field]:
    fields: list[_Field] = []
    for field in record["fields"]:
        fields += _steps_for(f"{prefix}{field['name']}", field["type"], definitions, depth)
        if len(fields) > MAX_FIELDS:
            raise _UnsupportedError
    return fields


def _steps_for(name: str, schema: Any, definitions: Definitions, depth: int) -> Iterator[_Field]:
    null_branch = records.ALWAYS_PRESENT
    if isinstance(schema, list):
        if len(schema) != 2 or "null" not in schema:
            raise _UnsupportedError
        null_branch = schema.index("null")
        schema = schema[1 - null_branch]
    if isinstance(schema, str):
        schema = definitions.get(schema, {"type": schema})
    if isinstance(schema, list) or depth >= MAX_NESTING:
        raise _UnsupportedError
    if schema["type"] in ("record", "null"):  # a null takes no bytes, like a record of nothing
        inner = _fields_of({"fields": (), **schema}, definitions, name + ".", depth + 1)
        yield _Field(name, schema, records.RECORD, null_branch, len(inner))
        yield from inner
    else:
        kind, size = _kind_and_size(schema)
        yield _Field(name, schema, kind, null_branch, size)


def _kind_and_size(schema: Mapping[str, Any]) -> tuple[int, int]:
    name, logical = schema["type"], schema.get("logicalType")
    if name == "enum" and schema["symbols"]:
        return records.ENUM, len(schema["symbols"])
    if name in ("bytes", "fixed") and logical == "decimal" and schema.get("precision"):
        size = schema["size"] if name == "fixed" else records.VARIABLE_SIZE
        if name == "bytes" or 0 <= size <= MAX_MESSAGE_BYTES:
            return records.DECIMAL, size
    if name in _KINDS and logical not in _LEFT_TO_FASTAVRO:
        return _KINDS[name], records.VARIABLE_SIZE
    raise _UnsupportedError
