"""A family of coefficients with their intervals, such as an event study's leads and lags."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from matplotlib import colormaps

from qrci._typing import Array, AxesLike, Figure
from qrci.plotting.figure import (
    BLUE,
    GREY,
    LITERAL_TEXT,
    Axes,
    add_legend,
    compute_axis_limits,
    create_panels,
)

# The taus at one position together take up to this share of the distance to the next.
_MAX_DODGE_WIDTH = 0.6
# About this many characters of tick labels fit side by side, or this many slanted labels.
_MAX_TICK_CHARACTERS, _MAX_TICKS = 70, 30
_MARKERS = "osD^v"


def plot_term_family(
    taus: Array,
    ticks: Mapping[float, str],
    is_reference: Array,
    values: Array,
    axis_labels: tuple[str, str],
    interval_label: str | None,
    ax: AxesLike | None,
) -> Figure:
    """Plot coefficients at the increasing positions ``ticks``, with an offset for each tau.

    ``values``, of shape (K, m, 3), has the estimate and the two bounds at each position that is not
    a reference. An infinite bound extends to the panel's edge.
    """
    figure, [axis] = create_panels(1, ax, (7, 3.6))
    positions, K = np.array(list(ticks)), len(taus)
    spacing = np.diff(positions).min() if len(positions) > 1 else 1
    offsets = (np.arange(K) - (K - 1) / 2) * spacing * _MAX_DODGE_WIDTH / max(K, 3)
    colors: Any = [BLUE] if K == 1 else colormaps["viridis"](0.9 * taus)
    limits = compute_axis_limits(np.append(values, 0))
    legend: dict[str, Any] = {}
    for k, (estimate, lower, upper) in enumerate(values.clip(*limits).mT):
        x, marker = positions[~is_reference] + offsets[k], _MARKERS[k % len(_MARKERS)]
        # The intervals are one line with gaps, because a legend avoids lines but not collections.
        ends = np.column_stack([lower, upper, np.full(len(x), np.nan)])
        axis.plot(x.repeat(3), ends.ravel(), color=colors[k], lw=1.3)
        [legend[f"tau = {taus[k]:g}"]] = axis.plot(x, estimate, marker, color=colors[k], ms=4.5)
    if is_reference.any():
        x = positions[is_reference]
        [legend["Reference"]] = axis.plot(x, np.zeros(len(x)), "o", color="black", mfc="white")
    axis.axhline(0, color=GREY, lw=0.8, zorder=0)
    axis.set(xlim=(positions[0] - spacing / 2, positions[-1] + spacing / 2), ylim=limits)
    axis.set_xlabel(axis_labels[0], **LITERAL_TEXT)
    axis.set_ylabel(axis_labels[1], **LITERAL_TEXT)
    _label_ticks(axis, ticks)
    box = add_legend(axis, list(legend.values()), list(legend), below_figure=ax is None)
    box.set_title(interval_label or "")
    box.get_title().set(size="small", **LITERAL_TEXT)
    return figure


def _label_ticks(axis: Axes, ticks: Mapping[float, str]) -> None:
    """Label the positions, or every few of many, and slant labels that would overlap."""
    step = math.ceil(len(ticks) / _MAX_TICKS)
    positions, labels = list(ticks)[::step], list(ticks.values())[::step]
    is_crowded = len(labels) * (max(map(len, labels)) + 1) > _MAX_TICK_CHARACTERS
    style = LITERAL_TEXT | {"rotation": 45, "ha": "right"} if is_crowded else LITERAL_TEXT
    axis.set_xticks(positions, labels, **style)
