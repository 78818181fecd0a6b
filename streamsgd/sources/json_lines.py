"""JSON lines, decoded as messages are, and with their text then read as any file's is."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from streamsgd.formats.messages import Messages
from streamsgd.sources.cells import Cells
from streamsgd.sources.files import Block
from streamsgd.sources.source import Source

# Also after a comment or a Markdown fence, so that the refusal names that line and the real cause.
OPENING = re.compile(rb'((#|//|```).*\n)*\s*(\[\s*)?\{\s*["}]')


def read(source: Source, blocks: Iterator[Block]) -> Iterator[pl.DataFrame]:
    from streamsgd.formats.decoder import Decoder  # loads compiled code, which CSV doesn't need

    decoder, cells = Decoder(), Cells(source)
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
        names = source.column_names(frame.columns)
        yield cells.interpret(pl.DataFrame(dict(zip(names, frame, strict=True))), block.line_of)
