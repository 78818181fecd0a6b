"""The input topic as other systems leave it."""

import base64

import pytest

from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.internals import consumer
from streamsgd.services.learner import session
from tests.support.clients import consume, create_topic, delete_records, eventually
from tests.support.learners import (
    await_caught_up,
    checkpoints_of,
    finished,
    learn_until_idle,
    learning,
    progress_of,
    rejections_of,
    report,
    rows,
    send,
)

BAD = [b"\xff\xfe", b'{"x": 1, "y', b"[1, 2]", b"", b'{"x": 1, "y": 2}{"x": 2, "y": 3}']


def assert_nothing_is_committed(topics):
    for spec in topics.learner_specs():
        assert consume(topics.connection.bootstrap_servers, spec.name) == []


def test_k6_k7_each_bad_message_is_rejected_once_and_tombstones_are_skipped(topics):
    sent = []
    for seed in range(4):  # twice before there is a plan, then across it, then after it
        part = rows(400, seed)
        part[200:200] = [*BAD, None]
        send(topics, part)
        sent += part
        learn_until_idle(topics)
        found = {r.offset: base64.b64decode(r.value_base64) for r in rejections_of(topics)}
        assert found == {offset: value for offset, value in enumerate(sent) if value in BAD}
    assert len(rejections_of(topics)) == 20
    assert all(rejection.reason for rejection in rejections_of(topics))
    model = report(topics)
    assert (model.rows_learned, model.rows_rejected, model.rows_skipped) == (1600, 20, 4)


def test_k10_a_gap_is_named_and_passed_only_when_told(topics):
    send(topics, rows(400))
    learn_until_idle(topics)
    send(topics, rows(600, seed=1))
    delete_records(topics.connection.bootstrap_servers, topics.input, below=900)
    with pytest.raises(StreamsgdError, match=r"offset 400.*starts at 900.*--accept-gap"):
        learn_until_idle(topics)
    learn_until_idle(topics, accept_gap=True)
    learn_until_idle(topics)
    assert report(topics).rows_learned == 500


def test_k10_a_recreated_topic_is_named_and_passed_only_when_told(topics):
    send(topics, rows(400))
    learn_until_idle(topics)
    with Cluster(topics.connection) as cluster:
        cluster.delete([topics.input])
        eventually(lambda: cluster.describe(topics.input) is None)
    send(topics, rows(700, seed=1))
    with pytest.raises(StreamsgdError, match="re-created"):
        learn_until_idle(topics)
    learn_until_idle(topics, accept_gap=True)
    assert report(topics).rows_learned == 1100


def test_a_new_model_begins_where_the_log_now_starts(topics):
    send(topics, rows(400))
    delete_records(topics.connection.bootstrap_servers, topics.input, below=100)
    learn_until_idle(topics)
    assert report(topics).rows_learned == 300


def test_k11_every_codec_is_read_and_aborted_rows_are_not(topics):
    for seed, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        send(topics, rows(300, seed), compression=codec, transaction="commit" if seed % 2 else None)
    send(topics, rows(300, slope=-50), compression="lz4", transaction="abort")
    learn_until_idle(topics)
    model = report(topics)
    assert model.rows_learned == 1200
    assert model.coefficients["x"] == pytest.approx(2, abs=0.1)


def test_t4_a_mistyped_target_stops_with_nothing_committed(topics):
    send(topics, [{"x": row["x"], "price": row["y"]} for row in rows(1500)])
    result = finished(topics, "learn", "--target", "prize")
    assert result.returncode == 1
    assert 'Did you mean "price"?' in result.stderr.splitlines()[-1]
    assert_nothing_is_committed(topics)
    learn_until_idle(topics, target="price")


@pytest.mark.parametrize("count", [30, 3500])
def test_t4_another_format_stops_with_nothing_committed(topics, count):
    send(topics, [b"1.5,2.5"] * count, partitions=3)
    with pytest.raises(StreamsgdError, match="can be learned"):
        learn_until_idle(topics)
    assert_nothing_is_committed(topics)


def test_t5_labels_apart_from_their_features_stop_with_advice(topics):
    send(topics, [{name: row[name]} for row in rows(600) for name in "xy"])
    with pytest.raises(StreamsgdError, match="Join them with --labels"):
        learn_until_idle(topics)
    assert_nothing_is_committed(topics)


def test_an_empty_topic_makes_no_model(topics):
    create_topic(topics.connection.bootstrap_servers, topics.input, partitions=2)
    learn_until_idle(topics)
    assert checkpoints_of(topics) == {}


def test_a_single_message_on_a_quiet_stream_is_published(topics):
    send(topics, rows(1200))
    with learning(topics):
        await_caught_up(topics)
        send(topics, rows(1, seed=1))
        eventually(lambda: report(topics).rows_learned == 1201)


def test_rejected_messages_do_not_pile_up_between_checkpoints(topics, monkeypatch):
    monkeypatch.setattr(consumer, "_PARTITION_BYTES", 100_000)
    monkeypatch.setattr(session, "_MOST_REJECTED_BYTES", 300_000)
    send(topics, rows(1000))
    learn_until_idle(topics)
    send(topics, [b"x" * 50_000] * 100, compression="zstd", properties={"batch.num.messages": 1})
    learn_until_idle(topics, checkpoint_interval_s=1000)
    assert [rejection.offset for rejection in rejections_of(topics)] == list(range(1000, 1100))
    assert (
        max(p.next_offset - p.from_offset for p in progress_of(topics)[1:] if p.from_offset >= 1000)
        < 12
    )
