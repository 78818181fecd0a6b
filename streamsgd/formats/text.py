"""Between numbers and text: a number and its plain spelling mean the same."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.formats.lists import emptied

MAX_LABEL_LENGTH = 256
MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "none", "nil", "missing", "\\n"}
    | {"?", ".", "..", "-", "--", "\u2013", "\u2014"}
    | {"#n/a", "#na", "#null!", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
_PROBED_ROWS = 1000
_FEW = 8


def spelled(column: pl.Series) -> pl.Series:
    """The column as text, with numbers in their shortest form and without an exponent."""
    if not column.dtype.is_float():
        return column.cast(pl.String)
    text, numbers = column.alias("").cast(pl.String), column.to_numpy()
    # What needs mending is asked of the numbers, which is far quicker than searching the text.
    sizes = np.abs(numbers)
    if (sizes == np.floor(sizes)).any():
        text = text.str.strip_suffix(".0")
    rows = np.flatnonzero((sizes >= 1e13) | (sizes < 1e-4) & ((sizes > 0) | np.signbit(numbers)))
    if len(rows):
        odd = text.gather(rows).replace("-0", "0")
        exponents = odd.filter(odd.str.contains("e", literal=True)).unique()
        plain = {t: np.format_float_positional(float(t), trim="-") for t in exponents}
        text = text.scatter(rows, odd.replace(plain) if plain else odd)
    return text.alias(column.name)


def label_of(text: str) -> str:
    return (emptied(text) if text[:1] == "[" else text).strip()[:MAX_LABEL_LENGTH]


def is_marker(text: str) -> bool:
    """Whether it is a usual way to say that there is no value."""
    return text.strip().lower() in MISSING


def as_numbers(column: pl.Series) -> tuple[pl.Series, Ints]:
    """The column as floats, and the rows whose text is no number. Empty text is missing."""
    if not isinstance(dtype := column.dtype, pl.String):
        is_float = isinstance(dtype, pl.Float64)
        return column if is_float else column.cast(pl.Float64), np.empty(0, np.int64)
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return numbers, np.empty(0, np.int64)
    rows = (numbers.is_null() & column.is_not_null()).arg_true()
    retried = by_distinct(column.gather(rows), _as_lenient_numbers)
    not_numbers = rows.filter(retried.is_null()).to_numpy().astype(np.int64)
    return numbers.scatter(rows, retried) if retried.count() else numbers, not_numbers


def _as_lenient_numbers(text: pl.Series) -> pl.Series:
    text = text.str.strip_chars().str.to_lowercase()
    return text.replace(["true", "false", ""], ["1", "0", "nan"]).cast(pl.Float64, strict=False)


def by_distinct(text: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """`convert`, which keeps nulls and the order, is given each value once if values recur."""
    if len(text) < 4 * _PROBED_ROWS or text.head(_PROBED_ROWS).n_unique() > _PROBED_ROWS / 4:
        return convert(text)
    distinct = text.unique().drop_nulls()
    converted = convert(distinct)
    if converted.equals(distinct, check_dtypes=True):
        return text
    if not converted.count():
        return converted.clear(len(text))
    return converted.gather(text.cast(pl.Enum(distinct)).to_physical())


def numbers_in(texts: Sequence[str]) -> list[float | None]:
    """NaN for text that stands for a missing value, and None for a word."""
    return _converted(_numbers, texts)


def spellings_of(numbers: Sequence[float]) -> list[str]:
    return _converted(spelled, numbers)


def _numbers(column: pl.Series) -> pl.Series:
    return as_numbers(column)[0]


def _converted(convert: Callable[[pl.Series], pl.Series], cells: Sequence[Any]) -> list[Any]:
    """A call of Polars costs more than a whole row does, so a few cells are remembered."""
    if len(cells) > _FEW:
        return convert(pl.Series(cells)).to_list()
    return [_remembered(convert, cell) for cell in cells]


@lru_cache(maxsize=1024)
def _remembered(convert: Callable[[pl.Series], pl.Series], cell: Any) -> Any:
    return convert(pl.Series([cell]))[0]
