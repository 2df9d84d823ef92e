"""`ModelData`: the validated, labelled data that an estimator receives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from qrci._data import containers, matrices, rounding, string_validation
from qrci._data.absorbed import AbsorbedFactor
from qrci._data.auxiliary_columns import AuxiliaryColumns, SelectedRows
from qrci._data.collinearity import (
    AliasedColumns,
    build_collinearity_error,
    compute_column_scales,
    get_dense_column,
)
from qrci._data.design_spec import DesignRows, DesignSpec
from qrci._data.encoder import Encoder, MatrixEncoder
from qrci._data.row_selection import RowSelection, find_incomplete_rows, require_finite
from qrci._data.smooth_terms import get_smooth_terms
from qrci._data.unpenalized import UnpenalizedDesign
from qrci._solver import Problem
from qrci._typing import Array, ColumnLike, MatrixLike
from qrci._validation import MAX_CELLS, MAX_COLUMNS, MAX_PENALIZED_COLUMNS, check_choice, check_size
from qrci.errors import InputError

# A combination of columns is the constant 1 if it is within this of 1 in every row.
_CONSTANT_TOLERANCE = 1e-7


@lru_cache(maxsize=64, typed=True)
def _create_index(*names: Any) -> pd.Index:
    """Cache the labels for a loop of similar models: they take a fifth of a small fit's time."""
    return pd.Index(list(names))


@dataclass(frozen=True, eq=False, repr=False)
class ModelData:
    """The data of a model, on the rows that are used. It is immutable, and so are its arrays.

    A model builds it and passes it to an `Estimator`, which reads `y`, `X`, `loss_weights`,
    `names` and ``auxiliary``.

    Attributes
    ----------
    auxiliary : dict of str to ndarray
        The columns and matrices that the model class lists in ``auxiliary_names``.
    """

    problem: Problem
    rows: RowSelection
    encoder: Encoder
    absorbed: Sequence[AbsorbedFactor] = ()
    auxiliary: Mapping[str, Array] = field(default_factory=dict)
    collinear: str = "raise"
    # Whether the columns are known to be linearly independent.
    has_full_rank: bool = False
    # The columns dropped as collinear, and of the others, those that `select_columns` kept.
    aliases: AliasedColumns | None = None
    selected_columns: Array | None = None
    # The largest change that `restore_collinearity` made in each of the encoder's columns.
    rounding_errors: Array | float = 0.0
    # How many of ``absorbed``, from the first, the formula wrote as ordinary terms.
    implicit_factor_count: int = 0
    # A formula's predictor variables, and the user's table.
    variables: Mapping[Any, Any] | None = None
    table: containers.Table | None = None
    # The data that these were selected from, and the indices of the selected rows.
    parent: ModelData | None = None
    parent_rows: Array | slice = field(default_factory=lambda: slice(None))

    def __getstate__(self) -> dict[str, Any]:
        # The columns that the model does not use stay out of its pickle.
        return self.__dict__ | {"table": None}

    @property
    def y(self) -> Array:
        """The response, of shape (n,)."""
        return self.problem.y

    @property
    def X(self) -> Array:
        """The design matrix, of shape (n, p)."""
        return self.problem.X

    @property
    def loss_weights(self) -> Array:
        """Each row's weight in the loss: ``weights * freq_weights``, with 1 for an absent one."""
        return self.row_problem.design.loss_weights

    @cached_property
    def row_problem(self) -> Problem:
        """The problem without random factors, which its design would treat as fixed effects."""
        is_random = any(factor.is_random for factor in self.absorbed)
        return replace(self.problem, levels=()) if is_random else self.problem

    @property
    def is_additive(self) -> bool:
        """Whether there are smooths or random factors, whose penalties identify them."""
        return any(f.is_random for f in self.absorbed) or bool(get_smooth_terms(self.encoder))

    @cached_property
    def names(self) -> list[Any]:
        """The names of the p columns."""
        if self.aliases is None and self.selected_columns is None:
            return self.encoder.names
        return self._column_spec.names

    @property
    def _column_spec(self) -> DesignSpec:
        """The part of `design_spec` that names the columns, which needs no factorisation."""
        return DesignSpec(self.encoder, (), (), self.aliases, self.selected_columns)

    def select_rows(self, indices: Array) -> ModelData:
        """Return a subset of the rows, given their indices or a boolean mask."""
        indices = np.flatnonzero(indices) if np.asarray(indices).dtype == bool else indices
        problem, rows = self.problem, self.rows
        weights, counts, times = (
            column if column is None else column[indices]
            for column in (problem.weights, problem.counts, rows.times)
        )
        absorbed, levels = [], []
        for factor, codes in zip(self.absorbed, problem.levels, strict=True):
            used_levels, new_codes = np.unique(codes[indices], return_inverse=True)
            absorbed.append(factor._replace(levels=factor.levels[used_levels]))
            levels.append(new_codes.astype(codes.dtype))
        clusters = tuple(pd.factorize(codes[indices])[0] for codes in rows.clusters)
        keys = rows.keys and rows.keys._replace(codes=rows.keys.codes[indices])
        index = rows.index[indices]
        names = rows.weight_names, rows.auxiliary_sources
        survey = rows.survey and rows.survey.select_rows(indices)
        selection = RowSelection(
            None, index, weights, counts, clusters, 0, 0, times, keys, *names, survey
        )
        return replace(
            self,
            problem=Problem(self.X[indices], self.y[indices], weights, counts, tuple(levels)),
            rows=selection,
            absorbed=absorbed,
            auxiliary={name: values[indices] for name, values in self.auxiliary.items()},
            has_full_rank=False,
            parent=self,
            parent_rows=indices,
        ).freeze_arrays()

    def select_columns(self, indices: Array) -> ModelData:
        """Return a subset of the columns, given increasing indices. New data still need all."""
        current = self.selected_columns
        return replace(
            self,
            problem=self.problem.select_columns(indices),
            selected_columns=indices if current is None else current[indices],
            has_full_rank=False,
            parent=self,
            parent_rows=slice(None),
        ).freeze_arrays()

    def remove_keys(self) -> ModelData:
        """Return the data without the groups of ``by``."""
        return replace(self, rows=replace(self.rows, keys=None))

    def freeze_arrays(self) -> ModelData:
        """Make the arrays read-only, and return the data."""
        problem = self.problem
        for array in (self.y, self.X, problem.weights, problem.counts, *self.auxiliary.values()):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False
        return self

    def resolve_collinearity(self, policy: str) -> ModelData:
        """Return data of full rank. By ``policy``, redundant columns are dropped or raise."""
        if self.is_additive:
            # The encoder fixes the columns of the smooths, so a subset of the rows can drop none.
            return self.require_full_rank()
        X, levels = self.X, self.problem.levels
        if (singularity := self.problem.design.find_singularity()) is None:
            return replace(self, has_full_rank=True)
        # Absorbed effects contain the intercept, so a column of ones is always dropped.
        is_intercept = levels and all(
            (get_dense_column(X, j) == 1).all() for j in singularity.redundant
        )
        if not is_intercept and (
            policy == "raise" or not (levels or compute_column_scales(X).any())
        ):
            raise self._explain_collinearity()
        errors = np.broadcast_to(self.rounding_errors, X.shape[1])
        problem, aliases = AliasedColumns.from_problem(self.problem, errors)
        return replace(self, problem=problem, aliases=aliases, has_full_rank=True).freeze_arrays()

    def require_full_rank(self) -> ModelData:
        """Return the data, or raise if there are too many columns or collinear ones."""
        return self if self.has_full_rank else self._checked_data

    @cached_property
    def _checked_data(self) -> ModelData:
        if self.is_additive:
            design = UnpenalizedDesign(self.problem, get_smooth_terms(self.encoder))
            if not design.has_full_rank:
                raise design.explain_collinearity(self.names, self._column_spec.terms)
            return replace(self, has_full_rank=True)
        n, p = self.X.shape
        advice = "For a penalised fit, use fit_regularized."
        if self.is_wide:
            missing_count = self.rows.n_missing
            dropped = f" ({missing_count:,} more had missing values)" if missing_count else ""
            effects = " beside the absorbed effects" * bool(self.absorbed)
            raise InputError(
                f"There are too few rows: {n:,}{dropped}, for {p:,} coefficients{effects}. {advice}"
            )
        if not self.problem.design.is_sparse:
            check_size(p, MAX_COLUMNS, "columns", f"{advice} To screen them, use qrci.qmet.")
        if self.problem.design.find_singularity() is not None:
            raise self._explain_collinearity()
        return replace(self, has_full_rank=True)

    def _explain_collinearity(self) -> InputError:
        spec = self._column_spec
        return build_collinearity_error(
            self.problem, spec.names, spec.terms, [f.name for f in self.absorbed]
        )

    @cached_property
    def nonsingular_problem(self) -> Problem:
        """The problem or, if its columns may be collinear, its rows and absorbed effects alone."""
        problem = self.row_problem
        return problem if self.has_full_rank else problem.select_columns(np.arange(0))

    @property
    def is_wide(self) -> bool:
        """Whether the columns outnumber the rows less the levels of the largest factor."""
        n, p = self.X.shape
        return bool(p > n - max((len(factor.levels) for factor in self.absorbed), default=0) > 0)

    @property
    def labels(self) -> pd.Index:
        """`names`, as an index."""
        return _create_index(*self.names).view()

    @property
    def dropped(self) -> list[Any]:
        """The names of the columns that were dropped as collinear or absorbed."""
        return [
            self.encoder.names[j] for j in (self.aliases.dropped_indices if self.aliases else ())
        ]

    @cached_property
    def constant_coef(self) -> Array:
        """The coefficients whose fitted value is 1 in every row, or zeros if there are none."""
        X = self.X
        n, p = X.shape
        if self.absorbed and not self.is_additive:
            return np.zeros(p)
        first_row, last_row = matrices.as_dense(X[[0, -1]])
        for j in np.flatnonzero((first_row == last_row) & (first_row != 0)).tolist():
            if (get_dense_column(X, j) == first_row[j]).all():
                return np.asarray(np.eye(1, p, j)[0] / first_row[j])
        design = UnpenalizedDesign(self.problem, get_smooth_terms(self.encoder))
        if not design.problem.X.shape[1]:
            return np.zeros(p)
        coef = design.expand_coefficients(design.problem.design.solve_least_squares(np.ones(n))[0])
        coef[np.abs(coef) * compute_column_scales(X) < _CONSTANT_TOLERANCE] = 0
        return coef if np.abs(X @ coef - 1).max() < _CONSTANT_TOLERANCE else np.zeros(p)

    @cached_property
    def design_spec(self) -> DesignSpec:
        """The row-free description of the columns, which encodes new data."""
        keys, has_effects = self.rows.keys, self.absorbed and not self.is_additive
        return DesignSpec(
            self.encoder,
            self.absorbed,
            self.nonsingular_problem.design.null_effects if has_effects else (),
            self.aliases,
            self.selected_columns,
            self.rows.weight_names,
            None if keys is None else keys.factor,
            self.rows.auxiliary_sources,
        )

    @property
    def training_rows(self) -> DesignRows:
        """These rows, in the form that ``predict_quantiles`` takes."""
        codes = None if self.rows.keys is None else self.rows.keys.codes
        return DesignRows(
            self.X, self.problem.levels, self.rows.index, None, codes, True, self.auxiliary
        )

    def build_predictor_frame(self) -> pd.DataFrame:
        """Return the variables from which the encoder builds the design."""
        if self.parent is not None:
            return self.parent.build_predictor_frame().iloc[self.parent_rows]
        if self.variables is not None:
            return pd.DataFrame(self.variables)
        X = self.aliases.restore_columns(self.X, self.problem.levels) if self.aliases else self.X
        columns = _create_index(*self.encoder.names)
        return pd.DataFrame(matrices.as_dense(X), columns=columns, copy=False)

    def encode_predictors(self, predictors: pd.DataFrame) -> Array:
        """Return the design matrix for new values of the predictors, ignoring absorbed levels."""
        if self.absorbed:
            return self.encoder.build_design(predictors)[0][:, self.design_spec.fitted_columns]
        rows = self.design_spec.read_rows(predictors)
        return rows.mask_invalid(rows.X)

    def build_frame(self, variables: Mapping[Any, Any]) -> pd.DataFrame:
        """Return ``variables`` and the table's other columns on these rows, text as categories."""
        if self.parent is not None:
            return self.parent.build_frame(variables).iloc[self.parent_rows]
        columns = {}
        table = self.table or containers.Table({}, [])
        for name in table.names:
            # An unused column may have any dtype, and polars accepts only some.
            with suppress(InputError, IndexError):
                column = self.rows.take_rows(containers.as_column(table[name], name))
                is_mixed = (
                    column.dtype.kind == "O"
                    and "mixed" in string_validation.infer_value_type(column)
                )
                if isinstance(name, str) and len(column) == len(self.rows.index) and not is_mixed:
                    columns[name] = column
        frame = pd.DataFrame({**columns, **variables}).set_axis(self.rows.index)
        return frame.astype({name: "category" for name in frame if frame[name].dtype.kind == "O"})


def build_model_data(
    y: Array,
    X: Array,
    encoder: Encoder,
    selection: SelectedRows,
    collinear: str,
    perturb_design: Callable[[], Array] | None = None,
    **fields: Any,
) -> ModelData:
    """Validate an encoded response and design. ``fields`` are passed on to `ModelData`.

    ``perturb_design`` is given if a formula's predictor was rounded to float32.
    """
    check_choice(collinear, "value of collinear", ("raise", "drop", "keep"))
    rows, absorbed, auxiliary = selection
    n, p = X.shape
    if not p and not absorbed:
        raise InputError("X has no columns. For a quantile alone, give it a column of ones.")
    check_size(p, MAX_PENALIZED_COLUMNS, "columns")
    if absorbed:
        check_size(n * (p + len(absorbed)), MAX_CELLS, "cells (rows times columns and factors)")
    require_finite(y[:, None], [encoder.response])
    problem = Problem(X, y, rows.weights, rows.counts, tuple(codes for _, codes in absorbed))
    factors = [factor for factor, _ in absorbed]
    data = ModelData(problem, rows, encoder, factors, auxiliary, collinear, **fields)
    is_large = data.is_wide or p > MAX_COLUMNS
    # With ``by``, collinearity is resolved within each group.
    should_check = rows.keys is None and (
        collinear == "drop" or (collinear == "raise" and not is_large)
    )
    # The check needs the Gram matrix anyway, which is finite only if X is.
    if not (should_check and problem.design.is_dense and np.isfinite(problem.design.J).all()):
        require_finite(X, encoder.names)
    if data.variables is None and p <= MAX_COLUMNS and rounding.has_rounded_column([X]):
        perturb_design = partial(rounding.perturb_rounded_columns, X, np.random.default_rng(0))
    if perturb_design is not None and not is_large and n * p <= MAX_CELLS:
        group_codes = None if rows.keys is None else rows.keys.codes
        problem, errors = rounding.restore_collinearity(problem, perturb_design, group_codes)
        data = replace(data, problem=problem, rounding_errors=errors)
    return (data.resolve_collinearity(collinear) if should_check else data).freeze_arrays()


def read_arrays(
    endog: ColumnLike, exog: MatrixLike, columns: AuxiliaryColumns, missing: str, collinear: str
) -> ModelData:
    """Validate and copy a response and a design matrix."""
    if (
        matrices.should_use_sparse_solver(exog)
        and not columns.absorbed.terms
        and not columns.keys.terms
    ):
        matrix = matrices.as_sparse(exog)
    else:
        shape: tuple[int, ...] = getattr(exog, "shape", ())
        if len(shape) == 2:
            max_columns = MAX_COLUMNS if collinear == "drop" else MAX_PENALIZED_COLUMNS
            matrices.check_shape(shape[0], shape[1], max_columns)
        matrix = matrices.as_matrix(exog, copy=True)
    response = containers.get_column_name(endog, "y")
    y = containers.as_floats(endog, response)
    names = matrix.names or matrices.make_default_names(matrix.values)
    inputs = {"y": endog, "X": matrix}
    missing_masks = {} if matrix.is_finite else find_incomplete_rows(matrix.values, names)
    if response in missing_masks:
        containers.check_row_alignment(inputs)
    missing_masks[response] = np.isnan(y) | missing_masks.get(response, False)
    selection = columns.select_rows(inputs, missing_masks, missing)
    y = selection.rows.take_rows(y).copy()
    X = selection.rows.take_rows(matrix.values)
    if not matrix.names and selection.rows.row_mask is not None:
        names = matrices.make_default_names(X)
    encoder = MatrixEncoder(response, names, by_name=bool(matrix.names))
    return build_model_data(y, X, encoder, selection, collinear)
