"""Initial estimates near the optimum: by least squares, from a subsample, and by Newton steps."""

from functools import partial

import numpy as np

from qrci._parallel import map_row_blocks
from qrci._solver.dense.band import Band, Hyperplane
from qrci._solver.dense.interior_point import compute_median_magnitude, run_interior_point
from qrci._solver.design import Design
from qrci._solver.problem import Problem
from qrci._solver.smoothing import compute_smoothed_hessian
from qrci._typing import Array

# These constants affect only the speed, and were tuned by timing.
# For least squares, the response is clipped at this many median deviations from its median.
_WINSOR_LIMIT = 30
# An approximate fit of the subsample stops with this fraction of its rows undecided.
_MAX_UNDECIDED_FRACTION = 0.6
_MAX_NEWTON_STEPS = 10
# A step overshoots if the directional derivative at its end exceeds this fraction of the initial
# rate of descent.
_MAX_ASCENT_RATIO = 0.7
# The band contains the optimum once a step moves a typical row by under this fraction of its width.
_STEP_TOLERANCE = 0.35
# Its products with the squares of the integers are equidistributed modulo 1, and have no period.
_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2


def fit_least_squares(
    y: Array, weights: Array, Zt: Array, tau: float, *, is_orthonormal: bool
) -> Array:
    """Return the least-squares step for a winsorised y, shifted to the residuals' tau-quantile.

    Zt holds conditioned rows. If ``is_orthonormal``, the normal equations are skipped.
    """
    median = np.partition(y, len(y) // 2)[len(y) // 2]
    limit = _WINSOR_LIMIT * compute_median_magnitude(y - median)
    y = y.clip(median - limit, median + limit) * weights
    steps = Zt @ np.array([y, weights]).T
    if not is_orthonormal:
        gram = Zt @ Zt.T
        gram.flat[:: len(gram) + 1] += 1e-12 * gram.trace()
        steps = np.linalg.solve(gram, steps)
    response_step, constant_step = steps.T
    index = int(tau * (len(y) - 1))
    shift = np.partition((y - response_step @ Zt) / weights, index)[index]
    return np.asarray(response_step + shift * constant_step)


def fit_subsample(problem: Problem, tau: float, linear: Array, *, is_approximate: bool) -> Array:
    """Return the coefficients from a subsample, weighted by inverse inclusion probabilities."""
    design = problem.design
    n, p = design.shape
    size = (1.2 * np.sqrt(n * p) + 10 * p) / np.sqrt(4 * tau * (1 - tau))
    rows, probabilities = _sample_rows(design, size)
    y, weights = problem.y[rows], design.loss_weights[rows]
    Zt = design.get_conditioned_rows(rows)
    step = fit_least_squares(y, weights, Zt, tau, is_orthonormal=False)
    r = (y * weights - step @ Zt) / probabilities
    max_undecided = int(_MAX_UNDECIDED_FRACTION * len(rows)) if is_approximate else p
    iterate = run_interior_point(Zt / probabilities, r, tau, -linear, max_undecided)
    return np.asarray(design.T @ (step + iterate.step if iterate.converged else step))


def _sample_rows(design: Design, size: float) -> tuple[Array, Array | float]:
    """Return about ``size`` rows, half by leverage and half by weight, and their probabilities.

    One row is drawn from each stratum of consecutive rows whose probabilities sum to 1.
    """
    n, p = design.shape
    if design.is_homogeneous and size < n:
        return (_generate_stratified_points(int(size)) * (n / size)).astype(np.intp), size / n
    blocks = map_row_blocks(partial(_sample_block, design, design.row_norms, size), n, p)
    rows, probabilities = map(np.concatenate, zip(*blocks, strict=True))
    return rows, probabilities


def _sample_block(design: Design, norms: Array, size: float, block: slice) -> tuple[Array, Array]:
    n, p = design.shape
    probabilities = norms[block] ** 2
    if design.weights is not None:
        probabilities *= design.weights[block]
    probabilities += p / design.total_weight
    probabilities *= design.apply_weights(np.array(size / (2 * p)), block)
    # If a few rows have most of the leverage and the weight, the others must still be sampled.
    cumulative = np.clip(probabilities, size / (4 * n), 1, out=probabilities).cumsum()
    points = _generate_stratified_points(int(cumulative[-1]) + 1)
    is_sampled = probabilities == 1
    is_sampled[cumulative.searchsorted(points[points < cumulative[-1]])] = True
    [rows] = is_sampled.nonzero()
    return block.start + rows, probabilities[rows]


def _generate_stratified_points(count: int) -> Array:
    """Return one quasi-random point in ``[k, k + 1)`` for each k below ``count``."""
    k = np.arange(float(count))
    products = _GOLDEN_RATIO * (k + 1) ** 2
    return np.asarray(k + (products - np.floor(products)))


def run_newton(hyperplane: Hyperplane, linear: Array, band_size: int) -> Band:
    """Take Newton steps on the loss smoothed over a band, until the band contains the optimum.

    Updates ``hyperplane`` in place, and returns that band, of about ``band_size`` rows.
    """
    problem, design, tau = hyperplane.problem, hyperplane.problem.design, hyperplane.tau
    p = len(linear)
    step: Array = np.zeros(p)
    descent, overshoot_count = 0.0, 0
    for _ in range(_MAX_NEWTON_STEPS):
        band = hyperplane.select_band(band_size)
        if overshoot_count == 2 or not 0 < band.width < np.inf or not band.Zt.any():
            return band
        windows = 2 * band.width * hyperplane.row_norms[band.rows]
        score = band.outside_score - linear + band.Zt @ (band.residuals / windows + (tau - 0.5))
        ascent = -float(score @ step)
        if ascent <= _MAX_ASCENT_RATIO * descent:
            densities = 1 / (windows * design.loss_weights[band.rows])
            step = np.linalg.solve(compute_smoothed_hessian(band.Zt, densities), score)
            if step @ step < p * (_STEP_TOLERANCE * band.width) ** 2:
                return band
            descent = float(score @ step)
            hyperplane.set_coef(hyperplane.coef + design.T @ step)
        elif (overshoot_count := overshoot_count + 1) == 1:
            # Backtrack to the zero of the linearly interpolated directional derivative.
            backtrack = min(ascent / (ascent + descent), 0.9)
            hyperplane.set_coef(hyperplane.coef - design.T @ (backtrack * step))
            step, descent = (1 - backtrack) * step, (1 - backtrack) * descent
        else:
            # The steps oscillate around a kink with many tied rows, which a subsample locates.
            hyperplane.set_coef(fit_subsample(problem, tau, linear, is_approximate=False))
    return hyperplane.select_band(band_size)
