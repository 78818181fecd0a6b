"""The labels of a stretch of time, by key. It is only a cache of their log.

A partition of the labels has *closed* at a time once it has gone past that: the median timestamp of
one of its blocks of offsets was as late. A few wrong timestamps can't move a median. A label takes
*effect* at its own time or, if that is later, at the time up to which its partition had closed.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from streamsgd.compiled import Codes, Floats, Ints, inlined, kernel
from streamsgd.errors import StreamsgdError
from streamsgd.formats.messages import Messages
from streamsgd.join.reading import Labels

BLOCK_OFFSETS = 4096
MOST_LABELS = 40_000_000
NEVER, EVER = -(1 << 62), 1 << 62
PLACE_BITS = 48  # a label's place is its partition, and then so many bits of its offset
# The columns of an entry. LINK has by how much its effect lags its time, and then the number of the
# entry before it in its chain, counted from 1.
KEY, TIME, VALUE, PLACE, LINK = range(5)
LINK_BITS = 26
_MOST_LAG_MS = (1 << 63 - LINK_BITS) - 1
_FEWEST_ENTRIES, _GROWTH = 1 << 16, 1.3
_TICKS = 16  # in a wait
_KEPT_FETCHES = 256


@dataclass
class LabelLog:
    """How far one partition of the labels has been read."""

    next_offset: int
    closed_ms: int = NEVER
    block: list[Ints] = field(default_factory=list)  # the timestamps of the one that is open
    # Each of the latest fetches' first offset, and the earliest of its labels' times.
    fetches: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_KEPT_FETCHES))

    def earliest_since(self, offset: int) -> int:
        """No label from this offset on is earlier. NEVER where that is unknown."""
        earliest, start = EVER, self.next_offset
        for first, time_ms in reversed(self.fetches):
            if start > offset:
                earliest, start = min(earliest, time_ms), first
        return earliest if start <= offset else NEVER

    def close(self, messages: Messages, next_offset: int, latest_ms: int) -> Ints:
        """Go past these messages. Returns up to when it had closed as each of them came."""
        times, closed = messages.timestamps_ms, np.empty(len(messages), np.int64)
        first = self.next_offset // BLOCK_OFFSETS + 1
        ends = messages.offsets.searchsorted(
            np.arange(first, next_offset // BLOCK_OFFSETS + 1) * BLOCK_OFFSETS
        )
        start = 0
        for end in ends.tolist():
            closed[start:end], block = (
                self.closed_ms,
                np.concatenate([*self.block, times[start:end]]),
            )
            if len(block) > BLOCK_OFFSETS // 16:
                median = np.partition(block, len(block) // 2).item(len(block) // 2)
                self.closed_ms = max(self.closed_ms, median if median <= latest_ms else NEVER)
            self.block, start = [], end
        closed[start:] = self.closed_ms
        self.block = [np.concatenate([*self.block, times[start:]])]
        self.next_offset = next_offset
        return closed


class LabelTable:
    def __init__(self, wait_ms: int, starts: dict[int, int], floor_ms: int) -> None:
        """`starts` are the offsets to be read from: each the start of a block, or of its log."""
        self.logs = {partition: LabelLog(start) for partition, start in starts.items()}
        self.floor_ms = floor_ms  # from which on it has every label that was read
        self.needed_ms = floor_ms  # and before which it may drop them
        self.deleted_ms = NEVER  # before which retention has taken them
        self.latest_ms = NEVER
        self.tick_ms = -(-wait_ms // _TICKS)
        # Those in which any label takes effect, each with the first such place in a partition.
        self.ticks = np.empty((2, 0), np.int64)
        self.count = 0
        self.entries = np.zeros((_FEWEST_ENTRIES, LINK + 1), np.int64)
        self.heads = np.zeros(2 * _FEWEST_ENTRIES, np.int32)

    def add(
        self, partition: int, messages: Messages, labels: Labels, next_offset: int, latest_ms: int
    ) -> None:
        log, times = self.logs[partition], messages.timestamps_ms[labels.rows]
        log.fetches.append((log.next_offset, int(times.min(initial=EVER))))
        effects = np.maximum(times, log.close(messages, next_offset, latest_ms)[labels.rows])
        if not len(times):
            return
        self.latest_ms, ticks = max(self.latest_ms, int(times.max())), effects // self.tick_ms
        places = messages.offsets[labels.rows] | partition << PLACE_BITS
        firsts = np.diff(ticks, prepend=NEVER) != 0
        both = np.hstack((self.ticks, (ticks[firsts], places[firsts])))
        pairs = both[0] << 64 - PLACE_BITS | both[1] >> PLACE_BITS
        self.ticks = both.take(np.unique(pairs, return_index=True)[1], axis=1)
        if self.count + len(times) > len(self.entries):
            self._make_room(len(times))
        new = labels.keys, times, labels.values.view(np.int64), places, effects
        self.count = _insert(self.entries, self.heads, self.count, self.floor_ms, new)

    def _make_room(self, more: int) -> None:
        self.floor_ms = max(self.floor_ms, self.needed_ms)
        self.ticks = self.ticks.compress(self.ticks[0] >= self.floor_ms // self.tick_ms, axis=1)
        self.count = _keep_since(self.entries, self.count, self.floor_ms)
        if self.count + more > MOST_LABELS:
            raise StreamsgdError(
                f"Over {MOST_LABELS:,} labels lie within --wait of the rows being learned, "
                "which is the limit. Begin another model, with --name and a shorter --wait."
            )
        if (size := int((self.count + more) * _GROWTH)) > len(self.entries):
            # Growing in place needs no room for a second copy.
            self.entries.resize((min(size, MOST_LABELS), LINK + 1), refcheck=False)
        self.heads = np.zeros(1 << len(self.entries).bit_length(), np.int32)
        _link(self.entries, self.heads, 0, self.count)

    @property
    def values(self) -> Floats:
        """The entries again, of which only the VALUE means anything."""
        return self.entries.view(np.float64)


@kernel
def _insert(entries: Ints, heads: Codes, count: int, floor_ms: int, new: tuple[Ints, ...]) -> int:
    (keys, times, values, places, effects), first = new, count
    for k, time in enumerate(times):
        if time >= floor_ms:
            entry = entries[np.uint64(count)]
            entry[KEY], entry[TIME], entry[VALUE], entry[PLACE] = (
                keys[k],
                time,
                values[k],
                places[k],
            )
            entry[LINK], count = min(effects[k] - time, _MOST_LAG_MS) << LINK_BITS, count + 1
    _link(entries, heads, first, count)
    return count


@kernel
def _link(entries: Ints, heads: Codes, first: int, end: int) -> None:
    for k in range(first, end):
        entry = entries[np.uint64(k)]
        head = head_of(heads, entry[KEY])
        entry[LINK], heads[head] = entry[LINK] >> LINK_BITS << LINK_BITS | heads[head], k + 1


@inlined
def head_of(heads: Codes, key: int) -> np.uint64:
    return np.uint64(key & len(heads) - 1)


@kernel
def _keep_since(entries: Ints, count: int, floor_ms: int) -> int:
    kept = 0
    for k in range(count):
        if entries[k, TIME] >= floor_ms:
            for column in range(LINK + 1):
                entries[kept, column] = entries[k, column]
            kept += 1
    return kept
