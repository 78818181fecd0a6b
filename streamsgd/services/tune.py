"""The search for plain SGD's alpha."""

from collections.abc import Sequence

from pydantic import BaseModel

from streamsgd.engine.settings import Settings
from streamsgd.services.fit import Fitting
from streamsgd_producer.dataset import Dataset, Schedule

_AS_GOOD, _NEARLY_AS_GOOD = 1.001, 1.01  # of the lowest cost


class Trial(BaseModel):
    alpha: float
    verdict: str
    epochs: int
    cost: float


class Tuning(BaseModel):
    trials: list[Trial]
    best_alpha: float | None
    advice: str


def tuned(dataset: Dataset, candidates: Sequence[Settings], schedule: Schedule) -> Tuning:
    """The best is the quickest of those that end as low as any, preferring one that converged."""
    trials = []
    for settings in candidates:
        *_, model = Fitting(dataset, settings, schedule)
        last, verdict = model.epochs[-1], model.verdict.name
        trials.append(
            Trial(alpha=settings.alpha or 0, verdict=verdict, epochs=last.epoch, cost=last.cost)
        )
    usable = [trial for trial in trials if trial.verdict not in ("diverged", "stalled")]
    if not usable:
        advice = "No alpha works. Try other --alphas, or the default optimizer, which needs none."
        return Tuning(trials=trials, best_alpha=None, advice=advice)
    lowest = min(trial.cost for trial in usable)
    good = [trial for trial in usable if trial.cost <= lowest * _AS_GOOD]
    best = min(good, key=lambda trial: (trial.verdict != "converged", trial.epochs, trial.cost))
    near = [t for t in usable if t.verdict == "converged" and t.cost <= lowest * _NEARLY_AS_GOOD]
    if near and best.verdict != "converged":
        best = min(near, key=lambda trial: trial.cost)
    advice = f"The best is --alpha {best.alpha:g}: {best.verdict} after {best.epochs} epochs."
    if best.verdict == "learning":
        advice += " It has the lowest cost, but needs more epochs to converge."
    return Tuning(trials=trials, best_alpha=best.alpha, advice=advice)
