"""A model as it was served a little while ago."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np

from streamsgd.compiled import Bind, Floats, Ints
from streamsgd.learning.examples import Examples
from streamsgd.learning.layout import Layout
from streamsgd.learning.learner import Learner
from streamsgd.learning.losses import KIND, Loss
from streamsgd.learning.multinomial.scoring import judged, scores_of
from streamsgd.learning.scoring import ScoringTable, scorer
from streamsgd.learning.state import Array, State, widened

MOST_ROWS = 1 << 15  # that it scores at once
_ROWS, _NO_PLACES = np.arange(MOST_ROWS), np.empty(0, np.int64)


class Frozen(State):
    """Scoring a row a moment before it is learned rewards a model for echoing the last few labels,
    which no caller can use. So rows are scored by this, with the code that serves.
    """

    layout: Layout
    table: Array  # with one more place, for features that it has never met
    loss: Array
    classes: Array | None = None  # if there are more than two; then each has its table

    def clone(self) -> Self:
        return self

    @classmethod
    def of(cls, learner: Learner) -> Self:
        scoring = ScoringTable(learner)
        table = scoring.refresh() if learner.rows else np.full_like(scoring.table, np.nan)
        table, loss = widened(table, np.size(table, -1), 1), learner.loss.values.copy()
        classes = learner.classes if learner.rows else None
        return cls(layout=learner.layout, table=table, loss=loss, classes=classes)

    @property
    def size(self) -> int:
        return self.layout.size * (1 if self.classes is None else len(self.classes))

    def first_of_a_new_class(self, target: Floats) -> int:
        """That row, which is to end the block; or else how many there are."""
        if self.classes is None:
            return len(target)
        new = np.flatnonzero(~np.isin(target, self.classes))
        return int(new[0]) if len(new) else len(target)

    def places(self, examples: Examples) -> Ints:
        """By code, each feature's place in the table."""
        if not examples.features:
            return _NO_PLACES
        slots, absent = self.layout.find(examples)
        places, unknown = slots.copy(), self.table.shape[-1] - 1
        for code in absent:
            places[code] = self.layout.unseen_places.get(examples.features[code][0], unknown)
        return places

    def scorer(
        self, examples: Examples, places: Ints, bind: Bind
    ) -> tuple[Floats, Callable[[], int]]:
        """An array for the scores, and what fills it. They are NaN before there is a model."""
        if self.classes is not None:
            return self.as_two_classes(examples, places)[0], int
        out, rows = np.empty((2, len(examples))), _ROWS[: len(examples)]
        rule = self.table, self.loss.item(KIND), True
        return out[0], scorer(self.layout, rule, examples, places, rows, out, bind)

    def as_two_classes(
        self, examples: Examples, places: Ints
    ) -> tuple[Floats, Frozen, Examples, Floats]:
        """The rows' scores; and a model of whether the likeliest class is right, with its examples
        and scores. So an alarm needs to know nothing of more classes.
        """
        assert self.classes is not None
        found = scores_of(self.layout, self.table, True, examples, places)
        scores, logits, hits = judged(found, self.table, self.classes, examples.target)
        two = Frozen(layout=self.layout, table=self.table[0], loss=Loss.named("logistic").values)
        return scores, two, replace(examples, target=hits), logits
