"""The lasso by warm-started pivots on a working set of rows and columns, certified on all.

A vertex has k *active* columns and k interpolated rows, the *elbow*, so
``B = X[elbow, active]`` is square. It is optimal for ``sum(w rho(y - X b)) + sum(lam |b|)`` if
there are dual values d with

    d = w psi(r) outside the elbow,       (tau - 1) w <= d <= tau w in it,
    X_j'd = lam_j sign(b_j) if b_j is not 0,       |X_j'd| <= lam_j if it is.

Those are the conditions that `qrci._solver.solve` checks, with a row for each penalty. ``lam`` has
one row for each sign of b_j, or of ``X_j'd``. A general constraint is one more row: an inequality
has ``tau = 1`` and ``w = M``, and an equality ``tau = 0.5`` and ``w = 2 M``. The pivots are in
single precision, which is several times as fast, until the certificate requires double precision.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from qrci import _parallel
from qrci._solver.constraints import Constraints
from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci._solver.design import Design
from qrci._solver.highs import DUAL_TOLERANCE
from qrci._solver.kernels import tableau as kernels
from qrci._solver.solution import Solution
from qrci._solver.status import ITERATION_LIMIT, UNBOUNDED
from qrci._typing import Array

_EPS = float(np.finfo(float).eps)
# In median absolute residuals: the tolerance on a residual's sign, and the jitter that breaks ties.
_RESIDUAL_TOLERANCE, _JITTER = 1e-12, 1e-8
# The tie-break lowers tau by this over n, which selects the lowest of equal optima.
_TAU_PERTURBATION = 1e-6
# The rest was tuned by timing. Above this many cells, the interior point method is faster.
_MAX_CELLS, _MAX_ROUNDS = 16_000_000, 30
# The working set has this many rows for each residual whose sign was last mispredicted.
_ROWS_PER_MISPREDICTION = 4
# Its inactive columns number this many, plus this fraction of the active ones.
_MIN_INACTIVE_COLUMNS, _INACTIVE_FRACTION = 16, 0.5
# With workspace for blocks of this size, LAPACK inverts twice as fast.
_LAPACK_BLOCK_SIZE = 64
# A call to the kernel updates about this many cells, so that Ctrl-C is handled promptly.
_CELLS_PER_CALL = 300_000_000
# Several times what a working set needs. After that, the tableau is recomputed.
_MAX_PIVOTS_PER_COLUMN = 20


class Basis(NamedTuple):
    """A vertex. It stores the signs of residuals and coefficients, which are ambiguous at 0."""

    elbow: Array
    active: Array
    residual_signs: Array
    coef_signs: Array


class _StackedMatrix:
    """The dense or sparse X above the dense constraint rows A, without a copy of X."""

    def __init__(self, design: Design, A: Array) -> None:
        self._design, self._A, self._n = design, A, design.shape[0]

    def gather_block(self, rows: Array, columns: Array, scales: Array) -> Array:
        """Return the given rows and columns as a dense array, times the columns' ``scales``."""
        n = self._n
        data_rows = rows.clip(max=n - 1) if len(self._A) else rows
        block = self._design.gather_block(data_rows, columns, scales)
        if len(self._A):
            block[rows >= n] = self._A[np.ix_(rows[rows >= n] - n, columns)] * scales
        return block

    def add_rows(self, total: Array, multipliers: Array) -> Array:
        """Return ``total + multipliers @ matrix``, where most of the multipliers may be 0."""
        total = self._design.accumulate_rows(total, multipliers)
        return np.asarray(total + multipliers[self._n :] @ self._A) if len(self._A) else total

    def __matmul__(self, coef: Array) -> Array:
        product: Array = self._design.kernel_matrix @ coef
        return np.append(product, self._A @ coef) if len(self._A) else product


class Tableau:
    """Pivots from one optimum to the next, starting from ``null``, the fit on the columns ``free``.

    The design has no effects, and rows of weight 0 are skipped. ``norms`` holds the columns'
    standard deviations and root mean squares, and the standardised rows' norms.
    """

    def __init__(
        self,
        design: Design,
        y: Array,
        w: Array,
        null: Solution | None,
        free: Array,
        tau: float,
        norms: tuple[Array, Array, Array],
        constraints: Constraints | None = None,
    ) -> None:
        n, p = design.shape
        A, t, is_equality = constraints or (np.empty((0, p)), np.empty(0), np.empty(0, bool))
        m = len(t)
        self._matrix, self._n = _StackedMatrix(design, A), n
        self._column_scales, self._column_rms, self._row_norms = norms
        self._mean_weight = float(w.mean())
        self._y, self._w = np.append(y, t), np.append(w / self._mean_weight, np.zeros(m))
        self._taus = np.append(np.full(n, tau), np.where(is_equality, 0.5, 1))
        self._dual_centers = self._taus - 0.5 if m else tau - 0.5
        self._column_sums = self._w[:n] @ design.kernel_matrix
        self._weighted_rows = np.append(np.flatnonzero(w), n + np.arange(m))
        residuals = y if null is None else null.compute_residuals()
        signs = np.append(np.where(residuals < 0, -1.0, 1.0), np.ones(m))
        elbow = np.empty(0, np.intp)
        if null is not None:
            signs[null.zero_residual_rows] = np.where(null.zero_residual_dual > tau - 0.5, 1, -1)
            elbow = null.basis
        self._basis = Basis(elbow, free, signs, np.ones(p))
        self._residual_scale = compute_median_magnitude(residuals)
        self._jitter = np.random.default_rng(0).uniform(1, 2, n + m + p + 1)
        self._psi, self._psi_score = np.zeros(n + m), np.zeros(p)
        self._misprediction_count, self.is_too_large = 0, False
        self._lu: tuple[Array, Array] | None = None
        self._recompute_vertex(np.zeros((2, p)))
        if m:
            self._row_norms = np.append(self._row_norms, np.ones(m))
            signs[n:] = np.where(self._residuals[n:] > 0, 1, -1)

    def solve_lasso(self, lam: Array, M: Array, predicted: Array) -> bool:
        """Pivot to the optimum for ``lam`` and M, and return whether it is certified.

        The ``predicted`` residuals select the first working set. After a failure, the next call
        starts from the last optimum.
        """
        previous_basis, n = self._basis, self._n
        # The matrices are small, and the BLAS threads of numpy and scipy would contend for cores.
        with np.errstate(all="ignore"), _parallel.single_threaded_blas:
            lam = lam / self._mean_weight
            if len(M):
                self._w[n:] = M / self._taus[n:] / self._mean_weight
                self._update_psi()
                predicted = np.append(predicted, self._residuals[n:])
            self._update_dual(lam)
            if self._is_basis_feasible(lam) and not self._find_violated_columns(lam).any():
                return True
            if self._search_optimum(lam, predicted):
                return True
            self._basis = previous_basis
            self._recompute_vertex(np.zeros_like(lam))
        return False

    def get_solution(self) -> tuple[Array, Array, Array, Array]:
        """Return the coefficients, residuals, dual values and the constraints' multipliers."""
        coef, n = np.where(self._find_zero_coefficients(), 0.0, self._coef), self._n
        dual = self._dual * self._mean_weight
        return coef, self._residuals[:n], dual[:n], dual[n:]

    def _search_optimum(self, lam: Array, predicted: Array) -> bool:
        """Solve and expand the working set until the certificate holds. Return whether it does."""
        n, p = self._n, lam.shape[1]
        elbow, active, residual_signs, coef_signs = self._basis
        is_nonzero = np.abs(predicted) > _JITTER * self._residual_scale
        predicted_signs = np.where(is_nonzero, np.sign(predicted), residual_signs)
        self._basis = Basis(elbow, active, predicted_signs.copy(), coef_signs.copy())
        self._update_psi()
        distances = (np.abs(predicted) / self._row_norms)[self._weighted_rows]
        k = len(active) + _MIN_INACTIVE_COLUMNS
        mispredicted_rows = _ROWS_PER_MISPREDICTION * self._misprediction_count
        row_count, previous_row_count = int(k + max(np.sqrt(n * k) / 2, mispredicted_rows)), 0
        row_mask, column_mask = np.zeros(len(predicted), dtype=bool), np.zeros(p, dtype=bool)
        # A violated constraint outside the working set would make it unbounded.
        row_mask[n:] = self._psi[n:] != 0
        row_mask[elbow] = column_mask[active] = True
        tau_shift, jitter, requested_columns = _TAU_PERTURBATION / n, _JITTER, p
        dtype: type[np.floating[Any]] = np.float32
        for _ in range(_MAX_ROUNDS):
            if row_count > previous_row_count:
                use_all = 1.5 * row_count >= len(distances)
                nearest = slice(None) if use_all else distances.argpartition(row_count)[:row_count]
                row_mask[self._weighted_rows[nearest]] = True
                previous_row_count = row_count
            if requested_columns:
                column_mask[self._select_columns(lam, column_mask, requested_columns)] = True
            self.is_too_large = bool(row_mask.sum() * column_mask.sum() > _MAX_CELLS)
            if self.is_too_large:
                return False
            is_bounded = self._solve_working_set(
                row_mask, column_mask, lam, tau_shift, jitter, dtype
            )
            if not self._recompute_vertex(lam):
                return False
            violated_rows = self._find_violated_rows()
            is_violated = self._find_violated_columns(lam)
            is_feasible = self._is_basis_feasible(lam)
            if not len(violated_rows) and not is_violated.any() and is_feasible:
                is_mispredicted = self._basis.residual_signs != predicted_signs
                self._misprediction_count = int(np.count_nonzero(is_mispredicted))
                return True
            if not is_bounded or len(violated_rows) > row_count:
                row_count, requested_columns = 3 * row_count, 0
                continue
            requested_columns = 2 * int(np.count_nonzero(is_violated & ~column_mask))
            # A violation inside the working set is due to rounding or to the tie-breaks.
            is_inside = row_mask[violated_rows].any() or (is_violated & column_mask).any()
            if is_inside or not is_feasible:
                if dtype is np.float64:
                    tau_shift, jitter = 0, jitter / 30
                dtype = np.float64
            row_mask[violated_rows] = True
            row_count += 2 * _ROWS_PER_MISPREDICTION * len(violated_rows)
        return False

    def _select_columns(self, lam: Array, column_mask: Array, requested_count: int) -> Array:
        """Return the columns outside the working set with the highest ratio of score to penalty."""
        candidates = np.flatnonzero(~column_mask & (lam[0] < np.inf))
        max_extra = int(_INACTIVE_FRACTION * len(self._basis.active))
        count = _MIN_INACTIVE_COLUMNS + min(max_extra, requested_count)
        if len(candidates) <= count:
            return candidates
        penalties = _select_by_sign(lam, self._score)[candidates]
        ratios = np.abs(self._score[candidates]) / (penalties + 1e-300)
        return np.asarray(candidates[np.argpartition(-ratios, count)[:count]])

    def _gather_standardized(self, rows: Array, columns: Array) -> Array:
        return self._matrix.gather_block(rows, columns, 1 / self._column_scales[columns])

    def _solve_basis(self, rhs: Array, *, transposed: bool = False) -> Array:
        """Multiply by the inverse of the standardised B."""
        if self._lu is None:
            return rhs
        return np.asarray(lapack.dgetrs(*self._lu, rhs, trans=transposed)[0])

    def _update_psi(self) -> None:
        """Set the dual values outside the elbow from the signs, and update their score."""
        psi = self._w * (self._basis.residual_signs / 2 + self._dual_centers)
        psi[self._basis.elbow] = 0
        self._psi_score = self._matrix.add_rows(self._psi_score, psi - self._psi)
        self._psi = psi

    def _build_tableau(
        self, rows: Array, columns: Array, tau_shift: float, dtype: type[np.floating[Any]]
    ) -> Array:
        """Return the tableau T. The elbow is last in ``rows``, and active ``columns`` are first."""
        k = len(self._basis.active)
        m = len(rows) - k
        Z = self._gather_standardized(rows, columns)
        # The rows outside the working set sum to one, whose residual has slope 1 for both signs.
        fixed_row = (self._psi_score - tau_shift * self._column_sums)[columns]
        fixed_row /= self._column_scales[columns]
        fixed_row -= (self._psi[rows] - tau_shift * (rows < self._n) * self._w[rows]) @ Z
        Z_basic = np.vstack([Z[:m], fixed_row], dtype=dtype)

        # b_active = inv(B) (y - r - X_inactive b_inactive) in the elbow, and r = y - X b elsewhere.
        T = np.empty((len(columns), k + m + 1), dtype)
        if self._lu is not None:
            invert = lapack.get_lapack_funcs("getri", dtype=dtype)
            T[:k, :k] = -invert(*self._lu, lwork=_LAPACK_BLOCK_SIZE * k)[0].T
        T[k:, :k] = Z[m:, k:].T.astype(dtype) @ T[:k, :k]
        T[:, k:] = -T[:, :k] @ Z_basic[:, :k].T
        T[k:, k:] -= Z_basic[:, k:].T
        return T

    def _solve_working_set(
        self,
        row_mask: Array,
        column_mask: Array,
        lam: Array,
        tau_shift: float,
        jitter: float,
        dtype: type[np.floating[Any]],
    ) -> bool:
        """Pivot, with the other residuals' signs fixed. Return whether the loss is bounded."""
        elbow, active, residual_signs, coef_signs = self._basis
        n = len(self._y)
        basic_rows = _exclude_indices(row_mask, elbow)
        inactive = _exclude_indices(column_mask, active)
        k, m = len(active), len(basic_rows)
        columns = np.concatenate([active, inactive])
        T = self._build_tableau(np.concatenate([basic_rows, elbow]), columns, tau_shift, dtype)

        # Variables under n are residuals, the rest are coefficients, and -1 is the fixed row.
        variables = np.concatenate([n + active, basic_rows, [-1], elbow, n + inactive])
        rows = variables[k:][: m + 1 + k]
        w, taus = self._w[rows], self._taus[rows] - tau_shift * (rows < self._n)
        positive, negative = lam[:, columns] / self._column_scales[columns]
        hi = np.concatenate([positive[:k], taus * w, positive[k:]])
        lo = np.concatenate([-negative[:k], (taus - 1) * w, -negative[k:]])
        lo[k + m] = hi[k + m] = 1
        # The penalty on a forbidden sign must not loosen the tolerance.
        widths = np.where(variables < n, hi - lo, 2 * np.minimum(hi, -lo))
        slack = 0.1 * DUAL_TOLERANCE * widths + 4 * np.finfo(dtype).eps * np.sqrt(n)
        active_values = (self._coef * self._column_scales)[active]
        values = np.concatenate([active_values, self._residuals[basic_rows], [1]])
        signs = np.concatenate([coef_signs[active], residual_signs[basic_rows], [1]])
        is_nonzero = np.abs(values) > _RESIDUAL_TOLERANCE * self._residual_scale
        signs = np.where(is_nonzero, np.sign(values), signs)
        values += signs * self._jitter[variables[: len(values)]] * (jitter * self._residual_scale)
        basic, nonbasic = np.split(np.arange(len(variables)), [len(values)])
        max_pivots = 100 + _MAX_PIVOTS_PER_COLUMN * len(T)
        for block in _parallel.split_range(max_pivots, _CELLS_PER_CALL // (T.size + 1)):
            status = kernels.run_simplex(
                T, values, signs, basic, nonbasic, lo, hi, slack, len(block)
            )
            if status != ITERATION_LIMIT:
                break

        basic, nonbasic = variables[basic], variables[nonbasic]
        is_column = basic >= n
        is_row = (basic >= 0) & (basic < n)
        active = basic[is_column] - n
        residual_signs[basic[is_row]], coef_signs[active] = signs[is_row], signs[is_column]
        self._basis = Basis(nonbasic[nonbasic < n], active, residual_signs, coef_signs)
        return bool(status != UNBOUNDED)

    def _recompute_vertex(self, lam: Array) -> bool:
        """Refactorise B, and recompute the primal and dual. Return whether they are accurate."""
        elbow, active, _, coef_signs = self._basis
        B = self._gather_standardized(elbow, active)
        self._lu = lapack.dgetrf(B)[:2] if len(active) else None
        b = self._solve_basis(self._y[elbow])
        b += self._solve_basis(self._y[elbow] - B @ b)
        self._coef = np.zeros(len(coef_signs))
        self._coef[active] = b / self._column_scales[active]
        self._residuals = self._y - self._matrix @ self._coef
        self._rounding_error = 8 * _EPS * (self._column_rms @ np.abs(self._coef))
        self._rounding_error += _RESIDUAL_TOLERANCE * self._residual_scale
        is_accurate = (np.abs(self._residuals[elbow]) <= self._get_row_tolerances(elbow)).all()
        self._residuals[elbow] = 0
        self._update_psi()
        self._update_dual(lam)
        return bool(is_accurate and np.isfinite(self._score).all())

    def _update_dual(self, lam: Array) -> None:
        """Solve for the elbow's dual values, so that the active scores equal their targets."""
        elbow, active, _, coef_signs = self._basis
        # At an optimum, an active column's score is lam_j sign(b_j).
        self._targets = np.where(coef_signs < 0, -lam[1], lam[0])[active]
        rhs = self._targets - self._psi_score[active]
        rhs /= self._column_scales[active]
        elbow_dual = np.zeros(len(self._y))
        elbow_dual[elbow] = self._solve_basis(rhs, transposed=True)
        self._score = self._matrix.add_rows(self._psi_score, elbow_dual)
        self._dual = self._psi + elbow_dual

    def _get_row_tolerances(self, rows: Array) -> Array:
        return np.asarray(self._rounding_error + 8 * _EPS * np.abs(self._y[rows]))

    def _get_score_tolerances(self, penalties: Array, columns: Array | slice) -> Array:
        rounding_errors = 64 * _EPS * np.sqrt(len(self._y)) * self._column_rms[columns]
        return np.asarray(DUAL_TOLERANCE * penalties + rounding_errors)

    def _find_violated_rows(self) -> Array:
        """Return the indices of the rows whose residual's sign contradicts their dual value."""
        violations = -self._basis.residual_signs * self._residuals
        rows = np.flatnonzero(violations > self._rounding_error)
        is_violated = (violations[rows] > self._get_row_tolerances(rows)) & (self._w[rows] > 0)
        return np.asarray(rows[is_violated])

    def _find_violated_columns(self, lam: Array) -> Array:
        """Return a mask of the columns whose score exceeds their penalty."""
        penalties = _select_by_sign(lam, self._score)
        limits = penalties + self._get_score_tolerances(penalties, slice(None))
        return np.asarray(np.abs(self._score) > limits)

    def _is_basis_feasible(self, lam: Array) -> bool:
        """Check the bounds on the elbow's dual values, and the active columns' signs and scores."""
        elbow, active, _, coef_signs = self._basis
        w, targets = self._w[elbow], self._targets
        dual_violations = np.abs(self._dual[elbow] - (self._taus[elbow] - 0.5) * w) - w / 2
        if not (dual_violations <= DUAL_TOLERANCE * w + 64 * _EPS * np.sqrt(len(self._y))).all():
            return False
        has_wrong_sign = (coef_signs * self._coef < 0) & ~self._find_zero_coefficients()
        score_errors = np.abs(self._score[active] - targets)
        return bool(
            (score_errors <= self._get_score_tolerances(np.abs(targets), active)).all()
            and not lam[:, has_wrong_sign].any()
        )

    def _find_zero_coefficients(self) -> Array:
        """Return a mask of the coefficients whose terms are within the rounding error of 0."""
        return np.asarray(np.abs(self._coef) * self._column_rms <= self._rounding_error)


def _select_by_sign(lam: Array, scores: Array) -> Array:
    """Return each column's penalty for the sign of its score."""
    return np.asarray(np.where(scores < 0, lam[1], lam[0]))


def _exclude_indices(mask: Array, excluded: Array) -> Array:
    """Return the indices at which ``mask`` is true, apart from ``excluded``."""
    mask = mask.copy()
    mask[excluded] = False
    return np.flatnonzero(mask)
