"""A pilot estimate of every conditional quantile and density, shared by all taus.

The model is ``y = m(x) + s(x) T(z + k(x) (z^2 - 1) / 6)``, for a standard normal z and an unknown
increasing T. The location m, the log of the scale s and the skewness k are additive. They are
fitted to the Hermite polynomials z, ``z^2 - 1`` and ``z^3 - 3 z`` of the residuals' normal scores,
which are uncorrelated, with variances 1, 2 and 6. Normal scores are insensitive to outliers, and at
least as efficient as least squares for every error distribution (Chernoff and Savage, 1958). The
location's score is further adapted to the skewness and the tails of the residuals.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from qrci._estimators.additive.sampling import Sample
from qrci._estimators.additive.smoother import (
    PenaltyBlock,
    Smoother,
    compute_gram,
    invert_positive_definite,
)
from qrci._estimators.density import compute_normal_density
from qrci._typing import Array

# The location's score is linear in z between these knots: in each tail and each half of the center.
_SCORE_KNOTS = np.array([-np.inf, -1, 0, 1, np.inf])[:, None]
# Its four slopes are shrunk toward normal scores with the weight of this many rows, 50 for each.
_SCORE_PRIOR_SIZE = 200
# Slopes below those of very heavy tails arise only from ties.
_MIN_SCORE_SLOPE = 0.25
# With at most this many rows for each effective random effect, the scores are Huber's alone. Their
# limit, in robust standard deviations, has 99% efficiency for normal errors.
_MAX_HUBER_ROWS, _HUBER_LIMIT = 5, 2.0
_MAX_ITERATIONS = 12
# The iterations stop once the location and scale move by less than this many standard errors.
_STEP_TOLERANCE = 0.25
# The maximum ratio of a row's scale to the typical scale, or its reciprocal. Ties send it to zero.
_MAX_SCALE_RATIO = 30
# Cumulative sums of standardised residuals within this bound lose no relevant precision.
_MAX_RESIDUAL = 1e6
# A least or greatest value that occurs this often is a point mass.
_MIN_TIE_COUNT = 5
# Ties are spread over these multiples of their width, if its mean is above this share of the scale.
_TIE_OFFSETS, _MIN_TIE_WIDTH = np.linspace(-0.4, 0.4, 5)[:, None], 0.1
# From this df, the variance of t gives a normal 95% interval the width of t's, within 2%.
_MIN_DENSITY_DF = 4


@lru_cache(maxsize=1)
def _compute_bins(size: float, bandwidth: float) -> tuple[Array, Array]:
    """Return the bins' edges, as probabilities, and means in z. The outer bins have two rows."""
    limit = -ndtri(min(2 / size, 0.25))
    z = np.linspace(-limit, limit, int(4 * limit / bandwidth) + 2)
    edges = np.concatenate([[0], ndtr(z), [1]])
    return edges, -np.diff(compute_normal_density(ndtri(edges))) / np.diff(edges)


class ResidualDistribution:
    """The map T from normal scores to residuals, linear between the means of quantile bins.

    Each residual is spread evenly over its ``widths``. Otherwise the normal scores of tied
    responses would magnify negligible differences between their fitted values.
    """

    def __init__(self, residuals: Array, widths: Array, sample: Sample) -> None:
        masses, self.widths = sample.masses / sample.size, None
        if sample.compute_mean(widths) > _MIN_TIE_WIDTH:
            self.widths = widths
            residuals = (residuals + _TIE_OFFSETS * widths).ravel()
            masses = np.tile(masses / len(_TIE_OFFSETS), len(_TIE_OFFSETS))
        order = np.argsort(residuals)
        masses = masses[order]
        # The usual rate for a density's bandwidth.
        self.bandwidth = 2 * sample.size**-0.2
        edges, self.scores = _compute_bins(sample.size, self.bandwidth)
        sums = np.append(0, (masses * residuals[order]).cumsum())
        integrals = np.interp(edges, np.append(0, masses.cumsum()), sums)
        # The small slope keeps T strictly increasing at ties.
        self.values = np.diff(integrals) / np.diff(edges) + 1e-9 * self.scores

    def compute_scores(self, residuals: Array) -> Array:
        """Return each row's normal score, averaged over its width."""
        if self.widths is None:
            return np.asarray(np.interp(residuals, self.values, self.scores))
        values, scores = self.values, self.scores
        ends = residuals + np.array([[-0.5], [0.5]]) * self.widths
        left = (np.searchsorted(values, ends) - 1).clip(0)
        areas = np.append(0, np.cumsum(np.diff(values) * (scores[1:] + scores[:-1]) / 2))
        heights = (scores[left] + np.interp(ends, values, scores)) / 2
        lower, upper = areas[left] + (ends - values[left]) * heights
        return np.asarray((upper - lower) / self.widths)

    def compute_quantiles(self, z: Array | float) -> Array:
        return np.asarray(np.interp(z, self.scores, self.values))

    def compute_slopes(self, z: Array | float) -> Array:
        """Return T'(z), as a difference quotient that is exact for normal errors."""
        middle = np.clip(z, self.scores[0], self.scores[-1])
        lower = np.maximum(middle - self.bandwidth, self.scores[0])
        upper = np.minimum(middle + self.bandwidth, self.scores[-1])
        slopes = (self.compute_quantiles(upper) - self.compute_quantiles(lower)) / (upper - lower)
        # A point mass has an infinite density. The residuals have unit scale.
        return np.asarray(np.maximum(slopes, 1 / _MAX_SCALE_RATIO))


def _estimate_median(values: Array, masses: Array) -> float:
    """Return a weighted median. The offset makes the choice at a tie insensitive to rounding."""
    order = np.argsort(values)
    cumulative = masses[order].cumsum()
    return float(values[order[np.searchsorted(cumulative, (0.5 - 1e-9) * cumulative[-1])]])


def _estimate_scale(residuals: Array, masses: Array, resolution: float) -> float:
    """Return the normal-consistent median of the absolute residuals above ``resolution``."""
    is_nonzero = np.abs(residuals) > resolution
    if not is_nonzero.any():
        return resolution
    return _estimate_median(np.abs(residuals[is_nonzero]), masses[is_nonzero]) / float(ndtri(0.75))


class Pilot:
    """The fitted location, scale and skewness, and their covariances."""

    def __init__(
        self,
        X: Array,
        y: Array,
        blocks: Sequence[PenaltyBlock],
        levels: Sequence[Array],
        sample: Sample,
    ) -> None:
        self._sample = sample
        self.location = Smoother(X, blocks, levels)
        self._log_scale, self._skewness = Smoother(X, blocks), Smoother(X, blocks)
        self._offset = _estimate_median(y, sample.masses)
        self._y = y - self._offset
        spread = _estimate_scale(self._y, sample.masses, 0) or abs(self._offset) or 1.0
        # Residuals below this are treated as an exact fit.
        self._resolution = 1e-6 * spread
        # A response on a lattice, spread evenly over each cell, has at most this density.
        values, codes = np.unique(y, return_inverse=True)
        self.tie_shares = np.bincount(codes, sample.masses)[codes] / sample.size
        self.spacing = max(np.diff(values).min() if len(values) > 1 else 0, 1e-3 * self._resolution)
        # A least or greatest value with a point mass bounds every quantile.
        self._bounds = [
            value - self._offset if sample.counts @ (y == value) >= _MIN_TIE_COUNT else default
            for value, default in ((values[0], -np.inf), (values[-1], np.inf))
        ]
        # The start is least squares, with outliers clipped at four robust standard deviations.
        self.location.set_precisions(sample.masses / spread**2)
        self.location.factorize_system()
        self.location.fit_residuals(self._y.clip(-4 * spread, 4 * spread), select=False)
        sample.estimate_dependence(self._y - self.location.fitted)
        self._fit_location_and_scale()
        self._fit_skewness()
        # The projection on X, with enough penalty to determine coefficients that the rows do not.
        self._projection = Smoother(X, blocks)
        self._projection.set_precisions(sample.masses / self.scales**2)
        self._projection.lambdas = [1e-3 * lambdas for lambdas in self._projection.lambdas]
        self._projection.factorize_system()
        multiplier = self._projection.inverse @ compute_gram(X, sample.masses / self.scales)
        # A quantile on a lattice is a step function, with a uniform distance from a smooth one.
        step = self._projection.inverse @ (self._projection.precisions @ X) * self.spacing
        self.lattice_covariance = np.outer(step, step) / 12
        self._covariances[1:] = [multiplier @ V @ multiplier.T for V in self._covariances[1:]]

    def _standardize_residuals(self) -> Array:
        """Update `scales` and the distribution, and return the standardised residuals."""
        sample, log_scale = self._sample, self._log_scale.fitted
        limit = np.log(_MAX_SCALE_RATIO)
        ratios = np.exp((log_scale - sample.compute_mean(log_scale)).clip(-limit, limit))
        residuals = (self._y - self.location.fitted) / ratios
        scale = _estimate_scale(residuals, sample.masses, self._resolution)
        # Fitting shrinks the residuals' variance by the share edf / n.
        self._shrinkage = np.sqrt(max(1 - self.location.total_edf / sample.counts.sum(), 0.1))
        scales = np.maximum(ratios * scale, self.spacing / 2)
        self.scales = scales / self._shrinkage
        residuals = (residuals * ratios / scales).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
        # A point mass is spread until its density is the standard normal's at 0.
        widths = np.maximum(
            max(self.spacing, self._resolution) / scales, np.sqrt(2 * np.pi) * self.tie_shares
        )
        self._distribution = ResidualDistribution(residuals, widths, sample)
        return residuals

    def _compute_location_scores(self, e: Array, h: float) -> tuple[Array, float]:
        """Return the most efficient scores that are piecewise linear in z, and their mean slope.

        The scores have unit variance. Their slopes are positive, so that scoring has one root.
        """
        sample = self._sample
        masses = sample.masses / sample.size
        lower, middle, upper = (
            self._distribution.compute_scores(e + shift).clip(_SCORE_KNOTS[:-1], _SCORE_KNOTS[1:])
            for shift in (-h, 0, h)
        )
        middle -= (middle @ masses)[:, None]
        covariance, slopes = middle * masses @ middle.T, (upper - lower) @ masses / (2 * h)
        if self._distribution.widths is not None:
            # Some combinations of averaged scores have no variance, so the normal scores are used.
            return middle.sum(axis=0), max(float(slopes.sum()), _MIN_SCORE_SLOPE)
        optimal = invert_positive_definite(covariance) @ slopes
        prior = _SCORE_PRIOR_SIZE / (_SCORE_PRIOR_SIZE + sample.size)
        coef = (1 - prior) * optimal.clip(0) + prior * slopes.sum() + 1e-9
        coef /= np.sqrt(coef @ covariance @ coef) or 1
        return coef @ middle, max(float(coef @ slopes), _MIN_SCORE_SLOPE)

    def _blend_huber_scores(self, e: Array, scores: Array, slope: float) -> tuple[Array, float]:
        """Move the scores toward Huber's, in proportion to the random effects' edf for each row.

        In a level of few rows, an adaptive score fits one of them closely. That sharpens the peak
        of the residuals' density, and with it the score, until the effects are hardly shrunk.
        """
        location, mean = self.location, self._sample.compute_mean
        effect_edf = sum(edf.sum() for edf in location.edf[len(location.blocks) :])
        if not (share := min(_MAX_HUBER_ROWS * effect_edf / self._sample.counts.sum(), 1)):
            return scores, slope
        huber = e.clip(-_HUBER_LIMIT, _HUBER_LIMIT)
        scores = (1 - share) * scores + share * (huber - mean(huber))
        slope = (1 - share) * slope + share * mean(np.abs(e) < _HUBER_LIMIT)
        norm = np.sqrt(mean(scores**2)) or 1
        return scores / norm, max(float(slope / norm), _MIN_SCORE_SLOPE)

    def _fit_location_and_scale(self) -> None:
        """Alternate Fisher scoring steps, with each score's slope from a central difference."""
        sample, mean = self._sample, self._sample.compute_mean
        for iteration in range(_MAX_ITERATIONS):
            e = self._standardize_residuals()
            h = self._distribution.bandwidth / 2
            scores, slope = self._blend_huber_scores(e, *self._compute_location_scores(e, h))
            location_residuals = self._shrinkage * self.scales * scores / slope
            smoothers = self.location, self._log_scale
            previous_fitted = [smoother.fitted for smoother in smoothers]
            sample.fit_smoother(self.location, location_residuals, (slope / self.scales) ** 2)

            e = self._standardize_residuals()
            compute_scores = self._distribution.compute_scores
            wider, narrower = compute_scores(e * np.exp(h)), compute_scores(e * np.exp(-h))
            slope = max(mean(wider**2 - narrower**2) / (2 * h), 1)
            squares = compute_scores(e) ** 2
            scale_residuals = (squares - mean(squares)) / slope
            sample.fit_smoother(self._log_scale, scale_residuals, np.full(len(e), slope**2 / 2))
            if iteration == 1:
                sample.estimate_dependence(e)
            if iteration > 1 and all(
                s.precisions @ (s.fitted - previous) ** 2 < _STEP_TOLERANCE**2 * s.total_edf
                for s, previous in zip(smoothers, previous_fitted, strict=True)
            ):
                break
        self._covariances = [
            sample.compute_covariance(self.location, location_residuals),
            sample.compute_covariance(self._log_scale, scale_residuals),
        ]

    def _fit_skewness(self) -> None:
        """Fit k, and shrink all of it toward zero, since most data have a constant skewness."""
        sample, smoother = self._sample, self._skewness
        e = self._standardize_residuals()
        z = self._distribution.compute_scores(e)
        residuals = z**3 - 3 * z - sample.compute_mean(z**3 - 3 * z)
        for _ in range(1 + sample.is_dependent):
            sample.fit_smoother(smoother, residuals - smoother.fitted, np.full(len(z), 1 / 6))
        # Noise alone explains about edf. An estimate beats zero once it explains twice that.
        explained, threshold = (
            float(smoother.precisions @ smoother.fitted**2),
            2 * smoother.total_edf,
        )
        share = 1 - threshold / max(explained, threshold)
        self._skewness_values = share * smoother.fitted
        self._covariances.append(share * sample.compute_covariance(smoother, residuals))

    def compute_density_inflation(self, tau: float) -> float:
        """Return the factor on a covariance that allows for the error of the estimated density.

        A spacing of m rows has the relative variance 1 / m, like the scale of t with m / 2 df.
        """
        lower, upper = ndtr(ndtri(tau) + self._distribution.bandwidth * np.array([-1, 1]))
        df = max(float(self._sample.size * (upper - lower) / 2), _MIN_DENSITY_DF)
        return df / (df - 2)

    def estimate_quantile(self, tau: float) -> tuple[Array, Array, Array, Array]:
        """Return the quantile's parameters, the covariance of b, a bias, and each row's density.

        The bias is that of the b of a quantile of the residuals, which fitting has shrunk.
        """
        distribution, z = self._distribution, float(ndtri(tau))
        # The expansion in k is used only where it changes the slope in z by at most two thirds.
        k = self._skewness_values.clip(-2 / max(abs(z), 1), 2 / max(abs(z), 1))
        row_z = z + k * (z**2 - 1) / 6
        slopes = self.scales * distribution.compute_slopes(row_z) * (1 + k * z / 3)
        deviations = self.scales * distribution.compute_quantiles(row_z)
        lower, upper = (bound - self.location.fitted for bound in self._bounds)
        offsets = self._offset + deviations.clip(lower, upper)
        projection = self._projection
        projection.parameters, projection.fitted = projection.center, np.zeros(len(k))
        for _ in range(2):  # The second step removes the rounding error of a large offset.
            projection.fit_residuals(offsets - projection.fitted, select=False)
        parameters = self.location.parameters.copy()
        parameters[: len(projection.parameters)] += projection.parameters
        derivatives: tuple[Array | float, ...] = (
            1,
            distribution.compute_quantiles(z),
            distribution.compute_slopes(z) * (z**2 - 1) / 6,
        )
        covariance = sum(d**2 * V for d, V in zip(derivatives, self._covariances, strict=True))
        shortfalls = (1 - self._shrinkage) * deviations
        bias = projection.inverse @ (projection.precisions * shortfalls @ projection.X)
        densities = np.minimum(compute_normal_density(z) / slopes, 1 / self.spacing)
        return parameters, np.asarray(covariance), bias, densities
