"""The result of a screen: the test of all the predictors, and the hits among them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from qrci import plotting
from qrci._data.containers import as_column, as_floats
from qrci._summary import Summary, format_number
from qrci._typing import Array, AxesLike, ColumnLike, Figure
from qrci._validation import check_alpha, check_choice, check_count, format_items
from qrci.errors import InputError
from qrci.inference import Method
from qrci.inference.registry import resolve_method
from qrci.qmet._hits import ScreenState, estimate_slopes


@dataclass(frozen=True, eq=False, repr=False)
class MarginalTest:
    """The result of `marginal_test`.

    Attributes
    ----------
    pvalue : float
        Never 0. A resampling method's minimum is ``1 / (n_boot + 1)``.
    statistic : float
        For the adaptive bootstrap, the selected slope divided by its standard error. For the score
        method, the largest standardised score. With several taus or a basis, a sum of squares.
    selected : hashable
        A column's name, or else its index. For the bootstraps, it has the minimum loss. For
        "score", it has the minimum loss of the eligible predictors, whose ``pvalue`` is at most
        ``alpha`` and whose ``p_fwer`` is at most 0.5; the largest score decides if there are none,
        or if their losses tie. It has the largest score for "aov", and the smallest p-value for
        "bonferroni". Of duplicates, it is the first. With several taus, it is the one of
        ``selected_by_tau`` with the largest statistic.
    selected_by_tau : Series
    method : str
        The calibration method that ran.
    reason : str
        Why that method was chosen.
    c : float or None
        The adaptive bootstrap's pretest constant.
    null_distribution : ndarray or None
        The draws with which the absolute value of the statistic was compared.
    table : DataFrame
        The selected predictor, and then the others by the method's selection criterion, descending.
        ``gain`` is the reduction in loss from the model without the predictor, and ``chi2`` its
        rank score statistic (Wald's, for "bonferroni"), each summed over the taus. ``pvalue`` is
        that of its rank score test, for an effect at any of the taus. ``p_fwer`` and ``p_fdr``
        adjust it for the family-wise error rate and the false discovery rate.
    inflation : float
        The chi-square of the table's median ``pvalue``, divided by that of 0.5. If most predictors
        are null it is near 1, or below 1 with several taus, whose joint p-values are conservative.
    set_aside : list
        The predictors that are constant, or are linear combinations of the given covariates.
    nobs, n_missing : int
        The numbers of rows used, and dropped for missing values.
    notes : tuple of str
        Caveats about the result.
    """

    pvalue: float
    statistic: float
    selected: Hashable
    selected_by_tau: pd.Series
    method: str
    reason: str
    c: float | None
    null_distribution: Array | None
    table: pd.DataFrame
    set_aside: list[Hashable]
    nobs: int
    n_missing: int
    inflation: float
    notes: tuple[str, ...]
    _state: ScreenState = field(repr=False)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def hits(
        self,
        alpha: float = 0.05,
        control: Literal["fwer", "fdr"] = "fwer",
        *,
        se: str | Method = "boot",
        **options: Any,
    ) -> pd.DataFrame:
        """Return the rows of the table that are significant, each with its slope and interval.

        Each hit is fitted now, from X, which must not have changed since the test. The interval is
        that of the hit's marginal regression, and is not adjusted for the selection.

        Parameters
        ----------
        alpha : float
            The error rate to control, and one minus the level of the intervals.
        control : {"fwer", "fdr"}
            Control the probability of any false hit, or the expected fraction of false hits.
        se, **options
            As for ``infer``. With hundreds of hits, "nid" is much faster.

        Returns
        -------
        DataFrame
            By ascending p-value, with ``slope``, ``lower`` and ``upper``, which are NaN with a
            basis. With several taus, they are estimated at the ``tau`` of the largest statistic.
        """
        check_choice(control, "control", ("fwer", "fdr"))
        alpha = check_alpha(alpha, interval=False)
        if self._state.has_basis and (se != "boot" or options):
            raise TypeError("se and its options have no effect: with a basis, hits have no slope.")
        method = resolve_method(se, **options)
        maxima = self._state.null_maxima
        if control == "fwer" and maxima is not None and alpha * (len(maxima) + 1) < 1:
            raise InputError(
                f"With n_boot = {len(maxima):,}, no p_fwer can reach alpha = {alpha:g}. Increase "
                "n_boot, or pass n_boot=0 for Holm's bound."
            )
        rows = np.flatnonzero(self.table[f"p_{control}"] <= alpha)
        rows = rows[np.argsort(self.table["pvalue"].to_numpy()[rows], kind="stable")]
        hits = self.table.iloc[rows].copy()
        if len(self.selected_by_tau) > 1:
            hits["tau"] = self._state.taus[rows]
        hits[["slope", "lower", "upper"]] = estimate_slopes(self._state, rows, method, alpha)
        return hits

    def summary(self, top: int = 5) -> Summary:
        """Return the outcome, the method and its reason, and the ``top`` predictors."""
        header = {
            "Quantile": ", ".join(f"{tau:g}" for tau in self.selected_by_tau.index),
            "Observations": f"{self.nobs:,}",
            "Rows dropped": f"{self.n_missing:,}",
            "Predictors": f"{len(self.table):,}",
            "Method": self.method + ("" if self.c is None else f", c = {self.c:g}"),
            "Selected": str(self.selected),
            "Statistic": format_number(self.statistic),
            "p-value": f"{self.pvalue:.3g}",
        }
        if self.null_distribution is not None:
            header["p-value"] += f" ({len(self.null_distribution):,} draws)"
        if cluster_count := self._state.candidates.dependence.n_groups:
            header["Clusters"] = f"{cluster_count:,}"
        alpha = self._state.alpha
        fwer_count, fdr_count = (self.table[["p_fwer", "p_fdr"]] <= alpha).sum()
        header[f"Hits at {alpha:g}"] = f"{fwer_count:,} family-wise, {fdr_count:,} by FDR"
        header["Inflation"] = f"{self.inflation:.3f}"
        top_rows = self.table.head(check_count(top, "top"))
        rows = [[str(name), *map(format_number, values)] for name, *values in top_rows.itertuples()]
        notes = [f"Why {self.method}: {self.reason}", *self.notes]
        if self.set_aside:
            notes.append(f"Excluded as constant: {format_items(self.set_aside)}.")
        return Summary("Marginal effect test", header, ["", *top_rows.columns], rows, notes)

    def plot(self, top: int = 10, *, ax: AxesLike | None = None) -> Figure:
        """Plot the null distribution, if the method draws one, and the ``top`` predictors.

        ``ax`` has one set of axes for each panel.
        """
        shows_gain = self.method in ("adaptive", "cpb", "aov") and "gain" in self.table
        column = "gain" if shows_gain else "chi2"
        label = "Reduction in check loss" if shows_gain else "Chi-square"
        values = self.table[column].head(check_count(top, "top")).rename(label)
        title = f"{self.method.capitalize()} test, p = {self.pvalue:.3g}"
        statistic = abs(self.statistic)
        return plotting.plot_marginal_test(self.null_distribution, statistic, title, values, ax)

    def plot_manhattan(
        self,
        chromosome: ColumnLike | None = None,
        position: ColumnLike | None = None,
        *,
        alpha: float = 0.05,
        ax: AxesLike | None = None,
    ) -> Figure:
        """Plot each predictor's p-value along the columns of X, with the thresholds for hits.

        Parameters
        ----------
        chromosome, position : array_like or Series, optional
            A value for each column of X, or a Series by the predictors' names. Chromosomes are
            concatenated in order of first appearance.
        alpha : float
            The level of the two thresholds: family-wise, and for the false discovery rate.
        ax : matplotlib.axes.Axes, optional
        """
        column_indices = self._state.column_indices
        points = pd.DataFrame({"pvalue": self.table["pvalue"].to_numpy(), "column": column_indices})
        points["is_hit"] = self.table["p_fwer"].to_numpy() <= check_alpha(alpha, interval=False)
        points["chromosome"], points["position"] = "", column_indices
        if chromosome is not None:
            points["chromosome"] = self._align_with_table(chromosome, "chromosome")
        if position is not None:
            points["position"] = as_floats(self._align_with_table(position, "position"), "position")
        thresholds = self._compute_thresholds(alpha)
        return plotting.plot_manhattan(points.sort_values("column"), thresholds, ax)

    def plot_qq(self, *, alpha: float = 0.05, ax: AxesLike | None = None) -> Figure:
        """Plot the p-values against their null expectations, with the thresholds at ``alpha``."""
        thresholds = self._compute_thresholds(check_alpha(alpha, interval=False))
        return plotting.plot_qq(self.table["pvalue"].to_numpy(), self.inflation, thresholds, ax)

    def _align_with_table(self, values: ColumnLike, parameter: str) -> Array:
        """Reorder one value for each column of X to match the rows of the table."""
        names, p = self.table.index, len(self._state.candidates.names)
        if (
            isinstance(values, pd.Series)
            and values.index.is_unique
            and names.isin(values.index).all()
        ):
            column = values.reindex(names).to_numpy()
        elif len(column := as_column(values, parameter)) == p:
            column = np.asarray(column)[self._state.column_indices]
        else:
            raise InputError(
                f"{parameter} requires a value for each of the {p:,} columns of X; got "
                f"{len(column):,}."
            )
        if pd.isna(column).any():
            raise InputError(f"{parameter} is missing for {format_items(names[pd.isna(column)])}.")
        return np.asarray(column)

    def _compute_thresholds(self, alpha: float) -> dict[str, float]:
        """Return the p-value at which a predictor becomes a hit, under each error rate."""
        pvalues, state = self.table["pvalue"], self._state
        fwer = fdr = alpha / len(pvalues)
        if state.null_maxima is not None and not state.candidates.has_sampling_design:
            critical_value = np.quantile(state.null_maxima, 1 - alpha, method="higher")
            fwer = len(self.selected_by_tau) * chdtrc(state.max_width, critical_value)
        fwer = max([fwer, *pvalues[self.table["p_fwer"] <= alpha]])
        fdr *= max((self.table["p_fdr"] <= alpha).sum(), 1)
        return {f"Family-wise {alpha:g}": fwer, f"False discovery rate {alpha:g}": fdr}
