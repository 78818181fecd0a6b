"""A model that is all but perfect has usually been given its target among the features."""

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.drift import Target
from streamsgd.learning.learner import Learner
from streamsgd.learning.optimizer import Estimate
from streamsgd.learning.scores import BASELINE, MODEL
from streamsgd.learning.scoring import FILL, VALUE, ScoringTable

_ROWS_A_TERM = 5  # with fewer, any target can be fitted
# The share of the baseline's loss that is left, and the least effect of a column that is named, as
# a share of the largest. Log loss falls slowly, and leaves innocent columns larger effects.
_OF_NUMBERS, _OF_CLASSES = (1e-5, 0.003), (0.02, 0.25)


def likely_leak(learner: Learner, estimate: Estimate, target: Target, sums: Floats) -> list[str]:
    """The columns that give the target away, strongest first. `sums` are of late rows."""
    traits = learner.loss.traits
    most_left, least_effect = _OF_CLASSES if traits.has_classes else _OF_NUMBERS
    if not sums[BASELINE] or learner.rows < _ROWS_A_TERM * learner.layout.size:
        return []
    left = sums[MODEL] / sums[BASELINE]
    if traits.is_quadratic and estimate.solution:  # whose residuals owe nothing to the first rows
        left = min(left, estimate.noise / target.deviation**2)
    if not left < most_left:
        return []
    effects = _effects(learner, estimate.theta)
    least = least_effect * max(effects.values(), default=0.0)
    return [name for name in sorted(effects, key=lambda n: -effects[n]) if effects[name] > least]


def _effects(learner: Learner, theta: Floats) -> dict[str, float]:
    """The standard deviation of what each column adds to a score."""
    layout, table = learner.layout, ScoringTable(learner).fill(theta)
    values, deviations = table[VALUE], learner.scaler.deviations()
    effects = {name: abs(values[s]) * deviations[s] for name, s in layout.number_slots.items()}
    for place, column in enumerate(layout.labels, layout.size):
        slots = layout.slots(column)
        counts = np.append(learner.scaler.counts[slots], 0.0)
        counts[-1] = max(learner.rows - counts.sum(), 0.0)
        own = np.append(values[slots], table[FILL, place])
        apart = own - np.average(own, weights=counts)
        effects[column] = np.sqrt(np.average(apart * apart, weights=counts))
    return effects
