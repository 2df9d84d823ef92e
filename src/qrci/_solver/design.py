"""A weighted design matrix: its products, its factorisation and its leverages.

With ``J = sum(counts * weights**2 * x x') = R'R`` and ``T = inv(R)``, the *whitened* design X T is
orthonormal. Rows and contrasts l become ``l T``, and coefficients b become *steps* ``R b``, so that
``l b`` is unchanged. R and T are internal to the solver. Other packages use `Design.whiten`,
`Design.unwhiten`, `Design.to_coefficients` and `Design.to_steps`.
"""

from abc import ABC, abstractmethod
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np

from qrci._parallel import iter_row_blocks, map_row_blocks
from qrci._solver.tie_break import build_fixed_direction, compute_tie_break
from qrci._typing import Array
from qrci.errors import CollinearityError
lazy from qrci._solver.kernels import tableau as kernels

# A leverage above this means that one row alone determines some direction of the coefficients.
UNIT_LEVERAGE_THRESHOLD = 1 - 1e-9
# Columns of unit norm are collinear if they have a singular value below this.
_COLLINEARITY_TOLERANCE = 1e-12
# Above this condition number, a Cholesky factor of X'X has too few correct digits.
_MAX_CHOLESKY_CONDITION = 1e4
# Below this norm, the squares of a column's entries lose digits to underflow.
_MIN_COLUMN_NORM = 1e-140
# With this many sampled rows per column, sampling error changes a Gram matrix by at most about a
# third. A sample with a stride below the minimum saves too little time.
_SAMPLE_ROWS_PER_COLUMN, _MIN_SAMPLE_STRIDE = 40, 6


class SingularDesignError(CollinearityError):
    """The ``columns`` are collinear; the ``redundant`` ones are combinations of the others."""

    columns: tuple[int, ...] = ()
    redundant: tuple[int, ...] = ()


class Design(ABC):
    """The columns of a problem, with its rows' ``weights`` and ``counts``. None means all ones.

    The kinds are `DenseDesign`, and the absorbed and sparse ones in `qrci._solver.sparse.designs`.
    If the columns are residuals from a projection, collinearity is measured relative to
    ``reference_norms``, their norms before it.
    """

    # Whether the dense solver fits the design.
    is_dense: ClassVar[bool] = False
    # Whether the input matrix is a scipy sparse array.
    is_sparse: ClassVar[bool] = False
    # Whether the design has absorbed factors.
    has_effects: ClassVar[bool] = False

    def __init__(
        self,
        matrix: Array,
        weights: Array | None,
        counts: Array | None,
        reference_norms: Array | None = None,
    ) -> None:
        self._matrix, self.shape = matrix, matrix.shape
        self.weights, self.counts = weights, counts
        self._reference_norms = reference_norms

    @property
    @abstractmethod
    def X(self) -> Array:
        """The dense matrix from which J, the leverages and the scores are computed."""

    @property
    @abstractmethod
    def min_relative_residual(self) -> float:
        """The minimum ratio of a column's residual norm, on the other columns, to its norm."""

    @abstractmethod
    def factorize_columns(self) -> None:
        """Compute the factorisation that the solver uses, or raise `SingularDesignError`."""

    @abstractmethod
    def solve_least_squares(self, y: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the coefficients and effects of y by weighted least squares."""

    @abstractmethod
    def bound_rounding_error(self, coef_magnitudes: Array) -> Array | float:
        """Return a bound on the rounding error of each fitted value, or infinity if unknown."""

    @property
    def columns(self) -> Any:
        """The columns in the sparse solver's format; None for a dense design."""
        return None

    @property
    def is_weighted(self) -> bool:
        """Whether the design has weights or counts."""
        return self.weights is not None or self.counts is not None

    @property
    def rank(self) -> int:
        """The number of free parameters, including absorbed ones."""
        return int(self.shape[1])

    @cached_property
    def nobs(self) -> int:
        """The number of observations: the sum of the counts."""
        return self.shape[0] if self.counts is None else int(self.counts.sum())

    @cached_property
    def loss_weights(self) -> Array:
        """Each row's multiplier in the loss: ``weights * counts``."""
        if self.weights is None:
            return np.broadcast_to(1.0, self.shape[0]) if self.counts is None else self.counts
        return self.weights if self.counts is None else self.weights * self.counts

    @cached_property
    def total_weight(self) -> float:
        """The sum of the loss weights."""
        return self.nobs if self.weights is None else float(self.loss_weights.sum())

    def apply_weights(self, values: Array, rows: slice = slice(None)) -> Array:
        """Multiply ``values``, one for each of ``rows``, by the loss weights."""
        return values * self.loss_weights[rows] if self.is_weighted else values

    def take_rows(self, rows: Array) -> Array:
        """Return ``X[rows]``. ``take`` is faster, but would first copy X into row-major order."""
        return self.X.take(rows, axis=0) if self.X.flags.c_contiguous else self.X[rows]

    def take_columns(self, columns: Array, *, densify: bool) -> Array:
        """Return ``columns`` of the input matrix, as a dense array if ``densify`` is true."""
        return self._matrix[:, columns]

    def append_rows(self, rows: Array) -> Array:
        """Return the input matrix with the dense ``rows`` below it, in the same storage format."""
        return np.vstack([self._matrix, rows])

    def compute_stds(self, weights: Array, means: Array, codes: Array | None = None) -> Array:
        """Return the input columns' standard deviations, by the corrected two-pass algorithm.

        With level ``codes``, they are within levels, and ``means`` has a row for each level.
        """
        squares, mean_errors = np.zeros((2, self.shape[1]))
        for rows in iter_row_blocks(self.shape[0], min(self.shape[1], 100)):
            deviations = self._matrix[rows] - (means if codes is None else means[codes[rows]])
            mean_errors += weights[rows] @ deviations
            squares += weights[rows] @ np.square(deviations, out=deviations)
        return np.asarray(np.sqrt((squares - mean_errors**2).clip(0)))

    def sum_squares_by_row(self, center: Array, multipliers: Array) -> Array:
        """Return ``(matrix - center)**2 @ multipliers``, for the input matrix."""
        blocks = iter_row_blocks(self.shape[0], min(self.shape[1], 100))
        return np.concatenate([np.square(self._matrix[b] - center) @ multipliers for b in blocks])

    @cached_property
    def kernel_matrix(self) -> Array:
        """The input in the one layout that kernels are compiled for: C-contiguous and read-only."""
        matrix = np.ascontiguousarray(self._matrix).view()
        matrix.flags.writeable = False
        return matrix

    def gather_block(self, rows: Array, columns: Array, scales: Array) -> Array:
        """Return the given rows and columns of the input as a dense array, times ``scales``."""
        return kernels.gather_block(self.kernel_matrix, rows, columns, scales)

    def accumulate_rows(self, total: Array, multipliers: Array) -> Array:
        """Return ``total + multipliers[:n] @ matrix``, where most of the multipliers may be 0."""
        kernels.add_rows(self.kernel_matrix, multipliers, total := total.copy())
        return total

    def _get_weighted_block(self, rows: slice) -> Array:
        """Return ``rows`` of the matrix whose Gram matrix is J."""
        block = self.X[rows]
        if self.weights is not None:
            block = block * self.weights[rows, None]
        return block if self.counts is None else block * np.sqrt(self.counts[rows, None])

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """J and the weighted column sums, from one pass over X."""

        def compute_block_moments(rows: slice) -> tuple[Array, Array]:
            block = self._get_weighted_block(rows)
            weights = np.ascontiguousarray(self.loss_weights[rows])
            block = block if block.flags.forc else block.copy(order="K")
            # Unlike @, dot releases the GIL even when the product is small.
            return np.dot(block.T, block), weights @ self.X[rows]

        with np.errstate(all="ignore"):
            grams, sums = zip(*map_row_blocks(compute_block_moments, *self.shape), strict=True)
            return reduce(np.add, grams), reduce(np.add, sums)

    @property
    def J(self) -> Array:
        """The Gram matrix of the weighted rows. It is finite only if X is."""
        return self._moments[0]

    @cached_property
    def factors(self) -> tuple[Array, Array]:
        """The upper triangular R with ``R'R = J``, and its inverse T."""
        gram, reference_norms = self.J, self._reference_norms
        with np.errstate(all="ignore"):
            try:
                R = np.linalg.cholesky(gram).T
                T = np.linalg.inv(R)
                norms = np.sqrt(np.diagonal(gram)) if reference_norms is None else reference_norms
                condition = (norms @ abs(T)).max()
                if norms.min() > _MIN_COLUMN_NORM and condition < _MAX_CHOLESKY_CONDITION:
                    return R, T
            except np.linalg.LinAlgError:
                pass
        R = np.zeros((self.shape[1],) * 2)
        for rows in iter_row_blocks(*self.shape):
            R = np.asarray(np.linalg.qr(np.vstack([R, self._get_weighted_block(rows)]), mode="r"))
        _require_full_rank(R, np.hypot.reduce(R) if reference_norms is None else reference_norms)
        R *= np.sign(np.diagonal(R))[:, None]
        return R, np.linalg.inv(R)

    @property
    def T(self) -> Array:
        """The matrix with ``T'JT = I``."""
        return self.factors[1]

    def find_singularity(self) -> SingularDesignError | None:
        """Return the exception that lists the collinear columns, or None at full rank."""
        try:
            self.factorize_columns()
        except SingularDesignError as error:
            return error
        return None

    def whiten(self, rows: Array) -> Array:
        """Transform rows of the design, or contrasts, to whitened coordinates."""
        return np.asarray(rows @ self.T)

    def unwhiten(self, rows: Array) -> Array:
        """Transform whitened rows or contrasts back to the original coordinates."""
        return np.asarray(rows @ self.factors[0])

    def to_coefficients(self, steps: Array) -> Array:
        """Convert steps on the whitened design to coefficients, along the last axis."""
        return np.asarray(steps @ self.T.T)

    def to_steps(self, coef: Array) -> Array:
        """Convert coefficients to steps on the whitened design, along the last axis."""
        return np.asarray(coef @ self.factors[0].T)

    @cached_property
    def axes(self) -> Array:
        """The whitened contrast of each coefficient, with unit norm, one per row."""
        return np.asarray(self.T / self.coefficient_scales[:, None])

    @property
    def coefficient_scales(self) -> Array:
        """The maximum change in each coefficient from a step of unit norm."""
        return np.asarray(np.hypot.reduce(self.T, axis=1))

    @cached_property
    def row_norms(self) -> Array:
        """The norm of each whitened row: the maximum change in its residual from a unit step."""
        norms = np.empty(self.shape[0])
        T = self.T

        def fill_norms(rows: slice) -> None:
            block = T.T @ self.X[rows].T
            np.sqrt(np.einsum("ji,ji->i", block, block, out=norms[rows]), out=norms[rows])

        map_row_blocks(fill_norms, *self.shape)
        return np.asarray(np.maximum(norms, 1e-30 * norms.max(), out=norms))

    @cached_property
    def is_homogeneous(self) -> bool:
        """Whether a systematic sample of rows has similar norms and represents all the rows.

        If so, no level is rare and no row has high leverage, so a fit can skip `row_norms`, the
        most expensive pass over X.
        """
        n, p = self.shape
        stride = n // (_SAMPLE_ROWS_PER_COLUMN * p + int(np.sqrt(n * p)))
        if self.is_weighted or stride < _MIN_SAMPLE_STRIDE:
            return False
        # An odd stride is less likely to coincide with a period in the data.
        sample = self.X[:: stride | 1] @ (self.T * np.sqrt(n))
        # For normal columns the squared norms are chi-square, and their maximum is about half this
        # limit. With an intercept, none is below 1.
        squared_norms = np.einsum("ij,ij->i", sample, sample)
        if squared_norms.max() > 4 * p + 20 or squared_norms.min() < 0.1:
            return False
        # The Gram matrix of all the rows is n I.
        return bool(np.linalg.eigvalsh(sample.T @ sample)[0] > len(sample) / 2)

    @cached_property
    def approximate_row_norms(self) -> Array:
        """The `row_norms` or, for a homogeneous design, their root mean square."""
        n, p = self.shape
        return np.broadcast_to(np.sqrt(p / n), n) if self.is_homogeneous else self.row_norms

    @cached_property
    def row_norm_bounds(self) -> Array:
        """Upper bounds on the `row_norms`. A homogeneous design is unweighted, so 1 is a bound."""
        return np.broadcast_to(1.0, self.shape[0]) if self.is_homogeneous else self.row_norms

    @property
    def leverage(self) -> Array:
        """Each row's leverage, summed over its repeats. The leverages sum to p."""
        leverage = self.apply_weights(self.row_norms**2)
        return leverage if self.weights is None else leverage * self.weights

    @cached_property
    def tie_break(self) -> Array:
        """The whitened linear term that selects among equally good solutions."""
        n, p = self.shape
        perturbation = build_fixed_direction(p) * np.sqrt(self.nobs / p)
        return compute_tie_break(self.whiten(self._moments[1]), perturbation, n)

    @property
    def orientation(self) -> Array:
        """The unit vector along `tie_break`, which depends on neither row order nor data units."""
        return np.asarray(self.tie_break / np.linalg.norm(self.tie_break))

    def compute_score(self, dual: Array) -> Array:
        """Return ``sum(loss_weights * dual * x)``, whitened."""
        sums = map_row_blocks(lambda rows: self.sum_weighted_rows(rows, dual[rows]), *self.shape)
        return self.whiten(reduce(np.add, sums))

    def sum_weighted_rows(self, rows: slice, values: Array) -> Array:
        """Return ``sum(loss_weights * values * x)`` over ``rows``."""
        X = self.X[rows]
        values = self.apply_weights(values, rows)
        # Unlike @, dot releases the GIL for a small product, but it copies a non-contiguous array.
        return np.asarray(np.dot(values, X) if X.flags.forc else values @ X)

    def compute_gram(self, multipliers: Array) -> Array:
        """Return ``sum(loss_weights * multipliers * x x')``, whitened, for ``multipliers >= 0``."""
        root_weights = np.sqrt(self.apply_weights(multipliers))
        gram = np.zeros_like(self.T)
        for rows in iter_row_blocks(*self.shape):
            block = self.T.T @ self.X[rows].T
            block *= root_weights[rows]
            gram += block @ block.T
        return gram

    def find_exclusive_directions(self, rows: Array) -> Array:
        """Return the whitened directions that only ``rows`` determine, one per column."""
        Zt = self.get_whitened_rows(rows)
        if len(rows) < len(Zt):
            vectors, singular_values, _ = np.linalg.svd(Zt, full_matrices=False)
            return vectors[:, singular_values**2 > UNIT_LEVERAGE_THRESHOLD]
        eigenvalues, vectors = np.linalg.eigh(Zt @ Zt.T)
        return vectors[:, eigenvalues > UNIT_LEVERAGE_THRESHOLD]

    def extract_coefficients(self, columns: Any, theta: Array) -> Array:
        """Return the reported coefficients, given parameters on the sparse solver's ``columns``."""
        return np.asarray(columns.to_coefficients(theta[sum(columns.sizes[:2]) :]))

    @property
    def null_effects(self) -> tuple[Array, ...]:
        """Effects that sum to 0 in every row; empty without absorbed factors."""
        return ()

    def project_out_effects(self, multipliers: Array) -> Array | None:
        """Return None: without absorbed effects, X does not depend on the row weights."""
        return None

    def get_whitened_rows(self, rows: Array) -> Array:
        """Return ``rows`` of ``sqrt(counts) * weights * X``, whitened, one per column."""
        block = self.get_conditioned_rows(rows)
        return block if self.counts is None else np.asarray(block / np.sqrt(self.counts[rows]))

    def get_conditioned_rows(self, rows: Array) -> Array:
        """Return the *conditioned* ``rows``: of ``loss_weights * X``, whitened, one per column."""
        block: Array = self.T.T @ self.take_rows(rows).T
        if self.is_weighted:
            block *= self.loss_weights[rows]
        return block


class DenseDesign(Design):
    """A dense array without absorbed factors."""

    is_dense = True

    @cached_property
    def X(self) -> Array:
        """The input matrix."""
        return self._matrix

    @property
    def min_relative_residual(self) -> float:
        """The minimum ratio of a column's residual norm, on the other columns, to its norm."""
        return float(1 / (np.hypot.reduce(self.factors[0]) * self.coefficient_scales).max())

    def factorize_columns(self) -> None:
        """Compute `factors`, or raise `SingularDesignError`."""
        _ = self.factors

    def solve_least_squares(self, y: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the coefficients of y by weighted least squares, and no effects."""
        score = self.compute_score(y if self.weights is None else y * self.weights)
        return self.to_coefficients(score), ()

    def bound_rounding_error(self, coef_magnitudes: Array) -> Array:
        """Return a bound on the rounding error of each fitted value."""
        magnitude = (np.abs(self.factors[0]) @ coef_magnitudes).sum()
        return np.asarray(1e-15 * magnitude * self.row_norms)


def make_singular_error(columns: list[int], redundant: list[int]) -> SingularDesignError:
    """Return the exception for the collinear ``columns``."""
    error = SingularDesignError(f"Columns {columns} of the design are collinear.")
    error.columns, error.redundant = tuple(columns), tuple(redundant)
    return error


def _require_full_rank(R: Array, norms: Array) -> None:
    """Raise `SingularDesignError` for the columns that take part in a linear dependence."""
    _, singular_values, vectors = np.linalg.svd(R / np.where(norms > 0, norms, 1))
    null_space = vectors[singular_values < _COLLINEARITY_TOLERANCE]
    if not len(null_space):
        return
    columns = np.flatnonzero(np.linalg.norm(null_space, axis=0) > 1e-7).tolist()
    redundant = []
    for j in reversed(columns):
        loadings = null_space[:, j]
        if (norm := np.linalg.norm(loadings)) > 1e-7:
            redundant.append(j)
            null_space = null_space - np.outer(loadings, loadings @ null_space) / norm**2
    raise make_singular_error(columns, redundant)
