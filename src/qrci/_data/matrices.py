"""Conversion of a dense or sparse input matrix to floats."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from qrci._data.containers import (
    LabelledMatrix,
    Table,
    as_floats,
    as_row,
    as_table,
    get_column_name,
    get_row_index,
    is_real_numpy_dtype,
    reject_path,
)
from qrci._parallel import map_row_blocks
from qrci._solver.problem import MAX_DENSE_COLUMNS
from qrci._typing import Array
from qrci._validation import MAX_CELLS, MAX_COLUMNS, check_size
from qrci.errors import InputError

# The dense solver is faster if a larger fraction of the entries is nonzero.
_MAX_SPARSE_DENSITY = 0.1
# The number of floats in a cache line.
_CACHE_LINE_LENGTH = 8


def check_shape(n: int, p: int, max_columns: int = MAX_COLUMNS) -> None:
    """Raise if a dense design of n rows and p columns exceeds the size limits."""
    advice = "Check that no identifier is a factor. To screen many predictors, use qrci.qmet."
    check_size(p, max_columns, "columns", advice)
    _check_cell_count(n * p)


def _check_cell_count(cell_count: int) -> None:
    check_size(cell_count, MAX_CELLS, "cells (rows times columns)", "Use fewer rows or columns.")


def is_sparse(X: object) -> bool:
    """Return whether X is a sparse matrix, without importing scipy.sparse."""
    return hasattr(X, "toarray")


def as_dense(X: Any) -> Array:
    """Return a dense or sparse matrix as a numpy array."""
    if is_sparse(X):
        _check_cell_count(math.prod(X.shape))
        return np.asarray(X.toarray())
    return np.asarray(X)


def should_use_sparse_solver(X: Any) -> bool:
    """Return whether X is a sparse matrix that the sparse solver fits faster than the dense."""
    if not is_sparse(X) or X.ndim != 2 or X.dtype.kind not in "biuf":
        return False
    return bool(
        X.shape[1] > MAX_DENSE_COLUMNS and X.nnz <= _MAX_SPARSE_DENSITY * math.prod(X.shape)
    )


def as_sparse(X: Any) -> LabelledMatrix:
    """Return a float CSR copy of a sparse matrix, without duplicate entries or explicit zeros."""
    check_size(X.nnz, MAX_CELLS, "nonzero cells", "Use fewer rows or columns.")
    X = csr_array(X, dtype=float, copy=True)
    X.sum_duplicates()
    X.eliminate_zeros()
    return LabelledMatrix(X, None, None)


def as_matrix(
    X: Any,
    parameter: str = "X",
    *,
    copy: bool = False,
    column_names: Sequence[Hashable] | None = None,
) -> LabelledMatrix:
    """Return a matrix as floats, with NaN where it is missing.

    If X has named columns, ``column_names`` selects and orders them. A vector becomes one column.
    ``parameter`` is the name of X in error messages.
    """
    reject_path(X, parameter)
    if (table := as_table(X)) is not None:
        if column_names is not None:
            table.require_columns(column_names, "The new data")
        names = table.names if column_names is None else list(column_names)
        values, index = table.to_float_matrix(names, copy)
        return LabelledMatrix(values, names, index)
    if is_sparse(X):
        X = as_dense(X)
    if isinstance(X, list | tuple):
        X = np.array(X, dtype=object)
    if np.ndim(X) == 1:
        name = getattr(X, "name", None)
        if column_names is not None and name not in (None, ""):
            Table({}, [name]).require_columns(column_names, "The new data")
        values = np.array(as_floats(X, get_column_name(X, parameter))[:, None], copy=copy or None)
        return LabelledMatrix(values, None if name in (None, "") else [name], get_row_index(X))
    values = np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else np.asarray(X)
    if values.ndim != 2:
        raise InputError(f"{parameter} must have 1 or 2 dimensions; got the shape {values.shape}.")
    if not is_real_numpy_dtype(values.dtype):
        columns = [as_floats(x, f"column {j} of {parameter}") for j, x in enumerate(values.T)]
        values = np.array(columns).T
    if not copy:
        return LabelledMatrix(values.astype(float, copy=False), None, get_row_index(X))
    values, is_finite = _copy_and_check_finite(values)
    return LabelledMatrix(values, None, get_row_index(X), is_finite)


def _copy_and_check_finite(X: Array) -> tuple[Array, bool]:
    """Return a float copy of X and whether it is finite, testing each block while it is cached."""
    copy = np.empty_like(X, dtype=float)

    def copy_block(rows: slice) -> bool:
        copy[rows] = X[rows]
        return bool(np.isfinite(copy[rows]).all())

    return copy, all(map_row_blocks(copy_block, *X.shape))


def _is_all_ones(column: Array) -> bool:
    values = as_dense(column)
    # A column of a row-major matrix occupies one cache line per row.
    return all(
        map_row_blocks(lambda rows: (values[rows] == 1).all(), len(values), _CACHE_LINE_LENGTH)
    )


def make_default_names(X: Array) -> list[str]:
    """Return statsmodels's column names: const for a column of ones, and otherwise x1, x2..."""
    candidates = np.flatnonzero(as_dense(X[:1]) == 1)
    constant_index = next((j for j in candidates if _is_all_ones(X[:, j : j + 1])), None)
    names = [f"x{j + 1}" for j in range(X.shape[1] - (constant_index is not None))]
    if constant_index is not None:
        names.insert(constant_index, "const")
    return names


def name_columns(X: Any, names: Sequence[str]) -> Table:
    """Return X as a table. Unless its columns are named by strings, they get ``names``."""
    table = as_table(X := as_row(X) if len(names) > 1 else X)
    if table is not None and all(isinstance(name, str) for name in table.names):
        return table
    values, _, index, _ = as_matrix(X)
    values = values.T if values.shape == (len(names), 1) and np.ndim(X) == 1 else values
    if values.shape[1] != len(names):
        raise InputError(
            f"The new data have {values.shape[1]} columns; the model has {len(names)}. Pass the "
            "same columns as in exog, including any constant."
        )
    return Table(dict(zip(names, values.T, strict=True)), names, index)
