"""The test that no column changes the errors' skewness or kurtosis."""

import numpy as np

from qrci._dependence.base import Dependence
from qrci._estimators.location_scale.dependence import compute_variance
from qrci._estimators.location_scale.moments import PublishedFit
from qrci._typing import Array

# The orders of the L-moments that are tested.
TESTED_MOMENTS = {3: "skewness", 4: "kurtosis"}
# Estimated effects bias a ratio's slope on a standardised column, which many units would detect.
# In simulations the bias is up to twice ``factor * v * (weight * v + h)``, for the relative
# variation v of the scale within levels and the leverage h of other factors. Its square is added
# to the variance.
_BIAS_FACTORS, _VARIATION_WEIGHT = {3: 0.3, 4: 1.0}, 0.15
# A column with less than this share of its magnitude about its mean is a constant.
_MIN_VARYING_SHARE = 1e-12


def compute_shape_statistics(fit: PublishedFit, dependence: Dependence) -> Array:
    """Return the t statistic of each tested moment's slope on each column, of shape (2, p).

    Under the model, every L-moment is proportional to the scale. So the pseudo-values of one, less
    their ratio times those of the L-scale, are uncorrelated with the columns. A statistic is NaN
    for a constant column, or if no level has more observations than the moment's order.
    """
    levels, X, scales = fit.levels, fit.problem.design.X, fit.scale.fitted
    errors = fit.standardize_residuals()
    values = levels.compute_pseudo_values(levels.rank_rows(errors), errors, max(TESTED_MOMENTS))
    statistics = np.full((len(TESTED_MOMENTS), X.shape[1]), np.nan)
    deviations = (scales - levels.compute_means(scales)) * levels.pilot_inflation[levels.codes]
    for row, order in zip(statistics, TESTED_MOMENTS, strict=True):
        weights = levels.weights * (1 - order / np.maximum(levels.row_sizes, order))
        if (total := weights @ values[:, 0]) <= 0:
            continue
        scores = values[:, order - 2] - values[:, 0] * (weights @ values[:, order - 2]) / total
        variation = np.sqrt(weights.sum() * (weights @ deviations**2)) / (weights @ scales)
        leverage = fit.compute_other_leverage()
        bias = _BIAS_FACTORS[order] * variation * (_VARIATION_WEIGHT * variation + leverage)
        for j, column in enumerate(X.T):
            x = column - levels.compute_means(column)
            sd = np.sqrt(np.average(x**2, weights=weights))
            if sd > _MIN_VARYING_SHARE * np.abs(column).max():
                terms = weights * scores * x / (sd * total)
                variance = compute_variance(dependence, fit.problem, terms)
                row[j] = terms.sum() / np.sqrt(variance + bias**2)
    return statistics
