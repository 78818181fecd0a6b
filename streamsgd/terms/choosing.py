"""From a sample, and "auto" or a written text, to the terms that a plan commits."""

import math

import numpy as np
from scipy import sparse

from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.learning.terms import Terms
from streamsgd.terms.pieces import Piece
from streamsgd.terms.posterior import Posterior
from streamsgd.terms.response import Response
from streamsgd.terms.sample import Sample
from streamsgd.terms.search import Selection
from streamsgd.terms.text import AUTO, LINEAR, Written, columns_in, parsed
from streamsgd.terms.variables import Labelled, Numeric, Variables

_MOST_LINES, _MOST_COLUMNS, _NARROW = 512, 40, 100
_UNSEEN = 10.0  # rows' worth of belief that a cycle is as the sample found it
_WORTHWHILE, _WORTHWHILE_A_ROW = 4.0, 0.001  # of evidence, to give up the linear model


def choose(sample: Sample, text: str) -> Terms:
    none = Terms(bags=tuple(sample.bags), cycles=tuple(sample.cycles))
    if text.strip() == LINEAR:
        return none
    is_auto, variables = text.strip() == AUTO, Variables(sample)
    written = [term for term in parsed(text) if _is_usable(term, variables)]
    most_cells = sample.most_cells
    own = _own_terms(variables, most_cells // 2, columns_in(text))
    fit = _linear_fit(sample, variables, own)
    search = Selection(variables, fit, most_cells)
    named = variables.named
    moves = [search.curve(n) for n in variables.numbers if n.period and is_auto]
    for term in written:
        first = named[term.columns[0]]
        if len(term.columns) > 1:
            moves.append(search.cross(term.columns))
        elif isinstance(first, Numeric) and (term.is_curve or first.period):
            moves.append(search.curve(first))
    cells = sum(own.values()) + sum(math.prod(a.size for a in move.axes) for move in moves)
    if cells > most_cells and not is_auto:
        raise UsageError(
            f"The terms need {cells:,} coefficients, and a model can have {most_cells:,}. "
            "Leave some out, or raise --max-terms."
        )
    for move in moves:
        piece = search.piece(move)
        if any(named[column].is_unseen for column in piece.columns):
            piece.is_tuned, piece.strengths = False, piece.strengths * _UNSEEN
        else:
            fit.gain(piece)
            piece.strengths = piece.strengths.clip(max=100)
        search.make(move, piece)
    if is_auto:
        search.find_curves()
        search.place_knots()
        search.find_crosses(
            [
                v
                for v in named.values()
                if v.levels > 1 and not v.is_unseen
                if isinstance(v, Numeric) or (v.name in own and not v.is_bag)
            ]
        )
        search.place_knots()
    else:
        fit.settle(2)
        search.place_knots()
        search.climb()
    fit.settle(2, 3)
    if is_auto:
        search.prune()
        enough = max(_WORTHWHILE, _WORTHWHILE_A_ROW * len(variables.target))
        if search.gained < enough and not (sample.bags or sample.cycles):
            return none
    elif not moves and not any(name in own for name in columns_in(text)):
        return none
    terms = sorted((p.term() for p in fit.pieces if p.axes), key=lambda term: len(term.axes))
    return none.model_copy(update={"terms": tuple(terms)})


def _is_usable(term: Written, variables: Variables) -> bool:
    """A mistake is refused. A column that has yet to show any values only has to wait."""
    for column in term.columns:
        variable, name = variables.named.get(column), quoted(column)
        if column in variables.rare_names:
            if len(term.columns) > 1 or term.is_curve:
                raise UsageError(f"In the terms, {name} is in too few rows for more than a line.")
            return False
        if variable is None:
            known = suggestion(column, [*variables.named, *variables.rare_names])
            raise UsageError(f"In the terms, {name} is not a feature of the model. {known}")
        if isinstance(variable, Labelled) and term.is_curve:
            raise UsageError(f"In the terms, {name} is not a number, so it can't have a curve.")
        if isinstance(variable, Labelled) and variable.is_bag and len(term.columns) > 1:
            raise UsageError(f"In the terms, {name} has many labels a row, so it can't be crossed.")
    return all(variables.named[column].levels for column in term.columns)


def _own_terms(variables: Variables, cells: int, wanted: list[str]) -> dict[str, int]:
    """How many labels of each column get exact sums. The narrowest columns come first."""
    sizes = {}
    eligible = [
        column
        for column in variables.labelled
        if column.levels and (column.levels <= _NARROW or column.is_bag or column.name in wanted)
    ]
    eligible.sort(key=lambda column: (column.name not in wanted, column.levels))
    eligible = sorted(eligible[: max(_MOST_COLUMNS, len(wanted))], key=lambda c: c.levels)
    for k, column in enumerate(eligible):
        share = max(cells // (len(eligible) - k), 1)
        sizes[column.name] = min(column.levels, share, 3 * _NARROW)
        cells -= sizes[column.name]
    return sizes


def _linear_fit(sample: Sample, variables: Variables, own: dict[str, int]) -> Posterior:
    rows = len(variables.target)
    intercept = Piece(sparse.csr_array(np.ones((rows, 1))), is_tuned=False)
    intercept.strengths /= 10
    lines = np.array([np.zeros(rows), *(n.line() for n in variables.numbers if not n.period)])
    if len(lines) > _MOST_LINES:
        lines = lines[np.argsort(-np.abs(lines @ variables.target))[:_MOST_LINES]]
    pieces, wide = [intercept, Piece(lines.T.copy())], [variables.rare_numbers]
    for column in variables.labelled:
        if size := own.get(column.name, 0):
            axes = (column.axis(size),)
            pieces.append(Piece(variables.design(axes), axes, is_tuned=not column.is_unseen))
            pieces[-1].strengths *= _UNSEEN
        column.levels = size  # every label of a cross has to be in its column's own term
        wide.append(column.matrix[:, size:])
    response = Response(sample, variables.target, variables.weight)
    fit = Posterior(response, pieces, [matrix for matrix in wide if matrix.nnz])
    fit.settle(2 if response.is_quadratic else 5)
    return fit
