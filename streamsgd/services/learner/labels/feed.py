"""Fills a table from the topic of the labels, as far as the rows need."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from streamsgd.engine.log import Batch, Entry, entries_of, settled
from streamsgd.engine.settings import Settings
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.messages import Messages
from streamsgd.join.joiner import Joiner, now_ms
from streamsgd.join.reading import Labels, Reading
from streamsgd.join.state import JoinState
from streamsgd.join.table import BLOCK_OFFSETS, EVER, LabelTable
from streamsgd.kafka.closing import Closing
from streamsgd.kafka.errors import OffsetGap, Unavailable
from streamsgd.kafka.reader import Fetched, Reader
from streamsgd.store.model_store import ModelStore

_MESSAGES_AT_ONCE = 1 << 16
_POLL_S = 0.05
GRACE_MS = 1000  # for a label to get from its producer to the log


class LabelBatch(NamedTuple):
    partition: int
    messages: Messages
    labels: Labels
    next_offset: int
    latest_ms: int  # past which a stamp was in the future


class LabelFeed(Closing):
    def __init__(self, settings: Settings, store: ModelStore, decoder: Decoder) -> None:
        assert settings.labels
        self.topic, self._wait_ms = settings.labels, settings.wait_ms
        self.reading = Reading(settings, settings, self.topic == store.topics.input)
        self.joiner, self.bounds = Joiner(self.reading), store.cluster.bounds(self.topic)
        self.share = 1.0  # of the latest messages, that are labels
        self._cluster, self._decoder = store.cluster, decoder
        self._reader = Reader(store.topics.connection)
        self._slack_ms = self._wait_ms // 4  # for rows that are out of order
        self._decoders = ThreadPoolExecutor(1, "labels")
        self._ahead: deque[Future[list[LabelBatch]]] = deque()
        self.is_behind = False  # whether labels are there that rows wait for

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._reader.close()

    def look(self) -> None:
        before, self.bounds = self.bounds, self._cluster.bounds(self.topic)
        if before.keys() != self.bounds.keys():
            self.joiner.table = None

    def has_read(self, partition: int) -> bool:
        """To its end at the last look. One with an open transaction has not ended."""
        table = self.joiner.table
        return bool(table and table.logs[partition].next_offset >= self.bounds[partition].end)

    @property
    def has_read_all(self) -> bool:
        return all(map(self.has_read, self.bounds))

    def cover(self, row_ms: int, offsets: Mapping[int, int] = {}) -> LabelTable:
        """Begin a new table, unless this one goes back far enough for a row of that time.

        A new one is read from no later than these offsets.
        """
        if table := self.joiner.table:
            if row_ms - self._wait_ms >= table.floor_ms:
                return table
            self._slack_ms = min(2 * self._slack_ms + 1000, self.joiner.oldest_ms)
        self.joiner.table, floor_ms = None, self._floor_for(row_ms)
        self.look()
        firsts, starts = self._cluster.offsets_at(self.topic, floor_ms), {}
        for partition, bounds in self.bounds.items():
            first = min(firsts[partition], offsets.get(partition, EVER))
            starts[partition] = max(first - first % BLOCK_OFFSETS, bounds.start)
        table = self.joiner.table = LabelTable(self._wait_ms, starts, floor_ms)
        cut = [p for p, bounds in self.bounds.items() if 0 < bounds.start < bounds.stable_end]
        if cut and all(firsts[p] <= self.bounds[p].start for p in cut):
            times = (own.timestamps_ms.item(0) for p in cut if (own := self._first_of(p)))
            table.deleted_ms = min(times, default=table.deleted_ms)
        self._reader.assign(self.topic, starts)
        self._ahead.clear()
        return table

    def _floor_for(self, row_ms: int) -> int:
        return row_ms - self._wait_ms - self._slack_ms

    def _first_of(self, partition: int) -> Messages | None:
        bounds = self.bounds[partition]
        fetches = self._reader.read(self.topic, partition, bounds.start, bounds.stable_end)
        return next((fetched.messages for fetched in fetches if len(fetched.messages)), None)

    def read(self, row_ms: int, waits: bool) -> Iterator[LabelBatch]:
        """Add what has come of the partitions that a row of that time needs, and no earlier one."""
        table = self.joiner.table
        assert table
        table.needed_ms = self._floor_for(min(row_ms, table.latest_ms, now_ms()))
        # The clock closes a partition that has ended only a grace before the others' labels.
        deadline_ms = row_ms + self._wait_ms + GRACE_MS
        if not (wanted := [p for p, log in table.logs.items() if log.closed_ms <= deadline_ms]):
            return
        for partition in table.logs:
            self._reader.set_paused(self.topic, partition, partition not in wanted)
        waits &= not (self._ahead or all(map(self.has_read, wanted)))
        try:
            news = self._reader.poll(_POLL_S if waits else 0)
        except OffsetGap as gap:
            raise Unavailable(str(gap)) from None
        self._ahead += [self._decoders.submit(self._parts_of, fetched) for fetched in news]
        self.is_behind = bool(self._ahead)
        # On a backlog, the latest fetches are decoded while rows are learned.
        has_more = any(fetched.next_offset < fetched.end_offset for fetched in news)
        while len(self._ahead) > len(news) * has_more:
            for part in self._ahead.popleft().result():
                table.add(*part)
                count = len(part.messages)
                self.share += (len(part.labels.rows) - self.share * count) / (count + 1000)
                yield part

    def _parts_of(self, fetched: Fetched) -> list[LabelBatch]:
        whole, latest_ms, parts = fetched.messages, now_ms() + self.reading.options.skew_ms, []
        for start in range(0, max(len(whole), 1), _MESSAGES_AT_ONCE):
            end = start + _MESSAGES_AT_ONCE
            messages = whole[start:end]
            labels = self.reading.labels(self._decoder.decode(messages), messages, latest_ms)
            next_offset = whole.offsets.item(end) if end < len(whole) else fetched.next_offset
            parts.append(LabelBatch(fetched.partition, messages, labels, next_offset, latest_ms))
        return parts

    def joined(self, fetches: Iterator[Messages]) -> Iterator[Entry]:
        """Rows whose waits are over, with their labels as far as the topic has them now."""
        state = JoinState()
        state.decisions.declarations = {p: [(b.stable_end, EVER)] for p, b in self.bounds.items()}
        for entry in (entry for own in fetches for entry in entries_of(own, self._decoder)):
            while isinstance(entry, Batch) and entry.messages:
                batch, state.outcomes = settled(entry, self.joiner, state)
                if batch is None:
                    self.cover(row_ms := entry.messages.timestamps_ms.item(0))
                    list(self.read(row_ms, waits=True))
                    continue
                yield batch
                if batch.table.rows == entry.table.rows:
                    break
                entry = entry[batch.table.rows :]
