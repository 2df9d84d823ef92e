"""The state that a model stores in order to build the design matrix of new rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from qrci._data import containers, matrices
from qrci._typing import Array, MatrixLike
from qrci.errors import InputError


class MonotoneMap(NamedTuple):
    """A nondecreasing elementwise function of fitted quantiles, and its derivative."""

    function: Callable[[Array], Array]
    derivative: Callable[[Array], Array]


def _apply_affine(shift: Array | float, factor: float, values: Array) -> Array:
    return np.asarray(shift + factor * values)


def create_affine_map(shift: Array | float, factor: float) -> MonotoneMap:
    """Return the map to ``shift + factor * values``, for a positive ``factor``."""
    derivative = partial(np.full_like, fill_value=factor)
    return MonotoneMap(partial(_apply_affine, shift, factor), derivative)


def apply_maps(maps: Sequence[MonotoneMap], values: Array) -> Array:
    """Apply each of ``maps`` in turn."""
    with np.errstate(over="ignore"):
        for function, _ in maps:
            values = function(values)
    return values


class Encoder(Protocol):
    """A trained formula, or a `MatrixEncoder`."""

    response: str
    names: list[Any]

    @property
    def categorical_terms(self) -> Sequence[Any]:
        """The terms that contain a categorical factor."""

    @property
    def slices(self) -> Mapping[Any, slice]:
        """The column slice of each term."""

    @property
    def is_response_transformed(self) -> bool:
        """Whether the response is an expression rather than a column name."""

    def build_design(self, data: MatrixLike) -> tuple[Array, pd.Index, Array]:
        """Return the design matrix of new data, its index, and the mask of complete rows."""

    def read_response(self, data: MatrixLike) -> Array:
        """Return the response of new data, with NaN where it is missing."""

    def invert_response(self) -> list[MonotoneMap]:
        """Return the maps that undo the response's transformation. Raise if they are unknown."""


class MatrixEncoder:
    """The encoder of a design that was passed as a matrix, in which each column is a term.

    The columns of new data are matched by name if ``by_name``, and otherwise by position.
    """

    categorical_terms = ()
    is_response_transformed = False

    def __init__(self, response: str, names: list[Any], *, by_name: bool) -> None:
        self.response, self.names, self.by_name = response, names, by_name
        self.slices = {name: slice(j, j + 1) for j, name in enumerate(names)}

    def build_design(self, data: Any) -> tuple[Array, pd.Index, Array]:
        """Return the design matrix of new data, its index, and the mask of complete rows."""
        p = len(self.names)
        if matrices.is_sparse(data) and data.ndim == 1:
            data = data.reshape((1, -1) if p > 1 else (-1, 1))
        if matrices.should_use_sparse_solver(data):
            X, _, index, _ = matrices.as_sparse(data)
            is_complete = ~np.isnan(abs(X).sum(axis=1))
        else:
            table = containers.as_table(containers.as_row(data) if p > 1 else data)
            names = self.names if self.by_name else None
            X, _, index, _ = matrices.as_matrix(
                data if table is None else table, column_names=names
            )
            if table is None and X.shape == (p, 1) and np.ndim(data) == 1:
                X = X.T
            is_complete = ~np.isnan(X).any(axis=1)
        if X.shape[1] != p:
            raise InputError(
                f"The new data have {X.shape[1]} columns; the model has {p}. Pass the same columns "
                "as in exog, including any constant."
            )
        return X, pd.RangeIndex(X.shape[0]) if index is None else index, is_complete

    def read_response(self, data: MatrixLike) -> Array:
        """Return the column of new data that has the name of the response."""
        table = containers.as_table(containers.as_row(data))
        if table is None or not self.by_name or self.response not in table.variables:
            raise InputError(
                f"The new data have no column {self.response!r}. Pass the response as y=."
            )
        return table.read_float_column(self.response)

    def invert_response(self) -> list[MonotoneMap]:
        """Return no maps, since the response was passed as values."""
        return []
