"""The choice of a model's terms, from what its input topic holds in all partitions."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from streamsgd.engine.choosing import Chooser
from streamsgd.engine.log import Entry, entries_of
from streamsgd.engine.sampling import Log
from streamsgd.engine.settings import Settings
from streamsgd.features.plan import Plan
from streamsgd.formats.decoder import Decoder
from streamsgd.join.joiner import now_ms
from streamsgd.kafka.cluster import Bounds
from streamsgd.services.learner.labels.feed import LabelFeed
from streamsgd.services.learner.owner import Owner
from streamsgd.store.model_store import ModelStore

log = logging.getLogger(__name__)

_LOOK_S = 0.25  # between looks at how much the topic holds
_STALLED_S = 10.0


class TopicChooser(Chooser):
    def __init__(
        self, settings: Settings, store: ModelStore, decoder: Decoder, owners: Mapping[int, Owner]
    ) -> None:
        super().__init__(settings)
        self._store, self._decoder, self._owners = store, decoder, owners
        self._looked_s = self._grown_s = -math.inf
        self._seen: object = None
        self._feed: LabelFeed | None = None  # for as long as a choice takes

    def due_plan(self, at_once: bool) -> Plan | None:
        commands, now_s = self._store.commands, time.monotonic()
        if not (self.is_open(commands.plan) and (at_once or now_s > self._looked_s + _LOOK_S)):
            return None
        self._looked_s, bounds = now_s, self._ready()
        if (seen := (bounds, commands.plan, commands.generation)) != self._seen:
            self._grown_s = now_s
        elif self.awaits_replay and now_s > self._grown_s + _STALLED_S:
            log.warning("The replay has stopped early. Terms are chosen from the rows that came.")
            self.is_patient = False
        else:
            return None
        try:
            plan = self.next_plan(commands.plan, [self._log(p, bounds[p]) for p in sorted(bounds)])
        finally:
            if self._feed:
                self._feed.close()
            self._feed = None
        self._seen = seen
        return plan

    def _ready(self) -> dict[int, Bounds]:
        """The bounds of the input, without the rows that may yet get a label."""
        bounds, owners = self._store.input_bounds(), self._owners.values()
        if not self._settings.labels:
            return bounds
        if not any(owner.join.outcomes.matches.counts for owner in owners):
            return {
                p: replace(own, stable_end=own.start, end=own.start) for p, own in bounds.items()
            }
        learned_ms = min(filter(None, (owner.join.outcomes.clock_ms for owner in owners)))
        until_ms = max(now_ms() - self._settings.wait_ms, learned_ms)
        ends = self._store.cluster.offsets_at(self._store.topics.input, until_ms)
        ends |= {o.number: max(ends[o.number], o.position.next_offset) for o in owners}
        return {p: replace(own, stable_end=ends[p], end=ends[p]) for p, own in bounds.items()}

    def _log(self, partition: int, bounds: Bounds) -> Log:
        owner, read = self._owners.get(partition), partial(self._read, partition)
        lost = bounds.start - owner.position.first_offset if owner else 0
        left_out = self._store.commands.left_out(partition)
        return Log.at(left_out, bounds.start, bounds.stable_end, read, lost)

    def _read(self, partition: int, start: int, end: int) -> Iterator[Entry]:
        fetches = self._store.reader.read(self._store.topics.input, partition, start, end)
        if self._settings.labels:
            self._feed = self._feed or LabelFeed(self._settings, self._store, self._decoder)
            return self._feed.joined(fetched.messages for fetched in fetches)
        return (e for fetched in fetches for e in entries_of(fetched.messages, self._decoder))
