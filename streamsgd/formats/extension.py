"""Adds cells to a table, working them out once for each distinct cell that they are made from."""

from dataclasses import replace

import numpy as np

from streamsgd.compiled import Codes, Floats, Ints, inlined, kernel
from streamsgd.formats.table import NO_CODES, Cell, Cells, MoreTexts, Table

_NO_VALUES = np.empty(0)


class Extension:
    """Ask for a field's `distinct_cells`, and then give each of them its run of new cells.

    A run's length goes in `sizes`, and its cells in `codes` and `values`, as a table has them.
    """

    def __init__(self, table: Table) -> None:
        self.sizes = [0, 0]  # the empty run is the first, and this begins their bounds
        self.codes, self.values = list[int](), list[float]()
        self._table, self._names = table, [*table.names]
        self._texts, self._text_fields = list[str](), list[int]()
        self._runs = np.zeros(len(table.text_fields) + len(table.fields), np.int32)  # see `_key`

    def distinct_cells(self, name: str) -> list[Cell]:
        """Numbers, which seldom recur, are given as often as they come."""
        table, places = self._table, np.empty(self._table.rows, np.int64)
        field, first_run = table.names.index(name), len(self.sizes) - 1
        places = places[: _number_runs(table.arrays, field, first_run, self._runs, places)]
        codes = table.fields[places].astype(np.int64)
        texts = table.texts.take(~codes[codes < 0])
        if len(texts) == len(places):
            return [*texts]
        rest, cells = iter(texts), zip(codes.tolist(), table.values[places].tolist(), strict=True)
        return [next(rest) if code < 0 else value for code, value in cells]

    def field(self, name: str | None) -> int:
        """A new one, which takes the place of any that has this name."""
        if name in self._names:
            self._names[self._names.index(name)] = None
        self._names.append(name)
        return len(self._names) - 1

    def texts(self, field: int, texts: list[str]) -> range:
        """Their codes."""
        first = len(self._table.text_fields) + len(self._texts)
        self._texts += texts
        self._text_fields += [field] * len(texts)
        return range(~first, ~first - len(texts), -1)

    def table(self) -> Table:
        table, bounds = self._table, np.zeros(self._table.rows + 1, np.int64)
        new = np.array(self.sizes).cumsum(), np.array(self.codes, np.int32), np.array(self.values)
        _extend(table.arrays, self._runs, new, bounds, NO_CODES, _NO_VALUES)
        fields, values = np.empty(bounds[-1], np.int32), np.empty(bounds[-1])
        _extend(table.arrays, self._runs, new, bounds, fields, values)
        return replace(
            table, names=tuple(self._names), starts=bounds[:-1], ends=bounds[1:], fields=fields,
            values=values, texts=MoreTexts(table, self._texts),
            text_fields=np.concatenate((table.text_fields, np.array(self._text_fields, np.int32))),
        )  # fmt: skip


@inlined
def _key(cells: Cells, place: int) -> int:
    """Where a cell's run is noted: by its text, or after all texts by its place."""
    code = int(cells[2][place])
    return ~code if code < 0 else len(cells[4]) + place


@kernel
def _number_runs(cells: Cells, field: int, first_run: int, runs: Codes, places: Ints) -> int:
    """Give a run to each distinct cell of the field, note its place, and tell how many they are."""
    (starts, ends, fields, values, text_fields), count = cells, 0
    for row in range(len(starts)):
        for k in range(starts[row], ends[row]):
            code = fields[k]
            is_own = text_fields[~code] == field if code < 0 else code == field
            if is_own and (code < 0 or values[k] == values[k]):
                if runs[_key(cells, k)] == 0:
                    runs[_key(cells, k)], places[count] = first_run + count, k
                    count += 1
                break
    return count


@kernel
def _extend(
    cells: Cells, runs: Codes, new: tuple[Ints, Codes, Floats], bounds: Ints, codes: Codes,
    amounts: Floats,
) -> None:  # fmt: skip
    """Copy each cell, and after it its run. Without room for them, only the bounds are found."""
    (starts, ends, fields, values, _), (run_bounds, new_codes, new_values), size = cells, new, 0
    for row in range(len(starts)):
        for k in range(starts[row], ends[row]):
            run = runs[_key(cells, k)]
            first, count = run_bounds[run], run_bounds[run + 1] - run_bounds[run]
            if len(codes):
                codes[size], amounts[size] = fields[k], values[k]
                for j in range(count):
                    codes[size + 1 + j] = new_codes[first + j]
                    amounts[size + 1 + j] = new_values[first + j]
            size += 1 + count
        bounds[row + 1] = size
