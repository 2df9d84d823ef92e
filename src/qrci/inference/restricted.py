"""Intervals for a fit under constraints, from the fit without its inequalities.

Near the boundary of an inequality the estimate is not normal, and its bootstrap is inconsistent
(Andrews, 2000). The *relaxed* fit, under the equalities alone, is regular. So the covariance is the
relaxed fit's plus ``s s'``, where s is the estimate minus the relaxed estimate. A contrast that
binding constraints fix gets no interval.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrci._estimators.fit import Fit
from qrci._solver import solve_path
from qrci._typing import Array
from qrci.errors import InferenceError, NothingEstimableError
from qrci.inference.base import Inference
from qrci.inference.contrasts import Gap
from qrci.inference.degrees_of_freedom import SatterthwaiteDegreesOfFreedom

_FIXED_REASON = (
    "the constraints that bind fix the estimate, so it has no standard error or interval"
)


def get_unconstrained_fit(fit: Fit) -> Fit:
    """Return the fit without any constraints, including those against crossing."""
    if fit.restrictions is None:
        return fit
    solutions = tuple(fit.restrictions.unconstrained[tau] for tau in fit.taus.tolist())
    return Fit(fit.problem, solutions, fit.dependence)


def relax_inequalities(fit: Fit) -> tuple[Fit, Array, Array]:
    """Return the fit under the equalities alone, N and b0. Its coefficients c map to b0 + N c."""
    problem, p = fit.problem, fit.coef.shape[1]
    if fit.restrictions is None or not len(rows := fit.restrictions.equalities):
        return get_unconstrained_fit(fit), np.eye(p), np.zeros(p)
    N = problem.design.to_coefficients(fit.split_by(rows)[1].T).T
    b0 = fit.coef[0]
    if not N.size:
        raise NothingEstimableError(
            f"The equality constraints fix all {p} coefficients, so none has a standard error."
        )
    reduced = problem.restrict_to_subspace(b0, N)
    return Fit(reduced, solve_path(reduced, fit.taus), fit.dependence), N, b0


class _ReducedDegreesOfFreedom(SatterthwaiteDegreesOfFreedom):
    """The relaxed fit's degrees of freedom, for contrasts of all the coefficients."""

    def __init__(self, fit: Fit, reduced: SatterthwaiteDegreesOfFreedom, N: Array) -> None:
        super().__init__(fit)
        self._reduced, self._N = reduced, N

    def compute_df(self, contrasts: Array, tau_weights: Array) -> Array:
        return self._reduced.compute_df(contrasts @ self._N, tau_weights)


def infer_with_constraints(fit: Fit, compute_inference: Callable[[Fit], Inference]) -> Inference:
    """Run a method on the relaxed fit, and map its result to the constrained ``fit``."""
    assert fit.restrictions is not None
    relaxed_fit, N, b0 = relax_inequalities(fit)
    result = compute_inference(relaxed_fit)
    is_reduced = N.shape[1] < len(N)
    shift = fit.coef - (b0 + relaxed_fit.coef @ N.T)
    fixed_gaps = tuple(
        Gap(k, _FIXED_REASON, fit.split_by(rows)[0], share=1 - 1e-10, is_expected=True)
        for k, tau in enumerate(fit.taus.tolist())
        if len(rows := fit.restrictions.get_binding_rows(tau))
    )
    if not is_reduced and not shift.any():
        return replace(result, gaps=fixed_gaps + result.gaps)
    if result.root is None or result.percentile:
        raise InferenceError(
            "Rank and percentile intervals do not support constraints that bind. Use the "
            "default, se='boot', or a sandwich, such as se='nid'."
        )
    transformed = transform_inference(result, fit, N)
    assert transformed.root is not None
    scales = 1 if result.coupling is None else np.sqrt(np.diagonal(result.coupling))[:, None]
    return replace(
        transformed,
        fit=replace(fit, dependence=result.fit.dependence),
        root=np.dstack([transformed.root, shift / scales]),
        gaps=fixed_gaps + transformed.gaps,
        corrected=None,
    )


def transform_inference(result: Inference, fit: Fit, N: Array) -> Inference:
    """Map a reduced fit's inference to ``fit``, whose coefficients change by N times its own."""
    assert result.root is not None
    reduced_fit = result.fit
    # The reduced fit's whitened axes, in the whitened coordinates of ``fit``.
    Q = fit.problem.design.to_steps(
        reduced_fit.problem.design.to_coefficients(np.eye(N.shape[1])) @ N.T
    ).T

    def transform_gaps(gaps: tuple[Gap, ...]) -> tuple[Gap, ...]:
        return tuple(
            gap if gap.directions is None else gap._replace(directions=Q @ gap.directions)
            for gap in gaps
        )

    def transform_coef(coef: Array | None) -> Array | None:
        return None if coef is None else fit.coef + (coef - reduced_fit.coef) @ N.T

    return replace(
        result,
        fit=fit,
        root=N @ result.root,
        draws=transform_coef(result.draws),
        gaps=transform_gaps(result.gaps),
        doubts=transform_gaps(result.doubts),
        freedom=result.freedom and _ReducedDegreesOfFreedom(fit, result.freedom, N),
        bias=None if result.bias is None else result.bias @ N.T,
        corrected=result.corrected and transform_inference(result.corrected, fit, N),
        center=transform_coef(result.center),
    )
