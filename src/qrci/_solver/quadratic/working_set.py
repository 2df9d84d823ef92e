"""One tau's state: whitened coordinates, the current fit, and the band of rows near it."""

import numpy as np
from scipy.linalg import lapack

from qrci._solver.problem import compute_fitted_values, psi
from qrci._solver.quadratic.gram import (
    CHUNK_ROWS,
    EPSILON,
    RowBlock,
    diagonalize_penalty,
    factorize_cholesky,
    iterate_chunks,
)
from qrci._solver.quadratic.problem import QuadraticProblem, QuadraticSolution
from qrci._solver.solution import check_loss
from qrci._typing import Array

# The dual bound of an inequality, over the square root of the loss unit. It is never approached.
INFINITE_BOUND = 1e40
# Tolerances ignore the part of a residual above this multiple of the median deviation of y.
_OUTLIER_RATIO = 1e3
# A residual below this fraction of their mean magnitude is reported as 0.
_ZERO_TOLERANCE = 1e-9
# The relative error of a penalty's computed null space.
_NULL_SPACE_TOLERANCE = 1e-11


def _find_middle_value(values: Array, default: float = 0.0) -> float:
    """Return the upper median, or ``default`` if ``values`` is empty."""
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle]) if len(values) else default


class WorkingSet:
    """A fit with the coefficients ``center + T x`` and the effects ``centers + scales * u``.

    T and the scales whiten the normal matrix, so tolerances do not depend on any units. Only the
    rows in ``band`` (None for all) are iterated on; the others keep the sign of their residuals.
    """

    def __init__(self, problem: QuadraticProblem, tau: float, start: QuadraticSolution | None):
        self.problem, self.tau = problem, tau
        X, y, weights = problem.X, problem.y, problem.weights
        self.targets = self._subtract_fitted(problem.center, problem.effect_centers)
        self.rounding_error = 8 * EPSILON * (np.abs(y) + np.abs(self.targets))
        deviations = np.abs(y - _find_middle_value(y))
        self.outlier_bound = _OUTLIER_RATIO * _find_middle_value(deviations[deviations > 0], np.inf)
        if start is None:
            location = _find_middle_value(self.targets)
            self.residuals = self.targets - location
        else:
            self.residuals = self._subtract_fitted(start.coef, start.effects)
        magnitudes = np.minimum(np.abs(self.residuals) + self.rounding_error, self.outlier_bound)
        self.loss_unit = float(weights @ magnitudes) / len(y) or 1.0
        q = weights**2 / self.loss_unit
        T, inverse_T, rank = diagonalize_penalty(problem.penalty)
        factor = self._factorize_gram(T, rank, q)
        inverse_factor = lapack.dtrtri(factor)[0]
        self.T, self.penalty_root = T @ inverse_factor, inverse_factor[:rank]
        self.scales = [
            1 / np.sqrt(np.bincount(codes, q, len(centers)) + penalty)
            for codes, centers, penalty in zip(
                problem.levels, problem.effect_centers, problem.level_penalties, strict=True
            )
        ]
        if start is None:
            clipped = location + self.residuals.clip(-self.outlier_bound, self.outlier_bound)
            self.x = (q * clipped) @ X @ self.T
            self.set_parameters(self.x, [np.zeros(len(scales)) for scales in self.scales])
        else:
            self.x = factor @ (inverse_T @ (start.coef - problem.center))
            effects = zip(start.effects, problem.effect_centers, self.scales, strict=True)
            self.u = [(values - centers) / scales for values, centers, scales in effects]
        self.band: Array | None = None
        self.dual = psi(self.residuals, tau)
        self._build_extra_rows(T, rank, inverse_factor)

    def _subtract_fitted(self, coef: Array, effects: tuple[Array, ...]) -> Array:
        problem = self.problem
        return np.asarray(
            problem.y - compute_fitted_values(problem.X, problem.levels, coef, effects)
        )

    def _factorize_gram(self, T: Array, rank: int, q: Array) -> Array:
        """Return the normal matrix's Cholesky factor, in the penalty's diagonal coordinates."""
        problem, p = self.problem, len(T)
        gram = np.diag((np.arange(p) < rank).astype(float))
        RowBlock(problem.X, slice(0, p), None, T).add_gram(gram, np.empty(0), q)
        if problem.absolute_rows is not None:
            # These rows may be all that identifies a direction; each counts as one observation.
            rows = problem.absolute_rows @ T
            sizes = np.square(rows) @ (1 / np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
            gram += rows.T @ (rows / np.maximum(sizes * len(q), self.loss_unit)[:, None])
        return factorize_cholesky(gram, gram.diagonal())

    def _build_extra_rows(self, T: Array, rank: int, inverse_factor: Array) -> None:
        """Set the absolute rows and inequalities, with unit norm, and their targets and bounds."""
        problem = self.problem
        absolute, inequalities = (
            np.empty((0, len(self.T))) if rows is None else rows[rows.any(axis=1)]
            for rows in (problem.absolute_rows, problem.inequalities)
        )
        rows = np.vstack([absolute, inequalities])
        whitened = rows @ T
        # A row that vanishes on the penalty's null space must do so exactly. Otherwise huge
        # coefficients there could satisfy it through rounding error, to avoid a huge penalty.
        errors = _NULL_SPACE_TOLERANCE * (np.abs(rows) @ np.abs(T[:, rank:]))
        whitened[:, rank:] *= np.abs(whitened[:, rank:]) > errors
        whitened = whitened @ inverse_factor
        norms = np.linalg.norm(whitened, axis=1)
        self.extra_rows = whitened / norms[:, None]
        self.extra_targets = -(rows @ problem.center) / norms
        is_absolute = np.arange(len(rows)) < len(absolute)
        self.extra_lower = -norms * is_absolute
        self.extra_upper = np.where(is_absolute, norms, INFINITE_BOUND * np.sqrt(self.loss_unit))

    def set_parameters(self, x: Array, u: list[Array]) -> None:
        """Move the fit, and update the residuals of all rows."""
        self.x, self.u = x, u
        effects = tuple(map(np.multiply, self.scales, u, strict=True))
        fitted = compute_fitted_values(self.problem.X, self.problem.levels, self.T @ x, effects)
        self.residuals = self.targets - fitted

    def get_parameters(self) -> tuple[Array, tuple[Array, ...]]:
        """Return the coefficients and effects, in the problem's coordinates."""
        effects = zip(self.problem.effect_centers, self.scales, self.u, strict=True)
        coef = self.problem.center + self.T @ self.x
        return coef, tuple(centers + scales * u for centers, scales, u in effects)

    def compute_mean_deviation(self) -> float:
        """Return the mean absolute residual, with outliers clipped."""
        return float(np.minimum(np.abs(self.residuals), self.outlier_bound).mean())

    def compute_loss(self, bound: float = np.inf) -> float:
        """Return the weighted check loss of the residuals, clipped at ``bound``."""
        return float(
            self.problem.weights @ check_loss(self.residuals.clip(-bound, bound), self.tau)
        )

    def compute_quadratic_penalty(self) -> float:
        """Return the quadratic penalty on the coefficients and the effects."""
        squares = np.square(self.penalty_root @ self.x).sum()
        factors = zip(self.problem.level_penalties, self.scales, self.u, strict=True)
        squares += sum(penalty * np.square(scales * u).sum() for penalty, scales, u in factors)
        return float(squares / 2)

    def compute_absolute_penalty(self, feasibility: float) -> float:
        """Return the sum over the absolute rows, whose values below ``feasibility`` count as 0."""
        magnitudes = np.abs(self.extra_targets - self.extra_rows @ self.x)
        return float(-self.extra_lower @ (magnitudes * (magnitudes > feasibility)))

    def build_solution(self, feasibility: float, gap: float) -> QuadraticSolution:
        """Return the current fit. Residuals within the solver's precision become exactly 0."""
        precision = _ZERO_TOLERANCE * self.compute_mean_deviation() + self.rounding_error
        residuals = np.where(np.abs(self.residuals) > precision, self.residuals, 0)
        objective = self.compute_loss() + self.compute_quadratic_penalty()
        objective += self.compute_absolute_penalty(feasibility)
        return QuadraticSolution(
            *self.get_parameters(), residuals, self.dual.copy(), objective, gap
        )

    def compute_distances(self) -> Array:
        """Return each absolute residual, relative to the standard error of its fitted value."""
        variances = np.empty(len(self.residuals))
        for rows in iterate_chunks(len(variances)):
            whitened = self.problem.X[rows] @ self.T
            variances[rows] = np.einsum("ij,ij->i", whitened, whitened)
        for codes, scales in zip(self.problem.levels, self.scales, strict=True):
            variances += np.square(scales)[codes]
        return np.asarray(np.abs(self.residuals) / np.sqrt(np.maximum(variances, 1e-300)))

    def select_band(self, size: int) -> None:
        """Select the ``size`` rows nearest the fit, or all rows if that saves little."""
        n = len(self.residuals)
        self.band = None
        if n > CHUNK_ROWS and 3 * size < n:
            distances = self.compute_distances()
            # Tied rows are kept together, since their dual values balance each other.
            is_near = distances <= np.partition(distances, size)[size]
            is_near |= np.abs(self.residuals) <= 1e3 * self.rounding_error
            self.set_band(np.flatnonzero(is_near))
            self.dual = psi(self.residuals, self.tau)

    def set_band(self, rows: Array) -> None:
        """Iterate on ``rows``, or on all rows if a copy of these would be a large part of X."""
        self.band = rows if 2 * len(rows) < len(self.residuals) else None

    def find_sign_changes(self) -> Array:
        """Return the rows outside the band whose residuals contradict their dual values."""
        if self.band is None:
            return np.empty(0, dtype=np.intp)
        has_changed = self.residuals * self.dual < 0
        has_changed[self.band] = False
        return np.flatnonzero(has_changed)
