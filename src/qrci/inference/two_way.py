"""Running a method under each way of clustering, and combining the results for two-way clusters."""

from dataclasses import replace

import numpy as np

from qrci._dependence.base import Dependence
from qrci._estimators.fit import Fit
from qrci._typing import Array
from qrci.inference.base import Inference, Method
from qrci.inference.degrees_of_freedom import SatterthwaiteDegreesOfFreedom

# V_ab is half of V_a + V_b when the intersections are independent. A larger share is noise.
_MAX_INTERSECTION_SHARE = 0.5


def run_method(method: Method, fit: Fit) -> Inference:
    """Call ``method.compute`` under each way of clustering, and return one inference."""

    def compute_way(way: Dependence) -> Inference:
        way_fit = fit if way is fit.dependence else replace(fit, dependence=way)
        result = method.compute(way_fit)
        if not isinstance(result, Inference):
            raise TypeError(
                f"{type(method).__name__}.compute must return an Inference; got "
                f"{type(result).__name__}."
            )
        return result

    return fit.dependence.combine_ways(
        compute_way, lambda a, b, ab: _combine_inferences(fit, a, b, ab)
    )


def _combine_inferences(fit: Fit, a: Inference, b: Inference, cells: Inference) -> Inference:
    """Return ``V_a + V_b - V_ab`` at each tau, but at least half of ``V_a + V_b`` in any direction.

    The difference itself need not be positive definite. This one is ``A (V_a + V_b) A'``, for a
    matrix A that shrinks each direction by the share that is counted twice.
    """
    identity = np.eye(len(fit.solutions))
    design = fit.problem.design
    root = np.concatenate([a.factor(identity), b.factor(identity)], axis=-1)
    pairs = zip(root, cells.factor(identity), strict=True)
    whitened_pairs = ([design.to_steps(F.T) for F in pair] for pair in pairs)
    shrinkage = np.array([_compute_shrinkage(*pair) for pair in whitened_pairs])

    def shrink_changes(changes: Array) -> Array:
        return design.to_coefficients(design.to_steps(changes) @ shrinkage)

    draws = None
    if a.draws is not None and b.draws is not None:
        # Both ways may use the same random numbers, so the draws are paired at an offset.
        B = min(len(a.draws), len(b.draws))
        sums = a.draws[:B] + np.roll(b.draws[:B], B // 2, axis=0) - 2 * fit.coef
        draws = fit.coef + shrink_changes(sums.swapaxes(0, 1)).swapaxes(0, 1)
    return replace(
        a,
        fit=fit,
        root=shrink_changes(root.mT).mT,
        coupling=np.ones_like(identity),
        draws=draws,
        details=a.details | b.details,
        cautions=tuple(dict.fromkeys(a.cautions + b.cautions)),
        gaps=a.gaps + b.gaps,
        freedom=a.freedom and SatterthwaiteDegreesOfFreedom(fit),
    )


def _compute_shrinkage(sum_factor: Array, intersection_factor: Array) -> Array:
    """Return A', given factors F with ``V = F'F`` of ``V_a + V_b`` and of ``V_ab``."""
    variances, axes = np.linalg.eigh(sum_factor.T @ sum_factor)
    scales = np.sqrt(variances.clip(1e-14 * variances[-1] + 1e-300))
    standardized = intersection_factor @ axes / scales
    shares, directions = np.linalg.eigh(standardized.T @ standardized)
    factors = np.sqrt(1 - shares.clip(0, _MAX_INTERSECTION_SHARE))
    return np.asarray((axes / scales) @ (directions * factors) @ directions.T @ (axes * scales).T)
