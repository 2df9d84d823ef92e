"""Method-independent diagnostics: the coefficients that have no valid interval, and warnings."""

import numpy as np
lazy from scipy.linalg import orth

from qrci._data.limits import MIN_MASS_COUNT, MIN_MASS_RATIO, MIN_MASS_SHARE
from qrci._dependence.base import MIN_RELIABLE_CLUSTERS
from qrci._dependence.effect_counts import has_material_bias
from qrci._estimators.fit import EstimatorSolution, Fit, whiten_directions
from qrci._solver import Solution
from qrci._solver.design import UNIT_LEVERAGE_THRESHOLD
from qrci._typing import Array
from qrci.inference.base import Inference
from qrci.inference.bias_ratio import MAX_BIAS_RATIO, compute_bias_ratio
from qrci.inference.contrasts import Gap
from qrci.inference.degrees_of_freedom import MAX_RARE_SHARE

POINT_MASS_REASON = (
    "the quantile sits on a point mass of the response, where it has no density, so there is no "
    "standard error or p-value. For counts, use CountQuantReg. Otherwise choose another tau, or "
    "jitter the response"
)
_RARE_LEVEL_REASON = (
    "so few rows determine the coefficient that less than one is expected in the tail, and no "
    "finite interval has its nominal coverage. Merge rare levels, or transform a column with "
    "outliers"
)
_THIN_TAIL_REASON = (
    "too few observations lie in the tail for the number of coefficients, which biases the level "
    "of the fit toward the median. Use more rows, fewer columns or a tau nearer 0.5"
)
_TWO_ROW_LEVELS_REASON = (
    "no absorbed level has more than 2 observations, so every tau gives the median's slopes. Use "
    "tau=0.5, or omit the absorbed effects"
)
_EXTREME_TAU_REASON = (
    "tau lies so far beyond the extremes of each level's few observations that the bias of the "
    "slopes may exceed the allowance for it. Use LocationScaleQuantReg, or a tau nearer 0.5"
)
_UNDERCOVERAGE = "intervals may have less than their nominal coverage"
# The fit interpolates p rows, which reduces the count in the tail. With fewer expected there than
# this per column, the intercept's 95% interval has under 90% coverage. The slopes' are unaffected.
_MIN_TAIL_PER_COLUMN = 2 / 3
# A row that alone determines a coefficient has leverage 1. Absorbed effects distribute part of that
# over its level, but leave it at least 0.5.
_MIN_ABSORBED_LEVERAGE = 0.4


def diagnose_fit(fit: Fit, *, is_default: bool = False) -> Inference:
    """Return the gaps, doubts and cautions that follow from the fit alone.

    The default method treats doubts as gaps. Its degrees of freedom allow for few clusters and for
    a thin tail, so it needs fewer cautions.
    """
    n, p = fit.X.shape
    gaps, doubts, thin_tail_taus, tied_taus = [], [], [], []
    single_unit_directions = find_single_unit_directions(fit)
    for k, solution in enumerate(fit.solutions):
        tail_count = fit.nobs * min(solution.tau, 1 - solution.tau)
        gaps += _find_unidentified_gaps(solution, k)
        if len(solution.zero_residual_rows) == n:
            gaps.append(Gap(k, "there is no residual variation: the model fits every row exactly"))
            continue
        if tail_count < 1 - 1e-9:
            reason = (
                f"too few points lie in the tail: {tail_count:.2g} of {fit.nobs} are expected "
                "beyond the quantile. Use more rows or a tau nearer 0.5"
            )
            gaps.append(Gap(k, reason))
            continue
        if solution.tau != 0.5 and has_material_bias(fit.problem):
            if (ratio := compute_bias_ratio(fit.problem, solution.tau)) == np.inf:
                gaps.append(Gap(k, _TWO_ROW_LEVELS_REASON))
            elif ratio > MAX_BIAS_RATIO:
                doubts.append(Gap(k, _EXTREME_TAU_REASON))
        if tail_count < p + 1 and not is_default:
            thin_tail_taus.append(f"{solution.tau:g}")
        elif tail_count < _MIN_TAIL_PER_COLUMN * p and not fit.problem.levels:
            mean = fit.problem.design.compute_score(np.ones(n))[:, None]
            direction = mean / (np.linalg.norm(mean) or 1)
            gaps.append(Gap(k, _THIN_TAIL_REASON, direction, MAX_RARE_SHARE))
        doubts += _find_rare_level_gaps(fit, k, tail_count / fit.nobs)
        if fit.is_linear_program:
            fixed_directions, has_material_ties = detect_point_mass(solution)
            if fixed_directions.size:
                gaps.append(Gap(k, POINT_MASS_REASON, fixed_directions, share=0.99))
            if has_material_ties and fixed_directions.shape[1] < p:
                tied_taus.append(f"{solution.tau:g}")
        if single_unit_directions.size:
            reason = (
                "the standard error cannot be estimated, because a single "
                f"{fit.dependence.unit_label.removesuffix('s')} determines the coefficient. "
                "Merge rare levels"
            )
            gaps.append(Gap(k, reason, single_unit_directions))
    cautions = _describe_censoring(fit) if fit.is_linear_program else []
    if thin_tail_taus:
        cautions.append(
            f"At tau = {', '.join(thin_tail_taus)}, too few points lie in the tail for {p} "
            f"coefficients: {_UNDERCOVERAGE}."
        )
    if tied_taus:
        cautions.append(
            f"At tau = {', '.join(tied_taus)}, many responses are tied at the quantile. The "
            "methods assume a continuous response, so the intervals are approximate."
        )
    min_count = fit.dependence.min_default_group_count if is_default else MIN_RELIABLE_CLUSTERS
    if 0 < fit.n_groups < min_count:
        cautions.append(f"With only {fit.n_groups} {fit.dependence.unit_label}, {_UNDERCOVERAGE}.")
    if is_default:
        gaps, doubts = gaps + doubts, []
    return Inference(fit, None, gaps=tuple(gaps), doubts=tuple(doubts), cautions=tuple(cautions))


def _find_unidentified_gaps(solution: Solution, k: int) -> list[Gap]:
    """Return a gap for whatever the estimator of the k-th tau reports as unidentified."""
    design = solution.problem.design
    return [
        Gap(k, reason, None if directions is None else whiten_directions(design, directions))
        for _, reason, directions in (
            solution.unidentified if isinstance(solution, EstimatorSolution) else ()
        )
    ]


def _describe_censoring(fit: Fit) -> list[str]:
    """Return a caution for each extreme of the response with a point mass that a fit reaches.

    The fit must reach it in the share of the rows that defines a point mass.
    """
    cautions = []
    for side, sign in (("minimum", -1), ("maximum", 1)):
        y = sign * fit.y
        is_at_limit = y == (limit := y.max())
        count = fit.counts @ is_at_limit
        if count < max(MIN_MASS_COUNT, MIN_MASS_SHARE * fit.nobs):
            continue
        interior = y[~is_at_limit]
        if not len(interior) or count < MIN_MASS_RATIO * (fit.counts @ (y == interior.max())):
            continue
        # A fitted value that equals the limit up to rounding has reached it.
        threshold = limit - 1e-9 * (limit - interior.min())
        shares = np.array([fit.counts @ (y - sign * r >= threshold) for r in fit.residuals])
        shares = shares / fit.nobs
        if taus := [f"{tau:g}" for tau in fit.taus[shares > MIN_MASS_SHARE]]:
            cautions.append(
                f"The response looks censored: {count:,.0f} of {fit.nobs:,} values equal its "
                f"{side}, {sign * limit:g}, and at tau = {', '.join(taus)} the fit reaches that "
                f"limit in up to {shares.max():.0%} of the rows. The coefficients are then biased "
                "for the uncensored response. Use CensoredQuantReg with "
                f"{'upper' if sign > 0 else 'lower'}={sign * limit:.15g}."
            )
    return cautions


def find_single_unit_directions(fit: Fit) -> Array:
    """Return the whitened directions that a single row or cluster determines, in columns."""
    directions = [np.empty((fit.X.shape[1], 0))]
    for way in fit.dependence.marginal_ways:
        if way.groups is not None:
            directions.append(find_single_cluster_directions(fit, way.groups))
        elif len(rows := np.flatnonzero(fit.leverage > _get_min_leverage(fit))):
            row_sets = rows[:, None] if fit.problem.levels else [rows]
            directions += map(fit.problem.design.find_exclusive_directions, row_sets)
    return np.hstack(directions)


def _get_min_leverage(fit: Fit) -> float:
    return _MIN_ABSORBED_LEVERAGE if fit.problem.levels else UNIT_LEVERAGE_THRESHOLD


def find_single_cluster_directions(fit: Fit, groups: Array) -> Array:
    """Return the whitened directions that a single one of ``groups`` determines, in columns."""
    candidates = np.flatnonzero(np.bincount(groups, fit.leverage) > _get_min_leverage(fit))
    row_sets = (np.flatnonzero(groups == group) for group in candidates)
    directions = map(fit.problem.design.find_exclusive_directions, row_sets)
    return np.hstack([np.empty((fit.X.shape[1], 0)), *directions])


def _find_rare_level_gaps(fit: Fit, k: int, tail_share: float) -> list[Gap]:
    """Return gaps for the directions that fewer than ``1 / tail_share`` observations determine.

    The check function weights a row by the change m in its fitted value, so a direction has
    ``sum(|m|)**2 / sum(m**2)`` effective observations. One has leverage above ``tail_share``.
    """
    design, p = fit.problem.design, fit.X.shape[1]
    if not len(
        rows := np.flatnonzero(fit.leverage > tail_share * fit.counts * UNIT_LEVERAGE_THRESHOLD)
    ):
        return []

    def is_rare(fitted_changes: Array, counts: Array = fit.counts) -> bool:
        m = np.abs(fitted_changes) / (np.abs(fitted_changes).max() or 1)
        return bool(tail_share * (counts @ m) ** 2 < UNIT_LEVERAGE_THRESHOLD * (counts @ m**2))

    gaps, reason = [], _RARE_LEVEL_REASON
    if (
        tail_share * fit.nobs >= p + 1
        and (directions := design.find_exclusive_directions(rows)).size
    ):
        # A row's projection on these changes only its level, which may be the reference level.
        loadings = design.whiten(fit.X[rows] * fit.weights[rows, None]) @ directions
        candidates = (z for z in loadings if z @ z > tail_share / 2)
        if rare_loadings := [z for z in candidates if is_rare(loadings @ z, fit.counts[rows])]:
            span = directions @ orth(np.transpose(rare_loadings), 1e-6)
            gaps.append(Gap(k, reason, span, MAX_RARE_SHARE))
    X = fit.original_X
    steps = design.to_steps(np.eye(p))
    for j, axis in enumerate(design.to_coefficients(design.axes)):
        if is_rare((X[:, j] - np.median(X[:, j])) * fit.weights):
            direction = steps[j, :, None] / np.hypot.reduce(steps[j])
            gaps.append(Gap(k, reason, direction, MAX_RARE_SHARE))
            gaps.append(Gap.of_coefficient(fit, k, j, reason))
        elif is_rare(fit.X @ axis * fit.weights):
            gaps.append(Gap.of_coefficient(fit, k, j, reason))
    return gaps


def detect_point_mass(solution: Solution) -> tuple[Array, bool]:
    """Return the directions in which ties fix the hyperplane, and whether ties are material.

    In any direction, the score has standard deviation ``sqrt(tau (1 - tau))``. The hyperplane is
    unchanged while the duals of its rows can offset the score. Ties fix it if they can offset two
    standard deviations of either sign, and are material if their range spans four.
    """
    problem, tau, rows = solution.problem, solution.tau, solution.zero_residual_rows
    p = len(solution.coef)
    if len(rows) == len(solution.basis) and problem.counts is None:
        return np.empty((p, 0)), False
    counts = np.ones(len(rows)) if problem.counts is None else problem.counts[rows]
    tie_counts = counts - np.isin(rows, solution.basis)
    slack = tie_counts * np.minimum(tau - solution.central_dual, solution.central_dual - (tau - 1))
    if problem.levels:
        # The effects adjust to the slopes, so only the rows net of effects constrain the slopes.
        net = np.asarray(
            problem.design.project_out_effects(np.bincount(rows, minlength=len(problem.y)))
        )
        Zt = net[rows].T * problem.design.loss_weights[rows] / counts
    else:
        Zt = problem.design.get_whitened_rows(rows) / np.sqrt(counts)
    directions = np.linalg.eigh((Zt * slack) @ Zt.T)[1]
    influence = np.abs(directions.T @ Zt) / np.sqrt(tau * (1 - tau))
    return directions[:, influence @ slack > 2], bool((influence @ tie_counts > 4).any())
