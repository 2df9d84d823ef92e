"""Whether a panel's bias can be corrected, and the estimate after the correction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrci._dependence.effect_counts import has_material_bias
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.fit import Fit
from qrci._solver import solve_problem
from qrci._typing import Array
from qrci._validation import format_taus
from qrci.errors import InferenceError
from qrci.inference import dummies, dynamic
from qrci.inference.bias_ratio import MAX_BIAS_RATIO, compute_bias_ratio


def find_correctable_slopes(fit: Fit) -> Array:
    """Return the columns that are not a panel's dummies. Raise unless there is a bias to remove."""
    if fit.restrictions is not None:
        raise InferenceError(
            "correct_bias cannot honour constraints= or noncrossing=. Fit the model without them."
        )
    slopes = np.arange(fit.problem.X.shape[1])
    if dummy_panel := dummies.find_panel(fit):
        fit, slopes, _ = dummy_panel
    if not len(slopes):
        raise InferenceError("There is no bias to correct: the model has only absorbed effects.")
    if not has_material_bias(fit.problem) and dynamic.find_feedback(fit) is None:
        raise InferenceError(
            "There is no bias to correct: the model has no effect for each unit, or so few in its "
            f"{fit.nobs:,} observations that their bias is negligible. Use this result as it is."
        )
    _require_correctable_taus(fit)
    return slopes


def _require_correctable_taus(fit: Fit) -> None:
    ratios = np.array([compute_bias_ratio(fit.problem, tau) for tau in fit.taus])
    if (is_correctable := ratios <= MAX_BIAS_RATIO).all():
        return
    invalid, valid = (
        [f"{tau:g}" for tau in fit.taus[x]] for x in (~is_correctable, is_correctable)
    )
    advice = f", or select the other taus first: result[[{', '.join(valid)}]]" if valid else ""
    raise InferenceError(
        f"The bias cannot be corrected at tau = {format_taus(invalid)}: the units have so few "
        "observations that splitting them reveals less than a third of it. Use "
        f"LocationScaleQuantReg{advice}."
    )


def refit_effects(fit: Fit, names: Sequence[Any], slopes: Array, coef: Array) -> ParameterEstimate:
    """Return ``coef`` in the columns ``slopes``, with other columns and effects refitted."""
    problem, coef, effects = fit.problem, coef.copy(), []
    others = np.setdiff1d(np.arange(coef.shape[1]), slopes)
    slope_columns, other_columns = fit.original_X[:, slopes], fit.original_X[:, others]
    for k, tau in enumerate(fit.taus.tolist()):
        y = problem.y - slope_columns @ coef[k, slopes]
        solution = solve_problem(replace(problem, X=other_columns, y=y), tau)
        coef[k, others] = solution.coef
        effects.append(solution.effects)
    return ParameterEstimate(names, fit.taus, coef, effects)
