"""Whether what a model's topics hold is what the input, learned once, must give."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.progress import Progress, Rejection
from streamsgd.join.state import JoinState
from streamsgd.store.topics import Topics
from tests.support.learners import checkpoints_of, progress_of, rejections_of

Fates = Mapping[int, Mapping[int, str]]  # of each partition's offsets, as `fate_of` gives them


@dataclass
class Evidence:
    checkpoints: dict[int, Checkpoint]
    progress: list[Progress]
    rejections: list[Rejection]

    @classmethod
    def of(cls, topics: Topics) -> Evidence:
        return cls(checkpoints_of(topics), progress_of(topics), rejections_of(topics))


def violations(fates: Fates, found: Evidence, unbroken: Evidence) -> list[str]:
    return [
        f"partition {partition}: {violation}"
        for partition in fates
        for violation in _in_partition(partition, fates[partition], found, unbroken)
    ]


def _in_partition(
    partition: int, fates: Mapping[int, str], found: Evidence, unbroken: Evidence
) -> Iterator[str]:
    if (state := found.checkpoints.get(partition)) is None:
        yield "there is no checkpoint"
        return
    if _bits(state) != _bits(unbroken.checkpoints[partition]):
        yield "the checkpoint differs from the unbroken run's"
    for fate in ("learned", "rejected", "skipped"):
        counted = getattr(state.position, f"rows_{fate}")
        sent = sum(own.startswith(fate) for own in fates.values())
        if counted != sent:
            yield f"{counted} rows were {fate}, and not {sent}"
    yield from _in_progress(state, found.progress, unbroken.progress)
    reported = Counter(
        r.offset for r in found.rejections if (r.topic, r.partition) == (None, partition)
    )
    bad = Counter(offset for offset, fate in fates.items() if fate == "rejected")
    if missing := bad - reported:
        yield f"offset {min(missing)} is missing from the rejected topic"
    strays = Counter(offset for offset, fate in fates.items() if fate == "learned at last")
    if surplus := reported - bad - strays:
        yield f"offset {min(surplus)} is in the rejected topic once too often"


def _bits(state: Checkpoint) -> bytes:
    """But for its generation: on a backlog, terms are chosen only once. Nor the clock's part."""
    twin = state.clone()
    twin.position.generation = 0
    if twin.join:
        twin.join = JoinState(outcomes=twin.join.outcomes)
    return twin.to_bytes()


def _in_progress(
    state: Checkpoint, found: list[Progress], unbroken: list[Progress]
) -> Iterator[str]:
    """Each plan's records begin at the log's start. How far an earlier one came is chance."""
    at = state.position
    own, expected = ([r for r in run if r.partition == at.partition] for run in (found, unbroken))
    reached = generation = 0
    for record in own:
        if record.generation > generation and record.from_offset == 0:
            reached = 0
        generation = record.generation
        if record.from_offset != reached:
            flaw = "a gap" if record.from_offset > reached else "a repeat"
            yield f"progress has {flaw} between offsets {reached} and {record.from_offset}"
        reached = record.next_offset
    if reached != state.position.next_offset:
        yield f"progress ends at {reached}, and the checkpoint at {state.position.next_offset}"
    for curve in ("costs", "epochs"):
        ours, theirs = (
            [p for r in run if r.generation == run[-1].generation for p in getattr(r, curve)]
            for run in (own, expected)
        )
        if ours != theirs:
            yield f"the {curve} in progress differ from the unbroken run's"
