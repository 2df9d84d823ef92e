"""The protocol of an inference method, and the type that it returns."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
from scipy.special import stdtr, stdtrit

from qrci._estimators.fit import Fit
from qrci._parallel import iter_row_blocks
from qrci._typing import Array
from qrci.errors import InferenceError
from qrci.inference.contrasts import (
    BaseInference,
    Gap,
    SampleSummary,
    combine_taus,
    factor_covariance,
)
from qrci.inference.degrees_of_freedom import DegreesOfFreedom, SatterthwaiteDegreesOfFreedom
from qrci.inference.percentile import compute_percentile_intervals, compute_percentile_pvalues


@runtime_checkable
class Method(Protocol):
    """Any object with ``compute(fit) -> Inference``.

    These attributes are optional: ``name``, for summaries; ``supports_groups``, without which the
    method raises an error on clustered data; ``supports_survey``, likewise for a survey design;
    ``supports_effects``, likewise for absorbed effects with many rows per level;
    ``supports_any_estimator``, likewise for a fit that is not `Fit.is_linear_program`, which has no
    basis and is refitted by `Fit.refit_estimator`; and
    ``assumes_model``, which declares that on independent rows the method assumes that each score
    has the variance ``tau (1 - tau)``. qrci tests that assumption.
    """

    def compute(self, fit: Fit) -> Inference:
        """Return the inference for every tau of ``fit``."""


@dataclass(frozen=True, eq=False)
class Inference(BaseInference):
    """The sampling uncertainty of a fit's coefficients, for K taus and p columns.

    Covariances are stored as factors, which stay accurate when the design is ill conditioned:
    ``Cov(b[k], b[l]) = coupling[k, l] * root[k] @ root[l].T``.

    Attributes
    ----------
    fit : Fit
    root : ndarray of shape (K, p, q), or None
        None if the method gives no covariance.
    coupling : ndarray of shape (K, K), or None
        None if the method gives no covariance between taus.
    draws : ndarray of shape (B, K, p), or None
        Bootstrap replicates of the coefficients.
    percentile : bool
        Whether intervals and p-values come from ``draws`` instead of Student's t.
    details : dict
        Settings to list in a summary.
    cautions : tuple of str
        Warning messages that apply to the whole fit.
    gaps : tuple of Gap
        Contrasts that are not estimable, and are reported as NaN with the reason.
    doubts : tuple of Gap
        Contrasts that are reported with a warning.
    freedom : object or None
        Computes separate degrees of freedom for each contrast, which replace ``fit.df``.
    support : ndarray of shape (K,), or None
        For a sandwich, the effective number of rows per coefficient in the density estimates.
    bias : ndarray of shape (K, p), or None
        The estimated bias from absorbed effects. The last column of ``root`` accounts for it.
    corrected : Inference or None
        With a lagged response, the inference for the coefficients minus their ``bias``. Intervals
        and tests then use it, while standard errors remain those of the fit's coefficients.
    center : ndarray of shape (K, p), or None
        The estimates, if they differ from the fit's coefficients.
    """

    fit: Fit
    root: Array | None
    coupling: Array | None = None
    draws: Array | None = None
    percentile: bool = False
    details: dict[str, str] = field(default_factory=dict)
    cautions: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    doubts: tuple[Gap, ...] = ()
    freedom: SatterthwaiteDegreesOfFreedom | None = None
    support: Array | None = None
    bias: Array | None = None
    corrected: Inference | None = None
    center: Array | None = None

    @property
    def coef(self) -> Array:
        """The estimates whose uncertainty this describes, of shape (K, p)."""
        return self.fit.coef if self.center is None else self.center

    @property
    def interval_inference(self) -> Inference:
        """The inference that intervals and tests use."""
        return self if self.corrected is None else replace(self.corrected, gaps=self.gaps)

    @property
    def taus(self) -> Array:
        """The quantile levels, of shape (K,)."""
        return self.fit.taus

    @property
    def draw_count(self) -> int:
        """The number of bootstrap replicates; 0 for other methods."""
        return 0 if self.draws is None else len(self.draws)

    @property
    def common_df(self) -> int | None:
        """The degrees of freedom of every contrast; None if they differ."""
        return self.fit.df if self.freedom is None else None

    @property
    def sample(self) -> SampleSummary:
        """The counts that joint tests and bands use."""
        fit, width = self.fit, 0 if self.root is None else self.root.shape[-1]
        return SampleSummary(fit.nobs, fit.df, fit.n_groups, width, self.support)

    @cached_property
    def satterthwaite(self) -> DegreesOfFreedom:
        """The degrees of freedom from the effective unit count, even if `df` does not use them."""
        return self.freedom or SatterthwaiteDegreesOfFreedom(self.fit)

    def whiten(self, rows: Array) -> Array:
        """Transform contrasts to the coordinates in which the design is orthonormal."""
        return self.fit.problem.design.whiten(rows)

    def unwhiten(self, rows: Array) -> Array:
        """Invert `whiten`."""
        return self.fit.problem.design.unwhiten(rows)

    @classmethod
    def from_cov(cls, fit: Fit, cov: Array) -> Inference:
        """Create an inference from covariance matrices.

        Parameters
        ----------
        fit : Fit
        cov : ndarray
            One matrix for each tau, of shape (K, p, p), or the joint one, of shape (K p, K p),
            ordered by tau and then by column.

        Returns
        -------
        Inference
        """
        K, p = fit.coef.shape
        cov = np.asarray(cov, dtype=float)
        if cov.shape not in ((K, p, p), (K * p, K * p)) or not np.isfinite(cov).all():
            raise InferenceError(
                f"cov must be finite, of shape {K, p, p} or {K * p, K * p}; got shape {cov.shape} "
                f"with {np.count_nonzero(~np.isfinite(cov))} non-finite values."
            )
        root, min_eigenvalue = factor_covariance(cov)
        if min_eigenvalue < -1e-8:
            raise InferenceError(
                "cov must be positive semi-definite; its correlation matrix has the eigenvalue "
                f"{min_eigenvalue:.3g}."
            )
        return cls(fit, root.reshape(K, p, -1), np.ones((K, K)) if cov.ndim == 2 else None)

    def factor(self, mixes: Array) -> Array:
        """Return a covariance factor F, of shape (M, p, r), for M rows of tau weights.

        ``F[a] @ F[b].T`` is the covariance of ``mixes[a] @ coef`` and ``mixes[b] @ coef``.
        """
        if self.root is None:
            raise InferenceError(
                "This method gives intervals and p-values, but no covariance. Use se='boot', or "
                "a sandwich, such as se='nid'."
            )
        tau_indices = np.flatnonzero(mixes.any(axis=0))
        if len(tau_indices) == 1:
            k = tau_indices[0]
            scale = 1 if self.coupling is None else np.sqrt(self.coupling[k, k])
            return np.asarray(mixes[:, k, None, None] * (scale * self.root[k]))
        if self.coupling is None:
            raise InferenceError(
                "This method gives no covariance between taus. Use se='boot', or a sandwich, such "
                "as se='nid'."
            )
        eigenvalues, eigenvectors = np.linalg.eigh(self.coupling[np.ix_(tau_indices, tau_indices)])
        is_positive = eigenvalues > 1e-12 * eigenvalues[-1]
        coupling_root = (eigenvectors * np.sqrt(eigenvalues.clip(0)))[:, is_positive]
        blocks = np.tensordot(
            mixes[:, None, tau_indices] * coupling_root.T, self.root[tau_indices], axes=1
        )
        return blocks.transpose(0, 2, 1, 3).reshape(len(mixes), self.root.shape[1], -1)

    def bounds(self, rows: Array, mix: Array, alpha: float) -> Array:
        """Return intervals of level ``1 - alpha`` for ``rows @ (mix @ coef)``, of shape (m, 2)."""
        if self.corrected is not None:
            return self.interval_inference.bounds(rows, mix, alpha)
        if self.draws is None or not self.percentile:
            return super().bounds(rows, mix, alpha)
        standard_errors, df = self.stderr(rows, mix)[:, None], self.df(rows, mix)[:, None]
        draws = combine_taus(mix, self.draws)
        limits = np.empty((len(rows), 2))
        tails = np.full(standard_errors.shape, self._convert_tail(alpha / 2, df, self.fit.df))
        for block in iter_row_blocks(len(rows), 128):
            limits[block] = compute_percentile_intervals(
                rows[block] @ draws.T, tails[block], self.fit.df
            )
        return np.where(np.isnan(standard_errors), np.nan, limits)

    def test(self, rows: Array, mix: Array, null: Array | float = 0.0) -> Array:
        """Return two-sided p-values for the hypotheses ``rows @ (mix @ coef) = null``."""
        if self.draws is None or not self.percentile:
            return super().test(rows, mix, null)
        standard_errors, df = self.stderr(rows, mix), self.df(rows, mix)
        tails = (
            compute_percentile_pvalues(
                (combine_taus(mix, self.draws) @ rows.T - null).T, self.fit.df
            )
            / 2
        )
        return np.where(
            np.isnan(standard_errors), np.nan, 2 * self._convert_tail(tails, self.fit.df, df)
        )

    def _convert_tail(
        self, tail: Array | float, df: Array | int, target_df: Array | int
    ) -> Array | float:
        """Return the tail probability, on ``target_df``, of the t with ``tail`` on ``df``."""
        if self.freedom is None:
            return tail
        return np.asarray(stdtr(target_df, stdtrit(df, np.maximum(tail, 1e-100))))

    def bse(self) -> Array:
        """Return the coefficients' standard errors, of shape (K, p); NaN without a covariance."""
        return np.full(self.coef.shape, np.nan) if self.root is None else super().bse()
