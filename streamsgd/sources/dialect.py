"""What the first lines of delimited text say: the separator, the names, where the rows begin."""

import csv
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple

from streamsgd.formats.text import MISSING
from streamsgd.sources.files import Block
from streamsgd.sources.source import Source, folded

log = logging.getLogger(__name__)

_SAMPLE_LINES = 200
_SAMPLE_BYTES = 1 << 20
_NUMBER = re.compile(r"[-+\u2212($€£]*[.,]?\d+([.,'\xa0\u202f]\d+)*\.?([eE][-+]?\d+)?[-%)]?")


class Row(NamedTuple):
    start: int  # lines before it in the block
    end: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    separator: str  # a space stands for any run of spaces and tabs
    header: list[str]  # as written, and empty if there is none
    names: list[str]
    fields: int  # more than there are names where lines end in a separator
    lines_above: int
    sample: list[list[str]]


def detect(source: Source, block: Block) -> Dialect:
    end = block.data.find(b"\n", _SAMPLE_BYTES) + 1 or None
    lines = [line.decode() for line in block.data[:end].split(b"\n", _SAMPLE_LINES)[:-1]]
    separator = source.separator
    if declared := re.fullmatch(r'"?sep=([\t -~])"?[,;\t]*', lines[0], re.I):
        separator, lines[0] = separator or declared[1], ""
    separator = separator or _likeliest_separator(lines)
    rows = _rows(lines, separator)
    if not rows:
        raise source.error("it starts with no readable row. Check its quotes.", block.first_line)
    fields = _usual_width(rows)
    source.check_width(fields - 1)  # before any work on each column; one may be a spare

    header, body = _split_at_header(source, rows, fields)
    if body and len(rows) - len(body) > bool(header):
        line = block.first_line + body[0].start
        log.warning("%s: the data starts on line %d; notes above are left out.", source.name, line)
    sample = [row.cells for row in body if len(row.cells) == fields]
    width = len(header) or fields
    # A separator at the end of each line makes a column with neither name nor values.
    while width > 1 and not any(any(cells[width - 1 : width]) for cells in (header, *sample)):
        width -= 1
    names = source.column_names(header[:width] or [""] * width)
    lines_above = rows[-len(body) - 1].end if len(body) < len(rows) else rows[0].start
    return Dialect(separator, header[:width], names, max(fields, width), lines_above, sample)


def _rows(lines: Iterable[str], separator: str) -> list[Row]:
    if separator == " ":
        lines = (" ".join(line.split()) for line in lines)
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, start = [], 0
    with suppress(csv.Error):  # reported with its line when the rows are read in earnest
        for cells in reader:
            rows.append(Row(start, reader.line_num, [cell.strip() for cell in cells]))
            start = reader.line_num
    return [row for row in rows if any(row.cells)]


def _usual_width(rows: list[Row]) -> int:
    """Judged away from the top, where titles are, unless there is little else."""
    return mode(len(row.cells) for row in rows[len(rows) // 4 :])


def _likeliest_separator(lines: list[str]) -> str:
    """The one that cuts the most lines alike, and into numbers."""

    def merit(separator: str) -> tuple[bool, bool, bool, float]:
        rows = _rows(lines, separator)
        width = _usual_width(rows) if rows else 0
        if width < 2:
            return False, False, False, 0
        alike = [row.cells for row in rows if len(row.cells) == width]
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in alike[-1] + alike[len(alike) // 2])
        share = len(alike) / len(rows) + numbers / width / 4
        return True, numbers > 0, separator not in innocent, share

    text = "".join(lines)
    innocent = " " if re.search(r"\D,|,\D", text) else " ,"  # commas may all be decimal marks
    present = [s for s in ",;\t| " if s in text or (s == " " and "\t" in text)]
    if len(present) == 1 and present != [" "]:
        return present[0]
    return max([",", *(s for s in present if s != ",")], key=merit)


def _split_at_header(source: Source, rows: list[Row], fields: int) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows of data. A header has words above numbers."""
    later = [row.cells for row in rows[len(rows) // 2 :] if len(row.cells) == fields][-20:]
    numeric = [i for i, column in enumerate(zip(*later, strict=True)) if _is_numeric(column)]
    expected = {folded(name) for name in source.expected}

    def tally(row: Row) -> tuple[int, int]:
        return _numbers_and_words(row.cells[i] for i in numeric if i < len(row.cells))

    def is_wide(row: Row) -> bool:
        return sum(map(bool, row.cells)) > max(sum(map(bool, cells)) for cells in later) / 2

    def is_data(row: Row) -> bool:
        numbers, words = tally(row)
        return not words and (numbers > 0 or not numeric)

    def mentions(row: Row) -> int:
        return len(expected.intersection(map(folded, row.cells)))

    def merit(n: int) -> tuple[int, bool, bool, bool, int]:
        numbers, words = tally(rows[n])
        adjoins_data = rows[first].start - rows[n].start == first - n
        cells = _without_label(rows[n].cells, fields)
        return mentions(rows[n]), len(cells) == fields, words > numbers, adjoins_data, len({*cells})

    first = next((n for n, row in enumerate(rows) if is_data(row) and is_wide(row)), len(rows) - 1)
    candidates = [
        n
        for n, row in enumerate(rows[:first])
        if mentions(row) or (is_wide(row) and tally(row)[1] >= max(tally(row)[0], 1))
    ]
    top = next((n for n in range(first) if tally(rows[n])[0] or is_wide(rows[n])), first)
    if candidates and source.header is not False:
        at = max(candidates, key=merit)
    elif source.header is None and _is_named(rows[first:], expected, bool(numeric)):
        at = first
    elif source.header:
        at = next((n for n in range(top, first) if is_wide(rows[n])), first)
    else:
        return [], rows[top:]
    body = rows[at + 1 :]
    # A model's categories may well have words above numbers.
    coded = {folded(name) for name, f in source.features.items() if f.labels is not None}
    names = _without_label(rows[at].cells, fields)
    numeric = [i for i in numeric if coded.isdisjoint(map(folded, names[i : i + 1]))]
    if at + 1 < first and tally(body[0])[0] == 0 and tally(body[0])[1] and len(numeric) > 1:
        body = body[1:]  # units, under the names
    return names, body


def _is_named(rows: list[Row], expected: set[str], has_numbers: bool) -> bool:
    """Whether the first row is a header although it looks like the others."""
    names = rows[0].cells
    mentioned = expected.intersection(map(folded, names))
    if has_numbers:
        return bool(mentioned) and len(set(names)) == len(names)
    recurs = any(a == b != "" for row in rows[1:] for a, b in zip(names, row.cells, strict=False))
    return bool(mentioned) or not recurs


def _without_label(header: list[str], fields: int) -> list[str]:
    """NumPy writes `# ` before the names, and NIST `Data:`."""
    if len(header) == fields + 1 and header[0].endswith(("#", ":")):
        return header[1:]
    return [header[0].removeprefix("# "), *header[1:]]


def _numbers_and_words(cells: Iterable[str]) -> tuple[int, int]:
    present = [cell for cell in cells if cell.lower() not in MISSING]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in present)
    return numbers, len(present) - numbers


def _is_numeric(column: Iterable[str]) -> bool:
    numbers, words = _numbers_and_words(column)
    return numbers >= max(words, 1)
