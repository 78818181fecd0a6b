import os
import subprocess
import sys
from pathlib import Path

import pytest

# What gives each loop its odd input: damaged bytes, new features, merges and every loss.
_RUNS = {
    "decoding": ["decoding", "-k", "fuzzed or whatever or limits or any_"],
    "learning": [
        "learning/test_contract.py",
        "learning/test_leading.py",
        "learning/test_sparse.py",
    ],
    "terms and classes": [
        "learning/test_terms.py",
        "learning/test_classes.py",
        "-k",
        "bit or beyond",
    ],
    "predicting": ["api/test_predictor.py", "api/test_model.py"],
}


@pytest.mark.slow
@pytest.mark.parametrize("tests", _RUNS.values(), ids=_RUNS)
def test_no_loop_leaves_its_arrays_with_bounds_checks_on(tests, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / "checked"
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "pytest", "-q", *tests]
    run = subprocess.run(
        command, cwd=Path(__file__).parent, env=checked, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
