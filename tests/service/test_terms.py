"""Terms on a real broker: each choice is a command."""

import pytest

from streamsgd.engine.version import Version
from streamsgd.store.rollback import roll_back
from streamsgd_producer.dataset import Schedule
from tests.learning.test_choosing import bent
from tests.support.learners import (
    checkpoints_of,
    learn_until_idle,
    learning,
    replay,
    report,
    send,
)
from tests.support.streams import Topic, fit


def learned(topics, frame, partitions=1):
    send(topics, frame.to_dicts(), partitions)
    learn_until_idle(topics, terms="auto")
    return report(topics)


@pytest.mark.slow
def test_each_doubling_is_a_new_plan_and_a_rollback_changes_no_bit(topics):
    frame = bent(1200)
    early = learned(topics, frame[:600], 3)
    late = learned(topics, frame[600:], 3)
    assert (early.model_version, late.model_version) == ("g0-200.200.200", "g1-400.400.400")
    assert late.theta == Topic(partitions=3, terms="auto").send(frame).report().theta

    roll_back(topics, Version.parse(early.model_version), skip=True)
    learn_until_idle(topics, terms="auto")
    assert (report(topics).theta, report(topics).terms) == (early.theta, early.terms)
    assert checkpoints_of(topics)[0].features.plan.sampled == 500


@pytest.mark.slow
def test_a_replay_ends_as_fit_does(topics):
    frame = bent(3000)
    with learning(topics, terms="auto"):
        replay(topics, frame, Schedule(partitions=2))
    assert report(topics).verdict == "converged"
    assert report(topics).theta == fit(frame, terms="auto", partitions=2).theta
