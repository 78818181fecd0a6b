"""What moment a cell stands for, and how a column writes its moments."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import pairwise
from statistics import median
from typing import Literal

from pydantic import BaseModel, ConfigDict

from streamsgd.formats.table import Cell
from streamsgd.formats.text import is_marker

# What a column's values are, where they are not ISO 8601 text. That is read in any column.
Form = Literal[
    "epoch",  # seconds since 1970; or milliseconds, microseconds or nanoseconds, by magnitude
    "days",  # since 1970
    "spreadsheet",  # days since 1899-12-30, and their fraction
    "yyyymmdd",  # and perhaps hhmm or hhmmss
    "day-first",
    "month-first",
    "clock",  # only the time of day is known: there is no date, or it could be read either way
]

SMALLEST_TIME = 7305  # as a number: 1990, in days
_FIRST_DAYS = {"days": datetime(1970, 1, 1), "spreadsheet": datetime(1899, 12, 30)}
_FEWEST_SECONDS, _MOST_SECONDS = 1e8, 1e11  # from 1973; so the next unit begins where one ends
_NO_TIMES = ("NaT", "0000-00-00", "0000-00-00 00:00:00")  # as pandas and MySQL write them
_MONTHS = "january february march april may june july august september october november december"
_WRITTEN = re.compile(
    r"""(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s*)?
        (\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/., ]{1,2})
        (\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]{1,2}(\d{1,4})(?:\.?$|[t:]|,?\s+(?:at\ )?))?
    (?:(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?\s*(?:([ap])\.?m\.?)?
        \s*([a-z]{1,4})?\s*(?:([-+]\d\d?):?(\d\d)?)?(?:\[[\w/+-]+\])?)?""",
    re.VERBOSE | re.ASCII,
)
_REWRITINGS = (
    (re.compile(r"^([a-z]{3},? [a-z]{3} \d\d?) (\d\d:.*) (\d{4})$"), r"\1 \3 \2"),  # C's ctime
    (re.compile(r"^(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일] ?"), r"\1-\2-\3 "),
)
_EITHER_WAY = re.compile(r"\D*\d\d?[-/]\d\d?[-/]")
# Of a name's words. One word such as "placed" also says "time".
_TIME_NAME = re.compile(
    r"^\w+ed$|(time|stamp)\b|\b(t|ts|epoch|unix|utc|millis|clock|zeit|when|since|until|start|end|"
    r"at|date|created|updated|modified)\b"
)
_DATE_NAME = re.compile(  # which a count of days needs, as many amounts are of that size
    r"(date|datum|fecha) .*|"
    r".*(?<!per )(?<!to )\b(\w*date|datetime|timestamp|dt|day|dob|on|at|datum)"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MOST = 0.9  # of a column's values are times, if it is one
_FIRST_TRIED = 20


class NoTimeError(ValueError):
    """Its text goes on from `"field" is "value", `."""


class Times(BaseModel):
    """How a column writes them."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    form: Form = "epoch"
    has_clock: bool = True
    is_ambiguous: bool = False  # whether its dates could have the day or the month first
    days: int = 0  # from the earliest to the latest, of those that are text


def moment(cell: Cell, form: Form, zone: tzinfo | None) -> datetime | None:
    """None if it is missing. A time without an offset is local already, and stays as written."""
    try:
        if isinstance(cell, float):
            return _counted(cell, form, zone)
        try:
            found = datetime.fromisoformat(cell) if cell[4:5] == "-" else None
        except ValueError:
            found = None
        found = found or _of_text(cell.strip(), form, zone)
        return found.astimezone(zone) if zone and found and found.tzinfo else found
    except NoTimeError:
        raise
    except ValueError, OverflowError, OSError:
        raise NoTimeError("not a time") from None


def _counted(number: float, form: Form, zone: tzinfo | None) -> datetime | None:
    if form == "days" or (form == "spreadsheet" and number):
        return _FIRST_DAYS[form] + timedelta(seconds=round(number * 86_400))
    if not number:  # as programs write "never"
        return None
    if form == "yyyymmdd":
        digits = f"{number:.15g}"
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:] or '00'}")
    for unit in (1, 1e3, 1e6, 1e9):
        if _FEWEST_SECONDS <= abs(number) / unit < _MOST_SECONDS:
            return datetime.fromtimestamp(number // unit, zone or UTC)
    raise ValueError


def _of_text(text: str, form: Form, zone: tzinfo | None) -> datetime | None:
    if is_marker(text) or text in _NO_TIMES:
        return None
    plain = " ".join(text.lower().split())
    for unusual, usual in _REWRITINGS:
        plain = unusual.sub(usual, plain)
    if found := _WRITTEN.fullmatch(plain.rstrip()):
        return _written(found.groups(), form)
    try:
        number = float(text)
    except ValueError:
        return datetime.fromisoformat(text)
    return _counted(number, form, zone)


def _written(parts: Sequence[str], form: Form) -> datetime:
    first, mark, second, third, hours, minutes, seconds, half, name, ahead, more = parts
    if not (first or form == "clock") or (half and int(hours) > 12):
        raise ValueError
    day = _day(first, mark, second, third, form) if first else (2000, 1, 1)
    if not hours:
        return datetime(*day)
    zone = UTC if name in ("z", "utc", "gmt") else None
    if ahead:
        zone = timezone(timedelta(hours=int(ahead), minutes=int(ahead[0] + (more or "0"))))
    hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
    return datetime(*day, hour, int(minutes), min(int(seconds or 0), 59), 0, zone)


@lru_cache(maxsize=4096)
def _day(first: str, mark: str, second: str, third: str, form: Form) -> tuple[int, int, int]:
    """Its year, month and day."""
    if (first + second).isdigit() and mark[0] in ", ":  # just three numbers
        raise ValueError
    if len(first) == 4 and first.isdigit():
        return int(first), _month(second), int(third)
    if first.isalpha() or second.isalpha():
        is_day_first = second.isalpha()
    elif form in ("day-first", "month-first"):
        is_day_first = form == "day-first"
        if int(second if is_day_first else first) > 12:
            raise NoTimeError(f"and this column's dates have the {form.replace('-', ' ')}")
    elif int(first) == int(second) or max(int(first), int(second)) > 12 or form == "clock":
        is_day_first = int(second) <= 12
    elif not (is_day_first := mark[0] == "."):  # nobody who writes points puts the month first
        raise NoTimeError("which may have the day or the month first. Write it as 2024-12-31")
    day, month = (first, second) if is_day_first else (second, first)
    year = {2: 1969 + (int(third) - 69) % 100, 4: int(third)}.get(len(third), 0)
    return year, _month(month), int(day)


def _month(text: str) -> int:
    if text.isdigit():
        return int(text)
    return next((n for n, name in enumerate(_MONTHS.split(), 1) if name.startswith(text)), 0)


def written_times(texts: Sequence[str]) -> Times | None:
    """How these texts write times, if most do."""
    if not _moments(texts[:_FIRST_TRIED], "clock"):  # which is the most lenient
        return None
    texts = [text for text in texts if not (is_marker(text) or text in _NO_TIMES)]
    found, by_day, by_month = (_moments(texts, f) for f in ("clock", "day-first", "month-first"))
    if len(found) < _MOST * len(texts):
        return None
    has_clock = _has_clock(found, is_written=any(":" in text for text in texts))
    are_dated = max(len(by_day), len(by_month)) >= _MOST * len(texts)
    ordinals = [at.toordinal() for at in max(by_day, by_month, key=len)] or [0]
    days = max(ordinals) - min(ordinals)
    if are_dated and len(by_day) != len(by_month):
        form: Form = "day-first" if len(by_day) > len(by_month) else "month-first"
        return Times(form=form, has_clock=has_clock, days=days)
    is_ambiguous = sum(bool(_EITHER_WAY.match(text)) for text in texts) > (1 - _MOST) * len(texts)
    form = "epoch" if are_dated and not is_ambiguous else "clock"
    return Times(form=form, has_clock=has_clock, is_ambiguous=is_ambiguous, days=days)


def counted_times(name: str, numbers: Sequence[float]) -> Times | None:
    """The same for numbers, which only their name and range can tell from amounts."""
    if not (numbers := [number for number in numbers if number > 0]):
        return None
    words = " ".join(_WORD.findall(name.rpartition(".")[2])).lower()
    form, is_named = form_of(median(numbers)), bool(_DATE_NAME.fullmatch(words))
    if form == "epoch":
        is_named |= bool(_TIME_NAME.search(words))
        # Amounts may be in the billions, but then are in no order; and are rarely in the trillions.
        rises = sum(a <= b for a, b in pairwise(numbers)) >= _MOST * len(numbers)
        is_likely = is_named or rises or median(numbers) > _MOST_SECONDS
    else:
        is_likely = is_named or median(numbers) > _MOST_SECONDS
    years = range(1900 if form == "yyyymmdd" else 1990, 2100) if is_named else range(2010, 2040)
    found = [at for at in _moments(numbers, form) if at.year in years] if is_likely else []
    if len(found) < _MOST * len(numbers):
        return None
    return Times(form=form, has_clock=_has_clock(found, is_written=form == "epoch"))


def form_of(usual: float) -> Form:
    """Of times that are numbers of this size. Day 30,000 is in 2052, or a spreadsheet's 1982."""
    if usual < _FEWEST_SECONDS:
        return "days" if usual < 30_000 else "spreadsheet" if usual < 1e6 else "yyyymmdd"
    has_clock = 1.9e11 < usual < 2.1e11 or 1.9e13 < usual < 2.1e13  # as epochs, 1976 or 2600
    return "yyyymmdd" if has_clock else "epoch"


def _moments(cells: Sequence[Cell], form: Form) -> list[datetime]:
    """Of those that are times."""
    found = []
    for cell in cells:
        with suppress(NoTimeError):
            found.append(moment(cell, form, None))
    return [*filter(None, found)]


def _has_clock(moments: Sequence[datetime], is_written: bool) -> bool:
    """Many programs write a date as its midnight. But a stream may also just begin at one."""
    return any(at.time() != time.min for at in moments) or (is_written and len({*moments}) < 3)
