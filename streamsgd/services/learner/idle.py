"""When a learner that is to exit once idle may do so.

It waits for the whole model, and not just for its own share: a learner that left early could
leave behind the partitions of one that then dies.
"""

import time
from collections.abc import Mapping

from streamsgd.engine.checkpoint import Position
from streamsgd.kafka.cluster import Bounds
from streamsgd.services.learner.owner import Owner
from streamsgd.store.checkpoints import Head
from streamsgd.store.model_store import ModelStore

_STANDBY_S = 10.0  # with no partition for so long, a learner is not about to get one


class IdleCheck:
    def __init__(self, store: ModelStore, owners: Mapping[int, Owner]) -> None:
        self._store, self._owners = store, owners
        self._bounds: dict[int, Bounds] = {}  # of the input, when we first caught up with it
        self._began_s = time.monotonic()

    def is_reached_here(self) -> bool:
        owners = self._owners.values()
        if not owners and time.monotonic() - self._began_s < _STANDBY_S:
            return False
        if not self._bounds and all(owner.is_caught_up or _stuck_at(owner) for owner in owners):
            self._bounds = self._store.input_bounds()
        return bool(self._bounds) and all(
            not owner.state.model.awaited and self._is_past(owner.position, _stuck_at(owner))
            for owner in owners
        )

    def is_reached_elsewhere(self) -> bool:
        others = self._bounds.keys() - self._owners.keys()
        heads = {p: stored.head for p, stored in self._store.readable(others).items()}
        return all(
            self._is_past(heads[p], heads[p].stuck_at)
            if p in heads
            else self._bounds[p].start == self._bounds[p].stable_end
            for p in others
        )

    def _is_past(self, at: Position | Head, stuck_at: int) -> bool:
        end = self._bounds[at.partition].stable_end if at.partition in self._bounds else 0
        return (
            at.generation == self._store.commands.generation
            and max(at.next_offset, stuck_at) >= end
        )


def _stuck_at(owner: Owner) -> int:
    """Rows that have to wait for their labels keep no learner from exiting."""
    return owner.state.join.waiting.stuck_at if owner.state.join else 0
