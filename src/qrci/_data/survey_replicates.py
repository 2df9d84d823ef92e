"""The replicate weights of a survey, which are read in blocks from the caller's own columns.

A reference to a pandas column makes pandas copy it before any edit. A numpy array has no such
protection, so each row has a checksum.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from qrci._data.containers import as_column, as_floats
from qrci._data.survey_design import SurveyDesign, compute_replicate_scales
from qrci._parallel import create_rng
from qrci._typing import Array
from qrci._validation import MAX_DRAWS, check_size
from qrci.errors import InputError, emit_warning

# A block of this many weights takes 1 MB.
_BLOCK_CELLS = 2**17
# A checksum's relative rounding error, which depends on the order of its sum, is below this.
_CHECKSUM_TOLERANCE = 1e-12
# A multiplier this near 1 differs from it only by the rounding of the weights.
_ROUNDING_TOLERANCE = 0.01
# Calibration moves a multiplier by less than this share of the change that defines a replicate.
_MAX_CALIBRATION_SHARE = 1 / 8
# The replicates' mean weight equals the full sample's, up to noise that is well within this factor.
_MAX_WEIGHT_RATIO = 2
# A row's `variance_factors` is 1 under the right scale. Beyond this ratio, standard errors are off
# by a third, which calibration does not explain.
_MAX_VARIANCE_RATIO = 1.8


class ReplicateColumns:
    """The caller's replicate weights: a matrix of shape (n, R), or R columns by name."""

    def __init__(self, source: Array | Mapping[Any, Any]) -> None:
        self._arrays: Array | list[Any]
        self._owners = []
        if isinstance(source, np.ndarray):
            self.names, self._arrays = list(range(source.shape[1])), source.T
            return
        self.names = list(source)
        self._arrays = [as_column(column, name) for name, column in source.items()]
        # These references keep the columns copy-on-write.
        self._owners = [x.copy(deep=False) for x in source.values() if isinstance(x, pd.Series)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_owners": []}

    def split_rows(self, n: int) -> Iterator[slice]:
        """Split n rows into blocks whose replicate weights fit in the CPU cache."""
        size = _BLOCK_CELLS // len(self.names) + 1
        return (slice(start, start + size) for start in range(0, n, size))

    def read_block(self, rows: Array, replicates: slice = slice(None)) -> Array:
        """Return the given rows as floats, with one row for each replicate. It may be a view."""
        index: Array | slice = rows
        if rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
            index = slice(rows[0], rows[-1] + 1)
        if isinstance(arrays := self._arrays[replicates], np.ndarray):
            return np.asarray(arrays[:, index], dtype=float)
        block = np.empty((len(arrays), len(rows)))
        for r, array in enumerate(arrays):
            is_native = isinstance(array, np.ndarray)
            block[r] = array[index] if is_native else as_floats(array[index], "replicate_weights")
        return block


@dataclass(frozen=True, eq=False)
class ReplicateSample:
    """The replicate weights of the rows that a model uses, which are ``rows`` of the ``columns``.

    A *multiplier* m is a replicate weight over the row's weight. The rows of a PSU are
    down-weighted in the same replicates, so they have equal ``patterns``. ``variance_factors`` has
    each row's ``sum(scales * (m - 1)**2)``, which is 1 minus its sampling fraction.
    """

    columns: ReplicateColumns
    method: str
    scales: Array
    df: int
    rows: Array
    weights: Array
    patterns: Array
    variance_factors: Array
    checksums: Array

    def select_rows(self, indices: Array) -> Self:
        """Return the same replicates for a subset of the rows."""
        names = ("rows", "weights", "patterns", "variance_factors", "checksums")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def read_multipliers(
        self, rows: Array | slice = slice(None), replicates: slice = slice(None)
    ) -> Array:
        """Return the multipliers, with one row for each replicate."""
        block = self.columns.read_block(self.rows[rows], replicates)
        return np.asarray(np.divide(block, self.weights[rows], order="C"))

    def require_unchanged(self) -> None:
        """Raise if the caller has edited the replicate weights since the model was created."""
        keys = _draw_keys(len(self.scales))
        for rows in self.columns.split_rows(len(self.rows)):
            errors = keys @ self.columns.read_block(self.rows[rows]) - self.checksums[rows]
            if not (np.abs(errors) <= _CHECKSUM_TOLERANCE * self.checksums[rows]).all():
                raise InputError(
                    "The array of replicate_weights was modified after the model was created. The "
                    "model does not copy it: create the model again, or pass a copy of the array."
                )


def _draw_keys(R: int) -> Array:
    """Return a fixed random integer for each replicate. Any subset has an exact float sum."""
    return create_rng(0).integers(1, 2**53 // R, R).astype(float)


def _compute_thresholds(weights: Array, lowest: Array, highest: Array) -> Array:
    """Return the weight that separates the replicates that down-weight each row from the others.

    If none does, it separates those that up-weight the row, and otherwise it is 0.
    """
    is_reduced = weights - lowest > _MAX_CALIBRATION_SHARE * (highest - weights)
    extremes = np.where(is_reduced, lowest, highest)
    is_perturbed = np.abs(extremes - weights) > _ROUNDING_TOLERANCE * weights
    return np.asarray(is_perturbed * (weights + extremes) / 2)


def read_replicate_sample(
    design: SurveyDesign, columns: ReplicateColumns, is_used: Array, weights: Array
) -> ReplicateSample:
    """Validate the replicate weights of the used rows, whose own weights are ``weights``."""
    if (R := len(columns.names)) < 2:
        raise InputError(f"replicate_weights requires at least 2 columns; got {R}.")
    check_size(R, MAX_DRAWS, "columns of replicate_weights")
    rows, scales, keys = np.flatnonzero(is_used), compute_replicate_scales(design, R), _draw_keys(R)
    means, checksums, patterns, variance_factors = (np.empty(len(rows)) for _ in range(4))
    for span in columns.split_rows(len(rows)):
        block, w = columns.read_block(rows[span]), weights[span]
        lowest, highest = block.min(axis=0), block.max(axis=0)
        if not 0 <= lowest.min() <= highest.max() < np.inf:
            r, i = np.argwhere(~((block >= 0) & (block < np.inf)))[0]
            raise _make_invalid_weight_error(columns.names[r], rows[span][i], block[r, i])
        checksums[span], means[span] = keys @ block, np.full(R, 1 / R) @ block
        buffer = np.less(block, _compute_thresholds(w, lowest, highest), out=np.empty_like(block))
        patterns[span] = keys @ buffer
        np.subtract(block, w, out=buffer)
        variance_factors[span] = scales @ np.square(buffer, out=buffer) / w**2
    _require_full_weights(means, weights)
    if not patterns.any():
        raise InputError(
            "replicate_weights equal weights in every row that the model uses, so there is no "
            "sampling variance. Check that they are the replicates' columns."
        )
    if design.scale is None:
        _check_default_scale(design, float(np.median(variance_factors[patterns > 0])))
    method, df = str(design.method), design.df or R - 1
    return ReplicateSample(
        columns, method, scales, df, rows, weights, patterns, variance_factors, checksums
    )


def _make_invalid_weight_error(name: Any, row: int, value: float) -> InputError:
    advice = (
        "A negative weight leaves the loss without a minimum: pass the weights after .clip(0)."
        if value < 0
        else "If that marks a row that the replicate omits, pass the weights after .fillna(0)."
    )
    return InputError(
        f"replicate_weights must be finite and non-negative, but the column {name!r} is "
        f"{'missing' if np.isnan(value) else f'{value:g}'} in the row at position {row:,}. {advice}"
    )


def _require_full_weights(means: Array, weights: Array) -> None:
    """Raise unless each row's mean replicate weight is near its weight."""
    error = np.abs(means - weights).mean()
    is_nearer_one = error > _MAX_WEIGHT_RATIO * np.abs(means - 1).mean() + _ROUNDING_TOLERANCE
    if is_nearer_one and 1 / _MAX_WEIGHT_RATIO < means.mean() < _MAX_WEIGHT_RATIO:
        raise InputError(
            "replicate_weights must be full weights, but they average 1 in each row, as "
            "multipliers do. Pass data[names].mul(data[weights], axis=0) or, for arrays, "
            "multipliers * weights[:, None]."
        )
    if not 1 / _MAX_WEIGHT_RATIO < (ratio := means.sum() / weights.sum()) < _MAX_WEIGHT_RATIO:
        raise InputError(
            f"replicate_weights are on average {ratio:.3g} times weights, and must be on the same "
            "scale. Check that they belong to those weights, and rescale both or neither."
        )


def _check_default_scale(design: SurveyDesign, ratio: float) -> None:
    """Warn if the multipliers' variance contradicts ``method``. An fpc may lower that of some."""
    is_half_sample = design.method in ("brr", "fay")
    if ratio > _MAX_VARIANCE_RATIO or (is_half_sample and ratio < 1 / _MAX_VARIANCE_RATIO):
        emit_warning(
            f"replicate_weights have {ratio:.2g} times the variance that method={design.method!r} "
            f"implies, so standard errors may be {ratio**0.5:.2g} times their correct size. Check "
            "method and fay_rho in the survey's documentation, or pass its factor as scale=."
        )
