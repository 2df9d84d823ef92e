"""Absorbed factors: their levels, and the level code of each training row or new row."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrci._data import string_validation
from qrci._data.containers import as_column, find_missing_rows, is_numeric_column
from qrci._data.labels import Labels
from qrci._data.string_validation import Column
from qrci._typing import Array, ColumnLike
from qrci._validation import format_items
from qrci.errors import InputError

# With more possible codes per row than this, sorting the codes replaces a lookup table.
_MAX_CODES_PER_ROW = 4


class AbsorbedFactor(NamedTuple):
    """One variable or the interaction of several, with its observed ``levels`` in sorted order.

    ``is_derived`` is true if the variable has the name of a data column but different values, as
    ``data.year // 5`` does. A factor that ``is_random`` has penalised effects beside the intercept,
    and one more effect, of 0, for the rows in none of its levels.
    """

    variables: tuple[Any, ...]
    levels: pd.Index
    is_derived: bool = False
    is_random: bool = False

    @property
    def name(self) -> str:
        """The variable names joined by colons, as in a formula."""
        return ":".join(map(str, self.variables))

    def require_variance(self, codes: Array, counts: Array | None) -> None:
        """Raise if the rows with these ``codes`` cannot estimate a random factor's variance."""
        if len(self.levels) == 1:
            raise InputError(
                f"(1 | {self.name}) requires at least 2 levels, but the only one is "
                f"{self.levels.tolist()[0]!r}. Remove the term."
            )
        if np.bincount(codes, counts).max() == 1:
            raise InputError(
                f"(1 | {self.name}) has one row in each of its {len(self.levels):,} levels, so "
                "its effects cannot be distinguished from the residuals. Remove the term."
            )

    def encode_levels(self, columns: Mapping[Any, ColumnLike]) -> Array:
        """Return the level code of each new row, or -1 where a variable is missing.

        In a random factor, a missing or unseen level has the code ``len(levels)``.
        """
        arrays = [as_column(columns[name], name) for name in self.variables]
        is_complete = ~np.any([find_missing_rows(array) for array in arrays], axis=0)
        variable_levels = getattr(self.levels, "levels", [self.levels])
        variable_labels = [
            _cast_to_level_dtype(array[is_complete], levels, self.name)
            for levels, array in zip(variable_levels, arrays, strict=True)
        ]
        labels = _combine_indexes(variable_labels)
        complete_codes = self.levels.get_indexer(labels)
        is_unseen = complete_codes < 0
        if self.is_random:
            for levels, new_labels in zip(variable_levels, variable_labels, strict=True):
                _reject_retyped_labels(new_labels[is_unseen], levels, self.name)
        elif is_unseen.any():
            raise InputError(
                f"{self.name!r} has the level {format_items(labels[is_unseen].unique().tolist())}, "
                "which the fit did not see. The fitted levels are "
                f"{format_items(self.levels.tolist())}. Correct or drop the rows with other levels."
            )
        codes = np.full(len(is_complete), -1)
        codes[is_complete] = complete_codes
        return np.where(codes < 0, len(self.levels), codes) if self.is_random else codes


def _reject_retyped_labels(labels: pd.Index, levels: pd.Index, name: str) -> None:
    """Raise for the label "7" where the level is 7, or the reverse, which would count as unseen."""
    if not len(labels) or is_numeric_column(labels) == is_numeric_column(levels):
        return
    if len(matches := labels[labels.astype(str).isin(levels.astype(str))]):
        raise InputError(
            f"{name!r} has the label {format_items(matches.unique().tolist())} of dtype "
            f"{labels.dtype}, but the fitted levels have the dtype {levels.dtype}. Convert it."
        )


def _combine_indexes(indexes: list[pd.Index]) -> pd.Index:
    """Return a single index unchanged, and several as a MultiIndex."""
    return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)


def _cast_to_level_dtype(column: Column, levels: pd.Index, name: str) -> pd.Index:
    """Return new labels in a dtype that can be matched against ``levels``."""
    labels = _make_label_index(column)
    string_validation.require_exact_identifiers(labels, repr(name))
    if levels.dtype.kind == "M" and string_validation.infer_value_type(labels) == "date":
        return pd.to_datetime(labels)
    is_only_one_boolean = (levels.dtype.kind == "b") != (labels.dtype.kind == "b")
    if (
        is_only_one_boolean
        and is_numeric_column(levels)
        and is_numeric_column(labels)
        and np.isin(labels.astype(float), (0, 1)).all()
    ):
        return labels.astype(levels.dtype)
    return labels


def _make_label_index(column: Column, name: Hashable = None) -> pd.Index:
    """Return an index with the dtype of the values, even for a categorical or object column."""
    column = column.astype(float) if column.dtype == np.float16 else column
    index = pd.Index(column, name=name, tupleize_cols=False)
    if isinstance(index, pd.CategoricalIndex):
        return index.astype(index.categories.dtype)
    return index.infer_objects()


def _remove_unused_codes(codes: Array, level_count: int) -> tuple[Array, Array]:
    """Return the sorted distinct codes, and each row's index into them."""
    if level_count > _MAX_CODES_PER_ROW * len(codes):
        return np.unique(codes, return_inverse=True)
    is_used = np.zeros(level_count, dtype=bool)
    is_used[codes] = True
    return np.flatnonzero(is_used), codes if is_used.all() else (is_used.cumsum() - 1)[codes]


def build_absorbed_factor(
    variables: Sequence[Hashable], labels: Sequence[Labels]
) -> tuple[AbsorbedFactor, Array]:
    """Return the interaction of ``variables``, and each row's level code.

    ``labels`` has one entry for each variable, and must contain no missing values.
    """
    used_codes, row_codes = _remove_unused_codes(labels[0].codes, len(labels[0].levels))
    # For each variable, its code in each level of the interaction.
    cell_codes = [used_codes]
    for codes, levels in labels[1:]:
        level_count = len(levels)
        pair_codes = row_codes.astype(np.int64) * level_count + codes
        used_codes, row_codes = _remove_unused_codes(pair_codes, len(used_codes) * level_count)
        previous_cells, new_codes = np.divmod(used_codes, level_count)
        cell_codes = [*(cells[previous_cells] for cells in cell_codes), new_codes]
    indexes = [
        _make_label_index(levels[cells], name)
        for name, (_, levels), cells in zip(variables, labels, cell_codes, strict=True)
    ]
    return AbsorbedFactor(tuple(variables), _combine_indexes(indexes)), row_codes.astype(np.int32)


def count_singletons(level_codes: tuple[Array, ...], frequencies: Array | None) -> int:
    """Count the observations that are the only one in a level, and so do not affect the slopes."""
    is_singleton = [(np.bincount(codes, frequencies) == 1)[codes] for codes in level_codes]
    return int(np.any(is_singleton, axis=0).sum())
