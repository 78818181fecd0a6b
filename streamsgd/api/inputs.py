"""NumPy, pandas and Polars data, and lists of dicts, as the tables that the engine takes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from streamsgd.compiled import Ints
from streamsgd.errors import UsageError, quoted
from streamsgd.formats.records import table_of
from streamsgd.formats.table import Table
from streamsgd.sources.parquet import flattened

# Columns that are given beside X, by name: the argument, and its values or else None for ones.
Apart = dict[str, tuple[str, Any]]
_CELLS_AT_ONCE = 1 << 16


@dataclass
class SparseRows:
    """A SciPy matrix of compressed rows. Only its `dense` columns ever have their zeros."""

    matrix: Any
    dense: Ints
    names: Callable[[Iterable[int]], list[str]]  # of columns

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def frame(self) -> pl.DataFrame:
        numbers = self.matrix[:, self.dense].toarray()
        return pl.DataFrame(columns_of_matrix(self.names(self.dense), numbers))

    def completed(self, table: Table, rows: Ints) -> Table:
        """A table of these rows' dense columns, with their other cells added."""
        rest, width = self.matrix[rows], len(table.names)
        rest.data[np.isin(rest.indices, self.dense)] = 0.0
        rest.sum_duplicates()
        rest.eliminate_zeros()
        used, fields = np.unique(rest.indices, return_inverse=True)
        bounds, at = rest.indptr + np.arange(len(rows) + 1) * width, rest.indptr[:-1].repeat(width)
        return replace(
            table,
            names=(*table.names, *self.names(used.tolist())),
            starts=bounds[:-1],
            ends=bounds[1:],
            fields=np.insert(fields + width, at, table.fields).astype(np.int32),
            values=np.insert(rest.data, at, table.values),
        )


def record_of(row: Any) -> dict[Any, Any]:
    """Any mapping, or a pandas row, as a dict."""
    if not hasattr(row, "items"):
        raise UsageError(f"A row is a dict of features, not {type(row).__name__}.")
    return dict(row.items())


def unusable(why: object) -> UsageError:
    return UsageError(f"This row can't be used: {why}.")


def are_records(rows: Any) -> bool:
    return isinstance(rows, Sequence) and (not rows or isinstance(rows[0], Mapping))


def table_of_records(records: Iterable[Any]) -> Table:
    if (table := table_of(records)).faults:
        raise unusable(table.faults[min(table.faults)])
    return table


def is_frame(rows: Any) -> bool:
    return isinstance(rows, pl.DataFrame) or _is_pandas(rows, "DataFrame")


def is_series(row: Any) -> bool:
    return _is_pandas(row, "Series")


def is_array(rows: Any) -> bool:
    """Whether its columns have no names."""
    return not (is_frame(rows) or isinstance(rows, (Mapping, SparseRows)) or are_records(rows))


def is_numeric(dtype: Any) -> bool:
    """Of a column in pandas or Polars."""
    if isinstance(dtype, pl.DataType):
        return dtype.is_numeric() or dtype == pl.Boolean
    return dtype.kind in "fiub"


def is_category(dtype: Any) -> bool:
    return isinstance(dtype, (pl.Categorical, pl.Enum)) or _is_pandas(dtype, "CategoricalDtype")


def categories_of(rows: Any) -> list[str]:
    """The columns whose type says that they are categories, even if those are numbers."""
    types = zip(rows.columns, rows.dtypes, strict=True) if is_frame(rows) else ()
    return [str(name) for name, dtype in types if is_category(dtype)]


def named_table(rows: Any, apart: Apart) -> Table:
    """Of records, a data frame or a dict of columns."""
    if isinstance(rows, SparseRows):
        return rows.completed(named_table(rows.frame(), apart), np.arange(len(rows)))
    if are_records(rows):
        more = zip(*(column.to_list() for column in _given(apart, len(rows))), strict=True)
        whole = (record_of(x) | dict(zip(apart, own, strict=True)) for x, own in zip(rows, more))  # noqa: B905
        return table_of_records(whole if apart else rows)
    named = rows.to_dict() if isinstance(rows, pl.DataFrame) else rows
    columns = [part for name, cells in named.items() for part in columns_of(str(name), cells)]
    return _table_of_columns(columns, apart, len(columns[0]) if columns else len(rows))


def tables_of_matrix(names: list[str], matrix: np.ndarray, apart: Apart) -> Iterator[Table]:
    """One table; but floats to be learned come in pieces, which stay in the cache."""
    rows = len(matrix)
    given = [np.ones(rows) if cells is None else cells for _, cells in apart.values()]
    are_floats = all(type(a) is np.ndarray and a.dtype.kind == "f" for a in (matrix, *given))
    fit = are_floats and all(a.shape == (rows,) for a in given) and apart.keys().isdisjoint(names)
    if not fit:
        yield _table_of_columns(columns_of_matrix(names, matrix), apart, rows)
    elif not apart:
        yield Table.of_matrix(names, matrix)
    else:
        step = _CELLS_AT_ONCE // (len(names) + 4) + 1
        for start in range(0, rows, step):
            numbers = np.column_stack([a[start : start + step] for a in (matrix, *given)])
            yield Table.of_matrix([*names, *apart], numbers)


def _table_of_columns(columns: list[pl.Series], apart: Apart, rows: int) -> Table:
    columns = [column for column in columns if column.name not in apart] + _given(apart, rows)
    try:
        return Table.of(pl.DataFrame(columns)) if columns else Table.empty(rows)
    except pl.exceptions.PolarsError:
        raise UsageError("The columns must have distinct names and one length.") from None


def _given(apart: Apart, rows: int) -> list[pl.Series]:
    return [
        _column_of(name, np.ones(rows) if cells is None else cells, rows, argument)
        for name, (argument, cells) in apart.items()
    ]


def matrix_of(rows: Any) -> np.ndarray:
    if hasattr(rows, "tocsr"):
        raise UsageError("Give a sparse matrix to the estimators of streamsgd.sklearn.")
    matrix = np.asarray(rows)
    if matrix.ndim != 2:
        raise UsageError(
            f"X must have a row for each example and a column for each feature, and it has "
            f"{matrix.ndim} dimensions. For a single feature, use X.reshape(-1, 1)."
        )
    return matrix


def columns_of_matrix(names: Sequence[str], matrix: np.ndarray) -> list[pl.Series]:
    pairs = zip(names, matrix.T, strict=True)
    return [part for name, cells in pairs for part in columns_of(name, cells)]


def renamed_columns(names: Sequence[str], rows: Any) -> list[pl.Series]:
    """Of a data frame, or of an array of any objects."""
    if not is_frame(rows):
        return columns_of_matrix(names, matrix_of(np.asarray(rows, object)))
    columns = rows if isinstance(rows, pl.DataFrame) else (cells for _, cells in rows.items())
    return [part for pair in zip(names, columns, strict=True) for part in columns_of(*pair)]


def columns_of(name: str, cells: Any) -> list[pl.Series]:
    """One column of numbers or text; several if the cells are nested objects."""
    _require_many(cells, quoted(name))
    if isinstance(cells, pl.Series):
        return list(flattened(cells.alias(name)))
    if is_series(cells):
        is_plain = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "fiub"
        cells = cells.to_numpy() if is_plain else cells.astype(object).where(cells.notna(), None)
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiubU":
        cells = cells.astype(float, copy=False) if cells.dtype.kind == "f" else cells
        return list(flattened(pl.Series(name, cells)))
    table = table_of_records({name: cell} for cell in cells)
    return table.frame().get_columns() or [pl.Series(name, [None] * table.rows, pl.Float64)]


def _column_of(name: str, cells: Any, rows: int, what: str) -> pl.Series:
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


def _is_pandas(value: object, kind: str) -> bool:
    """pandas is not a dependency, and whoever passes its objects has imported it."""
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))
