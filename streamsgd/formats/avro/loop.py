"""The compiled loop that walks Avro records by a list of steps, one step for each field."""

import numpy as np
from numpy.typing import NDArray

from streamsgd.compiled import Bytes, Flags, Ints, inlined, kernel
from streamsgd.formats.binary import little_endian, varint

DOUBLE, FLOAT, LONG, BOOLEAN, ENUM, STRING, DECIMAL, RECORD = range(8)
ALWAYS_PRESENT = -1
VARIABLE_SIZE = -1

# `null_branch` is the index of null in the field's union. `size` is the number of an enum's
# symbols, of a fixed decimal's bytes, or of the steps inside a record.
STEP = np.dtype([("kind", np.int32), ("null_branch", np.int32), ("size", np.int64)])
Steps = NDArray[np.void]

MALFORMED = -1
SEPARATOR = 0
_NAN = np.array(np.nan).view(np.int64).item()

_LENGTH_BITS = 21  # enough for any length within a message; a string's cell has its start above
_BEYOND_FLOATS = 1 << 54


@kernel
def read_records(
    data: Bytes, starts: Ints, lengths: Ints, steps: Steps, cells: Ints, absent: Flags, unread: Ints
) -> None:
    """Fill `cells[row, step]` or mark it absent, and count each row's bytes that are left over."""
    for row in range(len(starts)):
        at, end = starts[row], starts[row] + lengths[row]
        step = 0
        while step < len(steps) and at <= end:
            field = steps[np.uint64(step)]
            if field["null_branch"] != ALWAYS_PRESENT:
                branch, at = _index(data, at, end, 2)
                if branch == field["null_branch"]:
                    for _ in range(1 + field["size"] * (field["kind"] == RECORD)):
                        cells[row, step], absent[row, step] = _NAN, True
                        step += 1
                    continue
            if field["kind"] == DOUBLE:
                cell, at = _fixed(data, at, end, 8)
            else:
                cell, at = _value(data, at, end, field["kind"], field["size"])
            cells[row, np.uint64(step)] = cell
            step += 1
        unread[row] = max(end - at, MALFORMED)


# Each reader returns a cell and the next position, which is past `end` if the value is malformed.


@inlined
def _value(data: Bytes, at: int, end: int, kind: int, size: int) -> tuple[int, int]:
    if kind == FLOAT:
        return _fixed(data, at, end, 4)
    if kind == RECORD:
        return _NAN, at
    if kind == BOOLEAN:
        byte, at = _fixed(data, at, end, 1)
        return byte, at if byte <= 1 else end + 1
    if kind == LONG:
        return varint(data, at, end)
    if kind == ENUM:
        return _index(data, at, end, size)
    if size == VARIABLE_SIZE:
        size, at = _index(data, at, end, end - at)
    if at + size > end:
        return 0, end + 1
    if kind == STRING:
        return at << _LENGTH_BITS | size, at + size
    unscaled = -1 if size > 0 and data[at] > 127 else 0
    for i in range(at, at + size):
        if abs(unscaled) < _BEYOND_FLOATS:  # stop short of overflow: such a cell is not used
            unscaled = unscaled << 8 | data[i]
    return unscaled, at + size


@inlined
def _fixed(data: Bytes, at: int, end: int, size: int) -> tuple[int, int]:
    return little_endian(data, at, size) if at + size <= end else 0, at + size


@inlined
def _index(data: Bytes, at: int, end: int, limit: int) -> tuple[int, int]:
    index, at = varint(data, at, end)
    return (index, at) if 0 <= index < limit else (0, end + 1)


@kernel
def join_strings(data: Bytes, cells: Ints, text: Bytes, has_separator: Flags) -> int:
    """Copy a step's strings into `text`, each followed by the separator, and give the length."""
    size = 0
    for row in range(len(cells)):
        start = cells[row] >> _LENGTH_BITS
        for i in range(start, start + cells[row] % (1 << _LENGTH_BITS)):
            byte = data[np.uint64(i)]
            if byte == SEPARATOR:
                has_separator[row] = True
            else:
                text[np.uint64(size)] = byte
                size += 1
        text[size] = SEPARATOR
        size += 1
    return size
