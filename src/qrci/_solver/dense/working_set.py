"""Select an initial basis and a small working set near the optimum. This affects only the speed."""

from typing import NamedTuple

import numpy as np

from qrci._solver.dense.band import Band, Hyperplane, compute_tie_tolerance
from qrci._solver.dense.initial_estimate import fit_least_squares, fit_subsample, run_newton
from qrci._solver.dense.interior_point import (
    Iterate,
    compute_median_magnitude,
    round_dual_to_bounds,
    run_interior_point,
)
from qrci._solver.dense.ties import find_feasible_dual, solve_deduplicated
from qrci._solver.problem import Problem
from qrci._typing import Array

# Tuned by timing. HiGHS solves a whole problem up to this many cells, and the interior point method
# runs on all rows up to this many rows.
_MAX_DIRECT_CELLS, _MAX_DIRECT_ROWS = 900, 800
# The interior point method stops on a band once its step exceeds this multiple of the band's width.
_MAX_RELATIVE_STEP = 30.0
# From this many zero residuals, the fast paths in `qrci._solver.dense.ties` save time.
_MIN_TIES_FOR_FAST_PATH = 1000
# A set of rows has full rank if no pivot is below this fraction of the largest.
_MIN_RELATIVE_PIVOT = 1e-7


class StartingPoint(NamedTuple):
    """An initial working set, of a ``basis`` and ``nonbasic_rows``, and an estimate ``coef``.

    ``dual`` has the values of the rows outside the working set, and ``fixed_score`` is their score.
    """

    basis: Array
    nonbasic_rows: Array
    dual: Array
    fixed_score: Array
    coef: Array


def find_start(problem: Problem, tau: float, linear: Array, guess: Array | None) -> StartingPoint:
    """Return a starting point for the loss plus the whitened ``linear`` term, from ``guess``."""
    n, p = problem.X.shape
    # A good initial estimate gets the sign of about sqrt(n p tau (1 - tau)) residuals wrong.
    band_size = int(4 * np.sqrt(n * p * tau * (1 - tau))) + 8 * p
    if n <= max(3 * band_size, _MAX_DIRECT_ROWS):
        return _start_from_all_rows(problem, tau, linear, guess)
    if guess is None:
        guess = fit_subsample(problem, tau, linear, is_approximate=True)
    hyperplane = Hyperplane(problem, tau, guess)
    band = run_newton(hyperplane, linear, band_size)
    extra_rows, max_relative_step = np.empty(0, dtype=np.intp), _MAX_RELATIVE_STEP
    while True:
        iterate = _solve_band(problem, band, tau, linear, max_relative_step * band.width)
        # A diverging step crosses the rows that would have bounded it.
        crossed_rows = hyperplane.find_crossed_rows(band, iterate.step)
        if iterate.converged and not len(crossed_rows) and _has_full_rank(band.Zt):
            dual = hyperplane.convert_to_psi()
            return _start_from_iterate(iterate, band, tau, dual, hyperplane.coef)
        # If few rows were crossed, the band needs few others.
        is_near_optimum = iterate.converged and 0 < len(crossed_rows) < band_size // 20
        band_size += band_size // 8 if is_near_optimum else band_size
        if band_size >= n // 2:
            return _start_from_all_rows(problem, tau, linear, hyperplane.coef)
        extra_rows = np.union1d(extra_rows, crossed_rows)
        max_relative_step *= 10
        band = hyperplane.select_band(band_size, extra_rows)


def _get_working_set_size(p: int) -> int:
    """Return the number of undecided rows at which HiGHS is faster than another iteration."""
    return p + 30


def _start_from_all_rows(
    problem: Problem, tau: float, linear: Array, guess: Array | None
) -> StartingPoint:
    design = problem.design
    n, p = design.shape
    rows = np.arange(n)
    Zt = design.get_conditioned_rows(rows)
    if guess is None:
        guess = design.T @ fit_least_squares(
            problem.y, design.loss_weights, Zt, tau, is_orthonormal=not design.is_weighted
        )
    r = problem.compute_residuals(guess)
    if n * p <= _MAX_DIRECT_CELLS or n <= _get_working_set_size(p):
        distances = np.abs(r) / design.row_norms
        relative_distances = (distances / compute_median_magnitude(distances)).clip(0.01, 1e4)
        basis = select_independent_columns(Zt / relative_distances)[0]
        return StartingPoint(basis, np.delete(rows, basis), np.zeros(n), np.zeros(p), guess)
    r *= np.abs(r) > compute_tie_tolerance(np.sort(np.abs(r[:: n // 500 + 1])))
    band = Band(rows, Zt, r, np.inf, np.zeros(p))
    iterate = _solve_band(problem, band, tau, linear, np.inf)
    return _start_from_iterate(iterate, band, tau, np.empty(n), guess)


def _solve_band(problem: Problem, band: Band, tau: float, linear: Array, radius: float) -> Iterate:
    """Run the interior point method on ``band``, unless its ties allow a fast path."""
    Zt = band.Zt
    r = band.residuals * problem.design.loss_weights[band.rows]
    score = band.outside_score - linear
    if len(r) - np.count_nonzero(r) >= _MIN_TIES_FOR_FAST_PATH and (
        iterate := solve_deduplicated(Zt, r, tau, score, radius)
        or find_feasible_dual(Zt, r, tau, score)
    ):
        return iterate
    return run_interior_point(Zt, r, tau, score, _get_working_set_size(len(Zt)), radius)


def _has_full_rank(Zt: Array) -> bool:
    eigenvalues = np.linalg.eigvalsh(Zt @ Zt.T)
    return bool(eigenvalues[0] > 1e-13 * eigenvalues[-1])


def _start_from_iterate(
    iterate: Iterate, band: Band, tau: float, dual: Array, coef: Array
) -> StartingPoint:
    """Select the working set, and round the dual values of the band's other rows to bounds."""
    basis, nonbasic = _select_working_set(band.Zt, iterate.proximity)
    band_dual = round_dual_to_bounds(iterate.dual, tau, iterate.has_ties)
    band_dual[basis] = band_dual[nonbasic] = 0
    dual[band.rows] = band_dual
    fixed_score = band.outside_score + band.Zt @ band_dual
    return StartingPoint(band.rows[basis], band.rows[nonbasic], dual, fixed_score, coef)


def _select_working_set(Zt: Array, proximity: Array) -> tuple[Array, Array]:
    """Return the most probable basis, and the rows that are most likely to enter it."""
    p, m = Zt.shape
    root_proximity = np.sqrt(np.maximum(proximity, 1e-20 * proximity.max()))
    squared_norms = root_proximity**2 * np.einsum("ji,ji->i", Zt, Zt)
    # The nearest rows almost always have full rank. If they do not, all rows are candidates.
    for count in (min(2 * _get_working_set_size(p) + _MAX_DIRECT_ROWS // 4, m), m):
        candidates = np.argpartition(-squared_norms, count - 1)[:count]
        coordinates = Zt.take(candidates, axis=1) * root_proximity[candidates]
        basis, pivots = select_independent_columns(coordinates)
        if count == m or pivots.min() > _MIN_RELATIVE_PIVOT * pivots.max():
            break
    priorities = np.einsum("ji,ji->i", coordinates, coordinates)
    priorities[basis] = -1
    nonbasic_count = min(_get_working_set_size(p), m - p)
    nonbasic = np.argpartition(-priorities, nonbasic_count)[:nonbasic_count]
    return candidates[basis], candidates[nonbasic]


def select_independent_columns(Zt: Array) -> tuple[Array, Array]:
    """Select p independent columns, large norms first, by elimination with partial pivoting.

    Also returns the absolute pivots. Overwrites each column with its coordinates, at most 1, on the
    triangular factor.
    """
    p = len(Zt)
    selected = np.empty(p, dtype=np.intp)
    pivots = np.empty(p)
    multipliers = np.zeros((p, p))
    for j in range(p):
        row = Zt[j]
        row -= multipliers[j, :j] @ Zt[:j]
        row[selected[:j]] = 0
        selected[j] = i = np.abs(row).argmax()
        pivots[j] = row[i]
        row /= pivots[j] or 1
        multipliers[:, j] = Zt[:, i] - multipliers[:, :j] @ Zt[:j, i]
    return selected, np.abs(pivots)
