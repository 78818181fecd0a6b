"""Predictions as the columns that `predict` writes, to CSV or to a topic."""

import logging
from collections.abc import Iterable, Iterator

import polars as pl

from streamsgd.errors import quoted
from streamsgd.formats.table import Table
from streamsgd.model.export import Export
from streamsgd.model.predictor import Predictor
from streamsgd.model.scorer import PredictionError, Predictions
from streamsgd.sources.spellings import as_learned

log = logging.getLogger(__name__)

_FORMULA = r"^\s*[-=+@\t\r]"


def columns_of(predictions: Predictions, export: Export, intervals: bool) -> list[pl.Series]:
    columns = [pl.Series("prediction", predictions.values)]
    if export.labels:
        classes = (predictions.scores > 0).astype(int)
        columns.append(pl.Series("predicted_label", export.labels).gather(classes))
    if intervals:
        ends = predictions.intervals()
        unknown = [None] * len(predictions.values)
        for j, name in enumerate(("prediction_low", "prediction_high")):
            columns.append(pl.Series(name, unknown if ends is None else ends[:, j], pl.Float64))
    return columns


def as_csv(
    chunks: Iterable[pl.DataFrame], predictor: Predictor, intervals: bool, impute: bool
) -> Iterator[str]:
    """The rows with their predictions, chunk by chunk, under the first chunk's columns."""
    names: list[str] = []
    left_out: set[str] = set()
    labels = {name: column.coefficients for name, column in predictor.export.categories.items()}
    rows = 0
    for chunk in chunks:
        if not rows:
            names = chunk.columns
        try:
            predictions = predictor.predict_table(Table.of(as_learned(chunk, labels)), impute)
        except PredictionError as error:
            row = rows + error.row
            reason = str(error).replace("ask to impute it", "add --impute")
            raise PredictionError(f"row {row + 1:,}: {reason}", row, error.field) from None
        for name in sorted(set(chunk.columns) - {*names, *left_out}):
            left_out.add(name)
            log.warning("%s first appears after the header, so it is not written.", quoted(name))
        given = [chunk.get_column(n, default=None) for n in names]
        blank = pl.repeat(None, chunk.height, dtype=pl.String, eager=True)
        added = columns_of(predictions, predictor.export, intervals)
        if not rows:
            yield _csv([pl.Series([name]) for name in _header(names, [c.name for c in added])])
        yield _csv([blank if column is None else column for column in (*given, *added)])
        rows += chunk.height


def _header(given: list[str], added: list[str]) -> list[str]:
    """A file that was scored before keeps its old predictions, under another name."""
    return [f"{name} (input)" if name in added else name for name in given] + added


def _csv(columns: list[pl.Series]) -> str:
    frame = pl.DataFrame({str(j): _inert(column) for j, column in enumerate(columns)})
    return frame.write_csv(include_header=False)


def _inert(column: pl.Series) -> pl.Series:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if column.dtype != pl.String:
        return column
    is_formula = column.str.contains(_FORMULA) & column.cast(pl.Float64, strict=False).is_null()
    return ("'" + column).zip_with(is_formula.fill_null(False), column)
