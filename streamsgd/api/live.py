"""Answers from a learner that goes on learning, one row at a time."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from streamsgd.compiled import Floats, Step, unchecked
from streamsgd.engine.partition import Partition
from streamsgd.features.featurizer import class_of
from streamsgd.features.plain import plain_examples
from streamsgd.features.plan import Role, derivations
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.formats.records import cell_of
from streamsgd.learning.examples import Rows
from streamsgd.learning.learner import Learner
from streamsgd.learning.scoring import ScoringTable
from streamsgd.model.scorer import RowScorer


class LiveScorer(RowScorer):
    """It is good for as long as the learner only learns live rows, in the same layout."""

    def __init__(self, learner: Learner, target: str, roles: Mapping[str, Role]) -> None:
        self.learner, self._optimizer, table = learner, learner.optimizer, ScoringTable(learner)
        self.refresh = table.refresh
        super().__init__(learner.layout, table.table, learner.loss.kind, target, derivations(roles))

    def follows(self, learner: Learner | None) -> bool:
        own = self.learner
        return learner is own and own.layout is self.layout and own.optimizer is self._optimizer


class LiveClassScorer(LiveScorer):
    """For more than two classes, and as long as none is new."""

    def __init__(
        self, learner: Learner, target: str, roles: Mapping[str, Role], classes: Mapping[str, int]
    ) -> None:
        super().__init__(learner, target, roles)
        self.classes, order, tables = tuple(classes), [*classes.values()], self.refresh

        def refresh() -> Floats:
            self.table = tables()[order]
            return self.table

        self.refresh = refresh

    def follows(self, learner: Learner | None) -> bool:
        known = self.learner.classes
        return super().follows(learner) and known is not None and len(known) == len(self.classes)


class PlainRows:
    """Gives plain records to the usual kernels, which are bound to one row's arrays."""

    def __init__(self, partition: Partition, scorer: LiveScorer) -> None:
        learner, state = scorer.learner, partition.state
        numbers, target = np.empty((1, scorer.layout.dense)), np.empty(1)
        self._row, self._learner = plain_examples(numbers, target, np.ones(1)), learner
        self._score, self._packed = scorer.bound_to(numbers), scorer.plain.packed
        self.numbers: Any = numbers.data.cast("B")
        self._y: Any = target.data
        self._model, self._training = state.model, partition.training
        self._room, self._learned = self._training.room(), 0
        self._bind()
        self._target, plan = state.settings.target, state.features.plan
        self._labels = plan and plan.labels
        self._lowest = max(learner.loss.traits.lowest_target, -MAX_MAGNITUDE)

    def _bind(self) -> None:
        """For as long as the frozen copy and the learners' arrays stay."""
        tracker, self._bound_to = self._model.tracker, self._holders()
        self._screening = (
            tracker.screening(self._row, unchecked) if tracker and tracker.frozen else None
        )
        self._steps: list[Step] = []  # made with a row at hand, since an optimizer may start by it

    def _holders(self) -> list[object]:
        tracker = self._model.tracker
        rivals = tracker.trials.learners if tracker else []
        return [tracker and tracker.frozen, *(x for r in rivals for x in (r.layout, r.optimizer))]

    def _learning_steps(self) -> list[Step]:
        learner, tracker, row = self._learner, self._model.tracker, self._placed(self._learner)
        steps = learner.steps(row, unchecked)
        if tracker and self._screening:
            scores, comparing = tracker.comparison(self._row, self._screening.scores, unchecked)
            for rival in tracker.trials.learners:
                steps += rival.steps(self._placed(rival), unchecked)
            steps, row = steps + comparing, row._replace(scores=scores)
        return [*steps, self._model.scores.adder(learner.loss, row, np.empty(1), unchecked)]

    def _placed(self, learner: Learner) -> Rows:
        return self._row.placed(np.empty(0, int), learner.layout.size)

    @staticmethod
    def suit(partition: Partition, learner: Learner) -> bool:
        """Partitions may type a late field differently, and a merge keeps only one of its roles."""
        features, layout = partition.state.features, learner.layout
        if not (features.plan and learner.rows and layout.dense) or partition.state.settings.weight:
            return False
        if layout.terms or features.plan.has_many_classes:
            return False
        roles = features.roles
        return all(n in roles and roles[n].kind == "number" for n in layout.numbers[: layout.dense])

    def predict(self, x: Mapping[Any, Any]) -> float:
        """NaN for any other record."""
        if not (packed := self._packed(x)):
            return math.nan
        self.numbers[:] = packed
        return self._score()

    def learn(self, x: Mapping[Any, Any], y: Any) -> bool:
        if self._learned == self._room or not (packed := self._packed(x)):
            return False
        y = x.get(self._target) if y is None else y
        if self._labels and isinstance(y, (float, int, str)):
            y = _class_of(y, self._labels)
        if not (isinstance(y, (float, int)) and self._lowest <= y <= MAX_MAGNITUDE):
            return False
        self.numbers[:], self._y[0] = packed, y
        if screening := self._screening:
            screening.score()
            if screening.mark_absurd() or not screening.listen():
                return False
        self._steps = self._steps or self._learning_steps()
        for step in self._steps:
            step()
        self._learned += 1
        return True

    def settle(self) -> None:
        """Bring the partition's counts up to date, before or after it learns by other means."""
        self._training.count_learned(self._learned)
        self._room, self._learned = self._training.room(), 0
        if [*map(id, self._holders())] != [*map(id, self._bound_to)]:
            self._bind()


@lru_cache(maxsize=16, typed=True)
def _class_of(y: object, labels: tuple[str, str]) -> float:
    return math.nan if y != y else class_of(str(cell_of(y)), labels)
