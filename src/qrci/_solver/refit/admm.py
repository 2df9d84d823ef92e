"""Approximate refits of a block of draws at once, by Douglas-Rachford splitting (ADMM).

A draw's dual d lies in the box ``weights * [tau - 1, tau]`` and in the subspace ``W'd = 0``. The
weights enter only the box, so all draws share one projection. With a penalty kappa for each row,
the residuals r of the fit, and v starting at the fit's duals times the weights, repeat

    d = clip(v + kappa r)
    theta = inv(W' kappa W) W' (2 d - v)
    v += 1.7 (d - v - kappa W theta)

and theta converges to the draw's change in the coefficients. Single precision suffices. The
iteration runs on the band of rows whose residual may change sign in a draw: the other rows add a
constant to ``W'(2 d - v)``. A row's *spread* is the standard deviation of its fitted value.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci._solver.kernels.admm import update_duals
from qrci._solver.solution import Solution
from qrci._solver.sparse.columns import Columns
from qrci._solver.sparse.normal_equations import NormalEquations
from qrci._typing import Array

# At a residual of 0, kappa is this over the row's spread, so that a typical draw moves the dual
# across most of its box. Values from 0.5 to 1 converge about as fast.
_PENALTY_SCALE = 0.7
# kappa halves at a residual of this many spreads, as the curvature of a smoothed loss would. That
# saves two thirds of the iterations.
_HALF_WIDTH = 1.2
# A spread from a few draws can be far too small, so it is clipped at this fraction of the median.
_MIN_RELATIVE_SPREAD = 0.6
# No draw changes the sign of a residual of this many spreads, and it is within float32's range.
MAX_BAND_WIDTH = 1e10


class AdmmDesign:
    """A problem's columns W in single precision, shared by the iterations at all its taus."""

    def __init__(self, solution: Solution) -> None:
        design, n = solution.problem.design, len(solution.problem.y)
        no_levels = (np.zeros(n, np.int32), 0, sparse.csr_array((n, 0)))
        self.design = design
        self.columns = design.columns or Columns(*no_levels, design, design.loss_weights)
        starts = self.columns.starts
        self._Zt = self.columns.Zt.astype(np.float32)
        indicators = np.ones(starts[-1]), np.arange(starts[-1]), starts
        Dt = sparse.csr_array(indicators, (len(starts) - 1, n))
        self._DSt = sparse.vstack([Dt, self.columns.St], format="csr", dtype=np.float32)
        weights = design.weights
        self._weights = 1 if weights is None else self.columns.sort_rows(weights)[:, None]

    def compute_scores(self, d: Array) -> Array:
        """Return ``W'd``, for a draw in each column of d."""
        return np.vstack([self._DSt @ d, self._Zt @ d])

    def compute_weights(self, counts: Array) -> Array:
        """Return the loss weights for the draws' ``counts``: sorted rows, and a column per draw."""
        weights = self.columns.sort_rows(counts.T) * (self._weights / self.columns.median_weight)
        return np.ascontiguousarray(weights, dtype=np.float32)


class AdmmSolver:
    """The iteration around one solution, given each row's spread.

    The band holds the rows whose residual is within ``band_width`` times their spread, or the
    median spread if that is larger.
    """

    def __init__(
        self, projector: AdmmDesign, solution: Solution, spreads: Array, band_width: float
    ) -> None:
        # A few draws may all miss a rare level's large changes, which its leverage predicts.
        norms = projector.design.row_norms
        scale = _MIN_RELATIVE_SPREAD * compute_median_magnitude(spreads) / norms.mean()
        spreads = np.maximum(spreads, scale * norms)
        self._projector, columns = projector, projector.columns
        self._scale = compute_median_magnitude(spreads)
        r = columns.sort_rows(solution.compute_residuals()) / self._scale
        spreads = columns.sort_rows(spreads) / self._scale
        dual = columns.sort_rows(solution.compute_dual())
        in_band = np.abs(r) <= band_width * spreads.clip(1)
        self._rows = np.flatnonzero(in_band)
        self._band_dual = dual[in_band, None].astype(np.float32)
        self._fixed_dual = np.where(in_band, 0, dual)[:, None].astype(np.float32)
        self._band = columns.select_rows(self._rows)
        r, spreads = r[in_band], spreads[in_band].clip(_MIN_RELATIVE_SPREAD)
        decay = 1 + (r / spreads / _HALF_WIDTH) ** 2
        self._kappa = kappa = _PENALTY_SCALE * columns.u[in_band] / spreads / decay
        box = np.float32(solution.tau - 1), np.float32(solution.tau)
        self._row_terms = (kappa.astype(np.float32), (kappa * r).astype(np.float32), *box)
        self._Zt = self._band.Zt.astype(np.float32)

    def run_iterations(self, weights: Array, checkpoints: Iterable[int]) -> Iterator[Array]:
        """Yield the draws' changes in the coefficients at each iteration in ``checkpoints``."""
        band, Zt, iteration = self._band, self._Zt, 0
        design, design_columns = self._projector.design, self._projector.columns
        L, s, _ = band.sizes
        csr = (band.S.indptr, band.S.indices, band.S.data)
        equations = NormalEquations(band, self._kappa)
        fixed_scores = self._projector.compute_scores(weights * self._fixed_dual)
        equations.cast_to_float32()
        weights = weights[self._rows]
        v = weights * self._band_dual
        buffer = np.empty_like(weights)
        theta = np.zeros_like(fixed_scores)
        for checkpoint in checkpoints:
            for _ in range(iteration, checkpoint):
                scores = fixed_scores.copy()
                np.matmul(Zt.T, theta[L + s :], out=buffer)
                update_duals(band.starts, csr, self._row_terms, weights, theta, v, buffer, scores)
                scores[L + s :] += Zt @ buffer
                theta = np.ascontiguousarray(equations.solve_system(scores), dtype=np.float32)
            iteration = checkpoint
            yield design.extract_coefficients(design_columns, theta).T * self._scale
