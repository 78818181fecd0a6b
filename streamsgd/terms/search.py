"""Forward selection of terms by the evidence that each gains for what it costs.

A candidate adds a term on a coarse grid, or refines one. Gains mostly shrink as the model grows, so
only the best candidate is judged again: Minoux's lazy greedy method (1978).
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streamsgd.terms.batch import BatchFit
from streamsgd.terms.screening import Screen, with_kinks
from streamsgd.terms.summands import Axes, Summand
from streamsgd.terms.variables import Labelled, Numeric, Variable, Variables

log = logging.getLogger(__name__)

_CURVE_KNOTS, CYCLE_KNOTS = 20, 25
_PAIR_KNOTS, _CROSS_KNOTS, _CROSS_LABELS = 7, 5, 13  # to begin with
_MOST_KNOTS, _MOST_AXES, _LARGEST_TERM, _ROWS_A_CELL = 49, 3, 700, 3
_MOST_NON_ZEROS, _CELLS_A_NON_ZERO = 96, 8  # what a row costs, and its worth in cells
_CURVES, _POOL, _MOST_POOL = 32, 20, 64  # columns that may get a curve, and that may be crossed
_SHORTLIST, _STEPS_A_ROUND, _PATIENCE, _MOST_LOOKS = 10, 6, 3, 200
# In evidence. A needless term is shrunk and does little harm, so it need not be likely to be real.
_LEAST_PRICE, _DISCOUNT = 1.5, 2.5
_NEAR_ENOUGH = 0.7  # to the best merit
_LONG_SAMPLE = 10_000  # rows, from which a search takes long enough to show progress
_UNSEEN = 10.0  # rows' worth of belief that a cycle is as the sample found it


@dataclass(eq=False)
class Candidate:
    axes: Axes
    counts: tuple[int, ...] = ()  # the knots or labels that were asked of each axis of a cross
    old: Summand | None = None  # which it replaces
    gain: float = 0.0  # less its price
    merit: float = math.inf

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)


def candidate_for(variables: Sequence[Variable]) -> Candidate:
    """Of one column by itself, or of the coarsest cross of several."""
    first, *others = variables
    if others:
        counts = tuple(_first_count(variable, len(variables)) for variable in variables)
        return Candidate(tuple(v.axis(n) for v, n in zip(variables, counts, strict=True)), counts)
    if isinstance(first, Labelled):
        return Candidate((first.axis(first.levels),))
    if first.period:
        return Candidate((first.axis(CYCLE_KNOTS),))
    # It reaches the extremes, so that it can undo the number's line there.
    knots = np.union1d(first.knots(_CURVE_KNOTS), first.distinct[0][[0, -1]])
    return Candidate((first.axis_at(knots),))


def _first_count(variable: Variable, axes: int) -> int:
    if isinstance(variable, Labelled):
        return _CROSS_LABELS
    return _PAIR_KNOTS if axes == 2 or variable.period else _CROSS_KNOTS


def given_summand(candidate: Candidate, variables: Variables) -> Summand:
    """For a term that the model gets whatever the evidence."""
    summand = Summand(variables.design(candidate.axes), candidate.axes)
    if any(variables.named[column].is_unseen for column in summand.columns):
        summand.is_tuned, summand.strengths = False, summand.strengths * _UNSEEN
    return summand


class Selection:
    def __init__(self, variables: Variables, fit: BatchFit, most_cells: int) -> None:
        self._variables, self._fit = variables, fit
        self._most_cells = min(most_cells, self._cells + 100 + len(fit.weights) // _ROWS_A_CELL)
        self._candidates: list[Candidate] = []
        self._tried: set[frozenset[str]] = set()
        self._rivals = dict[int, int]()  # by its axes, the terms that one is picked from
        self._looks = 0
        self.sure_gain = 0.0  # of the terms that are likely to be real

    def insist(self, candidates: Sequence[Candidate]) -> None:
        summands = [given_summand(candidate, self._variables) for candidate in candidates]
        self._fit.change(summands)
        self._fit.settle(2, steps=3)
        for candidate, summand in zip(candidates, summands, strict=True):
            self._candidates += self._finer(candidate, summand)

    def find_curves(self) -> None:
        numbers = [
            n for n in self._variables.numbers if n.levels > 2 and not (n.period or n.is_time)
        ]
        self._rivals[1] = len(numbers)
        if len(numbers) > _CURVES:
            scores = Screen(numbers).alone(self._fit)
            numbers = [numbers[k] for k in np.argsort(-scores)[:_CURVES]]
        self._candidates += [candidate_for([number]) for number in numbers]
        self._climb()

    def find_crosses(self) -> None:
        variables = [v for v in self._variables.named.values() if v.can_be_crossed]
        if len(variables) < 2:
            return
        screen, self._looks, misses = Screen(self._pool(variables)), 0, 0
        while self._looks < _MOST_LOOKS and misses < _PATIENCE:
            pairs = sum(len(summand.axes) == 2 for summand in self._fit.summands)
            self._rivals |= {2: math.comb(len(variables), 2), 3: len(variables) * pairs}
            for columns in self._shortlist(screen):
                self._candidates.append(candidate_for([v for v in variables if v.name in columns]))
            misses += not self._climb(_STEPS_A_ROUND)
        self._candidates.clear()

    def place_knots(self) -> None:
        """And make any other refinement that is a candidate."""
        for summand in self._fit.summands:
            number = self._variables.named[summand.columns[0]] if len(summand.axes) == 1 else None
            if isinstance(number, Numeric) and summand.is_tuned:
                axis = with_kinks(self._variables, number, summand.axes[0], self._fit)
                self._candidates += [Candidate((axis,), old=summand)] * (axis != summand.axes[0])
        self._looks = 0
        while self._climb(_STEPS_A_ROUND):
            pass

    def prune(self) -> None:
        """Drop the terms that later ones have made needless."""
        while losses := {summand: self._fit.loss(summand) for summand in self._chosen}:
            summand = min(losses, key=losses.__getitem__)
            if losses[summand] > _LEAST_PRICE / 2:
                return
            self._fit.change([], summand)

    @property
    def _chosen(self) -> list[Summand]:
        summands = self._fit.summands
        return [
            s for s in summands if s.axes[1:] or any(a.knots and not a.is_cycle for a in s.axes)
        ]

    @property
    def _cells(self) -> int:
        return sum(summand.size for summand in self._fit.summands if summand.axes)

    def _climb(self, most_steps: float = math.inf) -> bool:
        """Take up the best candidates. Returns whether there were any."""
        steps = 0
        while self._candidates and steps < most_steps and self._looks < _MOST_LOOKS:
            best = max(self._candidates, key=lambda candidate: candidate.merit)
            self._candidates.remove(best)
            if not (summand := self._judged(best)):
                continue
            if any(best.merit < other.merit * _NEAR_ENOUGH for other in self._candidates):
                self._candidates.append(best)
                continue
            if best.old:
                summand.inherit(best.old)
                self._candidates = [c for c in self._candidates if c.old is not best.old]
            self._fit.change([summand], best.old)
            self._candidates += self._finer(best, summand)
            self.sure_gain += max(best.gain - _DISCOUNT, 0)
            steps += 1
        if steps:
            self._fit.settle(1)
            if len(self._fit.weights) >= _LONG_SAMPLE:
                found = len(self._chosen), self._cells
                log.info("Choosing terms: %d so far, with %d coefficients", *found)
        return steps > 0

    def _judged(self, candidate: Candidate) -> Summand | None:
        """Its summand, if that is affordable and gains more than its price."""
        old, axes = candidate.old, candidate.axes
        cells = candidate.size - (old.size if old else 0)
        non_zeros = 0 if old else _non_zeros(axes)
        spare = max(_MOST_NON_ZEROS - sum(_non_zeros(s.axes) for s in self._chosen), 0)
        is_too_large = candidate.size > _LARGEST_TERM or self._cells + cells > self._most_cells
        if is_too_large or non_zeros > spare:
            return None
        self._looks += 1
        summand = Summand(self._variables.design(axes), axes)
        candidate.gain = self._fit.gain(summand) - (_LEAST_PRICE if old else self._price(len(axes)))
        candidate.merit = candidate.gain / math.sqrt(cells + _CELLS_A_NON_ZERO * non_zeros)
        return summand if candidate.gain > 0 else None

    def _price(self, axes: int) -> float:
        """From the odds against one more term, which Scott and Berger (2010) take from the data."""
        chosen = sum(len(summand.axes) == axes for summand in self._chosen)
        return max(math.log(self._rivals[axes] / (chosen + 1)) - _DISCOUNT, _LEAST_PRICE)

    def _finer(self, candidate: Candidate, summand: Summand) -> Iterator[Candidate]:
        """With a knot between each two of one axis, or twice its labels."""
        for k, count in enumerate(candidate.counts):
            axes, counts = list(candidate.axes), list(candidate.counts)
            counts[k] = 2 * count - 1
            axes[k] = self._variables.named[axes[k].column].axis(counts[k])
            if axes[k].size > candidate.axes[k].size and count < _MOST_KNOTS and summand.is_tuned:
                yield Candidate(tuple(axes), tuple(counts), summand)

    def _pool(self, variables: list[Variable]) -> list[Variable]:
        """The columns that may be crossed: those with a curve, or in a promising pair."""
        haste = Variables.MOST_ROWS / len(self._fit.weights)  # a screen costs rows times pairs
        most = min(int(_POOL * math.sqrt(haste)), _MOST_POOL)
        if len(variables) <= most:
            return variables
        scores = np.triu(Screen(variables, 1).pairs(self._fit), 1)
        merits = np.maximum(scores.max(axis=0), scores.max(axis=1))
        curved = {summand.columns[0] for summand in self._chosen}
        merits += [np.median(merits) * (variable.name in curved) for variable in variables]
        return [variables[k] for k in sorted(np.argsort(-merits)[:most])]

    def _shortlist(self, screen: Screen) -> list[frozenset[str]]:
        """Untried pairs, and crosses of the model with one more column."""
        rows = dict(zip(((name,) for name in screen.names), screen.pairs(self._fit), strict=True))
        crosses = [
            summand.columns for summand in self._chosen if 1 < len(summand.axes) < _MOST_AXES
        ]
        parents = [*rows.items(), *((c, screen.with_cross(self._fit, c)) for c in crosses)]
        scores = {
            frozenset((*parent, name)): score
            for parent, row in parents
            for name, score in zip(screen.names, row.tolist(), strict=True)
            if name not in parent
        }
        best = sorted((c for c in scores if c not in self._tried), key=lambda c: -scores[c])
        self._tried.update(best[:_SHORTLIST])
        return best[:_SHORTLIST]


def _non_zeros(axes: Axes) -> int:
    """In a row. A number with two values is always at a knot."""
    return 1 << sum(len(axis.knots) > 2 for axis in axes)
