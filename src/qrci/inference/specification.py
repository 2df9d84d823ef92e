"""A test of the score variance that a correctly specified linear model implies.

Under it, a row's score psi has variance tau (1 - tau) whatever its x and its weight. Since
``psi**2 = tau (1 - tau) + (2 tau - 1) psi``, the observed variance of a contrast's score, over the
assumed, is ``1 + (2 tau - 1) sum(c**2 psi) / (tau (1 - tau))``, where c is each row's
least-squares influence and ``sum(c**2) = 1``. At the median the ratio is always 1.
"""

import numpy as np
from scipy.special import chdtrc

from qrci._estimators.fit import Fit
from qrci._parallel import iter_row_blocks
from qrci._typing import Array

# With this ratio of variances, or its reciprocal, a 95% interval has a coverage of 92% or 97%.
MIN_MATERIAL_RATIO = 1.25


def compute_variance_ratios(fit: Fit, k: int, directions: Array, level: float) -> Array:
    """Return the observed variance of the score over the assumed, in each unit direction.

    The ratio is returned as 1 unless it is material, and significant at ``level`` for all the
    directions together. ``directions`` has one in each row, whitened.
    """
    problem, tau = fit.problem, fit.solutions[k].tau
    ratios = np.ones(len(directions))
    psi_variance = tau * (1 - tau)
    if tau == 0.5:
        return ratios
    psi = fit.solutions[k].compute_dual()
    axes = problem.design.to_coefficients(directions).T
    sums = np.zeros(len(directions))
    for rows in iter_row_blocks(*fit.X.shape):
        c = fit.X[rows] @ axes
        c *= fit.weights[rows, None]
        sums += (fit.counts[rows] * psi[rows]) @ np.square(c, out=c)
    observed = 1 + (2 * tau - 1) * sums / psi_variance
    is_material = (observed > MIN_MATERIAL_RATIO) | (observed < 1 / MIN_MATERIAL_RATIO)
    for j in np.flatnonzero(is_material):
        # psi is orthogonal to every column, so only the residual of c**2 on them contributes.
        e = (fit.X @ axes[:, j] * fit.weights) ** 2
        e -= fit.X @ problem.design.to_coefficients(problem.design.compute_score(e)) * fit.weights
        variance = psi_variance * (fit.counts @ e**2)
        third_moment = psi_variance * (2 * tau - 1) * (fit.counts @ (e**2 * e))
        if _compute_pvalue(sums[j], variance, third_moment) < level / len(directions):
            ratios[j] = observed[j]
    return ratios


def _compute_pvalue(value: float, variance: float, third_moment: float) -> float:
    """Return the two-sided p-value of a sum with mean 0, by a three-moment chi-square fit."""
    if variance < 1e-24:
        return 1.0
    z = value / np.sqrt(variance)
    skewness = third_moment / variance**1.5
    df = 8 / max(skewness**2, 1e-4)
    # A chi-square's short tail is bounded, so the normal tail is used on that side.
    if z * skewness < 0:
        return float(chdtrc(1, z**2))
    return float(2 * chdtrc(df, df + abs(z) * np.sqrt(2 * df)))
