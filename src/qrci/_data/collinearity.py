"""Reporting and dropping columns that are linear combinations of other columns."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrci._data.absorbed import count_singletons
from qrci._data.matrices import as_dense
from qrci._solver import Problem
from qrci._solver.problem import compute_fitted_values
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import CollinearityError

# A message names a column whose contribution to a combination exceeds this fraction of the largest.
_MIN_RELATIVE_CONTRIBUTION = 1e-6
# To allow for rounding, a new row may deviate from a combination by this multiple of the largest
# training residual, plus this fraction of the magnitude of the combination's terms.
_RESIDUAL_MULTIPLIER, _RELATIVE_TOLERANCE = 100, 1e-12
_DEFAULT_ADVICE = "Remove the column, or pass collinear='drop' (for fit_regularized, 'keep')."


def get_dense_column(X: Array, j: int) -> Array:
    """Return column j of a dense or sparse matrix, as a dense vector."""
    return as_dense(X[:, j : j + 1])[:, 0]


def compute_column_scales(X: Array) -> Array:
    """Return the largest absolute value in each column of a dense or sparse matrix."""
    return as_dense(abs(X).max(axis=0)).ravel()


def _split_columns(problem: Problem) -> tuple[Problem, Array, list[int]]:
    """Return the problem on its independent columns, their indices, and the other indices."""
    reduced, kept = problem.drop_redundant_columns()
    return reduced, kept, np.delete(np.arange(problem.X.shape[1]), kept).tolist()


def build_collinearity_error(
    problem: Problem,
    names: Sequence[Hashable],
    terms: Mapping[Any, range],
    factor_names: list[str],
    advice: str = _DEFAULT_ADVICE,
) -> CollinearityError:
    """Return an error naming the first collinear column, and the terms and factors that span it."""
    reduced, kept, (j, *later_indices) = _split_columns(problem)
    x = get_dense_column(problem.X, j)
    subject = f"The column {names[j]!r}"
    later_names = format_items([names[k] for k in later_indices])
    later_note = f" Later columns are also collinear: {later_names}." if later_indices else ""
    if not x.any():
        return CollinearityError(
            f"{subject} is zero in every row, so it is collinear.{later_note} {advice}"
        )
    coef, effects = reduced.design.solve_least_squares(x)
    contributions = np.abs(coef) * compute_column_scales(reduced.X)
    effect_ranges = [np.ptp(effect) for effect in effects]
    threshold = _MIN_RELATIVE_CONTRIBUTION * max([*contributions, *effect_ranges])
    contributing = set(kept[contributions > threshold].tolist())
    spanning_terms = [term for term, columns in terms.items() if contributing.intersection(columns)]
    spanning_factors = [
        name for name, size in zip(factor_names, effect_ranges, strict=True) if size > threshold
    ]
    if factor_names and not spanning_terms:
        singleton_count = count_singletons(problem.levels, problem.counts)
        singleton_note = ""
        if 2 * singleton_count > len(x):
            singleton_note = f" {singleton_count:,} of {len(x):,} rows are singletons in a level."
        absorbing_factors = format_items(spanning_factors or factor_names)
        return CollinearityError(
            f"{subject} is absorbed by the effects of {absorbing_factors}, "
            f"so it has no coefficient.{singleton_note}{later_note} {advice}"
        )
    if str(names[j]).startswith(("cr(", "cc(", "te(")):
        advice = 'This spline basis spans a constant unless you pass it constraints="center".'
    weight_note = "" if reduced.weights is None else ", with these weights,"
    factor_note = (
        f", and of the effects of {format_items(spanning_factors)}" if spanning_factors else ""
    )
    return CollinearityError(
        f"{subject} is{weight_note} collinear: a linear combination of "
        f"{format_items(spanning_terms)}{factor_note}.{later_note} {advice} If the variables have "
        "a large mean relative to their spread, centre them instead."
    )


def _evaluate_combination(
    X: Array, level_codes: tuple[Array, ...], coef: Array, effects: tuple[Array, ...]
) -> Array:
    # Random factors are in no combination, which then has no effects.
    return compute_fitted_values(X, level_codes if effects else (), coef, effects)


class AliasedColumns(NamedTuple):
    """The indices of the kept and dropped columns, and how the former determine the latter.

    For each dropped column, ``combinations`` has the coefficients and absorbed effects that
    reproduce it, and ``tolerances`` the absolute deviation that a new row is allowed.
    """

    kept_indices: Array
    dropped_indices: list[int]
    combinations: list[tuple[Array, tuple[Array, ...]]]
    tolerances: list[float]

    @classmethod
    def from_problem(
        cls, problem: Problem, rounding_errors: Array
    ) -> tuple[Problem, AliasedColumns]:
        """Return a singular problem on its independent columns, and the aliases of the others.

        ``rounding_errors`` has the largest change that `restore_collinearity` made in each column.
        """
        reduced, kept, dropped = _split_columns(problem)
        column_scales = compute_column_scales(reduced.X)
        combinations, tolerances = [], []
        for j in dropped:
            x = get_dense_column(problem.X, j)
            coef, effects = reduced.design.solve_least_squares(x)
            residuals = x - compute_fitted_values(reduced.X, reduced.levels, coef, effects)
            max_residual = np.abs(residuals).max() + rounding_errors[j]
            scale = column_scales @ np.abs(coef) + sum(np.abs(effect).max() for effect in effects)
            tolerance = _RESIDUAL_MULTIPLIER * max_residual + _RELATIVE_TOLERANCE * scale
            combinations.append((coef, effects))
            tolerances.append(float(tolerance))
        return reduced, cls(kept, dropped, combinations, tolerances)

    def restore_columns(self, X: Array, level_codes: tuple[Array, ...]) -> Array:
        """Return all columns in their original order, given the kept columns X."""
        aliased = [_evaluate_combination(X, level_codes, *pair) for pair in self.combinations]
        order = np.argsort([*self.kept_indices, *self.dropped_indices])
        return np.column_stack([as_dense(X), *aliased])[:, order]

    def drop_columns(self, X: Array, level_codes: tuple[Array, ...]) -> tuple[Array, Array]:
        """Return the kept columns of new rows, and a mask of the combinations each row violates."""
        X_kept = X[:, self.kept_indices]
        magnitudes = abs(X_kept)
        violations = []
        for j, (coef, effects), tolerance in zip(
            self.dropped_indices, self.combinations, self.tolerances, strict=True
        ):
            residuals = get_dense_column(X, j) - _evaluate_combination(
                X_kept, level_codes, coef, effects
            )
            row_tolerances = tolerance + _RELATIVE_TOLERANCE * (magnitudes @ np.abs(coef))
            violations.append(np.abs(residuals) > row_tolerances)
        return X_kept, np.column_stack(violations)
