"""When terms are chosen, and that the model does not depend on it."""

import pickle

import numpy as np
import polars as pl
import pytest

from streamsgd import Model
from streamsgd.engine.choosing import Log
from tests.support.streams import Topic, fitting


def bent(rows, seed=0):
    random = np.random.default_rng(seed)
    x, zone = random.normal(size=rows), random.integers(3, size=rows)
    y = np.abs(x) * (1 + 2 * zone) + random.normal(0, 0.5, rows)
    return pl.DataFrame({"x": x, "zone": np.array(list("abc"))[zone], "y": y})


def error_of(model, frame=None):
    frame = bent(2000, seed=9) if frame is None else frame
    return np.sqrt(np.mean((model.predict_many(frame.drop("y")) - frame["y"].to_numpy()) ** 2))


def plan_of(topic):
    return topic.partitions[0].state.features.plan


def test_a_live_model_serves_from_its_first_rows_and_then_bends():
    model, frame = Model(terms="auto"), bent(1200)
    model.learn_many(frame[:50])
    assert 1.5 < error_of(model) < 3
    model.learn_many(frame[50:])
    assert error_of(model) < 0.6
    assert model.report().rows_learned == 1200


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_trickle_with_restarts_ends_as_a_backlog_does(partitions):
    frame = bent(2400)
    backlog, trickle = (Topic(partitions=partitions, terms="auto") for _ in range(2))
    backlog.send(frame)
    for part in frame.iter_slices(300):
        trickle.send(part).restart()
    assert plan_of(backlog).sampled == 2000
    assert trickle.stored() == backlog.stored()


def test_a_stored_model_chooses_again_from_all_its_rows(tmp_path):
    frame, unbroken, model = bent(1100), Model(terms="auto"), Model(terms="auto")
    unbroken.learn_many(frame)
    model.learn_many(frame[:300])
    model = pickle.loads(pickle.dumps(model))
    model.learn_many(frame[300:600])
    model.save(tmp_path / "model.json")
    model = Model.load(tmp_path / "model.json")
    for row in frame[600:].iter_rows(named=True):
        model.learn_one(row)
    assert model.report() == unbroken.report()


def test_a_replay_is_chosen_for_once_and_as_fit_does():
    frame = bent(900)
    topic = Topic(partitions=2, terms="auto").replay(frame, epochs=2)
    fitted, _ = fitting(frame, terms="auto", partitions=2, epochs=2)
    assert plan_of(topic).is_final
    assert plan_of(topic) == fitted.plan


def test_the_sample_has_rows_of_partitions_that_differ():
    frame = bent(3000)
    keys = frame["zone"].replace_strict({"a": 0, "b": 1, "c": 2}).to_numpy()
    terms = plan_of(Topic(partitions=4, terms="auto").send(frame, keys)).terms.terms
    assert any(len(term.axes) == 2 for term in terms)


def test_terms_are_chosen_anew_when_a_column_changes_its_type():
    frame = bent(1500).with_columns(shop=(pl.int_range(1500) % 5).cast(pl.String))
    frame = frame.with_columns(y=pl.col("y") + 5 * (pl.col("shop") == "2"))
    topic = Topic(terms="auto").send(frame[:1100])
    topic.send(frame[1100:].with_columns(shop=pl.col("shop").replace("4", "L4")))
    assert plan_of(topic).roles["shop"].kind == "category"
    assert any(len(term.axes) == 2 for term in plan_of(topic).terms.terms)
    assert topic.report().rows_learned == 1500


def test_what_rollbacks_skipped_is_not_sampled():
    log = Log.at([(40, 60), (5, 20), (70, 70)], 10, 100, lambda *span: [span])
    assert (log.size, list(log.first(30))) == (60, [(20, 40), (60, 70)])
