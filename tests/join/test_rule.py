"""The join without Kafka, against a plain batch join."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from streamsgd import Model
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.log import decoded, settled
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.settings import Settings, validated
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.messages import Messages
from streamsgd.join import table as tables
from streamsgd.join.joiner import Joiner
from streamsgd.join.keys import NO_KEY, keys_of
from streamsgd.join.reading import Reading
from streamsgd.join.state import JoinState
from streamsgd.join.table import EVER, LabelTable
from streamsgd.model.published import Published
from tests.support.joins import MINUTE, Event, batch_join, trips, views
from tests.support.streams import as_messages, checked_report, live

START = 1_700_000_000_000
CLICKS = {"wait": "2m", "event_label": "1", "default_label": "0"}


def messages_of(events, first_offset=0):
    messages = as_messages([event.value for event in events])
    times = np.array([event.time_ms for event in events], np.int64)
    return replace(messages, offsets=messages.offsets + first_offset, timestamps_ms=times)


class Joined:
    """One partition of rows, and labels that are fed by hand."""

    def __init__(self, label_partitions=1, **options):
        self.settings = Settings(target="y", labels="labels", key="id", **options)
        self.joiner = Joiner(Reading(self.settings, self.settings, shares_topic=False))
        starts = dict.fromkeys(range(label_partitions), 0)
        self.table = self.joiner.table = LabelTable(self.settings.wait_ms, starts, floor_ms=0)
        self.partition = Partition(Checkpoint.new(self.settings), Decoder(), joiner=self.joiner)
        self._rows = 0

    def labels(self, events, partition=0):
        first = self.table.logs[partition].next_offset
        messages = messages_of(events, first)
        found = self.joiner.reading.labels(Decoder().decode(messages), messages, EVER)
        self.table.add(partition, messages, found, first + len(events), EVER)
        return self.rows([])

    def declare(self, time_ms=EVER, decisions=None):
        for number, log in self.table.logs.items():
            own = decisions or self.partition.state.join.decisions
            own.declare(number, log.next_offset, time_ms, replaces_last=False)
        return self.rows([])

    def rows(self, events):
        if events:
            self.partition.unread.append(decoded(messages_of(events, self._rows), Decoder()))
        self._rows += len(events)
        advance([self.partition], first_proposal([self.partition]))
        return self

    def report(self):
        return checked_report(Published([self.partition.state]))


def events_with(value):
    times = st.integers(1, 60).map(lambda seconds: START + 1000 * seconds)
    keys = st.integers(0, 8).flatmap(lambda key: st.sampled_from([key, str(key), float(key)]))
    return st.lists(st.tuples(times, keys, value), max_size=25)


@given(
    events_with(st.just(0)),
    events_with(st.integers(0, 2)),
    st.sampled_from([None, -1.0]),
    st.data(),
)
def test_any_delays_disorder_and_duplicates_give_the_batch_join(rows, labels, default, data):
    rows = [Event(time, {"id": key, "x": 1}) for time, key, _ in rows or [(START, 0, 0)]]
    logs = [[], [], []]
    for y, (time, key, partition) in enumerate(labels):
        logs[partition].append(Event(time, {"id": key, "y": float(y)}))
    join, state = Joined(3, wait="10s", default_label=default and str(default)), JoinState()
    for partition in data.draw(st.permutations(range(3))):
        join.labels(logs[partition], partition)
    join.declare(decisions=state.decisions)
    cut, found = data.draw(st.integers(1, len(rows))), []
    for first, part in ((0, rows[:cut]), (cut, rows[cut:])):
        if part:
            batch, state.outcomes = settled(
                decoded(messages_of(part, first), Decoder()), join.joiner, state
            )
            found += [batch.table.record(row).get("y") for row in range(len(part))]

    def plainly(events):
        return [Event(time, value | {"id": int(value["id"])}) for time, value in events]

    expected = batch_join(plainly(rows), plainly(logs[0] + logs[1] + logs[2]), 10_000, default)
    assert found == [row["y"] for row in expected]


def test_a_key_is_the_same_however_it_is_written():
    def key(value):
        messages = Messages.of([b'{"id": %b}' % value])
        return keys_of(Decoder().decode(messages), messages, "id").item()

    assert key(b"17") == key(b'"17"') == key(b"17.0") == key(b'"1\\u0037"') != key(b'"017"')
    assert key(b"-5") == key(b'"-5"') != key(b"5")
    assert (
        key(b"12345678901234567891")
        == key(b'"12345678901234567891"')
        != key(b"12345678901234567890")
    )
    assert key(b"1.5") == key(b'"1.5"')
    assert key(b'""') == key(b"null") == NO_KEY
    messages = Messages.of([b"{}"] * 3, keys=[b"17", b'"17"', None])
    assert keys_of(Decoder().decode(messages), messages, None).tolist() == [key(b"17")] * 2 + [
        NO_KEY
    ]


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}])
def test_the_model_is_that_of_rows_joined_beforehand_however_they_come(options):
    rows, labels = trips(12_000, START)
    whole = (
        Joined(2, wait="20m", **options)
        .labels(labels[::2])
        .labels(labels[1::2], 1)
        .rows(rows)
        .declare()
    )
    pieces = Joined(2, wait="20m", **options)
    for start in range(0, 12_000, 1400):
        pieces.rows(rows[start : start + 1400]).labels(labels[start + 1 : start + 1400 : 2], 1)
        pieces.labels(labels[start : start + 1400 : 2])
    assert 0 < pieces.report().rows_learned < 11_000
    stored = pieces.declare().partition.state.to_bytes()
    assert stored == whole.partition.state.to_bytes() == Checkpoint.from_bytes(stored).to_bytes()
    assert whole.report().theta == live(batch_join(rows, labels, 20 * MINUTE), **options).theta


@pytest.mark.parametrize(("make", "options"), [(trips, {"wait": "90m"}), (views, CLICKS)])
def test_delay_biases_no_moment(make, options):
    (rows, labels), join = make(60_000, START, step_ms=500), Joined(**options)
    everything = batch_join(rows, labels, join.settings.wait_ms, 0, 1)
    for end in range(20_000, 60_001, 10_000):
        now_ms = rows[end - 1].time_ms
        join.labels(
            [own for own in labels[join.table.logs[0].next_offset :] if own.time_ms <= now_ms]
        )
        join.rows(rows[join._rows : end]).declare(now_ms)
        model = Model.of(join.partition.state.clone())
        truth = np.mean([row["y"] for row in everything[:end]])
        assert model.predict_many(everything[:end]).mean() == approx(truth, rel=0.02)


def test_a_declared_end_holds_for_a_label_that_comes_after_it():
    rows = [Event(START + i, {"id": i, "x": i % 3}) for i in range(4)]
    join = Joined(**CLICKS).labels([Event(START + 5, {"id": 0})]).declare(START + 2 * MINUTE + 2)
    join.labels([Event(START + 6, {"id": 1}), Event(START + 6, {"id": 2})]).declare().rows(rows)
    assert [target for target, _, _ in join.partition.state.features.held.targets] == [1, 0, 1, 0]


def test_labels_stamped_far_ahead_end_no_wait():
    rows, labels = views(40_000, START)
    odd = [Event(START + 10**10, {"id": -1})] * 100
    join = Joined(**CLICKS).labels(odd + labels[:5000]).rows(rows)
    assert join.partition.awaited_row_ms < labels[5000].time_ms
    assert join.labels(labels[5000:]).declare().report().join.rows_matched == len(labels)


def test_each_odd_row_has_its_outcome():
    rows, labels = trips(1500, START)
    rows[10], rows[20] = Event(rows[10].time_ms, {"km": 1.0}), Event(rows[20].time_ms, b"{")
    rows[30], rows[40] = Event(START * 2, rows[30].value), Event(START // 2, rows[40].value)
    rows[51] = rows[50]
    labels = [Event(START, own.value) if own.value["id"] == "t60" else own for own in labels]
    join = Joined(wait="2h").labels(labels).rows(rows).declare()
    told = join.report().join
    assert (told.rows_matched, told.rows_without_key, told.rows_misdated) == (1496, 1, 2)
    assert (told.rows_repeated, told.labels_before_rows, join.report().rows_rejected) == (1, 1, 4)
    reasons = [reason for _, reasons in join.partition.output.rejected for reason in reasons]
    assert [r.split()[-1] for r in reasons[:1] + reasons[2:]] == ['"id"', "future", "it"]
    assert told.delays_s["median"] == approx(60 * np.median([y["y"] for _, y in labels]), rel=0.05)


def test_a_hole_in_the_labels_is_not_learned_as_nobody_clicking():
    rows, labels = views(40_000, START, step_ms=500)
    kept = [own for own in labels if not rows[10_000].time_ms < own.time_ms < rows[30_000].time_ms]
    join = Joined(**CLICKS).labels(kept).rows(rows).declare()
    assert join.report().join.rows_in_holes == approx(20_000, rel=0.02)
    predicted = Model.of(join.partition.state).predict_many([row for _, row in rows]).mean()
    assert predicted == approx(len(labels) / len(rows), rel=0.04)


def test_a_row_is_scored_by_a_model_that_knew_no_later_label():
    """After a flip, callers are served the old slope for a whole delay."""
    x = np.random.default_rng(0).normal(size=(2, 20_000))
    y = np.where(np.arange(20_000) < 15_000, 3, -3) * x[0] + x[1]
    rows = [Event(START + 100 * i, {"id": i, "x": v}) for i, v in enumerate(x[0].tolist())]
    labels = [Event(time + 200_000, {"id": i, "y": y.item(i)}) for i, (time, _) in enumerate(rows)]
    report = Joined(wait="10m").labels(labels).rows(rows).declare().report()
    assert report.changes == 1
    callers = np.sqrt(1 + 36 * 2000 / 10_000)
    assert callers <= report.recent_scores["rmse"] <= 1.2 * callers


def test_words_are_classes_also_while_rows_are_held():
    rows = [Event(START + i, {"id": i, "x": i % 3 + i % 7 / 10}) for i in range(1500)]
    labels = [
        Event(START + i, {"id": i, "y": ["", "late", "lost"][i % 3] or None}) for i in range(1500)
    ]
    join = Joined(wait="1s", default_label="fine").labels(labels).declare()
    for part in (rows[:300], rows[300:]):
        stored = Checkpoint.from_bytes(join.rows(part).partition.state.to_bytes())
        assert checked_report(Published([stored])).labels == ("fine", "late", "lost")


def test_labels_are_dropped_once_no_row_needs_them_and_too_many_are_refused(monkeypatch):
    monkeypatch.setattr(tables, "MOST_LABELS", 100_000)
    labels, join = [Event(START + i, {"id": i, "y": 1}) for i in range(60_000)], Joined(wait="1s")
    join.labels(labels).table.needed_ms = START + 59_000
    assert join.labels(labels).table.count == 2000
    with pytest.raises(StreamsgdError, match="shorter --wait"):
        join.labels(labels[-1:] * 100_000)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"labels": "l"}, "needs --wait"),
        ({"wait": "1h"}, "belongs to --labels"),
        ({"labels": "l", "wait": "30"}, "such as 45s"),
        ({"labels": "l", "wait": "0s"}, "such as 45s"),
        ({"labels": "l", "wait": "1h", "event_label": "1"}, "--default-label"),
        ({"labels": "l", "wait": "1h", "key": "y"}, "can't be the --key"),
        ({"labels": "l", "wait": "1h", "label_if": "click"}, "FIELD=VALUE"),
    ],
)
def test_options_that_make_no_join_are_named(options, named):
    with pytest.raises(UsageError, match=named):
        validated(Settings, options | {"target": "y"})


def test_a_wait_is_the_same_however_it_is_spelled():
    waits = {Settings(target="y", labels="l", wait=text).wait for text in ("90m", "1.5H", "1h 30m")}
    assert waits == {"1h30m"}


def test_labels_that_fill_a_hole_too_late_leave_it_a_hole_when_its_rows_are_learned_again():
    rows, labels = views(6000, START, step_ms=500)
    missed = [own for own in labels if rows[2000].time_ms < own.time_ms < rows[4000].time_ms]
    first = Joined(**CLICKS).labels(labels[: labels.index(missed[0])])
    first.labels(labels[labels.index(missed[-1]) + 1 :]).declare().rows(rows)
    again = Joined(**CLICKS)
    again.table = again.joiner.table = first.labels(missed).table
    again.partition.state.keep_decisions(first.partition.state)
    assert again.rows(rows).report().join.rows_in_holes == first.report().join.rows_in_holes > 1500
    assert again.report().theta == first.report().theta


def test_labels_that_are_only_rare_are_no_hole():
    rows, _ = views(10_000, START, step_ms=10_000)
    labels = [Event(time_ms + 5000, {"id": row["id"]}) for time_ms, row in rows[250::500]]
    join = Joined(**CLICKS).labels(labels).rows(rows).declare().report().join
    assert join.rows_matched == approx(20, abs=1) and join.rows_in_holes < 60


def test_a_database_row_is_joined_as_it_was_written_and_not_at_each_update():
    rows, labels = trips(50, START)
    written = [Event(t, {"op": "c", "before": None, "after": row}) for t, row in rows]
    updated = [Event(t + 9000, {"op": "u", "before": row, "after": row}) for t, row in rows]
    told = [Event(t, {"op": "c", "before": None, "after": label}) for t, label in labels]
    report = Joined(wait="2h").labels(told).rows(written + updated).declare().report()
    assert (report.rows_learned, report.rows_skipped) == (50, 50)
