"""When terms are chosen, and that the model does not depend on it."""

import pickle

import numpy as np
import polars as pl
import pytest

from streamsgd import Model
from streamsgd.engine import choosing
from streamsgd.engine.sampling import Log
from streamsgd.errors import UsageError
from streamsgd.model.export import export_of
from streamsgd.model.published import Published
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


def model_of(topic):
    return Model.of(export_of(Published(partition.state for partition in topic.partitions)))


def test_a_retyped_column_costs_only_its_own_terms_when_the_log_is_gone():
    frame = bent(2400).with_columns(shop=pl.int_range(2400) % 5)
    frame = frame.with_columns(y=pl.col("y") + (pl.col("shop") == 2), shop=pl.col("shop").cast(str))
    topic = Topic(terms="auto").send(frame[:2200]).expire()
    assert "shop" in topic.report().terms
    topic.send(frame[2200:].with_columns(shop=pl.col("shop").replace("4", "L4")))
    assert (topic.report().rows_learned, "shop" in topic.report().terms) == (2400, False)
    assert error_of(model_of(topic), frame[:2000].filter(pl.col("shop") != "4")) < 0.65


def test_no_choice_is_made_that_would_lose_much_of_what_was_learned():
    frame, topic = bent(3000), Topic(terms="auto")
    topic.send(frame[:900]).expire()
    exported = model_of(topic)
    exported.learn_many(frame[900:])
    assert topic.send(frame[900:]).report().rows_learned == exported.report().rows_learned == 3000


def test_a_replay_after_live_rows_is_sampled_once():
    topic = Topic(terms="auto").send(bent(3, seed=1)).replay(bent(600), epochs=4)
    assert plan_of(topic).is_final
    assert plan_of(topic).terms.size < 200
    assert error_of(model_of(topic)) < 0.6


def test_an_unlabelled_start_is_passed_over(monkeypatch):
    monkeypatch.setattr(choosing, "MOST_MESSAGES", 1000)
    topic = Topic(terms="auto").send(bent(20)).send(bent(2500).drop("y")).send(bent(1000))
    assert error_of(model_of(topic)) < 0.6


def test_written_terms_that_stop_fitting_stay_as_they_are(caplog):
    frame = bent(300).with_columns(tip=pl.col("x") ** 3)
    topic = Topic(terms="curve(tip)").send(frame).send(bent(4000, seed=1))
    assert (topic.report().terms, topic.report().rows_learned) == ("curve(tip)", 4300)
    assert "The terms stay as they are" in caplog.text


def test_a_mistake_in_the_terms_is_named_and_loses_no_row():
    model = Model(terms="curve(xx)")
    with pytest.raises(UsageError, match='"xx" is not a feature'):
        model.learn_many(bent(300))
    assert model.report().rows_learned == 300


def test_what_only_a_later_choice_rejects_is_reported():
    at = ["soon"] * 60 + [f"2026-03-{1 + i % 28:02}T{i % 24:02}:10:00" for i in range(1940)]
    frame, topic, reasons = bent(2000).with_columns(at=pl.Series(at)), Topic(terms="auto"), []
    for part in frame.iter_slices(250):
        reasons += topic.send(part).reasons()
        topic.restart()
    assert len(reasons) == topic.report().rows_rejected == 60


def test_awkward_numbers_keep_what_a_line_learns():
    random, frame = np.random.default_rng(0), bent(1000)
    created, took = np.sort(random.uniform(1.6e9, 1.7e9, 1000)), random.uniform(8e8, 3e9, 1000)
    frame = frame.with_columns(
        created_at=created.round(), response_time=took.round(),
        faded=np.exp(-random.exponential(250, 1000)),
        order=pl.int_range(1000).clip(1).hash().cast(str) + "x",
        y=pl.col("y") + created / 1e7 + took / 1e8,
    )  # fmt: skip
    model = Model(terms="auto")
    model.learn_many(frame)
    assert error_of(model, frame) < 0.6
    assert model.report().columns["order"].kind == "ignored"
    assert np.isfinite(model.predict_one(frame.row(0, named=True) | {"response_time": 5e7}))


@pytest.mark.slow
def test_a_sample_that_a_change_cut_short_is_not_the_last(monkeypatch):
    monkeypatch.setattr(choosing, "_ENOUGH_EXAMPLES", 900)
    frame = bent(2100).with_columns(y=pl.col("y") * (pl.int_range(2100) - 499.5).sign())
    backlog, trickle = (Topic(partitions=2, terms="auto") for _ in range(2))
    backlog.send(frame)
    for part in frame.iter_slices(700):
        trickle.send(part)
    assert (plan_of(backlog).sampled, plan_of(backlog).is_final) == (2000, True)
    assert trickle.stored() == backlog.stored()
    assert "x*zone" in backlog.report().terms


@pytest.mark.parametrize("name", ["age", "created_at", "text"])
def test_a_trend_goes_on_for_a_while_and_no_further(name):
    day = np.linspace(0, 200, 1600)
    frame = bent(1600).with_columns(
        pl.Series(name, 1.76e9 + day * 86_400), y=pl.col("y") + day / 10
    )
    frame = frame.with_columns(pl.col(name) - 1.76e9 * (name == "age"))
    far = "2100-01-01T00:00:00" if name == "text" else 4e9
    if name == "text":
        frame = frame.with_columns(pl.from_epoch(pl.col(name).cast(int)).cast(str))
    model = Model.of(export_of(fitting(frame[:1200], terms="auto")[0]))
    assert error_of(model, frame[1200:]) < 0.8
    assert model.predict_one({name: far, "x": 0, "zone": "a"}) < 25


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("hour(km)", '"km" is no time, so it has no hour.$'),
        ("curve(at)", r'"at" is a time. Use its hour\(\)'),
        ("order_id*km", '"order_id" is left out as an id.* --numeric'),
        ("km +", "missing at the end[.]$"),
    ],
)
def test_a_term_of_the_wrong_kind_of_field_says_what_the_field_is(text, mistake):
    at = [f"2026-03-01T{i % 24:02}:{i // 24:02}:00" for i in range(300)]
    frame = bent(300).with_columns(at=pl.Series(at), km=pl.col("x") + 9, order_id=pl.int_range(300))
    with pytest.raises(UsageError, match=mistake):
        Model(terms=text).learn_many(frame)


def test_an_effect_counts_the_rows_that_a_cross_leaves_out():
    shop = np.arange(1500) % 150
    frame = bent(1500).with_columns(shop=pl.Series(shop).cast(str) + "s")
    frame = frame.with_columns(y=4 * pl.col("x") + np.cos(shop) * 3 + pl.col("y") / 10)
    effects = Topic(terms="x*shop").replay(frame).report().effects
    assert (effects["x"], effects["shop"]) == pytest.approx((4, 3 / 2**0.5), rel=0.1)
