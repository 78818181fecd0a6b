"""The default optimizer: each row's gradient is scaled by the inverse of all curvature so far.

For squared loss that is recursive least squares. Any other loss is replaced, row by row, by the
parabola that touches it. While streaming, it touches at the moving theta. In a replay's later
epochs it touches at the theta with which the epoch began, so that an epoch is one Newton step.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np

from streamsgd.compiled import Floats, Ints, inlined, kernel
from streamsgd.learning import losses
from streamsgd.learning.adaptive import Adaptive, prior_of
from streamsgd.learning.examples import ABSENT, Rows, dot
from streamsgd.learning.factor import Factor, rotate_in, score_and_variance
from streamsgd.learning.frame import Move
from streamsgd.learning.losses import evaluate, follow_spread, settled_score
from streamsgd.learning.optimizer import Estimate, Optimizer, Problem, Stride
from streamsgd.learning.scaler import FIXED
from streamsgd.learning.solver import Penalty, Solution, solve
from streamsgd.learning.state import Array, State, widened
from streamsgd.learning.tracker import Tracker, track

_CAUTION = 0.05  # rows' worth of prior on a new term, where the loss is not squared
_YOUNG_EVIDENCE, _YOUNG_ROWS, _NARROWING = 10.0, 1000, 8.0
_CERTAIN = 36.0  # the logit beyond which a probability rounds to 1


class Newton(State):
    """Where a replay's search stands. Both thetas are in slots."""

    anchor: Array
    best: Array
    best_cost: float = math.inf
    reach: float = 1.0  # the share of a whole Newton step that led from the best to the anchor


class SecondOrder(Optimizer):
    name: Literal["second-order"] = "second-order"
    factor: Factor  # of this epoch's rows, or of the stream since it last changed
    earlier: Factor | None = None  # of what came before the dataset that is being replayed
    forgotten: Factor | None = None  # of the stream before it last changed
    offset: float | None = None  # taken off every score, as a column's first value is off it
    newton: Newton | None = None

    @classmethod
    def empty(cls) -> Self:
        return cls(factor=Factor.empty(1))

    def learn(self, rows: Rows, problem: Problem, tracker: Tracker | None) -> None:
        if self.offset is None:
            self.offset = losses.first_score(problem.loss.kind, rows.target.item(0))
        done, watcher = 0, tracker or _NO_TRACKER
        anchor = self.newton.anchor if self.newton else np.empty(0)
        work = np.empty((4, len(self.factor.largest)))
        while done < len(rows.target):
            changes = watcher.changes
            done = _update(
                self.factor.triangle, self.factor.largest, self.factor.count, self.offset, anchor,
                problem.frame.scaler.moments[FIXED], problem.loss.values,
                tracker is not None, watcher.corrections, watcher.status, work, done, *rows,
            )  # fmt: skip
            if watcher.changes > changes:
                self.forget()

    def estimate(self, problem: Problem, cost: float) -> Estimate:
        evidence = _summed(self.factor, self.earlier)
        solution = self._solve(evidence, problem)
        theta = self.newton.anchor if self.newton else problem.frame.from_terms(solution.terms)
        if problem.loss.kind != losses.SQUARED and not self.newton:  # the prior hides dependence
            one_row = losses.unit_curvature(problem.loss.values)
            solution = replace(solution, dependent=solution.barely_known(one_row))
        if problem.loss.kind in (losses.SQUARED, losses.HUBER):
            spare_rows = evidence.rows - solution.rank
            cost = solution.factor.triangle[-1, -1] / spare_rows / 2 if spare_rows > 0.5 else 1e200
        curvature = evidence.triangle[0, 0] / evidence.rows if evidence.rows else 1.0
        noise = problem.loss.noise(cost, curvature)
        variances = np.square(solution.variance_root).sum(axis=1)
        return Estimate(theta, np.sqrt(variances * noise), solution, float(noise))

    def of_all_rows(self, problem: Problem) -> Floats | None:
        """The theta of a learner that never forgets, if this one has forgotten anything."""
        if self.forgotten is None:
            return None
        evidence = _summed(_summed(self.factor, self.earlier), self.forgotten)
        return problem.frame.from_terms(self._solve(evidence, problem).terms)

    def as_adaptive(self, problem: Problem) -> Adaptive:
        """What a diagonal method can keep of this."""
        frame, evidence = problem.frame, _summed(self.factor, self.earlier)
        shrunk = replace(problem, penalty=Penalty(l2=prior_of(problem.loss.values, 0.0)))
        rows, weights = evidence.as_rows()
        columns = rows[:, :-1]
        columns[:, frame.numbers] = frame.to_term_columns(columns)[:, frame.numbers]
        theta = frame.from_terms(self._solve(evidence, shrunk).terms)
        precision = (weights[:, None] * columns * columns).sum(axis=0)
        prior = prior_of(problem.loss.values, problem.penalty.l2)
        return Adaptive(theta=theta, precision=precision, prior=prior)

    def _solve(self, evidence: Factor, problem: Problem) -> Solution:
        solution = solve(evidence, problem.frame, problem.penalty)
        solution.terms[0] += self.offset or 0.0
        return solution

    def widen(self, at: int, count: int) -> None:
        for factor in filter(None, (self.factor, self.earlier, self.forgotten)):
            factor.widen(at, count)
        if self.newton:
            self.newton.anchor = widened(self.newton.anchor, at, count)
            self.newton.best = widened(self.newton.best, at, count)

    @classmethod
    def merged(cls, parts: Sequence[tuple[Self, Move]]) -> Self:
        first, first_move = parts[0]
        merged = cls(factor=Factor.empty(first_move.target.layout.size), offset=first.offset)
        for name in ("factor", "earlier", "forgotten"):
            for part, move in parts:
                if (factor := getattr(part, name)) is None:
                    continue
                rows, weights = factor.as_rows()
                response = rows[:, -1] + rows[:, 0] * ((part.offset or 0) - (first.offset or 0))
                total = getattr(merged, name) or Factor.empty(move.target.layout.size)
                total.take(np.column_stack((move.rows(rows[:, :-1]), response)), weights)
                total.largest[:-1] = np.maximum(total.largest[:-1], move.sums(factor.largest[:-1]))
                total.largest[-1] = max(total.largest[-1], factor.largest[-1])
                total.count += factor.count
                total.drop_rounding()
                setattr(merged, name, total)
        if first.newton and all(part.newton for part, _ in parts):
            anchor, best = map(first_move.theta, (first.newton.anchor, first.newton.best))
            merged.newton = first.newton.model_copy(update={"anchor": anchor, "best": best})
        return merged

    def scale(self, share: float) -> None:
        for factor in filter(None, (self.factor, self.earlier, self.forgotten)):
            factor.scale(share)

    def begin_epoch(self, repeats: bool, dataset_rows: int) -> None:
        """A row seen twice is not more evidence, so each epoch fills a fresh factor."""
        if repeats and self.earlier is None:
            self.forgotten = None
        if not repeats:
            self.go_live()
            self.earlier = self.factor if self.factor.rows else None
        self.factor = Factor.empty(len(self.factor.largest) - 1)

    def go_live(self) -> None:
        self.factor, self.earlier, self.newton = _summed(self.factor, self.earlier), None, None

    def end_epoch(self, problem: Problem, cost: float) -> Stride:
        """Take the Newton step, or halve the last one if it made things worse."""
        frame, loss, newton = problem.frame, problem.loss, self.newton
        proposal = frame.from_terms(self._solve(_summed(self.factor, self.earlier), problem).terms)
        if newton is None or loss.kind == losses.SQUARED:
            self.newton = Newton(anchor=proposal, best=proposal)
            return Stride(proposal, shortfall=0.0 if loss.kind == losses.SQUARED else math.inf)
        cost += problem.penalty.cost(frame.to_terms(newton.anchor))
        if self.earlier:
            cost += self._earlier_cost(self.earlier, problem, newton.anchor)
        blur = 1e-13 * np.abs(newton.anchor).sum()  # of a score: an exact fit's costs are rounding
        rounding = self.factor.rows * (blur * blur if loss.kind == losses.HUBER else blur)
        if not cost <= newton.best_cost * (1 + 1e-10) + rounding:
            newton.anchor, newton.reach = (newton.anchor + newton.best) / 2, newton.reach / 2
            return Stride(proposal, shortfall=math.inf)
        gained = newton.best_cost - cost
        reach = min(2 * newton.reach, 1.0)
        anchor = newton.anchor + reach * (proposal - newton.anchor)
        self.newton = Newton(anchor=anchor, best=newton.anchor, best_cost=cost, reach=reach)
        if loss.is_final:
            return Stride(proposal)
        if loss.kind == losses.HUBER or gained <= 1e-3 * cost + rounding:
            loss.refine()
            self.newton.best_cost = math.inf  # costs of different stages can't be compared
        return Stride(proposal, shortfall=math.inf)

    def _earlier_cost(self, earlier: Factor, problem: Problem, theta: Floats) -> float:
        rows, weights = earlier.as_rows()
        terms = problem.frame.to_terms(theta)
        terms[0] -= self.offset or 0.0
        errors = (problem.frame.to_term_columns(rows[:, :-1]) * terms).sum(axis=1) - rows[:, -1]
        return float((weights * errors * errors)[:-1].sum() / 2)

    def forget(self) -> None:
        """Keep one row's worth, so that what the new rows say nothing about stays as it was."""
        self.go_live()
        kept = 1 / max(self.factor.rows, 1.0)
        rest = self.factor.clone()
        rest.scale(1 - kept)
        self.forgotten = _summed(rest, self.forgotten)
        self.factor.scale(kept)


_NO_TRACKER = Tracker.empty()


def _summed(factor: Factor, other: Factor | None) -> Factor:
    if other is None:
        return factor
    total = factor.clone()
    total.add(other)
    return total


@kernel
def _update(
    triangle: Floats,
    largest: Floats,
    count: Floats,
    offset: float,
    anchor: Floats,
    deviations: Floats,
    loss: Floats,
    tracked: bool,
    corrections: Floats,
    status: Floats,
    work: Floats,
    first: int,
    scaled: Floats,
    shifted: Floats,
    indicators: Ints,
    gaps: Ints,
    target: Floats,
    weight: Floats,
    scores: Floats,
    costs: Floats,
) -> int:
    """Learn rows from `first` on, up to the end or a change. Returns the next row."""
    row, copy, least, spare = work[0], work[1], work[2], work[3]
    for i in range(first, len(target)):
        y, changed = target[i], False
        count[0] += 1
        _spread_out(row, largest, shifted[i], indicators[i], gaps[i])
        mean = triangle[0, -1] + offset
        if len(anchor) == 0 and loss[losses.KIND] == losses.SQUARED:
            row[-1] = y - offset
            familiar = rotate_in(triangle, largest, row, weight[i])
            score = y - row[-1]
        else:
            if len(anchor):
                score = touch = dot(anchor, scaled[i], indicators[i])
                follow_spread(loss, score - y, False)
            else:
                caution = _CAUTION * losses.unit_curvature(loss)
                for k in range(len(row) - 1):
                    scale = deviations[k] or largest[k] / 4 if 0 < k <= shifted.shape[1] else 1.0
                    copy[k], least[k] = row[k], caution * scale * scale
                score, variance = score_and_variance(triangle, copy, least, spare)
                score += offset
                follow_spread(loss, score - y, True)
                touch = settled_score(loss, score, y, variance * weight[i])
                if loss[losses.KIND] == losses.POISSON:  # or one outlier would drown all scores
                    score = min(score, math.log(2 * largest[-1] + 1))
                _outgrow_start(triangle, largest, count[0], loss)
            if loss[losses.KIND] == losses.POISSON:
                largest[-1] = max(largest[-1], y)
            _, slope, curvature = evaluate(loss, touch, y)
            row[-1] = touch - offset - slope / curvature
            familiar = rotate_in(triangle, largest, row, weight[i] * curvature)
        # With hardly more rows than terms the exact fit is wild, and the mean predicts better.
        if len(anchor) == 0 and familiar < 0.3 and count[0] < 5 * len(row):
            score = mean
        if tracked:
            score, changed = track(corrections, status, loss, scaled[i], indicators[i], score, y)
        if len(anchor) == 0 and loss[losses.KIND] == losses.LOGISTIC:
            score = min(max(score, -_CERTAIN), _CERTAIN)
        scores[i], costs[i] = score, evaluate(loss, score, y)[0]
        if changed:
            return i + 1
    return len(target)


@inlined
def _outgrow_start(triangle: Floats, largest: Floats, rows: float, loss: Floats) -> None:
    """Discount the first rows, whose parabolas touched the loss far from where theta will end.

    They count half each time that the rows double, until there is some evidence for each term:
    that takes long where a class or a tail is rare. They count far less once the spread has
    narrowed, since under the wider one outliers passed as data.
    """
    kind, tau, terms, kept = loss[losses.KIND], loss[losses.TAU], len(triangle) - 1, 1.0
    has_doubled = int(rows) & (int(rows) - 1) == 0 and rows > _YOUNG_EVIDENCE * terms
    if has_doubled and kind != losses.HUBER:
        evidence = rows * tau * (1 - tau) if kind == losses.QUANTILE else triangle[0, 0]
        kept = 0.5 if evidence < _YOUNG_EVIDENCE * terms else 1.0
    if kind >= losses.HUBER and rows < _YOUNG_ROWS + 20 * terms:
        largest[-1] = max(largest[-1], loss[losses.SPREAD])
        if largest[-1] > _NARROWING * loss[losses.SPREAD]:
            largest[-1], loss[losses.SEEN], kept = loss[losses.SPREAD], 0, _NARROWING**-2
    for k in range(len(triangle) if kept < 1 else 0):
        triangle[k, k] *= kept


@inlined
def _spread_out(
    row: Floats, largest: Floats, shifted: Floats, indicators: Ints, gaps: Ints
) -> None:
    row[0] = 1.0
    numbers, reach, rest = row[1:], largest[1:], row[1 + len(shifted) :]
    for j in range(len(shifted)):
        numbers[j] = shifted[j]
        reach[j] = max(reach[j], abs(shifted[j]))
    for j in range(len(rest)):
        rest[j] = 0.0
    for slots in (indicators, gaps):
        for slot in slots:
            if slot != ABSENT:
                row[slot] = largest[slot] = 1.0
