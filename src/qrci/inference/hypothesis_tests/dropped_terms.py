"""Selecting and running the rank score or likelihood ratio test of a smaller model."""

import numpy as np

from qrci._estimators.fit import Fit
from qrci._solver import Problem
from qrci._typing import Array
from qrci.errors import InferenceError, InputError
from qrci.inference.base import Method
from qrci.inference.bootstrap import Boot
from qrci.inference.hypothesis_tests import nested
from qrci.inference.rank import RIID, RNID
from qrci.inference.registry import resolve_method
from qrci.inference.runner import get_incompatibility_reason, get_method_name, run_inference
from qrci.inference.sandwich import Sandwich

_LOSS_INCREASE = "twice the rise in the loss"
# A column is in the span of a design if its residual is below this share of its largest entry.
_SPAN_TOLERANCE = 1e-6

# The test's name, its statistic, p-value and degrees of freedom, and the statistic's description.
type TestOutcome = tuple[str, float, float, tuple[float, float] | float, str]


def compare_rank_scores(
    fit: Fit, X: Array, L: Array, se: str | Method | None, densities: str
) -> TestOutcome:
    """Test ``L @ coef = 0``, which reduces the design to X, by the rank scores."""
    solution = fit.solutions[0]
    restricted = nested.fit_restricted_model(solution, X)
    if se is None and densities == "full":
        se = "boot" if fit.problem.levels or nested.has_excess_score_variance(fit, L) else None
    method = resolve_method("rnid" if se is None else se)
    name = f"Rank score test ({get_method_name(method)})"
    score = nested.compute_restricted_score(solution, restricted)
    if densities != "full" and not isinstance(method, RNID):
        raise TypeError("densities is an option of se='rnid' alone.")
    if isinstance(method, Boot):
        outcome = nested.run_bootstrap_rank_test(run_inference(method, fit), score, L)
        return name, *outcome, "squared rank score, with Rao and Scott's correction"
    if not isinstance(method, RIID):
        raise InferenceError(
            "rank_test takes se='rnid', 'riid' or 'boot'. For others, use wald_test."
        )
    if reason := get_incompatibility_reason(method, fit):
        raise InferenceError(reason)
    density_fit = solution if densities == "full" else restricted
    inverse_hessian = method.inverse_hessian(fit, density_fit) if len(restricted.coef) else None
    directions = nested.compute_score_directions(fit, L, inverse_hessian)
    outcome = nested.run_rank_test(fit, solution.tau, score, directions)
    return name, *outcome, "rank score chi-square over the number of restrictions"


def compare_losses(fit: Fit, X: Array, L: Array, se: str | Method) -> TestOutcome:
    """Test ``L @ coef = 0``, which reduces the design to X, by the increase in the loss."""
    restricted = nested.fit_restricted_model(fit.solutions[0], X)
    name = f"Likelihood ratio test ({get_method_name(method := resolve_method(se))})"
    if isinstance(method, Boot):
        outcome = nested.run_bootstrap_lr_test(run_inference(method, fit), restricted, L)
        return name, *outcome, f"{_LOSS_INCREASE}, with Rao and Scott's correction"
    if isinstance(method, Sandwich):
        chi_square = nested.run_lr_test(fit, restricted, L, method)
        return name, *chi_square, f"{_LOSS_INCREASE}, scaled to a chi-square"
    raise InferenceError(
        "lr_test takes se='nid', 'ker', 'iid' or 'boot'. For others, use wald_test."
    )


def find_restrictions(full: Problem, smaller: Problem) -> Array:
    """Return the matrix L for which ``L @ coef = 0`` reduces one problem to a nested one."""
    design = full.design
    has_same_weights = np.array_equal(design.loss_weights, smaller.design.loss_weights)
    if not (np.array_equal(full.y, smaller.y) and has_same_weights):
        raise InputError(
            "The models are not nested: their responses, rows or weights differ (are values "
            "missing from one?). Name the terms to drop instead."
        )
    if {codes.tobytes() for codes in full.levels} != {codes.tobytes() for codes in smaller.levels}:
        raise InputError(
            "The models must absorb the same factors, since absorbed effects cannot be tested. To "
            "test a factor with few levels, write it as C(g, Treatment)."
        )
    weights = 1 if full.weights is None else full.weights
    p = design.shape[1]
    basis = smaller.design.whiten(smaller.design.X)
    projections = np.array([design.compute_score(column * weights) for column in basis.T]).reshape(
        -1, p
    )
    residuals = np.abs(basis - design.X @ design.to_coefficients(projections).T).max(axis=0)
    if (residuals > _SPAN_TOLERANCE * np.abs(basis).max(axis=0)).any() or len(projections) >= p:
        raise InputError(
            "The models are not nested: the one given must be a special case of this one, with "
            "fewer columns. Compare other models by their aic."
        )
    complement = np.linalg.qr(projections.T, mode="complete")[0].T[len(projections) :]
    return design.unwhiten(complement)
