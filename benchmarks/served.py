"""The live streams through `streamsgd learn` on a real broker, judged by what `serve` answers.

python -m benchmarks.served [NAME ...] [--partitions 1 12] [--seed 0] [--points 4]
"""

import argparse
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import polars as pl

from benchmarks.streams import STREAMS, Stream, judged
from streamsgd.compiled import Floats
from streamsgd.kafka.connection import Connection
from streamsgd.services.broker import LocalBroker
from streamsgd.store.following import latest_model
from streamsgd.store.topics import Topics
from tests.support.clients import create_topic
from tests.support.learners import await_caught_up, send
from tests.web.processes import Running

_MOST_ASKED = 10_000  # in one request


class Deployment:
    """Rows are sent when the next question is asked, and that waits until they are served."""

    def __init__(self, topics: Topics, partitions: int, server: Running) -> None:
        self._topics, self._partitions, self._server = topics, partitions, server
        self._unsent: list[pl.DataFrame] = []

    def learn_many(self, rows: pl.DataFrame) -> None:
        self._unsent.append(rows)

    def predict_many(self, rows: pl.DataFrame) -> Floats:
        self._catch_up()
        bodies = (part.write_json() for part in rows.iter_slices(_MOST_ASKED))
        answers = (self._server.http.post("/predict?intervals=false", content=b) for b in bodies)
        return np.concatenate([a.raise_for_status().json()["predictions"] for a in answers])

    @property
    def changes(self) -> int:
        return int(self._server.http.get("/model").json()["changes"])

    def _catch_up(self) -> None:
        lines = pl.concat(self._unsent).write_ndjson().encode().splitlines()
        self._unsent.clear()
        send(self._topics, lines, self._partitions)
        await_caught_up(self._topics)
        self._server.has_version(str(latest_model(self._topics).version))


@contextmanager
def deployed(servers: str, stream: Stream, partitions: int) -> Iterator[Deployment]:
    topics = Topics(Connection.load(servers), f"stream-{uuid.uuid4().hex[:8]}")
    create_topic(servers, topics.input, partitions)
    place = "--topic", topics.input, "--bootstrap-servers", servers
    options = (f"--{name}={value}" for name, value in stream.settings.items())
    with (
        Running("learn", *place, "--target", "y", *options),
        Running("serve", *place, "--port", 0) as server,
    ):
        yield Deployment(topics, partitions, server)


def outcome(servers: str, stream: Stream, partitions: int, points: int) -> str:
    # The odd share keeps the points out of step with batches of labels.
    step = int((stream.rows.height - stream.judged_from) / (points + 0.3))
    with deployed(servers, stream, partitions) as deployment:
        ratio, changes = judged(stream, deployment, step).ratio, deployment.changes
    holds = ratio <= stream.limit and not (stream.is_steady and changes)
    return f"{ratio:.4g} | {changes} | {'yes' if holds else '**no**'}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.served")
    parser.add_argument("names", nargs="*", help=f"any of: {'; '.join(STREAMS)}")
    parser.add_argument("--partitions", type=int, nargs="+", default=[1, 12])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--points", type=int, default=4, help="how often each stream is judged")
    given = parser.parse_args()
    if unknown := set(given.names) - set(STREAMS):
        parser.error(f"there is no stream {min(unknown)}")
    print("| Stream | Partitions | Limit | Served | Changes | Holds |\n" + "| --- " * 6 + "|")
    with LocalBroker() as broker:
        for name in given.names or STREAMS:
            stream = STREAMS[name](np.random.default_rng(given.seed))
            for partitions in given.partitions:
                found = outcome(broker.bootstrap_servers, stream, partitions, given.points)
                print(f"| {name} | {partitions} | {stream.limit:g} | {found} |", flush=True)


if __name__ == "__main__":
    main()
