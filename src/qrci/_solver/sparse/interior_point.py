"""Mehrotra's predictor-corrector method on all the rows of a sparse problem.

The symbols are those of `qrci._solver.dense.interior_point`, which works on a band of a few
thousand rows, in numpy, so that a plain fit compiles nothing. With few rows in each level there is
no such band, so here the passes over the rows are compiled.
"""

from typing import NamedTuple

import numpy as np

from qrci import _parallel
from qrci._solver.dense.interior_point import (
    MAX_RESIDUAL,
    STEP_DAMPING,
    TIED_DUALITY_GAP,
    UNDECIDED_MARGIN,
    compute_median_magnitude,
)
from qrci._solver.kernels import levels, mehrotra
from qrci._solver.sparse.columns import Columns
from qrci._solver.sparse.normal_equations import NormalEquations
from qrci._typing import Array

# Reaching this limit affects only the speed, since HiGHS finishes the fit.
_MAX_ITERATIONS = 100
# The duality gap, in median absolute residuals per row of the crossover's working set, below which
# few residuals have the wrong sign. Tuned by timing.
_GAP_TOLERANCE = 0.002
# Each random projection gives every row's leverage times a chi-square on one degree of freedom.
_PROJECTION_COUNT = 3
# In median absolute residuals: above this, a step could overflow single precision.
_MAX_FLOAT32_RESIDUAL = 1e30


class InteriorPointResult(NamedTuple):
    """A point near the optimum: its change in theta, and each row's dual value.

    ``leverage`` is large for the rows that determine the coefficients of S and Z. ``tied`` is
    whether more rows are interpolated than a vertex requires.
    """

    step: Array
    dual: Array
    leverage: Array
    is_degenerate: bool


def run_interior_point(
    columns: Columns, r: Array, u: Array, tau: float, max_undecided: int
) -> InteriorPointResult:
    """Minimise ``sum(u * rho(r - W @ step))`` until at most ``max_undecided`` signs are unknown.

    To save memory, r is overwritten.
    """
    residual_scale = compute_median_magnitude(r)
    limit = MAX_RESIDUAL
    step = np.zeros(1)
    r /= residual_scale
    while True:
        clipped = np.flatnonzero(np.abs(r) > limit)
        signs = np.sign(r[clipped])
        excess = np.abs(r[clipped]) - limit
        r[clipped] = signs * limit
        result = _run_iterations(columns, r, u, tau, max_undecided)
        step = step + result.step
        # Clipping an outlier changes nothing, unless the fit then approaches it.
        is_reached = r[clipped] * signs < limit / 2
        if not is_reached.any() or limit == _MAX_FLOAT32_RESIDUAL:
            return result._replace(step=step * residual_scale)
        r[clipped] += signs * excess
        limit = min(2 * (limit + excess[is_reached].max()), _MAX_FLOAT32_RESIDUAL)


def _run_iterations(
    columns: Columns, r: Array, u: Array, tau: float, max_undecided: int
) -> InteriorPointResult:
    """Take predictor-corrector steps, and leave the final residuals in r."""
    point = np.empty((4, len(r)))
    total_weight = u.sum()
    step = np.zeros(sum(columns.sizes))
    point[0] = 1 - tau
    point[1] = tau
    x, s, z, w = point
    # Half a median absolute residual keeps z and w strictly positive.
    z[:] = np.maximum(-r, 0) + 0.5
    w[:] = np.maximum(r, 0) + 0.5
    q, rhs, direction = np.empty(len(r)), np.empty(len(r)), np.empty((3, len(r)), np.float32)
    threshold = 2 * min(tau, 1 - tau) * UNDECIDED_MARGIN
    tied = True
    progress = _parallel.ProgressLogger("fit")
    for iteration in range(_MAX_ITERATIONS):
        gap = mehrotra.compute_weights(point, r, u, tau, q, rhs)
        equations = NormalEquations(columns, q)
        if gap < _GAP_TOLERANCE * max_undecided * total_weight / len(r):
            tied = levels.count_undecided(columns.starts, x, s, threshold) > max_undecided
            if not tied or gap < TIED_DUALITY_GAP * total_weight:
                break
        progress.log_progress(f"iteration {iteration + 1}, duality gap {gap / total_weight:.1e}")

        # The predictor targets mu = 0, and the gap that it reaches sets the corrector's mu.
        fitted = columns.compute_fitted(
            equations.solve_system(columns.compute_scores(rhs)), out=rhs
        )
        predicted_gap = mehrotra.compute_predictor(point, r, u, q, fitted, gap, direction[0])
        mu = (max(predicted_gap, 0) / gap) ** 2 * gap / total_weight
        mehrotra.compute_corrector_rhs(point, r, u, q, direction[0], tau, mu, rhs)
        d_theta = equations.solve_system(columns.compute_scores(rhs))
        fitted = columns.compute_fitted(d_theta, out=rhs)
        ratios = mehrotra.compute_corrector(point, r, u, q, fitted, tau, mu, direction)
        alpha_primal, alpha_dual = (1 / max(ratio / STEP_DAMPING, 1) for ratio in ratios)
        mehrotra.take_step(point, r, direction, fitted, alpha_primal, alpha_dual)
        step += alpha_dual * d_theta
        del d_theta
    dual = np.add(x, tau - 1, out=rhs)
    del point, x, s, z, w, direction
    return InteriorPointResult(step, dual, _estimate_leverage(columns, equations, q), tied)


def _estimate_leverage(columns: Columns, equations: NormalEquations, q: Array) -> Array:
    """Estimate each row's leverage under the weights q, net of its level, by random projection.

    Rows that are drawn in proportion to it span every direction (Spielman and Srivastava, 2011).
    """
    rng = np.random.default_rng(0)
    L = columns.sizes[0]
    leverage = np.zeros(len(q))
    sqrt_q = np.sqrt(q)
    for _ in range(_PROJECTION_COUNT):
        noise = rng.random(len(q))
        noise -= 0.5
        noise *= sqrt_q
        theta = equations.solve_system(scores := columns.compute_scores(noise))
        theta[:L] -= scores[:L] / equations.Q
        fitted = columns.compute_fitted(theta, out=noise)
        leverage += np.square(fitted, out=fitted)
    leverage *= q
    return leverage
