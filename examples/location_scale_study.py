"""Coverage, length and bias of LocationScaleQuantReg, and the rejections of its specification test.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy import linalg, stats
from studies import main

from qrci import LocationScaleQuantReg
from qrci.inference import Boot

TAUS = np.array([0.05, 0.5, 0.95])
ERRORS = {"normal": stats.norm(), "t(3)": stats.t(3), "chi2(3)": stats.chi2(3, -3)}
# Each cell has the arguments of simulate_panel.
STUDIES = {
    "periods": [(200, T, errors, "plain") for T, errors in product((5, 12, 30), ERRORS)],
    "units": [
        (2000, 5, "normal", "plain"),
        (2000, 5, "t(3)", "plain"),
        (2000, 5, "chi2(3)", "plain"),
        (10_000, 5, "chi2(3)", "plain"),
        (2000, 3, "chi2(3)", "plain"),
        (15, 12, "normal", "plain"),
        (30, 150, "chi2(3)", "plain"),
    ],
    "designs": [
        (1000, 5, "chi2(3)", "scales near 0"),
        (1000, 5, "chi2(3)", "unbalanced"),
        (200, 12, "t(3)", "years"),
        (500, 5, "normal", "firms"),
        (200, 5, "chi2(3)", "weights"),
        (200, 5, "normal", "two-way clusters"),
        (200, 12, "normal", "lag"),
        (200, 5, "chi2(3)", "no effects"),
        (200, 5, "normal", "no effects, scales near 0"),
    ],
    "serial": [
        (1000, 5, "normal", "serial"),
        (1000, 12, "chi2(3)", "serial"),
        (200, 12, "normal", "serial, no time"),
    ],
    "misspecified": [
        (N, T, "normal", design)
        for design, (N, T) in product(("skewness", "tails"), ((200, 5), (200, 12), (2000, 5)))
    ],
}


@cache
def compute_mean_deviation(errors):
    return ERRORS[errors].expect(abs)


def draw_noise(x, period_count, errors, design, rng):
    """Return the noise, and the slope of each of its quantiles on x."""
    if design in ("skewness", "tails"):
        # x multiplies a nonlinear function of the error, so each quantile is still linear in it.
        z = np.append(rng.normal(size=len(x)), stats.norm.ppf(TAUS))
        slopes = np.exp(z) / 2 if design == "skewness" else z**3 / 4
        return z[: len(x)] + x * slopes[: len(x)], slopes[len(x) :]
    distribution, deviation = ERRORS[errors], compute_mean_deviation(errors)
    scale = x + (0.02 if design.endswith("scales near 0") else 1)
    noise = distribution.rvs(len(x), random_state=rng)
    if design.startswith("serial"):
        # The errors' normal scores have the correlation 0.5 ** lag.
        root = np.linalg.cholesky(linalg.toeplitz(0.5 ** np.arange(period_count)))
        scores = rng.normal(size=len(x)).reshape(-1, period_count) @ root.T
        grid = np.linspace(-6, 6, 241)
        noise = np.interp(scores.ravel(), grid, distribution.ppf(stats.norm.cdf(grid)))
    return scale * noise / deviation, distribution.ppf(TAUS) / deviation


def create_model(unit_count, period_count, errors, design, rng):
    """Return a model, and the true slope of x at each tau. That of z is 0, or 0.5 for a lag."""
    sizes = np.full(unit_count, period_count)
    if design == "unbalanced":
        sizes = rng.geometric(1 / period_count, unit_count)
    unit = np.repeat(np.arange(unit_count), sizes)
    n, year = len(unit), np.arange(len(unit)) - (sizes.cumsum() - sizes)[unit]
    effect = rng.normal(size=unit_count)[unit] * ("no effects" not in design)
    x, z = rng.uniform(0, 3, n) + 0.3 * stats.norm.cdf(effect), rng.normal(size=n) + effect / 2
    if design.endswith("scales near 0"):
        x = rng.uniform(0, 3, n)
    # Firms have ten rows each, so their effects take an eighth of the degrees of freedom.
    firm = rng.integers(n // 10, size=n)
    arguments = {
        "years": {"absorb": pd.DataFrame({"unit": unit, "year": year})},
        "firms": {"absorb": pd.DataFrame({"unit": unit, "firm": firm})},
        "weights": {"weights": rng.uniform(1, 4, n) * (1 + x)},
        "two-way clusters": {"groups": [unit, firm]},
        "lag": {"time": year},
        "serial": {"time": year},
        "no effects": {"absorb": None},
    }.get(design.removesuffix(", scales near 0"), {})
    # Units and years change the scale as x does, but without a slope to estimate.
    scale_effect = {"plain": 1, "unbalanced": 1, "years": 1}.get(design, 0) * rng.random(unit_count)
    shift = scale_effect[unit] + (design == "years") * year / period_count
    noise, slopes = draw_noise(x + shift, period_count, errors, design, rng)
    y = effect + x + noise
    if design == "lag":
        y, z = y.reshape(unit_count, -1), z.reshape(unit_count, -1)
        z[:, 0] = 2 * y[:, 0].mean() + 2 * effect[year == 0] + 3 * rng.normal(size=unit_count)
        for t in range(period_count):
            z[:, t] = y[:, t - 1] if t else z[:, 0]
            y[:, t] += 0.5 * z[:, t]
    X = pd.DataFrame({"x": x, "z": z.ravel(), "Intercept": 1.0})
    return LocationScaleQuantReg(y.ravel(), X, **{"absorb": unit} | arguments), 1 + slopes


def simulate_panel(unit_count, period_count, errors, design, rng):
    model, true_slopes = create_model(unit_count, period_count, errors, design, rng)
    result = model.fit(TAUS, se=Boot(n_boot=99, rng=rng, n_jobs=1))
    bounds = result.conf_int().to_numpy().reshape(len(TAUS), -1, 2)
    true_z = 0.5 * (design == "lag")
    by_tau = {
        "coverage": 100 * ((bounds[:, 0, 0] < true_slopes) & (true_slopes < bounds[:, 0, 1])),
        "length": bounds[:, 0, 1] - bounds[:, 0, 0],
        "bias": result.params.loc["x"] - true_slopes,
        "uncorrected": result.uncorrected_params.loc["x"] - true_slopes,
    }
    lower, upper = result.location_scale_frame().loc[("scale", "x"), ["lower", "upper"]]
    is_rejected = period_count > 3 and result.test_specification().pvalue < 0.01
    return {
        f"{name} {tau}": value
        for name, values in by_tau.items()
        for tau, value in zip(TAUS, values, strict=True)
    } | {
        "z": 100 * np.mean((bounds[:, 1, 0] < true_z) & (true_z < bounds[:, 1, 1])),
        "scale": 100 * (lower < 1 < upper),
        "rejected": 100 * is_rejected,
    }


def summarize_runs(runs):
    for tau in TAUS:
        runs[f"length {tau}"] /= 2 * runs[f"bias {tau}"].abs().quantile(0.95)
    return runs.mean()


if __name__ == "__main__":
    caption = "with the length relative to that of an interval with exact coverage"
    studies = {name: (simulate_panel, cells) for name, cells in STUDIES.items()}
    main(__doc__, studies, 2019, caption, 500, summarize_runs)
