"""Delimited text. Polars reads each block that is regular; the csv module reads the rest."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import chain, pairwise

import numpy as np
import polars as pl

from streamsgd.errors import quoted
from streamsgd.sources.cells import Cells
from streamsgd.sources.dialect import Dialect, detect
from streamsgd.sources.files import MAX_LINE_BYTES, Block, count
from streamsgd.sources.source import Source, folded

log = logging.getLogger(__name__)

Dtypes = dict[str, pl.DataType]

_COMMENT = re.compile(r"#(?!\d)|```")  # "#7" is likelier an id
_TOTAL = re.compile(rb'[\s",;|]*((?:grand )?totals?|sum|summe|gesamt):?"?[\s,;|]', re.I)


def read(source: Source, blocks: Iterator[Block], cells: Cells) -> Iterator[pl.DataFrame]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    first = next(blocks)
    dialect = detect(source, first)
    cells.points_may_group = dialect.separator == ";"
    cells.guess(dialect.names, dialect.sample)
    body = Block(
        first.first_line + dialect.lines_above, first.data.split(b"\n", dialect.lines_above)[-1]
    )
    blocks = chain([body], blocks)
    if dialect.separator == " ":
        blocks = map(_single_spaced, blocks)
    unfinished = None
    with ThreadPoolExecutor(2, "parse") as pool:
        parser = _Parser(dialect, pool)
        for block, following in pairwise(chain(blocks, [None])):
            assert block is not None
            if unfinished:
                block = Block(unfinished.first_line, unfinished.data + block.data)
            if following is None:
                block = _without_total(source, block)
            frame, unfinished = parser.parse(block, following, cells.plain_dtypes), None
            if frame is None:
                frame, unfinished = _parse_irregular(source, block, dialect)
            if unfinished and (following is None or len(unfinished.data) > MAX_LINE_BYTES):
                raise source.error("a quote is never closed. Close it.", unfinished.first_line)
            yield cells.interpret(_data_rows(frame, dialect), block.line_of)


class _Parser:
    """Begins on the following block early, and again if its lines or types turn out otherwise."""

    def __init__(self, dialect: Dialect, pool: Executor) -> None:
        self._dialect, self._pool = dialect, pool
        self._begun: tuple[bytes, Dtypes, Future[pl.DataFrame | None]] | None = None

    def parse(self, block: Block, following: Block | None, dtypes: Dtypes) -> pl.DataFrame | None:
        parsing = self._begin(block.data, dtypes)
        if following:
            self._begin(following.data, dtypes)
        return parsing.result()

    def _begin(self, data: bytes, dtypes: Dtypes) -> Future[pl.DataFrame | None]:
        if self._begun is None or self._begun[:2] != (data, dtypes):
            known = dict(dtypes)
            self._begun = data, known, self._pool.submit(_parse_regular, data, self._dialect, known)
        return self._begun[2]


def _parse_regular(data: bytes, dialect: Dialect, dtypes: Dtypes) -> pl.DataFrame | None:
    """The rows, unless some line is out of shape. Columns known to be plain skip the text stage."""
    separator = dialect.separator
    if separator != " " and b'"' in data and f'{separator} "'.encode() in data:
        return None  # Polars would take these quotes for text
    if pl.Int64 in dtypes.values() and _has_leading_zero(data, separator):
        dtypes = {name: dtype for name, dtype in dtypes.items() if dtype != pl.Int64}
    spares = [f"\n{n}" for n in range(len(dialect.names), dialect.fields)]
    for known in (dtypes, {}):
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=separator,
                schema={name: known.get(name, pl.String()) for name in dialect.names + spares},
            )
        except pl.exceptions.PolarsError:
            continue
        if any(frame[name].count() for name in spares) or _has_short_line(data, frame, separator):
            return None
        return frame.drop(spares) if spares else frame
    return None


def _has_leading_zero(data: bytes, separator: str) -> bool:
    """Whether a field starts like the code 01234, which Polars would read as a number."""
    text = np.frombuffer(data, np.uint8)
    before, digit = text[:-2], text[2:] - np.uint8(ord("0"))
    starts = (before == ord(separator)) | (before <= ord('"'))  # line feed, space or quote
    return (data[:2].isdigit() and data[0] == ord("0")) or bool(
        (starts & (text[1:-1] == ord("0")) & (digit < 10)).any()
    )


def _has_short_line(data: bytes, frame: pl.DataFrame, separator: str) -> bool:
    """Polars pads short lines with nulls, so the separators have to be counted."""
    if not frame.to_series(-1).has_nulls():
        return False
    surplus = count(data, separator) - frame.height * (frame.width - 1)
    if b'"' in data:
        texts = (column for column in frame if column.dtype == pl.String)
        surplus -= sum(int(text.str.count_matches(separator, literal=True).sum()) for text in texts)
    return surplus != 0


def _parse_irregular(
    source: Source, block: Block, dialect: Dialect
) -> tuple[pl.DataFrame, Block | None]:
    """The rows as text, and the lines of a last row whose quote is still open."""
    separator, width = dialect.separator, len(dialect.names)
    text = re.sub(f'" +(?=[{re.escape(separator)}\n])', '"', block.data.decode())
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, done, unfinished = [], 0, None
    try:
        for row in reader:
            if len(row) >= width and not "".join(row[width:]).strip():
                rows.append(row[:width])
            elif "".join(row).strip() and not _COMMENT.match(row[0]):
                raise source.error(
                    f"{quoted(separator.join(row))} has {len(row)} fields, not {width}. Mend the "
                    f"line, quote values that hold {quoted(separator)}, or give --separator.",
                    block.first_line + done,
                )
            done = reader.line_num
    except csv.Error as error:
        if "end of data" not in str(error):
            problem = 'a quoted value does not end at a separator. Write a quote inside it as "".'
            raise source.error(problem, block.first_line + done) from None
        unfinished = Block(block.first_line + done, block.data.split(b"\n", done)[-1])
    return pl.DataFrame(rows, dict.fromkeys(dialect.names, pl.String), orient="row"), unfinished


def _data_rows(frame: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """Without empty rows, and without the headers of files that were joined together."""
    if any(column.dtype != pl.String and not column.has_nulls() for column in frame):
        return frame  # neither kind of row has a number
    for unwanted in ([""] * frame.width, dialect.header):
        matches = None
        for column, cell in zip(frame, unwanted, strict=False):
            if column.dtype == pl.String:
                same = column.str.strip_chars().fill_null("") == cell
            else:
                same = column.is_null() & (cell == "")
            matches = same if matches is None else matches & same
            if not matches.any():
                break
        else:
            frame = frame if matches is None else frame.filter(~matches)
    return frame


def _without_total(source: Source, block: Block) -> Block:
    """Drops a last row of totals, unless other rows or the model have its label as a value."""
    data = block.data.rstrip(b"\n")
    start = data.rfind(b"\n", 0, len(data.rstrip(b" \t\n,;|"))) + 1
    total = _TOTAL.match(data, start)
    learned = (folded(label) for f in source.features.values() for label in f.labels or ())
    if total and not (
        re.search(rb'(?m)^[ \t",;|]*%b\b' % total[1], data[:start])
        or folded(total[1].decode()) in learned
    ):
        log.warning("%s line %d: left out, as a row of totals.", source.name, block.line_at(start))
        return Block(block.first_line, data[:start])
    return Block(block.first_line, data + b"\n")


def _single_spaced(block: Block) -> Block:
    data = block.data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return Block(block.first_line, data.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" "))
