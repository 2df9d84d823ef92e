"""Linear constraints on a lasso, by the exact penalty of `qrci._solver.constraints`.

A sign constraint adds no row: it raises the column's penalty on the forbidden sign above any score
that the column can have. Each *general* constraint is a row whose multiplier is bounded by M, and
it adds that multiple of the row to the columns' scores. The penalised problem is always feasible,
even on a subset of the columns, so column generation applies to it unchanged.
"""

import numpy as np

from qrci._solver import highs
from qrci._solver.constraints import (
    BINDING_TOLERANCE,
    BOUND_GROWTH,
    MAX_BOUND_GROWTHS,
    Constraints,
    estimate_multiplier_bounds,
    require_feasible,
    to_csr_arrays,
)
from qrci._typing import Array


class LassoConstraints:
    """The constraints of one `Lasso`, with the coefficients of infinite penalty fixed at 0.

    ``column_scales`` standardise the columns, and ``max_scores`` bound their absolute scores.

    Attributes
    ----------
    forbidden_signs : ndarray of shape (2, p)
        Masks of the coefficients that cannot be positive, and of those that cannot be negative.
    general : Constraints
        The other constraints, scaled to a largest entry of 1 on the standardised columns.
    """

    def __init__(
        self, constraints: Constraints, penalties: Array, column_scales: Array, max_scores: Array
    ) -> None:
        A, t, is_equality = constraints
        A = A * np.isfinite(penalties)
        self._all = Constraints(A, t, is_equality)
        self._penalties, self._max_scores = penalties, max_scores
        is_zero = ~A.any(axis=1)
        if constraints.find_violated(t)[is_zero].any():
            require_feasible(self._all, max_scores)
        self.forbidden_signs = self._all.find_forbidden_signs()
        A, t, is_equality = self._all.select_rows(~self._all.is_sign & ~is_zero)
        # Scaling by a power of 2 is exact.
        row_scales = np.ldexp(1.0, -np.frexp((np.abs(A) / column_scales).max(axis=1, initial=0))[1])
        self.general = Constraints(A * row_scales[:, None], t * row_scales, is_equality)
        self._growth_count = 0

    def compute_dual_bounds(self, lam: Array) -> tuple[Array, Array]:
        """Return the penalties ``lam`` with the sign constraints added, and M for the others."""
        rows = self.general.rows
        max_scores = self._max_scores + lam[0]
        M = estimate_multiplier_bounds(rows, max_scores) * float(BOUND_GROWTH) ** self._growth_count
        return np.where(self.forbidden_signs, 2 * max_scores + 2 * M @ np.abs(rows), lam), M

    def has_allowed_signs(self, coef: Array) -> bool:
        """Return whether ``coef`` satisfies the sign constraints."""
        return not (self.forbidden_signs & [coef > 0, coef < 0]).any()

    def compute_residuals(self, coef: Array) -> Array:
        """Return the residuals of the general constraints, or 0 where they are rounding error."""
        return self.general.compute_residuals(coef, BINDING_TOLERANCE)

    def is_feasible(self, coef: Array) -> bool:
        """Return whether ``coef`` satisfies all the constraints."""
        is_violated = self.general.find_violated(self.compute_residuals(coef))
        return self.has_allowed_signs(coef) and not is_violated.any()

    def scale_up_bounds(self) -> bool:
        """Increase M after a violation, or raise `Infeasible`. Return False at the limit of M."""
        if not self._growth_count:
            require_feasible(self._all, self._max_scores)
        self._growth_count += 1
        return self._growth_count < MAX_BOUND_GROWTHS

    def minimize_norm(self) -> float:
        """Return the minimum of ``penalties @ abs(b)`` under the constraints, by LP duality."""
        A, t, is_equality = self.general
        if not self.general.find_violated(t).any():
            return 0.0
        is_involved = A.any(axis=0)
        scales = np.abs(A).max(axis=0)[is_involved]
        costs = self._penalties[is_involved] / scales
        cost_unit, target_unit = costs.max() or 1.0, np.abs(t).max()
        upper, lower = np.where(self.forbidden_signs[:, is_involved], np.inf, costs / cost_unit)
        bounds = np.where(is_equality, -np.inf, 0), np.full(len(t), np.inf)
        matrix = to_csr_arrays(A[:, is_involved] / scales)
        optimum = highs.maximize_objective(t / target_unit, bounds, matrix, -lower, upper)
        # The dual is unbounded only if the constraints are infeasible, which the next fit reports.
        return np.inf if optimum is None else float(optimum[1] @ t * cost_unit)
