"""What keeps a model from being ready to use, even though theta is still."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.tally import NO_CLASS, RECENT_ROWS, THIRD_VALUE
from streamsgd.errors import quoted
from streamsgd.learning.losses import Loss
from streamsgd.learning.scores import LEADS, POSITIVES, ROWS, judged_losses
from streamsgd.model.recent import recent_rejections, recent_sums

_STANDARD_ERRORS = 3.0
# A few wild predictions bring their own standard error with them. Over so many rows, a loss that is
# higher by this share is never put down to chance.
_MANY_ROWS, _FAR_WORSE = 500, 0.25
_NEGLIGIBLE = 1e-3
_LATEST_MESSAGES = 1000  # enough to show that a feed has broken
_STRAYS = 2  # so few rejections say nothing of a class
_REMEDY = "Mend what the rejections name, or choose other settings."


def worse_than_baseline(loss: Loss, sums: Floats) -> Iterator[str]:
    """By a paired test on the rows' losses, as Diebold and Mariano's."""
    ours, theirs = judged_losses(loss, sums)
    chance = _STANDARD_ERRORS * math.sqrt(sums[LEADS])
    if sums[ROWS] >= _MANY_ROWS:
        chance = min(chance, _FAR_WORSE * theirs)
    if theirs > 0 and ours - theirs > max(chance, _NEGLIGIBLE * theirs):
        yield (
            f"The model has lately been worse than the baseline, which uses no feature: its loss "
            f"is {ours / theirs:.4g} times as large. Look for a change or bad values in the data, "
            "and for features that tell nothing."
        )


def rejected_too_much(
    checkpoints: Sequence[Checkpoint], labels: tuple[str, str] | None
) -> Iterator[str]:
    """Of the input or of one class, ever or lately. Only the first finding is told."""
    learned, rejected, messages = (
        sum(getattr(checkpoint.position, name) for checkpoint in checkpoints)
        for name in ("rows_learned", "rows_rejected", "messages")
    )
    if not rejected:
        return
    by_target = np.sum([c.model.tally.ever_rejected for c in checkpoints], axis=0)
    sums = np.sum([c.model.scores.of_all() for c in checkpoints], axis=0)
    spans = [("", learned, rejected, by_target, sums)]
    for span in (min(messages, RECENT_ROWS), min(messages, _LATEST_MESSAGES)):
        by_target = span * recent_rejections(checkpoints, span)
        kept = (span - by_target.sum()) * learned / max(messages - rejected, 1)
        if by_target[:NO_CLASS].any():
            sums = recent_sums(checkpoints, span)
        spans.append((" lately", kept, by_target.sum(), by_target, sums))
    for when, learned, rejected, by_target, sums in spans:
        if what := _mostly_rejected(learned, rejected, by_target, sums, labels):
            yield f"Most {what} have{when} been rejected. {_REMEDY}"
            return


def _mostly_rejected(
    learned: float, rejected: float, by_target: Floats, sums: Floats, labels: tuple[str, str] | None
) -> str | None:
    if rejected > learned:
        return "messages"
    if not (labels and sums[ROWS]):
        return None
    classes = learned * np.array([sums[ROWS] - sums[POSITIVES], sums[POSITIVES]]) / sums[ROWS]
    for label, kept, lost in zip(labels, classes, by_target, strict=False):
        if lost > max(kept, _STRAYS):
            return f"messages of the class {quoted(label)}"
    rarer = classes.argmin()  # a third value is likely to be that class, written another way
    if by_target[rarer] + by_target[THIRD_VALUE] > max(classes[rarer], _STRAYS):
        return f"messages whose class is not {quoted(labels[1 - rarer])}"
    return None
