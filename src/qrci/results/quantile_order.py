"""The order of a row's fitted quantiles, and the position of a response among them."""

import numpy as np
from scipy.special import ndtr, ndtri

from qrci._typing import Array
from qrci.errors import CrossingWarning, InputError, emit_warning


def rearrange_quantiles(values: Array, taus: Array) -> Array:
    """Sort each row's values in the order of the taus (Chernozhukov et al., 2010)."""
    return np.asarray(np.sort(values, axis=1)[:, np.argsort(np.argsort(taus))])


def find_crossings(fitted: Array, taus: Array, tolerance: Array) -> Array:
    """Return, for each row and pair of adjacent taus, whether the higher tau's fit is lower."""
    return np.asarray(np.diff(fitted[:, np.argsort(taus)], axis=1) < -tolerance[:, None])


def order_quantiles(fitted: Array, taus: Array, tolerance: Array, *, rearrange: bool) -> Array:
    """Sort the quantiles that cross within ``tolerance``. Sort the others too, or warn of them."""
    is_unsorted = np.asarray(find_crossings(fitted, taus, tolerance).any(axis=1)) & (not rearrange)
    if count := np.count_nonzero(is_unsorted):
        emit_warning(
            f"The predicted quantiles cross in {count:,} of {len(fitted):,} rows. See crossing(), "
            "or pass rearrange=True to sort them.",
            CrossingWarning,
        )
    is_unsorted |= np.isnan(fitted).any(axis=1)
    return np.where(is_unsorted[:, None], fitted, rearrange_quantiles(fitted, taus))


def compute_centiles(y: Array, fitted: Array, taus: Array, tolerance: Array) -> Array:
    """Return the tau at which each y lies among its row's quantiles.

    The normal score of tau is interpolated linearly in y. Beyond the outermost quantile it is
    extrapolated along the line from the middle one, since the last two may nearly coincide. A y
    that equals several quantiles gets the midpoint of their scores.
    """
    if (K := len(taus)) < 2:
        raise InputError(f"centile requires at least two taus; got {taus.tolist()}.")
    z = ndtri(np.sort(taus))
    rows = np.arange(len(y))
    fitted = np.sort(fitted, axis=1)
    below_count = (fitted < (y - tolerance)[:, None]).sum(axis=1)
    not_above_count = (fitted <= (y + tolerance)[:, None]).sum(axis=1)
    low = np.where(below_count == K, (K - 1) // 2, below_count - 1).clip(0)
    high = np.where(below_count == 0, K // 2, below_count).clip(None, K - 1)
    span = (fitted[rows, high] - fitted[rows, low]).clip(0)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        scores = z[low] + (z[high] - z[low]) * (y - fitted[rows, low]) / span
    tie_scores = (z[below_count.clip(None, K - 1)] + z[not_above_count - 1]) / 2
    return np.asarray(ndtr(np.where(not_above_count > below_count, tie_scores, scores)))
