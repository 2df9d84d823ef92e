"""`LocationScaleEstimator`, and its bootstrap by influence functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy.linalg import block_diag

from qrci._data.model_data import ModelData
from qrci._dependence.base import Dependence
from qrci._dependence.effect_counts import is_short_panel
from qrci._estimators.base import Estimation, Estimator, replace_weights
from qrci._estimators.estimate import ParameterEstimate, Unidentified
from qrci._estimators.fit import Fit
from qrci._estimators.location_scale.dependence import (
    cluster_by_units,
    compute_df,
    compute_variance,
    draw_unit_noise,
    select_lag_dependence,
)
from qrci._estimators.location_scale.moments import (
    LongLevelFit,
    MomentFit,
    PublishedFit,
    ShortLevelFit,
)
from qrci._estimators.location_scale.regression import LagSplit, split_in_time
from qrci._estimators.location_scale.specification import compute_shape_statistics
from qrci._solver import Problem
from qrci._typing import Array
from qrci._validation import MAX_CELLS, check_size

# A correlation of adjacent rows is reported from this many standard errors.
_MIN_Z = 3
_LAG_REASON = (
    "a lag of the response biases every coefficient in a model with an effect for each unit. Pass "
    "time= to the model, so that the bias can be corrected"
)


@dataclass(frozen=True, eq=False)
class LocationScaleEstimator(Estimator):
    """The estimator of `LocationScaleQuantReg`.

    ``find_lag_columns`` marks the columns that are lags of the response within a factor's levels.
    """

    correct_bias: bool = True
    find_lag_columns: Callable[[Problem, Array], Array] | None = None
    title: ClassVar[str] = "Location-scale quantile regression"
    family: ClassVar[str] = "location_scale"
    supports_absorb: ClassVar[bool] = True

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Fit the location and the scale by least squares, which needs no ``start``."""
        return self.fit_data(replace_weights(data, weights), np.asarray(taus, dtype=float)).estimate

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``, and keep the regressions for inference."""
        estimation = LocationScaleEstimation(self, data.require_full_rank(), taus, block_length)
        return estimation.evaluate_fit()


def _refit_linearly(
    problem: Problem, coef: Array, loadings: Array, influence: Array, counts: Array
) -> Array:
    """Return the coefficients under each row of ``counts``, to first order.

    ``influence`` is on the location, the scale and the errors' quantiles, and ``loadings`` holds
    the quantiles followed by the scale's coefficients.
    """
    (K, p), design = coef.shape, problem.design
    multipliers = counts if problem.counts is None else counts / problem.counts
    shares = multipliers @ np.ascontiguousarray(design.loss_weights) / design.total_weight
    changes = multipliers @ influence / np.where(shares > 0, shares, np.nan)[:, None]
    location, scale, quantiles = np.split(changes, [p, 2 * p], axis=1)
    slopes = loadings[:K, None] * scale[:, None] + quantiles[..., None] * loadings[K:]
    return np.asarray(coef + location[:, None] + slopes)


class LocationScaleEstimation(Estimation):
    """A `MomentFit` at some taus."""

    estimator: LocationScaleEstimator
    statistic_names = (
        *Estimation.statistic_names,
        "moment_bse",
        "moment_df",
        "shape_statistics",
        "row_correlation",
    )

    @cached_property
    def _lag_columns(self) -> tuple[int, Array] | None:
        """The index of a factor within whose levels some columns are lags, and their indices."""
        problem, find_lag_columns = self.data.problem, self.estimator.find_lag_columns
        if find_lag_columns is None or not self.estimator.correct_bias:
            return None
        for k, codes in sorted(enumerate(problem.levels), key=lambda item: -item[1].max()):
            if len(columns := np.flatnonzero(find_lag_columns(problem, codes))):
                return k, columns
        return None

    @cached_property
    def _lag_split(self) -> LagSplit | None:
        if (times := self.data.rows.times) is None or self._lag_columns is None:
            return None
        return split_in_time(self.data.problem, *self._lag_columns, times)

    @property
    def _has_uncorrected_lag(self) -> bool:
        return self._lag_columns is not None and self._lag_split is None

    def _fit_moments(self, problem: Problem) -> MomentFit:
        pilot = PublishedFit(problem, self._lag_split)
        if not self.estimator.correct_bias:
            return pilot
        has_dummy_levels = not problem.levels and len(pilot.levels.sizes) > 1
        if has_dummy_levels or is_short_panel(self.data.problem):
            return ShortLevelFit(pilot, self.data.rows.times)
        return LongLevelFit(pilot)

    @cached_property
    def moments(self) -> MomentFit:
        """The fit that all taus share."""
        return self._fit_moments(self.data.problem)

    @cached_property
    def dependence(self) -> Dependence:
        """The declared dependence or, if there is none, the levels of the largest factor."""
        declared, problem = super().dependence, self.data.problem
        if self._lag_split is not None:
            return select_lag_dependence(declared, problem, self.moments.location.residuals)
        return cluster_by_units(declared, problem)

    @cached_property
    def estimate(self) -> ParameterEstimate:
        """The coefficients and effects at each tau, with the model's components as statistics."""
        moments, pilot, K = self.moments, self.moments.pilot, len(self.taus)
        location, scale = moments.location, moments.scale
        quantiles = moments.compute_quantiles(self.taus)
        pairs = list(zip(location.effects, scale.effects, strict=True))
        effects = [tuple(a + q * d for a, d in pairs) for q in quantiles]
        is_nonpositive = pilot.is_informative & (scale.fitted <= pilot.tolerance)
        published = pilot if pilot.split is None else PublishedFit(pilot.problem)
        statistics: dict[str, Sequence[Any] | Array] = {
            "location": [location.coef] * K,
            "scale": [scale.coef] * K,
            "error_quantile": quantiles,
            "uncorrected": published.compute_coef(self.taus),
            "is_corrected": [self.estimator.correct_bias] * K,
            "nonpositive_scale_count": [pilot.levels.counts @ is_nonpositive] * K,
        }
        coef = moments.compute_coef(self.taus)
        return ParameterEstimate(self.data.names, self.taus, coef, effects, statistics)

    def copy_state(self, source: Self, indices: Sequence[int]) -> None:
        """Take the fit of ``source`` at the taus with the given indices."""
        super().copy_state(source, indices)
        self.moments = source.moments
        self.moment_bse, self.moment_df = source.moment_bse[indices], source.moment_df[indices]

    def compute_refit_residuals(self, counts: Array) -> Array:
        """Return all rows' residuals after a refit, in which ``counts`` set the levels' sizes."""
        moments = self._fit_moments(replace(self.data.problem, counts=counts))
        shifts = np.outer(moments.compute_quantiles(self.taus), moments.scale.fitted)
        return np.asarray(moments.location.residuals - shifts)

    @cached_property
    def _influence(self) -> Array:
        """Each row's influence on the location, the scale and the K quantiles of the errors.

        Residual biases enter as further influences, so that any replicate weights allow for them.
        """
        moments, taus, (n, p) = self.moments, self.taus, self.data.X.shape
        check_size(n * (2 * p + len(taus)), MAX_CELLS, "cells (rows times coefficients and taus)")
        location, scale = moments.location, moments.scale
        influence = np.hstack(
            [
                location.compute_influence(),
                moments.compute_scale_influence(),
                moments.compute_quantile_influence(taus),
            ]
        )
        # The biases of near quantiles are taken as similar, and those of the two tails as opposite.
        modes = np.array([np.cos(np.pi * taus), np.sin(np.pi * taus)])
        biases = block_diag(
            location.residual_bias,
            [scale.residual_bias, moments.scale_bias_share * scale.coef],
            modes * moments.compute_quantile_bias(taus),
        )
        if biases.any():
            noise = draw_unit_noise(self.dependence, self.data.y, influence, len(biases))
            influence += noise @ biases
        return influence

    @cached_property
    def fit(self) -> Fit:
        """The input of an inference method, on the columns' residuals on the factors."""
        problem, moments, coef = self.data.problem, self.moments, self.estimate.coef
        within = replace(problem, X=np.ascontiguousarray(problem.design.X), levels=())
        quantiles = moments.compute_quantiles(self.taus)
        loadings = np.append(quantiles, moments.scale.coef)
        refit = partial(_refit_linearly, within, coef, loadings, self._influence)
        scale_residuals = moments.scale.residuals * (moments.pilot.levels.row_sizes > 2)
        scores = moments.location.residuals + np.outer(quantiles, scale_residuals)
        scores /= np.abs(scores).mean()
        gaps = [Unidentified(k, _LAG_REASON) for k in range(len(coef)) if self._has_uncorrected_lag]
        return Fit.from_estimate(
            within,
            self.taus,
            coef,
            self.residuals,
            self.dependence,
            refit,
            scores=scores,
            unidentified=gaps,
        )

    def _reduce_influence(self, reduce: Callable[[Dependence, Problem, Array], float]) -> Array:
        """Apply ``reduce`` to the influence on each coefficient of the location, then the scale."""
        columns = self._influence.T[: 2 * len(self.data.names)]
        values = np.array([reduce(self.fit.dependence, self.data.problem, x) for x in columns])
        is_estimable = self.fit.n_groups != 1 and not self._has_uncorrected_lag
        return np.tile(np.where(is_estimable, values, np.nan), (len(self.taus), 1))

    @cached_property
    def moment_bse(self) -> Array:
        """The sandwich standard errors of the location, then of the scale, repeated at each tau."""
        return np.sqrt(self._reduce_influence(compute_variance))

    @cached_property
    def moment_df(self) -> Array:
        """The degrees of freedom of `moment_bse`."""
        return self._reduce_influence(compute_df)

    @cached_property
    def row_correlation(self) -> list[float]:
        """Without ``time``, any significant correlation of a short level's adjacent rows, or 0."""
        moments, correlation = self.moments, 0.0
        if isinstance(moments, ShortLevelFit) and self.data.rows.times is None:
            serial = moments.estimate_serial_correction(np.arange(len(self.data.y), dtype=float))
            if serial is not None:
                variance = compute_variance(self.dependence, self.data.problem, serial.influence)
                correlation = serial.correlation * (serial.correlation**2 > _MIN_Z**2 * variance)
        return [correlation] * len(self.taus)

    @cached_property
    def shape_statistics(self) -> list[Array]:
        """The flattened output of `compute_shape_statistics`, which is the same at each tau."""
        statistics = compute_shape_statistics(self.moments.pilot, self.fit.dependence)
        return [statistics.ravel()] * len(self.taus)
