"""One prediction from a learner as it stands, without the price of exporting it."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from streamsgd.api.kernels import bound, predict_row
from streamsgd.learning.coordinates import is_always_present
from streamsgd.learning.learner import Learner
from streamsgd.model.records import UNUSUAL, flat, getter, label_in


class Line:
    """It is good for as long as the learner has the same features, and `values` is kept current."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self._layout = learner, learner.layout
        self.values = np.zeros(learner.layout.size)  # by slot, in the data's own units
        names, self._columns = learner.layout.numbers, list(learner.layout.labels)
        numbers, no_slots = np.empty(len(names)), np.empty(0, np.int64)
        self._values_of, self._numbers = getter(names), numbers.data
        self._pack_into = struct.Struct(f"{len(names)}d").pack_into
        kind = float(learner.loss.kind)
        self._predict: Callable[[float], float] = bound(
            predict_row, self.values, numbers, no_slots, kind, last=0.0
        )

    def predict(self, x: Mapping[Any, Any], impute: bool) -> float | None:
        """None where the row is unusual or may be refused, which the predictor must decide."""
        try:
            effects = self._effects(x, impute) if self._columns else 0.0
            try:
                self._pack_into(self._numbers, 0, *self._values_of(x))
                if (value := self._predict(effects)) == value:
                    return value
            except (KeyError, struct.error):
                pass
            self._pack_into(self._numbers, 0, *self._filled(x, impute))
        except UNUSUAL:
            return None
        return value if (value := self._predict(effects)) == value else None

    def _filled(self, x: Mapping[Any, Any], impute: bool) -> list[Any]:
        fields, scaler = flat(x), self.learner.scaler
        values, means = [fields.get(name) for name in self._layout.numbers], scaler.means()
        for slot, value in enumerate(values, start=1):
            if value is None:
                self._is_imputed(scaler.counts[slot], impute)
                values[slot - 1] = means[slot]
        return values

    def _effects(self, x: Mapping[Any, Any], impute: bool) -> float:
        return sum([self._effect(column, x, impute) for column in self._columns])

    def _effect(self, column: str, x: Mapping[Any, Any], impute: bool) -> float:
        layout, label = self._layout, label_in(x, column)
        index = layout.labels[column].get(layout.keys(column, [label])[0]) if label else None
        if index is not None:
            return self.values.item(layout.first_indicator + index)
        slots = layout.slots(column)
        counts = self.learner.scaler.counts[slots]
        takes_mean = bool(label) or self._is_imputed(counts.sum(), impute)
        if not takes_mean or column in layout.hashed:
            return 0.0
        return float(np.average(self.values[slots], weights=counts))

    def _is_imputed(self, count: float, impute: bool) -> bool:
        """Whether it takes imputation to do without a feature that so many rows had."""
        is_required = is_always_present(count, self.learner.rows)
        if is_required and not impute:
            raise LookupError("a required feature is missing")
        return is_required
