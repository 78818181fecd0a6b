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
from streamsgd.services.learner.labels.feed import GRACE_MS, LabelFeed
from streamsgd.services.learner.owner import Owner
from streamsgd.store.model_store import ModelStore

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
        self._unread: dict[int, tuple[int, int]] = {}  # an end that it had, and the time then
        self._declared_s: dict[tuple[int, int], float] = {}

    def tick(self, owners: Collection[Owner], row_bounds: Mapping[int, Bounds]) -> None:
        """Look at the labels' ends, and declare what the waiting rows need."""
        feed, clock_ms = self._feed, now_ms() - GRACE_MS * (not self._is_in_a_hurry)
        feed.look()
        quiet_s = {p: self._quiet_s(p, bounds.end) for p, bounds in feed.bounds.items()}
        waiting = [owner for owner in owners if owner.partition.awaited_row_ms is not None]
        if not (table := feed.joiner.table):
            return
        ended = {p: ms for p in feed.bounds if (ms := self._ended_ms(table, p, clock_ms))}
        limit_ms = table.latest_ms - GRACE_MS
        is_quiet = len(ended) == len(feed.bounds) and min(quiet_s.values()) >= _ALL_QUIET_S
        if is_quiet or feed.has_read_all or self.is_silent:
            self.is_silent = self._has_stopped(table, waiting, row_bounds)
        if is_quiet:
            limit_ms = table.latest_ms + 1 if self.is_silent else clock_ms
            self.reached_ms = min(limit_ms, *ended.values())
        is_live = table.latest_ms > clock_ms - _LIVE_MS
        for owner in waiting:
            # No further, or the labels of history that is written later would all be too late.
            last_ms = max((int(own.max(initial=0)) for own in self.times_of(owner)), default=0)
            needed_ms = last_ms + self._options.wait_ms + 1
            for partition, ended_ms in ended.items():
                if is_live or quiet_s[partition] >= _QUIET_S:
                    self._declare(owner, table, partition, min(limit_ms, needed_ms, ended_ms))

    def _ended_ms(self, table: LabelTable, partition: int, clock_ms: int) -> int | None:
        """A time at which the partition had no more than has been read.

        One whose producers always have a transaction open is never read to its present end.
        """
        present = self._feed.bounds[partition].end, clock_ms
        for end, time_ms in (present, self._unread.setdefault(partition, present)):
            if table.logs[partition].next_offset >= end:
                self._unread[partition] = present
                return time_ms
        return None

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
            are_later = np.concatenate([*self.times_of(owner), []]) > table.latest_ms
            since += int(are_later.sum())
            if (end := row_bounds[owner.number].stable_end) > owner.fetched_offset:
                firsts = firsts or self._store.cluster.offsets_at(
                    self._store.topics.input, table.latest_ms + 1
                )
                # One row that is stamped ahead says nothing of those that follow it.
                if (first := firsts[owner.number]) >= owner.fetched_offset or are_later[-1:].any():
                    since += max(end - max(first, owner.fetched_offset), 0)
        labels, rows = (
            sum(b.end - b.start for b in own.values()) for own in (self._feed.bounds, row_bounds)
        )
        return since * min(self._feed.share * labels / max(rows - since, 1), 1) >= _MISSED_LABELS
