"""Tests that compare a fit with that of a nested model: rank score and likelihood ratio.

The nested model is passed both as its design and as the matrix L of ``L @ coef = 0``. Matrices are
whitened, so the scores' covariance is ``tau (1 - tau) I`` if the model is correctly specified.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from qrci._estimators.fit import Fit
from qrci._solver import Problem, Solution, solve_problem
from qrci._typing import Array
from qrci.errors import InferenceError
from qrci.inference.base import Inference
from qrci.inference.hypothesis_tests.wald import FTest, build_f_test, compute_satterthwaite_df
from qrci.inference.runner import run_inference
from qrci.inference.sandwich import Sandwich, compute_inverse_hessian
from qrci.inference.specification import compute_variance_ratios

# An unnecessary switch to the bootstrap variance costs little power, so this level is liberal.
_PRETEST_LEVEL = 0.1
# Calibrated by examples/size_study.py: the ridge on the cluster covariances at one cluster per
# column, and the clusters per column that limit the rank test's size to 10%.
_SHRINKAGE, _MIN_CLUSTERS_PER_COLUMN = 0.5, 2


class ChiSquareTest(NamedTuple):
    """A chi-square statistic, its p-value, and its degrees of freedom."""

    statistic: float
    pvalue: float
    df: float


def fit_restricted_model(full: Solution, X: Array) -> Solution:
    """Fit the same response on another design, which may have no columns."""
    problem: Problem = replace(full.problem, X=X)
    if X.shape[1] or problem.levels:
        return solve_problem(problem, full.tau)
    rows = np.flatnonzero(problem.y == 0)  # the rows with a zero residual
    return Solution(problem, full.tau, np.empty(0), rows[:0], rows, np.zeros(len(rows)))


def compute_restricted_score(full: Solution, restricted: Solution) -> Array:
    """Return the full design's score at the restricted fit's rank scores.

    With ties, many rank scores are optimal. These give the loss's slope toward the full fit, which
    is the weakest evidence against the restriction: the test then rejects a value exactly when
    the rank interval excludes it.
    """
    problem, tau, tied_rows = restricted.problem, full.tau, restricted.zero_residual_rows
    if np.isin(full.basis, tied_rows).all():
        return np.zeros(len(full.coef))
    psi = restricted.compute_dual()
    if len(tied_rows) > len(restricted.coef) and problem.design.is_dense:
        residuals = full.compute_residuals()[tied_rows]
        if len(restricted.coef):
            loss_weights = problem.design.loss_weights[tied_rows]
            tied_problem = Problem(problem.X[tied_rows], residuals, loss_weights)
            tied_score = tied_problem.design.apply_weights(psi[tied_rows]) @ tied_problem.X
            psi[tied_rows] = solve_problem(tied_problem, tau, linear=tied_score).compute_dual()
        else:
            psi[tied_rows] = np.where(residuals == 0, 0, tau - (residuals < 0))
    return full.problem.design.compute_score(psi)


def compute_score_directions(fit: Fit, L: Array, inverse_hessian: Array | None = None) -> Array:
    """Return orthonormal columns along which the score tests ``L @ coef = 0``.

    They span the tested columns minus their projection on the others, which is weighted by the
    densities if ``inverse_hessian`` is given (Koenker and Machado, 1999). L may be a stack.
    """
    directions = np.linalg.qr(fit.problem.design.whiten(L).mT)[0]
    return directions if inverse_hessian is None else np.linalg.qr(inverse_hessian @ directions)[0]


def run_rank_test(fit: Fit, tau: float, score: Array, directions: Array) -> FTest:
    """Run the rank score test on the restricted ``score``, along the orthonormal ``directions``."""
    z = score @ directions / np.sqrt(tau * (1 - tau))
    return build_f_test(z @ z / len(z), len(z), fit.df)


def run_lr_test(fit: Fit, restricted: Solution, L: Array, method: Sandwich) -> ChiSquareTest:
    """Test twice the increase in loss, which is a weighted sum of chi-squares under the null.

    Under iid errors every weight is ``tau (1 - tau)`` times the sparsity, which gives Koenker and
    Machado's statistic. Otherwise the sum is matched to a chi-square by its first two moments.
    """
    inference = run_inference(method, fit)
    inference.require_estimable(L, np.ones((1, 1)))
    inverse_hessian = compute_inverse_hessian(fit, method.densities(fit, 0))[0]
    weights = _compute_lr_weights(inference, L, inverse_hessian)
    df = compute_satterthwaite_df(weights)
    statistic = 2 * _compute_loss_increase(fit.solutions[0], restricted) * df / weights.trace()
    return ChiSquareTest(float(statistic), float(chdtrc(df, statistic)), df)


def has_excess_score_variance(fit: Fit, L: Array) -> bool:
    """Return whether the score variance exceeds the model's in a direction that L tests."""
    return bool(
        (
            compute_variance_ratios(fit, 0, compute_score_directions(fit, L).T, _PRETEST_LEVEL) > 1
        ).any()
    )


def _require_enough_clusters(fit: Fit) -> None:
    """Raise if the clusters are too few to estimate H, on which the rank test depends most."""
    if 0 < fit.n_groups < _MIN_CLUSTERS_PER_COLUMN * (p := fit.X.shape[1]):
        raise InferenceError(
            f"rank_test requires at least {_MIN_CLUSTERS_PER_COLUMN} clusters for each of the {p} "
            f"columns, and the absorbed levels give {fit.n_groups}. Use wald_test or lr_test, or "
            "absorb a factor's dummies after the |."
        )


def run_bootstrap_rank_test(inference: Inference, score: Array, L: Array) -> FTest:
    """Run the rank test with the bootstrap variance and Rao and Scott's (1984) correction."""
    _require_enough_clusters(inference.fit)
    tested = compute_score_directions(inference.fit, L)
    directions, R = np.linalg.qr(_compute_implied_inverse_hessian(inference) @ tested)
    # inv(H) times the score has the coefficients' covariance, including any bias term.
    factor = np.linalg.solve(R.T, tested.T @ _compute_whitened_factor(inference))
    z = score @ directions
    return _apply_rao_scott(inference, L, z @ z, factor @ factor.T)


def run_bootstrap_lr_test(inference: Inference, restricted: Solution, L: Array) -> FTest:
    """Run the likelihood ratio test with the bootstrap variance and the same correction."""
    weights = _compute_lr_weights(inference, L, _compute_implied_inverse_hessian(inference))
    loss_increase = _compute_loss_increase(inference.fit.solutions[0], restricted)
    return _apply_rao_scott(inference, L, 2 * loss_increase, weights)


def _apply_rao_scott(inference: Inference, L: Array, statistic: float, weights: Array) -> FTest:
    """Refer a sum of chi-squares, with the eigenvalues of ``weights`` as its weights, to F."""
    inference.require_estimable(L, np.ones((1, 1)))
    df_num = compute_satterthwaite_df(weights)
    df_denom = df_num / np.mean(1 / inference.df(L, np.ones(1)))
    return build_f_test(statistic / weights.trace(), df_num, float(df_denom))


def _compute_implied_inverse_hessian(inference: Inference) -> Array:
    """Return the inv(H) for which inv(H) M inv(H) is the draws' covariance V, without any bias.

    That is ``M^(-1/2) (M^(1/2) V M^(1/2))^(1/2) M^(-1/2)``, for the scores' observed covariance M.
    From G clusters M has a rank below G, and is too noisy to invert unless G far exceeds the p
    columns. So M and V are both shrunk toward the design's covariance, by the square of p / G.
    """
    fit, tau, design = inference.fit, inference.fit.solutions[0].tau, inference.fit.problem.design
    factor = _compute_whitened_factor(inference)
    sampling_factor = factor[:, : factor.shape[1] - (inference.bias is not None)]
    identity = np.eye(p := len(sampling_factor))
    if sampling_factor.shape[1] < p:
        raise InferenceError(
            f"This test requires at least as many draws as the {p} columns; n_boot is "
            f"{sampling_factor.shape[1]}. Increase n_boot, or use wald_test."
        )
    if fit.groups is None:
        # This is psi squared, or its expectation over both signs for a row with a zero residual.
        squares = tau * (1 - tau) + (2 * tau - 1) * fit.solutions[0].compute_dual()
        meat = design.compute_gram(fit.weights * squares)
    else:
        scores = design.whiten(fit.cluster_scores[0].T)
        meat = scores.T @ scores * fit.dependence.variance_scale
        ridge = _SHRINKAGE * ((p - 1) / fit.n_groups) ** 2 / p
        meat += ridge * meat.trace() * identity
        ridge_factor = np.sqrt(ridge) * np.hypot.reduce(sampling_factor, axis=None) * identity
        sampling_factor = np.hstack([sampling_factor, ridge_factor])
    root = np.linalg.cholesky(meat)
    left_vectors, singular_values, _ = np.linalg.svd(root.T @ sampling_factor, full_matrices=False)
    transformed = np.linalg.solve(root.T, left_vectors)
    return np.asarray((transformed * singular_values) @ transformed.T)


def _compute_whitened_factor(inference: Inference) -> Array:
    """Return F, for which ``F @ F.T`` is the covariance of the whitened coefficients."""
    return inference.fit.problem.design.to_steps(inference.factor(np.ones((1, 1)))[0].T).T


def _compute_lr_weights(inference: Inference, L: Array, inverse_hessian: Array) -> Array:
    """Return ``inv(L inv(H) L') L V L'``, whose eigenvalues weight the chi-squares."""
    directions = compute_score_directions(inference.fit, L)
    factor = directions.T @ _compute_whitened_factor(inference)
    tested_inverse = directions.T @ inverse_hessian @ directions
    return np.asarray(np.linalg.solve(tested_inverse, factor) @ factor.T)


def _compute_loss_increase(full: Solution, restricted: Solution) -> float:
    """Return the restricted loss minus the full loss, as a sum in which outliers cancel exactly."""
    r = restricted.compute_residuals()
    return max(
        float(
            full.problem.design.apply_weights((full.tau - (r < 0) - full.compute_dual()) * r).sum()
        ),
        0,
    )
