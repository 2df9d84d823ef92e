"""Estimators for scikit-learn."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.model_selection import BaseCrossValidator, BaseShuffleSplit, GroupKFold, check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import check_is_fitted, validate_data
lazy from scipy import sparse

from qrci._data import containers, matrices
from qrci._data.row_selection import RowSelection, select_rows
from qrci._estimators.lasso_tuning import build_default_grid, cross_validate
from qrci._estimators.penalties import read_alpha
from qrci._solver import Problem, solve_path
from qrci._solver.lasso import ColumnScales, Lasso
from qrci._typing import Array, ColumnLike, MatrixLike, TausLike
from qrci._validation import (
    MAX_PENALIZED_COLUMNS,
    MAX_TAUS,
    check_choice,
    check_count,
    check_fraction,
    check_taus,
    format_items,
)
from qrci.errors import InputError

# A number of folds, a splitter, or the (train, test) row indices of each split.
type SplitterLike = int | BaseCrossValidator | BaseShuffleSplit | Iterable[tuple[Array, Array]]


class _BaseRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    quantile: TausLike
    fit_intercept: bool
    standardize: bool

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_quantiles(self) -> list[float]:
        levels: Any = self.quantile if np.ndim(self.quantile) else [self.quantile]
        return check_taus([check_fraction(level, "quantile") for level in levels])

    def _build_problem(self, X: Any, y: Any, sample_weight: Any) -> tuple[Problem, RowSelection]:
        check_choice(self.fit_intercept, "fit_intercept", (True, False))
        check_choice(self.standardize, "value of standardize", (True, False))
        X, y = validate_data(self, X, y, accept_sparse="csr", y_numeric=True, dtype=float)
        ones = np.ones((len(y), int(self.fit_intercept)))
        if matrices.should_use_sparse_solver(X):
            X = matrices.as_sparse(sparse.hstack([ones, X])).values
        else:
            matrices.check_shape(X.shape[0], X.shape[1], MAX_PENALIZED_COLUMNS)
            X = np.hstack([ones, matrices.as_dense(X)])
        weights = None if sample_weight is None else np.asarray(sample_weight)
        if weights is not None and not weights.ndim:
            weights = np.full(len(y), weights)
        index = containers.get_common_index({"y": y, "sample_weight": weights})
        rows = select_rows(index, {}, "raise", weights)
        # Integer weights are equivalent to repeated rows, including in the tie-break.
        is_integral = rows.weights is not None and not (rows.weights % 1).any()
        weighting = (None, rows.weights) if is_integral else (rows.weights, None)
        return Problem(rows.take_rows(X), rows.take_rows(y).astype(float), *weighting), rows

    def _compute_penalties(self, scales: ColumnScales) -> Array:
        factors = np.ones(len(scales.standard_deviations))
        if self.fit_intercept:
            return scales.compute_penalties(factors, standardize=self.standardize)
        # As in scikit-learn, a constant column is then penalised like any other.
        return np.where(
            scales.root_mean_squares > 0,
            scales.root_mean_squares if self.standardize else 1,
            np.inf,
        )

    def _stack_by_quantile(self, values: Any) -> Any:
        return np.array(values) if np.ndim(self.quantile) else values[0]

    def _store_coefficients(self, coef: Array) -> Self:
        intercept_count = int(self.fit_intercept)
        self.intercept_ = self._stack_by_quantile((coef[:, 0] * intercept_count + 0).tolist())
        self.coef_ = self._stack_by_quantile(coef[:, intercept_count:])
        return self

    def predict(self, X: MatrixLike) -> Array:
        """Return the fitted quantile for each row of ``X``; for several, a column for each."""
        check_is_fitted(self)
        matrix = validate_data(self, X, accept_sparse="csr", reset=False)
        predicted: Array = matrix @ self.coef_.T + self.intercept_
        return predicted

    def score(self, X: MatrixLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> float:
        """Return R squared for one quantile, and for several the mean of ``d2_pinball_score``."""
        if not np.ndim(self.quantile):
            return float(super().score(X, y, sample_weight))
        pairs = zip(self._check_quantiles(), self.predict(X).T, strict=True)
        scores = [d2_pinball_score(y, q, sample_weight=sample_weight, alpha=t) for t, q in pairs]
        return float(np.mean(scores))


class QuantileRegressor(_BaseRegressor):
    """Exact linear quantile regression, with an L1 penalty if ``alpha`` is above 0.

    With the same ``alpha`` it reaches the optimum of scikit-learn's ``QuantileRegressor``, whose
    default is 1. Pipelines often yield collinear columns, as one-hot encoding does, so without a
    penalty a linearly dependent column gets the coefficient 0. For inference, use `qrci.QuantReg`.

    Parameters
    ----------
    quantile : float or sequence of float, default 0.5
    alpha : float, default 0
    fit_intercept : bool, default True
    standardize : bool, default False
        Multiply each column's penalty by its standard deviation.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_quantiles, n_features)
    intercept_ : float or ndarray of shape (n_quantiles,)
    rank_ : int or None
        Without a penalty, the number of independent columns, the intercept included.
    """

    def __init__(
        self,
        *,
        quantile: TausLike = 0.5,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        standardize: bool = False,
    ) -> None:
        self.quantile = quantile
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.standardize = standardize

    def fit(self, X: MatrixLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> Self:
        """Fit the model, and return it.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n, n_features)
        y : array_like of shape (n,)
        sample_weight : float or array_like of shape (n,), optional
        """
        if isinstance(self.alpha, str) or not isinstance(alpha := read_alpha(self.alpha), float):
            raise InputError(
                f"alpha must be one number; got {self.alpha!r}. QuantileRegressorCV tunes it."
            )
        taus = self._check_quantiles()
        problem = self._build_problem(X, y, sample_weight)[0]
        coef = np.zeros((len(taus), problem.X.shape[1]))
        self.rank_ = None
        if alpha:
            penalties = self._compute_penalties(scales := ColumnScales(problem))
            coef[:] = [Lasso(scales, tau, penalties).fit(alpha).coef for tau in taus]
            return self._store_coefficients(coef)
        if problem.design.is_dense:
            matrices.check_shape(*problem.X.shape)
        problem, independent_columns = problem.drop_redundant_columns()
        if len(independent_columns):
            coef[:, independent_columns] = [solution.coef for solution in solve_path(problem, taus)]
        self.rank_ = len(independent_columns)
        return self._store_coefficients(coef)


class QuantileRegressorCV(_BaseRegressor):
    """`QuantileRegressor`, with each quantile's alpha chosen by cross-validated check loss.

    Parameters
    ----------
    quantile : float or sequence of float, default 0.5
    alphas : int or sequence of float, optional
        The candidate values or, as in ``LassoCV``, their number: they decrease geometrically from
        the smallest alpha that selects no column. By default there are fifty, and the search stops
        early once the loss is clearly increasing.
    cv : int, splitter or iterable, default 5
        As for scikit-learn's ``LassoCV``. A number gives folds in the order of the rows or, with
        ``groups``, of whole groups.
    fit_intercept, standardize : bool
        As for `QuantileRegressor`.

    Attributes
    ----------
    coef_, intercept_
        As for `QuantileRegressor`.
    alpha_ : float or ndarray of shape (n_quantiles,)
    alphas_, loss_path_ : ndarray or list of them
        The evaluated alphas, and the mean held-out loss at each.
    """

    # Requested by default, as scikit-learn's group splitters do.
    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def __init__(
        self,
        *,
        quantile: TausLike = 0.5,
        alphas: int | Sequence[float] | Array | None = None,
        cv: SplitterLike = 5,
        fit_intercept: bool = True,
        standardize: bool = False,
    ) -> None:
        self.quantile = quantile
        self.alphas = alphas
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.standardize = standardize

    def fit(
        self,
        X: MatrixLike,
        y: ColumnLike,
        sample_weight: ColumnLike | None = None,
        groups: ColumnLike | None = None,
        **params: Any,
    ) -> Self:
        """Choose alpha, fit the model on all the rows, and return it.

        Parameters
        ----------
        X, y, sample_weight
            As for `QuantileRegressor.fit`.
        groups : array_like of shape (n,), optional
            For the splitter.
        **params
            Other metadata that the splitter requests, if metadata routing is enabled.
        """
        alphas = self._read_alphas()
        taus = self._check_quantiles()
        problem, rows = self._build_problem(X, y, sample_weight)
        penalties = self._compute_penalties(scales := ColumnScales(problem))
        criteria, coef = [], []
        metadata = self._route_metadata(sample_weight, groups, params)
        splits = self._count_split_rows(rows, y, metadata)
        counts = 1 if problem.counts is None else problem.counts
        weights = problem.design.loss_weights
        for tau in taus:
            lasso = Lasso(scales, tau, penalties)
            folds = [
                (Lasso(scales, tau, penalties, train * counts, lasso.null_solution), test * weights)
                for train, test in splits
            ]
            grid = alphas if isinstance(alphas, np.ndarray) else build_default_grid(lasso)
            if isinstance(alphas, int):
                grid = np.geomspace(grid[0], grid[-1], alphas)
            criteria.append(cross_validate(folds, grid, early_stopping=alphas is None))
            coef.append(lasso.fit(criteria[-1].best_alpha).coef)
        self.alpha_ = self._stack_by_quantile([criterion.best_alpha for criterion in criteria])
        self.alphas_: Any = [criterion.alphas for criterion in criteria]
        self.loss_path_: Any = [criterion.values for criterion in criteria]
        if not np.ndim(self.quantile):
            [self.alphas_], [self.loss_path_] = self.alphas_, self.loss_path_
        return self._store_coefficients(np.array(coef))

    def _read_alphas(self) -> Array | int | None:
        if self.alphas is None:
            return None
        if isinstance(self.alphas, Integral):
            return check_count(self.alphas, "alphas", 1, MAX_TAUS)
        if not np.ndim(self.alphas):
            raise InputError(
                f"alphas must be an integer count or a sequence of numbers; got {self.alphas!r}."
            )
        return np.asarray(read_alpha(self.alphas))

    def get_metadata_routing(self) -> Any:
        """Return a router that passes the metadata of `fit`, such as ``groups``, to ``cv``."""
        mapping = MethodMapping().add(caller="fit", callee="split")
        router = MetadataRouter(owner=self).add_self_request(self)
        # A list of splits requests nothing, and check_cv would exhaust a generator of them.
        splitter = self.cv if hasattr(self.cv, "split") else check_cv()
        return router.add(splitter=splitter, method_mapping=mapping)

    def _route_metadata(self, sample_weight: Any, groups: Any, params: dict[str, Any]) -> Any:
        """Return the keyword arguments for the splitter's ``split``."""
        if not get_config()["enable_metadata_routing"]:
            if params:
                raise TypeError(
                    f"fit got {format_items(params)}, which requires "
                    "sklearn.set_config(enable_metadata_routing=True)."
                )
            return {"groups": groups}
        if not hasattr(self.cv, "split") and not params:
            return {"groups": groups}
        routed = process_routing(self, "fit", sample_weight=sample_weight, groups=groups, **params)
        return routed.splitter.split

    def _count_split_rows(self, rows: RowSelection, y: Any, metadata: Any) -> list[list[Array]]:
        """Return, for each split, each row's count in the training set and in the test set."""
        y = np.asarray(y)
        cv = self.cv
        if metadata.get("groups") is not None and isinstance(cv, Integral):
            cv = GroupKFold(check_count(cv, "cv", minimum=2))
        indices = np.arange(len(y))
        splits = (
            [rows.take_rows(np.bincount(indices[part], minlength=len(y))) for part in split]
            for split in check_cv(cv).split(y, y, **metadata)
        )
        if not (valid_splits := [split for split in splits if all(map(np.any, split))]):
            raise InputError("No split of cv has positive weight in both its train and test rows.")
        return valid_splits
