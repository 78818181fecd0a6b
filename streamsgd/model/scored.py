"""Predictions as the columns that `predict` writes, to CSV or to a topic."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.formats.debezium import unwrapped_frame
from streamsgd.formats.lists import with_lists_written
from streamsgd.formats.names import covers, has_field
from streamsgd.formats.table import Table
from streamsgd.model.export import Export
from streamsgd.model.predictor import Predictor
from streamsgd.model.scorer import Predictions
from streamsgd.sources import Source, read
from streamsgd.sources.learned import AsWritten, category_feature, number_feature, raw_feature

log = logging.getLogger(__name__)

_FORMULA = r"^\s*[-=+@\t\r]"


def columns_of(
    predictions: Predictions, export: Export, intervals: bool, explain: bool
) -> list[pl.Series]:
    columns = [] if predictions.classes else [pl.Series("prediction", predictions.values)]
    if export.labels:
        columns.append(pl.Series("predicted_label", export.labels).gather(predictions.likeliest))
    for k, label in enumerate(predictions.classes):
        columns.append(pl.Series(f"probability_{label}", predictions.values[:, k]))
    if intervals:
        ends = predictions.intervals()
        unknown = [None] * len(predictions.values)
        for j, name in enumerate(("prediction_low", "prediction_high")):
            columns.append(pl.Series(name, unknown if ends is None else ends[:, j], pl.Float64))
    if explain:
        columns.append(pl.Series("score", predictions.explained_scores))
        columns += [
            pl.Series(f"contribution_{n}", c) for n, c in predictions.contributions().items()
        ]
    return columns


def as_csv(
    source: Source,
    predictor: Predictor,
    intervals: bool,
    impute: bool,
    explain: bool = False,
    keep: Sequence[str] = (),
) -> Iterator[str]:
    """The rows with their predictions, chunk by chunk, under the first chunk's columns.

    Rows that can't be scored are written with their reasons, and raised for at the end.
    """
    cells = AsWritten(_with_features(source, predictor.export))
    names: list[str] = []
    left_out: set[str] = set()
    rows, refused, first = 0, 0, ""
    for chunk in read(cells.source, cells):
        typed, predictions, reasons = _scored(chunk, cells, predictor, impute)
        blank = pl.repeat(None, chunk.height, dtype=pl.String, eager=True)
        added = columns_of(predictions, predictor.export, intervals, explain)
        # The header goes out before any row is known to fail, so this column is always there.
        added.append(blank.alias("unscored_reason"))
        if places := sorted(reasons):
            added = [column.clone().scatter(places, None) for column in added]
            added[-1].scatter(places, [reasons[row] for row in places])
            first = first or f"row {rows + places[0] + 1:,}: {reasons[places[0]]}"
        if not rows:
            names = _kept_columns(chunk.columns, keep, source)
            yield _csv([pl.Series([name]) for name in _header(names, [c.name for c in added])])
        for name in () if keep else sorted(set(chunk.columns) - {*names, *left_out}):
            left_out.add(name)
            log.warning("%s first appears after the header, so it is not written.", quoted(name))
        given = typed.to_dict() | cells.others(chunk).to_dict()
        yield _csv([*(with_lists_written(given.get(name, blank)) for name in names), *added])
        rows, refused = rows + chunk.height, refused + len(reasons)
    summary = f"no prediction for {refused:,} of {rows:,} rows. The first is {first} "
    if problem := summary * bool(refused) + cells.doubt:
        raise UsageError(f"{source.name}: {problem.rstrip()}")


def _kept_columns(columns: list[str], keep: Sequence[str], source: Source) -> list[str]:
    """An object's name covers its fields."""
    for name in keep:
        if not has_field(columns, name):
            hint = suggestion(name, columns)
            raise UsageError(f"--keep: {source.name} has no column {quoted(name)}. {hint}")
    return [*dict.fromkeys(c for name in keep for c in columns if covers([name], c))] or columns


def _with_features(source: Source, export: Export) -> Source:
    features = {name: raw_feature(how.notation) for name, how in export.derived.items()}
    features |= {name: number_feature(number.notation) for name, number in export.numbers.items()}
    for name, category in export.categories.items():
        is_open = category.hash_buckets or name in export.derived  # so a new label is no surprise
        labels = set() if is_open else set(category.coefficients)
        features[name] = category_feature(category.notation, labels)
    return replace(source, expected=tuple(features), features=features)


def _scored(
    chunk: pl.DataFrame, cells: AsWritten, predictor: Predictor, impute: bool
) -> tuple[pl.DataFrame, Predictions, dict[int, str]]:
    """The rows as the model reads them, their predictions, and why some of those mean nothing."""
    rows, empty = unwrapped_frame(chunk)
    typed, faults = cells.features(rows)
    table = Table.of(typed) if typed.width else Table.empty(chunk.height)
    predictions, errors = predictor.try_table(table, impute)
    reasons = {e.row: e.reason + " Give it, or add --impute." * e.is_absence for e in errors}
    skipped = dict.fromkeys(empty, "the row holds nothing to score.")
    return typed, predictions, reasons | faults | skipped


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
