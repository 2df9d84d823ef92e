"""The tie-break: a small linear term that selects one vertex when several are optimal.

It prefers the lowest mean fitted value, and then a fixed direction that no pattern in data follows.
"""

from typing import NamedTuple

import numpy as np

from qrci._typing import Array

# The size of the term, relative to a typical row's score: far above HiGHS's tolerance of 1e-10, and
# far below the margin by which most vertices are optimal. The certificate detects the exceptions.
_RELATIVE_SIZE = 1e-5
# The weight of the fixed direction, which breaks ties in the mean fitted value.
_FIXED_DIRECTION_WEIGHT = 0.02
# The sparse solver breaks ties by solving at tau - min(_TAU_PERTURBATION / n,
# _MAX_TAU_PERTURBATION), which leaves a unique optimum unchanged.
_TAU_PERTURBATION, _MAX_TAU_PERTURBATION = 1e-4, 1e-7


def build_fixed_direction(p: int) -> Array:
    """Return the fixed direction in p dimensions, multiplied by its weight."""
    return np.asarray(_FIXED_DIRECTION_WEIGHT * np.sin(np.arange(1, p + 1) ** 2))


def compute_tie_break[T: (float, Array)](column_sums: T, perturbation: T, row_count: int) -> T:
    """Return the linear term, for one whitened column or all. The kernels compile this function.

    ``column_sums`` are weighted by the loss weights, and ``perturbation`` is the fixed direction on
    the same scale.
    """
    term: T = _RELATIVE_SIZE * (column_sums + perturbation) / row_count
    return term


class SparseTieBreak(NamedTuple):
    """The linear term of the sparse solver, which does not form the sums of indicator columns.

    It is ``tau_shift`` times the weighted sum of the fitted values, plus ``slope`` on S and Z.
    """

    tau_shift: float
    slope: Array


def build_sparse_tie_break(column_scales: Array, row_count: int) -> SparseTieBreak:
    """Return the tie-break for columns whose weighted absolute sums are about ``column_scales``."""
    tau_shift = min(_TAU_PERTURBATION / row_count, _MAX_TAU_PERTURBATION)
    direction = build_fixed_direction(len(column_scales))
    return SparseTieBreak(tau_shift, tau_shift * column_scales * direction)
