"""Lays messages out as lines for the JSON library, and counts what it should find in each.

The library ignores a field that it was not told of, and fails a whole batch for one bad line.
The count shows the first, and lines that would plainly fail are blanked to avoid the second.
A value that is not null counts one, and a nested object one more, so that it can't pass for text.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import orjson

from streamsgd.compiled import Bytes, Ints
from streamsgd.formats.counting import (
    LOOK_AHEAD,
    UNFIT,
    blank,
    estimate,
    find_signs,
    lay_out,
    recount,
)
from streamsgd.formats.fields import (
    MAX_MESSAGE_BYTES,
    UnreadableError,
    parse_object,
)
from streamsgd.formats.messages import Messages

# msgspec finds a key at once if it is the next field, and otherwise by a search of them all.
MAX_STRUCT_FIELDS = 500

_PLAIN_KEY = re.compile(r'[^"\\\0-\x1f]*')


class Lines:
    """`counts[i]` is at least the count of line `i`, or UNFIT if the line is blanked to `{}`."""

    def __init__(self, messages: Messages) -> None:
        usable = np.where(messages.lengths > MAX_MESSAGE_BYTES, 0, messages.lengths)
        self._bounds = np.zeros(len(messages) + 1, np.int64)
        np.cumsum(np.maximum(usable, 2) + 1, out=self._bounds[1:])
        self._text = np.empty(self._bounds[-1] + LOOK_AHEAD, np.uint8)
        self.counts = np.empty(len(messages), np.int64)
        lay_out(messages.data, messages.starts, usable, self._bounds, self._text)
        signs = np.empty_like(self._text)
        find_signs(self._text, signs)
        estimate(self._bounds, self._text, signs, self.counts)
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
        recount(rows, self._bounds, self._text, self.counts, lists, ends)
        # The library will not see what the lists held, but a fault there is the message's fault.
        if ends[-1] and not _are_valid(lists[: ends[-1]]):
            for i, row in enumerate(rows.tolist()):
                if not _are_valid(lists[ends[i] : ends[i + 1]]):
                    self._blank(row)

    def blank_invalid(self, keys: Collection[str]) -> None:
        """Find the invalid lines that counting can't, at the price of parsing each."""
        parse = _quick_parser(tuple(keys))
        text = self._text.data
        for row, (start, end) in enumerate(pairwise(self._bounds.tolist())):
            try:
                parse(text[start:end])
            except ValueError:
                if not _is_json(text[start:end]):
                    self._blank(row)

    def _blank(self, row: int) -> None:
        self.counts[row] = blank(self._text[self._bounds[row] : self._bounds[row + 1] - 1])


@lru_cache(maxsize=16)
def _quick_parser(keys: tuple[str, ...]) -> Callable[[memoryview], object]:
    """Parses an object that has only these keys in half the time, as it builds no dictionary."""
    names = {f"f{i}": key for i, key in enumerate(keys) if _PLAIN_KEY.fullmatch(key)}
    if len(names) > MAX_STRUCT_FIELDS:
        return orjson.loads
    fields = [(name, Any, None) for name in names]
    line = msgspec.defstruct("Line", fields, rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(line).decode


def _is_json(text: bytes | memoryview) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def _are_valid(lists: Bytes) -> bool:
    """Whether these lists, each followed by a comma, are JSON."""
    return _is_json(b"[%b0]" % lists.tobytes())
