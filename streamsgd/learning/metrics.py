"""From a row of sums to the scores that a report names."""

import math

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.learning.losses import Loss
from streamsgd.learning.scores import (
    BASELINE,
    CLASSES,
    MODEL,
    OWN_BASELINE,
    OWN_MODEL,
    OWN_SCORED,
    RESIDUALS,
    ROWS,
    SCORED,
)

Named = dict[str, float]


def metrics(loss: Loss, sums: Floats) -> tuple[Named, Named]:
    """The model's scores and the baseline's, under the same names."""
    if not sums[SCORED]:
        return {}, {}
    means = (sums[:ROWS] / sums[SCORED]).tolist()

    def named(place: int, own_place: int) -> Named:
        first, second = means[place : place + 2]
        if loss.traits.has_classes:
            return {"log_loss": first, "accuracy": second}
        explained = 1 - first / means[BASELINE] if means[BASELINE] else 0.0
        errors = {"rmse": math.sqrt(first), "mae": second, "r2": explained}
        if not sums[OWN_SCORED]:
            return errors
        own, covered = (sums[own_place : own_place + 2] / sums[OWN_SCORED]).tolist()
        if loss.traits.link == "exp":
            return {"deviance": own} | errors
        return {"pinball_loss": own, "coverage": covered} | errors

    ours, theirs = ({}, {}) if loss.traits.has_many_classes else _of_histograms(sums)
    return named(MODEL, OWN_MODEL) | ours, named(BASELINE, OWN_BASELINE) | theirs


def _of_histograms(sums: Floats) -> tuple[Named, Named]:
    """None until both classes were scored. The baseline's are those of the classes' true shares."""
    classes, residuals = sums[CLASSES:].reshape(2, -1)[:, ::-1], sums[RESIDUALS:CLASSES]
    if not classes.any(axis=1).all():
        return {}, {}
    total = classes.sum()
    (negatives, positives), row = classes / total, 1 / sums[ROWS]
    share, counts = positives.sum(), negatives + positives
    # Rows of one bin are taken to be in random order, so on average each is in its middle.
    hits, rank = positives.cumsum() - positives / 2, counts.cumsum() - counts / 2
    itself = np.minimum(positives, row) / 2
    precision = np.divide(
        hits + itself, rank + itself, out=np.zeros(len(hits)), where=positives > 0
    )
    ours = {
        "auc": (negatives / negatives.sum() * hits).sum() / share,
        "average_precision": (positives * precision).sum() / share,
        "calibration": 1 + residuals.sum() / total / share,
        "calibration_error": np.abs(residuals).sum() / total,
    }
    theirs = 0.5, float(share), 1.0, 0.0
    return {name: float(value) for name, value in ours.items()}, dict(
        zip(ours, theirs, strict=True)
    )
