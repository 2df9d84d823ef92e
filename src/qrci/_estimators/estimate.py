"""`ParameterEstimate`: what an estimator returns, without any rows of data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from qrci._data.design_spec import DesignRows
from qrci._solver.noncrossing import CROSSING_TOLERANCE
from qrci._solver.problem import compute_fitted_quantiles
from qrci._typing import Array


class Unidentified(NamedTuple):
    """Coefficients at one tau that the data do not determine. They get no standard error.

    Attributes
    ----------
    k : int
        The index of tau.
    reason : str
        The cause and the remedy, as a clause that follows "At tau = 0.9, ".
    directions : ndarray of shape (m, p), optional
        Changes in the coefficients that the data cannot detect. By default, every change.
    """

    k: int
    reason: str
    directions: Array | None = None


@dataclass(frozen=True, eq=False)
class ParameterEstimate:
    """The estimates at K taus, for p columns. Summaries, plots and saved files read it.

    Attributes
    ----------
    names : list
        The names of the columns.
    taus : ndarray of shape (K,)
    coef : ndarray of shape (K, p)
        NaN only at a tau for which `Estimator.find_unidentified` gives the reason.
    effects : sequence of tuple of ndarray
        For each tau, the effects of each absorbed factor. Empty if there are none.
    statistics : dict
        Other outputs of the estimator, by name, each with a number or an array for each tau. They
        are saved with the fit.
    """

    names: Sequence[Any]
    taus: Array
    coef: Array
    effects: Sequence[tuple[Array, ...]] = ()
    statistics: Mapping[str, Sequence[Any] | Array] = field(default_factory=dict)

    def select_taus(self, indices: Sequence[int]) -> Self:
        """Return the estimates at the taus with the given indices."""
        return replace(
            self,
            taus=self.taus[indices],
            coef=self.coef[indices],
            effects=self.effects and [self.effects[k] for k in indices],
            statistics={name: [x[k] for k in indices] for name, x in self.statistics.items()},
        )

    def compute_linear_predictor(self, rows: DesignRows) -> Array:
        """Return ``X @ coef`` plus any absorbed effects, of shape (m, K)."""
        return compute_fitted_quantiles(rows.X, rows.levels, self.coef, self.effects).T

    def compute_rounding_error(self, rows: DesignRows) -> Array:
        """Return a bound on the rounding error in each row's linear predictor."""
        magnitude = abs(rows.X) @ np.fmax.reduce(np.abs(self.coef))
        for j, codes in enumerate(rows.levels):
            magnitude += np.max([np.abs(effects[j]) for effects in self.effects], axis=0)[codes]
        return np.asarray(CROSSING_TOLERANCE * magnitude)
