"""Descent on Powell's loss, by pivots with a global line search along each edge.

Each problem is to minimise ``sum(u * rho(y - clip(step @ Zt, lower, upper))) + linear @ step``. A
row's loss has a convex breakpoint where the fit meets y, and a concave one where it meets a limit
other than y. So some minimum is a vertex that interpolates p rows. The caller breaks ties in y.
"""

from typing import NamedTuple

import numpy as np

from qrci._solver.kernels.jit import as_index, compile_inline, compile_kernel
from qrci._solver.kernels.simplex import multiply_vector, update_inverse
from qrci._typing import Array

# A row of unit norm is orthogonal to a unit direction if their product is below this.
_MIN_RATE = 1e-11
# The rounding error of a slope, relative to the total weight of the rows.
_SLOPE_TOLERANCE = 1e-13


class ClippedRows(NamedTuple):
    """Rows of unit norm, one per column of Zt, with responses and limits on the same scale."""

    Zt: Array
    y: Array
    lower: Array
    upper: Array


class _Workspace(NamedTuple):
    """The arrays that a descent writes to.

    ``edges`` is the inverse of the ``basis``, in which -1 marks an empty slot. Ray 2 j follows edge
    j forward and ray 2 j + 1 backward, with the initial ``slopes``. Each breakpoint on a ray has
    one of the ``lengths``, ``slope_changes`` and ``row_indices``.
    """

    step: Array
    basis: Array
    edges: Array
    gradient: Array
    direction: Array
    slopes: Array
    fitted: Array
    rates: Array
    lengths: Array
    slope_changes: Array
    row_indices: Array
    stack: Array


@compile_inline
def _collect_breakpoints(
    rows: ClippedRows, u: Array, tau: float, leaving: int, max_length: float, work: _Workspace
) -> int:
    """List the breakpoints along ``direction`` within ``max_length``, and return their count.

    A fitted value that equals a breakpoint is below it, except in the basic row ``leaving``.
    """
    Zt, y, lower, upper = rows
    fitted, rates, lengths, changes = work.fitted, work.rates, work.lengths, work.slope_changes
    row_indices = work.row_indices
    multiply_vector(Zt, work.direction, len(y), rates)
    count = as_index(0)
    for i in range(len(y)):
        weight = u[i] * abs(rates[i])
        if abs(rates[i]) < _MIN_RATE or weight == 0:
            continue
        inverse_rate = 1 / rates[i]
        below, above = tau * (lower[i] < y[i]), (1 - tau) * (y[i] < upper[i])
        for value, change in ((y[i], below + above), (lower[i], -below), (upper[i], -above)):
            index, length = np.uint64(count), (value - fitted[i]) * inverse_rate
            lengths[index], changes[index], row_indices[index] = length, change * weight, i
            is_ahead = (length > 0) | ((length == 0) & (inverse_rate > 0) & (i != leaving))
            count += is_ahead & (length < max_length) & (change != 0)
    return count


@compile_inline
def _partition_breakpoints(work: _Workspace, low: int, high: int) -> int:
    """Partition the breakpoints from ``low`` to ``high`` about one, and return its new index."""
    lengths, changes, row_indices = work.lengths, work.slope_changes, work.row_indices
    middle, last = (low + high) // 2, high - 1
    lengths[middle], lengths[last] = lengths[last], lengths[middle]
    changes[middle], changes[last] = changes[last], changes[middle]
    row_indices[middle], row_indices[last] = row_indices[last], row_indices[middle]
    pivot, split = lengths[last], low
    for position in range(low, high):
        i, j = np.uint64(position), np.uint64(split)
        split += lengths[i] < pivot
        lengths[i], lengths[j] = lengths[j], lengths[i]
        changes[i], changes[j] = changes[j], changes[i]
        row_indices[i], row_indices[j] = row_indices[j], row_indices[i]
    return split


@compile_inline
def _find_least_breakpoint(work: _Workspace, count: int, slope: float, best_loss: float) -> int:
    """Return the convex breakpoint with the least change in loss below ``best_loss``, or -1.

    This is branch and bound on a quicksort. A stack entry has an index range, the lengths at both
    of its ends, and the loss and slope at the first. Omitting the convex breakpoints in a range
    gives a concave lower bound, which is least at an end.
    """
    lengths, changes, stack = work.lengths, work.slope_changes, work.stack
    best, depth, end = -1, 1, 0.0
    for index in range(count):
        end = max(end, lengths[np.uint64(index)])
    for field, value in enumerate((0.0, float(count), 0.0, end, 0.0, slope)):
        stack[0, field] = value
    while depth:
        depth -= 1
        low, high = int(stack[depth, 0]), int(stack[depth, 1])
        start, end, loss, slope = stack[depth, 2], stack[depth, 3], stack[depth, 4], stack[depth, 5]
        bound = slope * (end - start)
        for index in range(low, high):
            bound += min(changes[np.uint64(index)], 0.0) * (end - lengths[np.uint64(index)])
        if low == high or loss + min(bound, 0.0) >= best_loss:
            continue
        split = _partition_breakpoints(work, low, high)
        length = lengths[split]
        split_loss, split_slope = loss + slope * (length - start), slope
        for index in range(low, split + 1):
            split_loss += changes[np.uint64(index)] * (length - lengths[np.uint64(index)])
            split_slope += changes[np.uint64(index)]
        if changes[split] > 0 and split_loss < best_loss:
            best, best_loss = split, split_loss
        # The range in which the loss decreases is searched first, so that the other is pruned.
        left, right = (depth, depth + 1) if split_slope < 0 else (depth + 1, depth)
        for field, value in enumerate((float(low), float(split), start, length, loss, slope)):
            stack[left, field] = value
        entry = (split + 1.0, float(high), length, end, split_loss, split_slope)
        for field, value in enumerate(entry):
            stack[right, field] = value
        depth += 2
    return best


@compile_inline
def _compute_slopes(
    rows: ClippedRows, u: Array, linear: Array, tau: float, work: _Workspace
) -> None:
    """Compute the fitted values, and the slope of the loss at the start of each ray."""
    Zt, y, lower, upper = rows
    basis, edges, gradient = work.basis, work.edges, work.gradient
    fitted, derivatives, p = work.fitted, work.rates, len(basis)
    multiply_vector(Zt, work.step, len(y), fitted)
    for i in range(len(y)):
        is_inside = (lower[i] < fitted[i]) & (fitted[i] <= upper[i])
        derivatives[i] = u[i] * is_inside * ((fitted[i] > y[i]) - tau)
    for row in basis:
        if row >= 0:
            fitted[row], derivatives[row] = y[row], 0.0
    for j in range(p):
        total = linear[j]
        for i in range(len(y)):
            total += derivatives[i] * Zt[j, i]
        gradient[j] = total
    for j in range(p):
        forward = backward = squared_norm = 0.0
        for k in range(p):
            forward += edges[j, k] * gradient[k]
            backward -= edges[j, k] * gradient[k]
            squared_norm += edges[j, k] ** 2
        row = basis[j]
        if row >= 0:
            forward += u[row] * (1 - tau) * (y[row] < upper[row])
            backward += u[row] * tau * (lower[row] < y[row])
        work.slopes[2 * j] = forward / np.sqrt(squared_norm)
        work.slopes[2 * j + 1] = backward / np.sqrt(squared_norm)


@compile_inline
def _set_direction(work: _Workspace, ray: int, radius: float) -> float:
    """Set ``direction`` to a ray's unit vector, and return the distance along it to ``radius``."""
    step, direction, edges = work.step, work.direction, work.edges
    squared_norm = projection = squared_distance = 0.0
    for k in range(len(step)):
        squared_norm += edges[ray // 2, k] ** 2
    for k in range(len(step)):
        direction[k] = (1 - ray % 2 * 2) * edges[ray // 2, k] / np.sqrt(squared_norm)
        projection += step[k] * direction[k]
        squared_distance += step[k] ** 2
    return float(np.sqrt(max(radius**2 - squared_distance + projection**2, 0.0)) - projection)


@compile_inline
def _enter_basis(Zt: Array, row: int, slot: int, length: float, work: _Workspace) -> None:
    """Move by ``length`` along ``direction``, and put ``row`` in the basis at ``slot``."""
    for k in range(len(Zt)):
        work.step[k] += length * work.direction[k]
    update_inverse(work.edges, Zt, row, slot)
    work.basis[slot] = row


@compile_inline
def _interpolate_row(rows: ClippedRows, row: int, work: _Workspace) -> int:
    """Put ``row`` in the empty slot with the largest pivot; return it, or -1 if all are zero."""
    Zt, p = rows.Zt, len(work.basis)
    slot, pivot, residual = -1, _MIN_RATE, rows.y[row]
    for j in range(p):
        rate = 0.0
        for k in range(p):
            rate += work.edges[j, k] * Zt[k, row]
        if work.basis[j] < 0 and abs(rate) > abs(pivot):
            slot, pivot = j, rate
        residual -= work.step[j] * Zt[j, row]
    if slot >= 0:
        for k in range(p):
            work.direction[k] = work.edges[slot, k]
        _enter_basis(Zt, row, slot, residual / pivot, work)
    return slot


@compile_inline
def _descend_edges(
    rows: ClippedRows,
    u: Array,
    linear: Array,
    tau: float,
    radius: float,
    is_local: bool,
    is_free: Array,
    work: _Workspace,
) -> bool:
    """Pivot in the slots that ``is_free`` marks, until no edge leads to a lower vertex.

    Empty slots are filled first, and then the steepest ray is tried first. With ``is_local``, a ray
    on which the loss first increases is not searched. Returns whether the last point is a vertex
    and a local minimum, which ``radius`` or a singular design can prevent.
    """
    basis, slopes, p = work.basis, work.slopes, len(work.basis)
    tolerance, is_minimum = 0.0, False
    for weight in u:
        tolerance += _SLOPE_TOLERANCE * weight
    # Every pivot lowers the loss, so only rounding error could reach this limit.
    for _ in range(100 * p + len(u)):
        _compute_slopes(rows, u, linear, tau, work)
        is_minimum = True
        while True:
            ray, least_key = -1, (True, np.inf)
            for candidate in range(2 * p):
                key = (basis[candidate // 2] >= 0, slopes[candidate])
                max_slope = 0.0 if is_local and key[0] else np.inf
                if is_free[candidate // 2] and key[1] < max_slope and key < least_key:
                    ray, least_key = candidate, key
            if ray < 0:
                return is_minimum
            is_filled, slope = least_key[0], least_key[1] + tolerance
            max_length = _set_direction(work, ray, radius)
            count = _collect_breakpoints(rows, u, tau, basis[ray // 2], max_length, work)
            best = _find_least_breakpoint(work, count, slope, 0.0 if is_filled else np.inf)
            if best >= 0:
                _enter_basis(rows.Zt, work.row_indices[best], ray // 2, work.lengths[best], work)
                break
            is_minimum = is_minimum and is_filled and slope >= 0
            slopes[ray] = np.inf
    return False


@compile_inline
def _compute_loss(rows: ClippedRows, u: Array, tau: float, work: _Workspace) -> float:
    """Return the loss less a constant, in a form that an outlier in y does not round."""
    _, y, lower, upper = rows
    loss, fitted = 0.0, work.fitted
    for i in range(len(y)):
        clipped = min(max(fitted[i], lower[i]), upper[i])
        loss += u[i] * (max(clipped, y[i]) - max(y[i], 0.0) - tau * clipped)
    return loss


@compile_kernel
def descend_block(
    rows: ClippedRows,
    weights: Array,
    linear: Array,
    steps: Array,
    initial_rows: Array,
    tau: float,
    radius: float,
    is_local: bool,
) -> tuple[Array, Array, Array]:
    """Descend from each of ``steps``, in place, to a vertex within ``radius`` of the origin.

    ``weights``, ``linear`` and ``initial_rows`` have a row for each step, or one for all. The
    initial rows of positive weight enter the basis first, and stay unless ``is_local``. Returns
    each loss, each basis, and whether each is a local minimum.
    """
    (p, m), B = rows.Zt.shape, len(steps)
    losses, bases, is_minimum = np.empty(B), np.empty((B, p), np.int64), np.empty(B, np.bool_)
    is_free, size = np.empty(p, np.bool_), 3 * m + 2
    work = _Workspace(
        step=np.empty(p),
        basis=np.empty(p, np.int64),
        edges=np.empty((p, p)),
        gradient=np.empty(p),
        direction=np.empty(p),
        slopes=np.empty(2 * p),
        fitted=np.empty(m),
        rates=np.empty(m),
        lengths=np.empty(size),
        slope_changes=np.empty(size),
        row_indices=np.empty(size, np.int64),
        stack=np.empty((size, 6)),
    )
    for b in range(B):
        u, linear_term = weights[b % len(weights)], linear[b % len(linear)]
        for j in range(p):
            work.step[j], work.basis[j], is_free[j] = steps[b, j], -1, True
            for k in range(p):
                work.edges[j, k] = j == k
        empty_count = p
        for row in initial_rows[b % len(initial_rows)]:
            slot = _interpolate_row(rows, row, work) if empty_count > 0 and u[row] > 0 else -1
            if slot >= 0:
                is_free[slot] = is_local
                empty_count -= 1
        is_minimum[b] = _descend_edges(rows, u, linear_term, tau, radius, is_local, is_free, work)
        losses[b] = _compute_loss(rows, u, tau, work)
        for j in range(p):
            steps[b, j], bases[b, j] = work.step[j], work.basis[j]
            losses[b] += linear_term[j] * work.step[j]
    return losses, bases, is_minimum
