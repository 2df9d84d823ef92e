"""A fit that is solved again on a working set of rows, with the other residuals' signs fixed.

Since ``rho_tau(r) = rho_0.5(r) + (tau - 0.5) r``, that is a median regression with a linear term.
"""

import numpy as np

from qrci._solver.solution import Solution
from qrci._typing import Array


class ReducedProblem:
    """One tau's solution, the working set of rows nearest it, and the other rows' dual values."""

    def __init__(self, start: Solution) -> None:
        self.start = self.solution = start
        n, p = start.problem.X.shape
        self.design, self.column_count = start.problem.design, p
        residuals = start.compute_residuals()
        self.working_mask = residuals == 0
        self._dual = start.compute_dual()
        self._distances = np.abs(residuals) / self.design.row_norms
        # About as many residuals as change sign when the fit moves by one standard error.
        self._row_count = int(np.sqrt(n * p * start.tau * (1 - start.tau))) + 2 * p
        self._add_nearest_rows()

    def _add_nearest_rows(self) -> None:
        last = min(self._row_count, len(self.working_mask) - 1)
        self.working_mask[np.argpartition(self._distances, last)[: last + 1]] = True

    def compute_linear_term(self) -> Array:
        """Return the term that makes median regression on the working set solve this tau."""
        slopes = np.where(self.working_mask, self.start.tau - 0.5, self._dual)
        return np.asarray(-self.design.apply_weights(slopes) @ self.design.X)

    def set_solution(self, coef: Array, interpolated: Array, dual: Array, parent: Solution) -> None:
        """Store a solution on the working set, which is all or part of ``parent``."""
        start = self.start
        rows = np.flatnonzero(self.working_mask)[interpolated]
        dual = dual + (start.tau - 0.5)
        self.solution = Solution(start.problem, start.tau, coef, rows, rows, dual, augmented=parent)

    def add_violated_rows(self) -> bool:
        """Expand the working set if a residual outside it changed sign. Return whether one did."""
        residuals = self.start.problem.compute_residuals(self.solution.coef)
        violated = np.flatnonzero((residuals * self._dual < 0) & ~self.working_mask)
        if not len(violated):
            return False
        self.working_mask[violated[np.argsort(self._distances[violated])[: self._row_count]]] = True
        self._row_count += min(self._row_count, 4 * len(violated))
        self._add_nearest_rows()
        return True
