"""Estimate the active constraints of a problem with many rows, and impose them as equalities.

A constraint's heavily weighted row is a kink at which the solver's Newton steps stall. Here it is
eliminated instead, so each iteration is an unconstrained fit. This affects only the speed.
"""

from dataclasses import replace

import numpy as np
lazy from scipy.optimize import nnls

from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci._solver.smoothing import estimate_sparsity
from qrci._solver.solution import Solution
from qrci._solver.solve import solve_problem
from qrci._typing import Array

# The active set nearly always converges in one or two iterations.
_MAX_ITERATIONS = 6


def fit_active_set(unconstrained: Solution, A: Array, t: Array) -> tuple[Solution, Array] | None:
    """Return a candidate optimum under ``A @ coef >= t``, and a mask of its active constraints.

    The method is sequential quadratic programming, with a multiple of J as the Hessian. Returns
    None if it does not converge.
    """
    problem, tau = unconstrained.problem, unconstrained.tau
    design, p = problem.design, len(unconstrained.coef)
    G = design.whiten(A)
    norms = np.hypot.reduce(G, axis=1)
    G /= norms[:, None]
    solution, was_active = unconstrained, np.zeros(len(t), dtype=bool)
    for _ in range(_MAX_ITERATIONS):
        # One residual in two is within the median magnitude.
        median = compute_median_magnitude(solution.compute_weighted_residuals())
        sparsity = estimate_sparsity(median, 1, 2)
        newton_step = sparsity * design.compute_score(solution.compute_dual())
        violations = (t - A @ solution.coef) / norms
        is_active = _find_active_set(G, violations - G @ newton_step)
        if not 0 < is_active.sum() < p:
            return None
        if (is_active == was_active).all():
            return solution, is_active
        was_active = is_active
        step = np.linalg.lstsq(G[is_active], violations[is_active])[0]
        origin = solution.coef + design.to_coefficients(step)
        N = design.to_coefficients(np.linalg.svd(G[is_active])[2][is_active.sum() :]).T
        reduced = solve_problem(problem.restrict_to_subspace(origin, N), tau)
        coef = origin + N @ reduced.coef
        solution = replace(reduced, problem=problem, coef=coef, augmented=reduced)
    return None


def _find_active_set(G: Array, h: Array) -> Array:
    """Return a mask of the constraints ``G @ s >= h`` that are active at the minimum-norm s.

    Their multipliers are proportional to a non-negative least-squares solution.
    """
    if h.max() <= 0:
        return np.zeros(len(h), dtype=bool)
    target = np.eye(G.shape[1] + 1)[-1]
    return np.asarray(nnls(np.vstack([G.T, h / h.max()]), target)[0] > 0)
