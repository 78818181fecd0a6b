"""When a model's terms are chosen, and from which rows.

A stream's are chosen from its first messages, and again whenever those have doubled, until there
are enough. So a backlog and a trickle end with the same plan. A replay's are chosen once.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Flags, Floats, Ints
from streamsgd.engine.log import EpochStart
from streamsgd.engine.planning import Sample
from streamsgd.engine.sampling import Log, have, head_of, head_of_replay, opening
from streamsgd.engine.settings import Settings
from streamsgd.errors import StreamsgdError, UsageError
from streamsgd.features.encoder import Encoder
from streamsgd.features.plan import Plan, decide
from streamsgd.formats.table import Table, stacked
from streamsgd.learning.examples import Examples, Feature
from streamsgd.learning.terms import Terms
from streamsgd.terms.sample import TermSample

log = logging.getLogger("streamsgd")

_FIRST_MESSAGES, MOST_MESSAGES = 250, 128_000
_FEWEST_EXAMPLES, _ENOUGH_EXAMPLES, _ENOUGH_OF_A_CLASS = 100, 30_000, 1000
_MOST_LOST = 1 / 4  # of what a log still holds; a new choice begins without what it has lost
_MOST_COEFFICIENTS, _FEW_PARTITIONS = 1500, 16


class _Stage(NamedTuple):
    size: int  # in offsets
    ends: dict[int, int]
    plan: Plan | None  # without terms
    examples: Examples | None
    starts: list[int]  # each partition's first example
    is_largest: bool


class Chooser:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tried = 0  # the size of a sample with too few examples
        self._starts: dict[int, int] = {}  # past even the largest such sample
        self.awaits_replay = False  # whether the log begins with one, whose rows are yet to come
        self.is_patient = True  # or else that replay is taken for a stream

    def is_open(self, plan: Plan | None) -> bool:
        return bool(self._settings.terms) and not (plan and plan.is_final)

    def next_plan(self, plan: Plan | None, logs: Sequence[Log]) -> Plan | None:
        """The one that these logs call for, unless that is the present one."""
        self.awaits_replay = False
        if not plan and self.is_patient and (record := opening(logs)):
            tables = head_of_replay(record, logs)
            self.awaits_replay = not tables
            return plan_for_dataset(record, tables, self._settings) if tables else None
        if plan and plan.terms and any(own.lost > _MOST_LOST * own.size for own in logs):
            return None
        while stage := self._stage(plan, logs):
            if stage.plan and stage.examples and len(stage.examples) >= _FEWEST_EXAMPLES:
                chosen, is_enough = self._chosen(plan, stage)
                is_final = is_enough or stage.is_largest
                return chosen.model_copy(update={"sampled": stage.size, "is_final": is_final})
            self._tried = 0 if stage.is_largest else stage.size
            self._starts |= stage.ends if stage.is_largest else {}
            if not stage.ends:
                break
        return None

    def _stage(self, present: Plan | None, logs: Sequence[Log]) -> _Stage | None:
        """The first sample that may be enough, or else the largest; if that is not the last one."""
        logs = [own.since(self._starts.get(p, 0)) for p, own in enumerate(logs)]
        size = max(2 * present.sampled if present else 0, 2 * self._tried, _FIRST_MESSAGES)
        while have(logs, size):
            head = head_of(logs, size)
            is_largest = size >= MOST_MESSAGES or head.is_all
            is_last = is_largest or not have(logs, 2 * size)
            if is_last or size >= _ENOUGH_EXAMPLES:
                table = stacked(head.tables)
                plan = self._guessed(table, present)
                examples, rows = _examples(table, plan, self._settings) if plan else (None, ())
                if is_last or (plan and examples and _is_enough(examples.target, plan)):
                    starts = np.searchsorted(rows, head.starts).tolist()
                    return _Stage(size, head.ends, plan, examples, starts, is_largest)
            size *= 2
        return None

    def _guessed(self, table: Table, present: Plan | None) -> Plan | None:
        """More rows also tell the columns' types better, unless later ones have disproved that."""
        with suppress(StreamsgdError):  # which a partition raises, if it comes to the same
            sample = Sample(table, self._settings)
            if sample.knows_loss and not (present and _contradicts(sample.plan, present)):
                return sample.plan
        return present

    def _chosen(self, present: Plan | None, stage: _Stage) -> tuple[Plan, bool]:
        """And whether its steady rows were enough. They are not while a partition ends upset."""
        plan, examples, starts = stage.plan, stage.examples, stage.starts
        assert plan and examples
        try:
            terms, is_steady = _choice(plan, examples, self._settings, len(starts), starts)
        except UsageError as error:
            if not (present and present.terms):
                raise
            log.warning("The terms stay as they are. %s", error)
            return present, _is_enough(examples.target, plan)
        ends_steady = is_steady[np.subtract(starts, 1)].all()
        is_enough = bool(ends_steady) and _is_enough(examples.target[is_steady], plan)
        return plan.model_copy(update={"terms": terms}), is_enough


def _contradicts(guess: Plan, present: Plan) -> bool:
    def is_alike(name: str) -> bool:
        if role := present.roles.get(name):
            return name in guess.roles and guess.roles[name].kind == role.kind
        return (guess.loss, guess.has_many_classes) == (present.loss, present.has_many_classes)

    return not all(map(is_alike, present.revised))


def plan_for_dataset(record: EpochStart, tables: Sequence[Table], settings: Settings) -> Plan:
    """Given each partition's `rows_to_sample` in turn."""
    settings.check_against(record.columns)
    plan, _ = decide(record.columns, settings, settings.loss, whole=True)
    table = stacked(tables)
    terms, _ = _choice(plan, _examples(table, plan, settings)[0], settings, record.partitions)
    return plan.model_copy(update={"terms": terms, "sampled": table.rows, "is_final": True})


def _is_enough(target: Floats, plan: Plan) -> bool:
    rarer = min(target.sum(), (1 - target).sum()) if plan.labels else np.inf
    return len(target) >= _ENOUGH_EXAMPLES and rarer >= _ENOUGH_OF_A_CLASS


def _examples(table: Table, plan: Plan, settings: Settings) -> tuple[Examples, Ints]:
    """With one code for each feature, though it came in several batches; and each one's row."""
    found = Encoder(settings, plan, {}, plan.numbers).encode(table)
    examples, firsts = found.examples, dict[Feature, int]()
    codes = np.zeros(max(examples.features, default=0) + 1, np.int64)
    codes[[*examples.features]] = [firsts.setdefault(f, c) for c, f in examples.features.items()]
    if firsts:
        examples = replace(examples, codes=codes[examples.codes[: examples.bounds[-1]]])
    return examples, found.rows


def _choice(
    plan: Plan, examples: Examples, settings: Settings, partitions: int, starts: Sequence[int] = ()
) -> tuple[Terms, Flags]:
    from streamsgd.terms.choosing import choose  # with SciPy, which is slow to import

    assert settings.terms
    plan.check_terms(settings.named_in_terms or ())
    # Each partition keeps the square of them, and a server holds all partitions.
    most_cells = settings.max_terms or int(
        _MOST_COEFFICIENTS * min(_FEW_PARTITIONS / partitions, 1) ** 0.5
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
        times=plan.times,
        starts=starts,
    )
    return choose(given, settings.terms)
