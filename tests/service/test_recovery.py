"""Whatever befalls a learner, the model is the one that an unbroken run makes."""

import itertools
import signal
from dataclasses import replace

import pytest

from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.writer import Writer
from tests.support.clients import committed_offset, eventually
from tests.support.learners import (
    await_caught_up,
    bits_of,
    finished,
    learn_until_idle,
    learning,
    progress_of,
    rejections_of,
    report,
    rows,
    send,
    started,
    unbroken_bits,
)


def assert_progress_is_seamless(topics, end):
    records = progress_of(topics)
    assert [r.from_offset for r in records] == [0, *(r.next_offset for r in records[:-1])]
    assert records[-1].next_offset == end


@pytest.mark.parametrize("optimizer", ["second-order", "sgd", "adaptive"])
def test_k1_a_restart_at_any_row_gives_the_same_bits(topics, optimizer):
    data = rows(2000)
    for part in (data[:437], data[437:1437], data[1437:]):  # before the plan, and after it
        send(topics, part)
        learn_until_idle(topics, optimizer=optimizer)
    assert bits_of(topics) == unbroken_bits(topics, optimizer=optimizer)
    assert_progress_is_seamless(topics, 2000)


def test_k1_a_learner_killed_half_way_gives_the_same_bits(topics):
    data = [b"bad" if i % 500 == 3 else row for i, row in enumerate(rows(6000))]
    send(topics, data[:1437])
    # What it learns after its first checkpoint is never committed.
    with started(topics, "learn", "--target", "y") as learner:
        await_caught_up(topics)
        learner.terminate()
        learner.wait()
    with started(topics, "learn", "--target", "y", "--checkpoint-interval", 30) as learner:
        assert "from offset 1437" in learner.stderr.readline()
        send(topics, data[1437:])
        learner.kill()
        learner.wait()
    assert report(topics).model_version == "g0-1437"
    learn_until_idle(topics)
    assert bits_of(topics) == unbroken_bits(topics)
    assert [r.offset for r in rejections_of(topics)] == list(range(3, 6000, 500))
    assert_progress_is_seamless(topics, 6000)


def test_k2_fetch_sizes_and_checkpoint_timing_change_nothing(topics):
    data = rows(1300)
    send(topics, data[:990])
    with learning(topics, checkpoint_interval_s=0, epoch_size=100):
        for start, end in [(990, 999), (999, 1000), (1000, 1001), (1001, 1002), (1002, 1300)]:
            send(topics, data[start:end])
            await_caught_up(topics)
            report(topics)
    assert bits_of(topics) == unbroken_bits(topics, checkpoint_interval_s=30, epoch_size=100)


def test_stopping_commits_what_was_not_yet_due(topics):
    send(topics, rows(1500))
    with learning(topics, checkpoint_interval_s=30) as status:
        eventually(lambda: status.owners and status.owners[0].is_caught_up)
        assert status.commits == 0
    assert report(topics).rows_learned == 1500
    servers = topics.connection.bootstrap_servers
    assert committed_offset(servers, topics.prefix, topics.input) == 1500


def test_sigterm_exits_with_status_0(topics):
    send(topics, rows(1500))
    with started(topics, "learn", "--target", "y") as learner:
        await_caught_up(topics)
        learner.terminate()
        assert learner.wait(30) == 0
        assert "Traceback" not in learner.stderr.read()


def test_k3_a_paused_learner_is_fenced_and_repeats_nothing(topics, tmp_path):
    data, config = rows(4000), tmp_path / "kafka.properties"
    config.write_text("session.timeout.ms=1500")
    send(topics, data[:2000])
    with started(topics, "learn", "--target", "y", "--kafka-config", config) as paused:
        await_caught_up(topics)
        paused.send_signal(signal.SIGSTOP)
        send(topics, data[2000:3000])
        with learning(topics):
            await_caught_up(topics)
            paused.send_signal(signal.SIGCONT)
            send(topics, data[3000:])
            await_caught_up(topics)
        paused.terminate()
        assert paused.wait(30) == 0
    assert bits_of(topics) == unbroken_bits(topics)
    assert_progress_is_seamless(topics, 4000)


def test_k3_an_owner_that_a_zombie_fences_reloads_and_goes_on(topics):
    send(topics, rows(1500))
    with learning(topics) as status:
        await_caught_up(topics)
        Writer(topics.connection, topics.transactional_id(0)).close()
        send(topics, rows(500, seed=1))
        await_caught_up(topics)
    assert status.outages >= 1
    assert bits_of(topics) == unbroken_bits(topics)
    assert_progress_is_seamless(topics, 2000)


def test_a_replaced_broker_cannot_hide_the_last_checkpoint(topics, monkeypatch):
    send(topics, rows(1200))
    learn_until_idle(topics)
    with Cluster(topics.connection) as cluster:
        earlier, ask = cluster.bounds(topics.state, [0]), Cluster.bounds
    send(topics, rows(300, seed=1))
    learn_until_idle(topics)
    send(topics, rows(300, seed=2))

    def mostly_stale(cluster, topic, partitions):
        is_stale = topic == topics.state and next(staleness)
        return earlier if is_stale else ask(cluster, topic, partitions)

    staleness = itertools.cycle([True, True, False])
    monkeypatch.setattr(Cluster, "bounds", mostly_stale)
    learn_until_idle(topics)
    assert_progress_is_seamless(topics, 1800)


@pytest.mark.parametrize("count", [200, 1200], ids=["provisional", "planned"])
def test_k4_other_settings_are_refused_by_name(topics, count):
    send(topics, rows(count))
    learn_until_idle(topics, loss="squared")
    before = bits_of(topics)
    for name, value in {"loss": "huber", "target": "x", "features": ("x",)}.items():
        with pytest.raises(StreamsgdError, match=f"begun with --{name}"):
            learn_until_idle(topics, **{"loss": "squared", name: value})
    assert bits_of(topics) == before


def test_two_models_learn_one_topic_under_their_own_names(topics):
    send(topics, rows(1500))
    forward, backward = (replace(topics, name=f"{topics.input}-{n}") for n in ("y", "x"))
    with learning(forward), learning(backward, target="x"):
        await_caught_up(forward)
        await_caught_up(backward)
    assert report(forward).coefficients == {"x": pytest.approx(2, abs=0.1)}
    assert report(backward).coefficients == {"y": pytest.approx(0.4, abs=0.05)}


def test_a_learner_waits_for_its_topic(topics, caplog):
    with learning(topics):
        eventually(lambda: "Waiting for it" in caplog.text)
        send(topics, rows(50))
        await_caught_up(topics)
    assert report(topics).rows_learned == 50


def test_an_unreachable_broker_gives_one_line(topics, unserved_address):
    nowhere = replace(topics.connection, bootstrap_servers=unserved_address)
    result = finished(replace(topics, connection=nowhere), "learn", "--target", "y")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert f"Cannot reach Kafka at {unserved_address}" in line
