"""All that the dashboard draws, as one JSON document."""

import base64
from itertools import pairwise
from typing import Any

import numpy as np

from streamsgd.engine.progress import Rejection
from streamsgd.errors import printable
from streamsgd.model.coefficients import Coefficients
from streamsgd.web.feed import Feed
from streamsgd.web.served import Served

_PREVIEW_BYTES = 240
_DRAWN_OTHERWISE = {
    "join",
    "theta",
    "coefficients",
    "classes",
    "columns",
    "effects",
    "without_forgetting",
    "standard_errors",
}


def state_of(feed: Feed) -> dict[str, Any]:
    served = feed.served
    return {
        "name": feed.name,
        "kafka_reachable": feed.kafka_reachable,
        "problem": feed.problem,
        "model": _model(served) if served else None,
        "join": feed.join and feed.join.model_dump(),
        "waiting": feed.waiting,
        "costs": [{"partition": p, "points": points} for p, points in feed.sketch.costs.items()],
        "drifts": _drifts(feed),
        "rates": _rates(feed),
        "lag": list(feed.lag.items()),
        "rejections": [_rejection(rejection) for rejection in reversed(feed.rejections)],
    }


def _model(served: Served) -> dict[str, Any]:
    summary = {key: value for key, value in served.report.items() if key not in _DRAWN_OTHERWISE}
    drawn = {"coefficients": _coefficients(served), "pictures": served.pictures}
    return summary | {"age_s": served.age_s} | drawn


def _coefficients(served: Served) -> list[dict[str, Any]]:
    """`scale` makes coefficients comparable: a number's deviation, and 1 for a category."""
    coordinates, report = served.model.problem.coordinates, served.report
    slots = Coefficients(coordinates, np.zeros(coordinates.layout.size)).slots
    fits = {f"{label}: ": fit for label, fit in (report["classes"] or {}).items()} or {"": report}
    deviations, counts = (
        coordinates.scaler.deviations().tolist(),
        coordinates.scaler.counts.tolist(),
    )
    return [
        {
            "name": printable(prefix + name),
            "value": value,
            "error": report["standard_errors"].get(name),
            "share": counts[slots[name]] / (counts[0] or 1.0),
            "scale": deviations[slots[name]] if name in served.export.numbers else 1.0,
        }
        for prefix, fit in fits.items()
        for name, value in fit["coefficients"].items()
    ]


def _drifts(feed: Feed) -> list[tuple[int, float]]:
    """The model has the last word: progress records know one partition, and may lag."""
    if feed.served is None or not (epochs := feed.served.model.epochs):
        return []
    drifts = feed.sketch.drifts | {summary.epoch: summary.drift for summary in epochs}
    return sorted(point for point in drifts.items() if point[0] <= epochs[-1].epoch)


def _rates(feed: Feed) -> list[tuple[float, float]]:
    """Seconds before the last count, and rows a second. A rollback is no negative rate."""
    return [
        (
            after.time_s - feed.counts[-1].time_s,
            max(after.rows_learned - before.rows_learned, 0) / (after.time_s - before.time_s),
        )
        for before, after in pairwise(feed.counts)
    ]


def _rejection(rejection: Rejection) -> dict[str, Any]:
    start = base64.b64decode(rejection.value_base64[: _PREVIEW_BYTES // 3 * 4])
    text = printable(start.decode(errors="backslashreplace"))
    return {
        "topic": rejection.topic and printable(rejection.topic),
        "partition": rejection.partition,
        "offset": rejection.offset,
        "reason": printable(rejection.reason),
        "message": text + "…" * (rejection.value_bytes > len(start)),
    }
