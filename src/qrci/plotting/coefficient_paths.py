"""Coefficients as functions of tau, with their confidence bands."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from qrci._typing import Array, AxesLike, Figure
from qrci.plotting.figure import (
    BLUE,
    GREY,
    LITERAL_TEXT,
    RED,
    Axes,
    add_legend,
    compute_axis_limits,
    create_panels,
)

# A title of up to this many characters does not overlap the axis multiplier, such as 1e-5.
_MAX_SHORT_TITLE_LENGTH = 20
# With more taus, the markers would hide the line.
_MAX_MARKED_TAUS = 25
_HATCH_STYLE: dict[str, Any] = {"fill": False, "hatch": "//", "color": GREY, "alpha": 0.4, "lw": 0}


def plot_coefficients(
    taus: Array,
    names: Sequence[Hashable],
    curves: Array,
    means: Array | None,
    band: str,
    saturated_taus: Sequence[Array],
    ax: AxesLike | None,
) -> Figure:
    """Plot each coefficient against the increasing ``taus``, in a panel titled from ``names``.

    ``curves``, of shape (K, p, 3), has the estimate and the lower and upper bounds; ``means`` has
    those of least squares. An infinite bound extends to the panel's edge, and an interval with a
    NaN bound is omitted. ``band`` labels the intervals in the legend. A single tau is drawn as a
    point with an error bar, which the legend calls an interval. The range of each set of
    ``saturated_taus``, which the data cannot distinguish, is hatched.
    """
    figure, axes = create_panels(len(names), ax)
    ols_band = "Least squares' band"
    line_style: dict[str, Any] = {"ms": 3 * (len(taus) <= _MAX_MARKED_TAUS), "ls": "-", "lw": 1.5}
    if len(taus) == 1:
        line_style = {"ms": 6, "ls": "none"}
        band, ols_band = (label.replace(" band", " interval") for label in (band, ols_band))
    legend: dict[str, Any] = dict.fromkeys(["Estimate", band])
    for j, (axis, name) in enumerate(zip(axes, names, strict=True)):
        limits = compute_axis_limits(np.append(curves[:, j], [] if means is None else means[j]))
        estimate = curves[:, j, 0].clip(*limits)
        [legend["Estimate"]] = axis.plot(taus, estimate, color=BLUE, marker="o", **line_style)
        legend[band] = _draw_intervals(axis, taus, curves[:, j, 1:], limits) or legend[band]
        if means is not None and not np.isnan(means[j, 0]):
            legend["Least squares"] = axis.axhline(means[j, 0], color=RED, ls="--", lw=1.2)
            if not np.isnan(bounds := means[j, 1:].clip(*limits)).any():
                legend[ols_band] = axis.axhspan(*bounds, color=RED, alpha=0.1, lw=0)
        for tau_set in saturated_taus:
            span = axis.axvspan(tau_set.min(), tau_set.max(), **_HATCH_STYLE)
            legend["Too few rows to separate taus"] = span
        _format_panel(axis, str(name), taus, limits)
    legend = {label: handle for label, handle in legend.items() if handle is not None}
    add_legend(axes[0], list(legend.values()), list(legend), below_figure=ax is None)
    return figure


def _draw_intervals(axis: Axes, taus: Array, bounds: Array, limits: tuple[float, float]) -> Any:
    """Draw the intervals ``bounds``, of shape (K, 2). Return a legend handle; None if all are NaN.

    A band needs intervals at two adjacent taus, so an isolated interval becomes an error bar.
    """
    lower, upper = bounds.clip(*limits).T
    has_interval = ~np.isnan(bounds).any(axis=1)
    padded = np.pad(has_interval, 1)
    is_isolated = has_interval & ~padded[:-2] & ~padded[2:]
    handle: Any = None
    if is_isolated.any():
        x = taus[is_isolated]
        handle = axis.vlines(x, lower[is_isolated], upper[is_isolated], BLUE, lw=1.5)
        for bound, limit, arrow in zip(bounds[is_isolated].T, limits, "v^", strict=True):
            is_finite = np.isfinite(bound)
            axis.scatter(x[is_finite], bound[is_finite], 90, BLUE, marker="_")
            edge = np.full(len(x), limit)[~is_finite]
            axis.scatter(x[~is_finite], edge, 36, BLUE, marker=arrow, clip_on=False)
    if (has_interval & ~is_isolated).any():
        handle = axis.fill_between(taus, lower, upper, color=BLUE, alpha=0.2, lw=0)
    return handle


def _format_panel(axis: Axes, title: str, taus: Array, limits: tuple[float, float]) -> None:
    axis.axhline(0, color=GREY, lw=0.6, zorder=0)
    axis.set(ylim=limits, xlabel="Quantile")
    # With y=None, matplotlib measures the tick labels to position the title, which takes most of
    # the drawing time.
    title_y: Any = 1.0 if len(title) <= _MAX_SHORT_TITLE_LENGTH else None
    axis.set_title(title, fontsize="medium", y=title_y, **LITERAL_TEXT)
    axis.locator_params(nbins=4)
    if len(taus) == 1:
        axis.set_xticks(taus, [f"{taus[0]:g}"])
    elif taus[0] <= 0.25 and taus[-1] >= 0.75:
        axis.set_xticks([0.25, 0.5, 0.75])
