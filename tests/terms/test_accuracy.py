import numpy as np
import polars as pl
import pytest

from benchmarks.terms import TARGET, Split, as_a_file, boosted_trees
from streamsgd_producer.demo import NOISE, deliveries

pytestmark = pytest.mark.slow


def test_friedmans_function_is_learned_better_than_by_boosted_trees():
    random = np.random.default_rng(0)
    x = random.random((10, 3000))
    y = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    frame = pl.DataFrame(x.T).with_columns(pl.Series(TARGET, y + random.normal(size=len(y))))
    split = Split(frame[:2000], frame[2000:])
    assert split.error(as_a_file(split, "auto")) < 1.1 < split.error(boosted_trees(split))


def test_raw_events_are_learned_nearly_to_their_noise():
    frame = deliveries(24_000).rename({"minutes": TARGET})
    split = Split(frame[:20_000], frame[20_000:])
    assert split.error(as_a_file(split, "auto")) < 1.13 * NOISE
