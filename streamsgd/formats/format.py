"""What a format of messages provides, and how its two readers make one table."""

from typing import Protocol

import numpy as np

from streamsgd.compiled import Ints
from streamsgd.formats.messages import Messages
from streamsgd.formats.records import TableBuilder, UnreadableError
from streamsgd.formats.table import Fields, Table, joined

MAX_MESSAGE_BYTES = 1 << 20


class Format(Protocol):
    def fields(self, body: bytes) -> Fields | None:
        """What one message means, as a library reads it. None if it holds no example."""

    def read(self, bodies: Messages) -> tuple[Table, Ints]:
        """The same for many, by a compiled loop; and the rows that it leaves to `fields`."""


def decoded(format: Format, bodies: Messages) -> Table:
    table, left = format.read(bodies)
    is_long = bodies.lengths > MAX_MESSAGE_BYTES
    left = np.union1d(left, np.flatnonzero(is_long)) if is_long.any() else left
    if not len(left):
        return table
    singles, faults, skipped = TableBuilder(), {}, []
    for number, row in enumerate(left.tolist()):
        fields = None
        try:
            if is_long[row]:
                raise UnreadableError(f"the message has more than {MAX_MESSAGE_BYTES:,} bytes")
            if (fields := format.fields(bodies.value(row) or b"")) is None:
                skipped.append(number)
        except UnreadableError as error:
            faults[number] = str(error)
        singles.add(fields or {})
    parts = [(np.arange(len(bodies)), table), (left, singles.table().without(faults, skipped))]
    return joined(parts, len(bodies))
