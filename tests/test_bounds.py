import os
import subprocess
import sys
from pathlib import Path

import pytest

# What gives each loop its odd input: damaged bytes, new features, merges and every loss.
_ODD_INPUT = {
    "decoding": "fuzzed or whatever or limits or any_",
    "learning/test_contract.py": "change_no_bit",
    "learning/test_leading.py": "test",
    "learning/test_sparse.py": "not thousands",
    "learning/test_terms.py": "bit or beyond",
    "learning/test_classes.py": "bit or beyond",
    "api/test_predictor.py": "test",
    "api/test_model.py": "test",
}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_no_loop_leaves_its_arrays_with_bounds_checks_on(tmp_path):
    """In one run, as compiling takes most of the time."""
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = " or ".join(f"({Path(path).name} and ({k}))" for path, k in _ODD_INPUT.items())
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "not kafka",
        "-k",
        chosen,
        *_ODD_INPUT,
    ]
    run = subprocess.run(
        command, cwd=Path(__file__).parent, env=os.environ | checked, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
