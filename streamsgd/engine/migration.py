"""Stored formats, and the step from each to the next.

A step rewrites plain JSON and uses none of today's classes, so it stays right when they change.
"""

from collections.abc import Callable
from typing import Any

import orjson
from pydantic import BaseModel

from streamsgd.errors import StreamsgdError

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
    return {"settings": old.pop("settings"), "position": old, **new}


_STEPS: dict[int, Callable[[Document], Document]] = {1: _from_1}
