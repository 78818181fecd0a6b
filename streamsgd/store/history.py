"""A model's earlier versions. The history is read as a stream, however long it is."""

from collections.abc import Container, Iterator
from datetime import UTC, datetime

from pydantic import BaseModel

from streamsgd.engine.version import Version
from streamsgd.store.barrier import committed_range
from streamsgd.store.checkpoints import Assembler, Head, Stored
from streamsgd.store.following import no_model
from streamsgd.store.model_store import ModelStore
from streamsgd.store.topics import Topics

_SAME_MOMENT_MS = 250  # partitions that are saved together are one version


class ListedVersion(BaseModel):
    model_version: str
    time: datetime
    rows_learned: int
    rolling_cost: float | None

    @classmethod
    def of(cls, heads: dict[int, Head]) -> ListedVersion:
        costs = [head.rolling_cost for head in heads.values() if head.rolling_cost is not None]
        return cls(
            model_version=str(version_of(heads)),
            time=datetime.fromtimestamp(max(h.written_ms for h in heads.values()) // 1000, UTC),
            rows_learned=sum(head.rows_learned for head in heads.values()),
            rolling_cost=sum(costs) / len(costs) if costs else None,
        )


def version_of(heads: dict[int, Head]) -> Version:
    offsets = (heads[p].next_offset if p in heads else 0 for p in range(max(heads) + 1))
    return Version(min(head.generation for head in heads.values()), tuple(offsets))


def versions(topics: Topics) -> list[ListedVersion]:
    """Oldest first."""
    entries: dict[str, ListedVersion] = {}
    latest: dict[int, Head] = {}
    with ModelStore(topics) as store:
        for moment in _moments(store):
            latest |= moment
            # While some partitions have rolled back and others have not, there is no version.
            if len({head.generation for head in latest.values()}) == 1:
                entry = ListedVersion.of(latest)
                entries.setdefault(entry.model_version, entry)
    return list(entries.values())


def bases(store: ModelStore, version: Version, partitions: Container[int]) -> dict[int, Stored]:
    """For each partition, the latest checkpoint from which the log leads to this version."""
    return {
        head.partition: stored
        for stored in _archived(store)
        if (head := stored.head).partition in partitions and head.generation == version.generation
        if head.next_offset <= version.offset(head.partition)
    }


def last_generation(store: ModelStore, partition: int) -> int:
    heads = (stored.head for stored in _archived(store))
    return max((head.generation for head in heads if head.partition == partition), default=0)


def _archived(store: ModelStore) -> Iterator[Stored]:
    """A damaged checkpoint is passed over, since the log leads on from an earlier one too."""
    topic, assembler = store.topics.history, Assembler()
    if store.cluster.describe(topic) is None:
        raise no_model(store.topics)
    for fetched in store.reader.read(topic, 0, *committed_range(store.cluster, topic)):
        yield from (stored for _, stored in assembler.add(fetched) if stored.is_intact)


def _moments(store: ModelStore) -> Iterator[dict[int, Head]]:
    moment: dict[int, Head] = {}
    for head in (stored.head for stored in _archived(store)):
        first = next(iter(moment.values()), head)
        is_later = head.written_ms - first.written_ms > _SAME_MOMENT_MS
        if head.partition in moment or head.generation != first.generation or is_later:
            yield moment
            moment = {}
        moment[head.partition] = head
    if moment:
        yield moment
