"""Adapters for input containers: data frames, series, dicts and arrays of any library."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy import narwhals.stable.v2 as nw

from qrci._data import string_validation
from qrci._data.string_validation import Column
from qrci._typing import Array, ColumnLike, TableLike
from qrci._validation import format_items, suggest_choices
from qrci.errors import InputError

# The results of pandas's `infer_dtype` that convert to floats.
_REAL_VALUE_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
# These are read without importing narwhals.
_NATIVE_COLUMN_TYPES = (
    np.ndarray,
    pd.Series,
    pd.Index,
    pd.api.extensions.ExtensionArray,
    list,
    tuple,
)
_READER_BY_SUFFIX = {
    ".bed": "bed_reader.open_bed(path).read(), from the bed-reader package",
    ".vcf": "allel.read_vcf(path), from the scikit-allel package",
    ".npy": "np.load(path, mmap_mode='r')",
    ".dta": "pd.read_stata(path)",
    ".parquet": "pd.read_parquet(path)",
    ".xlsx": "pd.read_excel(path)",
}
# The number of inputs whose lengths an error message lists.
_MAX_LISTED_INPUTS = 20


class Table:
    """Named columns, each converted on access. The base class wraps a mapping.

    Attributes
    ----------
    names : list
        The column names.
    index : Index or None
        The row labels, if the table has an index that all its columns share.
    """

    def __init__(self, data: Any, names: Sequence[Hashable], index: pd.Index | None = None) -> None:
        self.data = data
        self.names = list(names)
        self.index = index

    @property
    def variables(self) -> list[Any]:
        """The valid keys: the column names, and any index levels or coordinates."""
        return self.names

    def __len__(self) -> int:
        columns = (self[name] for name in self.names)
        return next((len(column) for column in columns if not is_scalar(column)), 1)

    def __getitem__(self, name: Hashable) -> Any:
        return self.data[name]

    def require_columns(
        self, names: Sequence[Hashable], subject: str = "The data", suffix: str = ""
    ) -> None:
        """Raise unless all ``names`` exist. ``subject`` and ``suffix`` are message text."""
        available = set(self.variables)
        if missing_names := [name for name in names if name not in available]:
            advice = suggest_choices(missing_names[0], self.variables)
            raise InputError(
                f"{subject} have no column {format_items(missing_names)}{suffix}.{advice}"
            )

    def select_columns(self, names: Sequence[Hashable]) -> tuple[dict[Any, Any], pd.Index | None]:
        """Return the columns ``names``, with scalars broadcast, and their common index."""
        columns = {name: self[name] for name in names}
        vectors = {name: column for name, column in columns.items() if not is_scalar(column)}
        n, index = check_row_alignment(vectors) if vectors else (len(self), None)
        columns |= {name: [column] * n for name, column in columns.items() if name not in vectors}
        return columns, index if self.index is None else self.index

    def to_float_matrix(
        self, names: Sequence[Hashable], copy: bool
    ) -> tuple[Array, pd.Index | None]:
        """Return the columns ``names`` as a float matrix, and their index."""
        columns, index = self.select_columns(names)
        arrays = [as_floats(column, name) for name, column in columns.items()]
        return (np.array(arrays).T if arrays else np.empty((len(self), 0))), index

    def read_float_column(self, name: Hashable) -> Array:
        """Return one column as floats, with a scalar broadcast to every row."""
        return as_floats(self.select_columns([name])[0][name], name)

    def take_snapshot(self) -> Table:
        """Return a shallow copy, which later column assignments do not affect."""
        return Table({name: self[name] for name in self.names}, self.names, self.index)


class _PandasTable(Table):
    """A pandas DataFrame. The named levels of its index are also variables."""

    def __init__(self, data: pd.DataFrame) -> None:
        super().__init__(data, data.columns.tolist(), data.index)

    @property
    def variables(self) -> list[Any]:
        level_names = (name for name in self.data.index.names if name is not None)
        return self.names + [name for name in level_names if name not in self.names]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, name: Hashable) -> Any:
        if name not in self.data.columns:
            return self.data.index.get_level_values(name)
        if (column := self.data[name]).ndim > 1:
            raise _make_duplicate_name_error(name)
        return column

    def to_float_matrix(
        self, names: Sequence[Hashable], copy: bool
    ) -> tuple[Array, pd.Index | None]:
        data = self.data
        if (
            names == self.names
            and data.columns.is_unique
            and all(map(is_real_numpy_dtype, set(data.dtypes)))
        ):
            return data.to_numpy(dtype=float, copy=copy), self.index
        return super().to_float_matrix(names, copy)

    def take_snapshot(self) -> Table:
        return _PandasTable(self.data.copy(deep=False))


class _XarrayTable(Table):
    """An xarray Dataset. Its coordinates are also variables."""

    @property
    def variables(self) -> list[Any]:
        return [*self.names, *self.data.coords]


class _NarwhalsTable(Table):
    """A data frame of polars, pyarrow or another library that narwhals supports."""

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, name: Hashable) -> Any:
        return _from_narwhals(self.data.get_column(name))

    def take_snapshot(self) -> Table:
        return _NarwhalsTable(self.data.clone(), self.names)


def is_scalar(value: object) -> bool:
    """Return whether ``value`` is a scalar or a 0-dimensional array."""
    return bool(pd.api.types.is_scalar(value) or getattr(value, "shape", None) == ())


def is_real_numpy_dtype(dtype: object) -> bool:
    """Return whether ``dtype`` is a numpy boolean, integer or float dtype."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _get_library_name(data: object) -> str:
    return type(data).__module__.partition(".")[0]


def _wrap_with_narwhals(data: object) -> Any:
    """Return ``data`` as an eager narwhals frame or series, or None if it is unsupported."""
    if _get_library_name(data) == "pyarrow" and hasattr(data, "schema"):
        return nw.from_arrow(data, backend="pyarrow")
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        return wrapped.collect()
    return None if wrapped is data else wrapped


def _from_narwhals(series: nw.Series[Any]) -> Column:
    """Return a series as a numpy or pandas array, preserving integers and category order."""
    dtype_name = type(series.dtype).__name__
    if series.dtype.is_integer() and series.null_count():
        return pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    if dtype_name == "Categorical" and series.implementation.is_pyarrow():
        return series.to_native().to_pandas().array
    if dtype_name == "Enum":
        return pd.Categorical(series.to_numpy(), series.cat.get_categories().to_list())
    return pd.Categorical(series.to_list()) if dtype_name == "Categorical" else series.to_numpy()


def as_table(data: Any) -> Table | None:
    """Return ``data`` as a table if it has named columns, and otherwise None."""
    if isinstance(data, Table):
        return data
    if isinstance(data, pd.DataFrame):
        return _PandasTable(data)
    if _get_library_name(data) == "xarray":
        if isinstance(data, Mapping):
            return _XarrayTable(data, list(data))
        if data.ndim != 2 or data.dims[1] not in data.indexes:
            return None
        table = _PandasTable(data.to_pandas())
        if get_row_index(data) is None:
            return _make_table_from_array(table.names, data.values)
        return table
    if isinstance(data, Mapping):
        return Table(data, list(data))
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        names = list(dict.fromkeys(name for row in data for name in row))
        return Table({name: [row.get(name) for row in data] for name in names}, names)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return Table(data, data.dtype.names)
    if isinstance(data, np.ndarray) and (design_info := getattr(data, "design_info", None)):
        return _make_table_from_array(design_info.column_names, np.asarray(data))
    if isinstance(data, _NATIVE_COLUMN_TYPES) or not hasattr(
        frame := _wrap_with_narwhals(data), "columns"
    ):
        return None
    return _NarwhalsTable(frame, frame.columns)


def _make_table_from_array(names: list[Any], X: Array) -> Table:
    if len(set(names)) < len(names):
        raise _make_duplicate_name_error(next(name for name in names if names.count(name) > 1))
    return Table(dict(zip(names, X.T, strict=True)), names)


def _make_duplicate_name_error(name: Hashable) -> InputError:
    return InputError(f"The column name {name!r} appears more than once. Make the names unique.")


def as_row(data: Any) -> Any:
    """Return a labelled series as a data frame of one row, and any other input unchanged."""
    if len(getattr(data, "shape", ())) != 1 or (labels := get_row_index(data)) is None:
        return data
    return pd.DataFrame([np.asarray(data)], columns=labels, index=[data.name or 0]).infer_objects()


def reject_path(data: object, parameter: str) -> None:
    """Raise if ``data`` is a file path, and name a reader for its format."""
    if not isinstance(data, str | PurePath):
        return
    readers = (
        _READER_BY_SUFFIX[suffix]
        for suffix in PurePath(data).suffixes
        if suffix in _READER_BY_SUFFIX
    )
    reader = next(readers, "pd.read_csv(path)")
    raise InputError(
        f"{parameter} must contain values; got the path or name {str(data)!r}. Read the file "
        f"first, with {reader}."
    )


def require_table(data: object) -> Table:
    """Return ``data`` as a table, and raise if it has no named columns."""
    reject_path(data, "data")
    if (table := as_table(data)) is None:
        raise InputError(
            f"data must have named columns; got {type(data).__name__}. Pass a data frame or a dict."
        )
    return table


def get_row_index(data: Any) -> pd.Index | None:
    """Return the row labels, or None for a container that has none."""
    if isinstance(data, pd.Series | pd.DataFrame | Table | LabelledMatrix):
        return data.index
    is_xarray = _get_library_name(data) == "xarray"
    return data.indexes.get(data.dims[0]) if is_xarray and data.ndim else None


def check_row_alignment(inputs: Mapping[Any, object]) -> tuple[int, pd.Index | None]:
    """Return the row count and the index, if any, and raise unless all ``inputs`` share them."""
    inputs = {name: values for name, values in inputs.items() if values is not None}
    lengths = {name: _count_rows(values) for name, values in inputs.items()}
    if len(set(lengths.values())) > 1 or None in lengths.values():
        listed = list(lengths.items())[:_MAX_LISTED_INPUTS]
        sizes = ", ".join(f"{name} has {'no length' if n is None else n}" for name, n in listed)
        raise InputError(f"All inputs must have the same number of rows, but {sizes}.")
    first_name, index = None, None
    for name, values in inputs.items():
        input_index = get_row_index(values)
        if index is None:
            first_name, index = name, input_index
        elif input_index is not None and not input_index.equals(index):
            raise InputError(
                f"{first_name} and {name} have different indexes. Align them with "
                ".loc[other.index]. If their rows are already in the same order, pass "
                ".to_numpy() for one."
            )
    return max((n or 0 for n in lengths.values()), default=0), index


def _count_rows(values: object) -> int | None:
    if isinstance(values, LabelledMatrix):
        return int(values.values.shape[0])
    return len(values) if hasattr(values, "__len__") and not is_scalar(values) else None


def get_common_index(inputs: Mapping[Any, object]) -> pd.Index:
    """Return the index that ``inputs`` share, or a RangeIndex if none has an index."""
    n, index = check_row_alignment(inputs)
    return pd.RangeIndex(n) if index is None else index


def get_column_name(column: object, default: str) -> str:
    """Return the name of a series or of a one-column table, or ``default`` if it has none."""
    table = as_table(column)
    name = getattr(column, "name", None) if table is None else next(iter(table.names), None)
    return default if name is None or name == "" else str(name)


def as_column(values: ColumnLike | TableLike, name: Hashable) -> Any:
    """Return one column as a numpy or pandas array, preserving the type of its values."""
    column = _to_array(values, name)
    if column.dtype.kind != "O" or not string_validation.infer_value_type(column).startswith(
        "mixed"
    ):
        return column
    # pd.read_stata(convert_missing=True) mixes these objects with the numbers.
    is_missing_code = [isinstance(value, pd.io.stata.StataMissingValue) for value in column]
    return pd.Series(column).mask(is_missing_code).array if any(is_missing_code) else column


def _to_array(values: Any, name: Hashable) -> Any:
    if isinstance(values, pd.MultiIndex):
        raise InputError(
            f"{name!r} must be one column; got a MultiIndex with {values.nlevels} levels. Select "
            "one with .get_level_values()."
        )
    if isinstance(values, pd.Series | pd.Index):
        return values.to_numpy() if is_real_numpy_dtype(values.dtype) else values.array
    if type(values) is np.ndarray and values.ndim == 1 and is_real_numpy_dtype(values.dtype):
        return values
    if (table := as_table(values)) is not None:
        if len(table.names) != 1:
            raise InputError(f"{name!r} must be one column; got {len(table.names)} columns.")
        return as_column(table[table.names[0]], name)
    if _get_library_name(values) == "pyarrow" and hasattr(values, "type"):
        return pd.arrays.ArrowExtensionArray(values)
    if not isinstance(values, _NATIVE_COLUMN_TYPES):
        series = _wrap_with_narwhals(values)
        values = np.asarray(values) if series is None else _from_narwhals(series)
    if isinstance(values, list | tuple):
        # With dtype object, integers stay exact in a list with None, and 1 is distinct from "1".
        values = np.array(values, dtype=object)
    if values.ndim == 2 and values.shape[1] == 1:
        values = np.ravel(values)
    if values.ndim != 1:
        raise InputError(f"{name!r} must be one column; got an array of shape {values.shape}.")
    column = pd.Series(values, copy=False)
    return column.to_numpy() if is_real_numpy_dtype(column.dtype) else column.array


def is_numeric_column(column: Column) -> bool:
    """Return whether a non-categorical column contains real numbers, even as objects."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return (
        column.dtype.kind in "biuf"
        or string_validation.infer_value_type(column) in _REAL_VALUE_TYPES
    )


def as_floats(values: ColumnLike | TableLike, name: Hashable) -> Array:
    """Return one column as floats, with NaN where it is missing. The result may be a view."""
    column = as_column(values, name)
    if is_real_numpy_dtype(column.dtype):
        return np.asarray(column, dtype=float)
    if not is_numeric_column(column):
        diagnosis = string_validation.describe_non_numeric_column(column)
        raise InputError(f"{name!r} must contain real numbers, but it {diagnosis}")
    if column.dtype.kind not in "biuf":
        return np.where(pd.isna(column), np.nan, np.asarray(column, dtype=object)).astype(float)
    floats: Array = column.to_numpy(dtype=float, na_value=np.nan)
    return floats


def find_missing_rows(column: Column) -> Array:
    """Return the mask of missing values, including blank strings and NaN in nullable floats."""
    if column.dtype.kind == "f":
        return np.isnan(as_floats(column, ""))
    is_null = np.asarray(pd.isna(column))
    if column.dtype.kind in "biuMm":
        return is_null
    return np.asarray(is_null | string_validation.find_blank_rows(column))


class LabelledMatrix(NamedTuple):
    """A dense or sparse float matrix, with its column names and row index if the input had them.

    ``is_finite`` is true if the values are already known to be finite.
    """

    values: Any
    names: list[Any] | None
    index: pd.Index | None  # type: ignore[assignment]
    is_finite: bool = False


def as_columns(values: object, parameter: str) -> dict[Any, Any]:
    """Return one or more columns by name. Unnamed ones are numbered, as in ``absorb[0]``."""
    if (table := as_table(values)) is not None:
        return {name: table[name] for name in table.names}
    if isinstance(values, list | tuple) and len(values) and not is_scalar(values[0]):
        columns = list(values)
    elif isinstance(values, np.ndarray) and values.ndim == 2:
        columns = list(values.T)
    else:
        return {get_column_name(values, parameter): values}
    names = [get_column_name(column, f"{parameter}[{k}]") for k, column in enumerate(columns)]
    if len(set(names)) < len(names):
        names = [f"{parameter}[{k}]" for k in range(len(columns))]
    return dict(zip(names, columns, strict=True))
