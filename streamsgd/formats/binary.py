"""Integers as binary formats write them, and strings in one buffer, for kernels."""

from collections.abc import Sequence

import numpy as np

from streamsgd.compiled import Bytes, Ints, inlined

TOMBSTONE = -1  # the length of a null


@inlined
def little_endian(data: Bytes, at: int, size: int) -> int:
    bits = 0
    for i in range(size):  # an unsigned index lets the compiler make this one load
        bits |= int(data[np.uint64(at + i)]) << 8 * i
    return bits


@inlined
def varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """A zigzag varint and the position after it, which is beyond `end` if it is cut off."""
    value = shift = 0
    while at < end and shift < 64:
        byte = data[np.uint64(at)]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return (value >> 1 & 0x7FFFFFFFFFFFFFFF) ^ -(value & 1), at
        shift += 7
    return 0, end + 1


def packed(strings: Sequence[bytes | None]) -> tuple[Bytes, Ints, Ints]:
    """One buffer, and each string's start and length there."""
    lengths = np.array([TOMBSTONE if s is None else len(s) for s in strings], np.int64)
    sizes = np.maximum(lengths, 0)
    data = np.frombuffer(b"".join(s or b"" for s in strings), np.uint8)
    return data, np.cumsum(sizes) - sizes, lengths
