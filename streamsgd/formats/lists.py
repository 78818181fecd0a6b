"""A list as one cell of text: `[]`, and then each item after a unit separator.

So its items pass wherever text does, as through a replay. To a linear model all lists are `[]`.
"""

import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

LIST = "[]"
MOST_ITEMS = 256
LIST_TYPES = list, tuple, set, frozenset, np.ndarray
_SEPARATOR = "\x1f"
_WITH_ITEMS = LIST + _SEPARATOR
_MOST_DEPTH = 32
_WHOLE = 2.0**53  # below which a float is the integer that it looks like


def list_cell(items: Iterable[Any]) -> str:
    if type(items) is list and {str}.issuperset(map(type, first := items[:MOST_ITEMS])):
        return _SEPARATOR.join([LIST, *first])
    return _SEPARATOR.join([LIST, *islice(_items(items, "", 0), MOST_ITEMS)])


def _items(value: Any, key: str, depth: int) -> Iterator[str]:
    """An object's are `key=value`."""
    if depth > _MOST_DEPTH or value is None:
        return
    if isinstance(value, dict):
        for name in sorted(value, key=str):
            yield from _items(value[name], f"{key}.{name}" if key else str(name), depth + 1)
    elif isinstance(value, LIST_TYPES):
        ordered = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        for item in islice(getattr(ordered, "flat", ordered), MOST_ITEMS):
            if not (isinstance(item, float) and item % 1 > 0):  # an embedding is passed quickly
                yield from _items(item, key, depth + 1)
    elif (text := _spelled(value)) is not None:
        yield f"{key}={text}" if key else text


def _spelled(value: object) -> str | None:
    """None for a fraction, which is a measurement and would never recur."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating | Decimal) and not math.isinf(number := float(value)):
        return str(int(number)) if number.is_integer() and abs(number) < _WHOLE else None
    return str(value)


def list_cells(column: pl.Series) -> pl.Series:
    """The same for a column of lists."""
    lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
    inner, item = getattr(lists.dtype, "inner", pl.Null()), pl.element()
    if inner.is_float():
        is_whole = (item == item.floor()) & (item.abs() < _WHOLE)
        whole = pl.when(is_whole).then(item.cast(pl.Int64, strict=False).cast(pl.String))
        item = whole.when(item.is_infinite()).then(item.cast(pl.String))
    elif not (inner.is_integer() or inner in (pl.String, pl.Categorical, pl.Enum)):
        cells = [None if items is None else list_cell(items) for items in lists.to_list()]
        return pl.Series(column.name, cells, pl.String)
    items = lists.list.head(MOST_ITEMS).list.eval(_SEPARATOR + item.cast(pl.String)).list.join("")
    return (LIST + items).alias(column.name)


def is_list(text: str) -> bool:
    return text.startswith(_WITH_ITEMS) or text == LIST


def items_in(cell: str) -> list[str]:
    return cell.split(_SEPARATOR)[1:]


def emptied(text: str) -> str:
    """Any other text stays as it is."""
    return LIST if text.startswith(_WITH_ITEMS) else text


def with_lists_emptied(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String or not (has_items := column.str.starts_with(_WITH_ITEMS)).any():
        return column
    return column.set(has_items.fill_null(False), LIST)


def with_lists_written(column: pl.Series) -> pl.Series:
    """For people, as `[a, b]`."""
    if column.dtype != pl.String or not (has_items := column.str.starts_with(_WITH_ITEMS)).any():
        return column
    items = column.str.strip_prefix(_WITH_ITEMS).str.replace_all(_SEPARATOR, ", ")
    return ("[" + items + "]").zip_with(has_items.fill_null(False), column)
