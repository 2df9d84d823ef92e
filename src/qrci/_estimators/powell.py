"""Powell's (1986) estimator, for a response that is clipped at known limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from qrci._data.limits import SIGNS, get_limits
from qrci._data.model_data import ModelData
from qrci._estimators.base import Estimation, replace_weights
from qrci._estimators.censored import CensoredEstimation, CensoredEstimator, get_dense_problem
from qrci._estimators.estimate import ParameterEstimate, Unidentified
from qrci._estimators.powell_identification import DivergenceTest, find_unidentified_directions
from qrci._solver import check_loss
from qrci._solver.refit.clipped import ClippedProblem, Neighborhood, minimize_clipped_loss
from qrci._typing import Array


def _create_problem(data: ModelData) -> ClippedProblem:
    return ClippedProblem(get_dense_problem(data), *get_limits(data))


class PowellEstimation(CensoredEstimation):
    """A fit with Powell's loss as its objective."""

    statistic_names: ClassVar[tuple[str, ...]] = ("objective", *CensoredEstimation.statistic_names)

    @property
    def fitted_values(self) -> Array:
        """The fitted quantiles before clipping, of shape (K, n), exact in the interpolated rows."""
        return np.array(list(map(_create_problem(self.data).compute_fitted, self.estimate.coef)))

    @cached_property
    def objective(self) -> Array:
        """The weighted check loss about the clipped fit."""
        residuals = self.data.y - self.fitted_values.clip(*get_limits(self.data))
        losses = map(check_loss, residuals, self.taus, strict=True)
        return np.array([self.data.loss_weights @ loss for loss in losses])


@dataclass(frozen=True, eq=False)
class PowellEstimator(CensoredEstimator):
    """The estimator for ``lower`` and ``upper``. It minimises the check loss of the clipped fit."""

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``, and return the estimate with what inference needs."""
        return PowellEstimation(self, data.require_full_rank(), taus, block_length).evaluate_fit()

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Search for the least loss at each tau, independently of the others and of ``start``."""
        data, taus = replace_weights(data, weights).require_full_rank(), np.asarray(taus, float)
        clipped = _create_problem(data)
        coef = np.array([minimize_clipped_loss(clipped, tau) for tau in taus.tolist()])
        is_inside = (clipped.compute_margins(clipped.compute_fitted(b)) > 0 for b in coef)
        shares = [float(np.average(mask, weights=data.loss_weights)) for mask in is_inside]
        return ParameterEstimate(data.names, taus, coef, statistics={"share_inside": shares})

    def find_unidentified(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Sequence[Unidentified]:
        """Return what the rows that are fitted inside the limits do not determine."""
        clipped = _create_problem(data)
        pairs = zip(estimate.coef, estimate.taus, strict=True)
        findings = (find_unidentified_directions(clipped, coef, tau) for coef, tau in pairs)
        return [Unidentified(k, *x) for k, x in enumerate(findings) if x is not None]

    def create_refitter(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Callable[[Array], Array]:
        """Return the function that descends from the estimate under each replicate's weights."""
        return _Refitter(data, estimate, self.find_unidentified(data, estimate))

    def compute_scores(self, data: ModelData, estimate: ParameterEstimate) -> Array:
        """Return the rank scores of the rows fitted inside the limits, and 0 for others."""
        clipped = _create_problem(data)
        fitted = np.array(list(map(clipped.compute_fitted, estimate.coef)))
        scores = estimate.taus[:, None] + (np.sign(data.y - fitted) - 1) / 2
        return np.asarray(scores * (clipped.compute_margins(fitted) > 0))

    def describe_data(self, data: ModelData) -> dict[str, str]:
        """Return the number of observations at each limit."""
        facts, counts, nobs = {}, data.problem.counts, data.problem.nobs
        for name in filter(data.auxiliary.__contains__, SIGNS):
            is_at_limit = data.y == data.auxiliary[name]
            count = int(is_at_limit.sum() if counts is None else is_at_limit @ counts)
            facts[f"At the {name} limit"] = f"{count:,} ({count / nobs:.1%})"
        return facts


@dataclass(frozen=True, eq=False)
class _Refitter:
    """Maps (B, n) weights to (B, K, p) coefficients, infinite where a fit leaves the limits."""

    data: ModelData
    estimate: ParameterEstimate
    unidentified: Sequence[Unidentified]

    @cached_property
    def _states(self) -> dict[int, tuple[Neighborhood, DivergenceTest]]:
        """What the replicates share, at each tau that has some standard error."""
        clipped, states = _create_problem(self.data), {}
        directions_by_tau = {x.k: x.directions for x in self.unidentified}
        for k, (coef, tau) in enumerate(zip(self.estimate.coef, self.estimate.taus, strict=True)):
            if (directions := directions_by_tau.get(k, np.empty((0, len(coef))))) is not None:
                states[k] = (
                    Neighborhood(clipped, coef, tau),
                    DivergenceTest(clipped, coef, directions),
                )
        return states

    def __call__(self, weights: Array) -> Array:
        coef = np.tile(self.estimate.coef, (len(weights), 1, 1))
        for k, (neighborhood, test) in self._states.items():
            coef[:, k] = neighborhood.refit_weights(weights)
            coef[test.find_divergent_draws(coef[:, k], weights), k] = np.inf
        return coef
