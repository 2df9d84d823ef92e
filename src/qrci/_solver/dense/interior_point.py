"""A primal-dual interior point method, which identifies the rows that may be basic.

With the dual values d written as ``x = d - (tau - 1)``, the problem and its dual are

    maximise r'x         subject to  Z'x = b,  x + s = 1,  x >= 0,  s >= 0
    minimise b'c + 1'w   subject to  w - z = r - Z c,      z >= 0,  w >= 0

so that c is the step in the coefficients, and w and z are the positive and negative parts of the
residuals. Mehrotra's (1992) predictor-corrector method follows ``x z = s w = u mu`` down to mu = 0,
where u is 1 except for rows of very large norm. x and s are the two rows of one array, and z and w
of another, which halves the number of numpy calls.
"""

from typing import NamedTuple

import numpy as np

from qrci._parallel import ProgressLogger
from qrci._typing import Array

# Reaching this limit affects only the speed, since HiGHS finishes the fit.
_MAX_ITERATIONS = 60
# The derivatives of x and s with respect to d.
_SIGNS = np.array([[1.0], [-1.0]])
# A dual value further than this from both of its bounds is *undecided*.
UNDECIDED_MARGIN = 0.02
# In typical residuals. An outlier's dual value reaches its bound long before this, and a larger
# residual would dominate the duality gap.
MAX_RESIDUAL = 1e5
# Each step covers this fraction of the distance to the nearest bound.
STEP_DAMPING = 0.995
# A row's barrier is scaled up once its norm exceeds this multiple of the median norm.
_MAX_RELATIVE_NORM = 2
# Convergence is tested only once this fraction of the initial residual of Z'x = b remains.
_MAX_INFEASIBILITY = 0.01
# Duality gaps per row. Below the first, undecided rows are tied; below the second, no significant
# digit remains.
TIED_DUALITY_GAP, _MIN_DUALITY_GAP = 1e-10, 1e-14
# At the first of those gaps, the dual value of an untied row is within this distance of its bound.
_BOUND_TOLERANCE = 1e-6


class Iterate(NamedTuple):
    """A point near the optimum. ``proximity`` is large for rows whose residuals tend to zero."""

    step: Array
    dual: Array
    proximity: Array
    converged: bool
    has_ties: bool


def compute_median_magnitude(values: Array) -> float:
    """Return the median absolute value of the nonzero ``values``, or 1 if there are none."""
    magnitudes = np.abs(values[values != 0])
    middle = len(magnitudes) // 2
    return float(np.partition(magnitudes, middle)[middle]) if len(magnitudes) else 1.0


def round_dual_to_bounds(dual: Array, tau: float, has_ties: bool = False) -> Array:
    """Round each dual value to its nearer bound. With ``has_ties``, interior values are kept."""
    rounded = np.where(dual > tau - 0.5, tau, tau - 1)
    if has_ties:
        return np.where(np.abs(dual - rounded) > _BOUND_TOLERANCE, dual, rounded)
    return rounded


def run_interior_point(
    Zt: Array, r: Array, tau: float, score: Array, max_undecided: int, radius: float = np.inf
) -> Iterate:
    """Approximately minimise ``sum(rho(r - step @ Zt)) - score @ step``.

    It converges once at most ``max_undecided`` rows are undecided, or the undecided rows are tied
    at a zero residual. It stops without converging when the step's norm exceeds ``radius``, which
    is finite for a warm start. If r is all zero, the dual values tend to their analytic centre.
    """
    p = len(Zt)
    u = _compute_barrier_weights(Zt) if r.any() else np.ones(len(r))
    scale = compute_median_magnitude(r)
    r = np.clip(r / (scale * u), -MAX_RESIDUAL, MAX_RESIDUAL) * u
    b = (1 - tau) * Zt.sum(axis=1) - score
    xs, zw, barrier = _build_starting_point(r / u, tau, is_warm_start=radius < np.inf)
    undecided_slack = 2 * barrier.min() * UNDECIDED_MARGIN
    zw *= u
    barrier = barrier * u
    m = float(u.sum())
    step = np.zeros(p)
    infeasibility = 1.0
    converged = has_ties = False
    progress = ProgressLogger("fit")
    for _ in range(_MAX_ITERATIONS):
        progress.log_progress("approaching the optimum")
        duality_gap = float(np.vdot(xs, zw))
        ratios = zw / xs
        q = 1 / (ratios[0] + ratios[1])
        if infeasibility < _MAX_INFEASIBILITY:
            slack = np.minimum(xs[0], xs[1])
            undecided_count = np.count_nonzero(slack > undecided_slack)
            is_decided = undecided_count <= max_undecided and slack.sum() <= max_undecided / 2
            if is_decided or duality_gap < TIED_DUALITY_GAP * m:
                converged, has_ties = True, not is_decided
                break
        step_norm = np.hypot.reduce(step, initial=0)
        if duality_gap < _MIN_DUALITY_GAP * m or not step_norm <= radius / scale:
            break
        inverse = invert_normal_matrix(Zt, q)
        primal_residual = Zt @ xs[0] - b

        # The predictor targets mu = 0. Its step is dx / x = change, and dz / z = -(1 + change).
        dc = inverse @ (Zt @ (q * r) + primal_residual)
        dxs = _SIGNS * (q * (r - dc @ Zt))
        change = dxs / xs
        alpha_primal = 1 / max(-_find_minimum(change), 1)
        alpha_dual = 1 / max(1 - _find_minimum(-change), 1)
        z_dx = zw * dxs
        alpha_product = alpha_primal * alpha_dual
        predicted_gap = duality_gap * (1 - alpha_dual)
        predicted_gap += z_dx.sum() * (alpha_primal - alpha_dual - alpha_product)
        predicted_gap -= alpha_product * np.vdot(z_dx, change)
        mu = (max(predicted_gap, 0) / duality_gap) ** 2 * duality_gap / m

        # The corrector targets that mu minus the predictor's dx dz; ``target`` is this over x.
        target = (mu * barrier + z_dx * (1 + change)) / xs
        corrected_r = r + target[0] - target[1]
        dc = inverse @ (Zt @ (q * corrected_r) + primal_residual)
        Z_dc = dc @ Zt
        dxs = _SIGNS * (q * (corrected_r - Z_dc))
        dzw = target - zw - ratios * dxs
        alpha_primal = 1 / max(-_find_minimum(dxs / xs) / STEP_DAMPING, 1)
        alpha_dual = 1 / max(-_find_minimum(dzw / zw) / STEP_DAMPING, 1)

        xs += alpha_primal * dxs
        zw += alpha_dual * dzw
        step += alpha_dual * dc
        r -= alpha_dual * Z_dc
        infeasibility *= 1 - alpha_primal
    return Iterate(step * scale, xs[0] + (tau - 1), q, converged, has_ties)


def _compute_barrier_weights(Zt: Array) -> Array:
    """Scale the barrier of a row with a large norm, which would otherwise shorten every step."""
    norms = np.sqrt(np.einsum("ji,ji->i", Zt, Zt))
    return np.asarray(np.maximum(norms / (_MAX_RELATIVE_NORM * compute_median_magnitude(norms)), 1))


def _find_minimum(values: Array) -> float:
    """Return the minimum. On a short array, this is three times as fast as ``min``."""
    return float(values.item(values.argmin()))


def _build_starting_point(
    r: Array, tau: float, *, is_warm_start: bool
) -> tuple[Array, Array, Array]:
    """Return x and s, z and w, and the weights of the barriers on x and on s.

    Each bound's barrier is weighted by the fraction of rows on the opposite side. With equal
    weights, the path to an extreme quantile starts far outside the data and takes many short steps.
    """
    tail = min(tau, 1 - tau)
    negative_fraction = tau
    if is_warm_start:
        negative_fraction = float(np.count_nonzero(r < 0) / (np.count_nonzero(r) or 1))
    negative_fraction = min(max(negative_fraction, tail), 1 - tail)
    barrier = np.array([[1 - negative_fraction], [negative_fraction]])
    # Half a typical residual keeps z and w well away from zero.
    zw = np.maximum(-_SIGNS * r, 0) + 0.5
    xs = barrier * (zw[::-1] if is_warm_start else np.ones(len(r)))
    xs /= xs[0] + xs[1]
    return xs, zw, barrier


def invert_normal_matrix(Zt: Array, q: Array) -> Array:
    """Return the inverse of ``Z' diag(q) Z``, with a ridge the size of its rounding errors."""
    scaled = Zt * np.sqrt(q)
    normal_matrix = scaled @ scaled.T
    diagonal = normal_matrix.ravel()[:: len(Zt) + 1]
    diagonal += 1e-13 * diagonal + 1e-100
    return np.linalg.inv(normal_matrix)
