"""The exact sparse fit: an interior point method, then crossover until the certificate holds."""

import numpy as np

from qrci._solver.dense.interior_point import compute_median_magnitude, round_dual_to_bounds
from qrci._solver.problem import Problem
from qrci._solver.solution import Solution, make_certification_error
from qrci._solver.sparse.columns import Columns
from qrci._solver.sparse.crossover import Crossover
from qrci._solver.sparse.designs import BlockDesign
from qrci._solver.sparse.interior_point import run_interior_point
from qrci._solver.sparse.normal_equations import NormalEquations
from qrci._solver.tie_break import SparseTieBreak, build_sparse_tie_break
from qrci._typing import Array

# The working set can triple in each round, so this is far more than any row count needs.
_MAX_ROUNDS = 40
# The interior point method restarts, at a finer scale, if the violating rows exceed this multiple
# of the working set. That happens when the initial residuals are much larger than the final ones.
_MAX_VIOLATION_RATIO, _MAX_ATTEMPTS = 10, 4
# Two certified fits are equal if their fitted values differ by less than this relative tolerance.
_UNIQUENESS_TOLERANCE = 1e-10


def solve_sparse(
    problem: Problem,
    tau: float,
    tie_break: SparseTieBreak | None = None,
    loss_weights: Array | None = None,
) -> Solution:
    """Minimise the check loss with absorbed factors or a sparse matrix, and certify the result.

    If ``loss_weights`` replaces the problem's, only the coefficients and effects are meaningful.
    """
    design = problem.design
    assert isinstance(design, BlockDesign)
    columns, u = design.columns, design.columns.u
    if loss_weights is not None:
        u = columns.sort_rows(loss_weights) / columns.median_weight
    vertex = _find_vertex(columns, problem.y, u, tau, tie_break or _build_tie_break(columns))
    coef, effects = design.split_parameters(vertex.alpha, vertex.coef)
    basis = columns.order[np.append(vertex.anchors, vertex.basis)]
    zero_indices = np.flatnonzero(vertex.residuals == 0)
    zero_indices = zero_indices[np.argsort(columns.order[zero_indices])]
    zero_rows, dual = columns.order[zero_indices], vertex.dual[zero_indices]
    return Solution(problem, tau, coef, basis, zero_rows, dual, effects)


def is_unique_sparse(solution: Solution) -> bool:
    """Return whether reversing the tie-break leaves the coefficients, but not effects, equal."""
    problem, tau, design = solution.problem, solution.tau, solution.problem.design
    assert isinstance(design, BlockDesign)
    tau_shift, slope = _build_tie_break(design.columns)
    if design.has_effects:
        tau_shift, slope[: design.columns.sizes[1]] = 0.0, 0
    lowest, highest = (
        solve_sparse(problem, tau, SparseTieBreak(sign * tau_shift, sign * slope))
        for sign in (1, -1)
    )
    differences = np.abs(problem.X @ (lowest.coef - highest.coef))
    residual_scale = compute_median_magnitude(solution.compute_residuals())
    magnitudes = abs(problem.X) @ np.abs(solution.coef) + residual_scale
    return bool((differences <= _UNIQUENESS_TOLERANCE * magnitudes).all())


def _build_tie_break(columns: Columns) -> SparseTieBreak:
    u, p = columns.u, columns.sizes[2]
    return build_sparse_tie_break(np.append(abs(columns.St) @ u, np.full(p, u.sum())), len(u))


def _find_vertex(
    columns: Columns, y: Array, u: Array, tau: float, tie_break: SparseTieBreak
) -> Crossover:
    """Return the crossover at a certified vertex for the sorted weights u, or raise SolverError."""
    L, s, p = columns.sizes
    max_undecided = 2 * (s + p) + 30
    r = columns.sort_rows(y)
    theta = NormalEquations(columns, u).solve_system(columns.compute_scores(u * r))
    r -= columns.compute_fitted(theta)
    coef = columns.to_coefficients(theta[L:])
    del theta
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        iterate = run_interior_point(columns, r, u, tau, max_undecided)
        dual = round_dual_to_bounds(iterate.dual, tau, iterate.is_degenerate)
        coef = coef + columns.to_coefficients(iterate.step[L:])
        crossover = Crossover(columns, y, u, tau, coef, dual)
        priorities, working_size = iterate.leverage, max_undecided
        if iterate.is_degenerate:
            # Sample the tied rows at random, enough of them to span every direction.
            priorities /= np.random.default_rng(0).random(len(y)) + 1e-300
            working_size = int((s + p) * (np.log(s + p + 1) + 4)) + 30
        del iterate
        can_restart = attempt < _MAX_ATTEMPTS
        if _run_crossover(crossover, priorities, working_size, tie_break, can_restart=can_restart):
            return crossover
        r, coef = crossover.residuals, crossover.coef
    raise make_certification_error(tau, crossover.highs_failure)


def _run_crossover(
    crossover: Crossover,
    priorities: Array,
    working_size: int,
    tie_break: SparseTieBreak,
    *,
    can_restart: bool,
) -> bool:
    """Pivot, certify, rescale and expand, as for a dense design. Return True on success."""
    n = len(priorities)
    no_tie_break = SparseTieBreak(0.0, np.zeros(len(tie_break.slope)))
    is_selected = np.zeros(n, dtype=bool)
    for _ in range(_MAX_ROUNDS):
        crossover.select_anchors(tie_break)
        priorities[crossover.anchors] = -1
        working_size = min(working_size, n)
        is_selected[np.argpartition(priorities, n - working_size)[n - working_size :]] = True
        is_working = is_selected.copy()
        is_working[crossover.anchors] = False
        working_set = np.flatnonzero(is_working)
        is_selected[crossover.get_anchors(working_set)] = True
        if len(crossover.coef) and not crossover.solve_working_set(working_set, tie_break):
            if working_size == n:
                if tie_break is no_tie_break:
                    return False
                tie_break = no_tie_break
            working_size *= 3
            continue
        crossover.refine_vertex()
        violating_rows = crossover.certify_vertex()
        if crossover.is_dual_feasible and not len(violating_rows):
            if len(crossover.basis) == len(crossover.coef) or not tie_break.slope.all():
                return True
            # The optimum is not a vertex: in some direction the tie-break is below HiGHS's
            # tolerance.
            tie_break = tie_break._replace(slope=10 * tie_break.slope)
            continue
        if can_restart and len(violating_rows) > _MAX_VIOLATION_RATIO * working_size:
            return False
        violations = np.abs(crossover.residuals[violating_rows])
        crossover.cost_scale = violations[is_selected[violating_rows]].max(initial=0)
        tie_break = tie_break if crossover.is_dual_feasible else no_tie_break
        is_selected[violating_rows[np.argsort(violations)[: 3 * working_size]]] = True
        working_size *= 2
    return False
