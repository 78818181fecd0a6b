"""NumPy, pandas and Polars data, and lists of dicts, as the frames that the engine takes."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from streamsgd.errors import UsageError, quoted
from streamsgd.formats.fields import UnreadableError, flatten
from streamsgd.formats.table import Fields, frame_of
from streamsgd.sources.parquet import flattened


def record_of(row: Any) -> dict[Any, Any]:
    """Any mapping, or a pandas row, as a dict."""
    if not hasattr(row, "items"):
        raise UsageError(f"A row is a dict of features, not {type(row).__name__}.")
    return dict(row.items())


def fields_of(record: Mapping[Any, Any]) -> Fields:
    try:
        return flatten(record_of(record))
    except UnreadableError as error:
        raise UsageError(f"This row can't be used: {error}.") from None


def named_frame(rows: Any) -> tuple[pl.DataFrame, int] | None:
    """The rows and their count, unless their columns have no names."""
    if isinstance(rows, pl.DataFrame):
        return pl.DataFrame([part for c in rows for part in _plain(c)]), rows.height
    if isinstance(rows, Mapping) or _is_pandas(rows, "DataFrame"):
        columns = [part for name, cells in rows.items() for part in columns_of(str(name), cells)]
        try:
            frame = pl.DataFrame(columns)
        except pl.exceptions.PolarsError:
            raise UsageError("The columns must have distinct names and one length.") from None
        return frame, frame.height if isinstance(rows, Mapping) else len(rows)
    if isinstance(rows, Sequence) and (not rows or isinstance(rows[0], Mapping)):
        return frame_of([fields_of(record) for record in rows]), len(rows)
    return None


def matrix_of(rows: Any) -> np.ndarray:
    matrix = np.asarray(rows)
    if matrix.ndim != 2:
        raise UsageError(
            f"X must have a row for each example and a column for each feature, and it has "
            f"{matrix.ndim} dimensions. For a single feature, use X.reshape(-1, 1)."
        )
    return matrix


def frame_of_matrix(names: Sequence[str], matrix: np.ndarray) -> pl.DataFrame:
    pairs = zip(names, matrix.T, strict=True)
    return pl.DataFrame([part for name, cells in pairs for part in columns_of(name, cells)])


def columns_of(name: str, cells: Any) -> list[pl.Series]:
    """One column of numbers or text; several if the cells are nested objects."""
    _require_many(cells, quoted(name))
    if isinstance(cells, pl.Series):
        return _plain(cells.alias(name))
    if _is_pandas(cells, "Series"):
        is_plain = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "fiub"
        cells = cells.to_numpy() if is_plain else cells.astype(object).where(cells.notna(), None)
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiubU":
        cells = cells.astype(float, copy=False) if cells.dtype.kind == "f" else cells
        return _plain(pl.Series(name, cells))
    records = [fields_of({name: cell}) for cell in cells]
    return frame_of(records).get_columns() or [pl.Series(name, [None] * len(records), pl.Float64)]


def column_of(name: str, cells: Any, rows: int, what: str) -> pl.Series:
    """The target or the weights."""
    _require_many(cells, what)
    if getattr(cells, "ndim", 1) != 1 or isinstance(cells, pl.DataFrame):
        cells = np.asarray(cells).reshape(-1)
    if len(cells) != rows:
        raise UsageError(f"X has {rows:,} rows, and {what} has {len(cells):,} values.")
    return columns_of(name, cells)[0]


def _require_many(cells: Any, what: str) -> None:
    if isinstance(cells, str) or not isinstance(cells, Iterable):
        raise UsageError(f"{what} must have a value for each row, and it is just {quoted(cells)}.")


def _plain(column: pl.Series) -> list[pl.Series]:
    return [part.fill_nan(None) if part.dtype.is_float() else part for part in flattened(column)]


def _is_pandas(value: object, kind: str) -> bool:
    """pandas is not a dependency, and whoever passes its objects has imported it."""
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))
