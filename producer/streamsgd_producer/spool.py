"""Rows that are read once and then replayed, in order or shuffled, however many there are."""

import hashlib
import json
import math
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import groupby, pairwise
from typing import IO, Self, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamsgd.errors import StreamsgdError
from streamsgd.formats.text import spelled

MEMORY_BYTES = 256 << 20
BUCKET_BYTES = 6 << 20  # small enough to be permuted in the processor's cache
FRAME_BYTES = 16 << 20

_JOINED_BYTES = FRAME_BYTES * 7 // 10  # so that one more chunk leaves it under FRAME_BYTES
_MAX_BUCKETS = 128  # each is an open file, and macOS allows 256


class Spool:
    """Consumes the chunks at once, and gives their rows back under one schema."""

    def __init__(self, chunks: Iterable[pl.DataFrame], memory_bytes: int = MEMORY_BYTES) -> None:
        self._rows = _Pile(memory_bytes)
        self._buckets = _Buckets(on_disk=False)
        self._seed: tuple[int, ...] | None = None
        survey = _TypeSurvey()
        try:
            for _, alike in groupby(chunks, lambda chunk: (chunk.columns, chunk.dtypes)):
                for frame in _joined(alike, _JOINED_BYTES):
                    survey.add(frame)
                    self._rows.append(frame)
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
        self._buckets.close()

    @cached_property
    def content_hash(self) -> str:
        """Of names, types and values alone: not of how they were chunked or are laid out."""
        digests = {name: (hashlib.sha256(), hashlib.sha256()) for name in self.schema}
        row = 0
        for frame in self.in_order():
            for column in frame:
                fixed, others = digests[column.name]
                if column.dtype == pl.String:
                    others.update(column.str.join("").item().encode())
                    column = column.str.len_bytes().cast(pl.Int64).fill_null(-1)
                elif column.has_nulls():
                    others.update((np.flatnonzero(column.is_null().to_numpy()) + row).data)
                    column = column.fill_null(0)
                fixed.update(np.ascontiguousarray(column.to_numpy()).data)
            row += frame.height
        summary = [
            [name, dtype.to_python().__name__, *(digest.hexdigest() for digest in digests[name])]
            for name, dtype in self.schema.items()
        ]
        return hashlib.sha256(json.dumps(summary).encode()).hexdigest()

    @cached_property
    def _size_bytes(self) -> int:
        if pl.String() not in self.schema.dtypes():  # no need to read them back
            return 8 * self.rows * len(self.schema)
        return sum(map(_size_bytes, self.in_order()))

    def in_order(self) -> Iterator[pl.DataFrame]:
        chunks = (_conformed(chunk, self.schema) for chunk in self._rows)
        for frame in _joined(chunks, _JOINED_BYTES):
            yield from _slices(frame)

    def shuffled(self, seed: Sequence[int]) -> Iterator[pl.DataFrame]:
        """A uniform shuffle of all rows: each goes to a random bucket, and each bucket is permuted.

        The buckets are kept for the next call. Another seed ends its iterators.
        """
        if tuple(seed) != self._seed:
            self._buckets.close()
            self._seed, self._buckets = None, _Buckets(self._rows.is_on_disk)
            self._buckets.scatter(self.in_order(), self._size_bytes, seed)
            self._seed = tuple(seed)
        return self._buckets.permuted(seed)


class _Buckets:
    """How many there are follows from the content, so that it and the seed decide the order."""

    def __init__(self, on_disk: bool) -> None:
        self._on_disk = on_disk
        self._piles: list[_Pile] = []

    def scatter(self, frames: Iterable[pl.DataFrame], size_bytes: int, seed: Sequence[int]) -> None:
        count = min(size_bytes // BUCKET_BYTES + 1, _MAX_BUCKETS)
        self._piles = [_Pile(0 if self._on_disk else math.inf) for _ in range(count)]
        random = np.random.default_rng([*seed, _MAX_BUCKETS])
        # Each frame leaves a piece in every bucket, and on disk a piece costs much per column.
        for frame in _joined(frames, FRAME_BYTES if self._on_disk else _JOINED_BYTES):
            drawn = (random.random(frame.height) * count).astype(np.uint8)
            grouped, start = _gathered(frame, drawn.argsort(kind="stable")), 0
            for pile, rows in zip(self._piles, np.bincount(drawn).tolist(), strict=False):
                pile.append(grouped[start : start + rows])
                start += rows

    def permuted(self, seed: Sequence[int]) -> Iterator[pl.DataFrame]:
        for number, pile in enumerate(self._piles):
            own_seed = [*seed, _MAX_BUCKETS + 1 + number]
            if pile.size_bytes > 8 * BUCKET_BYTES and pile.rows > 1:
                with closing(_Buckets(self._on_disk)) as smaller:
                    smaller.scatter(pile, pile.size_bytes, own_seed)
                    yield from smaller.permuted(own_seed)
            elif pile.rows:
                order = np.random.default_rng(own_seed).permutation(pile.rows)
                yield from _slices(_gathered(pl.concat(pile), order))

    def close(self) -> None:
        while self._piles:
            self._piles.pop().close()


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
        self._reading = threading.Lock()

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
            with self._reading:
                self._file.seek(start)
                stored = self._file.read(end - start)
            yield pl.read_ipc_stream(stored)

    def close(self) -> None:
        self._frames = []
        if self._file is not None:
            with suppress(OSError):  # on a full disk, closing fails to flush what nobody needs
                self._file.close()


class _TypeSurvey:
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
    """Whatever the layout: 8 bytes a cell, and for text its length and 8 more to refer to it."""
    texts = [
        frame.to_series(j) for j, dtype in enumerate(frame.dtypes) if isinstance(dtype, pl.String)
    ]
    lengths = sum(int(text.str.len_bytes().sum()) for text in texts)
    return 8 * frame.height * (frame.width + len(texts)) + lengths


def _slices(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    count = _size_bytes(frame) // FRAME_BYTES + 1
    return frame.iter_slices(math.ceil(frame.height / count))


def _joined(frames: Iterable[pl.DataFrame], size_bytes: int) -> Iterator[pl.DataFrame]:
    """Large frames, as each costs something per column. NumPy can view their columns uncopied."""
    held, held_bytes = [], 0
    for frame in frames:
        held.append(frame)
        held_bytes += _size_bytes(frame)
        if held_bytes >= size_bytes:
            yield pl.concat(held).rechunk()
            held, held_bytes = [], 0
    if held:
        yield pl.concat(held).rechunk()


def _gathered(frame: pl.DataFrame, rows: NDArray[np.integer]) -> pl.DataFrame:
    return frame.rechunk()[pl.Series(rows.astype(np.uint32))]
