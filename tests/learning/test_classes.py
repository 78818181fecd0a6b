"""More than two classes, against scikit-learn's batch fit."""

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression

from streamsgd.errors import StreamsgdError
from streamsgd.features.profile import MOST_CLASSES
from streamsgd.formats.table import Table
from streamsgd.model.export import export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from tests.support.classes import of_classes
from tests.support.streams import Topic, checked_report, fit, fitting


def published(topic):
    return Published(partition.state for partition in topic.partitions)


def log_loss(model, frame):
    predictor = Predictor(export_of(model, with_state=False))
    found = predictor.predict_table(Table.of(frame.drop("y")), impute=True)
    own = [found.classes.index(label) for label in frame["y"]]
    return -np.log(found.values[np.arange(len(frame)), own]).mean()


def batch_log_loss(learned, held_out):
    both = pl.concat([learned, held_out]).drop("y")
    numbers = pl.col(pl.Float64)
    both = both.with_columns(((numbers - numbers.mean()) / numbers.std()).fill_nan(0))
    x = both.to_dummies(pl.selectors.string()).to_numpy()
    batch = LogisticRegression(max_iter=500).fit(x[: len(learned)], learned["y"])
    own = batch.classes_.searchsorted(held_out["y"].to_numpy())
    return -np.log(batch.predict_proba(x[len(learned) :])[np.arange(len(own)), own]).mean()


def public(load):
    x, y = load(return_X_y=True)
    frame = pl.DataFrame(x).with_columns(y=pl.Series([f"c{k}" for k in y]))
    return frame.sample(fraction=1, shuffle=True, seed=0)


TABLES = {
    "few": lambda: of_classes(12_000, 3),
    "sure": lambda: of_classes(10_000, 5, strength=12),
    "rare": lambda: of_classes(12_000, 8, rarity=5, shops=60),
    "many": lambda: of_classes(8000, 100),
    "wine": lambda: public(load_wine),
    "digits": lambda: public(load_digits),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_a_file_and_one_live_pass_are_as_good_as_the_batch_fit(name):
    frame = TABLES[name]()
    learned, held_out = frame[: len(frame) * 3 // 4], frame[len(frame) * 3 // 4 :]
    batch, (model, _) = batch_log_loss(learned, held_out), fitting(learned)
    assert model.verdict.name == "converged"
    assert log_loss(model, held_out) < 1.02 * batch
    assert log_loss(published(Topic(partitions=3).send(learned)), held_out) < 1.05 * batch


def test_neither_batches_nor_restarts_nor_reports_change_a_bit():
    frame = of_classes(6000, 4, shops=400).with_row_index()
    late = pl.col("index") > 3000
    frame = frame.with_columns(
        y=pl.when(late & (pl.col("x0") > 1.5)).then(pl.lit("late")).otherwise("y"),
        x1=pl.when(pl.col("index") % 7 > 0).then("x1"),
        extra=pl.when(late).then(pl.col("x2") ** 2),
    ).drop("index")
    whole, pieces = Topic(epoch_size=1000).send(frame), Topic(epoch_size=1000)
    for part in frame.iter_slices(701):
        pieces.send(part).report()
        pieces.restart()
    assert pieces.stored() == whole.stored()
    assert whole.report().labels == ("c0", "c1", "c2", "c3", "late")


def test_partitions_that_each_have_only_some_classes_merge():
    frame, held_out = of_classes(18_000, 4), of_classes(3000, 4, seed=1)
    keys = np.where(frame["y"] == "c3", 2, np.arange(len(frame)) % 2)
    topic = Topic(partitions=3).send(frame[:3000], 0).send(frame[3000:], keys[3000:])
    assert log_loss(published(topic), held_out) < 1.03 * batch_log_loss(frame, held_out)


@pytest.mark.parametrize("classes", [3, 5])
def test_a_class_that_comes_after_retention_in_one_partition_loses_nothing(classes):
    frame, held_out = (of_classes(n, classes, shops=20, seed=n) for n in (20_000, 3000))
    is_old = pl.col("y") != "c0"
    topic = Topic(partitions=2).send(frame[:12_000].filter(is_old)).expire()
    old, report = held_out.filter(is_old), topic.send(frame.filter(~is_old)[:40], 1).report()
    assert report.labels == tuple(f"c{k}" for k in range(classes))
    assert (report.rows_rejected, report.rows_learned > 6000) == (0, True)
    assert log_loss(published(topic), old) < 1.1 * batch_log_loss(
        frame[:12_000].filter(is_old), old
    )
    model = published(topic.send(frame[12_000:]))
    assert log_loss(model, held_out) < 1.1 * batch_log_loss(frame, held_out)


def test_a_stream_that_is_sorted_by_class_forgets_none():
    frame, held_out = of_classes(3000, 5), of_classes(3000, 5, seed=1)
    model = published(Topic().send(frame.sort("y")))
    assert log_loss(model, held_out) < 1.1 * batch_log_loss(frame, held_out)


def test_one_stray_third_is_rejected_and_one_that_keeps_coming_is_a_class():
    frame = of_classes(4000, 3)
    two, third = frame.filter(pl.col("y") != "c2"), frame.filter(y="c2")
    topic = Topic().send(two[:1500]).send(third[:1]).send(two[1500:])
    assert topic.report().labels == fit(pl.concat([two, third[:1]])).labels == ("c0", "c1")
    assert topic.reasons() == ['"y" is "c2", neither "c0" nor "c1"']
    report = topic.send(third[1:100]).report()
    assert (report.labels, report.rows_rejected) == (("c0", "c1", "c2"), 0)
    assert any("has more than two classes" in note for note in report.notes)


@pytest.mark.parametrize("typos", [8, 40])
def test_one_off_values_stay_strays(typos):
    frame, row = of_classes(1500, 2), pl.int_range(1500)
    is_typo = (row % 36 == 35) & (row < 36 * typos)
    frame = frame.with_columns(y=pl.when(is_typo).then(pl.format("typo {}", row)).otherwise("y"))
    for report in fit(frame), Topic().send(frame).report(), Topic().send(frame.reverse()).report():
        assert (report.labels, report.rows_rejected) == (("c0", "c1"), typos * (report.epochs or 1))
    report = fit(frame.with_columns(y=pl.when(row < 20).then(pl.lit("maybe")).otherwise("y")))
    assert "maybe" in report.labels and any('"maybe" keeps coming' in n for n in report.notes)


def test_many_classes_that_are_each_rare_are_no_strays():
    frame, row = of_classes(200, 2), pl.int_range(200)
    frame = frame.with_columns(y=pl.when(row < 40).then(pl.format("k{}", row // 2)).otherwise("y"))
    assert len(fit(frame).labels) == 22


def test_a_files_two_classes_can_be_joined_by_a_third_from_the_stream():
    frame = of_classes(3000, 3)
    topic = Topic(partitions=2).replay(frame.filter(pl.col("y") != "c2"), epochs=2)
    assert topic.send(frame).report().labels == ("c0", "c1", "c2")


def test_whole_numbers_are_classes_only_if_logistic_loss_is_named():
    frame = of_classes(600, 12).with_columns(pl.col("y").str.slice(1).cast(int))
    assert fit(frame).loss == "squared"
    for report in fit(frame, loss="logistic"), Topic(loss="logistic").send(frame).report():
        assert report.labels == tuple(map(str, range(12)))
    with pytest.raises(StreamsgdError, match="Leave --loss out"):
        fit(frame.with_columns(y=pl.col("x0")), loss="logistic")


def test_classes_past_the_limit_are_refused():
    frame = of_classes(1500, 3)
    more = frame[:MOST_CLASSES].with_columns(y=pl.format("new {}", pl.int_range(MOST_CLASSES)))
    with pytest.raises(StreamsgdError, match="more than 200 values, the limit on classes"):
        fit(pl.concat([frame, more]))
    topic = Topic().send(frame).send(more)
    assert len(topic.report().labels) == MOST_CLASSES
    assert topic.reasons() == [
        f'"y" is "new {k}", a new class, and the model has its limit of 200'
        for k in (197, 198, 199)
    ]


def test_options_that_are_only_for_two_classes_are_named():
    with pytest.raises(StreamsgdError, match="--l1 is only for two"):
        fit(of_classes(100, 3), l1=1.0)


def test_scores_are_those_of_later_rows_beside_the_baselines():
    frame = of_classes(15_000, 4, rarity=2)
    topic, shares = Topic().send(frame), frame["y"].value_counts()["count"].to_numpy() / len(frame)
    report, model = topic.report(), published(topic)
    assert report.scores.keys() == report.recent_scores.keys() == {"log_loss", "accuracy"}
    assert report.recent_scores["log_loss"] == pytest.approx(log_loss(model, frame[5000:]), 0.02)
    baseline = {"log_loss": -(shares * np.log(shares)).sum(), "accuracy": shares.max()}
    assert report.baseline_scores == pytest.approx(baseline, 0.01)
    assert report.scores["accuracy"] > 1.2 * shares.max()
    assert report.changes == 0


def test_a_change_is_followed():
    swapped = pl.col("y").replace({"c0": "c1", "c1": "c0"})
    after, held_out = (of_classes(3000, 4, seed=s).with_columns(swapped) for s in (1, 2))
    topic = Topic().send(of_classes(10_000, 4)).send(after)
    assert topic.report().changes >= 1
    assert log_loss(published(topic), held_out) < 1.05 * batch_log_loss(after, held_out)


@pytest.mark.slow
def test_terms_find_what_lines_cannot():
    random = np.random.default_rng(0)
    x, z = random.normal(size=(2, 8000))
    scores = np.column_stack((2 * x * z, x * x - 1, 2 * np.sin(2 * z)))
    classes = (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
    frame = pl.DataFrame({"x": x, "z": z, "y": [f"c{k}" for k in classes]})
    best = np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(x)), classes]
    model, _ = fitting(frame[:6000], terms="auto")
    assert log_loss(model, frame[6000:]) < 1.08 * best[6000:].mean()
    assert "x*z" in checked_report(model).effects
