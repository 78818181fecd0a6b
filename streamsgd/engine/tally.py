"""When a partition's latest messages came, and how many of them were rejected."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.features.columns import Columns
from streamsgd.features.featurizer import class_of
from streamsgd.features.plan import Plan
from streamsgd.formats.debezium import unwrapped
from streamsgd.formats.table import Table
from streamsgd.learning.state import State

RECENT_ROWS = 10_000
BLOCK_MESSAGES = 250
_KEPT_BLOCKS = RECENT_ROWS // BLOCK_MESSAGES + 1
# Rejections are counted by the target: the negative class, the positive one, a third value, and
# all else, which takes in every message of a model that has no classes.
THIRD_VALUE, NO_CLASS = 2, 3
Counts = tuple[int, ...]
_NONE: Counts = (0, 0, 0, 0)


class Tally(State):
    """Messages are numbered from 0, and blocks of them likewise. Few old ones are kept."""

    began_ms: dict[int, int] = {}  # by block, the timestamp of its first message
    last_ms: int = 0
    rejected: dict[int, Counts] = {}  # by block
    ever_rejected: Counts = _NONE

    def note_times(self, first: int, timestamps_ms: Ints) -> None:
        """Of the messages from number `first` on."""
        skipped = -first % BLOCK_MESSAGES
        times = enumerate(
            timestamps_ms[skipped::BLOCK_MESSAGES].tolist(), -(-first // BLOCK_MESSAGES)
        )
        if began := {block: time_ms for block, time_ms in times if time_ms > 0}:
            self.began_ms = _thinned(self.began_ms | began)
        self.last_ms = max(timestamps_ms.item(-1), 0)

    def note_rejections(self, numbers: Ints, targets: Sequence[int]) -> None:
        blocks = (numbers // BLOCK_MESSAGES).tolist()
        for (block, target), count in Counter(zip(blocks, targets, strict=True)).items():
            self.rejected[block] = _raised(self.rejected.get(block, _NONE), target, count)
            self.ever_rejected = _raised(self.ever_rejected, target, count)
        self.rejected = dict(list(self.rejected.items())[-_KEPT_BLOCKS:])

    def forget_rejections(self) -> None:
        """They say nothing of a new plan."""
        self.rejected, self.ever_rejected = {}, _NONE

    def rejected_shares(self, messages: int, latest: float) -> Floats:
        """By the target, among about so many of the latest of all these messages."""
        first = int(max(messages - latest, 0)) // BLOCK_MESSAGES
        counts = [_NONE, *(counts for block, counts in self.rejected.items() if block >= first)]
        shares: Floats = np.sum(counts, axis=0) / max(messages - first * BLOCK_MESSAGES, 1)
        return shares


def targets_of(table: Table, rows: Ints, columns: Columns, plan: Plan | None) -> list[int]:
    """What these rows are counted under, if they are rejected."""
    if not (labels := plan and plan.labels):
        return [NO_CLASS] * len(rows)
    table = unwrapped(table, columns)
    cells = [table.record(row).get(columns.target, "") for row in rows.tolist()]
    classes = {cell: class_of(str(cell), labels) for cell in set(cells)}
    found = (classes[cell] for cell in cells)
    return [int(c) if c in (0, 1) else THIRD_VALUE if c == c else NO_CLASS for c in found]


def _raised(counts: Counts, target: int, more: int) -> Counts:
    return tuple(count + more * (place == target) for place, count in enumerate(counts))


def _thinned(began_ms: dict[int, int]) -> dict[int, int]:
    """The latest blocks, and a few for each doubling of their age."""
    last = max(began_ms)
    return {
        b: ms
        for b, ms in began_ms.items()
        if not b or last - b < _KEPT_BLOCKS or last - b < 4 * (b & -b)
    }
