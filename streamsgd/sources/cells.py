"""What the cells of a column mean: numbers, however they are dressed, or text."""

import re
from collections.abc import Callable, Sequence

import polars as pl

from streamsgd.errors import quoted
from streamsgd.formats.text import MISSING, by_distinct, spelled
from streamsgd.sources.source import Notation, Source

_DRESSED = (
    r"^(?<before>[-+(]?)(?<currency>(?:[A-Z]{0,2}\p{Sc})?) ?(?<sign>[-(]?)"
    r"(?<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9.])?(?:[eE][-+]?[0-9]+)?)"
    r"(?<after>[-)]?)(?<unit>(?: ?[%°\p{Sc}]\p{L}?| \p{L}[\p{L}/]{0,9}[23]?)?)(?<last>\)?)$"
)
_GROUPED = "[1-9][0-9]?[0-9]?(?:[{0}][0-9][0-9][0-9]?)*[{0}][0-9][0-9][0-9]"
_DIGITS_BY_MARK = {
    mark: f"^(?:[0-9]*(?:[{mark}][0-9]*)?(?:[eE].*)?|"
    f"(?:{'|'.join(map(_GROUPED.format, groups))})(?:[{mark}][0-9]*)?)$"
    for mark, groups in ((".", ",' "), (",", ".' "))
}
AMBIGUOUS = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
CODE = r"^(?:0[0-9]+|[0-9]{19,})$"
NAME_THE_MARK = 'Name the decimal mark: --decimal "." or --decimal ",".'

Locate = Callable[[str], int | None]


class Cells:
    """Interprets a source's chunks in turn, so that a column keeps its meaning throughout."""

    def __init__(self, source: Source) -> None:
        self.plain_dtypes: dict[str, pl.DataType] = {}  # columns that a parser can read unaided
        self.source = source
        self.points_may_group = False
        self._text: set[str] = set()
        self._codes: set[str] = set()
        self._marks: dict[str, str] = {}  # the decimal mark, where a column has shown it
        self._units: dict[str, str] = {}

    def notation(self, name: str, dtype: pl.DataType) -> Notation:
        """Of a column that has been read to its end, and whose chunks together have this type."""
        if name in self._text:
            return Notation("text")
        mark, unit = self._shown_mark(name), self._units.get(name, "")
        return Notation("numbers" if dtype.is_numeric() else "codes", mark, unit)

    def guess(self, names: Sequence[str], sample: Sequence[Sequence[str]]) -> None:
        """Expects plain numbers where the first rows have them. A wrong guess only costs time."""
        for name, column in zip(names, zip(*sample, strict=True), strict=False):
            joined = "".join(column)
            if re.fullmatch(r"[-0-9]+", joined) and not re.search(r"\d-", " ".join(column)):
                self.plain_dtypes[name] = pl.Int64()
            elif (
                self.source.decimal != ","
                and re.fullmatch(r"(?:-?\d*\.?\d*(?:[eE][-+]?\d+)? )*+", " ".join(column) + " ")
                and any("." in cell and not re.match(AMBIGUOUS, cell) for cell in column)
            ):
                self.plain_dtypes[name] = pl.Float64()

    def interpret(self, frame: pl.DataFrame, locate: Locate = lambda _: None) -> pl.DataFrame:
        """The frame with numbers as numbers, missing values as nulls, and text trimmed."""
        columns = {column.name: column for column in frame}
        dressed = {}
        for name, column in columns.items():
            if column.dtype == pl.Float64:
                self._marks.setdefault(name, ".")
            elif column.dtype == pl.String:
                self.plain_dtypes.pop(name, None)
                if name not in self._text:
                    trimmed = column.str.strip_chars()
                    if (numbers := self._as_plain_numbers(trimmed)) is not None:
                        columns[name] = numbers
                    elif (parts := self._undress(trimmed)) is not None:
                        dressed[name] = parts
                    else:
                        self._text.add(name)
                if name in self._text:
                    columns[name] = by_distinct(column, as_text)
        # These wait until every column has had its say on the decimal mark.
        for name, parts in dressed.items():
            mark = self._shown_mark(name)
            if mark or (doubtful := parts["cell"].filter(self.doubtful(parts))).is_empty():
                plain = plain_spelling(parts, mark or ".", self._units[name])
                columns[name] = self._as_numbers(plain.alias(name))
            elif not self.source.features:  # a column that no model uses may stay as written
                raise self.source.error(ambiguity(name, doubtful[0]), locate(doubtful[0]))
        return pl.DataFrame([_finite(column) for column in columns.values()])

    def _as_plain_numbers(self, column: pl.Series) -> pl.Series | None:
        """The short way, for a column with only missing markers and numbers like -12.5 or -12,5."""
        name = column.name
        mark = self.source.decimal or self._marks.get(name)
        if mark == "," and column.str.contains(".", literal=True).any():
            return None
        text = column.str.replace(",", ".", literal=True) if mark == "," else column
        odd = text.cast(pl.Float64, strict=False).is_null() & text.is_not_null()
        if has_markers := odd.any():
            if not is_missing(text.filter(odd).unique()).all():
                return None
            text = text.set(odd, None)
        if mark is None and (pointed := text.filter(text.str.contains(".", literal=True))).len():
            if pointed.str.contains(AMBIGUOUS).all():
                return None
            self._marks[name] = "."
        numbers = self._as_numbers(text)
        is_plain = numbers.dtype == pl.Int64 or (numbers.dtype == pl.Float64 and mark != ",")
        if is_plain and numbers.count() and not has_markers:
            self.plain_dtypes[name] = numbers.dtype
        return numbers

    def _as_numbers(self, text: pl.Series) -> pl.Series:
        """Text in plain spelling as numbers, unless that would lose a word, a zero or a digit."""
        floats = text.cast(pl.Float64, strict=False)
        if floats.null_count() > text.null_count() or text.name in self._codes:
            return text.set(floats.is_nan().fill_null(False), None)
        integers = text.cast(pl.Int64, strict=False)
        is_whole = integers.null_count() == text.null_count()
        if text.str.contains("^0[0-9]+$" if is_whole else CODE).any() and not (
            text.str.contains("[.eE]").any()
        ):
            self._codes.add(text.name)
            return self._as_numbers(text)
        return integers if is_whole else floats

    def _undress(self, column: pl.Series) -> pl.DataFrame | None:
        """Each cell with its sign and digits. None if words outnumber the numbers."""
        name = column.name
        if name not in self._units and not column.str.contains(r"\d").any():
            return None
        parts = undressed(column)
        part = pl.col
        numbers = parts.filter(part("sign").is_not_null())
        units = numbers["unit"].filter(numbers["unit"] != "").unique()
        # Amounts in several units, such as "3 days" and "2 weeks", are not on one scale.
        unit = self._units.get(name) or (units[0] if len(units) == 1 else "")
        numbers = numbers.filter(part("unit").is_in(["", unit]))
        is_new = name not in self._units and name not in self._marks
        if is_new and 2 * len(numbers) <= parts["cell"].count():
            return None
        self._units[name] = unit
        if lead := int(numbers["."].sum()) - int(numbers[","].sum()):
            self._marks.setdefault(name, "." if lead > 0 else ",")
        return parts

    def _shown_mark(self, name: str) -> str | None:
        """The option decides, else the column, else the other columns if they agree."""
        shown = set(self._marks.values())
        agreed = next(iter(shown)) if len(shown) == 1 else None
        return self.source.decimal or self._marks.get(name) or agreed

    def doubtful(self, parts: pl.DataFrame) -> pl.Series:
        """Which cells can't be read without knowing the decimal mark."""
        digits, marks = parts["digits"], "[.,]" if self.points_may_group else ","
        return digits.str.contains(AMBIGUOUS) & digits.str.contains(marks)


def ambiguity(name: str, cell: str) -> str:
    problem = f"{quoted(name)} is {quoted(cell)}, which may have decimals or thousands."
    return f"{problem} {NAME_THE_MARK}"


def undressed(column: pl.Series) -> pl.DataFrame:
    """Each cell with its digits, its unit, the marks that fit it and, if it is a number, a sign."""
    cell = column.set(is_missing(column).fill_null(False), None)
    found = cell.str.normalize("NFKC").str.replace_many(["\u2212", "\u2019"], ["-", "'"])
    signs = pl.concat_str("before", "sign", "after", "last")
    digits = pl.col("digits")
    parts = (
        found.str.extract_groups(_DRESSED)
        .struct.unnest()
        .select(
            digits,
            cell=cell,
            sign=signs.replace_strict({"": "", "+": "", "-": "-", "()": "-"}, default=None),
            unit=(pl.col("currency") + pl.col("unit")).str.strip_chars(),
            **{mark: digits.str.contains(form) for mark, form in _DIGITS_BY_MARK.items()},
        )
    )
    return parts.with_columns(sign=pl.when(pl.col(".") | pl.col(",")).then("sign"))


def plain_spelling(parts: pl.DataFrame, mark: str, unit: str | None) -> pl.Series:
    """Numbers like -12.5, and whatever has another mark or unit as written. None is any unit."""
    bare = pl.col("digits").str.replace_all(f"[^-+0-9eE{mark}]", "").str.replace(",", ".")
    fits = pl.col(mark) if unit is None else pl.col(mark) & pl.col("unit").is_in(["", unit])
    return parts.select(pl.coalesce(pl.when(fits).then(pl.col("sign") + bare), "cell")).to_series()


def unmistakable(number: str) -> str:
    """A typed number that lies among text, spelled so that its point can't pass for thousands."""
    return number + "0" if re.match(AMBIGUOUS, number) else number


def is_missing(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().is_in(list(MISSING))


def as_text(column: pl.Series) -> pl.Series:
    """Spellings that nobody could tell apart become one category."""
    column = column.str.strip_chars()
    if column.str.contains(r"^$|[^ -~]|^(?:T(?:RUE|rue)|F(?:ALSE|alse))$").any():
        column = column.str.normalize("NFC").str.replace_all("\xa0", " ").str.strip_chars("\0 ")
        booleans = {"TRUE": "true", "True": "true", "FALSE": "false", "False": "false"}
        return column.replace({"": None, **booleans})
    return column


def _finite(column: pl.Series) -> pl.Series:
    """JSON has no NaN or infinity: the first becomes null, and the second travels as text."""
    if column.dtype != pl.Float64 or column.sum() * 0 == 0:
        return column
    column = column.fill_nan(None)
    return spelled(column) if column.is_infinite().any() else column
