"""A link never turns an outlying feature into a certainty, or into an astronomical rate."""

import json
import math

import pytest
from pytest import approx

from streamsgd import Model
from streamsgd.model.export import export_of
from streamsgd.model.published import Published
from tests.api.support import python_blocks, rows_for
from tests.support.streams import Topic

FAR = [{"a": 50.0, "b": -300.0}, {"a": 50.0, "b": 300.0}]


def answers(model: Model, path) -> list[list[float]]:
    model.save(path)
    documented = {}
    exec(python_blocks("model-file.md")[0], documented)
    return [
        [model.predict_one(row) for row in FAR],
        Model.load(path).predict_many(FAR).tolist(),
        [documented["predict"](path, row) for row in FAR],
    ]


@pytest.mark.parametrize("optimizer", ["second-order", "adaptive", "sgd"])
def test_a_rate_is_at_most_twice_the_largest_count_plus_one(tmp_path, optimizer):
    model, rows = Model(loss="poisson", optimizer=optimizer), rows_for("poisson", zones=0)
    model.learn_many(rows)
    assert model.predict_one(FAR[0]) == approx(2 * max(row["y"] for row in rows) + 1)
    model.learn_one({"a": 90.0, "b": -3.0}, 40)
    for high, low in answers(model, tmp_path / "model.json"):
        assert high == approx(81) and low < 1e-20


@pytest.mark.parametrize(("rows", "limit"), [(4000, 36), (1500, 20)])
def test_a_logit_is_within_36_and_less_while_the_model_is_young(tmp_path, rows, limit):
    model = Model()
    model.learn_many(rows_for("logistic", rows, zones=0))
    for high, low in answers(model, tmp_path / "model.json"):
        assert high < 1 and math.log(low) == approx(-limit)
    ends = model.predictions(FAR).intervals()
    assert ends.max() < 1 and math.log(ends.min()) == approx(-limit)


def test_the_largest_count_of_any_partition_sets_the_limit():
    rows = [*rows_for("poisson", 4001, zones=0), {"a": 90.0, "b": -3.0, "y": 40}]
    topic = Topic(partitions=3, loss="poisson").send(rows)
    model = Published(partition.state for partition in topic.partitions)
    assert export_of(model).score_limit == approx(math.log(81))


def test_a_file_of_format_1_has_no_limit(tmp_path):
    model, path = Model(loss="poisson"), tmp_path / "model.json"
    model.learn_many(rows_for("poisson", zones=0))
    model.save(path)
    document = json.loads(path.read_text()) | {"format": 1}
    del document["score_limit"]
    path.write_text(json.dumps(document))
    assert Model.load(path).predict_one(FAR[0]) > 1e20
