"""Each curve and cross as numbers to draw, in its columns' own units and about its mean."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.errors import printable
from streamsgd.learning.scoring import FILL, VALUE
from streamsgd.learning.terms import Axis
from streamsgd.model.coefficients import MISSING
from streamsgd.model.effects import Portion, portions_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.uncertainty import NORMAL

_FAR = 0.001  # the share of the rows at either end of a curve, which would squeeze the rest
_POINTS, _MOST_LABELS, _SLICES, MOST_CLASSES = 16, 24, 4, 6


@dataclass
class Curve:
    name: str
    x: list[float]
    y: list[float]
    reach: list[float] | None  # of the 95% band, to either side


@dataclass
class Side:
    """Of a heat map. Knots are evenly spaced, so that it has room where the rows are."""

    column: str
    ticks: list[str]
    is_number: bool


@dataclass
class HeatMap:
    name: str
    across: Side
    up: Side
    slices: dict[str, list[list[float]]]  # by what the other columns are; NaN where no row was


def pictures_of(predictor: Predictor) -> list[Curve | HeatMap]:
    """The strongest first."""
    if classes := predictor.export.classes:
        each = [
            [
                replace(one, name=f"{one.name}: {printable(label)}")
                for one in pictures_of(Predictor(classes[label]))
            ]
            for label in islice(classes, MOST_CLASSES)
        ]
        return [picture for of_a_term in zip(*each, strict=True) for picture in of_a_term]
    layout, table, export = predictor.layout, predictor.table, predictor.export
    parts, intervals = portions_of(layout, export.shares, table[VALUE]), predictor.details.intervals
    roots = intervals.by_place if intervals and parts else None
    unsure = {} if roots is None else portions_of(layout, export.shares, roots)
    pictures: list[Curve | HeatMap] = []
    for name in filter(parts.__contains__, export.means):
        finest = max(parts[name], key=lambda portion: len(portion.values))
        if len(finest.axes) > 1:
            pictures.append(
                _heat_map(name, finest.axes, finest.values - finest.mean, finest.shares)
            )
        elif slot := layout.number_slots.get(name):
            x, mean, reach = _where_rows_are(finest), table[FILL, slot], None
            y = _summed(parts[name], x) + (x - mean) * table[VALUE, slot]
            if roots is not None:
                apart = _summed(unsure[name], x) + np.outer(x - mean, roots[slot])
                reach = (NORMAL * np.hypot.reduce(apart, axis=1)).tolist()
            pictures.append(Curve(printable(name), x.tolist(), y.tolist(), reach))
    return pictures


def _where_rows_are(portion: Portion) -> Floats:
    knots = np.array(portion.axes[0].knots)
    shares = np.bincount(portion.at, portion.shares)[: len(knots)]
    is_shown = np.minimum(shares.cumsum(), shares[::-1].cumsum()[::-1]) >= _FAR * shares.sum()
    return knots[is_shown] if is_shown.sum() > 1 else knots


def _summed(portions: list[Portion], x: Floats) -> Floats:
    """Of a number's, each about its mean."""
    return np.asarray(sum(_mixes(p.axes[0], x) @ p.values - p.mean for p in portions))


def _mixes(axis: Axis, x: Floats) -> Floats:
    """For each value, its share of each cell."""
    return np.array([np.interp(x, axis.knots, c) for c in np.eye(axis.size, len(axis.knots))]).T


def _heat_map(name: str, axes: tuple[Axis, ...], values: Floats, shares: Floats) -> HeatMap:
    """The two largest axes are its sides, and the others are sliced where most rows are."""
    shape = [axis.size for axis in axes]
    order = sorted(range(len(axes)), key=lambda k: -shape[k])
    order[:2] = sorted(order[:2], key=lambda k: bool(axes[k].labels))  # labels read best as rows
    across, up, *others = (axes[k] for k in order)
    values, shares = (cells.reshape(shape).transpose(order) for cells in (values, shares))
    (first, to_first), (second, to_second) = _side(across, shares), _side(up, shares.swapaxes(0, 1))
    totals, slices = shares.sum(axis=(0, 1)), {}
    for at in np.ndindex(totals.shape) if not others else _commonest(totals):
        drawn, seen = (to_second @ cells[:, :, *at].T @ to_first.T for cells in (values, shares))
        title = ", ".join(f"{a.column} = {_ticks(a)[k]}" for a, k in zip(others, at, strict=True))
        slices[printable(title)] = np.where(seen > 0, drawn, np.nan).tolist()
    return HeatMap(printable(name), first, second, slices)


def _commonest(totals: Floats) -> Iterator[tuple[Ints, ...]]:
    cells = np.sort(np.argsort(-totals, axis=None, kind="stable")[:_SLICES])
    return zip(*np.unravel_index(cells, totals.shape), strict=True)


def _side(axis: Axis, shares: Floats) -> tuple[Side, Floats]:
    """With each of its points as a mix of cells. `shares` has this axis first."""
    totals = shares.reshape(axis.size, -1).sum(axis=1)
    cells, ticks = np.eye(axis.size), _ticks(axis)
    if axis.labels:
        shown = sorted(np.argsort(-totals, kind="stable")[:_MOST_LABELS], key=ticks.__getitem__)
        return Side(printable(axis.column), [ticks[k] for k in shown], False), cells[shown]
    knots = np.arange(len(axis.knots))
    steps = max(_POINTS // len(knots), 1) if len(knots) > 2 else 1  # two are often no and yes
    at = np.linspace(0, knots[-1], knots[-1] * steps + 1)
    x = np.interp(at, knots, axis.knots)
    mixes, texts = _mixes(axis, x), _spelled(x)
    if totals[len(knots) :].any():
        mixes, texts = np.vstack((mixes, cells[-1])), [*texts, MISSING]
    return Side(printable(axis.column), texts, True), mixes


def _ticks(axis: Axis) -> list[str]:
    return [*map(printable, axis.labels)] or [*_spelled(np.array(axis.knots)), MISSING]


def _spelled(numbers: Floats) -> list[str]:
    """With the fewest digits that tell them apart."""
    for digits in range(3, 18):
        texts = [f"{float(f'{number:.{digits}g}'):,.15g}" for number in numbers]
        if len(set(texts)) == len(texts):
            break
    return texts
