"""The part of a checkpoint that a join adds. It holds no label and no row."""

from collections import Counter

import numpy as np
from pydantic import Field

from streamsgd.compiled import Ints
from streamsgd.learning.state import Indexes, State

# What can become of a row. A row that is BLIND has its wait in a hole of the labels.
MATCHED, UNLABELLED, BLIND, KEYLESS, EARLY_STAMP, OLD_STAMP, OUTCOMES = range(7)
# The counts also have the rows whose key had just come, those whose label came first, how many in a
# row have had no label of any key within their wait, and from how many on that is a hole.
REPEATED, PRECEDED, IN_THE_DARK, HOLE_AT = range(OUTCOMES, OUTCOMES + 4)
DELAY_BINS = 80  # each a fourth of a doubling, down from the wait
RECENT_TIMES, RECENT_KEYS = 15, 2048
_KEPT_SPANS, _KEPT_DECLARATIONS = 256, 1000


class ByTime(State):
    """Counts for spans of half a wait. The oldest are counted together, under 0."""

    counts: dict[int, int] = {}

    def add(self, times_ms: Ints, wait_ms: int) -> None:
        spans, added = np.unique(span_of(times_ms, wait_ms), return_counts=True)
        counts = Counter(self.counts)
        counts.update(dict(zip(spans.tolist(), added.tolist(), strict=True)))
        for span in sorted(counts.keys() - {0})[:-_KEPT_SPANS]:
            counts[0] += counts.pop(span)
        self.counts = dict(sorted(counts.items()))

    def between(self, first: float, end: float) -> int:
        return sum(count for span, count in self.counts.items() if first <= span < end)


def span_of[Time: (int, Ints)](time_ms: Time, wait_ms: int) -> Time:
    return time_ms // -(-wait_ms // 2) + 1


class Outcomes(State):
    """Of the rows so far: a function of the logs and the decisions."""

    counts: Indexes = Field(default_factory=lambda: np.zeros(HOLE_AT + 1, np.int64))
    delays: Indexes = Field(default_factory=lambda: np.zeros(DELAY_BINS, np.int64))
    times_ms: Indexes = Field(default_factory=lambda: np.zeros(RECENT_TIMES, np.int64))
    # The latest rows' keys, each with the lowest bits of its label's place.
    keys: Indexes = Field(default_factory=lambda: np.empty(0, np.int64))
    matches: ByTime = Field(default_factory=ByTime)  # of different labels, by their times

    @property
    def rows(self) -> int:
        return int(self.counts[:OUTCOMES].sum())

    @property
    def clock_ms(self) -> int | None:
        """About the time of the latest rows."""
        times = np.sort(self.times_ms[self.times_ms > 0])
        return times.item(len(times) // 2) if len(times) else None


class Audit(State):
    """Of the labels themselves. The first partition keeps it for all."""

    next_offsets: dict[int, int] = {}
    usable: ByTime = Field(default_factory=ByTime)
    rejected: int = 0


class Decisions(State):
    """What went by the clock, or is to happen only once. Rollbacks and new plans keep it."""

    topic_id: str = ""  # of the labels
    # For partitions of the labels, offsets at which they had ended, each with a time.
    declarations: dict[int, list[tuple[int, int]]] = {}  # the lists are replaced and not changed
    # Stretches of the rows' offsets, each with the time past which a stamp was in the future.
    limits: list[tuple[int, int, int]] = []
    audit: Audit = Field(default_factory=Audit)

    def declare(self, partition: int, offset: int, time_ms: int, replaces_last: bool) -> None:
        known = self.declarations.get(partition, [])
        most = max(_KEPT_DECLARATIONS * 10 // max(len(self.declarations), 10), 2)
        self.declarations[partition] = [*known[: len(known) - replaces_last], (offset, time_ms)][
            -most:
        ]

    def limit(self, first: int, end: int, time_ms: int, replaces_last: bool) -> None:
        earlier = self.limits[: len(self.limits) - replaces_last]
        self.limits = [*earlier, (first, end, time_ms)][-_KEPT_DECLARATIONS:]


class Waiting(State):
    """How things stood when the checkpoint was written. Nothing is learned by it."""

    rows: int = 0
    settled_ms: int = 0  # the rows before this time are; 0 if all are
    stuck_at: int = 0  # the end of the rows' log, if all labels were read and nothing could be done
    silent_since_ms: int | None = None  # the last label's time, or 0, while the feed seems broken


class JoinState(State):
    outcomes: Outcomes = Field(default_factory=Outcomes)
    decisions: Decisions = Field(default_factory=Decisions)
    waiting: Waiting = Field(default_factory=Waiting)
