"""Coverage and length of the default and the bias-corrected intervals with absorbed fixed effects.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from studies import main

from qrci import QuantReg
from qrci.inference import Boot

ERROR_DISTRIBUTIONS = {
    "normal": stats.norm(),
    "t(3)": stats.t(3),
    "chi2(3)": stats.chi2(3, scale=6**-0.5),
}
# Each cell has the arguments of simulate_panel. The error's scale is 1 + scale_slope * x.
STUDIES = {
    "short": [
        (200, period_count, tau, 1, "normal", "none")
        for period_count, tail in ((5, 0.8), (12, 0.9), (30, 0.95))
        for tau in (0.5, tail)
    ],
    "hard": [
        (2000, 5, 0.8, 1, "normal", "none"),
        (1000, 5, 0.8, 1, "t(3)", "none"),
        (1000, 5, 0.8, 1, "chi2(3)", "none"),
        (1000, 5, 0.2, 1, "chi2(3)", "none"),
        (2000, 5, 0.5, 1, "chi2(3)", "none"),
        (200, 12, 0.1, 1, "t(3)", "none"),
        (100, 30, 0.05, 1, "t(3)", "none"),
        (15, 10, 0.8, 1, "normal", "none"),
    ],
    "extreme": [
        (200, 5, 0.9, 1, "normal", "none"),
        (200, 5, 0.95, 1, "t(3)", "none"),
        (1000, 5, 0.95, 1, "normal", "none"),
        (200, 12, 0.95, 1, "chi2(3)", "none"),
    ],
    "clusters": [
        (200, 5, 0.8, 1, "normal", clustering)
        for clustering in ("of four units", "across units", "two-way")
    ],
}


def simulate_panel(unit_count, period_count, tau, scale_slope, distribution, clustering, rng):
    unit = np.repeat(np.arange(unit_count), period_count)
    effect, n = rng.normal(size=unit_count)[unit], len(unit)
    x, z = rng.uniform(0, 3, n) + 0.3 * stats.norm.cdf(effect), rng.normal(size=n) + effect / 2
    y = (
        effect
        + x
        + (1 + scale_slope * x) * ERROR_DISTRIBUTIONS[distribution].rvs(n, random_state=rng)
    )
    crossed = rng.integers(50, size=n)
    groups = {"of four units": unit // 4, "across units": crossed, "two-way": [unit, crossed]}
    model = QuantReg(y, pd.DataFrame({"x": x, "z": z}), absorb=unit, groups=groups.get(clustering))
    result = model.fit(tau, se=Boot(n_boot=64, rng=rng, n_jobs=1))
    true_slopes = {"x": 1 + scale_slope * ERROR_DISTRIBUTIONS[distribution].ppf(tau), "z": 0}
    default_bounds, corrected = result.conf_int(), result.correct_bias()
    outcomes = {}
    for name, params, bounds in (
        ("default", result.params, default_bounds),
        ("corrected", corrected.params, corrected.conf_int()),
    ):
        for term, slope in true_slopes.items():
            lower, upper = bounds.loc[term]
            outcomes[term, name, "coverage"] = 100 * (lower < slope < upper)
            outcomes[term, name, "length"] = upper - lower
            outcomes[term, name, "bias"] = params[term] - slope
    return outcomes


def summarize_runs(runs):
    for term, name in product("xz", ("default", "corrected")):
        spread = runs[term, "default", "bias"].std()
        runs[term, name, "length"] /= 2 * stats.norm.ppf(0.975) * spread
    return runs.mean().rename(" ".join)


if __name__ == "__main__":
    caption = "with the length relative to 3.92 standard deviations of the uncorrected estimate"
    studies = {name: (simulate_panel, cells) for name, cells in STUDIES.items()}
    main(__doc__, studies, 2012, caption, 500, summarize_runs)
