"""Fills a table from the topic of the labels, as far as the rows need."""

from collections.abc import Iterator, Mapping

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
from streamsgd.kafka.reader import Reader
from streamsgd.store.model_store import ModelStore

_MESSAGES_AT_ONCE = 1 << 16
_POLL_S = 0.05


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

    def close(self) -> None:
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
        self.joiner.table, floor_ms = None, self.floor_for(row_ms)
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
        return table

    def floor_for(self, row_ms: int) -> int:
        return row_ms - self._wait_ms - self._slack_ms

    def _first_of(self, partition: int) -> Messages | None:
        bounds = self.bounds[partition]
        fetches = self._reader.read(self.topic, partition, bounds.start, bounds.stable_end)
        return next((fetched.messages for fetched in fetches if len(fetched.messages)), None)

    def read(self, row_ms: int, waits: bool) -> Iterator[tuple[int, Messages, Labels, int]]:
        """Add what has come of the partitions that have not closed past that row's wait.

        Yields each part with its partition, and the offset after it.
        """
        table, deadline_ms = self.joiner.table, row_ms + self._wait_ms
        assert table
        wanted = [p for p, log in table.logs.items() if log.closed_ms <= deadline_ms]
        if not wanted:
            return
        for partition in table.logs:
            self._reader.set_paused(self.topic, partition, partition not in wanted)
        try:
            news = self._reader.poll(
                _POLL_S if waits and not all(map(self.has_read, wanted)) else 0
            )
        except OffsetGap as gap:
            raise Unavailable(str(gap)) from None
        latest_ms = now_ms() + self.reading.options.skew_ms
        for fetched in news:
            count = len(fetched.messages)
            for start in range(0, max(count, 1), _MESSAGES_AT_ONCE):
                end = start + _MESSAGES_AT_ONCE
                messages = fetched.messages[start:end]
                next_offset = (
                    fetched.messages.offsets.item(end) if end < count else fetched.next_offset
                )
                labels = self.reading.labels(self._decoder.decode(messages), messages, latest_ms)
                table.add(fetched.partition, messages, labels, next_offset, latest_ms)
                self.share += (len(labels.rows) - self.share * len(messages)) / (
                    len(messages) + 1000
                )
                yield fetched.partition, messages, labels, next_offset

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
