"""The panel grid, legend, axis limits and style that all plots share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import matplotlib.axes
lazy import matplotlib.legend
lazy import matplotlib.pyplot as plt

from qrci._typing import Array, AxesLike, Figure
from qrci._validation import check_size
from qrci.errors import InputError

type Axes = matplotlib.axes.Axes
type Legend = matplotlib.legend.Legend

BLUE, RED, GREY = "#1f5a96", "#c0392b", "#7f7f7f"
# Labels come from users' data, so a dollar sign in one is not a math delimiter.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
# A scatter plot with more points is rasterised, to keep PDF and SVG files small.
MAX_VECTOR_POINTS = 2000
_MAX_PANELS = 60


def create_panels(
    panel_count: int,
    ax: AxesLike | None,
    panel_size: tuple[float, float] = (3.3, 2.6),
    column_count: int | None = None,
) -> tuple[Figure, list[Axes]]:
    """Return a figure and ``panel_count`` axes: those in ``ax``, or a new grid if it is None."""
    if ax is not None:
        axes = list(np.ravel(np.array(ax, dtype=object)))
        if len(axes) < panel_count:
            raise InputError(f"The plot has {panel_count} panels, but `ax` has {len(axes)} axes.")
        return axes[0].figure, axes[:panel_count]
    try:
        create_subplots = plt.subplots
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Plotting requires matplotlib, from qrci's plot extra. Run pip install matplotlib."
        ) from error
    check_size(panel_count, _MAX_PANELS, "panels", "Choose some with terms=.")
    column_count = column_count or _choose_column_count(panel_count)
    row_count = math.ceil(panel_count / column_count)
    figsize = (max(panel_size[0] * column_count, 5), panel_size[1] * row_count + 0.6)
    figure, grid = create_subplots(
        row_count, column_count, figsize=figsize, layout="constrained", squeeze=False
    )
    for unused_axis in grid.flat[panel_count:]:
        unused_axis.remove()
    for axis in grid.flat[:panel_count]:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat[:panel_count])


def _choose_column_count(panel_count: int) -> int:
    if panel_count <= 3:
        return panel_count
    return 2 if panel_count == 4 else 3 if panel_count <= 9 else 4


def add_legend(
    axis: Axes, handles: Sequence[Any], labels: Sequence[str], *, below_figure: bool
) -> Legend:
    """Add a legend inside ``axis``, or below its figure if that is not the caller's."""
    parent: Any = axis.figure if below_figure else axis
    position: dict[str, Any] = {}
    if below_figure:
        # About 11 characters fit in an inch, and an entry is at least 1.15 inches wide.
        entry_width = max((max(map(len, labels)) + 4) / 11, 1.15)
        column_count = min(len(labels), int(parent.get_figwidth() / entry_width) + 1)
        position = {"loc": "outside lower center", "ncols": column_count}
    legend: Legend = parent.legend(handles, labels, frameon=False, fontsize="small", **position)
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT)
    return legend


def compute_axis_limits(values: Array) -> tuple[float, float]:
    """Return the range of the finite ``values`` plus a margin; (-1, 1) if there are none."""
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return -1, 1
    margin = 0.08 * (np.ptp(finite_values) or abs(finite_values[0]) or 1)
    return finite_values.min() - margin, finite_values.max() + margin
