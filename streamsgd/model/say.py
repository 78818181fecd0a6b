"""How much say each partition has once the data has changed.

Only the order of timestamps counts, and one partition alone can't silence the others. So a clock
that runs ahead gains a partition no more than its rows do.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint, ModelState
from streamsgd.learning.absurd import has_slipped_in
from streamsgd.learning.learner import Learner
from streamsgd.model.recent import clock_of

_CLEARING_MESSAGES = 256  # since a change elsewhere, in which a partition would have seen it too
_HALF_LIFE_MESSAGES, _HALF_LIFE_A_TERM = 2000, 20
_LEAST_SAY = 1e-9  # so that features which no other partition has stay as they were


def says_of(checkpoints: Sequence[Checkpoint], challengers: Mapping[int, Learner]) -> list[float]:
    """The share of each one's evidence that counts; 0 if all is from before the topic changed.

    Where only one partition has changed, a quiet one fades as messages come to the others.
    The `challengers`, by their place, count as changes that their partitions have yet to confirm.
    """
    changed_ms = np.array([c.model.stream.changed_ms for c in checkpoints], float)
    says = [1.0] * len(checkpoints)
    if not changed_ms.any() and not challengers:
        return says
    changes = np.array([c.model.changes for c in checkpoints])
    rows = np.array([c.position.rows_learned for c in checkpoints])
    clocks = [clock_of(checkpoint) for checkpoint in checkpoints]
    for k, challenger in challengers.items():
        changed_ms[k] = _time_before(clocks[k], challenger.scaler.evidence_rows)
        changes[k] += 1
    silences = np.sum([np.interp([t[-1] for t, _ in clocks], *clock) for clock in clocks], axis=0)
    for k, clock in enumerate(clocks):
        is_news = changed_ms > _time_before(clock, _CLEARING_MESSAGES)
        is_ahead = is_news & (changes > changes[k])
        if k in challengers:
            continue
        if not is_news[k] and (is_ahead.sum() > 1 or rows[is_ahead].sum() > 2 / 3 * rows.sum()):
            says[k] = 0.0
        elif (is_news.any() or changed_ms[k]) and (learner := checkpoints[k].model.learner):
            half_life = _HALF_LIFE_MESSAGES + _HALF_LIFE_A_TERM * learner.layout.size
            says[k] = max(0.5 ** (silences.item(k) / half_life), _LEAST_SAY)
    return says


def _time_before(clock: tuple[Floats, Floats], messages: float) -> float:
    times, since = clock
    return max(float(np.interp(-messages, -since, times)), 0.0)


def spoiled_ones(models: Sequence[ModelState]) -> list[bool]:
    """Those that learned an absurd value before they could tell, judging by the fullest other."""
    watched = {k: (m.tracker, m.learner) for k, m in enumerate(models) if m.tracker and m.learner}
    fullest = sorted(watched, key=lambda k: -watched[k][1].scaler.evidence_rows)[:2]
    spoiled = [False] * len(models)
    for k, (tracker, learner) in watched.items() if len(watched) > 1 else ():
        other, _ = watched[fullest[k == fullest[0]]]
        shared = 1 + learner.layout.dense  # sparse numbers have other slots in each partition
        spoiled[k] = has_slipped_in(tracker.moments(learner)[:, :shared], other.limits)
    return spoiled if not all(spoiled) else [False] * len(models)


def with_say(learner: Learner, say: float) -> Learner:
    return learner if say == 1 else learner.share(1 / say) if say else learner.restarted()
