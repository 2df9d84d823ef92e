"""Powell's loss: a search for its global minimum, and descents from that under other weights."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np

from qrci._solver.dense.vertex import Vertex
from qrci._solver.problem import Problem
from qrci._solver.refit.refitters import NormalizedDesign, generate_jitter
from qrci._solver.solution import make_certification_error
from qrci._solver.solve import solve_problem
from qrci._typing import Array
lazy from qrci._solver.kernels import clipped as kernels

# A tie in rounded data differs from the hyperplane by up to this multiple of its rounding error.
_ROUNDING_FACTOR = 100
# Lowering tau by this fraction of tau (1 - tau) selects the lowest of several equally good fits.
_TAU_SHIFT = 1e-7
# An exhaustive search that visits this many rows takes about 10 milliseconds.
_MAX_EXHAUSTIVE_ROWS = 2**17
# The fits at the nearest taus of this grid are starting points, whichever taus were requested.
_TAU_GRID = np.arange(1, 10) / 10
# Of m rows inside the limits, a change of one standard error in each of p whitened coefficients
# crosses about p sqrt(m). The band has this multiple of that.
_BAND_FACTOR = 4
# The constants below trade time for the chance of the global minimum. There are as many distant
# starting points as have this many rows in total, within this range.
_DISTANT_START_ROWS, _DISTANT_START_RANGE = 2**12, (8, 24)
# In a larger problem, the starting points descend on this many rows for each column. This many of
# the resulting vertices then descend on all rows.
_SAMPLE_ROWS_PER_COLUMN, _SAMPLE_VERTEX_COUNT = 800, 3
# Random starting points in the band, in each round. A round that finds no lower loss is the last.
_NEARBY_START_COUNT, _MAX_ROUNDS = 8, 10
# Relative to the band's width, a step below this is only the jitter's effect on a vertex.
_MIN_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class ClippedProblem:
    """Minimise the check loss of ``y - clip(X @ b, lower, upper)``, for a dense ``problem``."""

    problem: Problem
    lower: Array
    upper: Array

    @cached_property
    def normalized(self) -> NormalizedDesign:
        """The whitened rows, as unit vectors."""
        return NormalizedDesign(self.problem)

    def bound_rounding_error(self, coef_magnitudes: Array) -> Array | float:
        """Return the distance within which each row's fitted value counts as equal to another."""
        return _ROUNDING_FACTOR * self.problem.design.bound_rounding_error(coef_magnitudes)

    def compute_fitted(self, coef: Array) -> Array:
        """Return ``X @ coef``, exactly equal to y or a limit where it is so up to rounding."""
        fitted = self.problem.X @ coef
        tolerance = self.bound_rounding_error(np.abs(coef))
        for values in (self.lower, self.upper, self.problem.y):
            np.copyto(fitted, values, where=np.abs(fitted - values) <= tolerance)
        return np.asarray(fitted)

    def compute_margins(self, fitted: Array) -> Array:
        """Return each fitted value's distance to the nearer limit, negative if it is beyond."""
        return np.asarray(np.minimum(fitted - self.lower, self.upper - fitted))


class Descents(NamedTuple):
    """For each descent: the whitened step, the loss less a constant, the basis and the status.

    A basis contains -1 if the rows of positive weight do not have full rank.
    """

    steps: Array
    losses: Array
    bases: Array
    is_minimum: Array


class Neighborhood:
    """The loss at one tau, as a function of a whitened step from the coefficients ``origin``.

    A step within a radius crosses no breakpoint at a greater distance, so the rows that have only
    such breakpoints reach the kernel as a linear term. ``width`` is a few standard errors.
    """

    def __init__(self, clipped: ClippedProblem, origin: Array, tau: float) -> None:
        self.problem, self.origin, self.Zt = clipped.problem, origin, clipped.normalized.Zt
        self.tau = tau - _TAU_SHIFT * tau * (1 - tau)
        (p, n), fitted = self.Zt.shape, clipped.compute_fitted(origin)
        values = np.array([self.problem.y, clipped.lower, clipped.upper]) - fitted
        values /= self.problem.design.row_norms
        self.residuals, self.distances = values[0].copy(), np.abs(values).min(axis=0)
        is_inside = clipped.compute_margins(fitted) > 0
        self.width = _estimate_width(self.residuals, is_inside, p)
        self.values = values + generate_jitter(n, self.width, n * n)
        self.derivatives = ((self.values[0] < 0) - self.tau) * is_inside

    def uses_all_rows(self, radius: float) -> bool:
        """Return whether so many rows are within ``radius`` that a descent uses all of them."""
        return bool(2 * np.count_nonzero(self.distances <= radius) > len(self.distances))

    def descend_from(
        self,
        steps: Array,
        weights: Array | None = None,
        *,
        radius: float = np.inf,
        is_local: bool = False,
        rows: Array | None = None,
        tau: float | None = None,
        fixed_rows: Array | None = None,
        is_clipped: bool = True,
    ) -> Descents:
        """Descend from each of ``steps``, under the loss weights or a row of ``weights``.

        With ``is_local``, it starts from the origin's basis and stops at the first local minimum.
        The other options apply without a ``radius``: a sample of ``rows``, another ``tau``, the
        ``fixed_rows`` that each basis keeps, and whether the loss has its limits.
        """
        design, steps = self.problem.design, np.array(steps, order="C")
        u = (design.loss_weights[None] if weights is None else weights) * design.row_norms
        Zt, values, linear = self.Zt, self.values, np.zeros((1, len(self.Zt)))
        if self.uses_all_rows(radius):
            radius = np.inf
        else:
            rows = np.flatnonzero(self.distances <= radius)
            linear = (u * (self.derivatives * (self.distances > radius))) @ Zt.T
        if rows is not None:
            Zt, values, u = (array.take(rows, axis=1) for array in (Zt, values, u))
        initial_rows = np.empty((1, 0), np.int64) if fixed_rows is None else fixed_rows
        if is_local:
            residuals = self.residuals if rows is None else self.residuals[rows]
            initial_rows = np.flatnonzero(residuals == 0)[None]
        y, lower, upper = values
        if not is_clipped:
            lower, upper = np.full_like(y, -np.inf), np.full_like(y, np.inf)
        losses, bases, is_minimum = kernels.descend_block(
            kernels.ClippedRows(Zt, y, lower, upper),
            np.ascontiguousarray(u),
            linear,
            steps,
            initial_rows,
            tau or self.tau,
            radius,
            is_local,
        )
        bases = bases if rows is None else np.where(bases < 0, -1, rows[bases])
        return Descents(steps, losses, bases, is_minimum)

    def refit_weights(self, weights: Array) -> Array:
        """Return a local minimum under each row of ``weights``, or NaN for a singular design."""
        steps = np.zeros((len(weights), len(self.Zt)))
        bases = np.empty(steps.shape, np.int64)
        pending, radius = np.arange(len(weights)), self.width
        while len(pending):
            descents = self.descend_from(
                steps[pending], weights[pending], radius=radius, is_local=True
            )
            bases[pending] = descents.bases
            if self.uses_all_rows(radius):
                break
            pending, radius = pending[~descents.is_minimum], 2 * radius
        # Without the jitter, a replicate that ties keep at the origin has a step of exactly zero.
        is_complete = (bases >= 0).all(axis=1)
        bases, steps[~is_complete] = bases[is_complete], np.nan
        steps[is_complete] = np.linalg.solve(self.Zt.T[bases], self.residuals[bases, None])[..., 0]
        return np.asarray(self.origin + self.problem.design.to_coefficients(steps))

    def compute_best_coef(self, descents: Descents) -> Array:
        """Return the coefficients at the vertex of least loss, from the rows without jitter."""
        if not len(candidates := np.flatnonzero((descents.bases >= 0).all(axis=1))):
            raise make_certification_error(self.tau)
        basis = descents.bases[candidates[descents.losses[candidates].argmin()]]
        vertex = Vertex(self.problem, basis, self.problem.design.get_conditioned_rows(basis))
        vertex.refine_coef()
        return np.asarray(vertex.coef)


def _estimate_width(residuals: Array, is_inside: Array, p: int) -> float:
    """Return the distance within which a band of the rows inside the limits lies."""
    is_nonzero = residuals != 0
    is_used = is_nonzero & is_inside
    if not len(distances := np.abs(residuals[is_used if is_used.sum() > p else is_nonzero])):
        return 1.0
    band_size = min(int(_BAND_FACTOR * p * np.sqrt(len(distances))), 3 * len(distances) // 4)
    return float(np.partition(distances, band_size)[band_size])


def _select_uncensored_rows(clipped: ClippedProblem, tau: float) -> Array:
    """Return masks of the half and the fifth of the rows whose quantile is likeliest inside.

    These are the first step of Chernozhukov and Hong (2002), by linear probability models.
    """
    problem = clipped.problem
    above, below = (
        problem.X @ problem.design.solve_least_squares((problem.y == limit).astype(float))[0]
        for limit in (clipped.upper, clipped.lower)
    )
    margins = np.minimum(1 - tau - above, tau - below)
    return np.asarray(margins >= np.quantile(margins, [0.5, 0.8])[:, None])


def _draw_steps(rng: np.random.Generator, p: int, norms: Array) -> Array:
    """Return a step in a random direction for each of the approximate ``norms``."""
    return np.asarray(rng.normal(size=(len(norms), p)) * norms[:, None] / np.sqrt(p))


def _list_starts(clipped: ClippedProblem, plain: Neighborhood, rng: np.random.Generator) -> Array:
    """Return the starting points on all rows, as steps from the ``plain`` fit."""
    (p, n), tau = plain.Zt.shape, plain.tau
    sample_size = _SAMPLE_ROWS_PER_COLUMN * p
    rows = rng.choice(n, sample_size, replace=False) if n > sample_size else None
    descend = partial(plain.descend_from, rows=rows)
    weights = _select_uncensored_rows(clipped, tau) * plain.problem.design.loss_weights
    selected = descend(np.zeros((2, p)), weights, is_clipped=False).steps
    nearest = np.abs(_TAU_GRID - tau).argmin()
    taus = np.append(_TAU_GRID[:nearest][-1:], _TAU_GRID[nearest + 1 :][:1])
    neighbors = [descend(selected[:1], tau=other).steps for other in taus.tolist()]
    count = np.clip(_DISTANT_START_ROWS // n, *_DISTANT_START_RANGE)
    # A step of this norm changes a typical fitted value by the spread of the residuals.
    spread = np.quantile(np.abs(plain.values[0]), 0.9) * np.sqrt(p)
    distant = selected[0] + _draw_steps(rng, p, spread * np.geomspace(0.2, 5, count))
    starts = np.vstack([selected, *neighbors, distant])
    if rows is not None:
        descents = descend(starts)
        indices = np.unique(np.sort(descents.bases), axis=0, return_index=True)[1]
        starts = descents.steps[indices[descents.losses[indices].argsort()[:_SAMPLE_VERTEX_COUNT]]]
    return np.vstack([np.zeros(p), starts])


def minimize_clipped_loss(clipped: ClippedProblem, tau: float) -> Array:
    """Return the coefficients of the least loss found; for a small problem, the global minimum."""
    n, p = clipped.problem.X.shape
    plain = Neighborhood(clipped, solve_problem(clipped.problem, tau).coef, tau)
    if comb(n, p - 1) * n <= _MAX_EXHAUSTIVE_ROWS:
        # Every vertex is on a line through p - 1 rows.
        subsets = np.array(list(combinations(range(n), p - 1)), np.int64)
        steps = np.zeros((len(subsets), p))
        return plain.compute_best_coef(plain.descend_from(steps, fixed_rows=subsets))
    rng = np.random.default_rng(0)
    coef = plain.compute_best_coef(plain.descend_from(_list_starts(clipped, plain, rng)))
    for _ in range(_MAX_ROUNDS):
        nearby = Neighborhood(clipped, coef, tau)
        norms = nearby.width * np.append(0, np.geomspace(0.05, 0.5, _NEARBY_START_COUNT))
        descents = nearby.descend_from(_draw_steps(rng, p, norms), radius=nearby.width)
        step = descents.steps[descents.losses.argmin()]
        if np.linalg.norm(step) < _MIN_STEP * nearby.width:
            break
        coef = nearby.compute_best_coef(nearby.descend_from(step[None]))
    return coef
