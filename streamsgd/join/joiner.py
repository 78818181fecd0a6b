"""Gives one partition's rows their labels, in the rows' own order."""

import time
from dataclasses import replace

import numpy as np

from streamsgd.compiled import Flags, Ints
from streamsgd.errors import StreamsgdError
from streamsgd.formats.messages import Messages
from streamsgd.formats.targets import NO_WORD, Targets
from streamsgd.join import loop
from streamsgd.join.reading import WORD, Reading
from streamsgd.join.state import KEYLESS, MATCHED, RECENT_KEYS, Decisions, JoinState, Outcomes
from streamsgd.join.table import EVER, NEVER, PLACE_BITS, LabelTable

_MOST_ROWS = 1 << 16  # at once, so that their keys stay in the cache
_OLDEST_WAITS, _OLDEST_MS = 4, 600_000  # by the longer of which a row may be out of order
_LIMIT_LASTS_MS = 30_000


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Joiner:
    """The partitions of a process share it. Without a table, every row that needs one waits."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self._options = reading, reading.options
        self.table: LabelTable | None = None
        self.oldest_ms = max(_OLDEST_WAITS * self._options.wait_ms, _OLDEST_MS)
        self._faults = [
            reading.keyless,
            "the message is stamped in the future",
            "the message has no timestamp, or one long before those of the rows before it",
        ]

    def horizon_ms(self, decisions: Decisions) -> int:
        """No label that is yet to be read takes effect before it."""
        horizon = EVER if self.table else NEVER
        for partition, log in self.table.logs.items() if self.table else ():
            declared = reversed(decisions.declarations.get(partition, ()))
            by_clock = next((ms for offset, ms in declared if offset <= log.next_offset), NEVER)
            horizon = min(horizon, max(log.closed_ms, by_clock))
        return horizon

    def settle(self, messages: Messages, keys: Ints, state: JoinState) -> tuple[Messages, Outcomes]:
        """The first messages, as far as they are settled, and what the outcomes then are."""
        messages, keys = messages[:_MOST_ROWS], keys[:_MOST_ROWS]
        outcomes, rows = state.outcomes.clone(), len(keys)
        fates, known_ms, label_ms, places = np.empty((4, rows), np.int64)
        values, limits = np.empty(rows), self._limits(messages, state.decisions)
        count = loop.settle(
            self._known(state.decisions),
            (keys, np.ascontiguousarray(messages.timestamps_ms), limits),
            (outcomes.counts, outcomes.delays, outcomes.times_ms),
            (fates, values, known_ms, label_ms, places),
        )
        if count == loop.CROWDED:
            raise StreamsgdError(
                f"One key has over {loop.MOST_OF_A_KEY:,} labels within --wait, which is the "
                "limit. Join by a --key that tells one row from another."
            )
        if not count:
            return messages[:0], state.outcomes
        fates, values = fates[:count], values[:count]
        keyed = np.flatnonzero((fates >= 0) & (fates < KEYLESS))
        is_new = _note_keys(outcomes, loop.tagged(keys[keyed], places[keyed]))
        outcomes.matches.add(
            label_ms[keyed[is_new & (fates[keyed] == MATCHED)]], self._options.wait_ms
        )
        words, worded = np.full(count, NO_WORD), np.flatnonzero(values >= WORD)
        words[worded] = np.rint(values[worded] / WORD) + len(self._faults) - 1
        values[worded], faults = np.nan, np.maximum(fates - KEYLESS, NO_WORD)
        own = values, words, faults, [*self._faults, *self.reading.words], known_ms[:count]
        targets = Targets(self.reading.target, self._options.key, *own)
        return replace(messages[:count], targets=targets), outcomes

    def _limits(self, messages: Messages, decisions: Decisions) -> Ints:
        """For each row, the time past which it is in the future. Where that matters, it is kept."""
        offsets, limit_ms = messages.offsets, now_ms() + self._options.skew_ms
        first, end, last_ms = decisions.limits[-1] if decisions.limits else (0, 0, NEVER)
        goes_on = last_ms > limit_ms - _LIMIT_LASTS_MS
        limit_ms = last_ms if goes_on else limit_ms
        if len(ahead := offsets[(messages.timestamps_ms > limit_ms) & (offsets >= end)]):
            decisions.limit(
                first if goes_on else ahead.item(0), ahead.item(-1) + 1, limit_ms, goes_on
            )
        limits = np.full(len(offsets), limit_ms)
        for first, end, time_ms in decisions.limits:
            if end > offsets[0]:
                limits[slice(*offsets.searchsorted((first, end)))] = time_ms
        return limits

    def _known(self, decisions: Decisions) -> tuple[object, ...]:
        wait_ms = self._options.wait_ms
        table = self.table or LabelTable(wait_ms, {}, EVER)
        pairs = [
            (partition << PLACE_BITS | offset, time_ms)
            for partition, own in sorted(decisions.declarations.items())
            for offset, time_ms in own
        ]
        declared, ticks = np.array(pairs, np.int64).reshape(-1, 2).T.copy(), table.ticks[0].copy()
        ticks = ticks[: loop.timely_ticks(table.ticks, table.tick_ms, declared, ticks)]
        return (
            table.entries, table.values, table.heads, ticks, table.tick_ms, declared,
            table.floor_ms, table.deleted_ms, self.horizon_ms(decisions), wait_ms, self.oldest_ms,
            self.reading.default,
        )  # fmt: skip


def _note_keys(outcomes: Outcomes, tagged: Ints) -> Flags:
    """Tells for each row whether its label is one that no row just before it had."""
    keys, is_new = np.concatenate((outcomes.keys, tagged)), np.empty(len(tagged), bool)
    index = np.zeros(2 << len(keys).bit_length(), np.int32)
    loop.find_repeats(keys, len(outcomes.keys), index, outcomes.counts, is_new)
    outcomes.keys = keys[-RECENT_KEYS:].copy()
    return is_new
