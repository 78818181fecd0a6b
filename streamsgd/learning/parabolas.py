"""The second-order optimizer's loop: each row's loss enters the factor as a parabola."""

import math

from streamsgd.compiled import NO, YES, Floats, Ints, inlined, kernel
from streamsgd.learning.examples import ABSENT, dot
from streamsgd.learning.factor import eliminate_others, score_and_variance, weight_and_mean
from streamsgd.learning.losses import (
    HUBER,
    KIND,
    LOGISTIC,
    POISSON,
    QUANTILE,
    SEEN,
    SPREAD,
    SQUARED,
    TAU,
    evaluate,
    follow_spread,
    settled_score,
    unit_curvature,
)
from streamsgd.learning.rotations import TOGETHER, rotate_at, rotate_in, rotate_together
from streamsgd.learning.scaler import FIXED, SHIFT
from streamsgd.learning.tracker import is_change_near, track

_CAUTION = 0.05  # rows' worth of prior on a new term, where the loss is not squared
_YOUNG_EVIDENCE, _YOUNG_ROWS, _NARROWING = 10.0, 1000, 8.0
_CERTAIN = 36.0  # the logit beyond which a probability rounds to 1

# The rows of `work`: those that wait to be rotated, each term's largest magnitude as of each of
# them, their weights, and three for `_touching`.
_WAITING, _REACHES, _WEIGHTS = 0, TOGETHER, 2 * TOGETHER
WORK_ROWS = _WEIGHTS + 4


@kernel
def update(
    triangle: Floats,
    places: Ints,
    leading: int,
    largest: Floats,
    count: Floats,
    offset: float,
    anchor: Floats,
    moments: Floats,
    loss: Floats,
    tracked: bool,
    corrections: Floats,
    status: Floats,
    work: Floats,
    first: int,
    numbers: Floats,
    scaled: Floats,
    indicators: Ints,
    gaps: Ints,
    target: Floats,
    weight: Floats,
    scores: Floats,
    costs: Floats,
    terms: int,
) -> int:
    """Learn rows from `first` on, up to the end or a change. Returns the next row."""
    kind, is_new = loss[KIND], len(anchor) == 0  # rows seen before have an anchor
    is_exact, last = is_new and kind == SQUARED, len(triangle) - 1
    waiting, reaches, weights = work[:_REACHES], work[_REACHES:_WEIGHTS], work[_WEIGHTS]
    shifts = moments[SHIFT, 1 : 1 + numbers.shape[1]]
    for k in range(TOGETHER):
        for place in range(leading, last):
            reaches[k, place] = 1.0  # that of the intercept and of any indicator
    start = first
    while start < len(target):
        is_young = is_new and count[0] + 1 < 5 * (terms + 1)
        mean = weight_and_mean(triangle, leading)[1] + offset if is_young else 0.0
        # Rows go together where none depends on what the one before did to the factor.
        is_alone = is_young or (is_new and not is_exact) or start + TOGETHER > len(target)
        size = 1 if is_alone or (tracked and is_change_near(status, TOGETHER)) else TOGETHER
        for k in range(size):  # each becomes a weighted row of least squares
            i, row = start + k, waiting[k]
            count[0] += 1
            _spread_numbers(row, reaches[k], leading, largest, numbers[i], shifts)
            lead = _spread_indicators(
                row[:last], places, leading, len(shifts), indicators[i], gaps[i]
            )
            if is_exact:
                row[last], whole = target[i] - offset, weight[i]
            else:
                if is_new:
                    scores[i], touch = _touching(
                        triangle, leading, lead, largest, count[0], terms, offset,
                        moments[FIXED, 1 : 1 + len(shifts)], loss, work, target[i], weight[i],
                    )  # fmt: skip
                else:
                    scores[i] = touch = dot(anchor, scaled[i], indicators[i])
                    follow_spread(loss, touch - target[i], NO)
                if kind == POISSON:
                    largest[-1] = max(largest[-1], target[i])
                _, slope, curvature = evaluate(loss, touch, target[i])
                row[last], whole = touch - offset - slope / curvature, weight[i] * curvature
            weights[k] = whole
            if lead != ABSENT:
                weights[k] = rotate_at(triangle, lead, leading, 1.0, 1.0, row, whole)
                if weights[k] == 0:  # a new category has taken it all, and only a score is wanted
                    eliminate_others(triangle, leading, lead, row)
        if size == TOGETHER:
            rotate_together(triangle, leading, reaches, waiting, weights)
        else:
            familiar = rotate_in(triangle, leading, reaches[0], waiting[0], weights[0]) / whole
        for k in range(size):  # each is scored by the fit from before it
            i, changed = start + k, False
            y = target[i]
            score = y - waiting[k, last] if is_exact else scores[i]
            # With hardly more rows than terms the exact fit is wild, and the mean predicts better.
            if is_young and familiar < 0.3:
                score = mean
            if tracked:
                score, changed = track(
                    corrections, status, loss, scaled[i], indicators[i], score, y, terms
                )
            if is_new and kind == LOGISTIC:
                score = min(max(score, -_CERTAIN), _CERTAIN)
            scores[i], costs[i] = score, evaluate(loss, score, y)[0]
            if changed:
                return i + 1
        start += size
    return len(target)


@kernel
def _touching(
    triangle: Floats,
    leading: int,
    lead: int,
    largest: Floats,
    rows: float,
    terms: int,
    offset: float,
    deviations: Floats,
    loss: Floats,
    work: Floats,
    target: float,
    weight: float,
) -> tuple[float, float]:
    """The score of the new row that waits, and the score at which its parabola is to touch."""
    row, copy, least, spare = work[_WAITING], work[-3], work[-2], work[-1]
    caution, last = _CAUTION * unit_curvature(loss), len(triangle) - 1
    for place in range(leading, last):
        copy[place], least[place] = row[place], caution
    for j in range(len(deviations)):
        scale = deviations[j] or largest[1 + j] / 4
        least[leading + 1 + j] = caution * scale * scale
    copy[last] = 0.0
    if lead != ABSENT:
        least[lead] = caution
    score, variance = score_and_variance(triangle, leading, lead, copy, least, spare)
    score += offset
    follow_spread(loss, score - target, YES)
    touch = settled_score(loss, score, target, variance * weight)
    if loss[KIND] == POISSON:  # or one outlier would drown all scores
        score = min(score, math.log(2 * largest[-1] + 1))
    _outgrow_start(triangle, leading, largest, rows, terms, loss)
    return score, touch


@inlined
def _outgrow_start(
    triangle: Floats, leading: int, largest: Floats, rows: float, terms: int, loss: Floats
) -> None:
    """Discount the first rows, whose parabolas touched the loss far from where theta will end.

    They count half each time that the rows double, until there is some evidence for each term:
    that takes long where a class or a tail is rare. They count far less once the spread has
    narrowed, since under the wider one outliers passed as data.
    """
    kind, tau, kept = loss[KIND], loss[TAU], 1.0
    has_doubled = int(rows) & (int(rows) - 1) == 0 and rows > _YOUNG_EVIDENCE * terms
    if has_doubled and kind != HUBER:
        weight, _ = weight_and_mean(triangle, leading)
        evidence = rows * tau * (1 - tau) if kind == QUANTILE else weight
        kept = 0.5 if evidence < _YOUNG_EVIDENCE * terms else 1.0
    if kind >= HUBER and rows < _YOUNG_ROWS + 20 * terms:
        largest[-1] = max(largest[-1], loss[SPREAD])
        if largest[-1] > _NARROWING * loss[SPREAD]:
            largest[-1], loss[SEEN], kept = loss[SPREAD], 0, _NARROWING**-2
    for k in range(len(triangle) if kept < 1 else 0):
        triangle[k, k] *= kept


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
def _spread_indicators(
    row: Floats, places: Ints, leading: int, numbers: int, indicators: Ints, gaps: Ints
) -> int:
    """Mark those that do not lead. Returns the place of the one that does, or ABSENT."""
    lead, marks = ABSENT, row[leading + 1 + numbers :]
    for j in range(len(marks)):
        marks[j] = 0.0
    for slots in (indicators, gaps):
        for slot in slots:
            if slot != ABSENT and places[slot] < leading:
                lead = places[slot]
            elif slot != ABSENT:
                row[places[slot]] = 1.0
    return lead
