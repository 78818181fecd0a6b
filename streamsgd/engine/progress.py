"""What a partition reports as it goes: its progress, and the messages that it rejects."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict

from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Change, Checkpoint, EpochSummary
from streamsgd.formats.messages import Messages

KEPT_BYTES = 500_000  # of a rejected message; more would not fit in a record
_COSTS_A_RECORD, _EPOCHS_A_RECORD = 15_000, 1500
_MOST_POINTS = 20_000  # that a reader keeps, whatever the stream's age


class Progress(BaseModel):
    """One commit's work. Within a generation, each begins where the last one ended."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    partition: int
    generation: int
    from_offset: int
    next_offset: int
    rows_learned: int
    costs: list[float]  # the points of the cost curve that were completed
    epochs: list[EpochSummary]

    def in_parts(self) -> Iterator[Progress]:
        """As records that each fit a message. All but the last cover no offsets."""
        rest = self
        while len(rest.costs) > _COSTS_A_RECORD or len(rest.epochs) > _EPOCHS_A_RECORD:
            first = {
                "costs": rest.costs[:_COSTS_A_RECORD],
                "epochs": rest.epochs[:_EPOCHS_A_RECORD],
            }
            others = {
                "costs": rest.costs[_COSTS_A_RECORD:],
                "epochs": rest.epochs[_EPOCHS_A_RECORD:],
            }
            yield rest.model_copy(update=first | {"next_offset": rest.from_offset})
            rest = rest.model_copy(update=others)
        yield rest


class Rejection(BaseModel):
    topic: str | None = None  # of a label; else it is the input
    partition: int
    offset: int
    reason: str
    value_base64: str
    value_bytes: int  # of the whole message, even where only its start is kept


@dataclass
class Output:
    """What is to be committed with the next checkpoint."""

    costs: list[Floats] = field(default_factory=list)
    epochs: list[EpochSummary] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    rejected: list[tuple[Messages, list[str]]] = field(default_factory=list)

    def withdraw(self, offsets: Sequence[int]) -> list[tuple[Messages, list[str]]]:
        """Take out the rejections of these messages, and return them."""
        withdrawn = []
        for place, (messages, reasons) in enumerate(self.rejected):
            goes = np.isin(messages.offsets, offsets)
            withdrawn.append((messages[goes], list(compress(reasons, goes))))
            self.rejected[place] = messages[~goes], list(compress(reasons, ~goes))
        return withdrawn

    def progress(self, state: Checkpoint, from_offset: int) -> Progress:
        return Progress.model_construct(
            partition=state.position.partition,
            generation=state.position.generation,
            from_offset=from_offset,
            next_offset=state.position.next_offset,
            rows_learned=state.position.rows_learned,
            costs=np.concatenate([[], *self.costs]).tolist(),
            epochs=self.epochs,
        )

    def rejections(self, partition: int) -> Iterator[bytes]:
        for messages, reasons in self.rejected:
            yield from rejections_of(messages, reasons, partition=partition)


def rejections_of(messages: Messages, reasons: list[str], **place: object) -> Iterator[bytes]:
    """Each Rejection as JSON, without the price of a model for it."""
    data = messages.data.data
    spans = messages.offsets.tolist(), messages.starts.tolist(), messages.lengths.tolist()
    for reason, offset, start, length in zip(reasons, *spans, strict=True):
        kept = base64.b64encode(data[start : start + min(length, KEPT_BYTES)]).decode()
        rest = {"offset": offset, "reason": reason, "value_base64": kept, "value_bytes": length}
        yield orjson.dumps(place | rest)


@dataclass
class Curves:
    """Progress records, gathered for drawing. A long cost curve is thinned by averaging."""

    costs: dict[int, list[float]] = field(default_factory=dict)  # by partition
    strides: dict[int, int] = field(default_factory=dict)  # points of the full curve in each
    epochs: dict[int, EpochSummary] = field(default_factory=dict)
    _generations: dict[int, int] = field(default_factory=dict)
    _spare: dict[int, list[float]] = field(default_factory=dict)

    def add(self, progress: Progress) -> None:
        partition = progress.partition
        generation, self._generations[partition] = (
            self._generations.get(partition),
            progress.generation,
        )
        if generation != progress.generation and not progress.from_offset:  # as under a new plan
            self.costs[partition], self.strides[partition], self._spare[partition] = [], 1, []
        self.epochs.update((summary.epoch, summary) for summary in progress.epochs)
        while len(self.epochs) > _MOST_POINTS:
            del self.epochs[next(iter(self.epochs))]
        curve, stride = self.costs.setdefault(partition, []), self.strides.setdefault(partition, 1)
        spare = self._spare.get(partition, []) + progress.costs
        whole = len(spare) // stride * stride
        curve.extend(np.reshape(spare[:whole], (-1, stride)).mean(axis=1).tolist())
        self._spare[partition] = spare[whole:]
        while len(curve) > _MOST_POINTS:
            curve[:] = np.reshape(curve[: len(curve) // 2 * 2], (-1, 2)).mean(axis=1).tolist()
            self.strides[partition] *= 2
