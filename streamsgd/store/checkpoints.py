"""Checkpoints in a topic: written in parts that fit a record, read back whole or not at all."""

import hashlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel, ValidationError

from streamsgd.engine.checkpoint import Checkpoint, CorruptError
from streamsgd.engine.migration import FORMAT, format_of
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.reader import Fetched, Reader
from streamsgd.kafka.writer import Writer
from streamsgd.store.barrier import ReadBarrier, readable_range

_PART_BYTES = 512 << 10
_FIRST_LOOK_BACK = 16  # offsets, for each partition that is sought


class Head(BaseModel):
    """The last record of a checkpoint, under the key "3" for partition 3. Parts are "3/0", ..."""

    format: int = FORMAT
    partition: int
    generation: int
    next_offset: int
    rows_learned: int
    rolling_cost: float | None
    written_ms: int
    stuck_at: int = 0  # see `Waiting`
    parts: int
    sha256: str


@dataclass(frozen=True)
class Packed:
    head: Head
    body: bytes

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Packed:
        body, costs = checkpoint.to_bytes(), checkpoint.model.scores.recent_costs()
        head = Head(
            **checkpoint.position.model_dump(include=set(Head.model_fields)),
            rolling_cost=costs.mean() if len(costs) else None,
            written_ms=time.time_ns() // 1_000_000,
            stuck_at=checkpoint.join.waiting.stuck_at if checkpoint.join else 0,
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
            format_of(self.record, FORMAT, "checkpoint")
            return Head.model_validate_json(self.record)
        except ValidationError:
            raise self._corrupt("its head can't be read") from None

    @property
    def lacks_parts(self) -> bool:
        """As it does where reading began between them."""
        try:
            return not all(part in self.parts for part in range(self.head.parts))
        except CorruptError:
            return False

    @cached_property
    def is_intact(self) -> bool:
        try:
            return self._matches_head()
        except CorruptError:
            return False

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Shared by all who ask: clone it before learning on."""
        if not self._matches_head():
            raise self._corrupt("its checksum is wrong")
        try:
            return Checkpoint.from_bytes(self._body())
        except CorruptError as error:
            raise self._corrupt(str(error)) from None

    def _body(self) -> bytes:
        return b"".join(self.parts[part] for part in range(self.head.parts))

    def _matches_head(self) -> bool:
        return not self.lacks_parts and hashlib.sha256(self._body()).hexdigest() == self.head.sha256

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
            partition, is_part, part = (fetched.messages.key(row) or b"").partition(b"/")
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
        self._first_offset = self.next_offset = 0  # what has been read
        self._cluster, self._reader, self._topic = cluster, reader, topic
        self._assembler = Assembler()

    def add(self, fetched: Fetched) -> None:
        self.stored.update(self._assembler.add(fetched))
        self.next_offset = fetched.next_offset

    def catch_up(self, needed: Collection[int], reached: ReadBarrier | None = None) -> None:
        """Read to the end, from only as far back as these partitions' checkpoints lie.

        Owners rewrite even an idle checkpoint now and then, so the time that this takes does not
        grow with the topic's age, compacted or not.
        """
        start, end = readable_range(self._cluster, self._topic, reached)
        look_back = _FIRST_LOOK_BACK * len(needed)
        if max(start, end - look_back) <= self.next_offset:
            self._read(self.next_offset, end)
        else:
            self._read_afresh(max(start, end - look_back), end)
        while not self._has(needed) and self._first_offset > start:
            look_back = 4 * max(look_back, end - self._first_offset)
            self._read_afresh(max(start, end - look_back), end)
        if not self._has(needed):  # compaction has taken what a newer checkpoint replaced meanwhile
            self._read(end, readable_range(self._cluster, self._topic)[1])

    def _read_afresh(self, start: int, end: int) -> None:
        self.stored, self._assembler, self._first_offset = {}, Assembler(), start
        self._read(start, end)

    def _read(self, start: int, end: int) -> None:
        for fetched in self._reader.read(self._topic, 0, start, end):
            self.add(fetched)
        self.next_offset = max(start, end)

    def _has(self, needed: Collection[int]) -> bool:
        return all(p in self.stored and not self.stored[p].lacks_parts for p in needed)

    def checkpoints(self) -> list[Checkpoint]:
        return [stored.checkpoint for stored in self.stored.values()]
