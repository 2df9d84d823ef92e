"""The total bias from absorbed effects, and the default method's allowance for it.

`panel` estimates the static part, from fitting each effect on few rows, and `dynamic` the part
from a column's dependence on earlier errors.
"""

from dataclasses import replace

import numpy as np

from qrci import _parallel
from qrci._dependence.effect_counts import RESIDUAL_BIAS_FACTOR, has_material_bias
from qrci._estimators.fit import Fit
from qrci._typing import Array
from qrci.errors import InferenceError, NothingEstimableError
from qrci.inference import dummies, dynamic
from qrci.inference.base import Inference, Method
from qrci.inference.bias_ratio import MAX_BIAS_RATIO
from qrci.inference.dynamic import TimeSplit
from qrci.inference.panel import StaticBias, estimate_static_bias
from qrci.inference.panel_inference import PanelInference
from qrci.inference.two_way import run_method


def find_time_split(fit: Fit) -> TimeSplit | None:
    """Return the half-panel fit, if a column depends on earlier errors."""
    feedback = dynamic.find_feedback(fit)
    return None if feedback is None else dynamic.split_in_time(fit, feedback)


def has_unit_effects(fit: Fit) -> bool:
    """Return whether the fit has absorbed effects, or the dummies of a panel's units."""
    return bool(fit.problem.levels or dummies.find_panel(fit))


def estimate_bias(fit: Fit) -> Array:
    """Return the bias of the coefficients, of shape (K, p).

    Raises
    ------
    qrci.errors.NothingEstimableError
        If the levels cannot be split.
    """
    if dummy_panel := dummies.find_panel(fit):
        return np.asarray(estimate_bias(dummy_panel.fit) @ dummy_panel.sensitivity.T)
    if not fit.problem.levels:
        return np.zeros_like(fit.coef)
    split, static = find_time_split(fit), estimate_static_bias(fit, None, None)
    if static is None:
        raise NothingEstimableError(
            "The bias cannot be estimated: every level of the largest absorbed factor has at most "
            "2 observations."
        )
    return static.estimate + (0 if split is None else _estimate_dynamic_bias(fit, split, static))


def _estimate_dynamic_bias(fit: Fit, split: TimeSplit, static: StaticBias) -> Array:
    """Return the change from a split in time, less that from a random split."""
    return split.compute_change(fit.coef + static.change, split.fit.coef)


def compute_with_bias(method: Method, fit: Fit, split: TimeSplit | None) -> Inference:
    """Run a bootstrap, and allow for any bias in its covariance and its intervals."""
    if split is None and not has_material_bias(fit.problem):
        return run_method(method, fit)
    rng, n_jobs, progress = (getattr(method, name, None) for name in ("rng", "n_jobs", "progress"))
    if split is not None and isinstance(rng, np.random.Generator | np.random.BitGenerator):
        # Both fits must be resampled with the same weights.
        method = replace(method, rng=_parallel.derive_seed(rng))  # type: ignore[type-var]
    result = run_method(method, fit)
    if result.percentile:
        raise InferenceError(
            "interval='percentile' cannot allow for the bias from absorbed effects. Use "
            "interval='normal'."
        )
    assert result.root is not None
    static = estimate_static_bias(fit, n_jobs, progress)
    if static is None:
        return result
    allowance = static.estimate + static.margin
    if split is None:
        bias = static.estimate
        parts = [result.root * static.compute_inflation(), static.noise_root, static.margin]
    else:
        feedback_bias = _estimate_dynamic_bias(fit, split, static)
        bias, allowance = static.estimate + feedback_bias, allowance + feedback_bias
        split_root = run_method(method, replace(split.fit, dependence=fit.dependence)).root
        assert split_root is not None
        corrected_root = result.root - split.compute_change(result.root.mT, split_root.mT).mT
        # In the columns with feedback, most of the random splits' noise cancels. The static bias
        # stands for the rest.
        columns, sensitivity = split.columns, split.sensitivity
        parts = [
            corrected_root * static.compute_inflation(),
            static.noise_root - sensitivity @ static.noise_root[:, columns],
            static.margin + static.estimate[:, columns] @ sensitivity.T,
            feedback_bias * RESIDUAL_BIAS_FACTOR / split.period_count,
        ]
    debiased = replace(result, root=np.dstack(parts), center=fit.coef - bias)
    root, corrected = np.dstack([result.root, allowance]), None
    if split is None:
        corrected = _center_on_midpoint(result, allowance, static)
    elif split.has_lag:
        corrected = debiased
    else:
        # A small bias may be estimated as 0, so the variance of its estimate is included too.
        root = np.dstack([corrected_root, allowance])
    result = replace(result, root=root, bias=bias, corrected=corrected)
    return PanelInference.from_inference(result, debiased, is_midpoint=split is None)


def _center_on_midpoint(
    result: Inference, allowance: Array, static: StaticBias
) -> Inference | None:
    """Move the centre by up to half of the ``allowance``; None if it moves at no tau.

    The truth lies between the estimate and that minus the allowance, so their midpoint has at most
    half of the allowance as its bias, and half of the correction's noise. A ratio near its
    cap may understate the bias, so the move falls to 0 there.
    """
    assert result.root is not None
    if not (shares := (MAX_BIAS_RATIO - static.ratios[:, None]).clip(0, 1) / 2).any():
        return None
    root = result.root * static.compute_inflation(shares[:, 0])
    root = np.dstack([root, static.noise_root * shares[..., None], allowance * (1 - shares)])
    return replace(result, root=root, center=result.coef - allowance * shares)
