"""Contrast coding: from the values of a formula's factors to the columns of a design matrix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import patsy

from qrci._data.matrices import check_shape
from qrci._formula.parser import Term
from qrci._typing import Array
from qrci.errors import InputError, SizeLimitError

# Incomplete rows are dropped before patsy runs, and the design is checked for NaN afterwards.
_KEEP_ALL_ROWS = patsy.NAAction(NA_types=[])


class Coding:
    """The columns that ``terms`` produce, inferred from the ``values`` of their factors.

    With ``has_effects``, absorbed effects replace the intercept: contrasts are coded as if there
    were one, and ``terms`` must not include it.

    Attributes
    ----------
    names : list of str
        The name of each column.
    slices : dict
        The columns of each term.
    categorical_terms : list of str
        The terms that have a categorical or boolean factor.
    """

    def __init__(
        self, terms: Sequence[Term], values: Mapping[str, Any], *, has_effects: bool
    ) -> None:
        self._terms, self._first_column = terms, int(has_effects)
        self._design_info: Any = None
        self.categorical_terms = list[str]()
        if all(len(term) <= 1 for term in terms) and all(
            value.ndim == 1 and value.dtype == float for value in values.values()
        ):
            # Each term is one numeric column, which numpy copies much faster than patsy does.
            self.names = [term[0] if term else "Intercept" for term in terms]
            self.slices = {name: slice(j, j + 1) for j, name in enumerate(self.names)}
        else:
            self._infer_with_patsy(values)

    @property
    def uses_patsy(self) -> bool:
        """Whether any column differs from the values of a factor."""
        return self._design_info is not None

    def _infer_with_patsy(self, values: Mapping[str, Any]) -> None:
        offset = self._first_column
        terms = [patsy.Term(map(patsy.LookupFactor, t)) for t in (*[()] * offset, *self._terms)]
        try:
            [self._design_info] = patsy.design_matrix_builders(
                [terms], lambda: iter([values]), patsy.EvalEnvironment([]), _KEEP_ALL_ROWS
            )
        except patsy.PatsyError as error:
            raise InputError(f"The formula cannot be used: {error}") from error
        self.names = self._design_info.column_names[offset:]
        self.slices = {
            name: slice(span.start - offset, span.stop - offset)
            for name, span in list(self._design_info.term_name_slices.items())[offset:]
        }
        categorical = {code for code, value in values.items() if value.dtype != float}
        self.categorical_terms = [
            term.name() for term in terms if categorical & {f.name() for f in term.factors}
        ]

    def build_design(self, values: Mapping[str, Any], row_count: int) -> Array:
        """Return the design matrix for the factors' ``values``."""
        check_shape(row_count, len(self.names))
        if self.uses_patsy:
            with np.errstate(invalid="ignore"):
                [X] = patsy.build_design_matrices([self._design_info], values, _KEEP_ALL_ROWS)
            return np.asarray(X)[:, self._first_column :]
        design = np.empty((row_count, len(self._terms)), order="F")
        for j, term in enumerate(self._terms):
            design[:, j] = values[term[0]] if term else 1
        return design


def check_level_counts(
    terms: Sequence[Term], level_counts: Mapping[str, int], row_count: int, max_levels: float
) -> None:
    """Reject an oversized factor or design before patsy allocates a square contrast matrix."""
    if not level_counts:
        return
    largest = max(level_counts, key=level_counts.__getitem__)
    if level_counts[largest] > max_levels:
        raise SizeLimitError(
            f"{largest!r} has {level_counts[largest]:,} levels in {row_count:,} rows, like an "
            f"identifier, which is past the limit of {int(max_levels):,} for a factor. Remove it, "
            "pass it as groups=, or absorb it after a |."
        )
    column_count = sum(math.prod(level_counts.get(code, 2) - 1 for code in term) for term in terms)
    try:
        check_shape(row_count, column_count)
    except SizeLimitError as error:
        raise SizeLimitError(
            f"With the {level_counts[largest]:,} levels of {largest!r}, {error} To fit it without "
            "dummies and without a penalty, absorb it after a |."
        ) from None
