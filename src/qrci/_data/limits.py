"""The ``lower`` and ``upper`` columns of a censored model: each row's known limits."""

from dataclasses import replace

import numpy as np
import pandas as pd

from qrci._data.model_data import ModelData
from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci._typing import Array
from qrci.errors import InputError

# The direction in which a response is beyond each limit.
SIGNS = frozendict(lower=-1, upper=1)
# Twice the relative error of a number with 7 digits, or of a few float32 operations.
_RELATIVE_TOLERANCE = 1e-6
# Far from zero that would cover the data, so it is at most this fraction of their deviation.
_MAX_STANDARDIZED_TOLERANCE = 1e-4
# A point mass has at least this count and share of the rows, and this multiple of the count at the
# next value, which the extreme value of a count or a rating seldom has.
MIN_MASS_COUNT, MIN_MASS_SHARE, MIN_MASS_RATIO = 5, 0.01, 5


def get_limits(data: ModelData) -> tuple[Array, Array]:
    """Return each row's lower and upper limit, which are infinite if there is none."""
    lower, upper = (
        data.auxiliary.get(name, np.broadcast_to(sign * np.inf, len(data.y)))
        for name, sign in SIGNS.items()
    )
    return lower, upper


def _is_at_limit(values: Array, limits: Array) -> Array:
    """Return a mask of the ``values`` that equal their limit up to rounding."""
    # Neither an outlier nor the point mass at a limit affects this measure of spread.
    distinct = np.unique(values)
    deviation = compute_median_magnitude(distinct - np.median(distinct))
    tolerance = _RELATIVE_TOLERANCE * np.maximum(np.abs(limits), deviation)
    tolerance = np.minimum(tolerance, _MAX_STANDARDIZED_TOLERANCE * deviation)
    return np.asarray(np.isfinite(limits) & (np.abs(values - limits) <= tolerance))


def _describe_scale(data: ModelData, name: str) -> str:
    """Return a sentence on the scale of a limit, if the formula transforms the response."""
    if not data.encoder.is_response_transformed:
        return ""
    return f" {name} must be on the scale of {data.encoder.response}: transform it in the same way."


def _require_response_within(data: ModelData, y: Array, name: str) -> None:
    limits = data.auxiliary[name]
    if (excess := SIGNS[name] * (y - limits)).max() > 0:
        row, relation = excess.argmax(), "above" if name == "upper" else "below"
        raise InputError(
            f"{data.encoder.response} is {relation} {name} in {np.count_nonzero(excess > 0):,} of "
            f"{len(y):,} rows, such as {y[row]:.15g} with {name}={limits[row]:.15g}. A censored "
            f"response must be recorded at its limit.{_describe_scale(data, name)}"
        )


def _reject_untransformed_limit(data: ModelData, name: str) -> None:
    """Raise if a variable of the formula is clipped at a limit that the response never reaches."""
    limits = data.auxiliary[name]
    for variable, column in getattr(data.encoder, "variables", {}).items():
        values = np.asarray(column)
        if values.dtype.kind not in "iuf" or values.shape != limits.shape:
            continue
        is_at_limit = _is_at_limit(values, limits)
        is_clipped = (is_at_limit | (SIGNS[name] * (values - limits) < 0)).all()
        if is_clipped and is_at_limit.any() and str(variable) in data.encoder.response:
            raise InputError(
                f"{data.encoder.response} never reaches {name}, but {variable!r} does in "
                f"{np.count_nonzero(is_at_limit):,} rows.{_describe_scale(data, name)}"
            )


def _reject_point_mass(data: ModelData, name: str) -> None:
    """Raise if the rows that share a limit do not reach it, and have a point mass nearest to it."""
    y, limits, counts = data.y, data.auxiliary[name], data.problem.counts
    is_unreached = np.isfinite(limits) & ~np.isin(limits, limits[y == limits])
    if not is_unreached.any():
        return
    rows = pd.DataFrame({"limit": limits, "y": y, "count": 1 if counts is None else counts})
    masses = rows[is_unreached].groupby(["limit", "y"])["count"].sum()
    by_limit = masses.sort_index(ascending=name == "lower").groupby("limit")
    extremes, next_counts = by_limit.head(1), by_limit.shift(-1, fill_value=0)
    min_count = max(MIN_MASS_COUNT, MIN_MASS_SHARE * data.problem.nobs)
    extremes = extremes[extremes >= (MIN_MASS_RATIO * next_counts[extremes.index]).clip(min_count)]
    if len(extremes):
        limit, value = extremes.idxmax()
        raise InputError(
            f"No response reaches {name}={limit:.15g}, but {extremes.max():,.0f} equal "
            f"{value:.15g}, the nearest value to it. If those are censored, pass {name}="
            f"{value:.15g} for their rows; if not, an infinite limit.{_describe_scale(data, name)}"
        )


def check_limits(data: ModelData) -> ModelData:
    """Validate the limits, and return data whose censored responses equal them exactly."""
    names = [name for name in SIGNS if name in data.auxiliary]
    for name in names:
        if data.auxiliary[name].ndim > 1:
            raise InputError(f"{name} takes one column; got {data.auxiliary[name].shape[1]}.")
    lower, upper = get_limits(data)
    if len(rows := np.flatnonzero(lower >= upper)):
        raise InputError(
            f"lower must be below upper; got lower={lower[rows[0]]:.15g} and "
            f"upper={upper[rows[0]]:.15g} in the first of {len(rows):,} such rows."
        )
    y = data.y
    for name in names:
        y = np.where(_is_at_limit(data.y, data.auxiliary[name]), data.auxiliary[name], y)
    for name in names:
        _require_response_within(data, y, name)
    if not np.array_equal(y, data.y):
        data = replace(data, problem=replace(data.problem, y=y)).freeze_arrays()
    # One group's rows may be all censored, or none.
    if data.parent is not None:
        return data
    if ((y == lower) | (y == upper)).all():
        raise InputError(
            f"All {len(y):,} responses are at {' or '.join(names)}, so no quantile is identified."
        )
    for name in names:
        if data.encoder.is_response_transformed and not (y == data.auxiliary[name]).any():
            _reject_untransformed_limit(data, name)
        _reject_point_mass(data, name)
    return data
