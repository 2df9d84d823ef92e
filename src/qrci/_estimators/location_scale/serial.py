"""The share of the errors' scale that serial correlation moves into each level's effect.

Two normal errors with the correlation r differ by ``sqrt(1 - r)`` times as much as independent
ones. Under a first-order autoregression, the ratio of adjacent differences to all differences
within levels therefore determines the correlation, and that determines the share.
"""

from typing import NamedTuple

import numpy as np

from qrci._estimators.location_scale.levels import Levels
from qrci._typing import Array

# The estimate is limited to this range. Near 1, the errors cannot be told from the effects.
_CORRELATIONS = np.linspace(-0.8, 0.8, 33)


class SerialCorrection(NamedTuple):
    """The errors' ``correlation``, with its ``influence``, and each row's ``factors`` on its scale.

    ``gradient`` is the derivative of the factors' mean logarithm with respect to the correlation.
    """

    correlation: float
    influence: Array
    factors: Array
    gradient: float


def _compute_retained_shares(sizes: Array) -> Array:
    """Return the mean of ``sqrt(1 - r)`` over a level's pairs, by correlation and by level size."""
    lags = np.arange(1, sizes.max())
    roots = np.sqrt(1 - _CORRELATIONS[:, None] ** lags)
    # A level of T rows has T - k pairs at the lag k.
    totals = roots.cumsum(axis=1).cumsum(axis=1)
    return np.asarray(totals[:, sizes - 2] / (sizes * (sizes - 1) / 2))


def estimate_serial_correction(
    levels: Levels, errors: Array, l_scales: Array, times: Array
) -> SerialCorrection | None:
    """Estimate the correction from standardised ``errors`` and the pseudo-values of their L-scale.

    The result is None unless each observation has its own time within its level.
    """
    order = levels.rank_rows(times)
    is_adjacent = np.diff(levels.codes[order]) == 0
    earlier, later = order[:-1][is_adjacent], order[1:][is_adjacent]
    if (times[earlier] == times[later]).any() or levels.counts.max() > 1:
        return None
    weights, differences = np.zeros((2, len(errors)))
    weights[later] = levels.weights[later] * (levels.row_sizes[later] > 2)
    differences[later] = np.abs(errors[later] - errors[earlier]) / 2
    level_scales = levels.compute_means(l_scales)
    if (total := weights @ level_scales) <= 0:
        return None
    ratio = weights @ differences / total
    sizes, size_codes = np.unique(levels.sizes.astype(int).clip(2), return_inverse=True)
    shares, size_codes = _compute_retained_shares(sizes), size_codes[levels.codes]
    mean_shares = shares @ np.bincount(size_codes, weights) / weights.sum()
    ratios = np.sqrt(1 - _CORRELATIONS) / mean_shares
    correlation = float(np.interp(-ratio, -ratios, _CORRELATIONS))
    ratio_slope, gradient = (
        float(np.interp(correlation, _CORRELATIONS, np.gradient(values, _CORRELATIONS)))
        for values in (ratios, -np.log(mean_shares))
    )
    influence = weights * (differences - ratio * level_scales) / (total * ratio_slope)
    factors = 1 / np.array([np.interp(correlation, _CORRELATIONS, column) for column in shares.T])
    return SerialCorrection(correlation, influence, factors[size_codes], gradient)
