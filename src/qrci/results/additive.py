"""The results of an additive model, at one tau or several."""

from abc import ABC
from typing import Any, Literal

import numpy as np
import pandas as pd

from qrci import plotting
from qrci._data.smooth_terms import get_smooth_terms, list_penalty_names, list_term_names
from qrci._estimators.additive import AdditiveFit
from qrci._estimators.additive.estimator import AdditiveEstimation
from qrci._summary import TableCells, format_confidence_level, format_number, format_pvalue
from qrci._typing import AxesLike, Figure, LabelsLike, TermsLike
from qrci._validation import check_alpha, check_choice
from qrci.results.base import TauSequence
from qrci.results.intervals import Intervals
from qrci.results.labels import stack_labels
from qrci.results.path import format_across_taus, format_r1_rows
from qrci.results.single import SingleResults
from qrci.results.summary import DEFAULT_ALPHA, CoefficientTable
from qrci.results.tables import TableLayout, TextTable
from qrci.results.term_panels import build_term_panels

_TEST_COLUMNS = ["edf", "statistic", "df_num", "df_denom", "pvalue"]


class Additive[Scalar, Vector](Intervals[Scalar, Vector], ABC):
    """Base class of `AdditiveResults` and `AdditiveQuantiles`.

    ``params`` and ``summary_frame`` have the linear terms, and then each smooth's basis
    coefficients. A summary and ``plot`` show only the linear ones.
    """

    @property
    def _smooth_names(self) -> list[str]:
        return [term.name for term in get_smooth_terms(self._source.spec.encoder)]

    @property
    def _term_names(self) -> list[str]:
        spec = self._source.spec
        return list_term_names(get_smooth_terms(spec.encoder), spec.absorbed)

    @property
    def edf(self) -> Vector:
        """The effective degrees of freedom of each smooth and random factor. A line has 1."""
        return self._label_vectors(self.estimate.statistics["edf"], pd.Index(self._term_names))

    @property
    def smoothing(self) -> Vector:
        """Each penalty's lambda, given or selected. A surface has one for each variable."""
        spec = self._source.spec
        names = list_penalty_names(get_smooth_terms(spec.encoder), spec.absorbed)
        return self._label_vectors(self.estimate.statistics["smoothing"], pd.Index(names))

    @property
    def smooth_tests(self) -> pd.DataFrame:
        """The F test that each smooth is zero, by tau if there are several, and by term.

        The columns are ``edf``, ``statistic``, ``df_num``, ``df_denom`` and ``pvalue``.
        """
        statistics, names = self.estimate.statistics, pd.Index(self._smooth_names)
        statistic, df_num, pvalue = np.reshape(statistics["smooth_tests"], (-1, 3)).T
        edf = np.array(statistics["edf"])[:, : len(names)].ravel()
        columns = edf, statistic, df_num, np.repeat(statistics["df"], len(names)), pvalue
        index = stack_labels(names, self._source.tau_labels)
        return pd.DataFrame(np.column_stack(columns), index, _TEST_COLUMNS)

    @property
    def random_effects(self) -> dict[str, Vector]:
        """The random intercepts, by the factor's name and then by level."""
        return self._label_effects(is_random=True)

    @property
    def prsquared(self) -> Scalar:
        """Koenker and Machado's R1: one minus the loss over that of the intercept alone."""
        return self._label_scalars(self._source.get_statistic("prsquared"))

    @property
    def raw(self) -> list[AdditiveFit]:
        """For each tau, the quadratic program as ``problem``, and its optimum as ``solution``."""
        estimation = self._source.estimation
        assert isinstance(estimation, AdditiveEstimation)
        return list(estimation.fits)

    def _format_params(self) -> str:
        mask = self._source.spec.linear_mask
        names = [*self._source.labels[mask], *(f"edf of {name}" for name in self._term_names)]
        values = np.hstack([self._coef[:, mask], self.estimate.statistics["edf"]])
        table: Any = self._label_vectors(values, pd.Index(names))
        return str(table.to_string(max_rows=60))

    def _format_term_tables(self, layout: TableLayout) -> list[TableCells]:
        statistics, smooths = self.estimate.statistics, get_smooth_terms(self._source.spec.encoder)
        rows = []
        for j, label in enumerate(layout.label_terms(self._term_names)):
            if j < len(smooths) and smooths[j].columns.start not in layout.basis_columns:
                continue
            for k, tau in enumerate(self.taus):
                cells = ["", "", ""]
                if j < len(smooths):
                    statistic, df, pvalue = statistics["smooth_tests"][k][3 * j : 3 * j + 3]
                    cells = [format_number(statistic, 3), f"{df:g}", format_pvalue(pvalue)]
                rows.append(
                    [label * (k == 0), f"{tau:g}", f"{statistics['edf'][k][j]:.2f}", *cells]
                )
        table = [["", "tau", "edf", "F", "df", "P>F"], *rows]
        columns = [0, *[1] * (not self._source.is_single), *range(2, 6 if smooths else 3)]
        header, *rows = ([row[j] for j in columns] for row in table)
        return [(header, rows)] * bool(rows)

    def plot_terms(
        self,
        terms: TermsLike | None = None,
        *,
        band: Literal["pointwise", "simultaneous"] | None = "pointwise",
        alpha: float = DEFAULT_ALPHA,
        labels: LabelsLike | None = None,
        ax: AxesLike | None = None,
    ) -> Figure:
        """Plot each smooth's partial effect with its confidence band, and the random intercepts.

        A curve's panel has all the taus. A surface has a contour plot for each tau, and a random
        factor has a normal quantile plot of its effects.

        Parameters
        ----------
        terms : str or list of str, optional
            Names in `edf`, or variables. By default, all.
        band : {"pointwise", "simultaneous", None}
            Whether a curve's band holds at each x or at all of them at once.
        alpha : float
            One minus the confidence level of the bands.
        labels : dict, optional
            As for `summary`.
        ax : matplotlib.axes.Axes or array of them, optional
            One for each panel.

        Returns
        -------
        matplotlib.figure.Figure
        """
        check_choice(band, "band", ("pointwise", "simultaneous", None))
        if band is None and alpha != DEFAULT_ALPHA:
            raise TypeError("alpha requires band='pointwise' or 'simultaneous'; got band=None.")
        alpha = check_alpha(alpha)
        panels, response = build_term_panels(self._source, terms, band, alpha, labels)
        band_label = band and f"{format_confidence_level(alpha)} {band} band"
        return plotting.plot_additive_terms(panels, self.taus, response, band_label, ax)


class AdditiveResults(SingleResults, Additive[float, pd.Series]):
    """An additive fit at one tau. See `Additive`, `SingleResults` and their base classes."""


class AdditiveQuantiles(TauSequence[AdditiveResults], Additive[pd.Series, pd.DataFrame]):
    """Additive fits at several taus, each with its own smoothness. See `Additive`.

    ``fits[0.5]`` is one of them, an `AdditiveResults`, and iterating yields each in turn.
    """

    _member_class = AdditiveResults

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        return {}

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        return format_across_taus(self.taus, layout, table, format_r1_rows(self._source, layout))
