"""Errors that are written for users: each is one line with the cause and the remedy."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class StreamsgdError(Exception):
    """The work could not be done. The command line exits with status 1."""


class UsageError(StreamsgdError, ValueError):
    """The request itself is wrong. The command line exits with status 2."""


def quoted(text: object, limit: int = 60) -> str:
    """A user's name or value, shortened and with control characters escaped."""
    shown = str(text)
    shown = shown if len(shown) <= limit else shown[:limit] + "..."
    return f'"{printable(shown)}"'


def printable(text: str) -> str:
    """The text with whatever a terminal would obey written as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {quoted(by_folded[nearest[0]])}?"
    names = [quoted(candidate) for candidate in by_folded.values()]
    return f"There are: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}."


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:8])) + (f" and {len(names) - 8} more" * (len(names) > 8))
