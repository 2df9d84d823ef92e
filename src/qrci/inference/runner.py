"""Running a method on a fit, and attaching the diagnostics of its result."""

from dataclasses import replace
from functools import partial

import numpy as np

from qrci._dependence.effect_counts import MIN_LONG_LEVEL_SIZE, is_short_panel
from qrci._dependence.survey import ReplicateSurvey, Survey
from qrci._estimators.fit import Fit
from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci.errors import InferenceError, NothingEstimableError
from qrci.inference import bias, dummies, restricted
from qrci.inference.base import Inference, Method
from qrci.inference.clustering import DependenceTest
from qrci.inference.contrasts import Gap
from qrci.inference.diagnostics import POINT_MASS_REASON, diagnose_fit
from qrci.inference.specification import compute_variance_ratios
from qrci.inference.survey import get_survey_incompatibility
from qrci.inference.two_way import run_method

# The probability of a misspecification warning for a correctly specified model.
_SPECIFICATION_TEST_LEVEL = 0.005
_CONSTANT_DRAWS_REASON = (
    "the estimate is equal in all replicates, so it has no standard error or p-value"
)
_LINEAR_PROGRAM_REQUIRED = (
    "se={!r} requires the linear quantile regression estimator, and this model uses another. Use a "
    "bootstrap that reweights rows: 'boot', 'wxy' or 'xy'."
)


def get_method_name(method: Method) -> str:
    """Return a method's name in summaries and messages."""
    return str(getattr(method, "name", type(method).__name__))


def require_linear_program(method: Method, fit: Fit) -> None:
    """Raise InferenceError if ``fit`` is from another estimator, for a direct ``compute`` call."""
    if not fit.is_linear_program and not getattr(method, "supports_any_estimator", False):
        raise InferenceError(_LINEAR_PROGRAM_REQUIRED.format(get_method_name(method)))


def get_incompatibility_reason(method: Method, fit: Fit) -> str | None:
    """Return the reason why ``method`` is incompatible with ``fit``, or None."""
    name = get_method_name(method)
    if reason := get_survey_incompatibility(method, name, fit):
        return reason
    if not fit.is_linear_program and not getattr(method, "supports_any_estimator", False):
        return _LINEAR_PROGRAM_REQUIRED.format(name)
    if is_short_panel(fit.problem) and not getattr(method, "allows_for_bias", False):
        return (
            f"se={name!r} is invalid for absorbed effects with fewer than {MIN_LONG_LEVEL_SIZE} "
            "observations each: it ignores their variance and their bias. Use the default, "
            "se='boot'."
        )
    if fit.problem.levels and not getattr(method, "supports_effects", False):
        return f"se={name!r} cannot be used with absorbed effects. Use the default, se='boot'."
    if fit.n_groups and not getattr(method, "supports_groups", False):
        return (
            f"se={name!r} assumes independent rows, and this model has "
            f"{fit.dependence.argument_name or 'groups'}. "
            "Use 'boot', 'cluster', 'wxy', 'xy', 'nid' or 'ker'."
        )
    return None


def run_inference(method: Method, fit: Fit, diagnosis: Inference | None = None) -> Inference:
    """Run ``method`` on ``fit``, with diagnostics: those of `diagnose_fit`, or ``diagnosis``."""
    if not fit.problem.X.shape[1]:
        raise NothingEstimableError(
            "exog has 0 columns after absorbing fixed effects. Standard errors are not computed "
            "for absorbed effects."
        )
    if fit.restrictions is not None:
        return restricted.infer_with_constraints(fit, partial(run_inference, method))
    if fit.n_groups == 1:
        raise NothingEstimableError(
            f"Standard errors require at least two {fit.dependence.unit_label} in "
            f"{fit.dependence.argument_name or 'groups'}; got 1."
        )
    if isinstance(fit.dependence, Survey) and not fit.dependence.variance_factors.any():
        raise NothingEstimableError(
            "Every row is in a stratum of survey that was sampled in full, so there is no sampling "
            "variance."
        )
    if reason := get_incompatibility_reason(method, fit):
        raise InferenceError(reason)
    if not getattr(method, "allows_for_bias", False):
        diagnosis = _require_estimable_coefficient(diagnosis or diagnose_fit(fit))
        return _attach_diagnostics(method, fit, run_method(method, fit), diagnosis)
    # Given replicates define the variance of a model's dummies, as a survey's publisher intends.
    dummy_panel = None if isinstance(fit.dependence, ReplicateSurvey) else dummies.find_panel(fit)
    if dummy_panel and getattr(method, "interval", "") != "percentile":
        absorbed = _run_default_method(method, dummy_panel.fit)
        return dummies.combine_inferences(_run_default_method(method, fit), absorbed, dummy_panel)
    return _run_default_method(method, fit)


def _run_default_method(method: Method, fit: Fit) -> Inference:
    """Allow for the dependence within absorbed levels, and for the bias from their effects."""
    split = bias.find_time_split(fit)
    feedback_columns = np.arange(0) if split is None else split.columns
    test = DependenceTest(fit, np.arange(fit.X.shape[1]), feedback_columns)
    fit = replace(fit, dependence=fit.dependence.select_ways(test))
    diagnosis = _require_estimable_coefficient(diagnose_fit(fit, is_default=True))
    return _attach_diagnostics(method, fit, bias.compute_with_bias(method, fit, split), diagnosis)


def _attach_diagnostics(
    method: Method, fit: Fit, result: Inference, diagnosis: Inference
) -> Inference:
    gaps = diagnosis.gaps + result.gaps + _find_zero_variance_gaps(result)
    doubts, cautions = diagnosis.doubts + result.doubts, diagnosis.cautions + result.cautions
    if not fit.n_groups and getattr(method, "assumes_model", False):
        doubts += _check_score_variance(fit, get_method_name(method))
    result = replace(result, gaps=gaps, doubts=doubts, cautions=cautions)
    return _require_estimable_coefficient(result)


def _check_score_variance(fit: Fit, name: str) -> tuple[Gap, ...]:
    """Return doubts for the coefficients whose score variance contradicts the linear model."""
    doubts = []
    level = _SPECIFICATION_TEST_LEVEL / len(fit.solutions)
    for k in range(len(fit.solutions)):
        ratios = compute_variance_ratios(fit, k, fit.problem.design.axes, level)
        for j in np.flatnonzero(ratios != 1).tolist():
            comparison, length = ("more", "short") if ratios[j] > 1 else ("less", "long")
            reason = (
                f"the scores vary {comparison} than {name} assumes, so the interval may be too "
                f"{length}. That occurs if the true quantile is not linear, or weights depend on "
                "y. The default, se='boot', allows for both"
            )
            doubts.append(Gap.of_coefficient(fit, k, j, reason))
    return tuple(doubts)


def _find_zero_variance_gaps(result: Inference) -> tuple[Gap, ...]:
    """Return gaps for the coefficients whose standard error is zero, up to rounding."""
    if result.root is None:
        return ()
    fit, gaps = result.fit, []
    subsample = slice(None, None, len(fit.y) // 500 + 1)
    reason = POINT_MASS_REASON if fit.is_linear_program else _CONSTANT_DRAWS_REASON
    for k, solution in enumerate(fit.solutions):
        if fit.is_linear_program:
            residuals = fit.problem.compute_residuals(solution.coef, solution.effects, subsample)
        else:
            residuals = solution.compute_residuals()[subsample]
        scale = compute_median_magnitude(residuals * fit.weights[subsample])
        variance_root = result.root[k] if result.bias is None else result.root[k, :, :-1]
        spread = np.abs(variance_root).max(axis=1) / fit.problem.design.coefficient_scales
        # The linear program's draws are exact changes; another estimator's have rounding error.
        limit = (
            1e-13 * min(scale, spread.max() or scale) if fit.is_linear_program else 1e-10 * scale
        )
        for j in np.flatnonzero(spread <= limit).tolist():
            gaps.append(Gap.of_coefficient(fit, k, j, reason))
    return tuple(gaps)


def _require_estimable_coefficient(result: Inference) -> Inference:
    """Return ``result``, or raise if every coefficient is in a gap."""
    if result.gaps and result.missing().all():
        gap = result.gaps[0]
        raise NothingEstimableError(f"At tau = {result.fit.taus[gap.k]:g}, {gap.reason}.")
    return result
