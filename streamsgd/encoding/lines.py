"""Lays messages out as lines for the JSON library, and counts the values that it should find.

The library ignores a field that it was not told of, and fails a whole batch for one bad line.
The count shows the first, and lines that would plainly fail are blanked to avoid the second.
"""

import numpy as np
import orjson

from streamsgd.compiled import Bytes, Ints, inlined, kernel
from streamsgd.encoding.fields import MAX_FIELDS, MAX_MESSAGE_BYTES, MAX_NESTING
from streamsgd.encoding.messages import Messages

UNFIT = -1
OBJECT = 1 << 20  # what a nested object adds to a count, so that it can't pass for a value

_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _COLON, _QUOTE, _BACKSLASH, _NEWLINE, _SPACE = (
    b'{}[]:"\\\n '
)
_NULL, _NAN, _INFINITY, _UNICODE, _HEX_C, _HEX_D, _HEX_8 = b"nNIucd8"
_LOWER_CASE = 0x20


class Lines:
    """`counts[i]` is at least the values in line `i`, or UNFIT if the line is blanked to `{}`."""

    def __init__(self, messages: Messages) -> None:
        usable = np.where(messages.lengths > MAX_MESSAGE_BYTES, 0, messages.lengths)
        self._bounds = np.zeros(len(messages) + 1, np.int64)
        np.cumsum(np.maximum(usable, 2) + 1, out=self._bounds[1:])
        self._text = np.empty(self._bounds[-1], np.uint8)
        self.counts = np.empty(len(messages), np.int64)
        _lay_out(messages.data, messages.starts, usable, self._bounds, self._text, self.counts)

    def text(self) -> bytes:
        return self._text.tobytes()

    def line(self, row: int) -> bytes:
        return self._text[self._bounds[row] : self._bounds[row + 1]].tobytes()

    def count_exactly(self, rows: Ints) -> None:
        _recount(rows, self._bounds, self._text, self.counts)

    def blank_invalid(self) -> None:
        """Find the invalid lines that counting can't, at the price of parsing each."""
        text, bounds = self._text.data, self._bounds.tolist()
        for row in range(len(self.counts)):
            try:
                orjson.loads(text[bounds[row] : bounds[row + 1]])
            except orjson.JSONDecodeError:
                self.counts[row] = _blank(self._text[bounds[row] : bounds[row + 1] - 1])


@kernel
def _lay_out(
    data: Bytes, starts: Ints, lengths: Ints, bounds: Ints, text: Bytes, counts: Ints
) -> None:
    for row in range(len(starts)):
        line = text[bounds[row] : bounds[row + 1] - 1]
        text[bounds[row + 1] - 1] = _NEWLINE
        if lengths[row] < 2:
            counts[row] = _blank(line)
            continue
        value = data[starts[row] : starts[row] + lengths[row]]
        colons = marks = np.int32(0)
        for i in range(len(value)):  # no branches, so that the compiler takes many bytes a step
            byte = line[i] = value[i]
            colons = np.int32(colons + (byte == _COLON))
            opens = (byte == _OPEN) | (byte == _OPEN_LIST)
            marks = np.int32(marks + (opens | (byte == _BACKSLASH) | (byte == _NEWLINE)))
        flat = marks == 1 and line[0] == _OPEN and line[-1] == _CLOSE and colons <= MAX_FIELDS
        counts[row] = colons if flat else _count(line)


@kernel
def _recount(rows: Ints, bounds: Ints, text: Bytes, counts: Ints) -> None:
    for row in rows:
        if counts[row] != UNFIT:
            counts[row] = _count(text[bounds[row] : bounds[row + 1] - 1])


@kernel
def _count(line: Bytes) -> int:
    """Count what is not null, empty any list, and join the lines of a pretty-printed object."""
    count = depth = objects = lists = i = 0
    while i < len(line):
        byte, end = line[i], i + 1
        if byte == _QUOTE:
            end = _string_end(line, end)
        outside = depth == 0 and byte > _SPACE and (byte != _OPEN or objects > 0)
        if end < 0 or outside or byte in (_NAN, _INFINITY) or byte > 127 or depth > MAX_NESTING:
            return _blank(line)
        lists -= byte == _CLOSE_LIST
        if lists > 0 or byte == _NEWLINE:
            line[i:end] = _SPACE
        elif byte == _OPEN:
            count += (OBJECT - 1) * (depth > 0)
            depth += 1
            objects += 1
        else:
            depth -= byte == _CLOSE
            count += int(byte == _COLON) - int(byte == _NULL)
        lists += byte == _OPEN_LIST
        i = end
    whole = objects > 0 and depth == 0 and count >= 0 and count % OBJECT <= MAX_FIELDS
    return count if whole else _blank(line)


@inlined
def _string_end(line: Bytes, i: int) -> int:
    """Past the closing quote; or -1 for a raw newline, no end, or half a surrogate pair."""
    pair_due_at = -1
    while i < len(line) and line[i] != _NEWLINE:
        if line[i] == _QUOTE:
            return i + 1 if pair_due_at < 0 else -1
        if line[i] == _BACKSLASH:
            escape = line[i + 1 : i + 4]
            unicode = len(escape) == 3 and escape[0] == _UNICODE
            if unicode and escape[1] | _LOWER_CASE == _HEX_D and escape[2] >= _HEX_8:
                second_half = escape[2] | _LOWER_CASE >= _HEX_C
                if pair_due_at != (i if second_half else -1):
                    return -1
                pair_due_at = -1 if second_half else i + 6
            i += 1
        i += 1
    return -1


@kernel
def _blank(line: Bytes) -> int:
    line[:] = _SPACE
    line[0], line[1] = _OPEN, _CLOSE
    return UNFIT
