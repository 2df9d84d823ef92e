"""The lasso's coefficients and selection criterion as functions of the penalty alpha."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from qrci._typing import AxesLike, Figure
from qrci.plotting.figure import BLUE, GREY, RED, Axes, add_legend, create_panels

# The largest coefficients get a colour and a legend entry. The others are grey.
_MAX_LABELLED_PATHS = 7


def plot_lasso_paths(
    fits: Mapping[float, tuple[pd.DataFrame, pd.DataFrame | None, float]], ax: AxesLike | None
) -> Figure:
    """Plot ``fits[tau] = (coefficient path, criterion or None, selected alpha)`` for each tau."""
    has_criterion = any(criterion is not None for _, criterion, _ in fits.values())
    panels_per_tau = 1 + has_criterion
    figure, axes = create_panels(
        panels_per_tau * len(fits), ax, (5, 3.2), column_count=2 if has_criterion else None
    )
    for k, (tau, (path, criterion, alpha)) in enumerate(fits.items()):
        tau_axes = axes[panels_per_tau * k : panels_per_tau * (k + 1)]
        _draw_path(tau_axes[0], path, alpha)
        if criterion is not None:
            _draw_criterion(tau_axes[1], criterion)
        for axis in tau_axes:
            axis.axvline(alpha, color=RED, ls="--", lw=1)
            axis.set(xscale="log" if min(alpha, *path.index) > 0 else "linear", xlabel="alpha")
            axis.xaxis.set_inverted(True)
            axis.set_title(f"tau = {tau:g}", fontsize="medium")
    return figure


def _draw_path(axis: Axes, path: pd.DataFrame, alpha: float) -> None:
    magnitudes_at_alpha = path.iloc[np.abs(path.index - alpha).argmin()].abs().to_numpy()
    order = np.lexsort([-path.abs().max().to_numpy(), -magnitudes_at_alpha])
    labelled = path.iloc[:, order[:_MAX_LABELLED_PATHS]]
    axis.plot(path.index, path.iloc[:, order[_MAX_LABELLED_PATHS:]], color=GREY, lw=0.5, alpha=0.5)
    if lines := axis.plot(path.index, labelled, lw=1.4):
        legend = add_legend(axis, lines, list(map(str, labelled.columns)), below_figure=False)
        legend.set(loc="upper left", bbox_to_anchor=(1, 1))
    axis.set(ylabel="Standardised coefficient")


def _draw_criterion(axis: Axes, criterion: pd.DataFrame) -> None:
    values, standard_errors = criterion.iloc[:, 0], criterion.get("se", 0)
    lower, upper = values - standard_errors, values + standard_errors
    axis.plot(values.index, values, "o-", color=BLUE, ms=2.5, lw=1.2)
    axis.fill_between(values.index, lower, upper, color=BLUE, alpha=0.2, lw=0)
    axis.set(ylabel="BIC" if values.name == "bic" else "Cross-validated check loss")
