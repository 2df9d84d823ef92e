"""A certified optimum, with its residuals, dual values and objective."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qrci._solver.dense.interior_point import run_interior_point
from qrci._solver.problem import Problem, compute_fitted_values, psi
from qrci._typing import Array
from qrci.errors import SolverError


def check_loss(residuals: Array, tau: float) -> Array:
    """Return the check function of each residual."""
    loss: Array = residuals * psi(residuals, tau)
    return loss


def make_certification_error(tau: float, highs_failure: str | None = None) -> SolverError:
    """Return the exception for an uncertified fit, with the reason if HiGHS's last run failed."""
    cause = highs_failure or "the data span more orders of magnitude than double precision resolves"
    return SolverError(
        f"No solution at tau={tau:g} could be certified as optimal: {cause}. Check the data for "
        "fill values, extreme weights and nearly collinear columns."
    )


@dataclass(frozen=True, eq=False)
class Solution:
    """An optimal vertex.

    ``zero_residual_rows`` lists the rows on the fitted hyperplane, in ascending order, and
    ``zero_residual_dual`` their dual values. ``linear`` is the linear term that was minimised with
    the loss. Under a penalty or constraints, ``augmented`` is the solution of the larger problem
    that includes their rows.
    """

    problem: Problem
    tau: float
    coef: Array
    basis: Array
    zero_residual_rows: Array
    zero_residual_dual: Array
    effects: tuple[Array, ...] = ()
    linear: Array | None = None
    augmented: Solution | None = None

    def compute_residuals(self) -> Array:
        """Return the residuals, which are exactly zero on the hyperplane."""
        residuals = self.problem.compute_residuals(self.coef, self.effects)
        residuals[self.zero_residual_rows] = 0
        return residuals

    def compute_weighted_residuals(self) -> Array:
        """Return the residuals multiplied by the weights."""
        weights = self.problem.weights
        return self.compute_residuals() * (1 if weights is None else weights)

    def compute_dual(self) -> Array:
        """Return the rank scores: the dual values, in ``[tau - 1, tau]``."""
        dual = psi(self.compute_residuals(), self.tau)
        dual[self.zero_residual_rows] = self.central_dual
        return dual

    def compute_fitted_difference(self, other: Solution) -> Array:
        """Return the fitted values of ``other`` minus these; exactly 0 where they coincide."""
        problem = self.problem
        effects = tuple(map(np.subtract, other.effects, self.effects, strict=True))
        coef = other.coef - self.coef
        difference = compute_fitted_values(problem.X, problem.levels, coef, effects)
        zero_rows = self.zero_residual_rows, other.zero_residual_rows
        difference[np.intersect1d(*zero_rows, assume_unique=True)] = 0
        # On integer data, the hyperplanes can also intersect at rows with nonzero residuals, where
        # the difference is only rounding error.
        rounding_error = problem.design.bound_rounding_error(abs(other.coef) + abs(self.coef))
        tolerance = np.minimum(rounding_error, 1e-9 * np.abs(difference).mean())
        difference *= np.abs(difference) > tolerance
        return difference

    @property
    def basic_dual(self) -> Array:
        """The dual values of the basic rows, in the order of ``basis``."""
        dual: Array = self.zero_residual_dual[np.searchsorted(self.zero_residual_rows, self.basis)]
        return dual

    @cached_property
    def objective(self) -> float:
        """The minimised loss."""
        loss = check_loss(self.compute_residuals(), self.tau)
        return float(self.problem.design.apply_weights(loss).sum())

    @cached_property
    def central_dual(self) -> Array:
        """Dual values for the zero-residual rows, equal for identical rows.

        With ties, many dual solutions are optimal. The one that a simplex method returns depends on
        the row order, which a rank test would mistake for an effect; this is their analytic centre.
        The sparse solver keeps the values from its interior point, which are already near it.
        """
        design = self.problem.design
        if len(self.zero_residual_rows) == len(self.coef) or self.augmented or not design.is_dense:
            return self.zero_residual_dual
        Zt = design.get_conditioned_rows(self.zero_residual_rows)
        score = -Zt @ self.zero_residual_dual
        residuals = np.zeros(Zt.shape[1])
        center = run_interior_point(Zt, residuals, self.tau, score, max_undecided=-1).dual
        is_feasible = np.abs(Zt @ center + score).max() <= 1e-10 * np.abs(Zt).sum(axis=1).max()
        return center if is_feasible else self.zero_residual_dual
