"""Peng and Huang's process: one linear program on the events for each tau, in increasing order.

The censored rows enter each program as a linear term. With C(s) the weighted sum of those that are
on or above the fit at s, their score at tau is ``(1 - tau) * integral of C(s) d(1 / (1 - s))``.
"""

from typing import NamedTuple

import numpy as np

from qrci._solver.kernels.jit import compile_inline, compile_kernel
from qrci._solver.kernels.simplex import (
    Workspace,
    allocate_workspace,
    clear_basis,
    multiply_vector,
    run_simplex,
)
from qrci._solver.status import SOLVED
from qrci._typing import Array


class Rows(NamedTuple):
    """Rows as unit columns of ``Zt``, with their residuals r and their weights u in B problems."""

    Zt: Array
    r: Array
    u: Array


class Settings(NamedTuple):
    """The arguments of `run_simplex` that every program shares, and the tie-break.

    With ``keeps_basis``, a program starts from the last vertex, and not from an extrapolation.
    """

    jittered: Array
    tie_break: Array
    weight_scale: float
    working_size: int
    keeps_basis: bool


@compile_inline
def _sum_rows_at_risk(censored: Rows, b: int, step: Array, scratch: Array, out: Array) -> None:
    """Set ``out`` to the weighted sum of the censored rows that are on or above the fit."""
    Zt, r, u = censored.Zt, censored.r, censored.u[b]
    multiply_vector(Zt, step, len(r), scratch)
    for i in range(len(r)):
        scratch[i] = u[i] if r[i] >= scratch[i] else 0.0
    for j in range(len(out)):
        total = 0.0
        for i in range(len(r)):
            total += scratch[i] * Zt[j, i]
        out[j] = total


@compile_inline
def _trace_process(
    events: Rows,
    censored: Rows,
    b: int,
    taus: Array,
    is_grid: Array,
    settings: Settings,
    workspace: Workspace,
    steps: Array,
    censored_score: Array,
) -> tuple[int, int]:
    """Fill the NaN rows of ``steps`` for the b-th weights; return the count done, and a status."""
    jittered, tie_break, weight_scale, working_size, keeps_basis = settings
    point, u, p = workspace.point, workspace.rows.u, len(tie_break)
    scratch, state = np.empty(len(censored.r)), np.zeros((7, p))
    at_risk, previous_at_risk, integral = state[0], state[1], state[2]
    event_sum, below_sum, last_step, slope = state[3], state[4], state[5], state[6]
    for i in range(len(u)):
        u[i] = events.u[b, i]
    # The events' score at a zero step is tau * event_sum - below_sum.
    for j in range(p):
        for i in range(len(u)):
            event_sum[j] += u[i] * events.Zt[j, i]
            below_sum[j] += u[i] * events.Zt[j, i] * (jittered[i] < 0)
        for i in range(len(censored.r)):
            at_risk[j] += censored.u[b, i] * censored.Zt[j, i]
    last_tau = vertex_tau = 0.0
    for k in range(len(taus)):
        tau = taus[k]
        measure = 1 / (1 - tau) - 1 / (1 - last_tau)
        if np.isnan(steps[k, 0]):
            is_warm = keeps_basis and vertex_tau > 0
            for j in range(p):
                previous_score = censored_score[j]
                censored_score[j] = (1 - tau) * (integral[j] + measure * at_risk[j])
                if is_warm:
                    nonbasic_sum = event_sum[j]
                    for row in workspace.basis:
                        nonbasic_sum -= u[row] * events.Zt[j, row]
                    point.score[j] += (tau - vertex_tau) * nonbasic_sum
                    point.score[j] += censored_score[j] - previous_score
                else:
                    point.score[j] = tau * event_sum[j] - below_sum[j] + censored_score[j]
                    point.step[j] = last_step[j] + slope[j] * (tau - last_tau)
                    point.tie_break[j] = tie_break[j]
            if not is_warm:
                clear_basis(jittered, workspace)
            vertex_tau = tau
            status = run_simplex(
                events.Zt, events.r, jittered, tau, weight_scale, working_size, workspace
            )
            if status != SOLVED:
                return k, status
            for j in range(p):
                steps[k, j] = workspace.solution[j]
        if is_grid[k]:
            for j in range(p):
                previous_at_risk[j] = at_risk[j]
            _sum_rows_at_risk(censored, b, steps[k], scratch, at_risk)
            # The next start extrapolates this step, unless it is one of the first, which are steep.
            is_steady = last_tau > tau / 2
            for j in range(p):
                integral[j] += measure * (previous_at_risk[j] + at_risk[j]) / 2
                slope[j] = is_steady * (steps[k, j] - last_step[j]) / (tau - last_tau)
                last_step[j] = steps[k, j]
            last_tau = tau
    return len(taus), SOLVED


@compile_kernel
def trace_processes(
    events: Rows, censored: Rows, taus: Array, is_grid: Array, settings: Settings, steps: Array
) -> tuple[Array, Array, Array]:
    """Fill the NaN entries of ``steps``, of shape (B, M, p), until a program has no solution.

    Only the ``taus`` that are in ``is_grid`` add to the integral, by the trapezoid rule. Returns,
    for each of the B problems, the index of the first unsolved tau, its status code, and the
    censored rows' score there.
    """
    B, _, p = steps.shape
    stops, statuses, scores = np.zeros(B, np.int64), np.zeros(B, np.int64), np.zeros((B, p))
    workspace = allocate_workspace(p, len(events.r))
    for b in range(B):
        stops[b], statuses[b] = _trace_process(
            events, censored, b, taus, is_grid, settings, workspace, steps[b], scores[b]
        )
    return stops, statuses, scores
