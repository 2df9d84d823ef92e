"""The exact L1 fit: minimise ``mean(rho(y - X b - effects)) + alpha * sum(penalties * |b|)``.

A `Tableau` pivots from one alpha to the next. If it cannot represent or certify a fit, the general
solver takes the penalties as `AugmentationRows`, by column generation: a column enters the working
set when its score exceeds its penalty.

``lam`` holds the penalties on the scale of the summed loss, in two rows: for positive coefficients
and for negative ones. They differ only under sign constraints.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrci._parallel import ProgressLogger, single_threaded_blas
from qrci._solver.augmentation import AugmentationRows, compute_augmentation_dual, solve_augmented
from qrci._solver.constraints import Constraints
from qrci._solver.design import Design, SingularDesignError
from qrci._solver.highs import DUAL_TOLERANCE
from qrci._solver.lasso_constraints import LassoConstraints
from qrci._solver.problem import Problem, get_unit_codes, psi
from qrci._solver.solution import Solution, check_loss, make_certification_error
from qrci._solver.solve import solve_problem
from qrci._typing import Array
from qrci._validation import MAX_COLUMNS, check_size
from qrci.errors import CollinearityError
lazy from qrci._solver.tableau import Tableau

# A column is constant if its standard deviation is under this fraction of its root mean square.
_CONSTANT_TOLERANCE = 1e-13
# Tuned by timing: the tableau multiplies alpha by at least the first in one step. Below the second
# times the start of the path, it takes one step to the requested alpha.
_MIN_STEP_RATIO, _MIN_PATH_RATIO = 0.6, 1e-3
# Column generation adds up to this many columns in a round, or doubles the working set.
_COLUMNS_PER_ROUND = 30
# Without effects, a held-out row is skipped. With effects it keeps this fraction of its weight, so
# that a level with every row held out still has an effect, and does not influence the slopes.
_HELD_OUT_WEIGHT = 1e-5
# The search for a constrained path's last breakpoint brackets it in steps of this factor, over a
# range of 1e12 upward and 1e6 downward. Each later step about halves the error, at the least.
_BRACKET_RATIO, _MAX_STEPS_UP, _MAX_STEPS_DOWN, _MAX_NEWTON_STEPS = 4, 20, 10, 60
# Two fits are optimal at a breakpoint, so the search exceeds it by this fraction.
_BREAKPOINT_MARGIN = 1e-6
# Two L1 norms are equal within this relative tolerance, which is well above that of HiGHS.
_NORM_TOLERANCE = 1e-8


class LassoSolution(NamedTuple):
    """An optimum at one alpha. ``dual`` holds each row's rank score times its weight."""

    coef: Array
    effects: tuple[Array, ...]
    residuals: Array
    dual: Array


class ColumnScales:
    """The weighted scales of a problem's columns.

    Attributes
    ----------
    root_mean_squares : ndarray
    standard_deviations : ndarray
        Standard deviations within the largest absorbed factor, or overall if there is an intercept.
        Otherwise, root mean squares. A column without variation has 0.
    intercept_index : int or None
        The index of the first constant column.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, design = problem, problem.design
        weights = design.loss_weights / design.total_weight
        self.means = weights @ problem.X
        stds = design.compute_stds(weights, self.means)
        self.root_mean_squares = np.hypot(stds, self.means)
        tolerances = _CONSTANT_TOLERANCE * self.root_mean_squares
        constants = np.flatnonzero((stds <= tolerances) & (self.root_mean_squares > 0))
        self.intercept_index: int | None = None
        if design.has_effects:
            codes = get_unit_codes(problem)
            sums = np.array([np.bincount(codes, weights * x) for x in problem.X.T])
            level_means = sums.reshape(-1, codes.max() + 1) / np.bincount(codes, weights)
            stds = design.compute_stds(weights, level_means.T, codes)
        elif len(constants):
            self.intercept_index = int(constants[0])
        else:
            stds = self.root_mean_squares
        self.standard_deviations = np.where(stds > tolerances, stds, 0)

    def compute_penalties(self, factors: Array, *, standardize: bool) -> Array:
        """Return each column's penalty, given its penalty factor. The intercept is unpenalised.

        Any other column without variation is collinear with it or the effects, and is excluded.
        """
        penalties = factors * (self.divisors if standardize else 1)
        penalties[(self.standard_deviations == 0) & (factors > 0)] = np.inf
        if self.intercept_index is not None:
            penalties[self.intercept_index] = 0
        return np.asarray(penalties)

    @cached_property
    def divisors(self) -> Array:
        """The positive number that standardises each column."""
        fallback = np.where(self.root_mean_squares > 0, self.root_mean_squares, 1)
        return np.where(self.standard_deviations > 0, self.standard_deviations, fallback)

    @cached_property
    def row_norms(self) -> Array:
        """The norm of each standardised row, with 1 for the intercept."""
        center = self.means * (self.intercept_index is not None)
        return np.sqrt(1 + self.problem.design.sum_squares_by_row(center, self.divisors**-2))


def compute_mean_loss(design: Design, residuals: Array, tau: float) -> float:
    """Return the weighted mean of the check loss."""
    return float(design.apply_weights(check_loss(residuals, tau)).sum() / design.total_weight)


def solve_unpenalized(problem: Problem, tau: float) -> Solution | None:
    """Return the unpenalised fit, or None if there are neither columns nor effects."""
    return solve_problem(problem, tau) if problem.has_parameters else None


def add_violated_columns(is_working: Array, scores: Array, limits: Array, penalties: Array) -> bool:
    """Add columns whose absolute score exceeds its limit to the mask. Return whether any does."""
    violated = np.flatnonzero(~is_working & (np.abs(scores) > limits))
    order = np.argsort(-np.abs(scores[violated]) / penalties[violated])
    is_working[violated[order[: max(_COLUMNS_PER_ROUND, is_working.sum())]]] = True
    return bool(len(violated))


class Lasso:
    """The fits at one tau, each warm-started from the previous one.

    A column whose penalty is 0 is free, and one whose penalty is infinite is excluded. The free
    columns must be linearly independent. ``counts``, if given, replace the problem's, and may
    contain zeros. ``null`` is the unconstrained fit of all the rows on the free columns, if it is
    known. ``constraints`` are on all p columns. If they cannot be satisfied, the constructor or the
    first fit raises `Infeasible`.
    """

    def __init__(
        self,
        scales: ColumnScales,
        tau: float,
        penalties: Array,
        counts: Array | None = None,
        null: Solution | None = None,
        constraints: Constraints | None = None,
    ) -> None:
        self.scales, self.tau, self.penalties = scales, tau, penalties
        free = np.flatnonzero(penalties == 0)
        data = scales.problem
        self.problem, self._weights = data, data.design.loss_weights
        self.null_solution = null = null or solve_unpenalized(data.select_columns(free), tau)
        if counts is not None:
            self._weights = counts * (1 if data.weights is None else data.weights)
            held_out_weights = _HELD_OUT_WEIGHT * data.design.loss_weights * (counts == 0)
            self.problem = replace(data, weights=self._weights + held_out_weights, counts=None)
        self._total_weight = float(self._weights.sum())
        self._null_fit = self._last_fit = self._expand_solution(null, free)
        self._is_null_valid = counts is None
        scores = self._null_fit.dual @ data.X
        self._constraints = general = None
        if constraints is not None:
            bounds = self._total_weight * np.maximum(scales.root_mean_squares, scales.divisors)
            self._constraints = LassoConstraints(constraints, penalties, scales.divisors, bounds)
            self._is_null_valid &= self._constraints.is_feasible(self._null_fit.coef)
            scores[np.where(scores > 0, *self._constraints.forbidden_signs)] = 0
            general = self._constraints.general
        # The general constraints' Lagrange multipliers at the last fit.
        self._multipliers = np.zeros(0 if general is None else len(general.rows))
        scores = np.abs(scores) / self._total_weight
        scores[scores <= _CONSTANT_TOLERANCE * scales.root_mean_squares] = 0
        ratios = scores[penalties > 0] / penalties[penalties > 0]
        # From this alpha up, the null fit is optimal if it is valid.
        self._null_alpha = float(ratios.max(initial=0))
        self._history = [(self._null_alpha, self._null_fit.residuals)]
        self._progress = ProgressLogger("lasso")
        self._tableau = None
        if not data.design.has_effects:
            norms = scales.divisors, scales.root_mean_squares, scales.row_norms
            self._tableau = Tableau(
                data.design, data.y, self._weights, null, free, tau, norms, general
            )

    @cached_property
    def max_alpha(self) -> float:
        """The alpha above which the fit does not change, or 0 if it is the same at every alpha."""
        if (constraints := self._constraints) is None:
            return self._null_alpha
        if self._is_null_valid and constraints.compute_residuals(self._null_fit.coef).all():
            return self._null_alpha
        return self._find_last_breakpoint(constraints.minimize_norm())

    def fit(self, alpha: float) -> LassoSolution:
        """Return the certified optimum at ``alpha``."""
        self._progress.log_progress(f"alpha = {alpha:.3g}")
        if self._is_null_valid and alpha >= self._null_alpha:
            return self._null_fit
        try:
            self._last_fit = self._fit_by_tableau(alpha) or self._fit_by_augmentation(alpha)
        except SingularDesignError:
            raise CollinearityError(
                f"At alpha = {alpha:g} the penalty is too small to select among collinear columns. "
                "Increase `alpha`."
            ) from None
        return self._last_fit

    def _find_last_breakpoint(self, min_norm: float) -> float:
        """Return the alpha from which the fit's L1 norm is ``min_norm``, by Dinkelbach's method.

        The optimal value is concave and piecewise linear in alpha, and each fit gives a tangent,
        ``loss + alpha * norm``. Its intersection with the last piece bounds the result below.
        """
        is_penalized = (self.penalties > 0) & np.isfinite(self.penalties)
        if not is_penalized.any():
            return 0.0
        penalties = self.penalties[is_penalized]

        def compute_tangent(alpha: float) -> tuple[float, float]:
            fit = self.fit(alpha)
            loss = self._weights @ check_loss(fit.residuals, self.tau) / self._total_weight
            return float(loss), float(penalties @ np.abs(fit.coef[is_penalized]))

        upper = self._null_alpha or float((self.scales.divisors[is_penalized] / penalties).max())
        for _ in range(_MAX_STEPS_UP):
            last_loss, last_norm = compute_tangent(upper)
            if last_norm <= min_norm * (1 + _NORM_TOLERANCE):
                break
            upper *= _BRACKET_RATIO
        max_norm = last_norm * (1 + _NORM_TOLERANCE)
        for _ in range(_MAX_STEPS_DOWN):
            loss, norm = compute_tangent(alpha := upper / _BRACKET_RATIO)
            if norm > max_norm:
                break
            upper = alpha
        else:
            return 0.0
        for _ in range(_MAX_NEWTON_STEPS):
            alpha = max(alpha, (last_loss - loss) / (norm - last_norm)) * (1 + _BREAKPOINT_MARGIN)
            loss, norm = compute_tangent(alpha)
            if norm <= max_norm:
                return alpha
        return upper

    def _compute_dual_bounds(self, alpha: float) -> tuple[Array, Array]:
        """Return ``lam``, and the bound M on each general constraint's multiplier."""
        is_excluded = self.penalties == np.inf
        lam = np.empty((2, len(self.penalties)))
        lam[:] = self._total_weight * alpha * np.where(is_excluded, 0, self.penalties)
        lam[:, is_excluded] = np.inf
        if self._constraints is None:
            return lam, np.empty(0)
        return self._constraints.compute_dual_bounds(lam)

    def _fit_by_tableau(self, target_alpha: float) -> LassoSolution | None:
        """Follow the path to ``target_alpha``; None if the fit is uncertified or infeasible."""
        if (tableau := self._tableau) is None or tableau.is_too_large:
            return None
        is_last_step = False
        with single_threaded_blas:
            while not is_last_step:
                previous_alpha, previous_residuals = self._history[0]
                last_alpha, residuals = self._history[-1]
                is_last_step = (
                    target_alpha > _MIN_STEP_RATIO * last_alpha
                    or last_alpha <= _MIN_PATH_RATIO * self._null_alpha
                )
                alpha = target_alpha if is_last_step else _MIN_STEP_RATIO * last_alpha
                # With many rows, the path is nearly linear in alpha.
                step = np.clip((alpha - last_alpha) / (last_alpha - previous_alpha or np.inf), 0, 1)
                predicted = residuals + step * (residuals - previous_residuals)
                if not tableau.solve_lasso(*self._compute_dual_bounds(alpha), predicted):
                    return None
                coef, residuals, dual, self._multipliers = tableau.get_solution()
                self._history = [self._history[-1], (alpha, residuals)]
                self._last_fit = LassoSolution(coef, (), residuals, dual)
        if (constraints := self._constraints) is None:
            return self._last_fit
        constraints.general.round_to_bounds(coef, constraints.compute_residuals(coef))
        return self._last_fit if constraints.is_feasible(coef) else None

    def _fit_by_augmentation(self, alpha: float) -> LassoSolution:
        """Solve by column generation, and by row generation on the general constraints."""
        fit, constraints = self._last_fit, self._constraints
        is_working = (fit.coef != 0) | (self.penalties == 0)
        is_enforced = self._multipliers != 0
        lam, M = self._compute_dual_bounds(alpha)
        self._add_violated_columns(is_working, fit, lam)
        while True:
            advice = f"Increase `alpha` from {alpha:g}."
            check_size(int(is_working.sum()), MAX_COLUMNS, "active columns", advice)
            fit, residuals = self._solve_working_set(is_working, is_enforced, lam, M, fit.coef)
            if constraints is not None:
                is_violated = constraints.general.find_violated(residuals)
                if (is_violated & ~is_enforced).any():
                    is_enforced |= is_violated
                    continue
            if self._add_violated_columns(is_working, fit, lam):
                continue
            if constraints is None:
                return fit
            if constraints.has_allowed_signs(fit.coef) and not is_violated.any():
                constraints.general.round_to_bounds(fit.coef, residuals)
                return fit
            if not constraints.scale_up_bounds():
                raise make_certification_error(self.tau)
            lam, M = self._compute_dual_bounds(alpha)

    def _add_violated_columns(self, is_working: Array, fit: LassoSolution, lam: Array) -> bool:
        scores = fit.dual @ self.problem.X
        if self._constraints is not None:
            scores += self._multipliers @ self._constraints.general.rows
        limits = np.where(scores < 0, lam[1], lam[0]) * (1 + DUAL_TOLERANCE)
        weight_norm = np.sqrt(self._total_weight * self._weights.max())
        limits += 1e-14 * weight_norm * self.scales.root_mean_squares
        return add_violated_columns(is_working, scores, limits, self.penalties)

    def _solve_working_set(
        self, is_working: Array, is_enforced: Array, lam: Array, M: Array, start: Array
    ) -> tuple[LassoSolution, Array]:
        """Fit the working columns, with the enforced general constraints as rows.

        Return the fit and all the general constraints' residuals, and update their multipliers.
        """
        columns = np.flatnonzero(is_working)
        problem = self.problem.select_columns(columns)
        penalized = np.flatnonzero(lam[:, columns].any(axis=0))
        k = len(penalized)
        positive, negative = lam[:, columns[penalized]]
        rows = AugmentationRows(np.eye(len(columns))[penalized], np.zeros(k), -positive, negative)
        if (constraints := self._constraints) is not None:
            A, t, is_equality = constraints.general
            # A row of zeros has the residual t, which determines its multiplier.
            is_violated = is_enforced & constraints.general.find_violated(t)
            self._multipliers = M * np.sign(t) * is_violated
            i = np.flatnonzero(is_enforced & A[:, columns].any(axis=1))
            general_rows = A[np.ix_(i, columns)], t[i], -M[i] * is_equality[i], M[i]
            rows = AugmentationRows(*map(np.concatenate, zip(rows, general_rows, strict=True)))
        if len(rows.targets):
            solution, row_residuals = solve_augmented(problem, self.tau, rows, start[columns])
            fit = self._expand_solution(solution, columns)
            fit.coef[columns[penalized[row_residuals[:k] == 0]]] = 0
        else:
            fit = self._expand_solution(solve_unpenalized(problem, self.tau), columns)
        if constraints is None:
            return fit, np.empty(0)
        residuals = constraints.compute_residuals(fit.coef)
        if len(i):
            residuals[i] = row_residuals[k:]
            self._multipliers[i] = compute_augmentation_dual(solution, rows)[k:]
        return fit, residuals

    def _expand_solution(self, solution: Solution | None, columns: Array) -> LassoSolution:
        """Return a solution on ``columns``, which may be empty, as a fit on all p columns."""
        coef = np.zeros(len(self.penalties))
        y, design = self.problem.y, self.problem.design
        if solution is None:
            dual = np.where(y == 0, 0, psi(y, self.tau))
            return LassoSolution(coef, (), y, design.apply_weights(dual))
        coef[columns] = solution.coef
        dual = design.apply_weights(solution.compute_dual())
        return LassoSolution(coef, solution.effects, solution.compute_residuals(), dual)
