"""Columns made from one field: a time's hour, season, weekday and trend; words; and items."""

import math
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import lru_cache
from itertools import chain
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict

from streamsgd.features import bags
from streamsgd.features.times import Form, NoTimeError, moment
from streamsgd.formats.extension import Extension
from streamsgd.formats.table import Cell, Table
from streamsgd.formats.text import spellings_of
from streamsgd.sources.source import Notation

Part = Literal["hour", "season", "weekday", "trend", "words", "items"]
PERIODS = {"hour": 24.0, "season": 366.0}
NUMBERS: tuple[Part, ...] = ("hour", "season", "trend")
BAGS = {"words": bags.words, "items": bags.items}
TIME_PARTS: tuple[Part, ...] = ("hour", "season", "weekday")
WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_EPOCH = datetime(1970, 1, 1)
_EPOCH_DAY = _EPOCH.toordinal()


class Derivation(BaseModel):
    """What is made from one field, and how. The model file holds it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    parts: tuple[Part, ...]  # of a time; or else just one, which is a bag
    form: Form | None = None  # of a time
    timezone: str | None = None
    notation: Notation | None = None  # of a time that a file wrote as a number
    is_number: bool = False  # whether the field is one too. Then it may be no time at all

    def columns(self, field: str) -> dict[str, Part]:
        return {f"{part}({field})": part for part in self.parts}

    def objection(self, cell: Cell) -> str | None:
        """Why it is no time."""
        try:
            moment(cell, self.form or "epoch", ZoneInfo(self.timezone) if self.timezone else None)
        except NoTimeError as error:
            return str(error)
        return None


def origins(derived: Mapping[str, Derivation]) -> dict[str, str]:
    """The field of each derived column."""
    return {column: name for name, how in derived.items() for column in how.columns(name)}


def with_derived(table: Table, derived: Mapping[str, Derivation]) -> Table:
    """The table with the derived columns' cells, of which a bag has several in a row.

    Under a time's own name there is then only infinity, where a value is no time; unless it is
    learned as a number too.
    """
    extension = Extension(table)
    for name, how in derived.items():
        if name in table.names:
            add = _add_times if how.form else _add_bags
            add(extension, name, how, extension.distinct_cells(name))
    return extension.table()


def _add_times(extension: Extension, name: str, how: Derivation, cells: Sequence[Cell]) -> None:
    form, zone = how.form or "epoch", ZoneInfo(how.timezone) if how.timezone else None
    named = {part: column for column, part in how.columns(name).items()}
    *numbers, weekday = (extension.field(named.get(part)) for part in (*NUMBERS, "weekday"))
    of_weekdays = [(*numbers, code) for code in extension.texts(weekday, WEEKDAYS)]
    of_others = (extension.field(None if how.is_number else name),) * 4
    codes, values = extension.codes, extension.values
    for cell in cells:
        try:
            at, lack = moment(cell, form, zone), math.nan
        except NoTimeError:
            at, lack = _EPOCH if how.is_number else None, math.inf
        if at:
            codes += of_weekdays[at.weekday()]
            day, hour = at.toordinal(), at.hour + at.minute / 60 + at.second / 3600
            values += hour, _season(day), day - _EPOCH_DAY + hour / 24, 0.0
        else:
            codes += of_others
            values += lack, lack, lack, lack
    extension.sizes += [4] * len(cells)


@lru_cache(maxsize=4096)
def _season(ordinal: int) -> float:
    return date.fromordinal(ordinal).timetuple().tm_yday - 1.0


def _add_bags(extension: Extension, name: str, how: Derivation, cells: Sequence[Cell]) -> None:
    """Labels are coded in alphabetical order, which is then their order in every row."""
    [(column, part)] = how.columns(name).items()
    spelled = iter(spellings_of([cell for cell in cells if isinstance(cell, float)]))
    found = [*map(BAGS[part], (cell if isinstance(cell, str) else next(spelled) for cell in cells))]
    every = [*chain.from_iterable(found)]
    labels = sorted(set(every))
    code_of = dict(zip(labels, extension.texts(extension.field(column), labels), strict=True))
    extension.codes += map(code_of.__getitem__, every)
    extension.values += [0.0] * len(every)
    extension.sizes += map(len, found)
