"""Saddlepoint tails of ``S = sum(z * a)``, for fixed z and random scores a.

Each score is one of the ``atoms``. A cluster draws a row of ``probabilities``, with the weights
``mixture``, and its scores are then independent with that distribution. Rows are sorted by cluster,
and cluster g ends at ``ends[g]``. K is the cumulant generating function of S.
"""

import math

import numpy as np

from qrci._solver.kernels.jit import compile_inline, compile_kernel
from qrci._typing import Array

Distribution = tuple[Array, Array, Array]
# Independent rows are binned by z. The variation within the bins is approximated as normal.
_BIN_COUNT = 64
# Newton's method stops this many standard deviations from the root, for an error of its square.
_TOLERANCE, _MAX_STEPS = 1e-3, 40


@compile_inline
def _compute_cumulants(
    t: float, z: Array, multiplicities: Array, ends: Array, distribution: Distribution, work: Array
) -> Array:
    """Return K(t) and its first two derivatives."""
    atoms, probabilities, mixture = distribution
    logs = work[0]
    products = work[1]
    means = work[2]
    variances = work[3]
    tilts = work[4]
    total = work[5]
    total[:3], start = 0.0, 0
    for end in ends:
        work[0], work[1], work[2], work[3] = 0.0, 1.0, 0.0, 0.0
        for i in range(start, end):
            max_exponent = max(t * z[i] * atoms[0], t * z[i] * atoms[-1])
            total[0] += multiplicities[i] * max_exponent
            for j in range(len(atoms)):
                tilts[j] = math.exp(t * z[i] * atoms[j] - max_exponent)
            for b in range(len(mixture)):
                m0, m1, m2 = 1e-100, 0.0, 0.0
                for j in range(len(atoms)):
                    term = probabilities[b, j] * tilts[j]
                    m0 += term
                    m1 += term * atoms[j]
                    m2 += term * atoms[j] ** 2
                m1, m2 = m1 / m0, m2 / m0
                means[b] += multiplicities[i] * z[i] * m1
                variances[b] += multiplicities[i] * z[i] ** 2 * (m2 - m1 * m1)
                if multiplicities[i] == 1 and products[b] > 1e-150:
                    products[b] *= m0
                else:
                    logs[b] += multiplicities[i] * math.log(m0)
        start, max_exponent = end, -np.inf
        for b in range(len(mixture)):
            logs[b] += math.log(products[b] * mixture[b])
            max_exponent = max(max_exponent, logs[b])
        m0, m1, m2 = 0.0, 0.0, 0.0
        for b in range(len(mixture)):
            term = math.exp(logs[b] - max_exponent)
            m0 += term
            m1 += term * means[b]
            m2 += term * (variances[b] + means[b] ** 2)
        total[0] += max_exponent + math.log(m0)
        total[1] += m1 / m0
        total[2] += m2 / m0 - (m1 / m0) ** 2
    return total  # type: ignore[no-any-return]


@compile_inline
def _group_into_bins(z: Array, means: Array, counts: Array) -> tuple[int, float]:
    """Fill in the nonempty bins' means and counts. Return their number and residual squares."""
    low, high, squares = z[0], z[0], 0.0
    for i in range(len(z)):
        low = min(low, z[i])
        high = max(high, z[i])
        squares += z[i] ** 2
    means[:], counts[:] = 0.0, 0.0
    scale = (_BIN_COUNT - 1) / (high - low + 1e-100)
    for i in range(len(z)):
        index = np.uint64(np.int64((z[i] - low) * scale))
        means[index] += z[i]
        counts[index] += 1
    bin_count = 0
    for j in range(_BIN_COUNT):
        if counts[j]:
            means[bin_count] = means[j] / counts[j]
            counts[bin_count] = counts[j]
            squares -= counts[bin_count] * means[bin_count] ** 2
            bin_count += 1
    return bin_count, max(squares, 0.0)


@compile_inline
def _find_saddlepoint(
    s: float,
    sign: float,
    std: float,
    normal_variance: float,
    z: Array,
    multiplicities: Array,
    ends: Array,
    distribution: Distribution,
    work: Array,
) -> tuple[float, float, float]:
    """Solve ``K'(t) = s`` for ``sign * S`` by a safeguarded Newton's method.

    Return t, ``t s - K(t)`` and ``K''(t)``.
    """
    t = s / std**2
    low, high, exponent, curvature = 0.0, np.inf, 0.0, 0.0
    for _ in range(_MAX_STEPS):
        K = _compute_cumulants(sign * t, z, multiplicities, ends, distribution, work)
        exponent = t * s - K[0] - normal_variance * t * t / 2
        error = sign * K[1] + normal_variance * t - s
        curvature = max(K[2] + normal_variance, 1e-300)
        # Above an exponent of 750, s is outside the support of S or the tail underflows.
        if abs(error) < _TOLERANCE * math.sqrt(curvature) or exponent > 750:
            break
        low, high = (t, high) if error < 0 else (low, t)
        t = min(t - error / curvature, 4 * t)
        t = t if low < t < high else (low + high) / 2
    return t, exponent, curvature


@compile_inline
def _compute_tail(t: float, exponent: float, curvature: float, h: float) -> float:
    """Return one tail's probability from its saddlepoint t, for the lattice spacing h or 0."""
    w = math.sqrt(2 * max(exponent, 1e-12))
    u = (2 / h * math.sinh(min(t * h / 2, 300)) if h else t) * math.sqrt(curvature)
    # Chernoff's bound holds where r* fails, at the boundary of the support.
    return min(math.erfc((w + math.log(u / w) / w) / math.sqrt(2)) / 2, math.exp(-exponent))


@compile_kernel
def compute_two_sided_tails(
    Z: Array, ends: Array, distribution: Distribution, deviates: Array, spacings: Array, out: Array
) -> None:
    """For each row z of Z, compute ``P(|S| >= deviate * sd(S))``.

    ``ends`` is empty for independent rows. Where S lies on a lattice, ``spacings`` holds its
    spacing, for Daniels' (1987) second correction. Each tail is by Barndorff-Nielsen's r*.
    """
    atoms, probabilities, mixture = distribution
    work = np.zeros((6, max(len(atoms), len(mixture), 3)))
    variance = 0.0
    for j in range(len(atoms)):
        variance += probabilities[0, j] * atoms[j] ** 2
    means = np.zeros(_BIN_COUNT)
    counts = np.zeros(_BIN_COUNT)
    ones = np.ones(Z.shape[1])
    single_end = np.zeros(1, np.int64)
    for k in range(len(Z)):
        z, multiplicities, cluster_ends, normal_variance = Z[k], ones, ends, 0.0
        if not len(ends):
            single_end[0], within_squares = _group_into_bins(Z[k], means, counts)
            z, multiplicities, cluster_ends = means, counts, single_end
            normal_variance = within_squares * variance
        std = math.sqrt(
            _compute_cumulants(0.0, z, multiplicities, cluster_ends, distribution, work)[2]
            + normal_variance
        )
        h, out[k] = spacings[k], 0.0
        s = max(deviates[k] * std - h / 2, std / 10)
        for sign in (1.0, -1.0):
            t, exponent, curvature = _find_saddlepoint(
                s, sign, std, normal_variance, z, multiplicities, cluster_ends, distribution, work
            )
            out[k] += _compute_tail(t, exponent, curvature, h)
