"""Operations on the integer codes of units: resampling, folds and intersections."""

import numpy as np

from qrci._solver import Problem
from qrci._typing import Array


def draw_multinomial_counts(
    rng: np.random.Generator, size: int, n: int, m: int, counts: Array | None
) -> Array:
    """Return the frequencies of n rows, repeated by ``counts``, in ``size`` resamples of size m."""
    if counts is not None:
        return rng.multinomial(m, counts / counts.sum(), size).astype(float)
    frequencies = np.empty((size, n))
    batch_size = max(2**15 // n, 1)
    for start in range(0, size, batch_size):
        batch = frequencies[start : start + batch_size]
        indices = rng.integers(n, size=(len(batch), m))
        indices += np.arange(0, batch.size, n)[:, None]
        batch.reshape(-1)[:] = np.bincount(indices.ravel(), minlength=batch.size)
    return frequencies


def encode_folds(problem: Problem, folds: Array, fold_count: int) -> Array:
    """Convert each row's fold index to the held-out counts of `Dependence.assign_folds`."""
    held_out = np.zeros((fold_count, len(folds)))
    held_out[folds, np.arange(len(folds))] = 1 if problem.counts is None else problem.counts
    return held_out


def cross_codes(inner: Array, outer: Array) -> Array:
    """Number the pairs of two codes that occur, in order of ``outer`` and then of ``inner``."""
    pairs = outer.astype(np.int64) * (int(inner.max()) + 1) + inner
    return np.unique(pairs, return_inverse=True)[1]
