"""Inference from a survey's given replicate weights, and the methods that suit a survey."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from qrci import _parallel
from qrci._dependence.survey import ReplicateSurvey, Survey
from qrci._estimators.fit import Fit
from qrci._solver.refit.refitters import (
    RefitterProtocol,
    choose_block_size,
    create_refitters,
    replace_zero_counts,
)
from qrci._solver.status import SOLVED
from qrci._typing import Array
from qrci.errors import InferenceError
from qrci.inference.base import Inference, Method
from qrci.inference.contrasts import GIVEN_REPLICATES, Gap
from qrci.inference.resampling import DefaultCount, Resampler
from qrci.inference.unbounded_draws import replace_unbounded_draws

# A jackknife replicate must move the fit across enough rows to measure their density. Calibrated by
# examples/survey_study.py: the minimum of tau (1 - tau) times the effective rows per PSU.
_MIN_JACKKNIFE_INFORMATION = 10
_JACKKNIFE_REASON = (
    "the jackknife requires {:,.0f} effective rows per PSU, and there are {:,.0f}: with fewer, its "
    "variance is inconsistent for a quantile. Pass strata= and psu= to SurveyDesign, or other "
    "replicate weights, or use se='ker', which applies the jackknife to the scores"
)


def get_survey_incompatibility(method: Method, name: str, fit: Fit) -> str | None:
    """Return the reason why ``method`` cannot honour the fit's survey design, if it has one."""
    if not isinstance(survey := fit.dependence, Survey):
        return None
    if not all(getattr(method, x, False) for x in ("supports_groups", "supports_survey")):
        others = ", 'wxy', 'nid' or 'ker'" if fit.is_linear_program else " or 'wxy'"
        return f"se={name!r} cannot honour the design in survey=. Use se='boot'{others}."
    if not (isinstance(survey, ReplicateSurvey) and isinstance(method, Resampler)):
        return None
    if not isinstance(method.n_boot, DefaultCount) or method.rng is not None:
        return (
            f"n_boot and rng have no effect, since the {len(survey.sample.scales):,} "
            "replicate_weights of the survey are the draws. Omit them."
        )
    if method.interval == "percentile" and survey.sample.method != "bootstrap":
        return (
            "interval='percentile' requires bootstrap replicates; the survey has "
            f"method={survey.sample.method!r}. Use interval='normal'."
        )
    return None


def _refit_counts(fit: Fit, refitters: Sequence[RefitterProtocol], counts: Array) -> Array:
    """Return the (B, K, p) changes in the coefficients, with NaN for a failed replicate."""
    if not refitters:
        return fit.compute_refit_changes(counts)
    results = (refitter.compute_coef_changes(counts) for refitter in refitters)
    return np.stack([np.where(code[:, None] == SOLVED, x, np.nan) for x, code in results], axis=1)


def _refit_block(
    fit: Fit, survey: ReplicateSurvey, refitters: Sequence[RefitterProtocol], block: range
) -> tuple[Array, Array]:
    """Return a block's changes, and a mask of the replicates that need their omitted rows."""
    counts = survey.sample.read_multipliers(replicates=slice(block.start, block.stop))
    is_empty = ~counts.any(axis=1)
    counts[is_empty] = 1
    changes = _refit_counts(fit, refitters, counts)
    if (is_singular := np.isnan(changes).any(axis=(1, 2)) & ~counts.all(axis=1)).any():
        positive_counts = replace_zero_counts(counts[is_singular])
        changes[is_singular] = _refit_counts(fit, refitters, positive_counts)
    return changes, is_singular | is_empty


def _find_jackknife_gaps(fit: Fit, survey: ReplicateSurvey) -> tuple[Gap, ...]:
    """Return a gap for each tau at which the PSUs are too small for the jackknife."""
    if survey.sample.method != "jackknife":
        return ()
    weights = fit.weights / fit.weights.max()
    size = weights.sum() ** 2 / (weights @ weights) / min(fit.n_groups, len(survey.sample.scales))
    min_sizes = _MIN_JACKKNIFE_INFORMATION / (fit.taus * (1 - fit.taus))
    return tuple(
        Gap(k, _JACKKNIFE_REASON.format(np.ceil(min_size), np.floor(size)))
        for k, min_size in enumerate(min_sizes)
        if size < min_size
    )


def run_given_replicates(method: Resampler, fit: Fit, survey: ReplicateSurvey) -> Inference:
    """Refit under each replicate's weights. The variance is centred on the full sample's fit."""
    R = len(survey.sample.scales)
    refitters = create_refitters(fit.solutions, reweighting=True) if fit.is_linear_program else []
    block_size = choose_block_size(*fit.X.shape) if fit.problem.design.is_dense else 1
    survey.sample.require_unchanged()
    job, blocks = (
        partial(_refit_block, fit, survey, refitters),
        _parallel.split_range(R, block_size),
    )
    results = _parallel.run_tasks(job, blocks, method.n_jobs, method.progress, "replicates")
    changes, is_singular = map(np.concatenate, zip(*results, strict=True))
    is_solved = ~np.isnan(changes).any(axis=(1, 2))
    B = int(is_solved.sum())
    failure = f"{R - B:,} of the survey's {R:,} replicates had no estimate when it was refitted"
    if B < 2 or 2 * B < R:
        raise InferenceError(f"{failure}; at least half, and at least 2, are required.")
    changes = (changes * np.sqrt(R * survey.sample.scales)[:, None, None])[is_solved]
    gaps, details = replace_unbounded_draws(fit, changes)
    count = f"{B:,}" + f" of {R:,}" * (B < R)
    details = {GIVEN_REPLICATES: count, "Interval": method.interval} | details
    if singular_count := np.count_nonzero(is_singular & is_solved):
        details["Replicates that omit a level"] = f"{singular_count:,}"
    return Inference(
        fit,
        np.moveaxis(changes, 0, -1) / np.sqrt(B),
        np.ones((len(fit.taus),) * 2),
        draws=fit.coef + changes,
        percentile=method.interval == "percentile",
        details=details,
        cautions=(f"{failure}, and were excluded, which may shorten the intervals.",) * (B < R),
        gaps=_find_jackknife_gaps(fit, survey) + gaps,
    )
