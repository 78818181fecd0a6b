"""Predictions from an exported model."""

from typing import Any

from streamsgd.learning.losses import TRAITS
from streamsgd.learning.scoring import LIMIT
from streamsgd.model.export import Export
from streamsgd.model.intervals import Intervals
from streamsgd.model.scorer import RowScorer


class Predictor(RowScorer):
    """Safe to call from several threads."""

    def __init__(self, export: Export) -> None:
        self.export = export
        (layout, table), kind = export.tabulated(), TRAITS[export.loss].kind
        intervals = Intervals(export, layout, kind, table[LIMIT])
        bounder = intervals.around if export.uncertainty else None
        super().__init__(layout, table, kind, export.target, export.derived, bounder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.export,)
