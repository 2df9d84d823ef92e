"""What the rows that Powell's estimator fits inside the limits determine.

Only those rows inform the fit. It interpolates p rows wherever that lowers the loss, so a level
whose true quantile is beyond the limit often has a few rows fitted inside. A rank check alone
would therefore accept it.
"""

import numpy as np
from scipy.special import ndtri

from qrci._estimators.fit import MIN_AFFECTED_SHARE, whiten_directions
from qrci._solver.refit.clipped import ClippedProblem
from qrci._solver.smoothing import estimate_sparsity
from qrci._typing import Array

# A row is significantly inside the limits if its 95% interval is, in standard errors.
_MIN_MARGIN = float(ndtri(0.975))
# If under half of the rows are inside, the tail needs this many of them for each coefficient. In
# simulations, the intervals that this withholds covered in as few as half of the samples.
_MIN_TAIL_PER_COEFFICIENT = 2
# With less than this share of the information in some direction, a replicate's standard error is
# over ten times the estimate's, and one such replicate can dominate the variance of a thousand.
_MIN_INFORMATION_SHARE = 0.01
_REMEDY = "Use a tau further from the limit"


def _estimate_fitted_errors(clipped: ClippedProblem, fitted: Array, tau: float) -> Array:
    """Return rough standard errors of the fitted values, for independent errors of one density."""
    problem, design = clipped.problem, clipped.problem.design
    is_inside = clipped.compute_margins(fitted) > 0
    counts = is_inside * (1.0 if problem.counts is None else problem.counts)
    # A censored response is at an unknown distance from the fit, so it is not in the band.
    observed = counts * (clipped.compute_margins(problem.y) > 0)
    if not (total := observed.sum()):
        return np.zeros(len(fitted))
    # The interpolated rows are in the band whatever the density, so they do not count.
    band_size = int(np.ceil(total ** (2 / 3)))
    share = min((band_size + design.shape[1]) / total, 1)
    width = np.quantile(np.abs(problem.y - fitted), share, weights=observed, method="inverted_cdf")
    sparsity = estimate_sparsity(width, band_size, counts.sum())
    inverse = np.linalg.pinv(design.compute_gram(is_inside), MIN_AFFECTED_SHARE, hermitian=True)
    meat = design.compute_gram(is_inside * (1 if problem.weights is None else problem.weights))
    influence = design.whiten(problem.X) @ inverse
    variances = np.einsum("ij,ij->i", influence @ meat, influence).clip(0)
    return np.asarray(sparsity * np.sqrt(tau * (1 - tau) * variances))


def find_unidentified_directions(
    clipped: ClippedProblem, coef: Array, tau: float
) -> tuple[str, Array | None] | None:
    """Return the reason and the directions for an `Unidentified`, or None if there are none."""
    problem, design = clipped.problem, clipped.problem.design
    fitted = clipped.compute_fitted(coef)
    margins = clipped.compute_margins(fitted)
    is_significant = margins > _MIN_MARGIN * _estimate_fitted_errors(clipped, fitted, tau)
    steps = design.find_exclusive_directions(np.flatnonzero(~is_significant)).T
    count = np.sum(margins > 0 if problem.counts is None else problem.counts[margins > 0])
    rank = len(coef) - len(steps)
    is_thin = count * min(tau, 1 - tau) < _MIN_TAIL_PER_COEFFICIENT * rank
    if not rank or (is_thin and 2 * count < problem.nobs):
        reason = (
            "too few observations are fitted inside the limits to identify the coefficients, so "
            f"their values are arbitrary and have no standard errors. {_REMEDY}"
        )
        return reason, None
    if not len(steps):
        return None
    reason = (
        "the rows that determine the coefficient are fitted beyond the limits, or not "
        "significantly inside them, so its value is arbitrary and has no standard error. "
        f"{_REMEDY}, or merge levels"
    )
    return reason, design.to_coefficients(steps)


class DivergenceTest:
    """Finds the replicates whose rows inside the limits no longer determine the coefficients.

    The rows that depend on the unidentified ``directions`` are ignored, so that a level beyond the
    limit does not withhold the other coefficients' intervals.
    """

    def __init__(self, clipped: ClippedProblem, coef: Array, directions: Array) -> None:
        self.clipped, self.origin, design = clipped, coef, clipped.problem.design
        Z = design.get_whitened_rows(np.arange(design.shape[0])).T
        loadings = np.square(Z @ whiten_directions(design, directions)).sum(axis=1)
        Z *= (loadings <= MIN_AFFECTED_SHARE * np.square(Z).sum(axis=1))[:, None]
        inside = Z[clipped.compute_margins(clipped.compute_fitted(coef)) > 0]
        eigenvalues, vectors = np.linalg.eigh(inside.T @ inside)
        # The estimate's rows inside the limits have an identity Gram matrix in these coordinates.
        self.Z = Z @ (vectors[:, len(directions) :] / np.sqrt(eigenvalues[len(directions) :]))

    def find_divergent_draws(self, coef: Array, weights: Array) -> Array:
        """Return a mask of the replicates, each with a row of ``coef`` and of ``weights``."""
        clipped, magnitudes = self.clipped, np.fmax.reduce(np.abs([self.origin, *coef]))
        margins = clipped.compute_margins(coef @ clipped.problem.X.T)
        is_inside = margins > clipped.bound_rounding_error(magnitudes)
        grams = [(self.Z.T * mask) @ self.Z for mask in is_inside & (weights > 0)]
        is_divergent = np.linalg.eigvalsh(grams)[:, 0] < _MIN_INFORMATION_SHARE
        return np.asarray(is_divergent & ~np.isnan(coef[:, 0]))
