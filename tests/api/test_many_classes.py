"""More than two classes, through every interface."""

import io
import json
import pickle

import numpy as np
import polars as pl
import pytest
from pytest import approx
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from streamsgd import Model
from streamsgd.model.export import export_of
from streamsgd.sklearn import Classifier
from tests.api.support import python_blocks, streamsgd
from tests.support.classes import of_classes
from tests.support.clients import consume, produce
from tests.support.streams import fitting
from tests.web.processes import Running

ROWS, NEW = of_classes(1500, 4, shops=5), of_classes(20, 4, shops=5, seed=1).drop("y")
CLASSES = "c0", "c1", "c2", "c3"
COLUMNS = [f"probability_{label}" for label in CLASSES]


@pytest.mark.parametrize("terms", [None, "x0 + x1 + x2*shop + x3"])
def test_a_model_and_its_file_give_the_same_probabilities(tmp_path, terms):
    model, path, documented = Model(terms=terms), tmp_path / "model.json", {}
    model.learn_many(ROWS)
    model.save(path)
    chances = model.predict_many(NEW)
    assert (model.classes, chances.sum(axis=1)) == (CLASSES, approx(1))
    exec(python_blocks("model-file.md")[0], documented)
    for row, own in zip(NEW.to_dicts(), chances, strict=True):
        wanted = approx(dict(zip(CLASSES, own, strict=True)))
        assert model.predict_one(row) == wanted
        assert documented["predict"](path, row) == wanted
    for copy in Model.load(path), pickle.loads(pickle.dumps(model)):
        assert copy.predict_many(NEW) == approx(chances)
    found = model.predictions(NEW)
    assert [sum(parts.values()) for parts in model.explain(NEW)] == approx(found.scores.max(axis=1))
    assert found.intervals() is None


@pytest.mark.parametrize("terms", [None, "curve(x0) + x1*x2 + x3"])
def test_records_of_plain_numbers_are_scored_and_explained_as_a_table_is(terms):
    model, new = Model(terms=terms), NEW.drop("shop")
    model.learn_many(ROWS.drop("shop"))
    assert model.predict_many(new.to_dicts()) == approx(model.predict_many(new))
    assert model.explain(new.to_dicts()) == model.explain(new)


def test_an_exported_model_holds_no_row_and_can_learn_a_new_class():
    export, old = export_of(fitting(ROWS)[0]), of_classes(1000, 4, shops=5, seed=2)
    assert not np.isin(ROWS["x0"], export.checkpoint().model.learner.optimizer.memory.values).any()
    model = Model.of(export)
    model.learn_many(ROWS[:30].with_columns(y=pl.lit("new")))
    assert 0.01 < model.predict_many(old)[:, -1].mean() < 0.15


def test_each_row_is_an_update_and_may_bring_a_class():
    model, row = Model(), NEW.row(0, named=True)
    model.learn_many(ROWS)
    before = model.predict_one(row)
    model.learn_one(row, "C2")
    assert model.predict_one(row)["c2"] > before["c2"]
    model.learn_one(row, "another")
    assert [*model.predict_one(row)] == ["another", *CLASSES]


def test_the_classifier_is_scikit_learns_given_its_penalty():
    x, y = StandardScaler().fit_transform(ROWS.drop("y", "shop")), ROWS["y"].to_numpy()
    ours, theirs = Classifier(l2=1).fit(x, y), LogisticRegression(tol=1e-8).fit(x, y)
    assert ours.predict_proba(x) == approx(theirs.predict_proba(x), abs=0.003)
    assert ours.coef_ == approx(theirs.coef_, abs=0.02)
    assert ours.intercept_ == approx(theirs.intercept_, abs=0.02)
    live = Classifier().partial_fit(x, y, classes=["absent", *CLASSES])
    assert live.predict_proba(x)[:, 1:] == approx(theirs.predict_proba(x), abs=0.2)
    assert (live.predict(x) == theirs.predict(x)).mean() > 0.9


def test_a_model_names_two_classes_too():
    model = Model()
    assert model.classes == ()
    model.learn_many({"x": [0.5, 1.5] * 20, "y": ["yes", "no"] * 20})
    assert model.classes == ("no", "yes")


def test_the_classifier_takes_no_class_for_a_stray():
    y = np.append(np.arange(299) % 2, 2)
    x = np.column_stack((y == 2, np.arange(300) % 7))
    assert Classifier().fit(x, y).predict(x)[-1] == 2


@pytest.mark.slow
def test_a_file_is_fitted_scored_and_served(tmp_path):
    rows, new, path = tmp_path / "rows.csv", tmp_path / "new.csv", tmp_path / "model.json"
    ROWS.write_csv(rows)
    NEW.write_csv(new)
    shown = streamsgd("fit", rows, "--target", "y", "-o", path).stdout
    assert ["y", *CLASSES] in [line.split() for line in shown.splitlines()]
    scored = pl.read_csv(io.StringIO(streamsgd("predict", new, "--model", path).stdout))
    assert scored.columns == [*NEW.columns, "predicted_label", *COLUMNS, "unscored_reason"]
    chances = scored[COLUMNS].to_numpy()
    assert scored["predicted_label"].to_list() == [CLASSES[k] for k in chances.argmax(axis=1)]
    with Running("serve", "--model", path, "--port", 0) as server:
        answer = server.http.post("/predict?explain=true", json=NEW.to_dicts()).json()
        assert "c3: x0" in server.http.get("/dashboard.json").text
    assert np.array([[*own.values()] for own in answer["predictions"]]) == approx(chances)
    assert answer["labels"] == scored["predicted_label"].to_list()
    assert [sum(parts.values()) for parts in answer["contributions"]] == approx(answer["scores"])


def test_a_topic_finds_its_third_class_and_scores_another(bootstrap_servers, topic):
    kafka, two = ("--bootstrap-servers", bootstrap_servers), ROWS.filter(pl.col("y") < "c2")
    produce(bootstrap_servers, topic, pl.concat([two] * 4 + [ROWS]).to_dicts(), 2)
    produce(bootstrap_servers, f"{topic}.asked", NEW.to_dicts())
    streamsgd("learn", "--topic", topic, "--target", "y", "--until-idle", *kafka)
    ends = "--from-topic", f"{topic}.asked", "--to-topic", f"{topic}.out"
    streamsgd("predict", "--topic", topic, *ends, "--until-idle", *kafka)
    answers = [json.loads(m.value()) for m in consume(bootstrap_servers, f"{topic}.out")]
    assert [sum(answer[name] for name in COLUMNS) for answer in answers] == approx([1] * len(NEW))
    assert {answer["predicted_label"] for answer in answers} <= {*CLASSES}
