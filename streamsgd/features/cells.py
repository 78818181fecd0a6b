"""A table's columns as the arrays that learning and prediction take."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from streamsgd.compiled import Floats, Ints, kernel
from streamsgd.errors import quoted
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.formats.table import Stray, as_numbers, label_of, spelled
from streamsgd.learning.examples import ABSENT, Categories


class Numbers:
    """Some columns side by side, NaN where missing, with what is wrong in any row."""

    def __init__(
        self, columns: Sequence[pl.Series], rows: int, strays: Sequence[Stray] = ()
    ) -> None:
        self.faults: dict[int, str] = {}
        floats = [self._floats(column) for column in columns]
        matrix = pl.DataFrame(floats).to_numpy(order="c", writable=True) if floats else None
        self.matrix = np.empty((rows, 0)) if matrix is None else matrix
        if strays:
            self._put(strays, {column.name: j for j, column in enumerate(columns)})
        self.present = np.empty(rows, np.int64)  # how many of a row's numbers are
        if count_present(self.matrix, self.present):
            self.faults = dict(self._absurd(columns)) | self.faults

    def _floats(self, column: pl.Series) -> pl.Series:
        numbers, words = as_numbers(column)
        if len(words):
            for row, word in zip(words.tolist(), column.gather(words), strict=True):
                self._refuse(Stray(row, column.name, word))
        return numbers

    def _put(self, strays: Sequence[Stray], places: Mapping[str, int]) -> None:
        rows, names, texts = zip(*strays, strict=True)
        numbers, words = as_numbers(pl.Series(texts))
        self.matrix[rows, [places[name] for name in names]] = numbers.to_numpy()
        for word in words.tolist():
            self._refuse(strays[word])

    def _refuse(self, word: Stray) -> None:
        fault = f"{quoted(word.column)} is {quoted(word.text)}, not a number"
        # The least of a row's faults, so that the order of the columns doesn't matter.
        self.faults[word.row] = min(fault, self.faults.get(word.row, fault))

    def _absurd(self, columns: Sequence[pl.Series]) -> Iterator[tuple[int, str]]:
        """The faults of the cells, ending for each row with its alphabetically first."""
        cells = np.flatnonzero(np.abs(self.matrix) > MAX_MAGNITUDE)
        rows, places = np.divmod(cells, len(columns))
        names = [columns[j].name for j in places.tolist()]
        found = zip(names, rows.tolist(), self.matrix[rows, places].tolist(), strict=True)
        for name, row, value in sorted(found, reverse=True):
            yield row, f"{quoted(name)} is {value:g}, beyond the limit of 1e100"


@kernel
def count_present(matrix: Floats, present: Ints) -> bool:
    """Count each row's numbers, and tell whether any is absurdly large."""
    absurd = 0
    for row in range(len(matrix)):
        values, count = matrix[row], 0
        for j in range(len(values)):
            count += values[j] == values[j]
            absurd += abs(values[j]) > MAX_MAGNITUDE
        present[row] = count
    return absurd > 0


def as_categories(column: pl.Series) -> Categories:
    column = column.fill_nan(None) if column.dtype.is_float() else column
    distinct = column.drop_nulls().unique()
    if distinct.is_empty():
        return Categories([], np.full(len(column), ABSENT))
    if column.dtype == pl.String:
        found = column.cast(pl.Enum(distinct)).to_physical().cast(pl.Int64).fill_null(ABSENT)
    else:
        found = column.replace_strict(distinct, np.arange(len(distinct)), default=ABSENT)
    labels = [label_of(text) for text in spelled(distinct).to_list()]
    codes = found.cast(pl.Int64).to_numpy(writable=True)
    if "" in labels:
        codes[np.array([not label for label in labels])[codes]] = ABSENT
    return Categories(labels, codes)
