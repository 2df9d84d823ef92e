"""Each predictor's rank score statistic and p-value, and the permutation test of the largest.

A score S is divided by its variance under heteroscedasticity, which exceeds the usual one by the
square of the predictor's density-weighted mean m. With both whitened, the statistic is
``S' inv(I + m m') S``. Each row's density is permuted with its score, so the test is still exact
when y is independent of X.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from qrci import _parallel
from qrci._typing import Array
from qrci.qmet._fits import MarginalFitter
from qrci.qmet._inputs import Candidates
from qrci.qmet._null_distribution import NullDistribution, ScoreDraws
from qrci.qmet._robust import RobustVariance
from qrci.qmet._score_block import ScoreBlock, build_score_block, read_score_block

# Permutations are drawn in batches within these limits, and X is read once for each batch.
_MAX_BATCH_CELLS, _MAX_BATCH_DRAWS = 2**25, 2048
# Up to this statistic the p-value is the normal approximation, which is faster than the
# saddlepoint. It is the 5% point rounded down, so every p-value up to 0.05 is the saddlepoint's.
_MAX_NORMAL_CHI2 = 1.959**2
# The step-down procedure tracks each predictor above that statistic individually, with their number
# clipped to this range. The others share one maximum.
_MIN_STEP_DOWN_COUNT, _MAX_STEP_DOWN_COUNT = 100, 1000
# Statistics within this relative difference tie, since single precision cannot distinguish them.
_TIE_TOLERANCE = 1e-4


class ScoreStatistics(NamedTuple):
    """The statistics and the p-values, of shape (p, K), and each predictor's number of columns.

    ``chi2`` uses the permutation variance, and ``robust_chi2`` the empirical variance. With weights
    or groups, each p-value is the greater of the two tests'.
    """

    chi2: Array
    robust_chi2: Array
    pvalues: Array
    widths: Array


class PermutationResult(NamedTuple):
    """The step-down p-values, and each draw's largest statistics: summed over taus, and overall."""

    summed_maxima: Array
    p_fwer: Array
    maxima: Array


def find_exceedances(null_draws: Array, statistic: Array | float) -> Array:
    """Return the mask of the draws that exceed ``statistic`` or tie with it."""
    return np.asarray(~(null_draws < _subtract_tie_tolerance(statistic)))


def _subtract_tie_tolerance(statistic: Array | float) -> Array | float:
    return statistic * (1 - _TIE_TOLERANCE) - 1e-12


def _compute_chi2(S: Array, m: Array) -> Array:
    """Return ``S' inv(I + m m') S``, for whitened S and m with their q values along axis 1.

    m may be overwritten.
    """
    if S.shape[1] == 1:
        chi2: Array = S[:, 0] ** 2
        chi2 /= np.square(m[:, 0], out=m[:, 0]) + 1
        return chi2
    return np.asarray((S**2).sum(1) - (S * m).sum(1) ** 2 / (1 + (m**2).sum(1)))


class ScoreTester:
    """The score tests of all the candidates, at the tau of each of ``fitters``."""

    def __init__(
        self, fitters: list[MarginalFitter], n_jobs: int | None, progress: bool | None
    ) -> None:
        self.candidates: Candidates = fitters[0].candidates
        self.nulls = list(map(NullDistribution, fitters))
        self.robust_variances = list(map(RobustVariance, fitters))
        self.n_jobs, self.progress = n_jobs, progress

    def _map_blocks[Result](self, job: Callable[[range], Result], label: str) -> list[Result]:
        candidates, is_large = self.candidates, self.candidates.is_large
        spans = candidates.block_ranges
        if is_large:
            spans = candidates.reader.split_into_reads(candidates.active_indices)
        with _parallel.single_threaded_blas if is_large else nullcontext():
            return _parallel.run_tasks(job, spans, self.n_jobs, self.progress, label)

    def compute_statistics(self) -> ScoreStatistics:
        """Return the observed statistics and their p-values."""
        parts = self._map_blocks(self._test_block, "scores")
        return ScoreStatistics(*map(np.concatenate, zip(*parts, strict=True)))

    def _test_block(self, span: range) -> ScoreStatistics:
        vectors = np.vstack([null.observed.stacked for null in self.nulls])
        block, raw, products = read_score_block(self.candidates, self.nulls, span, vectors)
        statistics = [
            self._compute_observed(block, raw, tau_index, tau_products)[1]
            for tau_index, tau_products in enumerate(np.split(products, len(self.nulls), axis=2))
        ]
        chi2, robust_chi2 = np.stack(statistics, axis=2)
        df = block.widths[:, None].clip(1)
        pvalues = chdtrc(df, chi2)
        if len(extreme := np.flatnonzero(chi2.max(axis=1) > _MAX_NORMAL_CHI2)):
            column_indices = self.candidates.active_indices[span.start + extreme]
            chi2[extreme], robust_chi2[extreme], pvalues[extreme] = self._refine_statistics(
                np.ascontiguousarray(raw[extreme]), column_indices
            )
        if self.candidates.has_sampling_design:
            pvalues = np.maximum(pvalues, chdtrc(df, robust_chi2))
        return ScoreStatistics(chi2, robust_chi2, pvalues, block.widths)

    def _refine_statistics(self, raw: Array, column_indices: Array) -> tuple[Array, Array, Array]:
        """Return ``chi2`` and ``robust_chi2`` in double precision, and saddlepoint p-values."""
        block = self.candidates.build_block(raw, column_indices)
        score_block = build_score_block(block, self.nulls)
        tests = [self._compute_observed(score_block, raw, t) for t in range(len(self.nulls))]
        chi2, robust_chi2 = np.stack([statistics for _, statistics in tests], axis=2)
        pvalues = chdtrc(block.widths[:, None].clip(1), chi2)
        spacings = _find_lattice_spacings(raw) / block.scales[:, 0].clip(1e-300)
        spacings *= block.widths == 1
        for tau_index, null in enumerate(self.nulls):
            is_extreme = chi2[:, tau_index] > _MAX_NORMAL_CHI2
            directions = tests[tau_index][0][is_extreme]
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
            z = np.einsum("kj,kji->ki", directions, block.columns[is_extreme])
            pvalues[is_extreme, tau_index] = null.compute_saddlepoint_pvalues(
                z, chi2[is_extreme, tau_index], block.widths[is_extreme], spacings[is_extreme]
            )
        return chi2, robust_chi2, pvalues

    def _compute_observed(
        self, block: ScoreBlock, raw: Array, tau_index: int, products: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each predictor's combination of columns with the largest score, and statistics.

        The combination's score has variance 1 under the permutations. The statistics are the
        ``chi2`` and ``robust_chi2`` of `ScoreStatistics`, stacked.
        """
        candidates, observed = self.candidates, self.nulls[tau_index].observed
        S, chi2 = (a[..., 0] for a in self._compute_scores(block, tau_index, observed, products))
        unit_scores = S / np.linalg.norm(S, axis=1, keepdims=True).clip(1e-300)
        directions = np.einsum("kij,ki->kj", block.whiteners[tau_index], unit_scores)
        robust_chi2 = chi2.copy()
        needs_robust = np.full(len(S), candidates.has_sampling_design)
        missing_mask = np.isnan(raw) if candidates.allows_missing else None
        if missing_mask is not None:
            needs_robust |= missing_mask.any(axis=1)
            missing_mask = missing_mask[needs_robust]
        if needs_robust.any():
            # These predictors are already projected: their `ScoreBlock.loadings` are 0.
            z = np.einsum("kj,kji->ki", directions[needs_robust], block.x[needs_robust])
            # With groups, the rows near the quantile lie in few clusters, so m is mostly noise.
            # Only the permutation test then uses it.
            model_chi2 = np.vecdot(S, S) if candidates.dependence.has_user_groups else chi2
            robust_chi2[needs_robust] = self.robust_variances[tau_index].compute_statistics(
                model_chi2[needs_robust], z, block.widths[needs_robust], missing_mask
            )
        if not candidates.has_sampling_design:
            # Missing values only change the variance, so the permutations still apply.
            chi2 = np.minimum(chi2, robust_chi2)
        return directions, np.array([chi2, robust_chi2])

    def _compute_scores(
        self, block: ScoreBlock, tau_index: int, draws: ScoreDraws, products: Array | None = None
    ) -> tuple[Array, Array]:
        """Return S and the statistic of every predictor in every draw, at one tau."""
        products = block.multiply_vectors(draws.stacked) if products is None else products
        products = products.astype(float, copy=False)
        S = products[..., : draws.draw_count]
        m = products[..., draws.draw_count :]
        whiteners = block.whiteners[tau_index]
        if block.loadings.any():
            m -= np.tensordot(block.loadings, draws.covariate_means.T, 1)
        S = np.einsum("kij,kjb->kib", whiteners, S)
        m = np.einsum("kij,kjb->kib", whiteners * self.nulls[tau_index].intercept_std, m)
        return S, _compute_chi2(S, m)

    def _compute_null_chi2(self, block: ScoreBlock, draws: list[ScoreDraws]) -> Array:
        """Return the statistic of every predictor, tau and draw, with shape (k, K, B)."""
        return np.stack([self._compute_scores(block, *pair)[1] for pair in enumerate(draws)], 1)

    def run_permutations(self, chi2: Array, n_boot: int, seed: int) -> PermutationResult:
        """Permute the scores. Each predictor's statistic is its maximum over the taus.

        Its step-down p-value is the fraction of draws in which it, or a predictor with a smaller
        observed statistic, reaches its observed statistic (Westfall and Young, 1993).
        """
        observed = chi2.max(axis=1)
        order = np.argsort(-observed, kind="stable")
        extreme_count = (observed > _MAX_NORMAL_CHI2).sum()
        tracked = order[: np.clip(extreme_count, _MIN_STEP_DOWN_COUNT, _MAX_STEP_DOWN_COUNT)]
        is_tracked = np.isin(np.arange(len(order)), tracked)
        # Blocks return the tracked predictors in column order; this restores their rank order.
        rank_order = np.sort(tracked).searchsorted(tracked)
        untracked_thresholds = _subtract_tie_tolerance(observed[~is_tracked])
        cells_per_draw = len(self.nulls) * self.candidates.row_count
        batch_size = min(_MAX_BATCH_CELLS // cells_per_draw, _MAX_BATCH_DRAWS)
        dtype = np.float32 if self.candidates.is_large else float
        counts = np.zeros(len(order))
        batch_maxima = []
        for batch in _parallel.split_range(n_boot, batch_size):
            draws = [
                null.draw_scores(_parallel.create_rng(seed, batch.start), len(batch), dtype)
                for null in self.nulls
            ]
            job = partial(self._permute_block, draws, is_tracked)
            block_maxima, block_chi2 = zip(*self._map_blocks(job, "permutations"), strict=True)
            untracked_by_tau = np.max(block_maxima, axis=0)
            untracked_max = untracked_by_tau.max(axis=0)
            tracked_chi2 = np.concatenate(block_chi2)[rank_order]
            batch_maxima.append(np.maximum(untracked_by_tau, tracked_chi2.max(axis=0, initial=0)))
            step_down_max = np.maximum.accumulate(tracked_chi2.max(axis=1)[::-1])[::-1]
            step_down_max = step_down_max.clip(untracked_max)
            counts[tracked] += find_exceedances(step_down_max, observed[tracked, None]).sum(axis=1)
            smaller_counts = np.sort(untracked_max).searchsorted(untracked_thresholds)
            counts[~is_tracked] += len(batch) - smaller_counts
        p_fwer = np.empty(len(order))
        p_fwer[order] = np.maximum.accumulate((1 + counts[order]) / (n_boot + 1))
        maxima = np.hstack(batch_maxima)
        return PermutationResult(maxima.sum(axis=0), p_fwer, maxima.max(axis=0))

    def _permute_block(
        self, draws: list[ScoreDraws], is_tracked: Array, span: range
    ) -> tuple[Array, Array]:
        """Return the untracked predictors' maxima, of shape (K, B), and the others' statistics."""
        no_vectors = np.empty((0, self.candidates.row_count))
        block = read_score_block(self.candidates, self.nulls, span, no_vectors)[0]
        is_tracked = is_tracked[span.start : span.stop]
        if not self.candidates.is_large:
            chi2 = self._compute_null_chi2(block, draws)
            tracked_chi2, chi2[is_tracked] = chi2[is_tracked], 0
            return chi2.max(axis=0), tracked_chi2
        maxima = [self._search_maxima(block, *pair, is_tracked) for pair in enumerate(draws)]
        return np.array(maxima), self._compute_null_chi2(block.select_predictors(is_tracked), draws)

    def _search_maxima(
        self, block: ScoreBlock, tau_index: int, draws: ScoreDraws, is_excluded: Array
    ) -> Array:
        """Return each draw's maximum statistic. ``S'S`` is an upper bound, so few need their m."""
        B, intercept_std = draws.draw_count, self.nulls[tau_index].intercept_std
        whiteners = block.whiteners[tau_index].astype(np.float32)
        S = np.einsum("kij,kjb->bki", whiteners, block.multiply_vectors(draws.stacked[:B]))
        bounds = (S**2).sum(axis=2)
        bounds[:, is_excluded] = 0
        maxima = np.zeros(B)
        # b indexes the draws that are still open, and k the predictor of largest bound in each.
        b = np.arange(B)
        while len(b := b[bounds[b].max(axis=1) > maxima[b]]):
            k = bounds[b].argmax(axis=1)
            x = block.x[k[:, None], :, draws.density_rows[b]].mT
            m = np.vecdot(x, draws.densities[b, None])
            m = m - np.vecdot(block.loadings[k], draws.covariate_means[b, None])
            m = np.vecdot(whiteners[k], m[:, None])
            maxima[b] = np.maximum(maxima[b], _compute_chi2(S[b, k], m * intercept_std))
            bounds[b, k] = 0
        return maxima


def _find_lattice_spacings(x: Array) -> Array:
    """Return the spacing of each row that has two values, or three evenly spaced; otherwise 0."""
    lower, upper = np.fmin.reduce(x, axis=1)[:, None], np.fmax.reduce(x, axis=1)[:, None]
    is_interior = (x > lower) & (x < upper)
    value_range = upper[:, 0].astype(float) - lower[:, 0]
    middle = np.take_along_axis(x, is_interior.argmax(axis=1)[:, None], axis=1)
    lower_distance = middle[:, 0].astype(float) - lower[:, 0]
    is_evenly_spaced = np.isclose(2 * lower_distance, value_range, rtol=1e-6, atol=0)
    has_three_values = is_evenly_spaced & ~(is_interior & (x != middle)).any(axis=1)
    return np.asarray(value_range * np.where(is_interior.any(axis=1), has_three_values / 2, 1))
