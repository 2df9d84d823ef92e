"""The estimates of many groups, and their predictions for rows by key."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from qrci._data.collinearity import AliasedColumns
from qrci._data.design_spec import DesignRows, DesignSpec
from qrci._data.rounding import RELATIVE_ERROR, find_rounded_cells
from qrci._data.row_selection import warn_nan_predictions
from qrci._estimators.base import Estimator
from qrci._estimators.estimate import ParameterEstimate
from qrci._solver.noncrossing import CROSSING_TOLERANCE
from qrci._typing import Array

# A new row satisfies a group's collinearity if its residual is below this share of the terms.
_COLLINEARITY_TOLERANCE = 1e-8


class GroupMember[Value](NamedTuple):
    """One group's ``value``, with its columns and the whole model's codes of its levels."""

    spec: DesignSpec
    level_codes: tuple[Array, ...]
    value: Value

    def localize_rows(self, rows: DesignRows, indices: Array) -> DesignRows:
        """Return some of the whole model's rows in the group's columns and levels."""
        invalid_mask = np.zeros(len(indices), dtype=bool)
        levels = []
        factors = zip(self.spec.absorbed, self.level_codes, rows.levels, strict=True)
        for factor, known_codes, codes in factors:
            levels.append(known_codes.searchsorted(codes[indices]).clip(None, len(known_codes) - 1))
            is_unseen = known_codes[levels[-1]] != codes[indices]
            if factor.is_random:
                levels[-1][is_unseen] = len(known_codes)
            else:
                invalid_mask |= is_unseen
        X, unidentified = self.spec.reduce_columns(rows.X[indices], tuple(levels), invalid_mask)
        invalid_mask = np.any([invalid_mask, *unidentified.values()], axis=0)
        auxiliary = {name: values[indices] for name, values in rows.auxiliary.items()}
        return DesignRows(X, tuple(levels), rows.labels[indices], invalid_mask, auxiliary=auxiliary)


def split_rows(rows: DesignRows) -> Iterator[tuple[int, Array]]:
    """Yield each group that occurs among the valid rows, and the indices of its rows."""
    assert rows.group_codes is not None
    codes = rows.group_codes
    codes = codes if rows.invalid_mask is None else np.where(rows.invalid_mask, -1, codes)
    order = np.argsort(codes, kind="stable")
    groups, starts = np.unique(codes[order], return_index=True)
    pairs = zip(groups.tolist(), np.split(order, starts[1:]), strict=False)
    return ((group, indices) for group, indices in pairs if group >= 0)


def predict_by_member[Value](
    members: Sequence[GroupMember[Value] | None],
    rows: DesignRows,
    predict: Callable[[Value, DesignRows], Array],
    column_count: int,
) -> Array:
    """Return ``predict`` of each row's own group, with NaN where that does not identify it."""
    values = np.full((len(rows.labels), column_count), np.nan)
    for group, indices in split_rows(rows):
        if (member := members[group]) is not None:
            local_rows = member.localize_rows(rows, indices)
            values[indices] = local_rows.mask_invalid(predict(member.value, local_rows))
    _warn_unidentified(rows, np.asarray(np.isnan(values).any(axis=1)))
    return values


def _warn_unidentified(rows: DesignRows, mask: Array) -> None:
    mask = mask if rows.invalid_mask is None else mask & ~rows.invalid_mask
    if mask.any() and not rows.is_training:
        warn_nan_predictions(mask, rows.labels, "the rows of their groups do not identify them")


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedEstimate(ParameterEstimate):
    """The estimates of G groups: ``coef`` has the shape (G, K, p), with NaN for a failed group.

    Where a group's coefficients are not identified, ``coef`` holds one solution, ``is_reported``
    (G, p) is False, and ``reasons`` (G,) says why. A looped fit has ``members``. A batched one has
    ``null_vectors``: combinations of the columns that are zero throughout their ``null_groups``.
    """

    is_reported: Array
    reasons: Array
    members: Sequence[GroupMember[ParameterEstimate] | None] = ()
    null_vectors: Array = field(default_factory=lambda: np.empty((0, 0)))
    null_groups: Array = field(default_factory=lambda: np.arange(0))

    @property
    def reported_coef(self) -> Array:
        """The coefficients, with NaN for those that are not reported."""
        return np.where(self.is_reported[:, None], self.coef, np.nan)

    def compute_linear_predictor(self, rows: DesignRows) -> Array:
        """Return ``X @ coef`` by each row's own group, of shape (m, K)."""
        X, codes = rows.mask_invalid(rows.X), rows.group_codes
        return np.column_stack(
            [np.einsum("ij,ij->i", X, coef[codes]) for coef in self.coef.swapaxes(0, 1)]
        )

    def compute_rounding_error(self, rows: DesignRows) -> Array:
        """Return a bound on the rounding error in each row's linear predictor."""
        if self.members:
            errors = predict_by_member(
                self.members,
                rows._replace(is_training=True),
                lambda estimate, local: estimate.compute_rounding_error(local)[:, None],
                1,
            )
            return errors[:, 0]
        magnitudes = np.abs(self.coef).max(axis=1)[rows.group_codes]
        return np.asarray(CROSSING_TOLERANCE * np.einsum("ij,ij->i", np.abs(rows.X), magnitudes))

    def predict_rows(self, estimator: Estimator, rows: DesignRows) -> Array:
        """Return the fitted quantiles, with NaN where a row's group does not identify them."""
        if self.members:
            return predict_by_member(
                self.members, rows, estimator.predict_quantiles, len(self.taus)
            )
        fitted = self.compute_linear_predictor(rows)
        if not rows.is_training:
            fitted[self._find_unidentified_rows(rows)] = np.nan
            _warn_unidentified(rows, np.asarray(np.isnan(fitted).any(axis=1)))
        return fitted

    def _find_unidentified_rows(self, rows: DesignRows) -> Array:
        """Return which rows violate a collinearity of their group."""
        assert rows.group_codes is not None
        X, codes = rows.mask_invalid(rows.X), rows.group_codes
        mask = np.zeros(len(X), dtype=bool)
        start, stop = (self.null_groups.searchsorted(codes, side) for side in ("left", "right"))
        for offset in range((stop - start).max(initial=0)):
            indices = np.flatnonzero(start + offset < stop)
            terms = X[indices] * self.null_vectors[start[indices] + offset]
            is_rounded = (find_rounded_cells(X[indices])[0] & (terms != 0)).any(axis=1)
            tolerance = np.where(is_rounded, RELATIVE_ERROR, _COLLINEARITY_TOLERANCE)
            mask[indices] |= np.abs(terms.sum(axis=1)) > tolerance * np.abs(terms).sum(axis=1)
        return mask

    def select_group(self, spec: DesignSpec, index: int) -> tuple[DesignSpec, ParameterEstimate]:
        """Return one group's columns and estimate, given the whole model's ``spec``."""
        if self.members:
            member = self.members[index]
            assert member is not None
            return member.spec, member.value
        spec = replace(spec, keys=None)
        if len(vectors := self.null_vectors[self.null_groups == index]):
            # A null vector expresses its last nonzero column by the earlier ones.
            dropped = [int(np.flatnonzero(vector)[-1]) for vector in vectors]
            kept = np.delete(np.arange(len(self.names)), dropped)
            expressions: list[tuple[Array, tuple[Array, ...]]] = [
                (-vector[kept], ()) for vector in vectors
            ]
            spec = replace(
                spec, aliases=AliasedColumns(kept, dropped, expressions, [0.0] * len(dropped))
            )
        coef = self.coef[index][:, spec.fitted_columns]
        return spec, ParameterEstimate(spec.names, self.taus, coef)
