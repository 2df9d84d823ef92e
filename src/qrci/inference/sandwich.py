"""Sandwich covariances: each method supplies densities, and the base class does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from qrci._estimators import density
from qrci._estimators.fit import Fit
from qrci._estimators.sandwich_core import invert_hessian
from qrci._solver.design import UNIT_LEVERAGE_THRESHOLD
from qrci._typing import Array
from qrci._validation import check_choice
from qrci.errors import InferenceError
from qrci.inference.base import Inference
from qrci.inference.contrasts import Gap
from qrci.inference.runner import get_method_name, require_linear_program

_NO_DENSITY_REASON = (
    "the density cannot be estimated, because the rows near the quantile are too few or are tied "
    "on a point mass. Try se='boot'"
)
ZERO_DENSITIES_REASON = (
    "the density estimate is zero in over a third of the rows, so the standard errors may be far "
    "too small. Use the default, se='boot'"
)
# With fewer rows than this per coefficient, nid's 95% intervals have a coverage of 50% to 90%.
MIN_SUPPORT = 5
LOW_SUPPORT_REASON = (
    "{} is unreliable: its density estimates use too few rows per coefficient, so the standard "
    "errors may be far too small. Use the default, se='boot'"
)


def compute_inverse_hessian(fit: Fit, densities: Array) -> tuple[Array, Array]:
    """Invert ``H = sum(counts * weights * densities * x x')``, whitened.

    Also returns the null directions of H, which only rows of zero density span. Those rows are
    assigned the mean density, which leaves the variance in every other direction unchanged.
    """
    design = fit.problem.design
    zero_rows = np.flatnonzero(densities == 0)
    null_directions = np.empty((fit.X.shape[1], 0))
    if fit.leverage[zero_rows].sum() > UNIT_LEVERAGE_THRESHOLD:
        null_directions = design.find_exclusive_directions(zero_rows)
    if null_directions.size:
        null_space = Gap(0, _NO_DENSITY_REASON, null_directions, share=1e-12)
        rows = zero_rows[null_space.hits(design.whiten(fit.X[zero_rows]))]
        densities = densities.copy()
        densities[rows] = (np.mean(densities / fit.weights) or 1.0) * fit.weights[rows]
    if (residualized := design.project_out_effects(densities)) is None:
        H = design.compute_gram(densities)
    else:
        H = (residualized.T * design.apply_weights(densities)) @ residualized
    return invert_hessian(H), null_directions


def _compute_meat_factors(fit: Fit, densities: list[Array]) -> Iterable[Array]:
    """Return a whitened factor of the sandwich's meat at each tau, without the coupling.

    With absorbed effects, the columns are residuals from a projection on the effects. It is
    weighted by the densities, so it differs between taus.
    """
    design, K = fit.problem.design, len(densities)
    factor_meat = fit.dependence.aggregate_scores
    duals = (design.apply_weights(solution.compute_dual()) for solution in fit.solutions)
    if not fit.problem.levels:
        if fit.groups is None:
            return [np.eye(fit.X.shape[1])] * K
        return [design.whiten(factor_meat(psi * x for x in fit.X.T).T).T for psi in duals]
    residualized = (np.asarray(design.project_out_effects(f)).T for f in densities)
    if fit.groups is not None:
        return [
            factor_meat(psi * x for x in columns)
            for columns, psi in zip(residualized, duals, strict=True)
        ]
    stacked = np.vstack(list(residualized)) * (fit.weights * np.sqrt(fit.counts))
    eigenvalues, eigenvectors = np.linalg.eigh(stacked @ stacked.T)
    return np.split(eigenvectors * np.sqrt(eigenvalues.clip(0)), K)


@dataclass(frozen=True)
class Sandwich(ABC):
    """Base class of the covariances ``(min(s, t) - s t) inv(H_s) J inv(H_t)`` between taus s, t.

    A subclass supplies `densities`. With groups, the meat J is the sum of the outer products of
    the G clusters' scores, times ``G / (G - 1)``. With ``time``, it is Newey and West's estimate,
    and with ``survey``, the design's variance of the total score.

    Parameters
    ----------
    bandwidth : {"hall-sheather", "bofinger"}
        The rule for the width h of the range of quantiles over which densities are estimated.
    """

    bandwidth: density.BandwidthRule = "hall-sheather"
    supports_groups: ClassVar[bool] = True
    supports_effects: ClassVar[bool] = True
    supports_survey: ClassVar[bool] = True
    assumes_model: ClassVar[bool] = True
    # The information that this method extracts from the rows within tau +/- h, relative to nid,
    # which takes a reciprocal in each row. Calibrated by simulation.
    _relative_efficiency: ClassVar[float] = 4
    _pools_residuals: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice(self.bandwidth, "bandwidth", density.BANDWIDTH_RULES)

    @property
    def _halves_bandwidth(self) -> bool:
        return True

    @abstractmethod
    def densities(self, fit: Fit, k: int) -> Array:
        """Return the density of each row's response at its quantile, for the k-th tau."""

    def _compute_valid_densities(self, fit: Fit, k: int) -> Array:
        densities = np.asarray(self.densities(fit, k), dtype=float)
        if densities.shape != fit.y.shape or not 0 <= densities.min() <= densities.max() < np.inf:
            is_valid = np.isfinite(densities) & (densities >= 0)
            raise InferenceError(
                f"densities must return finite, non-negative values of shape {fit.y.shape}; got "
                f"shape {densities.shape} with {np.count_nonzero(~is_valid)} invalid values."
            )
        return densities

    def compute(self, fit: Fit) -> Inference:
        """Return the sandwich for every tau of ``fit``."""
        require_linear_program(self, fit)
        taus, design = fit.taus, fit.problem.design
        densities = [self._compute_valid_densities(fit, k) for k in range(len(taus))]
        roots, gaps = [], []
        for k, meat_factor in enumerate(_compute_meat_factors(fit, densities)):
            inverse, null_directions = compute_inverse_hessian(fit, densities[k])
            roots.append(design.to_coefficients((inverse @ meat_factor).T).T)
            if null_directions.size:
                gaps.append(Gap(k, _NO_DENSITY_REASON, null_directions))
        zero_counts = [int(fit.counts[f == 0].sum()) for f in densities]
        bandwidths = [
            density.compute_bandwidth(fit.nobs, tau, self.bandwidth, halve=self._halves_bandwidth)
            for tau in taus
        ]
        support = self._relative_efficiency * 2 * np.array(bandwidths) * fit.nobs / design.rank
        details = {"Bandwidth": f"{_format_range(bandwidths, '.4g')} ({self.bandwidth.title()})"}
        if any(zero_counts):
            details["Rows of zero density"] = _format_range(zero_counts, ",")
        reason = LOW_SUPPORT_REASON.format(get_method_name(self))
        doubts = [Gap(k, reason) for k, count in enumerate(support) if count < MIN_SUPPORT]
        reason = ZERO_DENSITIES_REASON
        doubts += [Gap(k, reason) for k, count in enumerate(zero_counts) if count > fit.nobs / 3]
        return Inference(
            fit,
            np.array(roots),
            fit.dependence.compute_tau_coupling(taus),
            details=details,
            cautions=density.get_pooling_warnings(fit.problem) if self._pools_residuals else (),
            gaps=tuple(gaps),
            doubts=tuple(doubts),
            support=support,
        )


def _format_range(values: list[float] | list[int], format_spec: str) -> str:
    lower, upper = format(min(values), format_spec), format(max(values), format_spec)
    return lower if lower == upper else f"{lower} to {upper}"


@dataclass(frozen=True)
class IID(Sandwich):
    r"""The sandwich for independent, identically distributed errors (Koenker and Bassett, 1978).

    All rows share one density, so the intervals are invalid under heteroscedasticity.

    Parameters
    ----------
    bandwidth : {"hall-sheather", "bofinger"}
    sparsity : {"residuals", "fitted"}
        "residuals" is quantreg's estimate, from the residuals nearest zero. "fitted" is Stata's,
        ``mean(x)'(b(tau + h) - b(tau - h)) / 2h``.

    Notes
    -----
    With s the sparsity, or the reciprocal of the errors' density at their quantile, and J as on the
    page of methods,

    .. math:: V = \tau (1 - \tau) s^2 J^{-1}

    References
    ----------
    Koenker, R. and Bassett, G. (1978). Regression quantiles. *Econometrica*.

    Hall, P. and Sheather, S. J. (1988). On the distribution of a studentized quantile. *Journal of
    the Royal Statistical Society B*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="iid").loc["income"].round(2).tolist()
    [0.54, 0.58]
    """

    sparsity: Literal["residuals", "fitted"] = "residuals"
    name: ClassVar[str] = "iid"
    supports_groups: ClassVar[bool] = False
    _pools_residuals: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.sparsity, "sparsity", ("residuals", "fitted"))

    @property
    def _halves_bandwidth(self) -> bool:
        return self.sparsity == "fitted"

    def densities(self, fit: Fit, k: int) -> Array:
        """Return the common density of the weighted residuals, in the units of each response."""
        is_fitted = self.sparsity == "fitted"
        estimate = (
            density.estimate_fitted_sparsity if is_fitted else density.estimate_residual_sparsity
        )
        return fit.weights / (estimate(fit.solutions[k], self.bandwidth) or np.inf)


@dataclass(frozen=True)
class NID(Sandwich):
    r"""Densities from the fits at ``tau - h`` and ``tau + h`` (Hendricks and Koenker, 1992).

    Parameters
    ----------
    bandwidth : {"hall-sheather", "bofinger"}

    Notes
    -----
    The density of row i is

    .. math:: f_i = 2 h / x_i'(b(\tau + h) - b(\tau - h))

    It is 0 where the two fits coincide or cross. No constant is subtracted from the denominator,
    so the standard errors are equivariant to the units of y.

    References
    ----------
    Hendricks, W. and Koenker, R. (1992). Hierarchical spline models for conditional quantiles and
    the demand for electricity. *Journal of the American Statistical Association*.

    Hall, P. and Sheather, S. J. (1988). On the distribution of a studentized quantile. *Journal of
    the Royal Statistical Society B*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="nid").loc["income"].round(2).tolist()
    [0.5, 0.62]
    """

    name: ClassVar[str] = "nid"
    _relative_efficiency: ClassVar[float] = 1

    def densities(self, fit: Fit, k: int) -> Array:
        """Return ``2 h / x'(b(tau + h) - b(tau - h))``, or 0 where the two fits cross."""
        return density.estimate_nid_densities(fit.solutions[k], self.bandwidth)


@dataclass(frozen=True)
class Ker(Sandwich):
    r"""Densities from a Gaussian kernel on the residuals (Powell, 1991).

    Parameters
    ----------
    bandwidth : {"hall-sheather", "bofinger"}

    Notes
    -----
    With r the residuals, and s the minimum of their standard deviation and their interquartile
    range over 1.34,

    .. math:: f_i = \phi(r_i / c) / c, \quad c = s (\Phi^{-1}(\tau + h) - \Phi^{-1}(\tau - h))

    References
    ----------
    Powell, J. L. (1991). Estimation of monotonic regression models under quantile restrictions. In
    *Nonparametric and Semiparametric Methods in Econometrics and Statistics*.

    Hall, P. and Sheather, S. J. (1988). On the distribution of a studentized quantile. *Journal of
    the Royal Statistical Society B*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="ker").loc["income"].round(2).tolist()
    [0.49, 0.63]
    """

    name: ClassVar[str] = "ker"
    _pools_residuals: ClassVar[bool] = True

    def densities(self, fit: Fit, k: int) -> Array:
        """Return the kernel at each residual."""
        return density.estimate_kernel_densities(fit.solutions[k], self.bandwidth)
