"""Least squares on an absorbed design under other weights, without building its columns again."""

import numpy as np
from scipy.linalg import eigvalsh

from qrci._solver.design import Design
from qrci._solver.sparse.designs import AbsorbedDesign
from qrci._solver.sparse.normal_equations import NormalEquations
from qrci._typing import Array


class ReweightedLeastSquares:
    """The normal equations of ``design``, with its weights times the positive ``multipliers``."""

    def __init__(self, design: Design, multipliers: Array) -> None:
        assert isinstance(design, AbsorbedDesign)
        self._design, columns = design, design.columns
        self._weights = columns.u * columns.sort_rows(multipliers)
        self._equations = NormalEquations(columns, self._weights)

    def compute_min_information(self) -> float:
        """Return the least share of any slope's information that the multipliers retain."""
        columns = self._design.columns
        if not len(columns.Zt):
            return 1.0
        return float(eigvalsh(self._equations.G, (columns.Zt * columns.u) @ columns.Zt.T)[0])

    def solve_response(self, y: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the coefficients and effects of y."""
        columns = self._design.columns
        scores = columns.compute_scores(self._weights * columns.sort_rows(y))
        theta = columns.to_coefficients(self._equations.solve_system(scores))
        return self._design.split_parameters(*np.split(theta, columns.sizes[:1]))
