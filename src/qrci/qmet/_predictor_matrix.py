"""The predictors in the user's container, read a few columns at a time and never copied whole."""

import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.containers import LabelledMatrix, Table, as_table, is_real_numpy_dtype
from qrci._data.matrices import as_matrix, is_sparse
from qrci._typing import Array
from qrci.errors import InputError

# The cells in one read: enough for a matrix product to run at full speed.
_MAX_READ_CELLS = 2**22
# Reads of a chunked array align with its chunks, if a column of chunks is no larger than this.
_MAX_CHUNK_CELLS = 2**25


def wrap_predictor_matrix(
    X: Any, names: Sequence[Any] | None = None, *, is_all_numeric: bool = True
) -> LabelledMatrix:
    """Return X as `as_matrix` does, but leave a large X unconverted for `ColumnReader`.

    Unless ``is_all_numeric``, a table may contain categorical covariates, and is left unconverted
    too. If X is a table, ``names`` selects its columns.
    """
    if isinstance(X, str | os.PathLike):
        path = os.fspath(X)
        advice = "Read the file first, as with pd.read_csv(path) or np.load(path, mmap_mode='r')."
        if path.endswith(".bed"):
            advice = (
                "qmet does not read PLINK files. Install bed-reader, and pass "
                f"X=bed_reader.open_bed({path!r}).read() with missing='by_column'."
            )
        raise InputError(f"X must be a matrix or a data frame; got the path {path!r}. {advice}")
    if isinstance(X, pd.DataFrame) and names is None:
        dtypes = set(X.dtypes)
        if {getattr(dtype, "fill_value", 1) for dtype in dtypes} == {0}:
            return LabelledMatrix(X.sparse.to_coo().tocsc(), X.columns.tolist(), X.index)
        if len(dtypes) == 1 and is_real_numpy_dtype(*dtypes) and X.columns.is_unique:
            return LabelledMatrix(X.to_numpy(), X.columns.tolist(), X.index)
    if hasattr(X, "tocsc"):
        return LabelledMatrix(X.tocsc(), None, None)
    if (table := as_table(X)) is not None:
        is_small = len(table) * len(table.names) <= _MAX_READ_CELLS
        if names is not None or (is_all_numeric and is_small):
            return as_matrix(table, column_names=names)
        index = table.select_columns(table.names[:1])[1]
        return LabelledMatrix(TableColumns(table), table.names, index)
    if len(shape := getattr(X, "shape", ())) != 2 or hasattr(X, "dims"):
        return as_matrix(X)
    is_plain_array = type(X) in (np.ndarray, np.memmap) and is_real_numpy_dtype(X.dtype)
    if isinstance(X, np.ndarray) and not is_plain_array and math.prod(shape) <= _MAX_READ_CELLS:
        return as_matrix(X)
    return LabelledMatrix(X, None, None)


class TableColumns:
    """Adapts a table of any library to have a shape, and columns by index."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.shape = (len(table), len(table.names))

    def take_columns(self, indices: Array) -> Array:
        """Return the columns at ``indices``, as floats."""
        return self.table.to_float_matrix([self.table.names[j] for j in indices], copy=False)[0]


class ColumnReader:
    """Reads columns of a matrix from `wrap_predictor_matrix`, on the rows in ``row_mask``."""

    def __init__(self, X: Any, row_mask: Array | None = None) -> None:
        self.X, self.row_mask = X, row_mask
        self.is_in_memory = type(X) is np.ndarray or is_sparse(X)
        # Sparse columns are densified to float64, which takes far more memory than they did.
        read_width = max(_MAX_READ_CELLS // max(X.shape[0], 1) // (4 if is_sparse(X) else 1), 1)
        chunk_shape = getattr(X, "chunksize", None) or getattr(X, "chunks", None)
        if isinstance(chunk_shape, tuple) and chunk_shape[1] * X.shape[0] <= _MAX_CHUNK_CELLS:
            read_width = chunk_shape[1] * max(read_width // chunk_shape[1], 1)
        self._read_width = read_width

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker reopens a memory-mapped file, since pickle would serialise all of its contents.
        X = root = self.X
        while isinstance(getattr(root, "base", None), np.ndarray):
            root = root.base
        is_mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
        if not is_mapped or root.filename is None or root.mode == "c":
            return ColumnReader, (X, self.row_mask)
        offset = root.offset + X.ctypes.data - root.ctypes.data
        return _open_memmap, (root.filename, X.shape, X.dtype, offset, X.strides, self.row_mask)

    def split_into_reads(self, indices: Array) -> list[range]:
        """Return the ranges of the ascending column ``indices`` that each take one read."""
        starts = np.flatnonzero(np.diff(indices // self._read_width)) + 1
        bounds = [0, *starts.tolist(), len(indices)]
        return list(map(range, bounds[:-1], bounds[1:], strict=True))

    def read_columns(self, indices: Array | Sequence[int]) -> Array:
        """Return k columns with shape (k, n), in the dtype of X. The result may be a view of X."""
        indices = np.asarray(indices, dtype=int)
        X = self.X
        if not len(indices):
            values = np.empty((X.shape[0], 0))
        elif isinstance(X, TableColumns):
            values = X.take_columns(indices)
        elif is_sparse(X):
            values = X[:, indices].toarray(order="F")
        elif (np.diff(indices) == 1).all():
            values = _as_real_array(X[:, int(indices[0]) : int(indices[-1]) + 1])
        elif isinstance(X, np.ndarray):
            values = _as_real_array(X[:, indices])
        else:
            unique, inverse = np.unique(indices, return_inverse=True)
            parts = [self._read_by_slice(unique[span]) for span in self.split_into_reads(unique)]
            values = np.hstack(parts)[:, inverse]
        return (values if self.row_mask is None else values[self.row_mask]).T

    def _read_by_slice(self, indices: Array) -> Array:
        first, last = indices[[0, -1]].tolist()
        return _as_real_array(self.X[:, first : last + 1])[:, indices - first]

    def read_floats(self, indices: Array | Sequence[int]) -> Array:
        """Return a C-contiguous float64 copy of `read_columns`."""
        return np.array(self.read_columns(indices), dtype=float, order="C")


def _as_real_array(values: Any) -> Array:
    """Return a slice of X as an array, with NaN for masked values."""
    values = values if np.ma.isMaskedArray(values) else np.asarray(values)
    if values.dtype.kind == "c":
        raise InputError(f"X must contain real numbers; got dtype {values.dtype}.")
    if type(values) is np.ndarray and is_real_numpy_dtype(values.dtype):
        return values
    return np.asarray(as_matrix(values).values)


def _open_memmap(
    path: str,
    shape: tuple[int, int],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, int],
    row_mask: Array | None,
) -> ColumnReader:
    X = np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)
    reader = ColumnReader(X, row_mask)
    reader.is_in_memory = False
    return reader
