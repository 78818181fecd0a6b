"""What a partition's log holds: batches of rows, and a replay's control records between them."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from streamsgd.compiled import Ints
from streamsgd.features.encoder import Encoded
from streamsgd.features.profile import Profile
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.json.writing import messages_of
from streamsgd.formats.messages import Messages
from streamsgd.formats.table import Table, TooSparseError

_FEW_MESSAGES = 512


class Epoch(BaseModel):
    """Which epoch of which replay a control record belongs to."""

    model_config = ConfigDict(frozen=True)

    run_id: str
    content_hash: str
    epoch: int  # counted over all replays of the topic
    partitions: Annotated[int, Field(ge=1)]


class EpochStart(Epoch):
    """The dataset record. Every partition gets one before each epoch's rows."""

    kind: Literal["dataset"] = "dataset"
    rows: int
    columns: dict[str, Profile]
    live: bool = False  # one pass in file order, in which the world may change


class EpochEnd(Epoch):
    kind: Literal["epoch-end"] = "epoch-end"
    rows: int  # sent to this partition in this epoch


_CONTROL: TypeAdapter[EpochStart | EpochEnd] = TypeAdapter(
    Annotated[EpochStart | EpochEnd, Field(discriminator="kind")]
)


@dataclass(frozen=True)
class Control:
    record: EpochStart | EpochEnd
    offset: int

    @property
    def next_offset(self) -> int:
        return self.offset + 1


@dataclass(frozen=True)
class Batch:
    table: Table
    next_offset: int
    messages: Messages | None = None  # None for rows that never were messages
    encoded: Encoded | None = None  # if the partition has been asked for that already

    def offsets(self) -> Ints:
        if self.messages is not None:
            return self.messages.offsets
        return np.arange(self.next_offset - self.table.rows, self.next_offset)

    def timestamps_ms(self) -> Ints:
        if self.messages is not None:
            return self.messages.timestamps_ms
        return np.zeros(self.table.rows, np.int64)

    def messages_at(self, rows: Ints) -> Messages:
        if self.messages is not None:
            return self.messages[rows]
        return replace(messages_of(self.table.frame[rows]), offsets=self.offsets()[rows])

    def split(self, rows: int) -> tuple["Batch", "Batch"]:
        """The first so many rows, and the rest."""
        return self._part(0, rows), self._part(rows, self.table.rows)

    def _part(self, start: int, end: int) -> "Batch":
        table = self.table
        faults = {row - start: fault for row, fault in table.faults.items() if start <= row < end}
        skipped = [row - start for row in table.skipped if start <= row < end]
        part = Table(table.frame[start:end], end - start, faults, skipped)
        messages = None if self.messages is None else self.messages[start:end]
        return Batch(part, self.offsets().item(end - 1) + 1, messages)


@dataclass(frozen=True)
class Markers:
    """Offsets that hold no message, such as the end of a transaction."""

    next_offset: int


@dataclass(frozen=True)
class Undecoded:
    """Messages with so many different fields that they are decoded a few at a time, when due."""

    messages: Messages

    @property
    def next_offset(self) -> int:
        return self.messages.offsets.item(-1) + 1

    def begun(self, decoder: Decoder) -> list["Entry"]:
        rows = min(_FEW_MESSAGES, (len(self.messages) + 1) // 2)
        rest = [Undecoded(self.messages[rows:])] if rows < len(self.messages) else []
        return [_decoded_or_put_off(self.messages[:rows], decoder), *rest]


Entry = Control | Batch | Markers | Undecoded


def entries_of(messages: Messages, decoder: Decoder) -> list[Entry]:
    entries: list[Entry] = []
    start = 0
    for row in [*np.flatnonzero(messages.is_control).tolist(), len(messages)]:
        if start < row:
            entries.append(_decoded_or_put_off(messages[start:row], decoder))
        if row < len(messages):
            entries.append(_control(messages[row : row + 1]))
        start = row + 1
    return entries


def decoded(messages: Messages, decoder: Decoder) -> Batch:
    return Batch(decoder.decode(messages), messages.offsets.item(-1) + 1, messages)


def _decoded_or_put_off(messages: Messages, decoder: Decoder) -> Batch | Undecoded:
    try:
        return decoded(messages, decoder)
    except TooSparseError:
        return Undecoded(messages)


def _control(message: Messages) -> Control | Batch:
    offset = message.offsets.item(0)
    try:
        return Control(_CONTROL.validate_json(message.value(0) or b""), offset)
    except ValidationError:
        fault = "the message has the control header but is no control record"
        return Batch(Table(pl.DataFrame(), 1, {0: fault}), offset + 1, message)
