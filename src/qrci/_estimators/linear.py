"""Linear quantile regression by the exact linear program, with optional constraints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from qrci._data.model_data import ModelData
from qrci._estimators.base import Estimation, Estimator, replace_weights
from qrci._estimators.constraints import NamedConstraints, get_column_mask, restrict_fit
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.fit import Fit
from qrci._solver import is_unique, solve_path
from qrci._typing import Array


@dataclass(frozen=True, eq=False)
class LinearEstimator(Estimator):
    """The estimator of `QuantReg`, which other estimators can call: ``LinearEstimator()``."""

    constraints: NamedConstraints | None = None
    # True orders the taus at the fitted rows, and a matrix on ``constraints.names`` at its rows.
    noncrossing: bool | Array = False
    supports_absorb: ClassVar[bool] = True

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Minimise the weighted check loss exactly. The optimum does not depend on ``start``."""
        data = replace_weights(data, weights).require_full_rank()
        return LinearEstimation(self, data, np.asarray(taus, dtype=float)).estimate

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``, and keep the linear program's solutions for inference."""
        estimation = LinearEstimation(self, data.require_full_rank(), taus, block_length)
        _ = estimation.fit
        return estimation


def extract_estimate(fit: Fit, names: Sequence[Any] | None = None) -> ParameterEstimate:
    """Return the coefficients and effects of a fit. Without ``names``, its columns are numbered."""
    names = range(fit.problem.X.shape[1]) if names is None else names
    return ParameterEstimate(names, fit.taus, fit.coef, [s.effects for s in fit.solutions])


class LinearEstimation(Estimation):
    """The linear program's solutions."""

    estimator: LinearEstimator
    statistic_names = (*Estimation.statistic_names, "is_unique", "binding")

    @cached_property
    def fit(self) -> Fit:
        """The solutions, under any constraints."""
        data, dependence = self.data, self.dependence
        solutions = solve_path(data.problem, self.taus.tolist())
        fit = Fit(data.problem, solutions, dependence.estimate_from_scores(solutions))
        if (named := self.estimator.constraints) is None:
            return fit
        if isinstance(noncrossing := self.estimator.noncrossing, np.ndarray):
            noncrossing = noncrossing[:, get_column_mask(named.names, data.names)]
        are_others_zero = data.selected_columns is not None
        named = named.select_columns(data.names, are_others_zero=are_others_zero)
        return restrict_fit(fit, named, noncrossing)

    @cached_property
    def estimate(self) -> ParameterEstimate:
        """The coefficients and effects of the solutions."""
        return extract_estimate(self.fit, self.data.names)

    def copy_state(self, source: Self, indices: Sequence[int]) -> None:
        """Take the solutions of ``source`` at the taus with the given indices."""
        self.fit = source.fit.select_taus(indices)

    def refit_taus(self, taus: Array) -> Estimation:
        """Return the fit at other taus, under the constraints but not in order across taus."""
        named = self.estimator.constraints
        estimator = LinearEstimator(named if named is not None and named.labels else None)
        estimation = LinearEstimation(estimator, self.data, taus, self.block_length)
        if estimator.constraints is None:
            restrictions = self.fit.restrictions
            solutions = (
                self.fit.solutions if restrictions is None else restrictions.unconstrained.values()
            )
            known = {solution.tau: solution for solution in solutions}
            missing_taus = sorted(set(taus.tolist()) - set(known))
            known |= {s.tau: s for s in solve_path(self.data.problem, missing_taus)}
            selected = tuple(known[tau] for tau in taus.tolist())
            estimation.fit = replace(self.fit, solutions=selected, restrictions=None)
        return estimation

    @property
    def residuals(self) -> Array:
        """The residuals, of shape (K, n), exactly zero in the interpolated rows."""
        return self.fit.residuals

    @cached_property
    def objective(self) -> Array:
        """The minimised loss."""
        return np.array([solution.objective for solution in self.fit.solutions])

    @property
    def rank(self) -> list[int]:
        """The number of coefficients and effects, less the independent equality constraints."""
        return [self.data.problem.design.rank - self.fit.n_equalities] * len(self.taus)

    @cached_property
    def is_unique(self) -> list[bool]:
        """Whether no other coefficients attain the minimum."""
        return list(map(is_unique, self.fit.solutions))

    @property
    def binding(self) -> list[Any]:
        """Whether each constraint holds with equality."""
        if (restrictions := self.fit.restrictions) is None:
            return [np.zeros(0, dtype=bool)] * len(self.taus)
        return [restrictions.binding[tau] for tau in self.taus.tolist()]
