"""From a scoring table for each class to the rows' probabilities."""

from typing import Any

import numpy as np

from streamsgd.compiled import Floats, Ints, kernel
from streamsgd.learning.examples import Examples, Given
from streamsgd.learning.layout import Layout
from streamsgd.learning.losses import MULTINOMIAL
from streamsgd.learning.multinomial.design import place_of, signed, softmax
from streamsgd.learning.scoring import LIMIT, as_scored, score_rows

_ROWS_AT_ONCE = 512  # that stay in the cache while the classes take turns
_KIND = float(MULTINOMIAL.kind)


def scores_of(
    layout: Layout, tables: Floats, impute: bool, examples: Examples, places: Ints
) -> Floats:
    """A row for each example, and a column for each class. A row that is refused is all NaN."""
    scores = np.empty((len(examples), len(tables)))
    for start in range(0, len(scores), _ROWS_AT_ONCE):
        own = scores[start : start + _ROWS_AT_ONCE]
        part, at = examples.part(start, start + len(own)), places
        if layout.terms:
            part, at = as_scored(layout, tables[0], part, places)
        _score(tables, impute, part.arrays, at, np.arange(len(own)), np.empty((2, len(own))), own)
    return scores


def chances_of(scores: Floats, tables: Floats) -> Floats:
    chances = scores.copy()
    _to_chances(chances, tables[0].item(LIMIT))
    return chances


def judged(scores: Floats, tables: Floats, classes: Floats, target: Floats) -> Floats:
    """Three rows: the `signed` log losses, the logit of the likeliest class, and if it was right.

    The scores are used up.
    """
    out = np.empty((3, len(target)))
    _judge(scores, tables[0].item(LIMIT), classes, target, out)
    return out


@kernel
def _score(
    tables: Floats, impute: bool, given: Given, places: Ints, rows: Ints, out: Floats, scores: Any
) -> None:
    for k in range(len(tables)):
        score_rows(tables[k], _KIND, impute, given, places, rows, out)
        for i in rows:
            scores[i, k] = out[0, i]
    for i in rows:
        total = 0.0
        for score in scores[i]:
            total += score
        for k in range(len(tables) if total != total else 0):
            scores[i, k] = np.nan


@kernel
def _to_chances(scores: Floats, limit: float) -> None:
    for row in scores:
        if row[0] == row[0]:
            softmax(row, 0, limit)


@kernel
def _judge(scores: Floats, limit: float, classes: Floats, target: Floats, out: Floats) -> None:
    for i, chances in enumerate(scores):
        if chances[0] != chances[0]:
            out[0, i] = out[1, i] = np.nan
            out[2, i] = 0.0
            continue
        own, likeliest = place_of(classes, target[i]), 0.0
        cost = softmax(chances, own % len(classes), limit)
        out[0, i] = signed(cost, chances, own) if own < len(classes) else -limit
        for chance in chances:
            likeliest = max(likeliest, chance)
        out[1, i] = min(np.log(likeliest / (1 - likeliest)), limit)
        out[2, i] = out[0, i] >= 0
