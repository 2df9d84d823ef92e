"""Time penalised and non-crossing fits against conquer, quantreg, scikit-learn and HiGHS."""

import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from harness import make_data, print_timing, time_job, time_r_code, to_formula_data
from sklearn import linear_model

from qrci import QuantReg
from qrci.sklearn import QuantileRegressor

sys.path.insert(0, str(Path(__file__).parents[1]))
from oracles import make_growth_data, solve_constrained_lp

KINDS = ["independent", "correlated"]
CENTILES = [0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97]


def _make_sparse_coefficient_data(n, p, kind):
    """Return data with 10 nonzero slopes. With ``kind="correlated"``, columns share a factor."""
    X, rng = make_data(n, p + 1, seed=3)[1], np.random.default_rng(3)
    if kind == "correlated":
        X[:, 1:] = 0.8 * X[:, 1:] + 0.6 * rng.normal(size=(n, 1))
    return X[:, 1:11] @ np.linspace(1.5, 0.3, 10) + rng.standard_t(3, n), X


def _fit_sklearn(y, X, alpha):
    return linear_model.QuantileRegressor(alpha=alpha).fit(X[:, 1:], y)


def benchmark_lasso_paths():
    """Paths of 50 alphas. An exact peer's time is extrapolated from 5 of them."""
    for shape, kind in product([(200, 2000), (1000, 200), (50_000, 100)], KINDS):
        _time_lasso_path(*shape, kind)


def _time_lasso_path(n, p, kind):
    y, X = _make_sparse_coefficient_data(n, p, kind)
    alphas = QuantReg(y, X).fit_regularized(alpha=1).path.index.to_numpy()
    code = f"conquer.reg(X[, -1], y, lambda = c({', '.join(map(str, alphas[::-1]))}))"
    peer_times, alpha_subset = (
        {"conquer": time_r_code(code, y, X, setup="library(conquer)")},
        alphas[4::10],
    )
    loop = (
        f"for (a in c({', '.join(map(str, alpha_subset))})) rq.fit.lasso(X, y, lambda = 2 * n * a)"
    )
    peer_times["quantreg"] = 10 * time_r_code(loop, y, X)
    if n <= 1000:
        peer_times["scikit-learn"] = 10 * time_job(
            lambda: [_fit_sklearn(y, X, a) for a in alpha_subset]
        )
    seconds = time_job(lambda: QuantReg(y, X).fit_regularized(alpha=alphas))
    print_timing(f"{n:,} x {p:,}, {kind}", seconds, **peer_times)
    if p <= 200:
        frame, formula = to_formula_data(y, X)
        seconds = time_job(
            lambda: QuantReg.from_formula(formula, frame).fit_regularized(alpha=alphas)
        )
        print_timing("  from a formula", seconds, **peer_times)
    print_timing(
        "  the default, 10-fold cross-validation",
        time_job(lambda: QuantReg(y, X).fit_regularized()),
    )


def benchmark_lasso_estimator():
    """One alpha, through scikit-learn's interface."""
    for n, p in [(200, 2000), (10_000, 50)]:
        y, X = _make_sparse_coefficient_data(n, p, "independent")
        for alpha in (0.1, 0.01):
            seconds = time_job(partial(QuantileRegressor(alpha=alpha).fit, X[:, 1:], y))
            peer_seconds = time_job(partial(_fit_sklearn, y, X, alpha))
            print_timing(f"{n:,} x {p:,}, alpha {alpha}", seconds, sklearn=peer_seconds)


def benchmark_noncrossing():
    """Seven centiles on 15 spline columns, with and without ages at which they all coincide."""
    for n, has_coinciding_centiles in product((7000, 100_000), (False, True)):
        data = make_growth_data(n, seed=4)
        if has_coinciding_centiles:
            scale = (np.abs(data.age - 9) - 2).clip(0)
            noise = np.random.default_rng(4).normal(size=n)
            data["kg"] = 3 * data.age + scale * noise + np.sin(data.age)
        else:
            data.loc[:9, "age"] = np.linspace(18, 22, 10)
        model = QuantReg.from_formula("kg ~ bs(age, df=14)", data)
        crossing_count = len(model.fit(CENTILES).crossing())
        peer_times = {"unconstrained fits": time_job(partial(model.fit, CENTILES))}
        if n <= 7000:
            y, X = model.endog, model.exog
            peer_times["HiGHS"] = time_job(
                partial(solve_constrained_lp, y, X, CENTILES, noncrossing_rows=X)
            )
        seconds = time_job(partial(model.fit, CENTILES, noncrossing=True))
        print_timing(f"{n:,} rows, of which {crossing_count} crossed", seconds, **peer_times)
