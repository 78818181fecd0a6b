"""Stored formats, and the step from each to the next.

A step rewrites plain JSON and uses none of today's classes, so it stays right when they change.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel

from streamsgd.errors import StreamsgdError
from streamsgd.learning.state import dump_array, load_array, widened

FORMAT = 2
Document = dict[str, Any]


class _Numbered(BaseModel):
    format: int


def format_of(text: bytes, newest: int, what: str) -> int:
    """Refuse JSON that a later release wrote, before its other fields fail to validate."""
    if (found := _Numbered.model_validate_json(text).format) > newest:
        raise StreamsgdError(
            f"This {what} has format {found}, and this streamsgd reads formats up to {newest}. "
            "Upgrade streamsgd."
        )
    return found


def migrated(text: bytes) -> bytes:
    """A checkpoint's JSON, of any released format, in today's."""
    if (found := format_of(text, FORMAT, "checkpoint")) == FORMAT:
        return text
    document = orjson.loads(text)
    for number in range(found, FORMAT):
        document = _STEPS[number](document) | {"format": number + 1}
    return orjson.dumps(document)


def _from_1(old: Document) -> Document:
    """Format 1 had the fields of all three parts side by side."""
    parts = {
        "features": ("plan", "late_roles", "held"),
        "model": ("learner", "scores", "epoch", "consensus", "is_consensus", "stream"),
    }
    new = {part: {name: old.pop(name) for name in names} for part, names in parts.items()}
    del old["format"]
    model = new["model"]
    agreed = model["consensus"] and model["consensus"]["learner"]
    for learner in filter(None, (model["learner"], agreed, *model["stream"]["snapshots"])):
        _keep_correction(learner)
        _drop_padding(learner)
        _make_late_numbers_sparse(learner)
        _count_values(learner)
        learner["largest_target"] = "Infinity"  # it is unknown, and so limits nothing
    _from_1_changes(model, old["rows_learned"] + old["rows_rejected"] + old["rows_skipped"])
    for learner in filter(None, (model["learner"], agreed, *model["stream"]["snapshots"])):
        del learner["tracker"]
        learner["optimizer"].pop("forgotten", None)
        _count_prior(learner["optimizer"])
    _lengthen_scores(model)
    return {"settings": old.pop("settings"), "position": old, **new}


def _count_prior(optimizer: Document) -> None:
    """The adaptive optimizer kept its prior apart, and counted a replay's rows in every epoch."""
    if optimizer["name"] == "adaptive":
        precision = load_array(optimizer["precision"]) / optimizer.pop("priors")
        optimizer["precision"] = dump_array(precision + optimizer.pop("prior"))


def _keep_correction(learner: Document) -> None:
    """One of two could be served on top of theta. A factor's evidence has no place for it."""
    optimizer, tracker = learner["optimizer"], learner["tracker"]
    served = load_array(tracker["corrections"])[load_array(tracker["status"])[:2] > (8, 20), :-8]
    if len(served) and "theta" in optimizer:
        optimizer["theta"] = dump_array(load_array(optimizer["theta"]) + served[0])


def _count_values(learner: Document) -> None:
    """The largest deviation is unknown, so it is taken to be as large as can be."""
    moments = load_array(learner["scaler"]["moments"])
    values, peaks = moments[0].copy(), np.sqrt(moments[4])
    values[1 + len(learner["layout"]["numbers"]) :] = 0
    learner["scaler"]["moments"] = dump_array(np.vstack((moments, values, peaks)))


def _from_1_changes(model: Document, messages: int) -> None:
    """A learner counted its changes, and its optimizer kept what it had forgotten."""
    stream, learner = model["stream"], model["learner"]
    del stream["rows"]
    older_ms, newer_ms = stream.pop("marks_ms")
    block = str(max(messages // 250 - 1, 0))
    model["tally"] = {"began_ms": {block: older_ms or newer_ms}, "last_ms": newer_ms}
    if learner is None:
        return
    model["changes"] = int(load_array(learner["tracker"]["status"])[5])
    optimizer = learner["optimizer"]
    if (forgotten := optimizer.pop("forgotten", None)) and not optimizer["earlier"]:
        whole = {name: value for name, value in learner.items() if name != "tracker"}
        whole["optimizer"] = optimizer | {"factor": forgotten, "earlier": optimizer["factor"]}
        model["tracker"] = {"trials": {"whole": {"learner": whole}}}


def _lengthen_scores(model: Document) -> None:
    """Format 2 has 552 more sums, and a running quantile, which starts at the running mean."""
    scores, consensus = model["scores"], model["consensus"]
    for owner, name in ((scores, "sums"), (consensus, "sums"), (consensus, "first_sums")):
        if owner:
            owner[name] = dump_array(widened(load_array(owner[name]), at=7, count=552))
    scores["running"] = dump_array(load_array(scores["running"])[[0, 1, 2, 3, 4, 3]])


def _drop_padding(learner: Document) -> None:
    for name in ("factor", "earlier", "forgotten"):
        if factor := learner["optimizer"].get(name):
            triangle = load_array(factor["triangle"])
            factor["triangle"] = dump_array(triangle[:, : len(triangle)])
            factor["count"] = dump_array(load_array(factor["count"]).repeat(2))  # weights of 1


def _make_late_numbers_sparse(learner: Document) -> None:
    """They come last already. But a sparse number is centred, even where none is standardised."""
    layout, optimizer = learner["layout"], learner["optimizer"]
    first, end = 1 + len(layout["numbers"]) - len(layout.pop("late")), 1 + len(layout["numbers"])
    layout["dense"] = first - 1
    if learner["scaler"]["standardize"]:
        return
    count, shift, centre, sums = load_array(learner["scaler"]["moments"])[:4, first:end]
    means = shift + centre + sums / count.clip(min=1e-300)
    owners = (optimizer, optimizer.get("newton") or {})
    for owner, name in product(owners, ("theta", "thetas", "anchor", "best")):
        if name in owner:
            thetas = load_array(owner[name])
            thetas[..., 0] += thetas[..., first:end] @ means
            owner[name] = dump_array(thetas)


_STEPS: dict[int, Callable[[Document], Document]] = {1: _from_1}
