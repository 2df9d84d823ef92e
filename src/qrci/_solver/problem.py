"""The data of one quantile regression problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qrci._solver.design import DenseDesign, Design
from qrci._typing import Array
lazy from qrci._solver.sparse.designs import AbsorbedDesign, SparseDesign

# Above about this many columns, the sparse solver is faster on a factor's dummies or a sparse
# matrix, and a table of their coefficients is too long to read.
MAX_DENSE_COLUMNS = 100


def psi(residuals: Array, tau: float) -> Array:
    """Return ``tau - (residuals < 0)``, the derivative of the check function."""
    indicators = (residuals < 0).astype(float)
    return np.asarray(np.subtract(tau, indicators, out=indicators))


def compute_fitted_values(
    X: Array, levels: tuple[Array, ...], coef: Array, effects: tuple[Array, ...]
) -> Array:
    """Return ``X @ coef``, plus the effect of each row's level in each factor."""
    fitted: Array = X @ coef
    for factor_effects, codes in zip(effects, levels, strict=True):
        fitted += factor_effects[codes]
    return fitted


def compute_fitted_quantiles(
    X: Array, levels: tuple[Array, ...], coef: Array, effects: Sequence[tuple[Array, ...]]
) -> Array:
    """Return the fitted values of K fits on m rows, in an array of shape (K, m)."""
    if not levels:
        return np.asarray(coef @ X.T)
    fits = zip(coef, effects, strict=True)
    return np.array([compute_fitted_values(X, levels, *parameters) for parameters in fits])


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise ``sum(counts * weights * rho(y - X @ b - effects))``. None means all ones.

    X is a dense array or a scipy sparse array. ``levels`` has each row's level code in each
    absorbed factor, numbered from 0 with none unused. Every level has an effect.
    """

    X: Array
    y: Array
    weights: Array | None = None
    counts: Array | None = None
    levels: tuple[Array, ...] = ()

    @cached_property
    def design(self) -> Design:
        """X and the factors, as a dense, absorbed or sparse design."""
        if self.levels:
            return AbsorbedDesign(self.X, self.weights, self.counts, self.levels)
        kind = DenseDesign if isinstance(self.X, np.ndarray) else SparseDesign
        return kind(self.X, self.weights, self.counts)

    @property
    def nobs(self) -> int:
        """The number of observations: the sum of the counts."""
        return len(self.y) if self.counts is None else int(self.counts.sum())

    @property
    def has_parameters(self) -> bool:
        """Whether there is a column or an absorbed factor."""
        return bool(self.X.shape[1] or self.levels)

    def select_rows(self, rows: Array) -> Problem:
        """Return a dense problem restricted to the indices ``rows``."""
        weights, counts = (None if a is None else a[rows] for a in (self.weights, self.counts))
        return Problem(self.design.take_rows(rows), self.y[rows], weights, counts)

    def select_columns(self, columns: Array) -> Problem:
        """Return the problem restricted to ``columns``. A few sparse columns are made dense."""
        densify = len(columns) <= MAX_DENSE_COLUMNS
        return replace(self, X=self.design.take_columns(columns, densify=densify))

    def restrict_to_subspace(self, origin: Array, N: Array) -> Problem:
        """Return the problem in c, for the coefficients ``origin + N c``."""
        return replace(self, X=self.X @ N, y=self.y - self.X @ origin)

    def drop_redundant_columns(self) -> tuple[Problem, Array]:
        """Return the problem without its redundant columns, and the indices of the others."""
        problem = self
        kept = np.arange(self.X.shape[1])
        while problem.has_parameters and (error := problem.design.find_singularity()) is not None:
            kept = np.delete(kept, error.redundant)
            problem = replace(self, X=self.X[:, kept])
        return problem, kept

    def compute_least_squares_residuals(self, values: Array) -> Array:
        """Return the weighted least-squares residuals of ``values`` on the columns and factors."""
        if not self.has_parameters:
            return values
        parameters = self.design.solve_least_squares(values)
        return np.asarray(values - compute_fitted_values(self.X, self.levels, *parameters))

    def compute_residuals(
        self, coef: Array, effects: tuple[Array, ...] = (), rows: slice | None = None
    ) -> Array:
        """Return ``y - X @ coef`` minus each factor's ``effects``, for ``rows`` or all rows."""
        X, y, levels = self.X, self.y, self.levels
        if rows is not None:
            X, y = X[rows], y[rows]
            levels = tuple(codes[rows] for codes in levels)
        fitted = compute_fitted_values(X, levels, coef, effects)
        return np.asarray(np.subtract(y, fitted, out=fitted))


def get_unit_codes(problem: Problem) -> Array:
    """Return each row's level code in the absorbed factor with the most levels."""
    return max(problem.levels, key=np.max)
