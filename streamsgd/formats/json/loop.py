"""The compiled loop that compares messages with those before them, and notes where values lie.

Messages repeat their keys. So the loop expects after each value the *lead* that followed it last
time, which is all the bytes up to the next value, and looks closer only where that is not so. It
reads no text. It collects the distinct keys and the distinct *tokens* (strings, lists, booleans and
long integers) for orjson to read and to check, and likewise the decimals that one division does not
give exactly. It gives up on any message that is at all unusual.
"""

from typing import Any

import numpy as np

from streamsgd.compiled import ZERO, Bytes, Codes, Flags, Ints, inlined, kernel, routine
from streamsgd.formats.binary import little_endian
from streamsgd.formats.format import MAX_MESSAGE_BYTES
from streamsgd.formats.records import MAX_FIELDS, MAX_NESTING
from streamsgd.formats.table import EXACT_INTEGERS

# The columns of a key or token: the key that it is under, and where its bytes first came.
OWNER, START, LENGTH = range(3)
# A key also has its depth, and the last row and token that it had. Then come two leads, each as a
# key, start and length: that after a plain value, and that which begins with an object.
DEPTH, ROW, TOKEN, PLAIN_LEAD, OBJECT_LEAD = 3, 4, 5, 6, 9
TOKEN_COLUMNS, KEY_COLUMNS = 3, 12
_ROOT = 0  # the key that a whole message is under; also stands for no key, and no token
_FAILED = 1 << 62  # a position past the end of any message

_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _COLON, _COMMA, _QUOTE, _BACKSLASH = b'{}[]:,"\\'
_SPACE, _MINUS, _PLUS, _POINT, _ZERO, _EXPONENT = b" -+.0e"
_SPACES = sum(1 << byte for byte in b" \t\n\r")
_NULL, _NAN, _TRUE, _FALSE = (
    (int.from_bytes(w, "little"), len(w)) for w in (b"null", b"NaN", b"true", b"false")
)
_LOWER_CASE = 0x20
_POWERS_OF_TEN = 10.0 ** np.arange(19)
# Ids and times are never found, and a token that is noted twice costs little. A key costs its rows.
_TOKEN_PROBES, _KEY_PROBES, _MIXER = 2, 8, 0x1E35A7BD_9E3779B1
_ONES, _TOPS = 0x01010101_01010101, ~0x7F7F7F7F_7F7F7F7F  # in each byte of a word
_A_TOKEN, _LONG_DECIMAL = np.inf, np.nan  # in place of a value


@kernel
def count_colons(data: Bytes) -> int:
    count = 0
    for k in range(len(data)):
        count += data[k] == _COLON
    return count


@kernel
def scan(data: Bytes, starts: Ints, lengths: Ints, out: tuple[Any, ...]) -> tuple[int, int, int]:
    """Write a cell for each key of each message. Returns the counts of keys, tokens and decimals.

    A long decimal is noted as a token is, with its cell for its owner.
    """
    keys, tokens, indexes, decimals, fields, values, bounds, is_matched = out
    key_count = token_count = ZERO + 1
    cell = decimal_count = ZERO
    for row in range(len(starts)):
        end, decimals_before = starts[row] + lengths[row], decimal_count
        at, key = _past_space(data, starts[row], end), ZERO
        # With this last byte, no number can run on past the end.
        is_closed = at < end and (data[end - 1] == _CLOSE or data[end - 1] <= _SPACE)
        goes_on = is_closed and data[at] == _OPEN and lengths[row] <= MAX_MESSAGE_BYTES
        is_matched[row] = False
        while goes_on:
            known, byte = keys[np.uint64(key)], data[np.uint64(at)]
            field, value, after, lead = key, np.nan, at, ZERO + PLAIN_LEAD
            if (byte == _MINUS) | _is_digit(byte):
                value, after = _number(data, at)
                if value != value:
                    _note(decimals[decimal_count], cell, at, after)
                    decimal_count += 1
            elif byte == _OPEN:
                lead = OBJECT_LEAD
            else:
                at = _past_space(data, at, end)
                after = max(_past(data, at, end, _NULL), _past(data, at, end, _NAN))
                value = _A_TOKEN if after == at else np.nan
            if value == _A_TOKEN:
                token = known[TOKEN]
                if byte != _QUOTE or not _holds(
                    data, at, end, tokens[token, START], tokens[token, LENGTH]
                ):
                    after = after if after > at else _past_token(data, at, end, known[DEPTH])
                    if after > end:
                        break
                    token = known[TOKEN] = _found(
                        data, at, after, key, tokens, token_count, indexes[1]
                    )
                    token_count = max(token_count, token + 1)
                field, value, after = -token, np.nan, at + tokens[token, LENGTH]
            fields[np.uint64(cell)], values[np.uint64(cell)] = field, value
            cell += key != _ROOT
            start, length = known[np.uint64(lead + START)], known[np.uint64(lead + LENGTH)]
            if not _holds(data, after, end, start, length):
                if key_count == len(keys) or not _read_lead(
                    data, after, end, key, lead, keys, key_count, indexes[0]
                ):
                    break
                key_count = max(key_count, known[lead] + 1)
            key, at = known[np.uint64(lead)], after + known[np.uint64(lead + LENGTH)]
            if key == _ROOT:
                is_matched[row] = (
                    _past_space(data, at, end) == end and cell - bounds[row] <= MAX_FIELDS
                )
                break
            goes_on = at < end and keys[np.uint64(key), ROW] != row + 1
            keys[np.uint64(key), ROW] = row + 1
        if not is_matched[row]:
            cell, decimal_count = bounds[row], decimals_before
        bounds[row + 1] = cell
    return key_count, token_count, decimal_count


@routine
def _read_lead(
    data: Bytes, start: int, end: int, key: int, lead: int, keys: Ints, count: int, index: Codes
) -> bool:
    """Note the lead that stands at `start`, if it is valid. At the message's end it has no key."""
    is_object = lead == OBJECT_LEAD
    parent, at = key if is_object else keys[key, OWNER], _past_space(data, start + is_object, end)
    if keys[parent, DEPTH] >= MAX_NESTING:
        return False
    if not is_object or _byte(data, at, end) == _CLOSE:
        while _byte(data, at, end) == _CLOSE:
            if parent == _ROOT:
                _note(keys[key, lead:], ZERO, start, at + 1)
                return True
            parent, at = keys[parent, OWNER], _past_space(data, at + 1, end)
        if _byte(data, at, end) != _COMMA:
            return False
        at = _past_space(data, at + 1, end)
    after = _past_string(data, at, end)
    colon = _past_space(data, after, end)
    if _byte(data, colon, end) != _COLON:
        return False
    following = _found(data, at, after, parent, keys, count, index)
    keys[following, DEPTH] = keys[parent, DEPTH] + 1
    _note(keys[key, lead:], following, start, _past_space(data, colon + 1, end))
    return True


@kernel
def find_doubtful(data: Bytes, tokens: Ints, is_doubtful: Flags) -> None:
    """The tokens that may be invalid: lists, and strings with anything but printable ASCII."""
    for k in range(len(tokens)):
        at, end = tokens[k, START], tokens[k, START] + tokens[k, LENGTH]
        is_odd = data[at] == _OPEN_LIST
        for i in range(at, end - 1 if data[at] == _QUOTE else at):
            byte, following = data[np.uint64(i)], data[np.uint64(i + 1)]
            is_odd |= np.uint8(byte - _SPACE) >= 0x7F - _SPACE
            is_odd |= (byte == _BACKSLASH) & (following != _QUOTE)
        is_doubtful[k] = is_odd


@kernel
def are_literal(data: Bytes, tokens: Ints) -> bool:
    """Whether none is a list, or has an escape."""
    is_odd = False
    for k in range(len(tokens)):
        at = tokens[k, START]
        is_odd |= data[at] == _OPEN_LIST
        for i in range(at, at + tokens[k, LENGTH]):
            is_odd |= data[np.uint64(i)] == _BACKSLASH
    return not is_odd


@kernel
def join(data: Bytes, spans: Ints, quoting: bool, text: Bytes, bounds: Ints) -> None:
    """Copy each span to `text`, with a comma after it. If `quoting`, bare words become strings."""
    size = 0
    for k in range(len(spans)):
        start, length = spans[k, START], spans[k, LENGTH]
        quotes = quoting and data[start] != _QUOTE and data[start] != _OPEN_LIST
        text[size] = _QUOTE
        for i in range(length):  # unsigned indices let the compiler take many bytes a step
            text[np.uint64(size + quotes + i)] = data[np.uint64(start + i)]
        size += length + 2 * quotes + 1
        if quotes:
            text[size - 2] = _QUOTE
        text[size - 1], bounds[k + 1] = _COMMA, size


@inlined
def _byte(data: Bytes, at: int, end: int) -> int:
    return int(data[np.uint64(at)]) if at < end else 0


@inlined
def _word(data: Bytes, at: int) -> int:
    """Eight bytes, the first of them lowest. They may go past the message, but not the buffer."""
    if at + 8 <= len(data):
        return little_endian(data, at, 8)
    return little_endian(data, at, len(data) - at)


@inlined
def _first(word: int, count: int) -> int:
    """From one to eight of its bytes, moved to the top."""
    return word << 64 - 8 * count


@inlined
def _bytes_before(marks: int) -> int:
    """How many bytes of a word come before the first whose top bit is set."""
    return ((marks - 1 & ~marks) >> 7 & _ONES) * _ONES >> 56


@inlined
def _is_digit(byte: int) -> bool:
    return bool(np.uint8(byte - _ZERO) <= 9)


@inlined
def _past_space(data: Bytes, at: int, end: int) -> int:
    while at < end and data[np.uint64(at)] <= _SPACE and _SPACES >> data[np.uint64(at)] & 1:
        at += 1
    return at


@inlined
def _holds(data: Bytes, at: int, end: int, start: int, length: int) -> bool:
    """Whether the bytes at `start`, if there are any, also stand at `at`."""
    if length == 0 or at + length > end:
        return False
    while length > 8 and _word(data, at) == _word(data, start):
        at, start, length = at + 8, start + 8, length - 8
    return length <= 8 and _first(_word(data, at) ^ _word(data, start), length) == 0


@inlined
def _note(span: Ints, owner: int, start: int, end: int) -> None:
    span[OWNER], span[START], span[LENGTH] = owner, start, end - start


@kernel
def _found(
    data: Bytes, start: int, end: int, owner: int, spans: Ints, count: int, index: Codes
) -> int:
    """The span with this owner and these bytes, or else a new one.

    The search is short whatever the bytes are. If it gives up, the same span is noted twice.
    """
    digest = owner
    for at in range(start, end, 8):
        digest = (digest ^ digest >> 32 ^ _first(_word(data, at), min(end - at, 8))) * _MIXER
    digest = (digest ^ digest >> 32) * _MIXER >> 40
    for probe in range(_KEY_PROBES if spans.shape[1] == KEY_COLUMNS else _TOKEN_PROBES):
        place = (digest + probe) & (len(index) - 1)
        span = int(index[place])
        if span == _ROOT:
            break
        is_like = spans[span, OWNER] == owner and spans[span, LENGTH] == end - start
        if is_like and _holds(data, start, end, spans[span, START], end - start):
            return span
    index[place] = count
    _note(spans[count], owner, start, end)
    for column in range(TOKEN_COLUMNS, spans.shape[1]):
        spans[count, column] = 0
    return count


@inlined
def _digits(data: Bytes, at: int, digits: int) -> tuple[int, int]:
    """Append those at `at`, and tell where they end."""
    while _is_digit(data[np.uint64(at)]):
        digits, at = digits * 10 + (data[np.uint64(at)] - _ZERO), at + 1
    return digits, at


@inlined
def _number(data: Bytes, start: int) -> tuple[float, int]:
    """Its value and its end. Digits below 2**53 and a power of ten are both exact as floats."""
    is_negative = data[np.uint64(start)] == _MINUS
    first = start + is_negative
    digits, point = _digits(data, first, ZERO)
    if point == first or (point > first + 1 and data[np.uint64(first)] == _ZERO):
        return 0.0, _FAILED
    at, places = point, 0
    if data[np.uint64(at)] == _POINT:
        digits, at = _digits(data, at + 1, digits)
        places = at - point - 1
        if places == 0:
            return 0.0, _FAILED
    if data[np.uint64(at)] | _LOWER_CASE == _EXPONENT:
        at += 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS)
        _, after = _digits(data, at, ZERO)
        return _LONG_DECIMAL, after if after > at else _FAILED
    if point - first + places >= len(_POWERS_OF_TEN) or digits >= int(EXACT_INTEGERS):
        return _LONG_DECIMAL if places else _A_TOKEN, at
    value = digits / _POWERS_OF_TEN[np.uint64(places)] * (1 - 2 * is_negative)
    return value if places else value + 0.0, at  # an integer has no negative zero


@inlined
def _past(data: Bytes, at: int, end: int, spelling: tuple[int, int]) -> int:
    """The end of this word; or `at`, if it is not there."""
    word, length = spelling
    return at + length * (at + length <= end and _first(_word(data, at) ^ word, length) == 0)


@routine
def _past_string(data: Bytes, at: int, end: int) -> int:
    if _byte(data, at, end) != _QUOTE:
        return _FAILED
    at += 1
    while at < end:
        quotes, escapes = _word(data, at) ^ _QUOTE * _ONES, _word(data, at) ^ _BACKSLASH * _ONES
        plain = _bytes_before((quotes - _ONES & ~quotes | escapes - _ONES & ~escapes) & _TOPS)
        at += plain
        if plain < 8 and _byte(data, at, end) == _QUOTE:
            return at + 1
        at += 2 * (plain < 8)
    return _FAILED


@routine
def _past_token(data: Bytes, at: int, end: int, depth: int) -> int:
    """The end of a string, a boolean or a list, if it is valid. That is for orjson to say."""
    after = max(_past(data, at, end, _TRUE), _past(data, at, end, _FALSE))
    if after > at:
        return after
    if _byte(data, at, end) != _OPEN_LIST:
        return _past_string(data, at, end)
    inside, at = 1, at + 1
    while inside > 0 and at < end and depth + inside <= MAX_NESTING:
        byte = data[np.uint64(at)]
        inside += int(byte in (_OPEN_LIST, _OPEN)) - int(byte in (_CLOSE_LIST, _CLOSE))
        at = _past_string(data, at, end) if byte == _QUOTE else at + 1
    return _FAILED if inside else at
