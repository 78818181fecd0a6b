"""A record of just the dense numbers, all of them usable, is its own features."""

import math
import struct
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from streamsgd.compiled import Floats
from streamsgd.features.profile import MAX_MAGNITUDE
from streamsgd.learning.examples import Examples

_NO_CODES, _NO_VALUES = np.empty(0, np.int64), np.empty(0)


class PlainReader:
    """It stands in front of the featurizer, where a table would cost more than the row itself."""

    def __init__(self, dense: Sequence[str], target: str) -> None:
        self._width, self._target = len(dense), target
        self._values_of = itemgetter(*dense) if len(dense) > 1 else lambda x: (x[dense[0]],)
        self._pack = struct.Struct(f"{len(dense)}d").pack

    def packed(self, record: Mapping[Any, Any]) -> bytes:
        """Its numbers as doubles. Empty for any other record."""
        if type(record) is not dict or len(record) - (self._target in record) != self._width:
            return b""
        try:
            values = self._values_of(record)
            packed = self._pack(*values)
        except LookupError, struct.error:
            return b""
        return packed if math.hypot(*values) <= MAX_MAGNITUDE else b""


def plain_examples(
    numbers: Floats, target: Floats = _NO_VALUES, weight: Floats = _NO_VALUES
) -> Examples:
    bounds = np.zeros(len(numbers) + 1, np.int64)
    return Examples(numbers, bounds, _NO_CODES, _NO_VALUES, {}, target, weight, True)
