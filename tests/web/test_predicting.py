"""POST /predict and its neighbours, on a real server with a model from a file."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamsgd.model.export import Export
from streamsgd.model.predictor import Predictor
from streamsgd.web.openapi import Answer
from streamsgd.web.predicting import MAX_BODY_BYTES, MAX_ROWS
from tests.web.processes import samples

ROW = {"metres": 0.5, "millimetres": 900, "zone": "north"}
ROWS = [ROW, ROW | {"metres": "-3.5", "zone": "south"}, ROW | {"zone": "west", "other": [1]}]


def test_answers_are_those_of_the_exported_file(file_server, model_file):
    export = Export.load(model_file)
    expected = Predictor(export).predict_records(ROWS)
    answer = file_server.http.post("/predict", json=ROWS).json()
    assert answer["predictions"] == expected.values.tolist()
    assert answer["intervals"] == expected.intervals().tolist()
    assert answer["labels"] == ["yes", "no", "yes"]
    assert answer["model_version"] == export.model_version
    assert answer["kafka_reachable"] is None
    assert answer.keys() == Answer.model_fields.keys() - {"scores", "contributions"}


@pytest.mark.parametrize(
    ("body", "rows"), [(ROW, 1), ([ROW], 1), ([], 0), ([ROW] * MAX_ROWS, MAX_ROWS)]
)
def test_predictions_are_always_a_list(file_server, body, rows):
    assert len(file_server.http.post("/predict", json=body).json()["predictions"]) == rows


def test_concurrent_requests_each_get_their_own_answer(file_server):
    def predicted(body):
        return file_server.http.post("/predict", json=body).json()["predictions"]

    rows = [ROW | {"metres": i / 50} for i in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert [value for [value] in pool.map(predicted, rows)] == predicted(rows)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("value", ["tall", None, 1e200, {"a": 1}, [1]])
def test_a_bad_value_is_refused_with_its_row_and_field(file_server, value, rows):
    refused = file_server.http.post("/predict", json=[ROW] * rows + [ROW | {"metres": value}])
    assert refused.status_code == 422
    assert (refused.json()["row"], refused.json()["field"]) == (rows, "metres")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"metres": NaN}', 400, "not JSON"),
        (b"\xff\xfe", 400, "not JSON"),
        (b"[" * 100_000 + b"]" * 100_000, 400, "not JSON"),
        (b"3", 422, "not a JSON object"),
        (b"[[1, 2]]", 422, "not a JSON object"),
        (b'{"metres":' * 100 + b"1" + b"}" * 100, 422, "nested"),
        (json.dumps([{}] * (MAX_ROWS + 1)).encode(), 413, "rows"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "bytes"),
        ([b" " * MAX_BODY_BYTES, b" "], 413, "bytes"),
    ],
    ids=[
        *("empty", "nan", "bytes", "deep", "number", "lists", "nested"),
        *("rows", "size", "chunked"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(file_server, body, status, cause):
    refused = file_server.http.post("/predict", content=body)
    assert refused.status_code == status
    assert cause in refused.json()["detail"]


def test_impute_is_true_or_false(file_server):
    def status(impute):
        return file_server.http.post("/predict", params={"impute": impute}, json={}).status_code

    assert [status(impute) for impute in ("true", "false", "perhaps")] == [200, 422, 422]


def test_intervals_can_be_left_out(file_server):
    answer = file_server.http.post("/predict?intervals=false", json=ROW).json()
    assert Answer.model_fields.keys() - answer.keys() == {"intervals", "scores", "contributions"}


def test_contributions_add_up_to_the_scores(file_server):
    answer = file_server.http.post("/predict?explain=true", json=ROWS).json()
    assert answer.keys() == Answer.model_fields.keys()
    assert [*answer["contributions"][0]] == ["(base)", "millimetres", "metres", "zone", "(limit)"]
    totals = [sum(parts.values()) for parts in answer["contributions"]]
    assert totals == pytest.approx(answer["scores"])


def test_the_report_on_a_file_claims_no_verdict(file_server, model_file):
    report, export = file_server.http.get("/model").json(), Export.load(model_file)
    assert (report["verdict"], report["model_version"]) == (None, export.model_version)
    assert report["coefficients"]["metres"] == pytest.approx(export.numbers["metres"].coefficient)


def test_requests_and_rows_are_counted(file_server):
    before = samples(file_server.http.get("/metrics").text)
    file_server.http.post("/predict", json=ROWS)
    file_server.http.post("/predict", json={})
    after = samples(file_server.http.get("/metrics").text)
    for key, rise in {
        ("streamsgd_predictions_total",): 3,
        ("streamsgd_predict_requests_total", "200"): 1,
        ("streamsgd_predict_requests_total", "422"): 1,
        ("streamsgd_predict_duration_seconds_count",): 2,
    }.items():
        assert after[key] - before[key] == rise


def test_openapi_describes_every_route_and_which_need_the_token(file_server):
    paths = file_server.http.get("/openapi.json").json()["paths"]
    needs_token = {path: "security" in o for path, item in paths.items() for o in item.values()}
    assert needs_token == {
        "/predict": True,
        "/model": True,
        "/metrics": True,
        "/healthz": False,
        "/readyz": False,
    }
