"""From a learner to the table that it is served by, and from that table to a row's score."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from streamsgd.compiled import Bind, Floats, Ints, inlined, kernel
from streamsgd.learning.coordinates import BASELINE, MEAN, SEEN, is_always_present, to_own_units
from streamsgd.learning.examples import Examples, Given
from streamsgd.learning.layout import COLUMN, FIRST_INDICATOR, FIRST_SPARSE, Layout
from streamsgd.learning.learner import Learner
from streamsgd.learning.losses import has_classes, has_many_classes, mean_of
from streamsgd.learning.optimizer import by_class
from streamsgd.learning.scaler import COUNT

# The rows of a scoring table. It has a place for each slot and then, for each column of categories,
# one for all those that are unseen. FILL is a number's mean, and there the effect of the column
# being missing. REQUIRED marks what every learned row had.
# A model with terms also has each number's LOW and HIGH, beyond which it is flat.
VALUE, FILL, REQUIRED, ABSENT_EFFECT, LOW, HIGH = range(6)
LIMIT = FILL, 0  # of a score; the intercept is never missing, so its place is free
_REACH = 0.5  # of the range that was learned: how far a plain line goes on past each end of it
_ROWS_AT_ONCE = 1024  # that are given their cells


class ScoringTable:
    """All that scoring needs, and a model file holds. It is empty until it is filled."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._problem = learner, learner.problem()
        layout, self._coordinates = learner.layout, self._problem.coordinates
        self.table = np.empty((HIGH + 1 if layout.terms else LOW, layout.size + len(layout.labels)))
        self._tabulate = partial(
            _tabulate, self._coordinates.units, learner.scaler.moments, layout.links, self.table
        )
        traits = learner.loss.traits
        self._score_limit = traits.score_limit if traits.is_unitless else None

    def fill(self, theta: Floats) -> Floats:
        """With a row of theta for each class, it returns new tables, one for each."""
        if theta.ndim > 1:
            return by_class(lambda own: self.fill(own).copy(), theta)
        learner, limit = self._learner, math.inf
        if self._score_limit:
            rows = math.inf if learner.repeating else learner.scaler.evidence_rows
            limit = self._score_limit(learner.largest_target, rows)
        self._tabulate(self._coordinates.to_terms(theta), limit)
        if (ends := learner.scaler.ends) is not None:
            low, high = np.nan_to_num(ends)
            beyond = (high - low) * self._reaches
            self.table[LOW:, : len(low)] = low - beyond, high + beyond
        return self.table

    @cached_property
    def _reaches(self) -> Floats:
        """A line that a curve or cross may partly undo means nothing past their knots."""
        layout = self._learner.layout
        bent = layout.basis.numbers if layout.basis else ()
        return np.array([0.0, *(_REACH * (name not in bent) for name in layout.numbers)])

    def refresh(self) -> Floats:
        """Fill it by the learner as it is now, which may since have learned live rows."""
        self._coordinates.refresh()
        return self.fill(self._theta())

    @cached_property
    def _theta(self) -> Callable[[], Floats]:
        return self._learner.optimizer.theta_source(self._problem)


Rule = tuple[Floats, float, bool]  # a scoring table, the kind of loss, and whether to impute


def scorer(
    layout: Layout,
    rule: Rule,
    examples: Examples,
    places: Ints,
    rows: Ints,
    out: Floats,
    bind: Bind,
) -> Callable[[], int]:
    """What does `score_rows`, for a model with terms too."""
    if not layout.terms:
        return bind(score_rows, *rule, examples.arrays, places, rows, out)

    def score() -> int:
        out[:], scored = np.nan, 0
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            own = rows[start : start + _ROWS_AT_ONCE]
            part, at = as_scored(layout, rule[0], examples.part(start, start + len(own)), places)
            found = np.empty((2, len(own)))
            scored += score_rows(*rule, part.arrays, at, np.arange(len(own)), found)
            out[:, own] = found
        return scored

    return score


def as_scored(
    layout: Layout, table: Floats, examples: Examples, places: Ints
) -> tuple[Examples, Ints]:
    """Rows of a model with terms, within its numbers' ranges and with their cells."""
    ends, own = table[LOW:, : layout.first_indicator], slice(*examples.bounds[[0, -1]])
    if layout.first_indicator > 1 + layout.dense:
        codes, values = examples.codes[own], examples.values[own].copy()
        sparse = np.flatnonzero(places[codes] < layout.first_indicator)
        values[sparse] = values[sparse].clip(*ends[:, places[codes[sparse]]])
        examples = replace(examples, bounds=examples.bounds - own.start, codes=codes, values=values)
    numbers = examples.numbers.clip(*ends[:, 1 : 1 + layout.dense])
    examples, places = layout.expanded(examples, places)
    return replace(examples, numbers=numbers), places


@kernel
def score_rows(
    table: Floats, kind: float, impute: bool, given: Given, places: Ints, rows: Ints, out: Floats
) -> int:
    """`out` gets the scores and the predictions, at `rows`. Returns how many rows are scored."""
    (numbers, bounds, codes, amounts), scores, values = given, out[0], out[1]
    slopes, fills, required = table[VALUE], table[FILL], table[REQUIRED]
    effects, limit, scored = table[ABSENT_EFFECT], table[LIMIT], 0
    for row in range(len(scores)):
        scores[row] = values[row] = np.nan
    for i, row in enumerate(rows):
        score, absent = effects[0], required[0]
        for slot in range(1, 1 + numbers.shape[1]):
            number = numbers[np.uint64(i), np.uint64(slot - 1)]
            score += _of_number(slopes[slot], fills[slot], number)
            absent -= required[slot] if number == number else 0.0
        for k in range(bounds[i], bounds[i + 1]):
            place = places[codes[k]]
            score += _of_pair(slopes[place], effects[place], amounts[k])
            absent -= required[place]
        if abs(score) < np.inf and (impute or not absent):
            score = limited(kind, limit, score)
            scores[row], values[row] = score, mean_of(kind, score)
            scored += 1
    return scored


@kernel
def split_rows(table: Floats, given: Given, places: Ints, columns: Ints, parts: Floats) -> None:
    """Add to `parts` what `score_rows` adds to each score, in each place's own column."""
    (numbers, bounds, codes, amounts), slopes = given, table[VALUE]
    for i, own in enumerate(parts):
        for slot, number in enumerate(numbers[i], 1):
            own[columns[slot]] += _of_number(slopes[slot], table[FILL, slot], number)
        for k in range(bounds[i], bounds[i + 1]):
            place = places[codes[k]]
            own[columns[place]] += _of_pair(slopes[place], table[ABSENT_EFFECT, place], amounts[k])


@inlined
def _of_number(slope: float, fill: float, number: float) -> float:
    return slope * (number if number == number else fill)


@inlined
def _of_pair(slope: float, absent_effect: float, amount: float) -> float:
    return slope * amount - absent_effect


@inlined
def limited(kind: float, limit: float, score: float) -> float:
    if has_many_classes(kind):  # whose limit is on the differences between their scores
        return score
    return max(min(score, limit), -limit) if has_classes(kind) else min(score, limit)


@kernel
def _tabulate(
    units: Floats, moments: Floats, links: Ints, table: Floats, terms: Floats, limit: float
) -> None:
    for row in range(len(table)):
        for place in range(table.shape[1]):
            table[row, place] = 0.0
    values, counts, last = table[VALUE], moments[COUNT], len(terms) - 1
    table[LIMIT] = limit
    to_own_units(terms, units, values)
    for slot in range(1, links[FIRST_INDICATOR]):
        table[FILL, slot] = units[MEAN, slot]
        table[REQUIRED, slot] = is_always_present(counts[slot], counts[0])
    for slot in range(links[FIRST_INDICATOR], len(terms)):
        column = links[COLUMN, slot]
        if slot == units[BASELINE, column]:  # which holds the coefficient of being missing
            table[FILL, last + column], values[slot] = values[slot], 0.0
        elif units[BASELINE, column]:
            values[last + column] += values[slot] * counts[slot] / (units[SEEN, column] or 1.0)
    for column in range(1, len(values) - last):
        if is_always_present(units[SEEN, column], counts[0]):
            table[REQUIRED, last + column], table[FILL, last + column] = True, values[last + column]
    sum_absent(links, table)


@kernel
def sum_absent(links: Ints, table: Floats) -> None:
    """Complete a table, so that a row costs only what it holds.

    The intercept's place gets the score of a row without pairs, and how many features are required.
    Each pair takes back its own ABSENT_EFFECT.
    """
    effects, required, size = table[ABSENT_EFFECT], table[REQUIRED], links.shape[1]
    for slot in range(links[FIRST_SPARSE], links[FIRST_INDICATOR]):
        effects[slot] = table[VALUE, slot] * table[FILL, slot]
    for place in range(size, len(effects)):
        effects[place] = table[FILL, place]
    effects[0] = table[VALUE, 0]
    for place in range(1, len(effects)):
        effects[0] += effects[place]
        required[0] += required[place]
    for slot in range(links[FIRST_INDICATOR], size):
        column = links[COLUMN, slot]
        if column:
            effects[slot], required[slot] = effects[size - 1 + column], required[size - 1 + column]
