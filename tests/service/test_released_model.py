"""A model that the release with format 1 left on a broker is taken over by today's learner.

The fixture holds that broker's topics, with the checkpoints unpacked, and what the release
reported. On two partitions it learned 2,400 messages and 400 poisoned ones, was rolled back past
those, and learned 600 and 200 more.
"""

import hashlib
import json

import pytest
import zstandard
from confluent_kafka import Producer

from streamsgd.engine.version import Version
from streamsgd.kafka.cluster import Cluster
from streamsgd.store.rollback import roll_back
from tests.service.make_fixtures import FIXTURES, examples
from tests.service.test_stored_format import holds
from tests.support.clients import TIMEOUT_S, client_properties, consume, create_topic
from tests.support.learners import finished, learn_until_idle, rejections_of, report, send

RELEASED = json.loads(zstandard.decompress((FIXTURES / "format-1/topics.json.zst").read_bytes()))
CLEAN, POISONED, EARLIER, LAST = "g0-1200.1200", "g0-1400.1400", "g1-1700.1700", "g1-1800.1800"
LEARNED = "theta", "standard_errors", "rows_learned", "rolling_cost", "scores", "changes"


@pytest.fixture(autouse=True)
def restored(topics):
    """The input keeps its offsets and timestamps. The others' offsets are stored nowhere."""
    servers = topics.connection.bootstrap_servers
    create_topic(servers, topics.input, 2, {"retention.ms": "-1"})
    with Cluster(topics.connection) as cluster:
        topics.create(cluster)
        ids = {
            "cluster_id": cluster.cluster_id,
            "topic_id": cluster.describe(topics.input).topic_id,
        }
    producer = Producer(client_properties(servers) | {"enable.idempotence": True})
    for suffix, records in RELEASED["topics"].items():
        topic = topics.input + suffix
        for partition, _, time_ms, key, text in records:
            value = text.encode()
            if topic in (topics.state, topics.history) and "/" in key:
                for name, old in RELEASED["origin"].items():
                    value = value.replace(old.encode(), ids[name].encode())
                value = body = zstandard.compress(value)
            elif topic in (topics.state, topics.history):
                value = json.dumps(json.loads(text) | {"sha256": hashlib.sha256(body).hexdigest()})
            producer.produce(topic, value, key, partition, timestamp=0 if suffix else time_ms)
    assert producer.flush(TIMEOUT_S) == 0
    found = [[m.partition(), m.offset(), m.timestamp()[1]] for m in consume(servers, topics.input)]
    assert found == [record[:3] for record in RELEASED["topics"][""]]


def differences(topics, told: dict, names=None) -> list[str]:
    found = report(topics).model_dump(mode="json")
    return [name for name in names or told if not holds(found[name], told[name])]


def listed(topics) -> list[dict]:
    return json.loads(finished(topics, "history", "--json").stdout)


def test_it_opens_whole_and_learns_on_behind_its_history(topics):
    told = RELEASED["reports"][LAST]
    assert differences(topics, told) == []
    learn_until_idle(topics)
    assert differences(topics, told) == []
    assert holds(listed(topics), RELEASED["history"])

    send(topics, examples(2000, seed=9), partitions=2)
    learn_until_idle(topics)
    model = report(topics)
    assert (model.model_version, model.rows_learned) == (
        "g1-2800.2800",
        told["rows_learned"] + 2000,
    )
    assert model.coefficients["x"] == pytest.approx(2, abs=0.05)
    assert [rejection.offset for rejection in rejections_of(topics)] == [1199]
    versions = listed(topics)
    assert holds(versions[: len(RELEASED["history"])], RELEASED["history"])
    assert versions[-1]["model_version"] == model.model_version


@pytest.mark.parametrize("version", [CLEAN, POISONED, EARLIER])
def test_a_rollback_that_skips_gives_what_the_release_reported_of_that_version(topics, version):
    send(topics, examples(200, seed=9), partitions=2)
    learn_until_idle(topics)
    roll_back(topics, Version.parse(version), skip=True)
    learn_until_idle(topics)
    assert report(topics).model_version == "g2-1900.1900"
    assert differences(topics, RELEASED["reports"][version], LEARNED) == []


def test_a_rollback_that_relearns_arrives_at_what_the_release_had_learned(topics):
    roll_back(topics, Version.parse(EARLIER), skip=False)
    learn_until_idle(topics)
    assert report(topics).model_version == "g2-1800.1800"
    names = [name for name in LEARNED if name != "scores"]  # the release scored each row sooner
    assert differences(topics, RELEASED["reports"][LAST], names) == []
