"""Decodes a batch of records of one schema, where that schema is within the compiled loop."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.formats.avro import loop
from streamsgd.formats.avro.cells import CellReader
from streamsgd.formats.format import MAX_MESSAGE_BYTES
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import MAX_FIELDS, MAX_NAME_LENGTH, MAX_NESTING
from streamsgd.formats.table import Table

Definitions = Mapping[str, Any]  # named types by their full names

_KINDS = {
    "double": loop.DOUBLE,
    "float": loop.FLOAT,
    "long": loop.LONG,
    "int": loop.LONG,
    "boolean": loop.BOOLEAN,
    "string": loop.STRING,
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


class RecordReader:
    def __init__(self, fields: list[_Field]) -> None:
        self._fields = fields
        self._steps = np.array([(f.kind, f.null_branch, f.size) for f in fields], loop.STEP)

    @classmethod
    def of(cls, record: Mapping[str, Any], definitions: Definitions) -> Self | None:
        try:
            fields = _fields_of(record, definitions, prefix="", depth=1)
        except _UnsupportedError:
            return None
        return cls(fields) if len({field.name for field in fields}) == len(fields) else None

    def read(self, bodies: Messages) -> tuple[Table, Ints, Ints]:
        """A row for each body, how many bytes each left unread, and the rows not to be trusted."""
        cells = np.empty((len(bodies), len(self._steps)), np.int64)
        absent, unread = np.zeros(cells.shape, bool), np.empty(len(bodies), np.int64)
        lengths = np.minimum(bodies.lengths, MAX_MESSAGE_BYTES)
        loop.read_records(bodies.data, bodies.starts, lengths, self._steps, cells, absent, unread)
        absent[np.flatnonzero(unread)] = True
        reader = CellReader(bodies.data, int(lengths.sum()), lengths != bodies.lengths)
        numbers, text = cells.view(np.float64), {}  # doubles are in their places already
        for j, field in enumerate(self._fields):
            if field.kind not in (loop.DOUBLE, loop.RECORD):
                column = reader.column(field.kind, field.schema, cells[:, j], absent[:, j])
                if isinstance(column, pl.Series):
                    text[j], numbers[:, j] = column, np.nan
                else:
                    numbers[:, j] = column
        names = [None if field.kind == loop.RECORD else field.name for field in self._fields]
        return Table.of_matrix(names, numbers, text), unread, np.flatnonzero(reader.irregular)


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
    null_branch = loop.ALWAYS_PRESENT
    if isinstance(schema, list):
        if len(schema) != 2 or "null" not in schema:
            raise _UnsupportedError
        null_branch = schema.index("null")
        schema = schema[1 - null_branch]
    if isinstance(schema, str):
        schema = definitions.get(schema, {"type": schema})
    if isinstance(schema, list) or depth >= MAX_NESTING or len(name) > MAX_NAME_LENGTH:
        raise _UnsupportedError
    if schema["type"] in ("record", "null"):  # a null takes no bytes, like a record of nothing
        inner = _fields_of({"fields": (), **schema}, definitions, name + ".", depth + 1)
        yield _Field(name, schema, loop.RECORD, null_branch, len(inner))
        yield from inner
    else:
        kind, size = _kind_and_size(schema)
        yield _Field(name, schema, kind, null_branch, size)


def _kind_and_size(schema: Mapping[str, Any]) -> tuple[int, int]:
    name, logical = schema["type"], schema.get("logicalType")
    if name == "enum" and schema["symbols"]:
        return loop.ENUM, len(schema["symbols"])
    if name in ("bytes", "fixed") and logical == "decimal" and schema.get("precision"):
        size = schema["size"] if name == "fixed" else loop.VARIABLE_SIZE
        if name == "bytes" or 0 <= size <= MAX_MESSAGE_BYTES:
            return loop.DECIMAL, size
    if name in _KINDS and logical not in _LEFT_TO_FASTAVRO:
        return _KINDS[name], loop.VARIABLE_SIZE
    raise _UnsupportedError
