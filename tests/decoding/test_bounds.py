import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_loop_leaves_its_arrays_with_bounds_checks_on(tmp_path):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "-k", "fuzzed"]
    run = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
