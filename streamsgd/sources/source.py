"""Where rows come from, and what the user said about their form."""

import io
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from unicodedata import normalize

from streamsgd.errors import StreamsgdError, UsageError, printable, quoted

MAX_COLUMNS = 10_000
CHUNK_CELLS = 1_000_000

_PASSWORD = re.compile(r"(://[^:/]*:).*(?=@)|((?:password|passwd|pwd)\s*(?:=|%3D))[^&]*", re.I)
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class Notation:
    """How a file wrote a column. A model keeps it, to read the files that it scores alike."""

    kind: Literal["numbers", "codes", "text"]  # codes are mostly numbers, but keep their digits
    decimal: str | None = None
    unit: str = ""


class Feature(NamedTuple):
    notation: Notation
    labels: Collection[str] | None  # None for a number, and empty if they are hashed


@dataclass(frozen=True)
class Source:
    """A path, `-` for standard input or, with `query`, a database. None means "work it out"."""

    location: str = field(repr=False)  # may hold a password
    query: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str = "utf-8"
    expected: tuple[str, ...] = ()  # column names that the user mentioned
    features: Mapping[str, Feature] = field(default_factory=dict)  # of the model that will score it

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
                raise UsageError(
                    f'--separator is {quoted(separator)}. Give one character, "tab" or "space".'
                )
            object.__setattr__(self, "separator", separator)
        if self.decimal not in (None, ".", ","):
            raise UsageError(f'--decimal is {quoted(self.decimal)}. Give "." or ",".')
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UsageError(
                f"--encoding {quoted(self.encoding)} is unknown. Try utf-8, cp1252 or utf-16."
            ) from None

    @property
    def name(self) -> str:
        """The location, safe to print."""
        if self.location == "-":
            return "standard input"
        return printable(_PASSWORD.sub(r"\1\2***", self.location))

    def error(self, problem: str, line: int | None = None) -> StreamsgdError:
        place = self.name if line is None else f"{self.name} line {line}"
        return StreamsgdError(f"{place}: {problem}")

    def is_numbers(self, name: str) -> bool:
        return name in self.features and self.features[name].notation.kind == "numbers"

    def check_width(self, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise self.error(
                f"{columns:,} columns are over the limit of {MAX_COLUMNS:,}. Leave some out."
            )

    def column_names(self, header: Sequence[str]) -> list[str]:
        """Names that are trimmed, distinct, never blank, and spelled as the user spelled them."""
        self.check_width(len(header))
        given = [" ".join(name.split()) or f"c{n}" for n, name in enumerate(header, 1)]
        taken = set(given)
        respelled = {folded(name): name for name in self.expected if name not in taken}
        names: dict[str, None] = {}
        for stem in given:
            name = stem if stem in self.expected else respelled.pop(folded(stem), stem)
            copies = 1
            while name in names or (copies > 1 and name in taken):
                copies += 1
                name = f"{stem}_{copies}"
            names[name] = None
        return list(names)


def folded(name: str) -> str:
    """A name without the differences that a person does not see or mean."""
    return " ".join(normalize("NFC", name).casefold().split())
