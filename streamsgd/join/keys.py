"""Each message's key as a hash of its text, so that 17 is the same key as "17"."""

import numpy as np

from streamsgd.compiled import Bytes, Floats, Ints, inlined, kernel
from streamsgd.formats.binary import little_endian, packed
from streamsgd.formats.messages import Messages
from streamsgd.formats.table import EXACT_INTEGERS, NOWHERE, Table
from streamsgd.formats.text import spellings_of

NO_KEY = 0
_MIXER = 0x1E35A7BD_9E3779B1
_QUOTE, _MINUS, _ZERO = b'"-0'


def keys_of(table: Table, messages: Messages, field: str | None) -> Ints:
    """Of that field, or else of the messages' own keys."""
    if field:
        return hashes_in(table, field)
    keys = messages.keys
    return _hashed(keys.data, keys.starts, keys.lengths) if keys else np.zeros(table.rows, np.int64)


def hashes_in(table: Table, field: str) -> Ints:
    places, hashes = table.places(field), np.zeros(table.rows, np.int64)
    rows = np.flatnonzero(places != NOWHERE)
    codes = table.fields[places[rows]]
    if len(texts := rows[codes < 0]):
        hashes[texts] = _hashed(*table.texts.encoded(~codes[codes < 0].astype(np.int64)))
    if len(rows := rows[codes >= 0]):
        numbers, found = table.values[places[rows]], np.empty(len(rows), np.int64)
        _hash_integers(numbers, np.empty(32, np.uint8), found)
        if len(odd := np.flatnonzero(found == NO_KEY)):
            found[odd] = hashes_of(spellings_of(numbers[odd].tolist()))
        hashes[rows] = found
    return hashes


def hashes_of(texts: list[str]) -> Ints:
    return _hashed(*packed([text.encode() for text in texts]))


def _hashed(data: Bytes, starts: Ints, lengths: Ints) -> Ints:
    hashes = np.empty(len(starts), np.int64)
    _hash_spans(data, np.ascontiguousarray(starts), np.ascontiguousarray(lengths), hashes)
    return hashes


@kernel
def _hash_spans(data: Bytes, starts: Ints, lengths: Ints, hashes: Ints) -> None:
    for k, start in enumerate(starts):
        end = start + lengths[k]
        is_quoted = end > start + 1 and data[start] == _QUOTE and data[end - 1] == _QUOTE
        hashes[k] = _hash(data, start + is_quoted, end - is_quoted)


@kernel
def _hash_integers(numbers: Floats, digits: Bytes, hashes: Ints) -> None:
    """NO_KEY for any other number."""
    for k, number in enumerate(numbers):
        hashes[k] = NO_KEY
        if abs(number) < EXACT_INTEGERS and number == np.floor(number):
            left, end = np.uint64(abs(number)), len(digits) - 8
            at = end
            while left or at == end:
                at -= 1
                digits[at], left = _ZERO + left % np.uint64(10), left // np.uint64(10)
            digits[at - 1] = _MINUS
            hashes[k] = _hash(digits, at - (number < 0), end)


@inlined
def _hash(data: Bytes, start: int, end: int) -> int:
    if end <= start:
        return NO_KEY
    digest = mixed(end - start)
    for at in range(start, end, 8):
        is_near_the_end, count = at + 8 > len(data), min(end - at, 8)
        word = little_endian(data, at, count) if is_near_the_end else little_endian(data, at, 8)
        digest = mixed(digest ^ word << 64 - 8 * count)
    return digest | (digest == NO_KEY)


@inlined
def mixed(bits: int) -> int:
    """Each bit of the result depends on all, and no two values give the same."""
    bits = (bits ^ bits >> 32 & 0xFFFFFFFF) * _MIXER
    bits = (bits ^ bits >> 29 & 0x7FFFFFFFF) * _MIXER
    return bits ^ bits >> 32 & 0xFFFFFFFF
