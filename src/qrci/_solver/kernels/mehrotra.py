"""The elementwise steps of one iteration of `qrci._solver.sparse.interior_point`, in its symbols.

``point`` holds x, s, z and w by row, and ``direction`` the changes dx, dz and dw, in single
precision. Row i has the weight u, so its barrier has that weight too.
"""

import numpy as np

from qrci._solver.kernels.jit import compile_inline, compile_kernel
from qrci._typing import Array


@compile_inline
def _to_bits(value: float) -> int:
    """Positive floats are ordered as their bits, and only a maximum of integers is vectorised."""
    return np.float64(value).view(np.int64)  # type: ignore[return-value]


@compile_inline
def _from_bits(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@compile_kernel
def compute_weights(point: Array, r: Array, u: Array, tau: float, q: Array, rhs: Array) -> float:
    """Fill in the weights q and the predictor's right-hand side, and return the duality gap."""
    x, s, z, w = point[0], point[1], point[2], point[3]
    gap = 0.0
    for i in range(len(u)):
        q[i] = u[i] * x[i] * s[i] / (z[i] * s[i] + w[i] * x[i])
    for i in range(len(u)):
        rhs[i] = q[i] * r[i] + u[i] * (x[i] - (1 - tau))
        gap += u[i] * (x[i] * z[i] + s[i] * w[i])
    return gap


@compile_kernel
def compute_predictor(
    point: Array, r: Array, u: Array, q: Array, fitted: Array, gap: float, dxs: Array
) -> float:
    """Compute the predictor's dx from its fitted values, and return the gap after its step."""
    x, s, z, w = point[0], point[1], point[2], point[3]
    primal = _to_bits(1.0)
    dual = _to_bits(1.0)
    linear, quadratic = 0.0, 0.0
    for i in range(len(u)):
        dx = q[i] / u[i] * (r[i] - fitted[i])
        dxs[i] = dx
        # dz / z = -(1 + dx / x), and dw / w = -(1 + ds / s), with ds = -dx.
        x_ratio = dx / x[i]
        s_ratio = -dx / s[i]
        primal = max(primal, max(_to_bits(-x_ratio), _to_bits(-s_ratio)))
        dual = max(dual, max(_to_bits(1 + x_ratio), _to_bits(1 + s_ratio)))
        linear += u[i] * dx * (z[i] - w[i])
        quadratic += u[i] * dx * (z[i] * x_ratio - w[i] * s_ratio)
    alpha_primal, alpha_dual = 1 / _from_bits(primal), 1 / _from_bits(dual)
    alpha_product = alpha_primal * alpha_dual
    return (
        gap * (1 - alpha_dual)
        + linear * (alpha_primal - alpha_dual - alpha_product)
        - alpha_product * quadratic
    )


@compile_inline
def _compute_targets(point: Array, i: int, dx: float, tau: float, mu: float) -> tuple[float, float]:
    """Return the central path's z and w at this mu, minus the predictor's second-order terms."""
    x_inverse, s_inverse = 1 / point[0, i], 1 / point[1, i]
    z_target = (mu * (1 - tau) + point[2, i] * dx * (1 + dx * x_inverse)) * x_inverse
    w_target = (mu * tau - point[3, i] * dx * (1 - dx * s_inverse)) * s_inverse
    return z_target, w_target


@compile_kernel
def compute_corrector_rhs(
    point: Array, r: Array, u: Array, q: Array, dxs: Array, tau: float, mu: float, rhs: Array
) -> None:
    """Fill in the corrector's right-hand side, given the predictor's dx."""
    for i in range(len(q)):
        z_target, w_target = _compute_targets(point, i, dxs[i], tau, mu)
        rhs[i] = q[i] * (r[i] + z_target - w_target) + u[i] * (point[0, i] - (1 - tau))


@compile_kernel
def compute_corrector(
    point: Array,
    r: Array,
    u: Array,
    q: Array,
    fitted: Array,
    tau: float,
    mu: float,
    direction: Array,
) -> tuple[float, float]:
    """Replace the predictor's dx, in ``direction[0]``, by the corrector's dx, dz and dw.

    Return the largest relative decrease of x or s, and of z or w, in a full step.
    """
    x, s, z, w = point[0], point[1], point[2], point[3]
    dxs, dzs, dws = direction[0], direction[1], direction[2]
    primal, dual = _to_bits(0.0), _to_bits(0.0)
    for i in range(len(u)):
        dzs[i], dws[i] = _compute_targets(point, i, dxs[i], tau, mu)
    for i in range(len(u)):
        dxs[i] = q[i] / u[i] * (r[i] + dzs[i] - dws[i] - fitted[i])
    for i in range(len(u)):
        x_ratio = dxs[i] / x[i]
        s_ratio = -dxs[i] / s[i]
        dzs[i] -= z[i] * (1 + x_ratio)
        dws[i] -= w[i] * (1 + s_ratio)
        primal = max(primal, max(_to_bits(-x_ratio), _to_bits(-s_ratio)))
        dual = max(dual, max(_to_bits(-dzs[i] / z[i]), _to_bits(-dws[i] / w[i])))
    return _from_bits(primal), _from_bits(dual)


@compile_kernel
def take_step(
    point: Array, r: Array, direction: Array, fitted: Array, primal: float, dual: float
) -> None:
    """Take a step of length ``primal`` in x and s, and of length ``dual`` in z, w and r."""
    for i in range(len(fitted)):
        point[0, i] += primal * direction[0, i]
        point[1, i] -= primal * direction[0, i]
    for i in range(len(fitted)):
        point[2, i] += dual * direction[1, i]
        point[3, i] += dual * direction[2, i]
    for i in range(len(fitted)):
        r[i] -= dual * fitted[i]
