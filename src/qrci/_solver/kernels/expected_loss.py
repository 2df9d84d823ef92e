"""Newton's method for the check loss of a jittered count, integrated over the uniform jitter.

At the fitted value v, a row's loss has the derivative ``F(v) - tau``, where F is the distribution
function of ``log(y + U - tau)``. It is 0 up to the row's ``lower`` bound, 1 from its ``upper``
bound, and ``1 + scale * (exp(v - upper) - 1)`` in between. Only the rows inside their bounds
contribute to the Hessian, and they are few if the counts are large. The iteration then resembles a
simplex method, with a regularised Hessian and a line search.
"""

from typing import NamedTuple

import numpy as np

from qrci._solver.kernels.jit import as_index, compile_inline, compile_kernel
from qrci._solver.kernels.simplex import multiply_vector
from qrci._typing import Array

# On whitened columns the score has a standard deviation of order 1, so the error in the minimiser
# is about this fraction of a standard error.
_SCORE_TOLERANCE = 1e-5
# The line search stops when the derivative has fallen to this fraction of its initial value.
_SLOPE_TOLERANCE = 1e-3
# This many halvings exhaust double precision.
_MAX_SEARCH_STEPS = 100


class Rows(NamedTuple):
    """Each row's bounds, relative to the fitted value at a zero step, and ``y + 1 - tau``."""

    lower: Array
    upper: Array
    scale: Array


class Workspace(NamedTuple):
    """The arrays that the iteration writes to. ``score`` is the negative gradient."""

    fitted: Array
    rates: Array
    scratch: Array
    indices: Array
    inside_Zt: Array
    score: Array
    hessian: Array
    direction: Array


@compile_inline
def _compute_derivatives(
    Zt: Array, rows: Rows, weights: Array, tau: float, length: float, workspace: Workspace
) -> float:
    """Set the score and the Hessian at ``fitted + length * rates``; return the score's norm."""
    lower, upper, scale = rows
    fitted, rates, scratch, indices, inside_Zt, score, hessian, _ = workspace
    (p, n), count = Zt.shape, as_index(0)
    for i in range(n):
        v = fitted[i] + length * rates[i]
        scratch[0, i] = weights[i] * (tau - (v >= upper[i]))
        indices[np.uint64(count)] = i
        count += (v > lower[i]) & (v < upper[i])
    for index in range(count):
        row = indices[index]
        density = scale[row] * np.exp(fitted[row] + length * rates[row] - upper[row])
        scratch[0, row] = weights[row] * (tau - 1 + (scale[row] - density))
        scratch[1, index] = weights[row] * density
    squared_norm = 0.0
    for j in range(p):
        total = 0.0
        for i in range(n):
            total += scratch[0, i] * Zt[j, i]
        score[j] = total
        squared_norm += total * total
        for index in range(count):
            inside_Zt[j, index] = Zt[j, indices[index]]
        for k in range(j + 1):
            total = 0.0
            for index in range(count):
                total += scratch[1, index] * inside_Zt[j, index] * inside_Zt[k, index]
            hessian[j, k] = total
    return float(np.sqrt(squared_norm))


@compile_inline
def _solve_newton_system(L: Array, ridge: float, score: Array, direction: Array) -> float:
    """Factorise the Hessian L plus a ridge in place, and solve. Return ``score @ direction``."""
    p, descent = len(score), 0.0
    for j in range(p):
        for k in range(j + 1):
            total = L[j, k]
            for index in range(k):
                total -= L[j, index] * L[k, index]
            # The second term keeps a pivot above its rounding error.
            L[j, k] = total / L[k, k] if k < j else np.sqrt(max(total, 1e-13 * L[j, j]) + ridge)
        total = score[j]
        for k in range(j):
            total -= L[j, k] * direction[k]
        direction[j] = total / L[j, j]
        descent += direction[j] * direction[j]
    for j in range(p - 1, -1, -1):
        for k in range(j + 1, p):
            direction[j] -= L[k, j] * direction[k]
        direction[j] /= L[j, j]
    return descent


@compile_inline
def _search_line(
    rows: Rows, weights: Array, tau: float, descent: float, workspace: Workspace
) -> float:
    """Return the length that minimises the loss along ``rates``, by doubling and bisection.

    A row that stays on one side of its bounds throughout the bracket is not evaluated again.
    """
    lower, upper, scale = rows
    fitted, rates, indices = workspace.fitted, workspace.rates, workspace.indices
    count, constant_slope = len(fitted), 0.0
    for i in range(count):
        indices[i] = i
    left, length, right = 0.0, 1.0, np.inf
    for _ in range(_MAX_SEARCH_STEPS):
        slope, kept_count = 0.0, as_index(0)
        for index in range(count):
            row = indices[index]
            v = fitted[row] + length * rates[row]
            probability = 1.0 * (v >= upper[row])
            if (v > lower[row]) & (v < upper[row]):
                probability = 1 + scale[row] * (np.exp(v - upper[row]) - 1)
            term = weights[row] * rates[row] * (probability - tau)
            first, last = fitted[row] + left * rates[row], fitted[row] + right * rates[row]
            is_below = (first <= lower[row]) & (last <= lower[row])
            is_constant = is_below | ((first >= upper[row]) & (last >= upper[row]))
            constant_slope += term * is_constant
            slope += term * (not is_constant)
            indices[np.uint64(kept_count)] = row
            kept_count += not is_constant
        count, slope = kept_count, slope + constant_slope
        if abs(slope) <= _SLOPE_TOLERANCE * descent:
            break
        left, right = (length, right) if slope < 0 else (left, length)
        length = min((left + right) / 2, 2 * length)
    return length


@compile_kernel
def minimize_expected_loss(
    Zt: Array, rows: Rows, weights: Array, tau: float, damping: float
) -> Array:
    """Return the minimising step for each row of ``weights``, or NaN without convergence.

    The ridge is ``damping`` times the score's norm, so no step's norm exceeds ``1 / damping``.
    """
    p, n = Zt.shape
    steps, by_row, by_column = np.zeros((len(weights), p)), np.empty((4, n)), np.empty((2, p))
    fitted, rates, score, direction = by_row[0], by_row[1], by_column[0], by_column[1]
    indices, hessian = np.empty(n + 1, np.uint32), np.empty((p, p))
    workspace = Workspace(
        fitted, rates, by_row[2:], indices, np.empty((p, n)), score, hessian, direction
    )
    for b in range(len(weights)):
        for i in range(n):
            fitted[i] = rates[i] = 0.0
        norm = min_norm = _compute_derivatives(Zt, rows, weights[b], tau, 0.0, workspace)
        # Large counts take about two iterations for each pivot of a simplex method.
        for _ in range(1000 + 200 * p):
            if norm <= _SCORE_TOLERANCE:
                break
            descent = _solve_newton_system(hessian, damping * norm, score, direction)
            multiply_vector(Zt, direction, n, rates)
            length = 1.0
            norm = _compute_derivatives(Zt, rows, weights[b], tau, length, workspace)
            # A full step is accepted only if it halves the smallest norm so far, so none can cycle.
            if norm > min_norm / 2:
                length = _search_line(rows, weights[b], tau, descent, workspace)
                norm = _compute_derivatives(Zt, rows, weights[b], tau, length, workspace)
            min_norm = min(min_norm, norm)
            for j in range(p):
                steps[b, j] += length * direction[j]
            for i in range(n):
                fitted[i] += length * rates[i]
        if not norm <= _SCORE_TOLERANCE:
            for j in range(p):
                steps[b, j] = np.nan
    return steps
