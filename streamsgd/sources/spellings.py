"""One category that a file spells in several ways, such as "North", "north" and "North."."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import polars as pl

from streamsgd.errors import quoted
from streamsgd.formats.lists import with_lists_emptied

log = logging.getLogger(__name__)

_MOST_CATEGORIES = 1000  # a column with more holds ids or codes, in which case may matter

Respellings = Mapping[str, Mapping[str, str]]


def spelling_key(label: str) -> str:
    """The same for all spellings of a word. Short codes, such as "mW" and "MW", stay apart."""
    key = unicodedata.normalize("NFKC", label).casefold().strip().removesuffix(".")
    return key if len(key) > 2 or key == "no" else label


def respellings(frames: Iterable[pl.DataFrame]) -> Respellings:
    """For each text column, its rarer spellings with the commonest one of the same word."""
    counts: dict[str, Counter[str] | None] = {}
    for frame in frames:
        for column in frame:
            if (
                column.dtype != pl.String
                or (seen := counts.setdefault(column.name, Counter())) is None
            ):
                continue
            labels = with_lists_emptied(column).alias("label").drop_nulls()
            found = labels.value_counts().head(_MOST_CATEGORIES + 1)
            seen.update(dict(found.iter_rows()))
            counts[column.name] = seen if len(seen) <= _MOST_CATEGORIES else None
    changes = {name: _changes(seen) for name, seen in counts.items() if seen}
    for name, change in changes.items():
        for rare, common in list(change.items())[:3]:
            log.warning("In %s, %s is read as %s.", quoted(name), quoted(rare), quoted(common))
    return {name: change for name, change in changes.items() if change}


def _changes(counts: Counter[str]) -> dict[str, str]:
    commonest: dict[str, str] = {}
    ranked = sorted(counts, key=lambda label: (-counts[label], label))
    chosen = {label: commonest.setdefault(spelling_key(label), label) for label in ranked}
    return {label: common for label, common in chosen.items() if label != common}


def as_learned(column: pl.Series, known: Collection[str]) -> pl.Series:
    """The column with each label that a model does not know in a spelling that it does."""
    if not 0 < len(known) <= _MOST_CATEGORIES:
        return column
    spelling_of = {spelling_key(label): label for label in sorted(known)}
    unknown = (label for label in column.drop_nulls().unique() if label not in known)
    changes = {label: spelling_of.get(spelling_key(label), label) for label in unknown}
    return column.replace(changes) if changes else column


def respelled(frame: pl.DataFrame, changes: Respellings) -> pl.DataFrame:
    if not changes:
        return frame
    return pl.DataFrame([c.replace(changes[c.name]) if c.name in changes else c for c in frame])
