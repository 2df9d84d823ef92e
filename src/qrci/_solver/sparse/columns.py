"""The columns ``[D S X]`` of a sparse problem, with the rows sorted by their level in D.

D holds mutually exclusive indicators: the largest factor. S holds the other sparse columns,
and X the dense ones. The solver replaces X by Z: its residuals on D and S, whitened. The
coefficients are one vector, ``theta = (alpha, gamma, c)``, on ``W = [D S Z]``.
"""

import copy
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import norm

from qrci._parallel import iter_row_blocks
from qrci._solver.design import DenseDesign, Design
from qrci._solver.kernels import levels
from qrci._solver.sparse.normal_equations import RIDGE, NormalEquations, has_sparse_factor
from qrci._typing import Array

# A projection is repeated until it changes a column by less than this fraction of its norm. The
# remaining error is about the square of that.
_PROJECTION_TOLERANCE, _MAX_PROJECTIONS = 1e-7, 8


def build_indicators(codes: list[Array], sizes: list[int], n: int) -> Any:
    """Return the concatenated indicator columns of the factors, in CSR form."""
    offsets = np.cumsum([0, *sizes])
    k = len(codes)
    dtype = np.int32 if max(n * k, offsets[-1]) < 2**31 else np.int64
    indices = np.empty((n, k), dtype=dtype)
    for j, code in enumerate(codes):
        np.add(code, offsets[j], out=indices[:, j], casting="unsafe")
    indptr = np.arange(n + 1, dtype=dtype) * k
    return sparse.csr_array((np.ones(n * k), indices.ravel(), indptr), shape=(n, offsets[-1]))


class Columns:
    """The columns, built from S, X and each row's level code, which is L for no level.

    Attributes
    ----------
    order, starts : ndarray
        The row indices in sorted order, and the L + 1 offsets in it that delimit the levels.
    u : ndarray
        The loss weights over their median, in sorted order like every attribute except X.
    independent_indices : ndarray
        The columns of S that are linearly independent of D and each other. ``S`` has only these.
    null_vector : ndarray or None
        Random coefficients on D and on all of S whose fitted value is zero, if there are any.
    factors : tuple of ndarray
        R and T, as in `Design`, for the residuals of X on D and S. Z is those times ``T * scale``.
    Gamma : ndarray
        The coefficients of X on D and S.
    norms : ndarray
        The weighted norm of each column of X.
    """

    def __init__(self, codes: Array, L: int, S: Any, dense: Design, loss_weights: Array) -> None:
        n, self.X = len(codes), dense.X
        # Converting from CSR to CSC is a counting sort.
        by_level = build_indicators([codes], [L + 1], n).tocsc()
        self.order = by_level.indices
        self.starts = by_level.indptr[:-1].astype(np.int64)
        self._needs_sorting = bool((codes[1:] < codes[:-1]).any())
        del by_level
        self.median_weight = float(np.median(loss_weights[:: n // 1000 + 1]))
        self.u: Array = self.sort_rows(loss_weights) / self.median_weight
        self._set_sparse_columns(S[self.order] if S.nnz else S)
        self.Zt: Array = np.empty((0, n))
        self.independent_indices = np.arange(S.shape[1])
        self.null_vector: Array | None = None
        self.has_sparse_factor = has_sparse_factor(self.S, self.starts)
        if S.shape[1]:
            self._drop_redundant_columns()
        self._whiten_dense_columns(dense)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of columns in D, S and Z."""
        return len(self.starts) - 1, self.S.shape[1], len(self.Zt)

    def _set_sparse_columns(self, S: Any) -> None:
        self.S, self.St = S, S.T

    def select_rows(self, rows: Array) -> Columns:
        """Return the columns on the sorted ``rows``, for products and normal equations only."""
        subset = copy.copy(self)
        subset.starts, subset.Zt = rows.searchsorted(self.starts), self.Zt.take(rows, axis=1)
        subset._set_sparse_columns(self.S[rows])
        return subset

    def sort_rows(self, values: Array) -> Array:
        """Return a copy of one value per row, in sorted order."""
        return np.asarray(values[self.order] if self._needs_sorting else values.copy())

    def restore_row_order(self, values: Array) -> Array:
        """Undo `sort_rows`, along the last axis."""
        out = np.empty_like(values)
        out[..., self.order] = values
        return out

    def get_level_codes(self, rows: Array) -> Array:
        """Return the level codes of ``rows``, which index the sorted order."""
        return np.asarray(self.starts.searchsorted(rows, side="right") - 1)

    def compute_fitted(self, theta: Array, out: Array | None = None) -> Array:
        """Return ``W @ theta``."""
        L, s, _ = self.sizes
        fitted: Array = np.dot(theta[L + s :], self.Zt, out=out)
        if s:
            fitted += self.S @ theta[L : L + s]
        levels.add_by_level(self.starts, theta[:L], fitted)
        return fitted

    def compute_scores(self, d: Array) -> Array:
        """Return ``d @ W``."""
        L, s, p = self.sizes
        scores = np.empty(L + s + p)
        levels.sum_by_level(self.starts, d, scores[:L])
        if s:
            scores[L : L + s] = self.St @ d
        scores[L + s :] = self.Zt @ d
        return scores

    def to_coefficients(self, step: Array) -> Array:
        """Convert theta, or its part on S and Z, to coefficients on X instead of Z."""
        offset = len(step) - len(self.Zt)
        b = self.factors[1] @ step[offset:] * self.scale
        return np.concatenate([step[:offset] - self.Gamma[len(self.Gamma) - offset :] @ b, b])

    def solve_least_squares(self, y: Array) -> Array:
        """Return the coefficients of y on D, S and X."""
        theta = self._subtract_projection(self.sort_rows(y), self.u, NormalEquations(self, self.u))
        return self.to_coefficients(theta)

    def _drop_redundant_columns(self) -> None:
        """Drop the linearly dependent columns of S, whose pivots are proportional to the ridge."""
        ones = np.ones(len(self.u))
        L, s, _ = self.sizes
        low, high = (NormalEquations(self, ones, ridge).A for ridge in (10 * RIDGE, 1000 * RIDGE))
        assert low is not None
        assert high is not None
        is_redundant = high.get_pivots() > 10 * low.get_pivots()
        if not is_redundant.any():
            return
        self.null_vector = vector = np.zeros(L + s)
        vector[L:][is_redundant] = np.random.default_rng(0).uniform(1, 2, is_redundant.sum())
        fitted = self.S @ vector[L:]
        self.independent_indices = np.flatnonzero(~is_redundant)
        self._set_sparse_columns(self.S[:, self.independent_indices])
        theta = self._subtract_projection(fitted, ones, NormalEquations(self, ones))
        vector[np.r_[:L, L + self.independent_indices]] = -theta

    def _subtract_projection(self, x: Array, u: Array, equations: NormalEquations) -> Array:
        """Subtract from x, in place, its weighted projection on W. Return the coefficients."""
        theta = np.zeros(sum(self.sizes))
        tolerance = _PROJECTION_TOLERANCE * norm(x, check_finite=False)
        for _ in range(_MAX_PROJECTIONS):
            step = equations.solve_system(self.compute_scores(u * x))
            theta += step
            x -= (fitted := self.compute_fitted(step))
            is_diagonal = len(step) == len(equations.Q)
            if is_diagonal or norm(fitted, check_finite=False) <= tolerance:
                break
        return theta

    def _whiten_dense_columns(self, dense: Design) -> None:
        """Compute Z, and the factors that convert its coefficients to those of X."""
        n, p = dense.shape
        L, s, _ = self.sizes
        equations = NormalEquations(self, self.u)
        weights = None if dense.weights is None else self.sort_rows(dense.weights)
        counts = None if dense.counts is None else self.sort_rows(dense.counts)
        sqrt_counts = 1 if counts is None else np.sqrt(counts)
        sqrt_weights = sqrt_counts * (1 if weights is None else weights)
        Zt, self.Gamma, norms = np.empty((p, n)), np.empty((L + s, p)), np.empty(p)
        for j, x in enumerate(Zt):
            x[:] = self.sort_rows(dense.X[:, j])
            norms[j] = norm(x * sqrt_weights, check_finite=False)
            self.Gamma[:, j] = self._subtract_projection(x, self.u, equations)
        self.norms, empty = norms, np.empty((0, 0))
        self.factors = DenseDesign(Zt.T, weights, counts, norms).factors if p else (empty, empty)
        # Z's entries are then about 1, like an indicator's.
        self.scale = float(norm(np.broadcast_to(sqrt_weights, n), check_finite=False))
        for rows in iter_row_blocks(n, p):
            Zt[:, rows] = (self.factors[1].T * self.scale) @ Zt[:, rows]
        self.Zt = Zt
