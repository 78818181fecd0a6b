"""The whole `fit` command, to convergence, beside one pass of River and of Vowpal Wabbit."""

import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl

from benchmarks.contest import Contest, Measured
from benchmarks.data import WIDTHS, counted, table

_ROWS = {1: 8_000_000, 20: 1_500_000, 100: 300_000}
_RIVERS_SHARE = 20  # it reads only the file's first twentieth


def measure(repeats: int) -> Iterator[Measured]:
    with Contest(repeats) as contest, tempfile.TemporaryDirectory() as folder:
        csv, own_format = Path(folder, "rows.csv"), Path(folder, "rows.vw")
        for width in WIDTHS:
            frame = table(rows := _ROWS[width], width)
            frame.write_csv(csv)
            pairs = [pl.format(f"{name}:{{}}", name) for name in frame.columns[:-1]]
            lines = frame.select(pl.concat_str(pl.format("{} |", "y"), *pairs, separator=" "))
            lines.write_csv(own_format, include_header=False)
            rates = contest.rates(
                {
                    "ours": partial(_rate_of, rows, "streamsgd", "fit", csv, "--target", "y"),
                    "River": partial(river, csv, frame.columns, rows // _RIVERS_SHARE),
                    "VW": partial(_rate_of, rows, "vowpalwabbit", "--quiet", "-d", own_format),
                }
            )
            yield counted(width), "River's `iter_csv` loop", rates["ours"], rates["River"]
            yield counted(width), "Vowpal Wabbit, own format", rates["ours"], rates["VW"]


def _rate_of(rows: int, *module_and_arguments: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *module_and_arguments], check=True, capture_output=True)
    return rows / (time.perf_counter() - began)


def river(file: Path, columns: list[str], rows: int) -> float:
    from river import linear_model, optim, preprocessing, stream

    gc.disable()
    scaler, model = preprocessing.StandardScaler(), linear_model.LinearRegression(optim.SGD(0.001))
    began = time.perf_counter()
    examples = stream.iter_csv(file, target="y", converters=dict.fromkeys(columns, float))
    for x, y in islice(examples, rows):
        scaler.learn_one(x)
        model.predict_one(x := scaler.transform_one(x))
        model.learn_one(x, y)
    return rows / (time.perf_counter() - began)
