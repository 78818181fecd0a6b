"""A model's earlier versions, and the way back to one."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from pydantic import BaseModel

from streamsgd.engine.checkpoint import Checkpoint, Rewind
from streamsgd.engine.version import Version
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.reader import Reader
from streamsgd.kafka.writer import Writer
from streamsgd.services.commands import Commands, Rollback
from streamsgd.services.following import Follower, no_model
from streamsgd.services.store import Assembler, Head, Stored, committed_range
from streamsgd.services.topics import Topics

_SAME_MOMENT_MS = 250  # partitions that are saved together are one version
_APPLY_TIMEOUT_S = 60.0


class Entry(BaseModel):
    model_version: str
    time: datetime
    rows_learned: int
    rolling_cost: float | None


def _stored(cluster: Cluster, reader: Reader, topics: Topics) -> Iterator[Stored]:
    if cluster.describe(topics.history) is None:
        raise no_model(topics)
    assembler = Assembler()
    for fetched in reader.read(topics.history, 0, *committed_range(cluster, topics.history)):
        yield from (stored for _, stored in assembler.add(fetched) if stored.is_whole)


def versions(topics: Topics) -> list[Entry]:
    """Oldest first."""
    with Cluster(topics.connection) as cluster, Reader(topics.connection) as reader:
        heads = [stored.head for stored in _stored(cluster, reader, topics)]
    entries: dict[str, Entry] = {}
    generations: dict[int, dict[int, Head]] = {}
    for head, after in zip(heads, [*heads[1:], None], strict=False):
        known = generations.setdefault(head.generation, {})
        known[head.partition] = head
        is_together = after is not None and after.written_ms - head.written_ms < _SAME_MOMENT_MS
        if (
            after
            and is_together
            and after.generation == head.generation
            and after.partition > head.partition
        ):
            continue
        offsets = (known[p].next_offset if p in known else 0 for p in range(head.partitions))
        costs = [h.rolling_cost for h in known.values() if h.rolling_cost is not None]
        entry = Entry(
            model_version=str(Version(head.generation, tuple(offsets))),
            time=datetime.fromtimestamp(head.written_ms // 1000, UTC),
            rows_learned=sum(h.rows_learned for h in known.values()),
            rolling_cost=sum(costs) / len(costs) if costs else None,
        )
        entries.setdefault(entry.model_version, entry)
    return list(entries.values())


def bases(cluster: Cluster, reader: Reader, topics: Topics, version: Version) -> dict[int, Stored]:
    """For each partition, the latest checkpoint from which the log leads to this version."""
    found: dict[int, Stored] = {}
    for stored in _stored(cluster, reader, topics):
        head = stored.head
        is_before = head.next_offset <= version.offset(head.partition)
        if head.generation == version.generation and is_before:
            found[head.partition] = stored
    return found


def generation_of(cluster: Cluster, reader: Reader, topics: Topics, partition: int) -> int:
    """The last generation that this partition has begun."""
    heads = (stored.head for stored in _stored(cluster, reader, topics))
    return max((head.generation for head in heads if head.partition == partition), default=0)


def rolled_back(base: Checkpoint, command: Rollback) -> Checkpoint:
    """The base in its new generation, with the rest of the way marked out."""
    state = base.clone()
    learn_until = command.to.offset(state.partition)
    skip_until = Version(0, command.skip_until).offset(state.partition)
    state.generation = command.generation
    if state.next_offset < max(learn_until, skip_until):
        state.rewind = Rewind(learn_until=learn_until, skip_until=skip_until)
    return state


def roll_back(topics: Topics, version: Version, skip: bool) -> bool:
    """Ask for a return to this version. Tells whether a running learner has done it."""
    with Cluster(topics.connection) as cluster, Reader(topics.connection) as reader:
        found = bases(cluster, reader, topics, version)
        info = cluster.describe(topics.input)
        bounds = cluster.bounds(topics.input, range(info.partitions)) if info else {}
        commands = Commands(cluster, reader, topics.commands)
        commands.catch_up()
        if len(version.offsets) > len(bounds) or version.generation > commands.generation:
            raise UsageError(
                f"This model has no version {version}. `streamsgd history` lists them."
            )
        for partition, (start, end) in ((p, (b.start, b.stable_end)) for p, b in bounds.items()):
            wanted = version.offset(partition)
            if wanted > end or (partition not in found and version.generation and wanted):
                raise UsageError(
                    f"This model has no version {version}. `streamsgd history` lists them."
                )
            base = found[partition].checkpoint.next_offset if partition in found else 0
            if base < start and (base < wanted or not skip) and wanted:
                raise StreamsgdError(
                    f"Version {version} needs {topics.input}[{partition}] from offset {base}, and "
                    f"the log now starts at {start}. Choose a later version, or one that "
                    "`streamsgd history` lists, without --relearn."
                )
        ends = tuple(b.stable_end for b in bounds.values()) if skip else version.offsets
        command = Rollback(generation=commands.generation + 1, to=version, skip_until=ends)
        with Writer(topics.connection, topics.transactional_id("rollback")) as writer:
            commands.send(writer, command)
        if commands.rollback != command:
            raise StreamsgdError("Another rollback came first. See `streamsgd history`.")
        return cluster.group_is_active(topics.prefix) and _await_generation(
            topics, command.generation
        )


def _await_generation(topics: Topics, generation: int) -> bool:
    deadline = time.monotonic() + _APPLY_TIMEOUT_S
    with Follower(topics) as follower:
        while time.monotonic() < deadline:
            follower.poll(0.5)
            if follower.generation >= generation and follower.model():
                return True
    return False
