"""Fitted conditional quantiles over a scatter plot of the data."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
lazy from matplotlib import colormaps

from qrci._typing import Array, AxesLike, Figure
from qrci.plotting.figure import GREY, LITERAL_TEXT, MAX_VECTOR_POINTS, create_panels

# More points would take longer to draw without changing the figure visibly.
_MAX_SCATTER_POINTS = 20_000
_MAX_LEGEND_ENTRIES = 9


def plot_fitted_quantiles(
    x: pd.Series,
    y: Array,
    response: str,
    curves: Sequence[pd.DataFrame],
    band: str | None,
    ax: AxesLike | None,
) -> Figure:
    """Plot a curve for each tau over a scatter plot of ``x`` and ``y``, subsampled if large.

    ``curves`` has the estimates, with a column for each tau. If there is a ``band`` label, the
    lower and upper bounds follow them.
    """
    estimates, *bounds = curves
    figure, (axis,) = create_panels(1, ax, (6, 3.8))
    point_count = min(len(y), _MAX_SCATTER_POINTS)
    rows = np.random.default_rng(0).choice(len(y), point_count, replace=False)
    opacity = float(np.clip(15 / np.sqrt(point_count), 0.1, 0.6))
    is_large = len(y) > MAX_VECTOR_POINTS
    axis.scatter(x.iloc[rows], y[rows], 9, GREY, alpha=opacity, lw=0, rasterized=is_large)
    handles = []
    for tau, curve in estimates.iloc[:, ::-1].items():
        color = colormaps["viridis"](0.9 * tau)
        handles += axis.plot(curve.index, curve, color=color, lw=1.6, label=f"{tau:g}")
        if bounds:
            lower, upper = (bound[tau] for bound in bounds)
            axis.fill_between(curve.index, lower, upper, color=color, alpha=0.25, lw=0)
    if band is not None:
        axis.set_title(band, fontsize="medium", **LITERAL_TEXT)
    axis.set_xlabel(str(x.name), **LITERAL_TEXT)
    axis.set_ylabel(response, **LITERAL_TEXT)
    handles = handles[:: math.ceil(len(handles) / _MAX_LEGEND_ENTRIES)]
    axis.legend(handles=handles, title="Quantile", frameon=False, fontsize="small")
    return figure
