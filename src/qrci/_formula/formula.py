"""A formula's response and design matrix, for its training rows and for new data."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qrci._data.absorbed import AbsorbedFactor, build_absorbed_factor
from qrci._data.containers import as_column, as_floats, find_missing_rows
from qrci._data.encoder import Encoder, MonotoneMap
from qrci._data.labels import Labels
from qrci._data.rounding import perturb_rounded_columns
from qrci._data.row_selection import RowSelection
from qrci._data.smooth_terms import SmoothTerm
from qrci._formula import parser, smooth
from qrci._formula.coding import Coding, check_level_counts
from qrci._formula.consistency_check import INDEX_KEY, Columns, ReferenceRows
from qrci._formula.factor import Factor
from qrci._formula.namespace import ResolvedFormula
from qrci._formula.response import invert_response
from qrci._formula.variables import cast_to_training_dtype, normalize_dtype, read_new_variables
from qrci._solver.problem import MAX_DENSE_COLUMNS
from qrci._typing import Array, TableLike
from qrci.errors import InputError

# A factor with up to this many levels is never taken for a row identifier.
_MAX_DUMMIES = 1000
_MISSING_VALUE_METHODS = tuple(
    f".{name}" for name in ("isna", "isnull", "notna", "notnull", "fillna", "isnan", "nan_to_num")
)


@dataclass
class _Cache:
    """Trained factors and their coding. Neither can be pickled, so both are rebuilt on demand."""

    factors: dict[str, Factor] = field(default_factory=dict)
    coding: Coding | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


class Formula:
    """A formula that is trained on some rows, and then builds the design for any others.

    Attributes
    ----------
    text : str
    response : str
        The code of the response.
    terms : tuple of tuple of str
        The code of each linear term's factors. The intercept is the empty tuple.
    has_effects : bool
        Whether absorbed effects replace the intercept.
    names, slices, categorical_terms
        After training: the column names, the columns of each term, and the categorical terms.
    smooths : list of Smooth
        After training: an additive model's smooths, whose columns follow the linear ones.
    dropped_count : int
        The number of linear columns that an additive model dropped as collinear.
    matrix_columns : list of str or None
        If an array constructor wrote the formula, the names of the columns of new matrices.
    """

    def __init__(self, formula: ResolvedFormula) -> None:
        self.text, self.response, self.terms, self.namespace, smooth_specs = formula
        self._is_additive, self._smooth_specs = smooth_specs is not None, smooth_specs or ()
        self.smooths: list[smooth.Smooth] = []
        self.dropped_count = 0
        self.matrix_columns: list[str] | None = None
        self.has_effects = False
        self.names: list[Any] = []
        self.slices: dict[str, slice] = {}
        self.categorical_terms: list[str] = []
        self._dummy_coded_terms = self.terms
        self._training_index = pd.RangeIndex(0)
        self._reference_rows: dict[str, ReferenceRows | None] = {}
        self._cache = _Cache()

    @property
    def variables(self) -> dict[Any, Any]:
        """The columns that the formula reads, whether from the data or from the caller's scope."""
        return self.namespace.variables

    @property
    def predictor_names(self) -> list[Any]:
        """The names of the variables that the right-hand side reads."""
        expressions = map(self.namespace.compile_factor, self._factor_codes)
        names = dict.fromkeys(name for expression in expressions for name in expression.value_names)
        return [name for name in names if name in self.variables]

    @property
    def is_response_transformed(self) -> bool:
        """Whether the response is an expression rather than a column name."""
        return not self.namespace.compile_factor(self.response).is_name

    @property
    def linear_count(self) -> int:
        """The number of columns that precede those of the smooths."""
        return len(self.names) - smooth.count_columns(self.smooths)

    @property
    def smooth_terms(self) -> list[SmoothTerm]:
        """The smooth functions, with their columns among those that are fitted."""
        return smooth.list_smooth_terms(self.smooths, self.linear_count - self.dropped_count)

    @property
    def _factor_codes(self) -> list[str]:
        terms = [*self.terms, *(spec.factor_codes for spec in self._smooth_specs)]
        return list(dict.fromkeys(code for term in terms for code in term))

    @property
    def _training_columns(self) -> Columns:
        return {INDEX_KEY: self._training_index, **self.variables}

    @property
    def _max_levels(self) -> float:
        """A factor with more levels than this is probably a row identifier."""
        return max(_MAX_DUMMIES, len(self._training_index) / 2)

    def convert_variables(self) -> dict[Any, Array]:
        """Convert the variables to arrays, and return the mask of missing values of each."""
        self.namespace.variables = {name: as_column(x, name) for name, x in self.variables.items()}
        missing_masks = {name: find_missing_rows(x) for name, x in self.variables.items()}
        for code in (self.response, *self._factor_codes):
            attributes = parser.find_dotted_names(code)
            if any(name.endswith(_MISSING_VALUE_METHODS) for name in attributes) and any(
                name in missing_masks and missing_masks[name].any()
                for name in self.namespace.compile_factor(code).value_names
            ):
                raise InputError(
                    f"The term {code!r} would never see a missing value, since incomplete rows are "
                    "dropped first. Compute it as a column, and use that column in the formula."
                )
        return missing_masks

    def fit_transform(
        self, selection: RowSelection, absorbed: list[tuple[Any, ...]]
    ) -> tuple[Array, Array, list[tuple[AbsorbedFactor, Array]]]:
        """Train on the selected rows. Return their response, design and implicit factors.

        An implicit factor has so many levels that it is absorbed in addition to the variables in
        ``absorbed``. There are none if ``selection`` has group keys, or in an additive model,
        whose ``absorbed`` factors are random.
        """
        self.namespace.variables = {
            name: normalize_dtype(selection.take_rows(x)) for name, x in self.variables.items()
        }
        self._training_index = selection.index
        y = self._fit_response()
        values = self._fit_factors(self._cache.factors)
        can_absorb = selection.keys is None and not self._is_additive
        implicit_factors = self._absorb_large_factors(values, absorbed) if can_absorb else []
        self.has_effects = bool(absorbed or implicit_factors) and not self._is_additive
        self.smooths = smooth.fit_smooths(self._smooth_specs, values)
        self._add_main_effects(values, absorbed)
        if not self.terms and not self.has_effects and not self.smooths:
            raise InputError(f"The formula {self.text!r} has no terms, not even an intercept.")
        coding = self._fit_coding(values)
        X = coding.build_design(values, len(selection.index))
        if self.smooths:
            X = smooth.append_smooth_columns(X, self.smooths, values, selection.counts)
        elif not coding.uses_patsy:
            # To save memory, replace each variable that is a column of X by a view of that column.
            for name, x in zip(self.names, X.T, strict=True):
                if name in values and values[name] is self.variables.get(name):
                    self.variables[name] = x
        return y, X, implicit_factors

    def refit_with_dummies(self, *, has_effects: bool) -> Callable[[], Array]:
        """Code the implicit factors as dummies, and return a function that builds the design.

        ``has_effects`` is whether any factor is absorbed explicitly. Attributes are replaced, never
        mutated, so the call can be made on a shallow copy.
        """
        self.terms, self.has_effects, self._cache = self._dummy_coded_terms, has_effects, _Cache()
        values = self._fit_factors(self._cache.factors)
        coding = self._fit_coding(values)
        return lambda: coding.build_design(values, len(self._training_index))

    def perturb_design(self) -> Array:
        """Return the linear training columns, recomputed after `perturb_rounded_columns`."""
        rng = np.random.default_rng(0)
        perturbed = {name: perturb_rounded_columns(x, rng) for name, x in self.variables.items()}
        columns = {**self._training_columns, **perturbed}
        values = self._fit_factors({})
        for code in [code for code, value in values.items() if value.dtype == float]:
            # A term that accepts only the exact values, such as a lookup, propagates no error.
            with suppress(InputError):
                values[code] = self.namespace.create_factor(code).fit_transform(columns)
        return self._assemble_design(values, len(self._training_index))

    def build_design(self, data: TableLike) -> tuple[Array, pd.Index, Array]:
        """Return the design for new data, its index, and the mask of complete rows.

        An incomplete row is NaN, and so is one in which a categorical factor is undefined.
        """
        columns, index, is_complete = read_new_variables(data, self.predictor_names)
        if is_complete.all() and len(is_complete):
            return self._encode_complete_rows(columns, index), index, is_complete
        X = np.full((len(is_complete), len(self.names)), np.nan)
        if is_complete.any():
            columns = {name: x[is_complete] for name, x in columns.items()}
            X[is_complete] = self._encode_complete_rows(columns, index[is_complete])
        return X, index, is_complete

    def read_response(self, data: TableLike) -> Array:
        """Return the response for new data, with NaN where it is missing."""
        factor = self._get_factor(self.response)
        columns, index, is_complete = read_new_variables(data, factor.variable_names)
        y = np.full(len(index), np.nan)
        if is_complete.any():
            columns = {name: x[is_complete] for name, x in columns.items()}
            columns = self._cast_columns(columns, index[is_complete])
            values, _ = factor.predict(columns, self._reference_rows.get(self.response))
            y[is_complete] = as_floats(values, self.response)
        return y

    def invert_response(self) -> list[MonotoneMap]:
        """Return the maps that undo the response's transformation. Raise if they are unknown."""
        return invert_response(self.response, self.namespace)

    def list_trained_factors(self) -> list[Factor]:
        """Return the factors, with the response first. Raise if one cannot predict."""
        codes = dict.fromkeys([self.response, *self._factor_codes])
        factors = list(map(self._get_factor, codes))
        first_row = {name: x[:1] for name, x in self._training_columns.items()}
        for factor in factors:
            factor.predict(first_row, self._reference_rows.get(factor.code))
        return factors

    def _fit_response(self) -> Array:
        if self.response in self.variables:
            return as_floats(self.variables[self.response], self.response)
        factor, columns = self.namespace.create_factor(self.response), self._training_columns
        y = factor.fit_transform(columns)
        self._reference_rows[self.response] = factor.select_reference_rows(columns, y)
        return as_floats(y, self.response)

    def _fit_factors(self, factors: dict[str, Factor]) -> dict[str, Any]:
        """Train a new factor for each code, store it in ``factors``, and return their values."""
        columns = self._training_columns
        factors |= {code: self.namespace.create_factor(code) for code in self._factor_codes}
        values = {}
        for code in self._factor_codes:
            try:
                values[code] = factors[code].fit_transform(columns)
            except InputError as error:
                if names := [spec.name for spec in self._smooth_specs if code in spec.factor_codes]:
                    raise InputError(f"In {names[0]}: {error}") from error
                raise
        return values

    def _absorb_large_factors(
        self, values: dict[str, Any], explicit: list[tuple[Any, ...]]
    ) -> list[tuple[AbsorbedFactor, Array]]:
        """Remove each categorical column with many levels, and in no interaction, from the terms.

        Return those that are not among the ``explicit`` absorbed variables.
        """
        implicit_factors, absorbed = [], list(explicit)
        term_counts = Counter(code for term in self.terms for code in term)
        # If the formula has no other factor, the levels' coefficients are the quantity of interest.
        max_dummies = MAX_DENSE_COLUMNS if len(term_counts) > 1 else _MAX_DUMMIES
        main_effects = [term[0] for term in self.terms if len(term) == 1]
        for code in main_effects:
            if term_counts[code] > 1 or not isinstance(column := values[code], pd.Categorical):
                continue
            variable = self.namespace.compile_factor(code, parser.strip_categorical_call(code))
            if not variable.is_name or not max_dummies < len(column.categories) <= self._max_levels:
                continue
            self.terms = tuple(term for term in self.terms if term != (code,))
            del values[code], self._cache.factors[code]
            if (names := variable.value_names) in explicit:
                self._dummy_coded_terms = tuple(t for t in self._dummy_coded_terms if t != (code,))
            if names not in absorbed:
                absorbed.append(names)
                implicit_factors.append(
                    build_absorbed_factor(names, [Labels(column.codes, column.categories)])
                )
        return implicit_factors

    def _add_main_effects(self, values: Mapping[str, Any], random: list[tuple[Any, ...]]) -> None:
        """Add each factor ``by`` as a term, unless another term gives its levels intercepts."""
        for code in (str(item.spec.by) for item in self.smooths if item.levels is not None):
            variable = self.namespace.compile_factor(code, parser.strip_categorical_call(code))
            is_random = variable.is_name and variable.value_names in random
            main_effects = (values[term[0]] for term in self.terms if len(term) == 1)
            if not is_random and not any(_is_nested(x, values[code]) for x in main_effects):
                self.terms += ((code,),)

    def _fit_coding(self, values: Mapping[str, Any]) -> Coding:
        """Set the design's columns and the reference rows from the factors' training values."""
        factors, columns = self._cache.factors, self._training_columns
        level_counts = {code: len(f.levels) for code, f in factors.items() if f.levels is not None}
        check_level_counts(self.terms, level_counts, len(self._training_index), self._max_levels)
        if self.has_effects:
            self.terms = tuple(filter(None, self.terms))
        self._cache.coding = coding = self._create_coding(values)
        self.names, self.slices = list(coding.names), dict(coding.slices)
        for term in smooth.list_smooth_terms(self.smooths, len(self.names)):
            self.slices[term.name] = term.columns
            self.names += [f"{term.name}[{j}]" for j in range(term.columns.stop - len(self.names))]
        self.categorical_terms = coding.categorical_terms
        self._reference_rows = self._reference_rows | {
            code: factors[code].select_reference_rows(columns, values[code]) for code in values
        }
        return coding

    def _get_factor(self, code: str) -> Factor:
        if code not in self._cache.factors:
            factor = self.namespace.create_factor(code)
            factor.fit_transform(self._training_columns)
            self._cache.factors[code] = factor
        return self._cache.factors[code]

    def _create_coding(self, values: Mapping[str, Any]) -> Coding:
        linear_values = {code: values[code] for term in self.terms for code in term}
        return Coding(self.terms, linear_values, has_effects=self.has_effects)

    def _assemble_design(self, values: Mapping[str, Any], row_count: int) -> Array:
        # The values of any rows determine the coding, since they have all levels and the contrasts.
        if self._cache.coding is None:
            self._cache.coding = self._create_coding(values)
        return self._cache.coding.build_design(values, row_count)

    def _cast_columns(self, columns: Columns, index: pd.Index) -> Columns:
        """Return new columns in their training dtypes, with ``index`` under `INDEX_KEY`."""
        return {INDEX_KEY: index} | {
            name: cast_to_training_dtype(self.variables[name], normalize_dtype(x), name)
            for name, x in columns.items()
        }

    def _encode_complete_rows(self, columns: Columns, index: pd.Index) -> Array:
        columns = self._cast_columns(columns, index)
        values = {}
        is_undefined = np.zeros(len(index), dtype=bool)
        for code in self._factor_codes:
            factor = self._get_factor(code)
            values[code], undefined_mask = factor.predict(columns, self._reference_rows.get(code))
            is_undefined |= undefined_mask
        X = self._assemble_design(values, len(index))
        X = smooth.append_smooth_columns(X, self.smooths, values)
        X[is_undefined] = np.nan
        return X


def _is_nested(inner: Any, outer: Any) -> bool:
    """Return whether both are factors, and each level of ``inner`` is within one of ``outer``."""
    inner_factor, outer_factor = smooth.get_level_codes(inner), smooth.get_level_codes(outer)
    if inner_factor is None or outer_factor is None:
        return False
    (inner_codes, inner_levels), (outer_codes, _) = inner_factor, outer_factor
    outer_by_inner = np.zeros(len(inner_levels), dtype=int)
    outer_by_inner[inner_codes] = outer_codes
    return bool((outer_by_inner[inner_codes] == outer_codes).all())


def evaluate_term(encoder: Encoder, term: SmoothTerm, values: ArrayLike) -> Array:
    """Return the rows that, times ``coef[term.columns]``, give one smooth function at ``values``.

    ``values`` has the shape (m,), or (m, 2) for a surface, and is on the scale of ``term.ranges``:
    that of log(x) for ``s(log(x))``. A numeric ``by`` is taken as 1.
    """
    assert isinstance(encoder, Formula)
    points, count = np.asarray(values, dtype=float), len(term.variables)
    points = points[:, None] if points.ndim == 1 else points
    if points.shape[1:] != (count,):
        raise InputError(
            f"{term.name} requires values of shape (m, {count}); got {np.shape(values)}."
        )
    for item in encoder.smooths:
        if term.name in item.term_names:
            return item.evaluate_function(item.term_names.index(term.name), list(points.T))
    raise InputError(f"The formula {encoder.text!r} has no smooth {term.name}.")
