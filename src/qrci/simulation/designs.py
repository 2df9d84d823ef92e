"""Data-generating processes whose true quantile regression coefficients are known."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtrit

from qrci._solver import Problem, solve_problem
from qrci._typing import Array, ColumnLike, FactorsLike, MatrixLike


class Dataset(NamedTuple):
    """One simulated sample.

    Attributes
    ----------
    y, X : array_like
        As for `qrci.QuantReg`.
    truth : array_like
        The true coefficients at the requested tau. If the true quantile is not linear, they are
        those of the population's best linear fit.
    weights, groups : array_like, optional
        As for `qrci.QuantReg`.
    names : sequence, optional
        The names of X's columns, if X has none.
    """

    y: ColumnLike
    X: MatrixLike
    truth: ArrayLike
    weights: ColumnLike | None = None
    groups: FactorsLike | None = None
    names: Sequence[Hashable] | None = None


type Design = Callable[[np.random.Generator, int, float], Dataset]


def _build_sample(x: list[Array], scale: list[float], errors: Array, quantile: float) -> Dataset:
    """Return ``y = sum(X) + (X @ scale) * errors``, given the errors' quantile at tau."""
    X = np.column_stack([np.ones(len(errors)), *x])
    return Dataset(X.sum(axis=1) + X @ scale * errors, X, 1 + np.multiply(scale, quantile))


def normal(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Standard normal x and errors."""
    return _build_sample([rng.normal(size=n)], [1, 0], rng.normal(size=n), ndtri(tau))


def heavy_tails(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Chi-square(3) x, and t(2) errors."""
    return _build_sample([rng.chisquare(3, n)], [1, 0], rng.standard_t(2, n), stdtrit(2, tau))


def lognormal_scale(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Lognormal x, and normal errors of scale 0.2 + x."""
    return _build_sample([rng.lognormal(size=n)], [0.2, 1], rng.normal(size=n), ndtri(tau))


def absolute_scale(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Normal x, and normal errors of scale 0.2 + |x| whose tau-quantile is zero."""
    x = rng.normal(size=n)
    return _build_sample([x], [1, 0], (0.2 + np.abs(x)) * (rng.normal(size=n) - ndtri(tau)), 0)


def dummy_scale(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """A dummy, 1 with probability 0.2, that triples the scale of exponential errors."""
    return _build_sample([rng.random(n) < 0.2], [1, 2], rng.exponential(size=n), -np.log1p(-tau))


def correlated(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Two covariates, uniform on (0, 4) with correlation near 0.9, and scale 0.2 + x1."""
    first, second = rng.normal(size=(2, n))
    columns = [4 * ndtr(first), 4 * ndtr(0.9 * first + np.sqrt(0.19) * second)]
    return _build_sample(columns, [0.2, 1, 0], rng.normal(size=n), ndtri(tau))


def clustered(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Clusters of ten rows, within which normal x and errors each have correlation 0.5."""
    groups = np.arange(n) // 10
    x, errors = (rng.normal(size=(2, n)) + rng.normal(size=(2, n))[:, groups]) / np.sqrt(2)
    return _build_sample([x], [1, 0], errors, ndtri(tau))._replace(groups=groups)


def convex(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """``y = x + x**2 + e / 2`` with standard normal x and e, fitted by a line."""
    return _draw_nonlinear_sample("convex", rng, n, tau)


def exponential(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """``y = exp(x + e / 2)`` with standard normal x and e, fitted by a line."""
    return _draw_nonlinear_sample("exponential", rng, n, tau)


def logarithm(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """``y = log(x) + e / 2`` with lognormal x and standard normal e, fitted by a line."""
    return _draw_nonlinear_sample("logarithm", rng, n, tau)


# Each function maps two standard normal variables, z and e, to x and y.
_CURVES: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {
    "convex": lambda z, e: (z, z + z**2 + e / 2),
    "exponential": lambda z, e: (z, np.exp(z + e / 2)),
    "logarithm": lambda z, e: (np.exp(z), z + e / 2),
}


def _draw_nonlinear_sample(curve: str, rng: np.random.Generator, n: int, tau: float) -> Dataset:
    x, y = _CURVES[curve](*rng.normal(size=(2, n)))
    return Dataset(y, np.column_stack([np.ones(n), x]), np.array(_fit_population_line(curve, tau)))


@cache
def _fit_population_line(curve: str, tau: float) -> tuple[float, ...]:
    """Return the line of minimum expected check loss, by quadrature over z and e.

    The grid is accurate to three decimals, a thirtieth of a standard error at n = 1,000.
    """
    nodes = np.linspace(-6, 6, 801)
    z, e = np.reshape(np.meshgrid(nodes, nodes), (2, -1))
    x, y = _CURVES[curve](z, e)
    population = Problem(np.column_stack([np.ones(len(x)), x]), y, np.exp(-(z**2 + e**2) / 2))
    return tuple(solve_problem(population, tau).coef)


def survey(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Like `normal`, but a row with an error above 1 is a sixth as likely to be sampled.

    Such a row has six times the weight.
    """
    tail = ndtr(-1)
    # u is uniform on the errors' probability scale, with the upper tail compressed sixfold.
    u = rng.uniform(0, 1 - tail + tail / 6, n)
    is_in_tail = u > 1 - tail
    errors = ndtri(np.where(is_in_tail, 1 - tail + 6 * (u - 1 + tail), u))
    sample = _build_sample([rng.normal(size=n)], [1, 0], errors, ndtri(tau))
    return sample._replace(weights=np.where(is_in_tail, 6.0, 1.0))


def lognormal_weights(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """Like `normal`, with standard lognormal weights that are independent of the data."""
    return normal(rng, n, tau)._replace(weights=rng.lognormal(size=n))


def ten_columns(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """An intercept and nine standard normal covariates, with standard normal errors."""
    columns = list(rng.normal(size=(9, n)))
    return _build_sample(columns, [1.0] + [0.0] * 9, rng.normal(size=n), ndtri(tau))


def few_treated(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """50 equal clusters, 5 of them treated; normal errors with correlation 0.5 within each."""
    return _draw_clusters(rng, np.arange(n) * 50 // n, 10, tau)


def uneven_clusters(rng: np.random.Generator, n: int, tau: float) -> Dataset:
    """30 clusters with relative sizes from 3 to 200, every third one treated.

    The errors are as in `few_treated`.
    """
    cumulative_sizes = np.cumsum(np.geomspace(3, 200, 30))
    groups = np.searchsorted(cumulative_sizes, (np.arange(n) + 0.5) * cumulative_sizes[-1] / n)
    return _draw_clusters(rng, groups, 3, tau)


def _draw_clusters(rng: np.random.Generator, groups: Array, period: int, tau: float) -> Dataset:
    errors = (rng.normal(size=len(groups)) + rng.normal(size=groups[-1] + 1)[groups]) / np.sqrt(2)
    return _build_sample([groups % period == 1], [1, 0], errors, ndtri(tau))._replace(groups=groups)


DESIGNS: dict[str, Design] = {
    design.__name__: design
    for design in (
        normal,
        heavy_tails,
        lognormal_scale,
        absolute_scale,
        dummy_scale,
        correlated,
        ten_columns,
        convex,
        exponential,
        logarithm,
        survey,
        lognormal_weights,
        clustered,
        few_treated,
        uneven_clusters,
    )
}
