"""The coverage of `CensoredQuantReg`'s default interval for a response clipped at known limits.

The response is x + level / 2 + scale * error, for a uniform x and a standard normal error.
Cells with t(2) errors are at the median.
"""

import numpy as np
import pandas as pd
from scipy.stats import norm, t
from studies import main

from qrci import CensoredQuantReg, errors

TERMS = ["Intercept", "x", "level"]
# The degrees of freedom allow for the number of draws, so few of them suffice to measure coverage.
DRAW_COUNT = 99
# The response is rounded to this many parts of the error's standard deviation.
ROUNDING_PARTS = 4


def draw_latent_sample(n, conditions, rng):
    """Return the data before clipping, with each row's limit up to a constant as ``shift``."""
    clusters = np.arange(n) % (n // 5 if "clusters" in conditions else n)
    x, level = rng.uniform(-1.7, 1.7, n), rng.integers(0, 2, n)[clusters]
    if "shifted level" in conditions:
        level = rng.random(n) < 0.2
    error = (rng.normal(size=n) + rng.normal(size=n)[clusters]) / np.sqrt(2)
    if "t(2)" in conditions:
        error = t.ppf(norm.cdf(error), 2)
    y = np.column_stack([np.ones(n), x, level]) @ get_true_coefficients(conditions, 0.5)
    y += (1 + 0.4 * x * ("heteroscedastic" in conditions)) * error
    shift = ("limit" in conditions) * (rng.normal(0, 0.3, n) + level / 4 - x / 2)
    shift += ("limit rises with x" in conditions) * x
    return pd.DataFrame({"y": y, "x": x, "level": level * 1, "clusters": clusters, "shift": shift})


def get_true_coefficients(conditions, tau):
    scale = np.array([1, 0.4 * ("heteroscedastic" in conditions), 0])
    return np.array([0, 1, 3 if "shifted level" in conditions else 0.5]) + scale * norm.ppf(tau)


def create_model(n, censored_share, conditions, rng):
    population = draw_latent_sample(20_000, conditions, np.random.default_rng(0))
    shares = np.array([0.5, 0.5] if "two sides" in conditions else [0, 1]) * censored_share
    lower, upper = np.quantile(population.y - population["shift"], [shares[0], 1 - shares[1]])
    data = draw_latent_sample(n, conditions, rng)
    data["lower"] = data["shift"] + (lower if shares[0] else -np.inf)
    data["upper"] = data["shift"] + upper
    if "rounded" in conditions:
        columns = ["y", "lower", "upper"]
        data[columns] = (data[columns] * ROUNDING_PARTS).round() / ROUNDING_PARTS
    data["y"] = data.y.clip(data.lower, data.upper)
    groups = "clusters" if "clusters" in conditions else None
    return CensoredQuantReg.from_formula(
        "y ~ x + level", data, lower="lower", upper="upper", groups=groups
    )


def simulate_limits(n, censored_share, conditions, tau, rng):
    """Return whether each interval covers, with NaN where it is withheld, and its length."""
    result = create_model(n, censored_share, conditions, rng).fit(tau)
    try:
        low, high = result.conf_int(n_boot=DRAW_COUNT, rng=rng, n_jobs=1).to_numpy().T
    except errors.NothingEstimableError:
        low = high = np.full(len(TERMS), np.nan)
    truth = get_true_coefficients(conditions, tau)
    values = {
        "covered": np.where(np.isnan(low), np.nan, (low <= truth) & (truth <= high)),
        "length": high - low,
        "error": np.abs(result.params - truth),
        "inside": result.share_inside,
    }
    return pd.DataFrame(values, TERMS).unstack()


def summarize_runs(runs):
    """Return the coverage of each interval that is given, and the length over an exact one's."""
    covered = runs["covered"]
    needed = 2 * runs["error"].where(covered.notna()).quantile(0.95)
    summary = {
        "length": (runs["length"].median() / needed).median(),
        "inside": 100 * runs["inside"].median().iloc[0],
        "x withheld": 100 * covered["x"].isna().mean(),
        "level withheld": 100 * covered["level"].isna().mean(),
        "covered or withheld": 100 * covered.fillna(1).mean().min(),
    }
    return pd.concat([100 * covered.mean(), pd.Series(summary)])


CONDITIONS = [
    "plain",
    "limit falls with x",
    "limit rises with x",
    "heteroscedastic",
    "rounded",
    "clusters",
]
SMALL_CELLS = [(200, share, conditions, 0.5) for share in (0.2, 0.5) for conditions in CONDITIONS]
SMALL_CELLS += [(200, 0.5, "two sides", 0.5), (200, 0.5, "t(2)", 0.5), (200, 0.2, "plain", 0.75)]
LARGE_CELLS = [
    (2000, 0.2, "limit falls with x, heteroscedastic", 0.75),
    (2000, 0.2, "rounded, clusters", 0.5),
    (2000, 0.5, "plain", 0.5),
    (2000, 0.5, "limit rises with x, rounded", 0.5),
    (2000, 0.5, "heteroscedastic, clusters", 0.5),
]
FEW_INSIDE_CELLS = [(200, 0.5, "plain", tau) for tau in (0.7, 0.8, 0.9)]
FEW_INSIDE_CELLS += [(2000, 0.5, "plain", tau) for tau in (0.85, 0.9)]
FEW_INSIDE_CELLS += [(400, share, "shifted level", 0.5) for share in (0.2, 0.3)]

if __name__ == "__main__":
    cells = {"small": SMALL_CELLS, "large": LARGE_CELLS, "few_inside": FEW_INSIDE_CELLS}
    studies = {name: (simulate_limits, study_cells) for name, study_cells in cells.items()}
    main(__doc__, studies, 1986, "coverage of 95% intervals, in percent", 500, summarize_runs)
