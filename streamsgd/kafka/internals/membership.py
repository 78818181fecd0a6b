"""The library's group coordinator, kept going on its I/O thread.

Left to `poll`, a rebalance would wait for the busiest member, and the library forgets a join
that completes between two polls and begins another.
"""

import itertools
import time
from contextlib import suppress
from typing import Any

from kafka import TopicPartition
from kafka import errors as library
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.protocol.consumer import LeaveGroupRequest

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Unavailable
from streamsgd.kafka.internals.consumer import Consumer
from streamsgd.kafka.internals.network import TIMEOUT_S

_HEARTBEAT_MS = 500  # also how soon a member hears of a rebalance
_LEAVE_TIMEOUT_MS = 1000
_TICK_S = 0.25
_tokens = itertools.count(1)


class Member:
    def __init__(self, connection: Connection, client_id: str, group: str, topic: str) -> None:
        assignor = _Assignor()
        self.consumer = Consumer(
            connection,
            client_id=client_id,
            group_id=group,
            session_timeout_ms=connection.session_timeout_ms,
            heartbeat_interval_ms=min(_HEARTBEAT_MS, connection.session_timeout_ms // 3),
            partition_assignment_strategy=[assignor],
        )
        self._topic = topic
        self._session_s = connection.session_timeout_ms / 1000
        self._coordinator = assignor.coordinator = self.consumer.library._coordinator
        self._subscription = self.consumer.library._subscription
        self._manager = self.consumer.library._manager
        self._owned: dict[int, tuple[Any, int]] = {}
        self._coordinator_seen_at = time.monotonic()
        self._leaving = False
        self._coordinator.poll_heartbeat()
        self._task = self._manager.call_soon(self._stay_in_group)

    @property
    def member_id(self) -> str:
        return str(self._coordinator._generation.member_id)

    def assignment(self) -> dict[int, int]:
        """A token for each partition. The library makes a new state each time that it wins one."""
        with self._subscription._lock:
            states = {where.partition: s for where, s in self._subscription.assignment.items()}
        kept = {p: entry for p, entry in self._owned.items() if entry[0] is states.get(p)}
        self._owned = {p: kept.get(p) or (states[p], next(_tokens)) for p in sorted(states)}
        return {partition: token for partition, (_, token) in self._owned.items()}

    def seek(self, partition: int, offset: int) -> None:
        """Does nothing if the partition was away since `assignment`: the offset may be stale."""
        where = TopicPartition(self._topic, partition)
        with self._subscription._lock:
            state = self._subscription.assignment.get(where)
            if partition in self._owned and self._owned[partition][0] is state:
                self.consumer.seek(where, offset)
                self.consumer.set_paused(where, False)

    def check(self) -> None:
        """Show that the caller is alive, and raise what has gone wrong in the background."""
        if self._task.failed():
            raise self._task.exception
        self._coordinator.poll_heartbeat()
        # A rebalance is silent too, while it waits for the session of a dead member to end.
        is_waiting = self._coordinator.coordinator_id is not None
        if self._silent_s() > TIMEOUT_S + is_waiting * self._session_s:
            raise Unavailable(f"No broker has served group {self._coordinator.group_id} lately.")

    def close(self) -> None:
        if not self._leaving:
            self._leaving = True
            with suppress(library.KafkaError):  # then the session's timeout does it
                self._manager.run(self._leave)
            self.consumer.close()

    def _silent_s(self) -> float:
        heard_at = max(self._coordinator_seen_at, self._coordinator.heartbeat.last_receive)
        return float(time.monotonic() - heard_at)

    async def _stay_in_group(self) -> None:
        coordinator, cluster = self._coordinator, self._manager.cluster
        try:
            self.consumer.library.subscribe([self._topic])
            # A leader that does not know the partitions yet would assign none.
            with suppress(library.RetriableError):
                await cluster.request_update()
            while not self._leaving:
                if not cluster.unauthorized_topics:
                    coordinator._handle_metadata_update(cluster)
                # A member that has stopped polling has left, and stays out until it polls again.
                if coordinator.need_rejoin() and not coordinator.heartbeat.poll_timeout_expired():
                    await self._join()
                else:
                    await self._manager._net.sleep(_TICK_S)
        finally:
            self.consumer.interrupt()

    async def _join(self) -> None:
        if await self._coordinator.ensure_active_group_async():
            self._coordinator_seen_at = time.monotonic()
            self.consumer.interrupt()
        else:
            await self._manager._net.sleep(_TICK_S)

    async def _leave(self) -> None:
        coordinator, node_id = self._coordinator, self._coordinator.coordinator_id
        coordinator._close_heartbeat()
        coordinator.need_rejoin = lambda: False
        if node_id is None or not self.member_id:
            return
        if coordinator.rebalance_in_progress():
            # The request would queue behind a join, which waits for the slowest member.
            self._manager.close(node_id)
        request = leave_request(coordinator.group_id, [self.member_id])
        await self._manager.wait_for(self._manager.send(request, node_id), _LEAVE_TIMEOUT_MS)


def leave_request(group: str, member_ids: list[str]) -> Any:
    members = [LeaveGroupRequest.MemberIdentity(member_id=member) for member in member_ids]
    return LeaveGroupRequest(group_id=group, members=members, min_version=3)


class _Assignor(CooperativeStickyAssignor):  # type: ignore[misc]
    """Gives up its partitions once the group has dropped this member.

    The library would claim them again, and then one that moves is withheld from everybody.
    """

    coordinator: Any

    def metadata(self, topics: set[str]) -> Any:
        subscription = self.coordinator._subscription
        if self.coordinator._generation.is_lost():
            subscription.assign_from_subscribed([])
        self.member_assignment = list(subscription.assigned_partitions())
        return super().metadata(topics)
