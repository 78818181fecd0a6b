"""The choice of a model's terms, from what its input topic holds in all partitions."""

import math
import time
from collections.abc import Iterator
from functools import partial

from streamsgd.engine.choosing import Chooser, Log
from streamsgd.engine.log import Entry, entries_of
from streamsgd.engine.settings import Settings
from streamsgd.features.plan import Plan
from streamsgd.formats.decoder import Decoder
from streamsgd.store.model_store import ModelStore

_LOOK_S = 0.25  # between looks at how much the topic holds


class TopicChooser(Chooser):
    def __init__(self, settings: Settings, store: ModelStore, decoder: Decoder) -> None:
        super().__init__(settings)
        self._store, self._decoder = store, decoder
        self._looked_s = -math.inf

    def due_plan(self, at_once: bool) -> Plan | None:
        commands = self._store.commands
        if not self.is_open(commands.plan) or not (
            at_once or time.monotonic() > self._looked_s + _LOOK_S
        ):
            return None
        self._looked_s = time.monotonic()
        logs = [
            Log.at(commands.left_out(p), own.start, own.stable_end, partial(self._read, p))
            for p, own in sorted(self._store.input_bounds().items())
        ]
        return self.next_plan(commands.plan, logs)

    def _read(self, partition: int, start: int, end: int) -> Iterator[Entry]:
        for fetched in self._store.reader.read(self._store.topics.input, partition, start, end):
            yield from entries_of(fetched.messages, self._decoder)
