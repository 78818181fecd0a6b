"""The scores are scikit-learn's, over the rows that they claim, however those are partitioned."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from sklearn import metrics as sk

from streamsgd.cli.display import _describe
from streamsgd.engine.checkpoint import Change
from streamsgd.features.plain import plain_examples
from streamsgd.learning.losses import Loss
from streamsgd.learning.metrics import metrics
from streamsgd.learning.scores import Scores
from tests.support.streams import Topic, fit, generated, line, live


def scored(loss: Loss, scores, target, weight=None, at_once: int = 10**9) -> Scores:
    kept, weight = Scores.empty(10), np.ones(len(target)) if weight is None else weight
    examples = plain_examples(np.empty((len(target), 0)), target * 1.0, weight)
    for start in range(0, len(target), at_once):
        rows = examples.part(start, min(start + at_once, len(target))).placed(np.empty(0, int), 1)
        rows.scores[:], rows.costs[:] = scores[start : start + at_once], 0.0
        kept.add(loss, rows)
    return kept


def classes(rows: int, level: float, spread: float):
    random = np.random.default_rng(0)
    logits = random.normal(level, spread, rows)
    return logits, random.logistic(size=rows) < logits


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("level", "spread"), [(0, 0.2), (0, 2), (-3, 8), (-5, 1), (-7, 0.3), (-9, 2), (7.5, 1)]
)
def test_two_classes_are_scored_as_scikit_learn_does_in_any_parts(level, spread, weighted):
    logits, y = classes(200_000, level, spread)
    weight = (
        np.random.default_rng(1).uniform(0.5, 2, len(y)) * 1e-4 if weighted else np.ones(len(y))
    )
    loss, chances, how = (
        Loss.named("logistic"),
        1 / (1 + np.exp(-logits)),
        {"sample_weight": weight},
    )
    parts = [scored(loss, logits[p::3], y[p::3], weight[p::3]).of_all() for p in range(3)]
    ours, baseline = metrics(loss, sum(parts))
    assert ours["log_loss"] == approx(sk.log_loss(y, chances, **how), rel=1e-3)
    assert ours["auc"] == approx(sk.roc_auc_score(y, logits, **how), abs=0.004)
    precision = sk.average_precision_score(y, logits, **how)
    assert ours["average_precision"] == approx(precision, rel=0.05)
    assert ours["calibration"] == approx((weight @ chances) / (weight @ y), rel=1e-3)
    assert baseline.keys() == ours.keys()
    assert baseline["average_precision"] == approx(np.average(y, weights=weight), rel=1e-3)


@pytest.mark.parametrize("level", [0.0, -7.4])
def test_calibration_error_shows_a_model_that_is_too_sure_and_right_on_average(level):
    logits, y = classes(1_000_000, level, 1.0)
    loss, too_sure = Loss.named("logistic"), 2 * (logits - level) + level - 1.5 * (level < 0)
    right, wrong = (metrics(loss, scored(loss, s, y).of_all())[0] for s in (logits, too_sure))
    distance = np.abs(1 / (1 + np.exp(-too_sure)) - 1 / (1 + np.exp(-logits))).mean()
    assert wrong["calibration"] == approx(1, abs=0.15)
    assert wrong["calibration_error"] == approx(distance, rel=0.2)
    assert right["calibration_error"] < distance / 5


def test_a_quantile_has_its_pinball_loss_and_coverage_beside_the_best_constant_s():
    x, noise = np.random.default_rng(0).normal(size=(2, 50_000))
    loss, y, predicted = Loss.named("quantile", 0.9), 500 + x + noise, 501.28 + x
    ours, baseline = metrics(loss, scored(loss, predicted, y).of_all())
    assert ours["pinball_loss"] == approx(sk.mean_pinball_loss(y[1:], predicted[1:], alpha=0.9))
    assert ours["coverage"] == approx(np.mean(y[1:] <= predicted[1:]))
    best = sk.mean_pinball_loss(y, np.full(len(y), np.quantile(y, 0.9)), alpha=0.9)
    assert (baseline["pinball_loss"], baseline["coverage"]) == approx((best, 0.9), rel=0.02)


def test_counts_have_their_deviance():
    random = np.random.default_rng(0)
    loss, y = Loss.named("poisson"), random.poisson(rates := random.lognormal(-1, 1, 50_000))
    ours, baseline = metrics(loss, scored(loss, np.log(rates), y).of_all())
    assert ours["deviance"] == approx(sk.mean_poisson_deviance(y[1:], rates[1:]))
    constant = sk.mean_poisson_deviance(y, np.full(len(y), y.mean()))
    assert baseline["deviance"] == approx(constant, rel=0.01)


def test_a_row_without_a_score_counts_for_neither():
    loss, y = Loss.named("squared"), np.array([0, 2, 100, 36.0])
    ours, baseline = metrics(loss, scored(loss, np.array([0, 1, np.nan, 33]), y).of_all())
    assert (ours["mae"], baseline["mae"]) == approx((2, 2))


@pytest.mark.parametrize("rows", [23_456, 45_000, 46_999])
def test_recent_scores_are_rid_of_a_huge_error_and_do_not_depend_on_batches(rows):
    errors = np.where(np.arange(rows) < rows - 8800, 0.0, 1.0)
    errors[rows - 11_300] = 1e50
    loss = Loss.named("squared")
    whole, pieces = (scored(loss, errors, np.zeros(rows), at_once=n) for n in (rows, 333))
    assert 0.78 < metrics(loss, whole.of_latest(10_000))[0]["mae"] < 0.98
    assert whole.model_dump_json() == pieces.model_dump_json()


@pytest.mark.parametrize("partitions", [1, 3, 12, 48])
def test_recent_scores_are_of_the_topic_s_latest_rows(partitions):
    topic = Topic(partitions=partitions, forgetting="never").send(line(100_000, noise=3))
    report = topic.send(line(14_000, seed=1)).report()
    assert report.recent_scores["rmse"] == approx(1, rel=0.05)
    assert report.recent_baseline_scores["rmse"] == approx(5**0.5, rel=0.05)
    assert report.scores["rmse"] > 2.7


@pytest.mark.parametrize("share", [0.0, 0.02, 0.3])
def test_a_partition_counts_by_its_share_of_recent_rows(share):
    topic = Topic(partitions=3, forgetting="never").send(line(20_000, noise=5), keys=2)
    keys = np.random.default_rng(0).choice(3, 60_000, p=[(1 - share) / 2] * 2 + [share])
    x, errors = np.random.default_rng(1).normal(size=(2, len(keys)))
    rows = pl.DataFrame({"x": x, "y": 2 * x + 1 + errors * np.where(keys == 2, 5, 1)})
    found = topic.send(rows, keys).report().recent_scores["rmse"]
    assert found == approx((1 + 24 * share) ** 0.5, rel=0.06)


@pytest.mark.parametrize(
    ("loss", "name"), [("logistic", "auc"), ("poisson", "deviance"), ("quantile", "coverage")]
)
def test_streams_and_files_report_the_scores_of_their_loss(loss, name):
    frame = generated(loss, 6000)
    streamed, fitted = live(frame, loss=loss), fit(frame, loss=loss, partitions=3)
    assert streamed.recent_scores == approx(streamed.scores)
    assert fitted.recent_scores == fitted.scores
    assert fitted.scores[name] == approx(streamed.scores[name], rel=0.1)
    assert name in fitted.first_epoch_scores and name in fitted.baseline_scores


def test_a_stream_is_shown_with_its_recent_scores_first_and_with_its_changes():
    topic = Topic().send(line(3000))
    topic.partitions[0].state.model.latest_changes = [Change(offset=1234, time_ms=86_400_000)]
    starts = [text.partition(" rmse")[0] for text in _describe(topic.report())]
    assert starts.index("recent rows:") + 1 == starts.index("all rows:")
    assert "A change at offset 1234 of partition 0, 1970-01-02T00:00:00Z." in starts
    assert sum(text.startswith("rmse") for text in _describe(fit(line(3000)))) == 1
