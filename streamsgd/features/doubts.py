"""What a stream has shown against the guesses of its plan, and the plan that it then calls for.

A revision only goes one way: two classes become a number or more classes, codes that were read as
numbers become categories, those become a number whose words are missing values, and a map is left
out. So there are few revisions, and their order does not matter.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from streamsgd.features.columns import Columns
from streamsgd.features.featurizer import Fault, Featurized
from streamsgd.features.plan import (
    CATEGORY,
    FEW_NUMBERS,
    FEW_WORDS,
    MAP,
    MAP_ROWS,
    NEW_KEYS,
    STRAY_CLASSES,
    STRAY_WORDS,
    WORDY_NUMBER,
    Plan,
    Role,
    as_float,
    keeps_coming,
    label_key,
    objects_of,
)
from streamsgd.features.profile import MAX_MAGNITUDE, MOST_CLASSES, is_key_name
from streamsgd.formats.names import covers
from streamsgd.formats.records import MAX_FIELDS
from streamsgd.formats.table import Cell
from streamsgd.formats.text import is_marker
from streamsgd.learning.examples import Feature
from streamsgd.learning.learner import Learner
from streamsgd.learning.state import State

_FEWEST_STRAYS = 4  # that can disprove a guess
_RUN = 64  # strays; from twice as many on, the latest so many are judged by themselves too
# A column of categories is judged by its first labels: so many numbers, and each word so often.
_FIRST_NUMBERS, _WORD_TIMES = 64, 3
_CROWD = 1000  # late fields
_RECURRING = 100  # the rows that have a key, if it is no id
_CODE = re.compile(r"[^\W\d].*\d|\d.*[^\W\d]")  # letters and digits, as in L1
_PADDED = re.compile(r"0\d")
Labels = tuple[str, ...]


class Strays(State):
    """The values of one field that its guess has no place for."""

    count: int = 0
    judged_at: int = 0  # the rows that had come when they were last judged
    values: dict[str, int] = {}  # of a target: the commonest, as Misra and Gries (1982) count them

    def vote(self, label: str) -> None:
        self.values[label] = self.values.get(label, 0) + 1
        if len(self.values) > MOST_CLASSES:
            self.values = {value: count - 1 for value, count in self.values.items() if count > 1}

    def are_too_many(self, share: float, rows: int) -> bool:
        """Whether they are over this share of all rows, or of the latest."""
        latest, self.judged_at = rows - self.judged_at, rows
        return self.count > share * rows or (self.count >= 2 * _RUN and share * latest < _RUN)


class Doubts(State):
    strays: dict[str, Strays] = {}  # replaced and not changed, as a clone shares them
    labels: dict[str, Labels] = {}  # the first of each column of categories
    admissions: int = 0  # the rows that have brought a late field

    def worded(self) -> Iterator[str]:
        """The columns of categories that are so by more than a stray word."""
        for name, labels in self.labels.items():
            if len(_words(labels)) >= _WORD_TIMES or _are_enough(labels):
                yield name


class Inquiry:
    """Judges a plan by a partition's rows: only after certain ones, whatever the batches are.

    It is good until a late field is admitted.
    """

    def __init__(
        self, doubts: Doubts, plan: Plan, late_roles: Mapping[str, Role], columns: Columns
    ) -> None:
        self._doubts, self._plan, self._late, self._columns = doubts, plan, late_roles, columns
        self._watched = {
            name
            for name, role in (*plan.roles.items(), *late_roles.items())
            if role.kind == "category" and _is_open(doubts.labels.get(name, ()))
            if plan.is_guess and not (is_key_name(name) or columns.types(name))
        }

    def is_stray(self, fault: Fault) -> bool:
        """Whether the row would be learned if a guess were otherwise."""
        if fault.field == self._columns.target:
            is_number = isinstance(fault.value, float) and abs(fault.value) <= MAX_MAGNITUDE
            return is_number if self._plan.guesses_classes else self.may_find_classes
        role = self._role(fault.field or "")
        is_word = isinstance(fault.value, str) and not is_marker(fault.value)
        return is_word and role is not None and role.may_be_codes and self._plan.is_guess

    @property
    def may_find_classes(self) -> bool:
        """Whether a third value can become one. Nobody has said that numbers are classes."""
        labels, columns = self._plan.labels or (), self._columns
        are_classes = columns.wants_classes or any(as_float(label) is None for label in labels)
        return bool(labels) and are_classes and not columns.for_two_classes

    def concerns(self, found: Featurized) -> bool:
        if not self._plan.is_guess:
            return any(map(self.is_stray, found.faults.values()))
        return bool(found.faults or found.admitted or self._news(found))

    def stops(self, found: Featurized) -> list[int]:
        """The table's rows after which there is something to judge."""
        rows = self._crowding(found)
        counts = Counter({name: strays.count for name, strays in self._doubts.strays.items()})
        for row, fault in found.faults.items():
            if fault.field and self.is_stray(fault):
                counts[fault.field] += 1
                rows += [row] * _is_due(counts[fault.field])
        rows += [row for row, _, labels in self._new_labels(found) if _are_enough(labels)]
        return sorted(set(rows))

    def revision(
        self, found: Featurized, rows: int, rarer_share: float, learner: Learner
    ) -> Plan | None:
        """Note rows, of which only the last may be a stop. `rows` counts them and all before."""
        disproved = []
        for fault in found.faults.values():
            if (name := fault.field) and self.is_stray(fault):
                strays = self._doubts.strays[name] = self._doubts.strays.get(name, Strays()).clone()
                strays.count += 1
                if is_class := name == self._columns.target and not self._plan.guesses_classes:
                    strays.vote(label_key(str(fault.value)))
                if _is_due(strays.count) and (
                    keeps_coming(max(strays.values.values(), default=0), rarer_share * rows)
                    if is_class
                    else strays.are_too_many(_tolerated(fault.value, rarer_share), rows)
                ):
                    disproved.append(name)
        target = self._columns.target if self._columns.target in disproved else None
        roles = {name: CATEGORY for name in disproved if name != target}
        for _, name, labels in list(self._new_labels(found)):
            self._doubts.labels[name] = labels
            if not _is_open(labels):
                self._watched.remove(name)
            if _are_enough(labels) and self._are_numbers(name, labels):
                roles[name] = WORDY_NUMBER
        self._doubts.admissions += len(set(found.admitted)) * self._plan.is_guess
        if roles or target:
            return self._plan.revised_by(roles, target)
        return self._without_map(learner) if found.admitted and self._crowding(found) else None

    def _without_map(self, learner: Learner) -> Plan | None:
        """Of the object that most late fields are in, if its keys are ids.

        They are if they hardly ever come again or, once there is no room for more, never often.
        """
        keys = Counter(parent for name in self._late for parent in objects_of(name))
        parent = max((p for p in keys if keys[p] > len(self._late) / 2), key=len, default="")
        if not parent or self._columns.types(parent):
            return None
        counts = [
            count for name, count in _rows_by_field(learner).items() if covers([parent], name)
        ]
        is_fresh = self._doubts.admissions >= MAP_ROWS and len(counts) >= NEW_KEYS * sum(counts)
        is_full = len(self._plan.roles) + len(self._late) >= MAX_FIELDS
        is_map = is_fresh or (is_full and max(counts, default=0) < _RECURRING)
        return self._plan.revised_by({parent: MAP}) if is_map else None

    def _crowding(self, found: Featurized) -> list[int]:
        """The rows that bring a round number of late fields, or the last that there is room for."""
        room = MAX_FIELDS - len(self._plan.roles)
        counted = enumerate(found.admitted, len(self._late) - len(found.admitted) + 1)
        rows = [row for count, row in counted if count % _CROWD == 0 or count == room]
        return rows if self._plan.is_guess else []

    def _role(self, name: str) -> Role | None:
        return self._plan.roles.get(name) or self._late.get(name)

    def _news(self, found: Featurized) -> dict[int, Feature]:
        """By code, the categories that would add to their column's first labels."""
        return {
            code: (name, label)
            for code, (name, label) in (found.examples.features.items() if self._watched else ())
            if name in self._watched and _is_news(label, self._doubts.labels.get(name, ()))
        }

    def _new_labels(self, found: Featurized) -> Iterator[tuple[int, str, Labels]]:
        """In order, each row that adds to a column's first labels, and what they then are."""
        known, examples = self._doubts.labels, found.examples
        if not (new := self._news(found)):
            return
        known, left = dict(known), np.zeros(max(examples.features) + 1, bool)
        left[[*new]] = True
        pairs = np.flatnonzero(left[examples.codes[: examples.bounds[-1]]])
        while len(pairs):
            name, label = new[examples.codes.item(pairs[0])]
            labels = known[name] = (*known.get(name, ()), label)
            yield found.rows.item(examples.bounds.searchsorted(pairs[0], "right") - 1), name, labels
            pairs, is_open = pairs[1:], _is_open(labels)
            if not (is_open and _is_news(label, labels)):
                spent = [
                    c for c, f in new.items() if f[0] == name and (f[1] == label or not is_open)
                ]
                left[spent] = False
                pairs = pairs[left[examples.codes[pairs]]]

    def _are_numbers(self, name: str, labels: Labels) -> bool:
        """With a stray word, or many of them with a few words such as "pending"."""
        words = _words(labels)
        numbers = set(labels).difference(words)
        are_whole = all(float(number).is_integer() for number in numbers)
        if any(map(_PADDED.match, numbers)) or (are_whole and any(map(_CODE.search, words))):
            return False
        is_stray = len(words) < _WORD_TIMES and name in self._late
        return bool(words) and (is_stray or len(numbers) > FEW_NUMBERS)


def _rows_by_field(learner: Learner) -> dict[str, float]:
    layout, counts = learner.layout, learner.scaler.counts
    numbers = {name: counts.item(slot) for name, slot in layout.number_slots.items()}
    return numbers | {name: float(counts[layout.slots(name)].sum()) for name in layout.labels}


def _tolerated(value: Cell | None, rarer_share: float) -> float:
    """The share of the rows that may have strays like this one, as in a file."""
    if isinstance(value, str):
        return 0.0 if _CODE.search(value) else STRAY_WORDS
    # A target of -1 or -9999 is more often a word for "unknown" than a count or an amount.
    return STRAY_WORDS if value and value < 0 else STRAY_CLASSES * rarer_share


def _is_due(count: int) -> bool:
    """Each stop cuts a batch in two, so not every stray is one."""
    return count >= _FEWEST_STRAYS and (count % _RUN == 0 or count.bit_count() == 1)


def _is_news(label: str, labels: Labels) -> bool:
    return labels.count(label) < _WORD_TIMES or not _words((label,))


def _is_open(labels: Labels) -> bool:
    """Whether they are too few to tell that the column holds categories."""
    return len(set(_words(labels))) <= FEW_WORDS and not _are_enough(labels)


def _are_enough(labels: Labels) -> bool:
    return len(labels) - len(_words(labels)) == _FIRST_NUMBERS


@lru_cache(maxsize=1 << 14)
def _words(labels: Labels) -> Labels:
    return tuple(label for label in labels if as_float(label) is None)
