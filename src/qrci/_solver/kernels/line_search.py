"""The exact line search on the check loss: a weighted quantile of ratios."""

import numpy as np

from qrci._solver.kernels.jit import as_index, compile_inline
from qrci._typing import Array


@compile_inline
def select_weighted_quantile(
    keys: Array, weights: Array, order: Array, count: int, target: float
) -> int:
    """Partition ``order[:count]`` by key where the cumulative weight reaches ``target``.

    Return that index, or ``count`` if the total weight is less. Equal keys are ordered by index.
    """
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        last = high - 1
        pivot = order[middle]
        order[middle] = order[last]
        key, split, lower_weight = keys[pivot], low, 0.0
        for position in range(low, last):
            i = order[np.uint64(position)]
            is_smaller = (keys[i] < key) | ((keys[i] == key) & (i < pivot))
            order[np.uint64(position)] = order[np.uint64(split)]
            order[np.uint64(split)] = i
            split += is_smaller
            lower_weight += weights[i] * is_smaller
        order[last] = order[split]
        order[split] = pivot
        if lower_weight >= target and split > low:
            high = split
        elif lower_weight + weights[pivot] >= target:
            return split
        else:
            target -= lower_weight + weights[pivot]
            low = split + 1
    return low


@compile_inline
def search_line(
    residuals: Array,
    signs: Array,
    rates: Array,
    weights: Array,
    m: int,
    descent_rate: float,
    step_limit: float,
    work: Array,
    order: Array,
) -> tuple[int, int]:
    """Find the row at which the loss stops decreasing as ``residuals`` decrease by ``t * rates``.

    ``signs`` holds the residuals' signs, with 0 for rows to ignore. The loss first decreases at
    ``descent_rate``, and each residual that changes sign reduces that by its weight times its rate.
    Rows with a breakpoint t under ``step_limit`` are searched first.

    Return ``(stop, count)``: the residuals ``order[:stop]`` change sign and ``order[stop]`` becomes
    0, at ``t = work[0, order[stop]]``. If ``stop == count``, the loss is unbounded.
    """
    breakpoints, slope_changes = work[0], work[1]
    for i in range(m):
        rate = signs[i] * rates[i]
        breakpoints[i] = signs[i] * residuals[i] / rate if rate > 1e-11 else np.inf
        slope_changes[i] = rate * weights[i]
    while True:
        count = as_index(0)
        for i in range(m):
            order[np.uint64(count)] = i
            count += breakpoints[i] < step_limit
        stop = select_weighted_quantile(breakpoints, slope_changes, order, count, descent_rate)
        if stop < count or step_limit == np.inf:
            return stop, count
        total = 0.0
        for position in range(count):
            total += slope_changes[order[position]]
        step_limit = (
            step_limit * (0.5 + 2 * descent_rate / total)
            if total > 0.02 * descent_rate and step_limit > 0
            else np.inf
        )
