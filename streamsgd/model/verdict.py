"""The drift rule, and the checks that keep it from misleading."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from streamsgd.engine.checkpoint import EpochSummary
from streamsgd.errors import listed
from streamsgd.learning.drift import Target
from streamsgd.learning.learner import Learner

VerdictName = Literal["learning", "converged", "stalled", "noise_floor", "diverged"]

_NEGLIGIBLE = 1e-3  # a share of the cost


class Verdict(NamedTuple):
    name: VerdictName
    advice: str


def judge(
    epochs: Sequence[EpochSummary], is_still: bool, learner: Learner, target: Target
) -> Verdict:
    """`is_still` is the drift rule's own answer for the last of these epochs."""
    has_rate = learner.optimizer.has_rate
    hopeless_cost = 1e3 * (1 + target.mean**2 + target.deviation**2)
    if learner.optimizer.diverged or (has_rate and epochs and epochs[-1].cost > hopeless_cost):
        return Verdict(
            "diverged",
            "Alpha is too large for these features, and this is the last finite model. Lower "
            "--alpha, or leave it out for the optimizer that needs none.",
        )
    if not epochs:
        return Verdict("learning", "No epoch has ended yet. Send more rows.")
    last = epochs[-1]
    if not last.whole:
        return Verdict(
            "learning",
            "The last epoch did not have exactly the rows that the replay sent. Replay again, on "
            "a topic that nothing else writes to.",
        )
    is_far = last.shortfall > _NEGLIGIBLE * (last.cost + _NEGLIGIBLE * target.deviation**2)
    if is_still and not is_far:
        caveat = "" if learner.optimizer.is_exact else ", near the optimum if not at it"
        return Verdict("converged", f"The model is ready to use{caveat}.")
    if is_still and has_rate:
        return Verdict(
            "stalled",
            "Theta hardly moves, but it is not at the optimum. Raise --alpha, lower --epsilon or "
            "standardise; or leave --alpha out for the optimizer that needs none.",
        )
    if not learner.optimizer.is_exact and not is_far and _is_level(epochs, has_rate):
        if learner.classes is not None:
            return Verdict("noise_floor", "More epochs will not help. The model is ready to use.")
        remedy = "Lower --alpha or add --average" if has_rate else "Raise --max-terms"
        return Verdict(
            "noise_floor",
            f"More epochs will not help: this is as close as these settings get. {remedy} to get "
            "closer, or use the model as it is.",
        )
    return Verdict("learning", "Theta is still moving. Give it more epochs or rows.")


def vetted(verdict: Verdict, faults: Sequence[str], leak: Sequence[str]) -> Verdict:
    """A model with faults is not for use, however still. A leak may be an honest, exact law."""
    is_usable = verdict.name in ("converged", "noise_floor")
    if faults and verdict.name != "diverged":
        wrong = " ".join(faults)
        if is_usable:
            return Verdict("stalled", wrong)
        return Verdict(verdict.name, f"{wrong} {verdict.advice}")
    if leak and is_usable:
        return Verdict(
            verdict.name,
            f"The target follows from {listed(leak)}. Before you use the model, check that this "
            "is known when you predict.",
        )
    return verdict


def _is_level(epochs: Sequence[EpochSummary], has_rate: bool) -> bool:
    """Whether the cost has stopped falling, while drift is not on its way to zero."""
    if len(epochs) < 5:
        return False
    costs = [summary.cost for summary in epochs[-4:]]
    is_flat = sum(costs[2:]) >= (1 - _NEGLIGIBLE) * sum(costs[:2])
    shrink = 1.0 if has_rate else 0.85
    return is_flat and any(b.drift >= shrink * a.drift for a, b in pairwise(epochs[-4:]))
