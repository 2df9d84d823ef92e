"""Penalised least squares that selects its lambdas: one Fisher scoring step of an additive fit.

With precisions q, ``H = X' diag(q) X``, ``S = sum(lambda_j S_j)`` and ``V = inv(H + S)``, each
lambda maximises the restricted likelihood, by the update of Wood and Fasiolo (2017):

    lambda_j <- lambda_j (tr(pinv(S) S_j) - tr(V S_j)) / (b - center)' S_j (b - center).

A random factor has the penalty ``S_j = I``. The factor with the most levels is eliminated, and the
effects of any others are appended to b. The iterations read only H, and never the rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack
lazy from scipy.sparse import csr_array

from qrci._data.smooth_terms import SmoothTerm
from qrci._dependence.base import Dependence
from qrci._typing import Array

# A block of this many rows fits in the processor's cache.
_BLOCK_ROWS = 2048
_BLOCK_COLUMNS = 10
# Smaller changes of a term's edf are negligible. The maximum lambda leaves this edf.
_EDF_TOLERANCE = 0.01
_MAX_UPDATES = 30
# The range of lambda * tr(S_j) / tr(H_j), in which H + S can be factorised accurately.
_MIN_PENALTY_RATIO, _MAX_PENALTY_RATIO = 1e-6, 1e9
# Relative to the diagonal, this ridge is far above the rounding error of H. It only damps a step.
_RIDGE = 1e-11


@dataclass(frozen=True)
class PenaltyBlock:
    """A term's penalties, ``basis @ matrices[j] @ basis.T``. ``sum(matrices)`` has full rank."""

    columns: slice
    basis: Array
    matrices: Array

    @cached_property
    def penalties(self) -> Array:
        """Each penalty on the term's columns, flattened to a row."""
        return np.reshape(self.basis @ self.matrices @ self.basis.T, (len(self.matrices), -1))


def build_penalty_block(term: SmoothTerm) -> PenaltyBlock:
    """Return the term's penalties. A total variation ``|D b|`` is approximated by ``D'D``."""
    D = term.difference_rows
    matrices = np.array(term.penalties if D is None else [D.T @ D])
    if term.null_space is None:
        values, vectors = np.linalg.eigh(sum(matrix / matrix.trace() for matrix in matrices))
        basis = vectors[:, values > len(values) * np.finfo(float).eps * values[-1]]
    else:
        basis = np.linalg.qr(term.null_space, "complete")[0][:, term.null_space.shape[1] :]
    return PenaltyBlock(term.columns, basis, basis.T @ matrices @ basis)


def build_null_space_blocks(block: PenaltyBlock) -> list[PenaltyBlock]:
    """Return a ridge penalty on the null space of ``block``, unless that is empty."""
    basis = np.linalg.qr(block.basis, "complete")[0][:, block.basis.shape[1] :]
    return [PenaltyBlock(block.columns, basis, np.eye(basis.shape[1])[None])] if basis.size else []


def iterate_row_blocks(row_count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, row_count, _BLOCK_ROWS))


def compute_gram(X: Array, weights: Array) -> Array:
    """Return ``X' diag(weights) X``, without a copy of X."""
    gram = np.zeros((X.shape[1],) * 2)
    for rows in iterate_row_blocks(len(X)):
        block = X[rows] * np.sqrt(weights[rows, None])
        gram += block.T @ block
    return gram


def invert_positive_definite(matrix: Array) -> Array:
    """Return the inverse, with the least ridge for which the Cholesky factorisation succeeds."""
    factor, info = lapack.dpotrf(matrix)
    for ridge in (_RIDGE, _RIDGE**0.5, 1):
        if not info:
            break
        diagonal = np.diag(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        factor, info = lapack.dpotrf(matrix + ridge * diagonal)
    root = lapack.dtrtri(factor)[0]
    return np.asarray(root @ root.T)


class Smoother:
    """The state of one additive fit. ``parameters`` are b, then the effects of each of ``levels``.

    ``levels`` must be in ascending order of their level counts. ``lambdas`` and ``edf`` have one
    entry for each block and then for each factor. ``fixed_lambdas`` replace the selection.
    """

    gram: Array
    _dense_gram: Array
    _cross_gram: Array
    _level_gram: Array

    def __init__(
        self, X: Array, blocks: Sequence[PenaltyBlock], levels: Sequence[Array] = ()
    ) -> None:
        self.X, self.blocks, self.levels = X, blocks, levels
        edges = np.cumsum([X.shape[1], *(codes.max() + 1 for codes in levels)])
        self.factor_columns = [slice(*pair) for pair in pairwise(edges)]
        self._dense_count = edges[-2] if levels else edges[-1]
        self.parameters, self.center = np.zeros((2, edges[-1]))
        self.fitted = np.zeros(len(X))
        self.lambdas: list[Array] = []
        self.fixed_lambdas: dict[int, float] = {}
        self.design_effect = 1.0
        self.precisions = np.zeros(0)
        self._bounds: list[Array] = []
        self._level_means = np.zeros((0, self._dense_count))
        if levels:
            indices = np.column_stack(levels) + edges[:-1] - edges[0]
            row_starts = np.arange(0, indices.size + 1, len(levels))
            self._Zt = csr_array((np.ones(indices.size), indices.ravel(), row_starts)).T.tocsr()

    def predict_rows(self, parameters: Array, rows: slice = slice(None)) -> Array:
        """Return ``[X Z] @ parameters``, for a vector or a matrix of parameters."""
        values: Array = self.X[rows] @ parameters[: self.X.shape[1]]
        for codes, columns in zip(self.levels, self.factor_columns, strict=True):
            values += parameters[columns][codes[rows]]
        return values

    def set_parameters(self, parameters: Array) -> None:
        self.parameters, self.fitted = parameters, self.predict_rows(parameters)

    def fix_lambdas(self, values: dict[int, float]) -> None:
        """Fix the lambdas of some blocks, without changing any shallow copy of this smoother."""
        self.fixed_lambdas, self.lambdas = self.fixed_lambdas | values, list(self.lambdas)
        self.factorize_system()

    def set_precisions(self, precisions: Array) -> None:
        """Compute H, and the range of each lambda, for ``precisions / design_effect``."""
        previous, q = self.precisions, precisions / self.design_effect
        self.precisions = q
        if len(previous) and np.ptp(ratios := q / previous) <= 1e-14 * ratios[0]:
            # Proportional precisions need no pass over X.
            self._bounds = [ratios[0] * bounds for bounds in self._bounds]
            grams = self.gram, self._dense_gram, self._cross_gram, self._level_gram
            self.gram, self._dense_gram, self._cross_gram, self._level_gram = (
                ratios[0] * gram for gram in grams
            )
            return
        self.gram = H = compute_gram(self.X, q)
        self._bounds = []
        for block in self.blocks:
            H_j = H[block.columns, block.columns]
            unit = H_j.trace() / np.trace(block.matrices, axis1=1, axis2=2)
            inverse = invert_positive_definite(block.matrices.T @ unit)
            limit = np.vdot(block.basis @ inverse, H_j @ block.basis) / _EDF_TOLERANCE
            self._bounds.append(
                np.outer([_MIN_PENALTY_RATIO, 1, min(limit, _MAX_PENALTY_RATIO)], unit)
            )
        self._dense_gram, self._cross_gram, self._level_gram = H, np.zeros((0, len(H))), np.zeros(0)
        if self.levels:
            weighted, count = self._Zt * q, self._dense_count - len(H)
            cross = np.hstack([weighted @ self.X, (weighted @ self._Zt[:count].T).toarray()])
            self._dense_gram = np.vstack([np.hstack([H, cross[:count, : len(H)].T]), cross[:count]])
            self._cross_gram, self._level_gram = cross[count:], weighted.sum(axis=1)[count:]
            for columns in self.factor_columns:
                ratios = np.array([[_MIN_PENALTY_RATIO], [1], [len(q) / _EDF_TOLERANCE]])
                self._bounds.append(ratios * q.sum() / (columns.stop - columns.start))
        self.lambdas = self.lambdas or [bounds[1] for bounds in self._bounds]

    def factorize_system(self) -> None:
        """Compute S, V and `edf` at the current lambdas."""
        size = self._dense_count
        self.penalty = S = np.zeros((size, size))
        for j, value in self.fixed_lambdas.items():
            self.lambdas[j] = np.full(len(self.blocks[j].matrices), value)
        for block, lambdas in zip(self.blocks, self.lambdas, strict=False):
            S_j = S[block.columns, block.columns]
            S_j += (lambdas @ block.penalties).reshape(S_j.shape)
        for j, columns in enumerate(self.factor_columns[:-1], len(self.blocks)):
            np.fill_diagonal(S[columns, columns], self.lambdas[j])
        system = self._dense_gram + S
        if self.levels:
            self._level_diagonal = self._level_gram + self.lambdas[-1]
            self._level_means = self._cross_gram / self._level_diagonal[:, None]
            system -= self._cross_gram.T @ self._level_means
        self.inverse = V = invert_positive_definite(system)
        # The edf of a penalty excludes its null space: lambda_j (tr(pinv(S) S_j) - tr(V S_j)).
        self.edf = []
        for block, lambdas in zip(self.blocks, self.lambdas, strict=False):
            ranks: Array | int = block.basis.shape[1]
            if len(lambdas) > 1:
                inverse = invert_positive_definite(block.matrices.T @ lambdas)
                ranks = lambdas * (block.matrices * inverse).sum(axis=(1, 2))
            traces = block.penalties @ V[block.columns, block.columns].ravel()
            self.edf.append(ranks - lambdas * traces)
        if self.levels:
            means = self._level_means
            level_variances = 1 / self._level_diagonal + (means @ V * means).sum(axis=1)
            variances = np.concatenate([V.diagonal(), level_variances])
            for j, columns in enumerate(self.factor_columns, len(self.blocks)):
                self.edf.append((1 - self.lambdas[j] * variances[columns]).sum(keepdims=True))

    def _solve_step(self, gradient: Array) -> Array:
        """Return the Newton step, given the ``gradient`` of the unpenalised likelihood."""
        size, deviation = self._dense_count, self.parameters - self.center
        rhs = gradient[:size] - self.penalty @ deviation[:size]
        if not self.levels:
            return np.asarray(self.inverse @ rhs)
        level_rhs = gradient[size:] - self.lambdas[-1] * deviation[size:]
        step = self.inverse @ (rhs - level_rhs @ self._level_means)
        return np.concatenate([step, level_rhs / self._level_diagonal - self._level_means @ step])

    def _update_lambdas(self, deviation: Array) -> None:
        reduced = [deviation[block.columns] @ block.basis for block in self.blocks]
        squares = [block.matrices @ b @ b for block, b in zip(self.blocks, reduced, strict=True)]
        squares += [deviation[columns] @ deviation[columns] for columns in self.factor_columns]
        for j, (lower, _, upper) in enumerate(self._bounds):
            edf = np.maximum(self.edf[j], _EDF_TOLERANCE**2)
            self.lambdas[j] = np.maximum(edf / np.maximum(squares[j], edf / upper), lower)

    def fit_residuals(self, residuals: Array, *, select: bool = True) -> None:
        """Fit the working response ``fitted + residuals``; with ``select``, choose lambdas too.

        Without ``select``, the last factorisation is reused.
        """
        scores = self.precisions * residuals
        gradient = scores @ self.X
        if self.levels:
            gradient = np.concatenate([gradient, self._Zt @ scores])
        if select:
            self.factorize_system()
        for _ in range(_MAX_UPDATES if select and self.lambdas else 0):
            previous_edf = np.concatenate(self.edf)
            self._update_lambdas(self.parameters + self._solve_step(gradient) - self.center)
            self.factorize_system()
            changes = np.abs(np.concatenate(self.edf) - previous_edf)
            if (changes < _EDF_TOLERANCE * np.maximum(previous_edf, 1)).all():
                break
        self.set_parameters(self.parameters + self._solve_step(gradient))

    @property
    def coef_inverse(self) -> Array:
        """The block of V for the columns of X."""
        return self.inverse[: len(self.gram), : len(self.gram)]

    @property
    def coef_shrinkage(self) -> Array:
        """``V S`` for the columns of X: the derivative of b with respect to the center."""
        return np.asarray(self.coef_inverse @ self.penalty[: len(self.gram), : len(self.gram)])

    @property
    def total_edf(self) -> float:
        """The trace of the hat matrix."""
        factor_edf = sum(edf.sum() for edf in self.edf[len(self.blocks) :])
        return float(len(self.gram) - self.coef_shrinkage.trace() + factor_edf)

    def propagate_center_error(self, source: Smoother, is_centered: Array) -> Array:
        """Return the covariance of b that is due to a center with the posterior of ``source``.

        Both need random factors. The center is used only for the columns in ``is_centered``.
        """
        V, penalty = self.inverse[: len(self.gram)], self.penalty.copy()
        penalty[:, : len(is_centered)] *= is_centered
        level_derivatives = self.lambdas[-1] * V @ self._level_means.T
        derivatives = V @ penalty + level_derivatives @ source._level_means
        from_levels = level_derivatives / source._level_diagonal @ level_derivatives.T
        return np.asarray(derivatives @ source.inverse @ derivatives.T + from_levels)

    def _compute_influence_parameters(self) -> Array:
        """Return A, for which ``[X Z] A`` is the derivative of b by each row's score."""
        V = self.inverse[:, : len(self.gram)]
        return np.vstack([V, -self._level_means @ V])

    def compute_independent_sandwich(self, variances: Array) -> Array:
        """Return the covariance of b for independent scores with these ``variances``."""
        A = self._compute_influence_parameters()
        blocks = iterate_row_blocks(len(self.X))
        return np.asarray(sum(compute_gram(self.predict_rows(A, r), variances[r]) for r in blocks))

    def compute_dependent_sandwich(self, scores: Array, dependence: Dependence) -> Array:
        """Return the covariance of b from the sums of ``scores`` in the units of ``dependence``."""
        A = self._compute_influence_parameters()

        def compute_one_way(way: Dependence) -> Array:
            F = np.empty(0)
            # Serial dependence has about n units, so its temporary arrays must have few columns.
            for start in range(0, A.shape[1], _BLOCK_COLUMNS):
                columns = slice(start, start + _BLOCK_COLUMNS)
                sums = way.aggregate_scores(scores * a for a in self.predict_rows(A[:, columns]).T)
                F = F if start else np.empty((A.shape[1], sums.shape[1]))
                F[columns] = sums
            return np.asarray(way.variance_scale * (F @ F.T))

        return dependence.combine_ways(compute_one_way, lambda a, b, both: a + b - both)
