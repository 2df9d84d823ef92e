"""The results of `CensoredQuantReg`."""

from abc import ABC
from typing import Literal

import pandas as pd

from qrci._estimators.estimate import ParameterEstimate
from qrci.results.path import QuantRegPath
from qrci.results.single import QuantRegResults
from qrci.results.tables import TableLayout
from qrci.results.unpenalized import Results

_INSIDE_LABEL = "Fitted inside the limits"


def get_identified_bound(estimate: ParameterEstimate, name: Literal["min_tau", "max_tau"]) -> float:
    """Return one end of the range of taus that an estimate identifies."""
    if "identified_range" not in estimate.statistics:
        raise AttributeError(f"{name} is defined only for a model with event=. See share_inside.")
    return float(estimate.statistics["identified_range"][0][int(name == "max_tau")])


class Censored[Scalar, Vector](Results[Scalar, Vector], ABC):
    """Base class of `CensoredResults` and `CensoredQuantiles`.

    The coefficients and predictions are those of the response before censoring.
    """

    @property
    def max_tau(self) -> float:
        """With ``event``, the greatest tau that the data identify; 1 for ``side="left"``."""
        return get_identified_bound(self.estimate, "max_tau")

    @property
    def min_tau(self) -> float:
        """With ``event``, the least tau that the data identify; 0 for ``side="right"``."""
        return get_identified_bound(self.estimate, "min_tau")

    @property
    def share_inside(self) -> Scalar:
        """With ``lower`` or ``upper``, the weighted share of rows fitted inside the limits."""
        if not self._has_limits:
            raise AttributeError(
                "share_inside is defined only for a model with lower= or upper=. See max_tau."
            )
        return self._label_scalars(self.estimate.statistics["share_inside"])

    @property
    def _has_limits(self) -> bool:
        return "share_inside" in self.estimate.statistics

    def _describe_range(self) -> dict[str, str]:
        if self._has_limits:
            return {}
        bound = f"from {self.min_tau:g}" if self.max_tau == 1 else f"up to {self.max_tau:g}"
        return {"Identified taus": bound}


class CensoredResults(QuantRegResults, Censored[float, pd.Series]):
    """A censored fit at one tau. See `Censored` and `QuantRegResults` for the members."""

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        inside = {_INSIDE_LABEL: f"{self.share_inside:.1%}"} if self._has_limits else {}
        return super()._describe_fit(layout) | self._describe_range() | inside


class CensoredQuantiles(QuantRegPath, Censored[pd.Series, pd.DataFrame]):
    """Censored fits at several taus. See `Censored` and `QuantRegPath` for the members."""

    _member_class = CensoredResults

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        return self._describe_range()

    def _list_statistic_rows(self, layout: TableLayout) -> list[list[str]]:
        rows = super()._list_statistic_rows(layout)
        if self._has_limits:
            rows.append([_INSIDE_LABEL, *(f"{share:.1%}" for share in self.share_inside)])
        return rows
