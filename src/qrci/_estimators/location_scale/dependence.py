"""The independent units of a location-scale fit, and the sandwich variance of a sum over rows."""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from qrci._dependence.base import MIN_CLUSTERS, Clustered, Dependence, WaySelector
from qrci._dependence.serial import Serial
from qrci._solver import Problem
from qrci._typing import Array

# The significance level of the test for shocks that are common to the units, as for a second way.
_COMMON_SHOCK_LEVEL = 0.02
# Influences of unit norm are linearly dependent if a relative singular value is below this.
_RANK_TOLERANCE = 1e-6


class UnitClusters(Clustered):
    """The levels of the largest of ``factors``, which a `Fit` on the projected columns lacks."""

    def __init__(self, factors: Sequence[Array]) -> None:
        units, *self._other_factors = sorted(factors, key=lambda codes: -codes.max())
        super().__init__(units)

    def select_ways(self, selector: WaySelector) -> Dependence:
        """Add another factor as a second way, if the scores are dependent within its levels."""
        return selector.add_second_way(self, list(map(Clustered, self._other_factors)))


def cluster_by_units(declared: Dependence, problem: Problem) -> Dependence:
    """Return the levels of the largest factor, unless the user ``declared`` a dependence."""
    if declared.argument_name or not problem.levels:
        return declared
    units = UnitClusters(problem.levels)
    return units if units.n_groups >= MIN_CLUSTERS else declared


def select_lag_dependence(declared: Dependence, problem: Problem, residuals: Array) -> Dependence:
    """Return whole series for a model with a lag, unless the residuals show common shocks.

    A lag's scores have a nonzero mean in each period, which the default method would take for them.
    """
    if not isinstance(declared, Serial) or declared.block_length is not None:
        return declared
    periods = Clustered(np.unique(declared.times, return_inverse=True)[1])
    terms = problem.design.apply_weights(residuals)
    between, within = (
        way.compute_squared_sums(problem, terms).sum() for way in (periods, Dependence())
    )
    if chdtrc(periods.n_groups - 1, periods.n_groups * between / within) < _COMMON_SHOCK_LEVEL:
        return declared
    return Clustered(declared.groups, has_user_groups=declared.has_user_groups)


def draw_unit_noise(dependence: Dependence, y: Array, influence: Array, count: int) -> Array:
    """Return ``count`` pseudo-random influences, whose sums have variance 1 under any dependence.

    They are uncorrelated with the columns of ``influence``, and invariant to the order of the rows.
    """
    noise = np.empty((len(y), count))
    noise[np.argsort(y)] = np.random.default_rng(0).standard_normal(noise.shape) / np.sqrt(len(y))
    noise -= noise.mean(axis=0)
    sums, noise_sums = (dependence.aggregate_scores(x.T).T for x in (influence, noise))
    norms = np.hypot.reduce(sums).clip(1e-300)
    coef = np.linalg.lstsq(sums / norms, noise_sums, rcond=_RANK_TOLERANCE)[0]
    return np.asarray(noise - influence @ (coef / norms[:, None]))


def compute_variance(dependence: Dependence, problem: Problem, terms: Array) -> float:
    """Return the sandwich variance of the sum of ``terms``, which has a value for each row."""

    def compute_one_way(way: Dependence) -> float:
        if way.groups is None:
            return float(way.compute_squared_sums(problem, terms).sum())
        return way.variance_scale * float(np.square(way.aggregate_scores([terms])).sum())

    # As for the coefficients, two ways keep at least half the sum of their variances.
    return dependence.combine_ways(compute_one_way, lambda a, b, ab: max(a + b - ab, (a + b) / 2))


def compute_df(dependence: Dependence, problem: Problem, terms: Array) -> float:
    """Return Satterthwaite's degrees of freedom of `compute_variance`."""
    df = float(dependence.compute_df(problem))
    for way in dependence.marginal_ways:
        if way.groups is not None and (squares := way.compute_squared_sums(problem, terms)).var():
            df = min(df, 2 * len(squares) / (squares / squares.mean()).var())
    return df
