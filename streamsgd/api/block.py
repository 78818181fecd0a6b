"""Rows that are in arrays already, and go to the learner without a table if all of them are fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from streamsgd.api.inputs import frame_of_matrix
from streamsgd.api.kernels import REFUSED, fewest_present
from streamsgd.compiled import Floats
from streamsgd.engine.checkpoint import Checkpoint
from streamsgd.learning.examples import ABSENT, Categories, Examples


@dataclass(slots=True)
class Block:
    names: list[str]
    numbers: Floats
    target: Floats  # 0 or 1 for a class
    weight: Floats
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # empty text where missing

    def examples(self, loss: Floats) -> Examples | None:
        """None if some row would be rejected or skipped."""
        present = np.empty(len(self.target), np.int64)
        fewest = fewest_present(loss, self.numbers, self.target, self.weight, present)
        categories = {column: _categories(labels) for column, labels in self.labels.items()}
        if fewest == 0:
            present += sum(codes != ABSENT for _, codes in categories.values())
        if fewest == REFUSED or (fewest == 0 and not present.all()):
            return None
        is_complete = fewest == len(self.names)
        return Examples(self.names, self.numbers, self.target, self.weight, categories, is_complete)

    def frame(self, state: Checkpoint) -> pl.DataFrame:
        """The rows as they would have been decoded, for the encoder to judge."""
        target = pl.Series(state.settings.target, self.target, nan_to_null=True)
        if state.features.plan and state.features.plan.labels:
            target = target.replace_strict([0.0, 1.0], list(state.features.plan.labels))
        columns = [*frame_of_matrix(self.names, self.numbers), target]
        columns += [pl.Series(name, labels, pl.String) for name, labels in self.labels.items()]
        if state.settings.weight:
            columns.append(pl.Series(state.settings.weight, self.weight))
        return pl.DataFrame(columns)


def _categories(labels: Sequence[str]) -> Categories:
    codes = {"": ABSENT}
    found = [codes.setdefault(label, len(codes) - 1) for label in labels]
    return Categories(list(codes)[1:], np.array(found, np.int64))
