"""`DesignSpec`: the row-free description of a model's columns, which reads new data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrci._data import containers, matrices
from qrci._data.absorbed import AbsorbedFactor
from qrci._data.auxiliary_columns import read_factors
from qrci._data.collinearity import AliasedColumns
from qrci._data.encoder import Encoder
from qrci._data.row_selection import mask_nonfinite_rows, warn_nan_predictions
from qrci._data.smooth_terms import get_smooth_terms
from qrci._typing import Array, ColumnLike, FactorsLike, MatrixLike, TermsLike
from qrci._validation import format_items, suggest_choices
from qrci.errors import InferenceError, InputError, emit_warning

# The null effects have magnitude about 1, so a nonzero sum of them is far above this.
_CONNECTIVITY_TOLERANCE = 1e-7

# A column's name, one number for all rows, or a value for each.
type ExposureLike = str | float | ColumnLike


class MissingLevelsError(InputError):
    """New data lack the column of an absorbed factor or of a key."""


class DesignRows(NamedTuple):
    """Rows to predict, encoded like the training rows.

    Attributes
    ----------
    X : ndarray of shape (m, p)
        The design matrix, on the fitted columns.
    levels : tuple of ndarray
        Each row's level in each absorbed factor.
    labels : Index
        The row labels.
    invalid_mask : ndarray or None
        The rows that cannot be predicted, if any. Their predictions are set to NaN.
    group_codes : ndarray or None
        With ``by``, each row's group.
    is_training : bool
        Whether these are the fitted rows.
    auxiliary : dict of str to ndarray
        The rows' values of the auxiliary columns that a prediction needs, such as an exposure.
    """

    X: Array
    levels: tuple[Array, ...]
    labels: pd.Index
    invalid_mask: Array | None = None
    group_codes: Array | None = None
    is_training: bool = False
    auxiliary: Mapping[str, Array] = frozendict()

    def mask_invalid(self, values: Array) -> Array:
        """Return a dense matrix of ``values``, with NaN in the rows of ``invalid_mask``."""
        values = matrices.as_dense(values)
        if self.invalid_mask is None:
            return values
        return np.where(self.invalid_mask[:, None], np.nan, values)


@dataclass(frozen=True, eq=False)
class DesignSpec:
    """Everything that converts new data to a fit's columns and levels. A saved file stores it.

    ``aliases`` remove the collinear columns, and ``selected_columns`` indexes those that remain.
    A row's absorbed levels are connected if its ``null_effects`` sum to 0. ``keys`` is the factor
    that ``by`` defines.
    """

    encoder: Encoder
    absorbed: Sequence[AbsorbedFactor] = ()
    null_effects: tuple[Array, ...] = ()
    aliases: AliasedColumns | None = None
    selected_columns: Array | None = None
    weight_names: Mapping[str, str | None] = field(default_factory=dict)
    keys: AbsorbedFactor | None = None
    auxiliary_sources: Mapping[str, str | float | None] = field(default_factory=dict)

    @cached_property
    def fitted_columns(self) -> Array:
        """The indices of the fitted columns among the encoder's."""
        kept = self.aliases.kept_indices if self.aliases else np.arange(len(self.encoder.names))
        return kept if self.selected_columns is None else kept[self.selected_columns]

    @cached_property
    def names(self) -> list[Any]:
        """The names of the fitted columns."""
        return [self.encoder.names[j] for j in self.fitted_columns.tolist()]

    @cached_property
    def terms(self) -> dict[Any, range]:
        """The indices of each term's fitted columns, for the terms that have any."""
        slices = self.encoder.slices
        bounds = [(span.start, span.stop) for span in slices.values()]
        pairs = zip(slices, self.fitted_columns.searchsorted(bounds).tolist(), strict=True)
        return {term: range(start, stop) for term, (start, stop) in pairs if stop > start}

    @cached_property
    def linear_mask(self) -> Array:
        """Which fitted columns are in no smooth. They precede the others."""
        terms = get_smooth_terms(self.encoder)
        return np.arange(len(self.names)) < (terms[0].columns.start if terms else len(self.names))

    @property
    def formula(self) -> str | None:
        """The formula, or None for a design that was given as a matrix."""
        return getattr(self.encoder, "text", None)

    def find_columns(self, terms: TermsLike) -> list[int]:
        """Return the indices of the columns of one named term or several."""
        spans = {name: range(j, j + 1) for j, name in enumerate(self.names)} | self.terms
        normalized_spans = {_normalize_term(name): span for name, span in spans.items()}
        requested: Any = [terms] if np.isscalar(terms) else terms
        columns = list[int]()
        for term in requested:
            # The variable's name also identifies a factor.
            fallback = normalized_spans.get(_normalize_term(term), spans.get(f"C({term!s})"))
            # A smooth with a factor by has a term for each level.
            prefix = f"{term!s}["
            if (span := spans.get(term, fallback)) is not None:
                columns += span
            elif levels := [x for name, x in self.terms.items() if str(name).startswith(prefix)]:
                columns += [j for span in levels for j in span]
            elif any(f.is_random and term in (f.name, f"(1 | {f.name})") for f in self.absorbed):
                raise InferenceError(
                    f"{term!r} is a random intercept, so it has no coefficients. See "
                    "random_effects and plot_terms."
                )
            elif str(term).removeprefix("C(").removesuffix(")") in (f.name for f in self.absorbed):
                raise InferenceError(
                    f"{term!r} is absorbed, so it has no covariance and cannot be tested. "
                    "To keep a factor's dummies, write C(g, Treatment)."
                )
            else:
                raise InputError(f"Unknown term {term!r}.{suggest_choices(term, self.terms)}")
        if not columns:
            raise InputError("Name at least one term.")
        return list(dict.fromkeys(columns))

    def require_no_effects(self, caller: str) -> None:
        """Raise if effects are absorbed, for a ``caller`` that requires their covariance."""
        if names := [factor.name for factor in self.absorbed if not factor.is_random]:
            raise InferenceError(
                f"{caller} needs the covariance of every coefficient, and the absorbed effects of "
                f"{format_items(names)} have none. Use "
                "predict, prediction_interval or t_test, or keep a factor's dummies with "
                "C(g, Treatment)."
            )

    def read_rows(
        self, new: MatrixLike, absorb: FactorsLike | None = None, by: FactorsLike | None = None
    ) -> DesignRows:
        """Encode new data. A complete row that cannot be predicted causes a warning."""
        if absorb is not None and not self.absorbed:
            raise InputError("absorb goes with new rows, for a model that has absorbed effects.")
        if by is not None and self.keys is None:
            raise InputError("by gives the keys of new rows, but the model was made without by=.")
        if matrix_columns := getattr(self.encoder, "matrix_columns", None):
            new = matrices.name_columns(new, matrix_columns)
        X, index, complete_mask = self.encoder.build_design(new)
        # Absorbed effects and groups are fitted with dense columns.
        X = matrices.as_dense(X) if self.absorbed or self.keys is not None else X
        X = mask_nonfinite_rows(X, complete_mask, self.encoder.names, index)
        levels = _find_levels(self.absorbed, new, absorb, index, "absorb")
        key_codes = () if self.keys is None else _find_levels([self.keys], new, by, index, "by")
        invalid_mask = ~complete_mask
        for codes in (*levels, *key_codes):
            invalid_mask |= codes < 0
        X, unidentified = self.reduce_columns(X, levels, invalid_mask)
        for reason, row_mask in unidentified.items():
            warn_nan_predictions(row_mask, index, reason)
            invalid_mask |= row_mask
        rows = DesignRows(X, levels, index, invalid_mask if invalid_mask.any() else None)
        return rows._replace(group_codes=key_codes[0]) if key_codes else rows

    def reduce_columns(
        self, X: Array, levels: tuple[Array, ...], invalid_mask: Array
    ) -> tuple[Array, dict[str, Array]]:
        """Return the fitted columns of X, and by reason, the valid rows that are unidentified."""
        unidentified = {}
        null_sums = sum(map(np.take, self.null_effects, levels, strict=False))
        if (disconnected := ~invalid_mask & (np.abs(null_sums) > _CONNECTIVITY_TOLERANCE)).any():
            unidentified["no chain of fitted rows connects their absorbed levels"] = disconnected
        if self.aliases is not None:
            X, violations = self.aliases.drop_columns(X, levels)
            violations[invalid_mask | disconnected] = False
            if violations.any():
                dropped = np.array(self.aliases.dropped_indices)[violations.any(axis=0)]
                names = format_items([self.encoder.names[j] for j in dropped])
                reason = f"they would need a coefficient for {names}, which was dropped"
                unidentified[reason] = np.asarray(violations.any(axis=1))
        return X if self.selected_columns is None else X[:, self.selected_columns], unidentified

    def read_response(
        self, new: MatrixLike | None, y: ColumnLike | None, labels: pd.Index
    ) -> Array:
        """Return the response of new rows: ``y`` if it is given, else from ``new``."""
        if y is None:
            return self.encoder.read_response(new)
        if self.encoder.is_response_transformed:
            raise InputError(
                f"y is ambiguous, since the response {self.encoder.response!r} is a "
                "transformation: the values could be from before it or after. Omit y, and give the "
                "untransformed variable as a column of the new data."
            )
        return _read_aligned_column(new, labels, y, self.encoder.response)

    def read_weights(
        self, new: MatrixLike, weights: str | ColumnLike | None, labels: pd.Index
    ) -> tuple[Array, Array]:
        """Return new rows' weights and frequencies: as given, else from the model's columns."""
        sources: dict[str, Any] = dict(self.weight_names)
        if weights is not None:
            sources["weights"] = weights
        elif None in sources.values():
            emit_warning(
                "The model's weights were given as values, so the weights of these rows are "
                "unknown, and they count equally. Pass weights=, or name the column in the model."
            )
        columns = dict.fromkeys(("weights", "freq_weights"), np.ones(len(labels)))
        for role, source in sources.items():
            if isinstance(source, str):
                table = containers.require_table(containers.as_row(new))
                table.require_columns([source], "The new data", f" for {role}")
                columns[role] = table.read_float_column(source)
            elif source is not None:
                columns[role] = _read_aligned_column(new, labels, source, role)
            if ((columns[role] < 0) | np.isinf(columns[role])).any():
                raise InputError(f"{role} must be finite and 0 or more.")
        return columns["weights"], columns["freq_weights"]

    def attach_exposure(
        self, rows: DesignRows, new: MatrixLike | None, exposure: ExposureLike | None
    ) -> DesignRows:
        """Return ``rows`` with their exposure: as given, else as the model defines it."""
        if "exposure" not in self.auxiliary_sources:
            if exposure is not None:
                raise InputError("exposure has no effect: the model was made without exposure=.")
            return rows
        if exposure is None and new is None:
            return rows
        source = self.auxiliary_sources["exposure"] if exposure is None else exposure
        if source is None:
            raise InputError(
                "The model's exposure was given as values, so that of these rows is unknown. Pass "
                "exposure=, as values or a number, or name the column in the model. In a tuple for "
                "calibration, it is the sixth item."
            )
        if isinstance(source, str):
            table = None if new is None else containers.as_table(containers.as_row(new))
            if table is None or source not in table.variables:
                raise InputError(
                    f"The new data have no column {source!r} for the exposure. Add it, or pass "
                    "exposure= as values or a number."
                )
            values = table.read_float_column(source)
        else:
            values = _read_aligned_column(new, rows.labels, source, "exposure")
        check_exposure(values)
        if (is_missing := np.isnan(values)).any():
            mask = is_missing if rows.invalid_mask is None else is_missing | rows.invalid_mask
            rows = rows._replace(invalid_mask=mask)
        return rows._replace(auxiliary={"exposure": values})


def check_exposure(values: Array) -> None:
    """Raise unless an exposure is one column, and positive and finite where it is not missing."""
    if values.ndim > 1:
        raise InputError(f"exposure takes one column; got {values.shape[1]}.")
    if len(invalid := values[(values <= 0) | np.isinf(values)]):
        raise InputError(
            f"exposure must be positive and finite, but {len(invalid):,} of {len(values):,} values "
            f"are not, such as {invalid[0]:g}. Pass the exposure itself, not its logarithm, and "
            "drop the rows that have none."
        )


def _normalize_term(name: Any) -> tuple[str, ...]:
    """Return a key that is equal for equivalent spellings, such as "g : x" and "x:g"."""
    return tuple(sorted(str(name).replace(" ", "").split(":")))


def _read_aligned_column(new: Any, labels: pd.Index, values: Any, name: str) -> Array:
    """Return a column that accompanies new data, after checking that it is aligned with them."""
    values = [values] * len(labels) if containers.is_scalar(values) else values
    has_index = new is None or containers.get_row_index(new) is not None
    containers.check_row_alignment(
        {"the data": pd.Series(0, labels) if has_index else labels, name: values}
    )
    return containers.as_floats(values, name)


def _find_levels(
    factors: Sequence[AbsorbedFactor], new: Any, argument: Any, index: pd.Index, role: str
) -> tuple[Array, ...]:
    """Return new rows' levels, from the ``argument`` named ``role`` or else from ``new``."""
    required = list(dict.fromkeys(name for factor in factors for name in factor.variables))
    if not required:
        return ()
    is_flat = isinstance(argument, list | tuple) and all(map(containers.is_scalar, argument))
    if len(required) > 1 and is_flat:
        raise InputError(f"{role} needs a column of values for each of {format_items(required)}.")
    columns = {} if argument is None else read_factors(argument, role)
    if unknown := [name for name in columns if name not in required]:
        # Columns that had no names, here or in the fit, are matched by position.
        is_unnamed = any(
            all(str(name).startswith(role) for name in names) for names in (unknown, required)
        )
        if len(columns) != len(required) or not is_unnamed:
            raise InputError(f"{role} holds {format_items(unknown)}, not {format_items(required)}.")
        columns = dict(zip(required, columns.values(), strict=True))
    table = containers.as_table(containers.as_row(new))
    derived = [factor.variables[0] for factor in factors if factor.is_derived]
    available = [*columns, *(() if table is None else set(table.variables).difference(derived))]
    absent = [name for name in required if name not in available]
    if absent and not all(factor.is_random for factor in factors):
        remedy = (
            f"by {role}=, as in the fit" if absent[0] in derived else f"as a column, or by {role}="
        )
        raise MissingLevelsError(
            f"The new data need a level of {format_items(absent)} for each row: {remedy}."
        )
    if table is not None:
        table_names = [name for name in required if name not in (*columns, *absent)]
        columns = table.select_columns(table_names)[0] | columns
    columns = {
        name: [values] * len(index) if containers.is_scalar(values) else values
        for name, values in columns.items()
    }
    has_index = table is not None and table.index is not None
    containers.check_row_alignment({"the new data": table if has_index else index, **columns})
    return tuple(
        factor.encode_levels(columns)
        if set(absent).isdisjoint(factor.variables)
        else np.full(len(index), len(factor.levels))
        for factor in factors
    )
