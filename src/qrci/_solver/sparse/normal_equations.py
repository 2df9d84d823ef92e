"""The normal equations ``W' diag(q) W theta = g`` of the columns ``W = [D S Z]``, block by block.

D holds the indicators of the leading levels, so its block is diagonal. Its Schur complement is A,
for the sparse columns S, and the Schur complement of A is G, for the dense columns Z.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotrs
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from qrci._parallel import iter_row_blocks
from qrci._solver.kernels import levels
from qrci._typing import Array
from qrci.errors import SizeLimitError

# The fraction of each diagonal entry that is added to it: about its relative rounding error.
RIDGE = 1e-13
# Up to this many columns, a dense factorisation of A takes a few hundredths of a second.
_MAX_ALWAYS_DENSE_COLUMNS = 1500
# Above this many, it takes over ten seconds and two gigabytes, in each of about twenty iterations.
_MAX_CONNECTED_COLUMNS = 15_000
# SuperLU does about this many times fewer operations per second than LAPACK.
_SPARSE_SLOWDOWN = 30
# The largest sparsity pattern that is built to estimate the cost of a sparse factorisation.
_MAX_PATTERN_ENTRIES = 2 * 10**8
# BLAS is slow on up to this many columns: eight times slower than a loop on three.
_MAX_LOOP_COLUMNS = 20


class Factorisation(NamedTuple):
    """Functions that solve with A, and return each column's pivot."""

    solve: Callable[[Array], Array]
    get_pivots: Callable[[], Array]


class BlockColumns(Protocol):
    """What the normal equations read of `qrci._solver.sparse.columns.Columns`."""

    S: Any
    Zt: Array
    starts: Array
    has_sparse_factor: bool

    @property
    def St(self) -> Any:
        """The transpose of S."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of columns in D, S and Z."""


class NormalEquations:
    """The factorised normal equations, for positive weights q in the rows' sorted order.

    Attributes
    ----------
    G : ndarray
        The Gram matrix of the residuals of Z on the other columns.
    """

    def __init__(self, columns: BlockColumns, q: Array, ridge: float = RIDGE) -> None:
        S, Zt, starts = columns.S, columns.Zt, columns.starts
        L, s, p = columns.sizes
        csr = (S.indptr, S.indices, S.data)
        self.Q = np.empty(L)
        means = np.zeros((L + 1, p))
        self.C = np.zeros((s, p))
        levels.compute_level_moments(starts, csr, Zt, q, self.Q, means, self.C)
        self.means = means[:L]
        uncentered = _compute_gram(Zt, q)
        self.G = uncentered - (self.means.T * self.Q) @ self.means
        self.A = None
        if s:
            weighted = np.empty(S.nnz)
            diagonal = np.zeros(s)
            levels.weight_entries(csr, q, weighted, diagonal)
            # A level's rows are contiguous, so as one CSR row with duplicates they are its sum.
            end = S.indptr[starts[-1]]
            csr_arrays = (weighted[:end], S.indices[:end], S.indptr[starts])
            self.H = sparse.csr_array(csr_arrays, shape=(L, s))
            self.Ht = self.H.T
            self.A = self._factorize_schur_complement(columns, q, weighted, ridge * diagonal)
            self._dense_coef = self.A.solve(self.C) if p else self.C
            self.G -= self.C.T @ self._dense_coef
        self._G_inverse = np.linalg.inv(self.G + np.diag(ridge * uncentered.diagonal() + 1e-100))

    def _factorize_schur_complement(
        self, columns: BlockColumns, q: Array, weighted: Array, ridge: Array
    ) -> Factorisation:
        S, s = columns.S, columns.sizes[1]
        if columns.has_sparse_factor:
            H = self.H.copy()
            H.sum_duplicates()
            A = columns.St @ sparse.csr_array((weighted, S.indices, S.indptr), shape=S.shape)
            A -= H.T @ (sparse.diags_array(1 / self.Q) @ H)
            A = sparse.csc_array(A + sparse.diags_array(ridge))
            # With pivots from the diagonal alone, LU is Cholesky's factorisation.
            lu = splu(A, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
            return Factorisation(lu.solve, lambda: lu.U.diagonal()[lu.perm_c])
        A = np.zeros((s, s))
        levels.add_schur_complement(columns.starts, (S.indptr, S.indices, S.data), q, self.Q, A)
        A += A.T
        while True:
            A.flat[:: s + 1] += ridge
            with suppress(np.linalg.LinAlgError):
                upper = np.linalg.cholesky(A).T
                break
            ridge *= 10
        return Factorisation(lambda g: dpotrs(upper, g)[0], lambda: upper.diagonal() ** 2)

    def cast_to_float32(self) -> None:
        """Cast the arrays with a row per level, for right-hand sides in single precision."""
        self.Q, self.means = self.Q.astype(np.float32), self.means.astype(np.float32)
        if self.A is not None:
            self.H = self.H.astype(np.float32)
            self.Ht = self.H.T

    def solve_system(self, g: Array) -> Array:
        """Return theta, for one right-hand side or for one in each column."""
        L, s = len(self.Q), len(self.C)
        alpha = (g[:L].T / self.Q).T
        dense_rhs = g[L + s :] - self.means.T @ g[:L]
        if self.A is None:
            c = (self._G_inverse @ dense_rhs).astype(g.dtype)
            return np.concatenate([alpha - self.means @ c, c])
        gamma = self.A.solve(g[L : L + s] - self.Ht @ alpha)
        c = self._G_inverse @ (dense_rhs - self.C.T @ gamma)
        gamma = (gamma - self._dense_coef @ c).astype(g.dtype)
        c = c.astype(g.dtype)
        alpha -= self.means @ c + ((self.H @ gamma).T / self.Q).T
        return np.concatenate([alpha, gamma, c])


def _compute_gram(Zt: Array, q: Array) -> Array:
    """Return ``Z' diag(q) Z``."""
    gram = np.zeros((len(Zt),) * 2)
    if len(Zt) <= _MAX_LOOP_COLUMNS:
        levels.add_gram(Zt, q, gram)
        return gram
    for rows in iter_row_blocks(len(q), len(Zt)):
        block = Zt[:, rows] * np.sqrt(q[rows])
        gram += block @ block.T
    return gram


def has_sparse_factor(S: Any, starts: Array) -> bool:
    """Return whether a sparse factorisation of A is faster. Raise if both kinds are too slow.

    Two columns are adjacent if they share a level or a row. In the order of reverse Cuthill-McKee,
    with the columns of high degree last, the cost is at most the sum of the squared bandwidths.
    """
    if (s := S.shape[1]) <= _MAX_ALWAYS_DENSE_COLUMNS:
        return False
    indptr = S.indptr[np.append(starts, np.arange(starts[-1], S.shape[0]) + 1)]
    H = sparse.csr_array((np.ones(S.nnz, bool), S.indices, indptr), (len(indptr) - 1, s), copy=True)
    H.sum_duplicates()
    cost = np.inf
    if np.square(np.diff(H.indptr), dtype=float).sum() <= _MAX_PATTERN_ENTRIES:
        adjacency = sparse.csr_array(H.T @ H)
        degrees = np.diff(adjacency.indptr)
        low_degree = np.flatnonzero(degrees <= 10 * np.median(degrees) + np.sqrt(s))
        adjacency = adjacency[low_degree][:, low_degree]
        ranks = np.argsort(reverse_cuthill_mckee(adjacency, symmetric_mode=True))
        bandwidths = ranks - np.minimum.reduceat(ranks[adjacency.indices], adjacency.indptr[:-1])
        cost = _SPARSE_SLOWDOWN * np.square(bandwidths + (s - len(low_degree)), dtype=float).sum()
    if min(cost, s**3 / 3) > _MAX_CONNECTED_COLUMNS**3 / 3:
        raise SizeLimitError(
            f"Apart from the largest factor, `absorb` and `exog` have {s:,} densely connected "
            f"levels or sparse columns, which is past the limit of {_MAX_CONNECTED_COLUMNS:,}. "
            "Merge the rare levels."
        )
    return bool(cost < s**3 / 3)
