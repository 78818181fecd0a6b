"""The second-order optimizer's loop: each row's loss enters the factor as a parabola."""

import math

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning.examples import ABSENT, dot
from streamsgd.learning.factor import rotate_in, score_and_variance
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
from streamsgd.learning.tracker import track

_CAUTION = 0.05  # rows' worth of prior on a new term, where the loss is not squared
_YOUNG_EVIDENCE, _YOUNG_ROWS, _NARROWING = 10.0, 1000, 8.0
_CERTAIN = 36.0  # the logit beyond which a probability rounds to 1


@kernel
def update(
    triangle: Floats,
    largest: Floats,
    count: Floats,
    offset: float,
    anchor: Floats,
    deviations: Floats,
    loss: Floats,
    tracked: bool,
    corrections: Floats,
    status: Floats,
    work: Floats,
    first: int,
    scaled: Floats,
    shifted: Floats,
    indicators: Ints,
    gaps: Ints,
    target: Floats,
    weight: Floats,
    scores: Floats,
    costs: Floats,
) -> int:
    """Learn rows from `first` on, up to the end or a change. Returns the next row."""
    kind, is_new = loss[KIND], len(anchor) == 0  # rows seen before have an anchor
    row, copy, least, spare = work[0], work[1], work[2], work[3]
    for i in range(first, len(target)):
        y, changed = target[i], False
        count[0] += 1
        _spread_out(row, largest, shifted[i], indicators[i], gaps[i])
        mean = triangle[0, -1] + offset
        if is_new and kind == SQUARED:
            row[-1] = y - offset
            familiar = rotate_in(triangle, largest, row, weight[i])
            score = y - row[-1]
        else:
            if not is_new:
                score = touch = dot(anchor, scaled[i], indicators[i])
                follow_spread(loss, score - y, False)
            else:
                caution = _CAUTION * unit_curvature(loss)
                for k in range(len(row) - 1):
                    scale = deviations[k] or largest[k] / 4 if 0 < k <= shifted.shape[1] else 1.0
                    copy[k], least[k] = row[k], caution * scale * scale
                score, variance = score_and_variance(triangle, copy, least, spare)
                score += offset
                follow_spread(loss, score - y, True)
                touch = settled_score(loss, score, y, variance * weight[i])
                if kind == POISSON:  # or one outlier would drown all scores
                    score = min(score, math.log(2 * largest[-1] + 1))
                _outgrow_start(triangle, largest, count[0], loss)
            if kind == POISSON:
                largest[-1] = max(largest[-1], y)
            _, slope, curvature = evaluate(loss, touch, y)
            row[-1] = touch - offset - slope / curvature
            familiar = rotate_in(triangle, largest, row, weight[i] * curvature)
        # With hardly more rows than terms the exact fit is wild, and the mean predicts better.
        if is_new and familiar < 0.3 and count[0] < 5 * len(row):
            score = mean
        if tracked:
            score, changed = track(corrections, status, loss, scaled[i], indicators[i], score, y)
        if is_new and kind == LOGISTIC:
            score = min(max(score, -_CERTAIN), _CERTAIN)
        scores[i], costs[i] = score, evaluate(loss, score, y)[0]
        if changed:
            return i + 1
    return len(target)


@inlined
def _outgrow_start(triangle: Floats, largest: Floats, rows: float, loss: Floats) -> None:
    """Discount the first rows, whose parabolas touched the loss far from where theta will end.

    They count half each time that the rows double, until there is some evidence for each term:
    that takes long where a class or a tail is rare. They count far less once the spread has
    narrowed, since under the wider one outliers passed as data.
    """
    kind, tau, terms, kept = loss[KIND], loss[TAU], len(triangle) - 1, 1.0
    has_doubled = int(rows) & (int(rows) - 1) == 0 and rows > _YOUNG_EVIDENCE * terms
    if has_doubled and kind != HUBER:
        evidence = rows * tau * (1 - tau) if kind == QUANTILE else triangle[0, 0]
        kept = 0.5 if evidence < _YOUNG_EVIDENCE * terms else 1.0
    if kind >= HUBER and rows < _YOUNG_ROWS + 20 * terms:
        largest[-1] = max(largest[-1], loss[SPREAD])
        if largest[-1] > _NARROWING * loss[SPREAD]:
            largest[-1], loss[SEEN], kept = loss[SPREAD], 0, _NARROWING**-2
    for k in range(len(triangle) if kept < 1 else 0):
        triangle[k, k] *= kept


@inlined
def _spread_out(
    row: Floats, largest: Floats, shifted: Floats, indicators: Ints, gaps: Ints
) -> None:
    row[0] = 1.0
    numbers, reach, rest = row[1:], largest[1:], row[1 + len(shifted) :]
    for j in range(len(shifted)):
        numbers[j] = shifted[j]
        reach[j] = max(reach[j], abs(shifted[j]))
    for j in range(len(rest)):
        rest[j] = 0.0
    for slots in (indicators, gaps):
        for slot in slots:
            if slot != ABSENT:
                row[slot] = largest[slot] = 1.0
