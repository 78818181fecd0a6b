"""JSON lines, decoded as messages are, and with their text then read as any file's is."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from streamsgd.formats.messages import Messages
from streamsgd.sources.cells import AMBIGUOUS, Cells, unmistakable
from streamsgd.sources.files import Block
from streamsgd.sources.source import Source

# Also after a comment or a Markdown fence, so that the refusal names that line and the real cause.
OPENING = re.compile(rb'((#|//|```).*\n)*\s*(\[\s*)?\{\s*["}]')


def read(source: Source, blocks: Iterator[Block], cells: Cells) -> Iterator[pl.DataFrame]:
    from streamsgd.formats.decoder import Decoder  # loads compiled code, which CSV doesn't need

    decoder = Decoder()
    for block in blocks:
        lines = Messages.of_lines(block.data, block.first_line)
        filled = np.ones(len(lines), bool)
        for row in np.flatnonzero(lines.data[lines.starts] <= ord(" ")).tolist():
            filled[row] = bool((lines.value(row) or b"").strip())
        lines = lines[filled]
        table = decoder.decode(lines)
        if table.faults:
            row = min(table.faults)
            problem = f"{table.faults[row].rstrip('.')}. Write one whole JSON object to a line."
            raise source.error(problem, lines.offsets.item(row))
        names = source.column_names(table.frame.columns)
        columns = dict(zip(names, table.frame, strict=True))
        for name in filter(source.is_numbers, names):
            columns[name] = _with_numbers_kept(columns[name], lines)
        yield cells.interpret(pl.DataFrame(columns), block.line_of)


def _with_numbers_kept(column: pl.Series, lines: Messages) -> pl.Series:
    """Text in any line turns a column's numbers to text too. Only their own lines still tell."""
    if column.dtype != pl.String:
        return column
    rows = column.str.contains(AMBIGUOUS).arg_true()
    found = zip(rows, column.gather(rows), strict=True)
    kept = [
        c if f'"{c}"'.encode() in (lines.value(r) or b"") else unmistakable(c) for r, c in found
    ]
    return column.clone().scatter(rows, kept) if kept else column
