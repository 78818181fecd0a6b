"""A short chaos run, and proof that its checker finds what it is meant to."""

import copy
import itertools
import json
import random

import pytest

from streamsgd.store.topics import Topics
from tests.chaos.checker import Evidence, violations
from tests.chaos.faults import OF_A_GROUP, SHARES, kinds_of
from tests.chaos.feed import fate_of
from tests.chaos.replay import chaos_of_a_replay
from tests.chaos.run import chaos
from tests.support.clients import produce
from tests.support.learners import learn_until_idle


@pytest.mark.kafka
@pytest.mark.slow
def test_every_kind_of_fault_leaves_the_same_bits(tmp_path):
    result = chaos(faults=15, seed=1, logs=tmp_path)
    assert not result.violations, f"seed 1: {result}"
    assert result.faults.keys() == SHARES.keys()
    assert result.messages["rejected"] > 0


@pytest.mark.kafka
@pytest.mark.slow
def test_a_replay_sends_each_row_once_through_every_kind_of_fault(tmp_path):
    result = chaos_of_a_replay(faults=9, seed=1, logs=tmp_path)
    assert not result.violations, f"seed 1: {result}"
    assert result.faults.keys() == SHARES.keys() - set(OF_A_GROUP)
    assert result.messages["epoch-end"] > 0


def test_the_seed_decides_the_faults():
    first, again, other = (list(itertools.islice(kinds_of(seed), 50)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.fixture(scope="module")
def clean_run(connection):
    topics, draw = Topics(connection, "checked"), random.Random(0)
    rows = ({"x": draw.random(), "y": draw.random()} for _ in range(1800))
    values = [b"[1, 2]" if i % 100 == 7 else json.dumps(row).encode() for i, row in enumerate(rows)]
    for part in (values[:1200], values[1200:1500], values[1500:]):
        produce(connection.bootstrap_servers, topics.input, part)
        learn_until_idle(topics)
    return {0: dict(enumerate(map(fate_of, values)))}, Evidence.of(topics)


def _count_a_row_twice(found: Evidence) -> None:
    found.checkpoints[0].position.rows_learned += 1


def _change_the_last_bit(found: Evidence) -> None:
    found.checkpoints[0].model.scores.sums[...] *= 1 + 2**-52


PLANTED = {
    "there is no checkpoint": lambda found: found.checkpoints.clear(),
    "rows were learned": _count_a_row_twice,
    "checkpoint differs": _change_the_last_bit,
    "a gap": lambda found: found.progress.pop(-2),
    "a repeat": lambda found: found.progress.append(found.progress[-1]),
    "progress ends at": lambda found: found.progress.pop(),
    "costs in progress differ": lambda found: found.progress[-1].costs.append(1.0),
    "missing from the rejected": lambda found: found.rejections.pop(),
    "once too often": lambda found: found.rejections.append(found.rejections[0]),
}


def test_the_checker_passes_a_clean_run(clean_run):
    fates, evidence = clean_run
    assert violations(fates, evidence, evidence) == []


@pytest.mark.parametrize("complaint", PLANTED)
def test_the_checker_finds_a_planted_fault(clean_run, complaint):
    fates, evidence = clean_run
    found = copy.deepcopy(evidence)
    PLANTED[complaint](found)
    assert any(complaint in violation for violation in violations(fates, found, evidence))
