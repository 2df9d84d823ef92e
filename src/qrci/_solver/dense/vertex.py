"""The hyperplane through p rows, computed to full precision, and its zero-residual rows."""

import numpy as np

from qrci._parallel import iter_row_blocks
from qrci._solver.problem import Problem
from qrci._typing import Array

_EPS = float(np.finfo(float).eps)
# The data, the coefficients, their products and the sum are each rounded once.
_RELATIVE_ERROR = 4 * _EPS
_MAX_REFINEMENTS = 6
_HIGH_BITS_MASK = np.int64(-(2**27))


def _extract_high_bits(values: Array) -> Array:
    """Return each float truncated to 26 bits. The product of two such numbers is exact."""
    return (values.view(np.int64) & _HIGH_BITS_MASK).view(float)


class Vertex:
    """The coefficients that interpolate the rows ``basis``; exact only after `refine_coef`.

    Attributes
    ----------
    inverse
        The inverse of the basis's conditioned rows, which are the columns of ``Zt``.
    magnitudes
        The sum of the absolute terms in each basic row's residual, set by `refine_coef`.
    """

    def __init__(self, problem: Problem, basis: Array, Zt: Array) -> None:
        self.problem, self.basis = problem, basis
        self.inverse = np.linalg.inv(Zt.T)
        self._y = problem.y[basis] * problem.design.loss_weights[basis]
        self.coef = problem.design.T @ (self.inverse @ self._y)

    def refine_coef(self) -> bool:
        """Apply iterative refinement, and return whether the coefficients are then exact."""
        design = self.problem.design
        abs_X = np.abs(design.take_rows(self.basis)) * design.loss_weights[self.basis, None]
        # Rounding the data by eps changes the coefficients by up to eps |inv(X)| magnitudes. The
        # product with T and the inverse errs by up to a few eps |T| |inverse| times its argument.
        sensitivity = np.abs(design.T @ self.inverse)
        amplification = np.abs(design.T) @ np.abs(self.inverse)
        residuals = self.compute_precise_residuals(self.basis)
        for _ in range(_MAX_REFINEMENTS):
            self.coef += design.T @ (self.inverse @ residuals)
            self.magnitudes = abs_X @ np.abs(self.coef) + np.abs(self._y)
            # A coefficient is zero if it is within the correction's rounding error, or far within
            # the data's.
            zero_tolerance = _EPS * (
                100 * amplification @ np.abs(residuals) + 0.01 * sensitivity @ self.magnitudes
            )
            self.coef[np.abs(self.coef) < zero_tolerance] = 0
            residuals = self.compute_precise_residuals(self.basis)
            # Correctly rounded coefficients still leave residuals of up to eps * magnitudes.
            residuals[np.abs(residuals) <= 2 * _EPS * self.magnitudes] = 0
            if not residuals.any():
                return True
        return False

    def compute_precise_residuals(self, rows: Array) -> Array:
        """Return the weighted residuals of ``rows``, computed with 26 extra bits of precision.

        Not every platform has an extended float type, so this is a compensated dot product
        (Rump, Ogita and Oishi, 2008).
        """
        X = self.problem.design.take_rows(rows)
        coef = self.coef
        ones = np.ones(len(self.coef))
        X_high, coef_high = _extract_high_bits(X), _extract_high_bits(coef)
        products = X_high * coef_high
        # Rounded to multiples of this number's last digit, the products sum exactly.
        offset = (np.abs(products) @ (4 * ones))[:, None]
        rounded = (products + offset) - offset
        remainder = (products - rounded) @ ones + (X - X_high) @ coef + X_high @ (coef - coef_high)
        residuals: Array = (self.problem.y[rows] - rounded @ ones) - remainder
        return residuals * self.problem.design.loss_weights[rows]

    def bound_rounding_error(self) -> float:
        """Return an upper bound on any row's tolerance in `is_zero_residual`, over its norm."""
        magnitude = 2 * (np.abs(self.problem.design.factors[0]) @ np.abs(self.coef)).sum()
        return float(_RELATIVE_ERROR * (magnitude + (np.abs(self.inverse) @ self.magnitudes).sum()))

    def is_zero_residual(self, rows: Array, residuals: Array, error_bound: float) -> Array:
        """Return a mask of the ``residuals`` that are within the rounding error of the data.

        A row is a linear combination of the basic rows, so its residual has the rounding error of
        its terms, ``|x| |b| + |y|``, plus that combination of theirs. ``error_bound`` screens out
        most rows.
        """
        problem, design = self.problem, self.problem.design
        is_zero = residuals == 0
        is_small = np.abs(residuals) <= error_bound * design.row_norm_bounds[rows]
        [candidates] = (~is_zero & is_small).nonzero()
        for block in iter_row_blocks(len(candidates), len(self.basis)):
            indices = candidates[block]
            block_rows = rows[indices]
            coordinates = np.abs(design.get_conditioned_rows(block_rows).T @ self.inverse)
            coordinates[coordinates < 1e-9 * coordinates.max(axis=1, keepdims=True)] = 0
            magnitudes = np.abs(problem.X[block_rows]) @ np.abs(self.coef)
            magnitudes += np.abs(problem.y[block_rows])
            magnitudes += coordinates @ self.magnitudes / design.loss_weights[block_rows]
            is_zero[indices] = np.abs(residuals[indices]) <= _RELATIVE_ERROR * magnitudes
        return np.asarray(is_zero)
