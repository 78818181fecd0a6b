"""Rows to predictions, by the rule that docs/model-file.md gives."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, Protocol

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, unchecked
from streamsgd.errors import UsageError, quoted
from streamsgd.features.derived import Derivation, origins
from streamsgd.features.featurizer import Featurized, Featurizer
from streamsgd.features.loop import CATEGORY, SPARSE
from streamsgd.features.plain import PlainReader, plain_examples
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.records import table_of
from streamsgd.formats.table import Table
from streamsgd.learning.examples import ABSENT, Examples
from streamsgd.learning.layout import Layout
from streamsgd.learning.multinomial.scoring import chances_of, scores_of
from streamsgd.learning.scoring import REQUIRED, score_rows, scorer

_NO_PLACES = np.empty(0, np.int64)


class PredictionError(UsageError):
    """A row can't be scored. `row` counts from 0, and `field` is None if no one is to blame."""

    def __init__(
        self, reason: str, row: int = 0, field: str | None = None, is_absence: bool = False
    ) -> None:
        super().__init__(f"{reason} Give it, or ask to impute it." if is_absence else reason)
        self.reason, self.row, self.field, self.is_absence = reason, row, field, is_absence


class Details(Protocol):
    """What can be said of rows that were scored, given their scores, examples and places."""

    def ends(self, scores: Floats, examples: Examples, places: Ints) -> Floats | None: ...

    def parts(self, scores: Floats, examples: Examples, places: Ints) -> Floats: ...

    @property
    def part_names(self) -> list[str]: ...


@dataclass(slots=True)
class Predictions:
    """NaN for a row that was not scored. With more than two `classes`, a column for each."""

    values: Floats  # in the target's units; for logistic loss, the positive class's probability
    scores: Floats  # before the link
    _examples: Examples
    _rows: Ints  # of those examples
    _places: Ints
    _details: Details | None
    classes: tuple[str, ...] = ()

    @property
    def explained_scores(self) -> Floats:
        """One for each row: among many classes, that of the likeliest."""
        return self.scores.max(axis=1) if self.classes else self.scores

    @property
    def is_scored(self) -> Flags:
        return ~np.isnan(self.explained_scores)

    @property
    def likeliest(self) -> Ints:
        """The place of that class among the labels."""
        return self.scores.argmax(axis=1) if self.classes else (self.scores > 0).astype(np.int64)

    def by_class(self) -> list[dict[str, float]]:
        """Each row's probabilities, for more than two classes."""
        return [dict(zip(self.classes, row, strict=True)) for row in self.values.tolist()]

    def intervals(self) -> Floats | None:
        """A low and a high end for each row, at 95%. None if the optimizer does not know them."""
        ends = self._details.ends(*self._scored) if self._details else None
        return None if ends is None else self._by_row(ends)

    def contributions(self) -> dict[str, Floats]:
        """By name, the parts that add up to the scores."""
        assert self._details
        parts = self._by_row(self._details.parts(*self._scored))
        return dict(zip(self._details.part_names, parts.T, strict=True))

    def explanations(self) -> list[dict[str, float]]:
        """The same, row by row."""
        parts = self.contributions()
        return [
            dict(zip(parts, row, strict=True)) for row in np.array([*parts.values()]).T.tolist()
        ]

    @property
    def _scored(self) -> tuple[Floats, Examples, Ints]:
        return self.scores[self._rows], self._examples, self._places

    def _by_row(self, found: Floats) -> Floats:
        if len(found) == len(self.scores):
            return found
        whole = np.full((len(self.scores), found.shape[1]), np.nan)
        whole[self._rows] = found
        return whole


class RowScorer:
    """Threads may share it, unless its scoring table is being filled anew."""

    classes: tuple[str, ...] = ()  # if there are more than two; then each has its table

    def __init__(
        self,
        layout: Layout,
        table: Floats,
        kind: int,
        target: str,
        derived: Mapping[str, Derivation],
        details: Details | None = None,
    ) -> None:
        self.layout, self.table = layout, table
        self._kind, self._target, self._details = float(kind), target, details
        uses = {name: j if j < layout.dense else SPARSE for j, name in enumerate(layout.numbers)}
        self._uses = dict.fromkeys(layout.labels, CATEGORY) | uses
        self._featurizer = Featurizer(layout.dense, self._uses, derived=derived)
        self._origins = origins(derived)
        self.plain = PlainReader(layout.numbers[: layout.dense], target)

    def predict_records(self, records: Sequence[Any], impute: bool = False) -> Predictions:
        """Score every record, or raise for the first that can't be."""
        rows, packed = len(records), [*takewhile(bool, map(self.plain.packed, records))]
        if len(packed) == rows:
            numbers = np.ndarray((rows, self.layout.dense), float, bytearray().join(packed))
            examples = plain_examples(numbers, unused := np.empty(rows), unused)
            predictions, scored = self._score(examples, np.arange(rows), rows, impute)
            if scored == rows:
                return predictions
        return self.predict_table(table_of(records), impute)

    def predict_table(self, table: Table, impute: bool = False) -> Predictions:
        table = unwrapped(table, None)
        predictions, errors = self._try(table, impute)
        if error := next(errors, None):
            raise error
        if table.skipped:
            raise PredictionError("the row holds nothing to score.", min(table.skipped))
        return predictions

    def try_table(
        self, table: Table, impute: bool = False
    ) -> tuple[Predictions, Iterator[PredictionError]]:
        """Score what can be scored. The other rows have errors, in order, or hold no example."""
        return self._try(unwrapped(table, None), impute)

    def bound_to(self, numbers: Floats) -> Callable[[], float]:
        """What scores one row of dense numbers, whatever they then are. NaN if it refuses."""
        given, out = plain_examples(numbers).arrays, np.empty((2, 1))
        rule = self.table, self._kind, False
        score = unchecked(score_rows, *rule, given, _NO_PLACES, np.arange(1), out)
        return lambda: out.item(1) if score() else math.nan

    def _try(self, table: Table, impute: bool) -> tuple[Predictions, Iterator[PredictionError]]:
        found = self._featurizer.apply(table)
        predictions, scored = self._score(found.examples, found.rows, table.rows, impute)
        if empty := [*table.faults, *table.skipped]:
            predictions.scores[empty] = predictions.values[empty] = np.nan
        elif scored == table.rows:
            return predictions, iter(())
        return predictions, self._errors(table, found, predictions.is_scored, impute)

    def _score(
        self, examples: Examples, rows: Ints, count: int, impute: bool
    ) -> tuple[Predictions, int]:
        """For these of so many rows. Also tells how many were scored."""
        places = self._place(examples) if examples.features else _NO_PLACES
        if self.classes:
            scores = np.full((count, len(self.classes)), np.nan)
            scores[rows] = scores_of(self.layout, self.table, bool(impute), examples, places)
            chances = chances_of(scores, self.table)
            found = Predictions(
                chances, scores, examples, rows, places, self._details, self.classes
            )
            return found, int(found.is_scored.sum())
        rule, out = (self.table, self._kind, bool(impute)), np.empty((2, count))
        scored = scorer(self.layout, rule, examples, places, rows, out, partial)()
        return Predictions(out[1], out[0], examples, rows, places, self._details), scored

    def _place(self, examples: Examples) -> Ints:
        """By code, each feature's place in the table."""
        places = np.empty(max(examples.features) + 1, np.int64)
        for code, feature in examples.features.items():
            slot = self.layout.slot(feature)
            places[code] = self.layout.unseen_places[feature[0]] if slot == ABSENT else slot
        return places

    def _errors(
        self, table: Table, found: Featurized, is_scored: Flags, impute: bool
    ) -> Iterator[PredictionError]:
        places = self.layout.number_slots | self.layout.unseen_places
        required = [
            name for name, place in places.items() if self.table[..., REQUIRED, place].any()
        ]
        for row in sorted({*np.flatnonzero(~is_scored).tolist()} - {*table.skipped}):
            if row in table.faults:
                yield PredictionError(f"{table.faults[row]}.", row)
            elif fault := found.faults.get(row):
                yield PredictionError(f"{fault.reason}.", row, fault.field)
            elif not impute and (name := self._first_absent(found, row, required)):
                used = {*self._uses, *self._origins.values(), self._target}
                name, unused = self._origins.get(name, name), frozenset(table.record(row)) - used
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
