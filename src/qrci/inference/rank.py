"""Intervals that invert the rank score test.

The profile loss of a coefficient is convex and piecewise linear, and its slope is the rank score
statistic. With ``P(t)`` the minimum loss when the coefficient is t, and s the score's standard
deviation, the test accepts t while ``|P'(t)| < kappa = c s``, for a critical value c. So the upper
limit minimizes ``P(t) - kappa t``, which is one refit with a linear term. The minimizer is a
breakpoint t_K of P. quantreg's interpolation needs the previous one, and P's one-sided slopes:

    t_(K-1) + (t_K - t_(K-1)) (kappa - P'(t_K-)) / (P'(t_K+) - P'(t_K-))
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
from scipy.special import stdtrit

from qrci import _parallel
from qrci._estimators import density
from qrci._estimators.fit import Fit
from qrci._solver import Design, Solution
from qrci._solver.refit import profile
from qrci._solver.refit.refitters import NormalizedDesign, Refitter, choose_block_size
from qrci._typing import Array
from qrci._validation import check_choice
from qrci.errors import emit_warning
from qrci.inference.base import Inference
from qrci.inference.diagnostics import POINT_MASS_REASON
from qrci.inference.hypothesis_tests import nested
from qrci.inference.runner import require_linear_program
from qrci.inference.sandwich import compute_inverse_hessian


@dataclass(frozen=True, kw_only=True)
class RIID:
    r"""Rank score intervals for identically distributed errors (Koenker, 1994).

    It gives intervals and p-values but no standard errors. An unbounded limit is infinite.

    Parameters
    ----------
    interpolate : bool, default False
        By default the test is inverted exactly. True interpolates within the last step that it
        accepts, as quantreg does. That shortens the interval, so that it may disagree with its
        p-value, and undercovers on integer responses. A model with one column is never
        interpolated: its limits are order statistics.
    n_jobs, progress
        See `Bootstrap`.

    Notes
    -----
    Let a be the rank scores of the fit with coefficient j fixed at t, and z that column minus its
    projection on the others. The interval contains every t for which

    .. math:: |z'a| \le t_{1 - \alpha / 2, n - p} \sqrt{\tau (1 - \tau) z'z}

    References
    ----------
    Koenker, R. (1994). Confidence intervals for regression quantiles. In *Asymptotic Statistics*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="riid").loc["income"].round(2).tolist()
    [0.48, 0.61]
    """

    interpolate: bool = False
    n_jobs: int | None = None
    progress: bool | None = None
    name: ClassVar[str] = "riid"
    assumes_model: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice(self.interpolate, "interpolate", (True, False))
        _parallel.check_jobs(self.n_jobs)

    def inverse_hessian(self, fit: Fit, solution: Solution) -> Array | None:
        """Return the inverse of H at ``solution``, or None if H is assumed proportional to J."""
        return None

    def compute(self, fit: Fit) -> Inference:
        """Return an inference that computes its intervals on demand, for each level."""
        require_linear_program(self, fit)
        inverses = (self.inverse_hessian(fit, solution) for solution in fit.solutions)
        unit_contrasts = np.eye(fit.X.shape[1])[:, None]
        directions = np.array(
            [nested.compute_score_directions(fit, unit_contrasts, inverse) for inverse in inverses]
        )
        limit_kind = "interpolated" if self.interpolate and fit.X.shape[1] > 1 else "exact"
        details = {"Interval ends": limit_kind}
        return _RankInference(fit, None, details=details, method=self, directions=directions)


@dataclass(frozen=True, kw_only=True)
class RNID(RIID):
    """Rank score intervals that allow heteroscedasticity (Koenker and Machado, 1999).

    Parameters
    ----------
    bandwidth : {"hall-sheather", "bofinger"}
        The rule for the densities, which are those of `NID`.
    interpolate, n_jobs, progress
        See `RIID`.

    Notes
    -----
    As for `RIID`, with the projection weighted by the densities. Those come from the full fit.

    References
    ----------
    Koenker, R. and Machado, J. A. F. (1999). Goodness of fit and related inference processes for
    quantile regression. *Journal of the American Statistical Association*.

    Hendricks, W. and Koenker, R. (1992). Hierarchical spline models for conditional quantiles and
    the demand for electricity. *Journal of the American Statistical Association*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="rnid").loc["income"].round(2).tolist()
    [0.46, 0.62]
    """

    bandwidth: density.BandwidthRule = "hall-sheather"
    name: ClassVar[str] = "rnid"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.bandwidth, "bandwidth", density.BANDWIDTH_RULES)

    def inverse_hessian(self, fit: Fit, solution: Solution) -> Array | None:
        """Return the inverse of H, with the densities estimated at ``solution``."""
        densities = density.estimate_nid_densities(solution, self.bandwidth)
        return compute_inverse_hessian(fit, densities)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class _RankInference(Inference):
    """Intervals and p-values from the rank score test, computed on first use and cached."""

    method: RIID
    directions: Array
    _intervals: dict[float, Array] = field(default_factory=dict)

    def _compute_intervals(self, alpha: float) -> Array:
        fit, method, design = self.fit, self.method, self.fit.problem.design
        n, p = fit.X.shape
        # A restricted score lies along its coefficient's axis, at an angle to the test's.
        cosines = np.abs((self.directions[..., 0] * design.axes).sum(axis=-1))
        score_scales = np.sqrt(fit.taus * (1 - fit.taus))[:, None] / cosines
        slopes = -stdtrit(fit.df, alpha / 2) * score_scales
        rows = NormalizedDesign(fit.problem)
        refitters = [
            Refitter(rows, solution.compute_residuals(), solution.tau) for solution in fit.solutions
        ]
        interpolate = method.interpolate and p > 1
        job = partial(_compute_limit_offsets, refitters, design, slopes, interpolate)
        blocks = _parallel.split_range(p, choose_block_size(n, p) // 2)
        tasks = [(k, block) for k in range(len(slopes)) for block in blocks]
        block_offsets = _parallel.run_tasks(
            job, tasks, method.n_jobs, method.progress, "rank intervals"
        )
        offsets = np.vstack(block_offsets).reshape(-1, p, 2)
        limits = fit.coef[..., None] + offsets
        # On integer responses a limit is often 0, which rounding error must not exclude.
        return np.where(np.abs(limits) < 1e-11 * np.abs(offsets), 0, limits)

    def conf_int(self, alpha: float) -> Array:
        if alpha not in self._intervals:
            self._intervals[alpha] = self._compute_intervals(alpha)
        limits = self._intervals[alpha]
        is_missing = self.missing()
        if (is_degenerate := (limits[..., 0] == limits[..., 1]) & ~is_missing).any():
            count = is_degenerate.sum()
            emit_warning(f"{count} intervals have zero width, and are NaN: {POINT_MASS_REASON}.")
        return np.where((is_missing | is_degenerate)[..., None], np.nan, limits)

    @cached_property
    def _pvalues(self) -> Array:
        job = partial(_test_zero_coefficient, self.fit, self.directions)
        shape = self.fit.coef.shape
        pvalues = _parallel.run_tasks(
            job, list(np.ndindex(shape)), 1, self.method.progress, "rank tests"
        )
        return np.reshape(pvalues, shape)

    def pvalues(self) -> Array:
        return np.where(self.missing(), np.nan, self._pvalues)


def _test_zero_coefficient(fit: Fit, directions: Array, task: tuple[int, ...]) -> float:
    k, j = task
    solution = fit.solutions[k]
    restricted = nested.fit_restricted_model(solution, np.delete(fit.X, j, axis=1))
    score = nested.compute_restricted_score(solution, restricted)
    return nested.run_rank_test(fit, solution.tau, score, directions[k, j]).pvalue


def _compute_limit_offsets(
    refitters: list[Refitter],
    design: Design,
    slopes: Array,
    interpolate: bool,
    task: tuple[int, range],
) -> Array:
    """Return the confidence limits minus the estimates, for a block of coefficients at one tau."""
    k, block = task
    refitter = refitters[k]
    columns = np.repeat(block, 2)
    signs = np.tile([-1, 1], len(block))
    directions = design.axes[columns] * signs[:, None]
    critical_slopes = slopes[k, columns]
    distances, slope_ranges = profile.solve_at_slopes(refitter, directions, critical_slopes)
    interior = np.flatnonzero(np.isfinite(distances) & (distances > 0))
    if interpolate and len(interior):
        left_slopes, right_slopes, previous = profile.find_breakpoint_slopes(
            refitter, directions[interior], distances[interior], slope_ranges[interior]
        )
        jumps = np.maximum(right_slopes - left_slopes, profile.SLOPE_RESOLUTION)
        fractions = np.clip((critical_slopes[interior] - left_slopes) / jumps, 0, 1)
        distances[interior] = previous + (distances[interior] - previous) * fractions
    column_scales = design.coefficient_scales[columns]
    return np.asarray((signs * distances * column_scales).reshape(-1, 2))
