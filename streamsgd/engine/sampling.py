"""The first rows of all partitions' logs, which terms are chosen from."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamsgd.engine.log import Batch, Control, Entry, EpochStart
from streamsgd.formats.table import Table

ENOUGH_VALUES, _ENOUGH_BYTES = 4_000_000, 64 << 20
_ROWS_OF_A_FILE = 64_000
_PATIENCE = 1.25
Span = tuple[int, int]  # of offsets
Read = Callable[[int, int], Iterable[Entry]]


class Log(NamedTuple):
    """What one partition has to be learned."""

    spans: Sequence[Span]
    read: Read
    lost: int = 0  # offsets that the model has learned, and that are gone

    @classmethod
    def at(cls, left_out: Iterable[Span], start: int, end: int, read: Read, lost: int = 0) -> Log:
        """Of a log with these bounds, without what rollbacks have skipped."""
        spans = []
        for skipped, resumed in [*sorted(s for s in left_out if s[0] < s[1]), (end, end)]:
            spans.append((start, min(skipped, end)))
            start = max(start, resumed)
        return cls([(first, stop) for first, stop in spans if first < stop], read, lost)

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def since(self, offset: int) -> Log:
        return self._replace(spans=[(max(a, offset), b) for a, b in self.spans if b > offset])

    def first(self, offsets: int) -> Iterator[Entry]:
        for start, end in self.spans:
            if offsets > 0:
                yield from self.read(start, min(start + offsets, end))
            offsets -= end - start


class StreamHead(NamedTuple):
    tables: list[Table]
    starts: list[int]  # each partition's first row among all of theirs
    ends: dict[int, int]  # the offset after each partition's part
    is_all: bool  # whether more would be too much, or only repeat a replay's rows


def have(logs: Sequence[Log], size: int) -> bool:
    """It waits a little for each partition's even share, which makes the sample the same always."""
    sizes = [own.size for own in logs]
    return min(sizes) * len(sizes) >= size or sum(sizes) >= _PATIENCE * size


def head_of(logs: Sequence[Log], size: int) -> StreamHead:
    """At most so many offsets in all, shared out as evenly as the partitions allow."""
    sizes = np.array([own.size for own in logs])
    share = bisect_right(range(1, size + 1), size, key=lambda each: sizes.clip(max=each).sum())
    batches, starts, ends, repeats = list[Batch](), list[int](), dict[int, int](), False
    for partition, own in enumerate(logs):
        starts.append(sum(batch.table.rows for batch in batches))
        datasets = set[str]()
        for entry in own.first(share):
            if record := _start_in(entry):
                if record.content_hash in datasets:
                    repeats = True
                    break
                datasets.add(record.content_hash)
            batches += [entry] if isinstance(entry, Batch) else []
            ends[partition] = entry.next_offset
    values = sum(int((batch.table.ends - batch.table.starts).sum()) for batch in batches)
    size_bytes = sum(int(batch.messages.lengths.sum()) for batch in batches if batch.messages)
    is_all = repeats or values >= ENOUGH_VALUES or size_bytes >= _ENOUGH_BYTES
    return StreamHead([batch.table for batch in batches], starts, ends, is_all)


def opening(logs: Sequence[Log]) -> EpochStart | None:
    """The dataset record, if the logs begin with a replay."""
    return _start_in(next((entry for own in logs for entry in own.first(own.size)), None))


def _start_in(entry: Entry | None) -> EpochStart | None:
    record = entry.record if isinstance(entry, Control) else None
    return record if isinstance(record, EpochStart) else None


def rows_to_sample(record: EpochStart, partition: int) -> int:
    rows = min(record.rows, _ROWS_OF_A_FILE, 2 * ENOUGH_VALUES // max(len(record.columns), 1))
    return len(range(partition, rows, record.partitions))


def head_of_replay(record: EpochStart, logs: Sequence[Log]) -> list[Table]:
    """Each partition's `rows_to_sample` in turn; or nothing, until they have all come."""
    tables = []
    for partition, own in enumerate(logs[: record.partitions]):
        lacking = rows_to_sample(record, partition)
        for entry in own.first(own.size) if own.size >= lacking else ():
            if isinstance(entry, Batch):
                tables.append(entry.table[:lacking])
                lacking -= tables[-1].rows
            if not lacking:
                break
        if lacking:
            return []
    return tables
