"""Cells read as a model's own file was: each by itself, whatever its neighbours hold."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import polars as pl

from streamsgd.errors import quoted
from streamsgd.formats.lists import with_lists_emptied
from streamsgd.formats.text import by_distinct, spelled
from streamsgd.sources.cells import (
    AMBIGUOUS,
    CODE,
    NAME_THE_MARK,
    Cells,
    ambiguity,
    as_text,
    plain_spelling,
    undressed,
)
from streamsgd.sources.source import Feature, Notation, Source
from streamsgd.sources.spellings import as_learned

log = logging.getLogger(__name__)


class AsWritten(Cells):
    """Leaves a chunk's text alone while it is read. `features` then types it by the model."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._assumed = self._contrary = ""
        self._warned: set[str] = set()

    def guess(self, names: Sequence[str], sample: Sequence[Sequence[str]]) -> None:
        """The parser may not have labels, such as 1.10, nor points that may be thousands."""
        super().guess(names, sample)
        for name, (notation, labels) in self.source.features.items():
            mark = self.source.decimal or notation.decimal
            if labels is not None or mark == "," or (not mark and self.points_may_group):
                self.plain_dtypes.pop(name, None)

    def interpret(self, frame: pl.DataFrame, *_: object) -> pl.DataFrame:
        return frame

    def others(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The columns that are only passed on, as `fit` would read them."""
        unused = [with_lists_emptied(c) for c in frame if c.name not in self.source.features]
        return super().interpret(pl.DataFrame(unused))

    def features(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, dict[int, str]]:
        """The frame with the model's columns typed, and why that fails for some rows."""
        columns, faults = frame.to_dict(), dict[int, str]()
        for name, feature in self.source.features.items():
            if name not in columns or columns[name].dtype != pl.String:
                continue
            if feature.labels is None:
                columns[name] = self._numbers(columns[name].str.strip_chars(), feature, faults)
            else:
                columns[name] = as_learned(self._labels(columns[name], feature), feature.labels)
                self._warn_of_unseen(columns[name], feature.labels)
        return pl.DataFrame(columns), faults

    @property
    def doubt(self) -> str:
        """Why the learned decimal mark, which settled some cell, may not be this file's."""
        if not (self._assumed and self._contrary):
            return ""
        return f"{self._assumed}, but {self._contrary}, with the other mark. {NAME_THE_MARK}"

    def _warn_of_unseen(self, column: pl.Series, known: Collection[str]) -> None:
        """Once for a column, as "de" for "DE" would otherwise be scored without a word."""
        if known and column.name not in self._warned:
            column = with_lists_emptied(column)
            for label in column.filter(~column.is_in(list(known)))[:1]:
                self._warned.add(column.name)
                log.warning("In %s, the model has not seen %s.", quoted(column.name), quoted(label))

    def _numbers(self, text: pl.Series, feature: Feature, faults: dict[int, str]) -> pl.Series:
        name, shown, notation = text.name, quoted(text.name), feature.notation
        mark = self.source.decimal or notation.decimal
        is_ambiguous = text.str.contains(AMBIGUOUS)
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.count() < text.count() or mark == "," or (is_ambiguous.any() and not mark):
            parts = undressed(text)
            is_ambiguous = parts["digits"].str.contains(AMBIGUOUS)
            if not mark:
                doubtful = self.doubtful(parts).arg_true()
                faults |= {row: ambiguity(name, text[row]) for row in doubtful}
                parts[doubtful, "sign"] = None
            elif not self.source.decimal:
                for cell in parts.filter(~pl.col(mark) & pl.col("sign").is_not_null())["cell"][:1]:
                    self._contrary = self._contrary or f"{quoted(name)} is {quoted(cell)}"
            if notation.unit:
                for row in (~parts["unit"].is_in(["", notation.unit])).arg_true():
                    unit = quoted(notation.unit)
                    faults[row] = f"{shown} is {quoted(text[row])}, and was learned in {unit}."
            plain = _either_spelling(parts, mark, notation.unit or None).alias(name)
            numbers = plain.cast(pl.Float64, strict=False)
        else:
            plain = text
        if mark and not self.source.decimal and not self._assumed and is_ambiguous.any():
            cell = text.filter(is_ambiguous)[0]
            self._assumed = f"{shown} is {quoted(cell)}, read with the learned {quoted(mark)}"
        if numbers.count() < plain.count() or faults:  # refused cells are shown as written
            return plain
        whole = plain.cast(pl.Int64, strict=False)
        return whole if whole.count() == plain.count() else numbers.fill_nan(None)

    def _labels(self, column: pl.Series, feature: Feature) -> pl.Series:
        kind, mark, unit = feature.notation.kind, feature.notation.decimal, feature.notation.unit
        mark = self.source.decimal or mark

        def labels(cells: pl.Series) -> pl.Series:
            text = as_text(cells)
            if kind == "text":
                return text
            if kind == "codes":
                is_known = text.is_in(list(feature.labels or ())).fill_null(False)
                return text.zip_with(is_known, plain_spelling(undressed(text), mark or ".", unit))
            return _shortest(_either_spelling(undressed(text), mark, unit))

        return by_distinct(column, labels).alias(column.name)


def _either_spelling(parts: pl.DataFrame, mark: str | None, unit: str | None) -> pl.Series:
    """`mark` settles the cells that fit both marks. The rest can mean only one thing."""
    mark, other = ",." if mark == "," else ".,"
    fits = parts[mark].fill_null(True)
    return plain_spelling(parts, mark, unit).zip_with(fits, plain_spelling(parts, other, unit))


def _shortest(text: pl.Series) -> pl.Series:
    """Numbers as a column of numbers spells its labels. Codes such as 007 stay."""
    numbers = text.set(text.str.contains(CODE).fill_null(False), None)
    whole, real = (numbers.cast(dtype, strict=False) for dtype in (pl.Int64, pl.Float64))
    return pl.select(pl.coalesce(spelled(whole), spelled(real), text)).to_series()


def number_feature(notation: Notation | None) -> Feature:
    return Feature(replace(notation or Notation("numbers"), kind="numbers"), None)


def raw_feature(notation: Notation | None) -> Feature:
    """Of a time, a text or a list. Only a time that was a number has a notation."""
    return number_feature(notation) if notation else Feature(Notation("text"), ())


def category_feature(notation: Notation | None, labels: set[str]) -> Feature:
    """Where the model has no notation, as when it learned messages, its labels tell."""
    known = pl.Series(list(labels), dtype=pl.String)
    if notation is None and known.cast(pl.Float64, strict=False).is_finite().sum() < len(known):
        notation = Notation("text")
    is_shortest = _shortest(known).equals(known) and not known.str.contains(CODE).any()
    return Feature(notation or Notation("numbers" if is_shortest else "codes"), labels)
