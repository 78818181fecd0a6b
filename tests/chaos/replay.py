"""A chaos run against a replay: its topic must hold whole epochs, each row once and in order."""

import itertools
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import polars as pl

from streamsgd.kafka.connection import Connection
from streamsgd.kafka.writer import Writer
from streamsgd.store.topics import Topics
from tests.chaos.faults import OF_A_GROUP, Faults, Stalled, kinds_of
from tests.chaos.fleet import Fleet
from tests.chaos.proxy import Proxy
from tests.chaos.run import Result, inject
from tests.support.brokers import ThreeBrokers
from tests.support.clients import consume

_PARTITIONS, _ROWS, _ROW_BYTES = 2, 3000, 2000  # so that several batches are in flight
_BYTES_A_SECOND = 20e6  # on each connection, or the brokers' disks would fill


def chaos_of_a_replay(faults: int, seed: int, logs: Path) -> Result:
    result, file = Result(passed="Each epoch holds each row once, in order."), logs / "rows.csv"
    pl.DataFrame({"row": range(_ROWS), "text": "x" * _ROW_BYTES}).write_csv(file)
    arguments = f"--topic rows --epochs 100000 --partitions {_PARTITIONS} --shuffle never"
    with Proxy(_BYTES_A_SECOND) as proxy, ThreeBrokers(proxy=proxy.lead_to) as cluster:
        command = ["replay", str(file), *arguments.split(), "--bootstrap-servers", proxy.servers]
        kinds = (kind for kind in kinds_of(seed) if kind not in OF_A_GROUP)
        with (
            closing(Fleet(command, logs)) as fleet,
            closing(Faults(fleet, proxy, cluster, seed)) as breaker,
        ):
            fleet.start()
            try:
                inject(breaker, itertools.islice(kinds, faults), result)
                breaker.working_process()
            except Stalled as stall:
                result.violations.append(str(stall))
        topics = Topics(Connection.load(cluster.bootstrap_servers), "rows")
        Writer(topics.connection, topics.replay).close()  # which ends the last transaction
        sent: dict[int, list[object]] = {partition: [] for partition in range(_PARTITIONS)}
        for message in consume(cluster.bootstrap_servers, topics.input):
            value = json.loads(message.value())
            is_row = not message.headers()
            sent[message.partition()].append(value["row"] if is_row else _named(value))
            result.messages["rows" if is_row else value["kind"]] += 1
    for partition, found in sent.items():
        for place, (one, due) in enumerate(zip(found, _unbroken(partition), strict=False)):
            if one != due:
                result.violations.append(
                    f"partition {partition}: message {place} is {one}, not {due}"
                )
                break
    return result


def _named(record: dict) -> str:
    return f"{record['kind']} {record['epoch']}"


def _unbroken(partition: int) -> Iterator[object]:
    for epoch in itertools.count(1):
        yield f"dataset {epoch}"
        yield from range(partition, _ROWS, _PARTITIONS)
        yield f"epoch-end {epoch}"
