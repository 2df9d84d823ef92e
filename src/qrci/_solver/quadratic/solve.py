"""Solve on bands of rows until the optimality conditions hold on all rows."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag

from qrci._parallel import limit_blas_threads
from qrci._solver.problem import compute_fitted_values
from qrci._solver.quadratic.gram import CHUNK_ROWS, EffectLayout, RowBlock
from qrci._solver.quadratic.interior_point import Program, Tolerances, run_interior_point
from qrci._solver.quadratic.linear_program import solve_linear_program
from qrci._solver.quadratic.problem import QuadraticProblem, QuadraticSolution
from qrci._solver.quadratic.working_set import INFINITE_BOUND, WorkingSet
from qrci._solver.solution import make_certification_error
from qrci._typing import Array
from qrci._validation import check_size

# A certificate's bounds: on the gap over the objective, on the whitened gradient over the
# objective's square root, and on a constraint's violation over the size of the parameters.
_GAP_TOLERANCE, _GRADIENT_TOLERANCE, _FEASIBILITY_TOLERANCE = 1e-12, 1e-9, 1e-13
# The rounding error of the gradient, over the size of the parameters.
_GRADIENT_ROUNDING = 1e-14
# The interior point method aims this far below the bounds, which are then checked afresh.
_SAFETY_FACTOR = 0.25
# The initial barrier parameter, as a fraction of the mean loss.
_COLD_BARRIER, _WARM_BARRIER = 1.0, 0.1
_SUBSAMPLE_TOLERANCE = 1e-3
# A subsample has at least this many rows per parameter on each side of the fit.
_MIN_TAIL_ROWS = 5
_MAX_ROUNDS = 40
# Two fits cross in a row if they decrease by more than this fraction of the largest fitted value.
_CROSSING_TOLERANCE = 1e-13
_MAX_JOINT_COLUMNS = 4000
# A whitened copy of X halves the cost of an iteration, and takes at most 8 MB.
_MAX_COPIED_CELLS = 2**20


def solve_quadratic(
    problem: QuadraticProblem,
    tau: float,
    *,
    start: QuadraticSolution | None = None,
    tolerance: float | None = None,
) -> QuadraticSolution:
    """Return the certified optimum, or one within the relative duality gap ``tolerance``.

    ``start`` is the solution of a similar problem, and affects only the speed.
    """
    with limit_blas_threads(*problem.X.shape):
        fit = WorkingSet(problem, tau, start)
        joint = _JointFit([fit])
        is_warm = start is not None or joint.fit_subsample()
        if is_warm:
            fit.select_band(_choose_band_size(fit, start is not None))
        if tolerance is None and not problem.levels and not problem.penalty.any():
            joint.solve_all_rows(1e-6, is_warm)
            return solve_linear_program(fit)
        return joint.solve_all_rows(tolerance, is_warm)[0]


def solve_noncrossing_quadratic(
    problems: Sequence[QuadraticProblem],
    taus: Sequence[float] | Array,
    starts: Sequence[QuadraticSolution],
    ordered_rows: Array | None,
) -> list[QuadraticSolution]:
    """Return the joint optimum with ``ordered_rows @ coef`` nondecreasing in tau.

    None orders the fitted values, effects included. ``starts`` are the separate optima, and the
    problems share X and the factors. A row's constraint is added only once it is violated.
    """
    order = np.argsort(taus)
    X, levels = (problems[0].X, problems[0].levels) if ordered_rows is None else (ordered_rows, ())
    solutions = [starts[k] for k in order]
    cut_mask = np.zeros((len(order) - 1, len(X)), dtype=bool)
    if not _add_cuts(cut_mask, solutions, X, levels):
        return list(starts)
    advice = "Fit fewer taus, or sort the predictions with rearrange=True."
    check_size(len(order) * X.shape[1], _MAX_JOINT_COLUMNS, "coefficients in all taus", advice)
    with limit_blas_threads(*problems[0].X.shape):
        joint = _JointFit([WorkingSet(problems[k], taus[k], starts[k]) for k in order])
        for fit in joint.fits:
            fit.select_band(_choose_band_size(fit, True))
        while True:
            joint.set_cuts(cut_mask, X, levels)
            solutions = joint.solve_all_rows(None, True)
            if not _add_cuts(cut_mask, solutions, X, levels):
                return [solutions[k] for k in np.argsort(order)]


def _add_cuts(
    cut_mask: Array, solutions: list[QuadraticSolution], X: Array, levels: tuple[Array, ...]
) -> bool:
    """Mark rows where adjacent solutions cross in ``cut_mask``. Return whether there were any."""
    fitted = (compute_fitted_values(X, levels, s.coef, s.effects[: len(levels)]) for s in solutions)
    previous_count = cut_mask.sum()
    for is_cut, (low, high) in zip(cut_mask, pairwise(fitted), strict=True):
        tolerance = _CROSSING_TOLERANCE * np.abs(low).max(initial=0)
        violated = np.flatnonzero((low - high > tolerance) & ~is_cut)
        violated = violated[np.argsort((high - low)[violated])]
        # Evenly spaced ranks, since the most violated rows are nearly parallel.
        is_cut[violated[:: len(violated) // (10 * X.shape[1]) + 1]] = True
        for codes in levels:
            is_cut[violated[np.unique(codes[violated], return_index=True)[1]]] = True
    return bool(cut_mask.sum() > previous_count)


def _count_parameters(fit: WorkingSet) -> int:
    return len(fit.x) + sum(map(len, fit.u))


def _choose_subsample_size(fit: WorkingSet) -> int:
    """Return a size that balances the cost of the subsample with that of the band."""
    return int(2 * len(fit.residuals) ** (2 / 3) * _count_parameters(fit) ** (1 / 3))


def _choose_band_size(fit: WorkingSet, has_start: bool) -> int:
    """Return the number of rows within about three standard errors of a subsample's fit."""
    fraction = max(2 * np.sqrt(fit.tau * (1 - fit.tau)), 0.5) * (0.7 if has_start else 1)
    return int(1.2 * fraction * _choose_subsample_size(fit))


class _JointFit:
    """The sum of one or more fits' objectives, with noncrossing constraints between neighbours."""

    def __init__(self, fits: list[WorkingSet]) -> None:
        self.fits, self.p = fits, len(fits[0].x)
        self.layout = EffectLayout(fits[0].problem, len(fits))
        self.scales = self.layout.join_effects([fit.scales for fit in fits])
        self.loss_unit = sum(fit.loss_unit for fit in fits) / len(fits)
        self.can_subsample = len(fits) == 1
        self.cuts: list[tuple[RowBlock, Array]] = []

    def _get_columns(self, k: int, fit_count: int = 1) -> slice:
        return slice(k * self.p, (k + fit_count) * self.p)

    def set_cuts(self, cut_mask: Array, X: Array, levels: tuple[Array, ...]) -> None:
        """Require fit k + 1 to be at least fit k in the rows ``cut_mask[k]``."""
        self.cuts = []
        for k in np.flatnonzero(cut_mask.any(axis=1)).tolist():
            low, high = self.fits[k : k + 2]
            rows, codes = X[cut_mask[k]], tuple(codes[cut_mask[k]] for codes in levels)
            centers = map(
                np.subtract, low.problem.effect_centers, high.problem.effect_centers, strict=True
            )
            center = low.problem.center - high.problem.center
            targets = compute_fitted_values(rows, codes, center, tuple(centers)[: len(codes)])
            W = np.hstack([-rows @ low.T, rows @ high.T])
            norms = np.linalg.norm(W, axis=1)
            if (Z := self.layout.build_indicators(codes, self.scales, k + 1)) is not None:
                Z -= self.layout.build_indicators(codes, self.scales, k)
                norms = np.sqrt(norms**2 + (Z * Z).sum(axis=1))
                Z = (Z / norms[:, None]).tocsr()
            block = RowBlock(W / norms[:, None], self._get_columns(k, 2), Z)
            self.cuts.append((block, targets / norms))

    def _build_block(self, k: int, rows: Array | None) -> RowBlock:
        """Return the observations ``rows`` of fit k. All rows of a tall X are not copied."""
        fit, columns = self.fits[k], self._get_columns(k)
        X, levels = fit.problem.X, fit.problem.levels
        if rows is not None:
            levels = tuple(codes[rows] for codes in levels)
        Z = self.layout.build_indicators(levels, self.scales, k)
        if rows is None and len(X) > CHUNK_ROWS and X.size > _MAX_COPIED_CELLS:
            return RowBlock(X, columns, Z, fit.T)
        return RowBlock((X if rows is None else X[rows]) @ fit.T, columns, Z)

    def _build_program(self, is_subsample: bool = False) -> Program:
        """Return the program on the bands, which stand for all rows if ``is_subsample``."""
        fits = self.fits
        observations, extras = [], []
        fixed_score = np.zeros(len(fits) * self.p + self.layout.count)
        for k, fit in enumerate(fits):
            rows = slice(None) if fit.band is None else fit.band
            weights = fit.problem.weights[rows]
            if is_subsample:
                weights = weights * (len(fit.targets) / len(weights))
            elif fit.band is not None:
                fixed_dual = fit.problem.weights * fit.dual
                fixed_dual[rows] = 0
                self._build_block(k, None).add_score(fixed_score, fixed_dual)
            bounds = (fit.tau - 1) * weights, fit.tau * weights
            observations.append((self._build_block(k, fit.band), fit.targets[rows], *bounds))
            if len(fit.extra_rows):
                block = RowBlock(fit.extra_rows, self._get_columns(k))
                extras.append((block, fit.extra_targets, fit.extra_lower, fit.extra_upper))
        for block, targets in self.cuts:
            upper = np.full(len(targets), INFINITE_BOUND * np.sqrt(self.loss_unit))
            extras.append((block, targets, np.zeros(len(targets)), upper))
        blocks, all_targets, all_lower, all_upper = zip(*observations, *extras, strict=True)
        penalties = [fit.penalty_root.T @ fit.penalty_root for fit in fits]
        level_penalties = self.layout.join_effects([fit.problem.level_penalties for fit in fits])
        return Program(
            blocks=list(blocks),
            targets=np.concatenate(all_targets),
            lower=np.concatenate(all_lower),
            upper=np.concatenate(all_upper),
            observation_count=sum(map(len, all_targets[: len(fits)])),
            fixed_score=fixed_score,
            penalty=block_diag(*penalties) if len(fits) > 1 else penalties[0],
            effect_penalties=level_penalties * self.scales**2,
            eliminated_count=self.layout.eliminated_count,
            loss_unit=self.loss_unit,
        )

    def _get_parameters(self) -> Array:
        effects = self.layout.join_effects([fit.u for fit in self.fits])
        return np.concatenate([*(fit.x for fit in self.fits), effects])

    def _set_parameters(self, x: Array) -> None:
        effects = x[len(self.fits) * self.p :]
        for k, fit in enumerate(self.fits):
            u = [effects[indices] for indices in self.layout.get_slices(k)]
            fit.set_parameters(x[self._get_columns(k)], u)

    def _compute_tolerances(self, tolerance: float | None) -> Tolerances:
        """Return the absolute tolerances at the current fits."""
        size = np.linalg.norm(self._get_parameters()) + np.sqrt(self.loss_unit)
        size += max(np.abs(fit.extra_targets).max(initial=0) for fit in self.fits)
        objective = rounding_error = 0.0
        for fit in self.fits:
            objective += fit.compute_loss(fit.outlier_bound) + fit.compute_quadratic_penalty()
            is_near = np.abs(fit.residuals) < fit.outlier_bound
            rounding_error += fit.problem.weights @ (fit.rounding_error * is_near)
        gap = max(tolerance or 0, _GAP_TOLERANCE) * objective
        gap += rounding_error or _GAP_TOLERANCE * self.loss_unit
        total_loss = self.loss_unit * sum(len(fit.targets) for fit in self.fits)
        gradient = _GRADIENT_TOLERANCE * np.sqrt(max(objective, total_loss))
        gradient += _GRADIENT_ROUNDING * size
        if tolerance:
            # The whitened Hessian is near the identity, so the excess loss is about its square.
            gradient = max(gradient, 0.3 * np.sqrt(gap))
        return Tolerances(gap, gradient, float(_FEASIBILITY_TOLERANCE * size))

    def _run_iterations(
        self, program: Program, tolerance: float | None, is_warm: bool
    ) -> tuple[Array, Array, bool]:
        """Run the interior point method from the current fits."""
        tolerances = Tolerances(*(_SAFETY_FACTOR * t for t in self._compute_tolerances(tolerance)))
        losses = [fit.compute_loss(fit.outlier_bound) + tolerances.gap for fit in self.fits]
        mean_loss = sum(losses) / sum(len(fit.targets) for fit in self.fits)
        barrier = (_WARM_BARRIER if is_warm else _COLD_BARRIER) * mean_loss
        max_shift = np.inf
        if is_warm and any(fit.band is not None for fit in self.fits):
            max_shift = max(fit.compute_mean_deviation() for fit in self.fits)
        return run_interior_point(program, self._get_parameters(), barrier, tolerances, max_shift)

    def fit_subsample(self) -> bool:
        """Move a single tall fit to the optimum of a subsample. Return whether it was moved."""
        [fit] = self.fits
        self.can_subsample = False
        min_size = int(_MIN_TAIL_ROWS * _count_parameters(fit) / min(fit.tau, 1 - fit.tau))
        n, size = len(fit.targets), max(_choose_subsample_size(fit), min_size)
        if n <= CHUNK_ROWS or 3 * size >= n:
            return False
        fit.band = np.sort(np.random.default_rng(0).choice(n, size, replace=False))
        program = self._build_program(is_subsample=True)
        x, _, has_converged = self._run_iterations(program, _SUBSAMPLE_TOLERANCE, False)
        fit.band = None
        if has_converged:
            self._set_parameters(x)
        return has_converged

    def solve_all_rows(self, tolerance: float | None, is_warm: bool) -> list[QuadraticSolution]:
        """Solve on the bands, and expand them until the certificate holds on all rows."""
        restart_count = 0
        for _ in range(_MAX_ROUNDS):
            program, previous = self._build_program(), self._get_parameters()
            x, dual, has_converged = self._run_iterations(program, tolerance, is_warm)
            if np.isfinite(x).all():
                self._set_parameters(x)
                if (solutions := self._certify_fits(program, dual, tolerance)) is not None:
                    return solutions
            if all(fit.band is None for fit in self.fits):
                # A restart has tolerances and residuals from a better estimate.
                if (restart_count := restart_count + 1) > 3:
                    break
                is_warm = has_converged
            else:
                self._expand_bands(previous, has_converged)
        raise make_certification_error(self.fits[0].tau)

    def _expand_bands(self, previous: Array, has_converged: bool) -> None:
        """Add the rows that changed sign. If they are many, return to ``previous`` and widen."""
        banded = [(f, f.band, f.find_sign_changes()) for f in self.fits if f.band is not None]
        if has_converged and all(2 * len(changed) < len(band) for _, band, changed in banded):
            for fit, band, changed in banded:
                fit.set_band(np.union1d(band, changed))
            return
        self._set_parameters(previous)
        if self.can_subsample:
            # The caller's start was too far from the optimum.
            self.fit_subsample()
        for fit, band, _ in banded:
            fit.select_band(2 * len(band))

    def _certify_fits(
        self, program: Program, dual: Array, tolerance: float | None
    ) -> list[QuadraticSolution] | None:
        """Return the solutions if the optimality conditions hold on all rows, or else None."""
        tolerances, x = self._compute_tolerances(tolerance), self._get_parameters()
        residuals = program.targets - program.compute_fitted(x)
        slacks = np.array([dual - program.lower, program.upper - dual])
        gap = program.compute_gap(residuals, slacks, tolerances.feasibility)
        for fit, rows in zip(self.fits, program.row_slices, strict=False):
            band, weights = slice(None) if fit.band is None else fit.band, fit.problem.weights
            fit.dual[band] = (dual[rows] / weights[band]).clip(fit.tau - 1, fit.tau)
            changed = fit.find_sign_changes()
            gap += weights[changed] @ np.abs(fit.residuals[changed])
        gradient = np.linalg.norm(program.compute_descent(x, dual))
        if not (gap <= tolerances.gap and gradient <= tolerances.gradient):
            return None
        return [fit.build_solution(tolerances.feasibility, gap) for fit in self.fits]
