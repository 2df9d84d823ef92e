"""Percentile intervals, and the p-values that agree with them.

The i-th of B sorted draws is the quantile at ``i / (B + 1)``. Beyond the extreme draws, the tail is
extrapolated from the median with the shape of Student's t, so every level has an interval and
p-values have no lower bound.
"""

import numpy as np
from scipy.special import stdtr, stdtrit

from qrci._typing import Array


def compute_percentile_intervals(draws: Array, tails: Array, df: int) -> Array:
    """Return two limits for each row of ``draws``, with the one-sided probabilities ``tails``."""
    draws, B = np.sort(draws, axis=1), draws.shape[1]
    rank = np.nan_to_num((B + 1) * tails - 1)
    i = rank.clip(0).astype(int)
    fraction = rank % 1
    outer, inner = (np.take_along_axis(draws, np.hstack([j, -1 - j]), 1) for j in (i, i + 1))
    median = np.median(draws, axis=1, keepdims=True)
    tail_ratio = stdtrit(df, tails.clip(1e-100)) / stdtrit(df, 1 / (B + 1))
    interpolated = outer * (1 - fraction) + inner * fraction
    extrapolated = median + (outer - median) * tail_ratio
    return np.asarray(np.where(rank < 0, extrapolated, interpolated))


def compute_percentile_pvalues(draws: Array, df: int) -> Array:
    """Return, for each row of ``draws``, the smallest alpha at which its interval excludes zero."""
    B = draws.shape[1]
    median = np.median(draws, axis=1)
    draws = draws * np.where(median < 0, -1, 1)[:, None]
    median = np.abs(median)
    nonpositive_count = np.count_nonzero(draws <= 0, axis=1)
    min_positive = np.where(draws > 0, draws, np.inf).min(axis=1)
    max_nonpositive = np.where(draws <= 0, draws, -np.inf).max(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        interpolated = (nonpositive_count - max_nonpositive / (min_positive - max_nonpositive)) / (
            B + 1
        )
        extrapolated = stdtr(df, stdtrit(df, 1 / (B + 1)) * median / (median - min_positive))
    return np.asarray(
        np.minimum(2 * np.where(nonpositive_count > 0, interpolated, extrapolated), 1)
    )
