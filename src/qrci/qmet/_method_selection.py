"""Conditions under which the adaptive bootstrap cannot run, or would not hold its level."""

import numpy as np

from qrci._estimators.density import compute_bandwidth
from qrci._typing import Array
from qrci.qmet._fits import MarginalFitter
from qrci.qmet._inputs import Candidates

# Limits from simulation, beyond which the test rejects a true null too often.
_MIN_TAIL_ROWS, _MAX_TIED_FRACTION = 50, 0.2
_MAX_KURTOSIS, _MAX_SKEWNESS = 3.3, 0.6
# With a larger X, the bootstrap is too slow for interactive use.
_MAX_BOOTSTRAP_CELLS = 10**6


def find_score_only_option(candidates: Candidates) -> str | None:
    """Return the argument in use that only the score method supports, if there is one."""
    if candidates.has_sampling_design:
        return "groups" if candidates.dependence.has_user_groups else "weights"
    if candidates.allows_missing and (
        candidates.cell_count > _MAX_BOOTSTRAP_CELLS
        or any(
            candidates.read_block(span).missing_mask is not None for span in candidates.block_ranges
        )
    ):
        return "missing='by_column'"
    return None


def get_adaptive_exclusion_reason(fitters: list[MarginalFitter]) -> str | None:
    """Return why "auto" excludes the adaptive bootstrap. It examines y and X only separately."""
    candidates = fitters[0].candidates
    if option := find_score_only_option(candidates):
        return f"it does not support {option}"
    if candidates.cell_count > _MAX_BOOTSTRAP_CELLS:
        return "X is too large to refit every predictor in every resample"
    return find_level_risk(fitters)


def find_level_risk(fitters: list[MarginalFitter]) -> str | None:
    """Return why a test based on each marginal fit's densities would reject too often."""
    candidates = fitters[0].candidates
    y = np.sort(fitters[0].y)
    n = len(y)
    tail_rows = min(n * min(fitter.tau, 1 - fitter.tau) for fitter in fitters)
    if candidates.basis is not None or len(candidates.whitened_covariates) > 1:
        return "with given or basis, each fit has too many densities to estimate"
    if tail_rows < _MIN_TAIL_ROWS - 1e-9:
        return f"the tail has {tail_rows:.3g} rows, and density estimation needs {_MIN_TAIL_ROWS}"
    for tau in (fitter.tau for fitter in fitters):
        h = compute_bandwidth(n, tau)
        window = y[int(n * (tau - h)) : int(n * (tau + h)) + 2]
        if np.mean(np.diff(window) == 0) > _MAX_TIED_FRACTION:
            return f"the response has many ties near its {tau:g} quantile"
    blocks = map(candidates.read_block, candidates.block_ranges)
    shapes = [_measure_shapes(block.columns[:, 0]) for block in blocks]
    skewness, kurtosis, tied_fraction = np.hstack(shapes)
    for description, is_affected in (
        ("rare values or high leverage", kurtosis > _MAX_KURTOSIS),
        ("few distinct values", (tied_fraction > 0.5) & (kurtosis > 0)),
        ("a skewed distribution", np.abs(skewness) > _MAX_SKEWNESS),
    ):
        if is_affected.any():
            name = candidates.names[candidates.active_indices[is_affected.argmax()]]
            return f"{is_affected.sum():,} of the predictors, such as {name}, have {description}"
    return None


def _measure_shapes(x: Array) -> Array:
    """Return the skewness, the kurtosis and the fraction of ties of each standardised row of x."""
    return np.mean([x**2 * x, np.square(x**2), np.diff(np.sort(x), prepend=np.nan) == 0], axis=2)
