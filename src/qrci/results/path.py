"""The result of unpenalised fits at several taus."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from qrci._typing import Array, TermsLike
from qrci.errors import InferenceError, InputError, emit_warning
from qrci.inference.hypothesis_tests.wald import describe_statistic, run_wald_tests_by_term
from qrci.results.base import TauSequence
from qrci.results.estimates import Estimates, InferenceResults
from qrci.results.hypotheses import HypothesisTest
from qrci.results.labels import find_tau
from qrci.results.single import QuantRegResults
from qrci.results.source import MethodLike, ResultSource
from qrci.results.summary import CoefficientTable
from qrci.results.tables import TableLayout, TextTable, create_tau_table
from qrci.results.unpenalized import Results


def format_across_taus(
    taus: Array, layout: TableLayout, table: CoefficientTable, last_rows: Sequence[list[str]] = ()
) -> TextTable:
    """Return a summary's table, with a column for each tau."""
    rows = []
    for j, label in layout.labels.items():
        rows += layout.format_across_taus(label, table.values[:, j])
    return create_tau_table(taus, [*rows, *last_rows], table.values)


def format_r1_rows(source: ResultSource, layout: TableLayout) -> list[list[str]]:
    """Return the row of the pseudo R-squared at each tau, if the estimator has one."""
    if not source.has_statistic("prsquared"):
        return []
    return [["Pseudo R-squared", *map(layout.format_number, source.get_statistic("prsquared"))]]


class QuantRegPath(TauSequence[QuantRegResults], Results[pd.Series, pd.DataFrame]):
    """The fits at several taus. ``path[0.5]`` is one of them, and iterating yields each in turn.

    ``path[[0.1, 0.9]]`` is a shorter path. See `Results` and its base classes for other members.
    """

    _member_class = QuantRegResults

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        return {}

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        return format_across_taus(self.taus, layout, table, self._list_statistic_rows(layout))

    def _list_statistic_rows(self, layout: TableLayout) -> list[list[str]]:
        """Return the rows that follow the coefficients in a summary."""
        return format_r1_rows(self._source, layout)

    def contrast(
        self,
        tau: float,
        minus: float,
        terms: TermsLike | None = None,
        *,
        se: MethodLike = None,
        **options: Any,
    ) -> Estimates:
        """Estimate and test the difference between the coefficients at two taus.

        Parameters
        ----------
        tau, minus : float
            Two of the fitted levels: the result is ``params[tau] - params[minus]``.
        terms : str or list of str, optional
            By default, all.
        se, **options
            As for `infer`.

        Returns
        -------
        Estimates

        Raises
        ------
        qrci.errors.InferenceError
            If there are too few rows, in all or in each absorbed level, to distinguish the taus.
        """
        source = self._source
        first, second = np.eye(len(self))[[find_tau(self.taus, tau), find_tau(self.taus, minus)]]
        if not (first - second).any():
            raise InputError(f"A contrast needs two different taus; got {tau:g} twice.")
        for saturated in source.saturated_taus:
            if (first + second)[saturated.indices].sum() == 2:
                raise InferenceError(f"{saturated.message} Compare with a tau nearer 0.5.")
        labels = source.labels
        columns = list(range(len(labels))) if terms is None else source.spec.find_columns(terms)
        inference = self.infer(se, **options).raw
        L = np.eye(len(labels))[columns]
        return Estimates(inference, L, first - second, labels[columns], np.zeros(len(L)))

    def test_equal_slopes(
        self, terms: TermsLike | None = None, *, se: MethodLike = None, **options: Any
    ) -> HypothesisTest:
        """Test that the slopes are the same at every tau, jointly and term by term.

        Of extreme taus that the data cannot distinguish, only the one nearest 0.5 is tested.

        Parameters
        ----------
        terms : str or list of str, optional
            By default, all but the intercept.
        se, **options
            As for `infer`. The method must give a covariance between taus.

        Returns
        -------
        HypothesisTest
            The joint test, with each term's own in ``by_term``. From a bootstrap, the statistic is
            the strongest term's, and the p-value allows for the number of terms.
        """
        source = self._source
        if len(self) < 2:
            raise InputError("Equal slopes need at least two taus.")
        columns = self._find_slopes() if terms is None else source.spec.find_columns(terms)
        if len(unit_vectors := self._select_distinct_taus()) < 2:
            raise InferenceError(f"{source.saturated_taus[0].message} Add a tau nearer 0.5.")
        inference = self.infer(se, **options)
        # A bootstrap is noisy between close taus, so it compares each tau with their average.
        if inference.raw.draw_count:
            tau_weights = unit_vectors - unit_vectors.mean(axis=0)
        else:
            tau_weights = np.diff(unit_vectors, axis=0)
        implicit_count = (
            int(source.get_statistic("implicit_factor_count")[0]) if terms is None else 0
        )
        omitted = "".join(f", without {f.name}" for f in source.spec.absorbed[:implicit_count])
        return self._test_across_taus(f"Equal slopes{omitted}", inference, columns, tau_weights)

    def test_no_effect(
        self, terms: TermsLike, *, se: MethodLike = None, **options: Any
    ) -> HypothesisTest:
        """Test that terms are zero at every tau, against an effect at any of them.

        Parameters
        ----------
        terms : str or list of str
        se, **options
            As for `infer`. The method must give a covariance between taus.

        Returns
        -------
        HypothesisTest
            As for `test_equal_slopes`.
        """
        columns = self._source.spec.find_columns(terms)
        inference = self.infer(se, **options)
        return self._test_across_taus("No effect", inference, columns, self._select_distinct_taus())

    def _select_distinct_taus(self) -> Array:
        """Return a unit vector for each tau, except those that repeat a less extreme one's fit."""
        repeats = [k for saturated in self._source.saturated_taus for k in saturated.indices[1:]]
        return np.delete(np.eye(len(self)), repeats, axis=0)

    def _test_across_taus(
        self, title: str, inference: InferenceResults[Any], columns: list[int], tau_weights: Array
    ) -> HypothesisTest:
        """Test that each combination of the taus is zero in the given columns."""
        source = self._source
        identity = np.eye(len(source.labels))
        contrasts = {}
        for term, span in source.spec.terms.items():
            if term_columns := [j for j in columns if j in span]:
                contrasts[term] = identity[term_columns]
        joint, tests, strongest = run_wald_tests_by_term(
            inference.raw, list(contrasts.values()), tau_weights
        )
        table = pd.DataFrame(
            [(test.statistic, test.pvalue, *test.df) for test in tests],
            index=list(contrasts),
            columns=["statistic", "pvalue", "df_num", "df_denom"],
        )
        notes = tuple(f"{x.message} Only that tau is tested." for x in source.saturated_taus)
        for note in notes:
            emit_warning(note)
        strongest_term = None if strongest is None else table.index[strongest]
        row_count = len(columns if strongest_term is None else contrasts[strongest_term])
        statistic_name = describe_statistic(inference.raw, row_count, tau_weights)
        name = f"{title} ({inference.name})"
        return HypothesisTest(name, *joint, statistic_name, table, strongest_term, notes)

    def _find_slopes(self) -> list[int]:
        """Return the columns that are not part of the intercept."""
        constant_coef = self._source.get_statistic("constant_coef")[0]
        if not (slopes := np.flatnonzero(constant_coef == 0).tolist()):
            raise InputError(
                "Every column is part of the intercept, so there are no slopes: name the terms."
            )
        return list(slopes)
