"""Fields' names, which are dotted where the fields are nested in objects."""

import csv
from collections.abc import Iterable


def names_in(text: str) -> list[str]:
    """The text is a row of CSV, so a name that holds a comma goes in quotes."""
    return [name.strip() for row in csv.reader(text.splitlines()) for name in row if name.strip()]


def covers(names: Iterable[str], column: str) -> bool:
    """Whether the column is named, itself or through an object that it is nested in."""
    return any(column == name or column.startswith(name + ".") for name in names)


def has_field(columns: Iterable[str], name: str) -> bool:
    return any(covers([name], column) for column in columns)
