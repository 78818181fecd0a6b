"""Rows that keep flowing, some of them bad, from a producer that is not ours."""

import json
import random
import threading

from confluent_kafka import Producer

from tests.support.clients import client_properties

_BAD = (b"\xff\xfe", b'{"x": 1, "y"', b"[1, 2]", b'{"x": 1e200, "y": 1}')
_UNLABELLED = b'{"x": 1}'
_ROWS_A_TICK, _TICK_S = 30, 0.05
_FIRST_ROWS = 600  # for each partition: too few for a plan, so that faults hit that phase too


def fate_of(value: bytes | None) -> str:
    return "rejected" if value in _BAD else "skipped" if value in (None, _UNLABELLED) else "learned"


def _message(draw: random.Random) -> bytes | None:
    if draw.random() < 0.02:
        return draw.choice([*_BAD, _UNLABELLED, None])
    x, zone = draw.gauss(0, 1), draw.randrange(3)
    row = {"x": x, "zone": "abc"[zone], "y": 2 * x + zone + draw.gauss(0, 1)}
    return json.dumps(row).encode()


def feed(servers: str, topic: str, partitions: int, seed: int, stop: threading.Event) -> None:
    settings = {"enable.idempotence": True, "linger.ms": 40}
    producer, draw = Producer(client_properties(servers) | settings), random.Random(seed)
    rows = _FIRST_ROWS * partitions
    while not stop.wait(_TICK_S):
        for _ in range(rows):
            producer.produce(topic, _message(draw), partition=draw.randrange(partitions))
        producer.poll(0)
        rows = _ROWS_A_TICK
    assert producer.flush(60) == 0
