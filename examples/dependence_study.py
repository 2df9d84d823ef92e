"""qmet's family-wise error rate and power with clusters, weights and missing values.

Prints tables of docs/validation.md. Pass study names to run a subset. Every test has 200 predictors
and 199 permutations.
"""

from itertools import product

import numpy as np
from scipy.signal import lfilter
from studies import main

from qrci import qmet

PREDICTOR_COUNT = 200
OPTIONS = {"method": "score", "n_boot": 199, "gain": False, "n_jobs": 1}


def draw_series(process, sizes, column_count, rng):
    """Return independent columns, each with one series per cluster, of mean variance 1."""
    shocks = rng.normal(size=(len(sizes), sizes.max(), column_count))
    if process == "random walk":
        shocks = shocks.cumsum(axis=1) / np.sqrt((sizes.max() + 1) / 2)
    elif process == "AR(0.9)":
        shocks[:, 1:] *= np.sqrt(1 - 0.9**2)
        shocks = lfilter([1], [1, -0.9], shocks, axis=1)
    return shocks[np.arange(sizes.max()) < sizes[:, None]]


def draw_clusters(process, variant, cluster_count, rng):
    """Return y, X and groups under the null. The cluster size is 30 or depends on ``variant``."""
    sizes = np.full(cluster_count, 5 if variant == "5 rows" else 30)
    if variant == "uneven":
        sizes = np.geomspace(4, 100, cluster_count).astype(int)
    groups = np.repeat(np.arange(cluster_count), sizes)
    X = draw_series(process, sizes, PREDICTOR_COUNT, rng)
    y = draw_series(process, sizes, 1, rng)[:, 0]
    if process == "random slopes":
        # Each predictor and y have a linear time trend with a random slope per cluster.
        time = np.concatenate([np.linspace(-1.7, 1.7, size) for size in sizes])
        X += time[:, None] * rng.normal(size=(cluster_count, PREDICTOR_COUNT))[groups]
        y += time * rng.normal(size=cluster_count)[groups] + rng.normal(size=cluster_count)[groups]
        X, y = X / np.sqrt(2), y / np.sqrt(3)
    if process == "slopes on X":
        y += (X[:, :5] * rng.normal(size=(cluster_count, 5))[groups]).sum(axis=1)
    if variant == "indicators":
        X = np.linspace(0, 2, PREDICTOR_COUNT) < X
    if variant == "correlated":
        X += rng.normal(size=(len(y), 1))
    return y, X, groups


def simulate_level(process, variant, cluster_count, tau, rng):
    y, X, groups = draw_clusters(process, variant, cluster_count, rng)
    options = {"groups": groups, "rng": rng, **OPTIONS}
    if variant == "given":
        covariates = rng.normal(size=(cluster_count, 3))[groups]
        options["given"] = np.column_stack([covariates, X[:, -2:]])
    if variant == "basis":
        options["basis"] = 2
    if variant == "weights":
        options["weights"] = rng.lognormal(0, 0.7, cluster_count)[groups]
    return summarize_rejections(qmet.marginal_test(y, X, tau, **options))


def summarize_rejections(test):
    return {
        "family-wise": (test.table.p_fwer <= 0.05).any(),
        "any by FDR": (test.table.p_fdr <= 0.05).any(),
        "pvalue <= 0.01": (test.table.pvalue <= 0.01).mean(),
    }


def simulate_power(process, cluster_count, slope, tau, rng):
    y, X, groups = draw_clusters(process, "plain", cluster_count, rng)
    test = qmet.marginal_test(y + slope * X[:, 0], X, tau, groups=groups, rng=rng, **OPTIONS)
    return {"detected": test.table.p_fwer[0] <= 0.05}


def simulate_sampling(design, tau, rng):
    """Draw 600 rows under the null, with sampling or missingness that depends on y and X."""
    y = rng.normal(size=60_000)
    factor = rng.normal(size=len(y))
    is_high = y > np.quantile(y, 0.8)
    weights = {
        "weights: y and x high": np.where(is_high & (factor > 0.5), 8.0, 1.0),
        "weights: y and x high, oversampled": np.where(is_high & (factor > 0.5), 1.0, 8.0),
        "weights: y and x extreme": np.where((np.abs(y) > 1) & (np.abs(factor) > 1), 6.0, 1.0),
        "weights: exp(x y / 2)": np.exp((y * factor / 2).clip(-1.5, 1.5)),
        "missing by y": np.ones(len(y)),
    }[design]
    rows = rng.choice(len(y), 600, p=1 / weights / (1 / weights).sum())
    y, X = y[rows], factor[rows, None] + rng.normal(size=(600, PREDICTOR_COUNT)) / 2
    options = {"weights": weights[rows]}
    if design == "missing by y":
        X[rng.random(X.shape) < 0.8 * ~is_high[rows, None]] = np.nan
        options = {"missing": "by_column"}
    return summarize_rejections(qmet.marginal_test(y, X, tau, rng=rng, **OPTIONS, **options))


PROCESSES = ("AR(0.9)", "random walk", "random slopes", "slopes on X", "independent")
VARIANTS = ("uneven", "5 rows", "indicators", "correlated", "given", "basis", "weights")
SAMPLING_DESIGNS = (
    "weights: y and x high",
    "weights: y and x high, oversampled",
    "weights: y and x extreme",
    "weights: exp(x y / 2)",
    "missing by y",
)
VARIANT_CELLS = [
    *product(["AR(0.9)", "random slopes"], VARIANTS, [20], [0.5]),
    *product(["AR(0.9)", "random slopes"], ["uneven", "indicators"], [20], [0.9]),
]
POWER_CELLS = [
    *product(["AR(0.9)"], (20, 50), (0.3, 0.6), [0.5]),
    *product(["AR(0.9)"], [50], (0.6, 1.0), [0.9]),
    *product(["random slopes"], [20], [0.6], [0.5]),
    *product(["independent"], [20], [0.3], [0.5]),
]
STUDIES = {
    "clusters": (simulate_level, product(PROCESSES, ["plain"], (20, 50), (0.5, 0.9))),
    "few_clusters": (simulate_level, product(PROCESSES[:3:2], ["plain"], (5, 10, 19), [0.5])),
    "variants": (simulate_level, VARIANT_CELLS),
    "power": (simulate_power, POWER_CELLS),
    "sampling": (simulate_sampling, product(SAMPLING_DESIGNS, (0.5, 0.9))),
}


if __name__ == "__main__":
    main(__doc__, STUDIES, 2002, "in percent", runs=500)
