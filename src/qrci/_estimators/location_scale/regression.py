"""Least squares with absorbed effects, with its influence, and the correction for a lag."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrci._dependence.codes import cross_codes
from qrci._dependence.effect_counts import RESIDUAL_BIAS_FACTOR
from qrci._solver import Problem
from qrci._solver.problem import compute_fitted_values
from qrci._typing import Array
from qrci.errors import InputError

# Each half needs two periods, or it has no information about the slopes.
_MIN_PERIODS = 4


class LagSplit(NamedTuple):
    """The ``columns`` that are lags of the response, and the factors with the units halved in time.

    ``period_count`` is the mean number of periods in a unit.
    """

    columns: Array
    levels: tuple[Array, ...]
    period_count: float


def split_in_time(problem: Problem, factor_index: int, columns: Array, times: Array) -> LagSplit:
    """Divide each level of one factor into its earlier and its later periods."""
    units = problem.levels[factor_index]
    periods = cross_codes(np.unique(times, return_inverse=True)[1], units)
    sizes = np.bincount(units[np.unique(periods, return_index=True)[1]])
    if (period_count := float(sizes[units].mean())) < _MIN_PERIODS:
        raise InputError(
            f"Correcting the bias from a lag of the response requires {_MIN_PERIODS} periods in a "
            f"unit; the mean is {period_count:.1f}. For the biased fit, pass correct_bias=False."
        )
    is_later = periods - (sizes.cumsum() - sizes)[units] >= sizes[units] // 2
    levels = list(problem.levels)
    levels[factor_index] = cross_codes(is_later.astype(np.intp), units).astype(units.dtype)
    return LagSplit(columns, tuple(levels), period_count)


@dataclass(frozen=True, eq=False)
class Regression:
    """A least-squares fit of ``response`` on the columns and factors of ``problem``."""

    problem: Problem
    response: Array
    coef: Array
    effects: tuple[Array, ...]

    @cached_property
    def fitted(self) -> Array:
        """The fitted values, including the effects."""
        return compute_fitted_values(self.problem.X, self.problem.levels, self.coef, self.effects)

    @cached_property
    def residuals(self) -> Array:
        """The response minus the fitted values."""
        return np.asarray(self.response - self.fitted)

    @cached_property
    def inverse_gram(self) -> Array:
        """The inverse of the weighted Gram matrix of the columns' residuals on the factors."""
        design = self.problem.design
        Z = design.whiten(design.X)
        T = design.whiten(np.eye(len(self.coef)))
        return np.asarray(T @ np.linalg.solve((Z.T * design.loss_weights) @ Z, T.T))

    def compute_influence(self) -> Array:
        """Return each row's contribution to the error of ``coef``, of shape (n, p)."""
        design = self.problem.design
        return np.asarray(
            design.X @ self.inverse_gram * design.apply_weights(self.residuals)[:, None]
        )

    @property
    def residual_bias(self) -> Array:
        """The standard deviation of any bias that remains from a lag."""
        return np.zeros_like(self.coef)


@dataclass(frozen=True, eq=False)
class LagRegression(Regression):
    """The ``whole`` fit, less the change in its lags' coefficients in the fit on ``halves``.

    That is the half-panel jackknife (Dhaene and Jochmans, 2015). ``split_columns`` are the lags'
    indices in ``halves``, and ``sensitivity`` maps their change to that of every coefficient.
    """

    whole: Regression
    halves: Regression
    split: LagSplit
    split_columns: Array
    sensitivity: Array

    def compute_influence(self) -> Array:
        """Return the same combination of the two fits' influences."""
        influence = self.whole.compute_influence()
        halves = self.halves.compute_influence()[:, self.split_columns]
        return np.asarray(
            influence - (halves - influence[:, self.split.columns]) @ self.sensitivity
        )

    @property
    def residual_bias(self) -> Array:
        """A share of the correction."""
        share = RESIDUAL_BIAS_FACTOR / self.split.period_count
        return np.asarray((self.coef - self.whole.coef) * share)


def _solve_least_squares(problem: Problem, response: Array) -> tuple[Array, tuple[Array, ...]]:
    """Return the coefficients and effects that minimise the squares times the loss weights."""
    design = problem.design
    if not design.is_dense:
        return design.solve_least_squares(response)
    # A dense design squares its weights, and solves the normal equations without refinement.
    if problem.weights is not None:
        design = replace(problem, weights=np.sqrt(problem.weights)).design
    coef = design.solve_least_squares(response)[0]
    return coef + design.solve_least_squares(response - problem.X @ coef)[0], ()


def fit_regression(problem: Problem, response: Array, split: LagSplit | None = None) -> Regression:
    """Regress ``response`` on the design, with the correction for any lags in ``split``."""
    return correct_for_lags(
        Regression(problem, response, *_solve_least_squares(problem, response)), split
    )


def correct_for_lags(whole: Regression, split: LagSplit | None) -> Regression:
    """Return the half-panel jackknife of ``whole`` or, without a ``split``, ``whole`` itself."""
    if split is None:
        return whole
    problem, response = whole.problem, whole.response
    split_problem, kept_columns = replace(problem, levels=split.levels).drop_redundant_columns()
    if not np.isin(split.columns, kept_columns).all():
        raise InputError(
            "Correcting the bias from a lag of the response requires it to vary within each half "
            "of a unit's periods. For the biased fit, pass correct_bias=False."
        )
    halves = fit_regression(split_problem, response)
    split_columns = np.searchsorted(kept_columns, split.columns)
    lag_rows = whole.inverse_gram[split.columns]
    sensitivity = np.linalg.solve(lag_rows[:, split.columns], lag_rows)
    coef = whole.coef - (halves.coef[split_columns] - whole.coef[split.columns]) @ sensitivity
    factors = problem.select_columns(np.arange(0)).design
    effects = factors.solve_least_squares(response - problem.X @ coef)[1]
    return LagRegression(
        problem, response, coef, effects, whole, halves, split, split_columns, sensitivity
    )
