"""A model as it was served a little while ago."""

from collections.abc import Callable
from typing import Self

import numpy as np

from streamsgd.compiled import Bind, Floats, Ints
from streamsgd.learning.examples import Examples
from streamsgd.learning.layout import Layout
from streamsgd.learning.learner import Learner
from streamsgd.learning.losses import KIND
from streamsgd.learning.scoring import ScoringTable, scorer
from streamsgd.learning.state import Array, State

MOST_ROWS = 1 << 15  # that it scores at once
_ROWS, _NO_PLACES = np.arange(MOST_ROWS), np.empty(0, np.int64)


class Frozen(State):
    """Scoring a row a moment before it is learned rewards a model for echoing the last few labels,
    which no caller can use. So rows are scored by this, with the code that serves.
    """

    layout: Layout
    table: Array  # with one more place, for features that it has never met
    loss: Array

    def clone(self) -> Self:
        return self

    @classmethod
    def of(cls, learner: Learner) -> Self:
        scoring = ScoringTable(learner)
        table = scoring.refresh() if learner.rows else np.full_like(scoring.table, np.nan)
        table = np.concatenate((table, np.zeros((len(table), 1))), axis=1)
        return cls(layout=learner.layout, table=table, loss=learner.loss.values.copy())

    def places(self, examples: Examples) -> Ints:
        """By code, each feature's place in the table."""
        if not examples.features:
            return _NO_PLACES
        slots, absent = self.layout.find(examples)
        places, unknown = slots.copy(), self.table.shape[1] - 1
        for code in absent:
            places[code] = self.layout.unseen_places.get(examples.features[code][0], unknown)
        return places

    def scorer(
        self, examples: Examples, places: Ints, bind: Bind
    ) -> tuple[Floats, Callable[[], int]]:
        """An array for the scores, and what fills it. They are NaN before there is a model."""
        out, rows = np.empty((2, len(examples))), _ROWS[: len(examples)]
        rule = self.table, self.loss.item(KIND), True
        return out[0], scorer(self.layout, rule, examples, places, rows, out, bind)
