"""Coverage and length of the default confidence intervals of CountQuantReg.

Prints tables of docs/validation.md. Pass study names to run a subset. No design has a log-linear
quantile, so the true coefficients are the estimator's population values, by numerical integration.
"""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy import optimize, stats
from studies import main

from qrci import CountQuantReg, errors
from qrci.inference import Boot

TERMS = ["const", "x", "treated"]
SLOPES = np.array([0.4, 0.3])
TREATED_SHARE, CLUSTER_CORRELATION, DISPERSION = 0.4, 0.5, 1.5
# The share of structural zeros, and the distribution of the other counts for a given mean.
FAMILIES = {
    "Poisson": (0, stats.poisson, lambda mean: (mean,)),
    "negative binomial": (0, stats.nbinom, lambda mean: (DISPERSION, 1 / (1 + mean / DISPERSION))),
    "zero-inflated": (0.35, stats.poisson, lambda mean: (mean,)),
}
TAUS = (0.25, 0.5, 0.9)
# Each cell has the arguments of simulate_counts.
STUDIES = {
    "small": product(FAMILIES, [2], [200], (1, 5), [TAUS], [None]),
    "large": [
        *product(FAMILIES, [2], [2000], [1], [TAUS], [None]),
        ("negative binomial", 2, 2000, 20, TAUS, None),
    ],
    "zeros": [
        *product(["Poisson"], (1, 0.3, 0.05), [200], [1], [(0.1, 0.5)], (None, 50)),
        *product(["zero-inflated"], [1], [2000], [1], [(0.1,)], (None, 50)),
    ],
    "jitters": product(["Poisson"], [2], [200], [1], [(0.5,)], (1, 5)),
    "large counts": [("negative binomial", 1000, 200, 1, (0.5,), None)],
}


def build_design(uniforms):
    """Return X and the exposure, from three uniform variables."""
    x, treated = stats.norm.ppf(uniforms[0]), uniforms[1] < TREATED_SHARE
    return np.column_stack([np.ones(len(x)), x, treated]), 2 ** (2 * uniforms[2] - 1)


@cache
def compute_true_coef(family, base_mean, tau):
    """Solve ``E[x (tau - P(y + U <= tau + exposure * exp(x'b)))] = 0`` on a grid of predictors."""
    grids = ((np.arange(size) + 0.5) / size for size in (400, 5, 10))
    X, exposure = build_design([x.ravel() for x in np.meshgrid(*grids)])
    zero_share, distribution, get_parameters = FAMILIES[family]
    counts = distribution(*get_parameters(base_mean * exposure * np.exp(X[:, 1:] @ SLOPES)))

    def compute_score(coef):
        z = tau + exposure * np.exp(X @ coef)
        below = counts.cdf(np.floor(z) - 1) + z % 1 * counts.pmf(np.floor(z))
        return (tau - zero_share * z.clip(None, 1) - (1 - zero_share) * below) @ X / len(X)

    solution = optimize.root(compute_score, [np.log(base_mean * tau), *SLOPES])
    assert solution.success
    return solution.x


def simulate_counts(family, base_mean, n, cluster_size, taus, n_jitter, rng):
    """Clusters share ``treated``, and their counts are linked by a Gaussian copula."""
    cluster = np.arange(n) // cluster_size
    X, exposure = build_design([rng.random(n), rng.random(n)[cluster], rng.random(n)])
    shares = np.sqrt([CLUSTER_CORRELATION, 1 - CLUSTER_CORRELATION])
    ranks = stats.norm.cdf(shares @ [rng.normal(size=n)[cluster], rng.normal(size=n)])
    zero_share, distribution, get_parameters = FAMILIES[family]
    parameters = get_parameters(base_mean * exposure * np.exp(X[:, 1:] @ SLOPES))
    y = distribution.ppf(((ranks - zero_share) / (1 - zero_share)).clip(0), *parameters).clip(0)
    model = CountQuantReg(y, X, exposure=exposure, groups=cluster if cluster_size > 1 else None)
    result = model.fit(taus, n_jitter=n_jitter, rng=rng, se=Boot(n_boot=99, rng=rng, n_jobs=1))
    try:
        bounds = result.conf_int().to_numpy().reshape(len(taus), -1, 2)
    except errors.NothingEstimableError:
        bounds = np.full((len(taus), len(TERMS), 2), np.nan)
    outcomes = {}
    for k, tau in enumerate(taus):
        truth, (lower, upper) = compute_true_coef(family, base_mean, tau), bounds[k].T
        columns = {
            "covers": np.where(np.isnan(lower), np.nan, (lower < truth) & (truth < upper)),
            "length": upper - lower,
            "error": result.estimate.coef[k] - truth,
            "integrated": [result.estimate.statistics["is_integrated"][k]] * len(TERMS),
        }
        for name, values in columns.items():
            outcomes |= {(tau, name, term): x for term, x in zip(TERMS, values, strict=True)}
    return pd.Series(outcomes, dtype=float)


def summarize_runs(runs):
    rows = {}
    for tau in runs.columns.unique(0):
        table = runs[tau]
        spread = 2 * stats.norm.ppf(0.975) * table["error"].where(table["covers"].notna()).std()
        rows[tau] = pd.Series(
            {
                **100 * table["covers"].mean(),
                "length": (table["length"].mean() / spread).mean(),
                "withheld": 100 * table["covers"].isna().any(axis=1).mean(),
                "integrated": 100 * table["integrated"].mean(axis=None),
            }
        )
    return pd.concat(rows)


if __name__ == "__main__":
    caption = "in percent, with the length relative to 3.92 standard deviations of the estimate"
    studies = {name: (simulate_counts, cells) for name, cells in STUDIES.items()}
    main(__doc__, studies, 2005, caption, 500, summarize_runs)
