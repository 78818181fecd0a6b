"""The same rows with their targets on another topic, and what a join must make of them."""

import heapq
import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from confluent_kafka import Message

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.join.state import MATCHED, Audit
from streamsgd.join.table import BLOCK_OFFSETS
from streamsgd.kafka.writer import Writer
from streamsgd.store import commands
from streamsgd.store.checkpoints import Packed
from streamsgd.store.model_store import ModelStore
from streamsgd.store.topics import Topics
from tests.chaos.checker import Evidence
from tests.chaos.feed import Sender, fate_of
from tests.support.clients import consume, eventually
from tests.support.joins import MINUTE, ago
from tests.support.learners import checkpoints_of

TOPIC, PARTITIONS, _WAIT_MS = "labels", 4, 1000
OPTIONS = {"labels": TOPIC, "key": "id", "wait": f"{_WAIT_MS}ms"}
_WEIGHTS = (30, 10, 1, 0)  # of the partitions: only the first ones fill blocks
_BAD = (b"\xff\xfe", b'{"y": 1}', b'{"id": 1}')
_AHEAD_MS = 1440 * MINUTE
ANY_TIME = {"message.timestamp.after.max.ms": str(2 * _AHEAD_MS)}
_HELD_UP_EVERY, _HELD_UP_MS = 500, 4000  # rarely, as a checkpoint keeps only so many decisions


class LateSender(Sender):
    def __init__(self, servers: str, topic: str, seed: int) -> None:
        super().__init__(servers, topic)
        self._draw, self._rows = random.Random(seed), 0
        self._due: list[tuple[int, int, bytes]] = []  # when it is sent, its stamp, and the label

    def send(self, message: bytes | None, partition: int) -> None:
        draw, now_ms, self._rows = self._draw, ago(0), self._rows + 1
        if "y" in (row := _object_in(message)):
            key, y = self._rows, row.pop("y")
            message, time_ms = json.dumps(row | {"id": key}).encode(), now_ms + draw.randrange(900)
            label, other, orphan = (
                json.dumps({"id": str(own), "y": target}).encode()
                for own, target in ((key, y), (key, y + 1), (-key, y))
            )
            usual = time_ms, label
            odd = [
                [],
                [(now_ms - 100, label)],
                [(time_ms + _WAIT_MS + 1, label)],
                [usual, (time_ms + 1, other)],
                [usual, (time_ms, orphan)],
                [usual, (time_ms, draw.choice(_BAD))],
                [(time_ms + _AHEAD_MS, label)],
            ]
            is_held_up = key % _HELD_UP_EVERY == 0
            for stamp_ms, value in draw.choice(odd) if draw.random() < 0.07 else [usual]:
                due_ms = min(stamp_ms, now_ms + 2 * _WAIT_MS)
                heapq.heappush(self._due, (due_ms + is_held_up * _HELD_UP_MS, stamp_ms, value))
        stamp_ms = now_ms + _AHEAD_MS * (draw.random() < 0.001)
        self._producer.produce(self._topic, message, partition=partition, timestamp=stamp_ms)
        self._send_labels(now_ms)
        self._producer.poll(0)

    def finish(self) -> None:
        """A last label, stamped past all waits, spares us the seconds until the rest are quiet."""
        heapq.heappush(self._due, (0, ago(-3 * _WAIT_MS), b'{"id": 0, "y": 0}'))
        self._send_labels(ago(-MINUTE))
        super().finish()

    def _send_labels(self, until_ms: int) -> None:
        while self._due and self._due[0][0] <= until_ms:
            _, stamp_ms, value = heapq.heappop(self._due)
            [partition] = self._draw.choices(range(PARTITIONS), _WEIGHTS)
            self._producer.produce(TOPIC, value, partition=partition, timestamp=stamp_ms)


def _object_in(message: bytes | None) -> dict:
    return json.loads(message) if message and message.endswith(b"}") else {}


def _is_ahead(message: Message) -> bool:
    return message.timestamp()[1] > ago(-MINUTE)


def _is_bad(label: Message) -> bool:
    return label.value() in _BAD or _is_ahead(label)


def await_audit(topics: Topics, timeout_s: float) -> None:
    with ModelStore(topics) as store:
        ends = sum(bounds.end for bounds in store.cluster.bounds(TOPIC).values())
    eventually(
        lambda: sum(checkpoints_of(topics)[0].join.decisions.audit.next_offsets.values()) == ends,
        timeout_s,
    )


def begin_with_decisions(topics: Topics, found: Evidence) -> None:
    """Begin a model that knows nothing but what the clock decided in another run."""
    with ModelStore(topics) as store, Writer(topics.connection, topics.prefix) as writer:
        topics.create(store.cluster)
        writer.begin()
        for partition, state in found.checkpoints.items():
            new = Checkpoint.new(state.settings, partition=partition, origin=state.position.origin)
            new.keep_decisions(state)
            new.join.decisions.audit = Audit()
            commands.append(writer, topics.commands, commands.Enrolment(partition=partition))
            Packed.of(new).send(writer, topics.state)
        writer.commit()


class PlainJoin:
    """The manual's rule, for each message by itself."""

    def __init__(self, topics: Topics, found: Evidence) -> None:
        self._found = found
        self._labels = consume(topics.connection.bootstrap_servers, TOPIC)
        self._by_key: dict[str, list[tuple[Message, int]]] = defaultdict(list)
        for _, own in groupby(self._labels, Message.partition):
            closed_ms = 0
            for _, labels in groupby(own, lambda label: label.offset() // BLOCK_OFFSETS):
                block = list(labels)
                for label in block:
                    if not _is_bad(label):
                        self._by_key[str(_object_in(label.value())["id"])] += [(label, closed_ms)]
                times = sorted(label.timestamp()[1] for label in block)
                closed_ms = max(closed_ms, times[len(times) // 2])

    def fate_of(self, row: Message) -> str:
        fields, time_ms = _object_in(row.value()), row.timestamp()[1]
        if "id" not in fields:
            return "rejected" if row.value() else "skipped"
        if _is_ahead(row):
            return "rejected"
        decisions = self._found.checkpoints[row.partition()].join.decisions
        near = [
            (label, closed_ms)
            for label, closed_ms in self._by_key[str(fields["id"])]
            if abs(label.timestamp()[1] - time_ms) <= _WAIT_MS
        ]
        for label, closed_ms in near:
            declared = decisions.declarations.get(label.partition(), [])
            ends = [ms for offset, ms in declared if offset <= label.offset()]
            if max([closed_ms, *ends]) <= time_ms + _WAIT_MS:
                return fate_of(row.value()) if "shop" in fields else "rejected"
        return "skipped, as its wait was ended" if near else "skipped"

    def violations(self, unmatched: int) -> Iterator[str]:
        found = self._found
        bad = Counter((own.partition(), own.offset()) for own in self._labels if _is_bad(own))
        reported = Counter((r.partition, r.offset) for r in found.rejections if r.topic)
        if wrong := (bad - reported) + (reported - bad):
            yield f"the label at {min(wrong)} is in the rejected topic {reported[min(wrong)]} times"
        matched = sum(state.join.outcomes.counts[MATCHED] for state in found.checkpoints.values())
        if unmatched != (left := len(self._labels) - bad.total() - matched):
            yield f"{unmatched} labels are counted as unmatched, and not {left}"
