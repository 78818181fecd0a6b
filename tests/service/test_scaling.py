"""Many partitions, and learners that come and go."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.support.clients import add_partitions, create_topic, eventually
from tests.support.learners import (
    await_caught_up,
    await_shares,
    bits_of,
    checkpoints_of,
    learn_until_idle,
    learning,
    learning_together,
    rejections_of,
    report,
    rows,
    send,
    unbroken_bits,
)


def test_k8_a_learner_that_joins_and_leaves_changes_nothing(topics):
    data = rows(3000)
    send(topics, data[:900], partitions=3)
    with learning(topics) as first:
        await_caught_up(topics)
        with learning(topics) as second:
            await_shares([first, second], 3)
            send(topics, data[900:2100], partitions=3)
            await_caught_up(topics)
        send(topics, data[2100:], partitions=3)
        await_caught_up(topics)
    assert report(topics).rows_learned == 3000
    assert bits_of(topics) == unbroken_bits(topics)


def test_one_two_and_four_learners_give_the_same_bits_live(topics):
    data = [b"bad" if i % 1000 == 1 else row for i, row in enumerate(rows(9000))]
    create_topic(topics.connection.bootstrap_servers, topics.input, 4)
    two, four = (replace(topics, name=f"{topics.input}-{count}") for count in (2, 4))
    with (
        learning_together(two, 2, partitions=4, epoch_size=500),
        learning_together(four, 4, partitions=4, epoch_size=500),
    ):
        send(topics, data, partitions=4)
        await_caught_up(two)
        await_caught_up(four)
    assert bits_of(two) == bits_of(four) == unbroken_bits(topics, epoch_size=500)
    assert len(rejections_of(two)) == len(rejections_of(four)) == 9


def test_until_idle_waits_for_the_whole_model(topics):
    def learned_at_exit(_):
        learn_until_idle(topics)
        return report(topics).rows_learned

    send(topics, rows(8000), partitions=4)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(learned_at_exit, range(3))) == [8000] * 3


def test_empty_partitions_hold_nothing_up_and_added_ones_are_picked_up(topics):
    send(topics, rows(2500), partitions=2, partition=1)
    with learning(topics, epoch_size=500):
        await_caught_up(topics)
        assert report(topics).verdict == "converged"
        add_partitions(topics.connection.bootstrap_servers, topics.input, 4)
        send(topics, rows(300, seed=1), partition=3)
        await_caught_up(topics)
    assert report(topics).model_version == "g0-0.2500.0.300"
    assert bits_of(topics) == unbroken_bits(topics, epoch_size=500)


def test_a_learner_that_hands_over_a_partition_goes_on_with_the_rest(topics):
    send(topics, rows(4000), partitions=2)
    with learning(topics, checkpoint_interval_s=30) as first:
        eventually(lambda: sum(owner.is_caught_up for owner in first.owners.values()) == 2)
        with learning(topics) as second:
            await_shares([first, second], 2)
    assert first.outages == 0
    assert report(topics).rows_learned == 4000


def test_k13_partitions_that_see_different_data_share_one_loss_and_merge(topics):
    draw = np.random.default_rng(0)
    for partition in range(12):
        width, x = 12 if partition < 3 else 1, draw.normal(size=(1500, 12))
        is_positive = (x[:, 0] > 2.6) & (partition % 4 == 0)
        data = [
            {f"x{j}": row[j] for j in range(width)} | {"y": int(label)}
            for row, label in zip(x.tolist(), is_positive, strict=True)
        ]
        send(topics, data, partitions=12, partition=partition)
    with learning_together(topics, 2, partitions=12, max_terms=8):
        await_caught_up(topics)
    model = report(topics)
    assert (model.loss, model.optimizer, model.rows_learned) == ("logistic", "adaptive", 18_000)
    assert max(model.coefficients, key=model.coefficients.get) == "x0"
    assert (
        len(
            {
                c.features.plan.model_dump_json()
                for c in checkpoints_of(topics).values()
                if c.features.plan
            }
        )
        == 1
    )


def test_k14_the_merged_model_follows_a_change_that_quiet_partitions_miss(topics):
    def messages_to_follow(topics, partitions, active, step):
        send(topics, rows(2000 * partitions), partitions)
        with learning(topics, checkpoint_interval_s=0):
            for sent in range(step, 20 * step, step):
                send(topics, rows(step, seed=sent, slope=-2), active)
                await_caught_up(topics)
                if report(topics).coefficients["x"] == pytest.approx(-2, abs=0.3):
                    return sent
        raise AssertionError("the model did not follow")

    alone = messages_to_follow(replace(topics, input=f"{topics.input}-alone"), 1, 1, step=80)
    assert messages_to_follow(topics, 12, active=8, step=80) <= 3 * alone
