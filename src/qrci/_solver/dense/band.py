"""A trial hyperplane, and the band of rows near it."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from qrci._parallel import map_row_blocks
from qrci._solver.problem import Problem
from qrci._typing import Array

# A band's width is estimated from a sample of the distances, with about this many inside the band.
_SAMPLES_IN_BAND = 100
# In a homogeneous design, a step rarely changes a residual by more than this multiple of the root
# mean square change.
_MAX_RELATIVE_CHANGE = 5


class Band(NamedTuple):
    """The rows within ``width`` of a hyperplane, their residuals, and the other rows' score."""

    rows: Array
    Zt: Array
    residuals: Array
    width: float
    outside_score: Array


def compute_tie_tolerance(sorted_distances: Array) -> float:
    """Return the distance from a trial hyperplane within which a residual counts as zero."""
    return float(1e-8 * sorted_distances[int(0.95 * len(sorted_distances))])


class Hyperplane:
    """Trial coefficients, with each row's residual sign and distance, and the resulting score.

    A distance is the absolute residual divided by the row's approximate norm.
    """

    def __init__(self, problem: Problem, tau: float, coef: Array) -> None:
        self.problem, self.tau = problem, tau
        self.row_norms = problem.design.approximate_row_norms
        self.is_below: Array = np.empty(len(problem.y), dtype=bool)
        self.distances: Array = np.empty(len(problem.y))
        self.set_coef(coef)

    def set_coef(self, coef: Array) -> None:
        """Set the coefficients, and update the signs, distances and score in one pass."""
        self.coef = coef
        block_scores = map_row_blocks(self._update_block, *self.problem.X.shape)
        self._score = self.problem.design.whiten(reduce(np.add, block_scores))

    def _update_block(self, rows: slice) -> Array:
        """Update ``rows`` while they are in the CPU cache, and return their part of the score."""
        r = self.problem.compute_residuals(self.coef, rows=rows)
        is_below = np.less(r, 0, out=self.is_below[rows])
        np.divide(np.abs(r, out=r), self.row_norms[rows], out=self.distances[rows])
        return self.problem.design.sum_weighted_rows(rows, np.subtract(self.tau, is_below, out=r))

    def convert_to_psi(self) -> Array:
        """Return psi at each residual, overwriting ``distances``."""
        return np.asarray(np.subtract(self.tau, self.is_below, out=self.distances))

    def select_band(self, size: int, extra_rows: Array | None = None) -> Band:
        """Select about ``size`` nearest rows, plus all zero-residual rows and ``extra_rows``."""
        n = len(self.distances)
        sample = np.sort(self.distances[:: size // _SAMPLES_IN_BAND | 1])
        tolerance = compute_tie_tolerance(sample)
        tie_count = int(sample.searchsorted(tolerance, side="right"))
        width = sample[min(tie_count + size * len(sample) // n, len(sample) - 1)]
        is_inside = self.distances <= width
        if extra_rows is not None:
            is_inside[extra_rows] = True
        [rows] = is_inside.nonzero()
        Zt = self.problem.design.get_conditioned_rows(rows)
        is_below, distances = self.is_below[rows], self.distances[rows]
        signed_distances = np.where(is_below, -distances, distances) * (distances > tolerance)
        residuals = signed_distances * self.row_norms[rows]
        return Band(rows, Zt, residuals, width, self._score - Zt @ (self.tau - is_below))

    def find_crossed_rows(self, band: Band, step: Array) -> Array:
        """Return the rows outside ``band`` whose residuals change sign along ``step``.

        If they outnumber the band's rows, only that many are returned: those crossed first.
        """
        problem, design = self.problem, self.problem.design
        coef = self.coef + design.T @ step
        margin = max(_MAX_RELATIVE_CHANGE**2 / len(step), 1) if design.is_homogeneous else 1
        is_reachable = self.distances <= np.sqrt(margin * (step @ step))
        is_reachable[band.rows] = False
        [rows] = is_reachable.nonzero()
        # Gathering one row costs about as much as reading 16 sequentially.
        if 16 * len(rows) < len(is_reachable):
            residuals = problem.y[rows] - design.take_rows(rows) @ coef
        else:
            residuals = problem.compute_residuals(coef)[rows]
        is_crossed = (residuals < 0) != self.is_below[rows]
        rows = rows[is_crossed]
        if len(rows) > (max_count := len(band.rows)):
            initial_magnitudes = self.distances[rows] * self.row_norms[rows]
            overshoots = np.abs(residuals[is_crossed]) / initial_magnitudes
            rows = rows[np.argpartition(-overshoots, max_count)[:max_count]]
        return np.asarray(rows)
