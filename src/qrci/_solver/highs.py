"""The interface to HiGHS. No other module calls it."""

import threading

import highspy
import numpy as np
from highspy import HighsModelStatus

from qrci._typing import Array

_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "solver": "simplex",
    "presolve": "off",
    "simplex_scale_strategy": 0,
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "small_matrix_value": 1e-12,
}
# The maximum rounding error by which a basic row's dual value may lie outside [tau - 1, tau].
DUAL_TOLERANCE = 1e-9
# In typical residuals. HiGHS fails on costs from 1e8, and only the sign of a large cost matters.
_MAX_COST = 1e6
_COLUMNWISE, _MAXIMIZE = int(highspy.MatrixFormat.kColwise), int(highspy.ObjSense.kMaximize)
# kUnknown is an optimum that fails HiGHS's final check. The certificate verifies both statuses.
_ACCEPTED_STATUSES = (HighsModelStatus.kOptimal, HighsModelStatus.kUnknown)
_FAILURE_MESSAGES = {
    HighsModelStatus.kModelError: "HiGHS rejected a coefficient that is too large or not finite",
    HighsModelStatus.kInfeasible: "no feasible dual solution was found",
    HighsModelStatus.kUnbounded: "HiGHS reported an unbounded dual problem",
    HighsModelStatus.kUnboundedOrInfeasible: "HiGHS reported an unbounded or infeasible problem",
    HighsModelStatus.kIterationLimit: "HiGHS reached its simplex iteration limit",
    HighsModelStatus.kMemoryLimit: "HiGHS ran out of memory",
    HighsModelStatus.kSolveError: "HiGHS stopped on a numerical error",
}


class _ThreadState(threading.local):
    """One solver per thread, since constructing one costs as much as a small fit."""

    def __init__(self) -> None:
        self.highs = highspy.Highs()
        for name, value in _OPTIONS.items():
            self.highs.setOptionValue(name, value)
        self.failure_status = HighsModelStatus.kNotset


_thread_state = _ThreadState()


def describe_failure() -> str:
    """Return why `pivot_from_basis` or `maximize_objective` last returned None in this thread."""
    status = _thread_state.failure_status
    return _FAILURE_MESSAGES.get(status, f"HiGHS returned no basis (model status {status.name})")


def scale_costs(cost: Array, scale: float) -> Array:
    """Divide ``cost`` by ``scale`` and clip it, since HiGHS's tolerances are absolute."""
    return np.asarray(np.clip(cost / scale, -_MAX_COST, _MAX_COST))


def pivot_from_basis(
    A: Array, cost: Array, offset: Array, tau: float
) -> tuple[Array, Array] | None:
    """Maximise ``cost @ d``, with d and ``offset - d @ A`` in ``[tau - 1, tau]``.

    This is the dual problem relative to a basis: A expresses m nonbasic rows as combinations of the
    p basic rows, whose dual values are ``offset - d @ A``. The basic rows are thus HiGHS's slack
    variables. It starts from them, and any final basis consists of p observations.

    Returns the new basis and all dual values, indexed with the old basis first, or None if HiGHS
    finds no optimum.
    """
    m, p = A.shape
    is_nonzero = np.abs(A) > 1e-12
    if not is_nonzero.any():
        # There is no pivot element, and HiGHS would report no basis.
        if np.abs(offset - tau + 0.5).max() <= 0.5 + 1e-9:
            return np.arange(p), np.append(offset, tau - (cost < 0))
        _thread_state.failure_status = HighsModelStatus.kInfeasible
        return None
    indptr = np.zeros(m + 1, dtype=np.int32)
    np.cumsum(is_nonzero.sum(axis=1), out=indptr[1:])
    csr = (indptr, is_nonzero.nonzero()[1], A[is_nonzero])
    bounds = (np.full(m, tau - 1), np.full(m, tau))
    optimum = maximize_objective(cost, bounds, csr, offset - tau, offset - (tau - 1))
    if optimum is None:
        return None
    basic, d, activities = optimum
    return np.where(basic < 0, -1 - basic, p + basic), np.concatenate([offset - activities, d])


def maximize_objective(
    cost: Array, bounds: tuple[Array, Array], A: tuple[Array, ...], lower: Array, upper: Array
) -> tuple[Array, Array, Array] | None:
    """Maximise ``cost @ d``, with d within ``bounds`` and ``lower <= d @ A <= upper``.

    A is in CSR format. Returns the basis, in which constraint j is ``-1 - j``, then d and
    ``d @ A``; or None if HiGHS finds no optimum.
    """
    indptr, indices, values = A
    m, p, highs = len(cost), len(lower), _thread_state.highs
    highs.setOptionValue("simplex_iteration_limit", 1000 + 20 * (m + p))
    load_status = highs.passModel(
        *(m, p, len(values), _COLUMNWISE, _MAXIMIZE, 0.0, cost, *bounds, lower, upper),
        *(np.asarray(indptr, np.int32), indices.astype(np.int32), values, np.zeros(m, np.int32)),
    )
    if load_status == highspy.HighsStatus.kError:
        _thread_state.failure_status = HighsModelStatus.kModelError
        return None
    # A thread's first run fixes its scheduler, and a later run with a different thread count fails.
    # So the caller's scheduler is reset before this run, and this run's scheduler after it.
    highspy.Highs.resetGlobalScheduler(False)
    highs.run()
    highspy.Highs.resetGlobalScheduler(False)
    status = highs.getModelStatus()
    if status not in _ACCEPTED_STATUSES or not highs.getBasis().valid:
        _thread_state.failure_status = status
        return None
    solution = highs.getSolution()
    basic = highs.getBasicVariables()[1]
    return basic, np.array(solution.col_value), np.array(solution.row_value)
