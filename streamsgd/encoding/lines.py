"""Lays messages out as lines for the JSON library, and counts what it should find in each.

The library ignores a field that it was not told of, and fails a whole batch for one bad line.
The count shows the first, and lines that would plainly fail are blanked to avoid the second.
A value that is not null counts one, and a nested object one more, so that it can't pass for text.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import orjson

from streamsgd.compiled import Bytes, Ints, inlined, kernel
from streamsgd.encoding.fields import (
    MAX_FIELDS,
    MAX_MESSAGE_BYTES,
    MAX_NESTING,
    UnreadableError,
    parse_object,
)
from streamsgd.encoding.messages import Messages

UNFIT = -1
# msgspec finds a key at once if it is the next field, and otherwise by a search of them all.
MAX_STRUCT_FIELDS = 500

_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _COLON, _COMMA, _QUOTE, _BACKSLASH = b'{}[]:,"\\'
_NEWLINE, _SPACE, _MINUS, _NULL, _NAN, _INFINITY, _UNICODE, _HEX_C, _HEX_D, _HEX_8 = b"\n -nNIucd8"
_PLAIN_KEY = re.compile(r'[^"\\\0-\x1f]*')
_LOWER_CASE = 0x20
_LOOK_AHEAD = 2
_VALUE, _OBJECT, _UNUSUAL = 1, 2, 4  # what a byte may be the sign of


class Lines:
    """`counts[i]` is at least the count of line `i`, or UNFIT if the line is blanked to `{}`."""

    def __init__(self, messages: Messages) -> None:
        usable = np.where(messages.lengths > MAX_MESSAGE_BYTES, 0, messages.lengths)
        self._bounds = np.zeros(len(messages) + 1, np.int64)
        np.cumsum(np.maximum(usable, 2) + 1, out=self._bounds[1:])
        self._text = np.empty(self._bounds[-1] + _LOOK_AHEAD, np.uint8)
        self.counts = np.empty(len(messages), np.int64)
        _lay_out(messages.data, messages.starts, usable, self._bounds, self._text)
        signs = np.empty_like(self._text)
        _find_signs(self._text, signs)
        _estimate(self._bounds, self._text, signs, self.counts)
        self.count_exactly(np.flatnonzero(self.counts == UNFIT))

    def __len__(self) -> int:
        return len(self.counts)

    def text(self) -> bytes:
        return self._text[: self._bounds[-1]].tobytes()

    def readable(self, rows: Ints) -> Ints:
        return rows.compress(self.counts[rows] != UNFIT)

    def objects(self, rows: Ints) -> Iterator[dict[str, Any]]:
        for row in rows.tolist():
            with suppress(UnreadableError):
                yield parse_object(self._text[self._bounds[row] : self._bounds[row + 1]].tobytes())

    def count_exactly(self, rows: Ints) -> None:
        if not len(rows):  # plain messages never wait for this loop to compile
            return
        lists = np.empty_like(self._text)
        ends = np.zeros(len(rows) + 1, np.int64)
        _recount(rows, self._bounds, self._text, self.counts, lists, ends)
        # The library will not see what the lists held, but a fault there is the message's fault.
        if ends[-1] and not _are_valid(lists[: ends[-1]]):
            for i, row in enumerate(rows.tolist()):
                if not _are_valid(lists[ends[i] : ends[i + 1]]):
                    self._blank(row)

    def blank_invalid(self, keys: Collection[str]) -> None:
        """Find the invalid lines that counting can't, at the price of parsing each."""
        parse = _quick_parser(tuple(keys))
        for row, line in enumerate(self.text().split(b"\n")[:-1]):
            try:
                parse(line)
            except ValueError:
                if not _is_json(line):
                    self._blank(row)

    def _blank(self, row: int) -> None:
        self.counts[row] = _blank(self._text[self._bounds[row] : self._bounds[row + 1] - 1])


@lru_cache(maxsize=16)
def _quick_parser(keys: tuple[str, ...]) -> Callable[[bytes], object]:
    """Parses an object that has only these keys in half the time, as it builds no dictionary."""
    names = {f"f{i}": key for i, key in enumerate(keys) if _PLAIN_KEY.fullmatch(key)}
    if len(names) > MAX_STRUCT_FIELDS:
        return orjson.loads
    fields = [(name, Any, None) for name in names]
    line = msgspec.defstruct("Line", fields, rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(line).decode


def _is_json(text: bytes) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def _are_valid(lists: Bytes) -> bool:
    """Whether these lists, each followed by a comma, are JSON."""
    return _is_json(b"[%b0]" % lists.tobytes())


@kernel
def _lay_out(data: Bytes, starts: Ints, lengths: Ints, bounds: Ints, text: Bytes) -> None:
    for row in range(len(starts)):
        start, place = starts[row], bounds[row]
        text[place] = text[place + 1] = _SPACE
        for i in range(lengths[row]):  # unsigned indices let the compiler take many bytes a step
            text[np.uint64(place + i)] = data[np.uint64(start + i)]
        text[bounds[row + 1] - 1] = _NEWLINE


@kernel
def _find_signs(text: Bytes, signs: Bytes) -> None:
    """Judge each byte by its neighbours. Inside a string that errs, but only ever upwards.

    There are no branches and no lines here, so that the compiler takes many bytes a step.
    """
    signs[0] = _OBJECT | _UNUSUAL * (text[1] != _QUOTE)
    for i in range(len(text) - _LOOK_AHEAD - 1):
        before, byte, after, later = text[i], text[i + 1], text[i + 2], text[i + 3]
        following = later if after == _SPACE else after
        colon = (byte == _COLON) & ((before == _QUOTE) | (before <= _SPACE))
        unusual = (
            (byte == _OPEN_LIST)
            | (byte == _NEWLINE)
            | (byte == _OPEN) & (following != _QUOTE)
            | (byte == _CLOSE) & (after != _COMMA) & (after != _CLOSE) & (after != _NEWLINE)
            | (byte == _BACKSLASH) & (after == _UNICODE) & (later | _LOWER_CASE == _HEX_D)
            | colon & ((following == _NAN) | (following == _INFINITY))
            | (byte == _MINUS) & (after == _INFINITY)
        )
        value = colon & (following != _NULL)
        signs[i + 1] = _VALUE * value | _OBJECT * (byte == _OPEN) | _UNUSUAL * unusual


@kernel
def _estimate(bounds: Ints, text: Bytes, signs: Bytes, counts: Ints) -> None:
    for row in range(len(counts)):
        start, end = bounds[row], bounds[row + 1] - 1
        values = objects = np.int32(0)
        seen = np.uint8(0)
        for i in range(start, end):
            sign = signs[np.uint64(i)]
            values = np.int32(values + (sign & _VALUE))
            objects = np.int32(objects + (sign & _OBJECT))
            seen = np.uint8(seen | sign)
        nested = objects // _OBJECT - 1
        usual = text[start] == _OPEN and text[end - 1] == _CLOSE and seen < _UNUSUAL
        within_limits = nested < MAX_NESTING and values <= MAX_FIELDS
        counts[row] = values + nested if usual and within_limits else UNFIT


@kernel
def _recount(rows: Ints, bounds: Ints, text: Bytes, counts: Ints, lists: Bytes, ends: Ints) -> None:
    for i in range(len(rows)):
        line = text[bounds[rows[i]] : bounds[rows[i] + 1] - 1]
        count, moved = _count(line, lists[ends[i] :])
        counts[rows[i]] = _blank(line) if count == UNFIT else count
        ends[i + 1] = ends[i] + moved


@inlined
def _count(line: Bytes, lists: Bytes) -> tuple[int, int]:
    """Count, join the lines of a pretty-printed object, and move what lists hold to `lists`."""
    keys = nulls = objects = depth = moved = i = 0
    previous = _SPACE
    while i < len(line):
        byte = line[np.uint64(i)]
        end = _string_end(line, i + 1) if byte == _QUOTE else i + 1
        outside = depth == 0 and byte > _SPACE and (byte != _OPEN or objects > 0)
        if byte == _OPEN_LIST and previous == _COLON:
            end = _move_list(line, i, lists[moved:], MAX_NESTING - depth)
            moved += end + 1 - i
        if end < 0 or outside or byte in (_NAN, _INFINITY) or byte > 127:
            return UNFIT, 0
        keys += byte == _COLON
        nulls += byte == _NULL
        objects += byte == _OPEN
        depth += int(byte == _OPEN) - int(byte == _CLOSE)
        misplaced = previous != _QUOTE if byte == _COLON else byte == _OPEN_LIST and end == i + 1
        if misplaced or depth > MAX_NESTING:
            return UNFIT, 0
        if byte == _NEWLINE:
            line[i] = _SPACE
        previous = byte if byte > _SPACE else previous
        i = end
    whole = depth == 0 and nulls < keys <= MAX_FIELDS
    return (keys - nulls + objects - 1, moved) if whole else (UNFIT, 0)


@inlined
def _move_list(line: Bytes, start: int, lists: Bytes, max_depth: int) -> int:
    """Copy the list and a comma to `lists`, leave it empty, and give its end; or else -1."""
    depth, end = 1, start + 1
    while depth > 0:
        if end < 0 or end == len(line) or depth > max_depth:
            return -1
        depth += int(line[end] in (_OPEN_LIST, _OPEN)) - int(line[end] in (_CLOSE_LIST, _CLOSE))
        end = _string_end(line, end + 1) if line[end] == _QUOTE else end + 1
    for i in range(start, end):
        lists[i - start], line[i] = line[i], _SPACE
    lists[end - start], line[start], line[end - 1] = _COMMA, _OPEN_LIST, _CLOSE_LIST
    return end


@kernel
def _string_end(line: Bytes, i: int) -> int:
    """Past the closing quote; or -1 for a raw newline, no end, or half a surrogate pair."""
    pair_due_at = -1
    while i < len(line) and line[i] != _NEWLINE:
        if line[i] == _QUOTE:
            return i + 1 if pair_due_at < 0 else -1
        if line[i] == _BACKSLASH:
            unicode = i + 3 < len(line) and line[i + 1] == _UNICODE
            if unicode and line[i + 2] | _LOWER_CASE == _HEX_D and line[i + 3] >= _HEX_8:
                second_half = line[i + 3] | _LOWER_CASE >= _HEX_C
                if pair_due_at != (i if second_half else -1):
                    return -1
                pair_due_at = -1 if second_half else i + 6
            i += i + 1 < len(line) and line[i + 1] != _NEWLINE
        i += 1
    return -1


@kernel
def _blank(line: Bytes) -> int:
    for i in range(len(line)):
        line[i] = _SPACE
    line[0], line[1] = _OPEN, _CLOSE
    return UNFIT
