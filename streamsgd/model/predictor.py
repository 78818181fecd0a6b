"""Predictions from an exported model, with their intervals and explanations."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.learning.examples import Examples
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import MULTINOMIAL, TRAITS
from streamsgd.learning.scoring import as_scored
from streamsgd.model.explanations import Explanations
from streamsgd.model.export import Export
from streamsgd.model.intervals import Intervals
from streamsgd.model.scorer import Details, RowScorer

_ROWS_AT_ONCE = 1024  # that are given their cells


class Predictor(RowScorer):
    """Safe to call from several threads."""

    def __init__(self, export: Export) -> None:
        self.export, (layout, table) = export, export.tabulated()
        kind = (MULTINOMIAL if export.link == "softmax" else TRAITS[export.loss]).kind
        self.details = ExportedDetails(export, layout, table, kind)
        details: Details = self.details
        if export.classes:
            self.classes, exports = tuple(export.classes), export.classes.values()
            table = np.array([own.tabulated()[1] for own in exports])
            each = zip(exports, table, strict=True)
            details = ClassDetails([ExportedDetails(e, layout, own, kind) for e, own in each])
        super().__init__(layout, table, kind, export.target, export.derived, details)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.export,)


class ExportedDetails:
    """Nothing is worked out before it is asked for."""

    def __init__(self, export: Export, layout: Layout, table: Floats, kind: int) -> None:
        self._export, self._layout, self._table, self._kind = export, layout, table, float(kind)

    @cached_property
    def intervals(self) -> Intervals | None:
        if not self._export.uncertainty:
            return None
        return Intervals(self._export, self._layout, self._table, self._kind)

    @cached_property
    def _explanations(self) -> Explanations:
        return Explanations(self._export, self._layout, self._table)

    @property
    def part_names(self) -> list[str]:
        return self._explanations.names

    def ends(self, scores: Floats, examples: Examples, places: Ints) -> Floats | None:
        if not self.intervals:
            return None
        return self._as_scored(self.intervals.around, scores, examples, places)

    def parts(self, scores: Floats, examples: Examples, places: Ints) -> Floats:
        return self._as_scored(self._explanations.of, scores, examples, places)

    def _as_scored(
        self, tell: Callable[..., Floats], scores: Floats, examples: Examples, places: Ints
    ) -> Floats:
        if not (self._layout.terms and len(scores)):
            return tell(scores, examples, places)
        told = []
        for start in range(0, len(scores), _ROWS_AT_ONCE):
            own = scores[start : start + _ROWS_AT_ONCE]
            part = examples.part(start, start + len(own))
            told.append(tell(own, *as_scored(self._layout, self._table, part, places)))
        return np.concatenate(told)


class ClassDetails:
    """Among more than two classes, what is explained is the score of each row's likeliest."""

    def __init__(self, classes: list[ExportedDetails]) -> None:
        self._classes = classes

    @property
    def part_names(self) -> list[str]:
        return self._classes[0].part_names

    def ends(self, scores: Floats, examples: Examples, places: Ints) -> None:
        return None

    def parts(self, scores: Floats, examples: Examples, places: Ints) -> Floats:
        parts, likeliest = np.empty((len(scores), len(self.part_names))), scores.argmax(axis=1)
        for k in np.unique(likeliest):
            own = likeliest == k
            parts[own] = self._classes[k].parts(scores[own, k], examples.only(own), places)
        return parts
