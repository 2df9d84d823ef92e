"""The sample quantiles of the residuals over their fitted scales, and their influence."""

from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from qrci._estimators.location_scale.regression import Regression, fit_regression
from qrci._typing import Array


class SampleQuantiles:
    """The distribution of ``location.residuals / scale.fitted``.

    ``shares`` multiply the rows' weights, and must be 0 where the fitted scale is.
    """

    def __init__(self, location: Regression, scale: Regression, shares: Array) -> None:
        self._location, self._scale, self._shares = location, scale, shares
        self._errors = location.residuals / np.where(shares > 0, scale.fitted, 1)
        self._weights = location.problem.design.apply_weights(shares)

    @cached_property
    def _distribution(self) -> tuple[Array, Array]:
        """The sorted errors, and their cumulative weights."""
        errors, weights = self._errors[self._weights > 0], self._weights[self._weights > 0]
        if weights.min() == weights.max():
            return np.sort(errors), np.arange(1.0, len(errors) + 1)
        order = np.argsort(errors)
        return errors[order], weights[order].cumsum()

    def compute_quantiles(self, taus: Array) -> Array:
        """Return the weighted quantile at each tau."""
        errors, totals = self._distribution
        # The margin selects the lower end of an interval of solutions, despite rounding.
        return np.asarray(errors[totals.searchsorted(taus * totals[-1] * (1 - 1e-12))])

    def compute_influence(self, taus: Array) -> Array:
        """Return the influence of a sample quantile, less that of the fit at which it is taken."""
        problem, weights, scales = self._location.problem, self._weights, self._scale.fitted
        design, quantiles = problem.design, self.compute_quantiles(taus)
        # Bofinger's bandwidth, on the scale of normal scores, where it cannot leave (0, 1).
        z = ndtri(taus)
        density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        width = (4.5 / (design.nobs * density * (2 * z**2 + 1) ** 2)) ** 0.2
        spacings = self.compute_quantiles(ndtr(z + width)) - self.compute_quantiles(ndtr(z - width))
        signs = (taus - (self._errors[:, None] <= quantiles)) * spacings / (2 * width * density)
        # The derivative 1 / scale holds only where a scale exceeds its own sampling error.
        variance = np.average(scales, weights=weights) ** 2 * design.rank / design.nobs
        slopes = fit_regression(problem, self._shares * scales / (scales**2 + variance)).fitted
        shifts = self._location.residuals[:, None] + np.outer(self._scale.residuals, quantiles)
        influence = weights[:, None] * signs - design.apply_weights(slopes)[:, None] * shifts
        influence -= np.outer(weights / weights.sum(), influence.sum(axis=0))
        return np.asarray(influence / weights.sum())
