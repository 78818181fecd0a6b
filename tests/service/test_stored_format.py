"""What released versions stored still opens, with nothing lost, and learns on."""

import json

import pytest
from pytest import approx

from streamsgd import Model
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.model.export import Export
from streamsgd.model.published import Published
from streamsgd.model.report import report_of
from tests.service.make_fixtures import FIXTURES, PROBES, classified, examples, learned_on, told_by

CHECKPOINTS = sorted(FIXTURES.glob("format-*/*-*.json.zst"))
EXPORTS = sorted(FIXTURES.glob("format-*/export*.json"))


def named(path) -> str:
    return f"{path.parent.name}/{path.name}"


def holds(whole, part) -> bool:
    """Whether all of `part` is in `whole`, which may have gained fields."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(whole) == len(part) and all(map(holds, whole, part, strict=False))
    return whole == (approx(part, rel=1e-9, abs=1e-12) if isinstance(part, float) else part)


def assert_learns_on(state: Checkpoint) -> None:
    before = report_of(Published([state])).rows_learned
    has_classes = state.features.plan and state.features.plan.loss == "logistic"
    state = learned_on(state, (classified if has_classes else examples)(3000, seed=1))
    assert report_of(Published([state])).rows_learned == before + 3000
    low, high = Model.of(state).predict_many([{"x": -1}, {"x": 1}], impute=True)
    assert low[0] > 0.7 < high[2] if has_classes else high - low == approx(4, abs=0.6)


@pytest.mark.parametrize("file", CHECKPOINTS, ids=named)
def test_a_stored_checkpoint_is_the_model_that_its_release_reported_and_learns_on(file):
    told = json.loads(file.with_name("reports.json").read_bytes())[file.name.partition(".")[0]]
    state = Checkpoint.from_bytes(file.read_bytes())
    found = told_by(state)
    if found["provisional"]:  # its rows are held, and learned anew by today's rules
        told = {name: told[name] for name in ("verdict", "rows_learned")}
    assert [name for name, value in told.items() if not holds(found[name], value)] == []
    assert Checkpoint.from_bytes(state.to_bytes()).to_bytes() == state.to_bytes()
    assert_learns_on(state)


@pytest.mark.parametrize("file", EXPORTS, ids=named)
def test_a_stored_export_opens_whole_and_learns_on(file):
    exported = Export.load(file)
    assert holds(exported.model_dump(mode="json"), json.loads(file.read_bytes()))
    from_state = Model.of(exported.checkpoint()).predict_many(PROBES, impute=True)
    assert Model.load(file).predict_many(PROBES, impute=True) == approx(from_state)
    assert_learns_on(exported.checkpoint())
