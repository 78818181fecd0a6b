"""Why a row has its score: a base value, and what each column and cross adds to that."""

from collections import Counter

import numpy as np

from streamsgd.compiled import Floats, Ints
from streamsgd.learning.examples import Examples
from streamsgd.learning.layout import Layout
from streamsgd.learning.scoring import ABSENT_EFFECT, FILL, LIMIT, VALUE, split_rows
from streamsgd.model.effects import portions_of
from streamsgd.model.export import Export

BASE, OTHERS, LIMITED = "(base)", "(other sparse numbers)", "(limit)"
_MOST_SPARSE = 100  # that are told apart; there may be many thousands


class Explanations:
    """The base is the mean score of the rows that were learned, and each part is less its mean."""

    def __init__(self, export: Export, layout: Layout, table: Floats) -> None:
        self._limit = table[LIMIT]
        lines = {n: table[VALUE, s] * table[FILL, s] for n, s in layout.number_slots.items()}
        # A file of format 1 has no means, and these are all but the same.
        means = export.means or lines | {name: c.unseen for name, c in export.categories.items()}
        sparse = [name for name in means if layout.number_slots.get(name, 0) > layout.dense]
        pooled = dict.fromkeys(sparse[_MOST_SPARSE:], OTHERS)
        self.names = [BASE, *(name for name in means if name not in pooled)]
        self.names += [OTHERS] * bool(pooled) + [LIMITED] * (export.score_limit is not None)
        columns = {name: column for column, name in enumerate(self.names)}
        of_places, self._bare = np.zeros(table.shape[1], np.int64), np.zeros(len(self.names))
        self._bare[0] = export.intercept + sum(means.values())
        for name, place in (layout.number_slots | layout.unseen_places).items():
            column = of_places[place] = columns[pooled.get(name, name)]
            of_places[layout.slots(name) if name in layout.labels else []] = column
            self._bare[column] += table[ABSENT_EFFECT, place]
        for name, mean in means.items():
            self._bare[columns[pooled.get(name, name)]] -= mean

        # A cross's cells add to several parts. So the table is split into some that add up to it.
        self._layers, taken = [(table.copy(), of_places)], Counter[int]()
        for name, portions in portions_of(layout, export.shares, table[VALUE]).items():
            for portion in portions:
                if (layer := taken[portion.slots[0]]) == len(self._layers):
                    self._layers.append((np.zeros_like(table), of_places.copy()))
                (own, own_columns), taken[portion.slots[0]] = self._layers[layer], layer + 1
                own[VALUE, portion.slots] = portion.values[portion.at]
                own_columns[portion.slots] = columns[name]

    def of(self, scores: Floats, examples: Examples, places: Ints) -> Floats:
        """A column for each of the `names`."""
        parts = np.tile(self._bare, (len(scores), 1))
        for table, columns in self._layers:
            split_rows(table, examples.arrays, places, columns, parts)
        if self.names[-1] == LIMITED:
            beyond = np.flatnonzero(np.abs(scores) == self._limit)
            parts[beyond, -1] = scores[beyond] - parts[beyond].sum(axis=1)
        return parts
