"""Returning to an earlier version."""

import json
from dataclasses import replace

import polars as pl
import pytest

from streamsgd.engine.checkpoint import CorruptError
from streamsgd.engine.version import Version
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.store.history import versions
from streamsgd.store.rollback import roll_back
from streamsgd_producer.dataset import Schedule
from tests.support.clients import consume, delete_records, produce
from tests.support.learners import (
    await_caught_up,
    await_shares,
    finished,
    learn_until_idle,
    learning,
    learning_together,
    rejections_of,
    replay,
    report,
    rows,
    send,
)

CLEAN, MORE = rows(3000), rows(1500, seed=2)
POISON = rows(10_000, seed=1, slope=-40)


def go_back(topics, version: str, skip: bool):
    return roll_back(topics, Version.parse(version), skip)


def learned(topics, *parts, partitions: int = 1):
    for part in parts:
        send(topics, part, partitions)
    learn_until_idle(topics)
    return report(topics)


def never_poisoned(topics, partitions: int = 1):
    return learned(
        replace(topics, input=f"{topics.input}-clean"), CLEAN, MORE, partitions=partitions
    )


def assert_same_model(one, other):
    same = {"theta", "standard_errors", "rows_learned", "rolling_cost", "scores", "changes"}
    assert one.model_dump(include=same) == other.model_dump(include=same)


@pytest.mark.parametrize(("partitions", "learners"), [(1, 1), (3, 2)])
@pytest.mark.slow
def test_skipping_poisoned_rows_gives_the_model_that_never_saw_them(topics, partitions, learners):
    send(topics, CLEAN, partitions)
    with learning_together(topics, learners, partitions):
        await_caught_up(topics)
        clean = report(topics)
        send(topics, POISON, partitions)
        await_caught_up(topics)
        assert go_back(topics, clean.model_version, skip=True).is_applied
        assert_same_model(report(topics), clean)
        send(topics, MORE, partitions)
        await_caught_up(topics)
    assert_same_model(report(topics), never_poisoned(topics, partitions))
    assert report(topics).rows_skipped == len(POISON)


def test_a_version_that_is_not_in_the_history_is_learned_again(topics):
    send(topics, [*CLEAN[:2000], b"bad", *CLEAN[2000:], *POISON])
    learn_until_idle(topics)
    assert "g0-3001" not in [entry.model_version for entry in versions(topics)]
    assert not go_back(topics, "g0-3001", skip=True).is_applied  # no learner runs
    assert_same_model(learned(topics, MORE), never_poisoned(topics))
    assert [rejection.offset for rejection in rejections_of(topics)] == [2000]


def test_a_provisional_version_can_be_returned_to(topics):
    early = learned(topics, CLEAN[:300])
    learned(topics, POISON)
    go_back(topics, early.model_version, skip=True)
    assert_same_model(learned(topics, CLEAN[300:], MORE), never_poisoned(topics))


def test_learning_again_arrives_at_the_same_model(topics):
    first = learned(topics, CLEAN)
    whole = learned(topics, MORE)
    go_back(topics, first.model_version, skip=False)
    again = learned(topics)
    assert_same_model(again, whole)
    assert again.model_version == "g1-4500"


def test_a_rollback_can_be_undone_and_the_undoing_too(topics):
    clean, poisoned = learned(topics, CLEAN), learned(topics, POISON)
    with learning(topics) as status:
        await_shares([status], 1)
        undo = go_back(topics, clean.model_version, skip=True).replaced
        redo = go_back(topics, str(undo), skip=False).replaced
        assert_same_model(report(topics), poisoned)
        go_back(topics, str(redo), skip=False)
        assert_same_model(report(topics), clean)
    listed = [entry.model_version for entry in versions(topics)]
    assert listed == ["g0-3000", "g0-13000", "g1-13000", "g2-13000", "g3-13000"]


def test_of_two_rollbacks_with_no_learner_the_last_counts(topics):
    clean = learned(topics, CLEAN, partitions=2)
    learned(topics, POISON, partitions=2)
    go_back(topics, "g0-100.100", skip=True)
    go_back(topics, clean.model_version, skip=True)
    assert_same_model(learned(topics, MORE, partitions=2), never_poisoned(topics, 2))
    assert all("." in entry.model_version for entry in versions(topics)[1:])


def test_skipped_messages_may_have_been_deleted(topics):
    clean = learned(topics, CLEAN)
    learned(topics, POISON)
    delete_records(topics.connection.bootstrap_servers, topics.input, below=13_000)
    with pytest.raises(StreamsgdError, match="now starts at 13000"):
        go_back(topics, clean.model_version, skip=False)
    go_back(topics, clean.model_version, skip=True)
    assert_same_model(learned(topics), clean)
    assert_same_model(learned(topics, MORE), never_poisoned(topics))


def test_a_version_that_never_was_is_refused(topics):
    with pytest.raises(StreamsgdError, match="no model"):
        go_back(topics, "g0-0", skip=True)
    learned(topics, CLEAN)
    for version in ("g0-3001", "g1-100", "g0-10.10"):
        with pytest.raises(UsageError, match="no version"):
            go_back(topics, version, skip=True)


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_poisoned_replay_can_be_skipped(topics, partitions):
    schedule = Schedule(epochs=2, partitions=partitions)
    replay(topics, pl.DataFrame(CLEAN), schedule)
    clean = learned(topics)
    replay(topics, pl.DataFrame(POISON), schedule)
    poisoned = learned(topics)
    go_back(topics, clean.model_version, skip=True)
    assert_same_model(learned(topics), clean)
    go_back(topics, clean.model_version, skip=False)
    assert_same_model(learned(topics), poisoned)


def test_nobody_waits_at_an_epoch_end_that_another_partition_skips(topics):
    schedule = Schedule(epochs=1, partitions=2)
    replay(topics, pl.DataFrame(CLEAN), schedule)
    learn_until_idle(topics)
    at_its_end, in_the_middle = 1502, 700
    go_back(topics, f"g0-{at_its_end}.{in_the_middle}", skip=True)
    replay(topics, pl.DataFrame(CLEAN), Schedule(epochs=2))
    assert learned(topics).coefficients["x"] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("damaged", [b"0", b"0/0"], ids=["head", "body"])
def test_a_corrupt_checkpoint_is_never_loaded_and_a_rollback_repairs_it(topics, damaged):
    clean = learned(topics, CLEAN)
    servers = topics.connection.bootstrap_servers
    records = {m.key(): m.value() for m in consume(servers, topics.state)} | {damaged: b"rubbish"}
    produce(servers, topics.state, records.values(), keys=list(records))
    for use in (learn_until_idle, report):
        with pytest.raises(CorruptError, match="streamsgd rollback"):
            use(topics)
    go_back(topics, versions(topics)[-1].model_version, skip=False)
    assert_same_model(learned(topics), clean)


@pytest.mark.slow
def test_the_command_line_lists_rolls_back_and_tells_how_to_undo(topics):
    clean = learned(topics, CLEAN)
    learned(topics, POISON)
    listed = json.loads(finished(topics, "history", "--json").stdout)
    assert [entry["rows_learned"] for entry in listed] == [3000, 13_000]
    assert finished(topics, "rollback", "--to", "g0-3000").returncode == 2
    result = finished(topics, "rollback", "--to", listed[0]["model_version"], "--skip")
    assert result.returncode == 0
    assert "--to g0-13000 --relearn" in result.stderr
    learn_until_idle(topics)
    assert json.loads(finished(topics, "show", "--json").stdout)["theta"] == clean.theta
