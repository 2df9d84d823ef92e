"""The result of a fit at one tau whose coefficients have a covariance."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd

from qrci._typing import Array, EquationsLike, TermsLike
from qrci._validation import check_alpha, check_choice
from qrci.errors import InferenceError, InputError, emit_warning
from qrci.inference import Fit, Method, restricted
from qrci.inference.diagnostics import diagnose_fit
from qrci.inference.hypothesis_tests import dropped_terms, wald
from qrci.inference.registry import METHODS, resolve_method
from qrci.inference.runner import get_incompatibility_reason
from qrci.results.comparison import Comparison, compare_methods
from qrci.results.estimates import Estimates
from qrci.results.hypotheses import HypothesisTest, read_hypothesis
from qrci.results.intervals import Intervals
from qrci.results.live_source import SELECTION_CAUTION, LiveSource
from qrci.results.source import MethodLike
from qrci.results.summary import CoefficientTable
from qrci.results.tables import TableLayout, TextTable
from qrci.results.unpenalized import Results

# The one combination of the one tau.
_TAU_WEIGHTS = np.ones((1, 1))


class SingleResults(Intervals[float, pd.Series]):
    """Base class of `QuantRegResults` and `AdditiveResults`: tests at one tau."""

    @property
    def tau(self) -> float:
        """The quantile level."""
        return float(self._source.taus[0])

    q = tau

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        facts = {"Quantile": f"{self.tau:g}"}
        if (source := self._source).has_statistic("prsquared"):
            facts["Pseudo R-squared"] = layout.format_number(source.get_statistic("prsquared")[0])
        return facts

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        return layout.format_one_tau(table.values[0], table.alpha)

    def t_test(
        self, hypothesis: EquationsLike, *, se: MethodLike = None, **options: Any
    ) -> Estimates:
        """Test linear hypotheses, each separately.

        Parameters
        ----------
        hypothesis : str, list of str, array_like or tuple
            Constraints such as ``"income = 0.5, a = 2 * b"``; a term's name, for all its columns
            being zero; a matrix L, for ``L @ params = 0``; or a pair ``(L, q)``.
        se, **options
            As for `infer`.

        Returns
        -------
        Estimates
        """
        L, q, labels = read_hypothesis(self._source.spec, hypothesis)
        inference = self.infer(se, **options).raw
        inference.require_estimable(L, _TAU_WEIGHTS)
        return Estimates(inference, L, _TAU_WEIGHTS, labels, q)

    def wald_test(
        self,
        hypothesis: EquationsLike,
        *,
        se: MethodLike = None,
        scalar: Literal[True] = True,
        use_f: Literal[True] = True,
        **options: Any,
    ) -> HypothesisTest:
        """Test linear hypotheses jointly, by an F statistic.

        A bootstrap's covariance is shrunk before it is inverted, by more where draws, clusters or
        rows are few for the restrictions. A sandwich gives the textbook statistic, or Hotelling's
        with clusters, and raises where that would reject far too often.

        Parameters
        ----------
        hypothesis : str, list of str, array_like or tuple
            As for `t_test`.
        se, **options
            As for `infer`.
        scalar, use_f : True
            statsmodels' options. The statistic is always a float, and is referred to F.

        Returns
        -------
        HypothesisTest
        """
        for name, value in {"scalar": scalar, "use_f": use_f}.items():
            if not value:
                raise InputError(
                    f"wald_test always returns a scalar F statistic, so {name} must be True, "
                    f"not {value!r}."
                )
        L, q, _ = read_hypothesis(self._source.spec, hypothesis)
        inference = self.infer(se, **options)
        outcome = wald.run_wald_test(inference.raw, L, _TAU_WEIGHTS, q)
        statistic_name = wald.describe_statistic(inference.raw, len(L), _TAU_WEIGHTS)
        return HypothesisTest(f"Wald test ({inference.name})", *outcome, statistic_name)

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        inference = self.infer()
        table = pd.DataFrame(
            {"b": self.params, "se": self.bse, "t": self.tvalues, "p": self.pvalues}
        )
        table[["ci95l", "ci95u"]], table[["ci90l", "ci90u"]] = map(inference.conf_int, (0.05, 0.1))
        return table[self._source.spec.linear_mask]

    @property
    def __maketables_depvar__(self) -> str:
        return self.endog_names

    @property
    def __maketables_fixef_string__(self) -> str | None:
        factors = self._source.spec.absorbed
        return "+".join(factor.name for factor in factors if not factor.is_random) or None

    __maketables_default_stat_keys__ = ["tau", "se_type", "N", "pseudo_r2"]  # noqa: RUF012
    __maketables_stat_labels__ = {"tau": "Quantile", "se_type": "Method"}  # noqa: RUF012

    def __maketables_stat__(self, key: str) -> Any:
        if key == "tau":
            return f"{self.tau:g}"
        names = {"se_type": "cov_type", "N": "nobs", "pseudo_r2": "prsquared", "ll": "llf"}
        return getattr(self, names.get(key, key), None)


class QuantRegResults(SingleResults, Results[float, pd.Series]):
    """The fit at one tau. See `SingleResults`, `Results` and their bases for the other members."""

    def rank_test(
        self,
        terms: TermsLike | QuantRegResults,
        *,
        se: MethodLike = None,
        densities: Literal["full", "restricted"] = "full",
    ) -> HypothesisTest:
        """Test that terms are zero by their rank scores, which is reliable in small samples.

        Parameters
        ----------
        terms : str, list of str or QuantRegResults
            The terms to drop, or the fit of a model nested in this one.
        se : {"rnid", "riid", "boot"}, optional
            "rnid" allows heteroscedasticity. "riid" does not, like quantreg's ``anova`` by default.
            "boot" also allows the model to be wrong. The default is "rnid", unless the scores vary
            more than that assumes or effects are absorbed; then it is "boot".
        densities : {"full", "restricted"}
            The fit from which rnid takes its densities. quantreg takes the restricted one, which
            cannot detect heteroscedasticity in the tested terms.

        Returns
        -------
        HypothesisTest
        """
        check_choice(densities, "value of densities", ("full", "restricted"))
        fit, X, L = self._read_smaller_model(terms, "rank_test")
        return HypothesisTest(*dropped_terms.compare_rank_scores(fit, X, L, se, densities))

    def lr_test(
        self, terms: TermsLike | QuantRegResults, *, se: str | Method = "boot"
    ) -> HypothesisTest:
        """Test that terms are zero by the increase in the loss when they are dropped.

        Parameters
        ----------
        terms : str, list of str or QuantRegResults
            As for `rank_test`.
        se : {"boot", "nid", "ker", "iid"}
            What scales the statistic. "iid" gives Koenker and Machado's test. The others allow
            heteroscedasticity, by matching two moments of the null distribution, and "boot" also
            allows the model to be wrong. It gives an F statistic, and the others a chi-square.

        Returns
        -------
        HypothesisTest
        """
        return HypothesisTest(
            *dropped_terms.compare_losses(*self._read_smaller_model(terms, "lr_test"), se)
        )

    def _read_smaller_model(self, terms: Any, caller: str) -> tuple[Fit, Array, Array]:
        """Return the fit, the smaller model's design, and the restrictions, if testable."""
        fit, data = restricted.get_unconstrained_fit(self.raw), self._source.estimation.data
        if self._source.constraint_labels or not fit.is_linear_program:
            raise InferenceError(
                f"{caller} refits the plain linear model, so it cannot honour constraints= or "
                "another estimator. Use wald_test."
            )
        if data.rows.clusters or data.rows.times is not None or data.rows.survey:
            argument = "groups" if data.rows.clusters else fit.dependence.argument_name
            raise InferenceError(
                f"{caller} assumes independent rows, and this model has {argument}. Use wald_test."
            )
        if isinstance(terms, QuantRegResults):
            if terms.tau != self.tau:
                raise InputError(
                    "The models are not nested: their taus differ. Use test_equal_slopes."
                )
            X, L = (
                terms.raw.problem.X,
                dropped_terms.find_restrictions(fit.problem, terms.raw.problem),
            )
        else:
            columns, p = data.design_spec.find_columns(terms), len(data.names)
            X, L = data.X[:, np.delete(np.arange(p), columns)], np.eye(p)[columns]
        diagnostics = diagnose_fit(fit)
        diagnostics.require_estimable(L, _TAU_WEIGHTS)
        is_selected = data.selected_columns is not None
        for caution in diagnostics.cautions + (SELECTION_CAUTION,) * is_selected:
            emit_warning(caution)
        return fit, X, L

    def compare(
        self, methods: Iterable[str | Method] | None = None, alpha: float = 0.05
    ) -> Comparison:
        """Put the intervals of several methods side by side.

        Parameters
        ----------
        methods : list of str or Method, optional
            By default, every method that suits the model.
        alpha : float

        Returns
        -------
        Comparison
            A table with a ``plot`` method. A method that fails has NaN, and its reason in ``note``.
        """
        fit, source = self.raw, self._source
        assert isinstance(source, LiveSource)
        if methods is None:
            methods = [
                name
                for name in METHODS
                if not get_incompatibility_reason(resolve_method(name), fit)
            ]
            methods = [name for name in methods if name != "cluster" or fit.n_groups]
        return compare_methods(self.params, source.compute_inference, methods, check_alpha(alpha))
