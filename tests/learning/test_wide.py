"""Past --max-terms the model is a well-tuned batch ridge fit, on rows that it has not seen."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit, xlogy

from streamsgd.formats.decoder import Decoder
from streamsgd.learning import evidence, sums
from streamsgd.model.export import export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from tests.learning.test_sparse import keyed
from tests.support.streams import Topic, as_messages, fit, fitting, live

pytestmark = pytest.mark.slow

HELD_OUT = 5000
MEANS = {"squared": lambda score: score, "logistic": expit, "poisson": np.exp}


def deviance(loss, mean, y):
    if loss == "logistic":
        return -np.mean(xlogy(y, mean) + xlogy(1 - y, 1 - mean))
    return np.mean((mean - y) ** 2 if loss == "squared" else mean - y + xlogy(y, y / mean))


def batch_ridge(design, y, penalties, loss="squared"):
    theta = np.zeros(design.shape[1])
    for _ in range(1 if loss == "squared" else 10):
        mean = MEANS[loss](design @ theta)
        bend = {"logistic": mean * (1 - mean), "poisson": mean}.get(loss, np.ones(len(y)))
        hessian = LinearOperator(
            (len(theta),) * 2, lambda v, w=bend: design.T @ (w * (design @ v)) + penalties * v
        )
        scales = sparse.diags(1 / (design.power(2).T @ bend + penalties))
        step, _ = cg(hessian, design.T @ (y - mean) - penalties * theta, M=scales, rtol=1e-8)
        theta += step if loss == "squared" else step.clip(-1.5, 1.5)
    return theta


class Table:
    """`columns` has the count of each one's categories, and the deviation of their effects."""

    def __init__(self, rows, columns, loss="squared", numbers=1, alike=0.0, skew=1):
        random, count = np.random.default_rng(0), rows + HELD_OUT
        x = random.normal(size=(count, numbers)) + alike * random.normal(size=(count, 1))
        score = x @ random.normal(size=numbers) / np.sqrt(numbers) / (1 + alike)
        cells = {f"x{j}": x[:, j] for j in range(numbers)}
        blocks = [sparse.csr_array(np.column_stack((np.ones(count), x)))]
        penalties = [0] + [numbers * (1 + alike) ** 2] * numbers
        for j, (size, deviation) in enumerate(columns):
            drawn = (size * random.random(count) ** skew).astype(int)
            score += random.normal(0, deviation, size)[drawn]
            cells[f"c{j}"] = "v" + pl.Series(drawn).cast(pl.String)
            blocks.append(sparse.eye_array(size, format="csr")[drawn])
            penalties += [deviation**-2] * size
        if loss == "poisson":
            y = 1.0 * random.poisson(np.exp(score))
        else:
            y = score + random.normal(size=count)
            y = y if loss == "squared" else 1.0 * (random.logistic(size=count) < score)
        frame, design = pl.DataFrame(cells | {"y": y}), sparse.hstack(blocks, format="csr")
        self.seen, self.unseen, self.loss = frame[:rows], frame[rows:], loss
        self.options = {"loss": loss, "categorical": list(cells)[numbers:], "max_terms": 40}
        theta = batch_ridge(design[:rows], y[:rows], np.array(penalties), loss)
        self.best = deviance(loss, MEANS[loss](design[rows:] @ theta), y[rows:])

    def ratio(self, model):
        assert model.learner.optimizer.name == "adaptive"
        return deviance(self.loss, served(model, self.unseen), self.unseen["y"].to_numpy()) / (
            self.best
        )

    def streamed(self, partitions=1, keys=None):
        return published(Topic(partitions=partitions, **self.options).send(self.seen, keys))


def published(topic):
    return Published(partition.state for partition in topic.partitions)


def served(model, rows):
    return Predictor(export_of(model)).predict_table(Decoder().decode(as_messages(rows))).values


TABLES = {
    "large effects": (15_000, [(500, 5)]),
    "tiny effects": (15_000, [(500, 0.05)]),
    "three skewed columns": (15_000, [(800, 5), (400, 1), (100, 0.1)], "squared", 1, 0, 3),
    "logistic": (15_000, [(500, 2), (100, 0.5)], "logistic"),
    "poisson": (15_000, [(500, 1), (100, 0.5)], "poisson", 1, 0, 2),
    "correlated numbers": (3000, [], "squared", 150, 3),
    "narrow columns": (3000, [(30, 2), (8, 1)], "squared", 10, 1),
}


@pytest.fixture(scope="module", params=TABLES)
def table(request):
    return Table(*TABLES[request.param])


@pytest.mark.parametrize("partitions", [1, 12])
def test_one_live_pass_is_within_two_percent(table, partitions):
    assert table.ratio(table.streamed(partitions)) < 1.02


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_file_is_within_two_percent_and_converges_in_a_few_epochs(table, partitions):
    model, _ = fitting(table.seen, partitions=partitions, **table.options)
    assert table.ratio(model) < 1.02
    assert (model.verdict.name, model.epochs[-1].epoch <= 5) == ("converged", True)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("limit", ["buffer", "cross sums", "core"])
def test_a_model_that_outgrows_its_bounds_stays_near(monkeypatch, limit, loss):
    monkeypatch.setattr(evidence, "MOST_BUFFERED", 20_000)
    if limit != "buffer":
        monkeypatch.setattr(sums, "_LARGEST_CORE" if limit == "core" else "_MOST_CROSS_SUMS", 3)
    table = Table(30_000, [(400, 2), (300, 1), (12, 1)], loss, numbers=4)
    streamed, (fitted, _) = table.streamed(), fitting(table.seen, **table.options)
    held = streamed.learner.optimizer.evidence
    assert len(held.table) + len(held.pairs) <= 20_000
    assert max(table.ratio(streamed), table.ratio(fitted)) < 1.02
    assert fitted.verdict.name == "converged"


@pytest.mark.parametrize(("rows", "columns"), [(5000, [(3000, 1)] * 3), (8000, [(4000, 3)] * 2)])
def test_two_rows_for_each_category_of_several_columns_are_within_two_percent(rows, columns):
    table = Table(rows, columns)
    assert table.ratio(table.streamed()) < 1.02


def test_partitions_that_are_keyed_by_a_narrow_column_merge():
    table = Table(60_000, [(50, 3), (4, 5)])
    assert table.ratio(table.streamed(4, table.seen["c1"].rank("dense").to_numpy() - 1)) < 1.02


@pytest.mark.parametrize("deviation", [0.3, 1, 10])
def test_the_shrinkage_is_the_noise_over_the_variance_of_the_effects(deviation):
    shrinkage = Table(10_000, [(500, deviation)]).streamed().learner.optimizer.shrinkage
    assert shrinkage["c0="] == approx(deviation**-2, rel=0.3)


@pytest.mark.parametrize("learn", [fit, live])
@pytest.mark.parametrize("own_part", [1, 0.1])
def test_a_slope_beside_300_categories_is_the_batch_fits(learn, own_part):
    """The number may be mostly a property of the category, as a price is of a product."""
    random = np.random.default_rng(0)
    shop = random.integers(300, size=20_000)
    x = 50 + random.normal(size=300)[shop] + own_part * random.normal(size=len(shop))
    y = 10 * x + random.normal(0, 5, 300)[shop] + random.normal(size=len(shop))
    frame = pl.DataFrame({"x": x, "shop": "s" + pl.Series(shop).cast(pl.String), "y": y})
    exact, wide = fit(frame), learn(frame, max_terms=256)
    assert (exact.optimizer, wide.optimizer) == ("second-order", "adaptive")
    assert wide.coefficients["x"] == approx(exact.coefficients["x"], abs=exact.standard_errors["x"])


@pytest.mark.parametrize("partitions", [1, 4])
def test_a_few_of_many_keys_are_within_two_percent(partitions):
    random, rows = np.random.default_rng(1), list(keyed(20_000 + HELD_OUT, 1000, 10))
    rows = [row | {"y": row["y"] + random.normal()} for row in rows]
    frame = pl.DataFrame(rows, infer_schema_length=None)
    y, x = frame["y"].to_numpy(), frame.drop("y").to_numpy()
    x = np.nan_to_num(x - np.nanmean(x[:20_000], axis=0))
    design = sparse.csr_array(np.column_stack((np.ones(len(x)), x)))
    best = design[20_000:] @ batch_ridge(design[:20_000], y[:20_000], np.arange(1001).clip(0, 1))
    ours = served(published(Topic(partitions=partitions).send(rows[:20_000])), rows[20_000:])
    assert np.mean((ours - y[20_000:]) ** 2) < 1.02 * np.mean((best - y[20_000:]) ** 2)


def test_a_restart_keeps_the_categories_and_nothing_else():
    learner = Table(5000, [(300, 5)]).streamed().learner
    before, after = (
        x.optimizer.theta_source(x.problem())() for x in (learner, learner.restarted())
    )
    assert after.tolist() == [0, 0, *before[2:]]


def test_a_second_dataset_adds_to_the_first_and_repeats_add_nothing():
    table = Table(6000, [(300, 3), (100, 1)])
    topic = Topic(partitions=2, **table.options)
    topic.replay(table.seen[:3000], epochs=3).replay(table.seen[3000:], epochs=3)
    assert published(topic).learner.optimizer.evidence.rows == approx(6000)
    assert table.ratio(published(topic)) < 1.02


def test_a_steady_stream_converges():
    model = Table(150_000, [(500, 5), (50, 1)], numbers=5, alike=2).streamed()
    assert model.verdict.name == "converged"


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_units_of_weights_and_targets_change_nothing(unit):
    frame = Table(3000, [(300, 2), (100, 1)]).seen.with_columns(w=1.0 + pl.int_range(3000) % 3)
    plain, scaled = (
        np.array(live(frame.with_columns(pl.col("w", "y") * u), weight="w", max_terms=40).theta) / u
        for u in (1, unit)
    )
    assert scaled == approx(plain, abs=0.02)
