"""The marginal fits at one tau, with their nid covariances, on the sample or on resamples."""

from functools import partial
from typing import NamedTuple

import numpy as np

from qrci._estimators import sandwich_core
from qrci._estimators.density import compute_bandwidth
from qrci._solver import Problem, check_loss, solve_problem
from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci._solver.refit.batch import MarginalSolver
from qrci._typing import Array
from qrci.qmet._inputs import Candidates, PredictorBlock
lazy from qrci._solver.kernels.marginal import compute_moments


class MarginalCovariance(NamedTuple):
    """For each fit: H, and the precision of the predictor's coefficients, NaN if H is singular."""

    hessian: Array
    precision: Array

    def compute_wald_statistics(self, coefs: Array) -> Array:
        """Return the Wald statistic of each fit's predictor coefficients, ``coefs``."""
        return np.asarray(np.einsum("tj,tjk,tk->t", coefs, self.precision, coefs))


def build_predictor_pairs(block: PredictorBlock) -> Array:
    """Return index pairs that match each predictor of ``block`` with row 0 of the counts."""
    return np.column_stack([np.zeros(len(block.columns), np.int64), np.arange(len(block.columns))])


class MarginalFitter:
    """Fits each predictor with the covariates, as a change from the fit of the covariates alone.

    Coefficients are on the whitened covariates and then the predictor's columns, and are
    divided by a typical residual. With ``pools_density``, a fit whose nid Hessian is singular uses
    one density for all rows.
    """

    def __init__(
        self,
        y: Array,
        candidates: Candidates,
        tau: float,
        residual_scale: float = 0,
        *,
        pools_density: bool = False,
    ) -> None:
        self.y, self.candidates, self.tau, self.pools_density = y, candidates, tau, pools_density
        self.whitened_covariates = candidates.whitened_covariates
        self.covariate_count = len(self.whitened_covariates)
        weights = candidates.weights
        self.null_solution = solve_problem(Problem(candidates.covariates, y, weights), tau)
        residuals = self.null_solution.compute_residuals()
        self.residual_scale = residual_scale or compute_median_magnitude(residuals)
        self.scaled_residuals = residuals / self.residual_scale
        self.weights = np.ones((1, len(y))) if weights is None else weights[None]
        self._adjacent_fitters: dict[int, tuple[MarginalFitter, MarginalFitter]] = {}
        whitened_coef = np.linalg.solve(candidates.whitening_matrix, self.null_solution.coef)
        self.offset = whitened_coef / self.residual_scale
        self._batch = MarginalSolver(self.whitened_covariates, self.scaled_residuals, tau)

    def fit_predictors(
        self, block: PredictorBlock, counts: Array, pairs: Array
    ) -> tuple[Array, Array]:
        """Return each pair's coefficients and gain: the decrease in loss, or -inf if singular."""
        return self._batch.solve_pairs(block.columns, block.widths, counts, pairs)

    def get_adjacent_fitters(self, n: int) -> tuple[MarginalFitter, MarginalFitter]:
        """Return the cached fitters at ``tau - h`` and ``tau + h``, for the bandwidth of n rows."""
        if n not in self._adjacent_fitters:
            h = compute_bandwidth(n, self.tau)
            lower, upper = (
                MarginalFitter(self.y, self.candidates, self.tau + shift, self.residual_scale)
                for shift in (-h, h)
            )
            self._adjacent_fitters[n] = lower, upper
        return self._adjacent_fitters[n]

    def compute_null_gains(self, counts: Array) -> Array:
        """Return the gain from refitting the covariates alone, under each row of ``counts``."""
        pairs = np.column_stack([np.arange(len(counts)), np.zeros(len(counts), np.int64)])
        covariates = self.whitened_covariates
        batch = MarginalSolver(covariates[:-1], self.scaled_residuals, self.tau)
        return batch.solve_pairs(covariates[None, -1:], np.ones(1, np.intp), counts, pairs)[1]

    def estimate_covariance(
        self, block: PredictorBlock, counts: Array, pairs: Array, row_count: int = 0
    ) -> MarginalCovariance:
        """Return each pair's nid sandwich, with the bandwidth for ``row_count`` rows, or all."""
        lower, upper = self.get_adjacent_fitters(row_count or len(self.y))
        g = self.covariate_count
        differences = upper.fit_predictors(block, counts, pairs)[0]
        differences -= lower.fit_predictors(block, counts, pairs)[0]
        differences[:, :g] += upper.offset - lower.offset
        pair_count, d = differences.shape
        window = upper.tau - lower.tau
        # A typical residual is 1 in these units, and the offsets have the magnitude of y.
        magnitude = np.abs(upper.offset).sum() + np.abs(lower.offset).sum()
        threshold = float(sandwich_core.compute_crossing_threshold(magnitude, window))
        J, H = sums = np.empty((2, pair_count, d, d))
        accumulate_moments = partial(compute_moments, self.whitened_covariates, block.columns)
        accumulate_moments(counts, pairs, differences, threshold, sums)
        H = H * window
        # The first covariate is constant, so this is the mean spacing of the two fits.
        mean_spacings = np.abs(np.vecdot(J[:, 0], differences)) / J[:, 0, 0].clip(1e-300)
        if (weights := self.candidates.weights) is not None:
            accumulate_moments(counts * weights, pairs, differences, np.inf, sums)
        is_padding = np.arange(d - g) >= block.widths[pairs[:, 1], None]
        sandwich = self._compute_sandwich(H, J, is_padding)
        if self.pools_density:
            is_pooled = np.isnan(sandwich.precision[:, 0, 0]) & (mean_spacings > threshold)
            if is_pooled.any():
                H = J[is_pooled] * (window / mean_spacings[is_pooled, None, None])
                pooled = self._compute_sandwich(H, J[is_pooled], is_padding[is_pooled])
                sandwich.hessian[is_pooled], sandwich.precision[is_pooled] = pooled
        return sandwich

    def _compute_sandwich(self, H: Array, J: Array, is_padding: Array) -> MarginalCovariance:
        """Return H, regularized, and the precision of the predictor's unpadded columns."""
        (g, n), d = self.whitened_covariates.shape, H.shape[1]
        inverse, is_singular = sandwich_core.invert_hessian_batch(H, H[:, 0, 0].clip(1e-6 * n))
        cov = sandwich_core.compute_covariance(inverse, J, self.tau)[:, g:, g:].copy()
        variances = np.einsum("tjj->tj", cov)
        variances += is_padding
        is_undefined = ~((variances > 0) & ~is_singular[:, g:] | is_padding).all(axis=1)
        is_undefined |= H[:, 0, 0] < 1e-9 * n
        cov[is_undefined] = np.eye(d - g)
        precision = 1 / cov if d - g == 1 else np.linalg.inv(cov)
        precision[is_undefined] = np.nan
        return MarginalCovariance(H, precision)


class Scan(NamedTuple):
    """Every predictor's fit at one tau. The last field is None unless it was requested."""

    coefs: Array
    gains: Array
    widths: Array
    scales: Array
    losses: Array
    covariance: MarginalCovariance | None


def scan_block(
    fitters: list[MarginalFitter], with_covariance: bool, span: Array | range
) -> list[Scan]:
    """Fit a block of predictors on the full sample, at each tau."""
    block = fitters[0].candidates.read_block(span)
    return [_scan_at_tau(fitter, block, with_covariance) for fitter in fitters]


def _scan_at_tau(fitter: MarginalFitter, block: PredictorBlock, with_covariance: bool) -> Scan:
    """Fit each predictor, and compute its gain, on the rows where it is not missing."""
    pairs = build_predictor_pairs(block)
    counts = fitter.weights
    row_counts = np.full(len(block.columns), len(fitter.y))
    if block.missing_mask is not None:
        pairs[:, 0] = pairs[:, 1]
        counts = counts * ~block.missing_mask
        row_counts = row_counts - block.missing_mask.sum(axis=1)
    coefs, gains = fitter.fit_predictors(block, counts, pairs)
    losses = counts @ check_loss(fitter.scaled_residuals, fitter.tau) - gains
    covariance = None
    if block.missing_mask is not None:
        is_solved = np.isfinite(gains)
        gains[is_solved] -= fitter.compute_null_gains(counts[is_solved])
    if with_covariance:
        inverse_order = np.argsort(row_counts, kind="stable").argsort()
        sizes = np.unique(row_counts).tolist()
        by_size = [
            fitter.estimate_covariance(block, counts, pairs[row_counts == n], n) for n in sizes
        ]
        hessian, precision = map(np.concatenate, zip(*by_size, strict=True))
        covariance = MarginalCovariance(hessian[inverse_order], precision[inverse_order])
    return Scan(coefs, gains, block.widths, block.scales, losses, covariance)


def concatenate_scans(scans: list[Scan]) -> Scan:
    """Concatenate the scans of several blocks."""
    *arrays, covariances = zip(*scans, strict=True)
    coefs, gains, widths, scales, losses = map(np.concatenate, arrays)
    covariance = None
    if covariances[0] is not None:
        covariance = MarginalCovariance(*map(np.concatenate, zip(*covariances, strict=True)))
    return Scan(coefs, gains, widths, scales, losses, covariance)


def find_maxima(gains: Array) -> Array:
    """Return a mask of the maximal gains along the last axis, up to rounding error."""
    max_gain = gains.max(axis=-1, keepdims=True)
    return np.asarray(gains >= max_gain - 1e-10 * (1 + np.abs(max_gain)))


def find_first_maximum(gains: Array) -> Array:
    """Return the index of the first maximal gain along the last axis."""
    return np.asarray(np.argmax(find_maxima(gains), axis=-1))
