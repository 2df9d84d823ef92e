"""The nid sandwich, vectorized over many groups.

It handles the regular groups. A group with tied responses on the fitted hyperplane, a row of unit
leverage or a singular Hessian is left to `NID`.
"""

from functools import partial

import numpy as np
from scipy.special import stdtr, stdtrit

from qrci import _parallel
from qrci._estimators import sandwich_core
from qrci._estimators.density import BandwidthRule, compute_bandwidth
from qrci._solver.design import UNIT_LEVERAGE_THRESHOLD
from qrci._solver.refit.grouped import GroupedProblem, fit_block, is_large_group
from qrci._typing import Array
from qrci.inference.sandwich import LOW_SUPPORT_REASON, MIN_SUPPORT, ZERO_DENSITIES_REASON


def compute_nid_standard_errors(
    grouping: GroupedProblem, ranks: Array, taus: Array, rule: BandwidthRule
) -> tuple[Array, Array]:
    """Return standard errors, of shape (G, K, p), and each group's warning or an empty string.

    ``ranks`` is the rank of each group's design. An irregular group's standard errors are NaN.
    """
    sizes, inverse_indices = np.unique(grouping.sizes.clip(1), return_inverse=True)
    h = np.array([[compute_bandwidth(n, tau, rule) for tau in taus] for n in sizes.tolist()])
    h = h[inverse_indices]
    job = partial(_compute_block_standard_errors, grouping, taus, h)
    blocks = _parallel.run_tasks(job, grouping.partition_groups(), None, None, "groups")
    standard_errors, has_many_zeros = map(np.concatenate, zip(*blocks, strict=True))
    has_low_support = (2 * h * grouping.sizes[:, None] < MIN_SUPPORT * ranks[:, None]).any(axis=1)
    warnings = np.full(len(ranks), "", dtype=object)
    warnings[has_many_zeros] = f"{ZERO_DENSITIES_REASON.capitalize()}."
    warnings[has_low_support] = f"{LOW_SUPPORT_REASON.format('nid')}."
    warnings[np.isnan(standard_errors[:, 0, 0])] = ""
    return standard_errors, warnings


def _compute_block_standard_errors(
    grouping: GroupedProblem, taus: Array, h: Array, span: range
) -> tuple[Array, Array]:
    """Return the standard errors of the groups in ``span``, and which have many zero densities."""
    block = grouping.extract_block(span)
    h = h[span.start : span.stop]
    X, weights = block.problem.X, block.problem.weights
    sizes = np.diff(block.starts)
    G, K = h.shape
    p = X.shape[1]
    standard_errors = np.full((G, K, p), np.nan)
    has_many_zeros = np.zeros(G, dtype=bool)
    if is_large_group(block) or not len(X):
        return standard_errors, has_many_zeros
    fits = fit_block(block, np.hstack([taus - h, taus + 0 * h, taus + h]))
    codes = np.repeat(np.arange(G), sizes)
    w = np.ones(len(X)) if weights is None else weights
    # A column that a group drops is zero once whitened.
    T = fits.T * fits.is_kept[..., None]
    ranks = fits.is_kept.sum(axis=1)
    Z = np.einsum("ikj,ij->ik", T[codes], X)
    has_unit_leverage = np.einsum("ik,ik->i", Z, Z) * w**2 > UNIT_LEVERAGE_THRESHOLD
    is_regular = np.bincount(codes, has_unit_leverage, G) == 0
    is_regular &= (fits.zero_residual_counts[:, K : 2 * K] == ranks[:, None]).all(axis=1)
    is_regular &= (fits.zero_residual_counts > 0).all(axis=1)
    is_regular &= sizes * np.minimum(taus, 1 - taus).min() >= 1
    for k, tau in enumerate(taus):
        lower, upper = (np.nan_to_num(fits.coef[:, side * K + k]) for side in (0, 2))
        spacings = np.einsum("ij,ij->i", X, (upper - lower)[codes])
        magnitudes = np.einsum("ij,ij->i", np.abs(X), (np.abs(upper) + np.abs(lower))[codes])
        threshold = sandwich_core.compute_crossing_threshold(magnitudes)
        f = sandwich_core.invert_spacings(spacings, 2 * h[codes, k], threshold)
        H = np.empty((G, p, p))
        for i, j in zip(*np.triu_indices(p), strict=True):
            H[:, i, j] = H[:, j, i] = np.bincount(codes, w * f * Z[:, i] * Z[:, j], G)
        # A dropped column gets the mean diagonal entry of the others, so that H is invertible.
        diagonal = np.einsum("gjj->gj", H)
        scales = diagonal.sum(axis=1) / ranks.clip(1)
        diagonal += ~fits.is_kept * scales[:, None]
        is_singular = sandwich_core.invert_hessian_batch(H[is_regular], scales[is_regular])[1]
        is_regular[is_regular] = ~is_singular.any(axis=1)
        # Inverting again without the batch's ridge matches a single fit to rounding error.
        root = sandwich_core.invert_hessian(H[is_regular]) @ T[is_regular]
        standard_errors[is_regular, k] = np.sqrt(tau * (1 - tau)) * np.hypot.reduce(root, axis=1)
        has_many_zeros |= np.bincount(codes, f == 0, G) > sizes / 3
    standard_errors[~is_regular] = np.nan
    return standard_errors, has_many_zeros


def build_t_table(coef: Array, standard_errors: Array, df: Array, alpha: float) -> Array:
    """Stack estimates, standard errors, t, p-values and confidence limits along a last axis."""
    unique_df, inverse_indices = np.unique(df, return_inverse=True)
    t = coef / standard_errors
    margins = -stdtrit(unique_df, alpha / 2)[inverse_indices].reshape(df.shape) * standard_errors
    columns = [coef, standard_errors, t, 2 * stdtr(df, -np.abs(t)), coef - margins, coef + margins]
    return np.stack(columns, axis=-1)
