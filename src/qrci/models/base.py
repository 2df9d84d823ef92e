"""`Model`: reading a model's arguments, and passing its data to an estimator."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from qrci import _parallel
from qrci._data.auxiliary_columns import AuxiliaryColumns, ColumnReader
from qrci._data.containers import require_table
from qrci._data.model_data import ModelData, read_arrays
from qrci._data.survey_design import SurveyDesign
from qrci._estimators.base import Estimator
from qrci._estimators.grouped import GroupedEstimator
from qrci._formula.builder import expand_implicit_factors, read_formula
from qrci._formula.scope import get_frame_scope
from qrci._typing import (
    Array,
    CollinearPolicy,
    ColumnLike,
    FactorsLike,
    MatrixLike,
    MissingPolicy,
    TableLike,
    TausLike,
)
from qrci._validation import check_keywords, check_taus, format_items, suggest_choices
from qrci.errors import InputError, emit_warning
from qrci.inference import Method
from qrci.inference.posterior import require_posterior
from qrci.inference.registry import resolve_method
from qrci.results.grouped import create_results
from qrci.results.live_source import LiveSource
from qrci.results.source import MethodLike


def resolve_tau(tau: Any, q: Any) -> Any:
    """Return the quantile level or levels, from either of their two names."""
    if tau is not None and q is not None:
        raise TypeError("Pass tau or q, not both: q is an alias of tau.")
    tau = next(value for value in (tau, q, 0.5) if value is not None)
    return tau.item() if isinstance(tau, np.ndarray) and not tau.ndim else tau


def _is_flag(value: object) -> bool:
    return isinstance(value, bool | np.bool_)


def requires_order(noncrossing: object) -> bool:
    """Return whether the argument ``noncrossing`` asks for ordered quantiles."""
    return bool(noncrossing) if _is_flag(noncrossing) else noncrossing is not None


def read_ordered_rows(data: ModelData, noncrossing: Any, tau: TausLike) -> bool | Array:
    """Return the design rows at which the taus must be ordered, or True for the fitted ones."""
    if np.isscalar(noncrossing) and not _is_flag(noncrossing):
        raise InputError(f"noncrossing must be True, False or rows of data, not {noncrossing!r}.")
    if len(check_taus(tau)) < 2:
        raise InputError(f"noncrossing needs at least two taus; got tau={tau!r}.")
    if _is_flag(noncrossing):
        return True
    if data.absorbed and not data.is_additive:
        raise InputError(
            "With absorbed effects, noncrossing must be True, which orders the taus at the "
            "fitted rows. For other rows, write the factor as a term, C(g)."
        )
    rows = data.remove_keys().design_spec.read_rows(noncrossing)
    if not len(X := rows.mask_invalid(rows.X)) or not np.isfinite(X).all():
        raise InputError("The rows given as noncrossing must be at least one, and all complete.")
    return X


class Model:
    """Base class of models, which keeps its own validated copy of the data.

    A subclass sets ``estimator_class``, and lists in ``auxiliary_names`` the further columns that
    its constructors require.

    Parameters
    ----------
    endog : array_like of shape (n,)
        The response.
    exog : array_like, DataFrame or scipy sparse matrix of shape (n, p)
        The design. No intercept is added.
    weights : array_like, optional
        Sampling or precision weights. Their scale does not affect estimates or intervals.
    freq_weights : array_like, optional
        Integers: the number of observations that each row represents.
    groups : array_like, optional
        Each row's cluster. Inference then allows for correlation within clusters. Two columns, as
        a list or a frame, give two-way clusters.
    absorb : array_like or DataFrame, optional
        One factor, or several as columns. Each level gets a fixed effect, which is fitted but has
        no standard error. The effects contain the intercept, so a column of ones is dropped.
    time : array_like, optional
        Each row's time: numbers, dates, periods or an ordered category. Inference then allows for
        dependence between rows that are close in time, within each of any ``groups``.
    by : array_like or DataFrame, optional
        One key, or several as columns. `fit` then fits each group of rows separately.
    survey : SurveyDesign, optional
        A survey's weights, with its strata and PSUs or its replicate weights. It replaces
        ``weights``, ``freq_weights``, ``groups`` and ``time``.
    subpopulation : array_like of bool, optional
        The rows to fit. With ``survey``, the others remain in its design.
    missing : {"drop", "raise"}
        What to do about rows with a missing value. Rows of zero weight are dropped first.
    collinear : {"raise", "drop", "keep"}
        What to do about a column that is a linear combination of earlier ones and of the absorbed
        effects. Those dropped are named in ``dropped`` and in the summary. "keep" is for
        ``fit_regularized``, and is implied when there are more columns than rows.
    **auxiliary
        The numeric columns or matrices that the class lists in ``auxiliary_names``.

    Attributes
    ----------
    endog, exog : ndarray
        The response and the design, on the rows that are used. They are read-only. A wide sparse
        design stays sparse.
    endog_names : str
    exog_names, dropped : list
        The columns that are fitted, and those that ``collinear="drop"`` removed.
    formula : str or None
    weights, freq_weights : ndarray or None
    model_data : ModelData

    Raises
    ------
    qrci.errors.InputError
        For collinear columns, infinities, negative weights or unaligned inputs.
    """

    estimator_class: ClassVar[type[Estimator]]
    auxiliary_names: ClassVar[tuple[str, ...]] = ()
    # Auxiliary columns that may be omitted, each with the function that converts it to floats.
    _optional_columns: ClassVar[Mapping[str, ColumnReader]] = frozendict()
    # Arguments of a subclass's constructor that are not columns. It stores them as attributes.
    _setting_names: ClassVar[tuple[str, ...]] = ()

    @check_keywords
    def __init__(
        self,
        endog: ColumnLike,
        exog: MatrixLike,
        *,
        weights: ColumnLike | None = None,
        freq_weights: ColumnLike | None = None,
        groups: FactorsLike | None = None,
        absorb: FactorsLike | None = None,
        time: ColumnLike | None = None,
        by: FactorsLike | None = None,
        survey: SurveyDesign | None = None,
        subpopulation: ColumnLike | None = None,
        missing: MissingPolicy = "drop",
        collinear: CollinearPolicy = "raise",
        **auxiliary: ColumnLike | MatrixLike,
    ) -> None:
        if isinstance(endog, str):
            name = type(self).__name__
            raise InputError(f"To use a formula, call {name}.from_formula(formula, data).")
        if isinstance(exog, ModelData):
            data = exog
        else:
            self._check_arguments(auxiliary)
            columns = AuxiliaryColumns(
                weights,
                freq_weights,
                groups,
                absorb,
                time,
                by,
                None,
                auxiliary,
                self._optional_columns,
                survey=survey,
                subpopulation=subpopulation,
            )
            n, p = (*getattr(exog, "shape", ()), 1, 1)[:2]
            with _parallel.limit_blas_threads(n, p):
                data = read_arrays(endog, exog, columns, missing, collinear)
        if data.absorbed and not self.estimator_class.supports_absorb:
            if explicit := [factor.name for factor in data.absorbed[data.implicit_factor_count :]]:
                raise InputError(
                    f"{type(self).__name__} cannot absorb {format_items(explicit)}. Write the "
                    "factor as a term, such as C(g)."
                )
            data = expand_implicit_factors(data)
        self.model_data: ModelData = data
        self.endog, self.endog_names = data.y, data.encoder.response
        self.exog, self.exog_names, self.dropped = data.X, data.names, data.dropped
        self.weights, self.freq_weights = data.problem.weights, data.problem.counts
        self.formula: str | None = getattr(data.encoder, "text", None)

    def __repr__(self) -> str:
        n, p = self.exog.shape
        return f"<{type(self).__name__} of {self.formula or self.endog_names}: {n:,} by {p:,}>"

    @classmethod
    def _check_arguments(cls, auxiliary: dict[str, Any]) -> None:
        names = [*cls.auxiliary_names, *cls._optional_columns, *cls._setting_names]
        for name in auxiliary.keys() - names:
            known = ["weights", "freq_weights", "groups", "absorb", "time", "by", "missing"]
            advice = suggest_choices(name, [*known, "collinear", "survey", "subpopulation", *names])
            raise TypeError(f"{cls.__name__} got an unexpected keyword argument {name!r}.{advice}")
        if absent := [name for name in cls.auxiliary_names if auxiliary.get(name) is None]:
            raise TypeError(f"{cls.__name__} requires the keyword argument {format_items(absent)}.")

    @classmethod
    @check_keywords
    def from_formula(
        cls,
        formula: str,
        data: TableLike,
        *,
        weights: ColumnLike | None = None,
        freq_weights: ColumnLike | None = None,
        groups: FactorsLike | None = None,
        absorb: FactorsLike | None = None,
        time: ColumnLike | None = None,
        by: FactorsLike | None = None,
        survey: SurveyDesign | None = None,
        subpopulation: ColumnLike | None = None,
        missing: MissingPolicy = "drop",
        collinear: CollinearPolicy = "raise",
        **auxiliary: ColumnLike | MatrixLike,
    ) -> Self:
        """Create a model from a patsy formula.

        Parameters
        ----------
        formula : str
            Such as ``"y ~ x + C(region) + log(z)"``, or ``"y ~ x | person + year"`` to absorb fixed
            effects. It may use the caller's functions and variables. It is run as Python code, so
            never take one from an untrusted source.
        data : data frame or dict
            From pandas, polars, pyarrow or xarray, or a record array.
        weights, freq_weights, groups, absorb, time, by, **auxiliary : str or array_like, optional
            As for `Model`, or the name of a column. Where that takes several, a list of names.
        survey : SurveyDesign, optional
            As for `Model`. It may name columns of ``data``.
        subpopulation : str or array_like, optional
            As for `Model`, or the name of a column.
        missing, collinear : str
            As for `Model`.

        Returns
        -------
        Model
        """
        cls._check_arguments(auxiliary)
        settings: dict[str, Any] = {
            x: auxiliary.pop(x) for x in cls._setting_names if x in auxiliary
        }
        scope = get_frame_scope(sys._getframe(2))  # Frame 1 is the wrapper from check_keywords.
        table = require_table(data)
        columns = AuxiliaryColumns(
            weights,
            freq_weights,
            groups,
            absorb,
            time,
            by,
            table,
            auxiliary,
            cls._optional_columns,
            survey=survey,
            subpopulation=subpopulation,
        )
        additive = cls.estimator_class.is_additive
        model_data = read_formula(formula, scope, columns, missing, collinear, additive=additive)
        return cls(model_data.y, model_data, **settings)

    def with_data(self, data: ModelData) -> Self:
        """Return a model of the same class on other data, such as one group's rows."""
        return type(self)(data.y, data, **{x: getattr(self, x) for x in self._setting_names})

    @check_keywords
    def fit(
        self,
        tau: TausLike | None = None,
        *,
        q: TausLike | None = None,
        se: MethodLike = None,
        block_length: int | None = None,
        **options: Any,
    ) -> Any:
        """Fit one quantile or several.

        Parameters
        ----------
        tau, q, se, block_length
            As for `QuantReg.fit`.
        **options
            The arguments of ``estimator_class``.

        Returns
        -------
        QuantRegResults, QuantRegPath or GroupedResults
            For one tau, for a sequence, and for a model with ``by``.
        """
        estimator = self.estimator_class(**options)
        return self.apply_estimator(estimator, resolve_tau(tau, q), se, block_length)

    def apply_estimator(
        self,
        estimator: Estimator,
        tau: TausLike,
        se: MethodLike = None,
        block_length: int | None = None,
    ) -> Any:
        """Run ``estimator`` on the data, or on each group of ``by``, and label its result.

        A subclass calls this from a ``fit`` method of its own.
        """
        method: Method
        if estimator.is_additive:
            method = require_posterior(se, {})
        else:
            method = resolve_method("boot" if se is None else se)
        data, taus = self.model_data, np.array(check_taus(tau))
        if data.rows.keys is not None:
            if data.collinear == "keep" and not estimator.is_penalized:
                raise InputError(
                    "collinear='keep' has no effect on fit with by=, since it is for "
                    "fit_regularized. Omit it: each group's collinear coefficients are then NaN."
                )
            estimator = GroupedEstimator(estimator)
        estimation = estimator.fit_data(data, taus, block_length)
        for message in estimation.describe_unidentified():
            emit_warning(message)
        return create_results(LiveSource(self, estimation, method, is_single=np.isscalar(tau)))
