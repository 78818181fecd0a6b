"""Clearing a consumer group of this host's dead processes, so that a restart need not wait.

A killed member keeps its partitions until its session times out. But its client id names its
host and process, so a newcomer on that host can tell that it is gone. A mistake costs only a
rebalance: the evicted member joins again, and transactions keep the results exact.
"""

import hashlib
import os
import re
import socket
import time
from contextlib import suppress

import psutil

from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.connection import Connection
from streamsgd.kafka.errors import Denied, Unavailable

_HOST = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
_LOCAL_PROCESS = re.compile(rf".*-{_HOST}-(?P<pid>\d+)-(?P<started>\d+)")
_CLOCK_SLACK_S = 1
_JOIN_WAIT_S = 2.0

# Containers can share a host name without seeing each other's processes. Were they to evict at
# every reconnection, they could take turns at it for ever.
_cleared: set[tuple[str, str]] = set()


def own_client_id(connection: Connection) -> str:
    started = int(psutil.Process().create_time())
    return f"{connection.client_id}-{_HOST}-{os.getpid()}-{started}"


def evict_dead_members(connection: Connection, group: str) -> None:
    """To be called while this process is joining the group."""
    if (connection.bootstrap_servers, group) in _cleared:
        return
    with suppress(Denied, Unavailable), Cluster(connection) as cluster:
        members = cluster.group_members(group)
        dead = [member for member, client_id in members.items() if _is_dead(client_id)]
        if dead:
            # A group that falls empty delays its next rebalance, by 3 s on most clusters.
            deadline = time.monotonic() + _JOIN_WAIT_S
            while own_client_id(connection) not in members.values() and time.monotonic() < deadline:
                time.sleep(0.01)
                members = cluster.group_members(group)
            cluster.remove_members(group, dead)
        _cleared.add((connection.bootstrap_servers, group))


def _is_dead(client_id: str) -> bool:
    named = _LOCAL_PROCESS.fullmatch(client_id)
    if named is None:
        return False
    try:
        process = psutil.Process(int(named["pid"]))
        is_another = abs(int(process.create_time()) - int(named["started"])) > _CLOCK_SLACK_S
        return is_another or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
