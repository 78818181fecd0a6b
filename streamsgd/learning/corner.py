"""The inverse of a wide model's curvature among the core and the cells, where all is known."""

import math
from typing import Any

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints, inlined, kernel
from streamsgd.learning.sums import Sums
from streamsgd.learning.vectors import add_multiple, inner

_ROUNDING = 1e-14  # the share of its diagonal below which a pivot gets no say
_PANEL = 32  # rows that stay in the cache while the earlier ones pass


class Corner:
    """The cells are eliminated once. The core comes last, as its prior is still to be chosen."""

    def __init__(self, sums: Sums, cells: slice, prior: tuple[Ints, Ints, Floats] | None) -> None:
        """`prior` has the non-zeros of the cells'."""
        size, core = cells.stop - cells.start, sums.core
        self._slots = np.r_[cells, :core]
        upper = np.zeros((size + core, size + core))
        upper[size:, size:] = sums.lower.T
        np.fill_diagonal(upper, sums.diagonal[self._slots])
        if sums.products and prior:
            sums.products.unpack(upper)
            upper[prior[:2]] += prior[2]
        self._rounding = upper.diagonal() * _ROUNDING
        _eliminate(upper, size, self._rounding)
        self._upper, self._rest = upper[:size], upper[size:, size:]

    def finish(self, prior: Floats, is_free: Flags) -> None:
        """Afterwards `root.T @ root` is the inverse among the core's free slots."""
        core = len(prior)
        both = np.hstack((self._rest + np.diag(prior), np.eye(core)))
        both[~is_free] = both[:, :core][:, ~is_free] = 0.0
        _eliminate(both, core, self._rounding[len(self._upper) :])
        self.root = both[:, core:].copy()

    def solve(self, pull: Floats, step: Floats) -> None:
        """Set the step's slots that are in the corner."""
        own = pull[self._slots]
        _solve(self._upper, self.root, own, np.empty(len(self.root)))
        step[self._slots] = own


@kernel
def _eliminate(upper: Floats, count: int, rounding: Floats) -> None:
    """Cholesky's factor for the first so many rows, and what that leaves of the others."""
    for first in range(0, len(upper), _PANEL):
        end, done = min(first + _PANEL, len(upper)), min(first, count) // 4 * 4
        for k in range(0, done, 4):
            for i in range(first, end):
                _take_four(
                    upper[i, i:],
                    (upper[k, i:], upper[k + 1, i:], upper[k + 2, i:], upper[k + 3, i:]),
                )
        for i in range(first, end):
            row = upper[i, i:]
            for k in range(done, min(i, count)):
                add_multiple(row, -upper[k, i], upper[k, i:])
            if i < count:
                factor = 1 / math.sqrt(row[0]) if row[0] > rounding[i] else 0.0
                for j in range(len(row)):
                    row[j] *= factor


@inlined
def _take_four(row: Floats, earlier: Any) -> None:
    a, b, c, d = earlier
    p, q, r, s = a[0], b[0], c[0], d[0]
    for j in range(len(row) if p or q or r or s else 0):
        row[j] -= p * a[j] + q * b[j] + (r * c[j] + s * d[j])


@kernel
def _solve(upper: Floats, root: Floats, own: Floats, work: Floats) -> None:
    for k, row in enumerate(upper):
        own[k] = own[k] / row[k] if row[k] else 0.0
        add_multiple(own[k + 1 :], -own[k], row[k + 1 :])
    core = own[len(upper) :]
    for k, row in enumerate(root):
        work[k] = inner(row[: k + 1], core)
    for k, row in enumerate(root):
        core[k] = 0.0
        add_multiple(core, work[k], row[: k + 1])
    for k in range(len(upper) - 1, -1, -1):
        row = upper[k]
        own[k] = (own[k] - inner(row[k + 1 :], own[k + 1 :])) / row[k] if row[k] else 0.0
