"""Which slot of theta belongs to which feature.

The intercept comes first, then the dense numbers, the sparse numbers and the indicators. The last
two get their slots in order of first appearance, wherever batches begin and end. The cells of any
curves and crosses count as indicators, and are the first of them.
"""

import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from streamsgd.compiled import Flags, Ints
from streamsgd.learning.basis import Basis, basis_of
from streamsgd.learning.examples import ABSENT, Examples, Feature
from streamsgd.learning.state import State
from streamsgd.learning.terms import Terms

HASH_BUCKETS = 1 << 20
_KEPT_LAYOUTS = 6  # by a batch, in which a model that grows leaves many behind
_LINEAR = Terms()
# The rows of `Layout.links`. GAP is by a number's slot, NUMBER by a gap's and COLUMN, which counts
# from 1, by a category's. FIRST_LABEL is by that count: the slot of the column's alphabetically
# first category, unless it is hashed. NEXT_LABEL leads from each such slot to the next. All are 0
# where there is no such thing. The intercept needs none, so its place has the first slots of the
# sparse numbers and of the indicators. A bag's labels are in no COLUMN, as they exclude no other.
GAP, NUMBER, COLUMN, FIRST_LABEL, NEXT_LABEL = range(5)
FIRST_SPARSE, FIRST_INDICATOR = (GAP, 0), (NUMBER, 0)


class Arrival(NamedTuple):
    """A feature that has no slot yet. Those of one row get theirs in the order of these fields."""

    row: int
    kind: Literal["dense", "gap", "label", "sparse"]
    column: str
    label: str = ""


class Layout(State):
    """It never changes once it is in use: `with_` makes another."""

    numbers: list[str] = []
    dense: int = 0  # how many of the numbers are
    # Indicators are numbered from 0. A dense number's gap is 1 where it is missing, and a sparse
    # one's where it is present.
    gaps: dict[str, int] = {}
    labels: dict[str, dict[str, int]] = {}
    hashed: list[str] = []
    indicators: int = 0
    terms: Terms | None = None

    @classmethod
    def of(cls, terms: Terms | None, **fields: Any) -> Self:
        """With the slots that these terms have from the start."""
        new = cls(terms=terms, indicators=terms.size if terms else 0, **fields)
        for term, start in zip(terms.terms, terms.starts, strict=False) if terms else ():
            if term.labels:
                keys = (new.key(term.axes[0].column, label) for label in term.labels)
                new.labels[term.axes[0].column] = dict(zip(keys, count(start)))
        return new

    def clone(self) -> Self:
        return self

    @cached_property
    def first_indicator(self) -> int:
        return 1 + len(self.numbers)

    @cached_property
    def size(self) -> int:
        return self.first_indicator + self.indicators

    @cached_property
    def cells(self) -> slice:
        return slice(self.first_indicator, self.first_indicator + (self.terms or _LINEAR).size)

    @cached_property
    def bags(self) -> tuple[str, ...]:
        """Those of late fields, which the terms do not list, go by their names."""
        late = (column for column in self.labels if column.startswith(("words(", "items(")))
        return tuple(dict.fromkeys([*self.terms.bags, *late])) if self.terms else ()

    @cached_property
    def cycles(self) -> list[int]:
        """Their slots."""
        return [s for n, s in self.number_slots.items() if n in (self.terms or _LINEAR).cycles]

    @cached_property
    def basis(self) -> Basis | None:
        return basis_of(self.terms) if self.terms and self.terms.size else None

    def expanded(self, examples: Examples, places: Ints) -> tuple[Examples, Ints]:
        """With the cells that each row lies in among its pairs; and the place of each code."""
        if not self.basis:
            return examples, places
        dense, every_place = self._for_basis
        return self.basis.expanded(examples, places, self.first_indicator, dense), every_place

    @cached_property
    def _for_basis(self) -> tuple[Ints, Ints]:
        dense = [self.number_slots[name] - 1 for name in self.basis.numbers] if self.basis else []
        return np.array(dense, np.int64), np.arange(self.size + len(self.labels) + 1)

    @cached_property
    def number_slots(self) -> dict[str, int]:
        return {name: slot for slot, name in enumerate(self.numbers, start=1)}

    @cached_property
    def unseen_places(self) -> dict[str, int]:
        """By column, where a scoring table has the categories that have no slot."""
        return {column: place for place, column in enumerate(self.labels, self.size)}

    @cached_property
    def links(self) -> Ints:
        """What kernels need to know of it."""
        links = np.zeros((5, self.size), np.int64)
        links[FIRST_SPARSE], links[FIRST_INDICATOR] = 1 + self.dense, self.first_indicator
        for name, index in self.gaps.items():
            number, gap = self.number_slots[name], self.first_indicator + index
            links[GAP, number], links[NUMBER, gap] = gap, number
        for number, (column, known) in enumerate(self.labels.items(), start=1):
            if column in self.bags:
                continue
            links[COLUMN, self.slots(column)] = number
            if column not in self.hashed:
                slots = np.array([known[label] for label in sorted(known)]) + self.first_indicator
                links[FIRST_LABEL, number], links[NEXT_LABEL, slots[:-1]] = slots[0], slots[1:]
        return links

    def slots(self, column: str) -> Ints:
        known = self.labels[column]
        return np.fromiter(known.values(), np.int64, len(known)) + self.first_indicator

    def key(self, column: str, label: str) -> str:
        """What a category is filed under."""
        return str(zlib.crc32(label.encode()) % HASH_BUCKETS) if column in self.hashed else label

    def slot(self, feature: Feature) -> int:
        column, label = feature
        if not label:
            return self.number_slots.get(column, ABSENT)
        index = self.labels[column].get(self.key(column, label)) if column in self.labels else None
        return ABSENT if index is None else self.first_indicator + index

    def find(self, examples: Examples) -> tuple[Ints, dict[int, int]]:
        """The slot of each code that occurs; and for those that are ABSENT, their first rows.

        A batch's parts share the slots, so that no feature is looked up twice. Don't alter them.
        """
        if id(self) not in examples.found:
            if len(examples.found) == _KEPT_LAYOUTS:
                del examples.found[next(iter(examples.found))]
            examples.found[id(self)] = self, np.full(max(examples.features) + 1, ABSENT)
        _, slots = examples.found[id(self)]
        first_rows = examples.first_rows(len(slots))
        codes = np.flatnonzero((first_rows != ABSENT) & (slots < 0))
        features = map(examples.features.__getitem__, codes.tolist())
        slots[codes] = [self._found.get(feature) or self._sought(feature) for feature in features]
        codes = codes[slots[codes] == ABSENT]
        return slots, dict(zip(codes.tolist(), first_rows[codes].tolist(), strict=True))

    def _sought(self, feature: Feature) -> int:
        if (slot := self.slot(feature)) != ABSENT and feature[0] not in self.hashed:
            self._found[feature] = slot
        return slot

    @cached_property
    def _found(self) -> dict[Feature, int]:
        return {}

    def place(self, examples: Examples, with_gaps: bool) -> tuple[Ints, list[Arrival]]:
        """The slot of each code, and the features that have none."""
        slots, absent = self.find(examples)
        new: dict[Feature, int] = {}
        for code, row in absent.items():
            column, label = examples.features[code]
            key = column, label and self.key(column, label)
            new[key] = min(row, new.get(key, row))
        arrivals = [Arrival(row, "label" if key[1] else "sparse", *key) for key, row in new.items()]
        gaps = [a._replace(kind="gap") for a in arrivals if with_gaps and a.kind == "sparse"]
        return slots, arrivals + gaps

    def new_gaps(self, examples: Examples, needs_none: Flags) -> Iterator[Arrival]:
        """Of the dense numbers that are missing for the first time."""
        if len(columns := np.flatnonzero(~needs_none & (self.links[GAP, 1 : 1 + self.dense] == 0))):
            is_missing = np.isnan(examples.numbers[:, columns])
            for j in np.flatnonzero(is_missing.any(axis=0)).tolist():
                yield Arrival(int(is_missing[:, j].argmax()), "gap", self.numbers[columns[j]])

    def with_(self, arrivals: Iterable[Arrival]) -> Layout:
        new = Layout(**{name: getattr(self, name) for name in Layout.model_fields})
        for _, kind, column, label in arrivals:
            if kind == "dense":
                new.numbers.insert(new.dense, column)
                new.dense += 1
            elif kind == "sparse":
                new.numbers.append(column)
            else:
                known = new.gaps if kind == "gap" else new.labels.setdefault(column, {})
                if (key := label or column) not in known:
                    known[key] = new.indicators
                    new.indicators += 1
        return new
