"""An epoch's rows as record batches. Those that a later epoch repeats are encoded only once."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from streamsgd.engine.log import Epoch
from streamsgd.formats.json.writing import messages_of
from streamsgd.kafka.record_batches import RecordBatch, batches_of
from streamsgd_producer.dataset import Chunk, Dataset, Schedule

KEPT_BYTES = 1 << 30


class Parcel(NamedTuple):
    next_row: int  # of the epoch, after this parcel
    batches: list[list[RecordBatch]]  # for each partition


class _Receipt(NamedTuple):
    next_row: int
    batches: list[list[tuple[int, int]]]  # the bytes and messages of each


class Parcels:
    """Keeps an epoch's first parcels in a temporary file, as far as there is room to spare."""

    def __init__(self, dataset: Dataset, schedule: Schedule) -> None:
        self._dataset, self._schedule = dataset, schedule
        self._receipts: list[_Receipt] = []
        self._file: io.BufferedRandom | None = None
        self._room_bytes = 0
        if schedule.epochs != 1 and schedule.shuffle != "each-epoch":
            with suppress(OSError):
                free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
                self._file = tempfile.TemporaryFile(prefix="streamsgd-")  # noqa: SIM115
                self._room_bytes = min(KEPT_BYTES, free_bytes // 10)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # on a full disk, closing fails to flush what nobody needs
                self._file.close()

    def of(self, epoch: Epoch, first_row: int) -> Iterator[Parcel]:
        """All epochs must have the same partitions, and only one may be read at a time."""
        row = first_row
        for parcel in () if first_row else self._kept():
            row = parcel.next_row
            yield parcel
        if row == self._dataset.rows:
            return
        for parcel in _packed(self._dataset.chunks(epoch, self._schedule, row)):
            if self._room_bytes > 0 and not first_row:
                self._keep(parcel)
            yield parcel

    def _keep(self, parcel: Parcel) -> None:
        assert self._file
        try:
            for batches in parcel.batches:
                for batch in batches:
                    self._room_bytes -= self._file.write(batch.data.data)
            self._file.flush()
        except OSError:
            self._room_bytes, self._receipts = 0, []
            self.close()
            return
        sizes = [[(len(b.data), b.count) for b in batches] for batches in parcel.batches]
        self._receipts.append(_Receipt(parcel.next_row, sizes))

    def _kept(self) -> Iterator[Parcel]:
        if self._file and self._receipts:
            self._file.seek(0)
        for next_row, sizes in self._receipts:
            yield Parcel(next_row, [[self._read(*size) for size in dealt] for dealt in sizes])

    def _read(self, size_bytes: int, count: int) -> RecordBatch:
        assert self._file
        data = np.empty(size_bytes, np.uint8)
        self._file.readinto(data.data)
        return RecordBatch(data, count)


def _packed(chunks: Iterator[Chunk]) -> Iterator[Parcel]:
    """Two at a time, since Polars writes a chunk of wide rows on one thread."""

    def pack(chunk: Chunk) -> Parcel:
        return Parcel(chunk.next_row, [[*batches_of(messages_of(f))] for f in chunk.frames])

    with ThreadPoolExecutor(2, "pack") as pool:
        begun = (pool.submit(pack, chunk) for chunk in chunks)
        for packing, _ in pairwise(chain(begun, [None])):
            assert packing is not None
            yield packing.result()
