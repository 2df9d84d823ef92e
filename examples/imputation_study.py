"""Coverage of pooled intervals, and size of pooled joint tests, with 30% of one column missing.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy import special, stats
from studies import main

from qrci import QuantReg, pool_imputations

TAUS = [0.5, 0.9]
IMPUTER_TAUS = np.linspace(0.02, 0.98, 13)
# Each cell has the row count, the number of imputations, the incomplete column and the method.
CELLS = [
    (300, 5, "x", "boot"),
    (300, 5, "y", "boot"),
    (100, 5, "x", "boot"),
    (1000, 3, "x", "nid"),
]


def impute_by_normal_model(data, name, is_missing, rng):
    """Draw the missing values from the posterior predictive distribution of a linear model."""
    X, y = data.drop(columns=name).assign(one=1.0).to_numpy(), data[name].to_numpy(copy=True)
    observed = X[~is_missing]
    coef, [sum_of_squares], *_ = np.linalg.lstsq(observed, y[~is_missing])
    scale = np.sqrt(sum_of_squares / rng.chisquare(len(observed) - X.shape[1]))
    root = np.linalg.cholesky(np.linalg.inv(observed.T @ observed))
    coef += scale * root @ rng.normal(size=len(coef))
    y[is_missing] = X[is_missing] @ coef + scale * rng.normal(size=is_missing.sum())
    return data.assign(**{name: y})


def impute_by_quantiles(data, name, is_missing, rng):
    """Draw the missing values from the quantile regressions of a resample of the complete rows."""
    X, y = data.drop(columns=name).assign(one=1.0).to_numpy(), data[name].to_numpy(copy=True)
    rows = rng.choice(np.flatnonzero(~is_missing), np.count_nonzero(~is_missing))
    quantiles = X[is_missing] @ QuantReg(y[rows], X[rows]).fit(IMPUTER_TAUS).params.to_numpy()
    y[is_missing] = [np.interp(rng.random(), IMPUTER_TAUS, np.sort(row)) for row in quantiles]
    return data.assign(**{name: y})


def simulate_imputation(impute_column, row_count, imputation_count, incomplete, se, rng):
    data = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["x", "z", "u", "v"])
    data["x"] += (data.z + data.u) / 2
    data["y"] = data.x + data.z + rng.normal(size=row_count)
    # Whether a value is missing depends on an observed column; 30% are on average.
    cause = stats.zscore(data["y" if incomplete == "x" else "x"])
    is_missing = rng.random(row_count) < special.expit(np.asarray(cause) - 1.02)
    copies = (impute_column(data, incomplete, is_missing, rng) for _ in range(imputation_count))
    fits = (QuantReg.from_formula("y ~ x + z + u + v", copy).fit(TAUS) for copy in copies)
    options = {"n_boot": 100, "rng": rng, "n_jobs": 1} if se == "boot" else {}
    pooled = pool_imputations(fits, se=se, **options)
    outcomes = {}
    for result in pooled:
        bounds = result.conf_int()
        for term, truth in {"Intercept": stats.norm.ppf(result.tau), "x": 1, "z": 1}.items():
            outcomes[f"{term} {result.tau}"] = bounds.loc[term, 0] < truth < bounds.loc[term, 1]
        outcomes[f"Wald {result.tau}"] = result.wald_test("x = 1, z = 1, u, v").pvalue < 0.05
    return outcomes | {
        "equal slopes": pooled.test_equal_slopes().pvalue < 0.05,
        "no effect": pooled.test_no_effect(["u", "v"]).pvalue < 0.05,
        "missing information": pooled.fraction_missing_information.loc["x", 0.5],
    }


if __name__ == "__main__":
    caption = "the coverage of each coefficient and the size of each test, in percent"
    studies = {
        "normal": (partial(simulate_imputation, impute_by_normal_model), CELLS),
        "quantile": (partial(simulate_imputation, impute_by_quantiles), CELLS[1:2]),
    }
    main(__doc__, studies, 1987, caption, 500)
