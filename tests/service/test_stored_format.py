"""What earlier versions stored still opens, with nothing lost, and learns on."""

import json

import pytest
import zstandard

from streamsgd.engine.checkpoint import FORMAT, Checkpoint
from streamsgd.engine.export import Export
from streamsgd.engine.published import Published
from streamsgd.engine.report import report_of
from tests.service.make_fixtures import FIXTURES, OPTIMIZERS, examples, learned_on


def holds(whole, part) -> bool:
    """Whether all of `part` is in `whole`, which may have gained fields."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def assert_learns_on(state: Checkpoint) -> None:
    before = report_of(Published([state])).rows_learned
    model = report_of(Published([learned_on(state, examples(3000, seed=1))]))
    assert model.rows_learned == before + 3000
    assert model.coefficients["x"] == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("phase", ["replay", "live", "provisional"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_checkpoint_opens_whole_and_learns_on(number, optimizer, phase):
    stored = (FIXTURES / f"format-{number}" / f"{optimizer}-{phase}.json.zst").read_bytes()
    state = Checkpoint.from_bytes(stored)
    assert holds(json.loads(state.model_dump_json()), json.loads(zstandard.decompress(stored)))
    assert_learns_on(state)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_export_opens_whole_and_learns_on(number):
    file = FIXTURES / f"format-{number}" / "export.json"
    exported = Export.load(file)
    assert holds(exported.model_dump(mode="json"), json.loads(file.read_bytes()))
    assert_learns_on(exported.checkpoint())
