"""Each loss as a function of the score, `x . theta`: its cost, slope and curvature."""

import math
from typing import Literal, NamedTuple, Self

import numpy as np

from streamsgd.compiled import Floats, inlined, routine
from streamsgd.learning.state import Array, State

LossName = Literal["squared", "logistic", "poisson", "huber", "quantile"]
Link = Literal["identity", "logistic", "exp", "softmax"]
_SQUARED, _LOGISTIC, _POISSON, _HUBER, _QUANTILE, _MULTINOMIAL = range(6)


class Traits(NamedTuple):
    kind: int
    link: Link = "identity"  # from a score to a prediction
    is_quadratic: bool = False  # so that one Newton step solves it
    is_least_squares: bool = False  # perhaps reweighted, so that residuals tell the noise
    is_likelihood: bool = False  # so that the textbook's covariance holds
    lowest_target: float = -math.inf

    @property
    def has_classes(self) -> bool:
        return self.link in ("logistic", "softmax")

    @property
    def has_many_classes(self) -> bool:
        return self.kind == _MULTINOMIAL

    @property
    def has_coverage(self) -> bool:
        return self.kind == _QUANTILE

    @property
    def is_unitless(self) -> bool:
        """Whether scores lack the target's units. Then a feature can drive them to infinity."""
        return self.link != "identity"

    def score_limit(self, largest_target: float, rows: float) -> float:
        """No score above this is served, and no logit below its negative.

        Among more than two classes, no score counts as further than this below the highest.
        A link would turn one outlying feature into a certainty, or into an astronomical rate.
        A stream's first `rows` may all be alike, so they can't make a model sure.
        """
        if self.link == "exp":
            return math.log(2 * largest_target + 1)
        return min(_YOUNG_LOGIT + rows / _ROWS_A_LOGIT, CERTAIN) if self.has_classes else math.inf


TRAITS: dict[LossName, Traits] = {
    "squared": Traits(_SQUARED, is_quadratic=True, is_least_squares=True, is_likelihood=True),
    "logistic": Traits(_LOGISTIC, "logistic", is_likelihood=True),
    "poisson": Traits(_POISSON, "exp", is_likelihood=True, lowest_target=0.0),
    "huber": Traits(_HUBER, is_least_squares=True),
    "quantile": Traits(_QUANTILE),
}
MULTINOMIAL = Traits(_MULTINOMIAL, "softmax")  # what logistic loss is, with over two classes
_BY_KIND = {traits.kind: traits for traits in (*TRAITS.values(), MULTINOMIAL)}

# What kernels know of a loss. Huber's threshold, and the width over which the quantile loss is
# smoothed, are WIDTH times SPREAD. That follows MEDIAN, a running median of the absolute error
# over SEEN rows: row by row on a stream, and in STAGES on a replay until it is FINAL.
KIND, TAU, WIDTH, SPREAD, MEDIAN, SEEN, STAGES, FINAL = range(8)

_HUBER_WIDTH = 1.345 / 0.6745  # 95% efficient under normal noise
_QUANTILE_WIDTH = 0.2
_SMOOTHED_ROWS = 25.0  # for each term, at which a stream's quantile is smoothed by that width
_MOST_STAGES = 4
_MAX_LOG_RATE = 230.0  # a rate of 1e100, the largest target
_MIN_CURVATURE = 1e-10
_ANY_SPREAD = 1e100
_YOUNG_LOGIT, _ROWS_A_LOGIT = 5.0, 100.0
CERTAIN = 36.0  # the logit beyond which a probability rounds to 1


class Loss(State):
    values: Array

    @classmethod
    def named(cls, name: LossName, quantile: float = 0.5, has_many_classes: bool = False) -> Self:
        kind = _MULTINOMIAL if has_many_classes else TRAITS[name].kind
        loss = cls(values=np.array([kind, quantile, 0, 0, 0, 0, 0, 0.0]))
        loss.reopen()
        return loss

    @property
    def kind(self) -> int:
        return int(self.values.item(KIND))

    @property
    def traits(self) -> Traits:
        return _BY_KIND[self.kind]

    @property
    def threshold(self) -> float | None:
        """Huber's."""
        return float(self.values[WIDTH] * self.values[SPREAD]) if self.kind == _HUBER else None

    @property
    def is_final(self) -> bool:
        """Whether this is the loss to converge on, and not a stage on the way to it."""
        return not has_spread(self.values) or bool(self.values[FINAL])

    def reopen(self) -> None:
        """New rows are coming, whose errors may have another spread."""
        # Smoothing pushes a quantile outward by up to this many widths.
        outward = max(abs(math.log(1 / self.values[TAU] - 1)), 1.0)
        self.values[WIDTH] = _HUBER_WIDTH if self.kind == _HUBER else _QUANTILE_WIDTH / outward
        self.values[STAGES:] = 0

    def refine(self) -> None:
        """Go to the next stage: take up the spread last measured, and narrow any smoothing."""
        values = self.values
        steady = math.isclose(values[MEDIAN], values[SPREAD], rel_tol=0.05)
        values[SPREAD], values[SEEN] = values[MEDIAN], 0
        values[STAGES] += 1
        values[WIDTH] /= 2 if self.kind == _QUANTILE else 1
        values[FINAL] = values[STAGES] >= _MOST_STAGES or (steady and self.kind == _HUBER)

    def noise(self, cost: float, curvature: float) -> float:
        """What turns inverse information into variance, given a row's mean cost and curvature."""
        if self.kind == _QUANTILE:
            return float(self.values[TAU] * (1 - self.values[TAU]) / curvature)
        return 1.0 if self.traits.is_unitless else 2 * cost


@inlined
def is_quadratic(loss: Floats) -> bool:
    return bool(loss[KIND] == _SQUARED)


@inlined
def has_spread(loss: Floats) -> bool:
    """Whether its shape follows the size of the errors."""
    return bool(loss[KIND] == _HUBER or loss[KIND] == _QUANTILE)


@inlined
def has_classes(kind: float) -> bool:
    """Just two."""
    return kind == _LOGISTIC


@inlined
def has_many_classes(kind: float) -> bool:
    """Then what stands for a row's score is its cost, which is negative if the model was wrong."""
    return kind == _MULTINOMIAL


@inlined
def has_rate(loss: Floats) -> bool:
    """Whether a prediction is the exponential of the score."""
    return bool(loss[KIND] == _POISSON)


@inlined
def bend(loss: Floats) -> float:
    """The distance between scores over which the curvature changes."""
    return float(loss[WIDTH] * loss[SPREAD]) if has_spread(loss) else 1.0


@inlined
def within_certainty(loss: Floats, score: float) -> float:
    return min(max(score, -CERTAIN), CERTAIN) if has_classes(loss[KIND]) else score


@inlined
def evaluate(loss: Floats, score: float, target: float) -> tuple[float, float, float]:
    """The cost, its slope in the score, and the curvature that a Newton step should use."""
    kind, error = loss[KIND], score - target
    if kind == _SQUARED:
        return error * error / 2, error, 1.0
    if kind == _LOGISTIC:
        softplus, chance = _softplus(score)
        return softplus - target * score, chance - target, _floored(chance * (1 - chance))
    if kind == _POISSON:  # half the deviance, so that a perfect fit costs nothing
        rate = math.exp(min(score, _MAX_LOG_RATE))
        surprise = target * (math.log(target) - score) if target > 0 else 0.0
        return rate - target + surprise, rate - target, _floored(rate)
    if kind == _MULTINOMIAL:
        return abs(score), 1.0, 1.0
    width = loss[WIDTH] * loss[SPREAD]
    if kind == _HUBER:
        if abs(error) <= width or width == 0:
            return error * error / 2, error, 1.0
        return width * (abs(error) - width / 2), math.copysign(width, error), width / abs(error)
    if width == 0:  # no error has been seen yet, so the target's units are unknown
        slope = (error > 0) - loss[TAU] if error else 0.0
        return slope * error, slope, 1 / (abs(error) or _ANY_SPREAD)
    softplus, above = _softplus(error / width)
    cost = width * softplus - loss[TAU] * error
    # Far from the kink nothing bends, and a Newton step from a few such rows would be endless.
    return cost, above - loss[TAU], max(above * (1 - above), 1e-4) / width


@inlined
def mean_of(kind: float, score: float) -> float:
    """The prediction, in the target's units."""
    if kind == _LOGISTIC:
        return 1 / (1 + math.exp(-score))
    return math.exp(min(score, _MAX_LOG_RATE)) if kind == _POISSON else score


def first_score(kind: int, target: float) -> float:
    """Where the intercept starts, so that a target far from zero needs no long walk."""
    if kind == _POISSON:
        return math.log(target + 0.5)
    return 0.0 if kind == _LOGISTIC else target + 0.0  # never a negative zero


@inlined
def follow_spread(loss: Floats, error: float, at_once: bool) -> None:
    if not has_spread(loss) or error == 0:
        return
    loss[SEEN] += 1
    step = 1 + max(4 / (loss[SEEN] + 10), 0.002)
    if loss[MEDIAN] == 0:
        loss[MEDIAN] = abs(error)
    else:
        loss[MEDIAN] *= step if abs(error) > loss[MEDIAN] else 1 / step
    loss[MEDIAN] = max(loss[MEDIAN], 1 / _ANY_SPREAD)  # or its inverse could overflow
    if at_once:
        loss[SPREAD] = loss[MEDIAN]


@inlined
def take_up_median(loss: Floats, rows_per_term: float) -> None:
    """A young quantile is smoothed more, to have rows in its bend, and an old one less, for bias.

    With much more, the outward push of the smoothing would widen the spread without end.
    """
    share = math.sqrt(_SMOOTHED_ROWS / rows_per_term) if loss[KIND] == _QUANTILE else 1.0
    loss[SPREAD] = loss[MEDIAN] * min(max(share, 0.5), 2.0)


@inlined
def unit_curvature(loss: Floats) -> float:
    """About what one row adds to a precision. Only the quantile loss's has the target's units."""
    return 0.25 / (loss[SPREAD] or _ANY_SPREAD) if loss[KIND] == _QUANTILE else 1.0


@routine
def settled_score(loss: Floats, score: float, target: float, variance: float) -> float:
    """The score after this row has been learned, given how uncertain it is now.

    It solves `settled = score - variance * slope(settled)`. Taking the loss's slope and curvature
    there, and not at `score`, is what keeps a step on a rare feature from overshooting.
    """
    _, slope, curvature = evaluate(loss, score, target)
    reach = -variance * slope
    low, high = min(score, score + reach), max(score, score + reach)
    near = 0.01 * bend(loss)
    if loss[KIND] == _SQUARED or abs(reach) < 10 * near:
        return score
    settled = score
    if loss[KIND] == _POISSON:  # Newton comes down an exponential only one unit a step
        settled = min(score, math.log(target + 1 + abs(score) / variance))
        _, slope, curvature = evaluate(loss, settled, target)
    for _ in range(200):
        excess = settled - score + variance * slope
        low, high = (low, settled) if excess > 0 else (settled, high)
        step = excess / (1 + variance * curvature)
        if abs(step) < near or high - low < near:
            break
        if loss[KIND] == _POISSON:  # from below it would overshoot
            step = max(step, -2.0)
        settled = settled - step if low < settled - step < high else (low + high) / 2
        _, slope, curvature = evaluate(loss, settled, target)
    return settled


@inlined
def _softplus(x: float) -> tuple[float, float]:
    """`log(1 + exp(x))` and its derivative, without overflow."""
    small = math.exp(-abs(x))
    return max(x, 0.0) + math.log1p(small), (1.0 if x > 0 else small) / (1 + small)


@inlined
def _floored(curvature: float) -> float:
    return max(curvature, _MIN_CURVATURE)
