"""The coverage of `CensoredQuantReg`'s default interval under random censoring.

The log of the time is 3 + x / 2 - treated / 2 + scale * error, for a uniform x from 0 to 2.
"""

import numpy as np
import pandas as pd
from scipy.stats import norm
from studies import main

from qrci import CensoredQuantReg, errors

TERMS = ["Intercept", "x", "treated"]
# The degrees of freedom allow for the number of draws, so few of them suffice to measure coverage.
DRAW_COUNT = 99


def draw_log_times(n, design, rng):
    """Return x, treated, the clusters, and the log times of the events and of the censoring."""
    clusters = np.arange(n) % (n // 8 if design == "clusters" else n)
    x, treated = rng.uniform(0, 2, n), rng.integers(0, 2, n)[clusters]
    noise = (rng.normal(size=n) + rng.normal(size=n)[clusters]) / np.sqrt(2)
    scale = 0.3 + 0.5 * x if design == "heteroscedastic" else 0.8
    censoring = np.log(rng.exponential(size=n)) + (design == "depends on x") * (treated - x)
    return x, treated, clusters, 3 + x / 2 - treated / 2 + scale * noise, censoring


def get_true_coefficients(design, tau):
    scale = np.array([0.3, 0.5, 0] if design == "heteroscedastic" else [0.8, 0, 0])
    return np.array([3, 0.5, -0.5]) + scale * norm.ppf(tau)


def draw_sample(n, censored_share, design, rng):
    *_, log_time, censoring = draw_log_times(4000, design, np.random.default_rng(0))
    shift = np.quantile(log_time - censoring, 1 - censored_share)
    x, treated, clusters, log_time, censoring = draw_log_times(n, design, rng)
    # A study that ends at one date has a greatest identified tau.
    censoring = np.minimum(censoring + shift, 3 if design == "study ends" else np.inf)
    time = np.exp(np.minimum(log_time, censoring))
    time = np.maximum(time.round(), 1) if design == "tied times" else time
    columns = {"x": x, "treated": treated, "clusters": clusters, "event": log_time <= censoring}
    return pd.DataFrame({"time": time, **columns})


def check_intervals(result, design, rng):
    """Return whether each interval covers, with NaN where it is withheld, and its length."""
    try:
        bounds = result.conf_int(n_boot=DRAW_COUNT, rng=rng, n_jobs=1).to_numpy()
    except errors.NothingEstimableError:
        bounds = np.full((result.params.size, 2), np.nan)
    truth = np.ravel([get_true_coefficients(design, tau) for tau in result.taus])
    is_covered = (bounds[:, 0] <= truth) & (truth <= bounds[:, 1])
    values = {
        "covered": np.where(np.isnan(bounds[:, 0]), np.nan, is_covered),
        "length": bounds[:, 1] - bounds[:, 0],
        "error": np.abs(np.ravel(result.params.T) - truth),
    }
    index = pd.MultiIndex.from_product([result.taus, TERMS])
    return pd.DataFrame(values, index).unstack().stack([0, 1]).reorder_levels([1, 0, 2])


def simulate(n, censored_share, design, taus, rng):
    data = draw_sample(n, censored_share, design, rng)
    groups = "clusters" if design == "clusters" else None
    model = CensoredQuantReg.from_formula(
        "log(time) ~ x + treated", data, event="event", groups=groups
    )
    return check_intervals(model.fit(taus), design, rng)


def summarize(runs):
    """Return the range of the coverages, and the length over that of an exact interval."""
    covered = runs["covered"]
    coverage = 100 * covered.mean()
    needed = 2 * runs["error"].where(covered.notna()).quantile(0.95)
    summary = {
        "least": coverage.min(),
        "greatest": coverage.max(),
        "length": (runs["length"].median() / needed).median(),
        "withheld": 100 * covered.isna().mean().max(),
        "covered or withheld": 100 * covered.fillna(1).mean().min(),
    }
    return pd.Series(summary)


DESIGNS = ["plain", "depends on x", "heteroscedastic", "tied times", "clusters"]
CELLS = [(n, share, d, (0.25, 0.5)) for n in (200, 2000) for share in (0.2, 0.5) for d in DESIGNS]
LAST_TAUS = {200: (0.3, 0.4, 0.5, 0.6), 2000: (0.4, 0.5, 0.55, 0.6)}
LAST_CELLS = [(n, 0.2, "study ends", (tau,)) for n, taus in LAST_TAUS.items() for tau in taus]

if __name__ == "__main__":
    studies = {"designs": (simulate, CELLS), "last_tau": (simulate, LAST_CELLS)}
    main(__doc__, studies, 24, "coverage of 95% intervals, in percent", 500, summarize)
