"""One live pass serves nearly the batch fit, whatever the order and however thin the evidence."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy.special import expit

from streamsgd import Model
from streamsgd.model.export import export_of
from streamsgd.model.published import Published
from tests.learning.test_contract import assert_batching_is_invisible
from tests.learning.test_optimum import excess
from tests.support.streams import Topic, as_messages, fit, generated, live

pytestmark = pytest.mark.slow

on_any_partitions = pytest.mark.parametrize("partitions", [1, 12])
CURVED = ["logistic", "poisson", "huber", "quantile"]


def fixed(frame, keys=None, **options):
    return Topic(forgetting="never", **options).send(frame, keys).report()


def classes(rows, width, level, strength=1.0, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, width))
    y = random.logistic(size=rows) < level + strength * x.sum(axis=1) / width**0.5
    return pl.DataFrame(x, orient="row").with_columns(y=y * 1.0)


def scores(report, frame):
    slopes = report.coefficients
    return report.intercept + frame.select(list(slopes)).to_numpy() @ list(slopes.values())


@on_any_partitions
@pytest.mark.parametrize(("width", "level", "every"), [(1, -5, 500), (8, -5, 9000), (3, -7, 9000)])
def test_positives_that_come_in_batches_do_not_throw_the_model(partitions, width, level, every):
    frame, place = classes(36_000, width, level), np.arange(36_000)
    confirmed = np.where(frame["y"], (place // every + 1) * every - 0.5, place)
    frame = frame[confirmed.argsort(kind="stable")]
    for end in (18_000, 24_000):  # right after a batch, and between two
        report = fixed(frame[:end], loss="logistic", partitions=partitions)
        assert excess(frame[:end], report) < 0.01


@on_any_partitions
@pytest.mark.parametrize("dispersion", [1e-6, 1.0])
def test_skewed_counts_end_at_the_batch_fit(partitions, dispersion):
    random = np.random.default_rng(0)
    spend, z = random.lognormal(size=30_000), random.normal(size=30_000)
    rate = 200 * spend**0.8 * np.exp(z / 2) * random.gamma(1 / dispersion, dispersion, 30_000)
    frame = pl.DataFrame({"spend": spend, "z": z, "y": random.poisson(rate)})
    assert excess(frame, fixed(frame, loss="poisson", partitions=partitions)) < 0.01


@on_any_partitions
@pytest.mark.parametrize("loss", CURVED)
def test_a_stream_that_is_sorted_by_its_target_ends_near_the_batch_fit(partitions, loss):
    frame = generated(loss, 15_000).sort("y", maintain_order=True)
    assert excess(frame, fixed(frame, loss=loss, partitions=partitions)) < 0.02


def test_partitions_that_each_have_one_class_merge_to_the_batch_fit():
    frame = classes(20_000, 4, -1)
    report = fixed(frame, frame["y"].to_numpy(), loss="logistic", partitions=2)
    assert excess(frame, report) < 0.01


@on_any_partitions
def test_nearly_separable_classes_end_at_the_batch_fit(partitions):
    frame = classes(20_000, 10, 0, strength=30)
    assert excess(frame, fixed(frame, partitions=partitions)) < 0.01


def test_a_handful_of_positives_in_each_partition_add_up():
    frame = classes(60_000, 3, -6.1)
    report = fixed(frame, loss="logistic", partitions=48)
    assert expit(scores(report, frame)).sum() == approx(frame["y"].sum(), rel=0.02)


@on_any_partitions
@pytest.mark.parametrize(("period", "swing"), [(1440, 3), (5000, 10), (40_000, 3)])
def test_a_quantile_covers_its_share_through_swings_that_no_feature_tells(
    partitions, period, swing
):
    x, noise = np.random.default_rng(0).normal(size=(2, 70_000))
    y = 2 * x + noise + swing * np.sin(2 * np.pi * np.arange(70_000) / period)
    frame = pl.DataFrame({"x": x, "y": y})
    report = fixed(frame, quantile=0.9, partitions=partitions)
    assert np.mean(y <= scores(report, frame)) == approx(0.9, abs=0.006)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_a_target_that_is_mostly_zero_can_still_move(loss):
    frame, row = generated(loss, 9000), pl.int_range(9000)
    frame = frame.with_columns(pl.col("y") * ((row >= 3000) | (row % 4 == 0)))
    assert fixed(frame[:3000], loss=loss).theta == approx(np.zeros(8), abs=1e-3)
    assert excess(frame, fixed(frame, loss=loss)) < 0.05


@pytest.mark.parametrize("learn", [fit, live])
@pytest.mark.parametrize("loss", CURVED)
def test_weights_count_only_beside_one_another(learn, loss):
    frame, weights = generated(loss, 3000), np.random.default_rng(1).uniform(0, 2, 3000)
    usual, *others = (
        learn(frame.with_columns(w=weights * unit), loss=loss, weight="w")
        for unit in (1, 1 / weights.sum(), 1e12)
    )
    for other in others:
        assert other.theta == approx(usual.theta, rel=1e-3)
        assert other.standard_errors == approx(usual.standard_errors, rel=1e-3)
        assert (other.verdict, other.changes) == (usual.verdict, 0)


@pytest.mark.parametrize("learn", [fit, live])
def test_a_given_penalty_is_on_the_loss_as_it_is_weighted(learn):
    frame = generated("logistic", 2000)
    light = learn(frame.with_columns(w=1e-3), weight="w", l2=0.1)
    assert light.theta == approx(learn(frame, l2=100).theta, abs=0.02)


def predicted_in_turn(frame, **settings):
    model, predictions = Model(**settings), []
    for row in frame.iter_rows(named=True):
        predictions.append(model.predict_one(row, impute=True))
        model.learn_one(row)
    return np.array(predictions)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_a_model_with_hardly_more_rows_than_terms_is_not_wild(loss, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(40, 20))
    y = x.sum(axis=1) / 20**0.5 + random.normal(size=40)
    errors = predicted_in_turn(pl.DataFrame(x, orient="row").with_columns(y=y), loss=loss) - y
    assert np.sqrt(np.mean(errors[10:] ** 2)) < 1.5 * y.std()


@pytest.mark.parametrize("seed", range(3))
def test_a_young_model_of_two_classes_is_not_overconfident(seed):
    frame = classes(150, 20, 0, strength=2, seed=seed)
    chances = predicted_in_turn(frame, loss="logistic")
    assert -np.log(np.where(frame["y"], chances, 1 - chances))[10:].mean() < 1.05 * np.log(2)


def test_rows_without_noise_are_fitted_exactly_from_the_first_spare_one():
    x = np.random.default_rng(0).normal(size=(7, 5))
    report = live(pl.DataFrame(x, orient="row").with_columns(y=3 + x @ np.arange(5)))
    assert [report.intercept, *report.coefficients.values()] == approx([3, *range(5)], abs=1e-9)


@pytest.mark.parametrize("loss", ["squared", *CURVED])
def test_a_restarted_model_is_good_within_some_tens_of_rows(loss):
    before, after = (generated(loss, 3000, seed=seed).drop("zone") for seed in (0, 1))
    after = after.with_columns(-pl.col("x0"), 600 - pl.col("x3"))
    topic = Topic(loss=loss, forgetting="never").send(before)
    model = topic.partitions[0].state.model
    assert excess(after, topic.report()) > 0.3
    model.learner = model.learner.restarted()
    assert excess(after, topic.send(after[:64]).report()) < 0.2


def test_a_steady_stream_drops_its_sample_at_the_same_row_however_it_is_batched():
    frame = classes(80_000, 2, 0)
    whole, pieces = Topic().send(frame), Topic()
    for part in frame.iter_slices(7001):
        pieces.send(part).restart()
    assert pieces.stored() == whole.stored()
    assert whole.partitions[0].state.model.learner.optimizer.sample is None


@pytest.mark.parametrize("loss", CURVED)
def test_batches_and_restarts_change_no_bit_while_parabolas_are_renewed(loss):
    shop = "s" + (pl.int_range(4000) * 7919 % (1 + pl.int_range(4000) // 150)).cast(pl.String)
    frame = generated(loss, 4000).sort("y", maintain_order=True).with_columns(shop=shop)
    report = assert_batching_is_invisible([as_messages(frame)], 0, loss=loss, forgetting="never")
    assert excess(frame, report) < 0.05


def test_an_export_holds_none_of_the_rows_and_a_saved_model_goes_on_exactly(tmp_path):
    frame, model = generated("logistic", 2500), Model()
    export = export_of(Published([Topic().send(frame[:1500]).partitions[0].state]))
    assert export.checkpoint().model.learner.optimizer.sample is None
    assert Model.of(export).report().theta == live(frame[:1500]).theta
    model.learn_many(frame[:1500])
    model.save(tmp_path / "model.json")
    twin = Model.load(tmp_path / "model.json")
    twin.learn_many(frame[1500:])
    assert twin.report().theta == live(frame).theta
