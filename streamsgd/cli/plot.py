"""A run's pictures: the cost, drift against epsilon, and the model's curves and crosses."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, MaxNLocator

from streamsgd.engine.progress import Curves
from streamsgd.errors import printable
from streamsgd.learning.scores import CURVE_ROWS
from streamsgd.model.export import Export, export_of
from streamsgd.model.pictures import MOST_CLASSES, Curve, HeatMap, pictures_of
from streamsgd.model.predictor import Predictor
from streamsgd.model.published import Published

_SMALLEST, _LARGEST = 1e-16, 1e100  # a logarithmic axis has no zero, and Matplotlib's has an end
_ACROSS, _MOST_PANELS, _MOST_FOR_CLASSES, _LONGEST_TEXT = 3, 90, 18, 36
Panel = tuple[list[str], Callable[[Axes], None]]  # the lines of its title, and what draws it


@rc_context({"axes.spines.top": False, "axes.spines.right": False})
def draw(curves: Curves, model: Published, path: Path) -> None:
    most = _MOST_FOR_CLASSES if model.classes else _MOST_PANELS
    panels = [*islice(_panels(export_of(model, False)), most)] if model.plan.terms else []
    rows = math.ceil(len(panels) / _ACROSS)
    figure = Figure(figsize=(11, 4 + 3 * rows), layout="constrained")
    grid = figure.add_gridspec(1 + bool(rows), height_ratios=[4, 3 * rows][: 1 + bool(rows)])
    _progress(figure.add_subfigure(grid[0]), curves, model.epsilon)
    terms = figure.add_subfigure(grid[1]) if rows else figure
    for place, (title, paint) in enumerate(panels, start=1):
        axes = terms.add_subplot(rows, _ACROSS, place)
        axes.set_title("\n".join(map(_plain, filter(None, title))), fontsize=9)
        axes.tick_params(labelsize=8)
        paint(axes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # of a script that the font lacks
        figure.savefig(path, dpi=130)


def _panels(export: Export) -> Iterator[Panel]:
    """Classes share a curve's panel. Their crosses, which take one each, come after the curves."""
    scores = dict(islice((export.classes or {"": export}).items(), MOST_CLASSES))
    terms = [*zip(*(pictures_of(Predictor(own)) for own in scores.values()), strict=True)]
    terms.sort(key=lambda own: len(own) > 1 and isinstance(own[0], HeatMap))
    for own in terms:
        pictures = dict(zip(map(printable, scores), own, strict=True))
        if curves := {label: one for label, one in pictures.items() if isinstance(one, Curve)}:
            yield [own[0].name], partial(_curves, curves)
        for label, one in pictures.items():
            if isinstance(one, HeatMap):
                for title in islice(one.slices, 1 if label else None):
                    yield [one.name, label, title], partial(_heat_map, one, title)


def _plain(text: str, most: int = _LONGEST_TEXT) -> str:
    """Matplotlib would take what lies between dollars for a formula."""
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


def _curves(curves: dict[str, Curve], axes: Axes) -> None:
    for curve in curves.values():
        axes.plot(curve.x, curve.y)
        if curve.reach:
            ends = np.subtract(curve.y, curve.reach), np.add(curve.y, curve.reach)
            axes.fill_between(curve.x, *ends, alpha=0.2, linewidth=0)
    if len(curves) > 1:
        axes.legend(axes.lines, [_plain(label, 16) for label in curves], fontsize=7, frameon=False)
    axes.axhline(0, color="gray", linewidth=0.6)
    axes.set(xlabel=_plain(curve.name), ylabel="effect")


def _heat_map(heat: HeatMap, title: str, axes: Axes) -> None:
    largest = np.abs(np.nan_to_num([*heat.slices.values()])).max() or 1.0
    cells = axes.pcolormesh(heat.slices[title], cmap="RdBu", vmin=-largest, vmax=largest)
    axes.figure.colorbar(cells).ax.tick_params(labelsize=8)
    axes.set_facecolor("lightgray")  # where no row has been
    for axis, side in ((axes.xaxis, heat.across), (axes.yaxis, heat.up)):
        step = math.ceil(len(side.ticks) / (5 if side.is_number else 16))
        at = np.arange(0, len(side.ticks), step)
        turn = 90 * (axis is axes.xaxis and not side.is_number)
        axis.set_ticks(at + 0.5, [_plain(side.ticks[k], 16) for k in at], rotation=turn)
        axis.set_label_text(_plain(side.column))


def _progress(figure: SubFigure, curves: Curves, epsilon: float | None) -> None:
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
