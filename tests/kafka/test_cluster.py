import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Bounds, Cluster, TopicSpec
from streamsgd.kafka.errors import Unavailable
from tests.support.clients import delete_records, eventually, produce
from tests.support.reading import numbered

COMPACT = {"cleanup.policy": "compact"}


@pytest.fixture
def cluster(connection):
    with Cluster(connection) as cluster:
        yield cluster


def test_looking_for_a_topic_does_not_create_it(cluster, topic):
    assert cluster.describe(topic) is None
    cluster.ensure([TopicSpec(f"{topic}.later")])
    assert cluster.describe(topic) is None


def test_missing_topics_are_created_and_existing_ones_left_alone(cluster, topic):
    cluster.ensure([TopicSpec(topic, 3)])
    cluster.ensure([TopicSpec(topic, 5, COMPACT), TopicSpec(f"{topic}.state", 2, COMPACT)])
    assert (cluster.describe(topic).partitions, cluster.setting(topic, "cleanup.policy")) == (
        3,
        "delete",
    )
    assert cluster.setting(f"{topic}.state", "cleanup.policy") == "compact"


def test_several_may_create_the_same_topic_at_once(cluster, topic):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cluster.ensure, [[TopicSpec(topic, 2)]] * 4))
    assert cluster.describe(topic).partitions == 2


def test_refused_segment_settings_are_dropped_but_required_ones_are_not(cluster, topic):
    too_small = {"segment.bytes": "1"}
    cluster.ensure([TopicSpec(topic, configs=COMPACT, optional_configs=too_small)])
    assert cluster.setting(topic, "cleanup.policy") == "compact"
    with pytest.raises(StreamsgdError, match=r"refused to create topic .*segment\.bytes"):
        cluster.ensure([TopicSpec(f"{topic}.strict", configs=too_small)])


def test_an_illegal_name_is_an_error_and_not_an_outage(cluster):
    for attempt in (cluster.describe, lambda name: cluster.ensure([TopicSpec(name)])):
        with pytest.raises(StreamsgdError, match="no spaces") as refusal:
            attempt("no spaces")
        assert not isinstance(refusal.value, Unavailable)


def test_a_topic_that_is_created_again_has_another_id(cluster, topic):
    cluster.ensure([TopicSpec(topic)])
    first = cluster.describe(topic)
    cluster.delete([topic, f"{topic}.absent"])
    eventually(lambda: cluster.describe(topic) is None)
    cluster.ensure([TopicSpec(topic)])
    assert cluster.describe(topic).topic_id != first.topic_id


def test_bounds_show_deleted_messages_and_an_open_transaction(bootstrap_servers, cluster, topic):
    produce(bootstrap_servers, topic, numbered(5), partitions=2, partition=0)
    produce(bootstrap_servers, topic, numbered(3), transaction="open")
    delete_records(bootstrap_servers, topic, below=2)
    assert cluster.bounds(topic, range(2)) == {0: Bounds(2, 5, 8), 1: Bounds(0, 0, 0)}


def test_closing_at_once_leaves_no_thread_behind(connection):
    before = set(threading.enumerate())
    for _ in range(30):
        Cluster(connection).close()
    assert set(threading.enumerate()) <= before
