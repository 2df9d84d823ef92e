"""The rows of each level of the largest factor: their means, ranks and L-moments."""

import numpy as np
from scipy import sparse

from qrci._dependence.base import MIN_CLUSTERS
from qrci._dependence.effect_counts import has_many_effects, has_short_levels
from qrci._solver import Problem
from qrci._solver.problem import get_unit_codes
from qrci._typing import Array
lazy from qrci._solver.kernels import l_moments as kernels

# A level's scale is shrunk toward the columns' prediction, with the weight of this many rows. The
# slopes' bias is similar from a quarter of this to four times it.
_PRIOR_ROW_COUNT = 2
# A row's scale is taken as at least this share of its level's. In simulations with scales near
# zero, twice this share biased the slopes in a long tail by 4%, and this one by under half of that.
_MIN_RELATIVE_SCALE = 0.1
# From this effective size, a level's ranks are weighted. Unweighted ranks are exact for weights
# that are unrelated to the errors, and right to first order for others; weighted ones are right for
# any weights, but only if the size is well above the L-moments' order.
_MIN_WEIGHTED_SIZE = 12


def _find_dummy_levels(problem: Problem) -> Array:
    """Return each row's level in the longest run of disjoint indicators, if the levels are short.

    Otherwise all rows are in level 0.
    """
    (n, p), longest = problem.X.shape, np.zeros(len(problem.y), int)
    if not has_many_effects(p, problem.nobs):
        return longest
    codes = np.zeros(n, int)
    for column in problem.design.X.T:
        is_indicator = np.isin(column, (0, 1)).all() and not column.all()
        if not is_indicator or codes[column == 1].any():
            codes = np.zeros(n, int)
        if is_indicator:
            codes = codes + (codes.max() + 1) * (column == 1)
            longest = max(longest, codes, key=np.max)
    longest = longest - longest.min()
    level_count = longest.max() + 1
    is_short = level_count >= MIN_CLUSTERS and has_short_levels(level_count, problem.nobs)
    return np.asarray(longest * is_short)


class Levels:
    """The levels of the largest factor, absorbed or as dummies, or else one level of all rows.

    Attributes
    ----------
    codes, weights, counts, row_sizes : ndarray of shape (n,)
        Each row's level, loss weight and frequency, and the number of observations in its level.
    sizes, totals : ndarray
        Each level's number of observations, and its weight.
    pilot_inflation : ndarray
        For normal errors, the true over the published relative variation of a level's scale.
    """

    def __init__(self, problem: Problem) -> None:
        n = len(problem.y)
        codes = get_unit_codes(problem) if problem.levels else _find_dummy_levels(problem)
        self.codes = codes.astype(np.intp)
        self.weights = np.array(problem.design.loss_weights)
        # Cross-validation holds a row out by a count near zero.
        self.counts = np.ones(n) if problem.counts is None else np.round(problem.counts)
        # Converting from CSC to CSR is a counting sort of the rows by level.
        self._matrix = sparse.csc_array((self.weights, self.codes, np.arange(n + 1))).tocsr()
        self._starts = self._matrix.indptr.astype(np.int64)
        self.sizes = np.bincount(self.codes, self.counts)
        self.totals = self.compute_sums(np.ones(n))
        self.row_sizes = self.sizes[self.codes]
        self.pilot_inflation = (self.sizes - 1).clip(0) / (self.sizes - 2).clip(1)
        self._rank_counts = self.counts if problem.weights is None else self._weight_counts()

    def _weight_counts(self) -> Array:
        """Return counts in proportion to the weights, in the levels that are long enough."""
        shares = self.weights / self.totals[self.codes]
        kish_sizes = 1 / np.bincount(self.codes, shares**2 / self.counts.clip(1))[self.codes]
        return np.where(kish_sizes >= _MIN_WEIGHTED_SIZE, shares * kish_sizes, self.counts)

    def compute_sums(self, values: Array) -> Array:
        """Return each level's weighted sum of ``values``, a vector or a matrix."""
        return np.asarray(self._matrix @ values)

    def compute_means(self, values: Array) -> Array:
        """Return the weighted mean of ``values`` in each row's level."""
        return np.asarray((self.compute_sums(values) / self.totals)[self.codes])

    def standardize_residuals(self, residuals: Array, scales: Array, column_part: Array) -> Array:
        """Remove the variation of the residuals' scale within levels, given a pilot fit.

        ``scales`` are the published estimator's, and ``column_part`` is ``X @ scale_coef``.
        """
        means, prior = (self.compute_sums(x) / self.totals for x in (scales, column_part))
        totals = self.totals * (self.sizes > 1)
        mean_scale, mean_part = np.average([means, prior], axis=1, weights=totals)
        prior = np.maximum(mean_scale + prior - mean_part, _MIN_RELATIVE_SCALE * mean_scale)
        df = np.maximum(self.sizes - 1, 0)
        level_scales = (df * means.clip(0) + _PRIOR_ROW_COUNT * prior) / (df + _PRIOR_ROW_COUNT)
        factors = self.pilot_inflation / level_scales
        relative = 1 + (scales - means[self.codes]) * factors[self.codes]
        relative = np.maximum(relative, _MIN_RELATIVE_SCALE)
        # In simulations, the centre's error biases the scale's slopes up with equal weights, and as
        # far down with the weights 1 / relative.
        weights = 1 / np.sqrt(relative)
        centers = self.compute_sums(weights * residuals) / self.compute_sums(weights)
        return np.asarray((residuals - centers[self.codes]) / relative)

    def rank_rows(self, values: Array) -> Array:
        """Return the row indices, sorted by level and then by ``values``."""
        order: Array = self._matrix.indices.astype(np.int64)
        kernels.sort_within_levels(order, self._starts, values)
        return order

    def compute_pseudo_values(self, order: Array, values: Array, max_order: int) -> Array:
        """Return the pseudo-values of the L-moments of orders 2 to ``max_order``, in columns.

        If ``order`` ranks the errors, one's expectation is their L-moment times the row's scale.
        """
        pseudo_values = np.empty((len(values), max_order - 1))
        kernels.compute_pseudo_values(order, self._starts, values, self._rank_counts, pseudo_values)
        return pseudo_values
