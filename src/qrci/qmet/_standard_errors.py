"""The standard errors of `marginal_fit`: the nid sandwich's, bounded by the rank score test.

nid divides by the spacing of two fitted quantiles, which depends on few rows. Where that spacing
is small by chance, t is far too large, even for a common variant. The rank score test needs no
density, so its tail probabilities are accurate, and it gives an upper bound on t.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from qrci import _parallel
from qrci._estimators.density import compute_bandwidth
from qrci._typing import Array
from qrci.qmet._fits import MarginalFitter, Scan
from qrci.qmet._inputs import Candidates
from qrci.qmet._score import ScoreTester

# The normal 5% critical value, rounded down. A smaller t is not significant, so is not bounded.
_MIN_BOUND = 1.959
# Above this normal deviate (p = 2e-9, beyond genome-wide significance) the bound grows
# quadratically, because a rank statistic saturates where t does not.
_MAX_LINEAR_DEVIATE = 6.0
# The minimum effective row count between the fits at tau - h and tau + h: a spacing needs two.
_MIN_SUPPORT = 2


def compute_standard_errors(
    fitter: MarginalFitter, scan: Scan, n_jobs: int | None, progress: bool | None
) -> Array:
    """Return the standard error of each standardized slope, or NaN if too few rows support it."""
    assert scan.covariance is not None
    candidates, n = fitter.candidates, len(fitter.y)
    standard_errors: Array = scan.covariance.precision[:, 0, 0] ** -0.5
    job = partial(_count_effective_rows, candidates)
    parts = _parallel.run_tasks(job, candidates.block_ranges, n_jobs, progress, "row counts")
    row_counts = np.concatenate(parts)
    standard_errors[2 * compute_bandwidth(n, fitter.tau) * row_counts < _MIN_SUPPORT] = np.nan
    slopes = np.abs(scan.coefs[:, -1])
    if len(indices := np.flatnonzero(slopes > _MIN_BOUND * standard_errors)):
        subset = replace(candidates, active_indices=candidates.active_indices[indices])
        tester = ScoreTester([MarginalFitter(fitter.y, subset, fitter.tau)], n_jobs, progress)
        deviates = -ndtri(tester.compute_statistics().pvalues[:, 0] / 2)
        bounds = deviates + (deviates - _MAX_LINEAR_DEVIATE).clip(0) ** 2
        # With normal data, Wald's statistic is the score's times the ratio of the two losses.
        bounds *= 1 + scan.gains[indices] / scan.losses[indices].clip(1e-100)
        lower_bounds = slopes[indices] / bounds.clip(_MIN_BOUND)
        standard_errors[indices] = np.maximum(standard_errors[indices], lower_bounds)
    return standard_errors


def _count_effective_rows(candidates: Candidates, span: range) -> Array:
    """Return ``sum(z**2)**2 / sum(z**4)`` for each predictor z: about a rare indicator's count."""
    squares = candidates.read_block(span).columns[:, 0] ** 2
    if candidates.weights is not None:
        squares *= candidates.weights
    return np.asarray(squares.sum(axis=1) ** 2 / np.vecdot(squares, squares).clip(1e-300))
