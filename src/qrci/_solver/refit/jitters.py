"""Exact fits of jittered counts, each warm-started from the minimiser of their expected loss."""

import numpy as np

from qrci import _parallel
from qrci._solver.refit.counts import FLOOR, CountProblem, IntegratedFit
from qrci._solver.refit.refitters import generate_jitter, solve_with_highs
from qrci._solver.solution import make_certification_error
from qrci._solver.status import SOLVED
from qrci._solver.tie_break import build_fixed_direction
from qrci._typing import Array
lazy from qrci._solver.kernels import simplex

# Frequency weights are expanded to about this many observations at most. Beyond it, several
# observations of a row share a jitter.
_MAX_EXPANDED_ROWS = 100_000
# Tuned by timing; they affect only the speed. A block of jitters fits in the CPU cache. The band is
# this multiple of the root mean square step, and the kernel's first working set is the last
# multiple of the number of signs that a Newton step gets wrong.
_BLOCK_CELLS, _RADIUS_FACTOR, _WORKING_SET_FACTOR = 2**15, 4, 5


class Jitters:
    """``count`` uniform jitters for each observation, one in each of ``count`` equal strata.

    Observation i is the problem's row ``rows[i]``, with the loss weight ``weights[i]``. The random
    numbers are assigned in the order of the rows' values, so the row order has no effect.
    """

    def __init__(self, counts: CountProblem, count: int, seed: int) -> None:
        problem, Zt = counts.problem, counts.whitened_Xt
        self.count = count
        self.repeats = np.ones(len(problem.y)) if problem.counts is None else problem.counts
        self.copies = np.ceil(self.repeats * min(_MAX_EXPANDED_ROWS / problem.nobs, 1))
        self.rows: Array = np.repeat(np.arange(len(problem.y)), self.copies.astype(np.int64))
        self.weights: Array = (counts.weights / self.copies)[self.rows]
        # A generic combination of a row's values, each on a scale that is independent of units.
        largest_weight = counts.sampling_weights.max()
        key = build_fixed_direction(len(Zt)) @ Zt * largest_weight + np.log1p(problem.y)
        key += np.e * counts.offsets + np.pi * counts.sampling_weights / largest_weight
        rng, positions = _parallel.create_rng(seed), np.empty(len(self.rows))
        positions[np.argsort(key[self.rows])] = rng.random(len(self.rows)) * count
        # Each observation cycles through one permutation of the strata from its own start.
        self._strata = np.tile(rng.permutation(count), 2).astype(float)
        self._starts = positions.astype(np.int64)
        self._fractions = positions - self._starts

    def compute_uniforms(self, draws: Array, observations: Array) -> Array:
        """Return the jitters of ``observations``, in a row for each of ``draws``."""
        uniforms = self._strata.take(draws[:, None] + self._starts[observations])
        uniforms += self._fractions[observations]
        return np.asarray(np.divide(uniforms, self.count, out=uniforms))

    def compute_score_errors(self, fit: IntegratedFit) -> Array:
        """Return each row's mean score over its jitters, less the score's integral."""
        scaled = self.count * fit.probabilities[self.rows]
        errors = (scaled - np.ceil(scaled - self._fractions)) / self.count
        return np.asarray(
            np.bincount(self.rows, errors) / self.copies * (fit.fitted > np.log(FLOOR))
        )


class _BandSolver:
    """Fits jitters on the observations whose residual's sign a step up to ``radius`` can change.

    ``step_norm`` is a typical step's norm.
    """

    def __init__(
        self, fit: IntegratedFit, jitters: Jitters, radius: float, step_norm: float
    ) -> None:
        counts, design, tau = fit.counts, fit.counts.design, fit.tau
        self.jitters, self.tau, self.radius = jitters, tau, radius
        lower, upper = fit.compute_bounds(FLOOR)
        is_near = np.maximum(lower, -upper) <= radius * design.row_norms
        self.observations = np.flatnonzero(is_near[jitters.rows])
        rows = jitters.rows[self.observations]
        self.norms = design.row_norms[rows]
        self.Zt = counts.whitened_Xt.take(rows, axis=1) / self.norms
        self.weighted_norms = self.norms * jitters.weights[self.observations]
        self.shifted, self.fitted = counts.problem.y[rows] - tau, fit.fitted[rows]
        # The score at a zero step, if no residual in the band were negative.
        self.score = counts.whitened_Xt @ (counts.weights * (tau - (~is_near & (upper < 0))))
        p, n = len(self.Zt), len(jitters.rows)
        self.inverse_hessian = fit.inverse_hessian
        self.tie_offsets = generate_jitter(len(rows), step_norm, n * p)
        working_size = int(_WORKING_SET_FACTOR * p * (n / p) ** 0.25) + 20
        self.settings = design.tie_break, tau, float(np.sqrt(p / design.nobs)), working_size

    def compute_distances(self, draws: Array) -> Array:
        """Return the residuals at a zero step over the rows' norms, in a row for each draw."""
        r = self.jitters.compute_uniforms(draws, self.observations)
        r += self.shifted
        np.log(np.maximum(r, FLOOR, out=r), out=r)
        r -= self.fitted
        return np.asarray(np.divide(r, self.norms, out=r))

    def solve_draws(self, draws: Array) -> Array:
        """Return the step of each of ``draws``, or NaN where it is not certified on all rows."""
        steps, ones = np.full((len(draws), len(self.Zt)), np.nan), np.ones((1, len(self.norms)))
        for block in _parallel.split_range(len(draws), _BLOCK_CELLS // ones.size):
            r = self.compute_distances(draws[block])
            untied = r + self.tie_offsets
            scores = self.score - ((untied < 0) * self.weighted_norms) @ self.Zt.T
            starts = scores @ self.inverse_hessian
            for b, index in enumerate(block):
                data = self.Zt, r[b], untied[b], self.weighted_norms, ones
                step, _, _, status = simplex.refit_block(
                    *data, starts[b : b + 1], scores[b : b + 1], *self.settings
                )
                if status[0] == SOLVED:
                    steps[index] = step[0]
        steps[np.hypot.reduce(steps, axis=1, initial=0) > self.radius] = np.nan
        return steps


def fit_jitters(fit: IntegratedFit, jitters: Jitters) -> Array:
    """Return each jitter's exact fit, as a whitened step from ``fit``."""
    counts, F = fit.counts, fit.probabilities
    steps = np.full((jitters.count, len(fit.step)), np.nan)
    pending = np.arange(jitters.count)
    score_cov = counts.compute_gram(counts.sampling_weights * F * (1 - F))
    variance = abs(np.trace(fit.inverse_hessian @ score_cov @ fit.inverse_hessian))
    step_norm = float(np.sqrt(variance)) or counts.unit_step
    for radius in (_RADIUS_FACTOR * step_norm, np.inf):
        solver = _BandSolver(fit, jitters, radius, step_norm)
        if len(solver.observations) >= len(fit.step):
            steps[pending] = solver.solve_draws(pending)
        if not len(pending := np.flatnonzero(np.isnan(steps[:, 0]))):
            return steps
    for draw in pending:
        [r] = solver.compute_distances(draw[None])
        if (solution := solve_with_highs(solver.Zt, r, solver.weighted_norms, fit.tau)[1]) is None:
            raise make_certification_error(fit.tau)
        steps[draw] = solution.coef
    return steps
