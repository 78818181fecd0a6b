"""Rows of named cells. A row takes the room of what it holds, however many names there are."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import polars as pl

from streamsgd.compiled import Bytes, Codes, Flags, Floats, Ints, kernel
from streamsgd.errors import StreamsgdError
from streamsgd.formats.binary import packed
from streamsgd.formats.text import spelled

MAX_FRAME_CELLS = 1 << 24
EXACT_INTEGERS = 2.0**53
_MOST_SHARED_CELLS = 1 << 20
NOWHERE = -1
NO_CODES: Codes = np.empty(0, np.int32)

Cell = float | str
Fields = dict[str, Cell]
Cells = tuple[Ints, Ints, Codes, Floats, Codes]  # a table's arrays, as kernels take them


class Texts:
    def __init__(self, texts: list[str]) -> None:
        self._all = texts

    @property
    def all(self) -> list[str]:
        return self._all

    def take(self, indexes: Ints) -> list[str]:
        return [self._all[t] for t in indexes.tolist()]

    def encoded(self, indexes: Ints) -> tuple[Bytes, Ints, Ints]:
        """A buffer with those texts in UTF-8, and their starts and lengths there."""
        return packed([text.encode() for text in self.take(indexes)])

    def were_strings(self, indexes: Ints) -> Flags | None:
        """Rather than booleans, long integers or lists. None where that is no longer known."""
        return None


class MoreTexts(Texts):
    """A table's own, which are still read only when they are asked for, and some after them."""

    def __init__(self, table: Table, more: list[str]) -> None:
        self._own, self._count, self._more = table.texts, len(table.text_fields), more

    @property
    def all(self) -> list[str]:
        return self._own.all + self._more

    def take(self, indexes: Ints) -> list[str]:
        own, count = iter(self._own.take(indexes[indexes < self._count])), self._count
        return [next(own) if t < count else self._more[t - count] for t in indexes.tolist()]


NO_TEXTS = Texts([])


@dataclass(slots=True)
class Table:
    """Row `i` has the cells from `starts[i]` up to `ends[i]`, and at most one of each name.

    Where `fields[k]` is not negative, cell `k` is the number `values[k]` under `names[fields[k]]`,
    and missing if that is NaN. Otherwise it is the text with the index `~fields[k]`.
    """

    names: tuple[str | None, ...]  # cells under None are as good as absent
    starts: Ints
    ends: Ints
    fields: Codes
    values: Floats
    texts: Texts
    text_fields: Codes  # each text belongs to one field
    faults: Mapping[int, str] = field(default_factory=dict)  # why a row could not be decoded
    skipped: Sequence[int] = ()  # rows that hold no example, such as tombstones
    time_units: Mapping[str, str] = field(default_factory=dict)  # of fields, where a schema tells

    @classmethod
    def of_matrix(
        cls, names: Sequence[str | None], matrix: Floats, text: Mapping[int, pl.Series] = {}
    ) -> Table:
        """The columns in `text` take the place of the matrix's, which must be NaN."""
        rows, width = matrix.shape
        is_shared = not text and matrix.size <= _MOST_SHARED_CELLS
        grid = _shared_grid(1 << rows.bit_length(), width) if is_shared else _grid(rows, width)
        fields = grid[:rows]
        texts: list[str] = []
        text_fields: list[int] = []
        for j, column in text.items():
            distinct = column.drop_nulls().unique()
            codes = column.cast(pl.Enum(distinct)).to_physical().cast(pl.Int32)
            fields[:, j] = (-1 - len(texts) - codes).fill_null(j).to_numpy()
            texts += distinct.to_list()
            text_fields += [j] * len(distinct)
        bounds, values = np.arange(rows + 1) * width, np.require(matrix, float, ["C", "W"]).ravel()
        owners = np.array(text_fields, np.int32)
        return cls(
            tuple(names), bounds[:-1], bounds[1:], fields.ravel(), values, Texts(texts), owners
        )

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Table:
        """Of a frame of numbers and text."""
        columns = frame.get_columns()
        text = {j: column.cast(pl.String) for j, column in enumerate(columns) if _is_text(column)}
        for j in text:
            columns[j] = pl.Series(columns[j].name, np.full(frame.height, np.nan))
        numbers = pl.DataFrame([c if c.dtype == pl.Float64 else c.cast(float) for c in columns])
        return cls.of_matrix(frame.columns, numbers.to_numpy(order="c", writable=True), text)

    @classmethod
    def empty(cls, rows: int) -> Table:
        return cls.of_matrix((), np.empty((rows, 0)))

    @property
    def rows(self) -> int:
        return len(self.starts)

    @property
    def arrays(self) -> Cells:
        return self.starts, self.ends, self.fields, self.values, self.text_fields

    def __getitem__(self, rows: slice) -> Table:
        kept = range(self.rows)[rows]
        faults = {row - kept.start: fault for row, fault in self.faults.items() if row in kept}
        skipped = [row - kept.start for row in self.skipped if row in kept]
        starts, ends = self.starts[rows], self.ends[rows]
        return replace(self, starts=starts, ends=ends, faults=faults, skipped=skipped)

    def without(self, faults: Mapping[int, str], skipped: Sequence[int] = ()) -> Table:
        """With these rows emptied, for these reasons or as holding no example."""
        ends, rows = self.ends.copy(), [*faults, *skipped]
        ends[rows] = self.starts[rows]
        faults = dict(sorted({**self.faults, **faults}.items()))
        return replace(self, ends=ends, faults=faults, skipped=sorted({*self.skipped, *skipped}))

    def cell(self, place: int) -> tuple[str | None, Cell]:
        if (code := self.fields.item(place)) < 0:
            return self.names[self.text_fields.item(~code)], self.texts.all[~code]
        return self.names[code], self.values.item(place)

    def record(self, row: int) -> Fields:
        cells = map(self.cell, range(self.starts.item(row), self.ends.item(row)))
        return {name: cell for name, cell in cells if name is not None and cell == cell}

    def places(self, name: str) -> Ints:
        """Each row's cell of this name, or NOWHERE."""
        found = np.full(self.rows, NOWHERE)
        if name in self.names:
            _place(self.arrays, self.names.index(name), found)
        return found

    def marks(self, of_fields: Ints, of_texts: Ints, of_missing: bool = False) -> Ints:
        """For each row, the bits that any of its cells has, by its field or by its text."""
        marks, of_texts = np.empty(self.rows, np.int64), of_texts | of_fields[self.text_fields]
        of_codes = np.concatenate((of_texts[::-1], of_fields))
        _mark(self.arrays, of_codes, len(of_texts), of_missing, marks)
        return marks

    def cells(self) -> tuple[Ints, Ints, Codes]:
        """The row, place and field of every cell that is not missing, in order."""
        counts = self.ends - self.starts
        rows = np.repeat(np.arange(self.rows), counts)
        places = np.arange(len(rows)) + (self.ends - np.cumsum(counts))[rows]
        fields = self.fields[places]
        is_text = fields < 0
        fields[is_text] = self.text_fields[~fields[is_text]]
        is_there = is_text | ~np.isnan(self.values[places])
        return rows[is_there], places[is_there], fields[is_there]

    def columns(self, names: Collection[str | None]) -> Iterator[tuple[Ints, pl.Series]]:
        """The rows that have each of these fields, and its cells: all as text, if any is."""
        rows, places, fields = self.cells()
        is_wanted = np.array([name is not None and name in names for name in self.names], bool)
        order = np.flatnonzero(is_wanted[fields])
        order = order[fields[order].argsort(kind="stable")]
        texts = pl.Series(self.texts.all, dtype=pl.String)
        for start, end in pairwise(np.flatnonzero(np.diff(fields[order], prepend=-1, append=-1))):
            own = order[start:end]
            codes, name = self.fields[places[own]], self.names[fields[own[0]]]
            column = pl.Series(name, self.values[places[own]], nan_to_null=True)
            if len(words := np.flatnonzero(codes < 0)):
                column = spelled(column).scatter(words, texts.gather(~codes[words]))
            yield rows[own], column

    def frame(self) -> pl.DataFrame:
        """With a cell for every row and field, null where the row lacks the field."""
        names = set(self.names) - {None}
        if self.rows * len(names) > MAX_FRAME_CELLS:
            raise StreamsgdError(
                f"{self.rows:,} rows have {len(names):,} different fields among them, which is too "
                "many for a file. Send them to a topic, or write what varies as a value."
            )
        return pl.DataFrame(
            [
                cells if len(rows) == self.rows else cells.clear(self.rows).scatter(rows, cells)
                for rows, cells in self.columns(names)
            ]
        )


def joined(parts: Sequence[tuple[Ints, Table]], rows: int) -> Table:
    """Put each table at its row numbers. A later part wins; a row of no part is empty."""
    if len(parts) == 1 and parts[0][1].rows == rows:
        return parts[0][1]
    starts, ends = np.zeros((2, rows), np.int64)
    ids: dict[str | int, int] = {}  # a field without a name goes by its number
    fields, values, texts, text_fields = list[Codes](), list[Floats](), list[str](), [NO_CODES]
    faults, skipped = dict[int, str](), list[int]()
    units = {name: unit for _, part in parts for name, unit in part.time_units.items()}
    for own, part in parts:
        first = sum(map(len, values))
        starts[own], ends[own] = part.starts + first, part.ends + first
        faults.update((own.item(row), fault) for row, fault in part.faults.items())
        skipped += own[list(part.skipped)].tolist()
        if len(part.values):
            known = [ids.setdefault(len(ids) if n is None else n, len(ids)) for n in part.names]
            text_codes = range(-len(texts) - len(part.text_fields), -len(texts))
            codes = np.array([*known, *text_codes], np.int32)
            fields.append(codes[part.fields] if values else part.fields)
            values.append(part.values)
            text_fields.append(codes[part.text_fields])
            texts += part.texts.all
    names = tuple(name if isinstance(name, str) else None for name in ids)
    if len(values) != 1:
        fields, values = [np.concatenate([NO_CODES, *fields])], [np.concatenate([[], *values])]
    owners, faults = np.concatenate(text_fields), dict(sorted(faults.items()))
    cells = starts, ends, fields[0], values[0], Texts(texts), owners
    return Table(names, *cells, faults, skipped, units)


def stacked(tables: Sequence[Table]) -> Table:
    """One after the other."""
    bounds = np.cumsum([0, *(table.rows for table in tables)]).tolist()
    rows = (np.arange(start, end) for start, end in pairwise(bounds))
    return joined([*zip(rows, tables, strict=True)], bounds[-1])


def _grid(rows: int, width: int) -> Codes:
    return np.tile(np.arange(width, dtype=np.int32), (rows, 1))


_shared_grid = lru_cache(maxsize=4)(_grid)  # so tables leave their fields as they are


def _is_text(column: pl.Series) -> bool:
    """A long id would lose digits as a float."""
    if column.dtype.is_integer():
        return bool((column.cast(float).abs() >= EXACT_INTEGERS).any())
    return not column.dtype.is_float()


@kernel
def _mark(cells: Cells, of_codes: Ints, texts: int, of_missing: bool, marks: Ints) -> None:
    starts, ends, fields, values, _ = cells
    for row in range(len(starts)):
        bits = 0
        for k in range(starts[row], ends[row]):
            code, value = fields[np.uint64(k)], values[np.uint64(k)]
            bits |= of_codes[np.uint64(texts + code)] * (of_missing | (code < 0) | (value == value))
        marks[row] = bits


@kernel
def _place(cells: Cells, field: int, found: Ints) -> None:
    starts, ends, fields, values, text_fields = cells
    for row in range(len(starts)):
        for k in range(starts[row], ends[row]):
            code = fields[np.uint64(k)]
            if text_fields[~code] == field if code < 0 else code == field:
                found[row] = k if code < 0 or values[k] == values[k] else NOWHERE
                break
