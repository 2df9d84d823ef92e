"""The two kinds of design that the sparse solver fits: absorbed factors, and a sparse matrix."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from qrci._solver.design import DenseDesign, Design, SingularDesignError, make_singular_error
from qrci._solver.sparse.columns import Columns, build_indicators
from qrci._solver.sparse.normal_equations import NormalEquations
from qrci._typing import Array
from qrci._validation import MAX_CELLS, MAX_COLUMNS
from qrci.errors import NothingEstimableError

# A column of a sparse matrix is stored densely if more than this fraction of it is nonzero.
_MAX_SPARSE_DENSITY = 0.5
# A weight of zero is replaced by this, so that every level's effect remains identified.
_MIN_WEIGHT = 1e-9


class BlockDesign(Design):
    """A design in the blocks ``[D S X]``, of which the solver eliminates the indicators D."""

    @property
    @abstractmethod
    def columns(self) -> Columns:
        """The columns in the sparse solver's format."""

    @abstractmethod
    def split_parameters(self, alpha: Array, coef: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the coefficients and effects, given ``alpha`` on D and ``coef`` on S and X."""

    @property
    def min_relative_residual(self) -> float:
        """The minimum over the dense columns only: the rank check of the sparse ones is coarser."""
        columns = self.columns
        inflations = columns.norms * np.hypot.reduce(columns.factors[1], axis=1)
        return float(1 / inflations.max(initial=1))

    def factorize_columns(self) -> None:
        """Compute `columns`, or raise `SingularDesignError`."""
        _ = self.columns

    def solve_least_squares(self, y: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the coefficients and effects of y by weighted least squares."""
        theta = self.columns.solve_least_squares(y)
        return self.split_parameters(*np.split(theta, self.columns.sizes[:1]))

    def bound_rounding_error(self, coef_magnitudes: Array) -> float:
        """Return infinity: a bound would need the dense factorisation of all the blocks."""
        return np.inf


class AbsorbedDesign(BlockDesign):
    """Dense columns with absorbed factors, whose effects are estimated but have no covariance.

    ``X`` holds the residuals of the columns on the factors, by weighted least squares. By the
    Frisch-Waugh-Lovell theorem, it gives the columns' partial leverages and influences.
    """

    has_effects = True

    def __init__(
        self, matrix: Array, weights: Array | None, counts: Array | None, levels: tuple[Array, ...]
    ) -> None:
        super().__init__(matrix, weights, counts)
        self.levels = levels
        self._level_counts = [int(codes.max()) + 1 for codes in levels]
        self._leading_factor = int(np.argmax(self._level_counts))
        self._other_factors = [k for k in range(len(levels)) if k != self._leading_factor]

    @cached_property
    def columns(self) -> Columns:
        """The largest factor as D, the other factors' dummies as S, and the dense columns."""
        # The last of a set of redundant columns is dropped, so reversing the codes makes the first
        # level the reference.
        level_counts = [self._level_counts[k] for k in self._other_factors]
        codes = [self._level_counts[k] - 1 - self.levels[k] for k in self._other_factors]
        S = build_indicators(codes, level_counts, self.shape[0])
        dense = DenseDesign(self._matrix, self.weights, self.counts)
        k = self._leading_factor
        return Columns(self.levels[k], self._level_counts[k], S, dense, self.loss_weights)

    @property
    def rank(self) -> int:
        """The number of free parameters, including absorbed ones."""
        return sum(self.columns.sizes)

    @cached_property
    def X(self) -> Array:
        """The residuals of the columns on the factors."""
        columns = self.columns
        return columns.restore_row_order(self.factors[0].T @ columns.Zt / columns.scale).T

    @property
    def factors(self) -> tuple[Array, Array]:
        """R and T for ``X``."""
        return self.columns.factors

    def split_parameters(self, alpha: Array, coef: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the dense columns' coefficients, and each factor's effects."""
        kept = self.columns.independent_indices
        gamma = np.zeros((sum(self._level_counts) - len(alpha), *coef.shape[1:]))
        gamma[kept] = coef[: len(kept)]
        return coef[len(kept) :], self._split_by_factor(alpha, gamma)

    def _split_by_factor(self, alpha: Array, gamma: Array) -> tuple[Array, ...]:
        ends = np.cumsum([self._level_counts[k] for k in self._other_factors], dtype=int)
        effects = [reversed_effects[::-1] for reversed_effects in np.split(gamma, ends)[:-1]]
        effects.insert(self._leading_factor, alpha)
        return tuple(effects)

    @property
    def null_effects(self) -> tuple[Array, ...]:
        """Random effects of magnitude about 1 that sum to 0 in every row, if any exist."""
        if (null_vector := self.columns.null_vector) is None:
            return ()
        leading_count = self._level_counts[self._leading_factor]
        return self._split_by_factor(*np.split(null_vector, [leading_count]))

    def find_exclusive_directions(self, rows: Array) -> Array:
        """Return the whitened directions that only ``rows`` determine, one per column."""
        columns = self.columns
        multipliers = np.ones(self.shape[0])
        multipliers[rows] = _MIN_WEIGHT
        remaining_gram = NormalEquations(columns, columns.u * columns.sort_rows(multipliers)).G
        eigenvalues, directions = eigh(remaining_gram, self._gram)
        return np.asarray(np.linalg.qr(directions[:, eigenvalues < 100 * _MIN_WEIGHT])[0])

    @cached_property
    def _gram(self) -> Array:
        return NormalEquations(self.columns, self.columns.u).G

    def project_out_effects(self, multipliers: Array) -> Array:
        """Return the whitened ``X`` when the row weights are multiplied by ``multipliers``."""
        columns = self.columns
        L, s, _ = columns.sizes
        relative = (columns.sort_rows(multipliers) / multipliers.mean()).clip(_MIN_WEIGHT)
        equations = NormalEquations(columns, columns.u * relative)
        # Column j of inv(W'qW) G is e_j on Z, and minus its projection on the other blocks.
        rhs = np.vstack([np.zeros((L + s, len(equations.G))), equations.G])
        theta = equations.solve_system(rhs)
        Zt = np.array([columns.compute_fitted(np.ascontiguousarray(column)) for column in theta.T])
        return np.asarray(columns.restore_row_order(Zt).T / columns.scale)


class SparseDesign(BlockDesign):
    """A scipy sparse array. It is fitted in sparse form, and made dense only for inference."""

    is_sparse = True
    _matrix: sparse.csr_array

    @cached_property
    def X(self) -> Array:
        """The input matrix as a dense array."""
        n, p = self.shape
        if p > MAX_COLUMNS or n * p > MAX_CELLS:
            raise NothingEstimableError(
                f"Standard errors for a sparse `exog` of {n:,} by {p:,} exceed the size limits of "
                f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Remove the factors' dummies "
                "from `exog`, and pass the factors as `absorb=`."
            )
        return np.asarray(self._matrix.toarray())

    def take_columns(self, columns: Array, *, densify: bool) -> Array:
        """Return ``columns`` of the input matrix, as a dense array if ``densify`` is true."""
        selected = self._matrix[:, columns]
        matrix: Array = selected.toarray() if densify else selected
        return matrix

    def append_rows(self, rows: Array) -> Array:
        """Return the input matrix with the dense ``rows`` below it, in CSR format."""
        matrix: Array = sparse.vstack([self._matrix, sparse.csr_array(rows)], format="csr")
        return matrix

    def compute_stds(self, weights: Array, means: Array, codes: Array | None = None) -> Array:
        """Return the columns' standard deviations. A sparse design has no level ``codes``."""
        entries, (n, p) = self._matrix.tocoo(), self.shape
        entry_weights, j = weights[entries.row], entries.col
        squares = np.bincount(j, entry_weights * (entries.data - means[j]) ** 2, p)
        has_zeros = np.bincount(j, minlength=p) < n
        zero_weights = np.where(has_zeros, 1 - np.bincount(j, entry_weights, p), 0)
        return np.asarray(np.sqrt(squares + zero_weights.clip(0) * means**2))

    def sum_squares_by_row(self, center: Array, multipliers: Array) -> Array:
        """Return ``matrix**2 @ multipliers``. Subtracting ``center`` would make it dense."""
        return np.asarray(self._matrix.power(2) @ multipliers)

    @cached_property
    def kernel_matrix(self) -> Any:
        """The input matrix, which no kernel reads."""
        return self._matrix

    def gather_block(self, rows: Array, columns: Array, scales: Array) -> Array:
        """Return the given rows and columns as a dense array, times ``scales``."""
        return np.asarray(self._matrix[rows][:, columns].toarray() * scales)

    def accumulate_rows(self, total: Array, multipliers: Array) -> Array:
        """Return ``total + multipliers[:n] @ matrix``."""
        return np.asarray(total + multipliers[: self.shape[0]] @ self._matrix)

    def extract_coefficients(self, columns: Columns, theta: Array) -> Array:
        """Return the coefficients of the input matrix, given the parameters on ``columns``."""
        alpha, coef = np.split(columns.to_coefficients(theta), columns.sizes[:1])
        return self.split_parameters(alpha, coef)[0]

    @cached_property
    def columns(self) -> Columns:
        """Disjoint indicators as D, the other sparse columns as S, and the dense columns."""
        X = sparse.csc_array(self._matrix)
        nonzero_counts = np.diff(X.indptr)
        if not nonzero_counts.all():
            empty_columns = np.flatnonzero(nonzero_counts == 0).tolist()
            raise make_singular_error(empty_columns, empty_columns)
        is_dense = nonzero_counts > _MAX_SPARSE_DENSITY * self.shape[0]
        starts = X.indptr[:-1]
        self._first_values = X.data[starts]
        minima, maxima = np.minimum.reduceat(X.data, starts), np.maximum.reduceat(X.data, starts)
        indicator_columns = np.flatnonzero((minima == maxima) & ~is_dense)
        self._leading_columns, codes = _find_disjoint_columns(X, indicator_columns)
        self._dense_columns = np.flatnonzero(is_dense)
        self._sparse_columns = np.setdiff1d(np.flatnonzero(~is_dense), self._leading_columns)
        # HiGHS needs entries near 1, and scaling by a power of 2 is exact.
        magnitudes = np.maximum(maxima, -minima)[self._sparse_columns]
        self._scales = np.ldexp(1.0, -np.frexp(magnitudes)[1] + 1)
        S = sparse.csr_array(X[:, self._sparse_columns] @ sparse.diags_array(self._scales))
        dense = DenseDesign(X[:, self._dense_columns].toarray(), self.weights, self.counts)
        try:
            columns = Columns(codes, len(self._leading_columns), S, dense, self.loss_weights)
        except SingularDesignError as error:
            raise make_singular_error(
                self._dense_columns[list(error.columns)].tolist(),
                self._dense_columns[list(error.redundant)].tolist(),
            ) from None
        if redundant := np.delete(self._sparse_columns, columns.independent_indices).tolist():
            raise make_singular_error(redundant, redundant)
        return columns

    def split_parameters(self, alpha: Array, coef: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the coefficients in the order and scale of the input matrix, and no effects."""
        b = np.empty((self.shape[1], *coef.shape[1:]))
        s = len(self._sparse_columns)
        b[self._leading_columns] = (alpha.T / self._first_values[self._leading_columns]).T
        b[self._sparse_columns] = (coef[:s].T * self._scales).T
        b[self._dense_columns] = coef[s:]
        return b, ()


def _find_disjoint_columns(X: sparse.csc_array, candidates: Array) -> tuple[Array, Array]:
    """Return many ``candidates`` with disjoint supports, and each row's index among them.

    One factor's dummies are adjacent, so this is the longest run of such consecutive columns.
    """
    submatrix = sparse.csr_array(X[:, candidates])
    submatrix.sort_indices()
    indices, indptr = submatrix.indices, submatrix.indptr
    # For each column, the last earlier column that has a nonzero in one of the same rows.
    last_overlaps = np.full(len(candidates), -1)
    has_predecessor = np.ones(submatrix.nnz, dtype=bool)
    has_predecessor[indptr[:-1][np.diff(indptr) > 0]] = False
    predecessors = indices[np.flatnonzero(has_predecessor) - 1]
    np.maximum.at(last_overlaps, indices[has_predecessor], predecessors)
    run_starts = np.maximum.accumulate(last_overlaps) + 1
    run_lengths = np.append(0, np.arange(1, len(run_starts) + 1) - run_starts)
    stop = int(run_lengths.argmax())
    start = stop - run_lengths[stop]
    run = sparse.coo_array(submatrix[:, start:stop])
    codes = np.full(X.shape[0], run_lengths[stop])
    codes[run.row] = run.col
    return candidates[start:stop], codes
