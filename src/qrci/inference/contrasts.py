"""Student's t inference on contrasts, for a fit with its rows and for a loaded one."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from qrci._estimators.fit import MIN_AFFECTED_SHARE, Fit
from qrci._typing import Array
from qrci.errors import InferenceError
from qrci.inference.degrees_of_freedom import DegreesOfFreedom

# The key in ``details`` of an inference whose draws are a survey's replicates, and not random.
GIVEN_REPLICATES = "Replicates"


class Gap(NamedTuple):
    """Contrasts of the coefficients at one tau for which inference is unavailable or unreliable.

    Attributes
    ----------
    k : int
        The index of tau.
    reason : str
        The cause and the remedy, as shown to the user.
    directions : ndarray or None
        Orthonormal columns, whitened by ``fit.problem.design``; None for every direction.
    share : float
        A contrast is affected if more than this fraction of its squared norm is in their span.
    is_expected : bool
        Whether the user requested the cause, as with a constraint. It then produces a note, and
        no warning.
    """

    k: int
    reason: str
    directions: Array | None = None
    share: float = MIN_AFFECTED_SHARE
    is_expected: bool = False

    @classmethod
    def of_coefficient(cls, fit: Fit, k: int, j: int, reason: str) -> Gap:
        """Return the gap that affects the j-th coefficient alone, at the k-th tau."""
        return cls(k, reason, fit.problem.design.axes[j, :, None], share=1 - 1e-12)

    def hits(self, rows: Array) -> Array:
        """Return a mask of the whitened contrasts in ``rows`` that are affected."""
        if self.directions is None:
            return np.ones(len(rows), dtype=bool)
        projected_norms: Array = np.hypot.reduce(rows @ self.directions, axis=1, initial=0)
        return np.asarray(
            projected_norms > np.sqrt(self.share) * np.hypot.reduce(rows, axis=1, initial=0)
        )


class SampleSummary(NamedTuple):
    """The counts that joint tests and bands use.

    ``cluster_count`` is 0 for independent rows. ``factor_width`` is the number of columns of
    `Inference.root`, and ``support`` is as in `Inference`.
    """

    nobs: int
    df: int
    cluster_count: int
    factor_width: int
    support: Array | None


def combine_taus(tau_weights: Array, values: Array) -> Array:
    """Return ``tau_weights @ values``, in which a tau of weight 0 may have NaN values."""
    if not (is_nan := np.isnan(values)).any():
        return np.asarray(tau_weights @ values)
    return np.where(np.abs(tau_weights) @ is_nan, np.nan, tau_weights @ np.nan_to_num(values))


def triangularize_factor(factor: Array) -> Array:
    """Return a lower triangular L for which ``L @ L.T`` is ``factor @ factor.T``."""
    return np.asarray(np.linalg.qr(factor.T, mode="r")).T


def factor_covariance(cov: Array) -> tuple[Array, float]:
    """Return factors of covariance matrices, and the smallest eigenvalue of their correlations."""
    scale = np.sqrt(np.abs(np.diagonal(cov, axis1=-2, axis2=-1)))[..., None]
    scale[scale == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(cov / scale / scale.swapaxes(-1, -2))
    return scale * eigenvectors * np.sqrt(eigenvalues.clip(0))[..., None, :], eigenvalues.min()


class BaseInference(ABC):
    """Standard errors, intervals and tests from a covariance factor. See `Inference`."""

    gaps: tuple[Gap, ...]
    details: dict[str, str]

    @property
    @abstractmethod
    def coef(self) -> Array:
        """The estimates, of shape (K, p)."""

    @property
    @abstractmethod
    def taus(self) -> Array:
        """The quantile levels, of shape (K,)."""

    @property
    @abstractmethod
    def interval_inference(self) -> BaseInference:
        """The inference that intervals and tests use."""

    @property
    @abstractmethod
    def draw_count(self) -> int:
        """The number of bootstrap replicates; 0 for other methods."""

    @property
    @abstractmethod
    def common_df(self) -> int | None:
        """The degrees of freedom of every contrast; None if they differ."""

    @property
    @abstractmethod
    def sample(self) -> SampleSummary:
        """The counts that joint tests and bands use."""

    @property
    @abstractmethod
    def satterthwaite(self) -> DegreesOfFreedom:
        """The degrees of freedom from the effective unit count, even if `df` does not use them."""

    @abstractmethod
    def whiten(self, rows: Array) -> Array:
        """Transform contrasts to the coordinates of `gaps` and `satterthwaite`."""

    @abstractmethod
    def unwhiten(self, rows: Array) -> Array:
        """Invert `whiten`."""

    @abstractmethod
    def factor(self, mixes: Array) -> Array:
        """Return a covariance factor, of shape (M, p, r), for M rows of tau weights."""

    def affected(self, rows: Array, mix: Array) -> Array:
        """Return a mask of the contrasts ``rows @ (mix @ coef)`` that are not estimable."""
        is_affected = np.zeros(len(rows), dtype=bool)
        for gap in self.gaps:
            if mix[gap.k]:
                is_affected |= gap.hits(self.whiten(rows))
        return is_affected

    def require_estimable(self, rows: Array, mixes: Array, *, together: bool = False) -> None:
        """Raise InferenceError if a contrast in ``rows`` is not estimable for a row of ``mixes``.

        With ``together``, also raise if constraints fix a linear combination of the contrasts.
        """
        for gap in self.gaps:
            directions = self.whiten(rows)
            if gap.is_expected and gap.directions is not None and together:
                # Constraints may fix a combination of the rows without fixing any single row.
                basis = np.linalg.qr(directions.T)[0]
                directions = (basis @ np.linalg.svd(basis.T @ gap.directions)[0]).T
            if mixes[:, gap.k].any() and gap.hits(directions).any():
                tau = self.taus[gap.k]
                affects_all_terms = gap.directions is None or gap.is_expected
                advice = "" if affects_all_terms else " Or test only terms with standard errors."
                raise InferenceError(
                    f"The hypothesis cannot be tested: at tau = {tau:g}, {gap.reason}.{advice}"
                )

    def stderr(self, rows: Array, mix: Array) -> Array:
        """Return the standard errors of ``rows @ (mix @ coef)``.

        ``rows`` is a contrast matrix of shape (m, p), and ``mix`` has a weight for each tau.
        """
        factor = self.factor(mix[None])[0]
        if len(rows) > len(factor):
            factor = triangularize_factor(factor)
        contrast_factor = rows @ factor
        row_scales = np.abs(contrast_factor).max(axis=1, keepdims=True)
        norms = row_scales[:, 0] * np.linalg.norm(
            contrast_factor / np.where(row_scales > 0, row_scales, 1), axis=1
        )
        return np.where(self.affected(rows, mix), np.nan, norms)

    def df(self, rows: Array, mix: Array) -> Array:
        """Return the degrees of freedom of Student's t for ``rows @ (mix @ coef)``."""
        if (common_df := self.common_df) is not None:
            return np.full(len(rows), common_df)
        return self.compute_effective_df(rows, mix)

    def compute_effective_df(self, rows: Array, mix: Array) -> Array:
        """Return the degrees of freedom that the default method gives ``rows @ (mix @ coef)``."""
        # A variance from B draws estimates its limit with B degrees of freedom.
        is_random = self.draw_count and GIVEN_REPLICATES not in self.details
        inverse_draw_count = 1 / self.draw_count if is_random else 0
        return 1 / (1 / self.satterthwaite.compute_df(rows, mix) + inverse_draw_count)

    def bounds(self, rows: Array, mix: Array, alpha: float) -> Array:
        """Return intervals of level ``1 - alpha`` for ``rows @ (mix @ coef)``, of shape (m, 2)."""
        inference = self.interval_inference
        standard_errors = inference.stderr(rows, mix)[:, None]
        df = inference.common_df or inference.df(rows, mix)[:, None]
        margins = standard_errors * (stdtrit(df, alpha / 2) * np.array([1, -1]))
        return np.asarray((rows @ combine_taus(mix, inference.coef))[:, None] + margins)

    def compute_t_statistics(self, rows: Array, mix: Array, null: Array | float = 0.0) -> Array:
        """Return the t statistics for the hypotheses ``rows @ (mix @ coef) = null``."""
        inference = self.interval_inference
        return np.asarray(
            (rows @ combine_taus(mix, inference.coef) - null) / inference.stderr(rows, mix)
        )

    def test(self, rows: Array, mix: Array, null: Array | float = 0.0) -> Array:
        """Return two-sided p-values for the hypotheses ``rows @ (mix @ coef) = null``."""
        statistics = self.compute_t_statistics(rows, mix, null)
        return np.asarray(2 * stdtr(self.df(rows, mix), -np.abs(statistics)))

    def _build_unit_contrasts(self) -> tuple[Array, Array]:
        """Return the contrast matrix and the tau weights that select single coefficients."""
        return np.eye(self.coef.shape[1]), np.eye(len(self.coef))

    def dfs(self) -> Array:
        """Return the coefficients' degrees of freedom, of shape (K, p)."""
        rows, mixes = self._build_unit_contrasts()
        return np.array([self.df(rows, mix) for mix in mixes])

    def missing(self) -> Array:
        """Return a mask, of shape (K, p), of the coefficients that are not estimable."""
        rows, mixes = self._build_unit_contrasts()
        return np.array([self.affected(rows, mix) for mix in mixes])

    def bse(self) -> Array:
        """Return the coefficients' standard errors, of shape (K, p)."""
        rows, mixes = self._build_unit_contrasts()
        return np.array([self.stderr(rows, mix) for mix in mixes])

    def tvalues(self) -> Array:
        """Return the t statistics for each coefficient being zero, of shape (K, p)."""
        return np.asarray(self.interval_inference.coef / self.interval_inference.bse())

    def conf_int(self, alpha: float) -> Array:
        """Return the coefficients' intervals, of shape (K, p, 2)."""
        rows, mixes = self._build_unit_contrasts()
        return np.array([self.bounds(rows, mix, alpha) for mix in mixes])

    def pvalues(self) -> Array:
        """Return the p-values for each coefficient being zero, of shape (K, p)."""
        rows, mixes = self._build_unit_contrasts()
        return np.array([self.test(rows, mix) for mix in mixes])

    def cov(self) -> Array:
        """Return the joint covariance, of shape (K p, K p), ordered by tau and then by column."""
        is_missing = self.missing().ravel()
        factor = self.factor(self._build_unit_contrasts()[1]).reshape(len(is_missing), -1)
        return np.where(is_missing[:, None] | is_missing, np.nan, factor @ factor.T)
