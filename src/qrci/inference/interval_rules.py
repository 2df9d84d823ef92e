"""Prediction intervals as row-free rules, which a saved file can store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrci._data.design_spec import DesignRows
from qrci._estimators.base import Estimator
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.grouped import GroupedEstimator
from qrci._estimators.grouped_estimate import GroupMember, predict_by_member
from qrci._typing import Array


class IntervalRule(NamedTuple):
    """The bounds are the fitted quantiles of ``tails`` plus the two ``margins``.

    A row whose `compute_variances` h exceeds ``rare_variance`` gets a width of at least
    ``unit_width * sqrt(1 + h)``. With a ``median``, the bounds are offsets from it, and ``tails``
    is fitted on the ``feature_columns`` of `build_features`.
    """

    tails: ParameterEstimate
    margins: Array
    is_calibrated: bool = False
    variance_root: Array | None = None
    level_variances: tuple[Array, ...] = ()
    rare_variance: float = np.inf
    unit_width: float = 0.0
    median: ParameterEstimate | None = None
    level_scales: tuple[Array, ...] = ()
    feature_columns: Array | None = None

    def compute_variances(self, rows: DesignRows) -> Array:
        """Return the variance of each row's least-squares fitted value, over the errors'."""
        if self.variance_root is None:
            return sum_by_level(self.level_variances, rows)
        return np.asarray(np.square(rows.X @ self.variance_root).sum(axis=1))

    def predict_bounds(self, estimator: Estimator, rows: DesignRows) -> Array:
        """Return the lower and the upper bound for each row."""
        center: Array | float = 0.0
        if self.median is not None:
            center = estimator.predict_quantiles(self.median, rows)
            scales = list(map(np.take, self.level_scales, rows.levels, strict=True))
            features = build_features(rows, self.level_variances, scales)
            rows = DesignRows(features[:, self.feature_columns], (), rows.labels)
        bounds = estimator.predict_quantiles(self.tails, rows)
        bounds = np.sort((np.sort(bounds) if self.is_calibrated else bounds) + self.margins)
        if np.isfinite(self.rare_variance):
            variances = self.compute_variances(rows)
            rare = np.flatnonzero(variances > self.rare_variance)
            shortfall = self.unit_width * np.sqrt(1 + variances[rare]) - np.diff(bounds[rare])[:, 0]
            bounds[rare] += np.outer(shortfall.clip(0) / 2, [-1, 1])
        if estimator.family == "count":
            # A margin is interpolated between whole residuals, and may reach below zero.
            return np.asarray(np.abs(np.round(bounds).clip(0)))
        return np.asarray(center + bounds)


class GroupedIntervalRule(NamedTuple):
    """An `IntervalRule` for each group of ``by``, or None where there is none."""

    members: Sequence[GroupMember[IntervalRule] | None]

    def predict_bounds(self, estimator: Estimator, rows: DesignRows) -> Array:
        """Return the lower and the upper bound for each row, by its own group's rule."""
        assert isinstance(estimator, GroupedEstimator)
        member = estimator.member
        return predict_by_member(
            self.members, rows, lambda rule, local: rule.predict_bounds(member, local), 2
        )


type AnyIntervalRule = IntervalRule | GroupedIntervalRule


def sum_by_level(values: tuple[Array, ...], rows: DesignRows) -> Array:
    """Return each row's sum over the factors of its level's value."""
    return np.asarray(np.sum(list(map(np.take, values, rows.levels, strict=True)), axis=0))


def build_features(
    rows: DesignRows, level_variances: tuple[Array, ...], scales: Sequence[Array]
) -> Array:
    """Return the predictors of a residual's quantiles: X, and its levels' variance and scales."""
    variances = sum_by_level(level_variances, rows)
    return np.column_stack([np.ones(len(variances)), rows.X, variances, *scales])
