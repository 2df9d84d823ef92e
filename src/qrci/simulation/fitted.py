"""Designs that simulate from a fitted model: from its quantile process, or from its rows."""

from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from qrci._solver import solve_path
from qrci._typing import Array
from qrci._validation import check_size
from qrci.errors import InputError
from qrci.results import Results
from qrci.simulation.designs import Dataset

MAX_OBSERVATIONS = 10**7


class ResampledRows:
    """Treats a model's rows as the population, and resamples rows or whole clusters.

    The true coefficients are the fit's, even if the model is misspecified. Rows keep their weights.
    """

    def __init__(self, result: Results[Any, Any], taus: list[float]) -> None:
        self.fit, self.names = result.raw, result.model.exog_names
        if self.fit.problem.levels:
            raise InputError(
                "A fit with absorb= cannot stand for the truth: its effects include estimation "
                "error and bias. Pass a function (rng, n, tau) as design."
            )
        if (
            self.fit.restrictions is not None
            or not self.fit.is_linear_program
            or result.model.model_data.selected_columns is not None
        ):
            raise InputError(
                "coverage refits with QuantReg's defaults, so it would ignore this fit's "
                "constraints, estimator or column selection. Pass a fit without them as design."
            )
        if result.model.model_data.rows.survey is not None:
            raise InputError(
                "coverage cannot resample the design in survey=. Pass a function (rng, n, tau) as "
                "design, or a fit with the PSUs as groups."
            )
        check_size(self.fit.nobs, MAX_OBSERVATIONS, "observations to simulate")
        if len(self.fit.dependence.marginal_ways) > 1:
            raise InputError("coverage cannot resample two-way clusters. Pass 1 column as groups.")
        self.rows = np.repeat(np.arange(len(self.fit.y)), self.fit.counts.astype(int))
        self.truth = {s.tau: s.coef for s in solve_path(self.fit.problem, taus)}

    def __call__(self, rng: np.random.Generator, n: int, tau: float) -> Dataset:
        """Draw n rows with replacement, or the number of clusters that has n rows on average."""
        if self.fit.groups is None:
            return self._select_rows(rng.choice(self.rows, n), tau)
        G, clusters = self.fit.n_groups, self.fit.groups[self.rows]
        members = np.split(self.rows[np.argsort(clusters)], np.bincount(clusters).cumsum()[:-1])
        sampled = [members[g] for g in rng.integers(G, size=max(round(G * n / len(self.rows)), 2))]
        groups = np.repeat(np.arange(len(sampled)), [len(rows) for rows in sampled])
        return self._select_rows(np.concatenate(sampled), tau)._replace(groups=groups)

    def _select_rows(self, rows: Array, tau: float) -> Dataset:
        fit = self.fit
        weights = None if fit.problem.weights is None else fit.weights[rows]
        return Dataset(fit.y[rows], fit.X[rows], self.truth[tau], weights, names=self.names)


class FittedProcess(ResampledRows):
    """Simulates responses for a model's rows from its fitted quantile process.

    Each row's quantile function interpolates its sorted fitted quantiles on a grid of taus,
    linearly in the normal score, and extrapolates into the tails. The grid is coarse, since a fine
    one would transfer sampling noise to the density. The function is then shifted to equal the fit
    at the requested tau, so that fit is the true quantile even where the fitted quantiles cross.
    """

    def __init__(self, result: Results[Any, Any], taus: list[float]) -> None:
        fit = result.raw
        super().__init__(result, taus)
        if fit.groups is not None:
            raise InputError(
                "The quantile process does not model the dependence within groups or over time. "
                "Pass resample=True, which draws whole clusters or blocks."
            )
        p = fit.X.shape[1]
        max_score = -ndtri(np.clip(2 * p / fit.nobs, 0.002, 0.25))
        grid_size = int(np.clip(1.2 * (fit.nobs / p) ** (1 / 3), 3, 25))
        self.grid = np.linspace(-max_score, max_score, grid_size)
        self.coef = np.array([s.coef for s in solve_path(fit.problem, ndtr(self.grid))])

    def __call__(self, rng: np.random.Generator, n: int, tau: float) -> Dataset:
        """Simulate on the model's rows or, for another n, on rows sampled from them."""
        rows = self.rows if n == len(self.rows) else rng.choice(self.rows, n)
        sample = self._select_rows(rows, tau)
        X: Any = sample.X
        increments = np.diff(np.sort(X @ self.coef.T, axis=1), axis=1)
        # A row that two fits interpolate would otherwise have a point mass.
        increments = np.maximum(increments, 0.1 * increments.mean(axis=1, keepdims=True))
        fractions = self._compute_step_fractions(rng.normal(size=n))
        fractions -= self._compute_step_fractions(np.array([ndtri(tau)]))
        return sample._replace(y=X @ self.truth[tau] + (increments * fractions).sum(axis=1))

    def _compute_step_fractions(self, scores: Array) -> Array:
        """Return the fraction of each grid step that lies below each normal score."""
        fractions: Array = (scores[:, None] - self.grid[:-1]) / np.diff(self.grid)
        fractions[:, 1:] = fractions[:, 1:].clip(0)
        fractions[:, :-1] = fractions[:, :-1].clip(None, 1)
        return fractions
