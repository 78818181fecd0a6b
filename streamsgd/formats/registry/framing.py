"""The five bytes that a Schema Registry's serializers put before each message."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamsgd.compiled import Bytes, Ints, kernel
from streamsgd.formats.messages import Messages

UNFRAMED = -1
_PREFIX_BYTES = 5  # a zero byte and the schema's id


def unframe(messages: Messages) -> tuple[Messages, Ints]:
    """The messages without the prefix, and each one's schema id or UNFRAMED."""
    bodies = replace(messages, starts=messages.starts.copy(), lengths=messages.lengths.copy())
    schema_ids = np.empty(len(messages), np.int64)
    _cut_prefixes(messages.data, bodies.starts, bodies.lengths, schema_ids)
    return bodies, schema_ids


def rows_by_schema(schema_ids: Ints) -> Iterator[tuple[int, Ints]]:
    rows = np.flatnonzero(schema_ids != UNFRAMED)
    while len(rows):
        remaining = schema_ids if len(rows) == len(schema_ids) else schema_ids[rows]
        same = remaining == remaining[0]
        yield remaining.item(0), rows if same.all() else rows[same]
        rows = rows[~same]


@kernel
def _cut_prefixes(data: Bytes, starts: Ints, lengths: Ints, schema_ids: Ints) -> None:
    for row in range(len(starts)):
        schema_id = UNFRAMED
        if lengths[row] >= _PREFIX_BYTES and data[starts[row]] == 0:
            schema_id = 0
            for i in range(1, _PREFIX_BYTES):
                schema_id = schema_id << 8 | data[np.uint64(starts[row] + i)]
            starts[row] += _PREFIX_BYTES
            lengths[row] -= _PREFIX_BYTES
        schema_ids[row] = schema_id
