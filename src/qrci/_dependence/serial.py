"""Serial dependence between rows that are near in time, within each of some independent series.

A bootstrap draws one weight for each block of L periods, and a sandwich uses Bartlett's kernel over
L periods (Newey and West, 1987). Degrees of freedom count the blocks as clusters.

A period is a time at which a series has rows. Short intervals without rows are ignored, since
dependence often spans a night or a weekend, and treating distant rows as adjacent costs little
precision.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
lazy from scipy.fft import irfft, next_fast_len, rfft

from qrci._dependence.base import (
    MIN_RELIABLE_CLUSTERS,
    ClusterDependence,
    Clustered,
    Dependence,
    WaySelector,
    build_cluster_dependence,
)
from qrci._dependence.codes import cross_codes, encode_folds
from qrci._dependence.effect_counts import is_short_panel
from qrci._solver import Problem, Solution
from qrci._solver.problem import psi
from qrci._typing import Array
from qrci.errors import InputError

# Andrews (1991) gives the length 1.1447 (a^2 T)^(1/3) for the optimal estimate of the variance,
# with the persistence a = sum(|k| gamma_k) / sum(gamma_k). Coverage is better at twice that.
_LENGTH_FACTOR = 2 * 1.1447
# The minimum block count for each estimate of a: as an AR(1), and from all lags. With fewer blocks
# than the first, an interval is uninformative. The second estimate is noisier, so it needs more.
_MIN_BLOCK_COUNTS = (8, MIN_RELIABLE_CLUSTERS)
# Where the cap on the length binds, the series is too short to estimate a: the estimate is a third
# to a half of its value. So the omitted share of the variance is scaled up, to a maximum.
_OMITTED_SHARE_FACTOR, _MAX_OMITTED_SHARE = 3, 0.6
# The autocorrelations are truncated at this many consecutive insignificant lags (Politis and
# White, 2004).
_INSIGNIFICANT_LAG_COUNT = 5
# The truncation extends to any later lag with this z statistic, as at the length of a season.
_MIN_SEASONAL_Z = 5
# A factor that time determines has one level at each time, and two complete series have two.
_MIN_LEVELS_PER_TIME = 1.5
# A summary reports the correlation of adjacent rows from this value and this z statistic.
_MIN_REPORTED_CORRELATION, _MIN_REPORTED_Z = 0.1, 4.5
# This many rows are enough to detect that correlation.
_MAX_CORRELATION_ROWS = 100_000


class Serial(ClusterDependence):
    """Rows are dependent only if they are near in ``times``, and share a code in any ``series``.

    If ``block_length`` is None, it is estimated from the scores of the ``solutions``. With many
    series, each is one block, which allows for any dependence within it.
    """

    times: Array
    unit_label: ClassVar[str] = "blocks"
    # The default's degrees of freedom do not allow for the dependence between blocks.
    min_default_group_count: ClassVar[int] = MIN_RELIABLE_CLUSTERS
    has_random_folds: ClassVar[bool] = False
    requires_scores: ClassVar[bool] = True

    def __init__(
        self,
        times: Array,
        series: Array | None = None,
        block_length: int | None = None,
        solutions: Sequence[Solution] = (),
        *,
        has_user_groups: bool = False,
    ) -> None:
        super().__init__(has_user_groups=has_user_groups)
        self.times, self._series = times, series
        self._user_length, self._solutions = block_length, solutions

    @property
    def argument_name(self) -> str:
        """The name "time"."""
        return "time"

    def estimate_from_scores(self, solutions: Sequence[Solution]) -> Serial:
        """Return the same dependence, with the block length estimated from ``solutions``."""
        arguments = self.times, self._series, self._user_length, solutions
        return Serial(*arguments, has_user_groups=self.has_user_groups)

    def build_default(self, problem: Problem) -> Dependence:
        """Return the dependence of ``problem`` for the same times and any user's block length."""
        return build_dependence(problem, (), self.times, self._user_length)

    def select_ways(self, selector: WaySelector) -> Dependence:
        """Cluster by whole series, unless the blocks of time are over twice as many.

        Blocks omit the dependence across their boundaries, which justifies losing degrees of
        freedom.
        """
        if self._user_length is not None:
            return self
        times, series = self.times, self._series
        blocks = self if series is None else Serial(times, solutions=selector.solutions)
        primary: ClusterDependence = self
        if self.has_user_groups:
            assert series is not None
            whole_series = Clustered(series, has_user_groups=True)
            primary = selector.find_way([whole_series], self.groups) or self
            candidates: Sequence[ClusterDependence] = [blocks]
        elif (units := find_series(selector.problem, times)) is None:
            candidates = selector.factors
        else:
            if series is None and self.n_groups <= 2 * (units.max() + 1):
                primary = Clustered(units)
            candidates = [blocks, *selector.factors]
        # Single periods outnumber blocks, so their test detects weaker shocks common to the series.
        return selector.add_second_way(primary, candidates, [Serial(times, block_length=1)])

    @cached_property
    def _periods(self) -> tuple[Array, Array]:
        """Each row's period, numbered through all the series, and each period's time step.

        The step is the time since the previous period, and infinite at the start of a series.
        """
        series = np.zeros(len(self.times)) if self._series is None else self._series
        order = np.lexsort([self.times, series])
        steps = np.diff(self.times[order], prepend=0)
        steps[np.diff(series[order], prepend=-1) != 0] = np.inf
        periods = np.empty(len(order), dtype=np.intp)
        periods[order] = (steps != 0).cumsum() - 1
        return periods, steps[steps != 0]

    def _mark_run_starts(self, L: int) -> Array:
        """Mark the periods that start a series, or whose step is longer than a mean block."""
        steps = self._periods[1]
        finite_steps = steps[np.isfinite(steps)]
        # The margin of 10% prevents rounding and unequal months from starting a run.
        return np.asarray(steps > 1.1 * L * (finite_steps.mean() if len(finite_steps) else 1))

    @cached_property
    def block_length(self) -> int | None:
        """The number of periods in a block; None if each series is one block."""
        if self._user_length is not None:
            return self._user_length
        steps = self._periods[1]
        T = len(steps)
        series_count = np.count_nonzero(steps == np.inf)
        if series_count >= MIN_RELIABLE_CLUSTERS or series_count == T:
            return None if series_count > 1 else 1
        a = np.vstack([np.zeros(2), *map(self._estimate_persistence, self._solutions)]).max(axis=0)
        max_lengths = T // np.array(_MIN_BLOCK_COUNTS)
        return int(max(*np.minimum(np.ceil(self._compute_optimal_length(a)), max_lengths), 1))

    def _compute_optimal_length(self, a: Array) -> Array:
        return np.asarray(_LENGTH_FACTOR * (a**2 * len(self._periods[1])) ** (1 / 3))

    def compute_inflation(self, solution: Solution) -> Array | None:
        """Return the factor on each whitened standard error for blocks that are too short.

        Blocks of L periods omit the share ``a / L`` of the variance. That is small at the optimal
        length, so only the excess from the cap on L is corrected.
        """
        if self._user_length is not None or (L := self.block_length) is None:
            return None
        a = self._estimate_persistence(solution).max(axis=1)
        excess = a / L - a / self._compute_optimal_length(a).clip(L)
        omitted_share = (_OMITTED_SHARE_FACTOR * excess).clip(0, _MAX_OMITTED_SHARE)
        return np.asarray(1 / np.sqrt(1 - omitted_share))

    def _estimate_persistence(self, solution: Solution) -> Array:
        """Return a for each whitened score, as an AR(1) and from all lags, with shape (p, 2).

        The AR(1) estimate alone misses a slow or seasonal component that noise dominates.
        """
        design = solution.problem.design
        periods, steps = self._periods
        T = len(steps)
        dual = design.apply_weights(solution.compute_dual())
        lag_count = max(T // _MIN_BLOCK_COUNTS[0], 2 * _INSIGNIFICANT_LAG_COUNT)
        positions = _compute_padded_positions(steps == np.inf, lag_count + 1)
        fft_size = next_fast_len(int(positions[-1]) + lag_count + 2, real=True)
        persistence = np.zeros((design.shape[1], 2))
        for j, axis in enumerate(design.to_coefficients(np.eye(design.shape[1]))):
            scores = np.bincount(positions[periods], dual * (design.X @ axis), fft_size)
            gamma = irfft(np.abs(rfft(scores)) ** 2, fft_size)[: lag_count + 1]
            if not gamma[0]:
                continue
            rho = gamma[1:] / gamma[0]
            k = np.arange(1, lag_count + 1)
            tapered = rho * (2 - k / max(_find_truncation_lag(rho, T), 0.5)).clip(0, 1)
            from_all_lags = abs(2 * k @ tapered) / max(1 + 2 * tapered.sum(), 1)
            persistence[j] = max(2 * rho[0] / (1 - rho[0] ** 2 + 1e-12), 0), from_all_lags
        return persistence

    @cached_property
    def groups(self) -> Array:  # type: ignore[override]
        """Each row's block."""
        periods, steps = self._periods
        if (L := self.block_length) is None:
            return np.asarray((steps == np.inf).cumsum()[periods] - 1)
        is_run_start = self._mark_run_starts(L)
        runs = is_run_start.cumsum() - 1
        starts = np.flatnonzero(is_run_start)
        offsets = np.arange(len(steps)) - starts[runs]
        run_lengths = np.diff(starts, append=len(steps))[runs]
        # The blocks of a run have equal lengths, so that none is a short remainder.
        blocks = offsets * np.round(run_lengths / L).clip(1).astype(np.int64) // run_lengths
        return np.asarray((is_run_start | (np.diff(blocks, prepend=0) != 0)).cumsum()[periods] - 1)

    def aggregate_scores(self, scores: Iterable[Array]) -> Array:
        """Return F, for which ``F F'`` weights a pair of rows k periods apart by ``1 - k / L``.

        That is the share of the windows of L periods containing one row that contain the other.
        """
        if (L := self.block_length) is None:
            return super().aggregate_scores(scores)
        positions = _compute_padded_positions(self._mark_run_starts(L), L)
        periods = self._periods[0]
        edges = np.union1d(positions, positions + L)
        stops, starts = (np.searchsorted(positions + lag, edges[:-1], "right") for lag in (0, L))
        sums = np.array([np.append(0, np.bincount(periods, column).cumsum()) for column in scores])
        return np.asarray((sums[:, stops] - sums[:, starts]) * np.sqrt(np.diff(edges) / L))

    def assign_folds(
        self, problem: Problem, fold_count: int, order: Array, rng: np.random.Generator
    ) -> Array:
        """Assign a contiguous range of times to each fold."""
        ranks = np.searchsorted(np.sort(self.times), self.times)
        return encode_folds(problem, ranks * fold_count // len(ranks), fold_count)

    def describe_units(self, labels: Sequence[tuple[str, Array]]) -> dict[str, str]:
        """Return the number of blocks and their length."""
        L = self.block_length
        extent = "whole series" if L is None else f"of {L:,} period" + "s" * (L > 1)
        return {"Blocks in time": f"{self.n_groups:,} {extent}"}


def _compute_padded_positions(is_run_start: Array, spacing: int) -> Array:
    """Number the periods from 0, advancing by ``spacing`` at the start of each run."""
    return np.asarray(np.where(is_run_start, spacing, 1).cumsum() - spacing)


def _find_truncation_lag(rho: Array, T: int) -> int:
    """Return the last significant lag of the autocorrelations ``rho``, which start at lag 1."""
    is_significant = np.abs(rho) > 2 * np.sqrt(np.log10(T) / T)
    window_counts = np.convolve(is_significant, np.ones(_INSIGNIFICANT_LAG_COUNT), "valid")
    cutoffs = np.flatnonzero(window_counts == 0)
    # Bartlett's standard errors, which assume that all later autocorrelations are zero.
    standard_errors = np.sqrt((1 + 2 * (np.cumsum(rho**2) - rho**2)) / T)
    seasonal_lags = np.flatnonzero(rho > _MIN_SEASONAL_Z * standard_errors) + 1
    return int(max(cutoffs[0] if len(cutoffs) else len(rho) // 2, seasonal_lags.max(initial=0)))


def find_series(problem: Problem, times: Array) -> Array | None:
    """Return each row's level in the largest absorbed factor whose levels share their times.

    A factor that time determines, such as the day or the month, is never the series.
    """
    periods = np.unique(times, return_inverse=True)[1]
    for levels in sorted(problem.levels, key=np.max, reverse=True):
        if cross_codes(periods, levels).max() + 1 >= _MIN_LEVELS_PER_TIME * (periods.max() + 1):
            return levels
    return None


def build_dependence(
    problem: Problem, clusters: tuple[Array, ...], times: Array | None, length: int | None
) -> Dependence:
    """Return the dependence for any clusters and times. A short panel's units are its series."""
    if times is None:
        return build_cluster_dependence(problem, clusters)
    if clusters:
        periods = np.unique(times, return_inverse=True)[1]
        if cross_codes(periods, clusters[0]).max() == clusters[0].max():
            raise InputError(
                "time has no effect, since it is constant within each level of groups. With time, "
                "groups identifies the series, such as the firm. Rows with equal time already "
                "share a block, so to cluster by time, omit groups."
            )
        return Serial(times, clusters[0], length, has_user_groups=True)
    units = find_series(problem, times) if is_short_panel(problem) else None
    has_many_units = units is not None and units.max() + 1 >= MIN_RELIABLE_CLUSTERS
    return Serial(times, units if has_many_units else None, length)


def compute_adjacent_score_correlation(solution: Solution) -> float:
    """Return the correlation of adjacent rows' scores if it is large and significant, else 0."""
    problem = solution.problem
    rows = slice(_MAX_CORRELATION_ROWS)
    differences = np.diff(problem.y[rows])
    if (differences >= 0).all() or (differences <= 0).all():
        # Sorting by the response correlates the scores of independent rows too.
        return 0.0
    if len(solution.basis):
        scores = psi(problem.compute_residuals(solution.coef, solution.effects, rows), solution.tau)
    else:
        # An estimator other than the linear program has no basis, and defines its scores.
        scores = solution.compute_dual()[rows]
    scores -= scores.mean()
    if not (variance := scores @ scores):
        return 0.0
    products = scores[1:] * scores[:-1]
    standard_error = max(np.sqrt(products @ products) / variance, len(scores) ** -0.5)
    correlation = float(products.sum() / variance)
    threshold = max(_MIN_REPORTED_CORRELATION, _MIN_REPORTED_Z * standard_error)
    return correlation if correlation > threshold else 0.0
