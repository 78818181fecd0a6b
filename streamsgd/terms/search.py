"""Forward selection of terms by the evidence that each gains for what it costs.

A move adds a term on a coarse grid, or refines one. Gains mostly shrink as the model grows, so only
the best move is judged again: Minoux's lazy greedy method (1978).
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from streamsgd.terms.pieces import Axes, Piece
from streamsgd.terms.posterior import Posterior
from streamsgd.terms.screening import Screen, with_kinks
from streamsgd.terms.variables import Labelled, Numeric, Variable, Variables

log = logging.getLogger(__name__)

CURVE_KNOTS, CROSS_KNOTS, CYCLE_KNOTS, CROSS_LABELS = 16, 4, 7, 13
_MOST_KNOTS, _LARGEST_TERM = 49, 700
_LEAST_GAIN = 3.0  # of evidence: odds of 20 to 1
_MOST_WIDTH, _CELLS_A_NON_ZERO = 110, 8
_POOL, _CURVES, _SHORTLIST, _MOVES_A_ROUND = 20, 32, 10, 6
_MOST_LOOKS, _MOST_AXES = 300, 3


@dataclass(eq=False)
class Proposal:
    axes: Axes
    counts: tuple[int, ...] = ()  # the knots or labels that were asked of each axis of a cross
    old: Piece | None = None  # which it replaces
    gain: float = 0.0
    merit: float = math.inf


class Selection:
    def __init__(self, variables: Variables, fit: Posterior, most_cells: int) -> None:
        self._variables, self._fit, self._most_cells = variables, fit, most_cells
        self._moves: list[Proposal] = []
        self._tried: set[frozenset[str]] = set()
        self._looks = 0
        self.gained = 0.0  # of evidence

    def curve(self, number: Numeric) -> Proposal:
        if number.period:
            return Proposal((number.axis(25),))
        knots = np.union1d(number.knots(CURVE_KNOTS), number.distinct[0][[0, -1]])
        return Proposal((number.axis_at(knots),))

    def cross(self, columns: Iterable[str]) -> Proposal:
        variables = [self._variables.named[column] for column in columns]
        counts = tuple(
            CROSS_LABELS if isinstance(v, Labelled) else CYCLE_KNOTS if v.period else CROSS_KNOTS
            for v in variables
        )
        return Proposal(tuple(v.axis(n) for v, n in zip(variables, counts, strict=True)), counts)

    def find_curves(self) -> None:
        numbers = [n for n in self._variables.numbers if n.levels > 2 and not n.period]
        if len(numbers) > _CURVES:
            scores = Screen(numbers).scores(self._fit, ())
            numbers = [numbers[k] for k in np.argsort(-scores)[:_CURVES]]
        self._moves += map(self.curve, numbers)
        self.climb()

    def find_crosses(self, variables: list[Variable]) -> None:
        if len(variables) < 2:
            return
        screen, misses = Screen(self._pool(variables)), 0
        while self._looks < _MOST_LOOKS and misses < 1:
            self._moves += map(self.cross, self._shortlist(screen))
            misses += not self.climb(_MOVES_A_ROUND)

    def place_knots(self) -> None:
        for piece in self._fit.pieces:
            number = self._variables.named[piece.columns[0]] if len(piece.axes) == 1 else None
            if isinstance(number, Numeric) and piece.is_tuned:
                axis = with_kinks(self._variables, number, piece.axes[0], self._fit)
                self._moves += [Proposal((axis,), old=piece)] * (axis != piece.axes[0])
        self.climb()

    def climb(self, most_moves: float = math.inf) -> int:
        """Make the best moves. Returns how many."""
        made = 0
        while self._moves and made < most_moves:
            move = max(self._moves, key=lambda move: move.merit)
            self._moves.remove(move)
            piece = self._judged(move)
            if piece is None:
                continue
            if move.merit < max((other.merit for other in self._moves), default=0) * 0.7:
                self._moves.append(move)
            else:
                self.make(move, piece)
                made += 1
                self.gained += move.gain - _LEAST_GAIN
        if made:
            self._fit.settle(1)
            terms, cells = len(self._fit.pieces) - 2, self._cells
            log.info("Choosing terms: %d so far, with %d coefficients.", terms, cells)
        return made

    def piece(self, move: Proposal) -> Piece:
        return Piece(self._variables.design(move.axes), move.axes)

    def make(self, move: Proposal, piece: Piece) -> None:
        if move.old:
            piece.inherit(move.old)
            self._moves = [other for other in self._moves if other.old is not move.old]
        self._fit.change(piece, move.old)
        self._moves += self._finer(move, piece)

    def prune(self) -> None:
        """Drop the terms that later ones have made needless."""
        while True:
            losses = {p: loss for p, loss in self._fit.losses() if self._is_optional(p)}
            if not losses or min(losses.values()) > _LEAST_GAIN / 3:
                return
            piece = min(losses, key=losses.__getitem__)
            self._moves = [move for move in self._moves if move.old is not piece]
            self._fit.change(old=piece)

    def _is_optional(self, piece: Piece) -> bool:
        return len(piece.axes) > 1 or any(a.knots and not a.is_cycle for a in piece.axes)

    @property
    def _cells(self) -> int:
        return sum(piece.size for piece in self._fit.pieces if piece.axes)

    def _judged(self, move: Proposal) -> Piece | None:
        """Its piece, if that is affordable and gains enough."""
        size = math.prod(axis.size for axis in move.axes)
        cells = size - (move.old.size if move.old else 0)
        if size > _LARGEST_TERM or self._cells + cells > self._most_cells:
            return None
        piece = self.piece(move)
        width = 0 if move.old else piece.width
        if width and width + sum(p.width for p in self._fit.pieces if p.axes) > _MOST_WIDTH:
            return None
        self._looks += 1
        gain = move.gain = self._fit.gain(piece)
        move.merit = gain / math.sqrt(cells + _CELLS_A_NON_ZERO * width)
        return piece if gain > _LEAST_GAIN else None

    def _finer(self, move: Proposal, piece: Piece) -> Iterator[Proposal]:
        """With a knot between each two of one axis, or twice its labels."""
        for k, (axis, count) in enumerate(zip(move.axes, move.counts, strict=False)):
            finer = self._variables.named[axis.column].axis(2 * count - 1)
            if axis.size < finer.size and count < _MOST_KNOTS:
                axes = (*move.axes[:k], finer, *move.axes[k + 1 :])
                yield Proposal(
                    axes, (*move.counts[:k], 2 * count - 1, *move.counts[k + 1 :]), piece
                )

    def _pool(self, variables: list[Variable]) -> list[Variable]:
        """The columns that may be crossed."""
        if len(variables) <= _POOL:
            return variables
        screen = Screen(variables, 1)
        scores = np.array([screen.scores(self._fit, [name]) for name in screen.names])
        np.fill_diagonal(scores, 0)
        return [variables[k] for k in sorted(np.argsort(-scores.max(axis=1))[:_POOL])]

    def _shortlist(self, screen: Screen) -> list[list[str]]:
        crosses = [p.columns for p in self._fit.pieces if 1 < len(p.axes) < _MOST_AXES]
        scores: dict[frozenset[str], float] = {}
        for parent in [(name,) for name in screen.names] + crosses:
            for name, score in zip(screen.names, screen.scores(self._fit, parent), strict=True):
                if (
                    name not in parent
                    and (columns := frozenset((*parent, name))) not in self._tried
                ):
                    scores[columns] = score
        best = sorted(scores, key=lambda columns: -scores[columns])[:_SHORTLIST]
        self._tried.update(best)
        return [[name for name in screen.names if name in columns] for columns in best]
