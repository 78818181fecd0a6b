"""Coming to a plan from the first messages of a stream."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError, quoted, suggestion
from streamsgd.features.encoder import Encoder
from streamsgd.features.featurizer import Featurized
from streamsgd.features.loop import BARE
from streamsgd.features.plan import (
    CATEGORY,
    MAP,
    MAP_ROWS,
    NEW_KEYS,
    Plan,
    decide,
    may_yet_repeat,
    objects_of,
    often_repeats,
)
from streamsgd.features.profile import is_date_name, profile_of_table
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.names import covers
from streamsgd.formats.table import NOWHERE, Cell, Table

SAMPLE_MESSAGES = 1000  # doubled for as long as the sample can't tell
MOST_HELD_MESSAGES = 256_000
MOST_HELD_BYTES = 32 << 20
_FEWEST_LABELLED = 100
_ENOUGH_TO_TELL_IDS = 32_000  # messages
_MANY_MESSAGES = 500
_RARE = 0.1  # the share of the examples below which a number is sparse
_GUESS_BITS = 4


class Sample:
    """What the first messages say, so far."""

    def __init__(self, table: Table, settings: Settings) -> None:
        self._settings, self._table = settings, table
        table = unwrapped(table, settings)
        profiles = self._profiles = profile_of_table(table, [settings.target], bool(settings.terms))
        self._labelled = profiles[settings.target].present if settings.target in profiles else 0
        maps = dict.fromkeys(self._maps_of_ids(table), MAP)
        planned = {n: found for n, found in profiles.items() if not self._is_rare(n, maps)}
        plan, self.knows_loss = decide(planned, settings, settings.loss, whole=False)
        repeats = [n for n, role in plan.roles.items() if may_yet_repeat(n, role, profiles[n])]
        self._knows_ids = not repeats or table.rows >= _ENOUGH_TO_TELL_IDS
        # So many are shrunk, which makes them harmless to serve meanwhile if they are ids.
        is_likely = _MANY_MESSAGES <= table.rows < _ENOUGH_TO_TELL_IDS
        likely = {n: CATEGORY for n in repeats if is_likely and often_repeats(profiles[n])}
        self.plan = plan.model_copy(update={"roles": maps | plan.roles | likely})

    def _maps_of_ids(self, table: Table) -> Iterator[str]:
        """The objects that many messages have, with keys that hardly ever come again."""
        keys, cells = Counter[str](), Counter[str]()
        for name, found in self._profiles.items():
            for parent in objects_of(name) if found.present < _RARE * self._labelled else ():
                keys[parent] += 1
                cells[parent] += found.present
        for parent, count in keys.items():
            is_fresh = count >= max(MAP_ROWS, NEW_KEYS * cells[parent])
            if is_fresh and not self._settings.types(parent):
                is_key = [self._is_key_of(parent, name) for name in table.names]
                marks = table.marks(np.array(is_key, int), np.zeros(len(table.text_fields), int))
                if marks.sum() >= MAP_ROWS:
                    yield parent

    def _is_key_of(self, parent: str, name: str | None) -> bool:
        if name is None or name not in self._profiles or not covers([parent], name):
            return False
        return self._profiles[name].present < _RARE * self._labelled

    def _is_rare(self, name: str, maps: Iterable[str]) -> bool:
        """A rare field of plain numbers is left to be found as a late one, and so is sparse."""
        found = self._profiles[name]
        is_plain = not (found.sampled or found.times or is_date_name(name))
        return found.present < _RARE * self._labelled and (is_plain or covers(maps, name))

    @cached_property
    def _encoded(self) -> Featurized:
        return Encoder(self._settings, self.plan, {}, self.plan.numbers).encode(self._table)

    @property
    def is_enough(self) -> bool:
        return self.knows_loss and self._knows_ids and self._labelled >= _FEWEST_LABELLED

    @property
    def is_learnable(self) -> bool:
        return bool(np.size(self._encoded.rows))

    def final_plan(self) -> Plan:
        """The plan to take when no more messages can be held."""
        if not self.is_learnable:
            raise self.failure()
        if not self.knows_loss:
            raise StreamsgdError(
                f"{quoted(self._settings.target)} has had one value in {self._table.rows:,} "
                "messages, so the loss can't be chosen. Name it with --loss."
            )
        return self.plan

    def failure(self) -> StreamsgdError:
        """Why nothing can be learned."""
        target, faults = self._settings.target, self._encoded.faults
        reasons = [*self._table.faults.values(), *(fault.reason for fault in faults.values())]
        reason, count = (Counter(reasons).most_common(1) or [("they are all skipped", 1)])[0]
        are_bare = sum(fault.kind == BARE for fault in faults.values()) >= count
        ending = "."
        if self._profiles and not self._labelled:
            reason = f"none has the target {quoted(target)}"
            ending = f". {suggestion(target, sorted(self._profiles))}"
        elif are_bare and len(reasons) < self._table.rows:
            reason = (
                "the features and the target arrive in separate messages. Join them with "
                "--labels TOPIC --key FIELD --wait TIME"
            )
        elif are_bare:
            reason = f"they have the target and no usable feature{unused(self.plan)}"
        return StreamsgdError(
            f"None of the first {self._table.rows:,} messages can be learned: {reason}{ending}"
        )


class GuessSchedule:
    """How many of the held messages a provisional plan goes by.

    Guessing anew for each would cost a caller who predicts between rows the square of their number.
    So it is as many as have come, rounded down by at most an eighth; and always enough to see the
    target's first three values, on which the loss depends.
    """

    def __init__(self, settings: Settings) -> None:
        self.messages = 0
        self._settings, self._fewest = settings, 0
        self._targets: set[Cell] = set()

    def add(self, table: Table) -> None:
        if len(self._targets) < 3:
            table = unwrapped(table, self._settings)
            for row, place in enumerate(table.places(self._settings.target).tolist()):
                if place != NOWHERE and (target := table.cell(place)[1]) not in self._targets:
                    self._targets.add(target)
                    self._fewest = self.messages + row + 1
                    if len(self._targets) == 3:
                        break
        self.messages += table.rows

    @property
    def size(self) -> int:
        dropped_bits = max(self.messages.bit_length() - _GUESS_BITS, 0)
        return max(self.messages >> dropped_bits << dropped_bits, self._fewest)


def unused(plan: Plan) -> str:
    reasons = [f"{quoted(n)}: {r.reason}" for n, r in plan.roles.items() if r.kind == "ignored"]
    return f" ({'; '.join(reasons[:5])})" if reasons else ""
