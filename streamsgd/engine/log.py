"""What a partition's log holds: batches of rows, and a replay's control records between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from streamsgd.compiled import Ints
from streamsgd.features.featurizer import Featurized
from streamsgd.features.profile import Profile
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.json.writing import message_of
from streamsgd.formats.messages import Messages
from streamsgd.formats.table import Table
from streamsgd.join.joiner import Joiner
from streamsgd.join.reading import Reading
from streamsgd.join.state import JoinState, Outcomes

_BATCH_BYTES = 12 << 20  # more would leave the cache; fewer would read each label more often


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


@dataclass(slots=True)
class Batch:
    table: Table
    next_offset: int
    messages: Messages | None = None  # None for rows that never were messages
    ahead: Featurized | None = None  # by what was known of the fields a while ago
    keys: Ints | None = None  # of rows that are yet to be joined

    def offsets(self) -> Ints:
        if self.messages is not None:
            return self.messages.offsets
        return np.arange(self.next_offset - self.table.rows, self.next_offset)

    def messages_at(self, rows: Ints) -> Messages:
        if self.messages is not None:
            return self.messages[rows]
        values = [message_of(self.table, row) for row in rows.tolist()]
        return replace(Messages.of(values), offsets=self.offsets()[rows])

    def __getitem__(self, rows: slice) -> Batch:
        messages = None if self.messages is None else self.messages[rows]
        keys = None if self.keys is None else self.keys[rows]
        return Batch(self.table[rows], self.offsets()[rows].item(-1) + 1, messages, keys=keys)


def keyed(batch: Batch, reading: Reading) -> Ints:
    """Its rows' keys, which are worked out only once."""
    if batch.keys is None:
        assert batch.messages is not None
        batch.keys = reading.keys_of_rows(batch.table, batch.messages)
    return batch.keys


def settled(batch: Batch, joiner: Joiner, state: JoinState) -> tuple[Batch | None, Outcomes]:
    """Its first rows with their labels, as far as they need not wait; and the outcomes then."""
    assert batch.messages is not None
    messages, outcomes = joiner.settle(batch.messages, keyed(batch, joiner.reading), state)
    if not messages.targets:
        return None, outcomes
    table = messages.targets.put_in(batch.table[: len(messages)])
    return Batch(table, messages.offsets.item(-1) + 1, messages), outcomes


@dataclass(frozen=True)
class Markers:
    """Offsets that hold no message, such as the end of a transaction."""

    next_offset: int


Entry = Control | Batch | Markers


def entries_of(messages: Messages, decoder: Decoder) -> Iterator[Entry]:
    controls = np.flatnonzero(messages.is_control)
    bytes_before = np.cumsum(messages.lengths)
    pieces = bytes_before.searchsorted(range(_BATCH_BYTES, bytes_before[-1:].sum(), _BATCH_BYTES))
    for start, end in pairwise(sorted({0, len(messages), *controls, *controls + 1, *pieces})):
        part = messages[start:end]
        yield _control(part) if part.is_control[0] else decoded(part, decoder)


def decoded(messages: Messages, decoder: Decoder) -> Batch:
    return Batch(decoder.decode(messages), messages.offsets.item(-1) + 1, messages)


def _control(message: Messages) -> Control | Batch:
    offset = message.offsets.item(0)
    try:
        return Control(_CONTROL.validate_json(message.value(0) or b""), offset)
    except ValidationError:
        fault = "the message has the control header but is no control record"
        return Batch(Table.empty(1).without({0: fault}), offset + 1, message)
