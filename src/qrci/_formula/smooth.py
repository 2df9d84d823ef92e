"""A trained smooth: its columns for any rows, and a `SmoothTerm` for each of its functions.

The B-splines sum to 1, so the centred ones sum to 0, and one is redundant. It is removed, which
sets its coefficient to 0. No penalty or shape depends on a constant added to every coefficient, so
each of their matrices just loses that column.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.matrices import check_shape
from qrci._data.row_selection import require_finite
from qrci._data.smooth_terms import SmoothTerm
from qrci._formula.additive_syntax import SmoothSpec
from qrci._formula.smooth_basis import SplineBasis, find_distinct_values
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import CollinearityError, InputError, SizeLimitError

# The default k of a curve, and of each argument of a surface.
_CURVE_SIZE, _SURFACE_SIZE = 20, 6
# By default, total variation has a knot at each distinct value, or at this many quantiles of them.
_MAX_DEFAULT_KNOTS = 200
# The limit for all smooths together. Each iteration of a fit costs n times its square.
MAX_SMOOTH_COLUMNS = 2000
# The basis is evaluated in blocks of this many cells, which stay in the cache.
_BLOCK_CELL_COUNT = 2**16


@dataclass(eq=False)
class Smooth:
    """One call to ``s``, which has one function, or one for each of the ``levels`` of ``by``.

    Attributes
    ----------
    bases : tuple of SplineBasis
        The basis of each argument, which all levels share.
    ranges : ndarray of shape (functions, arguments, 2)
        The least and greatest training values, or the ``cyclic`` interval.
    means : ndarray of shape (functions, width) or None
        The means that centre each function on its rows. None if ``by`` is numeric.
    """

    spec: SmoothSpec
    bases: tuple[SplineBasis, ...]
    levels: list[str] | None
    ranges: Array
    means: Array | None = None

    @property
    def is_centered(self) -> bool:
        """Whether the constant is left to the linear terms. A varying coefficient includes it."""
        return self.spec.by is None or self.levels is not None

    @property
    def width(self) -> int:
        """The number of columns of each function."""
        return math.prod(basis.size for basis in self.bases) - self.is_centered

    @property
    def term_names(self) -> list[str]:
        """The name of each function."""
        name = self.spec.name
        return [name] if self.levels is None else [f"{name}[{level}]" for level in self.levels]

    @cached_property
    def _removed_index(self) -> int:
        """The index of the central B-spline, which is nonzero in more rows than one at an end."""
        sizes = [basis.size for basis in self.bases]
        return int(np.ravel_multi_index([size // 2 for size in sizes], sizes))

    @cached_property
    def _kept_indices(self) -> Array:
        indices = np.arange(self.width + self.is_centered)
        return np.delete(indices, self._removed_index) if self.is_centered else indices

    @cached_property
    def template(self) -> SmoothTerm:
        """The fields of a `SmoothTerm` that all the functions share."""
        spec, bases, kept = self.spec, self.bases, self._kept_indices
        penalties, differences, shape_rows = [], None, None
        if spec.penalty == "total_variation":
            differences = bases[0].compute_difference_rows()[:, kept]
        else:
            for curved in bases:
                integrals = [basis.integrate_products(2 * (basis is curved)) for basis in bases]
                penalties.append(reduce(np.kron, integrals)[np.ix_(kept, kept)])
        if spec.shape:
            shape_rows = bases[0].compute_shape_rows(spec.shape)[:, kept]
        null_space = reduce(np.kron, [basis.compute_null_space() for basis in bases])
        if self.is_centered:
            null_space = (null_space - null_space[self._removed_index])[kept, 1:]
        matrices = tuple(penalties), differences, shape_rows
        return SmoothTerm(
            spec.name, spec.variables, slice(0), *matrices, spec.smoothing, null_space
        )

    def evaluate_function(self, index: int, arguments: Sequence[Array]) -> Array:
        """Return the columns of one function, at the values of its ``arguments``."""
        columns = np.empty((len(arguments[0]), self.width))
        self._write_splines(arguments, columns, None)
        return columns if self.means is None else np.asarray(columns - self.means[index])

    def _write_splines(self, arguments: Sequence[Array], out: Array, rows: Array | None) -> None:
        """Write the uncentred columns in ``rows`` of ``out``, or in all its rows."""
        step = _BLOCK_CELL_COUNT // self.width + 1
        for start in range(0, len(out if rows is None else rows), step):
            block: Any = slice(start, start + step) if rows is None else rows[start : start + step]
            pairs = zip(self.bases, arguments, strict=True)
            splines, *others = (basis.evaluate_functions(x[block]) for basis, x in pairs)
            for other in others:
                splines = (splines[:, :, None] * other[:, None, :]).reshape(len(splines), -1)
            out[block] = splines[:, self._kept_indices]

    def write_columns(self, values: Mapping[str, Any], out: Array, counts: Array | None) -> None:
        """Fill the zeros ``out`` from the factors' ``values``. The first call sets ``means``."""
        arguments = _read_arguments(self.spec, values)
        if not self.is_centered:
            self._write_splines(arguments, out, None)
            with np.errstate(invalid="ignore"):
                out *= values[str(self.spec.by)][:, None]
            return
        level_rows = [None] if self.levels is None else _split_rows(values[str(self.spec.by)])
        means = []
        for index, rows in enumerate(level_rows):
            columns = out[:, index * self.width : (index + 1) * self.width]
            self._write_splines(arguments, columns, rows)
            selected = slice(None) if rows is None else rows
            if self.means is None:
                weights = np.ones(len(out)) if counts is None else counts
                means.append(weights[selected] @ columns[selected] / weights[selected].sum())
            columns[selected] -= means[index] if self.means is None else self.means[index]
        self.means = np.array(means) if self.means is None else self.means


def get_level_codes(values: Any) -> tuple[Array, list[Any]] | None:
    """Return the codes and the levels of a categorical or boolean factor; None for numbers."""
    if isinstance(values, pd.Categorical):
        return values.codes, values.categories.tolist()
    return (values.astype(np.int8), [False, True]) if values.dtype == bool else None


def _split_rows(values: Any) -> list[Any]:
    """Return the row indices of each level of a categorical or boolean factor."""
    factor = get_level_codes(values)
    assert factor is not None
    codes, levels = factor
    return [np.flatnonzero(codes == code) for code in range(len(levels))]


def _read_arguments(spec: SmoothSpec, values: Mapping[str, Any]) -> list[Array]:
    for code in spec.factor_codes:
        if values[code].ndim != 1:
            raise InputError(
                f"In {spec.name}, {code!r} must be one column; got {values[code].shape[1]}."
            )
    for code in spec.variables:
        if factor := get_level_codes(values[code]):
            raise InputError(
                f"In {spec.name}, {code!r} must be numeric, but has the levels "
                f"{format_items(factor[1])}. Write it as a linear term, as by={code} in another "
                "variable's smooth, or as the factor of a random intercept."
            )
    return [values[code] for code in spec.variables]


def _fit_basis(spec: SmoothSpec, index: int, x: Array) -> SplineBasis:
    code, distinct_values = spec.variables[index], find_distinct_values(x, spec.cyclic)
    count = len(distinct_values)
    subject = f"In {spec.name}, {code!r}" + (f", wrapped to {spec.cyclic}," if spec.cyclic else "")
    if count == 1:
        raise InputError(f"{subject} is the constant {x[0]:g}. Remove the term.")
    if count < spec.min_size:
        raise InputError(
            f"{subject} has {count} distinct values, and a smooth requires at least "
            f"{spec.min_size}. Write it as a linear term or as C({code})."
        )
    default_size = _CURVE_SIZE if len(spec.variables) == 1 else _SURFACE_SIZE
    default_size = _MAX_DEFAULT_KNOTS if spec.penalty == "total_variation" else default_size
    size = min(default_size, count) if spec.k is None else spec.k[index]
    if size > count:
        raise InputError(
            f"{subject} has {count:,} distinct values, fewer than k={size}. Reduce or omit k."
        )
    bounds = spec.cyclic or (x.min(), x.max())
    return SplineBasis.from_quantiles(distinct_values, bounds, size, spec.degree, bool(spec.cyclic))


def _fit_smooth(spec: SmoothSpec, values: Mapping[str, Any]) -> Smooth:
    arguments = _read_arguments(spec, values)
    factor = None if spec.by is None else get_level_codes(values[spec.by])
    for code in spec.variables if factor else spec.factor_codes:
        try:
            require_finite(values[code][:, None], [code])
        except InputError as error:
            raise InputError(f"In {spec.name}, {error}") from None
    if spec.by is not None and not factor and not np.ptp(by := values[spec.by]):
        raise InputError(f"In {spec.name}, {spec.by!r} is the constant {by[0]:g}. Omit by.")
    bases = tuple(_fit_basis(spec, index, x) for index, x in enumerate(arguments))
    ranges = np.array([[(basis.lower, basis.upper) for basis in bases]])
    return Smooth(spec, bases, list(map(str, factor[1])) if factor else None, ranges)


def _compute_level_ranges(smooth: Smooth, values: Mapping[str, Any]) -> Array:
    spec, ranges = smooth.spec, []
    for name, rows in zip(smooth.term_names, _split_rows(values[str(spec.by)]), strict=True):
        for code in spec.variables:
            x = values[code][rows]
            if not len(x) or x.min() == x.max():
                raise InputError(
                    f"In {name}, {code!r} has {min(len(x), 1)} distinct values, and each level of "
                    f"{spec.by!r} requires at least 2. Drop that level, or merge it with another."
                )
            ranges.append(spec.cyclic or (x.min(), x.max()))
    return np.reshape(ranges, (-1, len(spec.variables), 2))


def count_columns(smooths: Sequence[Smooth]) -> int:
    """Return the number of columns of ``smooths``, and raise if it exceeds the limit."""
    counts = {smooth.spec.name: smooth.width * len(smooth.term_names) for smooth in smooths}
    if (total := sum(counts.values())) > MAX_SMOOTH_COLUMNS:
        largest = max(counts, key=counts.__getitem__)
        raise SizeLimitError(
            f"The smooths have {total:,} columns, {counts[largest]:,} of them in {largest}, which "
            f"exceeds the limit of {MAX_SMOOTH_COLUMNS:,}. Reduce k or the levels of by."
        )
    return total


def _reject_shared_variables(smooths: Sequence[Smooth]) -> None:
    """Raise if two smooths both contain a variable's linear function, which has no penalty.

    With a factor ``by``, the rank check would instead report that factor's main effect.
    """
    specs = [smooth.spec for smooth in smooths if smooth.is_centered and not smooth.spec.cyclic]
    for first, second in combinations(specs, 2):
        if shared := [code for code in first.variables if code in second.variables]:
            raise CollinearityError(
                f"{first.name} and {second.name} are collinear: each contains the linear function "
                f"of {shared[0]!r}, which has no penalty. Remove one. s(x, z) contains s(x) and "
                "s(z), and s(x, by=g) for a factor g contains s(x)."
            )


def fit_smooths(specs: Sequence[SmoothSpec], values: Mapping[str, Any]) -> list[Smooth]:
    """Choose the knots of each smooth, from the factors' training ``values``."""
    smooths = [_fit_smooth(spec, values) for spec in specs]
    count_columns(smooths)
    _reject_shared_variables(smooths)
    for smooth in smooths:
        if smooth.levels is not None:
            smooth.ranges = _compute_level_ranges(smooth, values)
    return smooths


def list_smooth_terms(smooths: Sequence[Smooth], start: int) -> list[SmoothTerm]:
    """Return a term for each function, with consecutive columns from ``start``."""
    terms = []
    for smooth in smooths:
        for name, ranges in zip(smooth.term_names, smooth.ranges.tolist(), strict=True):
            columns = slice(start, start := start + smooth.width)
            bounds = tuple(map(tuple, ranges))
            terms.append(smooth.template._replace(name=name, columns=columns, ranges=bounds))
    return terms


def append_smooth_columns(
    linear: Array, smooths: Sequence[Smooth], values: Mapping[str, Any], counts: Array | None = None
) -> Array:
    """Return the ``linear`` columns, and then those of ``smooths``, which are written in place."""
    if not smooths:
        return linear
    n, start = linear.shape
    check_shape(n, p := start + count_columns(smooths))
    X = np.zeros((n, p))
    X[:, :start] = linear
    for smooth in smooths:
        columns = slice(start, start := start + count_columns([smooth]))
        smooth.write_columns(values, X[:, columns], counts)
    return X
