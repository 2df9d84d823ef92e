"""A formula's variables, in the dtypes that its terms receive in training and in prediction."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from qrci._data import string_validation
from qrci._data.containers import (
    as_column,
    as_floats,
    as_row,
    find_missing_rows,
    is_numeric_column,
    require_table,
)
from qrci._formula.consistency_check import Columns
from qrci._formula.factor import require_known_levels
from qrci._typing import Array, TableLike
from qrci.errors import InputError


def read_new_variables(data: TableLike, names: list[Any]) -> tuple[Columns, pd.Index, Array]:
    """Return the columns ``names`` of new data, their index, and the mask of complete rows."""
    table = require_table(as_row(data))
    table.require_columns(names, "The new data")
    columns, index = table.select_columns(names)
    columns = {name: as_column(x, name) for name, x in columns.items()}
    is_complete = np.ones(len(next(iter(columns.values()), table)), dtype=bool)
    for column in columns.values():
        is_complete &= ~find_missing_rows(column)
    return columns, pd.RangeIndex(len(is_complete)) if index is None else index, is_complete


def normalize_dtype(column: Any) -> Any:
    """Copy a complete column, with numbers as float64, int64, uint64 or bool."""
    if column.dtype.kind == "f":
        return np.array(column, dtype=float)
    if is_numeric_column(column):
        kind = string_validation.infer_value_type(column)
        if kind == "integer" and column.dtype.kind != "i" and int(column.max()) >= 2**63:
            return np.array(column, dtype=np.uint64 if int(column.max()) < 2**64 else float)
        return np.array(column, dtype={"integer": np.int64, "boolean": bool}.get(kind, float))
    if isinstance(column, pd.Categorical) and string_validation.describe_labelled_codes(
        column.categories.tolist()
    ):
        # If ordered, the label "Refused" would compare as greater than every number.
        column = column.as_unordered()
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind not in "Mm":
        column = column.to_numpy(dtype=object)
    return pd.Series(column, copy=True).infer_objects().array


def cast_to_training_dtype(training_column: Any, column: Any, name: Hashable) -> Any:
    """Cast a new ``column`` to the dtype kind of ``training_column``."""
    if isinstance(training_column, pd.Categorical):
        column = pd.Categorical(column).remove_unused_categories()
        require_known_levels(column.categories, training_column.categories, name)
        return column.set_categories(training_column.categories, ordered=training_column.ordered)
    if isinstance(column, pd.Categorical):
        column = normalize_dtype(as_column(np.asarray(column), name))
    if training_column.dtype.kind == "b":
        if not is_numeric_column(column) or not np.isin(column, [0, 1]).all():
            raise InputError(f"{name!r} was True or False in the fit, but now has other values.")
        return column.astype(bool)
    if training_column.dtype.kind not in "iuf" or column.dtype.kind == training_column.dtype.kind:
        return column
    if training_column.dtype.kind == "u" and column.dtype.kind == "i" and column.min() >= 0:
        return column.astype(np.uint64)
    column = as_floats(column, name)
    is_integral = (np.abs(column) < 2**53).all() and not (column % 1).any()
    return column.astype(np.int64) if training_column.dtype.kind == "i" and is_integral else column
