"""The plots of qmet: a marginal test, its p-values, and a forward selection."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from qrci._typing import Array, AxesLike, Figure
from qrci.plotting.figure import (
    BLUE,
    GREY,
    LITERAL_TEXT,
    MAX_VECTOR_POINTS,
    RED,
    Axes,
    add_legend,
    create_panels,
)


def plot_marginal_test(
    null_draws: Array | None, statistic: float, title: str, top: pd.Series, ax: AxesLike | None
) -> Figure:
    """Plot the null distribution of a test, if it has draws, and the ``top`` predictors."""
    figure, axes = create_panels(1 + (null_draws is not None), ax, (4.2, 2.8))
    if null_draws is not None:
        limits = np.quantile(null_draws, [0.002, 0.998], method="nearest")
        axes[0].hist(null_draws.clip(*limits), bins=40, density=True, color=BLUE, alpha=0.45)
        axes[0].axvline(statistic, color=RED, lw=1.5, label="Observed")
        axes[0].set(xlabel="Statistic under the null", ylabel="Density")
        axes[0].set_title(title, fontsize="medium")
        axes[0].legend(frameon=False, fontsize="small")
    axes[-1].barh(np.arange(len(top)), top, color=BLUE, height=0.65)
    axes[-1].set_yticks(np.arange(len(top)), map(str, top.index), **LITERAL_TEXT)
    axes[-1].set(ylim=(len(top) - 0.5, -0.5), xlabel=top.name)
    axes[-1].set_title("Strongest predictors", fontsize="medium")
    return figure


def plot_manhattan(
    points: pd.DataFrame, thresholds: Mapping[str, float], ax: AxesLike | None
) -> Figure:
    """Plot each ``pvalue`` by ``chromosome`` and ``position``, in red where ``is_hit``."""
    figure, (axis,) = create_panels(1, ax, (9, 3))
    chromosomes = points.groupby("chromosome", sort=False)
    lengths = chromosomes["position"].max() - chromosomes["position"].min()
    # Adjacent chromosomes are separated by 1% of the total length.
    offsets = (lengths + (lengths.sum() / 100 or 1)).cumsum() - lengths
    style: dict[str, Any] = {"lw": 0, "rasterized": len(points) > MAX_VECTOR_POINTS}
    for k, (name, rows) in enumerate(chromosomes):
        x, y, is_hit = rows["position"], -np.log10(rows["pvalue"]), rows["is_hit"]
        x = x if len(lengths) == 1 else x - x.min() + offsets[name]
        axis.scatter(x[~is_hit], y[~is_hit], 7, (BLUE, GREY)[k % 2], **style)
        axis.scatter(x[is_hit], y[is_hit], 14, RED, **style)
    if len(lengths) > 1:
        names = map(str, lengths.index)
        axis.set_xticks(offsets + lengths / 2, names, fontsize="small", **LITERAL_TEXT)
    axis.set_xlabel("Chromosome" if len(lengths) > 1 else "Position")
    _draw_thresholds(axis, thresholds, below_figure=ax is None)
    return figure


def plot_qq(
    pvalues: Array, inflation: float, thresholds: Mapping[str, float], ax: AxesLike | None
) -> Figure:
    """Plot the sorted p-values against the expected uniform order statistics, both as -log10."""
    figure, (axis,) = create_panels(1, ax, (4, 3.6))
    expected = -np.log10(np.arange(1, len(pvalues) + 1) / (len(pvalues) + 1))
    observed = -np.log10(np.sort(pvalues))
    axis.plot([0, expected[0]], [0, expected[0]], color=GREY, lw=0.8)
    axis.scatter(expected, observed, 9, BLUE, lw=0, rasterized=len(pvalues) > MAX_VECTOR_POINTS)
    axis.set_xlabel("Expected -log10 of the p-value")
    axis.set_title(f"Inflation {inflation:.3f}", fontsize="medium")
    _draw_thresholds(axis, thresholds, below_figure=ax is None)
    return figure


def _draw_thresholds(axis: Axes, thresholds: Mapping[str, float], *, below_figure: bool) -> None:
    lines = [
        axis.axhline(-np.log10(max(pvalue, 1e-308)), color=RED, ls=line_style, lw=1)
        for pvalue, line_style in zip(thresholds.values(), ("--", ":"), strict=True)
    ]
    axis.set(ylabel="-log10 of the p-value", ylim=(0, None))
    add_legend(axis, lines, list(thresholds), below_figure=below_figure)


def plot_forward_selection(table: pd.DataFrame, alpha: float, ax: AxesLike | None) -> Figure:
    """Plot the p-value and the loss at each step of a forward selection."""
    figure, (pvalue_axis, loss_axis) = create_panels(2, ax, (4.2, 3))
    pvalue_axis.semilogy(table.index, table["pvalue"].clip(1e-16), "o-", color=BLUE, ms=4)
    pvalue_axis.axhline(alpha, color=RED, ls="--", lw=1)
    loss_axis.plot(table.index, table["loss"], "o-", color=BLUE, ms=4)
    for axis, label in ((pvalue_axis, "p-value"), (loss_axis, "Mean check loss")):
        names = map(str, table["predictor"])
        axis.set_xticks(
            table.index, names, rotation=60, ha="right", rotation_mode="anchor", **LITERAL_TEXT
        )
        axis.set_ylabel(label)
    return figure
