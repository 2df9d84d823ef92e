"""`AdditiveQuantReg`: smooth terms that select their own smoothness, and random intercepts."""

import sys
from collections.abc import Sequence
from typing import Any, overload

from qrci._data.auxiliary_columns import AuxiliaryColumns
from qrci._data.model_data import ModelData
from qrci._data.survey_design import SurveyDesign
from qrci._estimators.additive.estimator import AdditiveEstimator
from qrci._formula.additive_arrays import TermsArgument, read_additive_arrays
from qrci._formula.scope import get_frame_scope
from qrci._typing import (
    Array,
    CollinearPolicy,
    ColumnLike,
    FactorsLike,
    MatrixLike,
    MissingPolicy,
    TausLike,
)
from qrci._validation import check_keywords
from qrci.errors import InputError
from qrci.models.base import Model, read_ordered_rows, requires_order, resolve_tau
from qrci.results import AdditiveQuantiles, AdditiveResults, GroupedResults
from qrci.results.source import MethodLike


class AdditiveQuantReg(Model):
    """Quantile regression with smooth terms and random intercepts, beside linear terms.

    In ``from_formula``, ``s(x, k=20, by=None, shape=None, cyclic=None, penalty="quadratic",
    smoothing=None)`` is a smooth, ``s(x, z)`` a surface, and ``(1 | subject)`` a random intercept.
    The data select each term's smoothness, unless it has ``smoothing``. No effects can be absorbed.

    Parameters
    ----------
    endog : array_like of shape (n,)
        The response.
    exog : array_like or DataFrame of shape (n, p)
        The predictors. Those in no smooth and not in ``random`` are linear terms. An intercept is
        added unless one of them is constant. Unnamed columns are called x1, x2 and so on.
    smooths : str, int or list of them
        Each is a column's name or index, or a term such as ``"s(age, shape='increasing')"``.
    random : str, int or list of them
        The names or indices of the columns whose levels have random intercepts.
    weights, freq_weights, groups, time, by, survey, subpopulation, missing, collinear
        As for `Model`.

    Examples
    --------
    >>> from qrci import AdditiveQuantReg, datasets
    >>> model = AdditiveQuantReg.from_formula("foodexp ~ s(income)", datasets.load_engel())
    >>> list(model.fit(tau=0.9).edf.index)
    ['s(income)']
    """

    estimator_class = AdditiveEstimator

    @check_keywords
    def __init__(
        self,
        endog: ColumnLike,
        exog: MatrixLike,
        *,
        smooths: TermsArgument = (),
        random: TermsArgument = (),
        weights: ColumnLike | None = None,
        freq_weights: ColumnLike | None = None,
        groups: FactorsLike | None = None,
        time: ColumnLike | None = None,
        by: FactorsLike | None = None,
        survey: SurveyDesign | None = None,
        subpopulation: ColumnLike | None = None,
        missing: MissingPolicy = "drop",
        collinear: CollinearPolicy = "raise",
    ) -> None:
        data: Any = exog
        if not isinstance(endog, str) and not isinstance(exog, ModelData):
            scope = get_frame_scope(sys._getframe(2))  # Frame 1 is the wrapper from check_keywords.
            columns = AuxiliaryColumns(
                weights,
                freq_weights,
                groups,
                None,
                time,
                by,
                survey=survey,
                subpopulation=subpopulation,
            )
            data = read_additive_arrays(
                endog, exog, smooths, random, scope, columns, missing, collinear
            )
        super().__init__(endog, data)
        if not self.model_data.is_additive:
            raise InputError(
                "AdditiveQuantReg requires a smooth or a random intercept: s(x) or (1 | g) in a "
                "formula, and otherwise smooths= or random=. For a linear model, use QuantReg."
            )

    @overload  # type: ignore[override]
    def fit(
        self,
        tau: float | None = None,
        *,
        q: float | None = None,
        se: MethodLike = None,
        block_length: int | None = None,
    ) -> AdditiveResults: ...

    @overload
    def fit(
        self,
        tau: Sequence[float] | Array | None = None,
        *,
        q: Sequence[float] | Array | None = None,
        se: MethodLike = None,
        noncrossing: bool | MatrixLike = False,
        block_length: int | None = None,
    ) -> AdditiveQuantiles: ...

    @check_keywords
    def fit(
        self,
        tau: TausLike | None = None,
        *,
        q: TausLike | None = None,
        se: MethodLike = None,
        noncrossing: bool | MatrixLike = False,
        block_length: int | None = None,
    ) -> AdditiveResults | AdditiveQuantiles | GroupedResults:
        """Select the smoothness, and fit one quantile or several.

        Parameters
        ----------
        tau, q, block_length
            As for `QuantReg.fit`.
        se : "posterior", optional
            The model's own covariance, which is its only method.
        noncrossing : bool, DataFrame or array_like, default False
            Minimise the sum of the taus' objectives, with their fits in order at every row of the
            data, or with their population curves in order at the rows given here. The smoothness
            and the covariance are those of the separate fits.

        Returns
        -------
        AdditiveResults, AdditiveQuantiles or GroupedResults
            For one tau, for a sequence, and for a model with ``by``.

        Raises
        ------
        qrci.errors.SolverError
            If no solution can be certified as optimal.
        """
        tau = resolve_tau(tau, q)
        rows = requires_order(noncrossing) and read_ordered_rows(self.model_data, noncrossing, tau)
        estimator = AdditiveEstimator(rows)
        results: AdditiveResults = self.apply_estimator(estimator, tau, se, block_length)
        return results
