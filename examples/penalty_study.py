"""Inference after a lasso and under constraints, rules for alpha, and confidence bands.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from studies import main

from qrci import QuantReg
from qrci.inference import Boot

DESIGNS = [
    "strong",
    "weak for y",
    "weak for both",
    "decaying",
    "binary",
    "heteroscedastic",
    "clustered",
]


def draw_correlated_columns(n, p, rng):
    """Return p columns with correlation 0.5 between adjacent ones, and a constant column."""
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = 0.5 * X[:, j - 1] + 0.75**0.5 * X[:, j]
    return pd.DataFrame(X).add_prefix("x").assign(const=1.0)


def contains_value(interval, value):
    return interval.iloc[0] <= value <= interval.iloc[1] if interval.notna().all() else np.nan


def simulate_selection(design, tau, rng):
    """Simulate n = 200 rows and 300 columns, of which 5 affect both d and y."""
    n, X, groups, noise = (
        200,
        draw_correlated_columns(200, 300, rng),
        None,
        rng.normal(size=(2, 200)),
    )
    confounders = X.iloc[:, :50:10].sum(axis=1)
    if design == "decaying":
        confounders = X.iloc[:, :300] @ (2 / np.arange(1, 301) ** 2)
    if design == "clustered":
        groups = np.arange(n) // 4
        noise = (noise + rng.normal(size=(2, 50))[:, groups]) / 2**0.5
    d = (0.25 if design == "weak for both" else 0.5) * confounders + noise[0]
    d = (d > 0) * 1.0 if design == "binary" else d
    scale = np.exp(0.3 * d) if design == "heteroscedastic" else 1
    confounder_effect = (0.3 if "weak" in design else 1) * confounders
    y = d + confounder_effect + scale * (noise[1] - stats.norm.ppf(tau))
    fit = QuantReg(y, X.assign(d=d), groups=groups).fit_regularized(tau, "pivotal", unpenalized="d")
    method = Boot(n_boot=199, n_jobs=1)
    return {
        "double selection": contains_value(fit.conf_int(se=method).loc["d"], 1),
        "refit": contains_value(fit.refit().conf_int(se=method).loc["d"], 1),
    }


def simulate_alpha_rules(n, p, tau, rng):
    """Simulate 5 nonzero coefficients, from 1 down to 0.4, with t(3) errors."""
    X, b = draw_correlated_columns(n + 2000, p, rng), np.zeros(p + 1)
    b[:50:10] = np.linspace(1, 0.4, 5)
    errors = rng.standard_t(3, len(X)) - stats.t.ppf(tau, 3)
    model, metrics = QuantReg((X @ b + errors)[:n], X[:n]), {}
    for name, options in {
        "cv": {},
        "bic": {"alpha": "bic"},
        "pivotal": {"alpha": "pivotal"},
        "adaptive": {"penalty_weights": "adaptive"},
    }.items():
        fit = model.fit_regularized(tau, **options)
        true_positive_count = np.count_nonzero(fit.params[b != 0])
        metrics[name, "true positives"] = true_positive_count / 100
        metrics[name, "false positives"] = (len(fit.selected) - true_positive_count) / 100
        metrics[name, "RMSE"] = np.sqrt(np.mean((fit.predict(X[n:]) - X[n:] @ b) ** 2)) / 100
    return metrics


def simulate_constraints(distance, tau, rng):
    """Constrain 6 slopes to be nonnegative; each is about ``distance`` standard errors from 0."""
    X = draw_correlated_columns(300, 7, rng)
    X.iloc[:, :6] += 1
    slope = distance * 0.1
    y = slope * X.iloc[:, :6].sum(axis=1) + X.x6 + rng.normal(size=300) - stats.norm.ppf(tau)
    model, method = QuantReg(y, X), Boot(n_boot=199, n_jobs=1)
    intervals = model.fit(tau, constraints=(np.eye(8)[:6], 0)).conf_int(se=method)
    equality_intervals = model.fit(tau, constraints="x0 = x1, x1 = x2").conf_int(se=method)
    return {
        "constrained slope": contains_value(intervals.loc["x0"], slope),
        "unconstrained slope": contains_value(intervals.loc["x6"], 1),
        "intercept": contains_value(intervals.loc["const"], 0),
        "equal slopes": contains_value(equality_intervals.loc["x0"], slope),
    }


def simulate_bands(n, rng):
    """Fit 7 non-crossing centiles of a lognormal response on a spline with 8 columns."""
    taus, age = [0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97], rng.uniform(0, 1, n)

    def compute_curve(age, z):
        return (1 + 3 * age - age**2) * np.exp(0.25 * z)

    data, grid = (
        {"age": age, "y": compute_curve(age, rng.normal(size=n))},
        np.linspace(0.02, 0.98, 49),
    )
    model = QuantReg.from_formula("y ~ bs(age, df=7, lower_bound=0, upper_bound=1)", data)
    prediction = model.fit(taus, noncrossing=True).get_prediction(
        {"age": grid}, n_boot=199, n_jobs=1
    )
    metrics = {}
    for kind in ("pointwise", "simultaneous"):
        band = prediction.conf_int(simultaneous=kind == "simultaneous")
        for tau in (0.03, 0.5, 0.97):
            true_curve = compute_curve(grid, stats.norm.ppf(tau))
            is_covered = (band.loc[tau][0] <= true_curve) & (true_curve <= band.loc[tau][1])
            metrics[kind, tau] = is_covered.mean() if kind == "pointwise" else is_covered.all()
    return metrics


STUDIES = {
    "selection": (simulate_selection, product(DESIGNS, (0.5, 0.8))),
    "rules": (simulate_alpha_rules, [(200, 300, 0.5), (200, 300, 0.9), (2000, 50, 0.5)]),
    "constraints": (simulate_constraints, product((0, 1, 3), (0.5, 0.9))),
    "bands": (simulate_bands, [(500,), (3000,)]),
}

if __name__ == "__main__":
    main(__doc__, STUDIES, 2011, "in percent or, for rules, as means", runs=500)
