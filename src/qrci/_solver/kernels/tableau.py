"""A long-step simplex method on a dense tableau (Barrodale and Roberts, 1973).

Each variable v, a residual or a coefficient, adds ``max(lower v, upper v)`` to the loss. The q
nonbasic variables are zero, and ``T[j, i]`` is the change in the i-th basic variable per unit of
the j-th nonbasic one.
"""

import numpy as np

from qrci._solver.kernels.jit import as_index, compile_inline, compile_kernel
from qrci._solver.kernels.line_search import search_line
from qrci._solver.status import ITERATION_LIMIT, SOLVED, UNBOUNDED
from qrci._typing import Array


@compile_inline
def _select_steepest_edge(
    z: Array, squared_norms: Array, nonbasic: Array, lower: Array, upper: Array, tolerances: Array
) -> tuple[int, float, float]:
    """Return the steepest edge (-1 at the optimum), its sign and its slope.

    Its dual value ``-z`` has the largest bound violation relative to the edge's norm.
    """
    best_merit, edge, sign, slope = 0.0, -1, 0.0, 0.0
    for j in range(len(z)):
        v = nonbasic[j]
        upper_excess = -z[j] - upper[v]
        lower_excess = z[j] + lower[v]
        excess = max(upper_excess, lower_excess)
        merit = excess * excess / (squared_norms[j] + (upper[v] - lower[v]) ** 2 + 1e-100)
        if excess > tolerances[v] and merit > best_merit:
            best_merit, edge = merit, j
            sign = 1.0 if upper_excess > lower_excess else -1.0
            slope = excess
    return edge, sign, slope


@compile_inline
def _update_tableau(
    T: Array, edge: int, slot: int, slopes: Array, jumps: Array, z: Array, squared_norms: Array
) -> None:
    """Complete the pivot on ``edge``, unless it is -1, and price every edge in the same pass."""
    pivot_row = T[max(edge, 0)].copy()
    zero = T.dtype.type(0)
    for j in range(len(T)):
        row, multiplier, slope, squared_norm = T[j], zero, zero, zero
        if edge >= 0 and j != edge:
            multiplier, row[slot] = row[slot], zero
        for i in range(len(row)):
            entry = row[i] - multiplier * pivot_row[i]
            row[i] = entry
            slope += entry * slopes[i]
            squared_norm += (entry * jumps[i]) * (entry * jumps[i])
        z[j], squared_norms[j] = slope, squared_norm


@compile_kernel
def gather_block(X: Array, rows: Array, columns: Array, scales: Array) -> Array:
    """Return ``X[rows][:, columns] * scales``."""
    block = np.empty((len(rows), len(columns)))
    for i in range(len(rows)):
        x = X[rows[i]]
        for j in range(len(columns)):
            block[i, j] = x[np.uint64(columns[j])] * scales[j]
    return block


@compile_kernel
def add_rows(X: Array, multipliers: Array, total: Array) -> None:
    """Add ``multipliers @ X`` to ``total``, skipping the rows whose multiplier is 0."""
    for i in range(len(X)):
        x, multiplier = X[i], multipliers[i]
        if multiplier != 0:
            for j in range(len(total)):
                total[j] += multiplier * x[j]


@compile_kernel
def run_simplex(
    T: Array,
    values: Array,
    signs: Array,
    basic: Array,
    nonbasic: Array,
    lower: Array,
    upper: Array,
    tolerances: Array,
    max_pivots: int,
) -> int:
    """Pivot in place until each nonbasic dual value is within ``tolerances`` of its bounds.

    ``values`` and ``signs`` belong to the basic variables, none of which may start at zero.
    Returns a status code.
    """
    q, m = T.shape
    z, squared_norms = np.empty(q), np.empty(q)
    # Each basic variable's slope in the loss, and the jump in that slope at zero.
    slopes, jumps = np.empty(m, T.dtype), np.empty(m, T.dtype)
    rates, scratch, order = np.empty(m), np.empty((2, m)), np.empty(m + 1, np.uint32)
    for i in range(m):
        slopes[i] = upper[basic[i]] if signs[i] > 0 else lower[basic[i]]
        jumps[i] = upper[basic[i]] - lower[basic[i]]
    edge = as_index(-1)
    slot = as_index(0)
    length_hint = np.inf
    for pivot_count in range(max_pivots + 1):
        _update_tableau(T, edge, slot, slopes, jumps, z, squared_norms)
        if pivot_count == max_pivots:
            break
        edge, sign, slope = _select_steepest_edge(
            z, squared_norms, nonbasic, lower, upper, tolerances
        )
        if edge < 0:
            return SOLVED
        row, entering = T[edge], nonbasic[edge]
        entering_jump = upper[entering] - lower[entering]
        entering_rate = sign / np.sqrt((squared_norms[edge] + entering_jump**2 + 1e-100) / m)
        for i in range(m):
            rates[i] = -entering_rate * row[i]
        descent = (slope - tolerances[entering] / 2) * abs(entering_rate)
        stop, count = search_line(
            values, signs, rates, jumps, m, descent, length_hint, scratch, order
        )
        if stop == count:
            return UNBOUNDED
        for index in range(stop):
            i = as_index(order[index])
            signs[i] = -signs[i]
            slopes[i] = upper[basic[i]] if signs[i] > 0 else lower[basic[i]]
        slot = as_index(order[stop])
        length = scratch[0, slot]
        pivot = row[slot]
        for i in range(m):
            values[i] -= length * rates[i]
            row[i] /= pivot
        # The entering variable takes the slot of the leaving variable, which has reached zero.
        row[slot] = 1 / pivot
        nonbasic[edge], basic[slot] = basic[slot], entering
        values[slot] = length * entering_rate
        signs[slot] = sign
        slopes[slot] = upper[entering] if sign > 0 else lower[entering]
        jumps[slot] = entering_jump
        length_hint = 2 * length if length_hint == np.inf else length + length_hint / 2
    return ITERATION_LIMIT
