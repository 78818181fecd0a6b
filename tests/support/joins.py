"""Rows and their late labels: generated, joined in the plainest way, and sent to a broker."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.support.clients import produce

MINUTE = 60_000


class Event(NamedTuple):
    time_ms: int
    value: dict | bytes


def ago(milliseconds: float) -> int:
    return int(time.time() * 1000 - milliseconds)


def trips(count, start_ms, step_ms=100, seed=0, first=0) -> tuple[list[Event], list[Event]]:
    """Each reports its minutes as it ends, so long ones report later."""
    random = np.random.default_rng(seed)
    km = random.exponential(3, count)
    minutes = (2 + 2 * km + random.exponential(2, count)).round(3)
    rows, labels = [], []
    for i, (distance, taken) in enumerate(zip(km.round(3).tolist(), minutes.tolist(), strict=True)):
        rows.append(Event(start_ms + i * step_ms, {"id": f"t{first + i}", "km": distance}))
        labels.append(
            Event(rows[-1].time_ms + int(taken * MINUTE), {"id": f"t{first + i}", "y": taken})
        )
    return rows, sorted(labels, key=lambda label: label.time_ms)


def views(count, start_ms, step_ms=100, seed=0, first=0) -> tuple[list[Event], list[Event]]:
    """About a fifth are clicked, within two minutes."""
    random = np.random.default_rng(seed)
    x = random.normal(size=count).round(3)
    rows = [
        Event(start_ms + i * step_ms, {"id": first + i, "x": v}) for i, v in enumerate(x.tolist())
    ]
    clicked = np.flatnonzero(random.logistic(size=count) < x - 1.6).tolist()
    delays = random.integers(2 * MINUTE, size=count).tolist()
    labels = [Event(rows[i].time_ms + delays[i], {"id": str(first + i)}) for i in clicked]
    return rows, sorted(labels, key=lambda label: label.time_ms)


def batch_join(rows, labels, wait_ms, default=None, event=None) -> list[dict]:
    """Each row with the first label within the wait. Ties go by the order of `labels`."""
    by_key = defaultdict(list)
    for label in sorted(labels, key=lambda label: label.time_ms):
        by_key[str(label.value["id"])].append(label)
    joined = []
    for time_ms, row in rows:
        near = (own for own in by_key[str(row["id"])] if abs(own.time_ms - time_ms) <= wait_ms)
        target = next((own.value.get("y", event) for own in near), default)
        joined.append({name: v for name, v in row.items() if name != "id"} | {"y": target})
    return joined


def send_events(topics, topic, events, partitions=1, **options) -> None:
    times, values = ([event[k] for event in events] for k in (0, 1))
    servers = topics.connection.bootstrap_servers
    produce(servers, topic, values, partitions, timestamps_ms=times, **options)
