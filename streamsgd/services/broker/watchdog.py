"""A process that cleans up after its parent, however the parent ends.

The system closes a dead process's pipes even after SIGKILL, on every platform. So the watchdog
reads process ids from its standard input, and at the end of it kills the last one that it was
told of. It runs as a script and imports only the standard library, to start at once.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

# Out of the parent's process group, so that Ctrl-C or a kill of that group spares the process.
DETACHED: dict[str, Any]
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    DETACHED = {"start_new_session": True}


class Watchdog:
    def __init__(self, directory_to_remove: Path | None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(directory_to_remove or "")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            **DETACHED,
        )

    def watch(self, pid: int | None) -> None:
        """Name the process to kill. Withdraw it once it has ended, since ids are reused."""
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(b"%d\n" % (pid or 0))

    def close(self) -> None:
        """Clean up now."""
        self._process.communicate(b"end\n")


def _clean_up_at_end_of_input(directory: str) -> None:
    pid = 0
    for line in sys.stdin:
        if line == "end\n":  # a forked copy of the parent may be holding the pipe open
            break
        pid = int(line)
    if pid:
        with suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    # A dying process can still create files, and on Windows it holds them for a moment.
    for _ in range(50):
        if not directory or not Path(directory).exists():
            break
        time.sleep(0.1 if pid else 0)
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_at_end_of_input(sys.argv[1])
