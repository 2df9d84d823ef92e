"""Crossover from a point near the optimum to a certified vertex, with HiGHS.

The effect of each level in D interpolates one of its rows, the *anchor*. Subtracting the anchor
from the level's other rows eliminates the effect, and the anchor's dual value makes the level's
weighted dual values sum to zero. So HiGHS receives one equation for each column of S and Z, and a
bound on the anchor's dual value for the few levels that have a row in the working set.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from qrci._parallel import iter_row_blocks
from qrci._solver import highs
from qrci._solver.dense.interior_point import compute_median_magnitude, round_dual_to_bounds
from qrci._solver.kernels import levels
from qrci._solver.problem import psi
from qrci._solver.sparse.columns import Columns
from qrci._solver.tie_break import SparseTieBreak
from qrci._typing import Array

_EPS = float(np.finfo(float).eps)
_MAX_REFINEMENTS, _CANCELLATION_TOLERANCE = 6, 1e-10
# A shift in tau of this size is rounding error, but still selects between two optimal anchors.
_MIN_TAU_SHIFT = 1e-13
# The propagation of the basic rows' rounding errors is estimated from this many random draws.
_ERROR_DRAW_COUNT = 3


class Crossover:
    """A hyperplane through the ``anchors`` and the ``basis``, with a dual value for every row.

    ``alpha`` is on D, and ``coef`` on S and X. All arrays are in sorted row order, except y.
    """

    _basis_lu: SuperLU

    def __init__(
        self, columns: Columns, y: Array, u: Array, tau: float, coef: Array, dual: Array
    ) -> None:
        self.columns, self.y, self.u, self.tau = columns, y, u, tau
        self.coef, self.dual = coef, dual
        self.anchors = np.empty(columns.sizes[0], dtype=np.int64)
        self.basis = self._free_columns = np.empty(0, dtype=np.intp)
        self.cost_scale, self.is_dual_feasible = 0.0, False
        self.highs_failure: str | None = None

    def select_anchors(self, tie_break: SparseTieBreak) -> None:
        """Select the anchors, and compute the residuals relative to them."""
        starts = self.columns.starts
        tau_shift = tie_break.tau_shift or _MIN_TAU_SHIFT
        self.residuals = self._compute_partial_residuals()
        levels.find_anchor_rows(
            starts, self.residuals, self.u, self.tau, tau_shift, self.dual, self.anchors
        )
        self.alpha = self._subtract_anchors(self.residuals)

    def _compute_partial_residuals(self) -> Array:
        """Return the residuals before the effects of D are subtracted."""
        columns, s = self.columns, self.columns.sizes[1]
        residuals = columns.sort_rows(self.y - columns.X @ self.coef[s:])
        if s:
            residuals -= columns.S @ self.coef[:s]
        return residuals

    def _subtract_anchors(self, values: Array) -> Array:
        """Subtract each anchor's value from its level's ``values`` in place, and return those."""
        anchor_values: Array = values[self.anchors]
        levels.add_by_level(self.columns.starts, -anchor_values, values)
        return anchor_values

    def get_anchors(self, rows: Array) -> Array:
        """Return the anchors of the ``rows`` that have a level in D."""
        anchors, has_anchor = self._lookup_anchors(rows)
        return np.asarray(anchors[has_anchor > 0])

    def _lookup_anchors(self, rows: Array) -> tuple[Array, Array]:
        """Return the anchor of each row, and an indicator that is 1.0 if it has one."""
        codes = self.columns.get_level_codes(rows)
        return np.append(self.anchors, 0)[codes], (codes < len(self.anchors)).astype(float)

    def _build_differences(self, rows: Array) -> sparse.csr_array:
        """Return ``rows`` of ``[S Z]``, minus the rows of their anchors."""
        anchors, has_anchor = self._lookup_anchors(rows)
        S, Zt = self.columns.S, self.columns.Zt
        dense_block = sparse.csr_array((Zt[:, rows] - Zt[:, anchors] * has_anchor).T)
        if not S.shape[1]:
            return dense_block
        sparse_block = S[rows] - sparse.diags_array(has_anchor) @ S[anchors]
        return sparse.hstack([sparse_block, dense_block], format="csr")

    def _update_anchor_duals(self, tie_break: SparseTieBreak) -> Array:
        """Solve D's dual equations for the anchors, and return the infeasibility on S and Z."""
        columns, L = self.columns, len(self.anchors)
        level_sums = np.empty(L)
        weighted_dual = self.dual - tie_break.tau_shift
        weighted_dual *= self.u
        weighted_dual[self.anchors] = 0
        levels.sum_by_level(columns.starts, weighted_dual, level_sums)
        weighted_dual[self.anchors] = -level_sums
        self.dual[self.anchors] = tie_break.tau_shift - level_sums / self.u[self.anchors]
        return np.asarray(tie_break.slope - columns.compute_scores(weighted_dual)[L:])

    def solve_working_set(self, working_set: Array, tie_break: SparseTieBreak) -> bool:
        """Solve ``working_set`` with HiGHS, the other dual values fixed. Return True on success."""
        tau, u = self.tau, self.u
        A = self._build_differences(working_set)
        if not A.nnz:
            return False
        modified_rows = np.append(working_set, self.anchors)
        previous_dual = self.dual[modified_rows]
        codes = self.columns.get_level_codes(working_set)
        # If a row equals its anchor in every column, its residual's sign determines its dual value.
        self.dual[working_set] = 0
        infeasibility = self._update_anchor_duals(tie_break)
        m = A.shape[1]
        anchored = np.flatnonzero(codes < len(self.anchors))
        active_levels, level_indices = np.unique(codes[anchored], return_inverse=True)
        level_indicators = sparse.csr_array(
            (np.ones(len(anchored)), (anchored, level_indices)), (len(codes), len(active_levels))
        )
        A = sparse.hstack([A, level_indicators], format="csr")
        anchors = self.anchors[active_levels]
        anchor_bounds = u[anchors] * (self.dual[anchors] - np.array([[tau], [tau - 1]]))
        lower, upper = np.hstack([[infeasibility, infeasibility], anchor_bounds])
        cost = self._compute_precise_residuals(working_set)[0]
        cost = highs.scale_costs(cost, self.cost_scale or compute_median_magnitude(cost))
        bounds = (u[working_set] * (tau - 1), u[working_set] * tau)
        csr = A.indptr, A.indices, A.data
        optimum = highs.maximize_objective(cost, bounds, csr, lower, upper)
        self.highs_failure = highs.describe_failure() if optimum is None else None
        if optimum is None:
            self.dual[modified_rows] = previous_dual
            return False
        basic, weighted_dual, activities = optimum
        basic_slacks = -1 - basic[basic < 0]
        anchor_dual = self.dual[anchors] - activities[m:] / u[anchors]
        self.dual[anchors] = round_dual_to_bounds(anchor_dual, tau)
        self.dual[working_set] = round_dual_to_bounds(weighted_dual / u[working_set], tau)
        basic_anchors = anchors[basic_slacks[basic_slacks >= m] - m]
        self._set_basis(np.concatenate([basic_anchors, working_set[basic[basic >= 0]]]))
        self._free_columns = np.delete(np.arange(m), basic_slacks[basic_slacks < m])
        return True

    def _set_basis(self, rows: Array) -> None:
        """Make the first of each level's basic ``rows`` its anchor, and the others the basis."""
        codes, first_indices = np.unique(self.columns.get_level_codes(rows), return_index=True)
        has_level = codes < len(self.anchors)
        self.anchors[codes[has_level]] = rows[first_indices[has_level]]
        self.basis = np.delete(rows, first_indices[has_level])

    def _compute_precise_residuals(self, rows: Array) -> tuple[Array, Array]:
        """Return the residuals of ``rows``, and the sums of their absolute terms.

        Both use differences from the anchors, so a large offset in a level or a column loses no
        precision.
        """
        columns, s = self.columns, self.columns.sizes[1]
        anchors, has_anchor = self._lookup_anchors(rows)
        unsorted_rows, unsorted_anchors = columns.order[rows], columns.order[anchors]
        y = self.y[unsorted_rows] - has_anchor * self.y[unsorted_anchors]
        X = columns.X[unsorted_rows] - has_anchor[:, None] * columns.X[unsorted_anchors]
        residuals = y - X @ self.coef[s:]
        magnitudes = np.abs(y) + np.abs(X) @ np.abs(self.coef[s:])
        if s:
            S = columns.S[rows] - sparse.diags_array(has_anchor) @ columns.S[anchors]
            residuals -= S @ self.coef[:s]
            magnitudes += abs(S) @ np.abs(self.coef[:s])
        return residuals, magnitudes

    def refine_vertex(self) -> None:
        """Interpolate the basic rows, and compute their dual values without the tie-break."""
        if len(self.basis):
            self._refine_coef()
        self._refine_dual()
        self.residuals = self._compute_partial_residuals()
        self.alpha = self._subtract_anchors(self.residuals)

    def _refine_coef(self) -> None:
        """Factorise the basis, and apply iterative refinement to the coefficients."""
        free, step = self._free_columns, np.zeros(len(self.coef))
        B = self._build_differences(self.basis)
        self._basis_lu = splu(sparse.csc_array(B if len(free) == len(step) else B[:, free]))
        for refinement in range(_MAX_REFINEMENTS):
            residuals, magnitudes = self._compute_precise_residuals(self.basis)
            if refinement > 1 and (np.abs(residuals) <= 4 * _EPS * magnitudes).all():
                break
            step[free] = self._basis_lu.solve(residuals)
            change = self.columns.to_coefficients(step)
            # A coefficient that nearly cancels is zero, or else the next step restores it.
            self.coef = self.coef + change
            self.coef[np.abs(self.coef) < _CANCELLATION_TOLERANCE * np.abs(change)] = 0

    def _refine_dual(self) -> None:
        """Solve for the dual values of the basis and the anchors, and check their feasibility."""
        basis, free = self.basis, self._free_columns
        no_tie_break = SparseTieBreak(0.0, np.zeros(len(self.coef)))
        # Each sum rounds terms as large as the total weight, and Z's entries are a few times that.
        tolerance = highs.DUAL_TOLERANCE + 16 * _EPS * self.u.sum()
        infeasibility = self._update_anchor_duals(no_tie_break)
        # A column that is nonzero only in low-weight rows has large entries in Z, which amplify the
        # rounding error of the other rows' duals. Iterative refinement removes that error.
        for _ in range(_MAX_REFINEMENTS if len(basis) else 0):
            self.dual[basis] += self._basis_lu.solve(infeasibility[free], "T") / self.u[basis]
            infeasibility = self._update_anchor_duals(no_tie_break)
            if np.abs(infeasibility[free]).max() <= tolerance:
                break
        rows = np.concatenate([self.anchors, basis])
        clipped = self.dual[rows].clip(self.tau - 1, self.tau)
        excess = np.abs(self.dual[rows] - clipped) * np.minimum(self.u[rows], 1)
        self.dual[rows] = clipped
        self.is_dual_feasible = max(excess.max(), np.abs(infeasibility).max(initial=0)) <= tolerance

    def certify_vertex(self) -> Array:
        """Zero the residuals within rounding error, and return the rows that violate optimality."""
        r = self.residuals
        if np.count_nonzero(r == 0) < len(r):
            r[np.abs(r) <= self._estimate_rounding_errors()] = 0
        is_violating = (self.dual != psi(r, self.tau)) & (r != 0)
        is_violating[self.basis] = r[self.basis] != 0
        return np.flatnonzero(is_violating)

    def _estimate_rounding_errors(self) -> Array:
        """Return the largest residual in each row that rounding the data could cause.

        It sums the errors of the row's terms, of its anchor's, and those propagated from the basis.
        """
        columns = self.columns
        L, s, p = columns.sizes
        magnitudes = np.abs(self.y)
        for rows in iter_row_blocks(len(magnitudes), p):
            magnitudes[rows] += np.abs(columns.X[rows]) @ np.abs(self.coef[s:])
        magnitudes = columns.sort_rows(magnitudes)
        if s:
            magnitudes += abs(columns.S) @ np.abs(self.coef[:s])
        levels.add_by_level(columns.starts, magnitudes[self.anchors], magnitudes)
        if len(self.basis):
            theta = np.zeros(L + s + p)
            rng = np.random.default_rng(0)
            basic_magnitudes = magnitudes[self.basis]
            for _ in range(_ERROR_DRAW_COUNT):
                errors = basic_magnitudes * rng.standard_normal(len(self.basis))
                theta[L + self._free_columns] = self._basis_lu.solve(errors)
                self._subtract_anchors(propagated := columns.compute_fitted(theta))
                magnitudes += np.abs(propagated, out=propagated)
            # A row whose terms are all zero still has the rounding error of the last refinement.
            magnitudes += _CANCELLATION_TOLERANCE * np.median(magnitudes)
        magnitudes *= 4 * _EPS
        return np.asarray(magnitudes)
