"""The fitted quantiles along one variable, as ``plot_fit`` draws them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from qrci import plotting
from qrci._data.design_spec import DesignRows
from qrci._data.model_data import ModelData
from qrci._estimators.base import Estimation
from qrci._estimators.count import list_link_maps
from qrci._summary import format_confidence_level
from qrci._typing import Array, AxesLike, Figure, LabelsLike
from qrci._validation import suggest_choices
from qrci.errors import CrossingWarning, InputError, emit_warning
from qrci.results import quantile_order
from qrci.results.estimates import Estimates, InferenceResults
from qrci.results.tables import apply_labels

# More points than this would not be distinguishable in a figure of ordinary width.
_GRID_POINTS = 200


def _build_grid(data: ModelData, x: Any) -> tuple[pd.Series, Array, DesignRows]:
    """Return the variable x, a grid of its values, and the rows to predict along that grid."""
    frame = data.build_predictor_frame()
    numeric = [name for name, column in frame.items() if column.dtype.kind in "if"]
    choices = [name for name in numeric if frame[name].min() < frame[name].max()]
    x = choices[0] if x is None and len(choices) == 1 else x
    if x not in choices:
        raise InputError(
            f"x must name a numeric variable to plot against.{suggest_choices(x, choices)}"
        )
    # Quantiles of x cover its dense regions, and equal steps its sparse ones.
    values = np.unique(frame[x])
    step_indices = values.searchsorted(np.linspace(values[0], values[-1], _GRID_POINTS))
    quantiles = np.quantile(frame[x], np.linspace(0, 1, _GRID_POINTS), method="nearest")
    grid = np.union1d(quantiles, values.take(step_indices, mode="clip"))
    typical_values = {
        name: np.quantile(c, 0.5, method="nearest") if name in numeric else c.mode().iloc[0]
        for name, c in frame.items()
    }
    X = data.encode_predictors(pd.DataFrame(typical_values | {x: grid}))
    auxiliary = {}
    if (exposure := data.auxiliary.get("exposure")) is not None:
        is_plotted = np.array_equal(exposure, frame[x])
        median = np.quantile(exposure, 0.5, method="nearest")
        auxiliary["exposure"] = grid if is_plotted else np.full(len(grid), median)
    return frame[x], grid, DesignRows(X, (), pd.RangeIndex(len(grid)), auxiliary=auxiliary)


def plot_conditional_quantiles(
    estimation: Estimation,
    x: Any,
    inference: InferenceResults[Any] | None,
    band: str | None,
    alpha: float,
    rearrange: bool,
    labels: LabelsLike | None,
    ax: AxesLike | None,
) -> Figure:
    """Draw the curves along x, with bands from any ``inference``. See `Results.plot_fit`."""
    data, estimate, taus = estimation.data, estimation.estimate, estimation.taus
    variable, grid, rows = _build_grid(data, x)
    fitted = estimation.estimator.predict_quantiles(replace(estimate, effects=()), rows)
    if levels := data.row_problem.levels:
        row_effects = (sum(map(np.take, x, levels, strict=True)) for x in estimate.effects)
        fitted = fitted + list(map(np.median, row_effects))
    curves, band_label = [fitted], None
    if inference is not None:
        maps = list_link_maps(rows, taus) if estimation.estimator.family == "count" else []
        index = pd.RangeIndex(fitted.size)
        estimates = Estimates(inference.raw, rows.X, np.eye(len(taus)), index, None, None, maps)
        bounds = estimates.conf_int(alpha, simultaneous=band == "simultaneous").to_numpy()
        curves += list(bounds.reshape(len(taus), -1, 2).T)
        band_label = f"{format_confidence_level(alpha)} {band} bands ({inference.name})"
    crossings = quantile_order.find_crossings(fitted, taus, estimate.compute_rounding_error(rows))
    if rearrange:
        curves = [quantile_order.rearrange_quantiles(curve, taus) for curve in curves]
    elif len(points := grid[crossings.any(axis=1)]):
        emit_warning(
            f"The curves cross at {len(points)} of the {len(grid)} values of {variable.name!r} "
            f"that are drawn, from {points[0]:.4g} to {points[-1]:.4g}. Pass rearrange=True to "
            "sort them, or fit with noncrossing=.",
            CrossingWarning,
        )
    frames = [pd.DataFrame(curve, grid, taus).sort_index(axis=1) for curve in curves]
    response, name = apply_labels([data.encoder.response, variable.name], labels, data.names)
    return plotting.plot_fitted_quantiles(
        variable.rename(name), data.y, response, frames, band_label, ax
    )
