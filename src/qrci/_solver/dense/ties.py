"""Two fast paths for a band with many zero residuals. They affect only the speed.

The interior point method can need sixty iterations to distribute the dual values among such rows.
"""

import numpy as np
from scipy.special import expit

from qrci._solver.dense.interior_point import (
    Iterate,
    compute_median_magnitude,
    invert_normal_matrix,
    run_interior_point,
)
from qrci._solver.problem import psi
from qrci._solver.tie_break import build_fixed_direction
from qrci._typing import Array

# Newton's method first runs on a subsample with about this many rows per column.
_PILOT_ROWS_PER_COLUMN = 200
_MAX_NEWTON_STEPS = 40
# At this squared Newton decrement, the infeasibility is far below one row's score.
_DECREMENT_TOLERANCE = 1e-10


def solve_deduplicated(
    Zt: Array, r: Array, tau: float, score: Array, radius: float
) -> Iterate | None:
    """Run the interior point method on the distinct rows; None if they are over half of all."""
    p, m = Zt.shape
    hashes = build_fixed_direction(p) @ Zt + r * (np.abs(Zt[0]).max() / compute_median_magnitude(r))
    _, inverse_indices, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    if not p <= len(counts) <= m // 2:
        return None
    distinct = np.empty(len(counts), dtype=np.intp)
    distinct[inverse_indices] = np.arange(m)
    iterate = run_interior_point(
        Zt[:, distinct] * counts, r[distinct] * counts, tau, score, max_undecided=-1, radius=radius
    )
    proximity = np.zeros(m)
    proximity[distinct] = iterate.proximity
    return iterate._replace(dual=iterate.dual[inverse_indices], proximity=proximity)


def find_feasible_dual(Zt: Array, r: Array, tau: float, score: Array) -> Iterate | None:
    """Return dual values that prove the current hyperplane optimal, or None if none are found.

    With ``x = d - (tau - 1)``, the zero-residual rows need ``Z'x = b`` with x in [0, 1]. The
    maximum-entropy x is ``expit(Z c)``, where c minimises the loss of a logistic regression.
    """
    [tied_rows] = (r == 0).nonzero()
    dual = psi(r, tau)
    dual[tied_rows] = tau - 1
    b = -score - Zt @ dual
    Zt = Zt.take(tied_rows, axis=1)
    pilot_Zt = Zt[:, :: len(tied_rows) // (_PILOT_ROWS_PER_COLUMN * len(Zt)) | 1]
    zeros = np.zeros(len(Zt))
    pilot_c = _minimize_logistic_loss(pilot_Zt, b * (pilot_Zt.shape[1] / len(tied_rows)), zeros)
    if (c := _minimize_logistic_loss(Zt, b, zeros if pilot_c is None else pilot_c)) is None:
        return None
    x = expit(c @ Zt)
    dual[tied_rows] += x
    proximity = np.zeros(len(r))
    proximity[tied_rows] = x * (1 - x)
    return Iterate(zeros, dual, proximity, converged=True, has_ties=True)


def _minimize_logistic_loss(Zt: Array, b: Array, c: Array) -> Array | None:
    """Minimise ``sum(log(1 + exp(c @ Zt))) - c @ b`` from c, by Newton steps with backtracking.

    The minimum is the entropy of x, so a negative loss proves that no feasible x exists.
    """
    best_loss, step = np.inf, np.zeros(len(c))
    for _ in range(_MAX_NEWTON_STEPS):
        eta = (c + step) @ Zt
        odds = np.exp(-np.abs(eta))
        loss = np.maximum(eta, 0).sum() + np.log1p(odds).sum() - (c + step) @ b
        if not loss >= 0:
            return None
        if loss > best_loss * (1 + 1e-12):
            step /= 4
            continue
        best_loss, c = loss, c + step
        infeasibility = b - Zt @ (np.where(eta > 0, 1, odds) / (1 + odds))
        step = invert_normal_matrix(Zt, odds / (1 + odds) ** 2) @ infeasibility
        if step @ infeasibility < _DECREMENT_TOLERANCE:
            return np.asarray(c + step)
    return None
