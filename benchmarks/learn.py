"""`learn` beside River and a tuned script, all draining the same topic."""

import json
import math
from collections.abc import Iterator
from functools import partial

import httpx
import numpy as np
import polars as pl

from benchmarks import consumers
from benchmarks.contest import Contest, Measured
from benchmarks.data import WIDTHS, counted, filled
from streamsgd.formats.json.writing import messages_of
from streamsgd.formats.messages import Messages
from streamsgd.services.broker import LocalBroker
from tests.support.registry import real_registry

_ROWS = {1: 24_000_000, 20: 4_000_000, 100: 1_000_000}


def measure(repeats: int) -> Iterator[Measured]:
    with (
        LocalBroker(long_lived=True) as broker,
        real_registry() as registry,
        Contest(repeats) as contest,
    ):
        for width in WIDTHS:
            fill = partial(filled, broker.bootstrap_servers, _ROWS[width], width)
            with fill() as feed, fill(partial(as_avro, registry)) as avro:
                rates = contest.rates(
                    {
                        "default": partial(consumers.streamsgd, feed),
                        "River": partial(consumers.river, feed),
                        "whole": partial(consumers.streamsgd, feed, with_set_up=True),
                        "sgd": partial(consumers.streamsgd, feed, optimizer="sgd"),
                        "script": partial(consumers.tuned_script, feed),
                        "avro": partial(consumers.streamsgd, avro, registry, optimizer="sgd"),
                        "unsaved": partial(consumers.streamsgd, feed, checkpoint_interval_s=30),
                        "fetch": partial(consumers.only_fetching, feed),
                    }
                )
            size = counted(width)
            yield f"JSON, defaults, {size}", "River", rates["default"], rates["River"]
            yield f"JSON, defaults, with set-up, {size}", "River", rates["whole"], rates["River"]
            yield f"JSON, defaults, {size}", "no checkpoints", rates["default"], rates["unsaved"]
            yield f"JSON, sgd, {size}", "River", rates["sgd"], rates["River"]
            yield f"JSON, sgd, {size}", "tuned script", rates["sgd"], rates["script"]
            yield f"Avro, sgd, {size}", "tuned script on JSON", rates["avro"], rates["script"]
            yield f"JSON, sgd, {size}", "only fetching", rates["sgd"], rates["fetch"]
        with filled(broker.bootstrap_servers, 1_500_000, 30, with_all_digits) as feed:
            ours, script = (
                partial(consumers.streamsgd, feed, optimizer="sgd"),
                consumers.tuned_script,
            )
            rates = contest.rates({"sgd": ours, "script": partial(script, feed)})
        yield (
            f"JSON of 17 digits, sgd, {counted(30)}",
            "tuned script",
            rates["sgd"],
            rates["script"],
        )


def with_all_digits(frame: pl.DataFrame) -> Messages:
    """As Python and Java write doubles."""
    return messages_of(frame * math.sqrt(1.1))


def as_avro(registry: str, frame: pl.DataFrame) -> Messages:
    """A record of doubles is just those doubles, after the registry's five bytes."""
    fields = [{"name": name, "type": "double"} for name in frame.columns]
    schema = json.dumps({"type": "record", "name": "Row", "fields": fields})
    answer = httpx.post(f"{registry}/subjects/row{frame.width}/versions", json={"schema": schema})
    prefix = b"\0" + answer.raise_for_status().json()["id"].to_bytes(4)
    return Messages.of([prefix + row.tobytes() for row in np.asarray(frame.to_numpy(), "<f8")])
