"""The rank scores of the null model, and their distribution when no predictor has an effect.

A predictor z, less its projection on the covariates, has the score ``S = sum(w z psi)``. Under the
null the scores psi are exchangeable, so permuting them gives draws of S. Rows of one cluster have
the correlation rho, so there the scores are assigned by the ranks of a latent normal variable whose
correlation reproduces rho. With no correlation, that is a uniform permutation.
"""

from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from scipy.special import chdtrc, chdtri, ndtr, ndtri

from qrci import _parallel
from qrci._estimators.density import compute_normal_density
from qrci._typing import Array
from qrci.qmet._fits import MarginalFitter
lazy from qrci._solver.kernels.saddlepoint import compute_two_sided_tails

# The density kernel is truncated at this many bandwidths, where it is 0.03% of its peak.
_MAX_KERNEL_DISTANCE = 4
_MAX_BATCH_CELLS = 2**20
# Weights are informative if their correlation with the scores exceeds this many standard errors.
_MIN_INFORMATIVE_Z = 2.5
# The saddlepoint approximation rounds the scores to this many values, and a cluster's normal effect
# to this grid.
_ATOM_COUNT, _EFFECT_GRID = 24, np.linspace(-4.5, 4.5, 19)
# The scores lie on a lattice if more than this fraction of them take the two extreme values.
_MIN_LATTICE_FRACTION = 0.9
# Each bisection step gains one bit of the latent correlation; 14 exceed the precision of the data.
_BISECTION_STEPS = 14


class ScoreDraws:
    """B draws of the scores, each with the nonzero ``densities`` and their ``density_rows``.

    ``stacked``, of shape (2 B, n), has the scores and then the densities of all the rows.
    ``covariate_means``, of shape (B, g), are the density-weighted means of the whitened covariates.
    """

    def __init__(
        self, scores: Array, density_rows: Array, densities: Array, covariates: Array
    ) -> None:
        self.density_rows, self.densities = density_rows, densities
        self.draw_count = B = len(scores)
        self.stacked = np.zeros((2 * B, scores.shape[1]), scores.dtype)
        self.stacked[:B] = scores
        np.put_along_axis(self.stacked[B:], density_rows, densities, axis=1)
        self.covariate_means: Array = self.stacked[B:] @ covariates.T.astype(scores.dtype)


class NullDistribution:
    """The null distribution of the scores at one tau.

    Attributes
    ----------
    scores, fixed_weights : ndarray
        A row's weighted score is its score, which is permuted, times its fixed weight, which is
        not. Informative weights are multiplied into ``scores``, and ``fixed_weights`` is then None.
    within_variance, between_variance : float
        The variance components of ``scores``, within and between clusters.
    """

    def __init__(self, fitter: MarginalFitter) -> None:
        self.candidates, self.residuals = fitter.candidates, fitter.scaled_residuals
        self.groups = self.candidates.dependence.groups
        self.scores = fitter.null_solution.compute_dual()
        self.fixed_weights = self.candidates.weights
        densities = _estimate_relative_densities(fitter)
        if self.fixed_weights is not None and _is_informative(self.fixed_weights, self.scores):
            self.scores = self.scores * self.fixed_weights
            densities = densities * self.fixed_weights
            self.fixed_weights = None
        self.density_rows = np.flatnonzero(densities)
        self.densities = densities[self.density_rows]
        self.within_variance, self.between_variance = self._estimate_variance_components()

    @cached_property
    def cluster_indicators(self) -> sparse.csr_array:
        """The indicator matrix of the clusters, of shape (G, n)."""
        groups = np.asarray(self.groups)
        return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))

    def _estimate_variance_components(self) -> tuple[float, float]:
        """Equate the sums of squares of the scores and of their cluster sums to their expectations.

        With B the block-diagonal matrix of ones and M the residual projection of the covariates,
        those are ``within tr(M) + between tr(MB)`` and ``within tr(MB) + between tr(MBMB)``.
        """
        scores, candidates = self.scores, self.candidates
        g, n = candidates.whitened_covariates.shape
        sum_squares = max(scores @ scores, 1e-12) * (n - 1) / n
        if self.groups is None:
            return sum_squares / (n - g), 0.0
        root_weights = np.sqrt((1 if candidates.weights is None else candidates.weights) / n)
        U = self.cluster_indicators @ (candidates.whitened_covariates * root_weights).T
        sizes = np.bincount(self.groups)
        MB = n - (U**2).sum()
        MBMB = sizes @ sizes - 2 * sizes @ (U**2).sum(axis=1) + ((U.T @ U) ** 2).sum()
        # The system is singular if no cluster has two rows, or if each cluster has a dummy.
        if (determinant := (n - g) * MBMB - MB**2) < 1e-6 * n**2:
            return sum_squares / (n - g), 0.0
        cluster_sum_squares = ((self.cluster_indicators @ scores) ** 2).sum()
        between = ((n - g) * cluster_sum_squares - MB * sum_squares) / determinant
        between = float(np.clip(between, 0, sum_squares / MB))
        return (sum_squares - between * MB) / (n - g), between

    def compute_covariance(self, columns: Array) -> Array:
        """Return the covariance of S for each of k sets of q ``columns``, of shape (k, q, q)."""
        z = columns if self.fixed_weights is None else columns * self.fixed_weights
        covariance = self.within_variance * np.vecdot(z[:, :, None], z[:, None])
        if self.between_variance:
            sums = self.cluster_indicators @ z.reshape(-1, z.shape[2]).T
            sums = sums.T.reshape(*z.shape[:2], -1)
            covariance += self.between_variance * np.vecdot(sums[:, :, None], sums[:, None])
        return np.asarray(covariance)

    @cached_property
    def intercept_std(self) -> float:
        """The standard deviation of S for a column of ones, before any projection."""
        ones = np.ones((1, 1, self.candidates.row_count))
        return float(np.sqrt(self.compute_covariance(ones)[0, 0, 0]))

    @cached_property
    def observed(self) -> ScoreDraws:
        """The observed scores, as one draw."""
        identity = np.arange(self.candidates.row_count)[None]
        arrays = self._permute_scores(identity, identity, 1.0)
        return ScoreDraws(*arrays, self.candidates.whitened_covariates)

    def draw_scores(
        self, rng: np.random.Generator, draw_count: int, dtype: DTypeLike
    ) -> ScoreDraws:
        """Return ``draw_count`` draws. The same random stream gives matching draws at every tau."""
        # The fit reduced the scores' variance, and projecting each draw reduces it a second time.
        variance = self.within_variance + self.between_variance
        scale = np.sqrt(variance / max(np.mean(self.scores**2), 1e-300))
        parts = []
        batch_size = _MAX_BATCH_CELLS // self.candidates.row_count
        for batch in _parallel.split_range(draw_count, batch_size):
            orders = self._draw_permutations(rng, len(batch))
            # The latent variable would concentrate the high-density rows in fewer clusters than
            # data do, and so shrink the draws. With clusters, densities are permuted independently.
            density_orders = orders if self.groups is None else rng.permuted(orders, axis=1)
            scores, density_rows, densities = self._permute_scores(orders, density_orders, scale)
            parts.append((scores.astype(dtype), density_rows, densities.astype(dtype)))
        scores, density_rows, densities = map(np.vstack, zip(*parts, strict=True))
        return ScoreDraws(scores, density_rows, densities, self.candidates.whitened_covariates)

    def _draw_permutations(self, rng: np.random.Generator, draw_count: int) -> Array:
        n = self.candidates.row_count
        if self.groups is None:
            orders = np.tile(np.arange(n), (draw_count, 1))
            return rng.permuted(orders, axis=1, out=orders)
        correlation, cluster_count = self.latent_correlation, self.candidates.dependence.n_groups
        latent = np.sqrt(1 - correlation) * rng.standard_normal((draw_count, n))
        effects = rng.standard_normal((draw_count, cluster_count))
        latent += np.sqrt(correlation) * effects[:, self.groups]
        orders = np.empty((draw_count, n), dtype=np.intp)
        score_order = np.lexsort([self.residuals, self.scores])
        np.put_along_axis(orders, latent.argsort(axis=1), score_order, 1)
        return orders

    def _permute_scores(
        self, score_orders: Array, density_orders: Array, scale: float
    ) -> tuple[Array, Array, Array]:
        """Return the arrays of `ScoreDraws`, in which row i of draw b copies ``orders[b, i]``."""
        scores, candidates = self.scores[score_orders], self.candidates
        scores *= scale if self.fixed_weights is None else scale * self.fixed_weights
        scores -= (scores @ candidates.whitened_covariates.T) @ candidates.projector.T
        density_indices = np.full(candidates.row_count, -1, dtype=np.int32)
        density_indices[self.density_rows] = np.arange(len(self.density_rows))
        density_indices = density_indices[density_orders]
        density_rows = (density_indices >= 0).nonzero()[1].reshape(len(score_orders), -1)
        densities = self.densities[np.take_along_axis(density_indices, density_rows, axis=1)]
        densities *= 1 if self.fixed_weights is None else self.fixed_weights[density_rows]
        return scores, density_rows, densities / densities.sum(axis=1, keepdims=True)

    @cached_property
    def _atoms(self) -> tuple[Array, Array]:
        """The rounded scores, ascending and with mean 0, and the fraction of the rows at each."""
        scores = self.scores - self.scores.mean()
        scaled = (scores - scores.min()) * (_ATOM_COUNT - 1) / (np.ptp(scores) or 1)
        bins = scaled.round().astype(int)
        counts = np.bincount(bins)
        is_occupied = counts > 0
        counts = counts[is_occupied]
        return np.bincount(bins, scores)[is_occupied] / counts, counts / len(scores)

    def _build_mixture(self, correlation: float) -> tuple[Array, Array, Array]:
        """Return the atoms, their probabilities given each cluster effect, and the effects'."""
        atoms, fractions = self._atoms
        effects = _EFFECT_GRID if correlation else np.zeros(1)
        cut_points = ndtri(np.r_[0, fractions.cumsum()[:-1], 1])
        cut_points = cut_points - np.sqrt(correlation) * effects[:, None]
        probabilities = np.diff(ndtr(cut_points / np.sqrt(1 - correlation)))
        effect_weights = compute_normal_density(effects)
        effect_weights /= effect_weights.sum()
        return atoms - effect_weights @ probabilities @ atoms, probabilities, effect_weights

    @cached_property
    def latent_correlation(self) -> float:
        """The latent variable's intracluster correlation that reproduces that of the scores."""
        lower, upper = 0.0, 1.0
        for _ in range(_BISECTION_STEPS if self.between_variance else 0):
            midpoint = (lower + upper) / 2
            atoms, probabilities, effect_weights = self._build_mixture(midpoint)
            variance = effect_weights @ probabilities @ atoms**2
            rho = effect_weights @ (probabilities @ atoms) ** 2 / variance
            if rho < self.between_variance / (self.within_variance + self.between_variance):
                lower = midpoint
            else:
                upper = midpoint
        return lower

    def compute_saddlepoint_pvalues(
        self, z: Array, chi2: Array, widths: Array, spacings: Array
    ) -> Array:
        """Return the p-values of the statistics ``chi2``, on ``widths`` degrees of freedom.

        Each row of z is a predictor or, with a basis, the combination of its columns with the
        largest score, whose tail probability is converted to an equivalent normal deviate.
        ``spacings`` are the lattice spacings of the rows of z, or 0.
        """
        atoms, fractions = self._atoms
        is_two_valued = fractions[[0, -1]].sum() > _MIN_LATTICE_FRACTION
        steps = spacings * np.ptp(atoms) * (self.candidates.weights is None and is_two_valued)
        z = z if self.fixed_weights is None else z * self.fixed_weights
        cluster_ends = np.empty(0, np.int64)
        if self.latent_correlation:
            z = z[:, self.cluster_indicators.indices]
            cluster_ends = self.cluster_indicators.indptr[1:].astype(np.int64)
        mixture, pvalues = self._build_mixture(self.latent_correlation), np.empty(len(z))
        compute_two_sided_tails(
            np.ascontiguousarray(z), cluster_ends, mixture, np.sqrt(chi2), steps, pvalues
        )
        pvalues = pvalues.clip(0, 1)
        return np.where(widths > 1, chdtrc(widths, chdtri(1, pvalues)), pvalues)


def _is_informative(weights: Array, psi: Array) -> bool:
    """Return whether the weights are correlated with the scores, as when sampling depends on y."""
    logs = np.log(weights) - np.log(weights).mean()
    threshold = _MIN_INFORMATIVE_Z * np.linalg.norm(logs) * np.linalg.norm(psi - psi.mean())
    return bool(abs(logs @ psi) * np.sqrt(len(psi)) > threshold)


def _estimate_relative_densities(fitter: MarginalFitter) -> Array:
    """Return each row's density up to a constant, by a kernel on the ranks of the residuals.

    The bandwidth matches the sampling variation of the estimated quantile. A bandwidth for standard
    errors is several times wider, and would smooth away the heteroscedasticity.
    """
    magnitudes, tau = np.abs(fitter.scaled_residuals), fitter.tau
    bandwidth = 3 * np.sqrt(len(magnitudes) * tau * (1 - tau))
    distances = np.searchsorted(np.sort(magnitudes), magnitudes) / bandwidth
    return np.where(distances < _MAX_KERNEL_DISTANCE, compute_normal_density(distances), 0)
