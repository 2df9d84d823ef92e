"""Many independent problems with the same columns, solved in sequence.

Each is whitened, solved by `run_simplex` with the dense solver's tie-break, and then certified on
its original rows.
"""

import numpy as np

from qrci._solver.kernels.jit import compile_inline, compile_kernel
from qrci._solver.kernels.simplex import (
    Workspace,
    allocate_workspace,
    clear_basis,
    initialize_gradient,
    run_simplex,
)
from qrci._solver.status import SOLVED
from qrci._typing import Array

_RELATIVE_ERROR = 8 * float(np.finfo(float).eps)
# Limits on a column's residual norm, on the earlier columns, relative to its norm. Below the first,
# it is redundant. Below the second, whitening loses too many digits for the certificate.
_COLLINEARITY_TOLERANCE, _MIN_RELATIVE_RESIDUAL = 1e-12, 1e-6
# The jitter is this fraction of the mean absolute residual, divided by the row count.
_RELATIVE_JITTER = 1e-6


@compile_kernel
def sort_by_group(codes: Array, starts: Array) -> Array:
    """Return the row indices ordered by group, by a counting sort."""
    order = np.empty(len(codes), np.int64)
    next_indices = starts.copy()
    for i in range(len(codes)):
        order[next_indices[codes[i]]] = i
        next_indices[codes[i]] += 1
    return order


@compile_inline
def _orthonormalize_columns(
    X: Array, row_scales: Array, Q: Array, T: Array, kept: Array
) -> tuple[int, float]:
    """Orthonormalise the columns of ``row_scales * X`` by Gram-Schmidt, with two passes.

    Row j of T receives the combination of columns that gives column j's residual: of unit norm if
    it is kept, and zero if it is redundant. Returns the rank, and the minimum relative residual
    norm of the kept columns.
    """
    m, p = X.shape
    rank, min_relative_residual = 0, 1.0
    for j in range(p):
        q, total_squares = Q[rank], 0.0
        for i in range(m):
            q[i] = row_scales[i] * X[i, j]
            total_squares += q[i] * q[i]
        T[j, j] = 1.0
        for _ in range(2):
            for k in range(rank):
                projection = 0.0
                for i in range(m):
                    projection += Q[k, i] * q[i]
                for i in range(m):
                    q[i] -= projection * Q[k, i]
                for column in range(j):
                    T[j, column] -= projection * T[kept[k], column]
        residual_squares = 0.0
        for i in range(m):
            residual_squares += q[i] * q[i]
        if not residual_squares <= _COLLINEARITY_TOLERANCE**2 * total_squares:
            scale = 1 / np.sqrt(residual_squares)
            for i in range(m):
                q[i] *= scale
            for column in range(j + 1):
                T[j, column] *= scale
            kept[rank] = j
            rank += 1
            relative_residual = np.sqrt(residual_squares / total_squares)
            min_relative_residual = min(min_relative_residual, relative_residual)
    return rank, min_relative_residual


@compile_inline
def _add_step(T: Array, kept: Array, step: Array, coef: Array) -> None:
    """Convert ``step`` on the whitened columns to coefficients, and add them to ``coef``."""
    for k in range(len(step)):
        for j in range(len(coef)):
            coef[j] += step[k] * T[kept[k], j]


@compile_inline
def _compute_residual(X: Array, y: Array, coef: Array, i: int) -> tuple[float, float]:
    """Return the residual of row i, and the sum of its absolute terms."""
    residual = y[i]
    magnitude = abs(y[i])
    for j in range(len(coef)):
        residual -= X[i, j] * coef[j]
        magnitude += abs(X[i, j] * coef[j])
    return residual, magnitude


@compile_inline
def _project_response(Zt: Array, row_scales: Array, y: Array, step: Array) -> None:
    """Set ``step`` to the least-squares fit of ``row_scales * y`` on the orthonormal rows of Zt."""
    for k in range(len(Zt)):
        total = 0.0
        for i in range(len(y)):
            total += Zt[k, i] * row_scales[i] * y[i]
        step[k] = total


@compile_inline
def _normalize_row(Zt: Array, i: int) -> float:
    """Scale observation i, a column of Zt, to unit norm, and return its previous norm."""
    squared_norm = 0.0
    for k in range(len(Zt)):
        squared_norm += Zt[k, i] * Zt[k, i]
    norm: float = np.sqrt(squared_norm) + 1e-30
    for k in range(len(Zt)):
        Zt[k, i] /= norm
    return norm


@compile_inline
def _refine_coef(
    X: Array, y: Array, T: Array, kept: Array, norms: Array, workspace: Workspace, coef: Array
) -> float:
    """Add the solution to ``coef``, and refine it on the original basic rows.

    Returns the largest sum of absolute terms in a basic row's residual.
    """
    basis, edges, step = workspace.basis, workspace.point.edges, workspace.solution
    basic_magnitude = 0.0
    _add_step(T, kept, step, coef)
    for k in range(len(step)):
        step[k] = 0.0
    for j in range(len(basis)):
        residual, magnitude = _compute_residual(X, y, coef, basis[j])
        basic_magnitude = max(basic_magnitude, magnitude)
        for k in range(len(step)):
            step[k] += residual / norms[basis[j]] * edges[j, k]
    _add_step(T, kept, step, coef)
    # If the basic responses are all zero, the exact coefficients are zero.
    is_zero = True
    for j in range(len(basis)):
        is_zero &= y[basis[j]] == 0
    for j in range(len(coef)):
        column_scale = 0.0
        for i in range(len(y)):
            column_scale = max(column_scale, abs(X[i, j]))
        if is_zero or abs(coef[j]) * column_scale <= _RELATIVE_ERROR * basic_magnitude:
            coef[j] = 0.0
    return basic_magnitude


@compile_inline
def _certify_signs(
    X: Array, y: Array, coef: Array, basic_magnitude: float, workspace: Workspace
) -> int:
    """Store the original rows' residuals. Return how many are zero, or -1 if a sign is wrong."""
    zero_count = 0
    for i in range(len(y)):
        residual, magnitude = _compute_residual(X, y, coef, i)
        if abs(residual) <= _RELATIVE_ERROR * (magnitude + basic_magnitude):
            residual = 0.0
            zero_count += 1
        elif not workspace.rows.signs[i] * residual > 0:
            return -1
        workspace.rows.residuals[i] = residual
    return zero_count


@compile_kernel
def fit_groups(
    X: Array,
    y: Array,
    weights: Array,
    counts: Array,
    starts: Array,
    taus: Array,
    jitter: Array,
    fixed_direction: Array,
    coefs: Array,
    losses: Array,
    zero_counts: Array,
    T: Array,
    is_kept: Array,
) -> None:
    """Fit each group g, the rows ``starts[g] : starts[g + 1]``, at the levels ``taus[g]``.

    The last five arrays are outputs, of which all but ``zero_counts`` must be zero on entry. That
    receives the number of zero residuals, or -1 for a fit that is not certified.
    """
    p = X.shape[1]
    kept, initial_coef = np.empty(p, np.int64), np.empty(p)
    for g in range(len(starts) - 1):
        rows = slice(starts[g], starts[g + 1])
        X_g, y_g, weights_g, counts_g = X[rows], y[rows], weights[rows], counts[rows]
        m, nobs = len(y_g), 0.0
        Q, by_row = np.empty((p, m)), np.empty((4, m))
        row_scales, norms, r, jittered = by_row[0], by_row[1], by_row[2], by_row[3]
        for i in range(m):
            row_scales[i] = weights_g[i] * np.sqrt(counts_g[i])
            nobs += counts_g[i]
        rank, min_relative_residual = _orthonormalize_columns(X_g, row_scales, Q, T[g], kept)
        for k in range(rank):
            is_kept[g, kept[k]] = True
        for t in range(taus.shape[1]):
            zero_counts[g, t] = -1
        if rank == 0 or not min_relative_residual > _MIN_RELATIVE_RESIDUAL:
            continue

        # Start from least squares, and normalise each whitened row.
        Zt = Q[:rank]
        workspace = allocate_workspace(rank, m)
        point, u = workspace.point, workspace.rows.u
        _project_response(Zt, row_scales, y_g, point.step)
        for j in range(p):
            initial_coef[j] = 0.0
        _add_step(T[g], kept, point.step, initial_coef)
        absolute_loss = 0.0
        for i in range(m):
            norms[i] = _normalize_row(Zt, i) / row_scales[i]
            r[i] = _compute_residual(X_g, y_g, initial_coef, i)[0] / norms[i]
            u[i] = norms[i] * weights_g[i] * counts_g[i]
            absolute_loss += abs(r[i]) * u[i]
        weight_scale = np.sqrt(rank / nobs)
        mean_distance = absolute_loss / (weight_scale * nobs) if absolute_loss > 0 else 1.0
        amplitude = mean_distance * _RELATIVE_JITTER / m
        for i in range(m):
            jittered[i] = r[i] + amplitude * jitter[i]

        working_size = 20 + int(4 * np.sqrt(m * rank)) if m > 400 else m
        for t in range(taus.shape[1]):
            tau, coef = taus[g, t], coefs[g, t]
            initialize_gradient(Zt, jittered, u, tau, fixed_direction, np.sqrt(nobs / rank), point)
            for k in range(rank):
                point.step[k] = 0.0
            clear_basis(jittered, workspace)
            if run_simplex(Zt, r, jittered, tau, weight_scale, working_size, workspace) != SOLVED:
                continue
            for j in range(p):
                coef[j] = initial_coef[j]
            basic_magnitude = _refine_coef(X_g, y_g, T[g], kept, norms, workspace, coef)
            zero_counts[g, t] = _certify_signs(X_g, y_g, coef, basic_magnitude, workspace)
            for i in range(m):
                residual = workspace.rows.residuals[i]
                psi = tau - 1 if residual < 0 else tau
                losses[g, t] += weights_g[i] * counts_g[i] * residual * psi
