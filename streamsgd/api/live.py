"""Answers from a learner that goes on learning, one row at a time."""

import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from streamsgd.compiled import unchecked
from streamsgd.engine.partition import Partition
from streamsgd.features.featurizer import class_of
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.formats.records import cell_of
from streamsgd.learning.examples import Examples
from streamsgd.learning.learner import Learner
from streamsgd.model.coefficients import ScoringTable
from streamsgd.model.scorer import RowScorer


class LiveScorer(RowScorer):
    """It is good for as long as the learner only learns live rows, in the same layout."""

    def __init__(self, learner: Learner, target: str) -> None:
        problem, self.learner, self._optimizer = learner.problem(), learner, learner.optimizer
        self._measure, self._table = problem.coordinates.refresh, ScoringTable(problem.coordinates)
        self._corrected = learner.tracker.corrected
        self._theta = learner.optimizer.theta_source(problem)
        super().__init__(learner.layout, self._table.table, learner.loss.kind, target)

    def follows(self, learner: Learner | None) -> bool:
        own = self.learner
        return learner is own and own.layout is self.layout and own.optimizer is self._optimizer

    def refresh(self) -> None:
        self._measure()
        self._table.fill(self._corrected(self._theta()))


class PlainRows:
    """A record of just the model's dense numbers, all of them usable, is its own features.

    It goes to the usual kernels in arrays that are kept, at a third of the price of a table.
    """

    def __init__(self, partition: Partition, scorer: LiveScorer) -> None:
        learner, layout, state = scorer.learner, scorer.layout, partition.state
        names = layout.numbers[: layout.dense]
        numbers, none = np.empty((1, len(names))), np.empty(0, np.int64)
        bounds, target, weight = np.zeros(2, np.int64), np.empty(1), np.ones(1)
        examples = Examples(numbers, bounds, none, np.empty(0), {}, target, weight, True)
        row = examples.placed(none, layout.size)
        self._steps = learner.steps(row, True, unchecked)
        self._steps.append(state.model.scores.adder(learner.loss.kind, row, np.empty(1), unchecked))
        self._partition, self._room, self._learned = partition, partition.room_in_epoch(), 0
        self._y: Any = target.data
        self._score, self._target = scorer.bound_to(numbers), state.settings.target
        self._width, self._values_of = len(names), itemgetter(*names)
        self._pack, self._numbers = struct.Struct(f"{len(names)}d").pack_into, numbers.data
        self._lowest = max(learner.loss.traits.lowest_target, -MAX_MAGNITUDE)
        self._labels = state.features.plan and state.features.plan.labels

    @staticmethod
    def suit(partition: Partition, learner: Learner) -> bool:
        """Partitions may type a late field differently, and a merge keeps only one of its roles."""
        features, layout = partition.state.features, learner.layout
        if not (features.plan and learner.rows and layout.dense) or partition.state.settings.weight:
            return False
        roles = features.roles
        return all(n in roles and roles[n].kind == "number" for n in layout.numbers[: layout.dense])

    def predict(self, x: Mapping[Any, Any]) -> float:
        """NaN for any other record."""
        return self._score() if self._take(x) else math.nan

    def learn(self, x: Mapping[Any, Any], y: Any) -> bool:
        if self._learned == self._room:
            return False
        if self._labels and isinstance(y, (float, int, str)):
            y = _class_of(y, self._labels)
        if not (
            isinstance(y, (float, int)) and self._lowest <= y <= MAX_MAGNITUDE and self._take(x)
        ):
            return False
        self._y[0] = y
        for step in self._steps:
            step()
        self._learned += 1
        return True

    def settle(self) -> None:
        """Bring the partition's counts up to date, before or after it learns by other means."""
        self._partition.count_learned(self._learned)
        self._room, self._learned = self._partition.room_in_epoch(), 0

    def _take(self, x: Mapping[Any, Any]) -> bool:
        try:
            values = self._values_of(x) if self._width > 1 else (self._values_of(x),)
            self._pack(self._numbers, 0, *values)
        except (KeyError, struct.error):
            return False
        return len(x) - (self._target in x) == self._width and math.hypot(*values) <= MAX_MAGNITUDE


@lru_cache(maxsize=16, typed=True)
def _class_of(y: object, labels: tuple[str, str]) -> float:
    return math.nan if y != y else class_of(str(cell_of(y)), labels)
