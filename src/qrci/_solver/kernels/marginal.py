"""Many small fits that share a response and some columns, and differ in one predictor.

``shared`` (g by n) holds the shared columns, and ``predictors[k]`` (q by n) those of predictor k,
of which the first ``widths[k]`` are used. Each row of ``pairs`` indexes a row of ``counts`` and a
predictor. Every column has mean square 1.
"""

import numpy as np

from qrci._solver.kernels.jit import as_index, compile_inline, compile_kernel
from qrci._solver.kernels.simplex import (
    allocate_workspace,
    clear_basis,
    initialize_gradient,
    run_simplex,
)
from qrci._solver.status import SOLVED
from qrci._typing import Array


@compile_inline
def _copy_columns(columns: Array, Zt: Array, start: int, stop: int) -> None:
    """Copy the first rows of ``columns`` to ``Zt[start:stop]``."""
    for j in range(start, stop):
        for i in range(Zt.shape[1]):
            Zt[j, i] = columns[j - start, i]


@compile_inline
def _compute_gain(r: Array, fitted: Array, u: Array, tau: float) -> float:
    """Return the reduction in loss from subtracting ``fitted`` from r.

    A residual enters only if it changes sign, so an outlier cannot dominate the rounding error.
    """
    gain = 0.0
    for i in range(len(r)):
        residual = r[i] - fitted[i]
        overshoot = abs(residual) if (residual < 0) != (r[i] < 0) else 0.0
        gain += u[i] * (fitted[i] * (tau - 1 if r[i] < 0 else tau) - overshoot)
    return gain


@compile_kernel
def fit_pairs(
    shared: Array,
    predictors: Array,
    widths: Array,
    counts: Array,
    pairs: Array,
    r: Array,
    jittered: Array,
    tau: float,
    sparsity: float,
    working_size: int,
    coefs: Array,
    gains: Array,
) -> None:
    """Fit r for each pair. ``gains`` receives the reduction in loss, or NaN if not certified."""
    g, n = shared.shape
    max_columns = g + predictors.shape[1]
    columns, fixed_direction = np.empty((max_columns, n)), np.empty(max_columns)
    _copy_columns(shared, columns, as_index(0), g)
    for j in range(max_columns):
        fixed_direction[j] = 0.003 / (j + 0.7)
    for p in range(g + 1, max_columns + 1):
        Zt = columns[:p]
        workspace = allocate_workspace(p, n)
        # Certification overwrites the residuals with the fitted values.
        point, fitted, u = workspace.point, workspace.rows.residuals, workspace.rows.u
        for t in range(len(pairs)):
            b, k = pairs[t, 0], pairs[t, 1]
            if g + widths[k] != p:
                continue
            _copy_columns(predictors[k], Zt, g, p)
            for i in range(n):
                u[i] = counts[b, i]
            initialize_gradient(Zt, jittered, u, tau, fixed_direction, float(n), point)
            for j in range(p):
                point.step[j] = point.score[j] * sparsity / n
            gains[t] = np.nan
            clear_basis(jittered, workspace)
            if run_simplex(Zt, r, jittered, tau, 1.0, working_size, workspace) == SOLVED:
                gains[t] = _compute_gain(r, fitted, u, tau)
                for j in range(p):
                    coefs[t, j] = workspace.solution[j]


@compile_kernel
def compute_moments(
    shared: Array,
    predictors: Array,
    counts: Array,
    pairs: Array,
    spacing_coefs: Array,
    min_spacing: float,
    out: Array,
) -> None:
    """For each pair, sum ``counts * z z'`` into ``out[0]``, and that over the spacing into 1.

    A row's spacing is ``z @ spacing_coefs[t]``. The second sum excludes rows whose spacing is at
    most ``min_spacing``.
    """
    g, n = shared.shape
    Zt, inverse_spacings = np.empty((g + predictors.shape[1], n)), np.empty(n)
    _copy_columns(shared, Zt, as_index(0), g)
    for t in range(len(pairs)):
        u = counts[pairs[t, 0]]
        _copy_columns(predictors[pairs[t, 1]], Zt, g, len(Zt))
        for i in range(n):
            inverse_spacings[i] = 0.0
        for j in range(len(Zt)):
            coef = spacing_coefs[t, j]
            for i in range(n):
                inverse_spacings[i] += coef * Zt[j, i]
        for i in range(n):
            spacing = inverse_spacings[i]
            inverse_spacings[i] = 1 / spacing if spacing > min_spacing else 0.0
        for j in range(len(Zt)):
            for k in range(j + 1):
                total, weighted_total = 0.0, 0.0
                for i in range(n):
                    product = u[i] * Zt[j, i] * Zt[k, i]
                    total += product
                    weighted_total += product * inverse_spacings[i]
                out[0, t, j, k] = out[0, t, k, j] = total
                out[1, t, j, k] = out[1, t, k, j] = weighted_total


@compile_inline
def _compute_transfer_cost(
    x: Array,
    r: Array,
    u: Array,
    middle: int,
    score: float,
    upper_cutoff: float,
    lower_cutoff: float,
) -> float:
    """Return the decrease in the dual objective from making the slope's ``score`` zero.

    Dual value is transferred from *source* rows, after ``middle``, to *sink* rows, before it. The
    nearest rows are used first, and only those whose x is beyond the cutoff that reduces the score.
    """
    sign = 1.0 if score > 0 else -1.0
    source_cutoff = upper_cutoff if score > 0 else -lower_cutoff
    sink_cutoff = lower_cutoff if score > 0 else -upper_cutoff
    remaining = abs(score)
    cost, supply, capacity = 0.0, 0.0, 0.0
    source = sink = middle
    while remaining > 1e-9:
        while supply == 0:
            source += 1
            if source >= len(x):
                return np.inf
            supply = u[np.uint64(source)] * (sign * x[np.uint64(source)] > source_cutoff)
        while capacity == 0:
            sink -= 1
            if sink < 0:
                return np.inf
            capacity = u[np.uint64(sink)] * (sign * x[np.uint64(sink)] < sink_cutoff)
        rate = sign * (x[source] - x[sink])
        amount = min(supply, capacity, remaining / rate)
        remaining -= amount * rate
        cost += amount * (r[source] - r[sink])
        supply, capacity = supply - amount, capacity - amount
    return cost


@compile_kernel
def compute_gain_bounds(
    Xt: Array, cutoffs: Array, counts: Array, r: Array, tau: float, out: Array
) -> None:
    """Compute an upper bound on the gain of each fit ``r ~ 1 + Xt[k]``, for each row of ``counts``.

    Any feasible dual solution bounds the loss from below. This one starts from that of the
    intercept-only fit. r must be sorted, and ``cutoffs[k]`` hold a positive and a negative value.
    """
    p, n = Xt.shape
    dual = np.empty(n)
    for b in range(len(counts)):
        u, total = counts[b], 0.0
        for i in range(n):
            total += u[i]
        remaining = tau * total
        middle, intercept_gain = as_index(0), 0.0
        for i in range(n):
            weight_below = min(u[i], remaining)
            remaining -= weight_below
            middle = i if weight_below > 0 else middle
            dual[i] = tau * u[i] - weight_below
            intercept_gain += r[i] * (weight_below - u[i] if r[i] < 0 else weight_below)
        for k in range(p):
            x, score = Xt[k], 0.0
            for i in range(n):
                score += dual[i] * x[i]
            cost = _compute_transfer_cost(x, r, u, middle, score, cutoffs[k, 0], cutoffs[k, 1])
            out[b, k] = intercept_gain + cost
