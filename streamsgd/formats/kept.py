"""Fields of messages as JSON again, with the types that the messages gave them.

A table has most of them. Where it has lost the type, as between `true` and `"true"`, or holds an
object or a list only in parts, a library reads that message again.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import orjson
import polars as pl

from streamsgd.formats.debezium import unwrapped_record
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.json.connect import is_wrapped
from streamsgd.formats.lists import LIST
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import cell_of
from streamsgd.formats.registry.framing import UNFRAMED, unframe
from streamsgd.formats.table import NOWHERE, Table
from streamsgd.formats.text import spelled

_MAY_BE_NO_STRING = "^(true|false|-?[0-9]+)$"
_JSON = json.JSONDecoder(parse_int=orjson.Fragment)  # orjson would round one beyond 64 bits


def kept(name: str, table: Table, messages: Messages, decoder: Decoder) -> pl.Series:
    """That field of each row. `table` is of these messages, with Debezium's events unwrapped."""
    places, values = table.places(name), pl.repeat("null", table.rows, eager=True).alias(name)
    rows = np.flatnonzero(places != NOWHERE)
    codes, is_doubtful = table.fields[places[rows]], np.zeros(table.rows, bool)
    if len(own := rows[(codes >= 0) & np.isfinite(table.values[places[rows]])]):
        values.scatter(own, spelled(pl.Series(table.values[places[own]])))
    if len(own := rows[codes < 0]):
        indexes = ~codes[codes < 0].astype(np.int64)
        texts = pl.Series(table.texts.take(indexes), dtype=pl.String)
        is_doubtful[own] = texts.str.starts_with(LIST).to_numpy()
        if (were_strings := table.texts.were_strings(indexes)) is None:
            were_strings = ~texts.str.contains(_MAY_BE_NO_STRING).to_numpy()
            is_doubtful[own] |= ~were_strings
        values.scatter(own, _quoted(texts).zip_with(pl.Series(were_strings), texts))
    if _is_object(table.names, name):
        is_doubtful |= (places == NOWHERE) & (table.starts < table.ends)
    if len(own := np.flatnonzero(is_doubtful)):
        found = (_field(record, name) for record in _records(messages[own], decoder))
        values.scatter(own, [orjson.dumps(value, cell_of).decode() for value in found])
    return values


def _is_object(names: Sequence[str | None], name: str) -> bool:
    return any(other and other.startswith(f"{name}.") for other in names)


def _quoted(texts: pl.Series) -> pl.Series:
    objects = texts.to_frame("t").to_struct().struct.json_encode()
    return objects.str.strip_prefix('{"t":').str.strip_suffix("}")


def _records(messages: Messages, decoder: Decoder) -> list[dict[str, Any]]:
    bodies, schema_ids = unframe(messages)
    read = {schema_id: _reader(schema_id, decoder) for schema_id in np.unique(schema_ids).tolist()}
    return [read[own](bodies.value(row) or b"") for row, own in enumerate(schema_ids.tolist())]


def _reader(schema_id: int, decoder: Decoder) -> Callable[[bytes], dict[str, Any]]:
    registry = decoder.registry if schema_id != UNFRAMED else None
    if registry and (known := registry.lookup(schema_id)) and known.format == "AVRO":
        from streamsgd.formats.avro.schema import schema_of

        return schema_of(known.texts).record
    return _json_record


def _json_record(body: bytes) -> Any:
    message = _JSON.decode(body.decode("utf-8-sig"))
    return message["payload"] if is_wrapped(message) else message


def _field(record: dict[str, Any], name: str) -> object:
    """An empty object is absent, as it is from a table."""
    value = _at(unwrapped_record(record), name)
    return None if value == {} else value


def _at(value: object, name: str) -> object:
    """A key may itself have dots."""
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    inner = (_at(value[k], name[len(k) + 1 :]) for k in value if name.startswith(f"{k}."))
    return next((found for found in inner if found is not None), None)
