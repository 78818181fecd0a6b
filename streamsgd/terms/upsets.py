"""The rows of a stream's sample that are unlike what is to come: bad stretches, and older regimes.

They show in the residuals of a search that had them, whatever it could still find.
"""

from collections.abc import Iterator
from itertools import pairwise, starmap

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints
from streamsgd.terms.batch import BatchFit
from streamsgd.terms.screening import Singles, waves
from streamsgd.terms.variables import Variables

Span = tuple[int, int]  # of the rows of a fit
_SURE = 6.0  # a log-likelihood ratio, beyond what the number of places to look explains
_RANK_POWER = 0.15  # in a bad stretch, a cost's share of dearer ones has the density of this power
_FAR_DEARER = 100
_BLOCKS, _FEWEST_ROWS, _MOST_PARENTS = 64, 64, 64
_MATTERS = 0.1  # the share of the residuals' squares that a change explains
_SHORTEST_REGIME = 1 / 8  # of a partition's rows


def upset(variables: Variables, fit: BatchFit, bounds: Ints, has_classes: bool) -> Flags:
    """Which examples are. `bounds` has each partition's first, and then how many there are."""
    is_upset = np.zeros(bounds[-1], bool)
    if _is_sorted(variables.target):
        return is_upset
    # The examples between two rows of the fit go with the one that is upset.
    around = np.concatenate(([-1], variables.rows, bounds[-1:]))
    for start, end in () if has_classes else _bad_stretches(fit):
        is_upset[around[start] + 1 : around[end + 1]] = True
    if is_upset.any():  # which would hide a change, or pass for one
        return is_upset
    own = [waves(v, 3) for v in variables.named.values() if v.can_be_crossed]
    directions = np.vstack([np.ones((1, len(fit.weights)), np.float32), *own])
    for first, last in pairwise(bounds):
        rows = slice(*variables.rows.searchsorted([first, last]))
        if span := _other_regime(directions, fit, rows):
            is_upset[max(around[span[0]] + 1, first) : min(around[span[1] + 1], last)] = True
    return is_upset


def _is_sorted(target: Floats) -> bool:
    """Even in batches. Then its order says nothing of time."""
    shares, steps = np.unique(target, return_counts=True)[1] / len(target), np.diff(target)
    falls_by_chance = len(steps) * (1 - shares @ shares) / 2
    return bool(min(np.sum(steps < 0), np.sum(steps > 0)) <= falls_by_chance / 2)


def _bad_stretches(fit: BatchFit) -> Iterator[Span]:
    """Runs of rows that cost far more than the rest.

    Page's CUSUM finds the runs by the costs' ranks, so that a heavy tail has none.
    """
    costs = fit.weights * np.square(fit.residuals[:, 0] - np.median(fit.residuals))
    dearer = 1 - np.sort(costs).searchsorted(costs) / len(costs)
    surprises, runs = np.log(_RANK_POWER * dearer ** (_RANK_POWER - 1)), []
    is_ordinary = np.ones(len(costs), bool)
    while True:
        sums = np.append(0, surprises.cumsum())
        end = int(np.argmax(sums - np.minimum.accumulate(sums)))
        start = int(np.argmin(sums[: end + 1]))
        if sums[end] - sums[start] < _SURE + np.log(len(costs)):
            break
        surprises[start:end], is_ordinary[start:end] = -len(costs), False
        runs.append((start, end))
    usual = costs[is_ordinary].mean()
    return (run for run in runs if costs[slice(*run)].mean() > _FAR_DEARER * usual)


def _other_regime(directions: Singles, fit: BatchFit, rows: slice) -> Span | None:
    """A partition's rows up to a change; or those from it on, while they are too few to go by.

    A change is a step in the residuals' slope along a direction, or along a product of two: the
    sup-Wald test of Andrews (1993).
    """
    if rows.stop - rows.start < _FEWEST_ROWS:
        return None
    edges, blocks = np.linspace(rows.start, rows.stop, _BLOCKS + 1).astype(int), []
    for own in starmap(slice, pairwise(edges)):
        each, pulls = directions[:, own], fit.pulls[own].T.astype(np.float32)
        scales = np.array([fit.weights[own], np.square(pulls).sum(axis=0)], np.float32)
        squares = (np.square(each[:_MOST_PARENTS]) * scales[:, None]) @ np.square(each).T
        blocks.append(np.vstack([squares, (each[:_MOST_PARENTS] * pulls[:, None]) @ each.T]))
    total, best, at = np.sum(blocks, axis=0, dtype=float), 0.0, 0
    before = np.zeros_like(total)
    sure = 2 * (_SURE + np.log(_BLOCKS * total[0].size))
    for edge, block in enumerate(blocks[:-1], 1):
        before += block
        share = before[0] / (total[0] + 1e-30)
        step = np.square(before[2:] - share * total[2:]).sum(axis=0)
        variance = (1 - share) ** 2 * before[1] + share**2 * (total[1] - before[1])
        gains = step / (share * (1 - share) * total[0] + 1e-30) * (step > sure * variance)
        best, at = max((best, at), (gains.max(), edge))
    if best <= _MATTERS * np.sum(fit.pulls[rows] * fit.residuals[rows]):
        return None
    is_recent = at > _BLOCKS * (1 - _SHORTEST_REGIME)
    return (edges[at - 1], rows.stop) if is_recent else (rows.start, edges[at + 1])
