"""The engine without Kafka: tables fitted as files, and messages learned as a live stream."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.choosing import Chooser
from streamsgd.engine.log import Epoch, entries_of
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.sampling import Log
from streamsgd.engine.settings import Settings
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.json.writing import messages_of
from streamsgd.formats.messages import Messages
from streamsgd.model.published import Published
from streamsgd.model.report import Report, report_of
from streamsgd.services.fit import Fitting
from streamsgd_producer.dataset import Dataset, Schedule


def checked_report(model: Published) -> Report:
    """The report, which must always be JSON that holds only finite numbers."""
    report = report_of(model)
    json.dumps(report.model_dump(), allow_nan=False)
    assert Report.model_validate_json(report.model_dump_json()) == report
    return report


def fitting(frame: pl.DataFrame, target: str = "y", **options) -> tuple[Published, Fitting]:
    schedule = Schedule(**{n: options.pop(n) for n in Schedule.model_fields if n in options})
    with Dataset([frame]) as dataset:
        run = Fitting(dataset, Settings(target=target, **options), schedule)
        *_, model = run
    return model, run


def fit(frame: pl.DataFrame, target: str = "y", **options) -> Report:
    return checked_report(fitting(frame, target, **options)[0])


def live(rows, target: str = "y", **options) -> Report:
    return Topic(target, **options).send(rows).report()


def as_messages(rows: Messages | pl.DataFrame | Iterable[dict | bytes | None]) -> Messages:
    if isinstance(rows, pl.DataFrame):
        return messages_of(rows)
    if isinstance(rows, Messages):
        return rows
    return Messages.of([json.dumps(r).encode() if isinstance(r, dict) else r for r in rows])


class Topic:
    """The partitions of one model. Its clock ticks a millisecond for each message."""

    def __init__(self, target: str = "y", partitions: int = 1, **options) -> None:
        settings = Settings(target=target, **options)
        self.partitions = [
            Partition(Checkpoint.new(settings, partition=p), Decoder()) for p in range(partitions)
        ]
        self._chooser = Chooser(settings)
        self._ends = [0] * partitions
        self._logs: list[list[Messages]] = [[] for _ in range(partitions)]
        self._starts = [0] * partitions
        self._now_ms = self._epochs = 0

    def send(self, rows, keys=None) -> Topic:
        """`keys` has each row's partition; without it they are dealt in turn."""
        messages = as_messages(rows)
        places = np.arange(len(messages))
        messages = replace(messages, timestamps_ms=self._now_ms + 1 + places)
        self._now_ms += len(messages)
        keys = places % len(self.partitions) if keys is None else np.broadcast_to(keys, len(places))
        for number, partition in enumerate(self.partitions):
            own = messages[keys == number]
            own = replace(own, offsets=self._ends[number] + np.arange(len(own)))
            self._ends[number] += len(own)
            self._logs[number].append(own)
            partition.unread.extend(entries_of(own, Decoder()))
        while plan := self._revision() or self._chosen() or self._advance():
            for number, partition in enumerate(self.partitions):
                partition.replan(plan, self._starts[number])
                start = partition.state.position.next_offset
                partition.unread.extend(self._read(number, start, self._ends[number]))
        return self

    def _advance(self):
        """Returns any new plan that is then called for."""
        if not self._chooser.awaits_replay:
            advance(self.partitions, first_proposal(self.partitions))
        return self._revision()

    def _revision(self):
        return next(filter(None, (p.revision for p in self.partitions)), None)

    def _chosen(self):
        plan = self.partitions[0].state.features.plan
        logs = [
            Log.at((), start, end, partial(self._read, p), start - own.state.position.first_offset)
            for p, (own, start, end) in enumerate(
                zip(self.partitions, self._starts, self._ends, strict=True)
            )
        ]
        return self._chooser.next_plan(plan, logs) if self._chooser.is_open(plan) else None

    def _read(self, number, start, end):
        for sent in self._logs[number]:
            yield from entries_of(sent[(sent.offsets >= start) & (sent.offsets < end)], Decoder())

    def expire(self) -> Topic:
        """Retention takes all that has been sent."""
        self._starts = self._ends.copy()
        return self

    def replay(self, frame: pl.DataFrame, epochs: int = 1) -> Topic:
        for _ in range(epochs):
            self._epochs += 1
            for partition, messages in replayed(frame, self._epochs, len(self.partitions)):
                self.send(messages, partition)
        return self

    def restart(self) -> None:
        """Keep nothing but the stored checkpoints."""
        self.partitions = [Partition(Checkpoint.from_bytes(b), Decoder()) for b in self.stored()]

    def stored(self) -> list[bytes]:
        return [partition.state.to_bytes() for partition in self.partitions]

    def report(self) -> Report:
        return checked_report(Published(partition.state for partition in self.partitions))

    def reasons(self) -> list[str]:
        return [r for p in self.partitions for _, reasons in p.output.rejected for r in reasons]


def replayed(frame: pl.DataFrame, number: int, partitions: int = 1) -> list[tuple[int, Messages]]:
    """One epoch's messages, control records included, for each partition."""
    with Dataset([frame]) as dataset:
        epoch = Epoch(
            run_id="run", content_hash=dataset.content_hash, epoch=number, partitions=partitions
        )
        chunks = list(dataset.chunks(epoch, Schedule()))
        logs = []
        for partition in range(partitions):
            start, end = dataset.start_of(epoch, Schedule()), dataset.end_of(epoch, partition)
            rows = messages_of(pl.concat(chunk.frames[partition] for chunk in chunks))
            values = [rows.value(row) for row in range(len(rows))]
            log = Messages.of(
                [start.model_dump_json().encode(), *values, end.model_dump_json().encode()]
            )
            log.is_control[[0, -1]] = True
            logs.append((partition, log))
    return logs


def line(rows: int, slope: float = 2.0, noise: float = 1.0, seed: int = 0) -> pl.DataFrame:
    """`y = slope * x + 1`, with normal noise."""
    x, errors = np.random.default_rng(seed).normal(size=(2, rows))
    return pl.DataFrame({"x": x, "y": slope * x + 1 + noise * errors})


def generated(loss: str, rows: int, width: int = 4, seed: int = 0) -> pl.DataFrame:
    """Numbers in unlike units, a category `zone`, and a target `y` that suits the loss."""
    random = np.random.default_rng(seed)
    x, zone = random.normal(size=(rows, width)), random.integers(4, size=rows)
    score = x @ np.linspace(-1, 1.3, width) / np.sqrt(width) + zone / 3
    y = {
        "squared": 50 + 5 * score + random.normal(size=rows),
        "logistic": (random.logistic(size=rows) < 2 * score - 1).astype(float),
        "poisson": random.poisson(np.exp(score)).astype(float),
    }.get(loss, 50 + 5 * score + random.standard_t(3, size=rows))
    numbers = {f"x{j}": (x[:, j] + j) * 10.0 ** (j % 4 - 1) for j in range(width)}
    return pl.DataFrame(numbers | {"zone": np.array(list("nesw"))[zone], "y": y})
