"""The sums over clusters that the empirical variance of a rank score ``S = sum(w z psi)`` needs."""

import numpy as np

from qrci._solver.kernels.jit import compile_kernel
from qrci._typing import Array


@compile_kernel
def compute_cluster_sums(
    Z: Array,
    centers: Array,
    psi: Array,
    w: Array,
    covariates: Array,
    row_leverage: Array,
    ends: Array,
    out: Array,
) -> None:
    """Fill ``out[:, k]`` for each row z of Z, whose scores are ``psi - centers[k]``.

    Observations are sorted by cluster, and cluster g ends at ``ends[g]``. ``covariates`` has shape
    (n, g), and is orthonormal under the weights w, which have mean 1. An observation's residual is
    its term of S minus the fraction ``w / n`` of S. Fractions proportional to ``w z**2`` would be
    correlated with the terms' sizes, and double the type I error rate in the tail. The outputs are:

    0. The squared sums of the residuals by cluster, each over ``(1 - s) (1 - h)``. Here s is the
       cluster's fraction of w, and h its leverage: the part of its variance in ``covariates``.
    1. The same for single observations.
    2. The sum of the squared terms of S.
    3. ``sum(w z**2)`` times the mean of w, weighted by ``w z**2 psi**2``. The mean is the greater
       of the sample's, and that of the sample tilted linearly so that S is 0. The second allows for
       an S that is large because the sample has too few observations of large weight.
    4. The clusters' mean leverage.

    Outputs 2 and 3 are divided by one minus the observations' mean leverage.
    """
    n = Z.shape[1]
    loadings = np.empty(covariates.shape[1])
    for k in range(len(Z)):
        z = Z[k]
        score, norm, residual_norm, squares, squares_over_w = 0.0, 1e-300, 1e-300, 0.0, 1e-300
        for i in range(n):
            term = w[i] * z[i] * (psi[i] - centers[k])
            score += term
            norm += w[i] * z[i] ** 2
            residual_norm += w[i] * z[i] ** 2 * (1 - row_leverage[i])
            squares += term**2
            squares_over_w += term**2 / w[i]
        tilt, tilted, tilted_over_w = score / max(squares, 1e-300), 0.0, 1e-300
        by_cluster, by_row, leverage, start = 0.0, 0.0, 0.0, 0
        for end in ends:
            residual_sum, weight_fraction, cluster_norm, explained = 0.0, 0.0, 1e-300, 0.0
            for j in range(len(loadings)):
                loadings[j] = 0.0
            for i in range(start, end):
                wz = w[i] * z[i]
                term = wz * (psi[i] - centers[k])
                tilted_square = max(1 - tilt * term, 0.0) * term**2
                tilted += tilted_square
                tilted_over_w += tilted_square / w[i]
                residual = term - w[i] / n * score
                by_row += residual**2 / max((1 - w[i] / n) * (1 - row_leverage[i]), 1e-9)
                residual_sum += residual
                weight_fraction += w[i] / n
                cluster_norm += wz * z[i]
                for j in range(len(loadings)):
                    loadings[j] += wz * covariates[i, j]
            for j in range(len(loadings)):
                explained += loadings[j] ** 2
            by_cluster += residual_sum**2 / max(
                (1 - weight_fraction) * (1 - explained / cluster_norm), 1e-9
            )
            leverage += explained / norm
            start = end
        out[0, k] = by_cluster
        out[1, k] = by_row
        out[2, k] = squares * (norm / residual_norm)
        out[3, k] = (
            norm * (norm / residual_norm) * max(squares / squares_over_w, tilted / tilted_over_w)
        )
        out[4, k] = leverage
