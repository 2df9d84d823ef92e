"""Thresholds on the number of absorbed effects, relative to the number of observations."""

from qrci._solver import Problem

# From this many observations per effect, the sandwiches and se="wxy" are valid.
MIN_LONG_LEVEL_SIZE = 100
# The jackknife on halves in time leaves a bias of order 1 / T**2, for T periods. In simulations it
# was up to 2.7 / T of the correction, for a series that starts far from its mean. A standard
# deviation of this factor over T keeps it inside a 95% interval, with a margin for the
# sampling error.
RESIDUAL_BIAS_FACTOR = 1.75


def has_many_effects(effect_count: int, nobs: int) -> bool:
    """Return whether the incidental parameter bias is material.

    The bias is of order ``effect_count / nobs``, and the standard error of ``1 / sqrt(nobs)``.
    """
    return 4 * effect_count**2 > nobs


def has_short_levels(effect_count: int, nobs: int) -> bool:
    """Return whether `has_many_effects` holds, and each effect has few observations."""
    return has_many_effects(effect_count, nobs) and nobs < MIN_LONG_LEVEL_SIZE * effect_count


def has_material_bias(problem: Problem) -> bool:
    """Return whether a problem's absorbed effects satisfy `has_many_effects`."""
    design = problem.design
    return bool(problem.levels) and has_many_effects(design.rank - design.shape[1], design.nobs)


def is_short_panel(problem: Problem) -> bool:
    """Return whether a problem's absorbed effects satisfy `has_short_levels`."""
    design = problem.design
    return bool(problem.levels) and has_short_levels(design.rank - design.shape[1], design.nobs)
