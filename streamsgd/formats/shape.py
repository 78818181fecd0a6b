"""The fields that messages are expected to have, so that Polars can parse a batch of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, TypeAlias, cast

import numpy as np
import polars as pl

from streamsgd.compiled import Flags, Ints
from streamsgd.formats import connect
from streamsgd.formats.fields import MAX_FIELDS
from streamsgd.formats.lines import Lines
from streamsgd.formats.table import EXACT_INTEGERS, check_size, spelled

Tree: TypeAlias = dict[str, "bool | Tree"]  # by key: whether it holds text, or the keys inside it

_RARE_WORDS = 0.1


class Shape:
    """A guess that only speed depends on: `parse` names every line that does not fit it."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._schema = _schema_of(tree)
        self._fields = sum(1 for _ in _names(tree))
        self.rows_parsed = 0

    def extended(self, messages: Iterable[Mapping[str, Any]]) -> "Shape":
        """A shape that these messages fit too, or this one if they add nothing."""
        tree, votes = deepcopy(self._tree), defaultdict[str, list[bool]](list)
        known = set(_names(tree))
        names = set(known)
        for message in messages:
            if not connect.is_wrapped(message):
                _extend(tree, message, names, votes)
        # A rare word in a new field is likelier a bad message than a reason to read it as text.
        texts = {n for n, v in votes.items() if np.mean(v) > (0 if n in known else _RARE_WORDS)}
        tree = _with_texts(tree, texts)
        return self if tree == self._tree else Shape(tree)

    def parse(self, lines: Lines) -> tuple[pl.DataFrame, Ints]:
        """A row for each line, and the rows that are not to be trusted."""
        check_size(len(lines), self._fields)
        frame = self._read(lines) if self._tree else None
        if frame is None:
            return pl.DataFrame(), np.arange(len(lines))
        self.rows_parsed += len(lines)
        found = np.zeros(len(lines), np.int64)
        columns = dict(_counted_columns(frame, found))
        lines.count_exactly(lines.readable(np.flatnonzero(found != lines.counts)))
        misfit = (found != lines.counts) | self._may_be_wrapped(frame, found)
        for column in columns.values():
            if (misread := _misread(column)) is not None:
                misfit |= misread.fill_null(False).to_numpy()
        is_flat = list(columns) == frame.columns
        return frame if is_flat else pl.DataFrame(columns), np.flatnonzero(misfit)

    def _read(self, lines: Lines) -> pl.DataFrame | None:
        """Parse. An invalid line fails the whole batch, so search ever harder for those."""
        for attempt in range(3):
            if attempt == 1:
                lines.count_exactly(lines.readable(np.arange(len(lines))))
            elif attempt == 2:
                lines.blank_invalid(self._tree)
            try:
                frame = pl.read_ndjson(lines.text(), schema=self._schema, ignore_errors=True)
            except pl.exceptions.PolarsError:
                continue
            if frame.height == len(lines):
                return frame
        return None

    def _may_be_wrapped(self, frame: pl.DataFrame, found: Ints) -> Flags:
        """The rows with no value but under Connect's two keys, which may mean something else."""
        under_keys = np.zeros_like(found)
        if keys := connect.KEYS & self._tree.keys():
            list(_counted_columns(pl.DataFrame([frame[key] for key in keys]), under_keys))
        return np.equal(found, under_keys)


def _extend(
    tree: Tree,
    record: Mapping[str, Any],
    names: set[str],
    votes: Mapping[str, list[bool]],
    prefix: str = "",
) -> None:
    """Add the record's fields as numbers, with a vote on whether each is text."""
    for key, value in record.items():
        name = prefix + key
        if value is None:
            continue
        if key not in tree:
            # Polars takes some names for patterns, and two fields can't share a dotted name.
            if key.startswith("^") or key == "*" or name in names or len(names) >= MAX_FIELDS:
                continue
            names.add(name)
            tree[key] = {} if isinstance(value, dict) else False
        known = tree[key]
        if isinstance(known, dict) and isinstance(value, dict):
            _extend(known, value, names, votes, name + ".")
        elif known is False and not isinstance(value, dict):
            votes[name].append(type(value) not in (int, float) or abs(value) >= EXACT_INTEGERS)


def _with_texts(tree: Tree, texts: set[str], prefix: str = "") -> Tree:
    return {
        key: _with_texts(inner, texts, f"{prefix}{key}.")
        if isinstance(inner, dict)
        else inner or prefix + key in texts
        for key, inner in tree.items()
    }


def _names(tree: Tree, prefix: str = "") -> Iterator[str]:
    for key, inner in tree.items():
        yield prefix + key
        if isinstance(inner, dict):
            yield from _names(inner, f"{prefix}{key}.")


def _schema_of(tree: Tree) -> dict[str, pl.DataType]:
    leaves = {True: pl.String(), False: pl.Float64()}
    return {
        key: pl.Struct(_schema_of(inner)) if isinstance(inner, dict) else leaves[inner]
        for key, inner in tree.items()
    }


def _counted_columns(
    frame: pl.DataFrame, found: Ints, prefix: str = ""
) -> Iterator[tuple[str, pl.Series]]:
    """The leaf columns by dotted name, while `found` counts each row's values as Lines does."""
    complete = 0
    for column in frame.get_columns():
        is_object = isinstance(column.dtype, pl.Struct)
        worth = 1 + is_object
        if column.has_nulls():
            present = _present(column)
            found += present * worth if is_object else present
        else:
            complete += worth
        if is_object:
            yield from _counted_columns(column.struct.unnest(), found, f"{prefix}{column.name}.")
        else:
            yield prefix + column.name, column
    found += complete


def _present(column: pl.Series) -> Flags:
    if column.dtype == pl.Float64:  # spares a query, whose fixed cost tells in a wide batch
        return np.asarray(~np.isnan(column.to_numpy()))
    return column.is_not_null().to_numpy()


def _misread(column: pl.Series) -> pl.Series | None:
    """Where Polars may have rounded a long integer, or spelled a number as `spelled` would not."""
    if column.dtype == pl.String:
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() == len(numbers):
            return None
        # It keeps the sign of a zero, and of two equally near last digits it takes the other.
        long = (column.str.len_bytes() > 16) & (numbers.abs() < EXACT_INTEGERS)
        return (column == "-0") | (long & (spelled(numbers) != column) if long.any() else False)
    low, high = cast("tuple[float, float]", (column.min() or 0, column.max() or 0))
    return column.abs() >= EXACT_INTEGERS if max(-low, high) >= EXACT_INTEGERS else None
