"""From a sample, and "auto" or a written text, to the terms that a plan commits."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from streamsgd.compiled import Flags
from streamsgd.errors import UsageError, quoted, suggestion
from streamsgd.learning.losses import TRAITS
from streamsgd.learning.terms import Terms
from streamsgd.terms.batch import BatchFit
from streamsgd.terms.response import Response
from streamsgd.terms.sample import TermSample
from streamsgd.terms.search import CYCLE_KNOTS, Candidate, Selection, candidate_for, given_summand
from streamsgd.terms.summands import Summand
from streamsgd.terms.text import AUTO, LINEAR, Written, columns_in, parsed
from streamsgd.terms.upsets import upset
from streamsgd.terms.variables import Labelled, Numeric, Variable, Variables

log = logging.getLogger(__name__)

_MOST_LINES, _MOST_SEARCHES = 512, 4
_WORTHWHILE, _WORTHWHILE_A_ROW = 3.0, 0.001  # of evidence, to give up the linear model


class Choice(NamedTuple):
    terms: Terms  # without any, the model is linear
    is_steady: Flags  # for each example, whether it is in no bad stretch and no other regime


def choose(sample: TermSample, text: str) -> Choice:
    """The same sample gives the same choice."""
    text, summands, is_steady = text.strip(), list[Summand](), np.ones(len(sample.examples), bool)
    if sample.classes:  # each has its own coefficients
        sample = replace(sample, most_cells=int(sample.most_cells * (2 / sample.classes) ** 0.5))
    if text != LINEAR:
        # NumPy's threads and SciPy's would spin in each other's way, and change the rounding.
        with threadpool_limits(1, "blas"):
            summands, is_steady = _of_steady_rows(sample, text, is_steady)
    terms = sorted(
        (summand.term() for summand in summands if summand.axes), key=lambda t: len(t.axes)
    )
    chosen = Terms(terms=tuple(terms), bags=tuple(sample.bags), cycles=tuple(sample.cycles))
    return Choice(chosen, is_steady)


def _of_steady_rows(sample: TermSample, text: str, is_steady: Flags) -> tuple[list[Summand], Flags]:
    """A stream's sample is searched again for as long as that shows rows to leave out."""
    bounds = np.array([*sample.starts, len(is_steady)])
    has_classes = bool(sample.classes) or TRAITS[sample.loss].has_classes
    for _ in range(_MOST_SEARCHES):
        variables = Variables(sample, columns_in(text), is_steady)
        fit = _linear_fit(sample, variables)
        summands = (
            _found(sample, variables, fit)
            if text == AUTO
            else _fitted(sample, variables, fit, text)
        )
        if not (sample.starts and (is_upset := upset(variables, fit, bounds, has_classes)).any()):
            break
        is_steady = is_steady & ~is_upset
    return summands, is_steady


def _found(sample: TermSample, variables: Variables, fit: BatchFit) -> list[Summand]:
    selection = Selection(variables, fit, sample.most_cells)
    if cycles := [number for number in variables.numbers if number.period]:
        knots = min(CYCLE_KNOTS, max(sample.most_cells // 2 // len(cycles), 4))
        selection.insist([Candidate((cycle.axis(knots),)) for cycle in cycles])
    selection.find_curves()
    selection.place_knots()
    selection.find_crosses()
    enough = max(_WORTHWHILE, _WORTHWHILE_A_ROW * len(variables.target))
    if selection.sure_gain < enough and not (sample.bags or cycles):
        return []
    selection.place_knots()
    fit.settle(2, steps=2)
    selection.prune()
    return fit.summands


def _fitted(sample: TermSample, variables: Variables, fit: BatchFit, text: str) -> list[Summand]:
    written = [term for term in parsed(text) if _has_cells(term, variables)]
    if not written:
        return []
    named = [[variables.named[column] for column in term.columns] for term in written]
    grids = [candidate_for(own) for own in named if own[1:] or isinstance(own[0], Numeric)]
    cells = sum(column.levels for column in variables.labelled) + sum(s.size for s in grids)
    if cells > sample.most_cells:
        raise UsageError(
            f"The terms need {cells:,} coefficients, and the model can have {sample.most_cells:,}. "
            "Leave some out, or raise --max-terms."
        )
    selection = Selection(variables, fit, sample.most_cells)
    selection.insist(grids)
    selection.place_knots()
    fit.settle(2, steps=2)
    return fit.summands


def _has_cells(term: Written, variables: Variables) -> bool:
    """A mistake is refused. A line has none, nor has a column that is yet to show its values."""
    is_grid = term.is_curve or len(term.columns) > 1
    for column in term.columns:
        variable, name = variables.named.get(column), f"In the terms, {quoted(column)}"
        if column in variables.rare_names and is_grid:
            raise UsageError(f"{name} is in too few rows to have more than a line.")
        if variable is None and column not in variables.rare_names:
            known = suggestion(column, [*variables.named, *variables.rare_names])
            raise UsageError(f"{name} is not a feature of the model. {known}")
        if isinstance(variable, Labelled) and term.is_curve:
            raise UsageError(f"{name} is not a number, so it can't have a curve. Name it alone.")
        if isinstance(variable, Labelled) and variable.is_bag and is_grid:
            raise UsageError(f"{name} has several labels in a row, so it can't be crossed.")
    flat = [column for column in term.columns if not _varies(variables.named.get(column), is_grid)]
    if flat and is_grid:
        log.warning(
            "In the terms, %s has not varied, so it gets no curve or cross.", quoted(flat[0])
        )
    return not flat


def _varies(variable: Variable | None, is_grid: bool) -> bool:
    if isinstance(variable, Numeric):
        return bool(variable.period) or (is_grid and variable.levels > 1)
    return variable is not None and variable.levels > 0


def _linear_fit(sample: TermSample, variables: Variables) -> BatchFit:
    response = Response(sample, variables.target, variables.weight)
    intercept = Summand(sparse.csr_array(np.ones((len(variables.target), 1))))
    intercept.is_tuned, intercept.strengths = False, np.array([0.01])
    summands = [intercept]
    if lines := [number.line() for number in variables.numbers if not number.period]:
        pulls = np.square(np.array(lines) @ response.about()[1]).sum(axis=1)
        summands.append(Summand(np.stack([lines[k] for k in np.argsort(-pulls)[:_MOST_LINES]], 1)))
    summands += [
        given_summand(candidate_for([c]), variables) for c in variables.labelled if c.levels
    ]
    wide = [variables.rare_numbers, *(c.matrix[:, c.levels :] for c in variables.labelled)]
    fit = BatchFit(response, summands, [matrix for matrix in wide if matrix.nnz])
    fit.settle(5, steps=2)
    return fit
