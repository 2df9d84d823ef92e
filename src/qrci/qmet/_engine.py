"""One marginal test on validated inputs, by each of the calibration methods."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from qrci import _parallel
from qrci._solver import Problem, solve_problem
from qrci._typing import Array
from qrci.errors import InferenceError, InputError
from qrci.inference import RNID, Fit
from qrci.inference.hypothesis_tests import nested
from qrci.qmet import _adaptive, _adjust, _method_selection
from qrci.qmet._fits import (
    MarginalFitter,
    Scan,
    concatenate_scans,
    find_first_maximum,
    find_maxima,
    scan_block,
)
from qrci.qmet._inputs import Candidates
from qrci.qmet._score import PermutationResult, ScoreStatistics, ScoreTester, find_exceedances
from qrci.qmet._settings import Settings

POINT_MASS_NOTE = (
    "At tau = {:g}, the quantile lies on a point mass of the response. A predictor can then change "
    "the fraction of responses on either side, which the test detects, while its slope remains 0. "
    "To estimate its effect, choose another tau, or jitter the response."
)
MIN_PVALUE = float(np.finfo(float).tiny)
# The score method selects the eligible predictor of minimum loss. An eligible predictor has a
# p-value of at most alpha and a p_fwer of at most this: it exceeds the median null maximum.
_MAX_ELIGIBLE_P_FWER = 0.5


class NoCandidatesError(InputError):
    """Every predictor is constant, or a linear combination of the covariates."""


class Outcome(NamedTuple):
    """The result of one calibration method.

    ``criterion``, ``chi2`` and ``eligible_gains`` have shape (K, p), for K taus. The method selects
    a predictor by maximising ``criterion``. The score method's ``eligible_gains`` are reductions in
    loss, with NaN for the predictors that are not eligible.
    """

    method: str
    statistic: float
    pvalue: float
    criterion: Array
    chi2: Array | None = None
    null_draws: Array | None = None
    c: float | None = None
    reason: str = "It was set by the method argument."
    eligible_gains: Array | None = None
    warning: str | None = None

    @property
    def selected_by_tau(self) -> Array:
        """At each tau, the eligible predictor of minimum loss.

        ``criterion`` breaks ties, and decides alone if no predictor is eligible.
        """
        if self.eligible_gains is None or np.isnan(self.eligible_gains).all():
            return find_first_maximum(self.criterion)
        gains = np.where(np.isnan(self.eligible_gains), -np.inf, self.eligible_gains)
        return find_first_maximum(np.where(find_maxima(gains), self.criterion, -np.inf))

    @property
    def selected(self) -> int:
        """The index in `selected_by_tau` with the largest chi-square at its tau."""
        indices = self.selected_by_tau
        chi2 = self.criterion if self.chi2 is None else np.nan_to_num(self.chi2)
        return int(indices[find_first_maximum(chi2[np.arange(len(indices)), indices])])


def fit_all_predictors(
    fitters: list[MarginalFitter], with_covariance: bool, n_jobs: int | None, progress: bool | None
) -> list[Scan]:
    """Fit every predictor at each tau."""
    if with_covariance:
        for fitter in fitters:
            fitter.get_adjacent_fitters(len(fitter.y))
    job = partial(scan_block, fitters, with_covariance)
    spans = fitters[0].candidates.block_ranges
    parts = _parallel.run_tasks(job, spans, n_jobs, progress, "marginal fits")
    scans = [concatenate_scans(list(blocks)) for blocks in zip(*parts, strict=True)]
    _require_candidates(scans[0].widths)
    return scans


def _require_candidates(widths: Array) -> None:
    if not widths.any():
        raise NoCandidatesError(
            "Every predictor in X is constant, or a linear combination of the given covariates."
        )


class ScoreTests(NamedTuple):
    """Every predictor's score test, its ``p_fwer``, and the permutations, if any were drawn.

    ``min_pvalue`` is a lower bound on the global p-value.
    """

    statistics: ScoreStatistics
    permutations: PermutationResult | None
    p_fwer: Array
    min_pvalue: float


def _run_score_tests(fitters: list[MarginalFitter], settings: Settings, seed: int) -> ScoreTests:
    tester = ScoreTester(fitters, settings.n_jobs, settings.progress)
    chi2, robust_chi2, pvalues, widths = statistics = tester.compute_statistics()
    _require_candidates(widths)
    if not settings.draw_count or not settings.is_resampling:
        p_fwer = _adjust.compute_holm_simes(pvalues.clip(MIN_PVALUE), widths > 0)
        return ScoreTests(statistics, None, p_fwer, p_fwer.min())
    permutations = tester.run_permutations(chi2, settings.draw_count, seed)
    lower_bounds = np.zeros(len(chi2))
    if tester.candidates.has_sampling_design:
        # The permutations misstate the predictors' correlation unless their model of the clusters
        # or the weights is correct. Holm's bound is valid under any correlation.
        robust_pvalues = chdtrc(widths[:, None].clip(1), robust_chi2)
        lower_bounds = _adjust.compute_holm_simes(robust_pvalues, widths > 0)
    p_fwer = np.maximum(permutations.p_fwer, lower_bounds)
    return ScoreTests(statistics, permutations, p_fwer, lower_bounds.min())


class ScreenRun(NamedTuple):
    """A test's outcome, with the marginal fits and the score tests if they were computed."""

    outcome: Outcome
    fitters: list[MarginalFitter]
    scans: list[Scan] | None
    score_tests: ScoreTests | None


def check_method_support(candidates: Candidates, method: str) -> None:
    """Raise if the inputs require the score method."""
    if option := _method_selection.find_score_only_option(candidates):
        raise InputError(f"method={method!r} does not support {option}. Use method='score'.")


def _resolve_method(fitters: list[MarginalFitter], settings: Settings) -> tuple[str, str | None]:
    """Return the method to run and, for "auto", the reason."""
    if settings.method != "auto":
        return settings.method, None
    exclusion_reason: str | None = "n_boot is 0"
    if settings.draw_count:
        exclusion_reason = _method_selection.get_adaptive_exclusion_reason(fitters)
    if exclusion_reason:
        return "score", f"The adaptive bootstrap was excluded because {exclusion_reason}."
    return "adaptive", "The checks on the predictors' distributions, ties and tail size passed."


def run_test(
    y: Array,
    candidates: Candidates,
    taus: list[float],
    settings: Settings,
    seed: int,
    *,
    with_score_tests: bool,
) -> ScreenRun:
    """Run the global test. ``with_score_tests`` adds each predictor's test under any method."""
    fitters = [
        MarginalFitter(y, candidates, tau, pools_density=settings.is_resampling) for tau in taus
    ]
    if len(fitters[0].null_solution.zero_residual_rows) == len(y):
        raise InferenceError("There is no residual variation in y for a predictor to explain.")
    method, reason = _resolve_method(fitters, settings)
    scans, score_tests = None, None
    if method == "score":
        score_tests = _run_score_tests(fitters, settings, seed)
        outcome = _calibrate_scores(fitters, score_tests, settings)
        if settings.c is not None:
            outcome = outcome._replace(warning=f"c = {settings.c!r} was not used. {reason}")
    else:
        check_method_support(candidates, method)
        scans = fit_all_predictors(fitters, method != "aov", settings.n_jobs, settings.progress)
        match method:
            case "bonferroni":
                outcome = _run_bonferroni(fitters, scans)
            case "aov":
                outcome = _run_joint_rank_test(fitters, scans)
            case _:
                outcome = _run_bootstrap_test(method, fitters, scans, settings, seed)
        checks_level = settings.method in ("adaptive", "bonferroni")
        if checks_level and (risk := _method_selection.find_level_risk(fitters)):
            warning = f"method={method!r} does not hold its level on these data: {risk}."
            outcome = outcome._replace(warning=f"{warning} Use method='score'.")
        score_tests = _run_score_tests(fitters, settings, seed) if with_score_tests else None
    pvalue = max(outcome.pvalue, MIN_PVALUE)
    outcome = outcome._replace(pvalue=pvalue, reason=reason or outcome.reason)
    return ScreenRun(outcome, fitters, scans, score_tests)


def _compute_monte_carlo_pvalue(statistic: float, null_draws: Array) -> float:
    """Return ``(1 + count) / (B + 1)``, counting the draws that tie with the statistic."""
    return (1 + np.count_nonzero(find_exceedances(null_draws, statistic))) / (len(null_draws) + 1)


def _calibrate_scores(
    fitters: list[MarginalFitter], tests: ScoreTests, settings: Settings
) -> Outcome:
    """Compare the largest statistics with their permutations or, without any, use Holm's bound."""
    (chi2, robust_chi2, pvalues, widths), permutations, p_fwer, pvalue = tests
    statistic = float(chi2.max(axis=0).sum())
    null_draws = None
    if permutations is not None:
        null_draws = permutations.summed_maxima
        pvalue = max(pvalue, _compute_monte_carlo_pvalue(statistic, null_draws))
    if chi2.shape[1] == 1 and fitters[0].candidates.basis is None:
        statistic = np.sqrt(statistic)
        null_draws = None if null_draws is None else np.sqrt(null_draws)
    chi2 = np.minimum(chi2, robust_chi2).T
    criterion = np.where(widths > 0, chi2, -np.inf)
    is_eligible = (p_fwer <= max(_MAX_ELIGIBLE_P_FWER, settings.alpha)) & (widths > 0)
    eligible = np.flatnonzero(is_eligible & (_adjust.combine_simes(pvalues) <= settings.alpha))
    gains = np.full(criterion.shape, np.nan)
    if len(eligible):
        gains[:, eligible] = _compute_gains(fitters, eligible, settings)
    return Outcome("score", statistic, pvalue, criterion, chi2, null_draws, eligible_gains=gains)


def _compute_gains(fitters: list[MarginalFitter], indices: Array, settings: Settings) -> Array:
    """Return the reduction in loss at each tau, for the active predictors at ``indices``."""
    candidates = fitters[0].candidates
    spans = replace(candidates, active_indices=candidates.active_indices[indices]).block_ranges
    job = partial(_compute_block_gains, fitters, indices)
    parts = _parallel.run_tasks(job, spans, settings.n_jobs, settings.progress, "marginal fits")
    return np.hstack(parts)


def _compute_block_gains(fitters: list[MarginalFitter], indices: Array, span: range) -> Array:
    return np.array([scan.gains for scan in scan_block(fitters, False, indices[span])])


def _compute_wald_statistics(fitters: list[MarginalFitter], scans: list[Scan]) -> Array:
    g = fitters[0].covariate_count
    statistics = [
        scan.covariance.compute_wald_statistics(scan.coefs[:, g:])
        for scan in scans
        if scan.covariance
    ]
    return np.where(scans[0].widths > 0, statistics, np.nan)


def _run_bootstrap_test(
    method: str, fitters: list[MarginalFitter], scans: list[Scan], settings: Settings, seed: int
) -> Outcome:
    """Run the adaptive bootstrap, or for "cpb" the centred percentile bootstrap."""
    block = _adaptive.read_all_predictors(fitters[0].candidates)
    resamplers = [
        _adaptive.AdaptiveResampler(fitter, block, fitter.weights[0], scan)
        for fitter, scan in zip(fitters, scans, strict=True)
    ]
    statistics = [resampler.statistic for resampler in resamplers]
    if method == "adaptive" and np.isnan(statistics).any():
        raise InferenceError(
            "The selected predictor's density cannot be estimated, because the response is tied "
            "at the quantile in every row. Use method='score'."
        )
    run_options = (seed, settings.n_jobs, settings.progress)
    replicates = _adaptive.run_bootstrap(resamplers, settings.draw_count, *run_options)
    c = None
    if method == "cpb":
        statistics = [(resampler.slopes[resampler.selected] ** 2).sum() for resampler in resamplers]
        draws_by_tau = [draws.slope_deviation**2 for draws in replicates]
    else:
        if settings.c == "double":
            c = _adaptive.choose_c(resamplers, settings.alpha, *run_options)
        else:
            c = _adaptive.DEFAULT_C if settings.c is None else float(settings.c)
        draws_by_tau = [
            draws.compute_null_draws(observed, _adaptive.compute_pretest_threshold(c, fitter))
            for draws, observed, fitter in zip(replicates, statistics, fitters, strict=True)
        ]
    statistic, null_draws = float(sum(statistics)), np.sum(draws_by_tau, axis=0)
    pvalue = _compute_monte_carlo_pvalue(statistic, null_draws)
    if len(resamplers) == 1 and resamplers[0].is_linear:
        slope = resamplers[0].slopes[resamplers[0].selected, 0]
        statistic = float(np.copysign(np.sqrt(statistic), slope))
        null_draws = np.sqrt(null_draws)
        if method == "cpb":
            # The percentile interval has equal tails, and only the tail toward zero can reject.
            null_draws = replicates[0].slope_deviation * np.sign(statistic)
            pvalue = min(1.0, 2 * _compute_monte_carlo_pvalue(abs(statistic), null_draws))
    gains = np.array([scan.gains for scan in scans])
    chi2 = _compute_wald_statistics(fitters, scans)
    return Outcome(method, statistic, pvalue, gains, chi2, null_draws, c)


def select_min_wald_pvalue(fitters: list[MarginalFitter], scans: list[Scan]) -> Outcome:
    """Return the marginal Wald test with the smallest p-value, unadjusted for the selection."""
    chi2 = _compute_wald_statistics(fitters, scans)
    q = scans[0].widths.clip(1)
    if np.isnan(chi2).all():
        raise InferenceError("No predictor's density can be estimated. Use method='score'.")
    g, n = fitters[0].whitened_covariates.shape
    pvalues = fdtrc(q, n - g - q, chi2 / q)
    # Where p-values underflow, the statistics still rank the predictors.
    criterion = -np.log(pvalues.clip(MIN_PVALUE)) + chi2 * (pvalues <= MIN_PVALUE)
    criterion[np.isnan(criterion)] = -np.inf
    selected = np.unravel_index(criterion.argmax(), criterion.shape)
    return Outcome("wald", float(chi2[selected]), float(pvalues[selected]), criterion, chi2)


def _run_bonferroni(fitters: list[MarginalFitter], scans: list[Scan]) -> Outcome:
    outcome = select_min_wald_pvalue(fitters, scans)
    test_count = len(fitters) * np.count_nonzero(scans[0].widths)
    statistic = outcome.statistic ** (0.5 if fitters[0].candidates.basis is None else 1)
    pvalue = min(1.0, outcome.pvalue * test_count)
    return outcome._replace(method="bonferroni", statistic=statistic, pvalue=pvalue)


def _run_joint_rank_test(fitters: list[MarginalFitter], scans: list[Scan]) -> Outcome:
    candidates, y = fitters[0].candidates, fitters[0].y
    g, n = candidates.whitened_covariates.shape
    if (column_count := g + int(scans[0].widths.sum())) >= n:
        raise InputError(
            f"method='aov' requires more rows than columns; got {n:,} rows and {column_count:,} "
            "columns. Use method='auto'."
        )
    block = _adaptive.read_all_predictors(candidates)
    is_used = np.arange(block.columns.shape[1]) < block.widths[:, None]
    X = np.vstack([candidates.whitened_covariates, block.columns[is_used]]).T
    problem, independent_columns = Problem(X, y).drop_redundant_columns()
    predictor_indices = is_used.nonzero()[0][independent_columns[g:] - g]
    contrasts = np.eye(problem.X.shape[1])[g:]
    results = []
    criterion = np.full((len(fitters), len(block.columns)), -np.inf)
    for tau_criterion, fitter in zip(criterion, fitters, strict=True):
        fit = Fit(problem, (solve_problem(problem, fitter.tau),))
        score = nested.compute_restricted_score(fit.solutions[0], fitter.null_solution)
        inverse_hessian = RNID().inverse_hessian(fit, fit.solutions[0])
        directions = nested.compute_score_directions(fit, contrasts, inverse_hessian)
        results.append(nested.run_rank_test(fit, fitter.tau, score, directions))
        # A column's contribution is the larger of its marginal score and its score given the rest.
        marginal = problem.design.unwhiten(score)[g:] / np.sqrt(n)
        conditional = problem.design.axes[g:] @ score
        np.maximum.at(tau_criterion, predictor_indices, np.maximum(marginal**2, conditional**2))
        tau_criterion /= fitter.tau * (1 - fitter.tau)
    statistic, pvalue, _ = max(results)
    return Outcome("aov", statistic, min(1.0, pvalue * len(fitters)), criterion)
