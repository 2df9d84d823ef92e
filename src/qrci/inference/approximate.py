"""Approximate draws for wide models and absorbed effects, validated in each run by exact refits.

A draw need only be accurate to a small share of a standard error, but too few iterations shrink it.
So the first few draws, the pilots, are refitted exactly, and the iteration runs until it reproduces
them. The pilots cannot reveal a drift of 1%, so all draws run for 50% more iterations, over which
the standard errors must be stable. The draws that change them most, and any outliers, are refitted
exactly until they are. If no iteration count reproduces the pilots, every draw is exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtri

from qrci import _parallel
from qrci._estimators.fit import Fit
from qrci._solver import Solution
from qrci._solver.refit.refitters import RefitterProtocol, create_refitters
from qrci._typing import Array
lazy from qrci._solver.refit.admm import MAX_BAND_WIDTH, AdmmDesign, AdmmSolver

_PILOT_COUNT = 8
# With at most this many draws, the validation would cost about as much as it saves.
_MAX_ALL_EXACT_DRAWS = 4 * _PILOT_COUNT
# Each iteration count is 1.5 times the previous one. Before the first, draws overshoot.
_ITERATION_COUNTS = (40, 60, 90, 135, 200, 300, 450)
# The tolerances on the pilots, relative to each coefficient's spread: the mean error, which raises
# a standard error by 1% if it is random, the largest error, and the error of the mean spread.
_MAX_MEAN_ERROR, _MAX_ERROR, _MAX_SPREAD_ERROR = 0.13, 0.25, 0.02
# The maximum relative change of any standard error in the last third of the iterations.
_MAX_DRIFT = 0.02
# Convergence is slow for large changes of a coefficient that few rows determine. So a draw is an
# outlier if its change, or its change in the last third, is this multiple of the typical one.
_OUTLIER_FACTOR = 5.0
# The bounds on the outlier threshold for the change in the last third, in standard errors.
_MIN_LATE_CHANGE, _MAX_LATE_CHANGE = 0.05, 0.8
# The factor on the thresholds if refitting outliers changes a standard error by _MAX_DRIFT / 2.
_THRESHOLD_SHRINKAGE = 0.7
# A normal change exceeds this many standard deviations once in a billion, or once in 400 if they
# were underestimated by half.
_SCREENING_RADIUS = 6
# A block fills the vector registers and saturates BLAS, but needs a few (n, block size) arrays.
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE, _BLOCK_CELLS = 8, 32, 2**24
# In timings, exact refits are slower from about this many columns.
_MIN_COLUMNS = 60


def should_approximate(fit: Fit) -> bool:
    """Return whether approximate refits of the linear program are faster than exact ones."""
    design = fit.problem.design
    return design.shape[1] >= _MIN_COLUMNS or not design.is_dense


def _compute_spread(changes: Array) -> Array:
    """Return the square root of the sum of squares over the draws."""
    return np.asarray(np.hypot.reduce(changes, axis=0))


@dataclass(frozen=True)
class ApproximateSampler:
    """Computes B draws. ``draw_counts`` returns the replicate weights for a range of indices."""

    draw_counts: Callable[[range], Array]
    B: int
    n_jobs: int | None
    progress: bool | None

    def compute_changes(self, fit: Fit) -> tuple[Array, int] | None:
        """Return the coefficients' changes, of shape (B, K, p), and the count of approximate ones.

        Returns None if all must be exact.
        """
        if self.B <= _MAX_ALL_EXACT_DRAWS:
            return None
        projector = AdmmDesign(fit.solutions[0])
        exact_refitters = create_refitters(fit.solutions, reweighting=True)
        plan, pilots = [], []
        for solution, refitter in zip(fit.solutions, exact_refitters, strict=True):
            indices = range(_PILOT_COUNT)
            exact, fitted_changes = self._refit_exactly(refitter, list(indices), keep_fitted=True)
            weights = projector.compute_weights(self.draw_counts(indices))
            calibration = _calibrate_iterations(projector, solution, weights, exact, fitted_changes)
            if calibration is None:
                return None
            plan.append(calibration)
            pilots.append(exact)
        size = int(np.clip(_BLOCK_CELLS // len(fit.y) // 8 * 8, _MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE))
        blocks = [range(b, min(b + size, self.B)) for b in range(0, self.B, size)]
        job = partial(_approximate_block, projector, plan, self.draw_counts)
        results = _parallel.run_tasks(job, blocks, self.n_jobs, self.progress, "bootstrap")
        earlier, final = np.concatenate(results, axis=1)
        earlier[:_PILOT_COUNT] = final[:_PILOT_COUNT] = np.stack(pilots, axis=1)
        for k, refitter in enumerate(exact_refitters):
            self._refine_draws(refitter, earlier[:, k], final[:, k])
        return final, int((earlier != final).any(axis=(1, 2)).sum())

    def _refit_exactly(
        self, refitter: RefitterProtocol, indices: list[int], *, keep_fitted: bool = False
    ) -> tuple[Array, Array]:
        """Return exact changes of the coefficients and, if ``keep_fitted``, the fitted values."""
        job = partial(_refit_draw, refitter, self.draw_counts, keep_fitted)
        results = _parallel.run_tasks(job, indices, self.n_jobs, self.progress, "exact draws")
        changes, fitted_changes = map(np.vstack, zip(*results, strict=True))
        return changes, fitted_changes

    def _refine_draws(self, refitter: RefitterProtocol, earlier: Array, final: Array) -> None:
        """Replace draws with exact ones, in place, until the standard errors have converged."""
        scale = np.quantile(np.abs(final), 0.8, axis=0) / ndtri(0.9) + 1e-300
        late_change = np.abs(final - earlier)
        late_limit = _OUTLIER_FACTOR * np.quantile(late_change, 0.8, axis=0)
        late_limit = np.clip(late_limit, _MIN_LATE_CHANGE * scale, _MAX_LATE_CHANGE * scale)
        ratios = np.maximum(np.abs(final) / (_OUTLIER_FACTOR * scale), late_change / late_limit)
        outlier_scores, threshold = ratios.max(axis=1), 1.0
        outlier_scores[:_PILOT_COUNT] = 0
        while True:
            outliers = np.flatnonzero(outlier_scores > threshold)
            if not len(indices := np.union1d(outliers, _find_unconverged_draws(earlier, final))):
                return
            previous_spread = _compute_spread(final)
            earlier[indices] = final[indices] = self._refit_exactly(refitter, indices.tolist())[0]
            outlier_scores[indices] = 0
            if np.abs(_compute_spread(final) / previous_spread - 1).max() > _MAX_DRIFT / 2:
                threshold = min(threshold, outlier_scores.max()) * _THRESHOLD_SHRINKAGE


def _find_unconverged_draws(earlier: Array, final: Array) -> Array:
    """Return the two draws that contribute most to each drift that exceeds `_MAX_DRIFT`."""
    spread = _compute_spread(final)
    # Each draw's contribution to the relative change of each standard error.
    contributions = ((final / spread) ** 2 - (earlier / spread) ** 2) / 2
    drift = contributions.sum(axis=0)
    aligned = (contributions * np.sign(drift))[:, np.abs(drift) > _MAX_DRIFT]
    return np.unique(np.argsort(-aligned, axis=0)[:2])


def _refit_draw(
    refitter: RefitterProtocol, draw_counts: Callable[[range], Array], keep_fitted: bool, index: int
) -> tuple[Array, Array]:
    changes, fitted_changes = refitter.compute_fitted_changes(draw_counts(range(index, index + 1)))
    return changes, fitted_changes if keep_fitted else np.empty((1, 0))


def _calibrate_iterations(
    projector: AdmmDesign, solution: Solution, weights: Array, exact: Array, fitted_changes: Array
) -> tuple[AdmmSolver, tuple[int, ...]] | None:
    """Return a solver, the iteration count at which it reproduces ``exact``, and the next count."""
    if not (spread := _compute_spread(exact)).all():
        return None
    fitted_scale = _compute_spread(fitted_changes) / np.sqrt(len(fitted_changes))
    for radius in (_SCREENING_RADIUS, MAX_BAND_WIDTH):
        solver = AdmmSolver(projector, solution, fitted_scale, radius)
        for index, changes in enumerate(solver.run_iterations(weights, _ITERATION_COUNTS[:-1])):
            errors = _compute_spread(changes - exact) / spread
            spread_error = np.mean(_compute_spread(changes) / spread) - 1
            is_accurate = errors.mean() <= _MAX_MEAN_ERROR and errors.max() <= _MAX_ERROR
            if is_accurate and abs(spread_error) <= _MAX_SPREAD_ERROR:
                return solver, _ITERATION_COUNTS[index : index + 2]
    return None


def _approximate_block(
    projector: AdmmDesign,
    plan: list[tuple[AdmmSolver, tuple[int, ...]]],
    draw_counts: Callable[[range], Array],
    block: range,
) -> Array:
    """Return a block's changes at two iteration counts, in an array of shape (2, B, K, p)."""
    weights = projector.compute_weights(draw_counts(block))
    return np.stack(
        [list(solver.run_iterations(weights, iterations)) for solver, iterations in plan], axis=2
    )
