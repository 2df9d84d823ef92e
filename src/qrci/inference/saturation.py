"""Extreme taus that are indistinguishable, because they all have the same fit.

A level's absorbed effect is a weighted tau-quantile of its residuals. If the largest residual has
at least ``1 - tau`` of the level's weight, the effect equals it, and the level's loss is

    (1 - tau) * sum(w * (max(r) - r))

The level is then *saturated*: tau only scales its loss. If all the levels of a factor are, the
slopes do not depend on tau. With T equally weighted rows in a level, that is for every
``tau >= 1 - 1 / T``, and likewise for every ``tau <= 1 / T``. By the same argument, a fit of any
model that has no observation above it is also optimal at every higher tau.
"""

from typing import NamedTuple

import numpy as np

from qrci._estimators.fit import Fit
from qrci._solver import Problem, Solution
from qrci._typing import Array

# Only unsaturated levels respond to tau, so a difference between taus shrinks with their share of
# the weight. Below a twentieth, a test has almost no power; in a balanced panel it has none.
_MIN_SATURATED_SHARE = 0.95
# 1 - 0.9 must count as a tenth of a level's weight.
_TAU_TOLERANCE = 1e-9


class SaturatedTaus(NamedTuple):
    """The ``indices`` of taus with the same fit, least extreme first, and a ``message``."""

    indices: Array
    message: str


def find_saturated_taus(fit: Fit) -> list[SaturatedTaus]:
    """Return the sets of two or more indistinguishable taus: at most one in each tail."""
    if not fit.is_linear_program:
        return []
    taus = fit.taus
    limit = compute_saturation_limit(fit.problem) + _TAU_TOLERANCE
    tails = np.minimum(taus, 1 - taus)
    order = np.argsort(-tails, kind="stable")
    # Levels of two rows are saturated from both sides, at every tau.
    sides = [order] if limit >= 0.5 else [order[taus[order] < 0.5], order[taus[order] > 0.5]]
    saturated_sets = []
    for side in sides:
        if len(indices := side[tails[side] <= limit]) > 1:
            cause = (
                "The absorbed levels have too few rows to distinguish tau = {}: a level's effect "
                "is its extreme residual at all of them"
            )
        elif len(indices := side[len(side) - _count_envelopes(fit, side) :]) > 1:
            cause = (
                "There are too few rows to distinguish tau = {}: none lies beyond any of the fits"
            )
        else:
            continue
        tau_text = ", ".join(f"{tau:g}" for tau in np.sort(taus[indices]))
        message = f"{cause.format(tau_text)}, so they repeat the slopes at {taus[indices[0]]:g}."
        saturated_sets.append(SaturatedTaus(indices, message))
    return saturated_sets


def compute_saturation_limit(problem: Problem) -> float:
    """Return the largest ``min(tau, 1 - tau)`` at which nearly all of some factor is saturated.

    Any row of a level may be its extreme one. A level of one row does not affect the slopes.
    """
    weights, limit = problem.design.loss_weights, 0.0
    for levels in problem.levels:
        totals, row_counts = np.bincount(levels, weights)[levels], np.bincount(levels)[levels]
        if (is_used := row_counts > 1).any():
            share = np.quantile(
                (weights / totals)[is_used],
                1 - _MIN_SATURATED_SHARE,
                weights=(totals / row_counts)[is_used],
                method="inverted_cdf",
            )
            limit = max(limit, float(share))
    return limit


def _count_envelopes(fit: Fit, indices: Array) -> int:
    """Count the fits, from the last of ``indices`` back, that have no observation beyond them."""
    solutions = (fit.solutions[index] for index in indices[::-1])
    return next((i for i, s in enumerate(solutions) if not _is_envelope(s)), len(indices))


def _is_envelope(solution: Solution) -> bool:
    return not (solution.compute_residuals() * (solution.tau - 0.5) > 0).any()
