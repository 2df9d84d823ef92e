"""The B-spline basis of one argument of a smooth, with its penalties and shape constraints."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy import interpolate

from qrci._typing import Array

# Values closer than this fraction of the range differ by rounding, and count as one. A knot
# interval of width h contributes h**-3 to the penalty.
MIN_KNOT_SPACING = 1e-12
# Four Gauss-Legendre nodes integrate a product of two cubics exactly.
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(4)
# For each shape, the order of the derivative that it constrains, and that derivative's sign.
SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}


def _rescale_values(x: Array, lower: float, upper: float, is_cyclic: bool) -> Array:
    width = upper - lower
    return ((x - lower) % width if is_cyclic else x - lower) / width


def find_distinct_values(x: Array, cyclic: tuple[float, float] | None) -> Array:
    """Return the sorted distinct values of x, with its range or period rescaled to [0, 1]."""
    lower, upper = cyclic or (x.min(), x.max())
    if lower == upper:
        return np.zeros(1)
    values = np.sort(_rescale_values(x, lower, upper, cyclic is not None))
    # Thin the values to one in each cell of a grid, so that a dense run is not merged into one.
    values = values[np.diff(np.rint(values / (2 * MIN_KNOT_SPACING)), append=np.inf) > 0]
    gaps = np.diff(values, append=values[0] + 1 if cyclic else np.inf)
    values = values[gaps > MIN_KNOT_SPACING]
    if not cyclic:
        values[0] = 0  # it may have been merged with its successor
    return values


@dataclass(frozen=True, eq=False)
class SplineBasis:
    """B-splines of ``degree`` 1 or 3, which sum to 1, in ``u = (x - lower) / (upper - lower)``.

    ``knots`` are distinct values of u. A cyclic basis has the period 1, which its knots span. Any
    other has knots from 0 to 1, and is linear beyond them.
    """

    lower: float
    upper: float
    knots: Array
    degree: int
    is_cyclic: bool

    @classmethod
    def from_quantiles(
        cls, values: Array, bounds: tuple[float, float], size: int, degree: int, is_cyclic: bool
    ) -> SplineBasis:
        """Return ``size`` functions, with knots at quantiles of `find_distinct_values`."""
        values = np.append(values, values[0] + 1) if is_cyclic else values
        knot_count = size + 1 if is_cyclic else size - degree + 1
        indices = np.linspace(0, len(values) - 1, knot_count)
        left = np.minimum(indices.astype(int), len(values) - 2)
        fractions = indices - left
        knots = (1 - fractions) * values[left] + fractions * values[left + 1]
        return cls(float(bounds[0]), float(bounds[1]), knots, degree, is_cyclic)

    @property
    def size(self) -> int:
        """The number of basis functions."""
        return len(self.knots) - 1 + (0 if self.is_cyclic else self.degree)

    @cached_property
    def _spline(self) -> Any:
        knots, degree = self.knots, self.degree
        if not self.is_cyclic:
            padded = np.concatenate([np.zeros(degree), knots, np.ones(degree)])
            return interpolate.BSpline.construct_fast(padded, np.eye(self.size), degree)
        padded = np.concatenate([knots[-degree - 1 : -1] - 1, knots, knots[1 : degree + 1] + 1])
        combinations = np.eye(self.size)[np.arange(self.size + degree) % self.size]
        return interpolate.BSpline.construct_fast(padded, combinations, degree, "periodic")

    def evaluate_functions(self, x: Array) -> Array:
        """Return a row for each x, which is NaN unless x is finite."""
        x = np.where(np.isfinite(x), x, np.nan)
        u = _rescale_values(x, self.lower, self.upper, self.is_cyclic)
        if self.is_cyclic:
            return np.asarray(self._spline(u))
        clipped = u.clip(0, 1)
        rows: Array = self._spline(clipped)
        if len(outside := np.flatnonzero(u != clipped)):
            rows[outside] += (u - clipped)[outside, None] * self._spline(clipped[outside], 1)
        return rows

    def integrate_products(self, order: int) -> Array:
        """Return the Gram matrix, by integration over u, of the derivatives of ``order``."""
        half_widths = np.diff(self.knots)[:, None] / 2
        nodes = self.knots[:-1, None] + half_widths * (1 + _NODES)
        weights = (half_widths * _NODE_WEIGHTS).reshape(-1, 1)
        root = np.sqrt(weights) * self._spline(nodes.ravel(), order)
        return np.asarray(root.T @ root)

    def compute_null_space(self) -> Array:
        """Return the coefficients of the functions 1 and u, as columns; if cyclic, of 1 alone."""
        ones = np.ones((self.size, 1))
        return ones if self.is_cyclic else np.column_stack([ones, self._compute_abscissae()])

    def _compute_abscissae(self) -> Array:
        """Return the Greville abscissae: the mean of each function's interior knots."""
        return np.convolve(self._spline.t[1:-1], np.ones(self.degree), "valid") / self.degree

    def _compute_slope_rows(self) -> Array:
        """Return the map from coefficients to those of the derivative in u, a B-spline too."""
        return np.asarray(
            np.diff(self._spline.c, axis=0) / np.diff(self._compute_abscissae())[:, None]
        )

    def compute_difference_rows(self) -> Array:
        """Return the map from coefficients to the jumps in slope per unit of x, at degree 1."""
        slopes = self._compute_slope_rows() / (self.upper - self.lower)
        return np.diff(np.vstack([slopes, slopes[:1]]) if self.is_cyclic else slopes, axis=0)

    def compute_shape_rows(self, shapes: tuple[str, ...]) -> Array:
        """Return R, with rows of unit norm, such that ``R @ b >= 0`` implies all ``shapes``.

        The first and last slope rows are the slopes of the linear continuations.
        """
        signs = dict(SHAPES[shape] for shape in shapes)
        slopes = self._compute_slope_rows()
        blocks = [signs[2] * np.diff(slopes, axis=0)] if 2 in signs else []
        if 1 in signs:
            if 2 in signs:
                # The slope is monotone, so a constraint at one end implies the others.
                slopes = slopes[:1] if signs[1] == signs[2] else slopes[-1:]
            blocks.append(signs[1] * slopes)
        rows = np.vstack(blocks)
        return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))
