"""Checkpoints in a topic: written in parts that fit a record, read back whole or not at all."""

import hashlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel, ValidationError

from streamsgd.engine.checkpoint import FORMAT, Checkpoint, CorruptError, check_format
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.reader import Fetched, Reader
from streamsgd.kafka.writer import Writer

_PART_BYTES = 512 << 10
_FIRST_LOOK_BACK = 16  # offsets, for each partition of the input
_OPEN_TRANSACTION_TIMEOUT_S = 30.0


class Head(BaseModel):
    """The last record of a checkpoint, under the key "3" for partition 3. Parts are "3/0", ..."""

    format: int = FORMAT
    partition: int
    partitions: int  # of the input topic
    generation: int
    next_offset: int
    rows_learned: int
    rolling_cost: float | None
    written_ms: int
    parts: int
    sha256: str


class _Format(BaseModel):
    format: int


@dataclass(frozen=True)
class Packed:
    head: Head
    body: bytes

    @classmethod
    def of(cls, checkpoint: Checkpoint, partitions: int) -> "Packed":
        body, costs = checkpoint.to_bytes(), checkpoint.scores.recent_costs()
        head = Head(
            partition=checkpoint.partition,
            partitions=partitions,
            generation=checkpoint.generation,
            next_offset=checkpoint.next_offset,
            rows_learned=checkpoint.rows_learned,
            rolling_cost=costs.mean() if len(costs) else None,
            written_ms=time.time_ns() // 1_000_000,
            parts=-(-len(body) // _PART_BYTES),
            sha256=hashlib.sha256(body).hexdigest(),
        )
        return cls(head, body)

    def send(self, writer: Writer, topic: str) -> None:
        key = str(self.head.partition)
        for part in range(self.head.parts):
            piece = self.body[part * _PART_BYTES : (part + 1) * _PART_BYTES]
            writer.send(topic, piece, key=f"{key}/{part}".encode())
        writer.send(topic, self.head.model_dump_json().encode(), key=key.encode())


@dataclass(frozen=True)
class Stored:
    """A checkpoint as it was read. Nothing is unpacked until it is asked for."""

    place: str
    record: bytes
    parts: dict[int, bytes]

    @cached_property
    def head(self) -> Head:
        try:
            check_format(_Format.model_validate_json(self.record).format, FORMAT, "checkpoint")
            return Head.model_validate_json(self.record)
        except ValidationError:
            raise self._corrupt("its head can't be read") from None

    @property
    def is_whole(self) -> bool:
        return all(part in self.parts for part in range(self.head.parts))

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Shared by all who ask: clone it before learning on."""
        body = b"".join(self.parts.get(part, b"") for part in range(self.head.parts))
        if hashlib.sha256(body).hexdigest() != self.head.sha256:
            raise self._corrupt("its checksum is wrong")
        try:
            return Checkpoint.from_bytes(body)
        except CorruptError as error:
            raise self._corrupt(str(error)) from None

    def _corrupt(self, cause: str) -> CorruptError:
        return CorruptError(
            f"The checkpoint at {self.place} is corrupt: {cause}. Return to a version that "
            "`streamsgd history` lists with `streamsgd rollback --relearn`."
        )


class Assembler:
    """Turns a topic's records, in order, into checkpoints."""

    def __init__(self) -> None:
        self._parts: dict[int, dict[int, bytes]] = {}

    def add(self, fetched: Fetched) -> Iterator[tuple[int, Stored]]:
        for row, offset in enumerate(fetched.messages.offsets.tolist()):
            partition, is_part, part = (fetched.key(row) or b"").partition(b"/")
            value = fetched.messages.value(row)
            if value is None or not partition.isdigit() or (is_part and not part.isdigit()):
                continue
            if is_part:
                self._parts.setdefault(int(partition), {})[int(part)] = value
            else:
                parts = self._parts.pop(int(partition), {})
                yield int(partition), Stored(f"{fetched.topic} offset {offset}", value, parts)


class Latest:
    """Each partition's latest checkpoint in the state topic."""

    def __init__(self, cluster: Cluster, reader: Reader, topic: str) -> None:
        self.stored: dict[int, Stored] = {}
        self.next_offset: int | None = None
        self._cluster, self._reader, self._topic = cluster, reader, topic
        self._assembler = Assembler()

    def add(self, fetched: Fetched) -> None:
        self.stored.update(self._assembler.add(fetched))
        self.next_offset = fetched.next_offset

    def catch_up(self, needed: Collection[int] | None = None) -> None:
        """Read all that is committed now; or only as far back as the `needed` partitions lie.

        Owners rewrite even an idle checkpoint now and then, so the time that this takes does not
        grow with the topic's age, compacted or not.
        """
        start, end = committed_range(self._cluster, self._topic)
        look_back = _FIRST_LOOK_BACK * len(needed or (0,))
        if self.next_offset is not None and start <= self.next_offset >= end - look_back:
            self._read(self.next_offset, end)
        else:
            self.stored = {}
        while not self._has(needed) and look_back:
            first = max(start, end - look_back)
            self.stored, self._assembler = {}, Assembler()
            self._read(first, end)
            look_back = 0 if first == start else look_back * 4
        # Compaction may have taken a part that a newer checkpoint replaced while we read.
        if not self._has(self.stored) and committed_range(self._cluster, self._topic)[1] > end:
            self._read(end, committed_range(self._cluster, self._topic)[1])

    def _read(self, start: int, end: int) -> None:
        for fetched in self._reader.read(self._topic, 0, start, end):
            self.add(fetched)
        self.next_offset = max(start, end)

    def _has(self, needed: Collection[int] | None) -> bool:
        try:
            if needed is None:
                needed = range(max((s.head.partitions for s in self.stored.values()), default=1))
            return all(p in self.stored and self.stored[p].is_whole for p in needed)
        except CorruptError:
            return False

    def checkpoints(self) -> list[Checkpoint]:
        return [stored.checkpoint for stored in self.stored.values()]


def committed_range(cluster: Cluster, topic: str) -> tuple[int, int]:
    """Offsets that hold every transaction which was committed before this call.

    An open transaction hides all that follows it, so wait until those now open have ended.
    """
    bounds = cluster.bounds(topic, [0])[0]
    end, deadline = bounds.end, time.monotonic() + _OPEN_TRANSACTION_TIMEOUT_S
    pause_s = 0.002
    while bounds.stable_end < end:
        if time.monotonic() > deadline:
            raise Unavailable(f"A transaction has stayed open on {topic}.")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.1)
        bounds = cluster.bounds(topic, [0])[0]
    return bounds.start, bounds.stable_end
