"""The exact fit: pivot on a working set of rows until the certificate holds on all rows."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from qrci._parallel import limit_blas_threads, map_row_blocks
from qrci._solver import highs
from qrci._solver.dense.interior_point import compute_median_magnitude, round_dual_to_bounds
from qrci._solver.dense.vertex import Vertex
from qrci._solver.dense.working_set import find_start, select_independent_columns
from qrci._solver.problem import Problem, psi
from qrci._solver.solution import Solution, make_certification_error
from qrci._typing import Array
from qrci.errors import SolverError
lazy from qrci._solver.sparse.solve import is_unique_sparse, solve_sparse

# The working set can triple in each round, so this is far more than any row count needs.
_MAX_ROUNDS = 40
# If HiGHS fails when a row is more than this multiple of a basic row, the basis is replaced by
# rows of larger norm.
_MAX_BASIS_COORDINATE = 1e6


class UnboundedError(SolverError):
    """The loss plus a linear term has no minimum."""


def solve_problem(
    problem: Problem,
    tau: float,
    guess: Array | None = None,
    linear: Array | None = None,
    *,
    highest: bool = False,
) -> Solution:
    """Minimise the check loss, plus ``linear @ coef`` if given, and certify the result.

    Among optimal vertices, return the one with the lowest mean fitted value, or the ``highest``.
    ``guess`` is an initial estimate of the coefficients, and affects only the speed.
    """
    if not problem.design.is_dense:
        assert linear is None
        assert not highest
        return solve_sparse(problem, tau)
    with limit_blas_threads(*problem.X.shape):
        return _solve_dense(problem, tau, guess, linear, highest)


def _solve_dense(
    problem: Problem, tau: float, guess: Array | None, linear: Array | None, highest: bool
) -> Solution:
    n = len(problem.y)
    search = _VertexSearch(problem, tau, guess, linear, highest)
    for _ in range(_MAX_ROUNDS):
        working_set = np.concatenate([search.vertex.basis, search.nonbasic_rows])
        violating_rows = np.empty(0, dtype=np.intp)
        if search.solve_working_set(working_set):
            vertex = search.vertex
            is_exact = vertex.refine_coef()
            zero_rows, violating_rows, violations = search.certify_vertex()
            if search.is_dual_feasible and is_exact and not len(violating_rows):
                coef, basis, dual = vertex.coef, vertex.basis, search.dual[zero_rows]
                return Solution(problem, tau, coef, basis, zero_rows, dual, (), linear)
            search.rescale_costs(violations[np.isin(violating_rows, working_set)])
        elif len(working_set) == n and not search.relax_problem() and linear is not None:
            raise UnboundedError(f"The loss plus the linear term has no minimum at tau={tau:g}.")
        search.expand_working_set(working_set, violating_rows)
    raise make_certification_error(tau, search.highs_failure)


class _VertexSearch:
    """The state of one fit: a vertex, the working set's ``nonbasic_rows``, and all dual values."""

    def __init__(
        self, problem: Problem, tau: float, guess: Array | None, linear: Array | None, highest: bool
    ) -> None:
        self.problem, self.tau = problem, tau
        self.linear = np.zeros(problem.X.shape[1]) if linear is None else linear @ problem.design.T
        self.tie_break = -problem.design.tie_break if highest else problem.design.tie_break
        start = find_start(problem, tau, self.linear, guess)
        self.nonbasic_rows, self.dual = start.nonbasic_rows, start.dual
        self.initial_coef, self.fixed_score = start.coef, start.fixed_score
        self.vertex = Vertex(problem, start.basis, problem.design.get_conditioned_rows(start.basis))
        self.cost_scale = 0.0
        self.is_dual_feasible = False
        self.highs_failure: str | None = None

    def solve_working_set(self, working_set: Array) -> bool:
        """Solve ``working_set`` with HiGHS, the other dual values fixed. Return True on success."""
        vertex, tau, p = self.vertex, self.tau, len(self.vertex.basis)
        Zt = self.problem.design.get_conditioned_rows(working_set)
        A = Zt[:, p:].T @ vertex.inverse
        # The rounding error in the basic rows' residuals propagates to the other rows.
        residuals = vertex.compute_precise_residuals(working_set)
        cost = residuals[p:] - A @ residuals[:p]
        cost = highs.scale_costs(cost, self.cost_scale or compute_median_magnitude(cost))
        offset = (self.tie_break + self.linear - self.fixed_score) @ vertex.inverse
        optimum = highs.pivot_from_basis(A, cost, offset, tau)
        self.highs_failure = highs.describe_failure() if optimum is None else None
        if optimum is None:
            if np.abs(A).max(initial=0) > _MAX_BASIS_COORDINATE:
                basic = select_independent_columns(Zt.copy())[0]
                self.vertex = Vertex(self.problem, working_set[basic], Zt[:, basic])
            return False
        basic, dual = optimum
        if basic.max() >= p:
            self.vertex = Vertex(self.problem, working_set[basic], Zt[:, basic])
        # Only HiGHS's choice of bounds is kept.
        self.dual[working_set] = round_dual_to_bounds(dual, tau)
        return True

    def certify_vertex(self) -> tuple[Array, Array, Array]:
        """Check complementary slackness on all rows, and compute the basic dual values.

        Returns the zero-residual rows, the other rows whose dual value is not their psi, and the
        weighted absolute residuals of the latter. The tie-break is excluded.
        """
        problem, design, vertex, tau = self.problem, self.problem.design, self.vertex, self.tau
        error_bound = vertex.bound_rounding_error()
        norm_bounds = design.row_norm_bounds
        self.dual[vertex.basis] = 0

        def find_candidates(rows: slice) -> tuple[Array, Array, Array]:
            r = problem.compute_residuals(vertex.coef, rows=rows)
            is_candidate = self.dual[rows] != psi(r, tau)
            is_candidate |= np.abs(r) <= error_bound * norm_bounds[rows]
            [indices] = is_candidate.nonzero()
            block_score = design.sum_weighted_rows(rows, self.dual[rows])
            return rows.start + indices, r[indices], block_score[None]

        blocks = map_row_blocks(find_candidates, *design.shape)
        candidates, residuals, scores = map(np.concatenate, zip(*blocks, strict=True))
        basic_dual = (self.linear - scores.sum(axis=0) @ design.T) @ vertex.inverse
        self.dual[vertex.basis] = clipped = basic_dual.clip(tau - 1, tau)
        self.is_dual_feasible = np.abs(clipped - basic_dual).max() <= highs.DUAL_TOLERANCE
        # A dual value of 0 never equals psi, so every basic row is a candidate.
        is_nonbasic = np.ones(len(candidates), dtype=bool)
        is_nonbasic[candidates.searchsorted(vertex.basis)] = False
        nonbasic, residuals = candidates[is_nonbasic], residuals[is_nonbasic]
        is_zero = vertex.is_zero_residual(nonbasic, residuals, error_bound)
        is_violating = ~is_zero & (self.dual[nonbasic] != psi(residuals, tau))
        violations = np.abs(residuals * design.loss_weights[nonbasic])
        zero_rows = np.sort(np.append(vertex.basis, nonbasic[is_zero]))
        return zero_rows, nonbasic[is_violating], violations[is_violating]

    def rescale_costs(self, violations: Array) -> None:
        """Scale the costs by the ``violations`` that fell within HiGHS's absolute tolerances."""
        self.cost_scale = violations.max(initial=0)
        if not self.is_dual_feasible:
            self.drop_tie_break()

    def relax_problem(self) -> bool:
        """After HiGHS fails on all rows, drop the tie-break, or else rescale the costs.

        Returns False if neither is possible. Duplicates of basic rows have costs at the level of
        rounding error, relative to which the other costs are huge.
        """
        if self.tie_break.any():
            self.drop_tie_break()
            return True
        if self.cost_scale:
            return False
        residuals = self.vertex.compute_precise_residuals(self.nonbasic_rows)
        self.cost_scale = np.abs(residuals).max(initial=0)
        return bool(self.cost_scale)

    def drop_tie_break(self) -> None:
        """Remove the tie-break, which exceeded a true difference in the loss."""
        self.tie_break = np.zeros(len(self.tie_break))

    def expand_working_set(self, working_set: Array, violating_rows: Array) -> None:
        """Add up to ``len(working_set)`` violating rows, and twice as many of the nearest rows."""
        distances = self._distances
        is_selected = np.zeros(len(distances), dtype=bool)
        nearest_violating = np.argsort(distances[violating_rows])[: len(working_set)]
        is_selected[violating_rows[nearest_violating]] = True
        distances[working_set] = -1
        size = min(3 * len(working_set), len(distances))
        is_selected[np.argpartition(distances, size - 1)[:size]] = True
        is_selected[self.vertex.basis] = False
        self.nonbasic_rows = np.flatnonzero(is_selected)
        self.dual[self.nonbasic_rows] = self.dual[self.vertex.basis] = 0
        self.fixed_score = self.problem.design.compute_score(self.dual)

    @cached_property
    def _distances(self) -> Array:
        """Each row's distance from the initial hyperplane; -1 once it enters the working set."""
        residuals = self.problem.compute_residuals(self.initial_coef)
        return np.asarray(np.abs(residuals) / self.problem.design.row_norms)


def solve_path(problem: Problem, taus: Iterable[float]) -> tuple[Solution, ...]:
    """Solve at each tau, from the median outward, warm-starting each fit from its neighbours."""
    taus = list(taus)
    solutions: dict[float, Solution] = {}
    for tau in sorted(taus, key=lambda t: abs(t - 0.5)):
        neighbors = [t for t in list(solutions)[-6:] if abs(t - tau) <= min(tau, 1 - tau)]
        neighbors.sort(key=lambda t: abs(t - tau))
        guess = solutions[neighbors[0]].coef if neighbors else None
        if len(neighbors) > 1:
            first, second = neighbors[:2]
            if abs(weight := (tau - first) / (second - first)) < 1.5:
                guess = (1 - weight) * solutions[first].coef + weight * solutions[second].coef
        solutions[tau] = solve_problem(problem, tau, guess)
    return tuple(solutions[tau] for tau in taus)


def is_unique(solution: Solution) -> bool:
    """Return whether no other coefficients attain the same objective."""
    if solution.augmented is not None:
        return is_unique(solution.augmented)
    if not solution.problem.design.is_dense:
        return is_unique_sparse(solution)
    problem, tau, dual = solution.problem, solution.tau, solution.basic_dual
    if np.minimum(tau - dual, dual - (tau - 1)).min() > highs.DUAL_TOLERANCE:
        return True
    if len(solution.zero_residual_rows) == len(solution.basis):
        return False
    highest = solve_problem(problem, tau, solution.coef, solution.linear, highest=True)
    return bool(np.isin(highest.basis, solution.zero_residual_rows).all())
