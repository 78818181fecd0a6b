"""What operators see of a join, and the demo of one."""

import threading

import httpx
import pytest

from streamsgd.cli.display import deliver
from streamsgd.cli.options import OutputOptions
from streamsgd.cli.watching import Watching
from streamsgd.engine.progress import Curves
from streamsgd.kafka.cluster import Cluster
from streamsgd.services.live_demo import Pace, live_demo
from streamsgd.store.following import latest_model
from streamsgd.store.topics import Topics
from streamsgd.web.learner_port import learner_port
from tests.support.clients import create_topic, eventually
from tests.support.joins import MINUTE, ago, send_events, trips
from tests.support.learners import learn_until_idle
from tests.web.processes import PATIENCE_S, samples, served


def waiting(topics, minutes_ago):
    """A learner whose 200 rows have had no label."""
    labels = f"{topics.input}-labels"
    send_events(topics, topics.input, trips(200, ago(minutes_ago * MINUTE))[0])
    create_topic(topics.connection.bootstrap_servers, labels)
    return learn_until_idle(topics, labels=labels, key="id", wait="2h")


@pytest.mark.parametrize(("minutes_ago", "is_silent"), [(60, False), (180, True)])
def test_waiting_rows_are_shown_and_are_no_lag(
    connection, topic, minutes_ago, is_silent, capsys, caplog
):
    topics = Topics(connection, topic)
    status = waiting(topics, minutes_ago)
    with learner_port(status, "127.0.0.1", 0) as url:
        found = samples(httpx.get(f"{url}/metrics", trust_env=False).text)
    names = "rows_waiting", "lag_offsets", "labels_silent"
    assert [found[f"streamsgd_{name}", "0"] for name in names] == [200, 0, is_silent]
    model = latest_model(topics)
    deliver(model, None, OutputOptions())
    shown = capsys.readouterr().out
    assert "200 rows wait for their labels" in shown and "intercept" not in shown
    Watching().show(model, Curves())
    assert shown.startswith("THE LABELS") == ("No label has come" in caplog.text) == is_silent


def test_rows_past_their_wait_are_lag(connection, topic, monkeypatch):
    topics = Topics(connection, topic)
    waiting(topics, minutes_ago=60)
    monkeypatch.setattr("streamsgd.web.joins.now_ms", lambda: ago(-420 * MINUTE))
    with served(topics) as (feed, _):
        assert eventually(lambda: feed.lag) == {0: 150}  # six hours of the eight


@pytest.mark.slow
def test_the_live_demo_learns_from_late_labels_and_leaves_no_topic(connection, topic):
    topics, pace = Topics(connection, topic), Pace(minute_s=0.01, orders_a_tick=40)
    with live_demo(topics, pace, threading.Event()), served(topics) as (feed, _):
        report = eventually(lambda: feed.served, PATIENCE_S).report
    assert report["join"]["rows_matched"] and report["rows_waiting"]
    with Cluster(connection) as cluster:
        names = topic, report["join"]["topic"], topics.state
        eventually(lambda: not any(map(cluster.describe, names)))
