"""The bootstraps that refit, each defined by its perturbation of the problem."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import ClassVar

import numpy as np

from qrci import _parallel
from qrci._dependence.survey import ReplicateSurvey
from qrci._estimators.density import estimate_density_at_zero, get_pooling_warnings
from qrci._estimators.fit import Fit
from qrci._solver import Problem
from qrci._solver.design import UNIT_LEVERAGE_THRESHOLD
from qrci._solver.refit.refitters import (
    NormalizedDesign,
    Refitter,
    RefitterProtocol,
    create_refitters,
)
from qrci._typing import Array
from qrci._validation import check_choice, check_count
from qrci.errors import InferenceError, InputError
from qrci.inference import approximate
from qrci.inference.base import Inference
from qrci.inference.degrees_of_freedom import SatterthwaiteDegreesOfFreedom
from qrci.inference.resampling import Bootstrap, Perturbation
from qrci.inference.survey import run_given_replicates


def _draw_counts_below_taus(fit: Fit, rng: np.random.Generator, size: int) -> Iterator[Array]:
    """Draw a uniform number per observation, and yield each row's count below each tau."""
    if fit.problem.counts is None:
        uniforms = rng.random((size, len(fit.y)))
        yield from ((uniforms < tau).astype(float) for tau in fit.taus)
        return
    counts = fit.counts.astype(np.int64)
    below = {0.0: np.zeros((size, len(fit.y)), np.int64)}
    for tau in sorted(fit.taus):
        previous = max(below)
        probability = (tau - previous) / (1 - previous)
        below[tau] = below[previous] + rng.binomial(counts - below[previous], probability)
    yield from (below[tau].astype(float) for tau in fit.taus)


@dataclass(frozen=True, kw_only=True)
class XY(Bootstrap):
    r"""The pairs bootstrap: refit on rows, or whole clusters, drawn with replacement.

    A resample with a singular design is excluded and counted. A row that alone determines a
    coefficient is in every resample, since it does not affect the other coefficients.

    Parameters
    ----------
    m : int, optional
        The number of rows or clusters to draw; by default, all n. The draws are shrunk toward the
        estimate by ``sqrt(m / n)``.
    n_boot, interval, rng, n_jobs, progress
        See `Bootstrap`.

    Notes
    -----
    With m the number of times that each row is drawn, a replicate minimises

    .. math:: \sum_i m_i w_i \rho_\tau(y_i - x_i'b)

    References
    ----------
    Efron, B. (1979). Bootstrap methods: another look at the jackknife. *Annals of Statistics*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="xy").loc["income"].round(2).tolist()
    [0.49, 0.63]
    """

    m: int | None = None
    name: ClassVar[str] = "xy"
    supports_groups: ClassVar[bool] = True

    def _compute_scale(self, fit: Fit) -> float:
        fraction = self._get_sample_size(fit) / fit.dependence.count_units(fit.problem)
        return super()._compute_scale(fit) * float(np.sqrt(fraction))

    def _get_sample_size(self, fit: Fit) -> int:
        minimum = 2 if fit.n_groups else fit.X.shape[1]
        unit_count = fit.dependence.count_units(fit.problem)
        if self.m is not None and check_count(self.m, "m", minimum, 2**62) > unit_count:
            label = fit.dependence.unit_label
            raise InputError(f"m = {self.m} is more than the {unit_count} {label} in the sample.")
        return self.m or unit_count

    def perturb(self, fit: Fit, rng: np.random.Generator, size: int) -> Iterator[Perturbation]:
        """Draw each row's frequency."""
        counts = fit.dependence.resample_units(fit.problem, rng, size, self._get_sample_size(fit))
        counts[:, np.flatnonzero(fit.leverage > UNIT_LEVERAGE_THRESHOLD)] = 1
        return repeat(Perturbation(counts), len(fit.solutions))


@dataclass(frozen=True, kw_only=True)
class WXY(Bootstrap):
    r"""Refit with a standard exponential weight on each row or cluster (Bose and Chatterjee, 2003).

    No row has zero weight, so rare levels cause no failures. With ``survey``, the weights are
    the design's: Rao and Wu's rescaled bootstrap, or the given replicate weights.

    Parameters
    ----------
    exact : bool, default False
        Refit every draw exactly. By default, the draws of a wide model or of one with absorbed
        effects are approximate, if a check in the run shows that to be accurate.
    n_boot, interval, rng, n_jobs, progress
        See `Bootstrap`.

    Notes
    -----
    With independent standard exponential m, a replicate minimises

    .. math:: \sum_i m_i w_i \rho_\tau(y_i - x_i'b)

    References
    ----------
    Bose, A. and Chatterjee, S. (2003). Generalized bootstrap for estimators of minimizers of convex
    functions. *Journal of Statistical Planning and Inference*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="wxy").loc["income"].round(2).tolist()
    [0.49, 0.63]
    """

    exact: bool = False
    name: ClassVar[str] = "wxy"
    supports_groups: ClassVar[bool] = True
    supports_effects: ClassVar[bool] = True
    supports_survey: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.exact, "value of exact", (True, False))

    def perturb(self, fit: Fit, rng: np.random.Generator, size: int) -> Iterator[Perturbation]:
        """Draw the weights; those of a repeated row sum to a gamma variable."""
        counts = fit.dependence.draw_replicate_weights(fit.problem, rng, size)
        return repeat(Perturbation(counts), len(fit.solutions))

    def _create_refitters(self, fit: Fit) -> list[RefitterProtocol]:
        return create_refitters(fit.solutions, reweighting=True)

    def _draw_counts(self, fit: Fit, seed: int, draws: range) -> Array:
        """Use one stream per draw, so that exact and approximate draws share weights."""
        perturbations = (next(self.perturb(fit, _parallel.create_rng(seed, b), 1)) for b in draws)
        return np.vstack([np.asarray(perturbation.counts) for perturbation in perturbations])

    def _draw_perturbations(self, fit: Fit, seed: int, block: range) -> Iterable[Perturbation]:
        if not approximate.should_approximate(fit):
            return super()._draw_perturbations(fit, seed, block)
        return repeat(Perturbation(self._draw_counts(fit, seed, block)), len(fit.solutions))

    def _run_replicates(self, fit: Fit, seed: int) -> Inference:
        if isinstance(fit.dependence, ReplicateSurvey):
            return run_given_replicates(self, fit, fit.dependence)
        if not (fit.is_linear_program and approximate.should_approximate(fit)):
            return super()._run_replicates(fit, seed)
        draw_counts = partial(self._draw_counts, fit, seed)
        sampler = approximate.ApproximateSampler(
            draw_counts, self.n_boot, self.n_jobs, self.progress
        )
        with _parallel.single_threaded_blas:
            if self.exact or (approximation := sampler.compute_changes(fit)) is None:
                return super()._run_replicates(fit, seed)
        changes, count = approximation
        result = self._build_inference(fit, changes * self._compute_scale(fit), joint=True)
        refits = f"{count:,} approximate, {self.n_boot - count:,} exact"
        return replace(result, details=result.details | {"Refits": refits})


@dataclass(frozen=True, kw_only=True)
class Boot(WXY):
    r"""The default: the draws of `WXY`, with degrees of freedom from the effective sample size.

    It does not assume that the true quantile is linear, or that weights are unrelated to y.
    Standard errors are the draws' root mean square about the estimate. Each coefficient, contrast
    or prediction has its own degrees of freedom for Student's t, from its effective number of rows
    or clusters and from the number of draws. Percentile intervals are widened to match.

    With many absorbed effects, the estimated bias b is allowed for too: ``b b'`` is added to the
    covariance, so that a standard error is a root mean squared error. Intervals and tests are
    centred up to halfway to the corrected estimates or, with a lagged response, on them. The levels
    of an absorbed factor are resampled whole if the scores show dependence within them.

    Parameters
    ----------
    exact
        See `WXY`.
    n_boot, interval, rng, n_jobs, progress
        See `Bootstrap`.

    Notes
    -----
    For B draws, the covariance is

    .. math:: V = \frac{1}{B} \sum_k (b^*_k - b)(b^*_k - b)'

    The degrees of freedom are specific to qrci: they use Satterthwaite's effective number of
    units, with constants that were calibrated by simulation.

    References
    ----------
    Bose, A. and Chatterjee, S. (2003). Generalized bootstrap for estimators of minimizers of convex
    functions. *Journal of Statistical Planning and Inference*.

    Satterthwaite, F. E. (1946). An approximate distribution of estimates of variance components.
    *Biometrics Bulletin*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="boot").loc["income"].round(2).tolist()
    [0.48, 0.64]
    """

    name: ClassVar[str] = "boot"
    allows_for_bias: ClassVar[bool] = True

    def _compute_root(self, changes: Array) -> Array:
        return np.asarray(changes / np.sqrt(len(changes)))

    def _build_inference(
        self, fit: Fit, changes: Array, *, joint: bool, cautions: tuple[str, ...] = ()
    ) -> Inference:
        design = fit.problem.design
        for k, solution in enumerate(fit.solutions):
            if (inflation := fit.dependence.compute_inflation(solution)) is not None:
                changes[:, k] = design.to_coefficients(design.to_steps(changes[:, k]) * inflation)
        return super()._build_inference(fit, changes, joint=joint, cautions=cautions)

    def compute(self, fit: Fit) -> Inference:
        """Return the bootstrap's draws and their covariance, for every tau of ``fit``."""
        return replace(super().compute(fit), freedom=SatterthwaiteDegreesOfFreedom(fit))


@dataclass(frozen=True, kw_only=True)
class PWY(Bootstrap):
    r"""Resample the estimating equation, which is pivotal (Parzen, Wei and Ying, 1994).

    Parameters
    ----------
    n_boot, interval, rng, n_jobs, progress
        See `Bootstrap`.

    Notes
    -----
    With independent uniform U, a replicate minimises

    .. math:: \sum_i w_i \rho_\tau(y_i - x_i'b) + b' \sum_i w_i x_i (\tau - 1\{U_i < \tau\})

    The linear term enters directly, and not as a distant pseudo-observation, so an unbounded
    replicate is detected and counted.

    References
    ----------
    Parzen, M. I., Wei, L. J. and Ying, Z. (1994). A resampling method based on pivotal estimating
    functions. *Biometrika*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="pwy").loc["income"].round(2).tolist()
    [0.49, 0.63]
    """

    name: ClassVar[str] = "pwy"
    supports_any_estimator: ClassVar[bool] = False
    assumes_model: ClassVar[bool] = True

    def perturb(self, fit: Fit, rng: np.random.Generator, size: int) -> Iterator[Perturbation]:
        """Draw the scores ``tau - Bernoulli(tau)``."""
        for tau, below in zip(fit.taus, _draw_counts_below_taus(fit, rng, size), strict=True):
            yield Perturbation(scores=np.subtract(tau * fit.counts, below, out=below))


@dataclass(frozen=True, kw_only=True)
class Cluster(Bootstrap):
    r"""The wild gradient bootstrap for clustered rows (Hagemann, 2017).

    Parameters
    ----------
    n_boot, interval, rng, n_jobs, progress
        See `Bootstrap`.

    Notes
    -----
    With S the clusters' sums of ``w psi x`` at the fit, and Mammen's two-point multipliers m, a
    replicate minimises

    .. math:: \sum_i w_i \rho_\tau(y_i - x_i'b) + b' \sum_g m_g S_g

    References
    ----------
    Hagemann, A. (2017). Cluster-robust bootstrap inference in quantile regression models. *Journal
    of the American Statistical Association*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel, groups=engel.index // 5)
    >>> model.fit(0.5).conf_int(se="cluster").loc["income"].round(2).tolist()
    [0.48, 0.64]
    """

    name: ClassVar[str] = "cluster"
    supports_any_estimator: ClassVar[bool] = False
    supports_groups: ClassVar[bool] = True

    def compute(self, fit: Fit) -> Inference:
        """Return the bootstrap's draws and their covariance, for every tau of ``fit``."""
        if fit.groups is None:
            raise InferenceError(
                "se='cluster' requires a model with groups=; got groups=None. Use se='boot'."
            )
        return super().compute(fit)

    def perturb(self, fit: Fit, rng: np.random.Generator, size: int) -> Iterator[Perturbation]:
        """Multiply each cluster's score by Mammen's two-point variable."""
        root = np.sqrt(5)
        is_low = rng.random((size, fit.n_groups)) < (root + 1) / (2 * root)
        multipliers = np.where(is_low, 1 - root, 1 + root) / 2
        for scores in fit.cluster_scores:
            yield Perturbation(linear=np.einsum("bg,jg->bj", multipliers, scores))


@dataclass(frozen=True, kw_only=True)
class Wild(Bootstrap):
    r"""The wild bootstrap for a fixed design (Feng, He and Hu, 2011).

    Each residual r, enlarged for its leverage, becomes ``-2 tau |r|`` with probability tau, and
    otherwise ``2 (1 - tau) |r|``.

    Parameters
    ----------
    n_boot, interval, rng, n_jobs, progress
        See `Bootstrap`.

    Notes
    -----
    With h a row's leverage and f the residuals' density at 0, the enlarged residual is

    .. math:: r_i + h_i \psi_i / f

    References
    ----------
    Feng, X., He, X. and Hu, J. (2011). Wild bootstrap for quantile regression. *Biometrika*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="wild").loc["income"].round(2).tolist()
    [0.5, 0.62]
    """

    name: ClassVar[str] = "wild"
    supports_any_estimator: ClassVar[bool] = False
    assumes_model: ClassVar[bool] = True

    def compute(self, fit: Fit) -> Inference:
        """Return the bootstrap's draws and their covariance, for every tau of ``fit``."""
        result = super().compute(fit)
        return replace(result, cautions=result.cautions + get_pooling_warnings(fit.problem))

    def _create_refitters(self, fit: Fit) -> list[RefitterProtocol]:
        """List each row twice, once with each outcome, so that a replicate only chooses counts."""
        X, y, weights = (np.concatenate([a, a]) for a in (fit.X, fit.y, fit.weights))
        rows = NormalizedDesign(Problem(X, y, weights, np.tile(fit.counts, 2)))
        tau_refitters = list[RefitterProtocol]()
        leverage = fit.leverage / fit.counts
        for solution in fit.solutions:
            tau = solution.tau
            correction = leverage / estimate_density_at_zero(solution)
            magnitude = np.abs(
                solution.compute_residuals() + correction * solution.compute_dual() / fit.weights
            )
            residuals = np.concatenate([-2 * tau * magnitude, 2 * (1 - tau) * magnitude])
            expected = np.concatenate([tau * fit.counts, (1 - tau) * fit.counts])
            tau_refitters.append(Refitter(rows, residuals, tau, expected))
        return tau_refitters

    def perturb(self, fit: Fit, rng: np.random.Generator, size: int) -> Iterator[Perturbation]:
        """Draw each row's counts of negative and of positive residuals."""
        for below in _draw_counts_below_taus(fit, rng, size):
            yield Perturbation(np.hstack([below, fit.counts - below]))
