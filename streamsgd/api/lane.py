"""Single rows, at a fraction of what a table would cost them.

A lane queues the rows that have only fields which the model knows. It learns them in place if they
need no new slot and end no epoch, and otherwise gives them up as a block.
"""

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from streamsgd.api.block import Block
from streamsgd.api.kernels import (
    DECLINED,
    SERVED,
    bound,
    descend_and_serve,
    fewest_present,
    rotate_and_serve,
)
from streamsgd.api.serving import solvable_in_place
from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.features.plan import label_key
from streamsgd.learning.examples import ABSENT, Rows
from streamsgd.learning.lanes import padded_zeros
from streamsgd.learning.parabolas import WORK_ROWS
from streamsgd.learning.sgd import Sgd
from streamsgd.model.records import UNUSUAL, flat, getter, label_for

_QUEUED_VALUES, _MOST_ROWS = 1 << 15, 1024


def suits_a_lane(state: Checkpoint) -> bool:
    """Whether each feature is still read as it was learned.

    Partitions may type a late field differently, and their merge keeps only one of its roles.
    """
    assert state.model.learner
    roles, layout = state.features.roles, state.model.learner.layout
    learned = {"number": layout.numbers, "category": list(layout.labels)}
    return all(
        name in roles and roles[name].kind == kind
        for kind, names in learned.items()
        for name in names
    )


class Lane:
    """It is good until the state changes by other means, or its block has been taken."""

    def __init__(self, state: Checkpoint, values: Floats) -> None:
        """Where one kernel can do all, it writes the coefficients to `values` as it learns."""
        assert state.features.plan and state.model.learner
        self._state, self._learner = state, state.model.learner
        roles, settings = state.features.roles, state.settings
        self._names = names = list(state.model.learner.layout.numbers)
        self._labels: dict[str, list[str]] = {
            name: [] for name, role in roles.items() if role.kind == "category"
        }
        ignored = (name for name, role in roles.items() if role.kind == "ignored")
        self._known = {*names, *self._labels, *ignored, settings.target, settings.weight} - {"op"}
        self._width, self._target = len(names) + len(self._labels), settings.target
        self._classes = state.features.plan.labels and _Classes(state.features.plan.labels)

        self.queued = 0
        self.capacity = min(_QUEUED_VALUES // (len(names) + 1) + 1, _MOST_ROWS)
        self._matrices = np.empty((2, self.capacity, len(names)))  # given and scaled
        self._vectors = np.empty((5, self.capacity))  # target, weight, score, cost and curve
        self._present = np.empty(self.capacity, np.int64)
        self._numbers, self._targets = self._matrices[0].data, self._vectors[0].data
        self._weights = self._vectors[1].data
        self._values_of, self._row_bytes = getter(names), 8 * len(names)
        self._pack_into = struct.Struct(f"{len(names)}d").pack_into

        self._learned = 0  # in place, and not yet counted in the state
        self._room = settings.epoch_size - state.model.stream.messages % settings.epoch_size
        self._may_be_missing = np.array(
            [name in state.model.learner.layout.gaps for name in names], bool
        )
        self._rows: Rows | None = None  # views of the queue, kept while its length stays the same
        self._values = values
        self.has_served = False  # whether the last rows learned brought `values` up to date
        self._kernel: Callable[[int], int] | None = None

    def add(self, x: Mapping[Any, Any], y: Any, weight: Any) -> bool:
        """Queue a row, unless it takes a table to say what it means."""
        row = self.queued
        try:
            self._targets[row] = self._classes[type(y), y] if self._classes else y
            self._weights[row] = weight
            try:
                if len(x) - (self._target in x) != self._width:
                    raise KeyError
                self._pack_into(self._numbers, row * self._row_bytes, *self._values_of(x))
                labels = self._labels and [label_for(x[column]) for column in self._labels]
            except (KeyError, struct.error):
                labels = self._add_uneven(x if x.keys() <= self._known else flat(x))
        except UNUSUAL:
            return False
        if labels:
            for queue, label in zip(self._labels.values(), labels, strict=True):
                queue.append(label)
        self.queued = row + 1
        return True

    def _add_uneven(self, x: Mapping[Any, Any]) -> list[str]:
        """For a row with missing, ignored or nested fields."""
        if not x.keys() <= self._known:
            raise LookupError("it has a new field")
        values = [math.nan if value is None else value for value in map(x.get, self._names)]
        self._pack_into(self._numbers, self.queued * self._row_bytes, *values)
        return [label_for(x.get(column)) for column in self._labels]

    def learn_in_place(self) -> bool:
        """Learn all the queue, or else none of it."""
        rows = self.queued
        if self._learned + rows >= self._room or self._state.model.is_consensus:
            return False
        outcome = self._kernel(rows) if self._kernel else DECLINED
        self.has_served = outcome == SERVED
        if outcome == DECLINED and not self._step(rows):
            return False
        self._learned += rows
        self.queued = 0
        return True

    def close(self) -> Block | None:
        """Bring the state's counters up to date, and give up what is still queued."""
        state, learned, rows = self._state, self._learned, self.queued
        state.position.next_offset += learned
        state.position.rows_learned += learned
        state.model.stream.messages += learned
        state.model.stream.rows += learned
        target, weight = self._vectors[:2, :rows]
        block = Block(self._names, self._matrices[0, :rows], target, weight, self._labels)
        return block if rows else None

    def _step(self, count: int) -> bool:
        learner, layout = self._learner, self._learner.layout
        if self._rows is None or len(self._rows.target) != count:
            indicators = np.empty((count, len(layout.labels)), np.int64)
            numbers, scaled = self._matrices[:, :count]
            gaps = np.empty((count, 0), np.int64)
            target, weight, scores, costs = self._vectors[:4, :count]
            self._rows = Rows(
                numbers, scaled, indicators, gaps, target, weight, scores, costs, layout.size
            )
        rows, numbers = self._rows, self._rows.numbers
        loss = learner.loss.values
        fewest = fewest_present(loss, numbers, rows.target, rows.weight, self._present)
        if fewest < len(self._names) and (
            fewest < 1 or np.isnan(numbers[:, ~self._may_be_missing]).any()
        ):
            return False
        if self._labels and not self._place_labels(rows):
            return False
        if layout.gaps:
            rows = rows._replace(gaps=layout.gap_slots(numbers))
        learner.step(rows, learner.tracker)
        self._state.model.scores.add(learner.loss.kind, rows)
        for queue in self._labels.values():
            queue.clear()
        if self._learned and not self._labels and not self._kernel:
            self._kernel = self._bound_kernel()
        return True

    def _place_labels(self, rows: Rows) -> bool:
        """Find each label's slot. False if one has none yet, or if a row has no feature."""
        layout = self._learner.layout
        if self._labels.keys() - self._learner.dropped != layout.labels.keys():
            return False
        for j, (column, known) in enumerate(layout.labels.items()):
            labels = self._labels[column]
            for row, key in enumerate(layout.keys(column, labels)):
                if labels[row] and key not in known:
                    return False
                rows.indicators[row, j] = (
                    layout.first_indicator + known[key] if labels[row] else ABSENT
                )
        return bool(self._names or (rows.indicators != ABSENT).any(axis=1).all())

    def _bound_kernel(self) -> Callable[[int], int] | None:
        learner, scores, tracker = self._learner, self._state.model.scores, self._learner.tracker
        scaling = learner.scaler.moments, learner.scaler.standardize
        scoring = scores.sums, scores.window, scores.running
        queue = self._matrices, self._vectors, np.empty((self.capacity, 0), np.int64)
        if isinstance(sgd := learner.optimizer, Sgd):
            return bound(
                descend_and_serve, *scaling, sgd.thetas, sgd.pace, learner.loss.values,
                learner.penalty.l1, learner.penalty.l2, *scoring,
                sgd.theta, self._values, *queue, self._present, last=0,
            )  # fmt: skip
        if optimizer := solvable_in_place(learner):
            factor, size = optimizer.factor, len(optimizer.factor.triangle)
            return bound(
                rotate_and_serve, *scaling, factor.triangle, factor.places, factor.largest,
                factor.count, optimizer.offset, tracker.corrections, tracker.status,
                learner.loss.values, learner.penalty.l2, *scoring,
                self._values, padded_zeros(WORK_ROWS + 2 + size, size), *queue,
                np.zeros((2, max(self.capacity, size)), np.int64), last=0,
            )  # fmt: skip
        return None


class _Classes(dict[tuple[type, Any], float]):
    """Each spelling of a class as 0 or 1. Its type is in the key, since `True == 1`."""

    def __init__(self, labels: tuple[str, str]) -> None:
        super().__init__({(str, labels[0]): 0.0, (str, labels[1]): 1.0})
        self._keys = [label_key(label) for label in labels]

    def __missing__(self, key: tuple[type, Any]) -> float:
        return self.setdefault(key, float(self._keys.index(label_key(label_for(key[1])))))
