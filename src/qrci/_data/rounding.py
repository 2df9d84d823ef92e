"""Columns that are collinear up to float32 rounding error.

Three float32 shares add up to 1 with an error near 1e-8, which a float64 rank check treats as
full rank. Such a column is replaced by the linear combination that it approximates. That changes
it by less than its rounding error, and every later rank check then treats it as in float64.

Rounding is detected from the values, since a cast to float64 keeps the error and loses the dtype.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from qrci._data.matrices import as_dense, is_sparse
from qrci._solver import Problem
from qrci._solver.problem import compute_fitted_values
from qrci._solver.refit.grouped import GroupedProblem
from qrci._typing import Array

# The relative error of a value that eight float32 operations produced, each within eps / 2.
RELATIVE_ERROR = 4 * float(np.finfo(np.float32).eps)
# Halfway between that error and 1 on a log scale. A larger relative change in a term is a
# discontinuity, and a column whose relative residual is larger is not examined.
_MAX_PROPAGATED_ERROR = RELATIVE_ERROR**0.5
# float32 represents the integers below this exactly.
_MAX_EXACT_INTEGER = 2**24
# The last 8 of float32's 24 significant bits. They are zero in an exact value such as 1980.25, and
# in 1 of 256 rounded values.
_LOW_BITS = 0xFF
# The number of evenly spaced rows that are sampled to test for rounded columns.
_SAMPLE_ROW_COUNT = 256


def find_rounded_cells(X: Array) -> tuple[Array, Array]:
    """Return masks of the cells that appear rounded to float32, and that float32 can represent."""
    with np.errstate(over="ignore"):
        X_float32 = X.astype(np.float32)
    is_representable = X_float32 == X
    is_rounded = is_representable & (X_float32.view(np.uint32) & _LOW_BITS != 0)
    if is_rounded.any():
        is_rounded &= (X_float32 != np.rint(X_float32)) | (np.abs(X_float32) >= _MAX_EXACT_INTEGER)
    return is_rounded, is_representable


def find_rounded_columns(X: Array) -> Array:
    """Return, for each column of a matrix or for one vector, whether it was rounded to float32."""
    is_rounded, is_representable = find_rounded_cells(X)
    return np.asarray(is_rounded.any(axis=0) & is_representable.all(axis=0))


def has_rounded_column(arrays: Iterable[Any]) -> bool:
    """Return whether a sample of rows shows float32 rounding in any column of ``arrays``."""
    samples = (X[:: X.shape[0] // _SAMPLE_ROW_COUNT + 1] for X in arrays if X.dtype.kind == "f")
    return any(find_rounded_columns(as_dense(sample)).any() for sample in samples)


def perturb_rounded_columns(X: Any, rng: np.random.Generator) -> Any:
    """Return a vector or matrix with `RELATIVE_ERROR`, of random sign, in its rounded columns."""
    if X.dtype.kind != "f":
        return X
    X = as_dense(X)
    return X + X * find_rounded_columns(X) * rng.choice([-RELATIVE_ERROR, RELATIVE_ERROR], X.shape)


def _estimate_rounding_errors(problem: Problem, perturb_design: Callable[[], Array]) -> Array:
    """Return the change in each cell of X that rounding could cause, weighted like the rows."""
    X = as_dense(problem.X)
    rounding_errors = perturb_design() - X
    rounding_errors[~(np.abs(rounding_errors) <= _MAX_PROPAGATED_ERROR * np.abs(X).max(axis=0))] = 0
    if problem.weights is not None:
        rounding_errors *= problem.weights[:, None]
    return (
        rounding_errors
        if problem.counts is None
        else rounding_errors * np.sqrt(problem.counts[:, None])
    )


def _project_column(problem: Problem, j: int, tolerance: float) -> Array:
    """Return the projection of column j on the effects and on the required preceding columns.

    A column is required if omitting it moves the projection by more than ``tolerance``.
    """
    x, preceding = problem.X[:, j], problem.select_columns(np.arange(j))
    coef, effects = preceding.design.solve_least_squares(x)
    projection = compute_fitted_values(preceding.X, preceding.levels, coef, effects)
    required_indices = np.flatnonzero(
        np.abs(coef) > tolerance * preceding.design.coefficient_scales
    )
    minimal_projection = x - preceding.select_columns(
        required_indices
    ).compute_least_squares_residuals(x)
    # Highly correlated columns can each be omitted, but not all together.
    is_sufficient = (
        np.abs(minimal_projection - projection).max() <= np.abs(x - projection).max() * 2
    )
    return np.asarray(minimal_projection if is_sufficient else projection)


def _project_collinear_columns(problem: Problem, rounding_errors: Array) -> Array:
    """Return X, projecting each column whose residual on preceding ones is rounding error."""
    X = np.array(as_dense(problem.X))
    for _ in range(X.shape[1]):
        independent, kept = replace(problem, X=X).drop_redundant_columns()
        if not len(kept):
            break
        design = independent.design
        # Whitening scales each column's residual on the preceding ones to unit norm.
        error_norms = np.linalg.norm(design.whiten(rounding_errors[:, kept]), axis=0)
        if not (error_norms >= 1).any():
            break
        j = int(np.argmax(error_norms >= 1))
        tolerance = error_norms[j] / design.whiten(np.eye(1, len(kept), j))[0, j]
        X[:, kept[j]] = _project_column(independent, j, tolerance)
    return X


def restore_collinearity(
    problem: Problem, perturb_design: Callable[[], Array], group_codes: Array | None
) -> tuple[Problem, Array]:
    """Make collinearity up to rounding exact, within each group if there are ``group_codes``.

    ``perturb_design`` recomputes X after `perturb_rounded_columns` on its inputs. Returns the
    problem, and the largest absolute change in each column.
    """
    unchanged = problem, np.zeros(problem.X.shape[1])
    if group_codes is None:
        independent, kept = problem.drop_redundant_columns()
        if not len(kept) or independent.design.min_relative_residual > _MAX_PROPAGATED_ERROR:
            return unchanged
        X = _project_collinear_columns(problem, _estimate_rounding_errors(problem, perturb_design))
    else:
        X, rounding_errors = problem.X.copy(), _estimate_rounding_errors(problem, perturb_design)
        grouping = GroupedProblem(problem, group_codes, int(group_codes.max()) + 1)
        for rows in map(grouping.get_rows, grouping.find_sensitive_groups(rounding_errors)):
            X[rows] = _project_collinear_columns(problem.select_rows(rows), rounding_errors[rows])
    if not (changes := np.abs(X - as_dense(problem.X)).max(axis=0)).any():
        return unchanged
    return replace(problem, X=csr_array(X) if is_sparse(problem.X) else X), changes
