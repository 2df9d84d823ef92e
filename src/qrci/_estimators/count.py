"""Quantile regression for counts, by Machado and Santos Silva's averaged jitters.

The average has the same first-order expansion as the minimiser of the check loss integrated over
the jitter, plus a term for the finite number of jitters. The bootstrap refits that minimiser, which
takes a few Newton steps, and adds the term.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import ClassVar

import numpy as np

from qrci._data.design_spec import DesignRows
from qrci._data.encoder import MonotoneMap, apply_maps, create_affine_map
from qrci._data.model_data import ModelData
from qrci._estimators.base import Estimation, Estimator, replace_weights
from qrci._estimators.estimate import ParameterEstimate, Unidentified
from qrci._estimators.fit import MIN_AFFECTED_SHARE, Fit
from qrci._solver.refit.counts import CountProblem, IntegratedFit
from qrci._solver.refit.jitters import Jitters, fit_jitters
from qrci._typing import Array
from qrci._validation import format_taus
from qrci.errors import InputError

# The stratified jitters' standard deviation falls as 1 / n_jitter. At 50, it is typically a
# twentieth of a standard error.
DEFAULT_JITTER_COUNT = 50
# A bias of this many standard errors lowers the coverage of a 95% interval to 94.3%.
_MAX_BIAS_RATIO = 0.25
# One jitter's fit departs from its first-order expansion at random, by up to about this many
# standard errors. The average's departure falls with the square root of n_jitter.
_MAX_REMAINDER_RATIO = 1
_ZERO_COUNTS_REASON = (
    "only counts of zero determine the coefficient, as in a level whose counts are all zero, so "
    "its value is arbitrary. Merge that level with another, or drop its rows"
)
_INTEGRATED_REASON = (
    "so few counts lie near or above the quantile that the average over jitters is biased. The "
    "estimate minimises the loss integrated over the jitter instead"
)
_BIAS_REASON = (
    "so few counts lie near or above the quantile that the average of the jittered fits is biased, "
    "usually toward the floor of log(1e-5). Omit n_jitter: the default corrects that"
)


def get_offsets(rows: DesignRows) -> Array:
    """Return the logarithm of each row's exposure; 0 for a model without one."""
    exposure = rows.auxiliary.get("exposure")
    return np.zeros(len(rows.labels)) if exposure is None else np.log(exposure)


def _round_quantiles(taus: Array, linear: Array) -> Array:
    # The absolute value replaces -0.
    return np.asarray(np.abs(np.ceil(taus + np.exp(linear) - 1)))


def list_link_maps(rows: DesignRows, taus: Array) -> list[MonotoneMap]:
    """Return the map that adds the offsets to ``X @ coef``, and the map from there to the counts.

    The derivative of the second is that before rounding.
    """
    add_offsets = create_affine_map(get_offsets(rows)[:, None], 1)
    return [add_offsets, MonotoneMap(partial(_round_quantiles, taus), np.exp)]


def require_positive_count(data: ModelData) -> None:
    """Raise if every count is 0."""
    if not data.y.any():
        raise InputError(
            f"The response {data.encoder.response!r} is 0 in all {len(data.y):,} rows, so no "
            "coefficient is identified."
        )


def _create_problem(data: ModelData) -> CountProblem:
    require_positive_count(data)
    return CountProblem(data.problem, get_offsets(data.training_rows))


def _fit_integrated(data: ModelData, estimate: ParameterEstimate) -> list[IntegratedFit]:
    counts = _create_problem(data)
    pairs = zip(estimate.taus.tolist(), counts.design.to_steps(estimate.coef), strict=True)
    return [IntegratedFit(counts, tau, start) for tau, start in pairs]


def _compute_bias_ratio(fit: IntegratedFit, jitters: Jitters, mean_step: Array) -> float:
    """Return the largest departure of the average from its expansion, in standard errors.

    It is over the identified coefficients and the mean fitted value.
    """
    counts, errors = fit.counts, jitters.compute_score_errors(fit)
    contrasts = np.vstack([counts.design.axes, counts.whitened_Xt @ counts.weights])
    null_shares = np.square(contrasts @ counts.null_steps.T).sum(axis=1)
    contrasts = contrasts[null_shares <= MIN_AFFECTED_SHARE * np.square(contrasts).sum(axis=1)]
    remainder = mean_step - fit.inverse_hessian @ (counts.whitened_Xt @ (counts.weights * errors))
    variances = (fit.tau - fit.probabilities) ** 2 + jitters.repeats * errors**2
    score_cov = counts.compute_gram(counts.sampling_weights * variances)
    influence = contrasts @ fit.inverse_hessian
    stderr = np.sqrt(((influence @ score_cov) * influence).sum(axis=1).clip(0))
    return float((np.abs(contrasts @ remainder) / np.where(stderr, stderr, np.inf)).max(initial=0))


def _refit_counts(
    fits: Sequence[IntegratedFit], score_errors: Sequence[Array], coef: Array, weights: Array
) -> Array:
    """Return the (B, K, p) replicates of ``coef``, which the original weights reproduce."""
    counts, steps = fits[0].counts, []
    for fit, errors in zip(fits, score_errors, strict=True):
        jitter_scores = ((weights - counts.weights) * errors) @ counts.whitened_Xt.T
        steps.append(fit.solve_refits(weights) + jitter_scores @ fit.inverse_hessian)
    draws = coef + counts.design.to_coefficients(np.stack(steps, axis=1))
    for b in np.flatnonzero(~weights.all(axis=1)):
        if len(counts.find_null_steps(weights[b] > 0)) > len(counts.null_steps):
            draws[b] = np.nan
    return np.asarray(draws)


@dataclass(frozen=True, eq=False)
class CountEstimator(Estimator):
    """The estimator of `CountQuantReg`. ``seed`` determines the jitters.

    The estimate's statistic ``bias_ratio`` is the average's bias in standard errors, and
    ``is_integrated`` says where the default, ``n_jitter=None``, therefore replaced the average by
    the minimiser of the integrated loss.
    """

    n_jitter: int | None = None
    seed: int = 0
    title: ClassVar[str] = "Count quantile regression"
    family: ClassVar[str] = "count"

    def _create_jitters(self, counts: CountProblem) -> Jitters:
        return Jitters(counts, self.n_jitter or DEFAULT_JITTER_COUNT, self.seed)

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Average the exact fits of the jittered counts. The result does not use ``start``."""
        counts = _create_problem(replace_weights(data, weights).require_full_rank())
        jitters, steps, ratios, is_integrated = self._create_jitters(counts), [], [], []
        for tau in map(float, taus):
            fit = IntegratedFit(counts, tau, counts.initial_step)
            mean_step = fit_jitters(fit, jitters).mean(axis=0)
            ratios.append(_compute_bias_ratio(fit, jitters, mean_step))
            is_integrated.append(self.n_jitter is None and ratios[-1] > _MAX_BIAS_RATIO)
            steps.append(fit.step if is_integrated[-1] else fit.step + mean_step)
        coef = counts.design.to_coefficients(np.array(steps))
        statistics: dict[str, Sequence[float]] = {
            "bias_ratio": ratios,
            "is_integrated": is_integrated,
        }
        return ParameterEstimate(data.names, np.asarray(taus), coef, statistics=statistics)

    def predict_quantiles(self, estimate: ParameterEstimate, rows: DesignRows) -> Array:
        """Return the whole numbers ``ceil(tau + exposure * exp(x'b) - 1)``."""
        maps = list_link_maps(rows, estimate.taus)
        return apply_maps(maps, estimate.compute_linear_predictor(rows))

    def create_refitter(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Callable[[Array], Array]:
        """Return the function that refits the integrated loss, and adds the jitters' error."""
        fits = _fit_integrated(data, estimate)
        jitters = self._create_jitters(fits[0].counts)
        # A row's weight has the variance of a sum over its repeats, whose errors are independent.
        errors = [
            np.sqrt(jitters.repeats) * jitters.compute_score_errors(fit) * (not is_integrated)
            for fit, is_integrated in zip(fits, estimate.statistics["is_integrated"], strict=True)
        ]
        return partial(_refit_counts, fits, errors, estimate.coef)

    def compute_scores(self, data: ModelData, estimate: ParameterEstimate) -> Array:
        """Return the scores ``tau - 1{below the fit}``, integrated over the jitter."""
        return np.array([x.tau - x.probabilities for x in _fit_integrated(data, estimate)])

    def find_unidentified(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Sequence[Unidentified]:
        """Return what no positive count determines, and where a chosen ``n_jitter`` is biased."""
        counts, unidentified = _create_problem(data), []
        directions = counts.design.to_coefficients(counts.null_steps)
        for k, ratio in enumerate(estimate.statistics["bias_ratio"]):
            if len(directions):
                unidentified.append(Unidentified(k, _ZERO_COUNTS_REASON, directions))
            if (
                self.n_jitter
                and ratio > _MAX_BIAS_RATIO + _MAX_REMAINDER_RATIO / self.n_jitter**0.5
            ):
                unidentified.append(Unidentified(k, _BIAS_REASON))
        return unidentified

    def describe_data(self, data: ModelData) -> dict[str, str]:
        """Return the share of zeros, the exposure and the number of jitters."""
        facts = {"Zeros": f"{np.average(data.y == 0, weights=data.loss_weights):.1%}"}
        if "exposure" in data.auxiliary:
            facts["Exposure"] = str(data.rows.auxiliary_sources["exposure"] or "given as values")
        return facts | {"Jitters": f"{self.n_jitter or DEFAULT_JITTER_COUNT:,}"}

    def list_notes(self, estimate: ParameterEstimate) -> list[str]:
        """Return the note on the taus at which the integrated loss replaced the average."""
        taus = [f"{tau:g}" for tau in compress(estimate.taus, estimate.statistics["is_integrated"])]
        return [f"At tau = {format_taus(taus)}, {_INTEGRATED_REASON}."] if taus else []

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``, and return the estimate with what inference needs."""
        return CountEstimation(self, data.require_full_rank(), taus, block_length).evaluate_fit()


class CountEstimation(Estimation):
    """A fit without the check loss of the counts, which the estimate does not minimise."""

    statistic_names: ClassVar[tuple[str, ...]] = ("rank", "constant_coef", "implicit_factor_count")

    @cached_property
    def fit(self) -> Fit:
        """The input of an inference method. A count that equals its quantile has a known score."""
        fit = super().fit
        solutions = tuple(
            replace(x, zero_residual_rows=np.arange(0), zero_residual_dual=np.empty(0))
            for x in fit.solutions
        )
        return replace(fit, solutions=solutions)
