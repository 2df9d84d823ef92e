"""Extra rows of the linear program, for penalties and constraints.

A row a with target t and dual bounds [lo, hi] adds ``max(lo r, hi r)`` to the loss, where
``r = t - a'b``. With ``w = hi - lo``, that is ``w rho(r) + (hi - w tau) r``: a weighted row and a
linear term. Only the solver receives such rows, so they are never counted or resampled.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrci._solver.problem import Problem, psi
from qrci._solver.solution import Solution, make_certification_error
from qrci._solver.solve import solve_problem
from qrci._typing import Array

# The target of a row that represents a linear term starts at this multiple of its estimated fitted
# value, and grows by the same factor whenever the fit reaches it.
_TARGET_GROWTH, _MAX_TARGET_GROWTHS = 100, 8


class AugmentationRows(NamedTuple):
    """Extra ``rows``, of shape (m, p), each with its target and finite bounds on its dual value.

    The penalty ``alpha * sum(abs(b))`` is the identity's rows, with targets 0 and bounds +/- alpha.
    """

    rows: Array
    targets: Array
    lower: Array
    upper: Array


def solve_augmented(
    problem: Problem,
    tau: float,
    augmentation: AugmentationRows,
    start: Array,
    linear: Array | None = None,
) -> tuple[Solution, Array]:
    """Minimise the loss plus the augmentation and ``linear @ coef``, starting from ``start``.

    Also return the augmentation's residuals, which are exactly 0 in the interpolated rows.
    """
    A, t, lo, hi = augmentation
    w = hi - lo
    n = len(problem.y)
    linear = (0 if linear is None else linear) - (hi - w * tau) @ A
    if problem.design.is_dense:
        augmented = solve_problem(_append_rows(problem, tau, A, t, w), tau, start, linear)
    else:
        augmented = _solve_with_linear_row(problem, tau, augmentation, start, linear)
    is_observation = augmented.zero_residual_rows < n
    residuals = t - A @ augmented.coef
    residuals[np.isin(n + np.arange(len(t)), augmented.zero_residual_rows[~is_observation])] = 0
    solution = replace(
        augmented,
        problem=problem,
        basis=augmented.basis[augmented.basis < n],
        zero_residual_rows=augmented.zero_residual_rows[is_observation],
        zero_residual_dual=augmented.zero_residual_dual[is_observation],
        effects=tuple(effect[:-1] for effect in augmented.effects),
        augmented=augmented,
    )
    return solution, residuals


def compute_augmentation_dual(solution: Solution, augmentation: AugmentationRows) -> Array:
    """Return the dual values of the extra rows, at a solution from `solve_augmented`."""
    augmented, tau = solution.augmented, solution.tau
    assert augmented is not None
    dual = psi(augmented.compute_residuals(), tau)
    dual[augmented.zero_residual_rows] = augmented.zero_residual_dual
    _, t, lo, hi = augmentation
    return np.asarray(hi + (hi - lo) * (dual[len(solution.problem.y) :][: len(t)] - tau))


def _solve_with_linear_row(
    problem: Problem, tau: float, augmentation: AugmentationRows, start: Array, linear: Array
) -> Solution:
    """Express ``linear``, which the sparse solver lacks, as a row whose residual stays positive."""
    A, t = augmentation.rows, augmentation.targets
    w = augmentation.upper - augmentation.lower
    if not linear.any():
        return solve_problem(_append_rows(problem, tau, A, t, w), tau)
    target = np.abs(linear) @ np.abs(start) + w @ np.abs(t) + np.ptp(problem.y) * w.min() or 1.0
    rows, weights = np.vstack([A, -linear]), np.append(w, 1 / tau)
    for _ in range(_MAX_TARGET_GROWTHS):
        target *= _TARGET_GROWTH
        extended = _append_rows(problem, tau, rows, np.append(t, target), weights)
        augmented = solve_problem(extended, tau)
        if -linear @ augmented.coef < target / 2:
            return augmented
    raise make_certification_error(tau)


def _append_rows(problem: Problem, tau: float, A: Array, t: Array, w: Array) -> Problem:
    """Return the problem with the rows A, rescaled so that their weights w are near the mean."""
    weights = problem.design.loss_weights
    # Scaling by a power of 2 is exact.
    scales = np.ldexp(1.0, np.frexp(w / weights.mean())[1])
    A, t, w = A * scales[:, None], t * scales, w / scales
    levels = problem.levels
    if levels:
        # The new rows form a new level, whose effect one row of large weight fixes at 0.
        A = np.vstack([A, np.zeros(A.shape[1])])
        t = np.append(t, 0)
        w = np.append(w, 2 * w.sum() / min(tau, 1 - tau))
        levels = tuple(np.append(level, np.full(len(t), level.max() + 1)) for level in levels)
    X = problem.design.append_rows(A)
    return Problem(X, np.append(problem.y, t), np.append(weights, w), levels=levels)
