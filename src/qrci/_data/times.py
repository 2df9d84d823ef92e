"""Conversion of the ``time`` argument to floats."""

import numpy as np
import pandas as pd

from qrci._data import string_validation
from qrci._data.containers import as_column, as_floats, is_numeric_column
from qrci._typing import Array, ColumnLike, TableLike
from qrci.errors import InputError

# The results of pandas's `infer_dtype` for dates and timestamps in an object column.
_DATETIME_TYPES = ("date", "datetime", "datetime64")


def read_times(values: ColumnLike | TableLike) -> Array:
    """Return numbers, dates, periods or ordered categories as floats, with NaN if missing."""
    if isinstance(values, str):
        raise InputError(
            f"time={values!r} is a column name, which requires from_formula. Pass the column's "
            "values instead."
        )
    column = as_column(values, "time")
    if isinstance(column, pd.Categorical):
        levels = string_validation.get_distinct_values(column)
        if diagnosis := string_validation.describe_labelled_codes(levels):
            raise InputError(f"time {diagnosis}")
        if column.ordered:
            return np.asarray(np.where(column.codes < 0, np.nan, column.codes))
        return np.asarray(np.append(read_times(column.categories), np.nan)[column.codes])
    if isinstance(column.dtype, pd.PeriodDtype):
        return np.where(column.isna(), np.nan, column.asi8)
    if column.dtype.kind == "m":
        return np.asarray(pd.to_timedelta(column).total_seconds(), dtype=float)
    if column.dtype.kind == "M" or string_validation.infer_value_type(column) in _DATETIME_TYPES:
        timestamps = pd.DatetimeIndex(pd.to_datetime(column, utc=True))
        return np.asarray((timestamps - timestamps.min()) / pd.Timedelta(1, "s"), dtype=float)
    if not is_numeric_column(column):
        value_type = string_validation.infer_value_type(column)
        raise InputError(
            f"time contains {value_type} values, whose chronological order "
            "is unknown. Convert it with pd.to_datetime, or pass numbers or an ordered categorical."
        )
    times = as_floats(column, "time")
    if infinite_count := np.count_nonzero(np.isinf(times)):
        raise InputError(
            f"time is infinite in {infinite_count:,} of {len(times):,} rows. Correct or drop those "
            "rows."
        )
    return times
