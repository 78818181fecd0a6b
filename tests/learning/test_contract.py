"""What holds for every loss and optimizer."""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from streamsgd.engine.settings import Settings
from streamsgd.join.options import JoinOptions
from tests.support.streams import Topic, as_messages, fit, generated, live, replayed

LOSSES = ["squared", "logistic", "poisson", "huber", "quantile"]
OPTIMIZERS = {
    "second-order": {},
    "takeover": {"max_terms": 18},
    "adaptive": {"optimizer": "adaptive"},
    "sgd": {"alpha": 0.005},
    "averaged": {"alpha": 0.005, "average": True, "schedule": "inverse", "l1": 0.1, "l2": 1.0},
}
every_loss = pytest.mark.parametrize("loss", LOSSES)
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)


def eventful(loss):
    """Gaps, late fields, new categories, bad messages, hashing, and then a change."""
    row = pl.int_range(3000)
    frame = generated(loss, 3000).with_columns(
        pl.when(row % 11 > 0).then("x1"),
        pl.when(row > 1100).then("x2"),
        pl.when(row < 1700).then("x3").otherwise(600 - pl.col("x3")),
        shop=pl.when(row > 1200).then("s" + (row * 7 % (row // 100)).cast(pl.String)),
        w=1 + row % 3,
    )
    rows = frame.to_dicts()
    rows[50], rows[1500], rows[1600], rows[2000] = b"{", None, {"x0": 1}, {"x0": "?", "y": 1}
    return as_messages(rows)


def assert_batching_is_invisible(logs, seed, **options):
    whole, pieces, random = Topic(**options), Topic(**options), np.random.default_rng(seed)
    for log in logs:
        whole.send(log)
        cuts = random.integers(len(log), size=len(log) // 500 + 1)
        cuts = sorted({0, *cuts, *(cuts + 1), len(log)})
        for start, end in pairwise(cuts):
            pieces.send(log[start:end])
            if random.random() < 0.5:
                pieces.report()
                pieces.restart()
        assert pieces.partitions[0].state.model_dump_json() == (
            whole.partitions[0].state.model_dump_json()
        )
    assert pieces.stored() == whole.stored()
    return whole.report()


@every_loss
@every_optimizer
def test_batches_and_restarts_change_no_bit_of_a_stream(loss, optimizer):
    options = {"weight": "w", "epoch_size": 700, "max_categories": 12, **OPTIMIZERS[optimizer]}
    seed = [LOSSES.index(loss), len(optimizer)]
    report = assert_batching_is_invisible([eventful(loss)], seed, loss=loss, **options)
    assert (report.rows_learned, report.rows_rejected, report.rows_skipped) == (2996, 2, 2)
    assert report.columns["shop"].kind == "hashed"
    assert report.changes > 0 or report.optimizer == "sgd"
    assert optimizer != "takeover" or report.optimizer == "adaptive"


@every_loss
@every_optimizer
def test_batches_and_restarts_change_no_bit_of_replays_and_rows_after_them(loss, optimizer):
    first = generated(loss, 200).with_columns(pl.when(pl.int_range(200) % 9 > 0).then("x1"))
    second = generated(loss, 200, width=15, seed=1)
    logs = [replayed(f, n)[0][1] for n, f in enumerate([first, first, second, second], start=1)]
    logs.append(as_messages(second))
    report = assert_batching_is_invisible(logs, 0, loss=loss, **OPTIMIZERS[optimizer])
    assert report.rows_learned == 1000


@every_loss
@pytest.mark.parametrize("optimizer", ["adaptive", "sgd", "averaged"])
def test_every_optimizer_ends_near_the_default_one(loss, optimizer):
    frame = generated(loss, 5000)
    report = fit(frame, loss=loss, **OPTIMIZERS[optimizer])
    assert report.verdict not in ("diverged", "stalled")
    assert report.theta == pytest.approx(fit(frame, loss=loss).theta, abs=0.25)


VARIATIONS = {
    "target": "x0",
    "weight": "w",
    "features": ("x0",),
    "ignore": ("x0",),
    "categorical": ("w",),
    "numeric": ("shop_id",),
    "loss": "huber",
    "quantile": 0.8,
    "optimizer": "adaptive",
    "alpha": 0.01,
    "schedule": "inverse-sqrt",
    "average": True,
    "l1": 5,
    "l2": 5,
    "standardize": False,
    "epsilon": 9,
    "epoch_size": 100,
    "window": 10,
    "max_terms": 4,
    "max_categories": 2,
    "terms": "curve(x0)",
}


TESTED_ELSEWHERE = {"sparse", "updates", "forgetting", "timezone", *JoinOptions.model_fields}


@pytest.mark.parametrize("option", sorted(Settings.model_fields.keys() - TESTED_ELSEWHERE))
def test_every_setting_changes_the_result(option):
    frame = generated("squared", 1100).with_columns(
        w=1 + pl.int_range(1100) % 3, shop_id=pl.int_range(1100) % 5
    )
    base = {"optimizer": "sgd"} if option in ("alpha", "schedule", "average") else {}
    reports = live(frame, **base), live(frame, **base, **{option: VARIATIONS[option]})
    shown = {"epsilon": "epsilon", "epoch_size": "epochs", "window": "rolling_cost"}
    assert len({str(getattr(report, shown.get(option, "theta"))) for report in reports}) == 2


@pytest.mark.parametrize(
    "option",
    [
        {"seed": 1},
        {"shuffle": "never"},
        {"shuffle": "each-epoch"},
        {"epochs": 2},
        {"partitions": 2},
    ],
    ids=str,
)
def test_every_option_of_a_replay_changes_the_result(option):
    frame, base = generated("squared", 300), {"alpha": 0.01, "max_epochs": 3}
    assert fit(frame, **base).theta != fit(frame, **base, **option).theta


@pytest.mark.parametrize("loss", ["squared", "logistic", "quantile"])
@pytest.mark.parametrize("optimizer", ["second-order", "adaptive"])
@pytest.mark.slow
def test_categories_that_come_later_in_a_batch_change_no_bit_of_the_rows_before(loss, optimizer):
    """The first column to lead the factor is then overtaken by another."""
    row = pl.int_range(5000)
    frame = generated(loss, 5000).with_columns(
        pl.when(row < 2500).then("x3").otherwise(600 - pl.col("x3")),
        aisle=pl.when(row % 13 > 0).then("a" + (row % 9).cast(pl.String)),
        shop="s" + (row * 7919 % (1 + (row - 1000).clip(0) // 20)).cast(pl.String),
    )
    log = as_messages(frame)
    report = assert_batching_is_invisible([log], 0, loss=loss, optimizer=optimizer)
    assert report.optimizer == optimizer


def test_a_negative_zero_is_stored_alike_whether_or_not_its_batch_holds_text():
    rows = [{"x0": -0.0, "y": -0.0}, {"x0": "n/a", "y": "n/a"}]
    together, apart = (Topic(partitions=2).send(generated("squared", 1000), 0) for _ in range(2))
    together.send(rows, 1)
    apart.send(rows[:1], 1).send(rows[1:], 1)
    assert together.stored() == apart.stored()
