"""The weighted least-squares fit, which coefficient plots show for comparison."""

from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from qrci._estimators.fit import Fit
from qrci._typing import Array


def fit_least_squares(fit: Fit, alpha: float) -> Array:
    """Return each coefficient and its confidence limits, in an array of shape (p, 3).

    The standard errors are White's, or clustered by the fit's groups or time blocks, with Stata's
    small-sample corrections. Two-way clusters are combined as in `qrci.inference.two_way`.
    """
    problem = replace(fit.problem, weights=np.sqrt(fit.weights))
    design, n = problem.design, fit.nobs
    coef, effects = design.solve_least_squares(fit.y)
    count_factors = fit.counts if fit.groups is not None else np.sqrt(fit.counts)
    scores = count_factors * fit.weights * problem.compute_residuals(coef, effects)
    influences = design.to_coefficients(design.whiten(design.X)).T * scores
    variance = fit.dependence.combine_ways(
        lambda way: way.variance_scale * np.square(way.aggregate_scores(influences)).sum(axis=1),
        lambda first, second, cells: np.maximum(first + second - cells, (first + second) / 2),
    )
    if fit.groups is None:
        variance *= n / max(n - design.rank, 1)
    else:
        variance *= (n - 1) / max(n - len(coef), 1)
    margins = -stdtrit(fit.df, alpha / 2) * np.sqrt(variance)
    return np.column_stack([coef, coef - margins, coef + margins])
