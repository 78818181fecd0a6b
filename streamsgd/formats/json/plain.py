"""JSON objects as they stand, with no envelope taken off: one by orjson, or many by the loop."""

import re
from codecs import BOM_UTF8
from functools import cached_property
from typing import Any, cast

import numpy as np
import orjson
import polars as pl

from streamsgd.compiled import Bytes, Flags, Floats, Ints
from streamsgd.formats.json import loop
from streamsgd.formats.lists import MOST_ITEMS, list_cell
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import MAX_NAME_LENGTH, UnreadableError
from streamsgd.formats.table import Table, Texts

_MANY_DECIMALS = 5000
_MOST_KEYS = 1 << 16
# Python writes NaN and Infinity, which orjson refuses, and it rounds integers beyond 64 bits.
_MAY_NEED_MENDING = re.compile(rb"NaN|Infinity|[0-9]{19}")
_STRING_OR_ODD_NUMBER = re.compile(
    rb'"(?:[^"\\]|\\.)*+"?|(?<![-+.\w])(NaN|-?Infinity|-?[1-9][0-9]{18,}+)(?![.eE]|\s*:)', re.DOTALL
)
_MENDED = {b"NaN": b"null", b"Infinity": b'"inf"', b"-Infinity": b'"-inf"'}


def parse_object(body: bytes) -> dict[str, Any]:
    if _MAY_NEED_MENDING.search(body):
        body = _STRING_OR_ODD_NUMBER.sub(_mended, body)
    try:
        parsed = orjson.loads(body.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        cause = f"is not one JSON object: {error}" if body.strip() else "is empty"
        is_text = body.decode(errors="ignore").encode() == body
        raise UnreadableError(f"the message {cause if is_text else 'is not UTF-8 text'}") from None
    if not isinstance(parsed, dict):
        kind = "list" if isinstance(parsed, list) else "value"
        raise UnreadableError(f"the message is a bare JSON {kind}, not an object")
    return parsed


def _mended(match: re.Match[bytes]) -> bytes:
    return _MENDED.get(match[1], b'"%b"' % match[1]) if match[1] else match[0]


def read_objects(bodies: Messages) -> tuple[Table, Flags]:
    """A row for each body, and which of them are right."""
    data, rows = bodies.data, len(bodies)
    first, ends = bodies.starts.min(initial=len(data)), bodies.starts + bodies.lengths
    used = data[first : ends.max(initial=0)]
    most = loop.count_colons(used) + 2  # each key, and so each cell, needs one
    keys = np.empty((min(most, _MOST_KEYS), loop.KEY_COLUMNS), np.int64)
    tokens, decimals = (np.empty((most, loop.TOKEN_COLUMNS), np.int64) for _ in range(2))
    keys[0] = tokens[0] = 0
    indexes = np.zeros((2, 1 << len(keys).bit_length()), np.int32)
    fields, values = np.empty(most, np.int32), np.empty(most)
    bounds, is_right = np.zeros(rows + 1, np.int64), np.empty(rows, bool)
    out = keys, tokens, indexes, decimals, fields, values, bounds, is_right
    key_count, token_count, decimal_count = loop.scan(data, bodies.starts, bodies.lengths, out)
    keys, tokens, decimals = keys[1:key_count], tokens[1:token_count], decimals[:decimal_count]
    names = _names(*_parsed(data, keys), keys[:, loop.OWNER].tolist())
    bad_texts = np.empty(len(tokens), bool)
    loop.find_doubtful(data, tokens, bad_texts)
    bad_texts[bad_texts.copy()] = _parsed(data, tokens[bad_texts], quoting=True)[1]
    numbers = values[decimals[:, loop.OWNER]] = _numbers(data, decimals)
    is_right[bounds.searchsorted(decimals[~np.isfinite(numbers), loop.OWNER], "right") - 1] = False
    cells = bounds[:-1], bounds[1:], fields[: bounds[-1]], values[: bounds[-1]]
    owners = tokens[:, loop.OWNER].astype(np.int32)
    table = Table((None, *names), *cells, _Tokens(data, tokens), owners)
    if None in names or bad_texts.any():
        bad_keys = np.array([False, *(name is None for name in names)], int)
        is_right &= table.marks(bad_keys, bad_texts.astype(int), of_missing=True) == 0
    return table, is_right


class _Tokens(Texts):
    """They are read only when asked for, which ids and times in unused fields never are."""

    def __init__(self, data: Bytes, spans: Ints) -> None:
        self._data, self._spans = data, spans

    def take(self, indexes: Ints) -> list[str]:
        texts, _ = _parsed(self._data, self._spans[indexes], quoting=True)
        for j in np.flatnonzero(self._data[self._spans[indexes, loop.START]] == ord("[")).tolist():
            if any(map(_may_be_rounded, texts[j][:MOST_ITEMS])):
                start, length = self._spans[indexes[j], [loop.START, loop.LENGTH]]
                written = self._data[start : start + length].tobytes()
                texts[j] = parse_object(b'{"":%b}' % written)[""]
            texts[j] = list_cell(texts[j])
        return texts

    def encoded(self, indexes: Ints) -> tuple[Bytes, Ints, Ints]:
        """Most stand in their messages just so, between quotes or without."""
        spans = self._spans[indexes]
        if not loop.are_literal(self._data, spans):
            return super().encoded(indexes)
        quotes = self.were_strings(indexes)
        return self._data, spans[:, loop.START] + quotes, spans[:, loop.LENGTH] - 2 * quotes

    def were_strings(self, indexes: Ints) -> Flags:
        return np.asarray(self._data[self._spans[indexes, loop.START]] == ord('"'))

    @cached_property
    def all(self) -> list[str]:
        return self.take(np.arange(len(self._spans)))


def _may_be_rounded(item: object) -> bool:
    """Whether it may be, or hold, an integer that was too long for orjson."""
    return abs(item) > 1e18 if isinstance(item, float) else isinstance(item, list | dict)


def _names(keys: list[str], is_invalid: Flags, owners: list[int]) -> list[str | None]:
    """The dotted name of each key. None if it is invalid, or another key has the same."""
    names: list[str | None] = []
    taken: set[str | None] = set()
    for key, is_bad, owner in zip(keys, is_invalid.tolist(), owners, strict=True):
        name = f"{names[owner - 1] or ''}.{key}" if owner else key
        names.append(None if is_bad or name in taken or len(name) > MAX_NAME_LENGTH else name)
        taken.add(names[-1])
    return names


def _numbers(data: Bytes, spans: Ints) -> Floats:
    """Polars is the quicker on many, and lets go of the interpreter meanwhile."""
    if len(spans) < _MANY_DECIMALS:
        numbers, is_invalid = _parsed(data, spans)
        return np.array(
            [np.nan if n == "" else n for n in numbers] if is_invalid.any() else numbers
        )
    text, bounds = _joined(data, spans, quoting=False)
    form: dict[str, Any] = {
        "has_header": False,
        "eol_char": ",",
        "separator": ";",
        "quote_char": None,
    }
    return pl.read_csv(text[: bounds[-1]].tobytes(), schema={"": pl.Float64}, **form)[""].to_numpy()


def _joined(data: Bytes, spans: Ints, quoting: bool) -> tuple[Bytes, Ints]:
    text = np.empty(spans[:, loop.LENGTH].sum() + len('"",') * len(spans), np.uint8)
    bounds = np.zeros(len(spans) + 1, np.int64)
    loop.join(data, spans, quoting, text, bounds)
    return text, bounds


def _parsed(data: Bytes, spans: Ints, quoting: bool = False) -> tuple[list[Any], Flags]:
    """What orjson makes of each span, and which are invalid. Without those it takes one call."""
    (text, bounds), is_invalid = _joined(data, spans, quoting), np.zeros(len(spans), bool)

    def between(first: int, end: int) -> list[Any]:
        listed = text.data[bounds[first] : bounds[end] - 1]
        try:
            return cast(list[Any], orjson.loads(b"".join((b"[", listed, b"]"))))
        except orjson.JSONDecodeError:
            if (middle := (first + end) // 2) > first:
                return between(first, middle) + between(middle, end)
            is_invalid[first] = True
            return [""]

    return between(0, len(spans)) if len(spans) else [], is_invalid
