"""The compiled loop that compares messages with those before them, and notes where values lie.

Messages repeat their keys, so each key is expected where it came last time, and is looked up only
if it is not there. The loop reads no text. It collects the distinct keys and the distinct *tokens*
(strings, lists, booleans and long integers) for orjson to read and to check, and likewise the
numbers that one division does not give exactly. It gives up on any message that is at all unusual.
"""

import numpy as np

from streamsgd.compiled import Bytes, Codes, Flags, Floats, Ints, inlined, kernel
from streamsgd.formats.format import MAX_MESSAGE_BYTES
from streamsgd.formats.records import MAX_FIELDS, MAX_NESTING
from streamsgd.formats.table import EXACT_INTEGERS

# The columns of a key or token: the key that it is under, and where its bytes first came.
OWNER, START, LENGTH = range(3)
# A key also has what came with it last time: the row, the key after it, the first key inside it,
# and its token.
ROW, NEXT, FIRST, TOKEN = range(3, 7)
TOKEN_COLUMNS, KEY_COLUMNS = 3, 8
_ROOT = 0  # the key that a whole message is under; also stands for no key, and no token
_FAILED = 1 << 62  # a position past the end of any message

_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _COLON, _COMMA, _QUOTE, _BACKSLASH = b'{}[]:,"\\'
_SPACE, _MINUS, _PLUS, _POINT, _ZERO, _EXPONENT = b" -+.0e"
_SPACES = sum(1 << byte for byte in b" \t\n\r")
_NULL, _NAN, _TRUE, _FALSE = (int.from_bytes(w, "little") for w in b"null NaN true false".split())
_LOWER_CASE = 0x20
_POWERS_OF_TEN = 10.0 ** np.arange(19)
_PROBES = 8
_A_TOKEN, _LONG_DECIMAL = np.inf, np.nan  # in place of a value


@kernel
def scan(
    data: Bytes,
    starts: Ints,
    lengths: Ints,
    keys: Ints,
    tokens: Ints,
    indexes: Codes,
    fields: Codes,
    values: Floats,
    bounds: Ints,
    is_matched: Flags,
    decimals: Ints,
) -> tuple[int, int, int]:
    """Write a cell for each key of each message. Returns the counts of keys, tokens and decimals.

    A long decimal is noted as a token is, with its cell for its owner.
    """
    key_count = token_count = 1
    cell = decimal_count = 0
    for row in range(len(starts)):
        end, decimals_before = starts[row] + lengths[row], decimal_count
        at = _past_space(data, starts[row], end)
        key = parent = _ROOT
        depth = 0
        is_matched[row] = False
        goes_on = lengths[row] <= MAX_MESSAGE_BYTES and _byte(data, at, end) == _OPEN
        while goes_on:
            # The value of `key`.
            byte, link, field, value = _byte(data, at, end), NEXT, key, np.nan
            if byte == _MINUS or _is_digit(byte):
                value, after = _number(data, at, end)
                if value != value and after <= end:
                    _note(decimals, decimal_count, cell, at, after)
                    decimal_count += 1
            elif byte == _OPEN:
                parent, depth, after = key, depth + 1, _past_space(data, at + 1, end)
                link = NEXT if _byte(data, after, end) == _CLOSE else FIRST
                if depth > MAX_NESTING:
                    break
            else:
                after = _past_missing(data, at, end)
                value = _A_TOKEN if after == at else np.nan
            if value == _A_TOKEN:
                token = keys[key, TOKEN]
                if byte != _QUOTE or not _holds(data, at, end, tokens, token):
                    after = after if after > at else _past_token(data, at, end, depth)
                    if after > end:
                        break
                    token = _found(data, at, after, key, tokens, token_count, indexes[1])
                    token_count = max(token_count, token + 1)
                    keys[key, TOKEN] = token
                field, value, after = -token, np.nan, at + tokens[token, LENGTH]
            if key != _ROOT:
                fields[np.uint64(cell)], values[np.uint64(cell)] = field, value
                cell += 1
            at = _past_space(data, after, end)
            # The ends of objects, and a comma.
            if link == NEXT:
                while depth > 0 and _byte(data, at, end) == _CLOSE:
                    key, parent, depth = parent, keys[parent, OWNER], depth - 1
                    at = _past_space(data, at + 1, end)
                if depth == 0 or _byte(data, at, end) != _COMMA:
                    is_matched[row] = depth == 0 and at == end and cell - bounds[row] <= MAX_FIELDS
                    break
                at = _past_space(data, at + 1, end)
            # The next key, and a colon.
            previous, key = key, keys[key, link]
            if not _holds(data, at, end, keys, key):
                after = _past_string(data, at, end)
                if after > end or key_count == len(keys):
                    break
                key = _found(data, at, after, parent, keys, key_count, indexes[0])
                key_count, keys[previous, link] = max(key_count, key + 1), key
            at = _past_space(data, at + keys[key, LENGTH], end)
            goes_on = keys[key, ROW] != row + 1 and _byte(data, at, end) == _COLON
            keys[key, ROW] = row + 1
            at = _past_space(data, at + 1, end)
        if not is_matched[row]:
            cell, decimal_count = bounds[row], decimals_before
        bounds[row + 1] = cell
    return key_count, token_count, decimal_count


@kernel
def join(data: Bytes, spans: Ints, quoting: bool, text: Bytes, bounds: Ints) -> None:
    """Copy each span to `text`, with a comma after it. If `quoting`, integers become strings."""
    size = 0
    for k in range(len(spans)):
        start, length = spans[k, START], spans[k, LENGTH]
        quotes = quoting and (data[start] == _MINUS or _is_digit(data[start]))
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
def _word(data: Bytes, at: int, size: int) -> int:
    word = 0
    for i in range(size):  # an unsigned index lets the compiler make this one load
        word |= int(data[np.uint64(at + i)]) << 8 * i
    return word


@inlined
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _ZERO + 9


@inlined
def _past_space(data: Bytes, at: int, end: int) -> int:
    while at < end and data[np.uint64(at)] <= _SPACE and _SPACES >> data[np.uint64(at)] & 1:
        at += 1
    return at


@inlined
def _holds(data: Bytes, at: int, end: int, spans: Ints, span: int) -> bool:
    """Whether the bytes of this key or token stand at `at`."""
    start, length = spans[np.uint64(span), START], spans[np.uint64(span), LENGTH]
    if span == _ROOT or at + length > end:
        return False
    if length < 4:
        return _word(data, at, 2) == _word(data, start, 2) and (
            data[np.uint64(at + length - 1)] == data[np.uint64(start + length - 1)]
        )
    differences = _word(data, at + length - 4, 4) ^ _word(data, start + length - 4, 4)
    i = 0
    while differences == 0 and i < length - 4:
        differences, i = _word(data, at + i, 4) ^ _word(data, start + i, 4), i + 4
    return differences == 0


@inlined
def _note(spans: Ints, span: int, owner: int, start: int, end: int) -> None:
    spans[span, OWNER], spans[span, START], spans[span, LENGTH] = owner, start, end - start


@kernel
def _found(
    data: Bytes, start: int, end: int, owner: int, spans: Ints, count: int, index: Codes
) -> int:
    """The span with this owner and these bytes, or else a new one.

    The search is short whatever the bytes are. If it gives up, the same span is noted twice.
    """
    digest = owner
    for at in range(start, end - 3, 4):
        digest = (digest ^ _word(data, at, 4)) * 0x1E35A7BD_9E3779B1
    for at in range(max(start, end - 3), end):
        digest = digest << 8 ^ digest >> 40 ^ int(data[np.uint64(at)])
    for probe in range(_PROBES):
        place = ((digest * 0x1E35A7BD_9E3779B1 >> 36) + probe) & (len(index) - 1)
        span = int(index[place])
        if span == _ROOT:
            break
        is_like = spans[span, OWNER] == owner and spans[span, LENGTH] == end - start
        if is_like and _holds(data, start, end, spans, span):
            return span
    index[place] = count
    _note(spans, count, owner, start, end)
    for column in range(TOKEN_COLUMNS, spans.shape[1]):
        spans[count, column] = 0
    return count


@inlined
def _digits(data: Bytes, at: int, end: int, digits: int) -> tuple[int, int]:
    while at < end and _is_digit(data[np.uint64(at)]):
        digits, at = digits * 10 + (data[np.uint64(at)] - _ZERO), at + 1
    return digits, at


@inlined
def _number(data: Bytes, start: int, end: int) -> tuple[float, int]:
    """Its value and its end. Digits below 2**53 and a power of ten are both exact as floats."""
    is_negative = _byte(data, start, end) == _MINUS
    first = start + is_negative
    digits, point = _digits(data, first, end, 0)
    if point == first or (point > first + 1 and data[np.uint64(first)] == _ZERO):
        return 0.0, _FAILED
    at, places = point, 0
    if _byte(data, at, end) == _POINT:
        digits, at = _digits(data, at + 1, end, digits)
        places = at - point - 1
        if places == 0:
            return 0.0, _FAILED
    if _byte(data, at, end) | _LOWER_CASE == _EXPONENT:
        at += 1 + (_byte(data, at + 1, end) in (_PLUS, _MINUS))
        _, after = _digits(data, at, end, 0)
        return _LONG_DECIMAL, after if after > at else _FAILED
    if point - first + places >= len(_POWERS_OF_TEN) or digits >= EXACT_INTEGERS:
        return _LONG_DECIMAL if places else _A_TOKEN, at
    value = digits / _POWERS_OF_TEN[np.uint64(places)] * (1 - 2 * is_negative)
    return value if places else value + 0.0, at  # an integer has no negative zero


@inlined
def _past_missing(data: Bytes, at: int, end: int) -> int:
    if at + 4 <= end and _word(data, at, 4) == _NULL:
        return at + 4
    return at + 3 if at + 3 <= end and _word(data, at, 3) == _NAN else at


@kernel
def _past_string(data: Bytes, at: int, end: int) -> int:
    if _byte(data, at, end) != _QUOTE:
        return _FAILED
    at += 1
    while at < end and data[np.uint64(at)] != _QUOTE:
        if data[np.uint64(at)] == _BACKSLASH:
            at += 1
        at += 1
    return at + 1


@kernel
def _past_token(data: Bytes, at: int, end: int, depth: int) -> int:
    """The end of a string, a boolean or a list, if it is valid. That is for orjson to say."""
    if at + 4 <= end and _word(data, at, 4) == _TRUE:
        return at + 4
    if at + 5 <= end and _word(data, at, 5) == _FALSE:
        return at + 5
    if _byte(data, at, end) != _OPEN_LIST:
        return _past_string(data, at, end)
    inside, at = 1, at + 1
    while inside > 0 and at < end and depth + inside <= MAX_NESTING:
        byte = data[np.uint64(at)]
        inside += int(byte in (_OPEN_LIST, _OPEN)) - int(byte in (_CLOSE_LIST, _CLOSE))
        at = _past_string(data, at, end) if byte == _QUOTE else at + 1
    return _FAILED if inside else at
