"""What every result has before any inference: coefficients, fitted values and residuals."""

from collections.abc import Iterator, Sequence
from typing import Any, Self, cast, overload

import numpy as np
import pandas as pd

from qrci._estimators.estimate import ParameterEstimate
from qrci._typing import Array
from qrci._validation import check_taus
from qrci.results.labels import contains_tau, find_tau, label_scalars, label_vectors
from qrci.results.source import FittedModel, ResultSource


class Coefficients[Scalar, Vector]:
    """The first base class of every result.

    For several taus, a number becomes a Series by tau, and a Series becomes a frame with a column
    for each tau. On a result from `qrci.load`, whatever requires the fitted rows raises
    `qrci.errors.DataRequiredError`.
    """

    def __init__(self, source: ResultSource) -> None:
        self._source = source

    def __repr__(self) -> str:
        source = self._source
        title = f"{source.title}{'s' * (not source.is_single)} of {self.endog_names}"
        settings = "".join(f", {setting}" for setting in self._list_settings())
        return f"<{title}{settings}>\n{self._format_params()}"

    def _list_settings(self) -> list[str]:
        return [f"tau = {self.taus[0]:g}"] if self._source.is_single else []

    def _format_params(self) -> str:
        params: Any = self.params
        return str(params.to_string()) if params.ndim == 1 else repr(params)

    def _label_vectors(self, values: Sequence[Any] | Array, index: pd.Index) -> Vector:
        return cast(Vector, label_vectors(np.asarray(values), index, self._source.tau_labels))

    def _label_coefficients(self, values: Sequence[Any] | Array) -> Vector:
        return self._label_vectors(values, self._source.labels)

    def _label_rows(self, values: Array) -> Vector:
        return self._label_vectors(values, self._source.estimation.data.rows.index)

    def _label_scalars(self, values: Sequence[Any] | Array, dtype: type = float) -> Scalar:
        return cast(Scalar, label_scalars(values, self._source.tau_labels, dtype))

    @property
    def model(self) -> FittedModel:
        """The model that was fitted."""
        return self._source.model

    @property
    def estimate(self) -> ParameterEstimate:
        """The estimator's output, without labels."""
        return self._source.estimate

    @property
    def taus(self) -> Array:
        """The quantile levels, in the order given."""
        return self._source.taus.copy()

    @property
    def endog_names(self) -> str:
        """The name of the response."""
        return self._source.spec.encoder.response

    @property
    def formula(self) -> str | None:
        """The formula, if the model has one."""
        return self._source.spec.formula

    @property
    def nobs(self) -> int:
        """The number of observations used, with ``freq_weights`` counted."""
        return self._source.nobs

    @property
    def cov_type(self) -> str | None:
        """The name of the default method or, for a loaded result, of any saved one."""
        return self._source.method_name

    @property
    def params(self) -> Vector:
        """The coefficients. Those that a lasso does not select are exactly zero."""
        return self._label_coefficients(self._coef)

    @property
    def _coef(self) -> Array:
        return self.estimate.coef

    @property
    def fixed_effects(self) -> dict[str, Vector]:
        """The effects of each absorbed factor, by its name and then by level.

        The largest factor contains the intercept. In the others, the first level is 0, and so is
        any further one that nesting or a disconnected panel leaves unidentified.
        """
        return self._label_effects(is_random=False)

    def _label_effects(self, *, is_random: bool) -> dict[str, Vector]:
        effects = self.estimate.effects
        return {
            f.name: self._label_vectors([x[j][: len(f.levels)] for x in effects], f.levels)
            for j, f in enumerate(self._source.spec.absorbed)
            if f.is_random == is_random
        }

    @property
    def fittedvalues(self) -> Vector:
        """The fitted quantiles."""
        return self._label_rows(self._source.estimation.fitted_values)

    @property
    def resid(self) -> Vector:
        """The residuals, unweighted, and exactly zero where a linear fit interpolates y."""
        return self._label_rows(self._source.estimation.residuals)

    @property
    def objective(self) -> Scalar:
        """The weighted sum of the check loss; for a lasso, its weighted mean plus the penalty."""
        return self._label_scalars(self._source.get_statistic("objective"))


def get_source(result: Coefficients[Any, Any]) -> ResultSource:
    """Return the values behind a result, for a function that combines results."""
    return result._source


class TauSequence[Member](Coefficients[pd.Series, pd.DataFrame]):
    """Results at several taus. ``fits[0.5]`` is one of them, and ``fits[[0.1, 0.9]]`` a subset.

    Iterating yields the result at each tau.
    """

    _member_class: type[Any]

    def __init__(self, source: ResultSource) -> None:
        super().__init__(source)
        self._members: dict[int, Member] = {}

    def _get_member(self, index: int) -> Member:
        if index not in self._members:
            source = self._source.select_taus([index], is_single=True)
            self._members[index] = self._member_class(source)
        return self._members[index]

    @overload
    def __getitem__(self, tau: float) -> Member: ...

    @overload
    def __getitem__(self, tau: Sequence[float] | Array) -> Self: ...

    def __getitem__(self, tau: Any) -> Member | Self:
        if not np.ndim(tau):
            return self._get_member(find_tau(self.taus, tau))
        indices = [find_tau(self.taus, value) for value in check_taus(tau)]
        return type(self)(self._source.select_taus(indices, is_single=False))

    def __contains__(self, tau: float) -> bool:
        return contains_tau(self.taus, tau)

    def __iter__(self) -> Iterator[Member]:
        return map(self._get_member, range(len(self)))

    def __len__(self) -> int:
        return len(self._source.taus)
