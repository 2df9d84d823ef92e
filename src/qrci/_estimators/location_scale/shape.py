"""The errors' quantile function, from their L-moment ratios.

T observations give unbiased L-moments up to the order T, whatever their level's location and scale.
Those do not determine a quantile, so it is their best linear predictor over a family of reference
distributions. The predictor's error over that family estimates its remaining bias.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from qrci._typing import Array

# Higher orders reduce the predictor's error by little, from tau 0.02 to 0.98.
MAX_ORDER = 6
# Quantile functions are tabulated at these normal scores.
_SCORES = np.linspace(-6, 6, 241)
_MASSES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
# For normal errors, the ratio of order k has about this variance, over ``k**2 * information``.
_RATIO_VARIANCE = 1.7
# Ranking by estimated scales biases a ratio by up to twice this, in simulations.
_RATIO_BIAS = 0.01
# The references are weighted toward those whose L-skewness is within this of the estimate: about
# half the difference between the normal's and the exponential's.
_SKEWNESS_BANDWIDTH = 0.15
# The predictor is fitted to the references, so its error there is too small: with 5 rows a level,
# the bias for uniform and Laplace errors is up to three times that error, or twice this multiple.
_ERROR_FACTOR = 1.5


class _References(NamedTuple):
    """Quantile functions with mean 0 and L-scale 1, and their ratios. The first is the normal."""

    quantiles: Array
    ratios: Array


@cache
def _build_references() -> _References:
    """Tabulate Tukey's g-and-h, generalised lambda and normal mixture distributions."""
    z, lower, upper = _SCORES, ndtr(_SCORES), ndtr(-_SCORES)
    functions = [
        (np.expm1(g * z) / g if g else z) * np.exp(h * z**2 / 2)
        for g, h in product((0, 0.2, 0.5, 0.9), (0, 0.1, 0.25))
    ]
    exponents = (-0.3, -0.15, 0.01, 0.15, 0.4, 0.7, 1)
    functions += [lower**a / a - upper**b / b for a, b in product(exponents, repeat=2) if a >= b]
    x = np.linspace(-40, 40, 4001)
    for share, mean, sd in ((0.5, 3, 1), (0.2, 3, 1), (0.1, 0, 3), (0.1, 3, 2)):
        functions.append(np.interp(lower, (1 - share) * ndtr(x) + share * ndtr((x - mean) / sd), x))
    quantiles = np.vstack([functions, -np.fliplr(functions)])
    legendre = np.polynomial.legendre.legvander(lower - upper, MAX_ORDER - 1)
    moments = quantiles * _MASSES @ legendre
    return _References(
        (quantiles - moments[:, :1]) / moments[:, 1:2], moments[:, 2:] / moments[:, 1:2]
    )


def compute_order_weights(level_sizes: Array) -> Array:
    """Return an observation's information about the ratios of orders 3 to `MAX_ORDER`, in columns.

    It is relative to that in a long level, and approximates the inverse of the normal variance.
    """
    T = np.maximum(level_sizes, 1)[:, None]
    return np.asarray(((T + 1 - np.arange(3, MAX_ORDER + 1)).clip(0) / T) ** 2)


class ErrorShape:
    """The distribution of errors with mean 0 and mean absolute value 1.

    Parameters
    ----------
    ratios, information : ndarray
        The L-moment ratios of orders 3 to `MAX_ORDER`, and each one's effective sample size.
    attenuation : float
        The share of the ratios' difference from the normal's that the residuals retain.

    Attributes
    ----------
    mean_deviation : float
        The mean absolute value over the L-scale.
    deviation_gradient : ndarray
        The derivative of its logarithm with respect to ``ratios``.
    """

    def __init__(self, ratios: Array, information: Array, attenuation: float) -> None:
        references = _build_references()
        ratios = references.ratios[0] + (ratios - references.ratios[0]) / attenuation
        shares = (1 + ((references.ratios[:, 0] - ratios[0]) / _SKEWNESS_BANDWIDTH) ** 2) ** -2
        shares /= shares.sum()
        mean_ratios, mean_quantiles = shares @ references.ratios, shares @ references.quantiles
        features, targets = references.ratios - mean_ratios, references.quantiles - mean_quantiles
        precision = information * np.arange(3, MAX_ORDER + 1) ** 2 / _RATIO_VARIANCE
        precision /= 1 + precision * _RATIO_BIAS**2
        weighted = features.T * precision[:, None] * shares
        slopes = np.linalg.solve(np.eye(len(ratios)) + weighted @ features, weighted @ targets)
        quantiles = mean_quantiles + (ratios - mean_ratios) @ slopes
        self.mean_deviation = float(np.abs(quantiles) @ _MASSES)
        slopes_by_deviation = slopes / (attenuation * self.mean_deviation)
        self.deviation_gradient = slopes_by_deviation @ (np.sign(quantiles) * _MASSES)
        quantiles /= self.mean_deviation
        self._gradients = slopes_by_deviation - np.outer(self.deviation_gradient, quantiles)
        # The predictor can decrease in the far tails, so it is made monotone from the median.
        lower, upper = np.split(quantiles, [len(quantiles) // 2])
        self._quantiles = np.append(
            np.minimum.accumulate(lower[::-1])[::-1], np.maximum.accumulate(upper)
        )
        squares = shares @ (targets - features @ slopes) ** 2 / self.mean_deviation**2
        self._errors = np.sqrt(
            _ERROR_FACTOR**2 * squares + _RATIO_BIAS**2 * np.square(self._gradients).sum(axis=0)
        )

    def compute_quantiles(self, taus: Array) -> Array:
        """Return the quantile at each tau."""
        return np.asarray(np.interp(ndtri(taus), _SCORES, self._quantiles))

    def compute_gradients(self, taus: Array) -> Array:
        """Return the quantiles' derivatives, with a row for each ratio."""
        return np.array([np.interp(ndtri(taus), _SCORES, row) for row in self._gradients])

    def compute_residual_bias(self, taus: Array) -> Array:
        """Return the root mean square of each quantile's bias over the reference distributions."""
        return np.asarray(np.interp(ndtri(taus), _SCORES, self._errors))
