"""A plan that the data disproves is replaced by a command, and the log is learned again."""

import logging
from dataclasses import replace

import pytest
from pytest import approx

from streamsgd.engine.version import Version
from streamsgd.errors import StreamsgdError
from streamsgd.store.following import Follower
from streamsgd.store.rollback import roll_back
from tests.learning.test_revisions import DIGITS, LETTERS, counts, noted, stores
from tests.support.clients import delete_records
from tests.support.learners import (
    await_caught_up,
    bits_of,
    learn_until_idle,
    learning_together,
    rejections_of,
    report,
    rows,
    send,
    unbroken_bits,
)
from tests.support.streams import live


def learned(topics, *parts, partitions=1):
    for part in parts:
        send(topics, part, partitions)
    learn_until_idle(topics)
    return report(topics)


def test_a_disproved_loss_is_replaced_and_nothing_is_reported_twice(topics, caplog):
    caplog.set_level(logging.INFO, "streamsgd")
    sent = counts(5000, 1, capped=3000)
    sent[100] = sent[2000] = sent[4900] = b"bad"
    assert learned(topics, sent[:3000]).loss == "logistic"
    model = learned(topics, sent[3000:])
    assert (model.model_version, model.theta) == ("g1-5000", live(sent, loss="squared").theta)
    assert (model.rows_learned, model.rows_rejected) == (4997, 3)
    assert [rejection.offset for rejection in rejections_of(topics)] == [100, 2000, 4900]
    assert 'generation 1: "y" is a number' in caplog.text
    assert noted(model, "new plan")
    assert bits_of(topics) == unbroken_bits(topics)
    learn_until_idle(topics, loss="squared")
    with pytest.raises(StreamsgdError, match="--loss"):
        learn_until_idle(topics, loss="logistic")


@pytest.mark.slow
def test_several_learners_come_to_one_plan_and_readers_never_see_a_mixture(topics):
    send(topics, stores(6000, DIGITS), 4)
    with learning_together(topics, 2, 4), Follower(topics) as follower:
        await_caught_up(topics)
        send(topics, stores(1000, LETTERS, seed=1), 1)
        count = 6000
        while count < 7000:
            follower.poll(0.05)
            if model := follower.model():
                count = sum(c.position.rows_learned for c in model.checkpoints)
                assert (len(model.checkpoints), count >= 6000) == (4, True)
    assert report(topics).coefficients["store=2"] == approx(9, abs=0.2)
    assert bits_of(topics) == unbroken_bits(topics)


def test_partitions_that_race_to_propose_come_to_one_model(topics):
    logs = [stores(1500, DIGITS if p % 2 else LETTERS, seed=p) for p in range(12)]
    model = learned(topics, [row for own in zip(*logs, strict=True) for row in own], partitions=12)
    assert (model.rows_learned, rejections_of(topics)) == (18_000, [])
    told = replace(topics, name=f"{topics.input}-told")
    learn_until_idle(told, categorical=["store"])
    assert model.theta == report(told).theta


def test_a_late_field_with_digits_in_one_partition_and_letters_in_another(topics):
    learned(topics, rows(3000), partitions=2)
    pairs = zip(stores(1000, DIGITS), stores(1000, LETTERS, seed=1), strict=True)
    model = learned(topics, [row for pair in pairs for row in pair], partitions=2)
    assert (model.columns["store"].categories, model.rows_learned) == (7, 5000)


def test_a_provisional_model_does_not_report_what_a_guess_costs(topics):
    sent = [*stores(300, DIGITS), b"bad", *stores(2, LETTERS)]
    learned(topics, sent)
    assert learned(topics, stores(1000, LETTERS, seed=1)).rows_rejected == 1
    assert [rejection.offset for rejection in rejections_of(topics)] == [300]


def test_what_a_rollback_has_skipped_stays_skipped(topics):
    kept = [stores(1500, DIGITS, seed) for seed in (0, 1)]
    for part in kept:
        clean = learned(topics, part)
        learned(topics, [row | {"y": 0} for row in part])
        roll_back(topics, Version.parse(clean.model_version), skip=True)
    model = learned(topics, last := stores(500, LETTERS))
    assert model.theta == live([*kept[0], *kept[1], *last]).theta
    assert (model.rows_learned, model.rows_skipped) == (3500, 3000)


def test_a_rollback_returns_to_the_plan_of_its_version(topics):
    classes = learned(topics, counts(4000, 1, capped=4000), partitions=2)
    numbers = learned(topics, counts(2000, 3, seed=1), partitions=2)
    roll_back(topics, Version.parse(classes.model_version), skip=True)
    assert (learned(topics).loss, report(topics).theta) == ("logistic", classes.theta)
    roll_back(topics, Version.parse(numbers.model_version), skip=False)
    assert learned(topics).theta == numbers.theta
    roll_back(topics, Version.parse(classes.model_version), skip=False)
    assert learned(topics).theta == numbers.theta


def test_a_column_changes_its_type_after_retention_has_taken_the_log(topics):
    learned(topics, stores(3000, DIGITS))
    delete_records(topics.connection.bootstrap_servers, topics.input, below=3000)
    model = learned(topics, stores(1000, LETTERS, seed=1))
    assert (model.rows_learned, model.rows_rejected) == (4000, 0)
    assert model.coefficients["store=L2"] - model.coefficients.get("store=L1", 0) == approx(
        -35, 0.02
    )


def test_another_loss_is_learned_from_what_retention_has_left(topics):
    sent = counts(6000, 1, capped=4000)
    learned(topics, sent[:4000])
    delete_records(topics.connection.bootstrap_servers, topics.input, below=2500)
    assert learned(topics, sent[4000:]).theta == live(sent[2500:], loss="squared").theta
