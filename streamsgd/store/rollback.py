"""Asking for a return to an earlier version. Each partition's owner carries it out."""

import time
from typing import NamedTuple

from streamsgd.engine.version import Version
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.kafka.cluster import Bounds
from streamsgd.kafka.writer import Writer
from streamsgd.store import history
from streamsgd.store.commands import Rollback
from streamsgd.store.following import no_model
from streamsgd.store.model_store import ModelStore
from streamsgd.store.topics import Topics

_APPLY_TIMEOUT_S = 60.0
_LOOK_S = 0.1


class Outcome(NamedTuple):
    is_applied: bool  # or else it waits for a learner
    replaced: Version | None  # a rollback to this one undoes it


def roll_back(topics: Topics, version: Version, skip: bool) -> Outcome:
    with ModelStore(topics) as store:
        commands = store.commands
        if store.cluster.describe(topics.history) is None:
            raise no_model(topics)
        store.read_all()
        if not commands.enrolled:
            raise no_model(topics)
        bounds, replaced = store.input_bounds(), _settled_version(store)
        _check_reachable(store, version, bounds, skip)
        ends = tuple(b.stable_end for b in bounds.values()) if skip else version.offsets
        command = Rollback(generation=commands.generation + 1, to=version, skip_until=ends)
        with Writer(topics.connection, topics.transactional_id("rollback")) as writer:
            commands.send(writer, command)
        if commands.rollback != command:
            raise StreamsgdError(
                "A new plan or another rollback came first. See `streamsgd history`."
            )
        return Outcome(_await_generation(store, command.generation), replaced)


def _check_reachable(
    store: ModelStore, version: Version, bounds: dict[int, Bounds], skip: bool
) -> None:
    unknown = UsageError(f"This model has no version {version}. `streamsgd history` lists them.")
    if len(version.offsets) > len(bounds) or version.generation > store.commands.generation:
        raise unknown
    bases = history.bases(store, version, bounds)
    if version.generation and not bases:
        raise unknown
    for partition, now in bounds.items():
        base, wanted = bases.get(partition), version.offset(partition)
        if wanted > now.stable_end or (version.generation and wanted and not base):
            raise unknown
        first = base.head.next_offset if base else 0
        is_needed = first < wanted or (base is not None and not skip)
        if is_needed and first < now.start:
            raise StreamsgdError(
                f"Version {version} needs {store.topics.input}[{partition}] from offset {first}, "
                f"and the log now starts at {now.start}. Choose a later version, or one that "
                "`streamsgd history` lists, with --skip."
            )


def _settled_version(store: ModelStore) -> Version | None:
    """The model's version, unless it is corrupt or half way through a rollback."""
    found = store.readable(store.commands.enrolled)
    is_rewinding = any(stored.checkpoint.position.rewind for stored in found.values())
    if is_rewinding or found.keys() != store.commands.enrolled:
        return None
    heads = {partition: stored.head for partition, stored in found.items()}
    is_one_generation = len({head.generation for head in heads.values()}) == 1
    return history.version_of(heads) if is_one_generation else None


def _await_generation(store: ModelStore, generation: int) -> bool:
    deadline = time.monotonic() + _APPLY_TIMEOUT_S
    while True:
        is_learning = store.cluster.group_is_active(store.topics.prefix)
        if (version := _settled_version(store)) and version.generation >= generation:
            return True
        if not is_learning or time.monotonic() > deadline:
            return False
        time.sleep(_LOOK_S)
