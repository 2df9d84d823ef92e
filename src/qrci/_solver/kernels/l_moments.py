"""The jackknife pseudo-values of each level's sample L-moments (Hosking, 1990).

The L-moment of order r + 1 of T sorted values is ``mean(P_r(j; T) * z_j)``, for the discrete
Legendre polynomial P_r that is 1 at the last index. By summation by parts, it is a weighted sum of
the spacings, whose weights contain the Hahn polynomial of degree r - 1 with both parameters 1.
Consecutive pseudo-values differ by ``P_r(j; T - 1)`` times their spacing.
"""

import numpy as np

from qrci._solver.kernels.jit import compile_inline, compile_kernel
from qrci._typing import Array


@compile_kernel
def sort_within_levels(order: Array, starts: Array, values: Array) -> None:
    """Sort each level's row indices, ``order[starts[g]:starts[g + 1]]``, by Shell's method."""
    keys = np.empty(len(order))
    for position in range(len(order)):
        keys[position] = values[order[position]]
    for g in range(len(starts) - 1):
        start, stop = starts[g], starts[g + 1]
        gap = 1
        while 9 * gap < stop - start - 9:
            gap = 3 * gap + 1
        while gap:
            for position in range(start + gap, stop):
                key, row, target = keys[position], order[position], position
                while target - gap >= start and keys[target - gap] > key:
                    keys[target], order[target] = keys[target - gap], order[target - gap]
                    target -= gap
                keys[target], order[target] = key, row
            gap //= 3


@compile_inline
def _fill_recurrence(alpha: float, last_index: float, out: Array) -> None:
    """Write (a, b) by degree, for the Hahn polynomials ``Q[r + 1] = a x Q[r] - b Q[r - 1]``.

    They are symmetric, with x = 2 j - last_index, and are 0 beyond the degree ``last_index``.
    """
    for r in range(len(out)):
        out[r, 0] = out[r, 1] = 0.0
        if r < last_index:
            out[r, 0] = (2 * r + 2 * alpha + 1) / ((r + 2 * alpha + 1) * (last_index - r))
            out[r, 1] = last_index * out[r, 0] - 1


@compile_kernel
def compute_pseudo_values(
    order: Array, starts: Array, values: Array, counts: Array, out: Array
) -> None:
    """Write each row's pseudo-values of the orders 2, 3, ... to its row of ``out``.

    Level g has the rows ``order[starts[g]:starts[g + 1]]``, by rank, with frequencies ``counts``.
    In a level of T observations, those of order T equal the L-moment, and higher ones are 0.
    """
    order_count = out.shape[1]
    cumulative, offsets = np.empty(order_count), np.empty(order_count)
    P, Q, previous_size = np.empty((order_count, 2)), np.empty((order_count, 2)), -1.0
    for g in range(len(starts) - 1):
        T = 0.0
        for position in range(starts[g], starts[g + 1]):
            T += counts[order[position]]
        if previous_size != T:
            _fill_recurrence(0.0, T - 2, P)
            _fill_recurrence(1.0, T - 2, Q)
            previous_size = T
        for r in range(order_count):
            cumulative[r] = offsets[r] = 0.0
        below, last_value = 0.0, 0.0
        for position in range(starts[g], starts[g + 1]):
            i = order[position]
            if counts[i] > 0 and below > 0:
                spacing, x = values[i] - last_value, 2 * below - T
                weight, share = spacing * (T - below) / T, below / (T - 1)
                p, previous_p, q, previous_q = 1.0, 0.0, 1.0, 0.0
                for r in range(order_count):
                    p, previous_p = P[r, 0] * x * p - P[r, 1] * previous_p, p
                    cumulative[r] += p * spacing
                    # The pseudo-values' mean must equal the L-moment.
                    offsets[r] += weight * (q * share - p)
                    q, previous_q = Q[r, 0] * x * q - Q[r, 1] * previous_q, q
            if counts[i] > 0:
                below, last_value = below + counts[i], values[i]
            for r in range(order_count):
                out[i, r] = cumulative[r]
        for position in range(starts[g], starts[g + 1]):
            for r in range(order_count):
                out[order[position], r] += offsets[r]
