"""Keeps the labels read as far as a learner's partitions need them, and accounts for them."""

import logging
import math
import time
from collections.abc import Mapping

import numpy as np

from streamsgd.engine.checkpoint import time_of
from streamsgd.formats.decoder import Decoder
from streamsgd.join.joiner import now_ms
from streamsgd.join.state import Decisions, Waiting
from streamsgd.join.table import EVER
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.cluster import Bounds
from streamsgd.model.joins import silence
from streamsgd.services.learner.job import LearnerJob
from streamsgd.services.learner.labels.checks import KeyCheck, check_retention
from streamsgd.services.learner.labels.clock import Clock
from streamsgd.services.learner.labels.feed import LabelBatch, LabelFeed
from streamsgd.services.learner.owner import Owner
from streamsgd.store.model_store import ModelStore

log = logging.getLogger(__name__)

_LOOK_S, _HURRIED_LOOK_S, _WARN_S = 0.25, 0.02, 60.0
_AUDITOR = 0  # the partition of the rows whose owner accounts for all labels


class Joining(Closing):
    def __init__(
        self, job: LearnerJob, store: ModelStore, decoder: Decoder, owners: Mapping[int, Owner]
    ) -> None:
        self._job, self._store, self._owners = job, store, owners
        self._wait_ms = job.settings.wait_ms
        self._feed = feed = LabelFeed(job.settings, store, decoder)
        self.joiner, self._clock = feed.joiner, Clock(feed, store, job.until_idle)
        for topic in {job.topics.input, feed.topic}:
            check_retention(store.cluster, topic, self._wait_ms)
        info = store.cluster.describe(feed.topic)
        self._topic_id = info.topic_id if info else ""
        self._check: KeyCheck | None = KeyCheck(store, decoder, feed.reading, feed.topic)
        self._checked: object = None
        self._row_bounds: dict[int, Bounds] = {}
        self._looked_s = self._check_s = self._warned_s = -math.inf

    def close(self) -> None:
        self._feed.close()

    @property
    def has_matched(self) -> bool:
        return self._check is None

    @property
    def is_behind(self) -> bool:
        return self._feed.is_behind

    @property
    def has_read_all(self) -> bool:
        return self._feed.has_read_all

    @property
    def is_idle(self) -> bool:
        """Whether all labels are accounted for, as far as rows need not wait."""
        is_waiting = any(o.partition.awaited_row_ms is not None for o in self._owners.values())
        return (
            is_waiting
            or self._feed.has_read_all
            or bool(self._checked and not self.has_matched)
            or not self._owners
        )

    def welcome(self, owners: list[Owner]) -> None:
        """They may need earlier labels than the others did."""
        for owner in owners:
            if owner.join.decisions.topic_id != self._topic_id:
                limits = owner.join.decisions.limits
                owner.join.decisions = Decisions(topic_id=self._topic_id, limits=limits)
            owner.join.waiting.stuck_at = 0
        self.joiner.table, self._clock.reached_ms, self._looked_s = None, None, -math.inf

    def step(self) -> None:
        """To follow each turn of the learning."""
        look_s = _HURRIED_LOOK_S if self._job.until_idle else _LOOK_S
        is_due = time.monotonic() > self._looked_s + look_s
        self._feed.is_behind = False
        if not self._owners:
            return
        if is_due:
            self._row_bounds = self._store.input_bounds()
            self._check_keys()
        if self.has_matched:
            self._read()
        if is_due:
            self._take_stock()
            self._clock.tick(self._owners.values(), self._row_bounds)
            self._looked_s = time.monotonic()

    def _check_keys(self) -> None:
        has_begun = self._store.commands.proposal or any(
            o.join.outcomes.matches.counts for o in self._owners.values()
        )
        seen, began_s = (self._row_bounds, self._feed.bounds), time.monotonic()
        if has_begun:
            self._check = None
        elif self._check and seen != self._checked and began_s > self._check_s:
            self._check = None if self._check.finds_a_match(self._job.until_idle) else self._check
            # It reads the rows, which may be many, so it is to take only a little of the time.
            self._checked, self._check_s = seen, began_s + 10 * (time.monotonic() - began_s)

    # Reading

    def _read(self) -> None:
        owners, feed = self._owners.values(), self._feed
        times = [self._settled_ms(owner) for owner in owners]
        if None in times:  # some partition has yet to show its first row
            return
        earliest_ms = min(filter(None, times), default=EVER)
        awaited = [ms for owner in owners if (ms := owner.partition.awaited_row_ms) is not None]
        table = self.joiner.table
        if awaited or not table:
            auditor = self._owners.get(_AUDITOR)
            audited = auditor.join.decisions.audit.next_offsets if auditor else {}
            offsets = {p: audited.get(p, 0) for p in feed.bounds} if auditor else {}
            row_ms = min(awaited if table else [earliest_ms, now_ms()])
            if feed.cover(row_ms, offsets) is not table:
                self._clock.reached_ms = None
        for part in feed.read(earliest_ms, waits=earliest_ms in (*awaited, EVER)):
            self._audit(part)

    def _settled_ms(self, owner: Owner) -> int | None:
        """The time of its next row, as far as that is known; or 0 if it has none."""
        bounds = self._row_bounds.get(owner.number)
        if (awaited_ms := owner.partition.awaited_row_ms) is not None:
            return awaited_ms
        if not bounds or owner.position.next_offset >= bounds.stable_end:
            return 0
        return owner.join.outcomes.clock_ms

    def _audit(self, part: LabelBatch) -> None:
        if not (auditor := self._owners.get(_AUDITOR)):
            return
        (partition, messages, labels, next_offset, _), audit = part, auditor.join.decisions.audit
        first = int(messages.offsets.searchsorted(audited := audit.next_offsets.get(partition, 0)))
        audit.next_offsets[partition] = max(audited, next_offset)
        audit.usable.add(messages.timestamps_ms[labels.rows[labels.rows >= first]], self._wait_ms)
        if faults := {row: fault for row, fault in labels.faults.items() if row >= first}:
            audit.rejected += len(faults)
            auditor.reject(
                self._feed.topic, partition, messages[np.array([*faults])], [*faults.values()]
            )

    # Telling

    def _take_stock(self) -> None:
        table, clock, is_held_up = self.joiner.table, self._clock, False
        last_ms = max(table.latest_ms, 0) if table else 0
        for owner in self._owners.values():
            awaited_ms = owner.partition.awaited_row_ms
            end = self._row_bounds[owner.number].stable_end
            rows = sum(map(len, clock.times_of(owner))) + max(end - owner.fetched_offset, 0)
            waiting = owner.join.waiting = Waiting(
                rows=rows, settled_ms=self._settled_ms(owner) or 0
            )
            if awaited_ms is None:
                continue
            horizon_ms = max(self.joiner.horizon_ms(owner.join.decisions), 0)
            is_stuck = not self.has_matched or horizon_ms >= (clock.reached_ms or EVER)
            waiting.stuck_at = end if is_stuck and self._job.until_idle else 0
            if (clock.is_silent or not self.has_matched) and awaited_ms + self._wait_ms < now_ms():
                waiting.silent_since_ms, is_held_up = last_ms, True
        self._tell(is_held_up, last_ms)

    def _tell(self, is_held_up: bool, last_ms: int) -> None:
        if is_held_up and time.monotonic() > self._warned_s + _WARN_S:
            self._warned_s = time.monotonic()
            log.warning("%s", silence(self._feed.topic, time_of(last_ms)))
        elif not is_held_up and self._warned_s > -math.inf:
            self._warned_s = -math.inf
            log.info("Labels are coming to %s again, and learning goes on.", self._feed.topic)
