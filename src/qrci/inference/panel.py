"""The incidental parameter bias from fitting each level's effect on few rows, and its estimate.

With T rows in a level, the slopes are those of a quantile nearer the median than tau, by about
1 / T, however many levels there are (Kato, Galvao and Montes-Rojas, 2012). So a refit in which each
level is split in two at random has more bias, and the change in the slopes estimates it. The
half-panel jackknife (Dhaene and Jochmans, 2015) equates the bias with that change. With few rows
the bias can be a third of it or three times it, so it is multiplied by `compute_bias_ratio`.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qrci import _parallel
from qrci._estimators.fit import Fit
from qrci._solver import Problem, solve_problem
from qrci._solver.problem import get_unit_codes
from qrci._typing import Array
from qrci.inference.bias_ratio import (
    MAX_BIAS_RATIO,
    MIN_SPLIT_LEVEL_SIZE,
    ErrorShape,
    compute_bias_ratio,
    count_row_copies,
    estimate_error_shape,
)
from qrci.inference.saturation import compute_saturation_limit

# One split's Monte Carlo error is as large as the standard error. The mean of the minimum number
# adds a tenth to it. A bias ratio above 1 magnifies that error, and requires more splits.
_MIN_SPLITS, _MAX_SPLITS = 8, 24
# A factor with under this share of the largest one's level count has as small a share of the bias.
_MIN_SPLIT_FACTOR_SHARE = 0.1
# Strong heteroscedasticity changes the bias ratio. In simulations with scales from 1 to 4, its
# error was about the first number, or that share of a ratio above 1. At the median, where skewness
# alone causes the bias and a split barely changes it, the relative error was up to the second
# number times the L-skewness.
_MIN_RATIO_ERROR, _RATIO_ERROR_PER_SKEWNESS = 0.15, 4
# Away from the saturated taus, the correction adds a multiple of the variance between splits. In
# simulations with 5 to 30 periods, that was about twice the bias ratio, up to this.
_MAX_NOISE_FACTOR = 1.5


def _expand_frequency_weights(problem: Problem) -> Problem:
    """Return the problem with its rows copied, so that a split can separate their repeats."""
    if problem.counts is None:
        return problem
    copy_counts = count_row_copies(problem.counts)
    rows = np.repeat(np.arange(len(copy_counts)), copy_counts)
    weights = None if problem.weights is None else problem.weights[rows]
    levels = tuple(level[rows] for level in problem.levels)
    counts = (problem.counts / copy_counts)[rows]
    return Problem(problem.X[rows], problem.y[rows], weights, counts, levels)


class StaticBias(NamedTuple):
    """The bias of the coefficients, for K taus and p columns.

    Attributes
    ----------
    estimate, change : ndarray of shape (K, p)
        The bias, and the mean change in the coefficients from a split.
    margin : ndarray of shape (K, p)
        The typical systematic error of ``estimate``, with the same sign.
    noise_root : ndarray of shape (K, p, S)
        A factor of the sampling covariance that subtracting ``estimate`` adds to the coefficients',
        beyond that of `compute_inflation`.
    ratios, saturation : ndarray of shape (K,)
        The bias ratio; and 1 for a saturated tau, falling to 0 at twice that tail probability.
    """

    estimate: Array
    change: Array
    margin: Array
    noise_root: Array
    ratios: Array
    saturation: Array

    def compute_inflation(self, shares: Array | float = 1.0) -> Array:
        """Return the (K, 1, 1) factor on standard errors from subtracting ``shares`` of the bias.

        At a saturated tau, the change from a split is mostly a function of the estimate's own
        error. In simulations with 3 to 12 periods, a ratio r then raised the variance by about
        ``r + r**2 / 3`` times itself.
        """
        r = shares * self.ratios
        return np.asarray(np.sqrt(1 + self.saturation * (r + r**2 / 3))[:, None, None])


def estimate_static_bias(fit: Fit, n_jobs: int | None, progress: bool | None) -> StaticBias | None:
    """Estimate the bias of the coefficients; None if no level can be split."""
    if np.isinf(compute_bias_ratio(fit.problem, 0.5)):
        return None
    problem, taus = _expand_frequency_weights(fit.problem), fit.taus
    shapes = _estimate_error_shapes(fit, problem)
    pairs = zip(taus, shapes, strict=True)
    ratios = np.minimum([compute_bias_ratio(fit.problem, *pair) for pair in pairs], MAX_BIAS_RATIO)
    split_counts = (_MIN_SPLITS * ratios**2).clip(_MIN_SPLITS, _MAX_SPLITS).astype(int)
    job = partial(_fit_random_split, problem, taus, split_counts, sort_rows(problem))
    with _parallel.single_threaded_blas:
        split_coef = _parallel.run_tasks(job, range(split_counts.max()), n_jobs, progress, "bias")
    changes = np.array(split_coef) - fit.coef
    counts = np.isfinite(changes).sum(axis=0).clip(1)
    mean = np.nansum(changes, axis=0) / counts
    skewness = np.abs([shape.skewness for shape in shapes]) * (4 * taus * (1 - taus)) ** 2
    ratio_errors = (_RATIO_ERROR_PER_SKEWNESS * skewness * ratios).clip(
        _MIN_RATIO_ERROR * ratios.clip(1)
    )
    saturation = (2 - np.minimum(taus, 1 - taus) / compute_saturation_limit(fit.problem)).clip(0, 1)
    # The second term is the Monte Carlo variance of the mean over the splits.
    noise_factors = (1 - saturation) * (2 * ratios).clip(None, _MAX_NOISE_FACTOR)
    noise_factors += ratios**2 / split_counts
    noise = np.nan_to_num(changes - mean) * np.sqrt(noise_factors[:, None] / (counts - 1).clip(1))
    estimate, margin = mean * ratios[:, None], mean * ratio_errors[:, None]
    return StaticBias(estimate, mean, margin, np.moveaxis(noise, 0, -1), ratios, saturation)


def _estimate_error_shapes(fit: Fit, expanded: Problem) -> list[ErrorShape]:
    """Return the shape of the ``expanded`` problem's errors, for each tau of ``fit``.

    Heteroscedasticity makes a tail look too heavy in the median's residuals, and too light in those
    of the tau in that tail. The two are averaged.
    """
    median = next((s for s in fit.solutions if s.tau == 0.5), None) or solve_problem(
        fit.problem, 0.5
    )
    sums = (
        sum(expanded.compute_residuals(s.coef, s.effects) for s in (median, solution))
        for solution in fit.solutions
    )
    return [estimate_error_shape(np.asarray(r), get_unit_codes(expanded)) for r in sums]


def sort_rows(problem: Problem) -> Array:
    """Return a canonical row order, which makes the splits invariant to the order of the data."""
    return np.lexsort([*problem.X.T[:1], *problem.levels, problem.y])


def _fit_random_split(
    problem: Problem, taus: Array, split_counts: Array, order: Array, split_index: int
) -> Array:
    """Return the coefficients with each level split in two.

    They are NaN for the columns that the halves absorb, and where ``split_index >= split_counts``.
    """
    levels = split_at_random(problem, order, split_index)
    split_problem, kept_columns, unidentified_columns = replace_levels(problem, levels)
    coef = np.full((len(taus), problem.X.shape[1]), np.nan)
    for k in np.flatnonzero(split_index < split_counts):
        coef[k, kept_columns] = solve_problem(split_problem, float(taus[k])).coef
    coef[:, unidentified_columns] = np.nan
    return coef


def split_at_random(problem: Problem, order: Array, split_index: int) -> list[Array]:
    """Return the factors with their levels halved at random, except those with few levels."""
    rng = _parallel.create_rng(0, split_index)
    units = get_unit_codes(problem)
    sizes = np.bincount(units)
    shuffled = rng.permutation(order)
    half = np.empty(len(units), dtype=np.int64)
    half[shuffled[np.argsort(units[shuffled], kind="stable")]] = np.arange(len(units)) % 2
    half *= sizes[units] >= MIN_SPLIT_LEVEL_SIZE
    threshold = _MIN_SPLIT_FACTOR_SHARE * units.max()
    return [split_levels(f, half) if f.max() >= threshold else f for f in problem.levels]


def replace_levels(problem: Problem, levels: list[Array]) -> tuple[Problem, Array, list[int]]:
    """Return the problem with other factors, the columns it keeps, and those not identified."""
    replaced = replace(problem, levels=tuple(levels))
    kept_columns = np.arange(problem.X.shape[1])
    unidentified_columns = list[int]()
    while (singular := replaced.design.find_singularity()) is not None:
        unidentified_columns += kept_columns[list(singular.columns)].tolist()
        kept_columns = np.delete(kept_columns, singular.redundant)
        replaced = replace(replaced, X=problem.X[:, kept_columns])
    return replaced, kept_columns, unidentified_columns


def split_levels(levels: Array, half: Array) -> Array:
    """Number the non-empty halves of the levels, given each row's ``half``, 0 or 1."""
    halves = 2 * levels + half
    return np.asarray((np.cumsum(np.bincount(halves) > 0) - 1)[halves])
