"""Integer codes for columns of labels, such as clusters and absorbed factors."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from qrci._data import string_validation
from qrci._data.containers import as_column
from qrci._data.string_validation import Column
from qrci._typing import Array, ColumnLike, TableLike
from qrci.errors import InputError

_DEFAULT_OVERRIDE_HINT = "pass np.ma.masked_less(pd.factorize(column)[0], 0)"


class Labels(NamedTuple):
    """A factorized column. ``codes`` has each row's index into ``levels``, or -1 if missing."""

    codes: Array
    levels: Column


def read_labels(
    values: ColumnLike | TableLike,
    name: str,
    *,
    sort: bool = False,
    override_hint: str = _DEFAULT_OVERRIDE_HINT,
) -> Labels:
    """Factorize a column, and raise for missing-value codes and near-duplicate spellings.

    ``override_hint`` ends those error messages, and states how to keep the labels unchanged.
    """
    column = as_column(values, name)
    if isinstance(column, pd.arrays.NumpyExtensionArray) or column.dtype == np.float16:
        column = np.asarray(column, dtype=float if column.dtype.kind == "f" else None)
    try:
        codes, levels = pd.factorize(column, sort=sort)
    except (TypeError, NotImplementedError) as error:
        raise InputError(
            f"{name} must contain one scalar label per row, all of one type: {error}"
        ) from None
    string_validation.require_exact_identifiers(levels, name)
    if missing_indices := _find_missing_levels(levels, name, override_hint):
        codes = np.where(np.isin(codes, missing_indices), -1, codes)
    return Labels(np.asarray(codes), levels)


def _find_missing_levels(levels: Column, name: str, override_hint: str) -> list[int]:
    """Return the indices of the NaN or blank levels, and validate the other string levels."""
    if levels.dtype.kind == "f":
        # A nullable float array can contain NaN as a non-null value.
        return np.flatnonzero(np.isnan(np.asarray(levels, dtype=float))).tolist()
    if levels.dtype.kind in "biuMm":
        return []
    if string_validation.is_normalized_ascii(labels := np.asarray(levels).tolist()):
        return []
    blank_indices = string_validation.find_blank_levels(labels)
    nonblank_labels = np.delete(np.asarray(levels), blank_indices).tolist()
    if diagnosis := string_validation.describe_missing_codes(nonblank_labels):
        raise InputError(f"{name} {diagnosis} If not, {override_hint}.")
    string_validation.reject_near_duplicate_levels(nonblank_labels, name, override_hint)
    return blank_indices
