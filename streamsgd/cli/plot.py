"""A run's two pictures: the cost curve, and drift against epsilon."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from streamsgd.engine.progress import Curves
from streamsgd.learning.scores import CURVE_ROWS

_SMALLEST, _LARGEST = 1e-16, 1e100  # a logarithmic axis has no zero, and Matplotlib's has an end


def draw(curves: Curves, epsilon: float | None, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    cost, drift = figure.subplots(1, 2, width_ratios=(3, 2))
    for partition, points in sorted(curves.costs.items()):
        rows = np.arange(1, len(points) + 1) * CURVE_ROWS * curves.strides[partition]
        cost.plot(rows, np.clip(points, _SMALLEST, _LARGEST), linewidth=0.8)
    each = " of each partition" if len(curves.costs) > 1 else ""
    cost.set(title=f"Mean cost per {CURVE_ROWS} rows", xlabel="rows learned" + each, yscale="log")
    cost.xaxis.set_major_formatter(EngFormatter(sep=""))

    epochs = sorted(curves.epochs)
    drifts = np.clip([curves.epochs[epoch].drift for epoch in epochs], _SMALLEST, _LARGEST)
    drift.plot(epochs, drifts, marker="o", markersize=4, label="drift")
    if epsilon:
        drift.axhline(epsilon, color="gray", linestyle="--", label=f"epsilon = {epsilon:.3g}")
    drift.set(title="Drift per epoch", xlabel="epoch", yscale="log")
    drift.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    drift.legend(frameon=False)
    for axes in (cost, drift):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
