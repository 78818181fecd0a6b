"""Rows that keep flowing, some of them bad, from a producer that is not ours.

The shops have numbers at first. Then comes one with a letter, which disproves the plan, and after
that the slope flips.
"""

import json
import random
import threading

from confluent_kafka import Producer

from tests.support.clients import client_properties

_BAD = (b"\xff\xfe", b'{"x": 1, "y"', b"[1, 2]", b'{"x": 1e200, "y": 1}')
_UNLABELLED = b'{"x": 1}'
_ROWS_A_TICK, _TICK_S = 30, 0.05
_FIRST_ROWS = 600  # for each partition: too few for a plan, so that faults hit that phase too
_LETTERED_SHOP = "L1"
# The rows for each partition before the lettered shop comes, before the flip, and at the least.
_LETTERS_AT, _FLIP_AT, _FEWEST_ROWS = 1300, 1800, 3000


def fate_of(value: bytes | None) -> str:
    """A row that disproves the plan is learned, though it may have been reported first."""
    if value and _LETTERED_SHOP.encode() in value:
        return "learned at last"
    return "rejected" if value in _BAD else "skipped" if value in (None, _UNLABELLED) else "learned"


def _message(draw: random.Random, rows_each: float, is_bent: bool) -> bytes | None:
    if draw.random() < 0.02:
        return draw.choice([*_BAD, _UNLABELLED, None])
    x, zone = draw.gauss(0, 1), draw.randrange(3)
    shop = draw.randrange(3 if rows_each < _LETTERS_AT else 4)
    y = (2 if rows_each < _FLIP_AT else -2) * x + zone + shop % 2 + draw.gauss(0, 1)
    y += is_bent * abs(x) * zone
    row = {"x": x, "zone": "abc"[zone], "shop": ["1", "2", "3", _LETTERED_SHOP][shop], "y": y}
    return json.dumps(row).encode()


class Sender:
    def __init__(self, servers: str, topic: str) -> None:
        settings = {"enable.idempotence": True, "linger.ms": 40}
        self._producer, self._topic = Producer(client_properties(servers) | settings), topic

    def send(self, message: bytes | None, partition: int) -> None:
        self._producer.produce(self._topic, message, partition=partition)
        self._producer.poll(0)

    def finish(self) -> None:
        assert self._producer.flush(60) == 0


def feed(sender: Sender, partitions: int, seed: int, stop: threading.Event, is_bent: bool) -> None:
    draw, sent, end = random.Random(seed), 0, _FIRST_ROWS * partitions
    while not stop.wait(_TICK_S) or sent < _FEWEST_ROWS * partitions:
        for row in range(sent, end):
            sender.send(_message(draw, row / partitions, is_bent), draw.randrange(partitions))
        sent, end = end, end + _ROWS_A_TICK * (20 if stop.is_set() else 1)
    sender.finish()
