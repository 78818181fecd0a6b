"""What a model file needs for its intervals: how sure theta is, and how noisy a new row."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from streamsgd.compiled import Floats, Ints
from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.coordinates import CENTRE, FACTOR, MEAN, SHIFTED_MEAN
from streamsgd.learning.posterior import Posterior, directions
from streamsgd.learning.second_order import SecondOrder
from streamsgd.model.published import Published
from streamsgd.model.report import knows_covariance

LEVEL, NORMAL = 0.95, 1.959963984540054
_MOST_TERMS_WITH_COVARIANCE = 300
_FEWEST_ERRORS = 40  # with fewer, hardly one lies beyond the quantile


class Uncertainty(BaseModel):
    covariance: list[list[float]] = []  # of the terms, numbers being less their means
    root: list[str] = []  # in its place, rows in base64 whose inner products stand for it
    noise_variance: float
    degrees_of_freedom: float | None = None
    tails: float = 1.0  # the factor on a usual row's variance that makes its errors' quantile right
    usual_variance: float = 0.0

    def as_root(self) -> Floats:
        if self.root:
            return np.array([np.frombuffer(base64.b64decode(row), "<f8") for row in self.root])
        covariance = np.array(self.covariance)
        scales = np.sqrt(covariance.diagonal())
        with np.errstate(all="ignore"):  # a term may have no variance, or one that overflows
            correlation = np.nan_to_num(covariance / scales / scales[:, None], posinf=0, neginf=0)
            sizes, axes = np.linalg.eigh(correlation)
            return np.asarray(axes * np.sqrt(sizes.clip(0)) * scales[:, None])


@dataclass
class Known:
    """An uncertainty, and where each slot is in it."""

    uncertainty: Uncertainty | None = None
    terms: dict[int, int] = field(default_factory=dict)  # by slot
    variances: dict[int, float] = field(default_factory=dict)  # of slots that have no term
    errors: Floats | None = None  # the variance that chance adds to each slot's squared effect
    has_baselines: bool = True

    def spread(self, effects: Floats, slots: list[int]) -> float:
        """The variance of a new category's effect, given those of its column's known ones."""
        if self.errors is None:
            return 0.0
        return max(float(np.mean(effects * effects - self.errors[slots])), 0.0)


class _Covariance(NamedTuple):
    """For a noise of 1 and in the data's own units."""

    slots: Ints  # the intercept's is first
    root: Floats
    variances: Floats
    degrees: float
    noise: float
    squares: float  # of the residuals
    mean_weight: float


def known_of(model: Published) -> Known:
    learner, solution = model.learner, model.estimate.solution
    traits, optimizer = learner.loss.traits, learner.optimizer
    if solution and knows_covariance(model):
        fit = _of_a_factor(model)
        if solution.rank <= _MOST_TERMS_WITH_COVARIANCE and not model.settings.terms:
            return _by_the_textbook(model, fit)
        return _compact(model, fit._replace(root=fit.root @ directions(len(fit.slots))))
    has_rows = isinstance(optimizer, Adaptive) and optimizer.evidence and learner.rows > 1
    if has_rows and traits.is_likelihood and not learner.penalty.l1:
        with suppress(np.linalg.LinAlgError):  # sums that rounding has spoiled
            return _compact(model, _of_a_posterior(model))
    return Known()


def _of_a_factor(model: Published) -> _Covariance:
    coordinates, (_, _, solution, noise) = model.problem.coordinates, model.estimate
    assert solution and isinstance(model.learner.optimizer, SecondOrder)
    centres, factors, means = coordinates.units[[CENTRE, FACTOR, MEAN]]
    slots, root = np.flatnonzero(coordinates.is_term), solution.variance_root * factors[:, None]
    root[0] += (root * (means - centres)[:, None]).sum(axis=0)
    root, weight = root[np.ix_(slots, slots)], model.learner.optimizer.factor.mean_weight
    squares = noise * (model.learner.rows - solution.rank)
    return _Covariance(slots, root, np.zeros(len(factors)), solution.rank, noise, squares, weight)


def _of_a_posterior(model: Published) -> _Covariance:
    units, learner = model.problem.coordinates.units, model.learner
    assert isinstance(learner.optimizer, Adaptive)
    posterior = Posterior(learner.optimizer, model.problem)
    order = posterior.slots.argsort()
    slots, root = posterior.slots[order], posterior.root[order]
    root[0] += units[SHIFTED_MEAN, slots] @ root
    weight = posterior.mean_weight
    noise = weight if learner.penalty.is_relative else 1.0
    if learner.loss.traits.is_quadratic:
        noise = posterior.penalised_squares / max(posterior.rows - 1, 1.0)
    variances = posterior.variances * units[FACTOR] ** 2
    return _Covariance(slots, root, variances, posterior.degrees, noise, posterior.squares, weight)


def _by_the_textbook(model: Published, fit: _Covariance) -> Known:
    is_squared = model.learner.loss.traits.is_quadratic
    uncertainty = Uncertainty(
        covariance=np.einsum("ik,jk->ij", fit.root, fit.root * fit.noise).tolist(),
        noise_variance=fit.noise * is_squared,
        degrees_of_freedom=max(model.learner.rows - fit.degrees, 1) if is_squared else None,
    )
    return Known(uncertainty, {slot: term for term, slot in enumerate(fit.slots.tolist())})


def _compact(model: Published, fit: _Covariance) -> Known:
    root, variances = fit.root * np.sqrt(fit.noise), fit.variances * fit.noise
    rows = [base64.b64encode(row.astype("<f8").tobytes()).decode() for row in root]
    terms = {slot: term for term, slot in enumerate(fit.slots.tolist())}
    alone = {slot: float(f"{v:.3g}") for slot, v in enumerate(variances.tolist()) if v}
    # Shrinkage makes effects smaller than they are, and least squares larger.
    is_exact, errors = model.learner.optimizer.is_exact, -variances
    if is_exact:
        errors[fit.slots[1:]] = np.square(root[1:]).sum(axis=1)
    uncertainty = Uncertainty(root=rows, noise_variance=0.0)
    if model.learner.loss.traits.is_quadratic:
        noise = uncertainty.noise_variance = fit.noise / fit.mean_weight
        lacking = fit.degrees / max(model.learner.rows - fit.degrees, 1.0)
        uncertainty.usual_variance = noise * (1 + lacking)
        uncertainty.tails = _tails(model, fit, lacking)
    return Known(uncertainty, terms, alone, errors, is_exact)


def _tails(model: Published, fit: _Covariance, lacking: float) -> float:
    """The quantile of the latest squared errors, over that of normal ones.

    So skewed noise is covered too, as in conformal prediction (Vovk, Gammerman and Shafer 2005).
    `lacking` is what theta's own error adds to a new row's variance, as a share of the noise.
    """
    learner, parts, noise = model.learner, len(model.checkpoints), fit.noise / fit.mean_weight
    latest = int(learner.rows / parts / (1 if learner.repeating else 2))  # early ones are larger
    squares = 2 * np.concatenate([c.model.scores.recent_costs(latest) for c in model.checkpoints])
    if len(squares) < _FEWEST_ERRORS or not (fit.squares > 0 and squares.any()):
        spare = max(learner.rows / (1 + lacking), 1.0)
        return (1 + 1.2 / spare + 3 / spare**2) ** 2  # about what Student's t adds
    # A row that was learned before is fitted too well. A new one met only its partition's model.
    chosen = len(learner.layout.terms.terms) if learner.layout.terms else 0  # to suit those rows
    expected = fit.squares / fit.mean_weight / (learner.rows + 2 * chosen)
    dilution = 1.0  # by the normal errors of that model's theta
    if not learner.repeating:
        behind = parts * learner.rows / (learner.rows - len(squares) / 2)
        expected = np.clip(squares.mean(), noise * (1 + lacking), noise * (1 + behind * lacking))
        dilution = expected / noise / (1 + lacking)
    tails = float(np.quantile(squares, LEVEL, method="weibull") / NORMAL**2 / expected)
    return max(tails, 1 + (tails - 1) * dilution)
