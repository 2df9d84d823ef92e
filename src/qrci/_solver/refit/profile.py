"""The profile loss of one coefficient: where it has a given slope, and its nearest breakpoints.

P(t) is the minimum loss when the whitened step along a direction is t. It is convex and piecewise
linear. Minimising ``P(t) - kappa t`` is one refit with a linear term, and the minimiser is a
breakpoint of P.
"""

import numpy as np

from qrci._solver.refit.refitters import Refitter
from qrci._solver.status import SOLVED
from qrci._typing import Array

# A change of slope that crosses one breakpoint, where the score's standard deviation is about 0.5.
SLOPE_RESOLUTION = 1e-7


def solve_at_slopes(refitter: Refitter, directions: Array, slopes: Array) -> tuple[Array, Array]:
    """Minimise the loss minus each slope times the step along the matching direction.

    Return each minimiser's step along its direction, and the range of slopes with the same basis.
    """
    design, tau = refitter.rows, refitter.tau
    refits = refitter.solve_refits(linear=-slopes[:, None] * directions, break_ties=False)
    is_solved = refits.status == SOLVED
    steps = np.full(len(slopes), np.inf)
    ranges = np.column_stack([slopes, slopes])
    steps[is_solved] = (refits.step * directions).sum(axis=1)[is_solved].clip(0)

    # A basis stays optimal until one of its dual values, each linear in the slope, reaches a bound.
    basis, dual = refits.basis[is_solved], refits.dual[is_solved]
    matrices = design.Zt[:, basis].swapaxes(0, 1)
    rates = -np.linalg.solve(matrices, directions[is_solved, :, None])[..., 0]
    is_constant = np.abs(rates) < 1e-11
    rates = np.where(is_constant, 1, rates) / design.weighted_norms[basis]
    limits = (np.multiply.outer([tau - 1, tau], design.counts[basis]) - dual) / rates
    lower = np.where(is_constant, -np.inf, limits.min(axis=0)).max(axis=1)
    upper = np.where(is_constant, np.inf, limits.max(axis=0)).min(axis=1)
    ranges[is_solved] += np.column_stack([lower.clip(None, 0), upper.clip(0)])
    return steps, ranges


def find_breakpoint_slopes(
    refitter: Refitter, directions: Array, breakpoints: Array, slope_ranges: Array
) -> tuple[Array, Array, Array]:
    """Return the profile's slopes before and after the ``breakpoints``, and the previous ones.

    Without ties, the slopes are the range of one basis, and one refit beyond each confirms that.
    With ties, many bases share a breakpoint, so an exponential search precedes a bisection.
    """
    m = len(breakpoints)
    signs = np.repeat([-1, 1], m)
    directions = np.vstack([directions] * 2)
    breakpoints = np.tile(breakpoints, 2)
    inside = slope_ranges.T.flatten()
    outside = np.repeat([-np.inf, np.inf], m)
    adjacent = np.zeros(2 * m)
    increment = SLOPE_RESOLUTION
    while True:
        is_open = (signs * (outside - inside) > 2 * SLOPE_RESOLUTION) & (inside > SLOPE_RESOLUTION)
        if not len(i := np.flatnonzero(is_open)):
            break
        extrapolated = np.maximum(inside[i] + signs[i] * increment, SLOPE_RESOLUTION / 2)
        slopes = np.where(np.isinf(outside[i]), extrapolated, (inside[i] + outside[i]) / 2)
        steps, ranges = solve_at_slopes(refitter, directions[i], slopes)
        is_same = np.abs(steps - breakpoints[i]) <= 1e-9 * breakpoints[i]
        outer, inner = np.where(signs[i] > 0, ranges.T[::-1], ranges.T)
        inside[i[is_same]] = outer[is_same]
        outside[i[~is_same]], adjacent[i[~is_same]] = inner[~is_same], steps[~is_same]
        increment = max(4 * increment, 0.02)
    is_at_estimate = inside[:m] <= SLOPE_RESOLUTION
    return inside[:m].clip(0), inside[m:], np.where(is_at_estimate, 0, adjacent[:m])
