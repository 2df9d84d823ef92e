"""The terms of an additive model: curves with their bands, surfaces and random intercepts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
lazy from matplotlib import colormaps

from qrci._typing import Array, AxesLike, Figure
from qrci.plotting.figure import (
    BLUE,
    GREY,
    LITERAL_TEXT,
    MAX_VECTOR_POINTS,
    Axes,
    add_legend,
    create_panels,
)

_MAX_LEGEND_ENTRIES = 9


class CurvePanel(NamedTuple):
    """A smooth at ``x``. ``values``, of shape (K, m, 3), has its estimate and two bounds."""

    title: str
    x_label: str
    x: Array
    values: Array

    def draw_panel(self, axis: Axes, colors: Sequence[Any], response: str) -> None:
        """Draw each tau's curve and band."""
        for (estimate, lower, upper), color in zip(self.values.mT, colors, strict=True):
            axis.plot(self.x, estimate, color=color, lw=1.6)
            opacity = 0.25 / math.sqrt(len(colors))
            axis.fill_between(self.x, lower, upper, color=color, alpha=opacity, lw=0)
        axis.axhline(0, color=GREY, lw=0.6, zorder=0)
        _label_axes(axis, self.x_label, f"Effect on {response}")


class SurfacePanel(NamedTuple):
    """A surface at one tau: ``values[i, j]`` is its estimate at ``grids[0][j], grids[1][i]``."""

    title: str
    axis_labels: Sequence[str]
    grids: Sequence[Array]
    values: Array
    limit: float

    def draw_panel(self, axis: Axes, colors: Sequence[Any], response: str) -> None:
        """Draw labelled contours, on a colour scale from ``-limit`` to ``limit``."""
        # The darkest colours are left unused, so that the labels stay legible.
        bound = 1.4 * self.limit
        filled = axis.contourf(*self.grids, self.values, 10, cmap="RdBu_r", vmin=-bound, vmax=bound)
        lines = axis.contour(*self.grids, self.values, filled.levels, colors="k", linewidths=0.4)
        axis.clabel(lines, fontsize="x-small")
        _label_axes(axis, *self.axis_labels)


class EffectsPanel(NamedTuple):
    """A factor's random intercepts, of shape (K, levels)."""

    title: str
    effects: Array

    def draw_panel(self, axis: Axes, colors: Sequence[Any], response: str) -> None:
        """Draw each tau's effects as a normal quantile plot."""
        count = self.effects.shape[1]
        scores, is_large = ndtri((np.arange(count) + 0.5) / count), count > MAX_VECTOR_POINTS
        for effects, color in zip(np.sort(self.effects), colors, strict=True):
            axis.scatter(scores, effects, 10, color=color, lw=0, rasterized=is_large)
        axis.axhline(0, color=GREY, lw=0.6, zorder=0)
        _label_axes(axis, f"Normal quantiles of {count:,} levels", f"Effect on {response}")


type TermPanel = CurvePanel | SurfacePanel | EffectsPanel


def _label_axes(axis: Axes, x_label: str, y_label: str) -> None:
    axis.set_xlabel(x_label, **LITERAL_TEXT)
    axis.set_ylabel(y_label, **LITERAL_TEXT)


def plot_additive_terms(
    panels: Sequence[TermPanel], taus: Array, response: str, band: str | None, ax: AxesLike | None
) -> Figure:
    """Draw the ``panels``, with a colour for each tau. ``band`` labels the bands in the legend."""
    size = (5.5, 3.4) if len(panels) == 1 else (3.8, 3.0)
    figure, axes = create_panels(len(panels), ax, size)
    colors = [BLUE] if len(taus) == 1 else list(colormaps["viridis"](0.9 * taus))
    for panel, axis in zip(panels, axes, strict=True):
        panel.draw_panel(axis, colors, response)
        axis.set_title(panel.title, fontsize="medium", **LITERAL_TEXT)
    if line_axes := [a for a, x in zip(axes, panels, strict=True) if type(x) is not SurfacePanel]:
        axis, legend = line_axes[0], dict[str, Any]()
        for k in np.argsort(taus)[:: math.ceil(len(taus) / _MAX_LEGEND_ENTRIES)]:
            [legend[f"tau = {taus[k]:g}"]] = axis.plot([], [], color=colors[k], lw=1.6)
        if band is not None and any(isinstance(panel, CurvePanel) for panel in panels):
            color = BLUE if len(taus) == 1 else GREY
            legend[band] = axis.fill_between([], [], [], color=color, alpha=0.25, lw=0)
        add_legend(axis, list(legend.values()), list(legend), below_figure=ax is None)
    return figure
