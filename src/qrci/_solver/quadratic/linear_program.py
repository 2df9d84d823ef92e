"""Without a quadratic penalty, the problem is a linear program, which the exact solver finishes."""

import numpy as np

from qrci._solver.constraints import BOUND_GROWTH, Constraints, solve_exact_penalty
from qrci._solver.problem import Problem, psi
from qrci._solver.quadratic.problem import QuadraticSolution
from qrci._solver.quadratic.working_set import WorkingSet
from qrci._solver.solution import Solution, check_loss
from qrci._solver.solve import UnboundedError, solve_problem
from qrci._typing import Array

_BAND_ROWS_PER_COLUMN = 100


def solve_linear_program(fit: WorkingSet) -> QuadraticSolution:
    """Return an optimal vertex, from a ``fit`` that is near the optimum."""
    problem, tau = fit.problem, fit.tau
    X, y, weights = problem.X, problem.y, problem.weights
    D = np.empty((0, X.shape[1])) if problem.absolute_rows is None else problem.absolute_rows
    # Huge absolute rows would make the design singular. Scaling them down changes nothing if their
    # values are still 0 at the optimum.
    norms, max_norm = np.linalg.norm(D @ fit.T, axis=1), np.sqrt(fit.loss_unit * len(y))
    band_size = _BAND_ROWS_PER_COLUMN * X.shape[1]
    while True:
        fit.select_band(band_size)
        band_size *= 2
        rows = np.arange(len(y)) if fit.band is None else fit.band
        dual = psi(fit.residuals, tau)
        dual[rows] = 0
        scaled = D * (max_norm / np.maximum(norms, max_norm))[:, None]
        try:
            vertex = _solve_band(fit, rows, scaled, -(weights * dual) @ X)
        except UnboundedError:
            if fit.band is None:
                raise
            continue
        residuals, band_residuals = y - X @ vertex.coef, vertex.compute_residuals()
        variation = np.abs(scaled @ vertex.coef) * (band_residuals[len(rows) :][: len(D)] != 0)
        if variation[norms > max_norm].any():
            max_norm *= BOUND_GROWTH
        elif (residuals * dual >= 0).all():
            break
    band_dual = psi(band_residuals, tau)
    band_dual[vertex.zero_residual_rows] = vertex.zero_residual_dual
    residuals[rows], dual[rows] = band_residuals[: len(rows)], band_dual[: len(rows)]
    objective = float(weights @ check_loss(residuals, tau) + variation.sum())
    return QuadraticSolution(vertex.coef, (), residuals, dual, objective, 0.0)


def _solve_band(fit: WorkingSet, rows: Array, D: Array, linear: Array) -> Solution:
    """Minimise the loss of ``rows`` plus ``sum(abs(D @ b)) + linear @ b``, with constraints."""
    problem, start = fit.problem, fit.get_parameters()[0]
    # At any tau, abs(r) is rho(r) + rho(-r).
    weight = problem.weights.mean()
    band = Problem(
        np.vstack([problem.X[rows], D / weight, -D / weight]),
        np.append(problem.y[rows], np.zeros(2 * len(D))),
        np.append(problem.weights[rows], np.full(2 * len(D), weight)),
    )
    if problem.inequalities is None or not problem.inequalities.any():
        return solve_problem(band, fit.tau, start, linear)
    A = problem.inequalities[problem.inequalities.any(axis=1)]
    constraints = Constraints(A, np.zeros(len(A)), np.zeros(len(A), dtype=bool))
    return solve_exact_penalty(band, fit.tau, constraints, start, linear)[0]
