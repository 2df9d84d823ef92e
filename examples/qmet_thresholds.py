"""qmet just below and just above each threshold of its defaults.

Prints tables of docs/validation.md. Pass study names to run a subset. Tests use 199 resamples.
"""

from itertools import product

import numpy as np
from scipy import optimize, stats
from studies import main

from qrci import qmet

ROW_COUNT = 200
OPTIONS = {"n_boot": 199, "n_jobs": 1}


def build_predictor_values(threshold, value, row_count):
    """Return standardised values that have the given kurtosis, skewness or fraction of ties."""
    x = np.linspace(-1, 1, row_count)
    if threshold == "kurtosis":
        power = optimize.brentq(lambda a: stats.kurtosis(x * abs(x) ** a) + 3 - value, 0, 9)
        x = x * abs(x) ** power
    if threshold == "skewness":
        x = np.exp(x * optimize.brentq(lambda a: stats.skew(np.exp(a * x)) - value, 0.1, 9))
    if threshold == "ties in X":
        x = np.arange(row_count) * round(row_count * (1 - value)) // row_count
    return stats.zscore(x)


def add_point_mass(y, tie_count):
    """Return y with ``tie_count`` values around its median replaced by the median."""
    y, median = y.copy(), np.median(y)
    y[np.argsort(y)[(len(y) - tie_count) // 2 :][:tie_count]] = median
    return y


def simulate_method(threshold, value, rng):
    """Run the default under the null, and with a slope of 0.3 on one of 100 predictors."""
    row_count = value if threshold == "rows at tau 0.75" else ROW_COUNT
    tau = 0.75 if threshold == "rows at tau 0.75" else 0.5
    values = build_predictor_values(threshold, value, row_count)
    X = rng.permuted(np.tile(values, (value if threshold == "columns" else 100, 1)), axis=1).T
    errors, results = rng.normal(size=row_count), {}
    for name, slope in (("level", 0), ("power", 0.3)):
        y = errors + slope * X[:, 0]
        y = add_point_mass(y, value) if threshold == "ties in y" else y
        test = qmet.marginal_test(y, X, tau, rng=rng, gain=False, **OPTIONS)
        results |= {name: test.pvalue <= 0.05, "adaptive": test.method == "adaptive"}
    return results


def simulate_weights(z_score, rng):
    """Draw weights that depend on a predictor, and correlate with the scores at ``z_score``."""
    y, X = rng.normal(size=400), rng.normal(size=(400, 100))
    noise = X[:, 0] + rng.normal(size=400)

    def compute_weights(slope):
        return np.exp(noise / 2 + slope * y)

    def compute_z_score(slope):
        weights = compute_weights(slope)
        is_high = y > np.quantile(y, 0.5, weights=weights, method="inverted_cdf")
        return np.corrcoef(np.log(weights), is_high)[0, 1] * np.sqrt(400)

    weights = compute_weights(optimize.brentq(lambda a: compute_z_score(a) - z_score, -1, 1))
    return {
        name: qmet.marginal_test(response, X, weights=weights, rng=rng, **OPTIONS).pvalue <= 0.05
        for name, response in (("level", y), ("power", y + 0.25 * X[:, 1]))
    }


def simulate_tails(tie_count, rng):
    """Return the rates of small p-values of null indicators, with a point mass at the median."""
    y = add_point_mass(rng.normal(size=400), tie_count)
    X = rng.random((400, 200)) < np.linspace(0.01, 0.05, 200)
    pvalues = qmet.marginal_test(y, X, n_boot=0, gain=False, n_jobs=1).table.pvalue
    return {f"pvalue <= {level}": (pvalues <= level).mean() for level in (0.01, 0.05, 0.06)}


def simulate_selection(tie_count, rng):
    """Run forward selection where column 0 has an effect and column 1 is correlated with it."""
    X = rng.normal(size=(300, 50))
    X[:, 1] = (X[:, 0] + X[:, 1]) / np.sqrt(2)
    y = add_point_mass(0.5 * X[:, 0] + rng.normal(size=300), tie_count)
    selected = qmet.forward_select(y, X, method="score", rng=rng, **OPTIONS).selected
    return {"effect enters first": selected[:1] == [0], "noise enters": bool(set(selected) - {0})}


def simulate_standard_errors(row_count, tau, rng):
    """Fit 200 null genotypes to a lognormal response. 100 runs fit 20,000."""
    frequencies = np.geomspace(0.005, 0.5, 200)
    X = rng.binomial(2, frequencies, (row_count, 200))
    t = qmet.marginal_fit(rng.lognormal(size=row_count), X, tau, n_jobs=1)["t"].abs()
    return {
        "count over 4.5 in 20,000": (t > 4.5).sum(),
        "over 1.96": (t.dropna() > 1.96).mean(),
        "NaN": t.isna().mean(),
        "NaN if frequency > 5%": t[frequencies > 0.05].isna().mean(),
    }


METHOD_CELLS = {
    "rows at tau 0.75": (199, 200),
    "ties in y": (14, 15),
    "kurtosis": (3.28, 3.32),
    "skewness": (0.59, 0.61),
    "ties in X": (0.49, 0.51),
}
STUDIES = {
    "method": (simulate_method, [(k, v) for k, values in METHOD_CELLS.items() for v in values]),
    "cells": (simulate_method, product(["columns"], (5000, 5001))),
    "weights": (simulate_weights, product((2.3, 2.7))),
    "tails": (simulate_tails, product((0, 38, 42))),
    "selection": (simulate_selection, product((32, 38))),
    "standard_errors": (simulate_standard_errors, product((500, 2000), (0.1, 0.9, 0.95))),
}


if __name__ == "__main__":
    main(__doc__, STUDIES, 2018, "in percent", runs=500)
