"""What is made sure of before a model learns its first joined row."""

from collections.abc import Iterator

import numpy as np

from streamsgd.compiled import Ints
from streamsgd.engine.log import Batch, entries_of, keyed
from streamsgd.errors import StreamsgdError, quoted, suggestion
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.text import spellings_of
from streamsgd.join.keys import NO_KEY
from streamsgd.join.options import spelled_duration
from streamsgd.join.reading import NO_ROW, Reading
from streamsgd.join.table import EVER
from streamsgd.kafka.cluster import Cluster
from streamsgd.store.model_store import ModelStore

_SAMPLED_LABELS, _ENOUGH_LABELS = 2000, 100
_MOST_MESSAGES = 200_000  # of a partition, that are searched for labels


def check_retention(cluster: Cluster, topic: str, wait_ms: int) -> None:
    kept_ms = int(cluster.setting(topic, "retention.ms") or -1)
    if 0 <= kept_ms <= wait_ms and "delete" in (cluster.setting(topic, "cleanup.policy") or ""):
        raise StreamsgdError(
            f"--wait is {spelled_duration(wait_ms)}, and {topic} keeps its messages for only "
            f"{spelled_duration(kept_ms)}, so they would be gone before they are learned. Raise "
            "its retention.ms, or shorten the wait."
        )


class KeyCheck:
    """Without it, a wrong key would give every row the default label."""

    def __init__(self, store: ModelStore, decoder: Decoder, reading: Reading, topic: str) -> None:
        self._store, self._decoder, self._reading = store, decoder, reading
        self._rows, self._labels = store.topics.input, topic

    def finds_a_match(self, is_all_there: bool) -> bool:
        """Raises once enough labels have come that none can be expected to."""
        options, enough = self._reading.options, 1 if is_all_there else _ENOUGH_LABELS
        if not (first := self._first_row()):
            return False
        first_ms, row_key = first
        # The earliest labels may be for rows from before the topic's start.
        samples = [
            self._sample(ms, enough)
            for ms in (first_ms - options.wait_ms, first_ms + options.wait_ms)
        ]
        if not (parts := [part for sample in samples for part in sample]):
            return False
        keys, times = (np.concatenate([part[k] for part in parts]) for k in (0, 1))
        until_ms = int(np.quantile(times, 0.9)) + options.wait_ms
        for partition in self._store.input_bounds():
            for batch in self._batches(self._rows, partition):
                assert batch.messages
                if np.isin(keyed(batch, self._reading), keys).any():
                    return True
                if batch.messages.timestamps_ms.min() > until_ms:
                    break
        if (len(keys) if is_all_there else (times >= first_ms).sum()) < enough:
            return False
        by = f"--key {options.key}" if options.key else "the messages' keys"
        raise StreamsgdError(
            f"None of {len(np.unique(keys)):,} keys in {self._labels} is that of a row in "
            f"{self._rows}, going by {by}. A row has {quoted(row_key)}, and a label "
            f"{quoted(parts[0][2])}. Give the field that both share with --key."
        )

    def _first_row(self) -> tuple[int, str] | None:
        """About its time, and its key."""
        found = []
        for partition in self._store.input_bounds():
            for batch in self._batches(self._rows, partition):
                rows = np.flatnonzero(~np.isin(keyed(batch, self._reading), (NO_KEY, NO_ROW)))[:15]
                if batch.messages and len(rows):
                    time_ms = int(np.median(batch.messages.timestamps_ms[rows]))
                    found.append((time_ms, self._key_at(batch, rows.item(0))))
                    break
        return min(found, default=None)

    def _sample(self, since_ms: int, enough: int) -> list[tuple[Ints, Ints, str]]:
        """Keys and times of some labels, with one of those keys. Raises if all are unusable."""
        parts, reasons, names = [], list[str](), set[str]()
        starts = self._store.cluster.offsets_at(self._labels, since_ms)
        for partition, start in starts.items():
            for batch in self._batches(self._labels, partition, start, _MOST_MESSAGES):
                assert batch.messages
                labels = self._reading.labels(batch.table, batch.messages, EVER)
                reasons += labels.faults.values()
                names.update(filter(None, unwrapped(batch.table, None).names))
                if len(rows := labels.rows[: _SAMPLED_LABELS // len(starts) + 1]):
                    times = batch.messages.timestamps_ms[rows]
                    parts.append(
                        (labels.keys[: len(rows)], times, self._key_at(batch, rows.item(0)))
                    )
                    break
        if not parts and len(reasons) >= enough:
            wanted = (
                self._reading.options.key
                if reasons[0] == self._reading.keyless
                else self._reading.target
            )
            hint = suggestion(wanted, sorted(names)) if wanted and names else ""
            if wanted == self._reading.target:
                hint += " If the message itself is the label, as a click is, give --event-label."
            raise StreamsgdError(
                f"No label in {self._labels} can be used: {reasons[0]}. {hint}".strip()
            )
        return parts

    def _batches(
        self, topic: str, partition: int, start: int = 0, most: int = EVER
    ) -> Iterator[Batch]:
        bounds = self._store.cluster.bounds(topic, [partition])[partition]
        start = max(start, bounds.start)
        for fetched in self._store.reader.read(
            topic, partition, start, min(bounds.stable_end, start + most)
        ):
            for first in range(0, len(fetched.messages), 4 * _SAMPLED_LABELS):
                entries = entries_of(
                    fetched.messages[first : first + 4 * _SAMPLED_LABELS], self._decoder
                )
                yield from (entry for entry in entries if isinstance(entry, Batch))

    def _key_at(self, batch: Batch, row: int) -> str:
        if not (field := self._reading.options.key):
            key = batch.messages.key(row) if batch.messages else None
            return (key or b"").decode(errors="replace")
        cell = unwrapped(batch.table, None).record(row)[field]
        return cell if isinstance(cell, str) else spellings_of([cell])[0]
