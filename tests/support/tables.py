"""Tables as plain rows, to compare with what each message means on its own."""

from streamsgd.formats.format import MAX_MESSAGE_BYTES
from streamsgd.formats.records import UnreadableError
from streamsgd.formats.table import Table
from streamsgd.formats.text import spellings_of

SKIPPED = "skipped"


def rows_of(table: Table) -> list[dict | str]:
    """For each row its fields, its fault or SKIPPED."""
    names = [name for name in table.names if name is not None]
    assert len(set(names)) == len(names)
    rows = [table.record(row) for row in range(table.rows)]
    for row, why in (*table.faults.items(), *((row, SKIPPED) for row in table.skipped)):
        assert rows[row] == {}
        rows[row] = why
    return rows


def meaning_of(value: bytes | None, fields_of) -> dict | str:
    if len(value or b"") > MAX_MESSAGE_BYTES:
        return f"the message has more than {MAX_MESSAGE_BYTES:,} bytes"
    try:
        fields = None if value is None else fields_of(value)
    except UnreadableError as error:
        return str(error)
    return SKIPPED if fields is None else fields


def assert_same(
    row: dict | str, expected: dict | str, value: bytes | None = None, spelled: bool = False
) -> None:
    """Equal to the bit, except that a number may have become its spelling if that is allowed."""
    if isinstance(row, dict) and isinstance(expected, dict):
        for name, cell in expected.items():
            if spelled and isinstance(row.get(name), str) and not isinstance(cell, str):
                expected[name] = spellings_of([cell])[0]
        row, expected = (repr(sorted(fields.items())) for fields in (row, expected))
    assert row == expected, value
