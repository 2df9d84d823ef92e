"""The slopes and confidence intervals of a screen's hits, each from its marginal regression."""

from dataclasses import dataclass

import numpy as np

from qrci import _parallel
from qrci._dependence.base import build_cluster_dependence
from qrci._solver import Problem, solve_problem
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import NothingEstimableError, emit_warning
from qrci.inference import Fit, Method
from qrci.inference.runner import run_inference
from qrci.qmet._inputs import Candidates


@dataclass(frozen=True, eq=False)
class ScreenState:
    """The data that a screen at the level ``alpha`` retains for its hits and plots.

    For each row of the table, ``column_indices`` has its column of X and ``taus`` the tau of its
    largest statistic. ``max_width`` is the largest number of basis columns of any predictor, and
    ``null_maxima`` has the largest statistic in each permutation.
    """

    y: Array
    candidates: Candidates
    column_indices: Array
    taus: Array
    has_basis: bool
    max_width: int
    null_maxima: Array | None
    alpha: float


def estimate_slopes(state: ScreenState, table_rows: Array, method: Method, alpha: float) -> Array:
    """Return the slope and its lower and upper confidence limits for each of ``table_rows``."""
    estimates = np.full((len(table_rows), 3), np.nan)
    if state.has_basis:
        return estimates
    reader, names = state.candidates.reader, state.candidates.names
    names_by_reason: dict[str, list[object]] = {}
    progress = _parallel.ProgressLogger("hits")
    column_indices, taus = state.column_indices[table_rows], state.taus[table_rows]
    order = np.argsort(column_indices)
    for span in reader.split_into_reads(column_indices[order]):
        for k, x in zip(order[span], reader.read_floats(column_indices[order[span]]), strict=True):
            progress.log_progress(f"{np.isfinite(estimates[:, 0]).sum():,} of {len(table_rows):,}")
            estimates[k], reason = _estimate_slope(state, x, float(taus[k]), method, alpha)
            if reason is not None:
                names_by_reason.setdefault(reason, []).append(names[column_indices[k]])
    for reason, affected_names in names_by_reason.items():
        emit_warning(f"For {format_items(affected_names)}, {reason}.")
    return estimates


def _estimate_slope(
    state: ScreenState, x: Array, tau: float, method: Method, alpha: float
) -> tuple[list[float], str | None]:
    """Return one predictor's slope and interval on its complete rows, and any reason to warn."""
    candidates = state.candidates
    is_complete = ~np.isnan(x)
    weights = None if candidates.weights is None else candidates.weights[is_complete]
    X = np.column_stack([candidates.covariates, x])[is_complete]
    # The predictor may be missing in every row of some level of a covariate.
    problem, column_indices = Problem(X, state.y[is_complete], weights).drop_redundant_columns()
    if column_indices[-1] != X.shape[1] - 1:
        return [np.nan] * 3, "the predictor is collinear with given on its complete rows"
    groups = candidates.dependence.groups
    clusters = () if groups is None else (np.unique(groups[is_complete], return_inverse=True)[1],)
    fit = Fit(problem, (solve_problem(problem, tau),), build_cluster_dependence(problem, clusters))
    slope = fit.coef[0, -1]
    try:
        inference = run_inference(method, fit)
    except NothingEstimableError as error:
        return [slope, np.nan, np.nan], f"there is no interval. {str(error).rstrip('.')}"
    contrast = problem.design.whiten(np.eye(len(column_indices))[-1:])
    reasons = (gap.reason for gap in inference.gaps + inference.doubts if gap.hits(contrast)[0])
    return [slope, *inference.conf_int(alpha)[0, -1]], next(reasons, None)
