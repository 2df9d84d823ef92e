"""Refits of one problem under other counts or linear terms, by a kernel with a HiGHS fallback."""

from typing import NamedTuple, Protocol

import numpy as np

from qrci._parallel import iter_row_blocks
from qrci._solver.design import SingularDesignError
from qrci._solver.problem import Problem, psi
from qrci._solver.smoothing import compute_smoothed_hessian
from qrci._solver.solution import Solution
from qrci._solver.solve import solve_problem
from qrci._solver.status import FAILED, SINGULAR, SOLVED, UNBOUNDED
from qrci._typing import Array
from qrci.errors import InferenceError, SolverError
lazy from qrci._solver.kernels import simplex
lazy from qrci._solver.kernels.weighted_sums import add_weighted_sums
lazy from qrci._solver.sparse.solve import solve_sparse

# The constants below were tuned by timing. They affect only the speed.
# A block of refits takes about 0.1 seconds, and its weights fit in the CPU cache.
_BLOCK_OPERATIONS, _BLOCK_CELLS, _MIN_BLOCK_SIZE = 5e8, 2**17, 8
# The jitter is this fraction of the spacing between nearby rows, but above the kernel's tolerance.
_RELATIVE_JITTER, _MIN_JITTER = 1e-4, 1e-10
# A refit changes the sign of about sqrt(n p 4 tau (1 - tau)) residuals, and the band is this
# multiple of that. The kernel's first working set is the second multiple of the number of signs
# that a Newton step gets wrong.
_BAND_FACTOR, _WORKING_SET_FACTOR = 4, 7
# The kernel receives the rows within this multiple of the longest Newton step.
_RADIUS_FACTOR = 1.3
# Above this many columns, a cold start is faster than pivoting from the estimate.
_MAX_WARM_START_COLUMNS = 160
# This count seldom changes which vertex is optimal, and is far above the solvers' tolerances.
_NEGLIGIBLE_COUNT = 1e-6


class Refits(NamedTuple):
    """For each refit: the whitened step, the basis, its dual values, and the status code."""

    step: Array
    basis: Array
    dual: Array
    status: Array


class NormalizedDesign:
    """A problem's whitened rows as unit vectors, one per column of Zt, and their weighted norms."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.Zt: Array = np.empty(problem.X.shape[::-1])
        design = problem.design
        for rows in iter_row_blocks(*problem.X.shape):
            np.divide(design.T.T @ design.X[rows].T, design.row_norms[rows], out=self.Zt[:, rows])
        self.weighted_norms = design.row_norms * (1 if problem.weights is None else problem.weights)
        self.counts = np.ones(len(problem.y)) if problem.counts is None else problem.counts.copy()

    def rotate_rows(self, rotation: Array) -> Array:
        """Return the weighted, whitened rows multiplied by ``rotation``, one per column."""
        rotated: Array = rotation.T @ self.Zt
        rotated *= self.weighted_norms
        return rotated

    def compute_scores(self, multipliers: Array, values: Array | float = 1.0) -> Array:
        """Return ``sum(m * values * weights * x)``, whitened, for each row m of ``multipliers``."""
        scores = np.zeros((len(multipliers), len(self.Zt)))
        add_weighted_sums(self.Zt, self.weighted_norms * values, multipliers, scores)
        return scores


def choose_block_size(n: int, p: int) -> int:
    """Return the number of refits per block: enough to amortise its set-up, within 0.1 seconds."""
    sampling_cost = 30 * n
    scoring_cost = 2 * n * p
    pivoting_cost = 5 * p**2 * (3 * p * (n / p) ** 0.25 + 4 * p)
    memory_limit = max(_BLOCK_CELLS / n, _MIN_BLOCK_SIZE)
    time_limit = _BLOCK_OPERATIONS / (sampling_cost + scoring_cost + pivoting_cost)
    return int(max(min(memory_limit, time_limit), 1))


def replace_zero_counts(counts: Array) -> Array:
    """Return (B, n) counts of order 1 with a negligible count for each zero, so none is singular.

    The omitted rows then determine only what no other row does, such as a level's effect. A refit
    without any rows gets equal counts.
    """
    floors = np.where(counts.any(axis=1, keepdims=True), _NEGLIGIBLE_COUNT, 1)
    return np.asarray(np.maximum(counts, floors))


def generate_jitter(n: int, width: float, band_size: int) -> Array:
    """Return n fixed offsets that break ties but rarely reorder ``band_size`` rows in ``width``."""
    amplitude = width * max(_RELATIVE_JITTER / (band_size + 1), _MIN_JITTER)
    return np.random.default_rng(0).uniform(-1, 1, n) * amplitude


def _compute_norms(steps: Array) -> Array:
    """Return the norm of each row of ``steps``, without overflow."""
    return np.asarray(np.hypot.reduce(steps, axis=1, initial=0))


class Refitter:
    """Minimises ``sum(counts * weights * rho(residuals - whitened rows @ step)) + linear @ step``.

    Normalising the rows turns each residual into a distance. A step of norm d changes the sign of
    no residual at a distance above d, so the kernel receives only the rows within a radius, and a
    solution inside that radius is optimal on all rows. ``expected_counts`` is the mean of the
    counts that will be passed, if it differs from the problem's counts.
    """

    def __init__(
        self,
        rows: NormalizedDesign,
        residuals: Array,
        tau: float,
        expected_counts: Array | None = None,
    ) -> None:
        self.rows, self.tau, self.row_count = rows, tau, len(residuals)
        self.expected_counts = rows.counts if expected_counts is None else expected_counts
        p, n = rows.Zt.shape
        self.r = residuals / rows.problem.design.row_norms
        self.distances = np.abs(self.r)
        tie_count = np.count_nonzero(self.r == 0)
        relative_variance = 4 * tau * (1 - tau)
        band_size = int(_BAND_FACTOR * np.sqrt(n * p * relative_variance)) + 4 * p
        band_size = min(band_size, (n - tie_count) // 2)
        last_index = min(tie_count + band_size, n - 1)
        self.width = float(np.partition(self.distances, last_index)[last_index]) or 1.0
        self.jittered = self.r + generate_jitter(n, self.width, band_size * p)
        self.psi = psi(self.jittered, tau)
        self.working_size = int(_WORKING_SET_FACTOR * p * (n * relative_variance / p) ** 0.25) + 20
        self.weight_scale = float(np.sqrt(p / rows.problem.design.nobs))

        # Each refit starts from one Newton step, unless so many ties make a zero step more likely.
        band = np.flatnonzero(self.distances <= self.width)
        densities = rows.weighted_norms[band] * self.expected_counts[band] / (2 * self.width)
        hessian = compute_smoothed_hessian(rows.Zt[:, band], densities, min_ridge=1e-100)
        self.inverse_hessian = np.linalg.inv(hessian) * (tie_count - p < max(band_size / 4, 2))
        self.score = rows.compute_scores(rows.counts[None], self.psi)

    def solve_refits(
        self, counts: Array | None = None, linear: Array | None = None, *, break_ties: bool = True
    ) -> Refits:
        """Solve one problem for each row of ``counts``, of ``linear`` or of both.

        With ``break_ties``, the tie-break of the original fit selects among optimal vertices.
        """
        rows = self.rows
        p, n = rows.Zt.shape
        scores = self.score if counts is None else rows.compute_scores(counts, self.psi)
        scores = scores if linear is None else scores - linear
        tie_break = rows.problem.design.tie_break * break_ties
        initial_steps = scores @ self.inverse_hessian
        if counts is not None:
            initial_steps *= self.expected_counts.sum() / (counts[0].sum() or 1)
        pending_counts = rows.counts[None] if counts is None else counts

        B = len(scores)
        steps, duals, bases = np.zeros((B, p)), np.zeros((B, p)), np.zeros((B, p), dtype=np.int64)
        statuses = np.zeros(B, dtype=np.int64)
        pending = np.arange(B)
        settings = (tie_break, self.tau, self.weight_scale, self.working_size)
        radius = max(_RADIUS_FACTOR * _compute_norms(initial_steps).max(), 1.01 * self.width)
        while len(pending):
            band = np.flatnonzero(self.distances <= radius)
            uses_all_rows = 2 * len(band) >= n
            data = (rows.Zt, self.r, self.jittered, rows.weighted_norms, pending_counts)
            if not uses_all_rows:
                data = tuple(array.take(band, axis=-1) for array in data)  # type: ignore[assignment]
            step, dual, basis, status = simplex.refit_block(
                *data, initial_steps[pending], scores[pending], *settings
            )
            steps[pending], duals[pending], statuses[pending] = step, dual, status
            bases[pending] = basis if uses_all_rows else band[basis]
            if uses_all_rows:
                break
            needs_retry = (status != SOLVED) | (_compute_norms(step) > radius)
            pending = pending[needs_retry]
            pending_counts = pending_counts if counts is None else pending_counts[needs_retry]
            radius = max(2 * radius, self.distances[self.distances > radius].min())

        refits = Refits(steps, bases, duals / rows.weighted_norms[bases], statuses)
        for b in np.flatnonzero(statuses == FAILED).tolist():
            refit_counts = rows.counts if counts is None else counts[b]
            self._refit_with_highs(refit_counts, None if linear is None else linear[b], refits, b)
        return refits

    def compute_coef_changes(
        self, counts: Array | None, scores: Array | None = None, linear: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each refit's change in the coefficients, and its status code.

        The linear term is ``linear + sum(scores * weights * x)``, on the unwhitened columns.
        """
        design = self.rows.problem.design
        linear = None if linear is None else design.whiten(linear)
        if scores is not None:
            linear = self.rows.compute_scores(scores) + (0 if linear is None else linear)
        refits = self.solve_refits(counts, linear)
        return design.to_coefficients(refits.step), refits.status

    def compute_fitted_changes(self, counts: Array) -> tuple[Array, Array]:
        """Return each refit's change in the coefficients, and in every row's fitted value."""
        changes = self.compute_coef_changes(counts)[0]
        return changes, changes @ self.rows.problem.design.X.T

    def _refit_with_highs(self, counts: Array, linear: Array | None, out: Refits, b: int) -> None:
        out.status[b], solution, kept_rows = solve_with_highs(
            self.rows.Zt, self.r, self.rows.weighted_norms * counts, self.tau, linear
        )
        if solution is not None:
            out.step[b], out.basis[b] = solution.coef, kept_rows[solution.basis]
            out.dual[b] = solution.basic_dual * counts[out.basis[b]]


def solve_with_highs(
    Zt: Array, r: Array, weights: Array, tau: float, linear: Array | None = None
) -> tuple[int, Solution | None, Array]:
    """Solve a problem that a kernel could not certify, on its rows of nonzero weight.

    Returns the status code, the solution if any, and the indices of those rows.
    """
    rows = np.flatnonzero(weights)
    if len(rows) < len(Zt):
        return SINGULAR, None, rows
    try:
        solution = solve_problem(Problem(Zt.T[rows], r[rows], weights[rows]), tau, linear=linear)
    except SingularDesignError:
        return SINGULAR, None, rows
    except SolverError:
        # A linear term that nearly cancels the loss leaves a minimum too distant to certify.
        if linear is None:
            raise
        return UNBOUNDED, None, rows
    return SOLVED, solution, rows


class ColdRefitter:
    """A refitter for counts only, which solves each problem from a cold start."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self.row_count = solution, len(solution.problem.y)

    def _solve_reweighted(self, counts: Array) -> Solution:
        problem, tau = self.solution.problem, self.solution.tau
        counts = counts if counts.all() else replace_zero_counts(counts[None])[0]
        weights = counts if problem.weights is None else counts * problem.weights
        if problem.design.is_dense:
            return solve_problem(Problem(problem.X, problem.y, weights), tau)
        return solve_sparse(problem, tau, loss_weights=weights)

    def compute_coef_changes(
        self, counts: Array | None, scores: Array | None = None, linear: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each refit's change in the coefficients, and its status code."""
        if counts is None or scores is not None or linear is not None:
            raise InferenceError(
                "Refits of this model require `counts`, with `scores=None` and `linear=None`."
            )
        coef = np.array([self._solve_reweighted(row).coef for row in counts])
        return coef - self.solution.coef, np.full(len(counts), SOLVED)

    def compute_fitted_changes(self, counts: Array) -> tuple[Array, Array]:
        """Return each refit's change in the coefficients, and in every row's fitted value."""
        refits = [self._solve_reweighted(row) for row in counts]
        residuals = self.solution.compute_residuals()
        changes = np.array([refit.coef for refit in refits]) - self.solution.coef
        return changes, np.array([residuals - refit.compute_residuals() for refit in refits])


class RefitterProtocol(Protocol):
    """The interface of the refitters for every kind of design, for counts on n rows."""

    row_count: int

    def compute_coef_changes(
        self, counts: Array | None, scores: Array | None = None, linear: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each refit's change in the coefficients, and its status code."""

    def compute_fitted_changes(self, counts: Array) -> tuple[Array, Array]:
        """Return each refit's change in the coefficients, and in every row's fitted value."""


def create_refitters(
    solutions: tuple[Solution, ...], *, reweighting: bool = False
) -> list[RefitterProtocol]:
    """Return a refitter for each of the ``solutions`` of one problem.

    ``reweighting`` means that only counts will be passed, which lets a sparse or very wide
    design use cold starts.
    """
    problem = solutions[0].problem
    design = problem.design
    prefers_cold_start = design.is_sparse or design.shape[1] > _MAX_WARM_START_COLUMNS
    if design.has_effects or (reweighting and prefers_cold_start):
        return [ColdRefitter(solution) for solution in solutions]
    rows = NormalizedDesign(problem)
    return [Refitter(rows, solution.compute_residuals(), solution.tau) for solution in solutions]
