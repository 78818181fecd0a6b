"""Rows that are read once and then replayed, in order or shuffled, however many there are."""

import hashlib
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import pairwise
from typing import IO, Self, cast

import numpy as np
import polars as pl

from streamsgd.encoding.table import spelled
from streamsgd.errors import StreamsgdError

MEMORY_BYTES = 96 << 20
FRAME_BYTES = 16 << 20

_MAX_BUCKETS = 128  # each is an open file, and macOS allows 256
_KEY = "\0key"


class Spool:
    """Consumes the chunks at once, and gives their rows back under one schema."""

    def __init__(self, chunks: Iterable[pl.DataFrame], memory_bytes: int = MEMORY_BYTES) -> None:
        self._rows = _Pile(memory_bytes)
        self._shuffled = _Pile(0)
        self._seed: tuple[int, ...] | None = None
        survey = _Survey()
        try:
            for chunk in chunks:
                survey.add(chunk)
                self._rows.append(chunk)
        except BaseException:
            self.close()
            raise
        self.schema = survey.schema()
        self.rows = self._rows.rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._rows.close()
        self._shuffled.close()

    @cached_property
    def content_hash(self) -> str:
        """Of names, types and values alone: not of how they were chunked or are laid out."""
        digests = {name: (hashlib.sha256(), hashlib.sha256()) for name in self.schema}
        for frame in self.in_order():
            for column in frame:
                fixed, text = digests[column.name]
                if column.dtype == pl.String:
                    text.update(column.str.join("").item().encode())
                    column = column.str.len_bytes().cast(pl.Int64).fill_null(-1)
                else:
                    text.update(column.is_null().to_numpy().tobytes())
                fixed.update(np.ascontiguousarray(column.fill_null(0).to_numpy()).data)
        summary = [
            [name, dtype.to_python().__name__, *(digest.hexdigest() for digest in digests[name])]
            for name, dtype in self.schema.items()
        ]
        return hashlib.sha256(json.dumps(summary).encode()).hexdigest()

    def in_order(self) -> Iterator[pl.DataFrame]:
        for chunk in self._rows:
            yield from _slices(_conformed(chunk, self.schema))

    def shuffled(self, seed: Sequence[int]) -> Iterator[pl.DataFrame]:
        """All rows, sorted by a random key each, so the order depends on the seed alone.

        The latest shuffle is kept for the next call. Another seed ends its iterators.
        """
        if tuple(seed) != self._seed:
            self._shuffled.close()
            self._seed, self._shuffled = None, _Pile(self._memory_for_copies)
            rng = np.random.default_rng(list(seed))
            keyed = (f.with_columns(pl.Series(_KEY, rng.random(len(f)))) for f in self.in_order())
            for frame in self._sorted(keyed, self._rows.size_bytes + 8 * self.rows, 0.0, 1.0):
                for piece in _slices(frame.drop(_KEY)):
                    self._shuffled.append(piece)
            self._seed = tuple(seed)
        return iter(self._shuffled)

    @property
    def _memory_for_copies(self) -> float:
        return 0 if self._rows.is_on_disk else math.inf

    def _sorted(
        self, frames: Iterable[pl.DataFrame], size_bytes: int, low: float, high: float
    ) -> Iterator[pl.DataFrame]:
        """Sorts keys in [low, high): at once if few, else by scattering them into buckets."""
        count = min(math.ceil(size_bytes / (2 * FRAME_BYTES)), _MAX_BUCKETS)
        if count <= 2:
            yield from (_by_key(frame) for frame in _joined(frames, math.inf))
            return
        edges = np.linspace(low, high, count + 1)
        with ExitStack() as stack:
            buckets = [
                stack.enter_context(closing(_Pile(self._memory_for_copies))) for _ in edges[1:]
            ]
            for frame in _joined(frames, 2 * FRAME_BYTES):
                frame = _by_key(frame)
                cuts = np.searchsorted(frame[_KEY].to_numpy(), edges).tolist()
                for n, bucket in enumerate(buckets):
                    bucket.append(frame[cuts[n] : cuts[n + 1]])
            for n, bucket in enumerate(buckets):
                size_bytes = bucket.size_bytes if bucket.rows > 1 else 0
                yield from self._sorted(bucket, size_bytes, edges[n], edges[n + 1])
                bucket.close()


class _Pile:
    """Frames in order: in memory up to a size, and past it as Arrow IPC in a temporary file.

    The file is private and has no name, so not even a killed process leaves it behind.
    """

    def __init__(self, memory_bytes: float) -> None:
        self.rows = self.size_bytes = 0
        self._memory_bytes = memory_bytes
        self._frames: list[pl.DataFrame] = []
        self._file: IO[bytes] | None = None
        self._ends = [0]

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def append(self, frame: pl.DataFrame) -> None:
        if frame.is_empty():
            return
        self.rows += frame.height
        self.size_bytes += _size_bytes(frame)
        self._frames.append(frame)
        if self.size_bytes > self._memory_bytes:
            self._spill()

    def _spill(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="streamsgd-")  # noqa: SIM115
            while self._frames:
                self._file.write(self._frames.pop(0).write_ipc_stream(None).getbuffer())
                self._ends.append(self._file.tell())
            self._file.flush()
        except OSError as error:
            raise StreamsgdError(
                f"The rows cannot be kept in {tempfile.tempdir or 'a temporary directory'}: "
                f"{error.strerror}. Free some space, or set TMPDIR to a larger disk."
            ) from None

    def __iter__(self) -> Iterator[pl.DataFrame]:
        yield from self._frames
        for start, end in pairwise(self._ends):
            assert self._file is not None
            self._file.seek(start)
            yield pl.read_ipc_stream(self._file.read(end - start))

    def close(self) -> None:
        self._frames = []
        if self._file is not None:
            with suppress(OSError):  # on a full disk, closing fails to flush what nobody needs
                self._file.close()


class _Survey:
    """Finds for each column the narrowest type that holds all of its values exactly."""

    def __init__(self) -> None:
        self._dtypes: dict[str, set[pl.DataType]] = {}
        self._too_long_for_float: set[str] = set()

    def add(self, chunk: pl.DataFrame) -> None:
        for column in chunk:
            dtypes = self._dtypes.setdefault(column.name, set())
            if column.null_count() < len(column):
                dtypes.add(column.dtype)
                if column.dtype == pl.Int64 and not _fits_float(column):
                    self._too_long_for_float.add(column.name)

    def schema(self) -> pl.Schema:
        return pl.Schema({name: self._common(name) for name in self._dtypes})

    def _common(self, name: str) -> pl.DataType:
        dtypes = self._dtypes[name]
        if len(dtypes) == 1:
            return next(iter(dtypes))
        needs_text = pl.String() in dtypes or name in self._too_long_for_float
        return pl.String() if needs_text else pl.Float64()


def _fits_float(integers: pl.Series) -> bool:
    return all(abs(cast(int, bound)) <= 2**53 for bound in (integers.min(), integers.max()))


def _conformed(chunk: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    if chunk.schema == schema:
        return chunk
    columns = []
    for name, dtype in schema.items():
        column = chunk.get_column(name, default=pl.Series(name).clear(chunk.height))
        is_respelled = dtype == pl.String and column.dtype.is_numeric()
        columns.append(spelled(column) if is_respelled else column.cast(dtype))
    return pl.DataFrame(columns)


def _size_bytes(frame: pl.DataFrame) -> int:
    """Polars leaves out the 16 bytes with which it refers to each string."""
    return int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())


def _slices(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    count = _size_bytes(frame) // FRAME_BYTES + 1
    return frame.iter_slices(math.ceil(frame.height / count))


def _joined(frames: Iterable[pl.DataFrame], size_bytes: float) -> Iterator[pl.DataFrame]:
    held, held_bytes = [], 0
    for frame in frames:
        held.append(frame)
        held_bytes += _size_bytes(frame)
        if held_bytes >= size_bytes:
            yield pl.concat(held)
            held, held_bytes = [], 0
    if held:
        yield pl.concat(held)


def _by_key(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.sort(_KEY, maintain_order=True)
