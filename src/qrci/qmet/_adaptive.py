"""The adaptive bootstrap, and its double bootstrap for c.

Statistics are squared in this module: T squared is a Wald statistic, and so on.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from qrci import _parallel
from qrci._dependence.codes import draw_multinomial_counts
from qrci._typing import Array
from qrci._validation import check_size
from qrci.qmet._fits import (
    MarginalCovariance,
    MarginalFitter,
    Scan,
    build_predictor_pairs,
    find_first_maximum,
)
from qrci.qmet._inputs import Candidates, PredictorBlock
lazy from qrci._solver.kernels.marginal import compute_gain_bounds

DEFAULT_C = 10.0
# The double bootstrap treats the estimate as the true value. If that is large by chance, every c
# appears to hold the level: with a grid starting at 1, it rejected 10 to 18% of true nulls.
C_GRID = np.arange(8.0, 16.0)
# Each outer resample of the double bootstrap yields a p-value in steps of 0.01.
_OUTER_RESAMPLE_COUNT, _INNER_RESAMPLE_COUNT = 100, 99
_MAX_CELLS = 10**8


class Replicates(NamedTuple):
    """For each resample: the squares of T*, of centred T* and of V*, and ``theta* - theta``."""

    uncentered: Array
    centered: Array
    limiting: Array
    slope_deviation: Array

    def compute_null_draws(self, observed: float, threshold: float) -> Array:
        """Return R*: the centred statistic where the pretest rejects, and V* elsewhere."""
        is_rejected = (self.uncentered > threshold**2) | (observed > threshold**2)
        return np.where(is_rejected, np.nan_to_num(self.centered, nan=np.inf), self.limiting)


def compute_pretest_threshold(c: float, fitter: MarginalFitter) -> float:
    """Return the pretest's lambda."""
    tau, n = fitter.tau, len(fitter.y)
    return float(c * np.sqrt(tau * (1 - tau) * np.log(n)))


class AdaptiveResampler:
    """Bootstraps the selected fit at one tau, from the sample with the row ``counts``."""

    def __init__(
        self, fitter: MarginalFitter, block: PredictorBlock, counts: Array, scan: Scan
    ) -> None:
        self.fitter, self.block, self.counts = fitter, block, counts
        self.covariance: MarginalCovariance = scan.covariance or fitter.estimate_covariance(
            block, counts[None], build_predictor_pairs(block)
        )
        self.slopes = scan.coefs[:, fitter.covariate_count :]
        self.selected = int(find_first_maximum(scan.gains))
        self.statistic = float(self.covariance.compute_wald_statistics(self.slopes)[self.selected])
        design = np.vstack([fitter.whitened_covariates, block.columns[self.selected]])
        residuals = fitter.scaled_residuals - scan.coefs[self.selected] @ design
        self.psi = fitter.tau - (residuals < -1e-11)
        self.inverse_hessians = np.linalg.inv(self.covariance.hessian)
        self.is_linear = self.slopes.shape[1] == 1
        # The bounds on the gain apply only to an intercept and one slope.
        self.can_prune = self.is_linear and fitter.covariate_count == 1
        if self.can_prune:
            self.residual_order = np.argsort(fitter.scaled_residuals, kind="stable")
            self.sorted_x = x = block.columns[:, 0].take(self.residual_order, axis=1)
            # Cutting at 0.6 times the mean on each side of zero gives nearly the tightest bounds.
            signed_counts = np.column_stack([(x > 0).sum(axis=1), -(x < 0).sum(axis=1)])
            divisors = np.where(signed_counts, signed_counts, 1)
            self.cut_points = 0.3 * np.abs(x).sum(axis=1, keepdims=True) / divisors

    def get_centers(self, indices: Array) -> Array:
        """Return the selected estimate as a slope of each of the predictors at ``indices``.

        It takes the sign of that predictor's slope, so the result is invariant to negating a
        column. Basis expansions are not comparable, so each is centred at its separate estimate.
        """
        slopes: Array = self.slopes[indices]
        return np.copysign(self.slopes[self.selected], slopes) if self.is_linear else slopes

    def select_predictors(self, counts: Array) -> tuple[Array, Array]:
        """Return the index of the predictor of minimum loss in each resample, and its slopes."""
        B, p = len(counts), len(self.slopes)
        bounds, gains = np.full((B, p), np.inf), np.full((B, p), -np.inf)
        slopes = np.zeros((B, p, self.slopes.shape[1]))
        batches = [bounds > 0]
        if self.can_prune:
            order, tau = self.residual_order, self.fitter.tau
            residuals, weights = self.fitter.scaled_residuals[order], counts.take(order, axis=1)
            compute_gain_bounds(self.sorted_x, self.cut_points, weights, residuals, tau, bounds)
            batches.insert(0, bounds == bounds.max(axis=1, keepdims=True))
        for batch in batches:
            max_gains = gains.max(axis=1, keepdims=True)
            needs_fit = batch & (bounds >= max_gains - 1e-7 * (1 + np.abs(max_gains)))
            pairs = np.argwhere(needs_fit).copy()
            coefs, gains[needs_fit] = self.fitter.fit_predictors(self.block, counts, pairs)
            slopes[needs_fit] = coefs[:, self.fitter.covariate_count :]
            bounds[needs_fit] = np.nan
        selected = find_first_maximum(gains)
        return selected, slopes[np.arange(B), selected]

    def compute_limiting_statistic(self, counts: Array) -> Array:
        """Return V*: the statistic of the predictor that the linearised resample selects.

        With resampling counts w, predictor k has the score ``M_k = sum((w - 1) psi z_k)``, so its
        coefficients change by ``inv(H_k) M_k`` and its gain is half of ``M_k' inv(H_k) M_k``. V* is
        the change in the slope with the largest gain, divided by its standard error.
        """
        p, q, n = self.block.columns.shape
        g, covariance = self.fitter.covariate_count, self.covariance
        perturbations = (counts - self.counts) * self.psi
        scores = np.empty((p, g + q, len(counts)))
        scores[:, :g] = self.fitter.whitened_covariates @ perturbations.T
        scores[:, g:] = (self.block.columns.reshape(-1, n) @ perturbations.T).reshape(p, q, -1)
        steps = self.inverse_hessians @ scores
        gains = np.einsum("kjb,kjb->bk", steps, scores)
        gains[:, np.isnan(covariance.precision[:, 0, 0]) | (self.block.widths == 0)] = -np.inf
        selected = gains.argmax(axis=1)
        selected_covariance = MarginalCovariance(*(field[selected] for field in covariance))
        # T has an estimated standard error and V* does not, so V* gets the tails of Student's t.
        df = 4 * self.fitter.tau * (1 - self.fitter.tau) * (n - g - q)
        slope_steps = steps[selected, g:, np.arange(len(counts))]
        chi2 = selected_covariance.compute_wald_statistics(slope_steps)
        return np.asarray(df * np.expm1(np.minimum(chi2 / df, 500)))

    def compute_replicates(self, counts: Array) -> Replicates:
        """Repeat the selection and the test in each resample."""
        selected, slopes = self.select_predictors(counts)
        pairs = np.column_stack([range(len(slopes)), selected])
        covariance = self.fitter.estimate_covariance(self.block, counts, pairs)
        centered = slopes - self.get_centers(selected)
        if self.is_linear:
            deviation = slopes[:, 0] - self.slopes[self.selected]
        else:
            deviation = np.linalg.norm(centered, axis=1)
        uncentered_chi2, centered_chi2 = map(covariance.compute_wald_statistics, (slopes, centered))
        limiting = self.compute_limiting_statistic(counts)
        return Replicates(uncentered_chi2, centered_chi2, limiting, deviation)


def read_all_predictors(candidates: Candidates) -> PredictorBlock:
    """Return all the predictors in one block, as resampling requires."""
    advice = "Use method='score', which reads X in blocks."
    check_size(candidates.cell_count, _MAX_CELLS, "cells of X", advice)
    blocks = (candidates.read_block(span)[:3] for span in candidates.block_ranges)
    columns, widths, scales = map(np.concatenate, zip(*blocks, strict=True))
    return PredictorBlock(columns, widths, scales)


def _compute_replicate_batch(resamplers: list[AdaptiveResampler], seed: int, batch: range) -> Array:
    n = len(resamplers[0].counts)
    rng = _parallel.create_rng(seed, 0, batch.start)
    counts = draw_multinomial_counts(rng, len(batch), n, n, None)
    return np.array([resampler.compute_replicates(counts) for resampler in resamplers])


def _split_resamples(resampler: AdaptiveResampler, resample_count: int) -> list[range]:
    p, q, n = resampler.block.columns.shape
    cost = p * n * (resampler.fitter.covariate_count + q - 1) ** 4
    batch_size = int(np.clip(2**24 / cost, 1, min(256, 2**19 // n + 1)))
    return _parallel.split_range(resample_count, batch_size)


def run_bootstrap(
    resamplers: list[AdaptiveResampler],
    n_boot: int,
    seed: int,
    n_jobs: int | None,
    progress: bool | None,
) -> list[Replicates]:
    """Return the replicates at each tau, all from the same resamples."""
    job = partial(_compute_replicate_batch, resamplers, seed)
    batches = _split_resamples(resamplers[0], n_boot)
    parts = _parallel.run_tasks(job, batches, n_jobs, progress, "adaptive bootstrap")
    return [Replicates(*rows) for rows in np.concatenate(parts, axis=2)]


def _compute_inner_pvalues(
    resamplers: list[AdaptiveResampler], seed: int, outer_index: int
) -> Array:
    """Test, at each c, that the true value in one outer resample equals the sample's estimate."""
    n = len(resamplers[0].counts)
    rng = _parallel.create_rng(seed, 1, outer_index)
    outer_counts = draw_multinomial_counts(rng, 1, n, n, None)
    inner_counts = draw_multinomial_counts(rng, _INNER_RESAMPLE_COUNT, n, n, outer_counts[0])
    statistic = 0.0
    null_draws = np.zeros((len(C_GRID), _INNER_RESAMPLE_COUNT))
    for resampler in resamplers:
        fitter, block = resampler.fitter, resampler.block
        coefs, gains = fitter.fit_predictors(block, outer_counts, build_predictor_pairs(block))
        scan = Scan(coefs, gains, block.widths, block.scales, np.empty(0), None)
        inner = AdaptiveResampler(fitter, block, outer_counts[0], scan)
        centered = inner.slopes - resampler.get_centers(np.arange(len(inner.slopes)))
        statistic += inner.covariance.compute_wald_statistics(centered)[inner.selected]
        batches = _split_resamples(resampler, _INNER_RESAMPLE_COUNT)
        parts = [inner.compute_replicates(inner_counts[batch]) for batch in batches]
        replicates = Replicates(*np.concatenate(parts, axis=1))
        thresholds = (compute_pretest_threshold(c, fitter) for c in C_GRID)
        null_draws += [replicates.compute_null_draws(inner.statistic, t) for t in thresholds]
    exceedance_counts = np.count_nonzero(~(null_draws < statistic), axis=1)
    return np.asarray((1 + exceedance_counts) / (_INNER_RESAMPLE_COUNT + 1))


def choose_c(
    resamplers: list[AdaptiveResampler],
    alpha: float,
    seed: int,
    n_jobs: int | None,
    progress: bool | None,
) -> float:
    """Return the smallest c in `C_GRID` that holds the level ``alpha`` in the double bootstrap."""
    job = partial(_compute_inner_pvalues, resamplers, seed)
    outer_indices = range(_OUTER_RESAMPLE_COUNT)
    pvalues = _parallel.run_tasks(job, outer_indices, n_jobs, progress, "double bootstrap")
    holds_level = (np.array(pvalues) <= alpha).mean(axis=0) <= alpha
    return float(C_GRID[holds_level.argmax() if holds_level.any() else -1])
