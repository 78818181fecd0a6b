"""Models whose terms are given, against a plain batch fit."""

import numpy as np
import polars as pl
import pytest

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.log import Batch
from streamsgd.engine.partition import Partition
from streamsgd.engine.settings import Settings
from streamsgd.features.plan import CATEGORY, Plan, Role
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.table import Table
from streamsgd.learning.terms import Axis, Term, Terms
from streamsgd.model.export import Export, export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published

X = Axis(column="x", knots=tuple(np.linspace(-4.5, 4.5, 19).tolist()))
Z = Axis(column="z", knots=(0.0, 0.3, 0.7, 1.0), fill=0.5)
ZONE = Axis(column="zone", labels=("s", "n", "w"))
TERMS = Terms(
    terms=tuple(
        Term(axes=axes, strengths=(0.05, *(0.5 for axis in axes if axis.knots)))
        for axes in [(X,), (ZONE,), (ZONE, Z), (X, Z)]
    )
)


def drawn(rows, loss="squared", seed=0, shops=0):
    random = np.random.default_rng(seed)
    x, z, zone = random.normal(size=rows), random.random(rows), random.integers(3, size=rows)
    score = np.sin(2 * x) + (zone - 1) * 2 * z + np.abs(x) * z
    x[random.random(rows) < 0.05] = np.nan
    columns = {"x": x, "z": z, "zone": np.array(list("nsw"))[zone]}
    if shops:
        shop = random.integers(shops, size=rows)
        score += np.random.default_rng(1).normal(size=shops)[shop]
        columns["shop"] = [f"shop {number}" for number in shop]
    y = {
        "squared": 1000 + score + random.normal(0, 0.5, rows),
        "logistic": 1.0 * (random.logistic(size=rows) < score),
        "poisson": 1.0 * random.poisson(np.exp(score)),
    }[loss]
    return pl.DataFrame(columns | {"y": y}), score


def learned(frame, loss="squared", partitions=1, step=1000, restarts=False):
    roles = {
        n: CATEGORY if frame[n].dtype == pl.String else Role(kind="number") for n in frame.columns
    }
    del roles["y"]
    labels = ("0", "1") if loss == "logistic" else None
    plan = Plan(loss=loss, labels=labels, roles=roles, terms=TERMS)
    settings, states = Settings(target="y", terms="auto"), []
    for number in range(partitions):
        partition = Partition(Checkpoint.new(settings, plan, partition=number), Decoder())
        for part in frame.gather_every(partitions, number).iter_slices(step):
            partition.learn(Batch(Table.of(part), partition.state.position.next_offset + len(part)))
            if restarts:
                partition = Partition(Checkpoint.from_bytes(partition.state.to_bytes()), Decoder())
        states.append(partition.state)
    return states


def scores_of(states, frame):
    text = export_of(Published(states), with_state=False).model_dump_json()
    return Predictor(Export.model_validate_json(text)).predict_table(Table.of(frame)).scores


def basis_of(axis, frame):
    if axis.labels:
        return 1.0 * (frame[axis.column].to_numpy()[:, None] == np.array(axis.labels))
    x = frame[axis.column].to_numpy()
    hats = np.array([np.interp(x, axis.knots, unit) for unit in np.eye(len(axis.knots))]).T
    return np.nan_to_num(np.column_stack([hats, np.isnan(x)])[:, : axis.size])


def design_of(frame):
    blocks = [np.column_stack([np.ones(len(frame)), frame["x"].fill_nan(0), frame["z"]])]
    for term in TERMS.terms:
        block = np.ones((len(frame), 1))
        for axis in term.axes:
            block = (block[:, :, None] * basis_of(axis, frame)[:, None]).reshape(len(frame), -1)
        blocks.append(block)
    return np.hstack(blocks)


def batch_scores(frame, fresh, loss):
    from scipy.linalg import block_diag

    design, y = design_of(frame), frame["y"].to_numpy()
    prior = block_diag(np.diag([0, 1.0, 0.1]), *(term.prior() for term in TERMS.terms))
    theta = np.zeros(len(prior))
    for _ in range(100):
        score = design @ theta
        mean = {"logistic": 1 / (1 + np.exp(-score)), "poisson": np.exp(score.clip(max=9))}.get(
            loss, score
        )
        bend = {"logistic": mean * (1 - mean), "poisson": mean}.get(loss, np.ones(len(y)))
        pull = design.T @ (y - mean) - prior @ theta
        theta += 0.3 * np.linalg.solve(design.T @ (design * bend[:, None]) + prior, pull)
    return design_of(fresh) @ theta


@pytest.mark.parametrize(
    ("loss", "apart"), [("squared", 0.01), ("logistic", 0.05), ("poisson", 0.04)]
)
def test_three_partitions_merge_to_the_batch_fit(loss, apart):
    (frame, _), (fresh, _) = drawn(9000, loss), drawn(500, loss, seed=1)
    errors = scores_of(learned(frame, loss, 3), fresh) - batch_scores(frame, fresh, loss)
    assert np.sqrt(np.mean(errors**2)) < apart


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_batches_and_restarts_change_no_bit(loss):
    frame, _ = drawn(2500, loss, shops=300)
    frame = frame.with_columns(late=pl.when(pl.int_range(2500) > 900).then(pl.col("z") ** 2))
    [whole], [pieces] = learned(frame, loss, step=2500), learned(frame, loss, 1, 311, restarts=True)
    assert whole.to_bytes() == pieces.to_bytes()


@pytest.mark.parametrize("partitions", [1, 4])
def test_a_wide_column_is_learned_beside_them(partitions):
    (frame, _), (fresh, best) = drawn(20_000, shops=1000), drawn(2000, seed=1, shops=1000)
    errors = scores_of(learned(frame, partitions=partitions), fresh) - 1000 - best
    assert np.sqrt(np.mean(errors[fresh["x"].is_not_nan().to_numpy()] ** 2)) < 0.2


def test_a_value_beyond_the_range_is_scored_as_its_end():
    frame, _ = drawn(2000)
    rows = pl.DataFrame({"x": [-5.0, 5.0, -1e9, 1e9], "z": 0.4, "zone": "n"})
    scores = scores_of(learned(frame, partitions=2), rows)
    assert scores[2:].tolist() == scores[:2].tolist()
