import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from streamsgd import Model
from streamsgd.errors import UsageError
from streamsgd.model.export import export_of
from streamsgd.model.published import Published
from tests.api.support import LOSSES, learned_as_messages, python_blocks, rows_for
from tests.support.streams import Topic

OPTIMIZERS = [{}, {"alpha": 0.01}, {"alpha": 0.01, "average": True}, {"optimizer": "adaptive"}]


def bits(model):
    return model._stream.state.model_dump(mode="json")


def roughened(rows):
    rows[1100]["a"], rows[1150]["a"], rows[1151]["a"] = "n/a", 1e200, "48.5"
    rows[1200]["y"], rows[1250] = None, {"y": rows[1250]["y"]}
    rows[1300]["zone"] = "new"
    for row in rows[1400::2]:
        row["late"] = {"nested": row["a"] % 1}
    for row in rows[1320::9]:
        row["b"] = None
    return rows


@pytest.mark.parametrize("settings", OPTIMIZERS, ids=str)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("zones", [0, 3])
@pytest.mark.slow
def test_single_rows_give_the_bits_of_learn_with_or_without_predictions(settings, loss, zones):
    rows, settings = roughened(rows_for(loss, zones=zones)), settings | {"epoch_size": 130}
    expected = learned_as_messages(rows, **settings).model_dump(mode="json")
    for every in (1, 7, len(rows)):
        model = Model(**settings)
        for i, row in enumerate(rows):
            if i % every == 0 and i > 980:
                model.predict_one(rows[0], impute=True)
            model.learn_one(row)
        assert bits(model) == expected
    assert model.report().rows_rejected == 3
    assert model.rejections[0] == 'row 1100: "a" is "n/a", not a number'


@pytest.mark.parametrize(
    "convert",
    [list, pl.DataFrame, pd.DataFrame, lambda rows: pd.DataFrame(rows).convert_dtypes()],
    ids=["dicts", "polars", "pandas", "nullable pandas"],
)
def test_batches_give_the_bits_of_learn(convert):
    rows, model = rows_for("logistic", gaps=True), Model()
    for start in range(0, len(rows), 400):
        model.learn_many(convert(rows[start : start + 400]))
    assert bits(model) == learned_as_messages(rows).model_dump(mode="json")
    np.testing.assert_array_equal(model.predict_many(convert(rows)), model.predict_many(rows))


def test_arrays_give_the_bits_of_learn():
    X = np.random.default_rng(0).normal(size=(2500, 12))
    y = X.sum(axis=1)
    X[1500, 3], X[2100, 4], y[2200] = np.nan, 1e200, np.nan
    rows = [
        {f"c{j}": v for j, v in enumerate(x, 1)} | {"y": t}
        for x, t in zip(X.tolist(), y.tolist(), strict=True)
    ]
    model = Model(alpha=0.01, epoch_size=700)
    for part in np.array_split(np.arange(len(y)), 9):
        model.learn_many(X[part], y[part])
    assert bits(model) == learned_as_messages(rows, alpha=0.01, epoch_size=700).model_dump(
        mode="json"
    )


@pytest.mark.parametrize(
    "settings", [*OPTIMIZERS, {"l2": 30}, {"l2": 30, "standardize": False}, {"l1": 5}], ids=str
)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("zones", [0, 3, 12])
def test_a_single_prediction_is_the_served_model_after_every_row(settings, loss, zones):
    rows, model = rows_for(loss, 1010, zones), Model(**settings)
    rows[1005].pop("zone", None)
    model.learn_many(rows[:1000])
    for row in rows[1000:]:
        expected = model.predictions(rows[:1]).values[0]
        assert model.predict_one(rows[0]) == expected
        for _ in range(3):
            model.learn_one(row)
            single = model.predict_one(rows[0])
        assert single == model.predictions(pl.DataFrame(rows[:1])).values[0]


@pytest.mark.parametrize("settings", [{}, {"l2": 3}], ids=str)
def test_predicting_before_each_row_changes_no_bit_when_the_world_changes(settings):
    x, noise = np.random.default_rng(0).normal(size=(2, 1600)).tolist()
    rows = [{"x": x[i], "y": (2 if i < 1200 else 1.8) * x[i] + noise[i] / 10} for i in range(1600)]
    model = Model(**settings)
    for i, row in enumerate(rows):
        model.learn_one(row)
        single = model.predict_one(row)
        if i > 1200 and i % 10 == 0:
            assert single == model.predictions([row]).values[0]
    assert model.report().changes > 0
    assert bits(model) == learned_as_messages(rows, **settings).model_dump(mode="json")


def test_single_predictions_follow_a_change_and_survive_dependent_columns():
    rng, model = np.random.default_rng(0), Model()
    for i, x in enumerate(rng.normal(size=1400).tolist()):
        row = {"x": x, "same": 7.3} | ({"twin": 2 * x} if i > 1300 else {})
        model.learn_one(row, (2 if i < 1100 else -2) * x + rng.normal(0, 0.1))
        if i % 20 == 19 and i > 1000:
            assert model.predict_one(row) == model.predictions([row]).values[0]
    assert model.predict_one({"x": 1, "twin": 2, "same": 7.3}) == pytest.approx(-2, abs=0.1)


@pytest.mark.parametrize("loss", LOSSES)
def test_predicting_before_learning_works_from_the_first_row(loss):
    model = Model() if loss in ("squared", "logistic") else Model(loss=loss)
    assert model.report().rows_learned == 0
    for row in rows_for(loss, 60):
        target = row.pop("y")
        assert np.isfinite(model.predict_one(row))
        model.learn_one(row, target)
    assert (model.report().rows_learned, model.report().loss) == (60, loss)


@pytest.mark.parametrize("stop", [300, 1200])
def test_a_saved_or_pickled_model_goes_on_to_the_same_bits(tmp_path, stop):
    rows, model = rows_for(gaps=True), Model()
    model.learn_many(rows[:stop])
    model.save(tmp_path / "model.json")
    for twin in (Model.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        twin.learn_many(rows[stop:])
        assert bits(twin) == learned_as_messages(rows).model_dump(mode="json")


def test_weights_may_begin_at_any_row():
    rows, model = rows_for(), Model()
    weights = [3.0 if i % 500 == 499 else None for i in range(len(rows))]
    for row, weight in zip(rows, weights, strict=True):
        model.learn_one(row, weight=weight)
    weighted = [row | {"w": weight or 1} for row, weight in zip(rows, weights, strict=True)]
    assert bits(model)["model"]["learner"] == learned_as_messages(
        weighted, weight="w"
    ).model.learner.model_dump(mode="json")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Model(alpah=1), 'Did you mean "alpha"'),
        (lambda: Model("price").learn_one({"prize": 1, "x": 2}), 'Did you mean "prize"'),
        (lambda: Model("price").learn_many(pl.DataFrame({"x": [1]})), 'the target "price"'),
        (lambda: Model().learn_one([1, 2], 3), "A row is a dict"),
        (lambda: Model().learn_many(np.ones(3), np.ones(3)), "reshape"),
        (lambda: Model().learn_many(np.ones((3, 1)), np.ones(2)), "X has 3 rows, and y has 2"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_an_array_is_not_taken_for_named_features():
    model = Model()
    model.learn_many(rows_for(count=50, zones=0))
    with pytest.raises(UsageError, match="doesn't tell which"):
        model.learn_many(np.ones((3, 2)), np.ones(3))


def test_an_array_of_another_width_is_refused():
    model = Model()
    model.learn_many(np.eye(3), [1, 2, 3])
    with pytest.raises(UsageError, match="X has 4 columns"):
        model.predict_many(np.ones((1, 4)))


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, streamsgd; assert not {'numpy', 'polars', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manual_s_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in python_blocks("python.md"):
        exec(block, {})
    assert Model.load("model.json").predict_one({"rooms": 2, "zone": "south"}) == pytest.approx(1e5)


def test_names_may_be_listed_as_on_the_command_line():
    assert Model(ignore='a, b,"c,d"').settings.ignore == ("a", "b", "c,d")


def test_a_pandas_row_is_learned_and_a_lone_value_is_no_column():
    frame, model = pd.DataFrame({"size": [1.0, 2.0, 4.0], "y": [3.0, 5.0, 9.0]}), Model()
    for _, row in frame.iterrows():
        model.learn_one(row)
    assert model.predict_one({"size": 3}) == pytest.approx(7)
    with pytest.raises(UsageError, match="y must have a value for each row"):
        model.learn_many(frame, "y")
    with pytest.raises(UsageError, match='"size" must have a value for each row'):
        model.predict_many({"size": 3})


@pytest.mark.parametrize(("first", "others"), [([1], "north"), ([1], 2.5), ("north", 2.5)], ids=str)
def test_single_rows_equal_a_batch_after_partitions_typed_a_late_field_differently(first, others):
    rows = rows_for(count=2400, zones=0)
    topic = Topic(partitions=2).send(rows[:2200])
    topic.send([rows[0] | {"late": first}], 0).send([rows[0], rows[1] | {"late": others}], 1)
    export = export_of(Published(partition.state for partition in topic.partitions))
    later = [row | {"late": others} for row in rows[2200:]]
    single, batch = Model.of(export), Model.of(export)
    for row in later:
        single.learn_one(row)
        single.predict_one(row, impute=True)
    batch.learn_many(later)
    assert bits(single) == bits(batch)


@pytest.mark.parametrize("zones", [0, 3])
def test_every_way_to_ask_a_provisional_model_gives_the_same_answer(zones, tmp_path):
    rows, model = rows_for("logistic", 1040, zones), Model()
    for i, row in enumerate(rows):
        model.learn_one(row | {"y": int(i >= 600 and row["y"] == "yes")})
        single = model.predict_one(row, impute=True)
        if i % 97 == 0 or 598 < i < 612:
            assert single == model.predict_many([row], impute=True)[0]
            assert single == model.predictions(pl.DataFrame([row]), impute=True).values[0]
        if i == 611:
            assert 0 < single < 1 and model.report().loss == "logistic"
            model.save(tmp_path / "model.json")
            assert Model.load(tmp_path / "model.json").predict_one(row) == single
