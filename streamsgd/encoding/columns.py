"""What the user says about the columns."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from streamsgd.errors import UsageError, quoted, suggestion


class Columns(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    target: str
    weight: str | None = None
    features: tuple[str, ...] = ()  # none means all
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    updates: Literal["learn", "skip"] | None = None  # of Debezium's, when they have no `before`

    def mentioned(self) -> list[tuple[str, str]]:
        """Each name, with the option that gave it."""
        single = [("--target", self.target), ("--weight", self.weight)]
        lists = ("features", "ignore", "categorical", "numeric")
        listed = [(f"--{option}", name) for option in lists for name in getattr(self, option)]
        return [(option, name) for option, name in single + listed if name is not None]

    def check_against(self, known: Iterable[str]) -> None:
        names = list(known)
        for option, name in self.mentioned():
            if not any(covers([name], other) for other in names):
                raise UsageError(
                    f"{option}: there is no column {quoted(name)}. {suggestion(name, names)}"
                )


def covers(names: Iterable[str], column: str) -> bool:
    """Whether the column is named, itself or through an object that it is nested in."""
    return any(column == name or column.startswith(name + ".") for name in names)
