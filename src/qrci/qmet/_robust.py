"""A second test of each predictor, from the empirical variance of its score.

The permutations model the scores: one correlation within clusters, weights that are related to y
or to X but not to both, and missing values that are unrelated to y. The empirical variance assumes
only that clusters are independent. A predictor is significant only if both tests reject, which
holds the level if either is valid.
"""

import numpy as np

from qrci._typing import Array
from qrci.qmet._fits import MarginalFitter
lazy from qrci._solver.kernels.cluster_sums import compute_cluster_sums


class RobustVariance:
    """The empirical variance of ``S = sum(w z psi)`` at one tau, for any predictor z."""

    def __init__(self, fitter: MarginalFitter) -> None:
        groups, n = fitter.candidates.dependence.groups, len(fitter.y)
        groups = np.arange(n) if groups is None else groups
        self.row_order = np.argsort(groups, kind="stable")
        self.cluster_ends = np.bincount(groups).cumsum()
        self.psi = fitter.null_solution.compute_dual()[self.row_order]
        self.weights = fitter.weights[0, self.row_order]
        sorted_covariates = fitter.whitened_covariates.T[self.row_order]
        self.covariates = np.ascontiguousarray(sorted_covariates / np.sqrt(n))
        self.row_leverage = self.weights * np.vecdot(self.covariates, self.covariates)
        # Satterthwaite's count, from the pairs of distinct rows within clusters. It is G for G
        # large clusters of equal weight, and infinite for single rows.
        fractions = fitter.weights[0] ** 2 / (self.weights**2).sum()
        pair_fraction = (np.bincount(groups, fractions) ** 2).sum() - fractions @ fractions
        self.effective_cluster_count = 1 / max(pair_fraction, 1e-12)

    def estimate_variance(self, z: Array, missing_mask: Array | None) -> tuple[Array, Array]:
        """Return the variance of S for each row of z, and its degrees of freedom.

        z is orthogonal to the covariates, and 0 where ``missing_mask`` is True.

        The products of distinct rows of a cluster are estimated from residuals. The squares take
        their expectation under the null instead: the observed ones are far too small for a rare
        indicator whose rows all lie on one side of the quantile.
        """
        powers = (self.weights * self.psi ** np.arange(3)[:, None]).T
        moments = np.tile(powers.sum(axis=0), (len(z), 1))
        if missing_mask is not None:
            moments -= missing_mask.take(self.row_order, axis=1) @ powers
        mean, mean_square = (moments[:, 1:] / moments[:, :1].clip(1e-300)).T.copy()
        sums = np.empty((5, len(z)))
        arrays = (self.psi, self.weights, self.covariates, self.row_leverage, self.cluster_ends)
        compute_cluster_sums(z.take(self.row_order, axis=1), mean, *arrays, sums)
        by_cluster, by_row, squares, squared_norm, leverage = sums
        diagonal = (mean_square - mean**2) * squared_norm
        # The additive form can be negative, so the multiplicative one bounds it from below.
        design_effect = by_cluster / np.maximum(by_row, squares).clip(1e-300)
        variance = np.maximum(diagonal + by_cluster - by_row, diagonal * design_effect)
        return variance, (1 - leverage) * self.effective_cluster_count - 1

    def compute_statistics(
        self, chi2: Array, z: Array, widths: Array, missing_mask: Array | None
    ) -> Array:
        """Return the robust form of ``chi2``. z is scaled so that the model gives S variance 1.

        It is Hotelling's statistic on ``widths`` columns, converted to a chi-square
        by Bartlett's approximation. For one column, it is the normal deviate of Student's t.
        """
        variance, df = self.estimate_variance(z, missing_mask)
        hotelling = chi2 / variance.clip(1e-100)
        return np.asarray((df - widths / 2).clip(0) * np.log1p(hotelling / df.clip(1e-12)))
