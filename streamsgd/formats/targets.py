"""The targets that a join has found for some messages, and how they enter those messages' table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streamsgd.compiled import Codes, Flags, Floats, Ints, kernel
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.table import Cell, Cells, MoreTexts, Table

NO_WORD = -1


@dataclass(frozen=True)
class Targets:
    """A message has a number, a word or a fault; or none, and is then no example."""

    name: str
    key: str | None  # the field that was joined by, which is no feature
    numbers: Floats
    words: Ints  # places among the texts
    faults: Ints  # likewise
    texts: Sequence[str]
    known_ms: Ints  # from when on the target could be known

    @classmethod
    def of(cls, name: str, key: str | None, rows: Sequence[tuple[Cell | None, str, int]]) -> Self:
        """The inverse of `rows`."""
        texts: dict[str, int] = {}

        def place(text: Cell | None) -> int:
            return texts.setdefault(text, len(texts)) if isinstance(text, str) and text else NO_WORD

        numbers = np.array([cell if isinstance(cell, float) else np.nan for cell, _, _ in rows])
        coded = [(place(cell), place(fault), known_ms) for cell, fault, known_ms in rows]
        words, faults, known_ms = np.array(coded, np.int64).reshape(-1, 3).T.copy()
        return cls(name, key, numbers, words, faults, [*texts], known_ms)

    def rows(self) -> list[tuple[Cell | None, str, int]]:
        """Each message's target, its fault or "", and its time."""
        texts, columns = [*self.texts, ""], (self.numbers, self.words, self.faults, self.known_ms)
        return [
            (number if number == number else texts[word] or None, texts[fault], known_ms)
            for number, word, fault, known_ms in zip(*(c.tolist() for c in columns), strict=True)
        ]

    def __getitem__(self, rows: slice | Ints | Flags) -> Targets:
        own = self.numbers[rows], self.words[rows], self.faults[rows]
        return Targets(self.name, self.key, *own, self.texts, self.known_ms[rows])

    def put_in(self, table: Table) -> Table:
        """In place of any target that the messages have themselves."""
        table = unwrapped(table, None)
        field = len(table.names)
        codes, used = np.full(table.rows, field, np.int32), np.empty(0, np.int64)
        if len(worded := np.flatnonzero(self.words != NO_WORD)):
            used = np.flatnonzero(np.bincount(self.words[worded]))
            codes[worded] = ~(len(table.text_fields) + used.searchsorted(self.words[worded]))
        size, bounds = (table.ends - table.starts).sum() + table.rows, np.zeros(table.rows + 1, int)
        fields, values = np.empty(size, np.int32), np.empty(size)
        _append(table.arrays, codes, np.ascontiguousarray(self.numbers), (bounds, fields, values))
        others = (None if name in (self.name, self.key) else name for name in table.names)
        table = replace(
            table, names=(*others, self.name), starts=bounds[:-1], ends=bounds[1:], fields=fields,
            values=values, texts=MoreTexts(table, [self.texts[word] for word in used.tolist()]),
            text_fields=np.append(table.text_fields, np.full(len(used), field, np.int32)),
        )  # fmt: skip
        faulty = np.flatnonzero(self.faults != NO_WORD).tolist()
        faults = {row: self.texts[self.faults[row]] for row in faulty}
        return table.without(faults) if faults else table


@kernel
def _append(cells: Cells, codes: Codes, numbers: Floats, out: tuple[Ints, Codes, Floats]) -> None:
    (starts, ends, old_fields, old_values, _), (bounds, fields, values), size = cells, out, 0
    for row in range(len(starts)):
        for k in range(starts[row], ends[row]):
            fields[np.uint64(size)] = old_fields[np.uint64(k)]
            values[np.uint64(size)], size = old_values[np.uint64(k)], size + 1
        fields[size], values[size] = codes[row], numbers[row]
        size = bounds[row + 1] = size + 1
