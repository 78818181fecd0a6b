"""Many messages in one buffer, so that none needs a Python object of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from streamsgd.compiled import Bytes, Flags, Ints
from streamsgd.formats.binary import TOMBSTONE, packed
from streamsgd.formats.targets import Targets

__all__ = ["CONTROL_HEADER", "TOMBSTONE", "Keys", "Messages"]

CONTROL_HEADER = "streamsgd-control"


@dataclass(frozen=True)
class Keys:
    """Laid out as the values of `Messages` are, in the same buffer or in another."""

    data: Bytes
    starts: Ints
    lengths: Ints

    def __getitem__(self, rows: slice | Ints | Flags) -> Keys:
        return Keys(self.data, self.starts[rows], self.lengths[rows])


@dataclass(frozen=True)
class Messages:
    """Message `i` has the value `data[starts[i] : starts[i] + lengths[i]]`."""

    data: Bytes
    starts: Ints
    lengths: Ints  # TOMBSTONE for a null value
    offsets: Ints
    timestamps_ms: Ints
    is_control: Flags  # whether it has the CONTROL_HEADER
    keys: Keys | None = None  # left out where no message has one, so that they cost nothing
    targets: Targets | None = None  # once they are joined to their labels

    @classmethod
    def of(
        cls,
        values: Sequence[bytes | None],
        first_offset: int = 0,
        keys: Sequence[bytes | None] | None = None,
    ) -> Self:
        messages = cls._numbered(*packed(values), first_offset)
        return replace(messages, keys=Keys(*packed(keys))) if keys else messages

    @classmethod
    def of_lines(cls, text: bytes | memoryview, first_offset: int = 0) -> Self:
        """One message for each line that ends in a newline."""
        data = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.concatenate(([0], ends + 1))[:-1]
        return cls._numbered(data, starts, ends - starts, first_offset)

    @classmethod
    def _numbered(cls, data: Bytes, starts: Ints, lengths: Ints, first_offset: int) -> Self:
        count = len(starts)
        offsets = np.arange(first_offset, first_offset + count)
        return cls(data, starts, lengths, offsets, np.zeros(count, np.int64), np.zeros(count, bool))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | Ints | Flags) -> Self:
        own: tuple[Any, ...] = (
            self.starts,
            self.lengths,
            self.offsets,
            self.timestamps_ms,
            self.is_control,
        )
        starts, lengths, offsets, times, is_control = (column[rows] for column in own)
        keys, targets = self.keys and self.keys[rows], self.targets and self.targets[rows]
        return type(self)(self.data, starts, lengths, offsets, times, is_control, keys, targets)

    def only(self, rows: Ints) -> Self:
        """These rows, which are in order. Usually they are all, and nothing is copied."""
        return self if len(rows) == len(self) else self[rows]

    def value(self, row: int) -> bytes | None:
        return _bytes_at(self, row)

    def key(self, row: int) -> bytes | None:
        return _bytes_at(self.keys, row) if self.keys else None


def _bytes_at(spans: Messages | Keys, row: int) -> bytes | None:
    start, length = spans.starts.item(row), spans.lengths.item(row)
    return None if length == TOMBSTONE else spans.data[start : start + length].tobytes()
