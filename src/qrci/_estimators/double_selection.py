"""Double selection, after Belloni, Chernozhukov and Kato (2019).

A lasso omits a confounder whose coefficient is small, or for which the target d is a proxy, and
that biases d's coefficient. So the model is refitted, without a penalty, on the columns that
predict y and those that predict d. The omitted columns are then weakly related to both, and the
bias is of second order.

The paper takes the columns for d from a least-squares lasso, weighted by the densities. Here they
are added by forward selection, without those weights and then with them, while one is significant
for d, or for d and y jointly. That finds confounders which are too weak for either test alone.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from qrci._estimators.density import estimate_nid_densities
from qrci._estimators.fit import Fit
from qrci._estimators.lasso_tuning import Tuner
from qrci._solver import Problem, Solution, solve_problem
from qrci._typing import Array
from qrci.errors import NothingEstimableError

# The significance level admits about this many irrelevant columns: they add little variance, and
# an omitted confounder adds much bias.
_EXPECTED_FALSE_SELECTIONS = 1.0
# At each step, this many columns with the largest scores are tested.
_MAX_CANDIDATES = 20
# The refit has at least this many rows, or clusters, for each selected column.
_MIN_UNITS_PER_COLUMN = 3
# Density estimates are noisy, so they are clipped to within this factor of their median.
_MAX_DENSITY_RATIO = 3
# A column is collinear with the controls if its residual is under this fraction of its scale.
_COLLINEARITY_TOLERANCE = 1e-7


def run_double_selection(tuner: Tuner, targets: Array) -> tuple[Fit, Array]:
    """Return the refit with valid intervals for the free columns ``targets``, and its columns.

    It ignores the tuner's constraints: the unconstrained model nests the constrained one.
    """
    if tuner.constraints is not None:
        tuner = replace(tuner, constraints=None)
    coef = tuner.create_lasso().fit(tuner.compute_pivotal_alpha()).coef
    is_selected = (coef != 0) | (tuner.penalties == 0)
    for target in targets.tolist():
        _add_confounders(tuner, is_selected, target, np.ones(len(tuner.problem.y)), len(targets))
    densities = estimate_nid_densities(_refit_columns(tuner, is_selected), "hall-sheather")
    if densities.any():
        # Where the two fits cross, the density is too large to estimate.
        f = np.where(densities > 0, densities / np.median(densities[densities > 0]), np.inf)
        f = f.clip(1 / _MAX_DENSITY_RATIO, _MAX_DENSITY_RATIO)
        for target in targets.tolist():
            _add_confounders(tuner, is_selected, target, f, len(targets))
    solution = _refit_columns(tuner, is_selected)
    dependence = tuner.dependence.estimate_from_scores([solution])
    return Fit(solution.problem, (solution,), dependence), np.flatnonzero(is_selected)


def _add_confounders(
    tuner: Tuner, is_selected: Array, target: int, densities: Array, target_count: int
) -> None:
    """Add to ``is_selected`` the columns that predict the target, or it and y, given the others."""
    problem, column_scales = tuner.problem, tuner.scales.divisors
    is_allowed = np.isfinite(tuner.penalties)
    u = problem.design.apply_weights(densities)
    # Least squares with the weights u.
    weighted = replace(problem, weights=np.sqrt(u), counts=None)
    significance_level = _EXPECTED_FALSE_SELECTIONS / (max(is_allowed.sum(), 10) * target_count)
    unit_count = tuner.tuned_dependence.count_units(problem)
    while (is_selected & (tuner.penalties > 0)).sum() < unit_count / _MIN_UNITS_PER_COLUMN:
        psi = _refit_columns(tuner, is_selected).compute_dual()
        controls = weighted.select_columns(np.setdiff1d(np.flatnonzero(is_selected), target))
        v = _compute_column_residuals(controls, problem, target)
        candidates = np.flatnonzero(is_allowed & ~is_selected)
        scores = np.abs((u * v) @ problem.X)[candidates] / column_scales[candidates]
        min_pvalue, best_column = significance_level, None
        for j in candidates[np.argsort(-scores)[:_MAX_CANDIDATES]].tolist():
            x = _compute_column_residuals(controls, problem, j)
            if np.sqrt(u @ x**2 / u.sum()) <= _COLLINEARITY_TOLERANCE * column_scales[j]:
                continue
            residuals = v - x * ((u * x) @ v / (u @ x**2))
            target_statistic = _compute_chi_square(tuner, u * x, v, residuals)
            weighted_x = problem.design.apply_weights(x)
            joint_statistic = target_statistic + _compute_chi_square(tuner, weighted_x, psi, psi)
            pvalue = min(chdtrc(1, target_statistic), chdtrc(2, joint_statistic))
            if pvalue < min_pvalue:
                min_pvalue, best_column = pvalue, j
        if best_column is None:
            return
        is_selected[best_column] = True


def _compute_chi_square(tuner: Tuner, x: Array, values: Array, residuals: Array) -> float:
    """Return the square of ``x @ values`` over its variance, as estimated from ``residuals``."""
    groups, counts = tuner.tuned_dependence.groups, tuner.problem.counts
    squares = x**2 if counts is None else x**2 / counts
    if groups is None:
        robust_variance = squares @ residuals**2
    else:
        robust_variance = (np.bincount(groups, x * residuals) ** 2).sum()
    # A rare column's rows are overfitted, so the robust variance alone is too small.
    pooled_variance = squares.sum() * np.average(residuals**2, weights=counts)
    return float((x @ values) ** 2 / max(robust_variance, pooled_variance, 1e-300))


def _refit_columns(tuner: Tuner, is_selected: Array) -> Solution:
    problem = tuner.problem.select_columns(np.flatnonzero(is_selected))
    if problem.design.find_singularity() is not None:
        raise NothingEstimableError(
            "A term in `unpenalized` is collinear with the controls from double selection, so it "
            "has no confidence interval. Remove the collinear columns."
        )
    return solve_problem(problem, tuner.tau)


def _compute_column_residuals(controls: Problem, problem: Problem, j: int) -> Array:
    """Return the least-squares residuals of column j on the ``controls`` and their effects."""
    return controls.compute_least_squares_residuals(problem.select_columns(np.array([j])).X[:, 0])
