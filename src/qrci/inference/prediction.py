"""Prediction intervals: two fitted quantiles, each widened by its cross-validated error.

A fitted quantile has fewer training rows beyond it than it will have new ones, increasingly so with
more columns per row. Out-of-fold residuals have no such bias.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtri, stdtrit

from qrci import _parallel
from qrci._data.design_spec import DesignRows
from qrci._dependence.base import Dependence
from qrci._estimators.base import Estimation, Estimator
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.fit import Fit
from qrci._estimators.grouped import GroupedEstimation, map_groups
from qrci._estimators.grouped_estimate import GroupMember, split_rows
from qrci._estimators.linear import LinearEstimation, LinearEstimator, extract_estimate
from qrci._solver import Problem, solve_path, solve_problem
from qrci._solver.refit.refitters import create_refitters
from qrci._typing import Array
from qrci.errors import InferenceError, InputError, QrciError, emit_warning
from qrci.inference.diagnostics import find_single_unit_directions
from qrci.inference.interval_rules import (
    AnyIntervalRule,
    GroupedIntervalRule,
    IntervalRule,
    build_features,
)
from qrci.inference.scoring import HeldOutData, compute_conformal_margins

# Fits without one of K folds overstate the miscoverage by about p / (n (K - 1)). So K grows with
# p / n, which keeps that under half a percentage point until K reaches its maximum.
_FOLDS_PER_COLUMN_SHARE, _MAX_FOLDS = 400, 20
# A fit on half of a time series differs too much from the fit on all of it.
_MIN_TIME_FOLDS = 10
# A held-out row keeps this share of its weight, so that no fold loses a rare level altogether.
_HELD_OUT_WEIGHT = 1e-5
# With absorbed effects, the weights are perturbed by this share, which far exceeds that weight.
_WEIGHT_PERTURBATION = 1e-2
# A new row is rare above this multiple of the median leverage, estimated from this many rows.
_RARE_LEVERAGE_RATIO, _LEVERAGE_SAMPLE_SIZE = 3, 2000
# With fewer rows than this in the tail for each effect, holding out one changes the fit too much.
_MIN_TAIL_ROWS_PER_EFFECT = 5
# A level's variance is shrunk toward the pooled one by a prior with these degrees of freedom: the
# fewest at which such a prior has a mean.
_PRIOR_DF = 3
# This share of the residuals in each tail is clipped, so that no outlier sets a level's scale.
_WINSORIZED_SHARE = 0.01


def fit_interval_rule(
    estimation: Estimation, taus: Array, calibration: HeldOutData | None
) -> AnyIntervalRule:
    """Return the rule for intervals between two taus: conformal, or else cross-validated."""
    if calibration is not None and np.array_equal(
        calibration.y[~np.isnan(calibration.y)], estimation.data.y
    ):
        emit_warning("calibration holds the rows that were fitted, so the intervals are too short.")
    if not isinstance(estimation, GroupedEstimation):
        return _fit_single_rule(estimation, taus, calibration)
    row_indices = {} if calibration is None else dict(split_rows(calibration.rows))
    fit_rule = partial(_fit_group_rule, estimation, taus, calibration, row_indices)
    outcomes = map_groups(fit_rule, estimation.grouping.sizes)
    return GroupedIntervalRule([None if isinstance(x, QrciError) else x for x in outcomes])


def _fit_group_rule(
    estimation: GroupedEstimation,
    taus: Array,
    calibration: HeldOutData | None,
    row_indices: dict[int, Array],
    group: int,
) -> GroupMember[IntervalRule]:
    if np.isnan(estimation.estimate.coef[group]).any():
        raise InputError(f"A group has no fit: {estimation.estimate.reasons[group]}.")
    member = estimation.get_member(group)
    if calibration is not None:
        indices = row_indices.get(group, np.arange(0))
        rows = estimation.create_member(member, None).localize_rows(calibration.rows, indices)
        calibration = HeldOutData(rows, *(column[indices] for column in calibration[1:]))
    return estimation.create_member(member, _fit_single_rule(member, taus, calibration))


def _fit_single_rule(
    estimation: Estimation, taus: Array, calibration: HeldOutData | None
) -> IntervalRule:
    tails = estimation.refit_taus(taus)
    if calibration is not None:
        return calibrate_rule(tails.estimator, tails.estimate, calibration)
    if not isinstance(tails, LinearEstimation) or tails.fit.restrictions is not None:
        return _cross_validate_estimator(tails)
    fit = tails.fit
    min_tail_rows = _MIN_TAIL_ROWS_PER_EFFECT * fit.problem.design.rank
    if fit.problem.levels and fit.nobs * taus[0] < min_tail_rows:
        return _fit_rule_about_median(fit, tails.data.training_rows)
    return _cross_validate_linear_fit(fit, tails.data.training_rows)


def calibrate_rule(
    estimator: Estimator, tails: ParameterEstimate, calibration: HeldOutData
) -> IntervalRule:
    """Return the conformal rule about the estimates at a lower and an upper tau."""
    rows = calibration.rows
    fitted = np.sort(rows.mask_invalid(estimator.predict_quantiles(tails, rows)))
    margins = compute_conformal_margins(calibration, fitted, tails.taus[0])
    return IntervalRule(tails, margins, is_calibrated=True)


def _cross_validate_estimator(tails: Estimation) -> IntervalRule:
    """Return the rule for any estimator, from one refit for each fold."""
    problem, estimate = tails.data.problem, tails.estimate
    rank = int(estimate.coef.any(axis=0).sum()) + sum(int(x.max()) for x in problem.levels)
    held_out = _assign_folds(problem, tails.dependence, tails.fitted_values[0], rank, True)
    counts = 1 if problem.counts is None else problem.counts
    residuals = [
        tails.compute_refit_residuals(counts - (1 - _HELD_OUT_WEIGHT) * fold)[:, fold > 0]
        for fold in held_out
        if fold.any()
    ]
    margins = _compute_margins(problem, tails.taus, np.hstack(residuals), held_out)
    return IntervalRule(_widen_unseen_levels(tails, margins), margins)


def _widen_unseen_levels(tails: Estimation, margins: Array) -> ParameterEstimate:
    """Return the estimate, with the further margin of an unseen random level as that one's effect.

    Its residuals are those from the population curve. Among G levels, the effects are scaled as for
    a new normal observation: by Student's t on G - 1 degrees of freedom, and ``(G + 1) / (G - 1)``.
    """
    problem, effects = tails.data.problem, tails.estimate.effects
    if not any(factor.is_random for factor in tails.data.absorbed):
        return tails.estimate
    counts = np.ones((1, len(problem.y))) if problem.counts is None else problem.counts[None]
    tail, widened = min(tails.taus[0], 0.25), [tuple(map(np.copy, x)) for x in effects]
    for j, codes in enumerate(problem.levels):
        G = int(codes.max()) + 1
        scale = stdtrit(G - 1, tail) / ndtri(tail) * np.sqrt((G + 1) / (G - 1))
        residuals = tails.residuals + scale * np.array([x[j][codes] for x in effects])
        excess = _compute_margins(problem, tails.taus, residuals, counts) - margins
        widened[0][j][-1], widened[1][j][-1] = min(excess[0], 0), max(excess[1], 0)
    return replace(tails.estimate, effects=widened)


def _cross_validate_linear_fit(fit: Fit, rows: DesignRows) -> IntervalRule:
    """Return the rule for the linear program's ``fit`` of ``rows`` at a lower and an upper tau."""
    design = fit.problem.design
    margins = _compute_margins(fit.problem, fit.taus, *_compute_fold_residuals(fit))
    rule = IntervalRule(
        extract_estimate(fit), margins, level_variances=_compute_level_variances(fit)
    )
    if not rows.levels:
        inverse_gram = np.linalg.inv(design.compute_gram(np.ones(len(fit.y))))
        rule = rule._replace(variance_root=design.whiten(np.eye(design.rank)) @ inverse_gram)
    sample = slice(None, None, len(fit.y) // _LEVERAGE_SAMPLE_SIZE + 1)
    rows = DesignRows(rows.X[sample], tuple(x[sample] for x in rows.levels), rows.labels[sample])
    typical_width = np.median(np.diff(rule.predict_bounds(LinearEstimator(), rows)))
    typical_variance = float(np.median(rule.compute_variances(rows)))
    # Where too few rows determine a prediction to reach its tails, their range is too narrow, and
    # the margins are those of typical rows. So it gets a typical width, plus its centre's error.
    return rule._replace(
        rare_variance=max(fit.taus[0], _RARE_LEVERAGE_RATIO * typical_variance),
        unit_width=float(typical_width / np.sqrt(1 + typical_variance)),
    )


def _compute_level_variances(fit: Fit) -> tuple[Array, ...]:
    """Return 1 / m for each absorbed level of m observations: the variance of its mean."""
    return tuple(1 / np.bincount(codes, fit.counts) for codes in fit.problem.levels)


def _fit_rule_about_median(fit: Fit, rows: DesignRows) -> IntervalRule:
    """Return the rule for levels that have too few rows for quantiles of their own.

    It is the median's fit, plus an interval for its out-of-fold residuals. That depends on the
    columns, on the variance of the row's effects, and on the residual scale of the row's levels.
    """
    problem = fit.problem
    median = replace(fit, solutions=(solve_problem(problem, 0.5),))
    [residuals], held_out = _compute_fold_residuals(median)
    folds, indices = held_out.nonzero()
    # A held-out row must not contribute to the scale that predicts its own residual.
    subsets = [*(fit.counts - held_out), fit.counts]
    training_residuals = median.solutions[0].compute_residuals()
    scales = [_estimate_level_scales(training_residuals, codes, subsets) for codes in rows.levels]
    levels = tuple(codes[indices] for codes in rows.levels)
    fold_scales = [scale[folds, codes] for scale, codes in zip(scales, levels, strict=True)]
    level_variances, labels = _compute_level_variances(fit), rows.labels[indices]
    features = build_features(
        DesignRows(rows.X[indices], levels, labels), level_variances, fold_scales
    )
    weights = None if problem.weights is None else problem.weights[indices]
    counts = None if problem.counts is None else held_out[folds, indices]
    inner, columns = Problem(features, residuals, weights, counts).drop_redundant_columns()
    inner_fit = Fit(inner, solve_path(inner, fit.taus))
    return _cross_validate_linear_fit(inner_fit, DesignRows(inner.X, (), labels))._replace(
        median=extract_estimate(median),
        level_variances=level_variances,
        level_scales=tuple(scale[-1] for scale in scales),
        feature_columns=columns,
    )


def _estimate_level_scales(residuals: Array, level: Array, subsets: list[Array]) -> Array:
    """Return each level's residual standard deviation, in a row for each subset of row counts."""
    residuals = residuals.clip(*np.quantile(residuals, [_WINSORIZED_SHARE, 1 - _WINSORIZED_SHARE]))
    prior_squares = _PRIOR_DF * residuals.var()
    scales = []
    for counts in subsets:
        sizes = np.bincount(level, counts)
        means = np.bincount(level, counts * residuals) / sizes.clip(1)
        squares = np.bincount(level, counts * (residuals - means[level]) ** 2)
        scales.append(np.sqrt((squares + prior_squares) / ((sizes - 1).clip(0) + _PRIOR_DF)))
    return np.array(scales)


def _compute_margins(problem: Problem, taus: Array, residuals: Array, held_out: Array) -> Array:
    """Return what to add to a lower and an upper quantile, from their out-of-fold residuals."""
    folds, indices = held_out.nonzero()
    weights = np.ones(len(indices)) if problem.weights is None else problem.weights[indices]
    margins = [
        _estimate_upper_quantile(exceedances, weights, held_out[folds, indices], tail)
        for exceedances, tail in ((-residuals[0], taus[0]), (residuals[1], 1 - taus[1]))
    ]
    # Moving a bound inward would gain little, and could reverse a narrow interval.
    return np.asarray(np.maximum(margins, 0) * [-1, 1])


def _compute_fold_residuals(fit: Fit) -> tuple[Array, Array]:
    """Return each tau's out-of-fold residuals, at the nonzero held-out counts, and those counts."""
    problem, dependence = fit.problem, fit.dependence
    # If most clusters have dummies of their own, new rows can only come from these clusters.
    has_new_clusters = (
        fit.groups is None or 2 * find_single_unit_directions(fit).shape[1] < fit.n_groups
    )
    fitted = fit.predict(problem.X, problem.levels)[0]
    held_out = _assign_folds(problem, dependence, fitted, problem.design.rank, has_new_clusters)
    cells = held_out.nonzero()
    counts = fit.counts - (1 - _HELD_OUT_WEIGHT) * held_out
    variants = [counts]
    if problem.levels:
        # A level's other rows often leave its effect in a range, where the held-out row's weight
        # must not determine it. Opposite perturbations select opposite ends, which are averaged.
        ranks = np.argsort(np.argsort(fit.y))
        perturbation = _WEIGHT_PERTURBATION * np.sin(np.square(ranks, dtype=float))
        variants = [counts * (1 + perturbation), counts * (1 - perturbation)]
    residuals = []
    solvers = create_refitters(fit.solutions, reweighting=True)
    for solution, refitter in zip(fit.solutions, solvers, strict=True):
        changes = np.mean(
            [refitter.compute_fitted_changes(variant)[1][cells] for variant in variants], axis=0
        )
        residuals.append(solution.compute_residuals()[cells[1]] - changes)
    return np.array(residuals), held_out


def _assign_folds(
    problem: Problem, dependence: Dependence, fitted: Array, rank: int, has_new_clusters: bool
) -> Array:
    """Return how many of each row's observations each fold holds out.

    Clusters are held out whole if new rows come from new clusters, which absorbed effects preclude.
    """
    is_serial = not dependence.has_random_folds
    if not is_serial and (problem.levels or not has_new_clusters):
        dependence = Dependence()
    unit_count = (not is_serial and dependence.n_groups) or problem.nobs
    fold_count = min(2 + int(_FOLDS_PER_COLUMN_SHARE * (rank / unit_count)), _MAX_FOLDS)
    fold_count = max(fold_count, _MIN_TIME_FOLDS) if is_serial else fold_count
    order = np.argsort(problem.y + fitted)
    held_out = dependence.assign_folds(problem, fold_count, order, _parallel.create_rng(0))
    for codes in problem.levels:
        # The only observation of a level cannot be predicted from the others.
        held_out[:, np.bincount(codes, problem.counts)[codes] == 1] = 0
    if not held_out.any():
        raise InferenceError(
            "prediction_interval cannot estimate the residual distribution: every row is alone in "
            "its level of absorb."
        )
    return held_out


def _estimate_upper_quantile(values: Array, weights: Array, counts: Array, tail: float) -> float:
    """Return the value that a new one exceeds with probability ``tail``.

    A new value exceeds the i-th largest of n with probability ``i / (n + 1)``. With weights, n is
    Kish's effective sample size. Beyond the largest value, the tail is extrapolated as normal.
    """
    order = np.argsort(-values)
    values = values[order]
    loss_weights = (weights * counts / weights.max())[order]
    n = loss_weights.sum() ** 2 / (loss_weights**2 / counts[order]).sum()
    survival = (n * (loss_weights.cumsum() - loss_weights / 2) / loss_weights.sum() + 0.5) / (n + 1)
    if tail >= survival[0]:
        return float(np.interp(tail, survival, values))
    median = np.interp(0.5, survival, values)
    return float(median + (values[0] - median) * ndtri(tail) / ndtri(survival[0]))
