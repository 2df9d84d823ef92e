"""The error rates of qmet's hits.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from itertools import product

import numpy as np
from studies import main

from qrci import qmet

N, P, EFFECT_COUNT = 400, 200, 5


def draw_predictors(kind, rng, groups):
    """Return P columns, of which the first EFFECT_COUNT are independent of the others.

    With ``groups``, the intracluster correlation of the latent normal variables is 0.5.
    """

    def draw_normal():
        noise = rng.normal(size=(N, P))
        return noise if groups is None else (noise + rng.normal(size=(N, P))[groups]) / np.sqrt(2)

    Z = draw_normal()
    if kind == "correlated":
        Z[:, EFFECT_COUNT:] = (Z[:, EFFECT_COUNT:] + rng.normal(size=(N, 1))) / np.sqrt(2)
    if kind == "genotype":
        thresholds = rng.uniform(0, 1.6, P)
        return (thresholds < Z) * 1.0 + (thresholds < draw_normal())
    if kind == "rare":
        frequencies = np.r_[[0.05] * EFFECT_COUNT, rng.uniform(0.005, 0.05, P - EFFECT_COUNT)]
        return (Z.argsort(axis=0).argsort(axis=0) < frequencies * N) * 1.0
    return Z


def simulate_hits(kind, response, variant, tau, has_effects, rng):
    groups = np.sort(rng.choice(60, N, p=rng.dirichlet([3] * 60))) if variant == "groups" else None
    X, e, options = draw_predictors(kind, rng, groups), rng.normal(size=N), {"groups": groups}
    if groups is not None:
        e = (e + rng.standard_t(5, 60)[groups] * 0.775) / np.sqrt(2)
    signal = has_effects * X[:, :EFFECT_COUNT] @ (0.35 / X[:, :EFFECT_COUNT].std(axis=0))
    if response == "skewed":
        y = signal + np.exp(e)
    elif response == "count":
        y = rng.poisson(np.exp(0.5 + signal / 2 + e / 3))
    else:
        # The error's tau-quantile is 0, so column 0, which scales it, is null without effects.
        y = signal + np.exp(X[:, 0].clip(-2, 2) / 2) * (e - NORMAL_QUANTILES[tau])
    if variant == "missing":
        X[rng.random(X.shape) < 0.01], options["missing"] = np.nan, "by_column"
    if variant == "weights":
        options["weights"] = np.exp(X[:, -2].clip(-2, 2) / 2 + rng.normal(size=N) / 2)
    if variant == "survey":
        options["weights"] = np.where(y > np.quantile(y, 0.9), 5.0, 1.0)
    options |= {"method": "score", "n_boot": 199, "gain": False, "rng": rng, "n_jobs": 1}
    table = qmet.marginal_test(y, X, tau, **options).table
    is_null, p_fwer, p_fdr = table.index >= EFFECT_COUNT * has_effects, table.p_fwer, table.p_fdr
    return {
        "family-wise": (p_fwer[is_null] <= 0.05).any(),
        "false discovery": (p_fdr[is_null] <= 0.05).sum() / max((p_fdr <= 0.05).sum(), 1),
        "power": (p_fwer[~is_null] <= 0.05).sum() / EFFECT_COUNT,
    }


def simulate_tails(tau, response, rng):
    """Return the rate of small p-values among 10,000 null indicators, over the nominal rate."""
    X = (rng.random((2000, 10_000), np.float32) < np.geomspace(0.005, 0.05, 10_000)).view(np.int8)
    age = rng.normal(size=2000)
    y = rng.poisson(np.exp(age / 3)) if response == "count" else age + rng.lognormal(size=2000)
    pvalues = qmet.marginal_test(y, X, tau, given=age, n_boot=0, n_jobs=1).table.pvalue
    return {
        f"{threshold:g}": (pvalues < threshold).mean() / threshold / 100
        for threshold in (1e-3, 1e-4, 1e-5)
    }


def simulate_double_bootstrap(p, tau, rng):
    X = ((rng.normal(size=(200, p)) + rng.normal(size=(200, 1))) / np.sqrt(2)).clip(-2, 2)
    options = {"method": "adaptive", "c": "double", "n_boot": 299, "rng": rng, "n_jobs": 1}
    return {"rejected": qmet.marginal_test(rng.normal(size=200), X, tau, **options).pvalue <= 0.05}


NORMAL_QUANTILES = {0.5: 0.0, 0.9: 1.2815515655}
PREDICTOR_KINDS, RESPONSES = (
    ("normal", "correlated", "genotype", "rare"),
    ("skewed", "scaled", "count"),
)
STUDIES = {
    "hits": (
        simulate_hits,
        product(PREDICTOR_KINDS, RESPONSES, ["none"], NORMAL_QUANTILES, (0, 1)),
    ),
    "extras": (
        simulate_hits,
        product(
            PREDICTOR_KINDS[2:],
            ["skewed"],
            ["missing", "groups", "weights", "survey"],
            NORMAL_QUANTILES,
            (0, 1),
        ),
    ),
    "tails": (simulate_tails, [(0.5, "skewed"), (0.9, "skewed"), (0.75, "count")]),
    "double": (simulate_double_bootstrap, [(10, 0.5), (100, 0.75)]),
}


if __name__ == "__main__":
    main(__doc__, STUDIES, 1993, "in percent or, for tails, as a multiple of the nominal rate")
