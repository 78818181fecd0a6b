"""A sample column by column, and the axes that each column can give a term."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from streamsgd.compiled import Floats, Ints
from streamsgd.learning import absurd
from streamsgd.learning.examples import Examples
from streamsgd.learning.losses import TRAITS
from streamsgd.learning.terms import Axis
from streamsgd.terms.sample import Sample

Shares = tuple[Ints, Floats]  # for each row, the few cells that it lies in and its share of each
_MOST_ROWS, _MOST_VALUES = 32_000, 4_000_000
_FEWEST_ROWS = 3  # that are worth a cell
_TAIL = 0.002  # of the rows, which lie beyond the knots so that no outlier stretches them
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass
class Numeric:
    name: str
    values: Floats
    period: float | None

    @cached_property
    def distinct(self) -> tuple[Floats, Ints]:
        return np.unique(self.values[~np.isnan(self.values)], return_counts=True)

    @cached_property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.values).sum() >= _FEWEST_ROWS)

    @property
    def levels(self) -> int:
        return len(self.distinct[0]) and len(self.distinct[0]) + self.has_gaps

    @cached_property
    def mean(self) -> float:
        values, counts = self.distinct
        return float(values @ counts / max(counts.sum(), 1))

    @property
    def is_unseen(self) -> bool:
        """Whether the sample covers too little of a cycle to say how much that matters."""
        if not self.period:
            return False
        return len(np.unique(self.distinct[0] * 12 // self.period)) <= 6

    def line(self) -> Floats:
        centred = np.nan_to_num(self.values - self.mean)
        return np.asarray(centred / (centred.std() or 1.0))

    def knots(self, count: int, tail: float = _TAIL) -> Floats:
        """Quantiles, closer in the tails. A repeated value counts by the root of its rows."""
        values, counts = self.distinct
        if self.period:
            return np.linspace(0, self.period, count)
        if len(values) <= count:
            return values
        even = np.linspace(0, 1, count)
        shares = ((even + np.sin(even * np.pi / 2) ** 2) / 2).clip(tail, 1 - tail)
        mass = np.sqrt(counts).cumsum()
        return np.unique(values[np.searchsorted(mass, shares * mass[-1])])

    def axis_at(self, knots: Floats) -> Axis:
        fill = None if self.has_gaps else self.mean
        return Axis(
            column=self.name, knots=tuple(knots.tolist()), fill=fill, is_cycle=bool(self.period)
        )

    def axis(self, count: int) -> Axis:
        return self.axis_at(self.knots(count))

    def shares(self, axis: Axis) -> Shares:
        last = len(axis.knots) - 1
        at = np.interp(self.values, axis.knots, np.arange(last + 1.0))
        gap = last + 1 if axis.fill is None else np.interp(axis.fill, axis.knots, range(last + 1))
        at[np.isnan(self.values)] = gap
        lower = at.astype(np.int64)
        if np.array_equal(at, lower):
            return lower[:, None], np.ones((len(at), 1))
        upper = np.minimum(lower + 1, axis.size - 1)
        return np.stack([lower, upper], axis=1), np.stack([1 + lower - at, at - lower], axis=1)


@dataclass
class Labelled:
    """A column of categories, or a bag. The most frequent label comes first."""

    name: str
    labels: list[str]
    matrix: sparse.csr_array
    is_bag: bool

    @cached_property
    def levels(self) -> int:
        """How many of its labels are worth a cell."""
        counts = np.bincount(self.matrix.indices)
        return len(self.labels) if self._is_week else int((counts >= _FEWEST_ROWS).sum())

    @property
    def _is_week(self) -> bool:
        return _is_weekday(self.name)

    @property
    def is_unseen(self) -> bool:
        return self._is_week and len(np.unique(self.matrix.indices)) < len(_WEEKDAYS)

    def axis(self, count: int) -> Axis:
        return Axis(column=self.name, labels=tuple(self.labels[: min(count, self.levels)]))

    def shares(self, axis: Axis) -> Shares:
        cells = np.full((self.matrix.shape[0], 1), axis.size)
        cells[self.matrix.tocoo().row, 0] = self.matrix.indices
        return np.minimum(cells, axis.size - 1), (cells < axis.size).astype(float)


Variable = Numeric | Labelled


class Variables:
    """Of as many rows as the search has time for. Nothing here depends on the examples' codes."""

    def __init__(self, sample: Sample) -> None:
        examples = _thinned(sample)
        self.target, self.weight = examples.target, examples.weight / examples.weight.mean()
        self.numbers = [
            Numeric(name, values, sample.cycles.get(name))
            for name, values in zip(sample.numbers, examples.numbers.T.copy(), strict=True)
        ]
        codes, places = np.unique(examples.codes, return_inverse=True)
        pairs = sparse.csr_array(
            (examples.values, places, examples.bounds), (len(examples), len(codes))
        ).tocsc()
        counts, found = np.diff(pairs.indptr).tolist(), defaultdict[str, dict[str, int]](dict)
        features = [examples.features[code] for code in codes.tolist()]
        for place in sorted(range(len(codes)), key=lambda k: (-counts[k], features[k])):
            column, label = features[place]
            found[column][label] = place
        rare = {
            column: found.pop(column)[""] for column in sorted(found) if [*found[column]] == [""]
        }
        self.rare_names, self.rare_numbers = list(rare), pairs[:, list(rare.values())].tocsr()
        self.labelled = []
        for column in sorted({*found, *sample.bags}):
            labels, matrix = list(found[column]), pairs[:, list(found[column].values())].tocsr()
            labels += [day for day in _WEEKDAYS if _is_weekday(column) and day not in labels]
            matrix.resize(len(examples), len(labels))
            self.labelled.append(Labelled(column, labels, matrix, column in sample.bags))
        everything: list[Variable] = [*self.numbers, *self.labelled]
        self.named = {variable.name: variable for variable in everything}
        self._shares: dict[Axis, Shares] = {}

    def design(self, axes: tuple[Axis, ...]) -> sparse.csr_array:
        """Each row's share of each cell of a term."""
        first = self.named[axes[0].column]
        if isinstance(first, Labelled) and len(axes) == 1:
            return first.matrix[:, : axes[0].size]
        rows, size = len(self.target), 1
        cells, shares = np.zeros((1, rows), np.int32), np.ones((1, rows))
        for axis in axes:
            own_cells, own_shares = self.named[axis.column].shares(axis)
            cells = (cells[:, None] * axis.size + own_cells.T.astype(np.int32)).reshape(-1, rows)
            shares, size = (shares[:, None] * own_shares.T).reshape(-1, rows), size * axis.size
        bounds = np.arange(rows + 1, dtype=np.int32) * len(cells)
        return sparse.csr_array((shares.T.ravel(), cells.T.ravel(), bounds), (rows, size))


def _is_weekday(column: str) -> bool:
    return column.startswith("weekday(")


def _thinned(sample: Sample) -> Examples:
    """And without the rows that hold an absurd value, which the learner will set aside."""
    examples = sample.examples
    width = len(sample.numbers) + (examples.bounds[-1] - examples.bounds[0]) // len(examples)
    most = min(_MOST_ROWS, _MOST_VALUES // max(width, 1))
    examples = examples.only(np.random.default_rng(0).permutation(len(examples)) < most)
    is_kept = examples.weight > 0
    has_magnitude = not (TRAITS[sample.loss].has_classes or sample.classes)
    for values in [*examples.numbers.T, *[examples.target] * has_magnitude]:
        known = np.flatnonzero(~np.isnan(values))
        if len(known) and (is_absurd := absurd.among(values[known])) is not None:
            is_kept[known[is_absurd]] = False
    return examples.only(is_kept)
