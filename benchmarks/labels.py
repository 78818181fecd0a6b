"""`learn --labels` on a backlog, beside other joins and beside the same rows joined beforehand.

QUIX_PYTHON names a Python that has quixstreams and river, if this one does not.
"""

import os
import subprocess
import sys
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import polars as pl
from confluent_kafka import Message

from benchmarks import consumers
from benchmarks.contest import Contest, Measured
from benchmarks.data import WIDTHS, Feed, counted, table
from benchmarks.small_work import run
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.connection import Connection
from streamsgd.services.broker import LocalBroker
from tests.support.clients import produce
from tests.support.joins import MINUTE, ago

_ROWS = {1: 3_000_000, 20: 1_500_000, 100: 400_000}
_STEP_MS, _WAIT_MS = 10, 2 * MINUTE  # between rows, and the longest delay of a label
_CLICKED = 0.1
_MANY_LABELS = 10_000_000
_QUIX = os.environ.get("QUIX_PYTHON", sys.executable)


def measure(repeats: int) -> Iterator[Measured | str]:
    has_quix = not subprocess.run(
        [_QUIX, "-c", "import quixstreams"], capture_output=True
    ).returncode
    with LocalBroker(long_lived=True) as broker:
        with Contest(repeats) as contest:
            for width in WIDTHS:
                for case, contenders in _cases(broker.bootstrap_servers, _ROWS[width], width):
                    if not has_quix:
                        del contenders["Quix Streams and River"]
                    rates = contest.rates(contenders)
                    ours = rates.pop("ours")
                    yield from ((case, peer, ours, theirs) for peer, theirs in rates.items())
        if not has_quix:
            yield "Quix Streams was skipped. Set QUIX_PYTHON to a Python with it and River."
        yield _restart(broker.bootstrap_servers, _MANY_LABELS)


def _cases(
    servers: str, count: int, width: int
) -> Iterator[tuple[str, dict[str, Callable[[], float]]]]:
    whole = table(count, width).with_columns(id=_ids(count))
    times = ago(count * _STEP_MS + 2 * _WAIT_MS) + _STEP_MS * np.arange(count)
    delays = np.random.default_rng(0).integers(_WAIT_MS, size=count)
    is_click = pl.col("y") > pl.col("y").quantile(1 - _CLICKED)
    late = whole.select("id", "y", time=times + delays).sort("time")
    kinds = {
        "Linear": ("every row labelled", late, pl.col("y"), {}),
        "Logistic": (
            f"{_CLICKED:.0%} clicked",
            late.filter(is_click).drop("y"),
            is_click.cast(int),
            {"event_label": "1", "default_label": "0"},
        ),
    }
    with _topic(servers, whole.drop("y").with_columns(time=times)) as rows:
        for kind, (case, told, target, options) in kinds.items():
            beforehand = whole.drop("id").with_columns(y=target, time=times)
            with _topic(servers, told) as labels, _topic(servers, beforehand) as joined:
                options |= {"labels": labels.topic, "key": "id", "wait": f"{_WAIT_MS}ms"}
                contenders: dict[str, Callable[[], float]] = {
                    "ours": partial(consumers.streamsgd, rows, **options),
                    "a dictionary and River": partial(_script, rows, labels, kind),
                    "ourselves, joined beforehand": partial(consumers.streamsgd, joined),
                    "Quix Streams and River": partial(_quix, rows, labels, kind),
                }
                yield f"{case}, {counted(width)}", contenders


def _ids(count: int) -> pl.Expr:
    return "order-" + pl.int_range(count).cast(str)


@contextmanager
def _topic(servers: str, frame: pl.DataFrame) -> Iterator[Feed]:
    """Each message is stamped with its `time`, and any `id` is also its key."""
    topic = f"bench-{uuid.uuid4().hex[:8]}"
    for part in frame.iter_slices(500_000):
        produce(
            servers,
            topic,
            part.drop("time").write_ndjson().encode().splitlines(),
            keys=part["id"].cast(pl.Binary).to_list() if "id" in part else None,
            timestamps_ms=part["time"].to_list(),
            properties={"batch.num.messages": 100_000, "linger.ms": 200},
        )
    yield Feed(servers, topic, len(frame), frame.width - 2, 1)
    with Cluster(Connection.load(servers)) as cluster:
        cluster.delete([topic])


def _script(rows: Feed, labels: Feed, kind: str) -> float:
    """Rows wait in a dictionary. Labels are read up to the time of the latest row."""
    waiting: OrderedDict[str, tuple[int, dict[str, float]]] = OrderedDict()
    learn_one, labels_ms = consumers.river_learner(kind), 0

    def learn(messages: list[Message]) -> None:
        nonlocal labels_ms
        for message in messages:
            x, now_ms = orjson.loads(message.value()), message.timestamp()[1]
            waiting[x.pop("id")] = now_ms, x
        # Stop short of the latest row's time, since a label read before its row would be lost.
        while labels_ms < now_ms - _WAIT_MS // 10:
            for message in consumer.consume(50, 30):
                label, labels_ms = orjson.loads(message.value()), message.timestamp()[1]
                if found := waiting.pop(label["id"], None):
                    learn_one(found[1], label.get("y", 1))
        while waiting and next(iter(waiting.values()))[0] < labels_ms - _WAIT_MS:
            learn_one(waiting.popitem(last=False)[1][1], 0)

    with closing(consumers.consumer_of(labels)) as consumer:
        return consumers.drain(rows, learn, 2000, untimed=2 * _WAIT_MS // _STEP_MS)


def _quix(rows: Feed, labels: Feed, kind: str) -> float:
    script, seconds = Path(__file__).with_name("quix.py"), 4
    arguments = script, rows.servers, rows.topic, labels.topic, kind, _WAIT_MS, seconds
    done = subprocess.run([_QUIX, "-P", *map(str, arguments)], capture_output=True, check=True)
    return float(done.stdout)


def _restart(servers: str, count: int) -> str:
    """All labels lie within the wait of each row, and the restart has one more row to learn."""
    rows = table(2000, 1).select("x0", id=_ids(2000), time=ago(30 * MINUTE))
    times = ago(30 * MINUTE) + np.arange(count) // 10
    told = table(count, 1).select("y", id=_ids(count).reverse(), time=times)
    with _topic(servers, told) as labels, _topic(servers, rows[:-1]) as feed:
        learn = f"learn --topic {feed.topic} --labels {labels.topic} --key id --wait 1h --target y"
        command = *learn.split(), "--until-idle", "--bootstrap-servers", servers
        run(*command)
        last = rows[-1].drop("time").to_dicts()
        produce(servers, feed.topic, last, timestamps_ms=[rows["time"][-1]])
        seconds, peak_bytes = run(*command)
    return (
        f"With {count:,} labels within the wait, a restart takes {seconds:.1f} s from start to "
        f"exit, and {peak_bytes / 2**20:,.0f} MiB at its peak."
    )
