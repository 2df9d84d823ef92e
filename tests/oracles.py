"""Test data, and reference solutions that are independent of the code under test."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog
from scipy.stats import norm

METHODS = [
    "boot",
    "iid",
    "nid",
    "ker",
    "riid",
    "rnid",
    "xy",
    "wxy",
    "pwy",
    "mcmb",
    "wild",
]
RESAMPLING_METHODS = ["boot", "xy", "wxy", "pwy", "mcmb", "wild"]
STRICT_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def make_base_frame(n):
    """Return deterministic data: a linear function of x plus heavy-tailed noise."""
    i = np.arange(1, n + 1)
    x = 0.6180339887 * i % 1
    return pd.DataFrame(
        {"i": i, "x": x, "y": 1 + 2 * x + np.tan(2.8 * (0.4142135624 * i**2 % 1 - 0.5)) / 2}
    )


def make_linear_data(n, p, seed=0, *, heteroscedastic=False):
    """Return y and X, with an intercept, normal predictors and all coefficients equal to 1."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return X.sum(axis=1) + rng.normal(size=n) * (np.exp(X[:, -1] / 2) if heteroscedastic else 1), X


def compute_check_loss(y, X, coef, tau, weights=1.0, linear_term=None):
    """Return the weighted check loss, plus a linear term in ``coef`` if there is one."""
    residuals = y - X @ coef
    total = np.sum(weights * residuals * (tau - (residuals < 0)))
    return total + (0 if linear_term is None else linear_term @ coef)


def solve_full_lp(y, X, tau, weights=None, linear_term=None):
    """Return the minimum loss and its coefficients, by HiGHS on the full dual LP.

    If the loss is unbounded, return -inf and None.
    """
    w = np.ones(len(y)) if weights is None else weights
    target = np.zeros(X.shape[1]) if linear_term is None else linear_term
    result = linprog(-y, A_eq=X.T, b_eq=target, bounds=np.outer(w, [tau - 1, tau]))
    if result.status == 2:
        return -np.inf, None
    assert result.status == 0, result.message
    return -result.fun, -result.eqlin.marginals


def make_degenerate_problem(seed):
    """Return y, X, tau and weights for a small full-rank problem with many ties."""
    rng = np.random.default_rng(seed)
    while True:
        p = rng.integers(1, 7)
        n = p + int(rng.integers(0, rng.choice([8, 40, 200, 2500], p=[0.25, 0.4, 0.25, 0.1])))
        column_generators = [
            lambda n=n: rng.integers(0, 2, n),
            lambda n=n: rng.random(n) < 3 / n,
            lambda n=n: rng.integers(-3, 4, n),
            lambda n=n: rng.integers(0, 30, n) / 10,
            lambda n=n: rng.normal(size=n),
        ]
        X = np.column_stack([column_generators[k]() for k in rng.integers(0, 5, p)]).astype(float)
        if rng.random() < 0.85:
            X[:, 0] = 1
        signal = X @ rng.integers(-2, 3, p)
        y = [
            signal + rng.integers(-2, 3, n),
            signal + rng.normal(size=n) * (rng.random(n) < 0.3),
            np.round(signal + rng.normal(size=n), 1),
            (signal + rng.normal(size=n)).clip(0),
            rng.integers(0, 2, n) * 1.0,
            signal + rng.standard_t(2, n),
        ][rng.integers(6)]
        rows = rng.integers(0, n, n) if rng.random() < 0.2 else np.arange(n)
        weights = [None, rng.integers(1, 4, n) * 1.0, rng.lognormal(size=n)][rng.integers(3)]
        tau = rng.choice([0.5, 0.5, 0.25, 0.1, 0.9, 1 / 3, 0.01, rng.uniform(0.01, 0.99)])
        if np.linalg.matrix_rank(X[rows]) == p:
            return y[rows], X[rows], float(tau), weights


def compute_hall_sheather_bandwidth(n, tau):
    """Return the Hall-Sheather bandwidth for a 95% interval."""
    z = norm.ppf(tau)
    return (norm.ppf(0.975) ** 2 * 1.5 * norm.pdf(z) ** 2 / ((2 * z**2 + 1) * n)) ** (1 / 3)


def compute_nid_densities(y, X, tau, weights=None, n=None):
    """Return the Hendricks-Koenker densities, with zero where the two fits coincide or cross."""
    h = compute_hall_sheather_bandwidth(n or len(y), tau)
    spread = X @ (
        solve_full_lp(y, X, tau + h, weights)[1] - solve_full_lp(y, X, tau - h, weights)[1]
    )
    return np.where(spread > 1e-9, 2 * h / spread.clip(1e-9), 0)


def compute_rank_scores(y, X, tau, weights=None):
    """Return the dual solution divided by the weights, for data without ties."""
    w = np.ones(len(y)) if weights is None else weights
    result = linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=np.outer(w, [tau - 1, tau]))
    return result.x / w


def make_dummies(*factors):
    """Return the indicator columns of every level of every factor."""
    return np.hstack([pd.get_dummies(factor).to_numpy(float) for factor in factors])


def make_degenerate_panel(seed):
    """Generate a small panel with ties, singletons, and nested or disconnected factors.

    Returns y, X, the factors as columns, tau and weights. No column is absorbed.
    """
    rng = np.random.default_rng(seed)
    while True:
        n, p = int(rng.integers(6, rng.choice([30, 150, 900]))), rng.integers(0, 4)
        unit_sizes = rng.lognormal(0, rng.choice([0, 1.5]), rng.integers(1, n // 2))
        unit = rng.choice(len(unit_sizes), n, p=unit_sizes / unit_sizes.sum())
        factor_options = [
            rng.integers(0, rng.integers(1, 12), n),  # crossed
            unit // 3,  # nested
            3 * (unit % 3) + rng.integers(0, 3, n),  # three disconnected components
            unit // 2 + rng.integers(0, 2, n),  # connected only through adjacent levels
        ]
        choices = rng.integers(0, 4, rng.integers(3))
        factors = np.column_stack([unit, *(factor_options[k] for k in choices)])
        column_options = [
            rng.integers(0, 2, (n, p)),
            rng.integers(-3, 4, (n, p)),
            rng.normal(size=(n, p)),
        ]
        X = np.choose(rng.integers(0, 3, p), column_options)
        signal = X @ rng.integers(-2, 3, p) + factors.sum(axis=1) % 5
        y = [
            signal + rng.integers(-2, 3, n),
            signal + rng.normal(size=n) * (rng.random(n) < 0.3),
            (signal + rng.normal(size=n)).clip(0),
            rng.integers(0, 2, n) * 1.0,
            signal + rng.standard_t(2, n),
        ][rng.integers(5)]
        weights = [None, rng.integers(1, 4, n) * 1.0, rng.lognormal(size=n)][rng.integers(3)]
        tau = rng.choice([0.5, 0.5, 0.25, 0.9, 1 / 3, 0.01, rng.uniform(0.01, 0.99)])
        D = make_dummies(*factors.T)
        if np.linalg.matrix_rank(np.hstack([D, X])) == np.linalg.matrix_rank(D) + p:
            return y, X, factors, float(tau), weights


def make_balanced_panel(unit_count, period_count, seed=0, scale_slope=0.0):
    """Return a balanced panel. The slopes are ``1 + scaling * norm.ppf(tau)`` for x, 1 for z."""
    rng, n = np.random.default_rng(seed), unit_count * period_count
    unit, period = np.divmod(np.arange(n), period_count)
    effect = rng.normal(size=unit_count)[unit]
    x, z = rng.uniform(0, 3, n), rng.normal(size=n) + effect / 2
    y = effect + x + z + (1 + scale_slope * x) * rng.normal(size=n)
    return pd.DataFrame({"y": y, "x": x, "z": z, "unit": unit, "period": period})


def solve_lasso_lp(y, X, tau, penalties, weights=None):
    """Return the minimum of ``sum(w rho) + penalties @ abs(b)``, by HiGHS on the full dual LP."""
    w = np.ones(len(y)) if weights is None else weights
    A, bounds = np.vstack([X.T, -X.T]), np.outer(w, [tau - 1, tau])
    result = linprog(
        -y, A_ub=A, b_ub=np.tile(penalties, 2), bounds=bounds, options=STRICT_TOLERANCES
    )
    assert result.status == 0, result.message
    return -result.fun


def solve_constrained_lp(
    y, X, taus, weights=None, inequalities=None, equalities=None, noncrossing_rows=None
):
    """Return the minimum loss summed over taus, by HiGHS on the full dual LP; None if infeasible.

    ``inequalities`` and ``equalities`` are pairs (R, r), for ``R @ b >= r`` and ``R @ b == r``. The
    fits must not cross at the design rows ``noncrossing_rows``.
    """
    (n, p), K = X.shape, len(taus)
    w, identity = np.ones(n) if weights is None else weights, sparse.eye(K)
    blocks, costs = [sparse.kron(identity, X.T)], [np.tile(y, K)]
    bounds = [np.outer(w, [tau - 1, tau]) for tau in taus]
    constraints = [(identity, *inequalities, 0)] if inequalities else []
    constraints += [(identity, *equalities, -np.inf)] if equalities else []
    if noncrossing_rows is not None:
        constraints.append(
            (
                np.diff(np.eye(K)[np.argsort(taus)], axis=0),
                noncrossing_rows,
                0 * noncrossing_rows[:, 0],
                0,
            )
        )
    for tau_weights, R, r, lower_bound in constraints:
        blocks.append(sparse.kron(sparse.coo_array(tau_weights), R).T)
        costs.append(np.tile(r, tau_weights.shape[0]))
        bounds.append(np.tile([lower_bound, np.inf], (len(costs[-1]), 1)))
    A, bounds = sparse.hstack(blocks), np.vstack(bounds)
    result = linprog(
        -np.hstack(costs), A_eq=A, b_eq=np.zeros(K * p), bounds=bounds, options=STRICT_TOLERANCES
    )
    assert result.status in (0, 3), result.message
    return None if result.status else -result.fun


def make_growth_data(n, seed=0):
    """Return children's weights from age 0 to 18: skewed, with a variance that grows with age."""
    rng = np.random.default_rng(seed)
    age = 18 * rng.random(n) ** 1.5
    median = 3.5 + 7 * (1 - np.exp(-1.2 * age)) + 1.7 * age + 22 / (1 + np.exp(13 - age))
    return pd.DataFrame({"age": age, "kg": median * rng.lognormal(0, 0.1 + age / 200)})
