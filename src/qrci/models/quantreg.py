"""`QuantReg`: linear quantile regression, plain, constrained or penalised."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self, overload

import numpy as np

from qrci._data.matrices import is_sparse
from qrci._estimators.constraints import NamedConstraints
from qrci._estimators.lasso import LassoEstimator
from qrci._estimators.linear import LinearEstimator
from qrci._estimators.penalties import AlphaLike, PenaltyWeightsLike, read_alpha
from qrci._formula.builder import expand_implicit_factors, list_expanded_names
from qrci._formula.constraints import read_constraints
from qrci._formula.formula import Formula
from qrci._typing import Array, ColumnLike, EquationsLike, MatrixLike, Seed, TausLike, TermsLike
from qrci._validation import check_keywords
from qrci.errors import InputError, SizeLimitError
from qrci.models.base import Model, read_ordered_rows, requires_order, resolve_tau
from qrci.results import (
    GroupedResults,
    QuantRegPath,
    QuantRegResults,
    RegularizedQuantiles,
    RegularizedResults,
)
from qrci.results.source import MethodLike


class QuantReg(Model):
    """Linear quantile regression.

    The fit at tau minimises ``sum(w * rho(y - X @ b))``, where ``rho(u) = u * (tau - (u < 0))``.
    See `Model` for the constructor's parameters, ``from_formula`` and the attributes.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> model = QuantReg.from_formula("foodexp ~ income", datasets.load_engel())
    >>> model.fit(tau=0.5).params.round(3).to_dict()
    {'Intercept': 81.482, 'income': 0.56}
    """

    estimator_class = LinearEstimator

    @overload  # type: ignore[override]
    def fit(
        self,
        tau: float | None = None,
        *,
        q: float | None = None,
        se: MethodLike = None,
        constraints: EquationsLike | None = None,
        block_length: int | None = None,
        start_params: ColumnLike | None = None,
    ) -> QuantRegResults: ...

    @overload
    def fit(
        self,
        tau: Sequence[float] | Array | None = None,
        *,
        q: Sequence[float] | Array | None = None,
        se: MethodLike = None,
        constraints: EquationsLike | None = None,
        noncrossing: bool | MatrixLike = False,
        block_length: int | None = None,
        start_params: ColumnLike | None = None,
    ) -> QuantRegPath: ...

    @check_keywords
    def fit(
        self,
        tau: TausLike | None = None,
        *,
        q: TausLike | None = None,
        se: MethodLike = None,
        constraints: EquationsLike | None = None,
        noncrossing: bool | MatrixLike = False,
        block_length: int | None = None,
        start_params: ColumnLike | None = None,
    ) -> QuantRegResults | QuantRegPath | GroupedResults:
        """Fit one quantile or several.

        Parameters
        ----------
        tau : float or sequence of float, default 0.5
            Strictly between 0 and 1.
        q : float or sequence of float, optional
            statsmodels' name for ``tau``.
        se : str or Method, optional
            The method that the result uses when none is named; by default, "boot".
        constraints : str, tuple or list of them, optional
            Text such as ``"x >= 0, a + b = 1"``; a pair ``(R, r)``, for ``R @ b >= r``; or
            ``(R, r, "=")``. They hold at every tau, and in every group of ``by``.
        noncrossing : bool, DataFrame or array_like, default False
            Minimise the sum of the taus' losses, with their fits in order at every row of the data,
            or at the rows given here, as for ``predict``.
        block_length : int, optional
            With ``time``, the periods in a block. By default it is chosen from the fit's scores.
        start_params : array_like, optional
            For statsmodels' MICE, which passes its last estimate. Only its length is checked: the
            exact optimum does not depend on a starting point.

        Returns
        -------
        QuantRegResults, QuantRegPath or GroupedResults
            For one tau, for a sequence, and for a model with ``by``.

        Raises
        ------
        qrci.errors.InputError
            If there are more columns than rows, or the constraints cannot all hold.
        qrci.errors.SolverError
            If no solution can be certified as optimal.
        """
        tau = resolve_tau(tau, q)
        if start_params is not None and np.shape(start_params)[:1] != (len(self.exog_names),):
            raise InputError(
                f"start_params needs a value for each of the {len(self.exog_names):,} columns; its "
                f"shape is {np.shape(start_params)}."
            )
        is_ordered = requires_order(noncrossing)
        model = self._expand_factors() if is_ordered or self._needs_dummies(constraints) else self
        estimator = LinearEstimator(model._read_constraints(constraints))
        if is_ordered:
            named = estimator.constraints or NamedConstraints.create_empty(model.exog_names)
            estimator = LinearEstimator(
                named, read_ordered_rows(model.model_data, noncrossing, tau)
            )
        results: QuantRegResults = model.apply_estimator(estimator, tau, se, block_length)
        return results

    def _expand_factors(self) -> Self:
        """Return the model with dummies for any factors that were absorbed for their size."""
        data = self.model_data
        return self.with_data(expand_implicit_factors(data)) if data.implicit_factor_count else self

    def _needs_dummies(self, constraints: EquationsLike | None) -> bool:
        """Return whether constraints name the dummies of a factor absorbed for its size."""
        if constraints is None or not self.model_data.implicit_factor_count:
            return False
        try:
            read_constraints(constraints, self.exog_names)
        except InputError as error:
            try:
                read_constraints(constraints, list_expanded_names(self.model_data))
            except InputError, SizeLimitError:
                raise error from None
            return True
        return False

    def _read_constraints(self, constraints: EquationsLike | None) -> NamedConstraints | None:
        if constraints is None:
            return None
        return NamedConstraints(self.exog_names, *read_constraints(constraints, self.exog_names))

    def fit_regularized(
        self,
        tau: TausLike | None = None,
        alpha: AlphaLike = "cv",
        *,
        q: TausLike | None = None,
        standardize: bool = True,
        unpenalized: TermsLike | None = None,
        penalty_weights: PenaltyWeightsLike | None = None,
        constraints: EquationsLike | None = None,
        noncrossing: bool | MatrixLike = False,
        cv: int | None = None,
        rng: Seed = None,
        n_jobs: int | None = None,
    ) -> RegularizedResults | RegularizedQuantiles | GroupedResults:
        r"""Fit the lasso: minimise the mean check loss plus ``alpha * sum(s * v * abs(b))``.

        Here s is a column's standard deviation, and v its penalty weight. A constant column and the
        effects after ``|`` or in ``absorb`` are unpenalised. Any other factor's dummies are
        penalised, however many. There may be far more columns than rows.

        Parameters
        ----------
        tau, q : float or sequence of float, default 0.5
            As for `fit`. Each tau, and each group of ``by``, gets its own alpha.
        alpha : {"cv", "bic", "pivotal"}, float or sequence of float
            "cv" minimises the cross-validated check loss, which predicts best. "bic" and "pivotal"
            (Belloni and Chernozhukov's rule) select fewer columns. A sequence gives the path at
            those values, and cross-validation chooses among them.
        standardize : bool, default True
            If False, s is 1, and alpha is that of scikit-learn's ``QuantileRegressor``.
        unpenalized : str or list of str, optional
            Terms that are always in the model. They alone get intervals.
        penalty_weights : array_like, dict or "adaptive", optional
            One for each column, or by the name of a term, with 1 for the rest. 0 exempts a column
            from the penalty, and infinity excludes it. "adaptive" makes them inversely proportional
            to the coefficients of a first, cross-validated lasso.
        constraints : str, tuple or list of them, optional
            As for `fit`.
        noncrossing : bool, DataFrame or array_like, default False
            As for `fit`. Each tau's alpha, ``path`` and ``criterion`` are those of its separate
            fit. The final fits minimise the sum of the taus' penalised losses.
        cv : int, default 10
            The number of folds. Clusters stay whole; with ``time``, each fold is a time interval.
        rng : int, SeedSequence or Generator, optional
            For the folds and the pivotal rule. By default, the seed 0.
        n_jobs : int, optional
            The maximum number of threads that fit folds: by default 1, and -1 for all cores. The
            result does not depend on it.

        Returns
        -------
        RegularizedResults, RegularizedQuantiles or GroupedResults
            For one tau, for a sequence, and for a model with ``by``.

        Notes
        -----
        The fit minimises

        .. math:: \frac{\sum_i w_i \rho_\tau(y_i - x_i'b)}{\sum_i w_i} + \alpha \sum_j \pi_j |b_j|

        The result's ``penalties`` are the factors on each ``abs(b)``.

        References
        ----------
        Belloni, A. and Chernozhukov, V. (2011). L1-penalized quantile regression in
        high-dimensional sparse models. *Annals of Statistics*.

        Belloni, A., Chernozhukov, V. and Kato, K. (2019). Valid post-selection inference in
        high-dimensional approximately sparse quantile regression models. *Journal of the American
        Statistical Association*.

        Zou, H. (2006). The adaptive lasso and its oracle properties. *Journal of the American
        Statistical Association*.

        Examples
        --------
        >>> from qrci import QuantReg, datasets
        >>> barro = datasets.load_barro()
        >>> model = QuantReg.from_formula("y_net ~ lgdp2 + mse2 + Iy2 + lblakp2", barro)
        >>> model.fit_regularized(alpha="pivotal").selected
        ['Iy2', 'lblakp2']
        """
        tau, model = resolve_tau(tau, q), self._expand_factors()
        estimator = LassoEstimator(
            read_alpha(alpha),
            standardize,
            unpenalized,
            penalty_weights,
            cv,
            rng,
            n_jobs,
            model._read_constraints(constraints),
            requires_order(noncrossing) and read_ordered_rows(model.model_data, noncrossing, tau),
        )
        results: RegularizedResults = model.apply_estimator(estimator, tau)
        return results

    def predict(self, params: ColumnLike, exog: MatrixLike | None = None) -> Array:
        """Multiply a design matrix by coefficients, as statsmodels' models do.

        Absorbed effects are not added: for those, use the result's ``predict``.

        Parameters
        ----------
        params : array_like
        exog : array_like, optional
            A design matrix; by default, the model's own.

        Returns
        -------
        ndarray
        """
        if self.model_data.implicit_factor_count:
            raise InputError(
                f"The factor {self.model_data.absorbed[0].name!r} is absorbed for its size, "
                "so params holds neither its effects nor the intercept. Use the result's predict, "
                "or keep the dummies with C(g, Treatment)."
            )
        X: Any = self.exog if exog is None else exog
        fitted: Array = (X if is_sparse(X) else np.asarray(X)) @ np.asarray(params)
        return fitted

    @property
    def data(self) -> SimpleNamespace:
        """What marginaleffects reads: the rows that were used as ``frame``, and their design."""
        data = self.model_data
        if not isinstance(data.encoder, Formula):
            raise AttributeError("Only a model made from a formula has data.")

        def build_design(new: Any) -> tuple[None, Array]:
            data.design_spec.require_no_effects("marginaleffects")
            return None, data.encode_predictors(new)

        return SimpleNamespace(
            frame=data.build_frame(data.encoder.variables), design_info=build_design
        )
