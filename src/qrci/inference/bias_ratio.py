"""The ratio of the incidental parameter bias to its change when each level is split in two.

Under weak heteroscedasticity, both are a column's effect on the errors' scale times a function of
tau, the level sizes and the errors' distribution. That distribution is taken from the generalized
lambda family, whose quantile function is ``(u^a - 1) / a - ((1 - u)^b - 1) / b``, by matching its
L-moments. Those of a level's residuals do not depend on the level's effect, however few they are.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import boxcox, gammaln

from qrci._solver import Problem
from qrci._solver.problem import get_unit_codes
from qrci._typing import Array

# Half of a level must keep two rows, or it has no information about the slopes.
MIN_SPLIT_LEVEL_SIZE = 3
# The ratio exceeds this only for a tau far beyond a level's extremes, where it is unreliable.
MAX_BIAS_RATIO = 3.0
# A row with a frequency weight is split into at most this many copies. Beyond it, bias is small.
_MAX_ROW_COPIES = 20
# A level's L-scale counts as at most this multiple of the median one, to limit outliers.
_MAX_SCALE_RATIO = 5
# The reference distributions that match a shape lie within about this of it, in L-moment ratios.
# It is the spacing of their grid, and the sampling error of the shape is added to it.
_MIN_BANDWIDTH = 0.02
_PROBABILITY_GRID = (np.arange(1000) + 0.5) / 1000
# Every pair of a and b, from the tail of t(2) to that of the uniform distribution.
_LEFT_TAILS, _RIGHT_TAILS = np.mgrid[-0.5:1:21j, -0.5:1:21j].reshape(2, -1, 1)


class ErrorShape(NamedTuple):
    """The errors' L-skewness and L-kurtosis, and the ``bandwidth`` within which they are known."""

    skewness: float
    kurtosis: float
    bandwidth: float


# Without data, the tails are taken as slightly heavier than logistic ones, whose L-kurtosis is 1/6.
_DEFAULT_SHAPE = ErrorShape(0, 0.21, 0.04)


def count_row_copies(counts: Array) -> Array:
    """Return the number of copies into which each row with a frequency weight is expanded."""
    return np.asarray(counts.clip(1, _MAX_ROW_COPIES).astype(int))


def estimate_error_shape(residuals: Array, units: Array) -> ErrorShape:
    """Pool the unbiased sample L-moments of the levels. The r-th needs r rows."""
    order = np.lexsort([residuals, units])
    residuals, units = residuals[order], units[order]
    sizes = np.bincount(units)
    starts = (sizes.cumsum() - sizes)[units]
    ranks, terms = np.arange(len(units)) - starts, residuals - residuals[starts]
    weighted_moments = []
    for r in range(4):
        weighted_moments.append(np.bincount(units, terms))
        terms = terms * (ranks - r) / (sizes[units] - 1 - r).clip(1)
    legendre_coefficients = np.array([[-1, 2, 0, 0], [1, -6, 6, 0], [-1, 12, -30, 20]])
    moments = legendre_coefficients @ weighted_moments
    if not (is_used := (sizes >= 3) & (moments[0] > 0)).any():
        return _DEFAULT_SHAPE
    moments, sizes = moments[:, is_used], sizes[is_used]
    scales = moments[0] / sizes
    second, third, fourth = moments * np.minimum(1, _MAX_SCALE_RATIO * np.median(scales) / scales)
    fourth = np.where(sizes >= 4, fourth, _DEFAULT_SHAPE.kurtosis * second)
    # The standard error of either ratio is about 0.5 / sqrt(n).
    bandwidth = np.hypot(_MIN_BANDWIDTH, 0.5 / np.sqrt(sizes.sum()))
    return ErrorShape(third.sum() / second.sum(), fourth.sum() / second.sum(), bandwidth)


def _compute_quantiles(u: Array | float) -> Array:
    """Return the u-quantiles of each reference distribution, in rows."""
    return np.asarray(boxcox(u, _LEFT_TAILS) - boxcox(1 - u, _RIGHT_TAILS))


@cache
def _tabulate_references() -> tuple[Array, Array]:
    """Return each reference's densities on `_PROBABILITY_GRID`, and those times its quantiles."""
    u = _PROBABILITY_GRID
    densities = 1 / (u ** (_LEFT_TAILS - 1) + (1 - u) ** (_RIGHT_TAILS - 1))
    return densities, densities * _compute_quantiles(u)


def _compute_reference_weights(shape: ErrorShape) -> Array:
    """Return a Gaussian kernel about ``shape``, over each reference's squared L-scale."""
    tails = np.hstack([_LEFT_TAILS, _RIGHT_TAILS])
    second = 1 / ((tails + 1) * (tails + 2))
    third = second * (tails - 1) / (tails + 3)
    fourth = third * (tails - 2) / (tails + 4)
    scales = second.sum(axis=1)
    skewness, kurtosis = (third[:, 0] - third[:, 1]) / scales, fourth.sum(axis=1) / scales
    distances = (skewness - shape.skewness) ** 2 + (kurtosis - shape.kurtosis) ** 2
    return np.asarray(np.exp((distances.min() - distances) / (2 * shape.bandwidth**2)) / scales**2)


def _compute_effective_quantile(level_sizes: Array, tau: float) -> Array:
    """Return the error quantile that the slopes estimate, for each reference distribution.

    A level's loss has a kink where its j-th and next residuals tie, for j on either side of
    ``T tau``. The slopes estimate the mean error at those ties, whose density is proportional to
    ``F^(j-1) (1 - F)^(T-j-1) f^2``.
    """
    F = _PROBABILITY_GRID
    tie_weights = np.zeros(len(F))
    for T, level_count in zip(*np.unique(level_sizes, return_counts=True), strict=True):
        floor, fraction = divmod(T * tau, 1)
        for j, slope_change in ((floor, 1 - fraction), (floor + 1, fraction)):
            if 1 <= j <= T - 1:
                log_orderings = gammaln(T + 1) - gammaln(j) - gammaln(T - j)
                log_probability = (j - 1) * np.log(F) + (T - j - 1) * np.log1p(-F)
                tie_weights += level_count * slope_change * np.exp(log_orderings + log_probability)
    densities, weighted_quantiles = _tabulate_references()
    return np.asarray(weighted_quantiles @ tie_weights / (densities @ tie_weights).clip(1e-300))


def compute_bias_ratio(problem: Problem, tau: float, shape: ErrorShape = _DEFAULT_SHAPE) -> float:
    """Return the bias divided by the change from splitting levels; inf if none can be split.

    It is fitted by least squares over the reference distributions near ``shape``.
    """
    copy_counts = None if problem.counts is None else count_row_copies(problem.counts)
    sizes = np.bincount(get_unit_codes(problem), copy_counts).astype(int)
    if not (is_split := sizes >= MIN_SPLIT_LEVEL_SIZE).any():
        return np.inf
    first_halves = sizes[is_split] // 2
    half_sizes = np.concatenate([sizes[~is_split], first_halves, sizes[is_split] - first_halves])
    quantile = _compute_effective_quantile(sizes, tau)
    bias = np.abs(quantile - _compute_quantiles(tau)[:, 0])
    change = np.abs(_compute_effective_quantile(half_sizes, tau) - quantile)
    weighted_change = _compute_reference_weights(shape) * change
    return float(bias @ weighted_change / (change @ weighted_change + 1e-300))
