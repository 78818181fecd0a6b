"""A dataset as the epochs that a replay sends. `fit` learns the very same entries."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

import polars as pl
from pydantic import BaseModel, ConfigDict, Field

from streamsgd.engine.log import Epoch, EpochEnd, EpochStart
from streamsgd.features.profile import Profile, profile
from streamsgd.formats.debezium import unwrapped_frame
from streamsgd.sources import Source, read
from streamsgd.sources.cells import Cells
from streamsgd.sources.spellings import respelled, respellings
from streamsgd_producer.spool import Spool

MAX_PARTITIONS = 1000


class Schedule(BaseModel):
    """In which order the rows are sent, and how often."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    epochs: Annotated[int, Field(ge=1)] | None = None  # exactly so many; else until a verdict
    max_epochs: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    shuffle: Literal["once", "each-epoch", "never"] = "once"
    partitions: Annotated[int, Field(ge=1, le=MAX_PARTITIONS)] | None = None

    @property
    def is_live(self) -> bool:
        return self.shuffle == "never" and self.epochs == 1

    def is_done(self, epochs_sent: int, verdict: str, loss: str | None) -> bool:
        if self.epochs:
            return epochs_sent >= self.epochs
        return epochs_sent >= (self.max_epochs or most_epochs(loss)) or verdict != "learning"


def most_epochs(loss: str | None) -> int:
    return 200 if loss == "quantile" else 40


class Chunk(NamedTuple):
    next_row: int  # of the epoch, after this chunk
    frames: list[pl.DataFrame]  # one for each partition


class Dataset:
    def __init__(self, chunks: Iterable[pl.DataFrame], cells: Cells | None = None) -> None:
        self._spool, self._cells = Spool(chunks), cells
        self.rows = self._spool.rows
        has_text = pl.String() in self._spool.schema.dtypes()
        self._respellings = respellings(self._spool.in_order()) if has_text else {}

    @classmethod
    def of(cls, source: Source) -> Self:
        """The source's rows, with the notation of each column for the model to keep."""
        cells = Cells(source)
        return cls(read(source, cells), cells)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    @property
    def content_hash(self) -> str:
        return self._spool.content_hash

    @cached_property
    def columns(self) -> dict[str, Profile]:
        frames = (respelled(frame, self._respellings) for frame in self._spool.in_order())
        found = profile(unwrapped_frame(frame)[0] for frame in frames)
        for name, dtype in self._spool.schema.items():
            if self._cells and name in found:
                found[name].notation = self._cells.notation(name, dtype)
        return found

    def start_of(self, epoch: Epoch, schedule: Schedule) -> EpochStart:
        described = {"rows": self.rows, "columns": self.columns, "live": schedule.is_live}
        return EpochStart(**epoch.model_dump(), **described)

    def end_of(self, epoch: Epoch, partition: int) -> EpochEnd:
        rows = len(range(partition, self.rows, epoch.partitions))
        return EpochEnd(**epoch.model_dump(), rows=rows)

    def prepare_order(self, schedule: Schedule) -> None:
        """Do now the part of a shuffle that all epochs share."""
        if schedule.shuffle == "once":
            self._spool.shuffled([schedule.seed, 1])

    def chunks(self, epoch: Epoch, schedule: Schedule, first_row: int = 0) -> Iterator[Chunk]:
        """The epoch's rows from `first_row` on, dealt to the partitions in turn."""
        order = epoch.epoch if schedule.shuffle == "each-epoch" else 1
        is_shuffled = schedule.shuffle != "never"
        frames = (
            self._spool.shuffled([schedule.seed, order]) if is_shuffled else self._spool.in_order()
        )
        end, hands = 0, epoch.partitions
        for frame in frames:
            start, end = max(end, first_row), end + frame.height
            if start < end:
                rest = respelled(frame.tail(end - start), self._respellings)
                dealt = [rest.gather_every(hands, (p - start) % hands) for p in range(hands)]
                yield Chunk(end, [rest] if hands == 1 else dealt)
