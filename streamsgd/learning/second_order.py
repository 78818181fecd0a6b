"""The default optimizer: each row's gradient is scaled by the inverse of all curvature so far.

For squared loss that is recursive least squares. Any other loss is replaced, row by row, by the
parabola that touches it. While streaming, it touches at the moving theta, and a sample of the rows
tells when that has moved too far. In a replay's later epochs it touches at the theta with which the
epoch began, so that an epoch is one Newton step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np

from streamsgd.compiled import ZERO, Bind, Floats, Ints, Step
from streamsgd.learning import losses
from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.coordinates import FACTOR
from streamsgd.learning.examples import Rows
from streamsgd.learning.factor import Factor, weight_and_mean
from streamsgd.learning.layout import Layout
from streamsgd.learning.merging import Move
from streamsgd.learning.optimizer import Estimate, Optimizer, Problem, Stride
from streamsgd.learning.parabolas import SPARE_ROWS, WORK_ROWS, update
from streamsgd.learning.relinearisation import Relinearisation
from streamsgd.learning.rotations import TOGETHER
from streamsgd.learning.sample import CLOSED, IS_OPEN, KEPT_ROWS, RowSample
from streamsgd.learning.solver import Solution
from streamsgd.learning.state import Array, State, widened

_FEWEST_LEADING = 8
_MOST_SAMPLED_TERMS = 256  # a check costs their square for each row of the sample
_STEADY = 32  # the sample is dropped once the rows have grown so much, and nothing went stale
_PRIOR_ROWS = 0.1  # the evidence that a category or a sparse number keeps through a change
_MARGIN = 1.25  # by which a column must outnumber the leading one, since a new order costs a solve


class Newton(State):
    """Where a replay's search stands. Both thetas are in slots."""

    anchor: Array
    best: Array
    best_cost: float = math.inf
    reach: float = 1.0  # the share of a whole Newton step that led from the best to the anchor


class SecondOrder(Optimizer):
    name: Literal["second-order"] = "second-order"
    is_exact: ClassVar[bool] = True
    factor: Factor  # of this epoch's rows, or of the stream since it last changed
    earlier: Factor | None = None  # of what came before the dataset that is being replayed
    offset: float | None = None  # taken off every score, as a column's first value is off it
    newton: Newton | None = None
    leader: str | None = None  # the column whose categories lead in the factors
    sample: RowSample | None = None  # of the factor's rows
    young_ridge: float = 0.0  # as of the sample's last check

    @classmethod
    def empty(cls) -> Self:
        return cls(factor=Factor.empty(1))

    def updater(self, rows: Rows, problem: Problem, bind: Bind) -> Step:
        if self.offset is None:
            self.offset = losses.first_score(problem.loss.kind, rows.target.item(0))
        factor, coordinates = self.factor, problem.coordinates
        width = max(len(factor.triangle), TOGETHER)
        model = (
            factor.triangle, factor.places, factor.leading, factor.largest, factor.count,
            self.offset, self.newton.anchor if self.newton else np.empty(0),
            coordinates.layout.links, coordinates.scaler.moments, problem.loss.values,
            np.zeros((WORK_ROWS, width)),
        )  # fmt: skip
        if problem.loss.traits.is_quadratic:
            return bind(update, model, tuple(rows), None, ZERO)
        if self.newton or rows.terms > _MOST_SAMPLED_TERMS:
            self._drop_sample()
        elif self.sample is None and factor.rows < _STEADY * KEPT_ROWS:
            self.sample = RowSample.after(factor.clone())
        spare = np.zeros((SPARE_ROWS, width)), self.sample.arrays if self.sample else CLOSED
        begin = bind(update, model, tuple(rows), spare, ZERO)

        def learn() -> None:
            stopped = begin()
            while stopped:
                self._relinearise(problem, rows.terms)
                stopped = update(model, tuple(rows), spare, stopped)

        return learn

    def _relinearise(self, problem: Problem, terms: int) -> None:
        """Renew the parabolas if theta has moved too far from where they touched."""
        if sample := self.sample:
            self.young_ridge = Relinearisation(
                sample, self.factor, problem, self.offset or 0.0, terms
            ).run()
            if self.factor.rows >= _STEADY * max(sample.refitted, KEPT_ROWS):
                self._drop_sample()

    def without_sample(self) -> Self:
        return self.model_copy(update={"sample": None}) if self.sample else self

    def _drop_sample(self) -> None:
        if self.sample:
            self.sample.dials[IS_OPEN] = False  # an updater may hold its arrays
        self.sample, self.young_ridge = None, 0.0

    @property
    def _factors(self) -> list[Factor]:
        base = self.sample.base if self.sample else None
        return [factor for factor in (self.factor, self.earlier, base) if factor]

    def theta_source(self, problem: Problem) -> Callable[[], Floats]:
        if newton := self.newton:
            return lambda: newton.anchor
        evidence, coordinates = _summed(self.factor, self.earlier), problem.coordinates
        solution = Solution(evidence, coordinates, problem.penalty, self.offset or 0.0)
        if problem.loss.traits.is_quadratic and solution.is_tame:  # and no row will undo that
            return lambda: coordinates.from_terms(solution.solve())

        def theta() -> Floats:
            solution.offset = self.offset or 0.0  # which the first row sets
            return coordinates.from_terms(solution.solve(self._caution(solution)))

        return theta

    def _caution(self, solution: Solution) -> float:
        """The ridge by which a young model is served more cautiously than the batch fit."""
        ridge = self.young_ridge and self.young_ridge * self.factor.mean_weight
        return ridge + solution.taming_ridge()

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        evidence, coordinates = _summed(self.factor, self.earlier), problem.coordinates
        solution = Solution(evidence, coordinates, problem.penalty, self.offset or 0.0)
        caution, unit = 0.0 if self.newton else self._caution(solution), evidence.mean_weight
        terms = solution.solve(caution).copy()
        theta = self.newton.anchor if self.newton else coordinates.from_terms(terms)
        if caution:  # the uncertainty is that of the batch fit
            solution.solve()
        if not problem.loss.traits.is_quadratic and not self.newton:  # the prior hides dependence
            one_row = unit * losses.unit_curvature(problem.loss.values)
            solution.is_dependent = solution.barely_known(one_row)
        if problem.loss.traits.is_least_squares:
            spare_rows = evidence.rows - solution.rank
            cost = solution.triangle[-1, len(theta)] / spare_rows / 2 if spare_rows > 0.5 else 1e200
        weight, _ = weight_and_mean(evidence.triangle, evidence.leading)
        traits, curvature = problem.loss.traits, weight / unit / evidence.rows if weight else 1.0
        noise = problem.loss.noise(cost, curvature)
        if not traits.is_least_squares and (problem.penalty.is_relative or not traits.is_unitless):
            noise *= unit  # the factor counts weights as rows, and no residuals make up for that
        variances = np.square(solution.variance_root).sum(axis=1)
        return Estimate(theta, np.sqrt(variances * noise), solution, float(noise))

    def for_many_terms(self, problem: Problem) -> Adaptive:
        return Adaptive.after(self.factor, self.earlier, self.offset or 0.0, problem)

    def settle(self, problem: Problem) -> None:
        self._relinearise(problem, problem.coordinates.layout.size)

    def widen(self, at: int, count: int) -> None:
        for factor in self._factors:
            factor.widen(at, count)
        if self.sample:
            self.sample.widen(at, count)
        if self.newton:
            self.newton.anchor = widened(self.newton.anchor, at, count)
            self.newton.best = widened(self.newton.best, at, count)

    def would_lead(self, column: str, labels: Mapping[str, int]) -> bool:
        leading = 0 if self.leader is None else labels[self.leader]
        return labels[column] >= max(_FEWEST_LEADING, _MARGIN * leading)

    def arrange(self, layout: Layout, leader: str | None = None) -> None:
        self.leader = leader or self.leader
        if self.leader in layout.labels:
            for factor in self._factors:
                factor.lead_with(layout.slots(self.leader))

    @classmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        first, first_move = parts[0]
        size, offset = first_move.target.layout.size, first.offset or 0.0

        def total(factor_of: Callable[[Self], Factor | None]) -> Factor:
            total = Factor.empty(size)
            for part, move in parts:
                if (factor := factor_of(part)) and factor.rows:
                    _add_moved(total, factor, move, (part.offset or 0.0) - offset)
            return total

        merged = cls(factor=total(lambda part: part.factor), offset=first.offset)
        if any(part.earlier for part, _ in parts):
            merged.earlier = total(lambda part: part.earlier)
        if samples := [(part.sample, move) for part, move in parts if part.sample]:
            base = total(lambda part: part.sample.base if part.sample else part.factor)
            merged.sample = RowSample.pooled(samples, base)
        if first.newton and all(part.newton for part, _ in parts):
            anchor, best = map(first_move.theta, (first.newton.anchor, first.newton.best))
            merged.newton = first.newton.model_copy(update={"anchor": anchor, "best": best})
        layout = first_move.target.layout
        labels = {column: len(known) for column, known in layout.labels.items()}
        if labels and merged.would_lead(widest := max(labels, key=labels.__getitem__), labels):
            merged.arrange(layout, widest)
        return merged

    def scale(self, share: float) -> None:
        for factor in self._factors:
            factor.scale(share)
        if self.sample:
            self.sample.scale(share)

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        """A row seen twice is not more evidence, so each epoch fills a fresh factor."""
        if not repeats:
            self.go_live()
            self.earlier = self.factor if self.factor.rows else None
        self.factor = self.factor.emptied()
        self._drop_sample()

    def go_live(self) -> None:
        if self.earlier:  # in place, since an updater may hold the factor's arrays
            self.factor.add(self.earlier)
            if self.sample:
                self.sample.base.add(self.earlier)
        self.earlier = self.newton = None

    def end_epoch(self, problem: Problem, cost: float) -> Stride:
        """Take the Newton step, or halve the last one if it made things worse."""
        coordinates, loss, newton = problem.coordinates, problem.loss, self.newton
        traits, unit = loss.traits, self.factor.mean_weight
        self._drop_sample()
        evidence = _summed(self.factor, self.earlier)
        solution = Solution(evidence, coordinates, problem.penalty, self.offset or 0.0)
        proposal = coordinates.from_terms(solution.solve())
        if newton is None or traits.is_quadratic:
            self.newton = Newton(anchor=proposal, best=proposal)
            return Stride(proposal, shortfall=0.0 if traits.is_quadratic else math.inf)
        cost += problem.penalty.cost(coordinates.to_terms(newton.anchor), unit)
        if self.earlier:
            cost += self._earlier_cost(self.earlier, problem, newton.anchor)
        blur = 1e-13 * np.abs(newton.anchor).sum()  # of a score: an exact fit's costs are rounding
        rounding = self.factor.rows * unit * (blur * blur if traits.is_least_squares else blur)
        if not cost <= newton.best_cost * (1 + 1e-10) + rounding:
            newton.anchor, newton.reach = (newton.anchor + newton.best) / 2, newton.reach / 2
            return Stride(proposal, shortfall=math.inf)
        gained = newton.best_cost - cost
        reach = min(2 * newton.reach, 1.0)
        anchor = newton.anchor + reach * (proposal - newton.anchor)
        self.newton = Newton(anchor=anchor, best=newton.anchor, best_cost=cost, reach=reach)
        if loss.is_final:
            return Stride(proposal)
        if traits.is_least_squares or gained <= 1e-3 * cost + rounding:
            loss.refine()
            self.newton.best_cost = math.inf  # costs of different stages can't be compared
        return Stride(proposal, shortfall=math.inf)

    def _earlier_cost(self, earlier: Factor, problem: Problem, theta: Floats) -> float:
        rows, weights = earlier.as_rows()
        terms = problem.coordinates.to_terms(theta).copy()
        terms[0] -= self.offset or 0.0
        fitted = (problem.coordinates.to_term_columns(rows[:, :-1]) * terms).sum(axis=1)
        errors = fitted - rows[:, -1]
        return float((weights * errors * errors)[:-1].sum() / 2)

    def restarted(self, problem: Problem, lost: Ints) -> Self:
        coordinates, old, fresh = problem.coordinates, self.factor, self.factor.emptied()
        factors, theta = coordinates.units[FACTOR], self.theta_source(problem)()
        is_kept = (coordinates.scaler.counts > 0) & (factors > 0) & (theta != 0)
        slots = np.setdiff1d(np.flatnonzero(is_kept), lost)
        curvature = weight_and_mean(old.triangle, old.leading)[0] / max(old.rows, 1.0)
        places, scales = fresh.places[slots], factors[slots]
        # A logit or a log rate has no units that could change, and is seldom off by more than 1.
        precision = max(_PRIOR_ROWS * curvature, old.mean_weight * problem.loss.traits.is_unitless)
        fresh.triangle[places, places] = precision / (scales * scales)
        fresh.triangle[places, -1] = theta[slots] * scales
        fresh.count += len(slots), len(slots) * old.mean_weight
        return type(self)(factor=fresh, leader=self.leader)


def _add_moved(total: Factor, factor: Factor, move: Move, offset: float) -> None:
    """`offset` is by how much the factor's exceeds the total's."""
    rows, weights = factor.as_rows()
    response = rows[:, -1] + rows[:, 0] * offset
    total.take(np.column_stack((move.rows(rows[:, :-1]), response)), weights)
    total.largest[:-1] = np.maximum(total.largest[:-1], move.sums(factor.largest[:-1]))
    total.largest[-1] = max(total.largest[-1], factor.largest[-1])
    total.count += factor.count
    total.drop_rounding()


def _summed(factor: Factor, other: Factor | None) -> Factor:
    if other is None:
        return factor
    total = factor.clone()
    total.add(other)
    return total
