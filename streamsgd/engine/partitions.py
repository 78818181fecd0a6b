"""Several partitions of one model, brought to agree on its plan and at each epoch's end."""

from collections.abc import Callable, Collection, Iterable

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.epochs import consensus_at
from streamsgd.engine.partition import Partition, pooled
from streamsgd.engine.planning import MOST_HELD_BYTES
from streamsgd.features.plan import Plan

Agree = Callable[[Partition], Plan | None]
"""The model's plan, if there is one. If not, the partition's proposal, if any, becomes it."""


def advance(
    partitions: Collection[Partition],
    agree: Agree,
    elsewhere: Callable[[], Iterable[Checkpoint]] = tuple,
    resumed: Callable[[Partition], None] = lambda partition: None,
) -> None:
    """Learn all that has been fed, as far as the partitions `elsewhere` allow."""
    moved = True
    while moved:
        moved = False
        for partition in partitions:
            state = partition.state
            partition.feed()
            if partition.revision:
                continue
            if partition.held_bytes and not (partition.proposal or agree(partition)):
                _propose_if_full(partition, partitions)
            if state.features.plan is None and (plan := agree(partition)):
                partition.adopt(plan)
                moved = True
            elif state.model.awaited:
                known = [*elsewhere(), *(other.state for other in partitions)]
                peers = [p for p in known if p.position.generation == state.position.generation]
                if consensus := consensus_at(state.model.awaited, peers):
                    partition.resume(consensus)
                    resumed(partition)
                    moved = True


def _propose_if_full(partition: Partition, partitions: Collection[Partition]) -> None:
    """The bound on what is held for a plan is for all the partitions of a process together."""
    if sum(other.held_bytes for other in partitions) >= MOST_HELD_BYTES:
        whole = pooled([other.state for other in partitions], partition.decoder)
        partition.proposal = whole.sample().final_plan()


def first_proposal(partitions: Collection[Partition]) -> Agree:
    """How partitions agree when they are all in one process."""

    def agree(partition: Partition) -> Plan | None:
        plans = (p.state.features.plan for p in partitions)
        return next(filter(None, plans), partition.proposal)

    return agree
