"""The real command line in processes of its own, and the data that they are given."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx
import numpy as np

from streamsgd.web.feed import Following
from streamsgd.web.guard import Access
from streamsgd.web.listening import listen, url_of
from streamsgd.web.server import serving
from tests.support.clients import eventually

STREAMSGD = [sys.executable, "-m", "streamsgd"]
PATIENCE_S = 120  # a first run compiles
SCRIPT, FORMULA, ESCAPES = "<script>alert(1)</script>", "=1+1", "\x1b[31mred\x07"


def environment(extra=None):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("STREAMSGD_")}
    return ours | (extra or {})


def finished(*arguments, env=None):
    return subprocess.run(
        [*STREAMSGD, *map(str, arguments)],
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


class Running:
    """A command that runs until the block ends."""

    def __init__(self, *arguments, env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*STREAMSGD, *map(str, arguments)],
                env=environment(env),
                cwd=cwd,
                stdout=out,
                stderr=err,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if "http" in vars(self):
            self.http.close()
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    def until(self, condition):
        def holds():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, self.log
            return result

        return eventually(holds, PATIENCE_S)

    def says(self, pattern):
        return self.until(lambda: re.search(pattern, self.log))

    @cached_property
    def url(self):
        return self.says(r"(http://[\d.]+:\d+)/")[1]

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)

    def has_version(self, version):
        self.until(lambda: self.http.get("/model").json().get("model_version") == version)

    def end(self, signal):
        self.process.send_signal(signal)
        return self.process.wait(PATIENCE_S)


@contextmanager
def served(topics):
    """The feed and URL of a server in this process, which is quicker to start."""
    following = Following(topics)
    with listen("127.0.0.1", 0) as port, serving(following, port, Access(), threading.Event()):
        yield following.feed, url_of(port)


def line(slope, rows, seed=0):
    """Messages with y = slope * x + 1, and a little noise."""
    random = np.random.default_rng(seed)
    xs, noise = random.normal(size=rows).tolist(), random.normal(0, 0.1, rows).tolist()
    return [{"x": x, "y": slope * x + 1 + e} for x, e in zip(xs, noise, strict=True)]


def samples(text):
    """Prometheus' text as {(name, label values...): value}."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
