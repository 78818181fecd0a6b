"""Rows for every loss, the documents' own code, and the command line."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import orjson

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.log import entries_of
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.settings import Settings
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.messages import Messages

LOSSES = ["squared", "logistic", "poisson", "huber", "quantile"]
COMMAND = [sys.executable, "-m", "streamsgd"]


def rows_for(loss="squared", count=1500, zones=3, gaps=False, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(50, 8, count), rng.normal(size=count)
    zone = rng.integers(zones or 1, size=count)
    score = 0.05 * (a - 50) - 0.5 * b + 0.3 * (zone % 3)
    y = {
        "logistic": np.where(rng.logistic(score) > 0, "yes", "no"),
        "poisson": rng.poisson(np.exp(score)),
    }.get(loss, 10 * score + rng.normal(size=count))
    rows = []
    for i, target in enumerate(y.tolist()):
        row = {"a": a.item(i), "b": b.item(i), "y": target}
        row |= {"zone": f"z{zone[i]}"} if zones else {}
        for name, every in (("b", 7), ("zone", 11)) if gaps else ():
            if i % every == 3:
                row.pop(name, None)
        rows.append(row)
    return rows


def learned_as_messages(rows, **settings):
    """The checkpoint that `learn` makes of these rows."""
    partition = Partition(Checkpoint.new(Settings(target="y", **settings)), Decoder())
    partition.unread.extend(entries_of(Messages.of([*map(orjson.dumps, rows)]), Decoder()))
    advance([partition], first_proposal([partition]))
    return partition.state


def python_blocks(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def streamsgd(*arguments, status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done
