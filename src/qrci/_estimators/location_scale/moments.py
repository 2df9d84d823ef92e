"""The three fits of the location, the scale and the errors' quantiles. None depends on tau."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np

from qrci._estimators.location_scale.levels import Levels
from qrci._estimators.location_scale.regression import (
    LagSplit,
    Regression,
    correct_for_lags,
    fit_regression,
)
from qrci._estimators.location_scale.sample_quantiles import SampleQuantiles
from qrci._estimators.location_scale.serial import SerialCorrection, estimate_serial_correction
from qrci._estimators.location_scale.shape import MAX_ORDER, ErrorShape, compute_order_weights
from qrci._solver import Problem
from qrci._typing import Array
from qrci.errors import InputError
lazy from qrci._solver.sparse.least_squares import ReweightedLeastSquares

# A residual below this share of the largest response is rounding error.
_ROUNDING_SHARE = 1e-13
# The weight of a level that has no information about the scale's slopes, which keeps its effect.
_MIN_LEVEL_WEIGHT = 1e-7
# The correction for leverage diverges at 1/2. At this leverage, it is a factor of 2.4.
_MAX_LEVERAGE = 1 / 3
# Errors in the ranks bias the scale's slopes by up to twice this share, in simulations.
_RANKING_BIAS = 0.02
# The correction for serial correlation assumes a normal autoregression. This share of it is taken
# as the standard deviation of its error.
_SERIAL_BIAS = 0.25
# Below this share of the mean scale, a row's weight in the errors' quantiles is proportional to its
# scale. That bounds the effect of the fit's own error on the row's standardised residual.
_SMALL_SCALE_SHARE = 0.5
_SCALE_UNIDENTIFIED = (
    "The scale's slopes are not identified: they require each column to vary within absorbed "
    "levels of at least 3 observations. Remove the column, or use QuantReg at tau=0.5."
)


class MomentFit(ABC):
    """The regressions for the ``location`` and the ``scale``, and the quantiles of U.

    An influence is each row's contribution to an estimate's error, with a column for each estimate.
    A residual bias is a standard deviation for what the correction leaves.
    """

    location: Regression
    scale: Regression
    # The residual bias of the scale's coefficients, as a share of them.
    scale_bias_share = 0.0

    @property
    @abstractmethod
    def pilot(self) -> PublishedFit:
        """The fit before any correction for the levels' sizes."""

    @abstractmethod
    def compute_quantiles(self, taus: Array) -> Array:
        """Return the errors' quantile at each tau."""

    @abstractmethod
    def compute_quantile_influence(self, taus: Array) -> Array:
        """Return the influence on `compute_quantiles`."""

    @abstractmethod
    def compute_quantile_bias(self, taus: Array) -> Array:
        """Return the residual bias of `compute_quantiles`."""

    def compute_scale_influence(self) -> Array:
        """Return the influence on the scale's coefficients."""
        return self.scale.compute_influence()

    def compute_coef(self, taus: Array) -> Array:
        """Return the coefficients of each quantile, of shape (K, p)."""
        shifts = np.outer(self.compute_quantiles(taus), self.scale.coef)
        return np.asarray(self.location.coef + shifts)


class PublishedFit(MomentFit):
    """The estimator of Machado and Santos Silva (2019), on residuals corrected for any lags.

    Attributes
    ----------
    tolerance : float
        A bound on the rounding error of a residual or a fitted scale.
    """

    def __init__(self, problem: Problem, split: LagSplit | None = None) -> None:
        self.problem, self.levels, self.split = problem, Levels(problem), split
        self.location = fit_regression(problem, problem.y, split)
        self.tolerance = _ROUNDING_SHARE * float(np.abs(problem.y).max())
        residuals = self.location.residuals
        # A singleton's residual is 0, so its sign and its standardised value are undefined.
        self.is_informative = self.levels.row_sizes > 1
        if not (np.abs(residuals) > self.tolerance).any():
            raise InputError(
                "The scale is not identified: the location fits every row exactly. Use QuantReg."
            )
        if problem.X.shape[1] and self.levels.sizes.max() < 3:
            raise InputError(_SCALE_UNIDENTIFIED)
        is_positive = residuals >= -self.tolerance
        share = np.average(is_positive, weights=self.levels.weights * self.is_informative)
        self.scale = fit_regression(problem, 2 * residuals * (is_positive - share), split)

    @property
    def pilot(self) -> PublishedFit:
        """The fit itself."""
        return self

    def compute_other_leverage(self, *, with_columns: bool = False) -> float:
        """Return the share of the variation within levels that the other factors' effects fit."""
        design, level_count = self.problem.design, len(self.levels.sizes)
        rank = max(design.rank - level_count - design.shape[1] * (not with_columns), 0)
        return float(rank / max(design.nobs - level_count, 1))

    def standardize_residuals(self) -> Array:
        """Return the residuals, over their scale relative to their level's."""
        column_part = self.problem.X @ self.scale.coef
        return self.levels.standardize_residuals(
            self.location.residuals, self.scale.fitted, column_part
        )

    @cached_property
    def _sample(self) -> SampleQuantiles:
        is_defined = self.is_informative & (np.abs(self.scale.fitted) > self.tolerance)
        return SampleQuantiles(self.location, self.scale, is_defined.astype(float))

    def compute_quantiles(self, taus: Array) -> Array:
        """Return the quantiles of the residuals over their scales, including negative ones."""
        return self._sample.compute_quantiles(taus)

    def compute_quantile_influence(self, taus: Array) -> Array:
        """Return the influence on those sample quantiles."""
        return self._sample.compute_influence(taus)

    def compute_quantile_bias(self, taus: Array) -> Array:
        """Return zeros: the published estimator has no allowance for its bias."""
        return np.zeros(len(taus))


def _correct_for_leverage(levels: Levels, response: Array, leverage: float) -> Array:
    """Undo the shrinkage of absolute residuals from fitting effects of this mean leverage.

    For normal errors, a residual's variance is ``(1 - 2 h) s**2`` plus h times the mean ``s**2``.
    """
    h, means = min(leverage, _MAX_LEVERAGE), levels.compute_means(response)
    return np.asarray((means + (response - means) * (1 - h) / (1 - 2 * h)) / np.sqrt(1 - h))


def _pair_moments(odd: Array, even: Array) -> tuple[Array, Array]:
    """Return the moments from order 3, and their L-scales, given columns from order 2."""
    sources = {order: odd if order % 2 else even for order in range(3, MAX_ORDER + 1)}
    moments = np.column_stack([values[:, order - 2] for order, values in sources.items()])
    return moments, np.column_stack([values[:, 0] for values in sources.values()])


class CorrectedFit(MomentFit, ABC):
    """Base class of the fits that correct the scale of a ``pilot``."""

    def __init__(self, pilot: PublishedFit) -> None:
        self._pilot, self.location = pilot, pilot.location

    @property
    def pilot(self) -> PublishedFit:
        """The fit that is corrected."""
        return self._pilot


class LongLevelFit(CorrectedFit):
    """The published fit, corrected for the small leverage of any absorbed effects."""

    def __init__(self, pilot: PublishedFit) -> None:
        super().__init__(pilot)
        design = pilot.problem.design
        self.scale, self.scale_bias_share = pilot.scale, design.rank / design.nobs
        if effect_count := design.rank - design.shape[1]:
            leverage = effect_count / design.nobs
            response = _correct_for_leverage(pilot.levels, pilot.scale.response, leverage)
            self.scale = fit_regression(pilot.problem, response, pilot.split)
        scales = pilot.scale.fitted
        threshold = _SMALL_SCALE_SHARE * np.average(np.abs(scales), weights=pilot.levels.weights)
        shares = (scales / threshold).clip(0, 1) * pilot.is_informative
        self._sample = SampleQuantiles(pilot.location, pilot.scale, shares)

    def compute_quantiles(self, taus: Array) -> Array:
        """Return the pilot's quantiles, with less weight on the rows of small scale."""
        return self._sample.compute_quantiles(taus)

    def compute_quantile_influence(self, taus: Array) -> Array:
        """Return the influence on those sample quantiles."""
        return self._sample.compute_influence(taus)

    def compute_quantile_bias(self, taus: Array) -> Array:
        """Return the allowance for leverage, which is of the order of the bias."""
        return np.full(len(taus), self.scale_bias_share)


class ShortLevelFit(CorrectedFit):
    """The scale and the errors' shape from each level's L-moments, in which its effects cancel.

    With ``times``, the scale is also corrected for serial correlation, by ``serial``.
    """

    def __init__(self, pilot: PublishedFit, times: Array | None) -> None:
        super().__init__(pilot)
        levels, T = pilot.levels, pilot.levels.row_sizes
        leverage = min(pilot.compute_other_leverage(), _MAX_LEVERAGE)
        # The correction for leverage is exact only for normal errors, and omits the columns.
        leverage_bias = pilot.compute_other_leverage(with_columns=True) / 2
        self.scale_bias_share = float(np.hypot(_RANKING_BIAS, leverage_bias))
        self._errors = errors = pilot.standardize_residuals()
        order = levels.rank_rows(errors)
        # Errors in the pilot bias the odd ratios least if the residuals are standardised, and the
        # even ones least if they are only ranked.
        self._odd = levels.compute_pseudo_values(order, errors, MAX_ORDER - 1)
        self._even = levels.compute_pseudo_values(order, self.location.residuals, MAX_ORDER)
        self.shape = self._estimate_shape(leverage)
        scales = self._even[:, 0].copy()
        self.serial = None if times is None else self.estimate_serial_correction(times)
        if self.serial is not None:
            scales *= self.serial.factors
            change = np.average(self.serial.factors - 1, weights=levels.weights * (T > 2))
            self.scale_bias_share = float(np.hypot(self.scale_bias_share, _SERIAL_BIAS * change))
        if levels.sizes.min() < 2:
            scales[T < 2] = np.average(scales, weights=levels.weights * (T > 1))
        scales *= self.shape.mean_deviation
        response = _correct_for_leverage(levels, scales, leverage) if leverage else scales
        self.scale = correct_for_lags(self._regress_scales(response), pilot.split)

    def estimate_serial_correction(self, times: Array) -> SerialCorrection | None:
        """Estimate the errors' correlation between consecutive ``times``, if that is defined."""
        return estimate_serial_correction(self.pilot.levels, self._errors, self._odd[:, 0], times)

    def _estimate_shape(self, leverage: float) -> ErrorShape:
        """Pool each ratio over the levels, by their information about it."""
        levels = self.pilot.levels
        level_weights = compute_order_weights(levels.sizes)
        moments, scales = _pair_moments(*map(levels.compute_sums, (self._odd, self._even)))
        totals = (scales * level_weights).sum(axis=0)
        self._order_weights = level_weights / np.where(totals > 0, totals, np.inf)
        self._ratios = (moments * self._order_weights).sum(axis=0)
        # Kish's factor, for unequal weights.
        weights = levels.weights * self.pilot.is_informative / levels.weights.max()
        efficiency = weights.sum() ** 2 / (weights @ (weights / levels.counts.clip(1)))
        efficiency /= levels.counts @ self.pilot.is_informative
        information = efficiency * levels.sizes @ level_weights
        # Other factors' effects add a mean of errors to each residual, which is nearly normal.
        return ErrorShape(self._ratios, information, (1 - leverage) ** 1.5)

    def _regress_scales(self, response: Array) -> Regression:
        """Weight each level by its information about the scale's slopes, ``(T - 2) / (T - 1)``."""
        problem, levels = self.pilot.problem, self.pilot.levels
        shares = (levels.sizes - 2) / np.maximum(levels.sizes - 1, 1)
        shares = np.maximum(shares, _MIN_LEVEL_WEIGHT)[levels.codes]
        weights = shares if problem.weights is None else shares * problem.weights
        weighted = replace(problem, weights=weights)
        if not problem.levels:
            return fit_regression(weighted, response)
        solver = ReweightedLeastSquares(problem.design, shares)
        if solver.compute_min_information() < 10 * _MIN_LEVEL_WEIGHT:
            raise InputError(_SCALE_UNIDENTIFIED)
        return Regression(weighted, response, *solver.solve_response(response))

    @cached_property
    def _ratio_influence(self) -> Array:
        levels, (moments, scales) = self.pilot.levels, _pair_moments(self._odd, self._even)
        deviations = moments - scales * self._ratios
        return np.asarray(deviations * self._order_weights[levels.codes] * levels.weights[:, None])

    def compute_quantiles(self, taus: Array) -> Array:
        """Return the quantiles of ``shape``."""
        return self.shape.compute_quantiles(taus)

    def compute_quantile_influence(self, taus: Array) -> Array:
        """Return the influence through the L-moment ratios."""
        return np.asarray(self._ratio_influence @ self.shape.compute_gradients(taus))

    def compute_quantile_bias(self, taus: Array) -> Array:
        """Return the error of predicting a quantile from the ratios."""
        return self.shape.compute_residual_bias(taus)

    def compute_scale_influence(self) -> Array:
        """Return the influence through the regression, and through the factors on its response."""
        relative = self._ratio_influence @ self.shape.deviation_gradient
        if self.serial is not None:
            relative += self.serial.influence * self.serial.gradient
        return np.asarray(self.scale.compute_influence() + np.outer(relative, self.scale.coef))
