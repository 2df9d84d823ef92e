"""The base classes of the bootstraps: blocks of replicates, their failures, and the covariance."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from qrci import _parallel
from qrci._estimators.fit import Fit
from qrci._solver.refit.refitters import RefitterProtocol, choose_block_size, create_refitters
from qrci._solver.status import SINGULAR, SOLVED, UNBOUNDED
from qrci._typing import Array, Seed
from qrci._validation import MAX_CELLS, check_choice, check_count, check_size
from qrci.errors import InferenceError
from qrci.inference.base import Inference
from qrci.inference.unbounded_draws import replace_unbounded_draws

# The status of a replicate for which an estimator's ``refit`` returned NaN.
_REFIT_FAILED = -1
_FAILURE_DESCRIPTIONS = {
    _REFIT_FAILED: "had no finite estimate when the estimator was refitted, and were excluded, "
    "which may shorten the intervals",
    SINGULAR: "had a singular design, and were excluded. se='boot' keeps every row",
    UNBOUNDED: "had no finite solution, and were excluded, which shortens the intervals. "
    "se='boot' always has one",
}


class DefaultCount(int):
    """The default of ``n_boot``, as distinct from the same number passed by the user."""


_DEFAULT_DRAW_COUNT = DefaultCount(999)


class Perturbation(NamedTuple):
    """B replicates of ``sum(counts * weights * rho(y - X @ b)) + linear @ b``, to be minimised.

    Set at least one attribute. The linear terms from ``scores`` and ``linear`` are summed.

    Attributes
    ----------
    counts : ndarray of shape (B, n), optional
        Non-negative weights that replace ``fit.counts``.
    scores : ndarray of shape (B, n), optional
        Define the linear term ``sum(scores * weights * x)``.
    linear : ndarray of shape (B, p), optional
        The linear term itself.
    """

    counts: Array | None = None
    scores: Array | None = None
    linear: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Resampler:
    """The options of every method that keeps draws; see `Bootstrap`."""

    n_boot: int = _DEFAULT_DRAW_COUNT
    interval: Literal["normal", "percentile"] = "normal"
    rng: Seed = None
    n_jobs: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        check_count(self.n_boot, "n_boot", minimum=2)
        check_choice(self.interval, "interval", ("normal", "percentile"))
        _parallel.check_jobs(self.n_jobs)

    def _check_size(self, fit: Fit) -> None:
        description = "bootstrap coefficients (n_boot times taus times columns)"
        check_size(self.n_boot * fit.coef.size, MAX_CELLS // 4, description, "Lower n_boot.")

    def _compute_root(self, changes: Array) -> Array:
        """Scale the replicates so that their sum of squares is the covariance."""
        return np.asarray((changes - changes.mean(axis=0)) / np.sqrt(len(changes) - 1))

    def _build_inference(
        self, fit: Fit, changes: Array, *, joint: bool, cautions: tuple[str, ...] = ()
    ) -> Inference:
        """Build an inference from the replicates' changes to the coefficients."""
        root = np.moveaxis(self._compute_root(changes), 0, -1)
        total = f" of {self.n_boot:,}" if len(changes) < self.n_boot else ""
        details = {"Draws": f"{len(changes):,}{total}", "Seed": _describe_seed(self.rng)}
        return Inference(
            fit,
            root,
            np.ones((len(root),) * 2) if joint else None,
            draws=fit.coef + changes,
            percentile=self.interval == "percentile",
            details=details | {"Interval": self.interval},
            cautions=cautions,
        )


@dataclass(frozen=True, kw_only=True)
class Bootstrap(Resampler, ABC):
    """Base class of the bootstraps that refit a perturbed problem. A subclass supplies `perturb`.

    With G clusters, the draws are scaled about the estimate by ``sqrt(G / (G - 1))``. A subclass
    that perturbs only ``counts``, equally for all taus, also serves `Fit.from_estimate`.

    Parameters
    ----------
    n_boot : int, default 999
        The number of replicates.
    interval : {"normal", "percentile"}
        Intervals and p-values from the standard error and Student's t, or from the
        quantiles of the draws.
    rng : int, SeedSequence or Generator, optional
        The source of randomness. The default is the seed 0.
    n_jobs : int, optional
        The number of threads; by default, the cores available. It does not affect the result.
    progress : bool, optional
        Whether to show a progress bar; by default, after two seconds in a terminal or notebook.
    """

    supports_groups: ClassVar[bool] = False
    supports_any_estimator: ClassVar[bool] = True

    @abstractmethod
    def perturb(self, fit: Fit, rng: np.random.Generator, size: int) -> Iterable[Perturbation]:
        """Yield ``size`` replicates for each tau in turn, all from the same random numbers."""

    def _create_refitters(self, fit: Fit) -> list[RefitterProtocol]:
        return create_refitters(fit.solutions)

    def _compute_scale(self, fit: Fit) -> float:
        """Return the factor that scales the replicates' spread to that of the estimate."""
        return float(np.sqrt(fit.dependence.variance_scale))

    def _draw_perturbations(self, fit: Fit, seed: int, block: range) -> Iterable[Perturbation]:
        return self.perturb(fit, _parallel.create_rng(seed, block.start), len(block))

    def _refit_block(
        self, fit: Fit, refitters: list[RefitterProtocol], seed: int, block: range
    ) -> tuple[Array, Array]:
        results, B, p = [], len(block), fit.X.shape[1]
        perturbations = self._draw_perturbations(fit, seed, block)
        for refitter, (counts, scores, linear) in zip(refitters, perturbations, strict=True):
            counts = _validate_field(counts, "counts", B, refitter.row_count, minimum=0)
            scores = _validate_field(scores, "scores", B, refitter.row_count)
            linear = _validate_field(linear, "linear", B, p)
            results.append(refitter.compute_coef_changes(counts, scores, linear))
        changes, status = zip(*results, strict=True)
        return np.stack(changes, axis=1), np.max(status, axis=0)

    def _refit_estimator_block(self, fit: Fit, seed: int, block: range) -> tuple[Array, Array]:
        """Return a block's coefficient changes and statuses, by one call of the fit's ``refit``."""
        first, *others = perturbations = list(self._draw_perturbations(fit, seed, block))
        if any(scores is not None or linear is not None for _, scores, linear in perturbations):
            raise InferenceError(
                "Perturbation.scores and Perturbation.linear require the linear quantile "
                "regression estimator; this estimator accepts only Perturbation.counts."
            )
        counts = _validate_field(first.counts, "counts", len(block), len(fit.y), minimum=0)
        if (
            counts is None
            or len(perturbations) != len(fit.solutions)
            or not all(p is first or np.array_equal(np.asarray(p.counts), counts) for p in others)
        ):
            raise InferenceError(
                "This estimator refits all taus jointly, so perturb must return the same "
                f"Perturbation.counts for each of the {len(fit.solutions)} taus."
            )
        changes = fit.compute_refit_changes(counts)
        return changes, np.where(np.isnan(changes).any(axis=(1, 2)), _REFIT_FAILED, SOLVED)

    def compute(self, fit: Fit) -> Inference:
        """Return the bootstrap's draws and their covariance, for every tau of ``fit``."""
        self._check_size(fit)
        return self._run_replicates(fit, _parallel.derive_seed(self.rng))

    def _run_replicates(self, fit: Fit, seed: int) -> Inference:
        if fit.is_linear_program:
            job = partial(self._refit_block, fit, self._create_refitters(fit), seed)
        else:
            job = partial(self._refit_estimator_block, fit, seed)
        block_size = choose_block_size(*fit.X.shape) if fit.problem.design.is_dense else 1
        tasks = _parallel.split_range(self.n_boot, block_size)
        results = _parallel.run_tasks(job, tasks, self.n_jobs, self.progress, "bootstrap")
        changes, status = (np.concatenate(part) for part in zip(*results, strict=True))
        cautions = tuple(
            f"{count:,} of {self.n_boot:,} resamples {description}."
            for code, description in _FAILURE_DESCRIPTIONS.items()
            if (count := np.count_nonzero(status == code))
        )
        changes = changes[status == SOLVED]
        if len(changes) < max(2, self.n_boot / 2):
            raise InferenceError(
                f"Only {len(changes):,} of n_boot={self.n_boot:,} resamples succeeded; at least "
                f"half, and at least 2, are required. {' '.join(cautions)}"
            )
        gaps, details = replace_unbounded_draws(fit, changes)
        result = self._build_inference(
            fit, changes * self._compute_scale(fit), joint=True, cautions=cautions
        )
        return replace(result, gaps=result.gaps + gaps, details=result.details | details)


def _describe_seed(rng: Seed) -> str:
    """Return the seed that reproduces the draws, or the type of ``rng``."""
    return str(rng or 0) if isinstance(rng, Integral | None) else f"from a {type(rng).__name__}"


def _validate_field(
    values: Array | None, name: str, size: int, width: int, minimum: float = -1e300
) -> Array | None:
    """Validate and convert a field of a `Perturbation`, since the kernel checks nothing."""
    if values is None:
        return None
    values = np.require(values, float, ["C", "W"])
    if values.shape != (size, width) or not minimum <= values.min() <= values.max() < np.inf:
        sign = " and non-negative" if minimum == 0 else ""
        raise InferenceError(
            f"Perturbation.{name} must be of shape {size, width}, finite{sign}; got shape "
            f"{values.shape}, with values from {values.min(initial=np.inf):g} to "
            f"{values.max(initial=-np.inf):g}."
        )
    return values
