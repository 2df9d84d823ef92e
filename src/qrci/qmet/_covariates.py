"""The ``given`` covariates, encoded as the design of the null model, which has no predictor."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable

from qrci._data import string_validation
from qrci._data.absorbed import AbsorbedFactor, build_absorbed_factor
from qrci._data.auxiliary_columns import SelectedRows
from qrci._data.containers import (
    LabelledMatrix,
    Table,
    as_column,
    as_floats,
    as_table,
    get_row_index,
    is_numeric_column,
)
from qrci._data.design_spec import DesignRows, DesignSpec
from qrci._data.encoder import MatrixEncoder
from qrci._data.labels import Labels, read_labels
from qrci._data.matrices import as_matrix, check_shape
from qrci._data.model_data import ModelData, build_model_data
from qrci._data.row_selection import RowSelection
from qrci._typing import Array, MatrixLike, TermsLike
from qrci._validation import format_items, suggest_choices
from qrci.errors import CollinearityError, InputError

# The labels of some columns of X, or the covariates' values.
type CovariatesLike = TermsLike | MatrixLike | None

# The null model's residual degrees of freedom, below which no predictor can be tested.
MIN_RESIDUAL_DF = 4


def find_covariate_indices(given: Any, labels: pd.Index, row_count: int) -> list[int] | None:
    """Return the indices of the columns of X that ``given`` names, or None if it contains values.

    A list of ``row_count`` items contains values, since that many covariates could not be fitted.
    """
    if given is None:
        return []
    if np.isscalar(given) or (isinstance(given, tuple) and given in labels.tolist()):
        given = [given]
    is_name_array = isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "OU"
    is_collection = is_name_array or isinstance(given, list | tuple | set | pd.Index)
    if not is_collection or len(given) == row_count:
        return None
    names = sorted(given, key=str) if isinstance(given, set) else list(given)
    if not all(map(is_hashable, names)):
        raise InputError(
            f"given is a list of {len(names)} columns of values. Combine them in one data frame or "
            "matrix."
        )
    if unknown := [name for name in names if name not in labels]:
        raise InputError(
            f"given names {format_items(unknown, 3)}, not a column of X."
            f"{suggest_choices(unknown[0], labels)} To pass values, use an array, a data frame, "
            "or a list with one for each row."
        )
    return [labels.get_loc(name) for name in dict.fromkeys(names)]


def split_columns(
    given: Any, names: list[Any] | None = None
) -> tuple[dict[Any, Any], LabelledMatrix]:
    """Return the columns of a table, a matrix or a series, and its length, index and names.

    If the input has named columns, only those in ``names`` are returned.
    """
    if (table := as_table(given)) is not None:
        table.require_columns(names or [], "The new data")
        columns, index = table.select_columns(table.names if names is None else names)
        columns = {name: as_column(column, name) for name, column in columns.items()}
        return columns, LabelledMatrix(np.empty((len(table), 0)), list(columns), index)
    if np.ndim(given) == 1:
        column = as_column(given, "given")
        name = getattr(given, "name", None)
        if names is not None and name:
            Table({}, [name]).require_columns(names, "The new data")
        matrix = LabelledMatrix(column, [name] if name else None, get_row_index(given))
        return {name or "given": column}, matrix
    matrix = as_matrix(given, "given")
    return dict(enumerate(matrix.values.T)), matrix


def parse_covariate(column: Any, name: Hashable) -> Array | Labels:
    """Return a column as floats or as labels. Raise for text that looks like numbers or dates."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        if is_numeric_column(column) or string_validation.infer_value_type(column) != "string":
            return as_floats(column, name)
        distinct_values = string_validation.get_distinct_values(column)
        if reason := string_validation.diagnose_string_column(distinct_values):
            raise InputError(
                f"{name!r} {reason} For a dummy for each value, use .astype('category')."
            )
    hint = "pass its dummies, from pd.get_dummies"
    return read_labels(column, repr(name), sort=True, override_hint=hint)


def find_missing_covariates(columns: Mapping[Hashable, Array | Labels]) -> dict[str, Array]:
    """Return each covariate's mask of missing values, by its label in messages."""
    return {
        _format_label(name): column.codes < 0 if isinstance(column, Labels) else np.isnan(column)
        for name, column in columns.items()
    }


class CovariateSpec(NamedTuple):
    """Builds the null model's design for new rows. ``factors`` are the categorical covariates."""

    names: list[Hashable]
    factors: dict[Hashable, AbsorbedFactor]
    design_spec: DesignSpec

    def encode_rows(self, columns: Mapping[Any, Any], index: pd.Index) -> DesignRows:
        """Return the design for new ``columns``, which are in the order of ``names``."""
        if len(columns) != len(self.names):
            raise InputError(
                f"given must have the {len(self.names)} covariates that forward_select received; "
                f"got {len(columns)}."
            )
        values = {
            name: self.factors[name].encode_levels({name: x})
            if name in self.factors
            else as_floats(x, name)
            for name, x in zip(self.names, columns.values(), strict=True)
        }
        return self.design_spec.read_rows(_build_design_table(values, self.factors, index))


def build_null_model(
    response: Array, columns: Mapping[Hashable, Array | Labels], rows: RowSelection
) -> tuple[ModelData, CovariateSpec]:
    """Return the validated data of the null model on ``rows``, and its encoding of new rows.

    The rows are selected first, because a level that occurs only in dropped rows gets no dummy.
    """
    values, factors = dict[Hashable, Array](), dict[Hashable, AbsorbedFactor]()
    for name, column in columns.items():
        if isinstance(column, Labels):
            labels = Labels(rows.take_rows(column.codes), column.levels)
            factors[name], values[name] = build_absorbed_factor([name], [labels])
        else:
            values[name] = rows.take_rows(column)
    design = _build_design_table(values, factors, rows.index)
    if len(rows.index) < (min_row_count := len(design.names) + MIN_RESIDUAL_DF):
        raise InputError(
            f"There are too few rows: {len(rows.index):,}. The intercept and given require at "
            f"least {min_row_count:,}."
        )
    X = np.column_stack([design[name] for name in design.names])
    encoder = MatrixEncoder("y", design.names, by_name=True)
    # An intercept alone needs no rank check, which "keep" skips.
    collinear = "drop" if columns else "keep"
    y = rows.take_rows(response).copy()
    data = build_model_data(y, X, encoder, SelectedRows(rows, [], {}), collinear)
    if data.dropped:
        raise CollinearityError(
            f"{format_items(data.dropped)} is collinear with the other covariates or with the "
            "intercept, which is added automatically. Remove it from given."
        )
    return data, CovariateSpec(list(columns), factors, data.design_spec)


def _build_design_table(
    values: Mapping[Hashable, Array], factors: Mapping[Hashable, AbsorbedFactor], index: pd.Index
) -> Table:
    """Return an intercept, the numeric covariates, and dummies for all but each first level.

    The ``values`` of a factor are its level codes, with -1 for a missing value.
    """
    columns = {"Intercept": np.ones(len(index))}
    for name, x in values.items():
        label = _format_label(name)
        if name not in factors:
            columns[label] = x
            continue
        levels = factors[name].levels.tolist()
        check_shape(len(x), len(levels))
        for code, level in enumerate(levels[1:], 1):
            columns[f"{label} == {level!r}"] = np.where(x < 0, np.nan, x == code)
    return Table(columns, list(columns), index)


def _format_label(name: Hashable) -> str:
    return "given" if name == "given" else f"given[{name!r}]"
