"""Selection of the complete rows with positive weight, and checks for non-finite values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrci._data.absorbed import AbsorbedFactor
from qrci._data.containers import as_column, as_floats, find_missing_rows
from qrci._data.error_hints import get_undefined_term_advice
from qrci._data.labels import read_labels
from qrci._data.matrices import as_dense, is_sparse
from qrci._data.survey_replicates import ReplicateSample
from qrci._data.survey_strata import StratifiedSample
from qrci._typing import Array, ColumnLike
from qrci._validation import check_choice, check_size, format_items
from qrci.errors import InputError, PredictionWarning, emit_warning

_MAX_OBSERVATIONS = 2 * 10**10
# The sum of squares of _MAX_OBSERVATIONS values of this magnitude is finite.
_MAX_MAGNITUDE = (np.finfo(float).max / _MAX_OBSERVATIONS) ** 0.5


def find_incomplete_rows(X: Any, names: Sequence[Hashable]) -> dict[Any, Array]:
    """Return the mask of rows with NaN for each column that has any, by column name."""
    if _has_finite_norm(X):
        return {}
    if is_sparse(X):
        # One mask covers all columns, under the name of the column of the first NaN.
        entries = X.tocoo()
        rows, columns = (indices[np.isnan(entries.data)] for indices in entries.coords)
        return {names[columns[0]]: np.isin(np.arange(X.shape[0]), rows)} if len(rows) else {}
    missing_mask = np.isnan(X)
    return {names[j]: missing_mask[:, j] for j in np.flatnonzero(missing_mask.any(axis=0)).tolist()}


def _has_finite_norm(X: Any) -> bool:
    """Return whether the sum of squares is finite: a fast sufficient test that all values are."""
    with np.errstate(all="ignore"):
        values = X.data if is_sparse(X) else X.ravel(order="K")
        return bool(np.isfinite(values @ values))


def require_finite(X: Any, names: Sequence[Hashable]) -> None:
    """Raise for the first column that contains infinity, NaN or a value whose square overflows."""
    if _has_finite_norm(X):
        return
    if is_sparse(X):
        entries = X.tocoo()
        first_invalid = entries.coords[1][~(np.abs(entries.data) <= _MAX_MAGNITUDE)][:1].tolist()
        X = as_dense(X[:, first_invalid])
        names = [names[j] for j in first_invalid]
    for name, column in zip(names, X.T, strict=True):
        if count := np.count_nonzero(~np.isfinite(column)):
            kind = "infinite" if np.isinf(column).any() else "undefined (NaN)"
            advice = get_undefined_term_advice(str(name))
            raise InputError(f"{name!r} is {kind} in {count:,} of {len(column):,} rows. {advice}")
        if (magnitude := np.abs(column).max()) > _MAX_MAGNITUDE:
            raise InputError(
                f"{name!r} contains a value of magnitude {magnitude:.4g}, whose square overflows. "
                "If it is a missing-value code, as 8.988e+307 is in Stata, replace it with NaN. "
                "Otherwise rescale the column."
            )


def mask_nonfinite_rows(
    X: Array, is_complete: Array, names: Sequence[Hashable], index: pd.Index
) -> Array:
    """Set each non-finite row of X to NaN, with a warning if its inputs were complete."""
    if _has_finite_norm(X):
        return X
    is_nonfinite = ~np.isfinite(X := as_dense(X))
    if (warned_rows := is_nonfinite.any(axis=1) & is_complete).any():
        invalid_names = list(compress(names, is_nonfinite[warned_rows].any(axis=0)))
        reason = f"{format_items(invalid_names)} is infinite or undefined in those rows"
        warn_nan_predictions(warned_rows, index, reason)
    return np.where(is_nonfinite.any(axis=1, keepdims=True), np.nan, X)


def warn_nan_predictions(row_mask: Array, index: pd.Index, reason: str) -> None:
    """Warn that the predictions for the new rows in ``row_mask`` are NaN."""
    emit_warning(
        f"The predictions are NaN for {row_mask.sum():,} of {len(row_mask):,} rows, such as "
        f"{index[row_mask].tolist()[0]!r}: {reason}.",
        PredictionWarning,
    )


class GroupKeys(NamedTuple):
    """The groups of ``by=``, as the levels of a factor, and each row's group code."""

    factor: AbsorbedFactor
    codes: Array


@dataclass(frozen=True, eq=False)
class RowSelection:
    """The rows that a model uses, with their weights, frequencies, clusters, times and keys.

    ``row_mask`` is the mask of those rows among the input, or None if no row was dropped. Any
    other field is None if its argument was not passed.
    """

    row_mask: Array | None
    index: pd.Index
    weights: Array | None
    counts: Array | None
    clusters: tuple[Array, ...]
    n_missing: int
    n_zero_weight: int
    times: Array | None = None
    keys: GroupKeys | None = None
    # For each weight argument that was passed, its column name, or None if it was passed by value.
    weight_names: Mapping[str, str | None] = field(default_factory=dict)
    # The same for each auxiliary argument, or its value if that is a number.
    auxiliary_sources: Mapping[str, str | float | None] = field(default_factory=dict)
    survey: StratifiedSample | ReplicateSample | None = None
    n_outside_subpopulation: int = 0

    def take_rows(self, values: Any) -> Any:
        """Return the selected rows of ``values``."""
        return values if self.row_mask is None else values[self.row_mask]


def select_rows(
    index: pd.Index,
    missing_masks: dict[Any, Array],
    missing: str,
    weights: ColumnLike | None = None,
    freq_weights: ColumnLike | None = None,
    groups: Mapping[str, ColumnLike] | None = None,
    subpopulation: ColumnLike | None = None,
) -> RowSelection:
    """Drop the rows outside ``subpopulation``, those of zero weight, then the incomplete ones.

    ``groups`` has one column for each clustering dimension, by its name in error messages.
    """
    check_choice(missing, "value of missing", ("drop", "raise"))
    row_weights = _read_weights(weights, "weights")
    frequencies = _read_weights(freq_weights, "freq_weights")
    missing_masks = dict(missing_masks)
    is_zero_weight = np.zeros(len(index), dtype=bool)
    for name, values in (("weights", row_weights), ("freq_weights", frequencies)):
        if values is not None:
            is_zero_weight |= values == 0
            missing_masks[name] = np.isnan(values)
    clusters = {name: read_labels(column, name).codes for name, column in (groups or {}).items()}
    missing_masks |= {name: codes < 0 for name, codes in clusters.items()}
    is_outside = np.zeros(len(index), dtype=bool)
    if subpopulation is not None:
        is_outside, missing_masks["subpopulation"] = _read_subpopulation(subpopulation)
    is_kept = _compute_row_mask(is_zero_weight | is_outside, missing_masks, missing)
    row_weights, frequencies = (w if w is None else w[is_kept] for w in (row_weights, frequencies))
    if frequencies is not None:
        _check_frequencies(frequencies)
    kept_count = int(np.count_nonzero(is_kept))
    if kept_count < len(index):
        clusters = {name: pd.factorize(codes[is_kept])[0] for name, codes in clusters.items()}
    for name, codes in clusters.items():
        if not codes.any():
            raise InputError(
                f"{name} must contain at least 2 clusters; got 1. For independent observations, "
                "omit groups."
            )
    cluster_codes = tuple(clusters.values())
    if kept_count == len(index):
        return RowSelection(None, index, row_weights, frequencies, cluster_codes, 0, 0)
    outside_count = int(np.count_nonzero(is_outside))
    n_zero_weight = int(np.count_nonzero(is_zero_weight & ~is_outside))
    n_missing = len(index) - kept_count - n_zero_weight - outside_count
    fields = index[is_kept], row_weights, frequencies, cluster_codes, n_missing, n_zero_weight
    return RowSelection(is_kept, *fields, n_outside_subpopulation=outside_count)


def _read_subpopulation(values: ColumnLike) -> tuple[Array, Array]:
    """Return the masks of the rows that are outside the subpopulation, and that are missing."""
    column = as_column(values, "subpopulation")
    is_missing = find_missing_rows(column)
    labels = pd.unique(column[~is_missing]).tolist()
    if invalid := [label for label in labels if label not in (0, 1)]:
        raise InputError(
            f"subpopulation must be boolean, or 0 and 1; it contains {format_items(invalid, 3)}. "
            "Pass a condition, such as data['age'] >= 18."
        )
    if 1 not in labels:
        raise InputError("subpopulation is true in no row. Select at least 1 row.")
    is_outside = ~is_missing
    is_outside[~is_missing] = np.asarray(column[~is_missing] == 0, dtype=bool)
    return is_outside, is_missing


def _compute_row_mask(is_excluded: Array, missing_masks: dict[Any, Array], missing: str) -> Array:
    """Return the mask of complete rows with positive weight, and raise if there are none."""
    is_kept = ~is_excluded
    incomplete_names = [name for name, mask in missing_masks.items() if (mask & is_kept).any()]
    if incomplete_names and missing == "raise":
        raise InputError(
            f"There are missing values in {format_items(incomplete_names)}, and missing='raise'. "
            "Impute them, or pass missing='drop'."
        )
    for name in incomplete_names:
        is_kept &= ~missing_masks[name]
    if is_kept.any():
        return is_kept
    if not len(is_kept):
        raise InputError("The data have 0 rows. Pass at least 1 observation.")
    if not incomplete_names:
        raise InputError("No rows remain: every weight is zero. Pass at least 1 positive weight.")
    empty_names = [name for name in incomplete_names if missing_masks[name].all()]
    raise InputError(
        "No rows remain after dropping those with missing values in "
        f"{format_items(empty_names or incomplete_names)}. Impute the values, or omit the column."
    )


def _read_weights(values: ColumnLike | None, name: str) -> Array | None:
    """Return non-negative, finite weights as floats, with NaN where they are missing."""
    if values is None:
        return None
    weights = as_floats(values, name)
    for kind, is_invalid in (("negative", weights < 0), ("infinite", np.isinf(weights))):
        if is_invalid.any():
            raise InputError(
                f"{name} must be finite and non-negative, but {is_invalid.sum():,} are {kind}, "
                f"such as {weights[is_invalid][0]:g}. To exclude a row, set its weight to 0."
            )
    require_finite(weights[~np.isnan(weights), None], [name])
    return weights


def _check_frequencies(frequencies: Array) -> None:
    if (remainders := frequencies % 1).any():
        raise InputError(
            f"freq_weights must be integers; got {frequencies[remainders != 0][0]}. For "
            "non-integer weights, use weights=."
        )
    check_size(int(frequencies.sum()), _MAX_OBSERVATIONS, "observations (the sum of freq_weights)")
