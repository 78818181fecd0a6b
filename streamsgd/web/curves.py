"""The cost and drift curves, with no more points than a chart can show."""

from dataclasses import dataclass, field

import numpy as np

from streamsgd.engine.progress import Curves
from streamsgd.learning.scores import CURVE_ROWS

_COST_POINTS = 400
_PARTITIONS = 8
_EPOCHS = 200


@dataclass(frozen=True)
class Sketch:
    costs: dict[int, list[tuple[float, float]]] = field(default_factory=dict)  # rows and cost
    drifts: dict[int, float] = field(default_factory=dict)  # by epoch


def sketch_of(curves: Curves) -> Sketch:
    return Sketch(
        costs={
            partition: _thinned(costs, CURVE_ROWS * curves.strides[partition])
            for partition, costs in sorted(curves.costs.items())[:_PARTITIONS]
            if costs
        },
        drifts={epoch: curves.epochs[epoch].drift for epoch in sorted(curves.epochs)[-_EPOCHS:]},
    )


def _thinned(costs: list[float], rows_each: int) -> list[tuple[float, float]]:
    """Averaged in spans that begin short, because most of the fall comes first."""
    edges = np.unique((np.linspace(0, 1, _COST_POINTS + 1) ** 1.5 * len(costs)).astype(int))
    with np.errstate(over="ignore", invalid="ignore"):
        means = np.add.reduceat(costs, edges[:-1]) / np.diff(edges)
    return list(zip((edges[1:] * rows_each).tolist(), means.tolist(), strict=True))
