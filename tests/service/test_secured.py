"""Learning on a cluster with TLS, logins and ACLs."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import zstandard

from streamsgd.kafka.errors import Denied
from streamsgd.store.topics import Topics
from tests.support.clients import consume, produce
from tests.support.joins import MINUTE, ago, trips
from tests.support.learners import learn_until_idle, report, rows
from tests.support.secure_broker import PASSWORD


def test_k15_a_read_only_input_is_learned_into_topics_that_exist(secure_broker, topic):
    user, name = secure_broker.new_user(), f"team-{topic}"
    topics = Topics(secure_broker.connection("mTLS", user), topic, name)
    produce(secure_broker.bootstrap_servers, topic, rows(1500))
    secure_broker.grant(user, "Read", "topic", topic)
    secure_broker.grant(user, "Read,Write", "topic", name, prefixed=True)
    secure_broker.grant(user, "Read", "group", name)
    secure_broker.grant(user, "Write", "transactional id", name, prefixed=True)
    with pytest.raises(Denied, match=rf"{name}\.state.*cleanup\.policy=compact"):
        learn_until_idle(topics)
    for spec in topics.learner_specs():
        secure_broker.create_topic(spec.name, configs=dict(spec.configs))
    learn_until_idle(topics)
    assert report(topics).rows_learned == 1500
    with pytest.raises(Denied):
        learn_until_idle(replace(topics, name=None))


def test_labels_need_only_to_be_read(secure_broker, topic):
    user, labels = secure_broker.new_user(), f"labels-{topic}"
    topics = Topics(secure_broker.connection("mTLS", user), topic)
    for name, events in zip((topic, labels), trips(200, ago(600 * MINUTE)), strict=True):
        times, values = zip(*events, strict=True)
        produce(secure_broker.bootstrap_servers, name, values, timestamps_ms=times)
    secure_broker.grant(user, "Read", "topic", topic)
    secure_broker.grant(user, "Read,Write,Create", "topic", topics.prefix, prefixed=True)
    secure_broker.grant(user, "Read", "group", topics.prefix)
    secure_broker.grant(user, "Write", "transactional id", topics.prefix, prefixed=True)
    with pytest.raises(Denied, match=labels):
        learn_until_idle(topics, labels=labels, key="id", wait="3h")
    secure_broker.grant(user, "Read", "topic", labels)
    learn_until_idle(topics, labels=labels, key="id", wait="3h")
    assert report(topics).rows_learned == 200


def test_no_secret_shows_in_logs_reports_or_topics(secure_broker, topic):
    servers, config = secure_broker.bootstrap_servers, secure_broker.properties_file()
    produce(servers, topic, [*rows(1500), b"bad"])

    def output_of(*arguments: str) -> tuple[str, str]:
        line = [sys.executable, "-m", "streamsgd", *arguments, "--topic", topic]
        done = subprocess.run([*line, "--kafka-config", config], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr

    texts = [*output_of("learn", "--target", "y", "--until-idle"), *output_of("show", "--json")]
    assert json.loads(texts[2])["rows_learned"] == 1500
    topics = Topics(secure_broker.connection(), topic)
    for spec in topics.learner_specs():
        for message in consume(servers, spec.name):
            is_packed = b"/" in (message.key() or b"")
            texts.append((zstandard.decompress if is_packed else bytes)(message.value()).decode())
    assert not any(PASSWORD in text for text in [*texts, repr(topics)])
