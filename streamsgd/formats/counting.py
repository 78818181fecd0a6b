"""The compiled loops that count a line's values, and blank a line that would plainly fail.

They read no value. A line that they blank is decoded singly, so a mistake there costs only time.
"""

import numpy as np

from streamsgd.compiled import Bytes, Ints, inlined, kernel
from streamsgd.formats.fields import MAX_FIELDS, MAX_NESTING

UNFIT = -1

_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _COLON, _COMMA, _QUOTE, _BACKSLASH = b'{}[]:,"\\'
_NEWLINE, _SPACE, _MINUS, _NULL, _NAN, _INFINITY, _UNICODE, _HEX_C, _HEX_D, _HEX_8 = b"\n -nNIucd8"
_EXPONENT, _PLUS, _ZERO, _NINE = b"e+09"
_IN_ALPHABET = np.isin(np.arange(256), list(b'{}[]:,"0123456789+-.Etruefalsnl'))
_LOWER_CASE = 0x20
LOOK_AHEAD = 2
_VALUE, _OBJECT, _UNUSUAL = 1, 2, 4  # what a byte may be the sign of


@kernel
def lay_out(data: Bytes, starts: Ints, lengths: Ints, bounds: Ints, text: Bytes) -> None:
    for row in range(len(starts)):
        start, place = starts[row], bounds[row]
        text[place] = text[place + 1] = _SPACE
        for i in range(lengths[row]):  # unsigned indices let the compiler take many bytes a step
            text[np.uint64(place + i)] = data[np.uint64(start + i)]
        text[bounds[row + 1] - 1] = _NEWLINE


@kernel
def find_signs(text: Bytes, signs: Bytes) -> None:
    """Judge each byte by its neighbours. Inside a string that errs, but only ever upwards.

    There are no branches and no lines here, so that the compiler takes many bytes a step.
    """
    signs[0] = _OBJECT | _UNUSUAL * (text[1] != _QUOTE)
    for i in range(len(text) - LOOK_AHEAD - 1):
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
            | _breaks_utf8(byte, after)
        )
        value = colon & (following != _NULL)
        signs[i + 1] = _VALUE * value | _OBJECT * (byte == _OPEN) | _UNUSUAL * unusual


@inlined
def _breaks_utf8(byte: int, after: int) -> bool:
    """As a letter in Latin-1 does: it lacks the byte that must follow it, or the one before."""
    continues = (after >= 0x80) & (after < 0xC0)
    return (byte >= 0xC0) & (not continues) | (byte < 0x80) & continues


@kernel
def estimate(bounds: Ints, text: Bytes, signs: Bytes, counts: Ints) -> None:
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
def recount(rows: Ints, bounds: Ints, text: Bytes, counts: Ints, lists: Bytes, ends: Ints) -> None:
    for i in range(len(rows)):
        line = text[bounds[rows[i]] : bounds[rows[i] + 1] - 1]
        count, moved = _count(line, lists[ends[i] :])
        counts[rows[i]] = blank(line) if count == UNFIT else count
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
        if end < 0 or outside or _is_amiss(line, i, previous):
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
def _is_amiss(line: Bytes, i: int, previous: int) -> bool:
    """The usual slips outside a string: `True`, `NaN`, `1,5`, no value at all, and `1e999`."""
    byte = line[i]
    if byte <= _SPACE:
        return False
    if byte | _LOWER_CASE == _EXPONENT and _ZERO <= previous <= _NINE and i + 4 < len(line):
        third_digit = line[i + 3 + (line[i + 1] == _PLUS)]
        return bool(line[i + 1] != _MINUS and _ZERO <= third_digit <= _NINE)
    lacks_key = previous == _COMMA and byte != _QUOTE
    lacks_value = previous == _COLON and byte in (_COMMA, _CLOSE)
    return bool(lacks_key or lacks_value or not _IN_ALPHABET[byte])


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
    """Past the closing quote; or -1 for no end, a byte that can't be there, or half a surrogate."""
    pair_due_at = -1
    while i < len(line) and line[i] >= _SPACE and not _breaks_utf8(line[i - 1], line[i]):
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
def blank(line: Bytes) -> int:
    for i in range(len(line)):
        line[i] = _SPACE
    line[0], line[1] = _OPEN, _CLOSE
    return UNFIT
