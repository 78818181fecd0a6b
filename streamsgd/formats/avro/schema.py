"""One Avro schema. A record means what fastavro makes of it; the compiled loop only equals that."""

import io
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import fastavro
import numpy as np
from fastavro import _read_py

from streamsgd.compiled import Ints
from streamsgd.errors import quoted
from streamsgd.formats.avro.loop import MALFORMED
from streamsgd.formats.avro.reader import Definitions, RecordReader
from streamsgd.formats.json.connect import TIME_UNITS
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import UnreadableError, flatten
from streamsgd.formats.table import Fields, Table


class Schema:
    def __init__(self, texts: tuple[str, ...]) -> None:
        """From the schema's text, after those of the schemas that it refers to."""
        definitions: dict[str, Any] = {}
        try:
            parsed: list[Any] = [
                fastavro.parse_schema(json.loads(text), definitions) for text in texts
            ]
            self._record = parsed[-1]
            is_record = isinstance(parsed[-1], dict) and parsed[-1]["type"] == "record"
            self._reader = RecordReader.of(self._record, definitions) if is_record else None
            recursive = _survey(self._record, definitions, {}) == _RECURSIVE
            self._time_units = dict(_time_units(self._record, definitions, "", depth=3))
        except Exception as error:  # fastavro raises whatever a malformed schema happens to cause
            raise UnreadableError(f"the Avro schema is unusable: {quoted(error, 120)}") from None
        # The compiled reader would overflow the stack on a deep enough record, and crash.
        self._read: Any = (_read_py if recursive else fastavro).schemaless_reader

    def read(self, bodies: Messages) -> tuple[Table, Ints]:
        units = self._time_units
        if self._reader is None:
            return replace(Table.empty(len(bodies)), time_units=units), np.arange(len(bodies))
        table, unread, irregular = self._reader.read(bodies)
        table.time_units = units
        unread[irregular] = 0
        faults = {row: _mismatch(unread.item(row)) for row in np.flatnonzero(unread).tolist()}
        return table.without(faults) if faults else table, irregular

    def fields(self, body: bytes) -> Fields:
        return flatten(self.record(body))

    def record(self, body: bytes) -> dict[str, Any]:
        stream = io.BytesIO(body)
        try:
            record = self._read(stream, self._record)
        except Exception:  # as above, for a malformed body
            raise UnreadableError(_mismatch(MALFORMED)) from None
        if unread := len(body) - stream.tell():
            raise UnreadableError(_mismatch(unread))
        if not isinstance(record, dict):
            raise UnreadableError("the message is a bare Avro value, not a record")
        return record


schema_of = lru_cache(maxsize=256)(Schema)

_EMPTY, _SIZED, _RECURSIVE = range(3)


def _survey(schema: Any, definitions: Definitions, seen: dict[str, int]) -> int:
    """Whether a type takes no bytes, some, or contains itself."""
    if isinstance(schema, list):
        return max([_SIZED, *(_survey(branch, definitions, seen) for branch in schema)])
    if isinstance(schema, str):
        schema = definitions.get(schema, {"type": schema})
    if "fields" in schema:
        if (name := schema["name"]) not in seen:
            seen[name] = _RECURSIVE  # what it is if it comes up again within itself
            inner = [_survey(field["type"], definitions, seen) for field in schema["fields"]]
            seen[name] = max(inner, default=_EMPTY)
        return seen[name]
    if schema["type"] == "map":
        return max(_SIZED, _survey(schema["values"], definitions, seen))
    if schema["type"] == "array":
        items = _survey(schema["items"], definitions, seen)
        if items == _EMPTY:  # a few bytes could then ask for 2**62 of them
            raise ValueError("it has an array of items that hold nothing")
        return items
    return _EMPTY if schema["type"] == "null" or schema.get("size") == 0 else _SIZED


def _time_units(
    schema: Any, definitions: Definitions, name: str, depth: int
) -> Iterator[tuple[str, str]]:
    """Of the times that stay numbers, down to this depth of records. The others become ISO text."""
    for branch in schema if isinstance(schema, list) else [schema]:
        own = definitions.get(branch, {}) if isinstance(branch, str) else branch
        if str(own.get("logicalType")).endswith("timestamp-nanos"):
            yield name, "epoch"
        elif "logicalType" not in own and (unit := TIME_UNITS.get(str(own.get("connect.name")))):
            yield name, unit
        for field in own.get("fields", ()) if depth else ():
            inner = f"{name}.{field['name']}" if name else field["name"]
            yield from _time_units(field["type"], definitions, inner, depth - 1)


def _mismatch(unread: int) -> str:
    if unread == MALFORMED:
        return "the message does not match its Avro schema"
    return f"the message goes on for {unread:,} byte{'s' * (unread > 1)} after its Avro record"
