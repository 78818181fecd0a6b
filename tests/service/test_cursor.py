"""The position of a replay, or of topic scoring."""

import json
import threading

import polars as pl
import pytest

from streamsgd.errors import StreamsgdError
from streamsgd.kafka.cluster import Cluster
from streamsgd.kafka.errors import Fenced
from streamsgd.model.export import Export
from streamsgd.model.predictor import Predictor
from streamsgd.services.scorer import Scorer, ScorerJob
from streamsgd.store.cursor import Cursor, CursorPosition
from streamsgd_producer.dataset import Schedule
from tests.service.make_fixtures import FIXTURES
from tests.support.clients import consume, create_topic, produce
from tests.support.learners import replay, send

# As the release with format 1 wrote them, but for the topic's id.
RELEASED_REPLAY = (
    b'{"sender":"0069eeb7c0734b83a9c6082d7620b7b9","topic_id":"%s","schedule":{"epochs":2,'
    b'"max_epochs":null,"seed":0,"shuffle":"once","partitions":null},"epoch":{"run_id":'
    b'"11550d3b7353490092acd9cd1b78f368","content_hash":'
    b'"9914023fc8cd5506ac7182ad68541653b7e9ef2c089852b2c96b1b780bc5c86d","epoch":1,"partitions":1},'
    b'"epochs_sent":1,"next_row":null,"is_finished":false}'
)
RELEASED_SCORER = (
    b'{"sender":"77bc599f8fe04d76946c8053b96c9d5d","topic_id":"%s","next_offsets":{"0":3,"1":3},'
    b'"rows_scored":5,"rows_rejected":1}'
)
ROW = {"x": 1, "zone": "a"}


def restore(topics, topic: str, position: bytes) -> None:
    with Cluster(topics.connection) as cluster:
        topic_id = cluster.describe(topics.input).topic_id.encode()
    produce(topics.connection.bootstrap_servers, topic, [position % topic_id], keys=[b"position"])


def score(topics):
    model = Predictor(Export.load(FIXTURES / "format-1/export.json"))
    job = ScorerJob(topics, f"{topics.input}.out", model, until_idle=True)
    position = Scorer(job).run(threading.Event())
    return position, consume(topics.connection.bootstrap_servers, job.destination)


def test_a_released_replay_is_resumed(topics, bootstrap_servers):
    create_topic(bootstrap_servers, topics.input)
    restore(topics, topics.replay, RELEASED_REPLAY)
    replay(topics, pl.DataFrame({"x": [1, 2, 3], "y": [2, 4, 6]}), Schedule(epochs=2))
    start, *rows, end = (json.loads(m.value()) for m in consume(bootstrap_servers, topics.input))
    assert (start["run_id"], len(rows), end["epoch"]) == ("11550d3b7353490092acd9cd1b78f368", 3, 2)


def test_released_scoring_is_resumed(topics):
    send(topics, [ROW] * 8, partitions=2)
    restore(topics, f"{topics.input}.out.from.{topics.input}.position", RELEASED_SCORER)
    position, answers = score(topics)
    assert [json.loads(answer.value())["offset"] for answer in answers] == [3, 3]
    assert (position.rows_scored, position.rows_rejected) == (7, 1)


def test_each_answer_has_the_key_of_its_message(topics):
    keys = [None, b"refused", b"deleted", b"k", b"", b"long" * 240_000, None]
    send(topics, [ROW, b"{", None, ROW, ROW, ROW, ROW], keys=keys)
    position, answers = score(topics)
    found = {json.loads(answer.value())["offset"]: answer.key() for answer in answers}
    assert (found, position.rows_rejected) == ({0: None, 3: b"k", 4: b"", 6: None}, 2)


def test_the_later_of_two_takes_over_from_what_was_committed(connection, topic):
    create_topic(connection.bootstrap_servers, topic)
    first, second = (Cursor(connection, topic, CursorPosition, "taken over") for _ in range(2))
    with Cluster(connection) as cluster:
        with first.claimed(cluster) as last:
            assert last is None
            first.commit(CursorPosition(topic_id="committed"))
            with pytest.raises(Fenced), first.transaction(CursorPosition(topic_id="fenced")):  # noqa: SIM117
                with second.claimed(cluster) as last:
                    second.commit(last)
        with pytest.raises(StreamsgdError, match="taken over"), first.claimed(cluster):
            pass
        with second.claimed(cluster) as last:
            assert last.topic_id == "committed"
