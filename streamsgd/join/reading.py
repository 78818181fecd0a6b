"""What messages are to a join: rows with their keys, or labels with their keys and values."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints
from streamsgd.errors import quoted
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.messages import Messages
from streamsgd.formats.table import NOWHERE, Table
from streamsgd.formats.text import label_of, numbers_in
from streamsgd.join.keys import NO_KEY, hashes_in, hashes_of, keys_of
from streamsgd.join.options import JoinOptions

MOST_WORDS = 10_000  # that labels may have among them
WORD = 1e200  # a label that is word number n has the value (n + 1) times this
_LARGEST = 1e150  # far beyond what is learned
NO_ROW = 1  # in place of a key


@dataclass(frozen=True)
class Labels:
    """The usable ones among some messages."""

    rows: Ints
    keys: Ints
    values: Floats
    faults: dict[int, str]  # why others are not, by the row


class JoinSettings(Protocol):
    @property
    def target(self) -> str: ...
    @property
    def updates(self) -> Literal["learn", "skip"] | None: ...


class Reading:
    """Any thread may ask for the keys of rows."""

    def __init__(self, options: JoinOptions, columns: JoinSettings, shares_topic: bool) -> None:
        self.options, self.target, self._columns = options, columns.target, columns
        self._shares_topic = shares_topic
        self.words: list[str] = []
        self._values: dict[str, float] = {}
        self.default, self._event = (
            np.nan if text is None else self._values_of([text]).item()
            for text in (options.default_label, options.event_label)
        )

    @property
    def keyless(self) -> str:
        key = self.options.key
        return f"the message lacks the key {quoted(key)}" if key else "the message has no Kafka key"

    def keys_of_rows(self, table: Table, messages: Messages) -> Ints:
        """NO_ROW for a message that can't be read, holds nothing to learn, or is a label."""
        inner = unwrapped(table, None)
        keys = keys_of(inner, messages, self.options.key)
        keys[[*inner.faults, *inner.skipped]] = NO_ROW
        if inner is not table and self._columns.updates != "learn":
            # A database's row is joined as it was written. An update may give its outcome away.
            keys[hashes_in(table, "op") == hashes_of(["u"])] = NO_ROW
        if self._shares_topic:
            keys[self._are_labels(inner)] = NO_ROW
        return keys

    def labels(self, table: Table, messages: Messages, latest_ms: int) -> Labels:
        """None may be stamped after `latest_ms`."""
        inner, times = unwrapped(table, None), messages.timestamps_ms
        is_label = self._are_labels(inner) & ~messages.is_control
        is_label[[*inner.faults, *inner.skipped]] = False
        keys, values = keys_of(inner, messages, self.options.key), self._targets(inner)
        if self._event == self._event:
            values[np.isnan(values)] = self._event
        elif inner is not table:  # a database's row is written before its target is known
            is_label &= ~np.isnan(values)
        faults = {} if self._shares_topic else dict(inner.faults)
        for is_wrong, reason in (
            (keys == NO_KEY, self.keyless),
            (np.isnan(values), f"the label has no value in {quoted(self.target)}"),
            (np.isinf(values), f"the labels have over {MOST_WORDS:,} different words"),
            (times <= 0, "the message has no timestamp"),
            (times > latest_ms, "the message is stamped in the future"),
        ):
            if len(rows := np.flatnonzero(is_label & is_wrong)):
                faults |= dict.fromkeys(rows.tolist(), reason)
                is_label[rows] = False
        rows = np.flatnonzero(is_label)
        return Labels(rows, keys[rows], values[rows], dict(sorted(faults.items())))

    def _are_labels(self, table: Table) -> Flags:
        if self.options.label_if:
            field, _, value = self.options.label_if.partition("=")
            return np.asarray(hashes_in(table, field) == hashes_of([value]))
        if not self._shares_topic:
            return np.ones(table.rows, bool)
        has_target: Flags = table.places(self.target) != NOWHERE
        if self.options.event_label is None:
            return has_target
        features = np.array([name not in (None, self.options.key) for name in table.names], int)
        is_bare: Flags = table.marks(features, np.zeros(len(table.text_fields), int)) == 0
        return has_target | is_bare

    def _targets(self, table: Table) -> Floats:
        places, values = table.places(self.target), np.full(table.rows, np.nan)
        rows = np.flatnonzero(places != NOWHERE)
        codes = table.fields[places[rows]]
        values[rows] = table.values[places[rows]].clip(-_LARGEST, _LARGEST)
        if (codes < 0).any():
            texts, of_rows = np.unique(~codes[codes < 0].astype(np.int64), return_inverse=True)
            values[rows[codes < 0]] = self._values_of(table.texts.take(texts))[of_rows]
        return values

    def _values_of(self, texts: list[str]) -> Floats:
        """True and false stay words, since that is how their classes are shown."""
        return np.array(
            [
                self._word(label_of(text))
                if number is None or text.strip().lower() in ("true", "false")
                else min(max(number, -_LARGEST), _LARGEST)
                for text, number in zip(texts, numbers_in(texts), strict=True)
            ]
        )

    def _word(self, text: str) -> float:
        if text not in self._values and len(self.words) < MOST_WORDS:
            self.words.append(text)
            self._values[text] = len(self.words) * WORD
        return self._values.get(text, np.inf)
