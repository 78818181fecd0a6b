"""What the user says about the labels."""

import re
from typing import Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from streamsgd.errors import quoted

_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_PART = r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|d|h|m|s)"
_LONGEST_MS = 366 * _UNITS_MS["d"]


class JoinOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    labels: str | None = None  # their topic
    key: str | None = None  # a field of both; else the messages' keys
    wait: str | None = None
    default_label: str | None = None
    event_label: str | None = None
    label_if: str | None = None  # FIELD=VALUE

    @field_validator("wait")
    @classmethod
    def _in_one_spelling(cls, text: str | None) -> str | None:
        return text and spelled_duration(_milliseconds(text))

    @model_validator(mode="after")
    def _check_join(self) -> Self:
        given = [name for name in JoinOptions.model_fields if getattr(self, name) is not None]
        if given and not self.labels:
            raise ValueError(f"--{given[-1].replace('_', '-')} belongs to --labels TOPIC")
        if self.labels and not self.wait:
            raise ValueError(
                "--labels needs --wait, the longest that a label may take, such as 30m"
            )
        if self.event_label is not None and self.default_label in (None, self.event_label):
            raise ValueError("--event-label needs another --default-label, for rows with no event")
        if "" in (self.default_label, self.event_label, self.key):
            raise ValueError("--key, --default-label and --event-label can't be empty")
        if self.label_if is not None and not re.fullmatch("[^=]+=.+", self.label_if):
            raise ValueError("--label-if takes FIELD=VALUE, such as type=click")
        return self

    @property
    def wait_ms(self) -> int:
        return _milliseconds(self.wait) if self.wait else 0

    @property
    def skew_ms(self) -> int:
        """By how much a producer's clock may be ahead of ours."""
        return min(max(self.wait_ms, _UNITS_MS["m"]), _UNITS_MS["h"])


def _milliseconds(text: str) -> int:
    parts = re.findall(_PART, text.lower())
    total = round(sum(float(count) * _UNITS_MS[unit] for count, unit in parts))
    if not (re.fullmatch(f"( ?{_PART})+ ?", text.lower()) and 0 < total <= _LONGEST_MS):
        raise ValueError(f"{quoted(text)} is no time such as 45s, 30m, 2h or 7d, of up to a year")
    return total


def spelled_duration(milliseconds: int, most_parts: int = len(_UNITS_MS)) -> str:
    """Such as 1h30m."""
    parts = []
    for unit, size in _UNITS_MS.items():
        count, milliseconds = divmod(milliseconds, size)
        parts += [f"{count}{unit}"] * (count > 0)
    return "".join(parts[:most_parts]) or "0s"
