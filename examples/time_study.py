"""Confidence intervals under serial dependence, and conformal prediction intervals.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from itertools import product

import numpy as np
import pandas as pd
from scipy import signal, stats
from studies import main

from qrci import QuantReg
from qrci.inference import Boot


def draw_ar1(rho, shape, rng):
    """Return stationary AR(1) series of unit variance along the last axis."""
    shocks = rng.normal(size=shape)
    shocks[..., 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks)


def evaluate_coverage(data, tau, true_slope=1, **dependence):
    """Return whether the 95% intervals cover the slope and the intercept."""
    result = QuantReg.from_formula("y ~ x", data, **dependence).fit(tau)
    independent_result = QuantReg.from_formula("y ~ x", data).fit(tau)
    method, metrics = Boot(n_boot=199, n_jobs=1), {}
    for name, intervals in {
        "boot": result.conf_int(se=method),
        "nid": result.conf_int(se="nid"),
        "ker": result.conf_int(se="ker"),
        "no time": independent_result.conf_int(se=method),
    }.items():
        metrics[name] = intervals.loc["x", 0] < true_slope < intervals.loc["x", 1]
        if name == "boot":
            metrics["boot, intercept"] = (
                intervals.loc["Intercept", 0] < 0 < intervals.loc["Intercept", 1]
            )
    metrics["dependence note"] = any(
        "Neighbouring" in note for note in independent_result.summary("ker").notes
    )
    return metrics


def simulate_autoregressive(rho, n, tau, rng):
    x, e = draw_ar1(rho, (2, n), rng)
    data = pd.DataFrame({"x": x, "y": x + e - stats.norm.ppf(tau), "t": np.arange(n)})
    return evaluate_coverage(data, tau, time="t")


def simulate_complex_dependence(design, rng):
    """Simulate dependence other than a single AR(1) process, at n = 3,000 and tau = 0.5."""
    n, t, unit = 3000, np.arange(3000), None
    x, e = draw_ar1(0.8, (2, n), rng)
    if design == "persistent component plus noise":
        x, e = 0.6 * draw_ar1(0.98, (2, n), rng) + 0.8 * rng.normal(size=(2, n))
    if design == "seasonal":
        x, e = draw_ar1(0.7, (2, 24, n // 24), rng).transpose(0, 2, 1).reshape(2, n)
    if design == "volatility":
        e = rng.normal(size=n) * np.exp(draw_ar1(0.95, n, rng))
    if design == "gaps":
        x, e = draw_ar1(0.9, (2, 3 * n), rng)[:, t := np.sort(rng.choice(3 * n, n, replace=False))]
    if design == "two observations per day":
        x, e, t = *draw_ar1(0.9, (2, n), rng), t // 10 * 168 + t % 10 // 2 * 24 + t % 2
    if design == "ten rows per period":
        x, e = draw_ar1(0.6, (2, n // 10), rng)[:, t := t // 10] + rng.normal(size=(2, n))
    if design.endswith("series"):
        series_count = int(design.split()[0])
        x, e = draw_ar1(0.8, (2, series_count, n // series_count), rng).reshape(2, n)
        unit, t = np.divmod(t, n // series_count)
    return evaluate_coverage(pd.DataFrame({"x": x, "y": x + e}), 0.5, time=t, groups=unit)


def simulate_conformal(design, m, rng):
    """Return each tail's miss rate for a 90% interval, with 150 training and m held-out rows."""
    n = 2150 + m
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 30 if design == "wide" else 2))])
    e = rng.lognormal(size=len(X)) if design == "skewed" else rng.normal(size=len(X))
    y = X[:, 1] + e * np.exp(X[:, 2] / 2) + (design == "curved") * X[:, 1] ** 2
    result = QuantReg(y[:150], X[:150]).fit()
    intervals = result.prediction_interval(X[-2000:], 0.1, calibration=(X[150:-2000], y[150:-2000]))
    return {
        "below": np.mean(y[-2000:] < intervals.lower),
        "above": np.mean(y[-2000:] > intervals.upper),
    }


DESIGNS = [
    "persistent component plus noise",
    "seasonal",
    "volatility",
    "gaps",
    "two observations per day",
    "ten rows per period",
]
STUDIES = {
    "autoregressive": (
        simulate_autoregressive,
        [
            (*cell, tau)
            for cell in product((0, 0.5, 0.8, 0.95), (500, 1000, 4000))
            for tau in (0.5, 0.9)
        ],
    ),
    "hard": (
        simulate_complex_dependence,
        [(design,) for design in (*DESIGNS, "3 series", "30 series")],
    ),
    "conformal": (simulate_conformal, product(["wide", "skewed", "curved"], (100, 1000))),
}

if __name__ == "__main__":
    main(__doc__, STUDIES, 1987, "in percent", runs=500)
