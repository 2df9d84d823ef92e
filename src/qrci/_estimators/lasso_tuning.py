"""The rules that select a lasso's alpha: cross-validation, BIC and the pivotal rule."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np
lazy import joblib

from qrci import _parallel
from qrci._dependence.base import Dependence
from qrci._solver import Problem, Solution, check_loss, solve_problem
from qrci._solver.constraints import Constraints
from qrci._solver.lasso import (
    ColumnScales,
    Lasso,
    LassoSolution,
    compute_mean_loss,
    solve_unpenalized,
)
from qrci._typing import Array
from qrci.errors import InputError

RULES = ("cv", "bic", "pivotal")
_GRID_SIZE = 50
# The grid ends at this fraction of its start, as scikit-learn's does. With more columns than rows
# it ends at the second over sqrt(n), where the fit interpolates nearly every row.
_MIN_GRID_RATIO, _MIN_WIDE_GRID_RATIO = 1e-3, 0.5
# A path on the default grid stops once it has selected this many columns.
_MAX_SELECTED_COLUMNS = 1000
# Pairs (count, k): cross-validation stops after that many consecutive alphas whose loss is clearly
# above the minimum, if a fit has k selected columns by then. Fits with more columns are slower.
_EARLY_STOPPING_RULES = ((5, 50), (2, 200))
# The pivotal rule takes this multiple of this quantile (Belloni, Chernozhukov and Kato, 2019).
_PIVOTAL_MARGIN, _PIVOTAL_LEVEL, _PIVOTAL_DRAWS = 1.1, 0.9, 500
_CELLS_PER_BLOCK = 2**22


class Criterion(NamedTuple):
    """A rule's criterion at each of ``alphas`` and, for cross-validation, its standard errors."""

    alphas: Array
    values: Array
    standard_errors: Array | None = None

    @property
    def best_alpha(self) -> float:
        """The largest alpha that attains the minimum, within rounding error."""
        minimum = self.values.min()
        return float(self.alphas[self.values <= minimum + 1e-10 * abs(minimum)].max())


def build_default_grid(lasso: Lasso) -> Array:
    """Return a decreasing geometric sequence of alphas, from the path's last breakpoint."""
    n = _count_residual_rows(lasso.problem)
    min_ratio = _MIN_WIDE_GRID_RATIO / np.sqrt(n)
    if np.isfinite(lasso.penalties).sum() < n:
        min_ratio = min(min_ratio, _MIN_GRID_RATIO)
    return np.asarray((lasso.max_alpha or 1.0) * np.geomspace(1, min_ratio, _GRID_SIZE))


def _count_residual_rows(problem: Problem) -> int:
    """Return the number of observations minus the number of absorbed effects, or at least 1."""
    return max(problem.design.nobs - sum(int(codes.max()) for codes in problem.levels), 1)


@dataclass(frozen=True, eq=False)
class Tuner:
    """The lasso at one tau, with each column's penalty, and the rules for its alpha.

    The adaptive lasso has ``fold_penalties`` for each fold, and the ``pilot_tuner`` that it was
    derived from. Every fit satisfies the ``constraints``, including those of the folds.
    """

    scales: ColumnScales
    tau: float
    penalties: Array
    dependence: Dependence
    n_folds: int
    seed: int
    fold_penalties: tuple[Array, ...] = ()
    pilot_tuner: Tuner | None = None
    n_jobs: int | None = None
    constraints: Constraints | None = None

    @property
    def problem(self) -> Problem:
        """The data."""
        return self.scales.problem

    @cached_property
    def tuned_dependence(self) -> Dependence:
        """The dependence, with any block length estimated conservatively from y alone."""
        if not self.dependence.requires_scores:
            return self.dependence
        intercept_only = replace(self.problem, X=np.ones((len(self.problem.y), 1)), levels=())
        return self.dependence.estimate_from_scores([solve_problem(intercept_only, self.tau)])

    @cached_property
    def _null_solution(self) -> Solution | None:
        """The fit on the free columns, from which the solvers of all the folds start."""
        free = np.flatnonzero(self.penalties == 0)
        return solve_unpenalized(self.problem.select_columns(free), self.tau)

    def create_lasso(self, counts: Array | None = None, penalties: Array | None = None) -> Lasso:
        """Return a solver, optionally with other ``counts`` and ``penalties``."""
        penalties, null = self.penalties if penalties is None else penalties, self._null_solution
        return Lasso(self.scales, self.tau, penalties, counts, null, self.constraints)

    def iterate_path(self, alphas: Array | None) -> Iterator[tuple[float, LassoSolution]]:
        """Yield the fit at each of the decreasing ``alphas``, or along the default grid."""
        lasso = self.create_lasso()
        for alpha in (build_default_grid(lasso) if alphas is None else alphas).tolist():
            yield alpha, (fit := lasso.fit(alpha))
            if alphas is None and _count_selected(lasso, fit) >= _MAX_SELECTED_COLUMNS:
                return

    @cached_property
    def _canonical_order(self) -> Array:
        """An order of the rows that depends neither on the input order nor on the units."""
        return np.lexsort([self.scales.row_norms.astype(np.float32), self.problem.y])

    def _iterate_folds(self) -> Iterator[tuple[Lasso, Array]]:
        """Yield each fold's solver, and the loss weights of its held-out rows."""
        problem, dependence = self.problem, self.dependence
        rng = _parallel.create_rng(self.seed, 0)
        unit_count = (
            dependence.count_units(problem) if dependence.has_random_folds else problem.design.nobs
        )
        fold_count = min(self.n_folds, unit_count)
        test_counts = dependence.assign_folds(problem, fold_count, self._canonical_order, rng)
        if len(test_counts := test_counts[test_counts.any(axis=1)]) < 2:
            raise InputError(
                "Cross-validation requires at least 2 nonempty folds of rows, clusters or times; "
                f"got {len(test_counts)}. Pass a number as `alpha`."
            )
        counts, weights = (1 if a is None else a for a in (problem.counts, problem.weights))
        for k, held_out in enumerate(test_counts):
            penalties = self.fold_penalties[k] if self.fold_penalties else None
            yield self.create_lasso(counts - held_out, penalties), held_out * weights

    def cross_validate(self, alphas: Array | None) -> Criterion:
        """Return the mean check loss of the held-out rows at each alpha."""
        grid = build_default_grid(self.create_lasso()) if alphas is None else alphas
        folds = list(self._iterate_folds())
        if self.n_jobs in (None, 1):
            return cross_validate(folds, grid, early_stopping=alphas is None)
        # Threads, whatever joblib's backend: each solver keeps its basis for the next alpha.
        with ThreadPoolExecutor(joblib.effective_n_jobs(self.n_jobs)) as pool:
            return cross_validate(folds, grid, early_stopping=alphas is None, map_folds=pool.map)

    def compute_bic(self, alphas: Array | None) -> Criterion:
        """Return ``2 n log(loss) + k (log n + 2 log p)``, for k degrees of freedom and p columns.

        That is Schwarz's criterion with Chen and Chen's (2008) term for the number of models. The
        loss tends to 0 as k approaches n, so k is limited to ``n / log n``.
        """
        design = self.problem.design
        n = design.nobs
        points = list[tuple[float, float]]()
        penalized_count = int(((self.penalties > 0) & np.isfinite(self.penalties)).sum())
        cost_per_column = np.log(n) + 2 * np.log(max(penalized_count, 1))
        for alpha, fit in self.iterate_path(alphas):
            k = self._count_degrees_of_freedom(fit.coef)
            if points and k > _count_residual_rows(self.problem) / np.log(n + 1):
                break
            loss = compute_mean_loss(design, fit.residuals, self.tau)
            points.append((alpha, 2 * n * np.log(max(loss, 1e-300)) + k * cost_per_column))
        return Criterion(*np.array(points).T)

    def _count_degrees_of_freedom(self, coef: Array) -> int:
        """Return the number of selected columns, minus the rank of the constraints that bind."""
        selected_count = int(np.count_nonzero(coef[self.penalties > 0]))
        if self.constraints is None:
            return selected_count
        active = np.flatnonzero((coef != 0) | (self.penalties == 0))
        A = self.constraints.rows[np.ix_(self.constraints.find_binding(coef), active)]
        A = A[A.any(axis=1)] / self.scales.divisors[active]
        if not len(A):
            return selected_count
        return selected_count - int(np.linalg.matrix_rank(A / np.abs(A).max(axis=1)[:, None]))

    def compute_pivotal_alpha(self) -> float:
        """Return an alpha that the scores of noise seldom exceed (Belloni and Chernozhukov, 2011).

        At the true coefficients, the rows' scores are ``tau - Bernoulli(tau)`` for any error
        distribution, with or without constraints. With clusters they are dependent, so the scores
        of the fit at that alpha are resampled as well.
        """
        problem = self.problem
        rng = _parallel.create_rng(self.seed, 1)
        n = len(problem.y)
        weights = 1 if problem.weights is None else problem.weights
        counts = np.ones(n) if problem.counts is None else problem.counts
        trials = counts[self._canonical_order].astype(np.int64)
        inverse_order = np.argsort(self._canonical_order)
        draws = range(_PIVOTAL_DRAWS)
        negative_counts = (
            rng.random(n) < self.tau if problem.counts is None else rng.binomial(trials, self.tau)
            for _ in draws
        )
        alpha = self._compute_score_threshold(
            weights * (self.tau * counts - draw[inverse_order]) for draw in negative_counts
        )
        if self.dependence.groups is None or not alpha:
            return alpha
        dual = self.create_lasso().fit(alpha).dual
        thresholds = [alpha]
        for clustering in self.tuned_dependence.marginal_ways:
            multipliers = (
                clustering.draw_replicate_weights(problem, rng, 1)[0] / counts - 1 for _ in draws
            )
            thresholds.append(self._compute_score_threshold(dual * draw for draw in multipliers))
        return max(thresholds)

    def _compute_score_threshold(self, score_draws: Iterator[Array]) -> float:
        """Return a high quantile, over the draws, of the smallest alpha that selects no column."""
        problem = self.problem
        is_penalized = self.penalties > 0
        free = problem.select_columns(np.flatnonzero(~is_penalized))
        row_weights = np.ones(len(free.y)) if free.weights is None else free.weights
        weights = free.design.apply_weights(row_weights)
        # The free columns' scores are 0 at any fit.
        projected = (
            weights * free.compute_least_squares_residuals(d / weights) for d in score_draws
        )
        maxima = []
        block_size = _CELLS_PER_BLOCK // max(problem.X.shape)
        for block in _parallel.split_range(_PIVOTAL_DRAWS, block_size):
            scores = np.array([next(projected) for _ in block]) @ problem.X
            ratios = np.abs(scores[:, is_penalized]) / self.penalties[is_penalized]
            maxima.append(ratios.max(axis=1, initial=0))
        quantile = np.quantile(np.concatenate(maxima), _PIVOTAL_LEVEL)
        return float(_PIVOTAL_MARGIN * quantile / problem.design.total_weight)

    def to_adaptive(self) -> Tuner:
        """Return the adaptive lasso (Zou, 2006): penalties proportional to 1 / |b| of a pilot fit.

        The column with the largest term keeps its penalty. Each fold's penalties come from its
        training rows, since penalties from all the rows would leak the held-out responses.
        """
        alpha = self.cross_validate(None).best_alpha
        pilot_coef = self.create_lasso().fit(alpha).coef
        terms = np.abs(pilot_coef) * np.where(pilot_coef != 0, self.penalties, 0)
        max_term = terms.max(initial=0) or 1.0

        def compute_penalties(coef: Array) -> Array:
            with np.errstate(divide="ignore"):
                return np.where(self.penalties > 0, max_term / np.abs(coef), 0)

        fold_coefs = (lasso.fit(alpha).coef for lasso, _ in self._iterate_folds())
        return replace(
            self,
            penalties=compute_penalties(pilot_coef),
            fold_penalties=tuple(map(compute_penalties, fold_coefs)),
            pilot_tuner=self,
        )


def _count_selected(lasso: Lasso, fit: LassoSolution) -> int:
    return int(np.count_nonzero(fit.coef[lasso.penalties > 0]))


def cross_validate(
    folds: list[tuple[Lasso, Array]],
    alphas: Array,
    *,
    early_stopping: bool,
    map_folds: Callable[..., Iterator[LassoSolution]] = map,
) -> Criterion:
    """Return the held-out loss at decreasing ``alphas``, from each fold's solver and weights."""
    fold_weights = np.array([weights.sum() for _, weights in folds])
    fractions = fold_weights / fold_weights.sum()
    losses, worse_count = [], 0

    def compute_standard_error(by_fold: Array) -> Array:
        deviations = by_fold - (by_fold @ fractions)[..., None]
        return np.asarray(np.sqrt(deviations**2 @ fractions / max(len(folds) - 1, 1)))

    for alpha in alphas.tolist():
        selected_count, loss_sums = 0, []
        # The tableau limits BLAS to one thread, which is cheaper once than for every fold.
        with nullcontext() if folds[0][0].problem.levels else _parallel.single_threaded_blas:
            fits = list(map_folds(Lasso.fit, [lasso for lasso, _ in folds], repeat(alpha)))
        for (lasso, weights), fit in zip(folds, fits, strict=True):
            loss_sums.append(weights @ check_loss(fit.residuals, lasso.tau))
            selected_count = max(selected_count, _count_selected(lasso, fit))
        losses.append(np.array(loss_sums) / fold_weights)
        excess = losses[-1] - min(losses, key=fractions.dot)
        worse_count = worse_count + 1 if excess @ fractions > compute_standard_error(excess) else 0
        is_past_minimum = any(
            worse_count >= count and selected_count >= k for count, k in _EARLY_STOPPING_RULES
        )
        if early_stopping and (is_past_minimum or selected_count >= _MAX_SELECTED_COLUMNS):
            break
    by_fold = np.array(losses)
    return Criterion(alphas[: len(losses)], by_fold @ fractions, compute_standard_error(by_fold))
