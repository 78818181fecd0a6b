"""What a stream has shown against the guesses of its plan, and the plan that it then calls for.

A revision only goes one way: classes become a number, codes that were read as numbers become
categories, those become a number whose words are missing values, and a map is left out. So there
are few revisions, and their order does not matter.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from streamsgd.features.columns import Columns, covers
from streamsgd.features.featurizer import Fault, Featurized
from streamsgd.features.plan import (
    FEW_NUMBERS,
    FEW_WORDS,
    MAP,
    STRAY_CLASSES,
    STRAY_WORDS,
    WORDY_NUMBER,
    Plan,
    Role,
    as_float,
    objects_of,
)
from streamsgd.features.profile import MAX_MAGNITUDE, is_key_name
from streamsgd.formats.records import MAX_FIELDS
from streamsgd.formats.text import is_marker
from streamsgd.learning.state import State

_FEWEST_STRAYS = 4  # that can disprove a guess
_RUN = 64  # strays; from twice as many on, the latest so many are judged by themselves too
_FIRST_LABELS = FEW_NUMBERS + FEW_WORDS + 1
_RECURRING = 100  # the rows that have a key, if it is no id
_CODE = re.compile(r"[^\W\d].*\d|\d.*[^\W\d]")  # letters and digits, as in L1


class Strays(State):
    """The values of one field that its guess has no place for."""

    count: int = 0
    judged_at: int = 0  # the rows that had come when they were last judged

    def are_too_many(self, share: float, rows: int) -> bool:
        """Whether they are over this share of all rows, or of the latest."""
        latest, self.judged_at = rows - self.judged_at, rows
        return self.count > share * rows or (self.count >= 2 * _RUN and share * latest < _RUN)


class Doubts(State):
    strays: dict[str, Strays] = {}  # replaced and not changed, as a clone shares them
    labels: dict[str, tuple[str, ...]] = {}  # the first of each column of categories


class Review:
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
            if role.kind == "category" and _may_be_numbers(doubts.labels.get(name, ()))
            if not (is_key_name(name) or columns.types(name))
        }

    def is_stray(self, fault: Fault) -> bool:
        """Whether the row would be learned if a guess were otherwise."""
        if fault.field == self._columns.target:
            is_number = isinstance(fault.value, float) and abs(fault.value) <= MAX_MAGNITUDE
            return is_number and self._plan.guesses_classes
        role = self._role(fault.field or "")
        is_word = isinstance(fault.value, str) and not is_marker(fault.value)
        return is_word and role is not None and role.may_be_codes

    def stops(self, found: Featurized) -> list[int]:
        """The table's rows after which there is something to judge."""
        rows = [] if found.filled_at is None else [found.filled_at]
        counts = Counter({name: strays.count for name, strays in self._doubts.strays.items()})
        for row, fault in found.faults.items():
            if fault.field and self.is_stray(fault):
                counts[fault.field] += 1
                rows += [row] * _is_due(counts[fault.field])
        rows += [row for row, _, labels in self._new_labels(found) if len(labels) == _FIRST_LABELS]
        return sorted(set(rows))

    def revision(self, found: Featurized, rows: int, rarer_share: float) -> Plan | None:
        """Note rows, of which only the last may be a stop. `rows` counts them and all before."""
        roles, target = {}, None
        for fault in found.faults.values():
            if (name := fault.field) and self.is_stray(fault):
                strays = self._doubts.strays[name] = self._doubts.strays.get(name, Strays()).clone()
                strays.count += 1
                is_target = name == self._columns.target
                is_code = _CODE.search(str(fault.value))
                share = STRAY_CLASSES * rarer_share if is_target else 0 if is_code else STRAY_WORDS
                if _is_due(strays.count) and strays.are_too_many(share, rows):
                    if is_target:
                        target = name
                    else:
                        roles[name] = Role(kind="category")
        for _, name, labels in list(self._new_labels(found)):
            self._doubts.labels[name] = labels
            if not _may_be_numbers(labels):
                self._watched.remove(name)
            if len(labels) == _FIRST_LABELS and _are_measurements(labels):
                roles[name] = WORDY_NUMBER
        return self._plan.revised_by(roles, target) if roles or target else None

    def without_map(self, counts: Mapping[str, float]) -> Plan | None:
        """For a model that has just reached its limit of fields, given the rows that had each."""
        keys = Counter(parent for name in self._late for parent in objects_of(name))
        recurring = [name for name in self._late if counts.get(name, 0) >= _RECURRING]
        parent = max(
            (p for p, count in keys.items() if count > MAX_FIELDS / 2), key=len, default=""
        )
        if not parent or self._columns.types(parent) or any(covers([parent], n) for n in recurring):
            return None
        return self._plan.revised_by({parent: MAP})

    def _role(self, name: str) -> Role | None:
        return self._plan.roles.get(name) or self._late.get(name)

    def _new_labels(self, found: Featurized) -> Iterator[tuple[int, str, tuple[str, ...]]]:
        """In order, each row that adds to a column's first labels, and what they then are."""
        known, examples = self._doubts.labels, found.examples
        features = examples.features.items() if self._watched else ()
        new = {
            c: f for c, f in features if f[0] in self._watched and f[1] not in known.get(f[0], ())
        }
        if not new:
            return
        codes, first_rows = examples.first_rows()
        known = dict(known)
        for row, (name, label) in sorted((first_rows.item(c), new[c]) for c in codes if c in new):
            if label not in (labels := known.get(name, ())) and _may_be_numbers(labels):
                known[name] = (*labels, label)
                yield found.rows.item(row), name, known[name]


def _is_due(count: int) -> bool:
    """Each stop cuts a batch in two, so not every stray is one."""
    return count >= _FEWEST_STRAYS and (count % _RUN == 0 or count.bit_count() == 1)


def _may_be_numbers(labels: tuple[str, ...]) -> bool:
    return len(labels) < _FIRST_LABELS and len(_words(labels)) <= FEW_WORDS


def _are_measurements(labels: tuple[str, ...]) -> bool:
    """Many numbers, and a few words such as "pending". Whole numbers beside L1 are codes."""
    words = _words(labels)
    numbers = [label for label in labels if label not in words]
    has_codes = any(map(_CODE.search, words)) and np.all(np.array(numbers, float) % 1 == 0)
    is_padded = any(re.match(r"0\d", number) for number in numbers)
    return 0 < len(words) <= FEW_WORDS and not (has_codes or is_padded)


def _words(labels: tuple[str, ...]) -> list[str]:
    return [label for label in labels if as_float(label) is None]
