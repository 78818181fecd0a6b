"""The arithmetic of one row: its products, and its scaling."""

import os
import subprocess
import sys

import numpy as np
import pytest
from pytest import approx

from streamsgd.features.plain import plain_examples
from streamsgd.learning import examples
from streamsgd.learning.examples import ScaledRow
from streamsgd.learning.layout import Layout
from streamsgd.learning.scaler import CENTRE, Scaler, scale_rows
from tests.support.kernels import callable_

add_scaled, dot = callable_(examples.add_scaled), callable_(examples.dot)


@pytest.mark.parametrize("width", [0, 1, 2, 7, 8, 9, 16, 21])
def test_a_row_reads_and_writes_just_its_own_slots(width):
    random = np.random.default_rng(width)
    theta, x = random.normal(size=width + 12), random.normal(size=width)
    row = ScaledRow(x, np.array([0, width + 2, 0]), np.array([9.0, 3.0, 9.0]), 1, 2)
    theta[width + 1] = np.nan
    assert dot(theta, row) == approx(theta[0] + theta[1 : width + 1] @ x + 3 * theta[width + 2])
    moved = theta + 0.5 * np.concatenate(([1], x, [0, 3], np.zeros(9)))
    add_scaled(theta, 0.5, row)
    np.testing.assert_array_equal(theta, moved)


def awkward_numbers(rows):
    """With gaps, an outlier, a trend, an offset, a constant that ends and a late column."""
    x = np.random.default_rng(0).normal(size=(rows, 11))
    x[::7, 0], x[3000, 1], x[:, 2], x[:, 3] = np.nan, 1e9, np.arange(rows), x[:, 3] + 1e6
    x[:2500, 9], x[:1500, 10] = 4.0, np.nan
    return x


def scaled_in_parts(numbers, cuts, standardize=True):
    scaler, scaled = (
        Scaler.empty(standardize, Layout(indicators=numbers.shape[1])),
        np.empty_like(numbers),
    )
    for given, out in zip(np.split(numbers, cuts), np.split(scaled, cuts), strict=True):
        ones = np.ones(len(given))
        rows = plain_examples(given, ones, ones).placed(np.empty(0, int), 12)._replace(scaled=out)
        scale_rows(scaler.moments, standardize, True, 12, tuple(rows))
    return scaler, scaled


def test_each_row_is_scaled_by_nearly_the_statistics_up_to_it():
    x = awkward_numbers(6000)
    scaler, scaled = scaled_in_parts(x, [])
    assert (scaler.shifts + scaler.refreshed()[CENTRE])[1:] == approx(
        np.nanmean(x, axis=0), rel=1e-12
    )
    assert scaler.deviations()[1:] == approx(np.nanstd(x, axis=0, ddof=1), rel=1e-9)
    for i in [*range(1510, 6000, 37), 2500, 3000, 3001]:
        deviations = np.nanstd(x[: i + 1], axis=0, ddof=1)
        exact = (x[i] - np.nanmean(x[: i + 1], axis=0)) / np.where(deviations, deviations, np.inf)
        assert scaled[i] == approx(np.nan_to_num(exact), rel=0.02, abs=0.05)


@pytest.mark.parametrize("standardize", [True, False])
def test_scaling_does_not_depend_on_the_batches(standardize):
    x, cuts = awkward_numbers(6000), np.sort(np.random.default_rng(0).integers(6000, size=90))
    (whole, at_once), (parts, in_turn) = (scaled_in_parts(x, c, standardize) for c in ([], cuts))
    assert at_once.tobytes() == in_turn.tobytes()
    assert whole.moments.tobytes() == parts.moments.tobytes()


LEARN = """
import hashlib, numpy as np
from streamsgd import Model
x = np.random.default_rng(0).integers(1000, size=(3000, 21)) / 7
columns = {f"x{j}": x[:, j] for j in range(21)} | {"shop": [f"s{i % 11}" for i in range(3000)]}
model = Model()
model.learn_many(columns, x[:, 0] * x[:, 1])
print(hashlib.sha256(model._stream.state.to_bytes()).hexdigest())
"""


@pytest.mark.slow
def test_a_processor_without_wide_registers_gives_the_same_bits(tmp_path):
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    here, there = (
        subprocess.check_output([sys.executable, "-c", LEARN], env=os.environ | variables)
        for variables in ({}, plain)
    )
    assert here == there
