"""Predictions from an exported model."""

from collections.abc import Mapping, Sequence
from typing import Any

from streamsgd.formats.records import TableBuilder, UnreadableError
from streamsgd.formats.table import Table
from streamsgd.learning.losses import TRAITS
from streamsgd.model.export import Export
from streamsgd.model.intervals import Intervals
from streamsgd.model.scorer import Predictions, RowScorer


class Predictor(RowScorer):
    """Safe to call from several threads."""

    def __init__(self, export: Export) -> None:
        self.export = export
        (layout, table), kind = export.tabulated(), TRAITS[export.loss].kind
        bounder = Intervals(export, layout, kind).around if export.uncertainty else None
        super().__init__(layout, table, kind, export.target, bounder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.export,)

    def predict_records(
        self, records: Sequence[Mapping[str, Any]], impute: bool = False
    ) -> Predictions:
        return self.predict_table(table_to_score(records, TableBuilder()), impute)


def table_to_score(records: Sequence[Any], builder: TableBuilder) -> Table:
    """A record that can't be a row is a row with a fault."""
    faults = {}
    for record in records:
        try:
            if not hasattr(record, "items"):
                raise UnreadableError("the row is not an object with named fields")
            builder.add(record if type(record) is dict else dict(record.items()))
        except UnreadableError as error:
            faults[builder.rows] = str(error)
            builder.add({})
    return builder.table().without(faults) if faults else builder.table()
