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
        frame = table.frame()
        columns = dict(zip(source.column_names(frame.columns), frame, strict=True))
        for name, column in columns.items():
            if column.dtype == pl.String and source.is_numbers(name):
                # Text in any line has turned the column's numbers to text, such as "1.125".
                were_numbers = pl.Series(table.fields[table.places(column.name)] >= 0)
                rows = (were_numbers & column.str.contains(AMBIGUOUS)).arg_true()
                kept = pl.Series(
                    [unmistakable(cell) for cell in column.gather(rows)], dtype=pl.String
                )
                columns[name] = column.scatter(rows, kept)
        yield cells.interpret(pl.DataFrame(columns), block.line_of)
