"""Lists of flat messages are read without dictionaries, and mean what they mean with them."""

import json

import numpy as np
import orjson
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamsgd import Model
from streamsgd.model.export import Export
from streamsgd.model.predictor import Predictor
from streamsgd.web.flat_rows import FlatReader

ROW = {"a": 1.5, "zone": "x", "b": 2}
LONG = 2**64 + 1
LABELS = ["x", "y", "true", "1", "0.5", str(LONG), str(2**60)]
NUMBERS = ["1", "-0", "-0.0", "0.5", "1.0", "1e100", "2e100", "5e-324", "null", str(2**53 + 1)]
NUMBERS += [str(LONG), str(2**63), str(2**60), f"{2**60}.0", "9" * 40]
TEXTS = ['"x"', '" y "', '""', '"1"', '"}"', '"\\u0079"', "true", "false"]
ODD = ["1e999", "9" * 400, "NaN", "01", "1.", '"\\ud800"', '"\xff"', '"\n"', "[1]", '{"c":1}', ""]
ODD += ["[" * 40 + "]" * 40]

KEYS = st.sampled_from(["a", "b", "zone", "\\u0061", "other", "op", "after.a"])
VALUES = st.sampled_from(NUMBERS + TEXTS + ODD) | st.from_regex(
    r"-?[1-9][0-9]{0,25}(\.[0-9]{1,25})?(e-?[0-9]{1,2})?", fullmatch=True
)
CHANGES = st.lists(st.tuples(KEYS, VALUES), max_size=3)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("flat") / "model.json"
    model = Model(categorical=["zone"])
    numbers = random.normal(size=(100, 3)).tolist()
    model.learn_many(
        [{"a": a, "b": b, "y": y, "zone": LABELS[i % 7]} for i, (a, b, y) in enumerate(numbers)]
    )
    model.save(path)
    return Predictor(Export.load(path))


def settled(reader, body):
    """The first request in a new order only shows the order."""
    reader.read(body)
    return reader.read(body)


@settings(max_examples=1000, deadline=None)
@given(st.lists(CHANGES, min_size=1, max_size=3), st.booleans(), st.booleans())
@example([[("zone", "1")], [("zone", "true")]], True, False)
@example([[("zone", str(LONG))], [("zone", str(2**60))]], True, False)
@example([[("op", '"c"'), ("after.a", "1")]], False, True)
def test_what_is_read_scores_as_the_dictionaries_do(predictor, changes, is_complete, impute):
    start = [("a", "1.5"), ("zone", '"x"'), ("b", "2")] * is_complete
    rows = [",".join(f'"{key}":{value}' for key, value in start + pairs) for pairs in changes]
    body = ("[" + ",".join(f"{{{row}}}" for row in rows * 10) + "]").encode("latin-1")
    read = settled(FlatReader(predictor.export.numbers, predictor.export.categories), body)
    if read and (found := predictor.try_arrays(*read, impute)):
        expected = predictor.predict_records(orjson.loads(body), impute)
        assert found.values.tolist() == expected.values.tolist()
        assert found.intervals().tolist() == expected.intervals().tolist()


@pytest.mark.parametrize(
    "row",
    [ROW, ROW | {"id": "é"}, ROW | {"b": None}, {"zone": 7, "a": 1}, dict(reversed(ROW.items()))],
    ids=["plain", "unused", "null", "missing", "reversed"],
)
def test_usual_lists_are_read(row):
    read = settled(FlatReader(["a", "b"], ["zone"]), json.dumps([row, ROW] * 20).encode())
    expected = np.array([[row["a"], row.get("b")], [1.5, 2]] * 20, float)
    np.testing.assert_array_equal(read.numbers, expected)
    assert read.categories == [[row["zone"], "x"] * 20]


def test_the_order_settles_though_no_message_has_every_field():
    reader = FlatReader(list("abcd"), [])
    bodies = [orjson.dumps([dict.fromkeys(keys, 1)] * 20) for keys in ("dcb", "cba", "dba", "dca")]
    for body in bodies * 2:
        reader.read(body)
    assert all(reader.read(body) for body in bodies)


def test_a_model_with_no_numbers_is_read():
    read = settled(FlatReader([], ["zone"]), orjson.dumps([ROW] * 20))
    assert read.numbers.shape == (20, 0)


def test_a_name_that_the_decoder_cannot_have_is_left_to_dictionaries():
    assert settled(FlatReader(['a"\n'], []), orjson.dumps([{'a"\n': 1}] * 20)) is None


@pytest.mark.parametrize(
    "keys", [["op"], ['a"'], [f"k{k}" for k in range(499)]], ids=["op", "quote", "wide"]
)
def test_one_unusual_request_does_not_slow_down_those_after_it(keys):
    reader = FlatReader(["a", "b"], ["zone"])
    assert reader.read(orjson.dumps([dict.fromkeys(keys, 1)] * 20)) is None
    usual = orjson.dumps([ROW] * 20)
    settled(reader, usual)
    assert settled(reader, usual)
