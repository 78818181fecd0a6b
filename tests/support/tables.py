"""Tables as plain rows, to compare with what each message means on its own."""

from functools import cache

import polars as pl

from streamsgd.formats.fields import UnreadableError
from streamsgd.formats.table import Table, spelled

SKIPPED = "skipped"


def rows_of(table: Table) -> list[dict | str]:
    """For each row its fields, its fault or SKIPPED."""
    assert table.frame.height == table.rows or not table.frame.width
    assert set(table.frame.dtypes) <= {pl.Float64, pl.String}
    rows = [{} for _ in range(table.rows)]
    for column in table.frame.get_columns():
        for row, cell in zip(rows, column.to_list(), strict=True):
            if cell is not None:
                row[column.name] = cell
    for row, why in (*table.faults.items(), *((row, SKIPPED) for row in table.skipped)):
        assert rows[row] == {}
        rows[row] = why
    return rows


def meaning_of(value: bytes | None, fields_of) -> dict | str:
    try:
        fields = None if value is None else fields_of(value)
    except UnreadableError as error:
        return str(error)
    return SKIPPED if fields is None else fields


@cache
def _spelling(cell: float | str) -> str:
    return spelled(pl.Series([cell]))[0]


def assert_same(row: dict | str, expected: dict | str, value: bytes | None = None) -> None:
    """Equal to the bit, except that a number may have become its spelling."""
    if isinstance(row, dict) and isinstance(expected, dict):
        expected = {
            name: _spelling(cell) if isinstance(row.get(name), str) else cell
            for name, cell in expected.items()
        }
        row, expected = (repr(sorted(fields.items())) for fields in (row, expected))
    assert row == expected, value
