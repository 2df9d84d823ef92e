"""The additive model as an `Estimator`.

Its `ParameterEstimate` has these statistics at each tau, so that bands and summaries need no rows:
``edf`` for each smooth and then each random factor, ``smoothing`` for each of their penalties,
``smooth_tests`` with the fields of each `SmoothTest`, the coefficients' ``covariance``, and ``df``.
``effect_covariance`` has the flattened rows of `AdditiveFit.effect_covariances`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from qrci._data.model_data import ModelData
from qrci._data.smooth_terms import get_smooth_terms
from qrci._estimators.additive.fit import AdditiveFit, fit_additive
from qrci._estimators.base import Estimation, Estimator, replace_weights
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.fit import Fit
from qrci._parallel import limit_blas_threads
from qrci._solver import Problem
from qrci._solver.quadratic import solve_noncrossing_quadratic, solve_quadratic
from qrci._typing import Array
from qrci.errors import InferenceError, InputError

# Beside the unpenalised directions, the pilot needs an observation each for the residuals'
# location, scale and skewness, and the smoothness needs as many again.
_MIN_RESIDUAL_DF = 6
# Folds that share a pilot overstate a 90% interval's coverage by about half the edf per unit. Below
# this ratio, that is under half a percentage point.
_MAX_EDF_PER_UNIT = 0.01


@dataclass(frozen=True, eq=False)
class AdditiveEstimator(Estimator):
    """The estimator of `AdditiveQuantReg`."""

    # True orders the taus at the fitted rows, and a design matrix at its rows.
    noncrossing: bool | Array = False
    title: ClassVar[str] = "Additive quantile regression"
    supports_absorb: ClassVar[bool] = True
    is_additive: ClassVar[bool] = True

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Select the smoothness, and minimise the penalised loss. ``start`` has no effect."""
        return self.fit_data(replace_weights(data, weights), np.asarray(taus, dtype=float)).estimate

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``, and keep each tau's quadratic program for refits."""
        return AdditiveEstimation(self, data.require_full_rank(), taus, block_length).evaluate_fit()


class AdditiveEstimation(Estimation):
    """The quadratic program at each tau, and its solution."""

    estimator: AdditiveEstimator
    statistic_names = ("objective", "prsquared", "constant_coef")

    @cached_property
    def fits(self) -> list[AdditiveFit]:
        """The fit at each tau. Only the solutions depend on ``noncrossing``."""
        data, taus = self.data, self.taus.tolist()
        terms = get_smooth_terms(data.encoder)
        unpenalized_count = len(data.names) - sum(
            np.subtract(*term.null_space.shape) for term in terms if term.null_space is not None
        )
        if data.problem.nobs < (minimum := unpenalized_count + _MIN_RESIDUAL_DF):
            raise InputError(
                f"There are too few observations: {data.problem.nobs:,}. An additive model with "
                f"{unpenalized_count:,} unpenalised coefficients requires at least {minimum:,}."
            )
        # With by, these rows are one group's, which the formula has not checked.
        for factor, codes in zip(data.absorbed, data.problem.levels, strict=True):
            factor.require_variance(codes, data.problem.counts)
        if self.dependence.groups is not None and self.dependence.n_groups == 1:
            raise InputError(
                f"An additive model requires at least two {self.dependence.unit_label} in "
                f"{self.dependence.argument_name}; got 1."
            )
        fits = self._fit_problem(data.problem)
        if (noncrossing := self.estimator.noncrossing) is False:
            return fits
        problems, starts = [fit.problem for fit in fits], [fit.solution for fit in fits]
        rows = noncrossing if isinstance(noncrossing, np.ndarray) else None
        solutions = solve_noncrossing_quadratic(problems, taus, starts, rows)
        return [replace(fit, solution=x) for fit, x in zip(fits, solutions, strict=True)]

    def _fit_problem(self, problem: Problem) -> list[AdditiveFit]:
        terms = get_smooth_terms(self.data.encoder)
        with limit_blas_threads(*problem.X.shape):
            return fit_additive(problem, terms, self.taus.tolist(), self.dependence)

    @cached_property
    def estimate(self) -> ParameterEstimate:
        """The coefficients and the statistics. Each factor's last effect is for an unseen level."""
        fits = self.fits
        return ParameterEstimate(
            self.data.names,
            self.taus,
            np.array([fit.solution.coef for fit in fits]),
            [tuple(np.append(u, 0) for u in fit.solution.effects) for fit in fits],
            {
                "edf": [np.array([*fit.term_edf, *fit.factor_edf]) for fit in fits],
                "smoothing": [np.hstack([*fit.term_lambdas, fit.factor_lambdas]) for fit in fits],
                "smooth_tests": [np.array(fit.tests, dtype=float).ravel() for fit in fits],
                "covariance": [fit.covariance for fit in fits],
                "effect_covariance": [
                    np.concatenate([[], *fit.effect_covariances], axis=None) for fit in fits
                ],
                "df": [fit.df for fit in fits],
            },
        )

    @cached_property
    def fit(self) -> Fit:
        """The residuals as a fit on a constant, which serves only to describe their dependence."""
        problem = replace(self.data.row_problem, X=np.ones((len(self.data.y), 1)))
        coef = np.zeros((len(self.taus), 1))
        return Fit.from_estimate(
            problem, self.taus, coef, self.residuals, self.dependence, _reject_refit
        )

    def copy_state(self, source: Self, indices: Sequence[int]) -> None:
        """Take the fits of ``source`` at the taus with the given indices."""
        self.fits = [source.fits[k] for k in indices]

    def refit_taus(self, taus: Array) -> Estimation:
        """Return the fit at other taus, not in order across taus, and without statistics."""
        estimation = AdditiveEstimation(AdditiveEstimator(), self.data, taus, self.block_length)
        known = {fit.tau: fit for fit in self.fits if self.estimator.noncrossing is False}
        if all(tau in known for tau in taus.tolist()):
            estimation.fits = [known[tau] for tau in taus.tolist()]
        estimation.estimate = replace(estimation.estimate, statistics={})
        return estimation

    def compute_refit_residuals(self, counts: Array) -> Array:
        """Return the residuals after a refit with other counts.

        The selected smoothness is kept, unless the fit has too large an edf. The penalties' centers
        are from a pilot that used every row, so that fit then needs a pilot of its own.
        """
        problem = self.data.problem
        edf = max(sum(fit.term_edf) + sum(fit.factor_edf) for fit in self.fits)
        if edf > _MAX_EDF_PER_UNIT * (self.fit.n_groups or problem.nobs):
            fits = self._fit_problem(replace(problem, counts=counts))
            return np.array([fit.solution.residuals for fit in fits])
        shares = counts if problem.counts is None else counts / problem.counts
        residuals = []
        for fit in self.fits:
            fold = replace(fit.problem, weights=fit.problem.weights * shares)
            residuals.append(solve_quadratic(fold, fit.tau, start=fit.solution).residuals)
        return np.array(residuals)

    @property
    def residuals(self) -> Array:
        """The residuals, of shape (K, n), exactly zero in the interpolated rows."""
        return np.array([fit.solution.residuals for fit in self.fits])


def _reject_refit(counts: Array) -> Array:
    raise InferenceError("An additive model cannot be bootstrapped. Use se='posterior'.")
