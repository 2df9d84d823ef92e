"""Basis expansions of each predictor into several columns."""

from collections.abc import Callable
from numbers import Integral

import numpy as np

from qrci._formula.consistency_check import freeze_value
from qrci._typing import Array
from qrci._validation import check_choice, check_count
from qrci.errors import InputError

type Basis = int | str | Callable[[Array], Array] | None

_DEGREES = {"linear": 1, "quadratic": 2, "cubic": 3, "poly": 3}
_KNOT_QUANTILES = [0.05, 0.35, 0.65, 0.95]


def check_basis(basis: Basis) -> Basis:
    """Return None for a linear basis, a polynomial's degree, "spline", or the user's function."""
    if isinstance(basis, str):
        check_choice(basis, "basis", [*_DEGREES, "spline"])
        basis = _DEGREES.get(basis, basis)
    elif basis is not None and not callable(basis):
        basis = check_count(basis, "basis", maximum=10)
    return None if basis == 1 else freeze_value(basis)


def evaluate_basis(basis: Callable[[Array], Array], x: Array) -> Array:
    """Return a user's basis of one predictor, as a matrix with a row for each value."""
    try:
        with np.errstate(all="ignore"):
            columns = np.column_stack([basis(x.copy())]).astype(float)
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"basis failed on a predictor: {error}") from error
    if columns.ndim != 2 or len(columns) != len(x):
        raise InputError(
            f"basis must return one row for each of {len(x)} values; got shape {columns.shape}."
        )
    return columns


def _stack_expansions(expansions: list[Array]) -> Array:
    if len(widths := {columns.shape[1] for columns in expansions}) > 1:
        raise InputError(
            "basis must return the same number of columns for every predictor; got "
            f"{sorted(widths)}."
        )
    stacked = np.array([columns.T for columns in expansions])
    if not np.isfinite(stacked).all():
        raise InputError(
            "basis gave NaN or infinity for a predictor. It must be defined on every value of "
            "every column of X, including constant columns."
        )
    return stacked


def expand_basis(basis: Basis, x: Array, training_values: Array) -> Array:
    """Expand predictors of shape (k, n) to columns of shape (k, q, n).

    ``training_values`` determine each predictor's centre, scale and knots.
    """
    if basis is None:
        return x[:, None]
    if callable(basis):
        return _stack_expansions([evaluate_basis(basis, row) for row in x])
    center = training_values.mean(axis=1, keepdims=True)
    scale = np.ptp(training_values, axis=1, keepdims=True)
    scale = np.where(scale > 0, scale, 1)
    x = (x - center) / scale
    if isinstance(basis, Integral):
        return np.cumprod(np.repeat(x[:, None], basis, axis=1), axis=1)
    # A natural cubic spline: truncated cubes, combined to be linear beyond the boundary knots.
    knots = (np.quantile(training_values, _KNOT_QUANTILES, axis=1)[..., None] - center) / scale
    cubes = (x - knots).clip(0) ** 3
    knot_distances = knots[-1] - knots[:-1]
    differences = (cubes[:-1] - cubes[-1]) / np.where(knot_distances > 0, knot_distances, 1)
    return np.stack([x, *(differences[:-1] - differences[-1])], axis=1)


def orthonormalize_columns(
    columns: Array, covariates: Array, weights: Array | None = None
) -> tuple[Array, Array]:
    """Orthogonalise each predictor's columns to ``covariates`` and to each other.

    Returns the columns with weighted mean square 1, and the root mean square of each residual. A
    linearly dependent column is set to 0. ``covariates`` are whitened, and the first is constant.
    """
    n = columns.shape[2]

    def apply_weights(values: Array) -> Array:
        return values if weights is None else values * weights

    columns = columns - columns[..., :1]
    columns -= apply_weights(columns).mean(axis=2, keepdims=True)
    initial_scales = np.sqrt(np.vecdot(apply_weights(columns), columns) / n)
    scales = initial_scales.copy()
    for j in range(columns.shape[1]):
        column = columns[:, j]
        previous = columns[:, :j]
        # Reorthogonalisation is needed only if the first pass has cancelled most of a column.
        for _ in range(2 if j or len(covariates) > 1 else 0):
            column -= (column @ apply_weights(covariates).T / n) @ covariates
            if j:
                coef = np.vecdot(previous, apply_weights(column)[:, None]) / n
                column -= np.einsum("kj,kji->ki", coef, previous)
            scales[:, j] = np.sqrt(np.vecdot(apply_weights(column), column) / n)
            if (scales[:, j] >= initial_scales[:, j] / 2).all():
                break
        scales[scales[:, j] <= 1e-9 * initial_scales[:, j], j] = 0
        column *= 1 / np.where(scales[:, j] > 0, scales[:, j], np.inf)[:, None]
    return columns, scales
