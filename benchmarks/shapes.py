"""`learn` at its defaults on topics as they really are, beside River on the same topic."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import orjson
import polars as pl

from benchmarks import consumers
from benchmarks.contest import Contest, Measured
from benchmarks.data import filled
from streamsgd.formats.json.writing import messages_of
from streamsgd.formats.messages import Messages
from streamsgd.services.broker import LocalBroker

_BAD = [
    b"\xff\xfe",
    b'{"x0": 1.5, "y"',
    b"[1, 2]",
    b"",
    b'{"x0": "n/a", "y": 1}',
    b'{"y": 1}{"y": 2}',
]
_PLAIN = "10 features"


def categories(frame: pl.DataFrame, levels: int = 8, columns: int = 4) -> Messages:
    random = np.random.default_rng(0)
    drawn = (pl.Series(f"c{j}", random.integers(levels, size=len(frame))) for j in range(columns))
    return messages_of(frame.with_columns(("level " + c.cast(str)).alias(c.name) for c in drawn))


def missing_fields(frame: pl.DataFrame) -> Messages:
    kept = np.random.default_rng(0).random(frame.shape) > 0.1
    rows = (
        {
            name: value
            for (name, value), keep in zip(row.items(), keeps, strict=True)
            if keep or name == "y"
        }
        for row, keeps in zip(frame.iter_rows(named=True), kept.tolist(), strict=True)
    )
    return Messages.of([json.dumps(row).encode() for row in rows])


def unused_text(frame: pl.DataFrame) -> Messages:
    number = pl.int_range(pl.len())
    return messages_of(
        frame.with_columns(
            request_id=number.hash().cast(str) + "-7f3a",
            time=pl.from_epoch(number + 1_800_000_000).dt.to_string("%FT%TZ"),
            comment="Order " + number.cast(str) + ": left at the door, as agreed.",
        )
    )


def bad_messages(frame: pl.DataFrame, bad: Sequence[bytes] = _BAD) -> Messages:
    good = messages_of(frame)
    rows = range(len(good))
    return Messages.of([good.value(i) if i % 100 else bad[i // 100 % len(bad)] for i in rows])


def words_for_numbers(frame: pl.DataFrame) -> Messages:
    features = frame.columns[:-1]
    return bad_messages(frame, [json.dumps({name: "n/a", "y": 1}).encode() for name in features])


def bad_values(frame: pl.DataFrame) -> Messages:
    return bad_messages(frame, [b'{"x0": %b, "y": 1}' % bad for bad in (b"1e999", b"True", b"1,5")])


def other_encoding(frame: pl.DataFrame) -> Messages:
    return bad_messages(frame, ['{"city": "Zürich", "y": 1}'.encode("latin-1")])


def connect_envelope(frame: pl.DataFrame) -> Messages:
    fields = [{"type": "double", "optional": False, "field": name} for name in frame.columns]
    schema = json.dumps({"type": "struct", "fields": fields}, separators=(",", ":")).encode()
    return _wrapped(frame, b'{"schema":' + schema + b',"payload":', b"}")


def debezium_envelope(frame: pl.DataFrame) -> Messages:
    """With all that the PostgreSQL connector of Debezium 3 writes."""
    events = []
    for i, line in enumerate(frame.write_ndjson().encode().splitlines()):
        lsn, now_ns = 24_023_128 + 312 * i, 1_800_000_000_000_000_000 + 1_234_567 * i
        times = {"ts_ms": now_ns // 10**6, "ts_us": now_ns // 1000, "ts_ns": now_ns}
        source = {"version": "3.0.8.Final", "connector": "postgresql", "name": "shop", **times}
        source |= {"snapshot": "false", "db": "shop", "sequence": f'["{lsn - 312}","{lsn}"]'}
        source |= {"schema": "public", "table": "sales", "txId": 555 + i, "lsn": lsn, "xmin": None}
        rest = {"source": source, "transaction": None, "op": "c"} | {
            n: t + 7 for n, t in times.items()
        }
        events.append(b'{"before":null,"after":%b,%b' % (line, orjson.dumps(rest)[1:]))
    return Messages.of(events)


def sparse_keys(frame: pl.DataFrame) -> Messages:
    """Each number is under one of 500 keys of its own."""
    drawn = np.random.default_rng(0).integers(500, size=(len(frame), frame.width - 1)).tolist()
    rows = (
        {f"x{j}_{key}": row[j] for j, key in enumerate(keys)} | {"y": row[-1]}
        for keys, row in zip(drawn, frame.iter_rows(), strict=True)
    )
    return Messages.of([orjson.dumps(row) for row in rows])


def _wrapped(frame: pl.DataFrame, before: bytes, after: bytes) -> Messages:
    return Messages.of(
        [before + line + after for line in frame.write_ndjson().encode().splitlines()]
    )


def two_classes(frame: pl.DataFrame) -> Messages:
    return messages_of(frame.with_columns((pl.col("y") > 0).cast(int)))


def more_classes(frame: pl.DataFrame, classes: int) -> Messages:
    x, random = frame.drop("y").to_numpy(), np.random.default_rng(0)
    slopes = random.normal(size=(x.shape[1], classes)) / x.std(axis=0)[:, None] / 2
    scores = (x - x.mean(axis=0)) @ slopes + random.gumbel(size=(len(x), classes))
    return messages_of(frame.with_columns(y="class " + pl.Series(scores.argmax(axis=1)).cast(str)))


def bent(frame: pl.DataFrame) -> Messages:
    """A curve in each column, and a cross with its neighbour: some 1,000 coefficients."""
    names = frame.columns[:-1]
    pairs = zip(names, np.roll(names, 1).tolist(), strict=True)
    waves = sum((2 * pl.col(a)).sin() + (1.5 * pl.col(a) + pl.col(b)).sin() for a, b in pairs)
    return messages_of(frame.with_columns(y=(pl.col("y") + waves).round(5)))


def one_hot(x: dict[str, Any]) -> dict[str, Any]:
    for name in [name for name in x if name[0] == "c"]:
        x[f"{name}={x.pop(name)}"] = 1
    return x


def without_text(x: dict[str, Any]) -> dict[str, Any]:
    del x["request_id"], x["time"], x["comment"]
    return x


def inside(key: str, x: dict[str, Any]) -> dict[str, Any]:
    return x[key]


@dataclass(frozen=True)
class Shape:
    name: str
    encode: Callable[[pl.DataFrame], Messages] = messages_of
    prepare: Callable[[Any], dict[str, Any]] | None = None  # for River
    river: str = "Linear"  # the kind of its regression
    features: int = 10
    rows: int = 2_000_000
    partitions: int = 1
    producer: dict[str, object] | None = None
    settings: dict[str, Any] = field(default_factory=dict)


SHAPES = [
    Shape(_PLAIN),
    Shape("1% bad messages", bad_messages),
    Shape("1% with a word for a number", words_for_numbers),
    Shape("1% with a value that is not JSON", bad_values),
    Shape("1% in Latin-1", other_encoding),
    Shape("5 features", features=5, rows=4_000_000),
    Shape("50 features", features=50, rows=600_000),
    Shape("300 features", features=300, rows=120_000),
    Shape("4 columns of 8 categories", categories, one_hot, rows=1_200_000),
    Shape(
        "a column of 200 categories",
        partial(categories, levels=200, columns=1),
        one_hot,
        rows=1_200_000,
    ),
    Shape(
        "2 columns of 100 categories",
        partial(categories, levels=100, columns=2),
        one_hot,
        rows=1_200_000,
    ),
    Shape("a column of 5,000 categories", partial(categories, levels=5000, columns=1), one_hot),
    Shape("10% of fields missing", missing_fields),
    Shape("three unused text fields", unused_text, without_text),
    Shape("Connect envelope", connect_envelope, partial(inside, "payload"), rows=1_200_000),
    Shape("Debezium envelope", debezium_envelope, partial(inside, "after")),
    Shape("10 of 5,000 keys in each message", sparse_keys),
    Shape("logistic loss", two_classes, river="Logistic"),
    Shape("5 classes", partial(more_classes, classes=5), river="Softmax"),
    Shape("100 classes", partial(more_classes, classes=100), river="Softmax", rows=500_000),
    Shape(
        "`--terms auto`, 1,000 coefficients",
        bent,
        rows=10_000_000,
        settings={"terms": "auto", "max_terms": 1100},
    ),
    Shape("12 partitions", partitions=12, rows=3_000_000),
    Shape("lz4", producer={"compression.type": "lz4"}),
    Shape("zstd", producer={"compression.type": "zstd"}),
    Shape("gzip", producer={"compression.type": "gzip"}, rows=1_200_000),
    Shape("one message a batch", producer={"batch.num.messages": 1, "acks": 1}, rows=500_000),
]


def measure(repeats: int) -> Iterator[Measured]:
    ours = {}
    with LocalBroker(long_lived=True) as broker, Contest(repeats) as contest:
        for shape in SHAPES:
            size = shape.rows, shape.features, shape.encode, shape.partitions, shape.producer
            with filled(broker.bootstrap_servers, *size) as feed:
                river = partial(consumers.river, feed, shape.prepare, shape.river)
                rates = contest.rates(
                    {"ours": partial(consumers.streamsgd, feed, **shape.settings), "River": river}
                )
            ours[shape.name] = rates["ours"]
            yield shape.name, "River", rates["ours"], rates["River"]
            if shape.name.startswith("1% "):
                yield shape.name, "ourselves with none", rates["ours"], ours[_PLAIN]
