"""Which slot of theta belongs to which feature.

The intercept comes first, then the numbers, then the indicators. Features get their slots in the
order in which they first appear, so the layout does not depend on where batches begin and end.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Self

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.learning.examples import ABSENT, Examples, first_appearances
from streamsgd.learning.state import State

HASH_BUCKETS = 1 << 20


def bucket_of(label: str) -> str:
    return str(zlib.crc32(label.encode()) % HASH_BUCKETS)


class Arrival(NamedTuple):
    """A feature that has no slot yet."""

    row: int
    kind: Literal["number", "gap", "label"]
    column: str
    label: str = ""
    is_late: bool = False  # for a number that earlier rows lacked


class Layout(State):
    numbers: list[str] = []
    late: list[str] = []
    # Indicators are numbered from 0. A number's gap is 1 where the number is missing; for a late
    # number, which was missing from the start, it is 1 where the number is present.
    gaps: dict[str, int] = {}
    labels: dict[str, dict[str, int]] = {}
    hashed: list[str] = []
    indicators: int = 0

    @property
    def first_indicator(self) -> int:
        return 1 + len(self.numbers)

    @property
    def size(self) -> int:
        return self.first_indicator + self.indicators

    def clone(self) -> Self:
        twin = super().clone()
        twin.__dict__["labels"] = {name: known.copy() for name, known in self.labels.items()}
        return twin

    def slots(self, column: str) -> Ints:
        known = self.labels[column]
        return np.fromiter(known.values(), np.int64, len(known)) + self.first_indicator

    def keys(self, column: str, labels: list[str]) -> list[str]:
        """What the labels are filed under."""
        return [bucket_of(label) for label in labels] if column in self.hashed else labels

    def arrivals(
        self, examples: Examples, is_first: bool, ungapped: Callable[[], set[str]]
    ) -> list[Arrival]:
        """The features of these examples that have no slot, in the order in which they appear.

        `ungapped` names the numbers whose mean is known, so that they need no gap.
        """
        found = list(self._number_arrivals(examples, is_first, ungapped))
        for column, categories in examples.categories.items():
            codes, rows = first_appearances(categories)
            keys = self.keys(column, [categories.labels[code] for code in codes.tolist()])
            known = self.labels.get(column, {})
            new: dict[str, int] = {}
            for key, row in zip(keys, rows.tolist(), strict=True):
                if key not in known:
                    new[key] = min(row, new.get(key, row))
            found.extend(Arrival(row, "label", column, key) for key, row in new.items())
        return sorted(found, key=lambda arrival: (arrival.row, arrival.kind, arrival.column))

    def _number_arrivals(
        self, examples: Examples, is_first: bool, ungapped: Callable[[], set[str]]
    ) -> Iterator[Arrival]:
        if examples.complete and examples.names == self.numbers:
            return
        missing = np.isnan(examples.numbers)
        column_of = {name: j for j, name in enumerate(examples.names)}
        first_missing = np.where(missing.any(axis=0), missing.argmax(axis=0), ABSENT).tolist()
        has_gap = self.gaps.keys() | ungapped()
        for name in self.numbers:
            row = first_missing[column_of[name]] if name in column_of else 0
            if row != ABSENT and name not in has_gap:
                yield Arrival(row, "gap", name)
        for name in column_of.keys() - self.numbers:
            j = column_of[name]
            if not missing[row := int(missing[:, j].argmin()), j]:
                is_late = row > 0 or not is_first
                yield Arrival(row, "number", name, is_late=is_late)
                if is_late or first_missing[j] != ABSENT:
                    yield Arrival(row if is_late else first_missing[j], "gap", name)

    def admit(self, arrival: Arrival) -> None:
        if arrival.kind == "number":
            self.numbers.append(arrival.column)
            if arrival.is_late:
                self.late.append(arrival.column)
            return
        if arrival.kind == "gap":
            self.gaps[arrival.column] = self.indicators
        else:
            self.labels.setdefault(arrival.column, {})[arrival.label] = self.indicators
        self.__dict__["indicators"] += 1

    def place(self, examples: Examples) -> tuple[Floats, Ints, Ints]:
        """The numbers in slot order, and the slots of each row's categories and gaps."""
        rows, numbers = len(examples), examples.numbers
        if examples.names != self.numbers:
            column_of = {name: j for j, name in enumerate(examples.names)}
            padded = np.column_stack((numbers, np.full(rows, np.nan)))
            numbers = padded.take([column_of.get(name, -1) for name in self.numbers], axis=1)
        indicators = np.full((rows, len(self.labels)), ABSENT)
        for j, (column, known) in enumerate(self.labels.items()):
            if (categories := examples.categories.get(column)) is not None:
                codes, _ = first_appearances(categories)
                keys = self.keys(column, [categories.labels[code] for code in codes.tolist()])
                slots = np.full(len(categories.labels) + 1, ABSENT)  # the last serves ABSENT
                slots[codes] = np.array([known[key] for key in keys]) + self.first_indicator
                indicators[:, j] = slots[categories.codes]
        return numbers, indicators, self.gap_slots(numbers)

    def gap_slots(self, numbers: Floats) -> Ints:
        """For numbers in slot order, the slots of each row's gaps."""
        gaps = np.empty((len(numbers), 0), np.int64)
        if self.gaps:
            position = {name: j for j, name in enumerate(self.numbers)}
            missing = np.isnan(numbers).take([position[name] for name in self.gaps], axis=1)
            marked = missing != np.array([name in self.late for name in self.gaps])
            gaps = marked * (np.array([*self.gaps.values()]) + self.first_indicator + 1) + ABSENT
        return gaps
