"""Linear constraints on named coefficients, and the fit under them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qrci._estimators.fit import Fit, Restrictions
from qrci._solver.constraints import Constraints, Infeasible, solve_constrained
from qrci._solver.noncrossing import solve_noncrossing, solve_noncrossing_with_effects
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InputError

# The maximum number of constraints that a message lists.
MAX_LISTED_CONSTRAINTS = 20


class ConflictingConstraintsError(InputError):
    """No coefficients satisfy the constraints, whatever the data."""


class NamedConstraints(NamedTuple):
    """``constraints`` on the columns ``names``, with a label for each constraint."""

    names: Sequence[Any]
    constraints: Constraints
    labels: list[str]

    @classmethod
    def create_empty(cls, names: Sequence[Any]) -> NamedConstraints:
        """Return a set of no constraints."""
        rows = np.empty((0, len(names)))
        return cls(names, Constraints(rows, np.empty(0), np.empty(0, dtype=bool)), [])

    def select_columns(self, names: Sequence[Any], *, are_others_zero: bool) -> NamedConstraints:
        """Return the constraints on a subset of the columns, without those that involve none.

        The other coefficients are zero or, if their columns are collinear, unidentified.
        """
        if len(names) == len(self.names):
            return self
        is_kept = get_column_mask(self.names, names)
        rows = self.constraints.rows
        is_involved = rows[:, is_kept].any(axis=1)
        if not are_others_zero and (is_mixed := is_involved & rows[:, ~is_kept].any(axis=1)).any():
            label = self.labels[is_mixed.argmax()]
            raise InputError(f"The constraint {label!r} involves a collinear or zero column.")
        indices = np.flatnonzero(is_involved)
        constraints = self.constraints._replace(rows=rows[:, is_kept]).select_rows(indices)
        return NamedConstraints(names, constraints, [self.labels[i] for i in indices])

    def select_labels(self, names: Sequence[Any]) -> list[str]:
        """Return the labels of the constraints that involve a subset of the columns."""
        return self.select_columns(names, are_others_zero=True).labels

    @contextmanager
    def translate_infeasibility(self) -> Iterator[None]:
        """Report conflicting constraints by their labels."""
        try:
            yield
        except Infeasible as error:
            conflict = format_items([self.labels[i] for i in error.indices], MAX_LISTED_CONSTRAINTS)
            message = f"The constraints are infeasible: {conflict} cannot all hold."
            raise ConflictingConstraintsError(message) from None


def get_column_mask(names: Sequence[Any], subset: Sequence[Any]) -> Array:
    """Return which of ``names`` are in ``subset``."""
    members = set(subset)
    return np.array([name in members for name in names], dtype=bool)


def restrict_fit(unrestricted: Fit, named: NamedConstraints, noncrossing: bool | Array) -> Fit:
    """Return the optimum under constraints, and with `LinearEstimator.noncrossing`."""
    constraints = named.constraints
    with named.translate_infeasibility():
        pairs = [solve_constrained(solution, constraints) for solution in unrestricted.solutions]
    solutions, binding = zip(*pairs, strict=True)
    if is_ordered := noncrossing is not False:
        if unrestricted.problem.levels:
            solutions = solve_noncrossing_with_effects(solutions, constraints)
        else:
            rows = noncrossing if isinstance(noncrossing, np.ndarray) else unrestricted.X
            solutions = solve_noncrossing(solutions, rows, constraints)
        binding = tuple(constraints.find_binding(solution.coef) for solution in solutions)
    by_tau = {solution.tau: solution for solution in unrestricted.solutions}
    binding_by_tau = dict(zip(by_tau, binding, strict=True))
    restrictions = Restrictions(
        by_tau, constraints, named.labels, binding_by_tau, noncrossing=is_ordered
    )
    return replace(unrestricted, solutions=solutions, restrictions=restrictions)
