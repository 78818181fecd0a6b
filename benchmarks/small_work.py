"""Whole commands: start-up, the first run, idling, and how time and memory grow with the rows."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.data import filled, table
from streamsgd.services.broker import LocalBroker

_STREAMSGD = [sys.executable, "-m", "streamsgd"]
_IDLE_S = 10


def measure(repeats: int) -> Iterator[tuple[str, str]]:
    def timed(*arguments: str | Path) -> str:
        seconds = statistics.median(run(*arguments)[0] for _ in range(repeats))
        return f"{seconds:.2f} s"

    with tempfile.TemporaryDirectory() as folder:
        file, model = Path(folder, "rows.csv"), Path(folder, "model.json")
        table(100, 5).write_csv(file)
        fit = "fit", file, "--target", "y"
        yield "`--help`", timed("--help")
        yield (
            "`fit`, 100 rows, first run (compiling)",
            f"{run(*fit, NUMBA_CACHE_DIR=folder)[0]:.1f} s",
        )
        yield "`fit`, 100 rows", timed(*fit, "-o", model)
        yield "`predict`, 100 rows", timed("predict", file, "--model", model)
        yield "`demo`, with its broker", timed("demo")
        with LocalBroker() as broker:
            kafka = "--bootstrap-servers", broker.bootstrap_servers, "--topic"
            small = *kafka, "small"
            yield "`replay`, 100 rows", timed("replay", file, *small)
            yield (
                "`learn --until-idle`, 100 rows",
                timed("learn", *small, "--target", "y", "--until-idle"),
            )
            yield "`show`", timed("show", *small)
            yield "`history`", timed("history", *small)
            yield (
                "an idle `learn`",
                f"{_idle_share('learn', *small, '--target', 'y'):.1%} of a core",
            )
            for rows in (2_000_000, 20_000_000):
                table(rows, 5).write_csv(file)
                name = "--name", uuid.uuid4().hex
                yield f"`fit`, {rows:,} rows of 5 features", _usage(*fit)
                yield f"`replay`, {rows:,} rows", _usage("replay", file, *kafka, f"rows-{rows}")
                with filled(broker.bootstrap_servers, rows, 5) as feed:
                    learn = "learn", *kafka, feed.topic, *name, "--target", "y", "--until-idle"
                    yield f"`learn`, {rows:,} rows", _usage(*learn)


def _usage(*arguments: str | Path) -> str:
    seconds, peak_bytes = run(*arguments)
    return f"{seconds:.1f} s, {peak_bytes / 2**20:,.0f} MiB"


def run(*arguments: str | Path, **environment: str) -> tuple[float, int]:
    """Its seconds, and its largest resident memory."""
    began, peak_bytes = time.perf_counter(), 0
    process = _start(*arguments, **environment)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.005)
    assert process.returncode == 0, arguments
    return time.perf_counter() - began, peak_bytes


def _idle_share(*arguments: str) -> float:
    process = _start(*arguments)
    time.sleep(5)
    share = process.cpu_percent(_IDLE_S) / 100
    process.terminate()
    process.wait()
    return share


def _start(*arguments: str | Path, **environment: str) -> psutil.Popen:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return psutil.Popen([*_STREAMSGD, *arguments], env=os.environ | environment, **quiet)
