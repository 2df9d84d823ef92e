"""Prediction from the predictors that a forward selection chose."""

from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pandas as pd

from qrci._data.containers import LabelledMatrix, as_row, as_table, get_common_index
from qrci._data.row_selection import mask_nonfinite_rows
from qrci._formula.consistency_check import ReferenceRows
from qrci._typing import Array, MatrixLike
from qrci.errors import InputError
from qrci.qmet._basis import Basis, evaluate_basis, expand_basis
from qrci.qmet._covariates import split_columns
from qrci.qmet._inputs import InputLayout
from qrci.qmet._predictor_matrix import ColumnReader, wrap_predictor_matrix

_NOT_ROWWISE_MESSAGE = (
    "The basis cannot predict: its value for a row depends on the other rows, or on state that has "
    "changed since the selection. Use a degree or 'spline', which store the training data, or a "
    "function with fixed constants, such as lambda x: x - 3 in place of x - x.mean()."
)


class SelectedPredictor(NamedTuple):
    """A selected column of X. ``is_used`` masks the columns of its basis that are fitted."""

    column_index: int
    training_values: Array
    is_used: Array
    reference_rows: ReferenceRows | None

    def build_columns(self, basis: Basis, x: Array) -> Array:
        """Return the design columns for new values ``x``, with NaN where ``x`` is missing."""
        if self.reference_rows is None or not callable(basis):
            with np.errstate(invalid="ignore"):
                expanded = expand_basis(basis, x[None], self.training_values)
            return np.asarray(expanded[0, self.is_used].T)
        is_observed = ~np.isnan(x)
        columns = np.full((len(x), len(self.is_used)), np.nan)
        columns[is_observed] = self.reference_rows.evaluate_checked(
            lambda rows: evaluate_basis(basis, rows["x"]),
            {"x": x[is_observed]},
            _NOT_ROWWISE_MESSAGE,
        )
        return columns[:, self.is_used]


class SelectedModel(NamedTuple):
    """The selected ``predictors``, and in ``coefs[k]`` the coefficients after k steps.

    The coefficients of the covariates come first. ``names`` labels every column of X.
    """

    predictors: list[SelectedPredictor]
    coefs: list[Array]
    names: pd.Index
    basis: Basis
    layout: InputLayout

    def __reduce__(self) -> tuple[Any, ...]:
        # The basis may be a lambda, which pickle rejects.
        return _load_model, (cloudpickle.dumps(tuple(self)),)

    def predict_quantile(
        self, X: MatrixLike, given: MatrixLike | None, step_count: int
    ) -> pd.Series:
        """Return the fitted quantile of new rows after ``step_count`` steps."""
        predictors = self.predictors[:step_count]
        matrix = self._read_columns(X, [predictor.column_index for predictor in predictors])
        covariates, given_matrix = self._read_covariates(X, given)
        index = get_common_index({"X": matrix, "given": given_matrix})
        parts = [self.layout.covariate_spec.encode_rows(covariates, index).X]
        names = ["given"] * parts[0].shape[1]
        for predictor, x in zip(predictors, matrix.values.T, strict=True):
            parts.append(predictor.build_columns(self.basis, x))
            names += [self.names[predictor.column_index]] * parts[-1].shape[1]
        is_complete = ~np.isnan(np.hstack([parts[0], matrix.values])).any(axis=1)
        design = mask_nonfinite_rows(np.hstack(parts), is_complete, names, index)
        return pd.Series(design @ self.coefs[step_count], index)

    def _read_covariates(
        self, X: MatrixLike, given: MatrixLike | None
    ) -> tuple[dict[Any, Any], LabelledMatrix | None]:
        """Return `split_columns` of the new rows' covariates, matched by name if possible."""
        names = self.layout.covariate_spec.names if self.layout.has_covariate_names else None
        if given is not None:
            return split_columns(given, names)
        if not self.layout.covariate_indices:
            return {}, None
        if self.layout.has_predictor_names and (table := as_table(as_row(X))) is not None:
            return split_columns(table, names)
        matrix = self._read_columns(X, self.layout.covariate_indices)
        return dict(enumerate(matrix.values.T)), None

    def _read_columns(self, X: Any, column_indices: list[int]) -> LabelledMatrix:
        """Return the new rows' values of some training columns, matched by name if possible."""
        p = len(self.names)
        if p > 1 and self.layout.has_predictor_names:
            X = as_row(X)
        if p > 1 and getattr(X, "shape", None) == (p,):
            X = np.reshape(X, (1, p))
        names = self.names[column_indices].tolist() if self.layout.has_predictor_names else None
        matrix = wrap_predictor_matrix(X, names)
        if self.layout.has_predictor_names and matrix.names is not None:
            return matrix
        if (column_count := matrix.values.shape[1]) != p:
            raise InputError(f"X must have {p} columns, as in the selection; got {column_count}.")
        return matrix._replace(values=ColumnReader(matrix.values).read_floats(column_indices).T)


def _load_model(pickled_fields: bytes) -> SelectedModel:
    return SelectedModel(*cloudpickle.loads(pickled_fields))
