"""What each column of some rows looks like: the dataset record's content, and a plan's evidence."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, Field

from streamsgd.compiled import Codes, Floats
from streamsgd.features.bags import are_names, is_bracketed, is_prose, is_sentence
from streamsgd.features.times import SMALLEST_TIME, Times, counted_times, written_times
from streamsgd.formats.lists import LIST, with_lists_emptied
from streamsgd.formats.table import Cell, Table
from streamsgd.formats.text import as_numbers, label_of, spelled
from streamsgd.learning import absurd
from streamsgd.sources.source import Notation

MAX_MAGNITUDE = 1e100
_SAMPLED_ROWS = 200_000  # for what needs a set of the values
MOST_CLASSES = 200
_MOST_COMMON = 12
_PROBES = 400  # values, evenly spread, by which times and words are told
_GLANCE = 2000  # values
_BOOLEANS = ("true", "false")
_NO_WORDS = pl.Series(dtype=pl.String)

_DAY = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WORDED_DAY = rf"\d\d?\.?[- ]{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}}"
_OTHER_DAY = rf"{_MONTH} +\d\d? \d\d:\d\d.* \d{{4}}|\d{{4}}年\d\d?月\d\d?日\S*"
_DATE = (
    rf"(?i)^\s*(([a-z]+,? )?({_DAY}|{_WORDED_DAY}|{_OTHER_DAY})([ T,].*)?|\d\d?:\d\d:\d\d.*)\s*$"
)
_BASE64 = r"^([A-Za-z0-9+/]{4}){0,2}([A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)$"
_ENDING = r"(?:^|[^a-zA-Z]|(?<=[a-z])(?=[A-Z]))(?i:{})$"
_KEY_NAME = re.compile(
    _ENDING.format("id|uuid|guid|key|sku|zip|zipcode|postcode")
    + r"|(?i:(?:user|customer|order|row|item|product|session|event|ad)id)$"
)
_VERSION_NAME = re.compile(_ENDING.format("version|ver|release|build|firmware"))
_DATE_NAME = re.compile(_ENDING.format("date|datum|datetime"))
_COUNTER_NAME = re.compile(_ENDING.format("index|idx|no|nr|num|number|row|seq|serial|unnamed: 0"))


def is_key_name(name: str) -> bool:
    """Whether integers under this name would identify things and not measure them."""
    return bool(_KEY_NAME.search(name))


def is_date_name(name: str) -> bool:
    return bool(_DATE_NAME.search(name))


def is_counter_name(name: str) -> bool:
    return bool(_COUNTER_NAME.search(name))


class Profile(BaseModel):
    model_config = ConfigDict(defer_build=True)

    present: int = 0
    numbers: int = 0  # of the values present; the rest are words
    mean: float = 0.0
    deviation: float = 0.0
    reach: float | None = None  # from the mean, if some values are beyond it and so absurd
    common: dict[str, int] | None = {}  # every value with its count, or None if there are many
    leading: dict[str, int] = {}  # of many, the commonest in the sample, if two make up most of it
    is_varied: bool = False  # whether its first values already have too many to be classes
    # The rest is known for text, and for numbers under a name such as an id has.
    sampled: int = 0
    distinct: int = 0
    distinct_words: int = 0
    is_integer: bool = False
    is_ascending: bool = False
    looks_like: str | None = None  # "date", "list", "code" (leading zeros) or "base64"
    times: Times | None = None  # these three are known only if they are asked for
    bag: Literal["words", "items"] | None = None
    are_names: bool = False  # whether whole texts recur, beside their words
    notation: Notation | None = None  # known for a file's columns
    may_be_codes: bool = Field(default=False, exclude=True)  # known for messages


def profile(frames: Iterable[pl.DataFrame], for_terms: bool = True) -> dict[str, Profile]:
    """Describe the columns that hold anything. Rows with absurd magnitudes don't count."""
    surveys: dict[str, _Survey] = {}
    for frame in frames:
        numbers = [as_numbers(column) for column in frame]
        arrays = [values.to_numpy() for values, _ in numbers]
        absurd = [values for values in arrays if _largest(values) > MAX_MAGNITUDE]
        sane = ~np.any(np.abs(absurd) > MAX_MAGNITUDE, axis=0) if absurd else None
        for column, values, (_, words) in zip(frame, arrays, numbers, strict=True):
            survey = surveys.setdefault(column.name, _Survey(column.name, for_terms))
            survey.add_numbers(values if sane is None else values[sane])
            column = with_lists_emptied(column)
            survey.add_cells(column, column.gather(words) if len(words) else _NO_WORDS)
    profiles = {name: survey.finish() for name, survey in surveys.items()}
    return {name: found for name, found in profiles.items() if found.present}


def profile_of_cell(name: str, cell: Cell, for_terms: bool) -> Profile:
    is_number = isinstance(cell, float) and not (for_terms and counted_times(name, [cell]))
    if not _tells_more_than_numbers(name) and (is_number or cell in _BOOLEANS):
        is_whole = isinstance(cell, str) or cell.is_integer()
        return Profile(present=1, numbers=1, may_be_codes=is_whole)
    found = profile([pl.DataFrame({name: [cell]})], for_terms).get(name)
    found = found or Profile(present=1, numbers=1)
    found.may_be_codes = found.mean.is_integer()
    if for_terms and isinstance(cell, str) and not (found.bag or found.times) and is_sentence(cell):
        found.bag = "words"
    return found


def profile_of_table(
    table: Table, in_full: Collection[str | None], for_terms: bool
) -> dict[str, Profile]:
    """Fields of plain numbers, of which there may be thousands, are only counted unless named."""
    _, places, fields = table.cells()
    counts = np.bincount(fields, minlength=len(table.names)).tolist()
    texts = ~np.unique(table.fields[places].clip(max=0))
    words = [t for t in texts[texts >= 0].tolist() if table.texts.all[t] not in _BOOLEANS]
    worded = set(table.text_fields[words].tolist())
    if for_terms:  # these may be times
        worded.update(np.unique(fields[table.values[places] >= SMALLEST_TIME]).tolist())
    found, others = {}, set()
    for field, name in enumerate(table.names):
        if field in worded or name in in_full or _tells_more_than_numbers(name or ""):
            others.add(name)
        elif name is not None and counts[field]:
            found[name] = Profile(present=counts[field], numbers=counts[field])
    found |= profile((column.to_frame() for _, column in table.columns(others)), for_terms)
    for name in table.time_units.keys() & found.keys() if for_terms else ():
        unit = table.time_units[name]
        found[name].times = Times(form=unit, has_clock=unit != "days")
    codes, values = table.fields[places], table.values[places]
    if len(texts := np.flatnonzero(codes < 0)):
        numbers = as_numbers(pl.Series(table.texts.all, dtype=pl.String))[0].to_numpy()
        values[texts] = numbers[~codes[texts]]
    for field in _repeating(fields[np.isfinite(values)], values[np.isfinite(values)]):
        if (name := table.names[field]) and name in found:
            found[name].may_be_codes = True
    return found


def _repeating(fields: Codes, values: Floats) -> list[int]:
    """The fields that have few distinct numbers, or whole ones that recur."""
    distinct, are_whole = pl.col("value").n_unique(), (pl.col("value") % 1 == 0).all()
    repeats = (distinct <= _MOST_COMMON) | are_whole & (distinct <= pl.len() / 2)
    by_field = pl.DataFrame({"field": fields, "value": values}).group_by("field").agg(repeats)
    return by_field.filter("value")["field"].to_list()


def _tells_more_than_numbers(name: str) -> bool:
    return is_key_name(name) or is_counter_name(name) or is_date_name(name)


def _largest(values: Floats) -> float:
    return float(max(np.fmax.reduce(values, initial=0.0), -np.fmin.reduce(values, initial=0.0)))


class _Survey:
    def __init__(self, name: str, for_terms: bool) -> None:
        self._found, self._name, self._for_terms = Profile(), name, for_terms
        self._probes: list[float] = []
        self._shift = self._mean = self._squares = 0.0
        self._ends, self._far = (math.inf, -math.inf), np.empty(0)  # those far out are set aside
        self._common: Counter[str] | None = Counter()
        self._sample: list[pl.Series] = []
        self._words: list[pl.Series] = []

    def add_numbers(self, values: Floats) -> None:
        if math.isnan(values.sum()):
            values = values[~np.isnan(values)]
        if len(values) and (is_far := absurd.among(values)) is not None:
            self._far, values = np.append(self._far, values[is_far]), values[~is_far]
        self._count(values)
        if self._for_terms and self._ends[1] >= SMALLEST_TIME and len(self._probes) < _PROBES:
            self._probes += values[:: len(values) // _PROBES + 1].tolist()

    def _count(self, values: Floats) -> None:
        if not len(values):
            return
        self._ends = min(self._ends[0], values.min()), max(self._ends[1], values.max())
        before = self._found.numbers
        self._shift = self._shift if before else values.item(0)
        centred = values - self._shift
        mean = float(centred.mean())
        centred -= mean
        apart, share = mean - self._mean, len(values) / (before + len(values))
        self._squares += float(np.square(centred, out=centred).sum()) + apart**2 * before * share
        self._mean += apart * share
        self._found.numbers += len(values)
        self._found.present += len(values)

    def add_cells(self, column: pl.Series, words: pl.Series) -> None:
        self._found.present += len(words)
        if self._common is not None:
            self._count_common(self._common, column.drop_nulls())
        is_text, name = column.dtype == pl.String, column.name
        room = _SAMPLED_ROWS - self._found.sampled
        if room > 0 and (is_text or is_key_name(name) or is_counter_name(name)):
            self._sample.append(spelled(column.drop_nulls().head(room)))
            self._words.append(spelled(words.head(room)))
            self._found.sampled += len(self._sample[-1])

    def _count_common(self, common: Counter[str], cells: pl.Series) -> None:
        is_varied = len(set(cells.head(100).to_list())) > _MOST_COMMON
        if is_varied or len(counted := cells.alias("value").value_counts()) > _MOST_COMMON:
            first = cells.head(_GLANCE).unique()
            are_amounts = first.dtype.is_float() and (first % 1 != 0).any()
            self._common, self._found.is_varied = None, are_amounts or len(first) > MOST_CLASSES
            return
        values, counts = counted
        for value, count in zip(spelled(values), counts, strict=True):
            common[label_of(value)] += count
        common.pop("", None)
        self._common = common if len(common) <= _MOST_COMMON else None

    def _judge_far(self) -> None:
        """By the whole column. Absurd values don't count."""
        found, mean = self._found, self._shift + self._mean
        known = found.numbers, self._squares, max(mean - self._ends[0], self._ends[1] - mean)
        reach = float(absurd.reach_of(*np.array(known)))
        is_absurd = np.abs(self._far - mean) > reach
        self._count(self._far[~is_absurd])
        found.reach = reach if is_absurd.any() else None

    def finish(self) -> Profile:
        found = self._found
        if len(self._far):
            self._judge_far()
        found.mean = self._shift + self._mean
        found.deviation = math.sqrt(self._squares / max(found.numbers - 1, 1))
        found.common = None if self._common is None else dict(sorted(self._common.items()))
        if found.sampled:
            sample = pl.concat(self._sample)
            distinct = sample.unique()
            found.distinct, found.distinct_words = len(distinct), pl.concat(self._words).n_unique()
            found.is_integer = distinct.str.contains(r"^\s*-?\d+\s*$").all()
            found.is_ascending = found.is_integer and as_numbers(sample)[0].is_sorted()
            found.looks_like = _likeness(distinct)
            if found.common is None and found.distinct < found.sampled / 2:
                found.leading = _leading(sample)
            if self._for_terms and found.numbers < found.present / 2:
                self._probe(sample.gather_every(len(sample) // _PROBES + 1).to_list())
        if self._probes and found.numbers >= found.present / 2 and not is_key_name(self._name):
            found.times = counted_times(self._name, self._probes)
        return found

    def _probe(self, texts: list[str]) -> None:
        found, texts = self._found, [text for text in texts if text.strip()]
        if sum(map(is_bracketed, texts)) > len(texts) / 2:
            found.bag = "items"
        elif not _VERSION_NAME.search(self._name):
            found.times = written_times(texts)
            is_varied = found.distinct > min(found.sampled / 2, _PROBES / 8)
            found.bag = "words" if is_varied and not found.times and is_prose(texts) else None
            found.are_names = found.distinct <= found.sampled / 4 or are_names(texts)


def _leading(sample: pl.Series) -> dict[str, int]:
    counted = sample.alias("value").value_counts().top_k(_MOST_COMMON, by=["count", "value"])
    counts = Counter[str]()
    for value, count in counted.iter_rows():
        counts[label_of(value)] += count
    are_most = sum(count for _, count in counts.most_common(2)) > len(sample) / 2
    return dict(sorted(counts.items())) if are_most else {}


def _likeness(distinct: pl.Series) -> str | None:
    if (distinct == LIST).all():
        return "list"
    is_version = _VERSION_NAME.search(distinct.name)  # 2.1.10 is also a day
    if not is_version and distinct.str.contains(_DATE).sum() > 0.8 * len(distinct):
        return "date"
    if distinct.str.contains(r"^\d+$").all() and distinct.str.contains(r"^0\d").any():
        return "code"
    if distinct.str.contains(_BASE64).all() and distinct.str.ends_with("=").any():
        return "base64"
    return None
