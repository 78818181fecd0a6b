"""A model that is all but perfect has usually been given its target among the features."""

import math
from itertools import combinations

from streamsgd.compiled import Floats
from streamsgd.learning.coordinates import MEAN
from streamsgd.learning.learner import Learner
from streamsgd.learning.metrics import metrics
from streamsgd.learning.optimizer import Estimate
from streamsgd.learning.scores import ROWS, WEIGHT
from streamsgd.learning.scoring import ScoringTable
from streamsgd.model.effects import effects_of

_ERROR_LEFT, _LOG_LOSS_LEFT = 0.003, 0.02  # as shares of the baseline's
_ROWS_A_TERM = 5  # with fewer, classes are often separable by chance
_STRONGEST = 6  # among more columns, some means would add up by chance


def likely_leak(
    learner: Learner, estimate: Estimate, target_mean: float, sums: Floats
) -> list[str]:
    """The columns that give the target away, strongest first. `sums` are of late rows."""
    scores, baseline = metrics(learner.loss, sums)
    traits, terms = learner.loss.traits, learner.layout.size
    if not scores or learner.rows <= terms + 1:
        return []
    if traits.has_classes:
        is_separated = (
            "auc" in scores or traits.has_many_classes
        ) and learner.rows >= _ROWS_A_TERM * terms
        if not (is_separated and scores["log_loss"] < _LOG_LOSS_LEFT * baseline["log_loss"]):
            return []
        effects = _effects(learner, estimate.theta)
        return _above(effects, max(effects.values(), default=0.0) / 2)
    if traits.is_unitless:
        return _parts_of_a_count(learner, _effects(learner, estimate.theta), target_mean)
    error = scores["rmse"]
    if traits.is_quadratic and estimate.solution and math.isclose(sums[WEIGHT], sums[ROWS]):
        error = min(error, math.sqrt(estimate.noise))  # which owes nothing to a poor start
    if error >= _ERROR_LEFT * baseline["rmse"]:
        return []
    # After a shift of the target's level the baseline is far off, and no feature has the credit.
    effects = _effects(learner, estimate.theta)
    largest = max(effects.values(), default=0.0)
    return _above(effects, 10 * error + 1e-6 * largest) if error < _ERROR_LEFT * largest else []


def _parts_of_a_count(learner: Learner, effects: dict[str, float], mean: float) -> list[str]:
    """The link hides an exact sum, but the means of its parts add up to the target's."""
    slots, means = learner.layout.number_slots, learner.problem().coordinates.units[MEAN]
    strong = _above(effects, max(effects.values(), default=0.0) / 10)[:_STRONGEST]
    numbers = [name for name in strong if name in slots]
    for parts in (*combinations(numbers, 1), *combinations(numbers, 2)):
        if mean and math.isclose(sum(means[slots[name]] for name in parts), mean):
            return list(parts)
    return []


def _above(effects: dict[str, float], least: float) -> list[str]:
    return [name for name in sorted(effects, key=lambda n: -effects[n]) if effects[name] > least]


def _effects(learner: Learner, theta: Floats) -> dict[str, float]:
    effects = effects_of(learner, ScoringTable(learner).fill(theta))
    return {name: effect.deviation for name, effect in effects.items()}
