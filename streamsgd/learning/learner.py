"""A model that learns examples one at a time, and grows as new features arrive."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.coordinates import Coordinates, Move, united
from streamsgd.learning.examples import Examples, Rows
from streamsgd.learning.layout import Arrival, Layout
from streamsgd.learning.losses import SPREAD, STAGES, Loss
from streamsgd.learning.optimizer import Estimate, Problem
from streamsgd.learning.scaler import FIXED, SHIFT, Scaler, scale_rows
from streamsgd.learning.second_order import SecondOrder
from streamsgd.learning.sgd import Sgd
from streamsgd.learning.solver import Penalty
from streamsgd.learning.state import State, widened
from streamsgd.learning.tracker import SLOWEST_TERMS, Tracker

_PLACED_AT_ONCE = 1 << 22  # values; a model may be far wider than the rows at hand
_VALUES_AT_ONCE = 1 << 17  # so that one kernel's output is still in the cache for the next
_FEWEST_LABELS_OF_AN_ID = 100


class _Overflow(NamedTuple):
    """A row before which the model must be rearranged, for the sake of one of its columns."""

    row: int
    column: str
    cause: Literal["terms", "lead", "categories"]


class Learner(State):
    loss: Loss
    penalty: Penalty
    optimizer: SecondOrder | Sgd | Adaptive = Field(discriminator="name")
    scaler: Scaler
    max_terms: int  # past this the adaptive optimizer takes over from the second-order one
    max_categories: int  # past this a column is hashed
    layout: Layout = Field(default_factory=Layout)
    tracker: Tracker = Field(default_factory=Tracker.empty)
    dropped: list[str] = []  # columns that turned out to be ids
    repeating: bool = False  # whether these rows have been seen before

    @property
    def rows(self) -> float:
        return self.scaler.counts.item(0)

    def problem(self) -> Problem:
        return Problem(Coordinates(self.layout, self.scaler), self.loss, self.penalty)

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        """The model that is served."""
        estimate = self.optimizer.estimate(problem, cost)
        correction = self.tracker.served()
        return (
            estimate if correction is None else estimate._replace(theta=estimate.theta + correction)
        )

    def fix_scaling(self, statistics: Mapping[str, tuple[float, float]]) -> None:
        """Standardise these numbers by a known mean and deviation. For a learner with no rows."""
        self._admit([Arrival(0, "number", n) for n in statistics if n not in self.layout.numbers])
        for slot, name in enumerate(self.layout.numbers, start=1):
            self.scaler.moments[[SHIFT, FIXED], slot] = statistics.get(name, (0, 0))

    def learn(
        self, examples: Examples, live: bool, unvetted: Collection[str] = ()
    ) -> Iterator[Rows]:
        """Learn in order, yielding the rows with their scores.

        `unvetted` names columns of categories that nobody has checked for being ids.
        """
        while len(examples):
            if self.dropped:
                examples = examples.without(self.dropped)
            arrivals = self.layout.arrivals(examples, self.rows == 0, self._fixed_numbers)
            overflow = self._first_overflow(arrivals)
            end = len(examples) if overflow is None else overflow.row
            arrivals = [arrival for arrival in arrivals if arrival.row < end]
            stretches = self._stretches(arrivals, end)
            self._admit(arrivals)
            step = _PLACED_AT_ONCE // (len(self.layout.numbers) + len(self.layout.labels) + 1)
            for first, stop, terms in stretches:
                for start in range(first, stop, step):
                    part = examples[start : min(start + step, stop)]
                    yield from self._learn_placed(part, terms, live)
            if overflow is None:
                return
            if overflow.cause == "lead" and isinstance(self.optimizer, SecondOrder):
                self.optimizer.leader = overflow.column
                self.optimizer.arrange(self.layout)
            else:
                self._make_room(overflow, unvetted)
            examples = examples[end:]

    def _stretches(self, arrivals: Sequence[Arrival], end: int) -> list[tuple[int, int, int]]:
        """Where runs of rows begin and end, and how many terms there are as of each run.

        A batch's features get their slots all at once, and no row may learn otherwise for that.
        """
        size = self.layout.size
        counted = arrivals[: max(self.max_terms - size, SLOWEST_TERMS - size, 0)]  # more is alike
        bounds = pairwise([0, *(arrival.row for arrival in counted), end])
        return [(first, stop, terms) for terms, (first, stop) in enumerate(bounds, start=size)]

    def _learn_placed(self, examples: Examples, terms: int, live: bool) -> Iterator[Rows]:
        numbers, indicators, gaps = self.layout.place(examples)
        tracker = self.tracker if live else None
        step = _VALUES_AT_ONCE // (numbers.shape[1] + 4) + 1
        for start in range(0, len(examples), step):
            part = slice(start, start + step)
            given = np.ascontiguousarray(numbers[part])
            scaled = np.empty(given.shape)
            scores, costs = np.empty((2, len(scaled)))
            target, weight = examples.target[part], examples.weight[part]
            rows = Rows(
                given, scaled, indicators[part], gaps[part], target, weight, scores, costs, terms
            )
            self.step(rows, tracker)
            yield rows

    def step(self, rows: Rows, tracker: Tracker | None) -> None:
        """Scale and learn rows whose features all have their slots."""
        scale_rows(
            self.scaler.moments, self.scaler.standardize, not self.repeating,
            rows.numbers, rows.indicators, rows.scaled,
        )  # fmt: skip
        self.optimizer.learn(rows, self.problem(), tracker)

    def _fixed_numbers(self) -> set[str]:
        fixed = self.scaler.moments[FIXED, 1:].tolist()
        return {
            name for name, is_fixed in zip(self.layout.numbers, fixed, strict=False) if is_fixed
        }

    def _admit(self, arrivals: Sequence[Arrival]) -> None:
        layout = self.layout
        first_indicator, indicators = layout.first_indicator, layout.indicators
        for arrival in arrivals:
            layout.admit(arrival)
        self._widen(first_indicator, layout.first_indicator - first_indicator)
        self._widen(layout.first_indicator + indicators, layout.indicators - indicators)
        if arrivals and isinstance(self.optimizer, SecondOrder):
            self.optimizer.arrange(layout)

    def _widen(self, at: int, count: int) -> None:
        if count:
            self.optimizer.widen(at, count)
            self.scaler.moments = widened(self.scaler.moments, at, count)
            self.tracker.corrections = widened(self.tracker.corrections, at, count)

    def _first_overflow(self, arrivals: Sequence[Arrival]) -> _Overflow | None:
        labels = Counter({column: len(known) for column, known in self.layout.labels.items()})
        factored = self.optimizer if isinstance(self.optimizer, SecondOrder) else None
        for size, arrival in enumerate(arrivals, start=self.layout.size + 1):
            labels[arrival.column] += arrival.kind == "label"
            if factored and size > self.max_terms:
                return _Overflow(arrival.row, arrival.column, "terms")
            if factored and factored.would_lead(arrival.column, labels):
                return _Overflow(arrival.row, arrival.column, "lead")
            if labels[arrival.column] > self.max_categories and (
                arrival.column not in self.layout.hashed
            ):
                return _Overflow(arrival.row, arrival.column, "categories")
        return None

    def _make_room(self, overflow: _Overflow, unvetted: Collection[str]) -> None:
        ids = [
            column
            for column, known in self.layout.labels.items()
            if column in unvetted
            and len(known) >= _FEWEST_LABELS_OF_AN_ID
            and len(known) > self.scaler.counts[self.layout.slots(column)].sum() / 2
        ]
        if ids:
            self.dropped = sorted(self.dropped + ids)
            self._become(_rebuilt([self]))
        elif overflow.cause == "terms":
            self.optimizer = _as_adaptive(self).optimizer
        else:
            self._become(_rebuilt([self], hashed=[overflow.column]))

    def _become(self, other: "Learner") -> None:
        self.__dict__.update(other.__dict__)

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        if not repeats:
            self.loss.reopen()
        self.repeating = repeats
        self.tracker = Tracker.empty(self.layout.size)
        self.optimizer.begin_epoch(repeats, dataset_rows)

    def go_live(self) -> None:
        self.repeating = False
        self.loss.reopen()
        self.optimizer.go_live()

    def share(self, parts: int) -> Self:
        """One of so many equal learners that would merge to this one."""
        part = self.clone()
        part.optimizer.scale(1 / parts)
        part.scaler.scale(1 / parts)
        return part


def merged(learners: Sequence[Learner]) -> Learner:
    """One learner that knows what all these do; the very same one, if only it knows anything."""
    learners = [learner for learner in learners if learner.rows] or learners[:1]
    return learners[0] if len(learners) == 1 else _rebuilt(learners)


def _rebuilt(learners: Sequence[Learner], hashed: Collection[str] = ()) -> Learner:
    """Rewrite the learners in one frame. Their order decides only the rounding."""
    dropped = sorted({column for learner in learners for column in learner.dropped})
    frames = [Coordinates(learner.layout, learner.scaler) for learner in learners]
    frame = united(frames, hashed, dropped)
    first = learners[0]
    too_wide = len(learners) > 1 and frame.layout.size > first.max_terms
    if too_wide or any(isinstance(learner.optimizer, Adaptive) for learner in learners):
        learners = [_as_adaptive(learner) for learner in learners]
    moves = [Move(source, frame) for source in frames]
    parts = [(learner.optimizer, move) for learner, move in zip(learners, moves, strict=True)]
    loss = first.loss.clone()
    loss.values[SPREAD:STAGES] = np.mean([x.loss.values[SPREAD:STAGES] for x in learners], axis=0)
    trackers = [(learner.tracker, move) for learner, move in zip(learners, moves, strict=True)]
    return first.model_copy(
        update={
            "loss": loss,
            "optimizer": type(parts[0][0]).merged(parts),  # type: ignore[arg-type]
            "scaler": frame.scaler,
            "layout": frame.layout,
            "tracker": Tracker.merged(trackers),
            "dropped": dropped,
        }
    )


def _as_adaptive(learner: Learner) -> Learner:
    if not isinstance(learner.optimizer, SecondOrder):
        return learner
    adaptive = learner.optimizer.as_adaptive(learner.problem())
    return learner.model_copy(update={"optimizer": adaptive})
