"""The directions of an additive design that have no penalty. Only they can be unidentified."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrci._data.collinearity import AliasedColumns, build_collinearity_error
from qrci._data.smooth_terms import SmoothTerm
from qrci._solver import Problem
from qrci._typing import Array
from qrci.errors import CollinearityError

# A combination of a smooth's columns that is this small, relative to them, is rounding error.
_ZERO_TOLERANCE = 1e-13
_LINEAR_ADVICE = (
    "A smooth contains the linear function of its variables, and a numeric by. Remove the linear "
    "term, or pass collinear='drop'."
)
_SMOOTH_ADVICE = "The linear part of a smooth has no penalty. Remove one of the smooths."


class UnpenalizedDesign:
    """The null space of each smooth's penalty, and then the linear columns, without random factors.

    In that order, a linear column that duplicates a null space is the redundant one. In the full
    ``problem``, the linear columns precede those of the smooth ``terms``.
    """

    def __init__(self, problem: Problem, terms: Sequence[SmoothTerm]) -> None:
        X = problem.X
        self._terms, self._column_count = terms, X.shape[1]
        self._linear_count = terms[0].columns.start if terms else X.shape[1]
        self._spans: list[slice] = []
        blocks, self._null_count = [], 0
        for term in terms:
            block = X[:, term.columns] @ term.null_space
            # The rank check is relative to each column's norm, so it would accept rounding error.
            magnitudes = np.abs(block).max(axis=0)
            block[:, magnitudes < _ZERO_TOLERANCE * magnitudes.max(initial=0)] = 0
            blocks.append(block)
            self._spans.append(slice(self._null_count, self._null_count + block.shape[1]))
            self._null_count += block.shape[1]
        if terms:
            problem = replace(problem, X=np.hstack([*blocks, X[:, : self._linear_count]]))
        self.problem = replace(problem, levels=()) if problem.levels else problem

    @property
    def has_full_rank(self) -> bool:
        """Whether the columns are linearly independent."""
        return not self.problem.X.shape[1] or self.problem.design.find_singularity() is None

    def expand_coefficients(self, coef: Array) -> Array:
        """Return the coefficients of the full design that have the same fitted values."""
        pairs = zip(self._terms, self._spans, strict=True)
        smooth_coefs = [term.null_space @ coef[span] for term, span in pairs]
        return np.concatenate([coef[self._null_count :], *smooth_coefs])

    def explain_collinearity(
        self, names: Sequence[Any], spans: Mapping[Any, range]
    ) -> CollinearityError:
        """Return the error for a singular design, given the full design's names and terms."""
        offset, null_names, terms = self._null_count, [], {}
        for term, span in zip(self._terms, self._spans, strict=True):
            null_names += [term.name] * (span.stop - span.start)
            terms[term.name] = range(span.start, span.stop)
        for name, columns in spans.items():
            terms.setdefault(name, range(columns.start + offset, columns.stop + offset))
        kept = self.problem.drop_redundant_columns()[1]
        advice = _LINEAR_ADVICE if self._has_null_spaces(kept) else _SMOOTH_ADVICE
        advice = advice if offset else "Remove the column, or pass collinear='drop'."
        all_names = [*null_names, *names[: self._linear_count]]
        return build_collinearity_error(self.problem, all_names, terms, [], advice)

    def _has_null_spaces(self, kept: Array) -> bool:
        return bool(np.count_nonzero(kept < self._null_count) == self._null_count)

    def find_aliases(self, rounding_errors: Array) -> AliasedColumns | None:
        """Return the full design's redundant linear columns; None if dropping them is not enough.

        ``rounding_errors`` has the largest change that `restore_collinearity` made in each column.
        """
        offset = self._null_count
        errors = np.zeros(self.problem.X.shape[1])
        errors[offset:] = rounding_errors[: self._linear_count]
        if not self.problem.X.any():
            return None
        aliases = AliasedColumns.from_problem(self.problem, errors)[1]
        if not self._has_null_spaces(aliases.kept_indices):
            return None
        dropped = [j - offset for j in aliases.dropped_indices]
        kept = np.delete(np.arange(self._column_count), dropped)
        combinations = [(self.expand_coefficients(c), e) for c, e in aliases.combinations]
        return AliasedColumns(kept, dropped, combinations, aliases.tolerances)
