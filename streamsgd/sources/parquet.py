"""Parquet, with its many types brought down to three."""

import io
from collections.abc import Iterator

import polars as pl

from streamsgd.errors import quoted
from streamsgd.formats.lists import list_cells
from streamsgd.sources.cells import Cells
from streamsgd.sources.source import CHUNK_CELLS, Source

SIGNATURE = b"PAR1\x15"


def read(source: Source, stream: io.BufferedReader, cells: Cells) -> Iterator[pl.DataFrame]:
    # The index is at the end of the file, so a pipe has to be taken in whole.
    is_file = isinstance(stream.raw, io.FileIO) and stream.seekable()
    try:
        table = pl.scan_parquet(stream if is_file else stream.read())
        start, rows = 0, 1000
        while (frame := table.slice(start, rows).collect()).height:
            columns = [plain for column in frame for plain in flattened(column)]
            names = source.column_names([column.name for column in columns])
            frame = pl.DataFrame(dict(zip(names, columns, strict=True)))
            yield cells.interpret(frame)
            start += frame.height
            row_bytes = max(frame.estimated_size() / frame.height, 8 * frame.width)
            rows = int(16 * CHUNK_CELLS / row_bytes) + 1
    except pl.exceptions.PolarsError as error:
        cause = quoted(str(error).partition("\n")[0], 120)
        raise source.error(f"this Parquet file is unreadable: {cause}. Write it again.") from None


def flattened(column: pl.Series) -> Iterator[pl.Series]:
    dtype = column.dtype
    if dtype == pl.Struct:
        for field in column.struct.unnest():
            yield from flattened(field.alias(f"{column.name}.{field.name}"))
    elif dtype.is_nested():
        yield list_cells(column)
    elif dtype == pl.Duration:
        yield column.dt.total_microseconds() / 1e6
    elif dtype.is_temporal():
        yield column.dt.to_string("iso:strict")
    elif dtype == pl.Binary:
        yield column.bin.encode("hex")
    elif dtype.is_decimal():
        yield column.cast(pl.String).cast(pl.Float64)  # correctly rounded, unlike a direct cast
    elif dtype.is_float():
        yield column.cast(pl.Float64)
    elif dtype.is_integer() and column.cast(pl.Int64, strict=False).count() == column.count():
        yield column.cast(pl.Int64)
    else:
        yield column.cast(pl.String)
