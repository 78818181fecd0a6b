import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

from streamsgd import Model
from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError
from streamsgd.formats.table import Table
from streamsgd.model.export import Export, export_of
from streamsgd.model.intervals import student_quantile
from streamsgd.model.predictor import Predictor
from streamsgd.model.scored import as_csv
from streamsgd.model.scorer import PredictionError
from streamsgd.services.fit import Fitting
from streamsgd.sources import Source
from streamsgd_producer.dataset import Dataset, Schedule
from tests.api.support import LOSSES, python_blocks, rows_for


def fitted(rows, **settings):
    with Dataset([pl.DataFrame(rows)]) as dataset:
        *_, model = Fitting(dataset, Settings(target="y", **settings), Schedule())
    return Predictor(export_of(model))


@pytest.fixture(scope="module")
def predictor():
    return fitted(rows_for())


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "shape", [{}, {"gaps": True}, {"zones": 40}], ids=["plain", "gaps", "hashed"]
)
def test_every_way_to_predict_gives_the_same_answer(tmp_path, loss, shape):
    model, path = Model(loss=loss, max_categories=20), tmp_path / "model.json"
    model.learn_many(rows_for(loss, **shape))
    model.save(path)
    rows = [*rows_for(loss, 30, gaps=True, seed=1), {"a": 3, "b": 1, "zone": "unseen"}]
    documented = {}
    exec(python_blocks("model-file.md")[0], documented)
    predictor = Predictor(Export.load(path))
    assert bool(predictor.export.categories["zone"].hash_buckets) == ("zones" in shape)
    pl.DataFrame(rows).write_parquet(file := tmp_path / "rows")
    csv = "".join(as_csv(Source(str(file)), predictor, intervals=True, impute=True))
    for answers in (
        [model.predict_one(row, impute=True) for row in rows],
        model.predict_many(pd.DataFrame(rows), impute=True),
        Model.load(path).predict_many(rows, impute=True),
        pl.read_csv(io.StringIO(csv))["prediction"],
    ):
        np.testing.assert_allclose(answers, [documented["predict"](path, r) for r in rows], 1e-9)


def test_squared_loss_has_the_prediction_intervals_of_least_squares():
    frame = pd.DataFrame(rows := rows_for(count=25))
    expected = smf.ols("y ~ a + b + zone", frame).fit().get_prediction(frame).conf_int(obs=True)
    np.testing.assert_allclose(fitted(rows).predict_records(rows).intervals(), expected, 1e-8)


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_other_likelihoods_have_confidence_intervals_through_the_link(loss):
    frame = pd.DataFrame(rows := rows_for(loss, 400))
    family = sm.families.Poisson()
    if loss == "logistic":
        frame["y"], family = (frame["y"] == "yes").astype(int), sm.families.Binomial()
    expected = smf.glm("y ~ a + b + zone", frame, family=family).fit().get_prediction(frame)
    found = fitted(rows, loss=loss, l2=0).predict_records(rows).intervals()
    np.testing.assert_allclose(found, expected.conf_int(), 1e-4)


def test_plain_sgd_claims_no_interval():
    rows = rows_for(count=100)
    assert fitted(rows, alpha=0.01).predict_records(rows).intervals() is None


@pytest.mark.parametrize("degrees", [1, 2, 5, 30, 299, 300, 10**6])
def test_student_s_quantile_is_scipy_s(degrees):
    assert student_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-9)


@pytest.mark.parametrize(
    ("row", "field", "message"),
    [
        ({"b": 1, "zone": "z0"}, "a", '"a" is missing'),
        ({"a": None, "b": 1, "zone": "z0"}, "a", '"a" is missing'),
        ({"a": 1, "b": 1, "zone": " "}, "zone", '"zone" is missing'),
        ({"a": 1, "b": 1, "zome": "z0"}, "zone", 'Did you mean "zone" by "zome"'),
        ({"a": "tall", "b": 1, "zone": "z0"}, "a", "not a number"),
        ({"a": [1], "b": 1, "zone": "z0"}, "a", "not a number"),
        ({"a": 1, "b": float("inf"), "zone": "z0"}, "b", "beyond the limit"),
        ({"a": 10**400, "b": 1, "zone": "z0"}, "a", "beyond the limit"),
        (7, None, "not an object"),
    ],
)
def test_a_row_that_cannot_be_scored_is_refused_by_name(predictor, row, field, message):
    with pytest.raises(PredictionError, match=message) as refusal:
        predictor.predict_records([{"a": 1, "b": 1, "zone": "z0"}, row])
    assert (refusal.value.row, refusal.value.field) == (1, field)


def test_a_learning_model_refuses_a_missing_feature_unless_asked_to_impute():
    model = Model()
    model.learn_many(rows := rows_for(zones=0))
    with pytest.raises(PredictionError, match='"a" is missing'):
        model.predict_one({"b": 0})
    at_the_mean = model.predict_one({"a": np.mean([row["a"] for row in rows]), "b": 0})
    assert model.predict_one({"b": 0}, impute=True) == pytest.approx(at_the_mean)


def test_values_mean_what_they_meant_in_learning():
    codes = ["7", "true", "0.00001", "x"]
    rows = [{"p.n": i % 5, "p.code": codes[i % 4], "y": i % 5 + 10 * (i % 4)} for i in range(80)]
    predictor = fitted(rows, categorical=["p.code"])
    for n, code, expected in [(2, 7.0, 2), ("2", True, 12), (True, 1e-5, 21), (" 3 ", " x ", 33)]:
        found = predictor.predict_records([{"p": {"n": n, "code": code}}]).values
        assert found == pytest.approx([expected])
    table = Table.of(pl.DataFrame({"p.n": [2], "p.code": [7]}))
    assert predictor.predict_table(table).values == pytest.approx([2])


@pytest.mark.parametrize(
    ("text", "message"),
    [(json.dumps({"format": 3}), "Upgrade"), ("{}", "not a streamsgd"), ("a,b", "not a streamsgd")],
)
def test_a_newer_or_foreign_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "model.json").write_text(text)
    with pytest.raises(StreamsgdError, match=message):
        Model.load(path)


def test_text_that_looks_like_a_formula_stays_text(predictor, tmp_path):
    frame = pl.DataFrame({"=1+1": ["@A1", "-2.5"], "prediction": [-1, 2]})
    frame.write_parquet(file := tmp_path / "rows")
    header, first, second = "".join(as_csv(Source(str(file)), predictor, False, True)).splitlines()
    assert header == "'=1+1,prediction (input),prediction,unscored_reason"
    assert first.startswith("'@A1,-1,") and second.startswith("-2.5,2,")
