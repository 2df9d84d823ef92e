"""The degrees of freedom of a contrast, from the effective number of units in its variance.

If unit g (a row or a cluster) has the share v_g of a variance, the effective unit count is
``k = 1 / sum(v_g**2)`` (Satterthwaite, 1946). Two such counts are computed, from the least-squares
influence ``c_i = l' inv(J) w_i x_i`` of each row on the contrast ``l' b``:

- From the design, ``v_i ~ c_i**2``. For a cluster, ``v_g ~ sum(c_i**2) + sum(c_i)**2``, as if its
  rows had a correlation near 1/2.
- From the observed scores, ``v_g ~ sum(c_i * psi_i)**2``, which reflects the few rows that a
  misspecified model or an extreme tau leaves on one side of the fit.

The first ignores the response, and the second is noisy, so their geometric mean is used.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from qrci import _parallel
from qrci._dependence.survey import Survey
from qrci._estimators.fit import Fit
from qrci._typing import Array

# Below this, Student's t makes a 95% interval over 13% longer than the normal does.
LOW_DF_THRESHOLD = 10
# Units with at most this leverage are pooled, with equal shares. Together they add at most this to
# 1 / k, which changes a 95% interval by under 0.6%.
_MAX_POOLED_LEVERAGE = 1 / 200
_BLOCK_CELLS = 2**17
# Calibrated by simulation, with the power of tau (1 - tau) in `compute_df`, to bring the coverage
# nearest 95% over `qrci.simulation.DESIGNS`. Clusters lose one degree of freedom to the fit, and
# one because exponential weights on G of them have (G - 1) / (G + 1) of the true variance.
_DF_PER_UNIT, _CLUSTER_DF_LOSS = 4 / 3, 2
# When all of a few rows lie on one side of the fit, the observed scores understate their variance.
# So below this design count, the df are capped in proportion to its square, down to a minimum.
_MAX_CAPPED_ROW_COUNT, _MIN_DF_CAP = 4, 1.5
# A level with c rows expected in the tail has at most this times c**2 degrees of freedom. In
# simulations with exponential errors, that raises the coverage at c = 1 from 84% to 93%.
_DF_PER_SQUARED_COUNT = 2
# With at most this share of its variance from a rare level, a contrast keeps its coverage.
MAX_RARE_SHARE = 0.25


class _VarianceShares(NamedTuple):
    """A whitened covariance ``total``, and the component of each unit that is not pooled.

    A unit's component is ``U' U`` for its rows U of ``factor``, which begin at ``starts``; without
    ``starts``, each unit has one row. ``repeats`` is each unit's frequency.
    """

    total: Array
    factor: Array
    repeats: Array
    pooled_count: float
    starts: Array | None = None

    def compute_effective_unit_count(self, directions: Array) -> Array:
        """Return k for each row of ``directions``."""
        k = np.empty(len(directions))
        components = self._flatten_components(len(directions))
        width = len(self.factor) if components is None else sum(components.shape)
        for span in _parallel.split_range(len(directions), _BLOCK_CELLS // (width + 1) + 16):
            block = slice(span.start, span.stop)
            a = directions[block]
            if components is not None:
                v = (a[:, :, None] * a[:, None]).reshape(len(a), -1) @ components.T
            else:
                v = (a @ self.factor.T) ** 2
                v = v if self.starts is None else np.add.reduceat(v, self.starts, axis=1)
            # Where the variance is zero, rounding can leave it below the sum of its components.
            variance = np.maximum(((a @ self.total) * a).sum(axis=1), v.sum(axis=1))
            v /= variance.clip(1e-300)[:, None]
            pooled_share = 1 - v.sum(axis=1)
            k[block] = 1 / (v**2 @ (1 / self.repeats) + pooled_share**2 / max(self.pooled_count, 1))
        return k

    def _flatten_components(self, direction_count: int) -> Array | None:
        """Return each cluster's flattened component, if that is faster for ``direction_count``."""
        if self.starts is None or direction_count <= 10 * len(self.total):
            return None
        return np.array([(U.T @ U).ravel() for U in np.split(self.factor, self.starts[1:])])


def find_indicator_levels(fit: Fit) -> tuple[Array, Array]:
    """Return each indicator column's whitened unit step, and the count of its rarer value."""
    X = fit.original_X
    columns = [j for j in fit.indicator_columns if np.ptp(X[:, j])]
    sizes = np.array([fit.counts @ X[:, j] for j in columns])
    steps = fit.problem.design.to_steps(np.eye(X.shape[1])[columns])
    return steps / np.hypot.reduce(steps, axis=1)[:, None], np.minimum(sizes, fit.nobs - sizes)


def compute_level_caps(sizes: Array, taus: Array) -> Array:
    """Return the maximum df for levels of the given sizes, at the most extreme of ``taus``."""
    tail_share = np.minimum(taus, 1 - taus).min()
    return np.asarray((_DF_PER_SQUARED_COUNT * (tail_share * sizes) ** 2).clip(_MIN_DF_CAP))


def select_level_cap(directions: Array, steps: Array, caps: Array) -> Array:
    """Return each direction's smallest cap, among the levels that it depends on materially."""
    squared_norms = np.square(directions).sum(axis=1, keepdims=True)
    is_affected = np.square(directions @ steps.T) > MAX_RARE_SHARE * squared_norms
    return np.asarray(np.where(is_affected, caps, np.inf).min(axis=1, initial=np.inf))


class _RowUnits:
    """The variance shares and degrees of freedom of independent rows."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    @cached_property
    def design_shares(self) -> _VarianceShares:
        fit = self.fit
        rows = np.flatnonzero(fit.leverage > _MAX_POOLED_LEVERAGE * fit.counts)
        factor, repeats = fit.problem.design.get_whitened_rows(rows).T, fit.counts[rows]
        return _VarianceShares(np.eye(fit.X.shape[1]), factor, repeats, fit.nobs - repeats.sum())

    @cached_property
    def _duals(self) -> Array:
        return self.fit.duals

    def compute_observed_shares(self, tau_weights: Array) -> _VarianceShares:
        fit, tau_indices = self.fit, np.flatnonzero(tau_weights)
        squares = (tau_weights[tau_indices] @ self._duals[tau_indices]) ** 2
        for k in tau_indices:
            solution = fit.solutions[k]
            # A zero residual could have had either sign: add the variance of that sign.
            tau, rows, dual = solution.tau, solution.zero_residual_rows, solution.central_dual
            squares[rows] += tau_weights[k] ** 2 * ((tau - dual) * (dual - (tau - 1))).clip(0)
        total = fit.problem.design.compute_gram(fit.weights * squares)
        relative_squares = np.maximum(squares * len(total) / (total.trace() or 1), 1)
        rows = np.flatnonzero(fit.leverage * relative_squares > _MAX_POOLED_LEVERAGE * fit.counts)
        factor = fit.problem.design.get_whitened_rows(rows).T * np.sqrt(squares[rows, None])
        repeats = fit.counts[rows]
        return _VarianceShares(total, factor, repeats, fit.nobs - repeats.sum())

    def compute_df(
        self, k: Array, design_count: Array, directions: Array, tau_weights: Array
    ) -> Array:
        """Return the df for k units, capped for a small ``design_count`` and for rare levels."""
        cap = np.maximum(_DF_PER_UNIT * design_count**2 / _MAX_CAPPED_ROW_COUNT, _MIN_DF_CAP)
        df = np.minimum(_DF_PER_UNIT * k, cap)
        steps, sizes = self._indicator_levels
        caps = compute_level_caps(sizes, self.fit.taus[tau_weights != 0])
        return np.asarray(np.minimum(df, select_level_cap(directions, steps, caps)))

    @cached_property
    def _indicator_levels(self) -> tuple[Array, Array]:
        return find_indicator_levels(self.fit)

    @property
    def working_cov(self) -> Array:
        return self.design_shares.total

    def compute_leverage_form(self) -> Array:
        return np.zeros_like(self.design_shares.total)


class _ClusterUnits:
    """The variance shares and degrees of freedom of the clusters ``groups``."""

    def __init__(self, fit: Fit, groups: Array) -> None:
        self.fit, self.groups = fit, groups

    @cached_property
    def _cluster_sums(self) -> Array:
        """Each cluster's sum of ``counts * weights * x``, whitened."""
        return self.fit.problem.design.whiten(self.fit.cluster_sums(np.ones(len(self.fit.y))).T)

    @cached_property
    def working_cov(self) -> Array:
        return np.asarray(np.eye(self.fit.X.shape[1]) + self._cluster_sums.T @ self._cluster_sums)

    @cached_property
    def design_shares(self) -> _VarianceShares:
        fit, groups, sums, total = self.fit, self.groups, self._cluster_sums, self.working_cov
        between = ((sums @ np.linalg.inv(total)) * sums).sum(axis=1)
        is_unpooled = between + np.bincount(groups, fit.leverage) > _MAX_POOLED_LEVERAGE
        if not is_unpooled.any():
            return _VarianceShares(total, sums[is_unpooled], np.ones(0), fit.n_groups)
        rows = np.flatnonzero(is_unpooled[groups])
        factor_groups = np.concatenate([groups[rows], np.flatnonzero(is_unpooled)])
        order = np.argsort(factor_groups, kind="stable")
        factor = np.vstack([fit.problem.design.get_whitened_rows(rows).T, sums[is_unpooled]])[order]
        starts = np.flatnonzero(np.diff(factor_groups[order], prepend=-1))
        count = len(starts)
        return _VarianceShares(total, factor, np.ones(count), fit.n_groups - count, starts)

    def compute_observed_shares(self, tau_weights: Array) -> _VarianceShares:
        fit, tau_indices = self.fit, np.flatnonzero(tau_weights)
        scores = np.tensordot(tau_weights[tau_indices], fit.cluster_scores[tau_indices], 1)
        scores = fit.problem.design.whiten(scores.T)
        total = scores.T @ scores
        leverage = ((scores @ np.linalg.pinv(total, hermitian=True)) * scores).sum(axis=1)
        factor = scores[leverage > _MAX_POOLED_LEVERAGE]
        return _VarianceShares(total, factor, np.ones(len(factor)), fit.n_groups - len(factor))

    def compute_df(
        self, k: Array, design_count: Array, directions: Array, tau_weights: Array
    ) -> Array:
        # Below 2 df, Student's t widens rapidly, so only about two effective clusters get fewer.
        return np.asarray(np.maximum(_DF_PER_UNIT * k - _CLUSTER_DF_LOSS, np.minimum(k - 0.5, 2)))

    def compute_leverage_form(self) -> Array:
        squared_weights = np.bincount(self.groups, self.fit.counts * self.fit.weights**2)
        leverage = (self._cluster_sums**2).sum(axis=1) / squared_weights
        return np.asarray((self._cluster_sums.T * leverage) @ self._cluster_sums)


class _SurveyUnits(_ClusterUnits):
    """The variance shares and degrees of freedom of a survey's PSUs.

    Strata remove most of the correlation within PSUs, so ``v_g ~ (1 - f_g) sum(c_i**2)``, for the
    sampling fraction f. The observed scores include the strata's means, which add no variance. So
    the second count is instead from the same shares, with each PSU counted as its `Survey.unit_df`.
    """

    def __init__(self, fit: Fit, survey: Survey) -> None:
        super().__init__(fit, survey.groups)
        self._survey, self._rows = survey, _RowUnits(fit)

    @cached_property
    def _is_unpooled(self) -> Array:
        factors = self._survey.variance_factors
        leverage = np.bincount(self.groups, self.fit.leverage) * factors / factors.max()
        return np.asarray(leverage > _MAX_POOLED_LEVERAGE)

    @cached_property
    def design_shares(self) -> _VarianceShares:
        fit, groups, is_unpooled = self.fit, self.groups, self._is_unpooled
        design, factors = fit.problem.design, self._survey.variance_factors[groups]
        rows = np.flatnonzero(is_unpooled[groups])
        rows = rows[np.argsort(groups[rows], kind="stable")]
        factor = (design.get_whitened_rows(rows) * np.sqrt(factors[rows])).T
        starts = np.flatnonzero(np.diff(groups[rows], prepend=-1))
        total, count = design.compute_gram(fit.weights * factors), len(starts)
        return _VarianceShares(
            total, factor, np.ones(count), fit.n_groups - count, starts if count else None
        )

    def compute_observed_shares(self, tau_weights: Array) -> _VarianceShares:
        unit_df, is_unpooled = self._survey.unit_df, self._is_unpooled
        return self.design_shares._replace(
            repeats=unit_df[is_unpooled], pooled_count=unit_df[~is_unpooled].sum()
        )

    def compute_df(
        self, k: Array, design_count: Array, directions: Array, tau_weights: Array
    ) -> Array:
        """Return the df of k clusters, under the caps for rows, since PSUs may be small."""
        arguments = k, design_count, directions, tau_weights
        return np.asarray(
            np.minimum(super().compute_df(*arguments), self._rows.compute_df(*arguments))
        )


def _select_units(fit: Fit) -> _RowUnits | _ClusterUnits:
    """Return the units of a fit. A survey whose PSUs are single rows has those of rows."""
    if fit.groups is None:
        return _RowUnits(fit)
    if not isinstance(fit.dependence, Survey):
        return _ClusterUnits(fit, fit.groups)
    return _RowUnits(fit) if fit.n_groups == len(fit.y) else _SurveyUnits(fit, fit.dependence)


class DegreesOfFreedom(Protocol):
    """The members of `SatterthwaiteDegreesOfFreedom` that tests and bands use."""

    def compute_df(self, contrasts: Array, tau_weights: Array, /) -> Array:
        """Return the degrees of freedom of each of ``contrasts @ (tau_weights @ coef)``."""

    @property
    def working_cov(self) -> Array:
        """The whitened covariance that the design alone implies, up to a factor."""

    @property
    def leverage_form(self) -> Array:
        """The between-cluster part of `working_cov`, with each cluster weighted by its leverage."""


class SatterthwaiteDegreesOfFreedom:
    """The degrees of freedom of the contrasts of one fit, and their working covariance."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._units = _select_units(fit)
        self._observed_shares: dict[bytes, _VarianceShares] = {}
        # With two ways of clustering, ``fit.groups`` is the first, and the smaller df is used.
        other_ways = fit.dependence.marginal_ways[1:]
        self._other_ways = [
            SatterthwaiteDegreesOfFreedom(replace(fit, dependence=way)) for way in other_ways
        ]

    def compute_df(self, contrasts: Array, tau_weights: Array, /) -> Array:
        """Return the degrees of freedom of each of ``contrasts @ (tau_weights @ coef)``."""
        fit, taus, units = self.fit, self.fit.taus, self._units
        directions = fit.problem.design.whiten(contrasts)
        directions /= np.abs(directions).max(axis=1, keepdims=True).clip(1e-300)
        if (key := tau_weights.tobytes()) not in self._observed_shares:
            self._observed_shares[key] = units.compute_observed_shares(tau_weights)
        # Away from the median, a unit has less information about the quantile.
        information = np.abs(tau_weights) @ (4 * taus * (1 - taus)) / np.abs(tau_weights).sum()
        design_count = units.design_shares.compute_effective_unit_count(directions)
        design_count *= np.sqrt(information)
        observed_count = self._observed_shares[key].compute_effective_unit_count(directions)
        k = np.sqrt(design_count * observed_count)
        df = units.compute_df(k, design_count, directions, tau_weights)
        for other in self._other_ways:
            df = np.minimum(df, other.compute_df(contrasts, tau_weights))
        return np.asarray(df.clip(1, max(fit.df, 1)))

    @property
    def working_cov(self) -> Array:
        """The whitened covariance that the design alone implies, up to a factor."""
        return self._units.working_cov

    @cached_property
    def leverage_form(self) -> Array:
        """The between-cluster part of `working_cov`, with each cluster weighted by its leverage."""
        return self._units.compute_leverage_form()
