"""A model that learns examples one at a time, and grows as new features arrive."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from streamsgd.compiled import Bind, Flags, Floats, Ints, Step
from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.coordinates import Coordinates
from streamsgd.learning.examples import Examples, Rows
from streamsgd.learning.layout import Arrival, Layout
from streamsgd.learning.losses import SPREAD, STAGES, Loss
from streamsgd.learning.merging import Move, united
from streamsgd.learning.multinomial.optimizer import Multinomial
from streamsgd.learning.optimizer import Estimate, Optimizer, Problem
from streamsgd.learning.scaler import FIXED, SHIFT, Scaler, scale_rows
from streamsgd.learning.second_order import SecondOrder
from streamsgd.learning.sgd import Sgd
from streamsgd.learning.solver import Penalty
from streamsgd.learning.state import State

_VALUES_AT_ONCE = 1 << 17  # so that one kernel's output is still in the cache for the next
_FEWEST_LABELS_OF_AN_ID = 100
_NO_SLOTS = np.empty(0, np.int64)
Note = Callable[[Rows], None]  # is given the rows with their scores


class _Overflow(NamedTuple):
    """A row before which the model must be rearranged, for the sake of one of its columns."""

    row: int
    column: str
    cause: Literal["terms", "lead", "categories"]


class Learner(State):
    loss: Loss
    penalty: Penalty
    optimizer: SecondOrder | Sgd | Adaptive | Multinomial = Field(discriminator="name")
    scaler: Scaler
    max_terms: int  # past this the adaptive optimizer takes over from the second-order one
    max_categories: int  # past this a column is hashed
    layout: Layout = Field(default_factory=Layout)
    dropped: list[str] = []  # columns that turned out to be ids
    absent_is_zero: bool = False  # of sparse numbers, which are then neither centred nor scaled
    repeating: bool = False  # whether these rows have been seen before
    largest_target: float = 0.0  # kept only where predictions are rates, which it limits

    @property
    def rows(self) -> float:
        return self.scaler.counts.item(0)

    @property
    def classes(self) -> Floats | None:
        """Their ids, if there are more than two."""
        return self.optimizer.classes if isinstance(self.optimizer, Multinomial) else None

    @property
    def rows_at_once(self) -> int:
        basis = self.layout.basis
        return (
            _VALUES_AT_ONCE // (self.layout.dense + 4 + (basis.most_cells // 4 if basis else 0)) + 1
        )

    def problem(self) -> Problem:
        return Problem(Coordinates(self.layout, self.scaler), self.loss, self.penalty)

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        """The model that is served."""
        return self.optimizer.estimate(problem, cost)

    def expect(self, dense: Iterable[str]) -> None:
        """Name the numbers that most rows will have. For a learner with no rows."""
        arrivals = [Arrival(0, "dense", n) for n in dense if n not in self.layout.number_slots]
        if arrivals and self.layout.size + len(arrivals) > self.max_terms:
            self._become(_for_many_terms(self))
        self._admit(arrivals)
        # Any hour may follow any other, so the first ones don't say what is absurd.
        self.scaler.moments[FIXED, self.layout.cycles] = 1.0

    def fix_scaling(self, statistics: Mapping[str, tuple[float, float]]) -> None:
        """Like `expect`, for numbers with a known mean and deviation to standardise by."""
        self.expect(statistics)
        for name, slot in self.layout.number_slots.items():
            self.scaler.moments[[SHIFT, FIXED], slot] = statistics.get(name, (0, 0))

    def learn(self, examples: Examples, unvetted: Collection[str], note: Note) -> None:
        """Learn in order.

        `unvetted` names columns of categories that nobody has checked for being ids.
        """
        while rows := len(examples.target):
            if self.dropped:
                examples = examples.without(self.dropped)
            slots, arrivals = self._place(examples)
            if not arrivals:
                self._learn_placed(examples, slots, self.layout.size, note)
                return
            overflow = self._first_overflow(arrivals)
            end = rows if overflow is None else overflow.row
            arrivals = [arrival for arrival in arrivals if arrival.row < end]
            stretches = self._stretches(arrivals, end)
            self._admit(arrivals)
            slots, _ = self._place(examples.part(0, end))
            for first, stop, terms in stretches:
                self._learn_placed(examples.part(first, stop), slots, terms, note)
            if overflow:
                self._make_room(overflow, unvetted)
            examples = examples.part(end, rows)

    def _place(self, examples: Examples) -> tuple[Ints, list[Arrival]]:
        """The slot of each code, and the features that have none, in order of appearance."""
        layout, with_gaps = self.layout, self.optimizer.is_exact
        slots, arrivals = (
            layout.place(examples, with_gaps and not self.absent_is_zero)
            if examples.features
            else (_NO_SLOTS, [])
        )
        if with_gaps and not examples.complete:  # a number whose mean is known needs none
            is_fixed = self.scaler.moments[FIXED, 1 : 1 + layout.dense] > 0
            arrivals += layout.new_gaps(examples, is_fixed)
        arrivals.sort()
        return slots, arrivals

    def _stretches(self, arrivals: Sequence[Arrival], end: int) -> list[tuple[int, int, int]]:
        """Where runs of rows begin and end, and how many terms there are as of each run.

        A batch's features get their slots all at once, and no row may learn otherwise for that.
        """
        size = self.layout.size
        counted = arrivals[: max(self.max_terms - size, 0)]  # more is alike
        bounds = pairwise([0, *(arrival.row for arrival in counted), end])
        return [(first, stop, terms) for terms, (first, stop) in enumerate(bounds, start=size)]

    def _learn_placed(self, examples: Examples, slots: Ints, terms: int, note: Note) -> None:
        end, count = 0, len(examples.target)
        while (start := end) < count:
            end = min(start + min(self.rows_at_once, self.optimizer.room), count)
            part, places = self.layout.expanded(examples.part(start, end), slots)
            rows = part.placed(places, terms)
            for step in self.steps(rows, partial):
                step()
            note(rows)

    def steps(self, rows: Rows, bind: Bind) -> list[Step]:
        """What learns rows whose features have their slots; and again, if the rows are refilled."""
        how = self.scaler.moments, self.scaler.standardize, not self.repeating
        scale = bind(scale_rows, *how, self.layout.first_indicator, tuple(rows))
        steps = [scale, self.optimizer.updater(rows, self.problem(), bind)]
        if self.loss.traits.link == "exp":
            steps.append(partial(self._note_largest, rows))
        if self.layout.terms:
            steps.append(partial(self.scaler.note_ends, rows))
        return steps

    def _note_largest(self, rows: Rows) -> None:
        self.largest_target = float(rows.target.max(initial=self.largest_target))

    def _admit(self, arrivals: Sequence[Arrival]) -> None:
        if not arrivals:
            return
        old, new = self.layout, self.layout.with_(arrivals)
        self._widen(old.first_indicator, new.first_indicator - old.first_indicator, True)
        self._widen(new.first_indicator + old.indicators, new.indicators - old.indicators, False)
        if self.absent_is_zero:
            sparse = [new.number_slots[a.column] for a in arrivals if a.kind == "sparse"]
            self.scaler.moments[FIXED, sparse] = 1.0
        self.layout = new
        self.optimizer.arrange(new)

    def _widen(self, at: int, count: int, are_numbers: bool) -> None:
        if count:
            self.optimizer.widen(at, count)
            self.scaler.widen(at, count, are_numbers)

    def _first_overflow(self, arrivals: Sequence[Arrival]) -> _Overflow | None:
        labels = Counter({column: len(known) for column, known in self.layout.labels.items()})
        for size, arrival in enumerate(arrivals, start=self.layout.size + 1):
            labels[arrival.column] += arrival.kind == "label"
            if self.optimizer.is_exact and size > self.max_terms:
                return _Overflow(arrival.row, arrival.column, "terms")
            if self.optimizer.would_lead(arrival.column, labels):
                return _Overflow(arrival.row, arrival.column, "lead")
            if labels[arrival.column] > self.max_categories and (
                arrival.column not in self.layout.hashed
            ):
                return _Overflow(arrival.row, arrival.column, "categories")
        return None

    def _make_room(self, overflow: _Overflow, unvetted: Collection[str]) -> None:
        if overflow.cause == "lead":
            self.optimizer.arrange(self.layout, overflow.column)
            return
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
            self._become(_for_many_terms(self))
        else:
            self._become(_rebuilt([self], hashed=[overflow.column]))

    def _become(self, other: Learner) -> None:
        self.__dict__.update(other.__dict__)

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        if not repeats:
            self.loss.reopen()
        self.repeating = repeats
        self.optimizer.begin_epoch(repeats, dataset_rows)

    def go_live(self) -> None:
        self.repeating = False
        self.loss.reopen()
        self.optimizer.go_live()

    def restarted(self, absent: Flags | None = None) -> Learner:
        """One that goes on with these features, and next to none of the evidence.

        Units can have changed, so nothing is left of the dense numbers that are not now `absent`.
        """
        fresh, lost = self.clone(), np.arange(1 + self.layout.dense)
        lost = lost if absent is None else lost[np.append(True, ~absent)]
        fresh.optimizer = self.optimizer.restarted(self.problem(), lost)  # type: ignore[assignment]
        fresh.scaler.restart(lost)
        fresh.loss.values[SPREAD:] = 0.0
        return fresh

    def without(self, columns: Collection[str]) -> Learner:
        """One that has never seen these columns, and may learn them anew."""
        rest = _rebuilt([self.model_copy(update={"dropped": [*self.dropped, *columns]})])
        rest.dropped = [column for column in self.dropped if column not in columns]
        return rest

    def for_more_classes(self, two: Floats, mean_weight: float) -> Learner:
        """One that goes on from this model of the classes with these ids."""
        many, theta = self.clone(), self.optimizer.theta_source(self.problem())()
        many.optimizer = Multinomial.after(theta, two, mean_weight, many.problem())
        many.loss = Loss.named("logistic", has_many_classes=True)
        return many

    def snapshot(self) -> Self:
        """A copy that serves the same and can go on, without any sample of the rows."""
        return self._clone_with(self.optimizer.without_sample())

    def for_export(self) -> Self:
        """A snapshot; but that of many classes would give away all the rows of a small file."""
        if not (isinstance(self.optimizer, Multinomial) and self.rows):
            return self.snapshot()
        made_up = self.optimizer.with_made_up_rows(self.problem())
        return self.model_copy(update={"optimizer": made_up}).clone()

    def outline(self) -> Self:
        """A copy that serves the same, with only as much evidence as measuring drift takes."""
        return self._clone_with(self.optimizer.outline(self.problem))

    def _clone_with(self, optimizer: Optimizer) -> Self:
        is_own = optimizer is self.optimizer
        return (self if is_own else self.model_copy(update={"optimizer": optimizer})).clone()

    def share(self, parts: float) -> Self:
        """One of so many equal learners that would merge to this one."""
        part = self.clone()
        part.scale(1 / parts)
        return part

    def scale(self, share: float) -> None:
        """Keep this share of the evidence."""
        self.optimizer.scale(share)
        self.scaler.scale(share)


def merged(learners: Sequence[Learner]) -> Learner:
    """One learner that knows what all these do; the very same one, if only it knows anything."""
    learners = [learner for learner in learners if learner.rows] or learners[:1]
    return learners[0] if len(learners) == 1 else _rebuilt(learners)


def _rebuilt(learners: Sequence[Learner], hashed: Collection[str] = ()) -> Learner:
    """Rewrite the learners in one coordinates. Their order decides only the rounding."""
    dropped = sorted({column for learner in learners for column in learner.dropped})
    sources = [Coordinates(learner.layout, learner.scaler) for learner in learners]
    are_exact = all(learner.optimizer.is_exact for learner in learners)
    coordinates = united(sources, hashed, dropped, with_gaps=are_exact)
    first = learners[0]
    too_wide = len(learners) > 1 and coordinates.layout.size > first.max_terms
    if too_wide or not are_exact:
        learners = [_for_many_terms(learner) for learner in learners]
    moves = [Move(source, coordinates) for source in sources]
    parts = [(learner.optimizer, move) for learner, move in zip(learners, moves, strict=True)]
    loss = first.loss.clone()
    loss.values[SPREAD:STAGES] = np.mean([x.loss.values[SPREAD:STAGES] for x in learners], axis=0)
    learner = first.model_copy(
        update={
            "loss": loss,
            "optimizer": type(parts[0][0]).merged(parts),  # type: ignore[arg-type]
            "scaler": coordinates.scaler,
            "layout": coordinates.layout,
            "dropped": dropped,
            "largest_target": max(learner.largest_target for learner in learners),
        }
    )
    learner.optimizer.settle(learner.problem())
    return learner


def _for_many_terms(learner: Learner) -> Learner:
    optimizer = learner.optimizer.for_many_terms(learner.problem())
    return learner.model_copy(update={"optimizer": optimizer})
