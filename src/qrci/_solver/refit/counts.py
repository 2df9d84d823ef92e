"""The check loss of a jittered count, integrated over the jitter: its minimiser and its refits."""

from functools import cached_property

import numpy as np

from qrci._solver.problem import Problem
from qrci._typing import Array
from qrci.errors import SolverError
lazy from qrci._solver.kernels import expected_loss

# Machado and Santos Silva's lower bound on ``y + U - tau``, which keeps its logarithm finite.
FLOOR = 1e-5
# One Newton step changes a typical row's fitted logarithm by at most this, which is about the
# distance from FLOOR to a count of 1.
_MAX_LOG_CHANGE = 10
# The whitened Gram matrix has the eigenvalues 1, so one below this is rounding error.
_RANK_TOLERANCE = 1e-12
# A difference quotient over a narrower band of logarithms would be mostly rounding error.
_MIN_BAND_WIDTH = 1e-12


class CountProblem:
    """A problem whose response is a count, with the ``offsets`` of its linear predictor.

    ``whitened_Xt`` has a column for each row, and ``weights`` are the loss weights.
    """

    def __init__(self, problem: Problem, offsets: Array) -> None:
        self.problem, self.offsets, self.design = problem, offsets, problem.design
        self.whitened_Xt: Array = np.ascontiguousarray(self.design.T.T @ self.design.X.T)
        self.weights = np.array(self.design.loss_weights, dtype=float)
        self.sampling_weights = self.weights / (1 if problem.counts is None else problem.counts)
        # The norm of a step that changes a typical row's fitted value by at most 1.
        self.unit_step = float(np.sqrt(self.weights @ self.sampling_weights / self.design.rank))

    def compute_gram(self, values: Array) -> Array:
        """Return ``sum(weights * values * z z')`` over the whitened rows z."""
        rows = np.flatnonzero(values != 0)
        Zt = self.whitened_Xt.take(rows, axis=1)
        return np.asarray((Zt * (self.weights[rows] * values[rows])) @ Zt.T)

    def find_null_steps(self, row_mask: Array) -> Array:
        """Return orthonormal steps, in rows, that change no positive count's fit in the mask."""
        gram = self.compute_gram(self.sampling_weights * (row_mask & (self.problem.y > 0)))
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        return np.asarray(eigenvectors.T[eigenvalues < _RANK_TOLERANCE])

    @cached_property
    def null_steps(self) -> Array:
        """The steps along which only counts of zero determine the loss."""
        return self.find_null_steps(self.weights > 0)

    @cached_property
    def initial_step(self) -> Array:
        """The least-squares fit of the logarithm, with the jitter at its mean."""
        response = np.log(self.problem.y + 0.5) - self.offsets
        return np.asarray(self.whitened_Xt @ (self.weights * self.sampling_weights * response))


class IntegratedFit:
    """The minimiser of the integrated loss at one tau, as a whitened ``step`` from zero.

    The integral is finite without `FLOOR`, which is therefore omitted. ``fitted`` has each row's
    linear predictor, and ``probabilities`` the probability over the jitter that it is below that.
    """

    def __init__(self, counts: CountProblem, tau: float, start: Array) -> None:
        self.counts, self.tau = counts, tau
        self.fitted: Array = start @ counts.whitened_Xt + counts.offsets
        self.step: Array = start + self.solve_refits(counts.weights[None])[0]
        if np.isnan(self.step).any():
            raise SolverError(
                f"The fit of the counts at tau={tau:g} did not converge. Check the data for fill "
                "values, extreme weights and nearly collinear columns."
            )
        self.fitted = self.step @ counts.whitened_Xt + counts.offsets
        self.probabilities = self._compute_probabilities(self.fitted)

    def _compute_probabilities(self, fitted: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray((self.tau + np.exp(fitted) - self.counts.problem.y).clip(0, 1))

    @cached_property
    def inverse_hessian(self) -> Array:
        """The pseudo-inverse of the loss's Hessian in the step, on the rows above `FLOOR`.

        A row contributes only if its jitter can reach the fit. With large counts too few can, and
        the Hessian is averaged over the band of fits that reaches ``sqrt(n p)`` rows.
        """
        (p, n), F, fitted = self.counts.whitened_Xt.shape, self.probabilities, self.fitted
        is_inside, band_size = (F > 0) & (F < 1), min(int(np.sqrt(n * p)), n - 1)
        if np.count_nonzero(is_inside) >= band_size:
            densities = np.exp(np.where(is_inside, fitted, -np.inf))
        else:
            lower, upper = self.compute_bounds(0)
            width = np.partition(np.maximum(lower, -upper), band_size)[band_size]
            width = max(width, _MIN_BAND_WIDTH)
            high, low = map(self._compute_probabilities, (fitted + width, fitted - width))
            densities = (high - low) / (2 * width)
        hessian = self.counts.compute_gram(densities * (fitted > np.log(FLOOR)))
        return np.asarray(np.linalg.pinv(hessian, _RANK_TOLERANCE, hermitian=True))

    def compute_bounds(self, floor: float) -> tuple[Array, Array]:
        """Return the range of each row's residual over the jitter."""
        shifted = self.counts.problem.y - self.tau
        with np.errstate(divide="ignore"):
            lower, upper = (np.log(np.maximum(x, floor)) for x in (shifted, shifted + 1))
        return lower - self.fitted, upper - self.fitted

    def solve_refits(self, weights: Array) -> Array:
        """Return the change in the step for each row of ``weights``; NaN without convergence."""
        Zt, damping = self.counts.whitened_Xt, 1 / (_MAX_LOG_CHANGE * self.counts.unit_step)
        rows = expected_loss.Rows(*self.compute_bounds(0), self.counts.problem.y + (1 - self.tau))
        weights = np.require(weights, float, ["C", "W"])
        return expected_loss.minimize_expected_loss(Zt, rows, weights, self.tau, damping)
