"""Any loss as weighted least squares on a working response, as in Nelder and Wedderburn's IRLS."""

import numpy as np
from scipy import special

from streamsgd.compiled import Floats, kernel
from streamsgd.learning import losses
from streamsgd.terms.sample import TermSample

_MOST_CLASSES = 8  # the rarer ones are searched as one
_LEAST_NOISE = 1e-8  # beside the target's variance
_LEAST_CURVATURE = 1e-3  # beside its mean
_HALVINGS, _SLACK = 6, 1.01


class Response:
    """It has a column for each class, or else one. All columns share the rows' weights."""

    def __init__(self, sample: TermSample, target: Floats, weight: Floats) -> None:
        self._loss, self._weight = losses.Loss.named(sample.loss, sample.quantile), weight[:, None]
        traits = losses.TRAITS["logistic"] if sample.classes else self._loss.traits
        self.is_quadratic, self.has_classes = traits.is_quadratic, traits.has_classes
        self.least_noise = 1.0 if traits.has_classes else _LEAST_NOISE
        # Where classes can be told apart for sure, the evidence would have scores grow without end.
        self.least_strength = 1e-2 if traits.has_classes else 1e-6
        if sample.classes:
            _, index, counts = np.unique(target, return_inverse=True, return_counts=True)
            rank = np.argsort(np.argsort(-counts, kind="stable")).clip(max=_MOST_CLASSES - 1)
            self._target = np.eye(max(rank.max() + 1, 2))[rank[index]]
        elif traits.is_unitless:
            self._target = target[:, None]
        else:
            self._target = (target[:, None] - np.median(target)) / (target.std() or 1.0)
        self.freedom = max(self._target.shape[1] - 1, 1)
        mean = ((self._weight * self._target).sum(axis=0) + 0.5) / (len(target) + 1)
        level = np.log(mean) if traits.is_unitless else 0 * mean
        if traits.has_classes and not sample.classes:
            level = special.logit(mean)
        self._scores = np.zeros(self._target.shape) + level

    def about(self, scores: Floats | None = None) -> tuple[Floats, Floats]:
        """The weights and the response at these scores, or as near them as lowers the cost."""
        if scores is not None:
            most = self._evaluated(self._scores)[0].sum() * _SLACK
            for _ in range(_HALVINGS):
                if self._evaluated(scores)[0].sum() <= most:
                    self._scores = scores
                    break
                scores = (scores + self._scores) / 2
        errors = np.abs(self._scores - self._target)
        self._loss.values[losses.SPREAD] = np.median(errors[errors > 0]) if errors.any() else 1.0
        _, slopes, curvatures = self._evaluated(self._scores)
        curvatures = curvatures.sum(axis=1, keepdims=True) / self.freedom
        # Few rows lie in the bend of a quantile's loss, so each stands in for those that do.
        least = 1.0 if self._loss.traits.has_coverage else _LEAST_CURVATURE
        curvatures = curvatures.clip(*curvatures.mean() * np.array([least, 1 / least]))
        weights = (self._weight * curvatures)[:, 0] / losses.unit_curvature(self._loss.values)
        return weights, self._scores - slopes / curvatures

    def _evaluated(self, scores: Floats) -> Floats:
        """Weighted costs; and slopes and curvatures."""
        rows = np.empty((3, *scores.shape))
        if scores.shape[1] > 1:
            logs = special.log_softmax(scores, axis=1)
            chances = np.exp(logs)
            rows[:] = -self._target * logs, chances - self._target, chances * (1 - chances)
        else:
            _evaluate(self._loss.values, scores.ravel(), self._target.ravel(), rows.reshape(3, -1))
        rows[0] *= self._weight
        return rows


@kernel
def _evaluate(loss: Floats, scores: Floats, target: Floats, rows: Floats) -> None:
    for i, score in enumerate(scores):
        rows[0, i], rows[1, i], rows[2, i] = losses.evaluate(loss, score, target[i])
