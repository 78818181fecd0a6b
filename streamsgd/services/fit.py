"""A replay's learning, in this process and with no broker."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import polars as pl

from streamsgd.ahead import ahead
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.engine.choosing import plan_for_dataset
from streamsgd.engine.log import Batch, Control, Epoch, EpochEnd, EpochStart
from streamsgd.engine.partition import Partition
from streamsgd.engine.partitions import advance, first_proposal
from streamsgd.engine.planning import unused
from streamsgd.engine.progress import Curves, Output
from streamsgd.engine.sampling import rows_to_sample
from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError
from streamsgd.features.plan import Plan, decide
from streamsgd.formats.decoder import Decoder
from streamsgd.formats.table import Table
from streamsgd.model.published import Published
from streamsgd_producer.dataset import Chunk, Dataset, Schedule

_KEPT_REASONS = 5


def check_learnable(dataset: Dataset, settings: Settings) -> None:
    """Raise now what a learner would raise on seeing the dataset record."""
    settings.check_against(dataset.columns)
    plan, _ = decide(dataset.columns, settings, settings.loss, whole=True)
    if all(role.kind == "ignored" for role in plan.roles.values()):
        raise StreamsgdError(f"There is no feature to learn from{unused(plan)}.")


class Fitting:
    """Iterating over it learns, and yields the model after each epoch."""

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        schedule: Schedule,
        table_of: Callable[[pl.DataFrame], Table] = Table.of,
    ) -> None:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dataset.prepare_order, schedule)  # what fails here fails again when due
            check_learnable(dataset, settings)
        self.curves = Curves()
        self.rejections: list[str] = []  # the first few reasons
        self._dataset, self._schedule, self._table_of = dataset, schedule, table_of
        plan = self._plan_with_terms(settings) if settings.terms else None
        self._partitions = [
            Partition(Checkpoint.new(settings, plan, partition=number), Decoder())
            for number in range(schedule.partitions or 1)
        ]

    def _epoch(self, number: int) -> Epoch:
        partitions = self._schedule.partitions or 1
        return Epoch(run_id="fit", content_hash="", epoch=number, partitions=partitions)

    def _plan_with_terms(self, settings: Settings) -> Plan:
        record = self._dataset.start_of(self._epoch(1), self._schedule)
        counts = [rows_to_sample(record, partition) for partition in range(record.partitions)]
        chunks = []
        for chunk in self._dataset.chunks(record, self._schedule):
            chunks.append(chunk.frames)
            if chunk.next_row >= sum(counts):
                break
        frames = map(pl.concat, zip(*chunks, strict=True))
        tables = [
            self._table_of(frame.head(n)) for frame, n in zip(frames, counts, strict=True) if n
        ]
        return plan_for_dataset(record, tables, settings)

    def __iter__(self) -> Iterator[Published]:
        dataset, partitions = self._dataset, range(len(self._partitions))
        for number in count(1):
            epoch = self._epoch(number)
            self._learn([dataset.start_of(epoch, self._schedule)] * len(partitions))
            for rows in ahead(map(self._batches, dataset.chunks(epoch, self._schedule))):
                self._learn(rows)
            self._learn([dataset.end_of(epoch, partition) for partition in partitions])
            model = Published(partition.state.clone() for partition in self._partitions)
            if not model.learner.rows:
                raise StreamsgdError(
                    f"No row can be learned: {[*self.rejections, 'all are skipped'][0]}."
                )
            yield model
            if self._schedule.is_done(number, model.verdict.name, model.plan.loss):
                return

    def _batches(self, chunk: Chunk) -> list[Batch]:
        dealt = zip(self._partitions, chunk.frames, strict=True)
        return [p.encoded_ahead(Batch(self._table_of(frame), next_offset=0)) for p, frame in dealt]

    def _learn(self, items: Sequence[Batch | EpochStart | EpochEnd]) -> None:
        for partition, item in zip(self._partitions, items, strict=True):
            offset = partition.state.position.next_offset
            if not isinstance(item, Batch):
                partition.unread.append(Control(item, offset))
            elif item.table.rows:
                partition.unread.append(replace(item, next_offset=offset + item.table.rows))
        advance(self._partitions, first_proposal(self._partitions))
        for partition in self._partitions:
            output, partition.output = partition.output, Output()
            self.curves.add(output.progress(partition.state, from_offset=0))
            reasons = (reason for _, reasons in output.rejected for reason in reasons)
            self.rejections = list(dict.fromkeys([*self.rejections, *reasons]))[:_KEPT_REASONS]
