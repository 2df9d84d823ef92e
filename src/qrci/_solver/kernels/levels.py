"""Passes over rows that are sorted by level: rows ``starts[g]`` to ``starts[g + 1]`` are level g's.

Rows from ``starts[-1]`` on have no level. ``S`` is the three arrays of a matrix in CSR form.
"""

import numpy as np

from qrci._solver.kernels.jit import compile_kernel
from qrci._typing import Array

Csr = tuple[Array, Array, Array]


@compile_kernel
def add_by_level(starts: Array, alpha: Array, out: Array) -> None:
    """Add each level's ``alpha`` to its rows."""
    for g in range(len(starts) - 1):
        for i in range(np.uint64(starts[g]), np.uint64(starts[g + 1])):
            out[i] += alpha[g]


@compile_kernel
def sum_by_level(starts: Array, d: Array, out: Array) -> None:
    """Sum d over each level's rows."""
    for g in range(len(starts) - 1):
        total = 0.0
        for i in range(np.uint64(starts[g]), np.uint64(starts[g + 1])):
            total += d[i]
        out[g] = total


@compile_kernel
def compute_level_moments(
    starts: Array, S: Csr, Zt: Array, q: Array, Q: Array, means: Array, C: Array
) -> None:
    """Compute each level's weight Q and mean of Z, and add ``S' q (Z - means)`` to C."""
    indptr, indices, data = S
    p, n = Zt.shape
    L = len(starts) - 1
    for g in range(L + 1):
        start, stop = np.uint64(starts[g]), np.uint64(starts[g + 1] if g < L else n)
        if g < L:
            total = 0.0
            for i in range(start, stop):
                total += q[i]
            Q[g] = total
            for j in range(p):
                total = 0.0
                for i in range(start, stop):
                    total += q[i] * Zt[j, i]
                means[g, j] = total / Q[g]
        if len(C):
            for i in range(start, stop):
                for k in range(np.uint64(indptr[i]), np.uint64(indptr[i + np.uint64(1)])):
                    column = np.uint64(indices[k])
                    weight = q[i] * data[k]
                    for j in range(p):
                        C[column, j] += weight * (Zt[j, i] - means[g, j])


@compile_kernel
def add_gram(Zt: Array, q: Array, G: Array) -> None:
    """Add ``Z' q Z`` to G, in blocks of rows that fit in the L1 cache."""
    for start in range(0, len(q), 512):
        weights = q[start : start + 512]
        for j in range(len(Zt)):
            for k in range(j + 1):
                left = Zt[j, start:]
                right = Zt[k, start:]
                total = 0.0
                for i in range(len(weights)):
                    total += weights[i] * left[i] * right[i]
                G[j, k] = G[k, j] = G[j, k] + total


@compile_kernel
def weight_entries(S: Csr, q: Array, weighted: Array, diagonal: Array) -> None:
    """Multiply each entry of S by its row's q, and accumulate the diagonal of ``S' q S``."""
    indptr, indices, data = S
    for i in range(len(q)):
        for k in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            weighted[k] = q[i] * data[k]
            diagonal[np.uint64(indices[k])] += weighted[k] * data[k]


@compile_kernel
def add_schur_complement(starts: Array, S: Csr, q: Array, Q: Array, A: Array) -> None:
    """Add ``S' q S - sum(h h' / Q)`` to A, where h is a level's sum of ``q s``.

    Each pair of columns is added to one of its two entries, and the diagonal is halved, so the
    result is ``A + A.T``.
    """
    indptr, indices, data = S
    L = len(starts) - 1
    h = np.zeros(len(A))
    nonzero_columns = np.zeros(len(A), np.uint64)
    slot = np.full(len(A), -1)
    for g in range(L + 1):
        count = 0
        for i in range(starts[g], starts[g + 1] if g < L else len(q)):
            for k in range(indptr[i], indptr[i + 1]):
                column = np.uint64(indices[k])
                weight = q[i] * data[k]
                A[column, column] += weight * data[k] / 2
                for other in range(indptr[i], k):
                    A[column, np.uint64(indices[other])] += weight * data[other]
                if slot[column] < 0:
                    slot[column], nonzero_columns[count], h[count] = count, column, 0.0
                    count += 1
                h[slot[column]] += weight
        for a in range(count):
            slot[nonzero_columns[a]] = -1
            if g < L:
                row = A[nonzero_columns[a]]
                level_mean = h[a] / Q[g]
                row[nonzero_columns[a]] -= level_mean * h[a] / 2
                for b in range(a):
                    row[nonzero_columns[b]] -= level_mean * h[b]


@compile_kernel
def find_anchor_rows(
    starts: Array, r: Array, u: Array, tau: float, mean_dual: float, d: Array, out: Array
) -> None:
    """Find the row that each level's effect interpolates, given nearly optimal duals d.

    The duals of a level must have the u-weighted mean ``mean_dual``. They are moved to their bounds
    in order of residual until they do, and the last row to move is the level's anchor.
    """
    for g in range(len(starts) - 1):
        start = starts[g]
        stop = starts[g + 1]
        excess = 0.0
        for i in range(start, stop):
            excess += u[i] * (d[i] - mean_dual)
        sign, bound = (1.0, tau - 1) if excess > 0 else (-1.0, tau)
        out[g] = start
        for _ in range(start, stop):
            nearest, distance = -1, np.inf
            for i in range(start, stop):
                if d[i] != bound and sign * r[i] < distance:
                    nearest = i
                    distance = sign * r[i]
            if nearest < 0:
                break
            out[g] = nearest
            capacity = u[nearest] * (d[nearest] - bound)
            if abs(excess) <= abs(capacity):
                d[nearest] -= excess / u[nearest]
                break
            d[nearest] = bound
            excess -= capacity


@compile_kernel
def count_undecided(starts: Array, x: Array, s: Array, threshold: float) -> int:
    """Count the rows whose x and s both exceed ``threshold``, excluding one in each level."""
    count = 0
    for g in range(len(starts)):
        level_count = 0
        has_level = g < len(starts) - 1
        for i in range(np.uint64(starts[g]), np.uint64(starts[g + 1] if has_level else len(x))):
            level_count += (x[i] > threshold) & (s[i] > threshold)
        count += level_count - (has_level and level_count > 0)
    return count
