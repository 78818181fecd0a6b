"""Files, standard input and SQL queries, read as chunks of Int64, Float64 and String columns."""

from collections.abc import Iterator
from itertools import chain

import polars as pl

from streamsgd.sources import delimited, files, json_lines, parquet, sql
from streamsgd.sources.cells import Cells
from streamsgd.sources.source import Source

__all__ = ["Source", "read"]


def read(source: Source, cells: Cells | None = None) -> Iterator[pl.DataFrame]:
    """The source's rows in order, in chunks of bounded size. There is at least one row."""
    cells, query = cells or Cells(source), source.query
    chunks = _read_file(source, cells) if query is None else sql.read(source, query, cells)
    rows = 0
    for chunk in chunks:
        rows += chunk.height
        if chunk.height:
            yield chunk
    if not rows:
        cause = "what wrote it" if query is None else "--query"
        raise source.error(f"there are no rows of data. Check {cause}.")


def _read_file(source: Source, cells: Cells) -> Iterator[pl.DataFrame]:
    """Content decides the format, since standard input has no name and names mislead."""
    with files.opened(source) as stream:
        if stream.peek().startswith(parquet.SIGNATURE):
            yield from parquet.read(source, stream, cells)
            return
        blocks = files.blocks(source, stream)
        first = next((block for block in blocks if not block.data.isspace()), None)
        if first is None:
            raise source.error("it is empty. Check what wrote it.")
        reader = json_lines if json_lines.OPENING.match(first.data) else delimited
        yield from reader.read(source, chain([first], blocks), cells)
