"""Kafka's record format (version 2), and the compiled loops over it.

The loops that read trust nothing: every position is checked against an end before it is used.
"""

import numpy as np

from streamsgd.compiled import Bytes, Flags, Ints, inlined, kernel
from streamsgd.formats.binary import varint
from streamsgd.formats.messages import CONTROL_HEADER, TOMBSTONE

HEADER = np.dtype(
    [
        ("base_offset", ">i8"),
        ("length", ">i4"),  # of all that follows
        ("leader_epoch", ">i4"),
        ("magic", "i1"),
        ("crc", ">u4"),  # of all that follows
        ("attributes", ">i2"),
        ("last_offset_delta", ">i4"),
        ("base_timestamp", ">i8"),
        ("max_timestamp", ">i8"),
        ("producer_id", ">i8"),
        ("producer_epoch", ">i2"),
        ("base_sequence", ">i4"),
        ("count", ">i4"),
    ]
)
HEADER_BYTES = HEADER.itemsize
LENGTH_END, MAGIC_AT, CRC_END = 12, 16, 21
MAGIC = 2
CODEC, LOG_APPEND_TIME, TRANSACTIONAL, MARKER = 0x07, 0x08, 0x10, 0x20  # bits of the attributes
MIN_RECORD_BYTES = 7

Spans = tuple[Bytes, Ints, Ints]  # a buffer, and the starts and lengths of byte strings in it

_CONTROL_NAME = np.frombuffer(CONTROL_HEADER.encode(), np.uint8)
_CONTROL_NAME_BYTES = len(_CONTROL_NAME)
_MAX_FRAMING_BYTES = 24 + _CONTROL_NAME_BYTES  # what write_records adds to a key and a value


@inlined
def _field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """The start and length of a byte string, and the position after it, as for `varint`."""
    length, start = varint(data, at, end)
    if length < TOMBSTONE or length > end - start:
        return 0, 0, end + 1
    return start, length, start + max(length, 0)


@kernel
def find_batches(data: Bytes, bounds: Ints) -> int:
    """Count the whole batches. Batch `i` lies between `bounds[i]` and `bounds[i + 1]`."""
    count = at = bounds[0] = 0
    while at + HEADER_BYTES <= len(data):
        size = 0
        for byte in data[at + LENGTH_END - 4 : at + LENGTH_END]:
            size = size << 8 | byte
        size += LENGTH_END
        if size < HEADER_BYTES or size > len(data) - at or data[at + MAGIC_AT] != MAGIC:
            break
        at += size
        count += 1
        bounds[count] = at
    return count


@kernel
def read_records(data: Bytes, batches: Ints, rows: Ints, is_control: Flags) -> tuple[int, int]:
    """Locate each record. Returns the first malformed batch, or -1, and the first row with a key.

    A column of `batches` is start, end, count, base offset, base timestamp and whether records
    have timestamps of their own. A column of `rows` is start, length, offset, timestamp and, from
    that first row on, the key's start and length.
    """
    row, first_keyed = 0, len(is_control)
    for batch in range(batches.shape[1]):
        at, batch_end = batches[0, batch], batches[1, batch]
        base_offset, base_timestamp = batches[3, batch], batches[4, batch]
        own_timestamps, previous_delta = batches[5, batch], -1
        for _ in range(batches[2, batch]):
            at, _, end = _field(data, at, batch_end)
            if end > batch_end:
                return batch, 0
            timestamp_delta, at = varint(data, at + 1, end)  # after a byte of attributes
            offset_delta, at = varint(data, at, end)
            key_start, key_length, at = _field(data, at, end)
            start, length, at = _field(data, at, end)
            headers, at = varint(data, at, end)
            control = False
            while headers > 0 and at <= end:
                name_start, name_length, at = _field(data, at, end)
                _, _, at = _field(data, at, end)
                control |= _is_control_name(data, name_start, name_length)
                headers -= 1
            if at != end or not previous_delta < offset_delta < 2**31:
                return batch, 0
            previous_delta = offset_delta
            column = np.uint64(row)
            rows[0, column] = start
            rows[1, column] = length
            rows[2, column] = base_offset + offset_delta
            rows[3, column] = base_timestamp + timestamp_delta * own_timestamps
            if key_length != TOMBSTONE or row > first_keyed:
                first_keyed = min(first_keyed, row)
                rows[4, column], rows[5, column] = key_start, key_length
            is_control[column] = control
            row += 1
        if at != batch_end:
            return batch, 0
    return -1, first_keyed


@inlined
def _is_control_name(data: Bytes, start: int, length: int) -> bool:
    if length != _CONTROL_NAME_BYTES:
        return False
    same = 0
    while same < length and data[start + same] == _CONTROL_NAME[same]:
        same += 1
    return same == length


@inlined
def _varint_bytes(value: int) -> int:
    return 1 + (value >= 1 << 6) + (value >= 1 << 13) + (value >= 1 << 20)


@inlined
def _field_bytes(length: int) -> int:
    return _varint_bytes(length) + max(length, 0)


@inlined
def _put_varint(out: Bytes, at: int, value: int) -> int:
    value = value << 1 ^ value >> 63
    while value >= 0x80:
        out[np.uint64(at)] = value & 0x7F | 0x80
        at, value = at + 1, value >> 7
    out[np.uint64(at)] = value
    return at + 1


@inlined
def _put_bytes(out: Bytes, at: int, data: Bytes, start: int, length: int) -> int:
    at = _put_varint(out, at, length)
    for i in range(length):
        out[np.uint64(at + i)] = data[np.uint64(start + i)]
    return at + max(length, 0)


@kernel
def write_records(
    values: Spans, keys: Spans, is_control: Flags, first: int, out: Bytes
) -> tuple[int, int]:
    """Write records from row `first` after room for a header. Returns how many fit, and their end.

    If `keys` has no rows, the records have none.
    """
    (data, starts, lengths), (key_data, key_starts, key_lengths) = values, keys
    at = HEADER_BYTES
    for delta in range(len(starts) - first):
        row = np.uint64(first + delta)
        length, control = lengths[row], is_control[row]
        key_length = key_lengths[row] if len(key_lengths) else TOMBSTONE
        key_bytes = 1 if key_length == TOMBSTONE else _field_bytes(key_length)
        if at + key_bytes + length + _MAX_FRAMING_BYTES > len(out):
            return delta, at
        size = 3 + _varint_bytes(delta) + key_bytes + _field_bytes(length)
        at = _put_varint(out, at, size + control * (_CONTROL_NAME_BYTES + 2))
        at = _put_varint(out, at, 0)  # attributes
        at = _put_varint(out, at, 0)  # timestamp delta
        at = _put_varint(out, at, delta)  # of the offset
        if key_length == TOMBSTONE:
            at = _put_varint(out, at, TOMBSTONE)
        else:
            at = _put_bytes(out, at, key_data, key_starts[row], key_length)
        at = _put_bytes(out, at, data, starts[row], length)
        at = _put_varint(out, at, 1 if control else 0)  # headers
        if control:
            at = _put_bytes(out, at, _CONTROL_NAME, 0, _CONTROL_NAME_BYTES)
            at = _put_varint(out, at, 0)  # its empty value
    return len(starts) - first, at
