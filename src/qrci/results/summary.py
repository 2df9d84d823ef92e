"""How every result reports itself: tables, plots and saved files."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrci._io.writer import write_fit
from qrci._summary import Summary, TableCells, format_confidence_level
from qrci._typing import Array, AxesLike, Figure, FilePath, LabelsLike, TermsLike
from qrci._validation import check_alpha, format_items
from qrci.errors import NothingEstimableError, emit_warning
from qrci.results.estimates import fill_table
from qrci.results.labels import TABLE_COLUMNS, stack_labels
from qrci.results.prediction import Predictions
from qrci.results.source import MethodLike
from qrci.results.tables import TableLayout, TextTable

DEFAULT_ALPHA = 0.05


class CoefficientTable(NamedTuple):
    """The ``values`` of ``summary_frame`` on a last axis, with a summary's facts and notes."""

    values: Array
    alpha: float
    facts: dict[str, str]
    notes: list[str]


class PlotOptions(NamedTuple):
    """The arguments of `BaseResults.plot`."""

    terms: TermsLike | None
    labels: LabelsLike | None
    ax: AxesLike | None
    se: MethodLike
    alpha: float
    simultaneous: bool
    ols: bool | None
    method_options: dict[str, Any]

    def reject_interval_options(self, content: str) -> None:
        """Raise for any option of the confidence bands, in a plot that has none."""
        is_given = {"se": self.se, "alpha": self.alpha != DEFAULT_ALPHA, "ols": self.ols}
        is_given["simultaneous"] = self.simultaneous
        if names := [*filter(is_given.get, is_given), *self.method_options]:
            raise TypeError(f"plot draws {content}, and has no use for {format_items(names)}.")


class BaseResults[Scalar, Vector](Predictions[Scalar, Vector], ABC):
    """The base class of every result: `Coefficients`, `Predictions`, and these methods."""

    @property
    def _default_columns(self) -> Array | None:
        """A mask of the columns that a summary shows unless terms are named; None for all."""
        return None

    @property
    def _has_default_inference(self) -> bool:
        """Whether a summary shows standard errors without being asked for them."""
        return self.cov_type is not None

    def _create_blank_table(self, alpha: float) -> CoefficientTable:
        values = np.full((*self._coef.shape, len(TABLE_COLUMNS)), np.nan)
        values[..., 0] = self._coef
        return CoefficientTable(values, alpha, {}, [])

    def _compute_table(
        self, se: MethodLike, alpha: float | None, options: dict[str, Any]
    ) -> CoefficientTable:
        values, alpha, *_ = self._create_blank_table(
            check_alpha(DEFAULT_ALPHA if alpha is None else alpha)
        )
        inferences = self._source.list_inferences(se, options)
        fill_table(values, inferences, alpha)
        first = inferences[0]
        facts = self._source.describe_data(first)
        facts = (
            facts
            | {"Method": first.name, "Level": format_confidence_level(alpha)}
            | first.raw.details
        )
        return CoefficientTable(
            values, alpha, facts, [x for part in inferences for x in part.notes]
        )

    def _compute_frame(
        self, se: MethodLike, alpha: float | None, options: dict[str, Any]
    ) -> pd.DataFrame:
        values = self._compute_table(se, alpha, options).values.reshape(-1, len(TABLE_COLUMNS))
        index = stack_labels(self._source.labels, self._source.tau_labels)
        return pd.DataFrame(values, index, TABLE_COLUMNS)

    def summary_frame(
        self, alpha: float | None = None, *, se: MethodLike = None, **options: Any
    ) -> pd.DataFrame:
        """Return every coefficient with its standard error, p-value and interval.

        A lasso's unpenalised terms have debiased estimates, and its other terms only ``coef``.

        Parameters
        ----------
        alpha : float, optional
            One minus the confidence level. By default 0.05 or, for loaded groups, that of the saved
            table.
        se, **options
            As for `Results.infer`. For groups, "nid" is computed for all of them at once, and any
            other method group by group.

        Returns
        -------
        DataFrame
            By any key, by tau if there are several, and by term. Its columns are ``coef``, ``se``,
            ``t``, ``pvalue``, ``lower`` and ``upper`` and, for groups, ``note``.
        """
        return self._compute_frame(se, alpha, options)

    def conf_int(
        self, alpha: float | None = None, *, se: MethodLike = None, **options: Any
    ) -> pd.DataFrame:
        """Return the intervals of `summary_frame`, in the columns 0 and 1."""
        return self._compute_frame(se, alpha, options)[["lower", "upper"]].set_axis([0, 1], axis=1)

    def summary(
        self,
        se: MethodLike = None,
        alpha: float = DEFAULT_ALPHA,
        *,
        terms: TermsLike | None = None,
        drop: TermsLike | None = None,
        labels: LabelsLike | None = None,
        stars: bool = False,
        digits: int | None = None,
        **options: Any,
    ) -> Summary:
        """Return a table of the coefficients, with the method and any cautions.

        Where nothing is estimable, it warns, and shows the coefficients with the reason. A lasso
        shows its selected and unpenalised terms. Groups show the distribution of each coefficient
        and, if ``se`` or ``alpha`` is given, in how many groups it is significant.

        Parameters
        ----------
        se : str or Method, optional
            As for `Results.infer`.
        alpha : float
            One minus the confidence level.
        terms, drop : str or list of str, optional
            The terms to show, in that order, and those to omit. By default all are shown, with a
            formula's dummies last.
        labels : dict, optional
            Display labels for the response, a column or a variable. A variable's label also serves
            its dummies and interactions.
        stars : bool
            Mark p-values below 0.1, 0.05 and 0.01.
        digits : int, optional
            The number of decimal places. By default, numbers have at least four significant digits.
        **options
            The method's options.

        Returns
        -------
        Summary
        """
        source, alpha = self._source, check_alpha(alpha)
        layout = TableLayout(source.spec, terms, labels, self._default_columns, drop, stars, digits)
        table = self._create_blank_table(alpha)
        is_requested = se is not None or options or stars or alpha != DEFAULT_ALPHA
        try:
            if is_requested or self._has_default_inference:
                table = self._compute_table(se, alpha, options)
        except NothingEstimableError as error:
            emit_warning(str(error))
            table.notes.append(str(error))
        header, rows, layout_notes = self._format_table(layout, table)
        facts = self._describe_fit(layout) | (table.facts or source.describe_data(None))
        notes = [*layout.notes, *layout_notes, *table.notes, *source.list_notes()]
        title = source.title + "s" * (not source.is_single or source.spec.keys is not None)
        title += " by group" * (source.spec.keys is not None)
        facts, notes = layout.relabel_facts(facts), list(dict.fromkeys(notes))
        return Summary(title, facts, header, rows, notes, self._format_term_tables(layout))

    def _format_term_tables(self, layout: TableLayout) -> list[TableCells]:
        """Return any tables that follow that of the coefficients."""
        return []

    @abstractmethod
    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        """Return a summary's first facts."""

    @abstractmethod
    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        """Return a summary's table as text."""

    def plot(
        self,
        terms: TermsLike | None = None,
        *,
        se: MethodLike = None,
        alpha: float = DEFAULT_ALPHA,
        simultaneous: bool = False,
        ols: bool | None = None,
        labels: LabelsLike | None = None,
        ax: AxesLike | None = None,
        **options: Any,
    ) -> Figure:
        """Plot each coefficient across tau, with its confidence band.

        Extreme taus that the data cannot distinguish are hatched. Groups show the median and the
        quartiles over the groups. A lasso shows its path over alpha, and the criterion that chose
        alpha. Those two take only ``terms``, ``labels`` and ``ax``.

        Parameters
        ----------
        terms : str or list of str, optional
            By default, all.
        se, **options
            As for `Results.infer`.
        alpha, simultaneous
            As for `Results.conf_int`.
        ols : bool, optional
            Whether to draw the (weighted) least-squares estimate and its robust band. By default
            it is drawn, except for a loaded result or a nonlinear model.
        labels : dict, optional
            As for `summary`.
        ax : matplotlib.axes.Axes or array of them, optional
            One for each panel.

        Returns
        -------
        matplotlib.figure.Figure
        """
        alpha = check_alpha(alpha)
        return self._draw_figure(
            PlotOptions(terms, labels, ax, se, alpha, simultaneous, ols, options)
        )

    @abstractmethod
    def _draw_figure(self, options: PlotOptions) -> Figure:
        """Return the figure of `plot`."""

    def save(self, path: FilePath) -> None:
        """Write the result to a JSON file, which `qrci.load` reads. It contains no rows of data.

        It contains the coefficients, what encodes new rows, and whichever covariance and prediction
        intervals were last computed. If the write fails, an existing file stays intact.

        Parameters
        ----------
        path : str or Path

        Raises
        ------
        qrci.errors.InputError
            If the formula contains code that a saved one may not.
        """
        write_fit(path, self._source.export_fit())
