"""A score as a sum of parts, one for each column and each cross, and how much each part matters.

A number's line and its curve are one part. A cross can stand in for its columns, so what any one of
them could explain of it is put down to that column, as in a functional ANOVA (Hooker 2007).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.learning.adaptive import Adaptive
from streamsgd.learning.layout import Layout
from streamsgd.learning.learner import Learner
from streamsgd.learning.posterior import Posterior
from streamsgd.learning.scoring import FILL, VALUE
from streamsgd.learning.terms import Axis, Term

_ALL = 1 - 1e-6  # of the rows, but for rounding
_RIDGE = 0.01  # so that columns which move together get no huge parts that cancel


class Effect(NamedTuple):
    """What a part adds to a score, over the rows that were learned."""

    mean: float
    deviation: float


class Portion(NamedTuple):
    """What a term adds to one part: `values[at]` in its cells."""

    axes: tuple[Axis, ...]  # that it depends on
    values: Floats  # on their grid
    at: Ints
    slots: Ints
    shares: Floats  # of the rows, in those cells

    @property
    def mean(self) -> Floats:
        return self.shares @ self.values[self.at]


def grids_of(layout: Layout) -> Iterator[tuple[Term, Ints]]:
    """The curves and crosses, with their slots."""
    if terms := layout.terms:
        for term, start in zip(terms.terms, terms.starts, strict=False):
            if not term.labels:
                yield term, layout.cells.start + start + np.arange(term.size)


def portions_of(layout: Layout, shares: Floats, values: Floats) -> dict[str, list[Portion]]:
    """By part, given the share of each cell and the value, or row of values, of each slot."""
    portions: dict[str, list[Portion]] = {}
    for term, slots in grids_of(layout):
        own, weights, found = values[slots], shares[slots - layout.cells.start], []
        if len(term.axes) > 1:
            places = np.indices(term.shape).reshape(len(term.axes), -1)
            design = np.hstack([np.eye(n)[at] for n, at in zip(term.shape, places, strict=True)])
            gram, level = design.T * weights @ design, weights @ own / (weights.sum() or 1.0)
            gram += np.diag(_RIDGE * gram.diagonal() + 1e-12)
            margins = np.linalg.solve(gram, design.T * weights @ (own - level))
            each = zip(term.axes, np.split(margins, np.cumsum(term.shape)), places, strict=False)
            found = [Portion((axis,), margin, at, slots, weights) for axis, margin, at in each]
            own = own - design @ margins
        for portion in (*found, Portion(term.axes, own, np.arange(term.size), slots, weights)):
            portions.setdefault("*".join(axis.column for axis in portion.axes), []).append(portion)
    return portions


def effects_of(learner: Learner, table: Floats) -> dict[str, Effect]:
    """The strongest first. Given a table for each class, their root mean square."""
    if table.ndim > 2:
        each = [effects_of(learner, own) for own in table]
        found = {n: [own[n].deviation for own in each] for n in (each[0] if each else ())}
        return _ranked({n: Effect(0.0, math.hypot(*s) / len(s) ** 0.5) for n, s in found.items()})
    layout, values = learner.layout, table[VALUE]
    shares = learner.scaler.counts / (learner.rows or 1.0)
    spreads = np.abs(values[: layout.size]) * learner.scaler.deviations() * np.sqrt(shares)
    numbers = layout.number_slots.items()
    effects = {name: Effect(values[s] * table[FILL, s], spreads[s]) for name, s in numbers}
    for name, place in layout.unseen_places.items():
        own, chances = values[layout.slots(name)], shares[layout.slots(name)]
        if name in layout.bags:  # whose labels are taken to be independent
            spread = np.hypot.reduce(own * np.sqrt((chances * (1 - chances)).clip(0)))
            effects[name] = Effect(own @ chances, spread)
        else:
            effects[name] = _of_categories(own, chances, table[FILL, place])
    curvature = None
    if layout.basis and isinstance(learner.optimizer, Adaptive) and learner.optimizer.evidence:
        curvature = Posterior(learner.optimizer, learner.problem()).curvature
    for name, portions in portions_of(layout, shares[layout.cells], values).items():
        mean = sum(float(p.mean) for p in portions) + (effects[name].mean if name in effects else 0)
        portions.sort(key=lambda portion: -len(portion.values))
        finest, elsewhere = portions[0], 0.0
        if name in effects:  # its line or its categories join the finest portion
            plain = _plain(layout, table, finest.axes[0], effects[name].mean)
            portions[0] = finest._replace(values=finest.values + plain)
            # They also act in the rows that it leaves out, as a cross does the rarer labels.
            if finest.shares.sum() < _ALL:
                own = plain[finest.at]
                within = float(finest.shares @ own**2 - (finest.shares @ own) ** 2)
                elsewhere = max(effects[name].deviation ** 2 - within, 0.0)
        deviation = _deviation(portions, curvature, layout.cells.start)
        effects[name] = Effect(mean, math.hypot(deviation, math.sqrt(elsewhere)))
    return _ranked(effects)


def _ranked(effects: dict[str, Effect]) -> dict[str, Effect]:
    ranked = sorted(effects.items(), key=lambda item: -item[1].deviation)
    return {name: Effect(*map(float, effect)) for name, effect in ranked}


def _of_categories(values: Floats, shares: Floats, missing: float) -> Effect:
    values, shares = np.append(values, missing), np.append(shares, max(1 - shares.sum(), 0.0))
    mean = float(values @ shares)
    return Effect(mean, np.hypot.reduce((values - mean) * np.sqrt(shares)))


def _plain(layout: Layout, table: Floats, axis: Axis, usual: float) -> Floats:
    """What a column's line or categories add along an axis, less what they do on average."""
    if axis.labels:
        slots = [layout.slot((axis.column, label)) for label in axis.labels]
        return np.asarray(table[VALUE, slots] - usual)
    slope, mean = table[[VALUE, FILL], layout.number_slots[axis.column]]
    return np.asarray(slope * (np.append(axis.knots, mean)[: axis.size] - mean))


def _deviation(portions: list[Portion], curvature: Floats | None, first: int) -> float:
    """The sums of products say how rows lie between cells, but may weigh the rows unevenly."""
    cells, apart, outside = [], [], 0.0
    for portion in portions:
        own = portion.slots - first
        totals = 1.0 if curvature is None else curvature[np.ix_(own, own)].sum(axis=1)
        weights = portion.shares / np.where(totals > 0, totals, np.inf)
        cells.append(own)
        apart.append((portion.values[portion.at] - portion.mean) * np.sqrt(weights))
        outside += float(portion.mean**2 * (1 - portion.shares.sum()))
    every, x = np.concatenate(cells), np.concatenate(apart)
    inside = x @ x if curvature is None else x @ curvature[np.ix_(every, every)] @ x
    return math.sqrt(max(float(inside) + outside, 0.0))
