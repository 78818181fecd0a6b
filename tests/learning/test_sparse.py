"""Sparse numbers mean what dense ones do, and a row costs what it holds."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

from streamsgd import Model
from streamsgd.engine import partitions, planning
from streamsgd.formats.decoder import Decoder
from streamsgd.learning.layout import HASH_BUCKETS
from streamsgd.model.export import export_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published
from tests.support.streams import Topic, as_messages, line


def keyed(rows, keys, each, centre=0.0, seed=0):
    """Messages with a few of many keys. An absent one counts as being at its mean."""
    slopes, random = np.random.default_rng(keys).normal(size=keys), np.random.default_rng(seed)
    for _ in range(rows):
        drawn, values = random.choice(keys, each, replace=False), random.normal(size=each)
        y = 5 + slopes[drawn] @ values + random.normal(0, 0.1)
        yield dict(zip(map("k{}".format, drawn), (values + centre).tolist(), strict=True)) | {
            "y": y
        }


def layout_of(topic):
    return topic.partitions[0].state.model.learner.layout


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_sparse_numbers_give_the_batch_fit_with_their_means_imputed(count, standardize):
    rows = [row | {"x": i % 7} for i, row in enumerate(keyed(4000, 60, 3, centre=100))]
    topic = Topic(partitions=count, standardize=standardize).send(rows)
    assert (layout_of(topic).dense, len(layout_of(topic).numbers)) == (1, 61)
    frame = pl.DataFrame(rows, infer_schema_length=None).fill_null(strategy="mean")
    names = sorted(set(frame.columns) - {"y"})
    best = np.linalg.lstsq(np.column_stack((np.ones(4000), frame[names])), frame["y"])[0]
    report = topic.report()
    assert [report.intercept, *map(report.coefficients.get, names)] == approx(best, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}, {"standardize": False}], ids=str)
@pytest.mark.slow
def test_thousands_of_keys_are_learned_and_scored_at_the_cost_of_those_in_a_row(options):
    rows, later = list(keyed(60_000, 2000, 10)), list(keyed(500, 2000, 10, seed=1))
    model, topic = Model(**options), Topic(**options)
    model.learn_many(rows)
    for part in np.array_split(np.array(rows[::1]), 7):
        topic.send([dict(reversed(row.items())) for row in part])
    assert model.report().coefficients == topic.report().coefficients
    assert (layout_of(topic).dense, len(layout_of(topic).numbers)) == (0, 2000)
    predictor = Predictor(export_of(Published([topic.partitions[0].state])))
    table = Decoder().decode(as_messages(later))
    served = predictor.predict_table(table).values
    assert len(table.values) == 500 * 11
    assert served.tolist() == model.predict_many(later).tolist() == [*map(model.predict_one, later)]
    assert np.std(served - [row["y"] for row in later]) < 0.5  # of 3.2 without a model


@pytest.mark.slow
def test_a_hashed_column_keeps_no_id_and_little_for_each_bucket():
    ids = pl.Series("id", [f"customer-{n:012}" for n in range(150_000)])
    topic = Topic(categorical=["id"]).send(line(150_000).with_columns(ids))
    assert set(layout_of(topic).labels["id"]) <= set(map(str, range(HASH_BUCKETS)))
    assert len(topic.stored()[0]) < 50 * 150_000


@pytest.mark.parametrize("count", [1, 6])
def test_what_is_held_for_a_plan_is_bounded_in_bytes(count, monkeypatch):
    for module in (planning, partitions):
        monkeypatch.setattr(module, "MOST_HELD_BYTES", 100_000)
    topic = Topic(partitions=count, ignore=["text"])
    for part in line(300).with_columns(text=pl.lit("a" * 1000)).iter_slices(12):
        topic.send(part)
        assert sum(partition.held_bytes for partition in topic.partitions) < 100_000
    assert (topic.report().provisional, topic.report().rows_learned) == (False, 300)


@pytest.mark.parametrize("spell", [bool, str, float])
def test_a_sparse_number_is_the_same_however_it_is_spelled(spell):
    def rows(spell):
        flags = [{"q": spell(i // 50 % 2)} if i % 50 == 0 else {} for i in range(3000)]
        return [{"x": i % 7, "y": i % 7 + i // 50 % 2 * len(q)} | q for i, q in enumerate(flags)]

    plain, spelled = Model(), Model()
    plain.learn_many(rows(int))
    spelled.learn_many(rows(int)[:1500] + rows(spell)[1500:])
    expected = plain.predict_many(rows(int)).tolist()
    assert spelled.predict_many(rows(spell)).tolist() == expected
    assert spelled.predict_one(rows(spell)[50]) == expected[50]
    assert Topic().send(rows(spell)).report().coefficients["q"] == approx(1, abs=1e-3)


def test_a_rare_date_is_told_by_all_of_its_sample():
    dates = {i: {"ship_date": 20240101 + i % 27 if i else 0} for i in range(0, 3000, 50)}
    rows = [{"x": i % 7, "y": i % 11} | dates.get(i, {}) for i in range(3000)]
    assert list(Topic().send(rows).report().coefficients) == ["x"]
