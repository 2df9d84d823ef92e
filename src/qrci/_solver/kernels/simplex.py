"""Refits: a long-step simplex method on the rows near the hyperplane, certified on all rows.

Each problem is to minimise ``sum(u * rho(r - step @ Zt)) + g @ step``. The columns of Zt, one per
observation, have unit norm, so that ``|r|`` is a distance from the hyperplane. The gradient is
maintained as ``score = sum(u * psi * z) - g`` over the nonbasic rows.
"""

from typing import NamedTuple

import numpy as np

from qrci._solver.kernels.jit import as_index, compile_inline, compile_kernel
from qrci._solver.kernels.line_search import search_line, select_weighted_quantile
from qrci._solver.status import FAILED, SOLVED, UNBOUNDED
from qrci._solver.tie_break import compute_tie_break
from qrci._typing import Array

# An internal status: a ray along which the loss is constant and only the tie-break decreases.
_FLAT_RAY = -1
# The maximum rounding error of a dual value outside its bounds, relative to its row's weight.
_DUAL_TOLERANCE = 1e-9

_compute_tie_break = compile_inline(compute_tie_break)


class RowState(NamedTuple):
    """Each row's residual, its sign (0 for a basic row) and its weight u."""

    residuals: Array
    signs: Array
    u: Array


class Point(NamedTuple):
    """A vertex, or an intermediate point while the basis is incomplete.

    ``edges`` is the inverse of the basis, one edge per row. ``tie_break`` is already subtracted
    from ``score``. ``direction`` is the last edge followed.
    """

    step: Array
    score: Array
    tie_break: Array
    direction: Array
    edges: Array


class Workspace(NamedTuple):
    """All the arrays that `run_simplex` writes to, so that repeated fits allocate nothing.

    The working set has the indices ``working_rows``, the columns ``working_Zt`` and the state
    ``working``. ``basis`` indexes the basic rows among all rows, and ``working_basis`` within the
    working set; -1 marks an empty slot. ``rates``, ``scratch`` and ``order`` serve the line search.
    """

    rows: RowState
    working: RowState
    working_rows: Array
    working_Zt: Array
    point: Point
    basis: Array
    working_basis: Array
    solution: Array
    dual: Array
    rates: Array
    scratch: Array
    order: Array


@compile_inline
def multiply_vector(Zt: Array, vector: Array, m: int, out: Array) -> None:
    """Set ``out[:m]`` to ``vector @ Zt[:, :m]``."""
    p = len(vector)
    unpaired = vector[p - 1] * (p % 2)
    for i in range(m):
        out[i] = unpaired * Zt[p - 1, i]
    for j in range(0, p - 1, 2):
        first, second = vector[j], vector[j + 1]
        for i in range(m):
            out[i] += first * Zt[j, i] + second * Zt[j + 1, i]


@compile_inline
def _select_steepest_edge(
    edges: Array, score: Array, basis: Array, u: Array, tau: float, weight_scale: float
) -> tuple[int, float, float]:
    """Return the steepest edge's slot (-1 at the optimum), its signed normaliser and its slope.

    An empty slot is always selected first.
    """
    best_merit, slot, multiplier, slope = 0.0, -1, 0.0, 0.0
    for j in range(len(score)):
        dual, squared_norm = 0.0, 0.0
        for k in range(len(score)):
            dual -= edges[j, k] * score[k]
            squared_norm += edges[j, k] * edges[j, k]
        weight = u[basis[j]] if basis[j] >= 0 else 0.0
        upper_excess = dual - tau * weight
        lower_excess = (tau - 1) * weight - dual
        excess = max(upper_excess, lower_excess)
        merit = excess * excess / squared_norm
        if basis[j] < 0:
            merit = 1e100 * (merit + 1e-50)
        elif excess <= _DUAL_TOLERANCE * max(weight, weight_scale):
            continue
        if merit > best_merit:
            norm = np.sqrt(squared_norm)
            best_merit, slot = merit, j
            slope = excess / norm
            multiplier = -1 / norm if upper_excess > lower_excess else 1 / norm
    return slot, multiplier, slope


@compile_inline
def update_inverse(edges: Array, Zt: Array, row: int, slot: int) -> None:
    """Update the basis inverse ``edges`` when ``row`` enters the basis at ``slot``."""
    p = len(edges)
    pivot = 0.0
    for k in range(p):
        pivot += edges[slot, k] * Zt[k, row]
    for k in range(p):
        edges[slot, k] /= pivot
    for j in range(p):
        if j != slot:
            multiplier = 0.0
            for k in range(p):
                multiplier += edges[j, k] * Zt[k, row]
            for k in range(p):
                edges[j, k] -= multiplier * edges[slot, k]


@compile_inline
def _set_sign(
    Zt: Array, signs: Array, row: int, sign: float, weight: float, tau: float, score: Array
) -> None:
    """Set the residual sign of ``row`` to +1, -1 or 0 (basic), and update ``score``."""
    previous = signs[row]
    change = weight * ((sign - previous) / 2 + (tau - 0.5) * (abs(sign) - abs(previous)))
    signs[row] = sign
    for j in range(len(score)):
        score[j] += change * Zt[j, row]


@compile_inline
def _solve_working_set(workspace: Workspace, m: int, tau: float, weight_scale: float) -> int:
    """Pivot to the optimum of the working set, which has m rows, and return a status code."""
    Zt, basis = workspace.working_Zt, workspace.working_basis
    rates, scratch, order = workspace.rates, workspace.scratch, workspace.order
    residuals, signs, u = workspace.working
    step, score, tie_break, direction, edges = workspace.point
    p, length_hint = len(step), np.inf
    for _ in range(100 + 30 * p + m):
        slot, multiplier, slope = _select_steepest_edge(edges, score, basis, u, tau, weight_scale)
        if slot < 0:
            return SOLVED
        for j in range(p):
            direction[j] = multiplier * edges[slot, j]
        multiply_vector(Zt, direction, m, rates)
        descent = slope - 0.1 * _DUAL_TOLERANCE * weight_scale
        stop, count = search_line(
            residuals, signs, rates, u, m, descent, length_hint, scratch, order
        )
        if stop == count:
            for j in range(p):
                slope += tie_break[j] * direction[j]
            for index in range(count):
                slope -= scratch[1, order[index]]
            return UNBOUNDED if slope > 100 * _DUAL_TOLERANCE * weight_scale else _FLAT_RAY
        for index in range(stop):
            i = as_index(order[index])
            _set_sign(Zt, signs, i, -signs[i], u[i], tau, score)
        entering, leaving = as_index(order[stop]), basis[slot]
        if leaving >= 0:
            _set_sign(Zt, signs, leaving, -1.0 if multiplier > 0 else 1.0, u[leaving], tau, score)
        _set_sign(Zt, signs, entering, 0.0, u[entering], tau, score)
        update_inverse(edges, Zt, entering, slot)
        basis[slot] = entering
        length = scratch[0, entering]
        for j in range(p):
            step[j] += length * direction[j]
        for i in range(m):
            residuals[i] -= length * rates[i]
        length_hint = 2 * length if length_hint == np.inf else length + length_hint / 2
    return FAILED


@compile_inline
def _find_nearest_rows(rows: RowState, size: int, scratch: Array, order: Array, out: Array) -> int:
    """Write the basis and about ``size`` nearest rows with u > 0 to ``out``; return their count."""
    residuals, signs, u = rows
    m, width = len(u), np.inf
    if 2 * size < m:
        # The width is estimated from a sample that contains about 16 of the nearest rows.
        stride = size // 32 * 2 + 1
        count = as_index(0)
        for i in range(0, m, stride):
            scratch[0, count] = abs(residuals[i])
            scratch[1, count] = u[i] > 0
            order[count] = count
            count += 1
        stop = select_weighted_quantile(scratch[0], scratch[1], order, count, size / stride)
        width = scratch[0, order[stop]] if stop < count else np.inf
    count = as_index(0)
    for i in range(m):
        out[np.uint64(count)] = i
        count += ((abs(residuals[i]) <= width) & (u[i] > 0)) | (signs[i] == 0)
    return count


@compile_inline
def _certify_vertex(Zt: Array, r: Array, workspace: Workspace) -> bool:
    """Recompute the vertex and its basic dual values, and check every residual's sign."""
    fitted, signs, u = workspace.rows
    _, score, tie_break, _, edges = workspace.point
    basis, step, dual = workspace.basis, workspace.solution, workspace.dual
    p, squared_norm, infeasibility, basic_weight = len(step), 0.0, 0.0, 0.0
    for j in range(p):
        step[j] = dual[j] = 0.0
    # The second pass refines the first, since the edges accumulate rounding error in every pivot.
    for _ in range(2):
        for j in range(p):
            residual = r[basis[j]]
            for k in range(p):
                residual -= step[k] * Zt[k, basis[j]]
            for k in range(p):
                step[k] += residual * edges[j, k]
    for j in range(p):
        squared_norm += step[j] * step[j]
        for k in range(p):
            dual[j] -= edges[j, k] * (score[k] + tie_break[k])
    for k in range(p):
        total = score[k] + tie_break[k]
        for j in range(p):
            total += dual[j] * Zt[k, basis[j]]
        infeasibility += abs(total)
        basic_weight += u[basis[k]]
    multiply_vector(Zt, step, len(r), fitted)
    tolerance = 1e-12 * np.sqrt(squared_norm)
    violation_count = 0
    for i in range(len(r)):
        residual = r[i] - fitted[i]
        has_wrong_sign = (u[i] > 0) & (signs[i] * residual < -tolerance)
        violation_count += has_wrong_sign | (signs[i] == 0) & (abs(residual) > tolerance)
    return violation_count == 0 and infeasibility <= _DUAL_TOLERANCE * basic_weight


@compile_inline
def _reflect_tie_break(point: Point) -> None:
    """Reflect the tie-break along the last direction, in which the optimal set is unbounded."""
    _, score, tie_break, direction, _ = point
    projection = 0.0
    for j in range(len(tie_break)):
        projection += tie_break[j] * direction[j]
    for j in range(len(tie_break)):
        tie_break[j] -= 2 * projection * direction[j]
        score[j] += 2 * projection * direction[j]


@compile_inline
def _is_dual_feasible(workspace: Workspace, tau: float, weight_scale: float) -> bool:
    """Return whether each basic dual value lies in ``[(tau - 1) u, tau u]``."""
    dual = workspace.dual
    for j in range(len(dual)):
        u = workspace.rows.u[workspace.basis[j]]
        if abs(dual[j] - (tau - 0.5) * u) > u / 2 + _DUAL_TOLERANCE * max(u, weight_scale):
            return False
    return True


@compile_inline
def _update_signs(Zt: Array, jittered: Array, workspace: Workspace, tau: float) -> None:
    """Compute every row's residual at the current step, and update the signs that changed."""
    residuals, signs, u = workspace.rows
    order, score, m = workspace.order, workspace.point.score, len(jittered)
    multiply_vector(Zt, workspace.point.step, m, residuals)
    for i in range(m):
        residuals[i] = jittered[i] - residuals[i]
    count = as_index(0)
    for i in range(m):
        order[np.uint64(count)] = i
        count += signs[i] * residuals[i] < 0
    for index in range(count):
        i = as_index(order[index])
        _set_sign(Zt, signs, i, -signs[i], u[i], tau, score)


@compile_inline
def _gather_working_set(Zt: Array, workspace: Workspace, size: int) -> int:
    """Copy about ``size`` nearest rows into the working set, and return their count."""
    rows, working = workspace.rows, workspace.working
    working_rows, working_Zt = workspace.working_rows, workspace.working_Zt
    count = _find_nearest_rows(rows, size, workspace.scratch, workspace.order, working_rows)
    for j in range(len(Zt)):
        for index in range(count):
            working_Zt[j, index] = Zt[j, working_rows[index]]
    for index in range(count):
        row = working_rows[index]
        working.residuals[index] = rows.residuals[row]
        working.signs[index] = rows.signs[row]
        working.u[index] = rows.u[row]
        if rows.signs[row] == 0:
            for j in range(len(Zt)):
                if workspace.basis[j] == row:
                    workspace.working_basis[j] = index
    return count


@compile_inline
def allocate_workspace(p: int, m: int) -> Workspace:
    """Allocate the arrays of `run_simplex` for p columns and m rows."""
    by_row, by_column = np.empty((9, m)), np.empty((6, p))
    row_indices, bases = np.empty((2, m + 1), np.uint32), np.empty((2, p), np.int64)
    return Workspace(
        rows=RowState(by_row[0], by_row[1], by_row[2]),
        working=RowState(by_row[3], by_row[4], by_row[5]),
        working_rows=row_indices[0],
        working_Zt=np.empty((p, m)),
        point=Point(by_column[0], by_column[1], by_column[2], by_column[3], np.empty((p, p))),
        basis=bases[0],
        working_basis=bases[1],
        solution=by_column[4],
        dual=by_column[5],
        rates=by_row[6],
        scratch=by_row[7:],
        order=row_indices[1],
    )


@compile_inline
def initialize_gradient(
    Zt: Array, jittered: Array, u: Array, tau: float, direction: Array, scale: float, point: Point
) -> None:
    """Set the score at a zero step, and the tie-break with the fixed ``direction * scale``."""
    p, m = Zt.shape
    for j in range(p):
        score, column_sum = 0.0, 0.0
        for i in range(m):
            score += u[i] * Zt[j, i] * (tau - 1 if jittered[i] < 0 else tau)
            column_sum += u[i] * Zt[j, i]
        point.score[j] = score
        point.tie_break[j] = _compute_tie_break(column_sum, direction[j] * scale, m)


@compile_inline
def clear_basis(jittered: Array, workspace: Workspace) -> None:
    """Start a problem from an empty basis.

    The caller sets ``rows.u`` and, in ``point``, the initial step, the tie-break, and the score at
    a zero step from the signs of ``jittered``.
    """
    point, signs = workspace.point, workspace.rows.signs
    for j in range(len(point.step)):
        workspace.basis[j] = workspace.working_basis[j] = -1
        point.score[j] -= point.tie_break[j]
        for k in range(len(point.step)):
            point.edges[j, k] = j == k
    for i in range(len(jittered)):
        signs[i] = -1.0 if jittered[i] < 0 else 1.0


@compile_inline
def run_simplex(
    Zt: Array,
    r: Array,
    jittered: Array,
    tau: float,
    weight_scale: float,
    working_size: int,
    workspace: Workspace,
) -> int:
    """Pivot on from `clear_basis` or from a vertex, and return SOLVED only with a certificate.

    The pivots use ``jittered``, which is r with its ties broken, so they cannot cycle.
    ``weight_scale`` is a typical weight. The result is in ``solution``, ``basis`` and ``dual``.
    """
    point, basis, working_basis = workspace.point, workspace.basis, workspace.working_basis
    signs, working_signs = workspace.rows.signs, workspace.working.signs
    working_rows = workspace.working_rows
    (p, m), reflection_count = Zt.shape, 0
    while True:
        _update_signs(Zt, jittered, workspace, tau)
        count = _gather_working_set(Zt, workspace, working_size)
        status = _solve_working_set(workspace, count, tau, weight_scale)
        for index in range(count):
            signs[working_rows[index]] = working_signs[index]
        for j in range(p):
            basis[j] = as_index(working_rows[working_basis[j]]) if working_basis[j] >= 0 else -1

        if status == SOLVED and _certify_vertex(Zt, r, workspace):
            return SOLVED if _is_dual_feasible(workspace, tau, weight_scale) else FAILED
        if 2 * working_size < m:
            working_size *= 2
        elif status == _FLAT_RAY and reflection_count < 2 * p:
            _reflect_tie_break(point)
            reflection_count += 1
        else:
            return UNBOUNDED if status == UNBOUNDED else FAILED


@compile_kernel
def refit_block(
    Zt: Array,
    r: Array,
    jittered: Array,
    norms: Array,
    counts: Array,
    initial_steps: Array,
    scores: Array,
    tie_break: Array,
    tau: float,
    weight_scale: float,
    working_size: int,
) -> tuple[Array, Array, Array, Array]:
    """Solve from each of ``initial_steps``, with weights ``norms`` times a row of ``counts``.

    Returns each refit's step, basic dual values, basis and status code.
    """
    p, m = Zt.shape
    B = len(initial_steps)
    steps, duals = np.zeros((B, p)), np.zeros((B, p))
    bases, statuses = np.zeros((B, p), np.int64), np.zeros(B, np.int64)
    workspace = allocate_workspace(p, m)
    point, u = workspace.point, workspace.rows.u
    for b in range(B):
        refit_counts = counts[b % len(counts)]
        for i in range(m):
            u[i] = norms[i] * refit_counts[i]
        for j in range(p):
            point.step[j] = initial_steps[b, j]
            point.score[j] = scores[b, j]
            point.tie_break[j] = tie_break[j]
        clear_basis(jittered, workspace)
        statuses[b] = run_simplex(Zt, r, jittered, tau, weight_scale, working_size, workspace)
        if statuses[b] == SOLVED:
            for j in range(p):
                steps[b, j] = workspace.solution[j]
                duals[b, j] = workspace.dual[j]
                bases[b, j] = workspace.basis[j]
    return steps, duals, bases, statuses
