"""Multiple-testing adjustments of p-values, over taus and over predictors."""

import numpy as np

from qrci._typing import Array


def combine_simes(pvalues: Array) -> Array:
    """Combine each row's p-values into one, for an effect at any tau (Simes, 1986)."""
    K = pvalues.shape[1]
    return np.asarray((np.sort(pvalues, axis=1) * K / np.arange(1, K + 1)).min(axis=1))


def adjust_holm(pvalues: Array) -> Array:
    """Return the step-down p-values that are valid under any dependence (Holm, 1979)."""
    order = np.argsort(pvalues)
    adjusted = np.empty(len(pvalues))
    adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(None, 1)


def compute_holm_simes(pvalues: Array, is_tested: Array) -> Array:
    """Return Holm's p-value of each row that ``is_tested``, over its taus, and 1 for the others."""
    adjusted = np.ones(len(pvalues))
    adjusted[is_tested] = adjust_holm(combine_simes(pvalues[is_tested]))
    return adjusted


def adjust_benjamini_hochberg(pvalues: Array) -> Array:
    """Return the minimum false discovery rate at which each hypothesis is rejected (1995)."""
    order = np.argsort(-pvalues)
    adjusted = np.empty(len(pvalues))
    m = len(pvalues)
    adjusted[order] = np.minimum.accumulate(pvalues[order] * m / np.arange(m, 0, -1))
    return adjusted
