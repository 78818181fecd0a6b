"""Ends waits by the clock, where the labels themselves are too few to go past them.

"This partition had ended at that offset at that time" is noted in the rows' checkpoint, so that
whoever learns those rows again takes the same labels for too late.
"""

import math
import time
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from streamsgd.compiled import Ints
from streamsgd.engine.log import Batch, keyed
from streamsgd.join.joiner import now_ms
from streamsgd.join.reading import NO_ROW
from streamsgd.join.table import NEVER, LabelTable
from streamsgd.kafka.cluster import Bounds
from streamsgd.services.learner.labels.feed import LabelFeed
from streamsgd.services.learner.owner import Owner
from streamsgd.store.model_store import ModelStore

_GRACE_MS = 1000  # for a label to get from its producer to the log
_LIVE_MS = 60_000  # labels that are no older are not history that is being written
_QUIET_S, _ALL_QUIET_S = 1.0, 5.0
_MISSED_LABELS = 12  # that were to be expected since the last, if the feed is broken
_KEPT_A_WAIT = 100  # declarations that some label has come too late for


class Clock:
    def __init__(self, feed: LabelFeed, store: ModelStore, is_in_a_hurry: bool) -> None:
        """A learner that is to exit once idle does not wait to see whether the labels are quiet."""
        self.is_silent = False
        self.reached_ms: int | None = None  # to which it could go, when all labels were last read
        self._feed, self._store, self._is_in_a_hurry = feed, store, is_in_a_hurry
        self._options = feed.reading.options
        self._grown: dict[int, tuple[int, float]] = {}  # each partition's end, and since when
        self._declared_s: dict[tuple[int, int], float] = {}

    def tick(self, owners: Collection[Owner], row_bounds: Mapping[int, Bounds]) -> None:
        """Look at the labels' ends, and declare what the waiting rows need."""
        feed, clock_ms = self._feed, now_ms() - _GRACE_MS * (not self._is_in_a_hurry)
        feed.look()
        quiet_s = {p: self._quiet_s(p, bounds.end) for p, bounds in feed.bounds.items()}
        waiting = [owner for owner in owners if owner.partition.awaited_row_ms is not None]
        if not (table := feed.joiner.table):
            return
        limit_ms = min(table.latest_ms - _GRACE_MS, clock_ms)
        if feed.has_read_all:
            self.is_silent = self._has_stopped(table, waiting, row_bounds)
            if min(quiet_s.values()) >= _ALL_QUIET_S:
                limit_ms = min(table.latest_ms + 1, clock_ms) if self.is_silent else clock_ms
                self.reached_ms = limit_ms
        is_live = table.latest_ms > clock_ms - _LIVE_MS
        ended = [p for p in feed.bounds if feed.has_read(p) and (is_live or quiet_s[p] >= _QUIET_S)]
        for owner in waiting:
            # No further, or the labels of history that is written later would all be too late.
            last_ms = max((int(own.max(initial=0)) for own in self.times_of(owner)), default=0)
            for partition in ended:
                self._declare(
                    owner, table, partition, min(limit_ms, last_ms + self._options.wait_ms + 1)
                )

    def _quiet_s(self, partition: int, end: int) -> float:
        if self._grown.get(partition, (-1, 0))[0] != end:
            self._grown[partition] = end, time.monotonic()
        return math.inf if self._is_in_a_hurry else time.monotonic() - self._grown[partition][1]

    def _declare(self, owner: Owner, table: LabelTable, partition: int, time_ms: int) -> None:
        """The last declaration is dropped if no label has come too late for it."""
        decisions, log, now_s = owner.join.decisions, table.logs[partition], time.monotonic()
        [(offset, last_ms)] = decisions.declarations.get(partition, [(0, NEVER)])[-1:]
        if time_ms <= max(last_ms, log.closed_ms, 0) or log.next_offset < offset:
            return
        is_needless = last_ms > NEVER and log.earliest_since(offset) >= last_ms
        since_s = now_s - self._declared_s.get((owner.number, partition), -math.inf)
        if (
            is_needless
            or self._is_in_a_hurry
            or since_s * 1000 > self._options.wait_ms / _KEPT_A_WAIT
        ):
            decisions.declare(partition, log.next_offset, time_ms, replaces_last=is_needless)
            self._declared_s[owner.number, partition] = now_s

    def times_of(self, owner: Owner) -> Iterator[Ints]:
        """Of the rows that it has fetched and not taken, but for any stamped in the future."""
        latest_ms = now_ms() + self._options.skew_ms
        for entry in owner.partition.unread:
            if isinstance(entry, Batch) and entry.messages:
                times = entry.messages.timestamps_ms
                yield times[(keyed(entry, self._feed.reading) != NO_ROW) & (times <= latest_ms)]

    def _has_stopped(
        self, table: LabelTable, waiting: list[Owner], row_bounds: Mapping[int, Bounds]
    ) -> bool:
        """Whether so many rows have come since the last label that some should have had one."""
        if table.latest_ms == NEVER:
            return True
        since, firsts = 0, None
        for owner in waiting:
            since += sum(int(np.sum(times > table.latest_ms)) for times in self.times_of(owner))
            if (end := row_bounds[owner.number].stable_end) > owner.fetched_offset:
                firsts = firsts or self._store.cluster.offsets_at(
                    self._store.topics.input, table.latest_ms + 1
                )
                since += max(end - max(firsts[owner.number], owner.fetched_offset), 0)
        labels, rows = (
            sum(b.end - b.start for b in own.values()) for own in (self._feed.bounds, row_bounds)
        )
        return since * min(self._feed.share * labels / max(rows - since, 1), 1) >= _MISSED_LABELS
