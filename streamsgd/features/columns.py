"""What the user says about the columns."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.formats.names import covers, has_field, names_in

_NAME_LISTS = ("features", "ignore", "categorical", "numeric")


class Columns(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    target: str
    weight: str | None = None
    features: tuple[str, ...] = ()  # none means all
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    terms: str | None = None  # "auto", or written out; without it the model is linear
    timezone: str | None = None  # for hours and weekdays; else each time's own offset, or UTC
    sparse: bool = False  # for sparse matrices: late numbers have no limit, and are 0 where absent
    updates: Literal["learn", "skip"] | None = None  # of Debezium's, when they have no `before`

    @field_validator(*_NAME_LISTS, mode="before")
    @classmethod
    def _split(cls, names: object) -> object:
        return names_in(names) if isinstance(names, str) else () if names is None else names

    @field_validator("timezone")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except KeyError, ValueError, OSError:
            zones = {zone.lower(): zone for zone in available_timezones()}
            near = get_close_matches(str(name).lower(), zones, n=1)
            example = quoted(zones[near[0]] if near else "Europe/Berlin")
            raise ValueError(f"{quoted(name)} is no IANA time zone, such as {example}") from None

    @model_validator(mode="after")
    def _has_times(self) -> Self:
        if self.timezone and not self.terms:
            raise ValueError("--timezone belongs to --terms, without which times are left out")
        return self

    @property
    def named_in_terms(self) -> Collection[str] | None:
        """The columns of terms that are written out. The layer that reads those gives them."""
        return None

    def mentioned(self) -> list[tuple[str, str]]:
        """Each name, with the option that gave it."""
        single = [("--target", self.target), ("--weight", self.weight)]
        listed = [(f"--{option}", name) for option in _NAME_LISTS for name in getattr(self, option)]
        return [(option, name) for option, name in single + listed if name is not None]

    @property
    def wants_classes(self) -> bool:
        return False

    @property
    def for_two_classes(self) -> str | None:
        """An option that was given, and that a model of more classes can't have."""
        return None

    def types(self, column: str) -> bool:
        """Whether the user has said what type it has."""
        return covers(self.categorical + self.numeric, column)

    def check_against(self, known: Iterable[str]) -> None:
        names = list(known)
        for option, name in self.mentioned():
            if not has_field(names, name):
                raise UsageError(
                    f"{option}: there is no column {quoted(name)}. {suggestion(name, names)}"
                )
