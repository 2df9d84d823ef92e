"""Penalised normal equations, with the effects of the largest random factor eliminated."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from qrci._solver.quadratic.problem import QuadraticProblem
from qrci._typing import Array
from qrci._validation import MAX_CELLS, check_size
from qrci.errors import SolverError

EPSILON = float(np.finfo(float).eps)
# Temporary copies of X have at most this many rows.
CHUNK_ROWS = 4096
# The factors other than the largest are factorised as a dense matrix.
MAX_CROSSED_LEVELS = 2000
_SIZE_ADVICE = "Merge levels of the smaller random factors, remove one, or fit fewer taus jointly."


def iterate_chunks(row_count: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `CHUNK_ROWS` rows."""
    return (slice(start, start + CHUNK_ROWS) for start in range(0, row_count, CHUNK_ROWS))


class RowBlock(NamedTuple):
    """Rows with the entries ``X @ transform`` in ``columns``, and sparse Z in the last columns."""

    X: Array
    columns: slice
    Z: Any = None
    transform: Array | None = None

    def compute_fitted(self, parameters: Array) -> Array:
        """Return the product of the rows and ``parameters``."""
        coef = parameters[self.columns]
        fitted: Array = self.X @ (coef if self.transform is None else self.transform @ coef)
        if self.Z is not None:
            fitted += self.Z @ parameters[-self.Z.shape[1] :]
        return fitted

    def add_score(self, score: Array, dual: Array) -> None:
        """Add the sum of the rows, weighted by ``dual``, to ``score``."""
        sums = dual @ self.X
        score[self.columns] += sums if self.transform is None else sums @ self.transform
        if self.Z is not None:
            score[-self.Z.shape[1] :] += dual @ self.Z

    def add_gram(self, gram: Array, cross: Array, q: Array) -> None:
        """Add ``X' diag(q) X`` to ``gram``, and ``Z' diag(q) X`` to ``cross``."""
        for rows in iterate_chunks(len(q)):
            root = np.sqrt(q[rows])[:, None]
            X = root * (self.X[rows] if self.transform is None else self.X[rows] @ self.transform)
            gram[self.columns, self.columns] += X.T @ X
            if self.Z is not None:
                Z = self.Z if len(q) <= CHUNK_ROWS else self.Z[rows]
                cross[:, self.columns] += Z.T @ (root * X)


class EffectLayout:
    """The order of the effects of several fits: by factor, with the largest last, then by fit."""

    def __init__(self, problem: QuadraticProblem, fit_count: int = 1) -> None:
        self.sizes = [len(centers) for centers in problem.effect_centers]
        self.offsets = [0] * len(self.sizes)
        self.count = 0
        for factor in sorted(range(len(self.sizes)), key=self.sizes.__getitem__):
            self.offsets[factor] = self.count
            self.count += fit_count * self.sizes[factor]
        self.eliminated_count = fit_count * max(self.sizes, default=0)
        if crossed := self.count - self.eliminated_count:
            check_size(crossed, MAX_CROSSED_LEVELS, "levels in crossed factors", _SIZE_ADVICE)
            cells = crossed * self.eliminated_count
            check_size(cells, MAX_CELLS // 4, "pairs of crossed levels", _SIZE_ADVICE)

    def get_slices(self, fit: int = 0) -> list[slice]:
        """Return the indices of each factor's effects in one fit."""
        extents = zip(self.offsets, self.sizes, strict=True)
        return [slice(start + fit * size, start + (fit + 1) * size) for start, size in extents]

    def join_effects(self, effects: Sequence[Sequence[Array | float]]) -> Array:
        """Return one vector of the values ``effects[fit][factor]``."""
        joined = np.empty(self.count)
        for fit, factors in enumerate(effects):
            for indices, values in zip(self.get_slices(fit), factors, strict=True):
                joined[indices] = values
        return joined

    def build_indicators(self, levels: Sequence[Array], scales: Array, fit: int = 0) -> Any:
        """Return the sparse indicator columns times ``scales``, or None without factors."""
        if not levels:
            return None
        pairs = zip(self.get_slices(fit), levels, strict=True)
        columns = np.column_stack([s.start + codes.astype(np.intp) for s, codes in pairs]).ravel()
        pointers = np.arange(0, len(columns) + 1, len(levels))
        shape = len(levels[0]), self.count
        return sparse.csr_array((scales[columns], columns, pointers), shape=shape)


def factorize_cholesky(matrix: Array, diagonal: Array) -> Array:
    """Return the upper Cholesky factor, adding a multiple of ``diagonal`` if rounding needs it."""
    factor, info = lapack.dpotrf(matrix)
    shift = 4 * EPSILON
    while info and shift < 1:
        factor, info = lapack.dpotrf(matrix + np.diag(shift * np.where(diagonal > 0, diagonal, 1)))
        shift *= 10
    if info:
        raise SolverError("The penalised normal equations are not positive definite.")
    return np.asarray(factor)


def diagonalize_penalty(penalty: Array) -> tuple[Array, Array, int]:
    """Return T, its inverse and the rank r, with ``T' penalty T`` the identity in r coordinates.

    The rest is exactly 0. Otherwise the rounding error of a huge penalty would penalise its null
    space. Unlike eigenvectors, a pivoted Cholesky factor never mixes terms of different scales.
    """
    p = len(penalty)
    scales = np.sqrt(np.where(penalty.diagonal() > 0, penalty.diagonal(), 1))
    R, pivots, rank, _ = lapack.dpstrf(penalty / scales / scales[:, None], tol=100 * p * EPSILON)
    R = np.triu(R)
    R[rank:, rank:] = np.eye(p - rank)
    order = np.argsort(pivots)
    return lapack.dtrtri(R)[0][order] / scales[:, None], R[:, order] * scales, rank


class NormalEquations:
    """The factorised sum of ``W' diag(q) W`` over the blocks W, plus the penalties.

    The last ``eliminated_count`` effects are eliminated. Their matrix is diagonal, unless
    noncrossing constraints couple a level's effects at adjacent taus.
    """

    def __init__(
        self,
        blocks: Sequence[tuple[RowBlock, Array]],
        penalty: Array,
        effect_penalties: Array,
        eliminated_count: int,
    ) -> None:
        gram = penalty.copy()
        cross = np.zeros((len(effect_penalties), len(penalty)))
        for block, q in blocks:
            block.add_gram(gram, cross, q)
        self.eliminated_count = eliminated_count
        if not eliminated_count:
            self.factor = factorize_cholesky(gram, gram.diagonal())
            return
        H = sparse.diags_array(effect_penalties, format="csc")
        for block, q in blocks:
            if block.Z is not None:
                H += block.Z.T @ (sparse.diags_array(q) @ block.Z)
        if crossed := len(effect_penalties) - eliminated_count:
            columns = H[:, :crossed].toarray()
            gram = np.block([[gram, cross[:crossed].T], [cross[:crossed], columns[:crossed]]])
            cross = np.hstack([cross[crossed:], columns[crossed:]])
            H = H[crossed:, crossed:]
        self.diagonal = H.diagonal()
        self.sparse_factor = None
        if H.nnz > eliminated_count:
            self.sparse_factor = splu(H + sparse.diags_array(4 * EPSILON * self.diagonal))
        self.regression = self._solve_eliminated(cross)
        self.factor = factorize_cholesky(gram - cross.T @ self.regression, gram.diagonal())

    def _solve_eliminated(self, rhs: Array) -> Array:
        if self.sparse_factor is None:
            return np.asarray((rhs.T / self.diagonal).T)
        return np.asarray(self.sparse_factor.solve(rhs))

    def solve_system(self, rhs: Array) -> Array:
        """Return the solution for a vector, or for each column of a matrix."""
        if not self.eliminated_count:
            return np.asarray(lapack.dpotrs(self.factor, rhs)[0])
        head, tail = rhs[: len(self.factor)], rhs[len(self.factor) :]
        retained = lapack.dpotrs(self.factor, head - self.regression.T @ tail)[0]
        return np.concatenate([retained, self._solve_eliminated(tail) - self.regression @ retained])
