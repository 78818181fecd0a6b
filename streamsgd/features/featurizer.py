"""A table to features: each row is kept, refused for a fault, or passed over."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.errors import quoted
from streamsgd.features import loop
from streamsgd.features.derived import Derivation, with_derived
from streamsgd.features.plan import WORDY_NUMBER, Plan, as_float, class_id, label_key
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.formats.lists import emptied
from streamsgd.formats.names import covers
from streamsgd.formats.table import Cell, Table
from streamsgd.formats.text import is_marker, label_of, numbers_in, spellings_of
from streamsgd.learning.examples import Examples, Feature
from streamsgd.learning.losses import TRAITS

_REMEMBERED_HEADERS = 32
_NO_VALUES, _NO_CODES = np.empty(0), np.empty(0, np.int64)
# From a table's names: the loop's header, the sparse numbers, and whether any is a category.
_Header = tuple[Ints, dict[int, Feature], bool]


class Fault(NamedTuple):
    kind: int  # one of the loop's
    reason: str
    field: str | None = None
    value: Cell | None = None  # text only if it is no number


@dataclass(slots=True)
class Featurized:
    examples: Examples
    rows: Ints  # the table's row of each example
    faults: dict[int, Fault]  # by the table's row, beside those that the table has
    by: Featurizer
    admitted: Sequence[int] = ()  # the table's row that brought each new field, in order


class Featurizer:
    """Threads may share it. With a `plan` it is for learning, and a row needs a target."""

    def __init__(
        self,
        dense: int,
        uses: Mapping[str, int],
        plan: Plan | None = None,
        weight: str | None = None,
        has_room: bool = False,  # for fields that have no use yet
        derived: Mapping[str, Derivation] = {},  # by field; `uses` has the columns that they make
    ) -> None:
        self._dense, self._weight, self._derived = dense, weight, derived
        times = {name: loop.TIME for name, how in derived.items() if how.form and not how.is_number}
        self._uses = {None: loop.IGNORED} | dict(uses) | times
        self._otherwise = loop.UNKNOWN if has_room else loop.IGNORED
        self._maps = plan.maps if plan else []
        self._wordy = {n for n, role in plan.roles.items() if role == WORDY_NUMBER} if plan else ()
        self._labels = labels = plan.labels if plan else None
        self._has_many_classes = bool(plan and plan.has_many_classes)
        self._headers: dict[tuple[str | None, ...], _Header] = {}
        lowest = max(TRAITS[plan.loss].lowest_target if plan else 0, -MAX_MAGNITUDE)
        classes = [as_float(label) for label in labels or ("", "")]
        self._rules = np.array([bool(plan), bool(weight), lowest, bool(labels), *classes], float)

    def apply(self, given: Table) -> Featurized:
        table = with_derived(given, self._derived) if self._derived else given
        header, features, has_categories = self._headers.get(table.names) or self._header(table)
        rows, uses = len(table.starts), header[0]
        text_values, codes, amounts = _NO_VALUES, _NO_CODES, _NO_VALUES
        if features or has_categories:
            codes, amounts = np.empty(len(table.fields), np.int64), np.empty(len(table.fields))
        if len(table.text_fields):
            text_values, categories = self._read_texts(table, uses)
            features = features | categories
        numbers, outcomes = np.empty((rows, self._dense)), np.empty((2, rows))
        notes = np.empty((5, rows + 1), np.int64)
        out = numbers, codes, amounts, outcomes, notes
        kept, faulty, is_complete = loop.featurize(
            table.arrays, text_values, header, self._rules, out
        )
        if has_categories:
            pairs = notes.item(0, kept)
            features = features | _spell_out(table, uses, codes[:pairs], amounts[:pairs])
        examples = Examples(
            numbers if kept == rows else numbers[:kept], notes[0, : kept + 1], codes, amounts,
            features, outcomes[0, :kept], outcomes[1, :kept], is_complete,
        )  # fmt: skip
        faults = {why[0]: self._fault(table, given, *why) for why in notes[2:, :faulty].T.tolist()}
        return Featurized(examples, notes[1, :kept], faults, self)

    def _header(self, table: Table) -> _Header:
        names = [name or "" for name in table.names]
        uses = [self._uses.get(name, self._otherwise) for name in table.names]
        for j in range(len(uses)) if self._maps else ():
            if uses[j] == loop.UNKNOWN and covers(self._maps, names[j]):
                uses[j] = loop.IGNORED
        ranks = np.argsort(sorted(range(len(names)), key=names.__getitem__))
        sparse = {j: (names[j], "") for j, use in enumerate(uses) if use == loop.SPARSE}
        header = np.array([uses, ranks], np.int64), sparse, loop.CATEGORY in uses
        others = self._headers if len(self._headers) < _REMEMBERED_HEADERS else {}
        self._headers = others | {table.names: header}
        return header

    def _read_texts(self, table: Table, uses: Ints) -> tuple[Floats, dict[int, Feature]]:
        """Each text's value, NaN if it stands for none; and by code, those that are categories."""
        text_uses = uses[table.text_fields]
        values, numeric = np.full(len(text_uses), np.nan), {}
        own = (text_uses == loop.CATEGORY).nonzero()[0]
        names = map(table.names.__getitem__, table.text_fields[own].tolist())
        pairs = zip(names, map(label_of, table.texts.take(own)), strict=True)
        coded = zip((own + len(uses)).tolist(), pairs, strict=True)
        categories: dict[int, Any] = {code: pair for code, pair in coded if pair[1]}
        values[np.fromiter(categories, int) - len(uses)] = 1.0
        used = ((text_uses != loop.IGNORED) & (text_uses != loop.CATEGORY)).nonzero()[0]
        found = used.tolist(), table.texts.take(used), text_uses[used].tolist()
        for t, text, use in zip(*found, strict=True):
            if use == loop.UNKNOWN:
                values[t] = math.nan if is_marker(text) else 1.0
            elif use == loop.TARGET and self._labels:
                values[t] = class_of(text, self._labels)
            elif use == loop.TARGET and self._has_many_classes:
                values[t] = class_of(text, None)
            else:
                numeric[t] = text
        if numeric:
            numbers = numbers_in([*numeric.values()])
            values[[*numeric]] = [loop.UNUSABLE if number is None else number for number in numbers]
            for t, number in zip(numeric, numbers, strict=True) if self._wordy else ():
                if number is None and table.names[table.text_fields.item(t)] in self._wordy:
                    values[t] = math.nan
        return values, categories

    def _fault(self, table: Table, given: Table, row: int, kind: int, place: int) -> Fault:
        if kind == loop.BARE:
            return Fault(kind, "the message has the target and no feature")
        if kind == loop.UNKNOWN_FIELD:
            return Fault(kind, "a field is new")  # which the encoder goes on to admit
        if place < 0:
            return Fault(kind, f"the weight {quoted(self._weight)} is missing or negative")
        name, cell = table.cell(place)
        if name and self._uses.get(name) == loop.TIME:
            cell = given.record(row)[name]
            shown = quoted(emptied(cell)) if isinstance(cell, str) else f"{cell:.15g}"
            why = self._derived[name].objection(cell)
            return Fault(kind, f"{quoted(name)} is {shown}, {why}", name)
        cell = emptied(cell) if isinstance(cell, str) else cell
        number = numbers_in([cell])[0] if isinstance(cell, str) else cell
        if kind == loop.BAD_TARGET and self._labels:
            label = label_at(table, place)
            told = f"{quoted(label)}, neither {' nor '.join(map(quoted, self._labels))}"
        elif number is None:
            told = f"{quoted(cell)}, not a number"
        elif abs(number) > MAX_MAGNITUDE:
            told = f"{number:g}, beyond the limit of 1e100"
        else:
            told = f"{number:g}, and a count can't be negative"
        return Fault(kind, f"{quoted(name)} is {told}", name, cell if number is None else number)


def label_at(table: Table, place: int) -> str:
    _, cell = table.cell(place)
    return label_of(emptied(cell) if isinstance(cell, str) else spellings_of([cell])[0])


def class_of(text: str, labels: Sequence[str] | None) -> float:
    """Its place among two labels or, without them, its id."""
    if not (label := label_of(text)) or (key := label_key(label)) == "nan":
        return math.nan
    if labels is None:
        return class_id(label)
    return next((n for n in (0, 1) if label_key(labels[n]) == key), loop.UNUSABLE)


def _spell_out(table: Table, uses: Ints, codes: Ints, amounts: Floats) -> dict[int, Feature]:
    """Give a code of its own to each category that came as a number, in place."""
    pairs = (codes < len(uses)).nonzero()[0]
    if not len(pairs) or not len(pairs := pairs[uses[codes[pairs]] == loop.CATEGORY]):
        return {}
    numbers, of_pairs = np.unique(amounts[pairs], return_inverse=True)
    found, of_pairs = np.unique(of_pairs * len(uses) + codes[pairs], return_inverse=True)
    first_code, labels = len(uses) + len(table.text_fields), spellings_of(numbers.tolist())
    codes[pairs], amounts[pairs] = first_code + of_pairs, 1.0
    return {
        code: (table.names[key % len(uses)] or "", label_of(labels[key // len(uses)]))
        for code, key in enumerate(found.tolist(), first_code)
    }
