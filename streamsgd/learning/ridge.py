"""The batch ridge fit to a wide model's evidence, with the shrinkage that the evidence favours.

Newton steps, each by preconditioned conjugate gradients, take turns with MacKay's (1992) update of
the prior's precision, also known as Fellner-Schall. Each column of categories has its own, and so
have the dense numbers and the sparse ones. The prior of curves and crosses is that of their terms.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Floats, inlined, kernel
from streamsgd.learning import losses
from streamsgd.learning.coordinates import FACTOR
from streamsgd.learning.corner import Corner
from streamsgd.learning.evidence import EXAMPLE, KIND, LEVEL, PARABOLA, TARGET, WEIGHT, Evidence
from streamsgd.learning.layout import COLUMN, Layout
from streamsgd.learning.optimizer import Problem
from streamsgd.learning.sums import Sums
from streamsgd.learning.vectors import inner

# A row is young while its score's variance is over this share of the noise. Only then does the
# theta at which it enters the sums matter.
YOUNG = 1 / 16
_MOST_STEPS, _MOST_HALVINGS, _MOST_DIRECTIONS = 12, 30, 100
_SOLVED = 1e-3  # the share of one row's noise that conjugate gradients may leave to be gained
_STILL, _SETTLED = 2e-3, 1.03  # the gain of a last step, and the ratio by which a shrinkage moves
_LEAST_SHRINKAGE = 1e-9
INTERCEPTS_PRIOR = 0.01  # in rows; it keeps a score finite while all targets are 0


def groups_of(layout: Layout) -> list[str]:
    """What shares a shrinkage. All but the last are in the order of the columns' counts."""
    return ["sparse", *(f"{column}=" for column in layout.labels), "dense"]


@inlined
def least_curvature(loss: Floats) -> float:
    """A row that bends little where theta is now may bend this much nearby."""
    return losses.evaluate(loss, 0.0, 0.0)[2]


class _Iterate(NamedTuple):
    theta: Floats
    pull: Floats  # of all the evidence, without the prior
    squares: float  # twice its cost
    rows: Floats  # the cost, slope and curvature of each row of the buffer


class Ridge:
    """A shrinkage is a prior's precision, in rows. The prior's mean is `centre`, or else 0."""

    def __init__(
        self,
        evidence: Evidence,
        problem: Problem,
        shrinkage: Mapping[str, float],
        centre: Floats | None,
    ) -> None:
        coordinates, core = problem.coordinates, evidence.sums.core
        layout, factors = coordinates.layout, coordinates.units[FACTOR]
        self._evidence, self._layout, self._loss = evidence, layout, problem.loss
        self._design, self._centre = evidence.design(coordinates), 0.0 if centre is None else centre
        self._mean_weight = evidence.weight / evidence.rows if evidence.rows else 1.0
        self._unit = self._mean_weight * losses.unit_curvature(problem.loss.values)

        names, self._groups = groups_of(layout), layout.links[COLUMN].copy()
        self._groups[:core] = len(names) - 1
        self._groups += len(names) * (self._centre != 0)
        self._names = names + [f"{name} as it was" for name in names]
        self._shrinkage = np.array([shrinkage.get(name, 1.0) for name in self._names])

        # The prior is on standardised numbers whatever the settings, and `l2` on the slots.
        self._spreads = coordinates.scaler.deviations()
        self._spreads[core:] *= factors[core:]
        self._spreads[layout.first_indicator :] = 1.0
        self._spreads[layout.cells] = self._spreads[layout.cycles] = 0.0
        self._spreads *= self._spreads
        self._is_free = self._spreads > 0
        self._is_free[0] = self._is_free[layout.cells] = True
        self._of_cells = None
        if layout.basis:
            rows, columns, values = layout.basis.prior
            self._of_cells = rows, columns, values * self._unit
        self._l2 = np.where(self._spreads > 0, problem.penalty.ridge(self._mean_weight), 0.0)
        self._l2[:core] /= np.where(factors[:core] > 0, factors[:core] ** 2, 1.0)
        if problem.loss.traits.is_unitless:
            self._l2[0] = INTERCEPTS_PRIOR * self._unit

    @property
    def prior(self) -> Floats:
        prior: Floats = self._shrinkage[self._groups] * self._unit * self._spreads + self._l2
        return prior

    def _prior_times(self, theta: Floats) -> Floats:
        product, cells = self.prior * theta, self._layout.cells
        if self._of_cells:
            rows, columns, values = self._of_cells
            product[cells] = np.bincount(rows, values * theta[cells][columns])
        return product

    def penalty(self, theta: Floats) -> float:
        apart = theta - self._centre
        return inner(self._prior_times(apart), apart) / 2

    def cost(self, theta: Floats) -> float:
        return self._point(theta).squares / 2

    def solve(self, theta: Floats) -> Floats:
        """Afterwards `gain` is by how much the first step lowered the cost, beside the noise."""
        point, gains = self._point(np.where(self._is_free, theta, 0.0)), list[float]()
        core = self._evidence.sums.core
        for steps in range(1, _MOST_STEPS + 1):
            if steps == 1 or (gains[-1] > _STILL and not self._loss.traits.is_quadratic):
                self._blocks = self._blocks_at(point)
                self._corner = Corner(self._blocks, self._layout.cells, self._of_cells)
            self._corner.finish(self.prior[:core], self._is_free[:core])
            before, point = point, self._stepped(point)
            noise, gain = self._noise(point), self._objective(before) - self._objective(point)
            gains.append(2 * gain / noise / max(self._evidence.rows, 1.0))
            favoured = self._favoured(point.theta, noise)
            change = np.maximum(favoured / self._shrinkage, self._shrinkage / favoured).max()
            if (gains[-1] <= _STILL and change < _SETTLED) or steps == _MOST_STEPS:
                break
            self._shrinkage = favoured
        self._solution, self.gain = point, gains[0]
        return point.theta

    # After `solve`

    @property
    def shrinkage(self) -> dict[str, float]:
        used = np.unique(self._groups[(self._blocks.diagonal > 0) & (self._spreads > 0)])
        return {self._names[group]: self._shrinkage.item(group) for group in used}

    @property
    def precision(self) -> Floats:
        """Of each slot by itself, with the core centred; 0 for those that no row has had."""
        sums, own = self._blocks, self._blocks.diagonal.copy()
        totals = sums.lower[1:, 0]
        own[1 : sums.core] = (own[1 : sums.core] - totals * (totals / (own[0] or 1.0))).clip(0)
        if self._of_cells:
            rows, columns, values = self._of_cells
            own[self._layout.cells] += values[rows == columns]
        return np.where(self._is_free & (sums.diagonal > 0), own + self.prior, 0.0)

    @property
    def crowding(self) -> Floats:
        """How many of the core's numbers each is as good as: its summed squared correlations.

        Steps that each took by its own precision would together overshoot by so much.
        """
        sums, precision = self._blocks, self.precision[: self._blocks.core]
        totals, scales = sums.lower[:, 0], 1 / np.sqrt(np.where(precision > 0, precision, np.inf))
        centred = np.tril(sums.lower - np.outer(totals, totals / (precision[0] or 1.0)), -1)
        squares = np.square(centred * scales * scales[:, None])
        squares[:, 0] = 0.0
        crowding: Floats = 1 + squares.sum(axis=0) + squares.sum(axis=1)
        return crowding

    @property
    def core_variances(self) -> Floats:
        variances: Floats = np.square(self._corner.root).sum(axis=0)
        return variances

    def fold(self, everything: bool) -> None:
        """Move to the sums the buffer's rows that are no longer young, and more if it is full."""
        evidence, design, (theta, _, _, rows) = self._evidence, self._design, self._solution
        evidence.sums.choose_leader(self._layout, self._blocks.diagonal > 0, theta)
        if not len(buffer := evidence.buffer):
            return
        is_kept = np.zeros(len(buffer), bool)
        if not everything:
            youth = self._youth()
            is_parabola = buffer[:, KIND] == PARABOLA
            youth[is_parabola] = youth[is_parabola].sum() / max(is_parabola.sum(), 1)
            is_full = evidence.room < len(evidence.table) + len(evidence.pairs) >> 2
            is_kept = youth > max(YOUNG, float(np.median(youth)) if is_full else 0.0)
        costs, slopes, curvatures = rows * ~is_kept
        pull, squares = evidence.sums.at(theta)
        evidence.sums.add(design, curvatures * (buffer[:, KIND] != LEVEL), self._layout)
        pull -= design.summed(slopes, len(theta))
        evidence.sums.touch(theta, pull, squares + 2 * float(costs.sum()))
        evidence.keep(is_kept)

    def _youth(self) -> Floats:
        """0 for the rows that the sums take exactly."""
        design, buffer, precision = self._design, self._evidence.buffer, self.precision
        variances = np.divide(1, precision, out=np.zeros(len(precision)), where=precision > 0)
        totals = self._blocks.lower[:, 0] / (precision[0] or 1.0)
        centred = design.numbers - design.numbers[:, :1] * totals
        squared = design._replace(numbers=centred**2, values=design.values**2)
        one_row = buffer[:, WEIGHT] * least_curvature(self._loss.values)
        youth: Floats = squared.times(variances) * np.maximum(self._solution.rows[2], one_row)
        if self._loss.traits.is_quadratic:
            follows = ~self._evidence.sums.crossed(self._layout)
            youth *= squared.times(follows.astype(float)) > 0
        return np.where(buffer[:, KIND] == LEVEL, 0.0, youth)

    # The steps

    def _point(self, theta: Floats) -> _Iterate:
        buffer, scores = self._evidence.buffer, self._design.times(theta)
        rows = np.empty((3, len(buffer)))
        _evaluate(self._loss.values, buffer, scores, rows)
        pull, squares = self._evidence.sums.at(theta)
        pull -= self._design.summed(rows[1], len(theta))
        return _Iterate(theta, pull, squares + 2 * float(rows[0].sum()), rows)

    def _objective(self, point: _Iterate) -> float:
        return point.squares / 2 + self.penalty(point.theta)

    def _blocks_at(self, point: _Iterate) -> Sums:
        """The corner of the whole curvature that has the core and the cells, and its diagonal."""
        sums = self._evidence.sums
        corner = {"below": sums.below[: sums.core**2], "leader": None}
        blocks = sums.model_copy(update=corner).clone()
        blocks.add(self._design, point.rows[2], self._layout)
        return blocks

    def _stepped(self, point: _Iterate) -> _Iterate:
        step, objective = self._newton_step(point), self._objective(point)
        for _ in range(_MOST_HALVINGS):
            reached = self._point(point.theta + step)
            if self._objective(reached) <= objective + 1e-12 * abs(self._evidence.sums.squares):
                return reached
            step /= 2
        return point

    def _newton_step(self, point: _Iterate) -> Floats:
        design, sums, own = self._design, self._evidence.sums, self._blocks.diagonal + self.prior
        inverses = 1 / np.where(self._spreads > 0, own, np.inf)

        def preconditioned(pull: Floats) -> Floats:
            step = pull * inverses
            self._corner.solve(pull, step)
            return step

        left, step = point.pull - self._prior_times(point.theta - self._centre), np.zeros(len(own))
        direction = preconditioned(left)
        length, enough = inner(left, direction), _SOLVED * self._noise(point)
        for _ in range(_MOST_DIRECTIONS):
            bent = design.summed(design.times(direction) * point.rows[2], len(step))
            bent += sums.times(direction) + self._prior_times(direction)
            if not 0 < (curvature := inner(direction, bent)) < np.inf:
                break
            step += length / curvature * direction
            left -= length / curvature * bent
            downhill = preconditioned(left)
            before, length = length, inner(left, downhill)
            if length <= enough:
                break
            direction = downhill + length / before * direction
        return step

    def _noise(self, point: _Iterate) -> float:
        """What turns inverse precision into variance."""
        evidence, loss = self._evidence, self._loss
        cost = max(self._objective(point), 1e-14 * abs(evidence.sums.squares))
        cost /= max(evidence.rows - 1, 1.0) * self._mean_weight
        curvature = self._blocks.diagonal.item(0) / (evidence.weight or 1.0) or 1.0
        noise = min(loss.noise(cost, curvature), (loss.threshold or np.inf) ** 2)
        return max(noise * self._mean_weight, 1e-300)

    def _favoured(self, theta: Floats, noise: float) -> Floats:
        """Each group's shrinkage: how many effects are well determined, over their squares.

        It counts one more effect, as large as the noise, so that none is shut out for good.
        """
        core, groups, prior, count = self._blocks.core, self._groups, self.prior, len(self._names)
        seen = np.where(self._spreads > 0, self._blocks.diagonal, 0.0)
        known = np.where(seen[:core] > 0, 1 - prior[:core] * self.core_variances, 0.0)
        rows, pairs = max(self._evidence.rows, 1.0), np.flatnonzero(seen[core:]) + core
        own, groups_of_pairs, prior = seen[pairs], groups[pairs], prior[pairs]
        # What other features leave uncertain is noise to a pair: the cavity method. A row has
        # only one category of a column, so those are no noise to each other.
        is_column, worths = np.arange(count) % (count // 2) > 0, np.ones(count)
        for _ in range(8):
            precision = worths[groups_of_pairs] * own + prior
            unsure = np.bincount(groups_of_pairs, own / precision, count) / rows
            unsure /= np.maximum(1 - is_column * worths * unsure, 1e-3)  # without the row itself
            worths = 1 / (1 + unsure.sum() + known.sum() / rows - unsure * is_column)
        worth = worths[groups_of_pairs]
        shares = worth * own / (worth * own + prior)
        of_core = np.bincount(groups[:core], known, count) + 1
        effects = of_core + np.bincount(groups_of_pairs, shares, count)
        squares = np.bincount(groups, (theta - self._centre) ** 2 * self._spreads, count)
        old, new = 1 / self._shrinkage, (squares * self._unit / noise + 1) / effects
        # That creeps where each effect is barely known. There, go half as far as Fisher scoring.
        fisher = of_core + np.bincount(groups_of_pairs, shares * np.minimum(2 * shares, 1), count)
        new = np.clip(old + (new - old) * effects / fisher, new / 2, 1 / _LEAST_SHRINKAGE)
        return np.where(np.bincount(groups, seen, count) > 0, 1 / new, self._shrinkage)


@kernel
def _evaluate(loss: Floats, buffer: Floats, scores: Floats, rows: Floats) -> None:
    for i, score in enumerate(scores):
        target, weight = buffer[i, TARGET], buffer[i, WEIGHT]
        cost, slope, curvature = (score - target) ** 2 / 2, score - target, 1.0
        if buffer[i, KIND] == EXAMPLE:
            cost, slope, curvature = losses.evaluate(loss, score, target)
        rows[0, i], rows[1, i], rows[2, i] = weight * cost, weight * slope, weight * curvature
