"""The coordinate updates of the Markov chain marginal bootstrap."""

import numpy as np

from qrci._solver.kernels.jit import compile_kernel
from qrci._solver.kernels.line_search import search_line
from qrci._typing import Array


@compile_kernel
def update_coordinates(
    Xt: Array, counts: Array, tau: float, targets: Array, residuals: Array, changes: Array
) -> None:
    """For each row of ``targets``, solve for each coefficient in turn so that its score equals it.

    Updates ``residuals``, and writes each change of a coefficient into ``changes``.
    """
    p, n = Xt.shape
    work, order = np.empty((4, n)), np.empty(n + 1, np.uint32)
    residual_signs, rates, step_estimate = work[2], work[3], np.inf
    for b in range(len(targets)):
        for j in range(p):
            excess = -targets[b, j]
            for i in range(n):
                residual_signs[i] = -1.0 if residuals[i] < 0 else 1.0
                excess += counts[i] * Xt[j, i] * (tau - 0.5 + residual_signs[i] / 2)
            sign = 1.0 if excess > 0 else -1.0
            for i in range(n):
                rates[i] = sign * Xt[j, i]
            stop, count = search_line(
                residuals, residual_signs, rates, counts, n, abs(excess), step_estimate, work, order
            )
            # If the target is outside the score's range, the coefficient is unchanged.
            step = work[0, order[stop]] if stop < count else 0.0
            for i in range(n):
                residuals[i] -= step * rates[i]
            changes[b, j] = sign * step
            step_estimate = (
                2 * step if step_estimate == np.inf else 0.8 * step_estimate + 0.4 * step
            )
