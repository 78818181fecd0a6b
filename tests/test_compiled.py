import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import streamsgd.compiled

CALLER = """
from streamsgd.callee import step
from streamsgd.compiled import kernel

@kernel
def loop():
    return step()
"""
CALLEE = """
from streamsgd.compiled import inlined

@inlined
def step():
    return {}
"""


@pytest.mark.slow
def test_a_cached_kernel_is_compiled_again_when_its_callee_in_another_file_changes(tmp_path):
    (package := tmp_path / "streamsgd").mkdir()
    shutil.copy(Path(streamsgd.compiled.__file__), package)
    (package / "__init__.py").touch()
    (package / "caller.py").write_text(CALLER)

    def result_and_cache_hits(value):
        (package / "callee.py").write_text(CALLEE.format(value))
        code = "from streamsgd.caller import loop; print(loop(), len(loop.stats.cache_hits))"
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-B", "-c", code]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [*map(result_and_cache_hits, (1, 1, 2))] == [["1", "0"], ["1", "1"], ["2", "0"]]
