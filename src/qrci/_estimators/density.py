"""Estimates of the conditional density of each response at its fitted quantile."""

from typing import Literal

import numpy as np
from scipy.special import ndtri

from qrci._estimators.sandwich_core import invert_spacings
from qrci._solver import Problem, Solution, solve_problem
from qrci._typing import Array

type BandwidthRule = Literal["hall-sheather", "bofinger"]
BANDWIDTH_RULES = ("hall-sheather", "bofinger")

# The ratio of the largest weight to the smallest from which pooled residuals cause a warning.
_MAX_WEIGHT_RATIO = 1000
# The adaptive kernel's cost is quadratic, so it uses at most this many order statistics.
_MAX_KERNEL_POINTS = 400


def compute_normal_density(z: Array | float) -> Array:
    """Return the standard normal density."""
    density: Array = np.exp(-np.square(np.clip(z, -40, 40)) / 2) / np.sqrt(2 * np.pi)
    return density


def compute_bandwidth(
    n: int, tau: float, rule: BandwidthRule = "hall-sheather", *, halve: bool = True
) -> float:
    """Return the bandwidth h for n rows. With ``halve``, halve it until ``0 < tau +/- h < 1``."""
    z = ndtri(tau)
    density = compute_normal_density(z)
    if rule == "hall-sheather":
        h = (ndtri(0.975) ** 2 * 1.5 * density**2 / ((2 * z**2 + 1) * n)) ** (1 / 3)
    else:
        h = (4.5 * density**4 / ((2 * z**2 + 1) ** 2 * n)) ** (1 / 5)
    while halve and h >= min(tau, 1 - tau):
        h /= 2
    return float(h)


def _select_order_statistics(values: Array, counts: Array | None, ranks: Array) -> Array:
    """Return the order statistics at zero-based ``ranks``, with each value ``counts`` times."""
    if counts is None:
        return np.sort(values)[ranks]
    order = np.argsort(values)
    return values[order[np.searchsorted(np.cumsum(counts[order]), ranks, side="right")]]


def get_pooling_warnings(problem: Problem) -> tuple[str, ...]:
    """Return a warning for methods that pool the weighted residuals, if weights vary widely."""
    weights = problem.weights
    if weights is None or weights.max() < _MAX_WEIGHT_RATIO * weights.min():
        return ()
    return (
        f"The weights differ by a factor of over {_MAX_WEIGHT_RATIO}, and this method assumes a "
        "common scale for the weighted residuals. Unless they are precision weights, use the "
        "default, se='boot'.",
    )


def _estimate_robust_scale(values: Array, counts: Array | None) -> float:
    """Return the minimum of the standard deviation and the interquartile range over 1.34."""
    n = len(values) if counts is None else counts.sum()
    ranks = np.array([0.25, 0.75]) * (n - 1)
    integer_ranks = np.array([np.floor(ranks), np.ceil(ranks)], int)
    lower, upper = _select_order_statistics(values, counts, integer_ranks)
    quartiles = lower + (upper - lower) * (ranks % 1)
    scale = float(quartiles[1] - quartiles[0]) / 1.34
    if not scale:
        return 0.0
    scaled = np.clip(values / scale, -1e100, 1e100)
    squares = (scaled - np.average(scaled, weights=counts)) ** 2
    return scale * min(1.0, float(np.sqrt(np.average(squares, weights=counts) * n / (n - 1))))


def estimate_residual_sparsity(solution: Solution, rule: BandwidthRule) -> float:
    """Return the reciprocal of the weighted residuals' common density, or 0 if not estimable.

    It is the median regression slope of the residuals nearest zero on their ranks.
    """
    problem, counts = solution.problem, solution.problem.counts
    r = solution.compute_weighted_residuals()
    n, p = problem.design.nobs, problem.design.rank
    zero_count = len(solution.zero_residual_rows) if counts is None else int(counts @ (r == 0))
    h = compute_bandwidth(n, solution.tau, rule, halve=False)
    m = max(len(solution.coef) + 1, int(np.ceil(n * h)))
    ranks = zero_count + np.arange(m + 1)
    if ranks[-1] >= n:
        return 0.0
    rows = np.flatnonzero(np.abs(r) <= _select_order_statistics(np.abs(r), counts, ranks[-1]))
    rows = rows[np.lexsort([r[rows], np.abs(r[rows])])]
    if counts is not None:
        ranks = np.searchsorted(np.cumsum(counts[rows]), ranks, side="right")
    rank_design = np.column_stack([np.ones(m + 1), np.arange(m + 1)])
    nearest = np.sort(r[rows[ranks]])
    # Break ties away from the median, so that -y at 1 - tau gives the same estimate.
    median_fit = solve_problem(Problem(rank_design, nearest), 0.5, highest=solution.tau > 0.5)
    slope = float(median_fit.coef[1])
    return slope * (n - p) if slope * m > 1e-10 * abs(nearest[m // 2]) else 0.0


def _compute_spacings(solution: Solution, rule: BandwidthRule) -> tuple[Array, float]:
    """Return each row's ``x'(b(tau + h) - b(tau - h))``, exactly 0 where they coincide; and 2h."""
    problem, tau = solution.problem, solution.tau
    h = compute_bandwidth(problem.design.nobs, tau, rule)
    lower = solve_problem(problem, tau - h, solution.coef)
    upper = solve_problem(problem, tau + h, 2 * solution.coef - lower.coef)
    return lower.compute_fitted_difference(upper), 2 * h


def estimate_fitted_sparsity(solution: Solution, rule: BandwidthRule) -> float:
    """Return the sparsity from the fits at ``tau +/- h``, evaluated at the mean row."""
    spacings, window = _compute_spacings(solution, rule)
    problem = solution.problem
    weighted = spacings if problem.weights is None else spacings * problem.weights
    return max(float(np.average(weighted, weights=problem.design.loss_weights)) / window, 0.0)


def estimate_nid_densities(solution: Solution, rule: BandwidthRule) -> Array:
    """Return 2h over the spacing of the fits at ``tau +/- h``, or 0 where they cross."""
    # The solver knows which rows both fits interpolate, and has removed the rounding error.
    return invert_spacings(*_compute_spacings(solution, rule), threshold=0)


def estimate_kernel_densities(solution: Solution, rule: BandwidthRule) -> Array:
    """Return Powell's Gaussian kernel at each residual; zeros if most residuals are equal."""
    problem, tau = solution.problem, solution.tau
    r = solution.compute_weighted_residuals()
    h = compute_bandwidth(problem.design.nobs, tau, rule)
    width = (ndtri(tau + h) - ndtri(tau - h)) * _estimate_robust_scale(r, problem.counts)
    if not width:
        return np.zeros(len(r))
    densities: Array = compute_normal_density(r / width) / width
    return densities if problem.weights is None else densities * problem.weights


def estimate_density_at_zero(solution: Solution) -> float:
    """Return Silverman's adaptive kernel estimate for the weighted residuals; inf on a point mass.

    A large sample is replaced by evenly spaced order statistics.
    """
    problem, n = solution.problem, solution.problem.design.nobs
    r = solution.compute_weighted_residuals()
    width = 0.9 * n**-0.2 * _estimate_robust_scale(r, problem.counts)
    if not width:
        return np.inf
    point_count = min(n, _MAX_KERNEL_POINTS)
    ranks = ((np.arange(point_count) + 0.5) * n / point_count).astype(int)
    points = _select_order_statistics(r, problem.counts, ranks) / width
    pilot = compute_normal_density(points[:, None] - points).mean(axis=1)
    local_widths = np.sqrt(np.exp(np.log(pilot).mean()) / pilot)
    return float((compute_normal_density(points / local_widths) / local_widths).mean() / width)
