"""How much say each partition has once the data has changed.

Only the order of timestamps counts, and one partition alone can't silence the others. So a clock
that runs ahead gains a partition no more than its rows do.
"""

from collections.abc import Sequence

import numpy as np

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.learning.learner import Learner
from streamsgd.model.recent import clock_of

_CLEARING_MESSAGES = 256  # since a change elsewhere, in which a partition would have seen it too
_HALF_LIFE_MESSAGES, _HALF_LIFE_A_TERM = 2000, 20
_LEAST_SAY = 1e-9  # so that features which no other partition has stay as they were


def says_of(checkpoints: Sequence[Checkpoint]) -> list[float]:
    """The share of each one's evidence that counts; 0 if all is from before the topic changed.

    Where only one partition has changed, a quiet one fades as messages come to the others.
    """
    changed_ms = np.array([c.model.stream.changed_ms for c in checkpoints])
    says = [1.0] * len(checkpoints)
    if not changed_ms.any():
        return says
    changes = np.array([c.model.changes for c in checkpoints])
    rows = np.array([c.position.rows_learned for c in checkpoints])
    clocks = [clock_of(checkpoint) for checkpoint in checkpoints]
    silences = np.sum([np.interp([t[-1] for t, _ in clocks], *clock) for clock in clocks], axis=0)
    for k, (times, since) in enumerate(clocks):
        is_news = changed_ms > max(np.interp(-_CLEARING_MESSAGES, -since, times), 0)
        is_ahead = is_news & (changes > changes[k])
        if not is_news[k] and (is_ahead.sum() > 1 or rows[is_ahead].sum() > 2 / 3 * rows.sum()):
            says[k] = 0.0
        elif (is_news.any() or changed_ms[k]) and (learner := checkpoints[k].model.learner):
            half_life = _HALF_LIFE_MESSAGES + _HALF_LIFE_A_TERM * learner.layout.size
            says[k] = max(0.5 ** (silences.item(k) / half_life), _LEAST_SAY)
    return says


def with_say(learner: Learner, say: float) -> Learner:
    return learner if say == 1 else learner.share(1 / say) if say else learner.restarted()
