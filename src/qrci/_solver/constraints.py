"""Linear constraints by an exact penalty: `AugmentationRows` whose dual bounds are not attained.

The loss plus ``M max(t - a'b, 0)`` equals the loss wherever ``a'b >= t``. So a feasible minimiser
of that sum is the constrained optimum, and the minimiser is feasible once M exceeds the Lagrange
multiplier.
"""

from typing import NamedTuple

import numpy as np

from qrci._solver import highs
from qrci._solver.active_constraints import fit_active_set
from qrci._solver.augmentation import AugmentationRows, solve_augmented
from qrci._solver.design import SingularDesignError
from qrci._solver.problem import Problem
from qrci._solver.reduced_problem import ReducedProblem
from qrci._solver.solution import Solution, make_certification_error
from qrci._solver.solve import UnboundedError
from qrci._typing import Array
from qrci.errors import InputError

# The error in ``t - a'b`` from rounding the coefficients, relative to the size of its terms.
_ROUNDING_TOLERANCE = 8 * float(np.finfo(float).eps)
# A constraint that others imply also accumulates their rounding errors.
BINDING_TOLERANCE = 1e-12
# M grows by this factor while a constraint is violated, up to this many times.
BOUND_GROWTH, MAX_BOUND_GROWTHS = 30, 8
# Constraints are infeasible if they sum to 0 >= c, with c above this fraction of the targets' size.
_INFEASIBILITY_TOLERANCE = 1e-12
# From this many rows, it is faster to predict the active set first.
_MIN_ACTIVE_SET_ROWS = 3000


class Infeasible(InputError):
    """The constraints at ``indices`` are an irreducible infeasible subset."""

    def __init__(self, indices: tuple[int, ...]) -> None:
        super().__init__(indices)
        self.indices = indices

    def __str__(self) -> str:
        return f"The `constraints` at indices {list(self.indices)} are jointly infeasible."


class Constraints(NamedTuple):
    """``rows @ coef >= targets``, with equality where ``is_equality``."""

    rows: Array
    targets: Array
    is_equality: Array

    def select_rows(self, indices: Array) -> Constraints:
        """Return the constraints at the given indices or mask."""
        return Constraints(*(field[indices] for field in self))

    def prepend_columns(self, count: int) -> Constraints:
        """Return the constraints with ``count`` leading columns of zeros."""
        return self._replace(rows=np.pad(self.rows, ((0, 0), (count, 0))))

    def stack_taus(self, cuts: Array, stacked_rows: Array, tau_count: int) -> Constraints:
        """Return ``cuts @ coef >= 0``, and these constraints at each tau as ``stacked_rows``."""
        targets, is_equality = (np.pad(np.tile(a, tau_count), (len(cuts), 0)) for a in self[1:])
        return Constraints(np.vstack([cuts, stacked_rows]), targets, is_equality)

    @property
    def is_sign(self) -> Array:
        """A mask of the constraints that compare one coefficient with 0."""
        return np.asarray((np.count_nonzero(self.rows, axis=1) == 1) & (self.targets == 0))

    def find_forbidden_signs(self) -> Array:
        """Return masks, of shape (2, p), of coefficients that cannot be positive, and negative."""
        signs, _, is_equality = self.select_rows(self.is_sign)
        is_fixed = signs[is_equality].any(axis=0)
        return np.asarray(np.array([(signs < 0).any(axis=0), (signs > 0).any(axis=0)]) | is_fixed)

    def compute_residuals(self, coef: Array, tolerance: float = _ROUNDING_TOLERANCE) -> Array:
        """Return ``targets - rows @ coef``, or 0 where it is within the relative ``tolerance``."""
        residuals = self.targets - self.rows @ coef
        magnitudes = np.abs(self.targets) + np.abs(self.rows) @ np.abs(coef)
        return np.where(np.abs(residuals) > tolerance * magnitudes, residuals, 0)

    def find_binding(self, coef: Array) -> Array:
        """Return a mask of the constraints that hold with equality at the feasible ``coef``."""
        return np.asarray((self.compute_residuals(coef, BINDING_TOLERANCE) >= 0) | self.is_equality)

    def find_violated(self, residuals: Array) -> Array:
        """Return a mask of the violated constraints, given their residuals."""
        return np.asarray((residuals > 0) | (self.is_equality & (residuals < 0)))

    def round_to_bounds(self, coef: Array, residuals: Array) -> None:
        """Set each coefficient exactly to any bound on it alone whose residual is 0, in place."""
        bounds = np.flatnonzero((residuals == 0) & (np.count_nonzero(self.rows, axis=1) == 1))
        i, j = self.rows[bounds].nonzero()
        coef[j] = self.targets[bounds[i]] / self.rows[bounds[i], j] + 0


def solve_constrained(unconstrained: Solution, constraints: Constraints) -> tuple[Solution, Array]:
    """Return the optimum under the constraints, and a mask of those that bind."""
    problem, tau, coef = unconstrained.problem, unconstrained.tau, unconstrained.coef
    if not (is_violated := constraints.find_violated(constraints.compute_residuals(coef))).any():
        return unconstrained, constraints.find_binding(coef)
    optimum = _solve_from_active_set(unconstrained, constraints)
    return optimum or _solve_by_row_generation(problem, tau, constraints, is_violated, coef)


def _solve_from_active_set(
    unconstrained: Solution, constraints: Constraints
) -> tuple[Solution, Array] | None:
    """Predict a tall problem's active set, and certify it on the nearest rows; None on failure."""
    problem = unconstrained.problem
    if not problem.design.is_dense or len(problem.y) < _MIN_ACTIVE_SET_ROWS:
        return None
    A, t, is_equality = constraints
    inequalities = np.vstack([A, -A[is_equality]]), np.append(t, -t[is_equality])
    try:
        if (prediction := fit_active_set(unconstrained, *inequalities)) is None:
            return None
        start, is_active = prediction
        reduced = ReducedProblem(start)
        subproblem = problem.select_rows(np.flatnonzero(reduced.working_mask))
        linear = reduced.compute_linear_term()
        solution, is_binding = _solve_by_row_generation(
            subproblem, 0.5, constraints, is_active[: len(t)], start.coef, linear
        )
    except Infeasible, SingularDesignError, RuntimeError:
        # That includes the exceptions of the solver and of nnls. The full solve reports the cause.
        return None
    zero_rows, dual = solution.zero_residual_rows, solution.zero_residual_dual
    reduced.set_solution(solution.coef, zero_rows, dual, solution)
    return None if reduced.add_violated_rows() else (reduced.solution, is_binding)


def _solve_by_row_generation(
    problem: Problem,
    tau: float,
    constraints: Constraints,
    initial_mask: Array,
    coef: Array,
    linear: Array | None = None,
) -> tuple[Solution, Array]:
    """Solve on a working set of constraints, adding violated ones. Also return the binding mask."""
    is_working = initial_mask | constraints.is_equality | (len(initial_mask) <= 2 * len(coef))
    while True:
        working = constraints.select_rows(is_working)
        try:
            solution, working_residuals = solve_exact_penalty(problem, tau, working, coef, linear)
        except Infeasible as error:
            indices = np.flatnonzero(is_working)[list(error.indices)]
            raise Infeasible(tuple(indices.tolist())) from None
        coef = solution.coef
        residuals = constraints.compute_residuals(coef)
        residuals[is_working] = working_residuals
        if not (is_violated := constraints.find_violated(residuals)).any():
            return solution, (residuals == 0) | constraints.find_binding(coef)
        is_working |= is_violated


def solve_exact_penalty(
    problem: Problem,
    tau: float,
    constraints: Constraints,
    start: Array,
    linear: Array | None = None,
) -> tuple[Solution, Array]:
    """Minimise the loss plus ``linear @ coef`` under constraints. Also return their residuals."""
    A, t, is_equality = constraints
    max_scores = problem.design.loss_weights @ abs(problem.X)
    max_scores = max_scores + (0 if linear is None else abs(linear))
    max_scores[max_scores == 0] = max_scores.max()
    M = estimate_multiplier_bounds(A, max_scores)
    for _ in range(MAX_BOUND_GROWTHS):
        augmentation = AugmentationRows(A, t, -M * is_equality, M)
        try:
            solution, residuals = solve_augmented(problem, tau, augmentation, start, linear)
        except UnboundedError:
            M = BOUND_GROWTH * M
            continue
        if not (is_violated := constraints.find_violated(residuals)).any():
            constraints.round_to_bounds(solution.coef, residuals)
            return solution, residuals
        require_feasible(constraints, max_scores)
        M = np.where(is_violated | (residuals == 0), BOUND_GROWTH * M, M)
    raise make_certification_error(tau)


def estimate_multiplier_bounds(rows: Array, max_scores: Array) -> Array:
    """Return an initial M for each constraint, given a bound on each column's absolute score.

    A single constraint's multiplier is at most ``max_scores[j] / |a_j|`` for each j. At twice that,
    it never attains M, which would be mistaken for a tie between solutions.
    """
    return np.asarray(2 / (np.abs(rows) / max_scores).max(axis=1))


def require_feasible(constraints: Constraints, column_scales: Array) -> None:
    """Raise `Infeasible` if multiples of the constraints sum to ``0 >= 1`` (Farkas's lemma).

    At a vertex of that program, the nonzero multipliers form an irreducible infeasible subset.
    """
    if not constraints.targets.any():
        return
    # An equality is two inequalities, and a row of zeros is not part of a larger subset.
    is_zero = ~constraints.rows.any(axis=1)
    if (is_violated := is_zero & constraints.find_violated(constraints.targets)).any():
        raise Infeasible((int(is_violated.argmax()),))
    nonzero = np.flatnonzero(~is_zero)
    indices = np.append(nonzero, nonzero[constraints.is_equality[nonzero]])
    signs = np.where(np.arange(len(indices)) < len(nonzero), 1, -1)
    for A in (constraints.rows, constraints.rows / column_scales):
        row_scales = np.abs(A).max(axis=1)[indices] * signs
        A = A[indices] / row_scales[:, None]
        t = constraints.targets[indices] / row_scales
        if not t.any():
            return
        A = np.column_stack([A[:, A.any(axis=0)], np.ones(len(t))])
        A /= np.abs(A).max(axis=0)
        m, p = A.shape
        totals = np.eye(1, p, p - 1)[0]
        bounds = np.zeros(m), np.ones(m)
        costs = t / np.abs(t).max()
        optimum = highs.maximize_objective(costs, bounds, to_csr_arrays(A), totals, totals)
        if optimum is None:
            continue
        multipliers = optimum[1]
        tolerances = _INFEASIBILITY_TOLERANCE * (multipliers @ np.abs(A))
        rows_cancel = (np.abs(multipliers @ A) <= tolerances)[:-1].all()
        if rows_cancel and multipliers @ t > _INFEASIBILITY_TOLERANCE * (multipliers @ np.abs(t)):
            raise Infeasible(tuple(np.unique(indices[multipliers > 0]).tolist()))


def to_csr_arrays(A: Array) -> tuple[Array, Array, Array]:
    """Return the row pointers, column indices and values of a dense matrix's nonzero entries."""
    rows, columns = A.nonzero()
    return rows.searchsorted(np.arange(len(A) + 1)), columns, A[rows, columns]
