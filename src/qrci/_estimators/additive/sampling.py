"""The effect of sampling weights, frequencies and dependence on a `Smoother`.

A smoother assumes that its scores have the covariance H. If they have J instead, the update of
lambda is unbiased once the precisions are divided by the design effect
``tr(S V J V) / tr(S V H V)``, and the posterior covariance V becomes ``V + V (J - H) V``.
"""

import numpy as np
from scipy.linalg import eigh

from qrci._dependence.base import Dependence
from qrci._estimators.additive.smoother import Smoother
from qrci._solver import Problem, solve_problem
from qrci._typing import Array


class Sample:
    """The rows' frequencies (``counts``), their weights and their dependence.

    ``weights`` are scaled so that ``masses``, their product with ``counts``, sum to Kish's
    effective sample ``size``.
    """

    def __init__(self, problem: Problem, dependence: Dependence) -> None:
        ones = np.ones(len(problem.y))
        self.counts = ones if problem.counts is None else problem.counts
        weights = ones if problem.weights is None else problem.weights / problem.weights.max()
        self.weights = weights * (self.counts @ weights) / (self.counts @ weights**2)
        self.masses = self.counts * self.weights
        self.size = float(self.masses.sum())
        self.dependence = dependence
        self.is_dependent = dependence.requires_scores or dependence.groups is not None
        self._inflation = 1.0

    def compute_mean(self, values: Array) -> float:
        return float(self.masses @ values) / self.size

    def estimate_dependence(self, residuals: Array) -> None:
        """Estimate any block length from the signs of ``residuals``."""
        if self.dependence.requires_scores:
            problem = Problem(np.ones((len(residuals), 1)), residuals, self.masses)
            solution = solve_problem(problem, 0.5)
            self.dependence = self.dependence.estimate_from_scores([solution])
            inflation = self.dependence.compute_inflation(solution)
            self._inflation = 1.0 if inflation is None else float(inflation[0]) ** 2

    def _compute_sandwiches(self, smoother: Smoother, residuals: Array) -> tuple[Array, Array]:
        """Return ``V J V`` and ``V H V`` for dependent rows."""
        scores = smoother.precisions * (
            residuals - np.average(residuals, weights=smoother.precisions)
        )
        actual = smoother.compute_dependent_sandwich(scores, self.dependence)
        # Fitting removes a unit's worth of variance for each parameter that varies between units.
        unit_count = self.dependence.n_groups
        coef_edf = len(smoother.gram) - smoother.coef_shrinkage.trace()
        removed = min(coef_edf * (1 - 1 / smoother.design_effect), unit_count / 2)
        actual *= self._inflation * unit_count / (unit_count - removed)
        return actual, smoother.compute_independent_sandwich(smoother.precisions)

    def fit_smoother(self, smoother: Smoother, residuals: Array, precisions: Array) -> None:
        """Take one scoring step, then estimate the design effect for the next one."""
        smoother.set_precisions(self.masses * precisions)
        previous_fitted = smoother.fitted
        smoother.fit_residuals(residuals)
        if self.is_dependent and smoother.blocks and self.dependence.n_groups > 1:
            residuals = residuals + previous_fitted - smoother.fitted
            actual, assumed = self._compute_sandwiches(smoother, residuals)
            S = smoother.penalty[: len(actual), : len(actual)]
            if (expected := np.vdot(S, assumed)) > 0:
                ratio = float(np.vdot(S, actual) / expected)
                smoother.design_effect = float(
                    np.clip(smoother.design_effect * ratio, 1, self.size)
                )

    def compute_covariance(
        self, smoother: Smoother, residuals: Array, variances: Array | None = None
    ) -> Array:
        """Return ``V + V (J - H) V``, for working ``residuals`` with optional ``variances``."""
        V, q = smoother.coef_inverse, smoother.precisions
        if self.is_dependent:
            # Few units underestimate J in most directions, so only its excess over H is added.
            actual, assumed = self._compute_sandwiches(smoother, residuals)
            if (share := self.dependence.unsampled_share) < 1:
                # A finite population reduces the scores' variance, but not the penalty's bias.
                V, assumed = V - (1 - share) * assumed, share * assumed
            scales = np.outer(*[np.sqrt(V.diagonal())] * 2)
            metric = V / scales + 1e-10 * np.eye(len(V))
            values, vectors = eigh((actual - assumed) / scales, metric)
            root = metric @ vectors * np.sqrt(values.clip(0))
            return np.asarray(V + root @ root.T * scales)
        if variances is None:
            if np.ptp(self.weights) == 0:
                return V
            variances = self.masses / q
        actual = smoother.compute_independent_sandwich(q**2 * variances / self.counts)
        return np.asarray(V + actual - smoother.compute_independent_sandwich(q))
