"""Peng and Huang's estimator, for a response whose censoring point is seen only if it is reached.

A row that the fit interpolates is at risk in proportion to its dual value (Huang, 2010), and the
hazard is integrated exactly between the crossings of censored rows. So without censoring the fit is
the plain one, and without predictors it is the product-limit quantile, with tied times too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from qrci._data.matrices import as_dense
from qrci._data.model_data import ModelData
from qrci._estimators.censored import CensoredEstimator, get_dense_problem
from qrci._estimators.estimate import ParameterEstimate, Unidentified
from qrci._solver import SingularDesignError
from qrci._solver.problem import psi
from qrci._solver.refit.censored_process import GRID, TAU_DECIMALS, CensoredProcess
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InputError


@dataclass(frozen=True, eq=False)
class PengHuangEstimator(CensoredEstimator):
    """The estimator for ``event``. Censoring on the left is that of -y on the right, at 1 - tau."""

    side: Literal["right", "left"] = "right"

    @property
    def _sign(self) -> int:
        return 1 if self.side == "right" else -1

    def _reflect_taus(self, taus: Array) -> Array:
        """Convert between the taus of y and those of the right-censored response."""
        return (taus if self.side == "right" else 1 - taus).round(TAU_DECIMALS)

    def _create_process(self, data: ModelData) -> CensoredProcess:
        problem, is_event = get_dense_problem(data), data.auxiliary["event"] == 1
        if (event_count := np.count_nonzero(is_event)) < (p := len(data.names)):
            raise InputError(f"There are too few events: {event_count:,}, for {p:,} coefficients.")
        if self.side == "left":
            problem = replace(problem, y=-problem.y)
        try:
            return CensoredProcess(problem, is_event)
        except SingularDesignError as error:
            raise InputError(
                f"The events do not determine {format_items(data.labels[list(error.redundant)])}, "
                "so no quantile is identified: on the rows with an event, that column is zero or "
                "collinear. Merge a level that has no event with another, or drop its rows."
            ) from None

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Follow the process to its end, and return NaN at the taus beyond that."""
        weights = data.loss_weights if weights is None else weights
        process_taus, K = self._reflect_taus(np.asarray(taus, dtype=float)), len(taus)
        [coef] = self._create_process(data).solve_taus(np.append(process_taus, GRID), weights[None])
        coef, grid_coef = self._sign * coef[:K], self._sign * coef[K:]
        solved_count = np.count_nonzero(~np.isnan(grid_coef[:, 0]))
        last_tau = GRID[solved_count - 1] if solved_count else 0.0
        coef[process_taus > last_tau] = np.nan
        column = -1
        if solved_count and process_taus.max() > last_tau:
            column = self._find_exhausted_level(data, grid_coef[solved_count - 1])
        statistics: dict[str, list[Any]] = {
            "identified_range": [np.sort(self._reflect_taus(np.array([0, last_tau])))] * K,
            "exhausted_column": [column] * K,
        }
        return ParameterEstimate(data.names, taus, coef, statistics=statistics)

    def _find_exhausted_level(self, data: ModelData, coef: Array) -> int:
        """Return the index of an indicator with no event beyond the fit, or -1 if there is none."""
        residuals = self._sign * (data.y - data.X @ coef)
        rounding_error = np.sqrt(np.finfo(float).eps) * np.abs(residuals).mean()
        X = as_dense(data.X[(data.auxiliary["event"] == 1) & (residuals > rounding_error)])
        # With fewer remaining events than this, a column may lack them by chance.
        if len(X) < 2 * X.shape[1]:
            return -1
        return int(next(iter(np.flatnonzero(~X.any(axis=0))), -1))

    def find_unidentified(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Sequence[Unidentified]:
        """Return the taus past the end of the process."""
        low, high = estimate.statistics["identified_range"][0]
        bound = f"up to {high:g}" if self.side == "right" else f"from {low:g}"
        column = estimate.statistics["exhausted_column"][0]
        rows = "" if column < 0 else f" in the rows where {data.names[column]!r} is not 0"
        reason = (
            f"the coefficients are NaN: the data identify only the taus {bound}, since too few "
            f"events lie beyond that quantile{rows}"
        )
        indices = np.flatnonzero(np.isnan(estimate.coef[:, 0])).tolist()
        return [Unidentified(k, reason) for k in indices]

    def create_refitter(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Callable[[Array], Array]:
        """Return the function that follows the process, as far as the estimate's last tau."""
        taus = np.where(np.isnan(estimate.coef[:, 0]), GRID[0], self._reflect_taus(estimate.taus))
        return partial(_refit_process, self._create_process(data), taus, self._sign)

    def compute_scores(self, data: ModelData, estimate: ParameterEstimate) -> Array:
        """Return an event's rank score, and a censored row's share of the linear term."""
        process, taus = self._create_process(data), self._reflect_taus(estimate.taus)
        grid = np.append(0, GRID[taus.max() > GRID])
        [grid_coef] = process.solve_taus(np.maximum(grid, GRID[0]), data.loss_weights[None])
        y, rows = self._sign * data.y, process.censored_rows
        residuals = y - self._sign * estimate.coef @ data.X.T
        scores = np.array(list(map(psi, residuals, taus, strict=True)))
        X, y, integral = data.X[rows], y[rows], np.zeros(len(rows))
        for start, stop, coef in zip(grid, [*grid[1:], taus.max()], grid_coef, strict=True):
            is_at_risk = y >= X @ coef
            for k in np.flatnonzero((start < taus) & (taus <= stop)):
                measure = 1 / (1 - taus[k]) - 1 / (1 - start)
                scores[k, rows] = (1 - taus[k]) * (integral + measure * is_at_risk)
            integral += (1 / (1 - stop) - 1 / (1 - start)) * is_at_risk
        return np.asarray(self._sign * scores)

    def describe_data(self, data: ModelData) -> dict[str, str]:
        """Return the numbers of events and of censored observations."""
        events, counts, nobs = data.auxiliary["event"], data.problem.counts, data.problem.nobs
        censored_count = nobs - int(events.sum() if counts is None else events @ counts)
        return {
            "Events": f"{nobs - censored_count:,}",
            f"Censored on the {self.side}": f"{censored_count:,} ({censored_count / nobs:.1%})",
        }


def _refit_process(process: CensoredProcess, taus: Array, sign: int, weights: Array) -> Array:
    """Return the replicates' coefficients, which are infinite past the end of their process."""
    coef = sign * process.solve_taus(taus, weights)
    return np.where(np.isnan(coef), np.inf, coef)
