"""Rows to predictions, by the rule that docs/model-file.md gives."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

import numpy as np

from streamsgd.compiled import Floats, Ints, kernel, unchecked
from streamsgd.errors import UsageError, quoted
from streamsgd.features.featurizer import Featurized, Featurizer
from streamsgd.features.loop import CATEGORY, SPARSE
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.table import Table
from streamsgd.learning.examples import ABSENT, Examples
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import mean_of
from streamsgd.model.coefficients import ABSENT_EFFECT, FILL, REQUIRED, VALUE

_NO_PLACES = np.empty(0, np.int64)


class PredictionError(UsageError):
    """A row can't be scored. `row` counts from 0, and `field` is None if no one is to blame."""

    def __init__(
        self, reason: str, row: int = 0, field: str | None = None, is_absence: bool = False
    ) -> None:
        super().__init__(f"{reason} Give it, or ask to impute it." if is_absence else reason)
        self.reason, self.row, self.field, self.is_absence = reason, row, field, is_absence


Bounder = Callable[[Floats, Examples, Ints], Floats]  # intervals from scores, rows and their places


@dataclass(slots=True)
class Predictions:
    """NaN for a row that was not scored."""

    values: Floats  # in the target's units; for logistic loss, the positive class's probability
    scores: Floats  # before the link
    _found: Featurized
    _places: Ints
    _bounder: Bounder | None

    def intervals(self) -> Floats | None:
        """A low and a high end for each row, at 95%. None if the optimizer does not know them."""
        if self._bounder is None:
            return None
        rows, ends = self._found.rows, np.full((len(self.scores), 2), np.nan)
        ends[rows] = self._bounder(self.scores[rows], self._found.examples, self._places)
        return ends


class RowScorer:
    """Threads may share it, unless its scoring table is being filled anew."""

    def __init__(
        self, layout: Layout, table: Floats, kind: int, target: str, bounder: Bounder | None = None
    ) -> None:
        self.layout, self.table = layout, table
        self._kind, self._target, self._bounder = float(kind), target, bounder
        self._unseen = {name: place for place, name in enumerate(layout.labels, layout.size)}
        uses = {name: j if j < layout.dense else SPARSE for j, name in enumerate(layout.numbers)}
        self._uses = dict.fromkeys(layout.labels, CATEGORY) | uses
        self._featurizer = Featurizer(layout.dense, self._uses)

    def predict_table(self, table: Table, impute: bool = False) -> Predictions:
        """Score every row, or raise for the first that can't be."""
        table = unwrapped(table, None)
        predictions, is_whole = self._score(table, impute)
        if is_whole:
            return predictions
        raise next(self._errors(table, predictions, impute), None) or PredictionError(
            "the row holds nothing to score.", min(table.skipped)
        )

    def try_table(
        self, table: Table, impute: bool = False
    ) -> tuple[Predictions, Iterator[PredictionError]]:
        """Score what can be scored. The other rows have errors, in order, or hold no example."""
        table = unwrapped(table, None)
        predictions, _ = self._score(table, impute)
        return predictions, self._errors(table, predictions, impute)

    def bound_to(self, numbers: Floats) -> Callable[[], float]:
        """What scores one row of dense numbers, whatever they then are. NaN if it refuses."""
        bounds, values = np.zeros(2, np.int64), np.empty(1)
        score = unchecked(
            _score_rows, self.table, self._kind, False, numbers,
            bounds, _NO_PLACES, values[:0], _NO_PLACES, bounds[:1], np.empty(1), values,
        )  # fmt: skip
        return lambda: values.item(0) if score() else math.nan

    def _score(self, table: Table, impute: bool) -> tuple[Predictions, bool]:
        found, rows = self._featurizer.apply(table), len(table.starts)
        examples, values, scores = found.examples, np.empty(rows), np.empty(rows)
        places = self._place(examples) if examples.features else _NO_PLACES
        scored = _score_rows(
            self.table, self._kind, bool(impute), examples.numbers,
            examples.bounds, examples.codes, examples.values, places, found.rows, scores, values,
        )  # fmt: skip
        if table.faults or table.skipped:
            empty = [*table.faults, *table.skipped]
            scores[empty], values[empty], scored = np.nan, np.nan, -1
        return Predictions(values, scores, found, places, self._bounder), scored == rows

    def _place(self, examples: Examples) -> Ints:
        """By code, each feature's place in the table."""
        places = np.empty(max(examples.features) + 1, np.int64)
        for code, feature in examples.features.items():
            slot = self.layout.slot(feature)
            places[code] = self._unseen[feature[0]] if slot == ABSENT else slot
        return places

    def _errors(
        self, table: Table, predictions: Predictions, impute: bool
    ) -> Iterator[PredictionError]:
        found, places = predictions._found, self.layout.number_slots | self._unseen
        if not (
            rows := set(np.flatnonzero(np.isnan(predictions.scores)).tolist()) - {*table.skipped}
        ):
            return
        required = [name for name, place in places.items() if self.table[REQUIRED, place]]
        for row in sorted(rows):
            if row in table.faults:
                yield PredictionError(f"{table.faults[row]}.", row)
            elif fault := found.faults.get(row):
                yield PredictionError(f"{fault.reason}.", row, fault.field)
            elif not impute and (name := self._first_absent(found, row, required)):
                unused = frozenset(table.record(row).keys() - self._uses.keys() - {self._target})
                yield PredictionError(_absence(name, unused), row, name, is_absence=True)
            else:
                yield PredictionError("the prediction is too large to be a number.", row)

    def _first_absent(self, found: Featurized, row: int, required: list[str]) -> str | None:
        examples, i = found.examples, int(found.rows.searchsorted(row))
        codes = examples.codes[examples.bounds[i] : examples.bounds[i + 1]].tolist()
        given = {examples.features[code][0] for code in codes}
        given.update(self.layout.numbers[j] for j in np.flatnonzero(~np.isnan(examples.numbers[i])))
        return next((name for name in required if name not in given), None)


@lru_cache(maxsize=16)
def _absence(name: str, unused: frozenset[str]) -> str:
    folded = {other.casefold(): other for other in sorted(unused)}
    near = get_close_matches(name.casefold(), folded, n=1)
    hint = f" Did you mean {quoted(name)} by {quoted(folded[near[0]])}?" if near else ""
    return f"{quoted(name)} is missing, and every row that the model learned had it.{hint}"


@kernel
def _score_rows(
    table: Floats,
    kind: float,
    impute: bool,
    numbers: Floats,
    bounds: Ints,
    codes: Ints,
    amounts: Floats,
    places: Ints,
    rows: Ints,
    scores: Floats,
    values: Floats,
) -> int:
    """Returns how many rows are scored."""
    slopes, fills, required = table[VALUE], table[FILL], table[REQUIRED]
    effects, scored = table[ABSENT_EFFECT], 0
    for row in range(len(scores)):
        scores[row] = values[row] = np.nan
    for i, row in enumerate(rows):
        score, absent = effects[0], required[0]
        for slot, number in enumerate(numbers[i], 1):
            score += slopes[slot] * (number if number == number else fills[slot])
            absent -= required[slot] if number == number else 0.0
        for k in range(bounds[i], bounds[i + 1]):
            place = places[codes[k]]
            score += slopes[place] * amounts[k] - effects[place]
            absent -= required[place]
        if abs(score) < np.inf and (impute or not absent):
            scores[row], values[row] = score, mean_of(kind, score)
            scored += 1
    return scored
