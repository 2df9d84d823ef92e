"""The bias from absorbed effects when a column, such as a lag, depends on earlier errors.

The effect of a level is fitted from all its rows, so it correlates each error with the later values
of such a column. The slopes then have a bias of order 1 / T for T periods (Nickell, 1981). A random
split of the levels does not change it. A split into an earlier and a later half doubles it, so the
change estimates it (Dhaene and Jochmans, 2015).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from qrci._dependence.codes import cross_codes
from qrci._dependence.serial import find_series
from qrci._estimators.fit import Fit
from qrci._solver import Problem, solve_path
from qrci._solver.dense.interior_point import compute_median_magnitude
from qrci._typing import Array
from qrci.errors import NothingEstimableError
from qrci.inference import panel

# With m levels and n rows, the bias is up to 2.5 m / sqrt(n) standard errors, for a coefficient of
# 0.8. From this many rows per squared level count, that is under 0.5: 92% coverage.
_MIN_NEGLIGIBLE_BIAS_ROWS = 25
# Whole levels with about this many rows are enough to detect a lag.
_LAG_SAMPLE_ROWS = 2000
# A lag of k periods shares 1 - k / T of its values with the response. This detects k up to 2 T / 3.
_MIN_MATCH_SHARE = 1 / 3
# A false detection of a lag suppresses the intervals, so the share of matching values must be this
# many standard errors above its expected value.
_MIN_MATCH_Z = 5
# Values are matched to this share of the response's spread, so that a float32 lag matches.
_MATCH_RESOLUTION = 2.0**-16
# Each half needs two periods, or it has no information about the slopes.
_MIN_PERIODS = 4
# The significance level of the test for feedback. A false rejection only lengthens intervals.
_FEEDBACK_TEST_LEVEL = 0.01


class Feedback(NamedTuple):
    """The ``columns`` that depend on earlier errors within the levels of one factor."""

    factor_index: int
    columns: Array
    has_lag: bool


class TimeSplit(NamedTuple):
    """The half-panel fit, and the map from its coefficients to the bias.

    Attributes
    ----------
    fit : Fit
    columns, split_columns : ndarray
        The indices of the columns with feedback in the original fit, and in ``fit``.
    sensitivity : ndarray of shape (p, len(columns))
        The change in every coefficient for a unit change in theirs.
    has_lag : bool
        Whether one of them is a lag of the response.
    period_count : float
        The mean number of periods in a level.
    """

    fit: Fit
    columns: Array
    split_columns: Array
    sensitivity: Array
    has_lag: bool
    period_count: float

    def compute_change(self, original: Array, split: Array) -> Array:
        """Return the effect of the split on every coefficient, along the last axis."""
        difference = split[..., self.split_columns] - original[..., self.columns]
        return np.asarray(difference @ self.sensitivity.T)


def find_feedback(fit: Fit) -> Feedback | None:
    """Return any feedback that causes a material bias. Without times, only a lag is detected."""
    problem, times = fit.problem, fit.dependence.times
    if not problem.levels:
        return None
    factors = sorted(problem.levels, key=np.max, reverse=True)
    series = None if times is None else find_series(problem, times)
    lags = ((levels, find_lag_columns(problem, levels)) for levels in factors)
    levels, is_lag = next(
        ((levels, is_lag) for levels, is_lag in lags if is_lag.any()),
        (factors[0] if series is None else series, np.zeros(fit.X.shape[1], dtype=bool)),
    )
    has_feedback = is_lag
    if times is not None and _has_material_dynamic_bias(problem, levels):
        pvalues = _test_feedback(fit, levels, times)
        has_feedback = is_lag | (pvalues < _FEEDBACK_TEST_LEVEL / len(is_lag))
    if not has_feedback.any():
        return None
    factor_index = next(k for k, candidate in enumerate(problem.levels) if candidate is levels)
    return Feedback(factor_index, np.flatnonzero(has_feedback), bool(is_lag.any()))


def _has_material_dynamic_bias(problem: Problem, levels: Array) -> bool:
    return _MIN_NEGLIGIBLE_BIAS_ROWS * (int(levels.max()) + 1) ** 2 > problem.design.nobs


def find_lag_columns(problem: Problem, levels: Array) -> Array:
    """Mark the columns that contain the response's values from other rows of the same level.

    This is invariant to the row order. It also detects a lagged level x for a response that is the
    change from it, since ``y + x`` is then the current level.
    """
    if not _has_material_dynamic_bias(problem, levels):
        return np.zeros(problem.X.shape[1], dtype=bool)
    rows = np.flatnonzero(levels % (len(levels) // _LAG_SAMPLE_ROWS + 1) == 0)
    y, levels = problem.y[rows], levels[rows]
    columns = problem.X[rows].T
    return np.array([_is_lag(y, x, levels) or _is_lag(y + x, x, levels) for x in columns])


def _is_lag(y: Array, x: Array, levels: Array) -> bool:
    """Return whether x matches y in other rows of a level much more often than y repeats."""
    step = _MATCH_RESOLUTION * compute_median_magnitude(y - np.median(y))
    values = np.concatenate([y, x])
    codes = np.unique(np.round(values / step), return_inverse=True)[1]
    y_keys, x_keys = np.split(cross_codes(codes, np.tile(levels, 2)), 2)
    y_counts, x_counts = (np.bincount(keys, minlength=len(values)) for keys in (y_keys, x_keys))
    is_equal = y_keys == x_keys
    observed = min(np.mean(y_counts[x_keys] > is_equal), np.mean(x_counts[y_keys] > is_equal))
    expected = np.mean(y_counts[y_keys] > 1)
    standard_error = np.sqrt(expected * (1 - expected) / len(y))
    threshold = max(_MIN_MATCH_SHARE * (1 - expected), _MIN_MATCH_Z * standard_error)
    return bool(observed - expected > threshold)


def _index_periods(levels: Array, times: Array) -> tuple[Array, Array]:
    """Number the (level, time) pairs in order. Return each row's period, and each one's level."""
    periods = cross_codes(np.unique(times, return_inverse=True)[1], levels)
    period_levels = np.empty(periods.max() + 1, dtype=np.intp)
    period_levels[periods] = levels
    return periods, period_levels


def _test_feedback(fit: Fit, levels: Array, times: Array) -> Array:
    """Return each column's p-value for no correlation of a score with its value in the next period.

    The t statistic is clustered by level, and the scores are summed over the taus.
    """
    periods, period_levels = _index_periods(levels, times)
    G, sizes = int(levels.max()) + 1, np.bincount(periods)
    scores = np.bincount(periods, fit.problem.design.apply_weights(fit.duals.sum(axis=0)))[:-1]
    scores *= np.diff(period_levels) == 0
    leads = ((np.bincount(periods, x) / sizes)[1:] for x in fit.X.T)
    sums = np.array([np.bincount(period_levels[:-1], scores * lead, G) for lead in leads])
    statistics = np.abs(sums.mean(axis=1)) * np.sqrt(G - 1) / sums.std(axis=1).clip(1e-300)
    return np.asarray(2 * stdtr(G - 1, -statistics))


def split_in_time(fit: Fit, feedback: Feedback) -> TimeSplit:
    """Refit with an effect for each half in time of each level.

    Other factors are halved at random, as for the static bias, whose change can then be subtracted.

    Raises
    ------
    qrci.errors.NothingEstimableError
        If there are no times, or too few periods.
    """
    problem, times = fit.problem, fit.dependence.times
    if times is None:
        raise NothingEstimableError(
            "A column is a lag of the response, which biases every coefficient in a model with an "
            "effect for each unit. Pass time= to the model, so that the bias can be estimated."
        )
    units = problem.levels[feedback.factor_index]
    periods, period_levels = _index_periods(units, times)
    sizes = np.bincount(period_levels)
    positions = periods - (sizes.cumsum() - sizes)[units]
    # The middle one of an odd number of periods goes to each half in alternate levels.
    is_later = positions >= (sizes[units] + units % 2) // 2
    levels = panel.split_at_random(problem, panel.sort_rows(problem), 0)
    levels[feedback.factor_index] = panel.split_levels(units, is_later)
    split_problem, kept_columns, unidentified_columns = panel.replace_levels(problem, levels)
    columns = np.setdiff1d(feedback.columns, unidentified_columns)
    if (period_count := sizes[units].mean()) < _MIN_PERIODS or not len(columns):
        raise NothingEstimableError(
            "A column depends on earlier values of the response, which biases every coefficient in "
            "a model with an effect for each unit. Estimating the bias requires that column to "
            f"vary in each half of at least {_MIN_PERIODS} periods; the mean period count of a "
            f"unit is {period_count:.1f}."
        )
    return TimeSplit(
        Fit(split_problem, solve_path(split_problem, fit.taus)),
        columns,
        np.searchsorted(kept_columns, columns),
        fit.compute_sensitivity(columns),
        feedback.has_lag,
        float(period_count),
    )
