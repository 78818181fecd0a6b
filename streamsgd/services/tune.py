"""The reference experiment's search for alpha."""

from collections.abc import Sequence

from pydantic import BaseModel

from streamsgd.engine.settings import Settings
from streamsgd.services.fit import Fitting
from streamsgd_producer.dataset import Dataset, Schedule

_AS_GOOD = 1.001  # of the lowest cost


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
    advice = f"The best is --alpha {best.alpha:g}: {best.verdict} after {best.epochs} epochs."
    return Tuning(trials=trials, best_alpha=best.alpha, advice=advice)
