"""Labels on a topic of their own, on a real broker."""

import logging
from collections import deque
from dataclasses import replace

import pytest
from confluent_kafka import Producer
from pytest import approx

from streamsgd.engine.version import Version
from streamsgd.errors import StreamsgdError
from streamsgd.store.rollback import roll_back
from tests.support.clients import client_properties, create_topic, delete_records, eventually
from tests.support.joins import MINUTE, Event, ago, batch_join, send_events, trips, views
from tests.support.learners import (
    checkpoints_of,
    learn_until_idle,
    learning,
    learning_together,
    rejections_of,
    report,
)
from tests.support.streams import Topic

DAY = 1440 * MINUTE
ANY_TIME = {"message.timestamp.after.max.ms": str(1000 * DAY)}
CLICKS = {"wait": "2m", "event_label": "1", "default_label": "0"}


@pytest.fixture
def labels(topics):
    return f"{topics.input}-labels"


def learned(topics, labels, **options):
    learn_until_idle(topics, labels=labels, **{"key": "id"} | options)
    return report(topics)


def reported(topics):
    try:
        return report(topics)
    except StreamsgdError:
        return None


def theta_of(joined, partitions=1, **options):
    return Topic(partitions=partitions, **options).send(joined).report().theta


def test_topics_that_are_partitioned_unlike_give_the_model_of_a_join_beforehand(topics, labels):
    rows, late = trips(20_000, ago(DAY), step_ms=1000)
    odd = [late[5], Event(late[5].time_ms, {"id": "nobody", "y": 1})]
    bad = [
        Event(ago(-365 * DAY), late[0].value),
        *(Event(late[9].time_ms, v) for v in (b"{", {"y": 1}, {"id": "t1"})),
    ]
    send_events(topics, topics.input, rows, 3)
    create_topic(topics.connection.bootstrap_servers, labels, 3, ANY_TIME)  # the last stays empty
    send_events(topics, labels, bad + late + odd, 2)
    model, joined = learned(topics, labels, wait="20m"), batch_join(rows, late, 20 * MINUTE)
    assert model.theta == theta_of(joined, 3)
    too_late = sum(row["y"] is None for row in joined)
    assert (model.rows_skipped, model.labels_unmatched, model.rows_waiting) == (
        too_late,
        too_late + 2,
        0,
    )
    assert any("--wait 20m cuts some off" in note for note in model.notes)
    assert learned(topics, labels, wait="20m").theta == model.theta
    assert (
        [r.topic for r in rejections_of(topics)]
        == [labels] * 4
        == [labels] * model.join.labels_rejected
    )


def test_history_may_be_written_in_parts_and_rolled_back(topics, labels):
    start = ago(DAY)
    first, second = views(3000, start), views(3000, start + 20 * MINUTE, seed=1, first=3000)
    for rows, clicks in (first, second):
        send_events(topics, topics.input, rows, transaction="commit")
        send_events(topics, labels, clicks, transaction="commit")
        model = learned(topics, labels, **CLICKS)
    assert model.theta == theta_of(
        batch_join(first[0] + second[0], first[1] + second[1], 2 * MINUTE, 0, 1)
    )

    # A click that comes after its row was learned stays too late when that row is learned again.
    send_events(
        topics, labels, [Event(time + 1, {"id": row["id"]}) for time, row in second[0][:50]]
    )
    roll_back(topics, Version.parse("g0-2000"), skip=False)
    again = learned(topics, labels, **CLICKS)
    assert (again.theta, again.labels_unmatched) == (model.theta, 50)


def test_one_topic_may_hold_both_and_messages_may_be_joined_by_their_keys(topics):
    rows, late = trips(3000, ago(DAY))
    events = sorted(rows + late, key=lambda event: event.time_ms)
    keys = [event.value["id"].encode() for event in events]
    bare = [Event(time, {n: v for n, v in value.items() if n != "id"}) for time, value in events]
    send_events(topics, topics.input, bare, keys=keys)
    model = learned(topics, topics.input, key=None, wait="3h")
    assert (model.rows_learned, model.rows_rejected, model.labels_unmatched) == (3000, 0, 0)
    assert model.theta == theta_of(batch_join(rows, late, 180 * MINUTE))


def test_events_of_one_topic_are_told_apart_by_a_field(topics):
    rows, clicks = views(2000, ago(DAY))
    typed = [Event(t, v | {"type": "view"}) for t, v in rows] + [
        Event(t, v | {"type": "click"}) for t, v in clicks
    ]
    send_events(topics, topics.input, sorted(typed, key=lambda event: event.time_ms))
    model = learned(topics, topics.input, label_if="type=click", **CLICKS)
    assert (model.rows_learned, model.join.rows_matched) == (2000, len(clicks))


def test_rows_whose_wait_is_not_over_are_left_waiting(topics, labels):
    rows, clicks = views(3000, ago(5 * MINUTE))
    send_events(topics, topics.input, rows, 2)
    send_events(topics, labels, [click for click in clicks if click.time_ms < ago(0)])
    began = ago(0)
    model = learned(topics, labels, **CLICKS)
    fewest, most = (sum(row.time_ms > t - 2 * MINUTE for row in rows) for t in (ago(0), began))
    assert model.rows_waiting == 3000 - model.rows_learned
    assert fewest - 100 <= model.rows_waiting <= most + 100
    assert not model.join.is_silent


def test_a_broken_feed_is_waited_for_and_named(topics, labels, caplog):
    rows, clicks = views(6000, ago(DAY))
    send_events(topics, topics.input, rows)
    send_events(topics, labels, clicks[:500])
    model = learned(topics, labels, **CLICKS)
    assert model.join.is_silent and model.rows_waiting > 3000
    assert "No label has come" in model.notes[0] and model.notes[0] in caplog.text
    send_events(topics, labels, clicks[500:])
    model = learned(topics, labels, **CLICKS)
    assert not model.join.is_silent
    assert model.theta == theta_of(batch_join(rows, clicks, 2 * MINUTE, 0, 1))


def test_with_no_label_yet_nothing_is_learned(topics, labels):
    send_events(topics, topics.input, views(500, ago(DAY))[0])
    create_topic(topics.connection.bootstrap_servers, labels)
    model = learned(topics, labels, **CLICKS)
    assert (model.rows_learned, model.rows_waiting, model.join.is_silent) == (0, 500, True)


def test_a_wrong_key_target_or_wait_stops_with_the_cause_and_can_be_mended(topics, labels):
    rows, late = trips(500, ago(DAY))
    create_topic(
        topics.connection.bootstrap_servers, labels, configs={"retention.ms": str(2 * DAY)}
    )
    send_events(topics, topics.input, [Event(t, v | {"order": f"a{t}"}) for t, v in rows])
    send_events(topics, labels, [Event(t, v | {"order": f"b{t}"}) for t, v in late])
    for options, cause in [
        ({"key": "order"}, r"None of \d+ keys .* going by --key order"),
        ({"key": "idd"}, 'lacks the key "idd"'),
        ({"key": None}, "no Kafka key"),
        ({"target": "minutes"}, 'no value in "minutes"'),
        ({"wait": "3d"}, "keeps its messages for only 2d"),
    ]:
        with pytest.raises(StreamsgdError, match=cause):
            learned(topics, labels, **{"wait": "3h"} | options)
    assert learned(topics, labels, wait="3h").rows_learned == 500


def test_rows_whose_labels_retention_has_taken_are_left_out(topics, labels):
    rows, clicks = views(6000, ago(DAY))
    send_events(topics, topics.input, rows)
    send_events(topics, labels, clicks)
    delete_records(topics.connection.bootstrap_servers, labels, 500)
    gone = sum(row.time_ms < clicks[500].time_ms for row in rows)
    assert learned(topics, labels, **CLICKS).join.rows_in_holes == approx(gone, abs=200)


def test_a_learner_exits_when_retention_has_taken_every_label(topics, labels):
    rows, clicks = views(1000, ago(DAY))
    send_events(topics, topics.input, rows)
    send_events(topics, labels, clicks)
    learned(topics, labels, **CLICKS)
    delete_records(topics.connection.bootstrap_servers, labels, len(clicks))
    send_events(topics, topics.input, views(500, ago(DAY / 2), first=1000)[0])
    model = learned(topics, labels, **CLICKS)
    assert (model.rows_waiting, model.join.is_silent) == (500, True)


@pytest.mark.slow
def test_a_burst_of_labels_beside_an_empty_partition_holds_no_row_for_ever(topics, labels):
    start = ago(DAY)
    late = [Event(start + i // 400, {"id": i, "y": i % 5, "z": "z" * 900}) for i in range(30_000)]
    send_events(topics, topics.input, [Event(start, {"id": i, "x": i % 7}) for i in range(-1, 99)])
    create_topic(topics.connection.bootstrap_servers, labels, 2)
    send_events(topics, labels, late)
    assert learned(topics, labels, wait="1ms").rows_learned == 99


@pytest.mark.slow
def test_one_row_stamped_ahead_does_not_make_the_labels_seem_stopped(topics, labels):
    rows, clicks = views(20_000, ago(60 * DAY))
    rows = [Event(time, row | {"z": "z" * 900}) for time, row in rows]  # more than one fetch
    rows[100] = Event(ago(30 * DAY), rows[100].value)
    send_events(topics, topics.input, rows)
    send_events(topics, labels, clicks)
    assert learned(topics, labels, **CLICKS).rows_learned == 20_000


@pytest.mark.slow
def test_waits_end_though_a_transaction_of_labels_is_always_open(topics, labels):
    rows, clicks = views(200, ago(2000), step_ms=0)
    send_events(topics, topics.input, rows)
    send_events(topics, labels, [Event(rows[0].time_ms, click.value) for click in clicks])
    properties = client_properties(topics.connection.bootstrap_servers)
    producers = deque(Producer(properties | {"transactional.id": labels + n}) for n in "ab")

    def begin_next() -> None:
        producers.rotate()
        producers[0].begin_transaction()
        producers[0].produce(labels, b'{"id": "nobody"}')
        producers[0].flush()

    def has_learned_all():
        begin_next()
        producers[1].commit_transaction()
        return (model := reported(topics)) and model.rows_learned == 200

    for producer in producers:
        producer.init_transactions()
    begin_next()
    with learning(topics, labels=labels, key="id", **CLICKS | {"wait": "100ms"}):
        eventually(has_learned_all)


@pytest.mark.slow
def test_learners_share_a_live_stream_and_end_as_one_does(topics, labels, caplog):
    caplog.set_level(logging.INFO, "streamsgd")
    create_topic(topics.connection.bootstrap_servers, topics.input, 4)
    create_topic(topics.connection.bootstrap_servers, labels, 3)
    options = CLICKS | {"labels": labels, "key": "id", "wait": "1s"}
    with learning_together(topics, 2, 4, **options):
        rows, clicks = views(4000, ago(0), step_ms=0)
        clicks = [Event(rows[0].time_ms + 500, click.value) for click in clicks]
        send_events(topics, labels, clicks, 2)
        send_events(topics, topics.input, rows, 4)
        eventually(lambda: (model := reported(topics)) and model.rows_learned == 4000)
    assert report(topics).theta == theta_of(batch_join(rows, clicks, 1000, 0, 1), 4)


@pytest.mark.slow
def test_a_labelled_row_does_not_wait_out_a_long_wait(topics, labels):
    rows, late = trips(200, ago(120 * MINUTE))
    send_events(topics, topics.input, rows)
    create_topic(topics.connection.bootstrap_servers, labels, 2)
    with learning(topics, labels=labels, key="id", wait="5d"):
        eventually(lambda: (model := reported(topics)) and model.rows_waiting == 200)
        send_events(topics, labels, late)
        eventually(lambda: report(topics).rows_learned == 200)


@pytest.mark.slow
def test_terms_are_chosen_from_joined_rows(topics, labels):
    rows, late = trips(2400, ago(DAY))
    late = [Event(time, value | {"y": value["y"] ** 2}) for time, value in late]
    send_events(topics, topics.input, rows, 2)
    send_events(topics, labels, late, 3)
    model = learned(topics, labels, wait="3h", terms="auto")
    assert model.terms == "curve(km)"
    assert model.theta == theta_of(batch_join(rows, late, 180 * MINUTE), 2, terms="auto")
    assert (model.rows_learned, model.labels_unmatched) == (2400, 0)
    other = replace(topics, name=f"{topics.input}-other")
    learned(other, labels, wait="3h", terms="auto")
    assert (
        checkpoints_of(other)[1].model.model_dump_json()
        == checkpoints_of(topics)[1].model.model_dump_json()
    )
