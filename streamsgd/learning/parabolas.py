"""The second-order optimizer's loop: each row's loss enters the factor as a parabola."""

import math
from typing import Any, NamedTuple

from streamsgd.compiled import NO, Floats, Ints, inlined, kernel
from streamsgd.learning import losses
from streamsgd.learning.examples import ABSENT, Rows, dot, row_at
from streamsgd.learning.factor import eliminate_others, score_and_variance, weight_and_mean
from streamsgd.learning.layout import FIRST_INDICATOR, GAP
from streamsgd.learning.rotations import TOGETHER, rotate_at, rotate_in, rotate_together
from streamsgd.learning.sample import (
    CURVATURE,
    DUE,
    IS_OPEN,
    RESPONSE,
    TARGET,
    Kept,
    influence_of,
    offer,
)
from streamsgd.learning.scaler import FIXED, SHIFT

_WILD = 2.3  # the variance of a score, as a multiple of a usual row's noise
_CAUTION = 0.05  # rows' worth of prior on a new term, where the loss is not squared

# The rows of `work`: those that wait to be rotated, each term's largest magnitude as of each of
# them, and their weights.
_WAITING, _REACHES, _WEIGHTS = 0, TOGETHER, 2 * TOGETHER
_SQUARED = losses.Loss.named("squared", 0.5).values  # a constant, so that tests of it compile away
WORK_ROWS, SPARE_ROWS = _WEIGHTS + 1, 3
Spare = tuple[Floats, Kept]  # SPARE_ROWS to work in, and the sample


class _Arrays(NamedTuple):
    """The model as this loop takes it. The first five are the factor's."""

    triangle: Floats
    places: Ints
    leading: int
    largest: Floats
    taken: Floats
    offset: float
    anchor: Floats  # the theta at which rows that were seen before touch; empty for new rows
    links: Ints
    moments: Floats
    loss: Floats
    work: Floats


@kernel
def update(model: tuple[Any, ...], given: tuple[Any, ...], spare: Spare | None, start: int) -> int:
    """Learn the rows from `start` on. Returns 0, or the row before which a check is due.

    A quadratic loss needs no `spare`, and then a third less is compiled.
    """
    fit, rows = _Arrays(*model), Rows(*given)  # Numba is slow to take named tuples from Python
    triangle, leading, end = fit.triangle, fit.leading, len(rows.target)
    waiting, reaches, weights = fit.work[:_REACHES], fit.work[_REACHES:_WEIGHTS], fit.work[_WEIGHTS]
    for k in range(TOGETHER):
        for place in range(leading, len(triangle) - 1):
            reaches[k, place] = 1.0  # that of the intercept and of any indicator
    is_new, loss = len(fit.anchor) == 0, _SQUARED if spare is None else fit.loss
    is_unbounded = not losses.has_classes(loss[losses.KIND])
    while start < end:
        is_young = is_new and is_unbounded and fit.taken[0] + 1 < 5 * (rows.terms + 1)
        # Rows go together where none depends on what the one before did to the factor.
        is_alone = is_young or (is_new and spare is not None) or start + TOGETHER > end
        size = 1 if is_alone else TOGETHER
        total, mean = weight_and_mean(triangle, leading) if is_young else (0.0, 0.0)
        for k in range(size):
            whole = _make_parabola(fit, rows, spare, start + k, k)
        if size == TOGETHER:
            rotate_together(triangle, leading, reaches, waiting, weights)
        else:
            left = rotate_in(triangle, leading, reaches[0], waiting[0], weights[0])
        # With hardly more rows than terms the exact fit is wild, and the mean predicts better.
        is_wild = is_young and not (1 / left - 1 / whole) * total <= _WILD * (fit.taken[0] - 1)
        for k in range(size):
            score = mean + fit.offset if is_wild else _score(fit, rows, start + k, k)
            _note_score(fit, loss, rows, start + k, score)
        start += size
        if spare is not None:  # noqa: SIM102 (alone, this test compiles away)
            if spare[1][2][IS_OPEN] and not spare[1][2][DUE] < 1:
                return start
    return 0


@inlined
def _make_parabola(fit: _Arrays, rows: Rows, spare: Spare | None, i: int, k: int) -> float:
    """Make row `i` the weighted row of least squares that waits in place `k`. Returns its weight.

    Its leading category, if it has one, is taken in at once.
    """
    triangle, leading, loss, last = fit.triangle, fit.leading, fit.loss, len(fit.triangle) - 1
    row, y, weight = fit.work[_WAITING + k], rows.target[i], rows.weight[i]
    reach, shifts = fit.work[_REACHES + k], fit.moments[SHIFT]
    fit.taken[0] += 1
    fit.taken[1] += weight
    _spread_numbers(row, reach, leading, fit.largest, rows.numbers[i], shifts[1:])
    lead = ABSENT
    if last > 1 + rows.numbers.shape[1]:
        lead = _spread_pairs(fit, rows, i, row, reach)
    if _is_exact(fit):
        row[last] = y - fit.offset
    else:
        touch = 0.0
        if len(fit.anchor):
            rows.scores[i] = touch = dot(fit.anchor, row_at(rows, i))
            losses.follow_spread(loss, touch - y, NO)
        elif spare is not None:
            work, sample = spare
            rows.scores[i], touch, variance = _touching(fit, work, lead, rows.terms, y, weight)
            if sample[2][IS_OPEN]:
                _offer(fit, sample, rows, i, lead, (touch, variance))
        if losses.has_rate(loss):
            fit.largest[-1] = max(fit.largest[-1], y)
        _, slope, curvature = losses.evaluate(loss, touch, y)
        row[last], weight = touch - fit.offset - slope / curvature, weight * curvature
    fit.work[_WEIGHTS, k] = weight
    if lead != ABSENT:
        left = fit.work[_WEIGHTS, k] = rotate_at(
            triangle[lead], lead, leading, 1.0, 1.0, row, weight
        )
        if left == 0:  # a new category has taken it all, and only a score is wanted
            eliminate_others(triangle, leading, lead, row)
    return float(weight)


@inlined
def _is_exact(fit: _Arrays) -> bool:
    """Whether rows are parabolas as they are, so that they need no score until they are in."""
    return bool(len(fit.anchor) == 0 and losses.is_quadratic(fit.loss))


@inlined
def _score(fit: _Arrays, rows: Rows, i: int, k: int) -> float:
    """That of row `i`, which waited in place `k`, by the fit from before it."""
    error = fit.work[_WAITING + k, len(fit.triangle) - 1]
    return float(rows.target[i] - error if _is_exact(fit) else rows.scores[i])


@inlined
def _note_score(fit: _Arrays, loss: Floats, rows: Rows, i: int, score: float) -> None:
    if len(fit.anchor) == 0:
        score = losses.within_certainty(loss, score)
    rows.scores[i], rows.costs[i] = score, losses.evaluate(loss, score, rows.target[i])[0]


@inlined
def _touching(
    fit: _Arrays, work: Floats, lead: int, terms: int, target: float, weight: float
) -> tuple[float, float, float]:
    """The score of the new row that waits, that at which it is to touch, and their variance."""
    triangle, leading, largest, loss = fit.triangle, fit.leading, fit.largest, fit.loss
    row, copy, least, spare = fit.work[_WAITING], work[0], work[1], work[2]
    unit, last = fit.taken[1] / fit.taken[0], len(triangle) - 1
    caution = _CAUTION * losses.unit_curvature(loss) * unit
    for place in range(leading, last):
        copy[place], least[place] = row[place], caution
    for slot in range(1, fit.links[FIRST_INDICATOR]):
        scale = fit.moments[FIXED, slot] or largest[slot] / 4
        least[leading + slot] = caution * scale * scale
    copy[last] = 0.0
    if lead != ABSENT:
        least[lead] = caution
    score, variance = score_and_variance(triangle, leading, lead, copy, least, spare)
    score += fit.offset
    losses.follow_spread(loss, score - target, NO)
    losses.take_up_median(loss, fit.taken[0] / terms)
    touch = losses.settled_score(loss, score, target, variance * weight)
    if losses.has_rate(loss):  # or one outlier would drown all scores
        score = min(score, math.log(2 * largest[-1] + 1))
    elif losses.has_classes(loss[losses.KIND]):  # MacKay's mean chance, over the logit's spread
        score /= math.sqrt(1 + math.pi / 8 * variance * unit)
    return score, touch, variance


@inlined
def _offer(
    fit: _Arrays, sample: Kept, rows: Rows, i: int, lead: int, touching: tuple[float, float]
) -> None:
    """Offer the new row that waits to the sample, given where it touches and its variance."""
    (touch, variance), loss, weight = touching, fit.loss, rows.weight[i]
    _, slope, curvature = losses.evaluate(loss, touch, rows.target[i])
    # A check is due when the rows have grown by a share, or sooner if they have moved theta far.
    move = variance * weight * abs(slope) / (loss[losses.SPREAD] or 1.0)
    influence = influence_of(slope, curvature, variance, losses.bend(loss))
    at = offer(sample, weight, slope, influence, move / rows.terms + 1 / fit.taken[0])
    if at >= 0:
        (columns, facts, _), row = sample, fit.work[_WAITING]
        facts[TARGET, at], facts[CURVATURE, at] = rows.target[i], curvature
        facts[RESPONSE, at] = touch - slope / curvature
        for slot in range(len(columns)):
            place = fit.places[slot]
            columns[slot, at] = row[place] if place >= fit.leading else place == lead


@inlined
def _spread_numbers(
    row: Floats, reach: Floats, leading: int, largest: Floats, numbers: Floats, shifts: Floats
) -> None:
    """The intercept, and each number less its shift, or 0 where it is missing."""
    row[leading] = 1.0
    first, end = leading + 1, leading + 1 + len(numbers)
    shifted, reach, largest = row[first:end], reach[first:end], largest[1 : 1 + len(numbers)]
    for j in range(len(numbers)):
        value = shifted[j] = numbers[j] - shifts[j] if numbers[j] == numbers[j] else 0.0
        reach[j] = largest[j] = max(largest[j], abs(value))


@inlined
def _spread_pairs(fit: _Arrays, rows: Rows, i: int, row: Floats, reach: Floats) -> int:
    """All that follows the dense numbers. Returns the leading category's place, or ABSENT."""
    lead, leading, places, numbers = ABSENT, fit.leading, fit.places, rows.numbers[i]
    rest = row[leading + 1 + len(numbers) : len(fit.triangle) - 1]
    for j in range(len(rest)):
        rest[j] = 0.0
    for j in range(len(numbers)):
        if fit.links[GAP, j + 1]:
            row[places[fit.links[GAP, j + 1]]] = numbers[j] != numbers[j]
    for k in range(rows.bounds[i], rows.bounds[i + 1]):
        slot = rows.slots[k]
        if slot < fit.links[FIRST_INDICATOR]:
            value = row[places[slot]] = rows.values[k] - fit.moments[SHIFT, slot]
            row[places[fit.links[GAP, slot]]] = 1.0
            fit.largest[slot] = max(fit.largest[slot], abs(value))
        elif places[slot] < leading:
            lead = places[slot]
        else:
            row[places[slot]] = 1.0
    for slot in range(1 + len(numbers), fit.links[FIRST_INDICATOR]):
        reach[leading + slot] = fit.largest[slot]
    return lead
