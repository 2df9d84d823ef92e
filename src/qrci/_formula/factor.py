"""One factor of a formula: evaluation of its code, and its type, numeric or categorical."""

from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from qrci._data import string_validation
from qrci._data.containers import as_column, as_floats, is_numeric_column, is_scalar
from qrci._data.matrices import as_matrix
from qrci._formula.consistency_check import INDEX_KEY, Columns, ReferenceRows
from qrci._formula.parser import OPERATOR_FUNCTIONS, Expression
from qrci._formula.transforms import is_stateful_transform
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InputError

_INCONSISTENT_TERM_MESSAGE = (
    "The term {!r} cannot predict: its value for a row depends on the other rows, or on state that "
    "has changed since the fit. Use a stateful transform, such as center(x) for x - x.mean(), or "
    "standardize, poly, bs or ns. Otherwise write the term with constants, or compute it as a "
    "column before the fit."
)


class StatefulTransformCall:
    """One call to a stateful transform in a factor's code. The first invocation trains it."""

    def __init__(self, function: Any) -> None:
        self.transform_class = function.__patsy_stateful_transform__
        self.transform: Any = None

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.transform is None:
            transform = self.transform_class()
            transform.memorize_chunk(*args, **options)
            transform.memorize_finish()
            self.transform = transform
        return self.transform.transform(*args, **options)


class Factor:
    """A factor's compiled code, and the state that it acquires in training.

    Its values are floats (a vector or a matrix), booleans, or a Categorical with a ``contrast``.

    Attributes
    ----------
    variable_names : list
        The columns that the code reads.
    levels : Index or None
        The levels that occurred in training, if the factor is categorical.
    """

    def __init__(
        self, expression: Expression, constants: Mapping[Any, Any], functions: Mapping[str, Any]
    ) -> None:
        self.expression, self.code = expression, expression.code
        self.variable_names = [name for name in expression.value_names if name not in constants]
        self._globals: dict[str, Any] = {"__name__": __name__, **OPERATOR_FUNCTIONS}
        for i, name in enumerate(expression.value_names):
            if name in constants:
                self._globals[f"_{i}"] = constants[name]
        for i, name in enumerate(expression.function_names):
            is_stateful = is_stateful_transform(function := functions[name])
            self._globals[f"_f{i}"] = StatefulTransformCall(function) if is_stateful else function
        self.is_boolean = False
        self.levels: pd.Index | None = None
        self.contrast: Any = None

    @property
    def transform_calls(self) -> list[StatefulTransformCall]:
        """The calls to stateful transforms, in source order."""
        return [call for call in self._globals.values() if isinstance(call, StatefulTransformCall)]

    def fit_transform(self, columns: Columns) -> Any:
        """Set the factor's type, levels and transforms from ``columns``, and return its values."""
        values, declaration = self._evaluate_with_declaration(columns)
        row_count = len(columns[INDEX_KEY])
        if len(values) != row_count:
            raise InputError(
                f"The term {self.code!r} returns {len(values):,} values for {row_count:,} rows."
            )
        if isinstance(values, np.ndarray):
            self.is_boolean = values.dtype == bool
            return values
        categorical, declared_levels = pd.Categorical(values), None
        if declaration is not None:
            self.contrast, declared_levels = declaration.contrast, declaration.levels
        if declared_levels is not None:
            categorical = categorical.set_categories(declared_levels)
        if count := np.count_nonzero(categorical.codes < 0):
            raise InputError(
                f"The term {self.code!r} has {count:,} values that are missing or outside its "
                f"levels {format_items(categorical.categories)}. Correct or drop those rows."
            )
        self.levels = categorical.categories[np.flatnonzero(np.bincount(categorical.codes))]
        if declaration is None:
            self._check_labels(self.levels, has_category_dtype=isinstance(values, pd.Categorical))
        if declared_levels is None:
            advice = "list them all, as in C(g, levels=[...])"
            string_validation.require_exact_identifiers(self.levels, repr(self.code))
            string_validation.reject_near_duplicate_levels(
                self.levels.tolist(), repr(self.code), advice
            )
        self._check_reference_level(self.levels)
        return self._attach_contrast(categorical)

    def select_reference_rows(self, columns: Columns, values: Any) -> ReferenceRows | None:
        """Return the training rows that `predict` checks; None if the code is a column name."""
        if self.expression.is_name:
            return None
        return ReferenceRows.from_training_values(
            {key: columns[key] for key in (INDEX_KEY, *self.variable_names)}, values
        )

    def predict(
        self, columns: Columns, reference_rows: ReferenceRows | None
    ) -> tuple[Any, Array | bool]:
        """Return the values for new rows, and the mask of rows whose category is undefined."""
        if reference_rows is None:
            values = self._evaluate_new_rows(columns)
        else:
            message = _INCONSISTENT_TERM_MESSAGE.format(self.code)
            if not self.variable_names:
                raise InputError(message)
            values = reference_rows.evaluate_checked(self._evaluate_new_rows, columns, message)
        if self.levels is None:
            return self._cast_to_training_type(values), False
        categorical = pd.Categorical(values).remove_unused_categories()
        require_known_levels(categorical.categories, self.levels, self.code)
        filled = categorical.set_categories(self.levels).fillna(self.levels[0])
        return self._attach_contrast(filled), categorical.codes < 0

    def _cast_to_training_type(self, values: Any) -> Any:
        """Return booleans or floats, as in training. A sum of booleans can evaluate to either."""
        if values.dtype == (bool if self.is_boolean else float):
            return values
        if self.is_boolean:
            raise InputError(
                f"{self.code!r} was True or False in the fit, but now has the dtype {values.dtype}."
            )
        return as_floats(values, self.code)

    def _attach_contrast(self, categorical: pd.Categorical) -> pd.Categorical:
        categorical = categorical.set_categories(self.levels)
        categorical.contrast = self.contrast
        return categorical

    def _evaluate_new_rows(self, columns: Columns) -> Any:
        values, declaration = self._evaluate_with_declaration(columns)
        if declaration is not None and self.contrast is None:
            # A factor from a saved file was never trained, so its contrast is first known here.
            self.contrast = declaration.contrast
        return values

    def _evaluate_with_declaration(self, columns: Columns) -> tuple[Any, Any]:
        """Return the values, and the object that ``C()`` returned or None.

        Numeric and boolean values are a numpy array, and all others a pandas array.
        """
        is_name = self.expression.is_name
        result = columns[self.variable_names[0]] if is_name else self._evaluate_exactly(columns)
        declaration = result if hasattr(result, "contrast") else None
        result = result if declaration is None else declaration.data
        if not is_name and not self.expression.lookup_tables:
            self._check_row_order(result, columns[INDEX_KEY])
        if declaration is not None:
            return pd.Series(as_column(result, self.code), copy=False).array, declaration
        if is_scalar(result):
            raise InputError(
                f"{self.code!r} is not a column of the data: it evaluates to the scalar "
                f"{result!r:.60}, not to one value for each row."
            )
        if np.ndim(result) == 2:
            return as_matrix(result).values, None
        column = as_column(result, self.code)
        if not is_numeric_column(column):
            return column, None
        return (column if column.dtype == bool else as_floats(column, self.code)), None

    def _evaluate_exactly(self, columns: Columns) -> Any:
        """Evaluate the code, with integer and boolean columns in a dtype that gives a true result.

        In their native dtypes, powers overflow and booleans add by logical or. As floats, integers
        round above 2**53, print as "1.0", and do not support ``k & 1``. So the code runs in both
        dtypes. If the results differ, Python's integers decide, which are exact but slow.
        """
        integers = [x for name in self.variable_names if (x := columns[name]).dtype.kind in "biu"]
        if not integers:
            return self._evaluate_as(columns, None)
        is_large = any(max(int(x.max()), -int(x.min())) > 2**53 for x in integers)
        # The first successful evaluation trains the transforms, so it must not overflow.
        widened = self._try_evaluate_as(columns, object) if is_large else None
        widened = self._try_evaluate_as(columns, float) if widened is None else widened
        if widened is None or hasattr(widened, "contrast") or not _is_numeric(widened):
            return self._evaluate_as(columns, None)
        if is_large or np.ndim(widened) != 1:
            return widened
        native = self._try_evaluate_as(columns, None)
        is_native_correct = native is not None and (
            _is_numerically_equal(native, widened)
            or _is_numerically_equal(native, self._try_evaluate_as(columns, object))
        )
        return native if is_native_correct else widened

    def _try_evaluate_as(self, columns: Columns, dtype: type | None) -> Any:
        try:
            return self._evaluate_as(columns, dtype)
        except InputError:
            return None

    def _evaluate_as(self, columns: Columns, dtype: type | None) -> Any:
        """Evaluate the code, with integer and boolean columns cast to ``dtype`` if it is given."""
        scope = dict(self._globals)
        for i, name in enumerate(self.expression.value_names):
            if name in self.variable_names:
                x = columns[name]
                # Always a copy, since the code might modify its input.
                x = x.astype(dtype) if dtype and x.dtype.kind in "biu" else x.copy()
                scope[f"_{i}"] = pd.Series(x, columns[INDEX_KEY], name=name, copy=False)
        try:
            with np.errstate(all="ignore"):
                return eval(self.expression.bytecode, scope)
        except Warning:
            raise
        except Exception as error:
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            for name in self.variable_names:
                levels = getattr(columns[name], "categories", pd.Index([])).tolist()
                if diagnosis := string_validation.describe_labelled_codes(levels):
                    cause = f"{cause}. {name!r} {diagnosis}"
            raise InputError(f"The term {self.code!r} cannot be computed. {cause}") from error

    def _check_row_order(self, result: Any, index: pd.Index) -> None:
        """Raise if the index of ``result`` is a permutation of ``index``."""
        if not isinstance(result, pd.Series | pd.DataFrame) or len(result) != len(index):
            return
        # groupby().apply() prepends the group keys as index levels.
        labels = result.index.droplevel(list(range(result.index.nlevels - index.nlevels)))
        if not labels.equals(index) and labels.isin(index).all():
            raise InputError(
                f"The term {self.code!r} returns an index in another order than the data's. "
                "Compute it as a column first, so that pandas aligns it. If the values are in the "
                "right order and only the index is wrong, end the term with .to_numpy()."
            )

    def _check_labels(self, levels: pd.Index, *, has_category_dtype: bool) -> None:
        """Raise if the levels of a factor without ``C()`` may be misread numbers or dates."""
        labels, kind = levels.tolist(), string_validation.infer_value_type(levels)
        if has_category_dtype:
            diagnosis = string_validation.describe_labelled_codes(labels)
            diagnosis = diagnosis or string_validation.describe_missing_codes(labels)
        elif kind == "string":
            diagnosis = string_validation.diagnose_string_column(labels)
        else:
            is_mixed = kind.startswith("mixed")
            diagnosis = string_validation.diagnose_string_column(labels) if is_mixed else None
            diagnosis = diagnosis or f"holds {kind} values. Convert it to numbers."
        if diagnosis:
            raise InputError(
                f"{self.code!r} {diagnosis} For a dummy for each value, write C({self.code})."
            )

    def _check_reference_level(self, levels: pd.Index) -> None:
        """Raise if the reference level is an absent integer, which patsy would use as an index."""
        reference = getattr(self.contrast, "reference", getattr(self.contrast, "omit", None))
        is_absent = isinstance(reference, Integral) and reference != -1 and reference not in levels
        if is_absent and (is_numeric_column(levels) or str(reference) in levels):
            raise InputError(
                f"{self.code!r} has no level {reference!r}. Its levels are {format_items(levels)}."
            )


def require_known_levels(new_levels: pd.Index, training_levels: pd.Index, name: Hashable) -> None:
    """Raise if ``new_levels`` has a level that is not in ``training_levels``."""
    if len(unknown_levels := new_levels.difference(training_levels, sort=False)):
        raise InputError(
            f"{name!r} has the level {format_items(unknown_levels)}, which the fit did not see. "
            f"Its levels are {format_items(training_levels)}."
        )


def _is_numeric(values: Any) -> bool:
    return np.ndim(values) != 1 or is_numeric_column(as_column(values, ""))


def _is_numerically_equal(first: Any, second: Any) -> bool:
    if np.shape(first) != np.shape(second) or not (_is_numeric(first) and _is_numeric(second)):
        return False
    return np.array_equal(as_floats(first, ""), as_floats(second, ""), equal_nan=True)
