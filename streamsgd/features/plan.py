"""The decisions that are made for a whole model: its loss, and what each column is."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from functools import lru_cache
from itertools import chain
from typing import Literal

from pydantic import BaseModel, ConfigDict

from streamsgd.errors import StreamsgdError, UsageError, quoted
from streamsgd.features.columns import Columns
from streamsgd.features.derived import BAGS, NUMBERS, PERIODS, TIME_PARTS, Derivation, Part
from streamsgd.features.profile import (
    MOST_CLASSES,
    Profile,
    is_counter_name,
    is_date_name,
    is_key_name,
)
from streamsgd.features.times import SMALLEST_TIME, Times, form_of
from streamsgd.formats.names import covers
from streamsgd.learning.losses import TRAITS, LossName
from streamsgd.learning.terms import Terms
from streamsgd.sources.source import Notation

_OPPOSITES = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes")]
_FEW_CATEGORIES = 10  # so few are never taken for ids, however short the table
FEW_WORDS, FEW_NUMBERS = 3, 20  # so few words, among more distinct numbers, stand for a lack of one
STRAY_WORDS = (
    0.05  # the share of a numeric column that may be words, or of a target that may be no class
)
MAP_ROWS, NEW_KEYS = 100, 0.97  # a map of ids is in so many rows, and so many of its keys are new
STRAY_CLASSES = 0.01  # the values of a target that may be neither class, for each of the rarer
_FEWEST_OF_A_RARER = 10  # rows of the rarer class, beside which a value can be a stray
_FEWEST_OF_A_CLASS, _SURELY_A_CLASS = 4, 100  # rows of a third value
_TREND_DAYS = 28  # that a file spans, for its times to have a trend
FIRST_TEXT_ID = 2.0**60  # of a class; its numbers are taken to lie below


class Reason(StrEnum):
    """Why a field has its role. These words are stored, and are also what users read."""

    NONE = ""
    IGNORED = "named in --ignore"
    NOT_IN_FEATURES = "not in --features"
    DATE = "a date"
    AMBIGUOUS_DATE = "a date that may have the day or the month first"
    LATE_TIME = "a time that the first rows lacked"
    NOT_IN_TERMS = "not named in --terms"
    LIST = "a list"
    TEXT_ID = "an id: most of its values are distinct"
    INTEGER_ID = "an id: its integers are distinct"
    CODES = "codes that repeat"
    MAP = "a map whose keys are ids"
    WORDS = "its words are missing values"


_REMEDIES = {
    Reason.DATE: "--terms auto would learn its hour, weekday and season",
    Reason.LIST: "--terms auto would learn its items",
    Reason.TEXT_ID: "--terms auto would learn its words, or ids that repeat",
    Reason.INTEGER_ID: "--terms auto would learn ids that repeat",
    Reason.MAP: "--categorical would learn it",
}
_REMEDIES_WITH_TERMS = {
    Reason.DATE: "Its form can't be read: write it as 2024-12-31",
    Reason.AMBIGUOUS_DATE: "Write it as 2024-12-31",
    Reason.MAP: "Send its keys as a list",
}


class Role(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    kind: Literal["number", "category", "ignored", "time", "words", "items"]
    reason: Reason = Reason.NONE
    notation: Notation | None = None
    may_be_codes: bool = False  # of a number that is guessed, and whose values repeat
    derived: Derivation | None = None  # of the last three kinds, and of some numbers and categories

    def note(self, name: str, has_terms: bool) -> str | None:
        """What is not learned of the field, though nobody asked for that; and the remedy."""
        if self.kind == "time" and self.derived and self.reason:
            told = f"is {self.reason}, so only its {self.derived.parts[0]} is learned"
        elif self.kind == "ignored" and self.reason not in (Reason.IGNORED, Reason.NOT_IN_FEATURES):
            told = f"is left out as {self.reason}"
        else:
            return None
        remedy = (_REMEDIES_WITH_TERMS if has_terms else _REMEDIES).get(self.reason)
        return f"{quoted(name)} {told}." + (f" {remedy}." if remedy else "")

    def objection(self) -> str:
        """Why a time, or a field that is left out, can't be in a term."""
        if self.kind == "time" or self.reason is Reason.DATE:
            return "is a time. Use its hour(), weekday() or season()."
        if self.reason in (Reason.TEXT_ID, Reason.INTEGER_ID):
            return f"is left out as {self.reason}. Name it in --numeric or --categorical to use it."
        return f"is left out ({self.reason})."


TEXT_ID = Role(kind="ignored", reason=Reason.TEXT_ID)
CATEGORY = Role(kind="category")
MAP = Role(kind="ignored", reason=Reason.MAP)  # for the fields in it that have no role of their own
WORDY_NUMBER = Role(kind="number", reason=Reason.WORDS)


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    loss: LossName
    labels: tuple[str, str] | None = None  # the negative class and the positive one
    has_many_classes: bool = False  # and then no `labels`, as each partition meets them itself
    roles: dict[str, Role]
    is_guess: bool = False  # made from a stream's first messages, which later ones may disprove
    third_class: str | None = None  # without which it would have had two, and a few strays
    guesses_classes: bool = False  # whether a target of numbers is merely taken for two classes
    revised: tuple[str, ...] = ()  # the fields, and the target, of which a guess was disproved
    terms: Terms | None = None  # once they are chosen, for a model with --terms
    sampled: int = 0  # the messages that they were chosen from
    is_final: bool = False  # whether those were enough

    @property
    def numbers(self) -> list[str]:
        """The dense ones."""
        own = [name for name, role in self.roles.items() if role.kind == "number"]
        made = [name for name, part in derived_columns(self.roles).items() if part in NUMBERS]
        return list(dict.fromkeys([*own, *made]))

    @property
    def times(self) -> list[str]:
        """The numbers that say when."""
        own = [name for name, how in derivations(self.roles).items() if how.is_number]
        return own + [name for name, part in derived_columns(self.roles).items() if part == "trend"]

    @property
    def cycles(self) -> dict[str, float]:
        """The numbers that wrap around, with their periods."""
        return {
            n: PERIODS[part] for n, part in derived_columns(self.roles).items() if part in PERIODS
        }

    @property
    def bags(self) -> list[str]:
        return [name for name, part in derived_columns(self.roles).items() if part in BAGS]

    @property
    def maps(self) -> list[str]:
        return [name for name, role in self.roles.items() if role.reason is Reason.MAP]

    def check_terms(self, named: Iterable[str]) -> None:
        """Refuse a term of a field that the model has, but not as that term needs it."""
        made = derived_columns(self.roles)
        for column in named:
            part, _, name = column.removesuffix(")").partition("(")
            if (role := self.roles.get(column)) and role.kind in ("ignored", "time"):
                why = role.objection()
            elif part in TIME_PARTS and name in self.roles and column not in {*made, *self.roles}:
                column, role = name, self.roles[name]
                why = (
                    role.objection()
                    if role.kind == "ignored"
                    else f"is no time, so it has no {part}."
                )
            else:
                continue
            raise UsageError(f"In the terms, {quoted(column)} {why}")

    def revised_by(self, roles: Mapping[str, Role], target: str | None = None) -> Plan:
        """With these roles and, if the target is named, for a number or for more classes."""
        revised = tuple(sorted({*self.revised, *roles, *filter(None, [target])}))
        changes: dict[str, object] = {
            "roles": dict(sorted({**self.roles, **roles}.items())),
            "revised": revised,
        }
        if target:
            changes |= {"labels": None, "guesses_classes": False}
            changes |= {"loss": "squared"} if self.guesses_classes else {"has_many_classes": True}
        return self.model_copy(update=changes)

    def revisions(self) -> Iterator[str]:
        for name in self.revised:
            if (role := self.roles.get(name)) is None:
                kind = "has more than" if self.has_many_classes else "is a number and not"
                yield f"{quoted(name)} {kind} two classes"
            elif role.kind == "category":
                yield f"{quoted(name)} holds categories and not numbers"
            elif role.kind == "number":
                yield f"{quoted(name)} is a number, and {role.reason}"
            else:
                yield f"{quoted(name)} is {role.reason}"


def derivations(roles: Mapping[str, Role]) -> dict[str, Derivation]:
    return {name: role.derived for name, role in roles.items() if role.derived}


def derived_columns(roles: Mapping[str, Role]) -> dict[str, Part]:
    made = (how.columns(name).items() for name, how in derivations(roles).items())
    return dict(chain.from_iterable(made))


def decide(
    profiles: Mapping[str, Profile], columns: Columns, loss: LossName | None, whole: bool
) -> tuple[Plan, bool]:
    """A plan, and whether the rows could tell. `whole` says that they are all the data."""
    target = profiles.get(columns.target, Profile())
    is_numeric = _is_numeric(target)
    values = math.inf if target.common is None else len(target.common)
    wants_classes = loss is not None and TRAITS[loss].has_classes
    wants_numbers = loss is not None and not wants_classes
    labels, third = _labels(target, wants_classes)
    are_numbers = all(as_float(label) is not None for label in labels or [""])
    guesses_classes = loss is None and are_numbers and not whole
    has_many = labels is None and values > 2 and (wants_classes or not (loss or is_numeric))
    if has_many:
        _check_classes(target, columns, is_numeric)
    if wants_numbers and not is_numeric and target.present:
        raise StreamsgdError(
            f"--loss {loss} needs a numeric target, and {quoted(columns.target)} is text"
            f"{_examples(target)}."
        )
    sure = values >= 2 or wants_numbers
    if not sure and target.common and (wants_classes or not is_numeric):
        [seen] = target.common
        labels = next((pair for pair in _OPPOSITES if seen.lower() in pair), None)
        sure = labels is not None and seen != "1"  # whose opposite may be 0 or -1
        labels = labels or (seen, "")
    loss = loss or ("logistic" if labels or has_many else "squared")
    roles = {
        name: role_of(name, profiles[name], columns, whole)
        for name in sorted(profiles.keys() - {columns.target, columns.weight})
    }
    labels = None if wants_numbers else labels
    plan = Plan(
        loss=loss,
        labels=labels,
        has_many_classes=has_many,
        third_class=third if has_many else None,
        roles=roles,
        is_guess=not whole,
        guesses_classes=guesses_classes,
    )
    return plan, sure


def _check_classes(target: Profile, columns: Columns, is_numeric: bool) -> None:
    name, are_whole = (
        quoted(columns.target),
        all((as_float(v) or 0) % 1 == 0 for v in target.common or ()),
    )
    if is_numeric and (target.is_varied or not are_whole):
        raise StreamsgdError(
            f"--loss logistic needs a target with two values, or with at most {MOST_CLASSES} whole "
            f"numbers or words, and {name} has others{_examples(target)}. Leave --loss out to "
            "predict a number."
        )
    if target.is_varied or target.distinct > MOST_CLASSES:
        raise StreamsgdError(
            f"The target {name} has more than {MOST_CLASSES} values, the limit on classes. "
            "Group the rare ones, or choose another --target."
        )
    if option := columns.for_two_classes:
        raise StreamsgdError(
            f"The target {name} has more than two classes{_examples(target)}, and {option} is "
            "only for two. Leave it out."
        )


def role_of(name: str, found: Profile, columns: Columns, whole: bool) -> Role:
    role = _role_of(name, found, columns, whole)
    if role == Role(kind="number") and found.may_be_codes and not (whole or columns.types(name)):
        return Role(kind="number", may_be_codes=True)
    is_noted = found.notation and role.kind != "ignored"
    return role.model_copy(update={"notation": found.notation}) if is_noted else role


def late_role_of(name: str, found: Profile, columns: Columns, whole: bool) -> Role:
    """Of a field that the plan does not name. Only the plan's have dense numbers, such as hours."""
    role = role_of(name, found, columns, whole)
    if role.derived and role.kind == "category":  # which might be dropped, as ids
        return Role(kind="words", derived=role.derived)
    if not (role.derived and role.derived.form):
        return role
    if role.derived.is_number:
        return role.model_copy(update={"derived": None})
    if "weekday" not in role.derived.parts:
        return Role(kind="ignored", reason=role.reason or Reason.LATE_TIME)
    weekday = role.derived.model_copy(update={"parts": ("weekday",)})
    return Role(kind="time", reason=Reason.LATE_TIME, derived=weekday)


def _role_of(name: str, found: Profile, columns: Columns, whole: bool) -> Role:
    if covers(columns.ignore, name):
        return Role(kind="ignored", reason=Reason.IGNORED)
    if columns.features and not covers(columns.features, name):
        return Role(kind="ignored", reason=Reason.NOT_IN_FEATURES)
    if covers(columns.categorical, name):
        return CATEGORY
    if covers(columns.numeric, name):
        return Role(kind="number")
    if columns.terms and (role := _role_under_terms(name, found, columns, whole)):
        return role
    if found.looks_like == "base64" and found.present > 1:
        raise StreamsgdError(
            f"{quoted(name)} looks like a decimal in base64, which can't be read without its "
            "schema. Set the connector's decimal.handling.mode to double or string, or name the "
            "column in --ignore or --categorical."
        )
    if found.looks_like in ("date", "list"):
        return Role(kind="ignored", reason=Reason[found.looks_like.upper()])
    is_asked_for = name in columns.features
    if is_date_name(name) and found.numbers and _is_day_number(found.mean) and not is_asked_for:
        return Role(kind="ignored", reason=Reason.DATE)
    if not _is_numeric(found):
        is_id = found.distinct > max(found.sampled / 2, _FEW_CATEGORIES)
        if is_key_name(name) and not whole:
            is_id = is_id and _is_unique(found)
        if is_id and not is_asked_for:
            return TEXT_ID
        return CATEGORY
    if found.is_integer and _is_unique(found) and not is_asked_for:
        if is_key_name(name) or is_counter_name(name):
            return Role(kind="ignored", reason=Reason.INTEGER_ID)
    elif found.looks_like == "code" or (found.is_integer and is_key_name(name)):
        repeats = not _is_unique(found)
        return Role(kind="category", reason=Reason.CODES) if repeats else Role(kind="number")
    return Role(kind="number")


def _role_under_terms(name: str, found: Profile, columns: Columns, whole: bool) -> Role | None:
    """Of a time, a text, a list or an id. None leaves the field as it is in a linear model."""
    written = columns.named_in_terms
    asked = [part for part in (*TIME_PARTS, *BAGS) if f"{part}({name})" in (written or ())]
    bag = next((part for part in asked if part in BAGS), None if asked else found.bag)
    is_named, is_text_time = name in (written or ()), found.times and not _is_numeric(found)
    if asked and not (bag or found.times) and found.numbers and abs(found.mean) < SMALLEST_TIME:
        return None  # an amount, of which `check_terms` refuses an hour
    # Whole texts that keep coming, such as titles, may each have an effect of their own.
    is_category = (is_named and not _is_numeric(found)) or (bag == "words" and found.are_names)
    if asked or (written is None and (bag or found.times)):
        if not bag:
            return _time_role(name, found, asked, columns, whole)
        return Role(kind="category" if is_category else bag, derived=Derivation(parts=(bag,)))
    if is_named and is_text_time and found.distinct > MOST_CLASSES:
        return Role(kind="ignored", reason=Reason.DATE)
    if is_category:
        return CATEGORY
    if bag or is_text_time:
        return Role(kind="number") if is_named else Role(kind="ignored", reason=Reason.NOT_IN_TERMS)
    if found.distinct == found.sampled or _is_unique(found):
        return None
    if _is_numeric(found):
        is_key = found.is_integer and is_key_name(name)
        return Role(kind="category", reason=Reason.CODES) if is_key else None
    return None if found.looks_like in ("date", "base64") else CATEGORY


def _time_role(name: str, found: Profile, asked: list[str], columns: Columns, whole: bool) -> Role:
    """A linear model's number keeps its line, since it may have a trend or be no time."""
    form = form_of(found.mean) if found.mean else "epoch"  # for what only --terms says is a time
    times = found.times or Times(form=form, has_clock=form == "epoch")
    reason = Reason.AMBIGUOUS_DATE if times.is_ambiguous else Reason.NONE
    has = {"hour": times.has_clock or "hour" in asked}
    parts = tuple(part for part in TIME_PARTS if has.get(part, times.form != "clock"))
    if lacking := [part for part in asked if part not in parts]:
        raise StreamsgdError(
            f"--terms has {quoted(f'{lacking[0]}({name})')}, and {quoted(name)} is "
            f"{reason or 'a time without a date'}. Write its dates as 2024-12-31."
        )
    if not parts:
        return Role(kind="ignored", reason=reason)
    notation = found.notation if _is_numeric(found) else None
    is_number = (
        _role_of(name, found, columns.model_copy(update={"terms": None}), whole).kind == "number"
    )
    # A stream's first messages may span a minute, beside which a pause would be absurd.
    has_trend = whole and times.days >= _TREND_DAYS and "season" in parts and not is_number
    derived = Derivation(
        parts=(*parts, "trend") if has_trend else parts,
        form=times.form,
        timezone=columns.timezone,
        notation=notation,
        is_number=is_number,
    )
    return Role(kind="number" if is_number else "time", reason=reason, derived=derived)


def _is_day_number(value: float) -> bool:
    """As a spreadsheet counts the days from 1954 to 2064, or in the form 20240131."""
    return 20_000 < value < 60_000 or 19_000_000 < value < 21_000_000


def _is_numeric(found: Profile) -> bool:
    """Whether any words are strays among numbers."""
    words = found.present - found.numbers
    is_marker = found.distinct_words <= FEW_WORDS and found.distinct > FEW_NUMBERS
    return found.numbers > words and (words <= max(found.present * STRAY_WORDS, 2) or is_marker)


def _is_unique(found: Profile) -> bool:
    """But for a few rows that were sent twice."""
    return found.sampled > 1 and found.sampled - found.distinct <= found.sampled / 50


def may_yet_repeat(name: str, role: Role, found: Profile) -> bool:
    """Thousands of categories look like ids at first. Values that repeat give them away."""
    if role.reason not in (Reason.TEXT_ID, Reason.INTEGER_ID) or found.is_ascending:
        return False
    # A thousand draws from 100,000 keys repeat only a handful.
    return found.sampled - found.distinct > 2 if is_key_name(name) else often_repeats(found)


def often_repeats(found: Profile) -> bool:
    return found.distinct < 0.97 * found.sampled


def objects_of(name: str) -> list[str]:
    """Those that a field is nested in, the outermost first."""
    return [name[:end] for end, letter in enumerate(name) if letter == "."] if "." in name else []


def keeps_coming(rows: int, rarer: float) -> bool:
    """Whether a third value is a class, given its rows and those of the rarer of two."""
    return rows >= _SURELY_A_CLASS or (rows >= _FEWEST_OF_A_CLASS and rows > STRAY_CLASSES * rarer)


def _labels(target: Profile, are_wanted: bool) -> tuple[tuple[str, str] | None, str | None]:
    """The two classes, if all but a stray few values are one of two; or the third that is none."""
    are_classes = are_wanted or not _is_numeric(target)
    counts: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    known = Counter(target.common or (target.leading if are_classes else {}))
    blanks = known.pop("", 0)
    for value, count in known.most_common():
        counts[spellings.setdefault(label_key(value), value)] += count
    if len(counts) < 2:
        return None, None
    (first, _), (second, rarer), (third, rows), *_ = *counts.most_common(3), (None, 0)
    total = counts.total() if target.common else target.sampled - blanks
    tolerated = total * STRAY_WORDS if are_classes else rarer * STRAY_CLASSES
    if total - counts[first] - rarer > max(tolerated, 1) * (rarer >= _FEWEST_OF_A_RARER):
        return None, None
    if are_classes and keeps_coming(rows, rarer):
        return None, third
    return _in_order(first, second, are_wanted, total), None


def _in_order(first: str, second: str, are_wanted: bool, rows: int) -> tuple[str, str] | None:
    """The negative class first, unless these are amounts."""
    if as_float(first) is None or as_float(second) is None:
        first, second = sorted((first, second), key=label_key)
        return first, second
    first, second = sorted((first, second), key=float)
    if are_wanted or (label_key(first), label_key(second)) in _OPPOSITES:
        return first, second
    # Classes are numbered, as 1 and 2 or as 200 and 404. Nothing or 500 is an amount.
    low, high = float(first), float(second)
    are_codes = low.is_integer() and high.is_integer() and (low * high != 0 or high - low < 10)
    return (first, second) if are_codes and rows >= 10 else None


def as_float(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def label_key(text: str) -> str:
    """What a class is compared by: letter case and the spelling of a number don't matter."""
    number = as_float(text)
    return text.strip().lower() if number is None else f"{number + 0.0:.17g}"


@lru_cache(maxsize=4 * MOST_CLASSES)
def class_id(label: str) -> float:
    """What stands for one of many classes in any partition: its number, or a hash of its text."""
    if (number := as_float(label)) is not None and math.isfinite(number):
        return number
    digest = hashlib.blake2b(label_key(label).encode(errors="replace"), digest_size=6).digest()
    return FIRST_TEXT_ID * (1 + int.from_bytes(digest) / 2**48)


def _examples(target: Profile) -> str:
    values = [quoted(value, 20) for value in list(target.common or ())[:4]]
    return f" ({', '.join(values)})" if values else ""
