"""The joint optimum over several taus, with the fitted quantiles nondecreasing at given rows.

This is the estimator of Bondell, Reich and Wang (2010), with the order required at rows, and not
over a box. Each tau is a `ReducedProblem`, and they stack into one median regression. A cutting
plane method keeps that program small: a row's constraint is added only once it is violated, only
adjacent taus that share such a cut are stacked, and a residual outside the working set keeps its
sign until a solution changes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from qrci._parallel import ProgressLogger
from qrci._solver.constraints import Constraints, solve_constrained, solve_exact_penalty
from qrci._solver.problem import Problem, compute_fitted_values, get_unit_codes
from qrci._solver.reduced_problem import ReducedProblem
from qrci._solver.solution import Solution
from qrci._solver.solve import solve_problem
from qrci._typing import Array
from qrci._validation import MAX_CELLS, check_size
lazy from qrci._solver.sparse.designs import AbsorbedDesign

# Two fits cross in a row if they decrease by more than this fraction of the size of their terms.
CROSSING_TOLERANCE = 1e-13
# Tuned by timing: in a round, each pair of adjacent taus gains this many cuts per column.
_CUTS_PER_COLUMN = 1.0
_MAX_COLUMNS = 2000
_SIZE_ADVICE = "Fit fewer taus, or sort the predictions with rearrange=True."


def solve_noncrossing(
    starts: Sequence[Solution], rows: Array, constraints: Constraints
) -> tuple[Solution, ...]:
    """Return the joint optimum, given each tau's optimum under the shared ``constraints``."""
    order = np.argsort([start.tau for start in starts])
    fits = [ReducedProblem(starts[k]) for k in order]
    row_norms = np.linalg.norm(fits[0].design.whiten(rows), axis=1)
    enforce_order(fits, rows, row_norms, partial(_solve_block, shared=constraints))
    return tuple(fits[k].solution for k in np.argsort(order))


def enforce_order(
    fits: list[Any],
    rows: Array,
    row_norms: Array,
    solve_block: Callable[[list[Any], list[Array]], list[bool]],
) -> None:
    """Add cuts until the ``fits``, which have a ``solution`` and a ``column_count``, are ordered.

    ``solve_block`` updates adjacent fits, given the rows at which each pair must be ordered, and
    returns which of them are not yet optimal.
    """
    cut_mask = np.zeros((len(fits) - 1, rows.shape[0]), dtype=bool)
    progress = ProgressLogger("fit")
    magnitudes = abs(rows)
    is_stale = np.zeros(len(fits), dtype=bool)
    while True:
        progress.log_progress(f"{cut_mask.sum():,} noncrossing constraints")
        for k, (low, high) in enumerate(pairwise(fit.solution.coef for fit in fits)):
            decreases = rows @ (low - high)
            candidates = np.flatnonzero((decreases > 0) & ~cut_mask[k])
            max_coef = np.maximum(np.abs(low), np.abs(high))
            tolerances = CROSSING_TOLERANCE / 2 * (magnitudes[candidates] @ max_coef)
            if len(violated := candidates[decreases[candidates] > tolerances]):
                violations = decreases[violated] / row_norms[violated]
                cut_mask[k, _select_cuts(violated, violations, fits[k].column_count)] = True
                is_stale[k] = True
        if not is_stale.any():
            return
        boundaries = [0, *(np.flatnonzero(~cut_mask.any(axis=1)) + 1).tolist(), len(fits)]
        for first, stop in pairwise(boundaries):
            if is_stale[first:stop].any():
                cuts = [rows[mask] for mask in cut_mask[first : stop - 1]]
                is_stale[first:stop] = solve_block(fits[first:stop], cuts)


def solve_noncrossing_with_effects(
    starts: Sequence[Solution], constraints: Constraints
) -> tuple[Solution, ...]:
    """Return the joint optimum with absorbed effects, nondecreasing at every fitted row.

    Unless ``starts`` are already ordered, the effects become dense indicator columns.
    """
    problem = starts[0].problem
    if is_ordered(problem, sorted(starts, key=lambda start: start.tau)):
        return tuple(starts)
    indicators, split_parameters = expand_effects(problem)
    expanded = replace(problem, X=np.hstack([indicators, problem.X]), levels=())
    padded = constraints.prepend_columns(indicators.shape[1])
    dense_starts = [
        solve_constrained(solve_problem(expanded, start.tau), padded)[0] for start in starts
    ]
    solutions = []
    for dense in solve_noncrossing(dense_starts, expanded.X, padded):
        coef, effects = split_parameters(dense.coef)
        solutions.append(
            replace(dense, problem=problem, coef=coef, effects=effects, augmented=dense)
        )
    return tuple(solutions)


def is_ordered(problem: Problem, fits: Sequence[Any]) -> bool:
    """Return whether the fitted values from the ``coef`` and ``effects`` are nondecreasing."""
    fitted = [compute_fitted_values(problem.X, problem.levels, f.coef, f.effects) for f in fits]
    return bool(np.diff(fitted, axis=0).min() >= 0)


def expand_effects(
    problem: Problem,
) -> tuple[Array, Callable[[Array], tuple[Array, tuple[Array, ...]]]]:
    """Return independent indicators of the absorbed levels, and the inverse parameter map.

    It splits the coefficients of the indicators and X into those of X, and the effects.
    """
    design, (n, p) = problem.design, problem.X.shape
    assert isinstance(design, AbsorbedDesign)
    columns = design.columns
    L, s, _ = columns.sizes
    check_size(2 * (L + s + p), _MAX_COLUMNS, "coefficients and effects in two taus", _SIZE_ADVICE)
    check_size(n * (L + s + p), MAX_CELLS // 4, "cells in the expanded design", _SIZE_ADVICE)
    other_factors = columns.restore_row_order(columns.S.toarray().T).T
    indicators = np.hstack([np.eye(L)[get_unit_codes(problem)], other_factors])
    return indicators, lambda coef: design.split_parameters(coef[:L], coef[L:])


def check_block_size(row_count: int, column_count: int) -> None:
    """Raise if the stacked program of adjacent taus exceeds the size limits."""
    check_size(
        column_count, _MAX_COLUMNS, "coefficients in one block of crossing taus", _SIZE_ADVICE
    )
    check_size(row_count * column_count, MAX_CELLS // 4, "cells in the joint program", _SIZE_ADVICE)


def _select_cuts(violated: Array, violations: Array, p: int) -> Array:
    """Return rows at evenly spaced ranks of violation, since the largest are nearly parallel."""
    count = min(int(_CUTS_PER_COLUMN * p) + 4, len(violated))
    return np.asarray(violated[np.argsort(-violations)[np.arange(count) * len(violated) // count]])


def _solve_block(block: list[ReducedProblem], cuts: list[Array], shared: Constraints) -> list[bool]:
    """Solve adjacent taus jointly, with the rows ``cuts[k]`` ordered between taus k and k + 1."""
    problem, design, K = block[0].start.problem, block[0].design, len(block)
    p = problem.X.shape[1]
    offsets = np.cumsum([0, *(fit.working_mask.sum() for fit in block)])
    check_block_size(int(offsets[-1]), K * p)
    stacked = Problem(
        block_diag(*(design.X[fit.working_mask] for fit in block)),
        np.concatenate([problem.y[fit.working_mask] for fit in block]),
        np.concatenate([design.loss_weights[fit.working_mask] for fit in block]),
    )
    differences = np.diff(np.eye(K), axis=0)
    A = np.vstack([np.kron(row, cut) for row, cut in zip(differences, cuts, strict=True)])
    constraints = shared.stack_taus(A, np.kron(np.eye(K), shared.rows), K)
    start = np.concatenate([fit.solution.coef for fit in block])
    linear = np.concatenate([fit.compute_linear_term() for fit in block])
    joint = solve_exact_penalty(stacked, 0.5, constraints, start, linear)[0]
    zero_rows = joint.zero_residual_rows
    for k, fit in enumerate(block):
        in_fit = (offsets[k] <= zero_rows) & (zero_rows < offsets[k + 1])
        coef, dual = joint.coef[k * p : (k + 1) * p], joint.zero_residual_dual[in_fit]
        fit.set_solution(coef, zero_rows[in_fit] - offsets[k], dual, joint)
    return [fit.add_violated_rows() for fit in block]
