"""A score as a sum of parts, one for each column and each cross, and how much each part matters.

A number's line and its curve are one part.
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
from streamsgd.learning.terms import Term


class Effect(NamedTuple):
    """What a part adds to a score, over the rows that were learned."""

    mean: float
    deviation: float


def name_of(term: Term) -> str:
    return "*".join(axis.column for axis in term.axes)


def grids_of(layout: Layout) -> Iterator[tuple[Term, Ints]]:
    """The curves and crosses, with their slots."""
    if terms := layout.terms:
        for term, start in zip(terms.terms, terms.starts, strict=False):
            if not term.labels:
                yield term, layout.cells.start + start + np.arange(term.size)


def parts_of(layout: Layout) -> dict[str, list[int]]:
    """Each part's places in a scoring table."""
    parts = {name: [slot] for name, slot in layout.number_slots.items()}
    parts |= {name: [*layout.slots(name), place] for name, place in layout.unseen_places.items()}
    for term, slots in grids_of(layout):
        parts.setdefault(name_of(term), []).extend(slots)
    return parts


def heights(layout: Layout, table: Floats, term: Term, slots: Ints, values: Floats) -> Floats:
    """Given values by slot, a part's at its term's cells: a curve's include its number's line."""
    if len(term.axes) > 1:
        return values[slots]
    [axis], slot = term.axes, layout.number_slots[term.axes[0].column]
    at = np.append(axis.knots, table[FILL, slot])[: axis.size] - table[FILL, slot]
    return np.asarray(values[slots] + np.multiply.outer(at, values[slot]))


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
    for term, slots in grids_of(layout):
        cells, name = slots - layout.cells.start, name_of(term)
        own = heights(layout, table, term, slots, values)
        products = np.eye(len(cells)) if curvature is None else curvature[np.ix_(cells, cells)]
        spread = _deviation(own, shares[slots], products)
        line = effects.get(name, Effect(0.0, 0.0))
        effects[name] = Effect(line.mean + values[slots] @ shares[slots], spread)
    return _ranked(effects)


def _ranked(effects: dict[str, Effect]) -> dict[str, Effect]:
    ranked = sorted(effects.items(), key=lambda item: -item[1].deviation)
    return {name: Effect(*map(float, effect)) for name, effect in ranked}


def _of_categories(values: Floats, shares: Floats, missing: float) -> Effect:
    values, shares = np.append(values, missing), np.append(shares, max(1 - shares.sum(), 0.0))
    mean = float(values @ shares)
    return Effect(mean, np.hypot.reduce((values - mean) * np.sqrt(shares)))


def _deviation(values: Floats, shares: Floats, products: Floats) -> float:
    """Of a term. The sums of products say how rows lie between cells, but weigh them unevenly."""
    mean, totals = values @ shares, products.sum(axis=1)
    apart = (values - mean) * np.sqrt(shares / np.where(totals > 0, totals, np.inf))
    return float(np.sqrt(max(apart @ products @ apart + mean * mean * (1 - shares.sum()), 0.0)))
