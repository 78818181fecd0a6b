"""Predictions from an exported model, by the rule that docs/model-file.md gives."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from types import NoneType
from typing import Any

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, kernel
from streamsgd.errors import UsageError, quoted
from streamsgd.features.cells import Numbers, as_categories
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.fields import UnreadableError, flatten
from streamsgd.formats.table import Table, frame_of
from streamsgd.learning.examples import dot
from streamsgd.learning.layout import bucket_of
from streamsgd.learning.losses import Loss, mean_of
from streamsgd.model.export import Category, Export
from streamsgd.model.intervals import Intervals
from streamsgd.model.records import UNUSUAL, label_for, label_in, packer


class PredictionError(UsageError):
    """A row can't be scored. `row` counts from 0, and `field` is None if no one is to blame."""

    def __init__(
        self, reason: str, row: int = 0, field: str | None = None, is_absence: bool = False
    ) -> None:
        super().__init__(f"{reason} Give it, or ask to impute it." if is_absence else reason)
        self.reason, self.row, self.field, self.is_absence = reason, row, field, is_absence


@dataclass(slots=True)
class Predictions:
    values: Floats  # in the target's units; for logistic loss, the positive class's probability
    scores: Floats  # before the link
    _numbers: Floats
    _slots: Ints
    _intervals: Intervals | None

    def intervals(self) -> Floats | None:
        """A low and a high end for each row, at 95%. None if the optimizer does not know them."""
        if self._intervals is None:
            return None
        return self._intervals.around(self.scores, self._numbers, self._slots)


class _Column:
    """A column of categories. Its slots in theta are: missing, unseen, and then each label."""

    def __init__(self, name: str, category: Category, first_slot: int) -> None:
        self.name, self.required = name, category.required
        self.missing, self._unseen = first_slot, first_slot + 1
        self._is_hashed = category.hash_buckets is not None
        self._slots = {key: slot for slot, key in enumerate(category.coefficients, first_slot + 2)}

    def slot(self, label: str) -> int:
        if not label:
            return self.missing
        return self._slots.get(bucket_of(label) if self._is_hashed else label, self._unseen)

    def slots(self, values: Sequence[object]) -> list[int]:
        if len(set(map(type, values)) - {NoneType}) > 1:  # 1 equals True, but is another label
            return [self.slot(label_for(value)) for value in values]
        distinct = {value: self.slot(label_for(value)) for value in set(values)}
        return [distinct[value] for value in values]


class Predictor:
    """Safe to call from several threads."""

    def __init__(self, export: Export) -> None:
        self.export = export
        self._kind = float(Loss.named(export.loss).kind)
        numbers = export.numbers.values()
        theta = [export.intercept, *(number.coefficient for number in numbers)]
        self._columns = []
        for name, category in export.categories.items():
            self._columns.append(_Column(name, category, len(theta)))
            theta += [category.missing, category.unseen, *category.coefficients.values()]
        self._theta = np.array(theta)
        self._means = np.array([number.mean for number in numbers], float)
        self._is_required = np.zeros(len(theta), bool)  # by slot
        self._is_required[1 : 1 + len(numbers)] = [number.required for number in numbers]
        self._is_required[[column.missing for column in self._columns if column.required]] = True
        self._pack = packer(list(export.numbers))
        self._intervals = Intervals(export, self._kind) if export.uncertainty else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.export,)

    def predict_records(
        self, records: Sequence[Mapping[str, Any]], impute: bool = False
    ) -> Predictions:
        """Score parsed JSON objects. Whatever is unusual in them is left to `predict_table`."""
        try:
            numbers = np.frombuffer(bytearray().join(map(self._pack, records)))
            slots = [c.slot(label_in(record, c.name)) for record in records for c in self._columns]
        except UNUSUAL:
            return self.predict_table(_table_of(records), impute)
        predictions, is_refused = self._score(
            numbers.reshape(len(records), len(self._means)),
            np.array(slots, np.int64).reshape(len(records), len(self._columns)),
            impute,
        )
        return predictions if is_refused is None else self.predict_table(_table_of(records), impute)

    def try_arrays(
        self, numbers: Floats, categories: Sequence[Sequence[object]], impute: bool = False
    ) -> Predictions | None:
        """Score columns that are in the model's order. None if any row is refused."""
        slots = np.empty((len(numbers), len(self._columns)), np.int64)
        for j, values in enumerate(categories):
            slots[:, j] = self._columns[j].slots(values)
        predictions, is_refused = self._score(numbers, slots, impute)
        return predictions if is_refused is None else None

    def predict_table(self, table: Table, impute: bool = False) -> Predictions:
        """Score every row, or raise for the first that can't be."""
        table = unwrapped(table, None)
        predictions, errors = self.try_table(table, impute)
        if error := next(errors, None):
            raise error
        if table.skipped:
            raise PredictionError("the row holds nothing to score.", min(table.skipped))
        return predictions

    def try_table(
        self, table: Table, impute: bool = False
    ) -> tuple[Predictions, Iterator[PredictionError]]:
        """Score what can be scored, and give the errors of the other rows in order.

        The predictions for those rows, and for the table's skipped ones, mean nothing.
        """
        found = {column.name: column for column in table.frame.get_columns()}
        is_given = [name in found for name in self.export.numbers]
        given = Numbers([found[name] for name in self.export.numbers if name in found], table.rows)
        numbers = given.matrix
        if not all(is_given):
            numbers = np.full((table.rows, len(is_given)), np.nan)
            numbers[:, is_given] = given.matrix
        slots = np.empty((table.rows, len(self._columns)), np.int64)
        for j, column in enumerate(self._columns):
            slots[:, j] = column.missing
            if column.name in found:
                labels, codes = as_categories(found[column.name])
                slots[:, j] = np.array([*map(column.slot, labels), column.missing])[codes]
        predictions, is_refused = self._score(numbers, slots, impute)

        def errors() -> Iterator[PredictionError]:
            refused = [] if is_refused is None else np.flatnonzero(is_refused).tolist()
            lookalikes = cache(lambda name: self._lookalikes(name, found))
            for row in sorted({*refused, *given.faults, *table.faults} - {*table.skipped}):
                if fault := table.faults.get(row) or given.faults.get(row):
                    named = (n for n in self.export.numbers if fault.startswith(f"{quoted(n)} is"))
                    yield PredictionError(f"{fault}.", row, next(named, None))
                elif not impute and (name := self._first_absent(numbers[row], slots[row])):
                    misspelt = (n for n in lookalikes(name) if found[n][row] is not None)
                    reason = _absence(name, next(misspelt, None))
                    yield PredictionError(reason, row, name, is_absence=True)
                else:
                    yield PredictionError("the prediction is too large to be a number.", row)

        return predictions, errors()

    def _score(
        self, numbers: Floats, slots: Ints, impute: bool
    ) -> tuple[Predictions, Flags | None]:
        """The predictions, and which rows are refused if any is."""
        rows = len(numbers)
        scores, values, is_refused = np.empty(rows), np.empty(rows), np.empty(rows, bool)
        refusals = score_rows(
            self._theta, self._means, self._is_required, self._kind, bool(impute),
            numbers, slots, np.empty(len(self._means)), scores, values, is_refused,
        )  # fmt: skip
        predictions = Predictions(values, scores, numbers, slots, self._intervals)
        return predictions, is_refused if refusals else None

    def _first_absent(self, numbers: Floats, slots: Ints) -> str | None:
        for (name, number), value in zip(self.export.numbers.items(), numbers, strict=True):
            if number.required and value != value:
                return name
        absent = (c for c, slot in zip(self._columns, slots, strict=True) if slot == c.missing)
        return next((column.name for column in absent if column.required), None)

    def _lookalikes(self, name: str, given: Collection[str]) -> list[str]:
        """The fields that the model does not use, and that may be this name misspelt."""
        export = self.export
        unused = set(given) - {export.target, *export.numbers, *export.categories}
        folded = {other.casefold(): other for other in sorted(unused)}
        return [folded[near] for near in get_close_matches(name.casefold(), folded)]


def _absence(name: str, misspelt: str | None) -> str:
    hint = f" Did you mean {quoted(name)} by {quoted(misspelt)}?" if misspelt else ""
    return f"{quoted(name)} is missing, and every row that the model learned had it.{hint}"


def _table_of(records: Sequence[Mapping[str, Any]]) -> Table:
    flat = []
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise PredictionError("the row is not an object with named fields.", row)
        try:
            flat.append(flatten(record))
        except UnreadableError as error:
            raise PredictionError(f"{error}.", row) from None
    return Table(frame_of(flat), len(flat))


@kernel
def score_rows(
    theta: Floats,
    means: Floats,
    is_required: Flags,
    kind: float,
    impute: bool,
    numbers: Floats,
    slots: Ints,
    filled: Floats,
    scores: Floats,
    values: Floats,
    is_refused: Flags,
) -> int:
    """Returns how many rows are refused."""
    refusals = 0
    for row in range(len(numbers)):
        absent = absurd = False
        for j in range(len(filled)):
            value = numbers[row, j]
            filled[j] = value if value == value else means[j]
            absent |= (value != value) & is_required[j + 1]
            absurd |= abs(value) > MAX_MAGNITUDE
        for slot in slots[row]:
            absent |= is_required[slot]
        scores[row] = dot(theta, filled, slots[row])
        values[row] = mean_of(kind, scores[row])
        is_refused[row] = absurd or (absent and not impute) or not abs(scores[row]) < np.inf
        refusals += is_refused[row]
    return refusals
