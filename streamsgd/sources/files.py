"""A file or standard input as bytes, and those bytes as blocks of whole lines."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from streamsgd.errors import UsageError
from streamsgd.sources.source import Source

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 4 << 20

_REFUSALS = {
    rb"PK\x03\x04": "this is an Excel workbook or a zip archive. Save the table as CSV.",
    rb"\xd0\xcf\x11\xe0": "this is an Excel workbook. Save the sheet as CSV.",
    rb"SQLite format 3\0": 'this is a SQLite database. Add --query "SELECT * FROM your_table".',
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "of compressed files only gzip is read. Unpack it.",
    rb"%PDF-|\x89PNG|\x93NUMPY|ARROW1\0|Obj\x01|\x80[\x02-\x05]|(?s:.{257})ustar[\0 ]": (
        "this binary format is not read. Save the table as CSV, JSON lines or Parquet."
    ),
}


class Block(NamedTuple):
    """Whole lines in UTF-8, each of which ends in a line feed."""

    first_line: int
    data: bytes

    def line_at(self, position: int) -> int:
        return self.first_line + count(self.data[:position], "\n")

    def line_of(self, value: str) -> int:
        """The first line with this value, sought in quotes first, as `1,234` may be two fields."""
        position = self.data.find(f'"{value}"'.encode())
        return self.line_at(position if position >= 0 else max(self.data.find(value.encode()), 0))


def count(data: bytes, character: str) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def existing(source: Source, location: str) -> Path:
    path = Path(location).expanduser()
    if path.is_dir():
        raise source.error("this is a directory. Name a file in it.")
    if not path.exists():
        raise source.error("there is no such file. Check the path.")
    return path


@contextmanager
def opened(source: Source) -> Iterator[io.BufferedReader]:
    """The source's bytes, unpacked if they are gzip."""
    if "://" in source.location:
        raise UsageError(f"{source.name}: a database needs --query. Other URLs are not read.")
    stream: io.BufferedReader[Any]
    try:
        with ExitStack() as stack:
            if source.location == "-":
                stream = io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer))
                stack.callback(stream.detach)  # standard input is not ours to close
            else:
                stream = stack.enter_context(existing(source, source.location).open("rb"))
            if stream.peek().startswith(b"\x1f\x8b"):
                stream = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=stream)))
            for signature, refusal in _REFUSALS.items():
                if re.match(signature, stream.peek()):
                    raise source.error(refusal)
            yield stream
    except EOFError, zlib.error, gzip.BadGzipFile:
        raise source.error("the gzip data is damaged or cut short. Copy the file again.") from None
    except OSError as error:
        raise source.error(f"it cannot be read: {error.strerror or error}.") from None


def blocks(source: Source, stream: io.BufferedReader) -> Iterator[Block]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(source.encoding)(), True)
    line, rest, ended = 1, b"", False
    while not ended:
        raw = stream.read(BLOCK_BYTES)
        ended = len(raw) < BLOCK_BYTES
        try:
            # Files that were joined with `cat` have byte-order marks in the middle too.
            data = rest + decoder.decode(raw, ended).replace("\ufeff", "").encode()
        except UnicodeError as error:
            line += raw.count(b"\n", 0, getattr(error, "start", 0))
            raise _not_text(source, line) from None
        if line == 1 and data.count(b"\0", 0, 400) > min(len(data), 400) / 4:
            raise _not_text(source, line)
        if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES) < 0:
            raise source.error("it is over the limit of 4 MiB. Write one row to a line.", line)
        if ended and not data.endswith(b"\n"):
            data += b"\n"
        end = data.rfind(b"\n") + 1
        if end:
            yield Block(line, data[:end])
        line, rest = line + count(data, "\n"), data[end:]


def _not_text(source: Source, line: int) -> Exception:
    return source.error(
        f"this is not {source.encoding} text. Name its encoding, such as --encoding cp1252 or "
        "--encoding utf-16. If the file is binary, save the table as CSV.",
        line,
    )
