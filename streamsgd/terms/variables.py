"""A sample column by column, and the axes that each column can give a term."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from streamsgd.compiled import Codes, Flags, Floats, Ints
from streamsgd.features.derived import WEEKDAYS
from streamsgd.learning import absurd
from streamsgd.learning.examples import Examples
from streamsgd.learning.losses import TRAITS
from streamsgd.learning.terms import Axis
from streamsgd.terms.sample import TermSample

Shares = tuple[Codes, Floats]  # one or two cells for each example, and its share of them
_MOST_VALUES = 3_000_000
_MOST_COLUMNS, _MOST_CATEGORIES, _MOST_OF_A_BAG = 40, 100, 300  # that get cells
_FEWEST_ROWS = 3  # that are worth a cell
_FEWEST_TO_CROSS, _LEAST_SHARE_TO_CROSS = 50, 0.05  # of the rows; either will do
_TAIL = 0.002  # of the rows, which lie beyond the knots so that no outlier stretches them


@dataclass
class Numeric:
    name: str
    values: Floats
    period: float | None
    is_time: bool = False

    def __post_init__(self) -> None:
        """The slope between knots that have nearly underflowed would overflow."""
        self.values = np.where(np.abs(self.values) < 1e-150, 0.0, self.values)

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
        return float(values @ counts / max(int(counts.sum()), 1))

    @property
    def is_unseen(self) -> bool:
        """Whether the sample covers too little of a cycle to say how much that matters."""
        if not self.period:
            return False
        return len(np.unique(self.distinct[0] * 12 // self.period)) <= 6

    @property
    def can_be_crossed(self) -> bool:
        is_varied = _is_varied(self.distinct[1], len(self.values))
        return self.levels > 1 and is_varied and not (self.is_unseen or self.is_time)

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
        lower = at.astype(np.int32)
        if np.array_equal(at, lower):
            return lower[None], np.ones((1, len(at)))
        upper = np.minimum(lower + 1, axis.size - 1)
        return np.stack([lower, upper]), np.stack([1 + lower - at, at - lower])


@dataclass
class Labelled:
    """A column of categories, or a bag. The most frequent label comes first."""

    name: str
    labels: list[str]
    matrix: sparse.csr_array
    is_bag: bool
    levels: int = 0  # how many of its labels have a cell; the others are shrunk one by one

    @cached_property
    def frequent(self) -> Ints:
        """The rows of each label that is worth a cell."""
        counts = np.bincount(self.matrix.indices, minlength=len(self.labels))
        if _is_weekday(self.name):
            return counts
        return counts[counts >= _FEWEST_ROWS][: _MOST_OF_A_BAG if self.is_bag else _MOST_CATEGORIES]

    @property
    def is_narrow(self) -> bool:
        return self.is_bag or bool(2 * self.frequent.sum() > self.matrix.nnz)

    @property
    def is_unseen(self) -> bool:
        return _is_weekday(self.name) and not self.frequent.all()

    @property
    def can_be_crossed(self) -> bool:
        is_varied = _is_varied(self.frequent, self.matrix.shape[0])
        return self.levels > 1 and is_varied and not (self.is_bag or self.is_unseen)

    def axis(self, count: int) -> Axis:
        return Axis(column=self.name, labels=tuple(self.labels[: min(count, self.levels)]))

    def shares(self, axis: Axis) -> Shares:
        cells = np.full((1, self.matrix.shape[0]), axis.size, np.int32)
        cells[0, self.matrix.tocoo().row] = self.matrix.indices
        return np.minimum(cells, axis.size - 1), (cells < axis.size).astype(float)


Variable = Numeric | Labelled


class Variables:
    """Of as many rows as the search has time for. Nothing here depends on the examples' codes."""

    MOST_ROWS = 32_000

    def __init__(self, sample: TermSample, wanted: Collection[str], is_steady: Flags) -> None:
        is_kept = _thinned(sample, is_steady)
        examples, self.rows = sample.examples.only(is_kept), np.flatnonzero(is_kept)
        self.target, self.weight = examples.target, examples.weight / examples.weight.mean()
        self.numbers = [
            Numeric(name, values, sample.cycles.get(name), name in sample.times)
            for name, values in zip(sample.numbers, examples.numbers.T.copy(), strict=True)
        ]
        pairs, places = _pairs_of(examples)
        self.rare_names = sorted(column for column, own in places.items() if [*own] == [""])
        rare = pairs[:, [places.pop(column)[""] for column in self.rare_names]]
        rare.data /= np.repeat(
            abs(rare).max(axis=0).toarray().ravel() + 1e-300, np.diff(rare.indptr)
        )
        self.rare_numbers, self.labelled = rare.tocsr(), []
        for column in sorted({*places, *sample.bags}):
            labels, matrix = [*places[column]], pairs[:, [*places[column].values()]].tocsr()
            labels += [day for day in WEEKDAYS if _is_weekday(column) and day not in labels]
            matrix.resize(len(examples), len(labels))
            self.labelled.append(Labelled(column, labels, matrix, column in sample.bags))
        _share_out(sample.most_cells // 2, self.labelled, wanted)
        everything: list[Variable] = [*self.numbers, *self.labelled]
        self.named = named = {variable.name: variable for variable in everything}
        self._shares = lru_cache(128)(lambda axis: named[axis.column].shares(axis))

    def design(self, axes: tuple[Axis, ...]) -> sparse.csr_array:
        """Each row's share of each cell of a term."""
        first = self.named[axes[0].column]
        if isinstance(first, Labelled) and len(axes) == 1:
            return first.matrix[:, : axes[0].size]
        rows, size = len(self.target), 1
        cells, shares = np.zeros((1, rows), np.int32), np.ones((1, rows))
        for axis in axes:
            own_cells, own_shares = self._shares(axis)
            cells = (cells[:, None] * axis.size + own_cells).reshape(-1, rows)
            shares, size = (shares[:, None] * own_shares).reshape(-1, rows), size * axis.size
        bounds = np.arange(rows + 1, dtype=np.int32) * len(cells)
        return sparse.csr_array((shares.T.ravel(), cells.T.ravel(), bounds), (rows, size))


def _is_varied(counts: Ints, rows: int) -> bool:
    """A cross with a column that is nearly always the same, or missing, is the other's curve."""
    unusual = rows - counts.max(initial=rows - counts.sum())
    return bool(unusual >= min(_FEWEST_TO_CROSS, _LEAST_SHARE_TO_CROSS * rows))


def _is_weekday(column: str) -> bool:
    return column.startswith("weekday(")


def _pairs_of(examples: Examples) -> tuple[sparse.csc_array, dict[str, dict[str, int]]]:
    """A matrix with a column for each feature, and by column and label its place there."""
    features = sorted(set(examples.features.values()))
    place_of = {feature: place for place, feature in enumerate(features)}
    by_code = np.zeros(max(examples.features, default=0) + 1, np.int64)
    by_code[[*examples.features]] = [place_of[feature] for feature in examples.features.values()]
    given = examples.values, by_code[examples.codes], examples.bounds
    pairs = sparse.csr_array(given, (len(examples), len(features))).tocsc()
    places = defaultdict[str, dict[str, int]](dict)
    for place in np.argsort(-np.diff(pairs.indptr), kind="stable").tolist():
        column, label = features[place]
        places[column][label] = place
    return pairs, places


def _share_out(cells: int, columns: list[Labelled], wanted: Collection[str]) -> None:
    """Narrow columns and bags get cells, and so exact sums: evenly, if there are too few."""
    columns = [c for c in columns if len(c.frequent) and (c.is_narrow or c.name in wanted)]
    columns.sort(key=lambda c: (not (c.name in wanted or c.is_bag), len(c.frequent)))
    columns = sorted(columns[: max(_MOST_COLUMNS, len(wanted))], key=lambda c: len(c.frequent))
    for k, column in enumerate(columns):
        column.levels = min(len(column.frequent), cells // (len(columns) - k))
        cells -= column.levels


def _thinned(sample: TermSample, is_steady: Flags) -> Flags:
    """And without the rows that hold an absurd value, which the learner will set aside."""
    examples = sample.examples
    width = len(sample.numbers) + (examples.bounds[-1] - examples.bounds[0]) // len(examples)
    most = min(Variables.MOST_ROWS // (2 if sample.classes else 1), _MOST_VALUES // max(width, 1))
    is_drawn = is_steady.copy()
    is_drawn[is_steady] = np.random.default_rng(0).permutation(is_steady.sum()) < most
    is_kept = is_drawn & (examples.weight > 0)
    has_magnitude = not (TRAITS[sample.loss].has_classes or sample.classes)
    for values in [*examples.numbers.T, *[examples.target] * has_magnitude]:
        known = np.flatnonzero(is_drawn & ~np.isnan(values))
        if len(known) and (is_absurd := absurd.among(values[known])) is not None:
            is_kept[known[is_absurd]] = False
    return is_kept
