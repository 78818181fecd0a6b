"""Topics as other systems write them."""

import base64
import json

import polars as pl
import pytest

from streamsgd.engine.planning import SAMPLE_MESSAGES
from streamsgd.errors import StreamsgdError
from tests.support.streams import Topic, fit, line, live

ROWS = line(1200).select(pl.all().round(2)).to_dicts()


def in_base64(value):
    return base64.b64encode(round(value * 100).to_bytes(2, signed=True)).decode()


def connect(row, x_type=None):
    fields = [{"field": "x", **(x_type or {"type": "double"})}, {"field": "y", "type": "double"}]
    return {"schema": {"type": "struct", "fields": fields}, "payload": row}


def event(op, before=None, after=None):
    return {"before": before, "after": after, "op": op, "source": {"table": "t", "lsn": 7}}


def test_wrappers_do_not_change_theta():
    decimal = {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": "2"},
    }
    for wrapped in (
        [connect(row) for row in ROWS],
        [connect(row | {"x": in_base64(row["x"])}, decimal) for row in ROWS],
        [b"\0\0\0\0\7" + json.dumps(row).encode() for row in ROWS],
        [event("c", after=row) for row in ROWS],
    ):
        assert live(wrapped).theta == pytest.approx(live(ROWS).theta, rel=1e-14)


def test_a_base64_decimal_without_its_schema_is_refused():
    with pytest.raises(StreamsgdError, match=r"decimal\.handling\.mode"):
        live([row | {"x": in_base64(row["x"])} for row in ROWS])


def test_each_database_row_is_learned_once():
    events = []
    for row in ROWS:
        unlabelled, later = row | {"y": None}, row | {"y": 99}
        events += [event("c", after=unlabelled), event("u", unlabelled, row)]
        events += [event("u", row, later), event("d", later), None]
    report = live(events)
    assert (report.rows_learned, report.rows_skipped, report.rows_rejected) == (1200, 4800, 0)
    assert report.theta == live(ROWS).theta


def test_a_file_of_change_events_is_unwrapped_too():
    frame = pl.DataFrame(ROWS)
    events = frame.select(pl.all().name.prefix("after."), op=pl.lit("r"))
    assert fit(events).theta == fit(frame).theta


def test_an_update_without_before_is_the_users_choice():
    events = [event("c", after=row) for row in ROWS] + [event("u", after=ROWS[0])]
    with pytest.raises(StreamsgdError, match="--updates"):
        live(events)
    assert [live(events, updates=way).rows_learned for way in ("skip", "learn")] == [1200, 1201]


@pytest.mark.parametrize("learn", [live, lambda rows: fit(pl.DataFrame(rows), epochs=1)])
def test_no_target_is_skipped_and_only_a_target_is_rejected(learn):
    report = learn([*ROWS, {"x": 1}, {"y": 1}])
    assert (report.rows_learned, report.rows_skipped, report.rows_rejected) == (1200, 1, 1)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"x": row["x"], "Y": row["y"]} for row in ROWS], 'Did you mean "Y"'),
        ([b"1.5,2.5"] * 1200, "JSON"),
        ([{name: row[name]} for row in ROWS for name in row], "Join them with --labels"),
    ],
    ids=["mistyped target", "wrong format", "labels apart"],
)
def test_a_topic_that_teaches_nothing_is_known_by_its_cause(rows, cause):
    topic = Topic().send(rows)
    sample = topic.partitions[0].sample(SAMPLE_MESSAGES)
    assert not sample.is_learnable
    assert cause in str(sample.failure())
    assert topic.reasons() == []
