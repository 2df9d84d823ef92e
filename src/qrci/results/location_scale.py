"""The results of `LocationScaleQuantReg`."""

from abc import ABC

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtr, stdtrit

from qrci._estimators.location_scale.specification import TESTED_MOMENTS
from qrci._summary import TableCells, format_pvalue
from qrci._typing import Array
from qrci._validation import check_alpha
from qrci.errors import InferenceError
from qrci.results.hypotheses import HypothesisTest
from qrci.results.labels import TABLE_COLUMNS
from qrci.results.path import QuantRegPath
from qrci.results.single import QuantRegResults
from qrci.results.summary import DEFAULT_ALPHA, CoefficientTable
from qrci.results.tables import TableLayout, TextTable
from qrci.results.unpenalized import Results

_COMPONENTS = ("location", "scale")
# The probability that a summary questions a correct model is at most this.
_SPECIFICATION_LEVEL = 0.01
_UNCORRECTED_NOTE = (
    "With correct_bias=False, neither the estimates nor the intervals allow for the bias from "
    "fitting each absorbed effect on few rows."
)
_SERIAL_NOTE = (
    "A level's adjacent rows have correlated errors ({:.2f}), which biases the scale toward 0. If "
    "the rows are in time order, pass time=, so that the bias is corrected."
)


class LocationScale[Scalar, Vector](Results[Scalar, Vector], ABC):
    """Base class of `LocationScaleResults` and `LocationScaleQuantiles`.

    At each tau, ``params`` is ``location_params + error_quantile * scale_params``.
    """

    def _label_terms(self, values: Array) -> pd.Series:
        return pd.Series(values, self._source.labels, dtype=float, copy=True)

    @property
    def location_params(self) -> pd.Series:
        """The coefficients of the conditional mean."""
        return self._label_terms(self.estimate.statistics["location"][0])

    @property
    def scale_params(self) -> pd.Series:
        """The coefficients of the mean absolute deviation from the conditional mean."""
        return self._label_terms(self.estimate.statistics["scale"][0])

    @property
    def location_bse(self) -> pd.Series:
        """The sandwich standard errors of `location_params`."""
        return self._label_terms(np.split(self._source.get_statistic("moment_bse")[0], 2)[0])

    @property
    def scale_bse(self) -> pd.Series:
        """The sandwich standard errors of `scale_params`."""
        return self._label_terms(np.split(self._source.get_statistic("moment_bse")[0], 2)[1])

    @property
    def error_quantile(self) -> Scalar:
        """The tau-quantile of the errors, which have the mean 0 and the mean absolute value 1."""
        return self._label_scalars(self.estimate.statistics["error_quantile"])

    @property
    def nonpositive_scale_count(self) -> int:
        """The number of observations, other than singletons, whose fitted scale is not positive."""
        return int(self.estimate.statistics["nonpositive_scale_count"][0])

    @property
    def uncorrected_params(self) -> Vector:
        """The coefficients of Machado and Santos Silva's estimator."""
        return self._label_coefficients(self.estimate.statistics["uncorrected"])

    @property
    def _is_corrected(self) -> bool:
        return bool(self.estimate.statistics["is_corrected"][0])

    @property
    def corrected_params(self) -> Vector:
        """``params``. It raises for a fit with ``correct_bias=False``."""
        if not self._is_corrected:
            raise InferenceError(
                "bias and corrected_params require correct_bias=True, the default of fit; this fit "
                "has correct_bias=False."
            )
        return self.params

    @property
    def bias(self) -> Vector:
        """The estimated bias of ``params``, which is 0 after the correction."""
        corrected = np.transpose(np.asarray(self.corrected_params))
        return self._label_coefficients(self._coef - corrected)

    @property
    def rank_scores(self) -> Vector:
        """Not available: the estimate solves moment equations, which have no dual solution."""
        raise InferenceError("rank_scores is not defined for LocationScaleQuantReg. See resid.")

    def location_scale_frame(self, alpha: float = DEFAULT_ALPHA) -> pd.DataFrame:
        """Return the coefficients of the location and of the scale, with their inference.

        The standard errors are sandwiches for the model's clusters, whatever its method ``se``.

        Parameters
        ----------
        alpha : float
            One minus the confidence level.

        Returns
        -------
        DataFrame
            By component and by term, with the columns of `summary_frame`.
        """
        coef = np.append(self.location_params, self.scale_params)
        se, df = (self._source.get_statistic(name)[0] for name in ("moment_bse", "moment_df"))
        t, margin = coef / se, stdtrit(df, 1 - check_alpha(alpha) / 2) * se
        columns = [coef, se, t, 2 * stdtr(df, -np.abs(t)), coef - margin, coef + margin]
        index = pd.MultiIndex.from_product([_COMPONENTS, self._source.labels])
        return pd.DataFrame(np.column_stack(columns), index, TABLE_COLUMNS)

    def test_specification(self) -> HypothesisTest:
        """Test that no column changes the skewness or the kurtosis of the errors.

        Returns
        -------
        HypothesisTest
            ``by_term`` has the test of each column's slope for each L-moment ratio.

        Raises
        ------
        qrci.errors.InferenceError
            If no column varies within a level of at least 4 observations.
        """
        source = self._source
        names = [
            f"{moment} on {label}" for moment in TESTED_MOMENTS.values() for label in source.labels
        ]
        t = pd.Series(source.get_statistic("shape_statistics")[0], names).dropna()
        if t.empty:
            raise InferenceError(
                "test_specification requires a column that varies within a level of at least 4 "
                "observations."
            )
        table = pd.DataFrame({"statistic": t**2, "pvalue": 2 * ndtr(-t.abs()), "df_num": 1})
        statistic, pvalue, _ = table.loc[strongest := table["statistic"].idxmax()]
        with np.errstate(divide="ignore"):
            adjusted = float(-np.expm1(len(t) * np.log1p(-pvalue)))
        description = "the squared t statistic of an L-moment ratio's slope"
        return HypothesisTest(
            "Location-scale specification", statistic, adjusted, 1, description, table, strongest
        )

    def _describe_model(self) -> dict[str, str]:
        return {"Scales not positive": f"{self.nonpositive_scale_count:,}"}

    def _list_model_notes(self) -> list[str]:
        source, notes = self._source, []
        if not self._is_corrected and source.spec.absorbed:
            notes.append(_UNCORRECTED_NOTE)
        # One group of a loaded result has only its estimate.
        if source.has_statistic("shape_statistics"):
            if (correlation := float(source.get_statistic("row_correlation")[0])) > 0:
                notes.append(_SERIAL_NOTE.format(correlation))
            notes.append(self._describe_specification())
        return notes

    def _describe_specification(self) -> str:
        try:
            test = self.test_specification()
        except InferenceError:
            return "The data cannot test the location-scale model."
        outcome = f"p = {format_pvalue(test.pvalue)}".replace("= <", "< ")
        if test.pvalue >= _SPECIFICATION_LEVEL:
            return f"Test that no column changes the errors' shape: {outcome}."
        return (
            f"The data contradict the location-scale model ({test.strongest_term}, {outcome}), so "
            "the quantiles' coefficients may be biased. Transform the response, or use QuantReg."
        )

    def _format_term_tables(self, layout: TableLayout) -> list[TableCells]:
        if not self._source.has_statistic("moment_bse") or not layout.labels:
            return []
        frame, tables = self.location_scale_frame(), list[TableCells]()
        for component in _COMPONENTS:
            header, rows, _ = layout.format_one_tau(frame.loc[component].to_numpy(), DEFAULT_ALPHA)
            # The summary's level does not reach these tables, so they omit the intervals.
            tables.append(([component.title(), *header[1:5]], [row[:5] for row in rows]))
        return tables


class LocationScaleResults(QuantRegResults, LocationScale[float, pd.Series]):
    """A location-scale fit at one tau. See `LocationScale` and `QuantRegResults`."""

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        return super()._describe_fit(layout) | self._describe_model()

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        header, rows, notes = super()._format_table(layout, table)
        return header, rows, notes + self._list_model_notes()


class LocationScaleQuantiles(QuantRegPath, LocationScale[pd.Series, pd.DataFrame]):
    """Location-scale fits at several taus. See `LocationScale` and `QuantRegPath`."""

    _member_class = LocationScaleResults

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        return self._describe_model()

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        header, rows, notes = super()._format_table(layout, table)
        return header, rows, notes + self._list_model_notes()
