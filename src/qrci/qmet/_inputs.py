"""The validated inputs of a screen, and its candidate predictors in blocks of columns."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from qrci import _parallel
from qrci._data.auxiliary_columns import AuxiliaryColumns
from qrci._data.containers import as_floats
from qrci._data.row_selection import require_finite
from qrci._dependence.base import Dependence, build_cluster_dependence
from qrci._solver.design import DenseDesign
from qrci._typing import Array, ColumnLike, MatrixLike
from qrci._validation import check_choice
from qrci.errors import InputError, emit_warning
from qrci.qmet._basis import Basis, check_basis, expand_basis, orthonormalize_columns
from qrci.qmet._covariates import (
    CovariatesLike,
    CovariateSpec,
    build_null_model,
    find_covariate_indices,
    find_missing_covariates,
    parse_covariate,
    split_columns,
)
from qrci.qmet._predictor_matrix import ColumnReader, TableColumns, wrap_predictor_matrix

type ScreenMissingPolicy = Literal["raise", "drop", "by_column"]

_MAX_BLOCK_CELLS = 2**19
# An X of up to this many cells is cached once it is read, and its sums are in double precision.
_MAX_CACHED_CELLS = 2**24
# The fraction of the rows that missing="drop" may remove without a warning.
_MAX_DROPPED_FRACTION = 0.1


class PredictorBlock(NamedTuple):
    """The orthonormal columns of k predictors, of shape (k, q, n), with the nonzero ones first.

    ``widths`` counts each predictor's nonzero columns, and ``scales`` are their root mean squares
    before normalisation. The last field masks any missing values, where the columns are 0.
    """

    columns: Array
    widths: Array
    scales: Array
    missing_mask: Array | None = None


@dataclass(frozen=True, eq=False)
class Candidates:
    """The active columns of X, each to be fitted separately with the covariates.

    The first covariate is the intercept. ``names`` labels every column of X. The ``weights`` have
    mean 1. ``allows_missing`` is true for ``missing="by_column"``.
    """

    reader: ColumnReader
    names: pd.Index
    active_indices: Array
    covariates: Array
    basis: Basis
    weights: Array | None
    dependence: Dependence
    allows_missing: bool
    _block_cache: dict[range, PredictorBlock] = field(default_factory=dict, init=False)

    @property
    def row_count(self) -> int:
        """The number of rows that are used."""
        return len(self.covariates)

    @property
    def cell_count(self) -> int:
        """The number of rows times the number of active predictors."""
        return len(self.covariates) * len(self.active_indices)

    @property
    def is_large(self) -> bool:
        """Whether X is too large to cache, so that its scores are summed in single precision."""
        return self.cell_count > _MAX_CACHED_CELLS

    @property
    def has_sampling_design(self) -> bool:
        """Whether there are weights or clusters, so that the rows are not exchangeable."""
        return self.dependence.has_user_groups or self.weights is not None

    @cached_property
    def whitening_matrix(self) -> Array:
        """The matrix that whitens the covariates."""
        n, g = self.covariates.shape
        return DenseDesign(self.covariates, None, self.weights).whiten(np.eye(g) * np.sqrt(n))

    @cached_property
    def whitened_covariates(self) -> Array:
        """The whitened covariates, of shape (g, n): orthogonal, with weighted mean square 1."""
        return np.ascontiguousarray(self.whitening_matrix.T @ self.covariates.T)

    @cached_property
    def projector(self) -> Array:
        """The (n, g) matrix that maps a column to its coefficients on the whitened covariates."""
        covariates = self.whitened_covariates
        weighted = covariates if self.weights is None else covariates * self.weights
        return np.ascontiguousarray(weighted.T / self.row_count)

    @cached_property
    def block_ranges(self) -> list[range]:
        """Ranges of active predictors: bounded in memory, and numerous enough for a few threads."""
        p, n = len(self.active_indices), self.row_count
        if self.is_large and not self.reader.is_in_memory:
            return self.reader.split_into_reads(self.active_indices)
        return _parallel.split_range(p, min(_MAX_BLOCK_CELLS // n, max(p // 4, 2**15 // n)))

    def read_block(self, indices: Array | range) -> PredictorBlock:
        """Return the block for some ``indices`` into the active predictors."""
        if isinstance(indices, range) and indices in self._block_cache:
            return self._block_cache[indices]
        column_indices = self.active_indices[np.asarray(indices)]
        block = self.build_block(self.reader.read_columns(column_indices), column_indices)
        if isinstance(indices, range) and not self.is_large:
            self._block_cache[indices] = block
        return block

    def build_block(self, x: Array, column_indices: Array) -> PredictorBlock:
        """Return the block for ``x``, the values of the columns ``column_indices`` of X."""
        expanded, missing_mask = self.expand_predictors(x, column_indices)
        columns, scales = orthonormalize_columns(expanded, self.whitened_covariates, self.weights)
        if columns.shape[1] > 1:
            order = np.argsort(scales == 0, axis=1, kind="stable")
            columns = np.take_along_axis(columns, order[..., None], axis=1)
        return PredictorBlock(columns, np.count_nonzero(scales, axis=1), scales, missing_mask)

    def expand_predictors(self, x: Array, column_indices: Array) -> tuple[Array, Array | None]:
        """Return the basis expansion of each row of ``x``, and the mask of any missing values.

        Each missing value is imputed by least squares on the covariates over the complete rows.
        Its residual is then 0, so the row does not contribute to the score.
        """
        can_contain_nan = x.dtype.kind == "f"
        x = np.ascontiguousarray(x, dtype=float)
        if not can_contain_nan or np.isfinite(x).all():
            return expand_basis(self.basis, x, x), None
        missing_mask = np.isnan(x)
        is_incomplete = missing_mask.any(axis=1)
        if is_incomplete.any() and not self.allows_missing:
            name = self.names[column_indices[is_incomplete][0]]
            raise InputError(
                f"There are missing values in column {name} of X, and missing='raise'. With "
                "missing='by_column', each predictor is fitted on its complete rows."
            )
        first_observed = np.take_along_axis(x, missing_mask.argmin(axis=1)[:, None], axis=1)
        x = np.where(missing_mask, np.where(np.isnan(first_observed), 0, first_observed), x)
        require_finite(x.T, self.names[column_indices].tolist())
        expanded = expand_basis(self.basis, x, x)
        covariates = self.whitened_covariates
        identity = (1 + 1e-13) * np.eye(len(covariates))
        for k in np.flatnonzero(is_incomplete):
            rows = np.flatnonzero(missing_mask[k])
            columns = expanded[k]
            # Subtracting the placeholder value zeroes the missing rows, and any constant column.
            gram = identity - covariates[:, rows] @ self.projector[rows]
            coef = np.linalg.solve(gram, ((columns - columns[:, rows[:1]]) @ self.projector).T)
            columns[:, rows] += coef.T @ covariates[:, rows]
        return expanded, missing_mask


class InputLayout(NamedTuple):
    """How to read new rows. ``covariate_indices`` are the columns of X that ``given`` named."""

    covariate_spec: CovariateSpec
    covariate_indices: list[int]
    has_predictor_names: bool
    has_covariate_names: bool


class Inputs(NamedTuple):
    """The validated arguments of a screen. The weights were divided by ``mean_weight``."""

    y: Array
    candidates: Candidates
    layout: InputLayout
    n_missing: int
    mean_weight: float


def prepare_inputs(
    y: ColumnLike,
    X: MatrixLike,
    given: CovariatesLike,
    basis: Basis,
    missing: ScreenMissingPolicy,
    weights: ColumnLike | None = None,
    groups: ColumnLike | None = None,
) -> Inputs:
    """Validate the inputs and select the rows. Predictors are read only for ``missing="drop"``."""
    check_choice(missing, "value of missing", ("raise", "drop", "by_column"))
    for parameter, value in {"weights": weights, "groups": groups}.items():
        if isinstance(value, str):
            raise InputError(f"{parameter} takes one value per row, not the name {value!r}.")
    response = as_floats(y, "y")
    predictors = wrap_predictor_matrix(X, is_all_numeric=given is None)
    matrix, names, p = predictors.values, predictors.names, predictors.values.shape[1]
    reader = ColumnReader(matrix)
    # A tuple, as from a MultiIndex, is the name of one predictor.
    labels = pd.RangeIndex(p) if names is None else pd.Index(names, tupleize_cols=False)
    indices = find_covariate_indices(given, labels, len(response))
    columns, given_matrix = dict[Any, Any](), None
    if indices is None:
        indices, (columns, given_matrix) = [], split_columns(given)
    elif indices and isinstance(matrix, TableColumns):
        columns = split_columns(matrix.table, labels[indices].tolist())[0]
    elif indices:
        columns = dict(zip(labels[indices].tolist(), reader.read_floats(indices), strict=True))
    active = np.delete(np.arange(p), indices)
    if not len(active):
        raise InputError(f"X has no columns to test: {p} in all, {len(indices)} in given.")

    covariates = {name: parse_covariate(column, name) for name, column in columns.items()}
    missing_masks = {"y": np.isnan(response), **find_missing_covariates(covariates)}
    if missing == "drop":
        missing_masks["X"] = _find_incomplete_rows(reader, active)
    rows, *_ = AuxiliaryColumns(weights, groups=groups).select_rows(
        {"y": y, "X": predictors, "given": given_matrix},
        missing_masks,
        "raise" if missing == "raise" else "drop",
    )
    if len(rows.clusters) > 1:
        raise InputError(f"qmet takes one column of groups; got {len(rows.clusters)}.")
    if missing == "drop" and rows.n_missing > _MAX_DROPPED_FRACTION * len(response):
        emit_warning(
            f"missing='drop' removed {rows.n_missing:,} of {len(response):,} rows. With "
            "missing='by_column', each predictor is fitted on its complete rows."
        )
    data, covariate_spec = build_null_model(response, covariates, rows)
    problem = data.problem
    mean_weight, relative_weights = 1.0, None
    if problem.weights is not None:
        mean_weight = problem.weights.mean()
        relative_weights = problem.weights / mean_weight if np.ptp(problem.weights) else None
    candidates = Candidates(
        ColumnReader(matrix, rows.row_mask),
        labels,
        active,
        problem.X.copy(),
        check_basis(basis),
        relative_weights,
        build_cluster_dependence(problem, rows.clusters),
        allows_missing=missing == "by_column",
    )
    has_covariate_names = (given_matrix or predictors).names is not None
    layout = InputLayout(covariate_spec, indices, names is not None, has_covariate_names)
    return Inputs(problem.y.copy(), candidates, layout, rows.n_missing, mean_weight)


def _find_incomplete_rows(reader: ColumnReader, column_indices: Array) -> Array:
    """Return the mask of the rows in which any of the columns is missing."""
    job = partial(_find_missing_in_block, reader, column_indices)
    spans = reader.split_into_reads(column_indices)
    masks = _parallel.run_tasks(job, spans, None, None, "reading X")
    return np.asarray(np.any(masks, axis=0))


def _find_missing_in_block(reader: ColumnReader, column_indices: Array, span: range) -> Array:
    return np.asarray(np.isnan(reader.read_columns(column_indices[span])).any(axis=0))
