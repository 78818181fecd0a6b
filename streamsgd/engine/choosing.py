"""When a model's terms are chosen, and from which rows.

A stream's are chosen from its first messages, and again whenever those have doubled, until there
are enough. So a backlog and a trickle end with the same plan. A replay's are chosen once.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsgd.engine.log import Batch, Control, Entry, EpochStart
from streamsgd.engine.planning import Sample
from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError
from streamsgd.features.encoder import Encoder
from streamsgd.features.plan import Plan, decide
from streamsgd.formats.table import Table, joined
from streamsgd.learning.examples import Examples, Feature
from streamsgd.terms.sample import TermSample

_FIRST_MESSAGES, _MOST_MESSAGES = 250, 128_000
_FEWEST_EXAMPLES, _ENOUGH_EXAMPLES, _ENOUGH_OF_A_CLASS = 100, 30_000, 1000
_ENOUGH_CELLS, _ENOUGH_BYTES = 4_000_000, 64 << 20
_PATIENCE = 1.25
_ROWS_OF_A_FILE = 64_000
_MOST_CELLS, _FEW_PARTITIONS = 1500, 16
Span = tuple[int, int]  # of offsets
Read = Callable[[int, int], Iterable[Entry]]


class Log(NamedTuple):
    """What one partition has to be learned."""

    spans: Sequence[Span]
    read: Read

    @classmethod
    def at(cls, left_out: Iterable[Span], start: int, end: int, read: Read) -> "Log":
        """Of a log with these bounds, without what rollbacks have skipped."""
        spans = []
        for skipped, resumed in [*sorted(s for s in left_out if s[0] < s[1]), (end, end)]:
            spans.append((start, min(skipped, end)))
            start = max(start, resumed)
        return cls([(first, stop) for first, stop in spans if first < stop], read)

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def first(self, offsets: int) -> Iterator[Entry]:
        for start, end in self.spans:
            if offsets > 0:
                yield from self.read(start, min(start + offsets, end))
            offsets -= end - start


class Chooser:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tried = 0  # messages that were of no use
        self.awaits_replay = False  # whether the log begins with one, whose rows are yet to come

    def is_open(self, plan: Plan | None) -> bool:
        return bool(self._settings.terms) and not (plan and plan.terms and plan.is_final)

    def next_plan(self, plan: Plan | None, logs: Sequence[Log]) -> Plan | None:
        """The one that these logs call for, unless that is the present one."""
        if not plan and (record := _opening(logs)):
            tables = _first_of_a_replay(record, logs)
            self.awaits_replay = not tables
            return plan_for_dataset(record, tables, self._settings) if tables else None
        stale = plan if plan and plan.sampled and not plan.terms else None  # after a revision
        used = max(plan.sampled if plan and not stale else 0, self._tried)
        if not _have(logs, max(2 * used, _FIRST_MESSAGES)):
            return None
        size, base, examples, is_final = self._sample(logs, stale, plan)
        if not (base and examples and (is_final or len(examples) >= _FEWEST_EXAMPLES)):
            self._tried = sum(own.size for own in logs) if is_final else size
            return None
        chosen = _with_terms(base, examples, self._settings, len(logs))
        return chosen.model_copy(update={"sampled": size, "is_final": is_final})

    def _sample(
        self, logs: Sequence[Log], kept: Plan | None, present: Plan | None
    ) -> tuple[int, Plan | None, Examples | None, bool]:
        """The first that is enough, or else the largest: its size, plan and examples, and which."""
        size = _FIRST_MESSAGES
        while True:
            batches = _first_of_a_stream(logs, size)
            is_final = size >= _MOST_MESSAGES or _is_large(batches)
            is_last = is_final or not _have(logs, 2 * size)
            if is_last or size >= _ENOUGH_EXAMPLES:
                table = _joined([batch.table for batch in batches])
                plan = kept or self._guessed(table) or present
                examples = _examples(table, plan, self._settings) if plan else None
                is_final |= bool(plan and examples and _is_enough(examples, plan))
                if is_last or is_final:
                    return size, plan, examples, is_final
            size *= 2

    def _guessed(self, table: Table) -> Plan | None:
        """More rows also tell the columns' types better."""
        with suppress(StreamsgdError):  # which a partition raises, if it comes to the same
            if (sample := Sample(table, self._settings)).knows_loss:
                return sample.plan
        return None


def rows_to_sample(record: EpochStart, partition: int) -> int:
    rows = min(record.rows, _ROWS_OF_A_FILE, 2 * _ENOUGH_CELLS // max(len(record.columns), 1))
    return len(range(partition, rows, record.partitions))


def plan_for_dataset(record: EpochStart, tables: Sequence[Table], settings: Settings) -> Plan:
    """Given each partition's `rows_to_sample` in turn."""
    settings.check_against(record.columns)
    plan, _ = decide(record.columns, settings, settings.loss, whole=True)
    table = _joined(tables)
    chosen = _with_terms(plan, _examples(table, plan, settings), settings, record.partitions)
    return chosen.model_copy(update={"sampled": table.rows, "is_final": True})


def _opening(logs: Sequence[Log]) -> EpochStart | None:
    entry = next((entry for own in logs for entry in own.first(own.size)), None)
    record = entry.record if isinstance(entry, Control) else None
    return record if isinstance(record, EpochStart) else None


def _first_of_a_replay(record: EpochStart, logs: Sequence[Log]) -> list[Table]:
    """Nothing until it has all come."""
    tables = []
    for partition, own in enumerate(logs[: record.partitions]):
        lacking = rows_to_sample(record, partition)
        for entry in own.first(own.size):
            if isinstance(entry, Batch):
                tables.append(entry.table[:lacking])
                lacking -= tables[-1].rows
            if not lacking:
                break
        if lacking:
            return []
    return tables


def _have(logs: Sequence[Log], size: int) -> bool:
    """It waits a little for each partition's even share, which makes the sample the same always."""
    sizes = [own.size for own in logs]
    return min(sizes) * len(sizes) >= size or sum(sizes) >= _PATIENCE * size


def _first_of_a_stream(logs: Sequence[Log], size: int) -> list[Batch]:
    """At most so many offsets in all, shared out as evenly as the partitions allow."""
    sizes = np.array([own.size for own in logs])
    share = bisect_right(range(1, size + 1), size, key=lambda each: sizes.clip(max=each).sum())
    entries = (entry for own in logs for entry in own.first(share))
    return [entry for entry in entries if isinstance(entry, Batch)]


def _is_large(batches: Sequence[Batch]) -> bool:
    cells = sum(int((batch.table.ends - batch.table.starts).sum()) for batch in batches)
    size_bytes = sum(int(batch.messages.lengths.sum()) for batch in batches if batch.messages)
    return cells >= _ENOUGH_CELLS or size_bytes >= _ENOUGH_BYTES


def _is_enough(examples: Examples, plan: Plan) -> bool:
    rarer = min(examples.target.sum(), (1 - examples.target).sum()) if plan.labels else np.inf
    return len(examples) >= _ENOUGH_EXAMPLES and rarer >= _ENOUGH_OF_A_CLASS


def _joined(tables: Sequence[Table]) -> Table:
    ends = np.cumsum([0, *(table.rows for table in tables)]).tolist()
    return joined(
        [(np.arange(end - t.rows, end), t) for end, t in zip(ends[1:], tables, strict=True)],
        ends[-1],
    )


def _examples(table: Table, plan: Plan, settings: Settings) -> Examples:
    """With one code for each feature, though it came in several batches."""
    examples = Encoder(settings, plan, {}, plan.numbers).encode(table).examples
    firsts: dict[Feature, int] = {}
    codes = np.zeros(max(examples.features, default=0) + 1, np.int64)
    codes[[*examples.features]] = [firsts.setdefault(f, c) for c, f in examples.features.items()]
    return (
        replace(examples, codes=codes[examples.codes[: examples.bounds[-1]]])
        if firsts
        else examples
    )


def _with_terms(plan: Plan, examples: Examples, settings: Settings, partitions: int) -> Plan:
    from streamsgd.terms.choosing import choose  # with SciPy, which is slow to import

    assert settings.terms
    # Each partition keeps the square of them, and a server holds all partitions.
    most_cells = settings.max_terms or int(
        _MOST_CELLS * min(_FEW_PARTITIONS / partitions, 1) ** 0.5
    )
    classes = 0
    if plan.has_many_classes:
        ids, places = np.unique(examples.target, return_inverse=True)
        examples, classes = replace(examples, target=places.astype(float)), len(ids)
    given = TermSample(
        examples,
        plan.numbers,
        plan.loss,
        classes,
        plan.bags,
        plan.cycles,
        most_cells,
        settings.quantile or 0.5,
    )
    return plan.model_copy(update={"terms": choose(given, settings.terms)})
