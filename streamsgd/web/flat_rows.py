"""A JSON list of flat messages straight to arrays, with no dictionary for each message.

This reads only what is sure to mean the same as it does to `Predictor.predict_records`, and words
no refusal. For any other body it gives None.
"""

import math
import struct
from collections.abc import Collection, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import orjson
from msgspec.structs import astuple

from streamsgd.compiled import Floats
from streamsgd.formats.lines import MAX_STRUCT_FIELDS

_MIN_ROWS = 8  # roughly; fewer are read as quickly through dictionaries
_Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]  # orjson rounds longer ones
_Scalar = str | _Integer | float | bool | None


class FlatRows(NamedTuple):
    numbers: Floats  # a row for each message, in the model's order; NaN where missing
    categories: list[list[Any]]  # each column's values as they were sent


class FlatReader:
    """Reads with the fields in the order that requests have lately had them. For one thread."""

    def __init__(self, numbers: Collection[str], categories: Collection[str]) -> None:
        self._numbers, self._categories = numbers, categories
        self._order = self._of_model = list(dict.fromkeys([*numbers, *categories]))
        self._decoder: _Decoder | None = None

    def read(self, body: bytes | bytearray) -> FlatRows | None:
        keys = _first_keys(body)
        if keys is None or len({*keys, *self._of_model}) > MAX_STRUCT_FIELDS:
            return None
        remaining = iter(self._order)
        if not all(key in remaining for key in keys):
            # The decoder waits for a second request, so that an order that never repeats gets none.
            self._order, self._decoder = self._reordered(keys), None
            return None
        try:
            self._decoder = self._decoder or _Decoder(self._order, self._numbers, self._categories)
        except ValueError:  # a name that it cannot have, which later requests may well lack
            self._order = self._of_model
            return None
        try:
            return self._decoder.decode(body)
        except ValueError:  # a value or a key that it does not take
            return None

    def _reordered(self, keys: Collection[str]) -> list[str]:
        """The keys, with each field that they lack after the one that it followed before."""
        kept = self._order
        if len({*keys, *kept}) > MAX_STRUCT_FIELDS:
            kept = self._of_model
        runs = {key: [key] for key in keys}
        order = run = list[str]()
        for name in kept:
            if name in runs:
                run = runs[name]
            else:
                run.append(name)
        return order + [name for run in runs.values() for name in run]


def _first_keys(body: bytes | bytearray) -> Collection[str] | None:
    """None unless the body is a long list, whose first message ends at the first closing brace."""
    if not body.startswith(b"[") or (end := body.find(b"}") + 1) * _MIN_ROWS > len(body):
        return None
    try:
        first = orjson.loads(body[1:end])
    except orjson.JSONDecodeError:
        return None
    return first if isinstance(first, dict) else None


class _Decoder:
    def __init__(
        self, order: Sequence[str], numbers: Collection[str], categories: Collection[str]
    ) -> None:
        if "op" in order:
            raise ValueError("the messages may be change events")
        attributes = {name: f"f{place}" for place, name in enumerate(order)}
        fields = [
            (attribute, float | None, math.nan) if name in numbers else (attribute, _Scalar, None)
            for name, attribute in attributes.items()
        ]
        row: Any = msgspec.defstruct(
            "Row",
            fields,
            rename={attribute: name for name, attribute in attributes.items()},
            forbid_unknown_fields=True,  # skipped, they would escape the checks on text and depth
            gc=False,
        )
        self._decode = msgspec.json.Decoder(list[row]).decode
        # "?" takes any value, so a whole row is packed in one call, at eight bytes a field.
        self._pack = struct.Struct("".join("d" if n in numbers else "?7x" for n in order)).pack
        places = {name: place for place, name in enumerate(order)}
        self._width, self._places = len(order), np.array([places[n] for n in numbers], np.int64)
        self._categories = [attrgetter(attributes[name]) for name in categories]

    def decode(self, body: bytes | bytearray) -> FlatRows:
        rows = self._decode(body)
        return FlatRows(self._numbers(rows), [list(map(get, rows)) for get in self._categories])

    def _numbers(self, rows: list[msgspec.Struct]) -> Floats:
        try:
            packed = b"".join(starmap(self._pack, map(astuple, rows)))
        except struct.error:  # a null, which NumPy reads as NaN
            cells = np.array(list(map(astuple, rows)), object)
            return cells.take(self._places, axis=1).astype(float)
        return np.ndarray((len(rows), self._width), float, packed).take(self._places, axis=1)
