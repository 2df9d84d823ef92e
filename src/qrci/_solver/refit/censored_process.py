"""The quantile process of a right-censored response, by a kernel with a HiGHS fallback."""

import numpy as np

from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci._solver.problem import Problem
from qrci._solver.refit.refitters import NormalizedDesign, generate_jitter, solve_with_highs
from qrci._solver.status import FAILED
from qrci._typing import Array
lazy from qrci._solver.kernels import censored_process as kernel

# The trapezoid rule leaves an error of order 1e-4 in tau at steps of 0.01, which is below the
# sampling error of a million rows. The first point removes the rows censored before any event.
GRID = np.array([0.0001, *np.arange(1, 100) / 100, 0.999, 0.9999])
# A tau this close to a grid point, such as 1 - 0.3, is that point.
TAU_DECIMALS = 12
# A censored row is tied with the fit, and so at risk, within this share of a typical residual.
_TIE_TOLERANCE = 1e-9
# The rounding error of a residual, relative to a typical response, with a margin for the solve.
_ROUNDING_ERROR = 1e-13
# Tuned by timing: the kernel's first working set is this multiple of sqrt(n p), the order of the
# number of signs that an extrapolated start gets wrong, plus twice the rows that a step crosses. Up
# to the second number of those for each column, pivoting on from the last vertex is faster.
_WORKING_SET_FACTOR, _MAX_WARM_CROSSINGS = 1.4, 3
# Clipping at this many median absolute residuals changes few rows unless there are outliers.
_CLIPPING_FACTOR = 10


def _find_center(problem: Problem, rounding_error: float) -> Array:
    """Return least-squares coefficients, refitted on clipped residuals while those shrink.

    The kernel's tolerance is relative to the distance from them, which an outlier would inflate.
    """
    coef, limit = np.zeros(problem.X.shape[1]), np.inf
    residuals = problem.y
    while True:
        coef += problem.design.solve_least_squares(residuals.clip(-limit, limit))[0]
        residuals, previous_limit = problem.compute_residuals(coef), limit
        limit = _CLIPPING_FACTOR * compute_median_magnitude(residuals)
        if not rounding_error < limit < min(previous_limit / 2, np.abs(residuals).max()):
            return coef


class CensoredProcess:
    """Solves Peng and Huang's equations for ``problem``, under any weights on its rows.

    Raises `SingularDesignError` if the columns are collinear on the rows in ``is_event``.
    """

    def __init__(self, problem: Problem, is_event: Array) -> None:
        # A row of zeros is in no equation, and is infinitely far from every fit.
        self.event_rows = np.flatnonzero(is_event & problem.X.any(axis=1))
        self.censored_rows = np.flatnonzero(~is_event)
        events = problem.select_rows(self.event_rows)
        events.design.factorize_columns()
        rounding_error = _ROUNDING_ERROR * compute_median_magnitude(events.y)
        self.design, self.center = problem.design, _find_center(events, rounding_error)
        event_count, p = events.X.shape
        Zt, self.norms = NormalizedDesign(problem).Zt, problem.design.row_norms
        residuals = problem.compute_residuals(self.center)
        r = residuals / self.norms
        self.event_Zt, self.event_r = Zt.take(self.event_rows, axis=1), r[self.event_rows]
        is_off_center = np.abs(residuals[self.event_rows]) > rounding_error
        width = compute_median_magnitude(self.event_r[is_off_center])
        r += _TIE_TOLERANCE * width * is_off_center.any() + rounding_error / self.norms
        self.censored_Zt, self.censored_r = (x.take(self.censored_rows, axis=-1) for x in (Zt, r))
        crossing_count = event_count // 100
        self.settings = (
            self.event_r + generate_jitter(event_count, width, event_count * p),
            problem.design.tie_break.copy(),
            float(np.sqrt(p / problem.design.nobs)),
            int(_WORKING_SET_FACTOR * np.sqrt(event_count * p)) + p + 2 * crossing_count,
            crossing_count <= _MAX_WARM_CROSSINGS * p,
        )

    def solve_taus(self, taus: Array, weights: Array) -> Array:
        """Return the (B, K, p) coefficients for (B, n) weights; NaN at a tau that is unidentified.

        A tau between grid points branches from the one before it, so no tau affects another.
        """
        taus = taus.round(TAU_DECIMALS)
        all_taus = np.union1d(taus, GRID[taus.max() > GRID])
        is_grid = GRID[GRID.searchsorted(all_taus).clip(max=len(GRID) - 1)] == all_taus
        u = weights * self.norms
        event_u, censored_u = u.take(self.event_rows, axis=1), u.take(self.censored_rows, axis=1)
        steps = np.full((len(u), len(all_taus), len(self.center)), np.nan)
        pending = np.arange(len(u))
        while len(pending):
            stops, statuses, scores = kernel.trace_processes(
                kernel.Rows(self.event_Zt, self.event_r, event_u[pending]),
                kernel.Rows(self.censored_Zt, self.censored_r, censored_u[pending]),
                all_taus,
                is_grid,
                kernel.Settings(*self.settings),
                pending_steps := steps[pending],
            )
            steps[pending], retries = pending_steps, []
            for index in np.flatnonzero(statuses == FAILED).tolist():
                b, k = pending[index], stops[index]
                arguments = self.event_Zt, self.event_r, event_u[b], all_taus[k], -scores[index]
                if (solution := solve_with_highs(*arguments)[1]) is not None:
                    steps[b, k] = solution.coef
                    retries.append(b)
            pending = np.array(retries, dtype=np.intp)
        return self.center + self.design.to_coefficients(steps[:, all_taus.searchsorted(taus)])
