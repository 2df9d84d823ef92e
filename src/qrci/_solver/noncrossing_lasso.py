"""The joint optimum of the lassos at several taus, with the fitted quantiles in order.

The cutting plane method of `qrci._solver.noncrossing` is combined with column generation. Each tau
has a working set of rows and one of columns. A column enters when its score, which includes the
multipliers of the cuts and the constraints, exceeds its penalty. The cuts and the constraints are
exact penalties, so the program is feasible on any working set.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from qrci._solver.augmentation import AugmentationRows, compute_augmentation_dual, solve_augmented
from qrci._solver.constraints import (
    BOUND_GROWTH,
    MAX_BOUND_GROWTHS,
    Constraints,
    estimate_multiplier_bounds,
)
from qrci._solver.design import SingularDesignError
from qrci._solver.highs import DUAL_TOLERANCE
from qrci._solver.lasso import LassoSolution, add_violated_columns
from qrci._solver.noncrossing import check_block_size, enforce_order, expand_effects, is_ordered
from qrci._solver.problem import Problem, psi
from qrci._solver.solve import UnboundedError
from qrci._typing import Array
from qrci.errors import CollinearityError, SolverError


class _ReducedLasso:
    """One tau's lasso on working sets of rows and columns. The other residuals keep their signs."""

    def __init__(
        self, problem: Problem, tau: float, penalties: Array, start: LassoSolution
    ) -> None:
        self.problem, self.tau, self.solution = problem, tau, start
        self.lam = problem.design.total_weight * penalties
        self.column_mask = (start.coef != 0) | (penalties == 0)
        self.row_mask = start.residuals == 0
        self.growth_count = 0
        self._fixed_dual = psi(start.residuals, tau)
        self._row_order = np.argsort(np.abs(start.residuals))
        n, p = len(problem.y), self.column_count
        # The count is doubled before its first use, and is then about that of `ReducedProblem`.
        self._row_count = int(np.sqrt(n * p * tau * (1 - tau))) + p + 1
        self.add_nearest_rows()

    @property
    def column_count(self) -> int:
        return int(self.column_mask.sum())

    def add_nearest_rows(self) -> None:
        self._row_count = min(2 * self._row_count, len(self.row_mask))
        self.row_mask[self._row_order[: self._row_count]] = True

    def build_subproblem(self) -> tuple[Array, Array]:
        """Return X on the working sets, and the linear term for a median regression on it."""
        X = self.problem.design.take_columns(np.flatnonzero(self.column_mask), densify=True)
        slopes = np.where(self.row_mask, self.tau - 0.5, self._fixed_dual)
        return X[self.row_mask], -self.problem.design.apply_weights(slopes) @ X

    def set_solution(self, working_coef: Array, median_dual: Array, zero_mask: Array) -> None:
        """Store the coefficients, and the working rows' dual values and zero residuals."""
        coef, dual = np.zeros(len(self.lam)), self._fixed_dual.copy()
        coef[self.column_mask] = working_coef
        dual[self.row_mask] = median_dual + (self.tau - 0.5)
        residuals = self.problem.compute_residuals(coef)
        residuals[np.flatnonzero(self.row_mask)[zero_mask]] = 0
        self.solution = LassoSolution(coef, (), residuals, self.problem.design.apply_weights(dual))

    def expand_working_sets(self, constraint_scores: Array, forbidden_signs: Array) -> bool:
        """Add the rows and columns that violate optimality. Return whether there are any."""
        is_violated = (self.solution.residuals * self._fixed_dual < 0) & ~self.row_mask
        if has_violated_rows := bool(is_violated.any()):
            self.row_mask[self._row_order[is_violated[self._row_order]][: self._row_count]] = True
            self.add_nearest_rows()
        scores = self.solution.dual @ self.problem.X + constraint_scores
        scores[np.where(scores > 0, *forbidden_signs)] = 0
        limits = self.lam * (1 + DUAL_TOLERANCE)
        return add_violated_columns(self.column_mask, scores, limits, self.lam) or has_violated_rows


def solve_noncrossing_lasso(
    problem: Problem,
    taus: Array,
    penalties: Array,
    starts: Sequence[LassoSolution],
    rows: Array | None,
    constraints: Constraints,
) -> list[LassoSolution]:
    """Return the joint optimum, given each tau's optimum under the shared ``constraints``.

    ``penalties[k]`` holds tau k's factors on ``abs(b)``, including alpha. The quantiles are ordered
    at ``rows`` or, if that is None, at the fitted rows. Absorbed effects require None.
    """
    if problem.design.has_effects:
        return _solve_with_effects(problem, taus, penalties, starts, constraints)
    order = np.argsort(taus)
    fits = [_ReducedLasso(problem, float(taus[k]), penalties[k], starts[k]) for k in order]
    rows = problem.X if rows is None else rows
    enforce_order(fits, rows, np.ones(rows.shape[0]), partial(_solve_block, shared=constraints))
    return [fits[k].solution for k in np.argsort(order)]


def _solve_with_effects(
    problem: Problem,
    taus: Array,
    penalties: Array,
    starts: Sequence[LassoSolution],
    constraints: Constraints,
) -> list[LassoSolution]:
    """Unless ``starts`` are already ordered, fit the effects as unpenalised indicator columns."""
    if is_ordered(problem, [starts[k] for k in np.argsort(taus)]):
        return list(starts)
    factors = problem.select_columns(np.arange(0))
    indicators, split_parameters = expand_effects(factors)
    m = indicators.shape[1]
    dense_starts = []
    for start in starts:
        row_effects = problem.y - start.residuals - problem.X @ start.coef
        coef = np.append(factors.design.columns.solve_least_squares(row_effects), start.coef)
        dense_starts.append(start._replace(coef=coef))
    expanded = replace(problem, X=np.hstack([indicators, problem.X]), levels=())
    penalties = np.pad(penalties, ((0, 0), (m, 0)))
    solutions = solve_noncrossing_lasso(
        expanded, taus, penalties, dense_starts, None, constraints.prepend_columns(m)
    )
    return [s._replace(coef=s.coef[m:], effects=split_parameters(s.coef[:m])[1]) for s in solutions]


def _solve_block(block: list[_ReducedLasso], cuts: list[Array], shared: Constraints) -> list[bool]:
    """Solve adjacent taus jointly on their working sets. Return which must be solved again."""
    K, problem = len(block), block[0].problem
    row_counts = [int(fit.row_mask.sum()) for fit in block]
    column_counts = [fit.column_count for fit in block]
    check_block_size(sum(row_counts), sum(column_counts))
    matrices, linear_terms = zip(*(fit.build_subproblem() for fit in block), strict=True)
    rows = np.concatenate([np.flatnonzero(fit.row_mask) for fit in block])
    stacked = Problem(block_diag(*matrices), problem.y[rows], problem.design.loss_weights[rows])
    linear = np.concatenate(linear_terms)
    lam = np.concatenate([fit.lam[fit.column_mask] for fit in block])

    all_constraints = _stack_constraints(block, cuts, shared)
    # The separate fits satisfy any constraint on zero coefficients alone, so its multiplier is 0.
    is_involved = all_constraints.rows.any(axis=1)
    A, t, is_equality = constraints = all_constraints.select_rows(is_involved)
    max_scores = stacked.design.loss_weights @ np.abs(stacked.X) + np.abs(linear) + lam
    max_scores[max_scores == 0] = max_scores.max()
    growth_count = max(fit.growth_count for fit in block)
    M = estimate_multiplier_bounds(A, max_scores) * float(BOUND_GROWTH) ** growth_count
    penalized = np.flatnonzero(lam)
    augmentation = AugmentationRows(
        np.vstack([A, np.eye(len(lam))[penalized]]),
        np.pad(t, (0, len(penalized))),
        np.append(-M * is_equality, -lam[penalized]),
        np.append(M, lam[penalized]),
    )
    start = np.concatenate([fit.solution.coef[fit.column_mask] for fit in block])
    try:
        joint, residuals = solve_augmented(stacked, 0.5, augmentation, start, linear)
    except UnboundedError, SingularDesignError:
        if len(rows) == K * len(problem.y):
            raise CollinearityError(
                "With `noncrossing`, the penalty is too small to select among collinear columns. "
                "Increase `alpha`."
            ) from None
        for fit in block:
            fit.add_nearest_rows()
        return [True] * K
    constraints.round_to_bounds(joint.coef, residuals[: len(t)])
    joint.coef[penalized[residuals[len(t) :] == 0]] = 0

    multipliers = np.zeros(len(is_involved))
    multipliers[is_involved] = compute_augmentation_dual(joint, augmentation)[: len(t)]
    row_ends = np.cumsum(row_counts)[:-1]
    coefs = np.split(joint.coef, np.cumsum(column_counts)[:-1])
    duals = np.split(joint.compute_dual(), row_ends)
    zero_masks = np.split(joint.compute_residuals() == 0, row_ends)
    scores = _sum_constraint_scores(multipliers, cuts, shared)
    forbidden_signs = shared.find_forbidden_signs()
    is_stale = []
    for k, fit in enumerate(block):
        fit.set_solution(coefs[k], duals[k], zero_masks[k])
        is_stale.append(fit.expand_working_sets(scores[k], forbidden_signs))
    if any(is_stale) or not constraints.find_violated(residuals[: len(t)]).any():
        return is_stale
    if growth_count == MAX_BOUND_GROWTHS:
        raise SolverError(
            f"No ordered fits from tau={block[0].tau:g} to {block[-1].tau:g} could be certified. "
            "Check that `constraints` can hold without the columns that `penalty_weights` excludes."
        )
    block[0].growth_count = growth_count + 1
    return [True] * K


def _stack_constraints(
    block: list[_ReducedLasso], cuts: list[Array], shared: Constraints
) -> Constraints:
    """Return the cuts, and then each tau's ``shared`` constraints, on the working columns."""
    masks = [fit.column_mask for fit in block]
    offsets = np.cumsum([0, *(fit.column_count for fit in block)])
    differences = []
    for k, cut in enumerate(cuts):
        design = Problem(cut, np.empty(0)).design
        low, high = (design.take_columns(np.flatnonzero(m), densify=True) for m in masks[k : k + 2])
        padding = (0, 0), (offsets[k], offsets[-1] - offsets[k + 2])
        differences.append(np.pad(np.hstack([-low, high]), padding))
    shared_rows = block_diag(*(shared.rows[:, mask] for mask in masks))
    return shared.stack_taus(np.vstack(differences), shared_rows, len(block))


def _sum_constraint_scores(multipliers: Array, cuts: list[Array], shared: Constraints) -> Array:
    """Return the multipliers' term in the score of every column, in a row for each tau."""
    *by_cut, by_tau = np.split(multipliers, np.cumsum([cut.shape[0] for cut in cuts]))
    scores: Array = by_tau.reshape(len(cuts) + 1, -1) @ shared.rows
    for k, cut in enumerate(cuts):
        scores[k : k + 2] += np.outer([-1, 1], by_cut[k] @ cut)
    return scores
