"""Reading a few Python mappings without a table, for as long as nothing in them is unusual."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from streamsgd.formats.fields import cell_of, flatten
from streamsgd.formats.table import label_of

# What the functions here raise where only a table can say what a record means.
UNUSUAL = (struct.error, LookupError, TypeError, ValueError, AttributeError, OverflowError)


def getter(names: Sequence[Any]) -> Callable[[Mapping[Any, Any]], Sequence[Any]]:
    """Like `itemgetter`, but it gives a sequence however few the names are."""
    if len(names) > 1:
        return itemgetter(*names)
    if names:
        [name] = names
        return lambda record: (record[name],)
    return lambda record: ()


def packer(names: Sequence[str]) -> Callable[[Mapping[str, Any]], bytes]:
    """A function that gives a record's numbers as doubles, NaN where missing."""
    pack, values_of = struct.Struct(f"{len(names)}d").pack, getter(names)

    def packed(record: Mapping[str, Any]) -> bytes:
        try:
            return pack(*values_of(record))
        except (KeyError, struct.error):
            fields = flat(record)
            return pack(*[fields.get(name, math.nan) for name in names])

    return packed


def label_in(record: Mapping[str, Any], name: str) -> str:
    """The category as it is learned; empty if there is none."""
    value = record.get(name)
    return label_for(flat(record).get(name) if value is None else value)


def label_for(value: object) -> str:
    if isinstance(value, dict):
        raise TypeError("an object is no category")
    cell = cell_of(value)
    if isinstance(cell, float):
        return label_of(np.format_float_positional(cell + 0.0, trim="-"))
    return label_of(cell or "")


def flat(record: Mapping[str, Any]) -> Mapping[str, Any]:
    if "op" in record:
        raise LookupError("it may be a change event")
    return flatten(record)
