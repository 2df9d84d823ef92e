"""Coverage of the default method in panels with dependent rows, and near its thresholds.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from studies import main
from time_study import draw_ar1

from qrci import QuantReg, errors

DRAW_COUNT = 99
# After this many periods, the initial value of an AR(0.8) series has a negligible effect.
BURN_IN = 50


def evaluate_interval(model, tau, term, true_value, rng):
    """Return the error of the interval's centre, its length, and the error of the estimate.

    The first two are NaN if inference raises `InferenceError`.
    """
    result = model.fit(tau)
    try:
        lower, upper = result.conf_int(n_boot=DRAW_COUNT, rng=rng, n_jobs=1).loc[term]
    except errors.InferenceError:
        lower = upper = np.nan
    error = (lower + upper) / 2 - true_value
    return {"error": error, "length": upper - lower, "bias": result.params[term] - true_value}


def make_panel(unit_count, period_count, rng, **columns):
    """Return the columns, each of shape (units, periods), as a frame with shuffled rows."""
    unit, period = np.divmod(np.arange(unit_count * period_count), period_count)
    data = {name: values.ravel() for name, values in columns.items()}
    return pd.DataFrame(data | {"unit": unit, "period": period}).sample(frac=1, random_state=rng)


def simulate_lag(unit_count, period_count, rho, tau, variant, rng):
    """Simulate y = effect + rho lag + e. With "feedback", the regressor is sign(lag) + noise."""
    total_period_count = period_count + 1 + BURN_IN * (variant != "zero start")
    effect, y, lag = (
        rng.normal(size=unit_count),
        np.zeros((unit_count, total_period_count)),
        np.zeros((unit_count, total_period_count)),
    )
    for t in range(1, total_period_count):
        lag[:, t] = y[:, t - 1]
        if variant == "feedback":
            lag[:, t] = np.sign(lag[:, t] - effect) + rng.normal(size=unit_count)
        y[:, t] = effect + rho * lag[:, t] + rng.normal(size=unit_count)
    data = make_panel(
        unit_count, period_count, rng, y=y[:, -period_count:], lag=lag[:, -period_count:]
    )
    formula = "y ~ lag + C(unit)" if variant == "dummies" else "y ~ lag | unit"
    return evaluate_interval(
        QuantReg.from_formula(formula, data, time="period"), tau, "lag", rho, rng
    )


def simulate_long_panel(unit_count, period_count, rho, variant, rng):
    """Simulate AR(1) x and e within units. With "shocks", both have a common time component."""
    x, e = draw_ar1(rho, (2, unit_count, period_count), rng)
    if variant == "shocks":
        x, e = np.array([x, e]) + draw_ar1(rho, (2, 1, period_count), rng)
    data = make_panel(
        unit_count, period_count, rng, x=x, y=x + e + rng.normal(size=(unit_count, 1))
    )
    formula = "y ~ x | unit" if variant == "shocks" else "y ~ x | unit + period"
    time = None if variant == "no time" else "period"
    return evaluate_interval(QuantReg.from_formula(formula, data, time=time), 0.5, "x", 1, rng)


def simulate_random_slopes(unit_count, period_count, slope_sd, variant, rng):
    """Simulate unit slopes with standard deviation ``slope_sd``; at 0 the rows are independent."""
    x, e = rng.normal(size=(2, unit_count, period_count))
    effect, slope = rng.normal(size=(2, unit_count, 1))
    data = make_panel(unit_count, period_count, rng, x=x, y=effect + (1 + slope_sd * slope) * x + e)
    formula = "y ~ x + C(unit)" if variant == "dummies" else "y ~ x | unit"
    time = "period" if variant == "time" else None
    return evaluate_interval(QuantReg.from_formula(formula, data, time=time), 0.5, "x", 1, rng)


def simulate_scaling(unit_count, period_count, tau, variant, rng):
    """Simulate errors that x scales by 1 to 4, so that the fixed effects bias its slope."""
    x, e = (
        rng.uniform(0, 3, (unit_count, period_count)),
        rng.normal(size=(unit_count, period_count)),
    )
    data = make_panel(
        unit_count, period_count, rng, x=x, y=rng.normal(size=(unit_count, 1)) + (1 + x) * e
    )
    formula = "y ~ x + C(unit)" if variant == "dummies" else "y ~ x | unit"
    return evaluate_interval(
        QuantReg.from_formula(formula, data), tau, "x", stats.norm.ppf(tau), rng
    )


def simulate_series(series_count, period_count, rng):
    """Simulate AR(0.9) series, declared with both ``groups`` and ``time``."""
    x, e = draw_ar1(0.9, (2, series_count, period_count), rng)
    data = make_panel(series_count, period_count, rng, x=x, y=x + e)
    model = QuantReg.from_formula("y ~ x", data, groups="unit", time="period")
    return evaluate_interval(model, 0.5, "x", 1, rng)


def simulate_columns(n, p, tau, term, rng):
    """Simulate independent rows with p columns, of which the first is the intercept."""
    X = pd.DataFrame(rng.normal(size=(n, p)))
    X[0] = 1.0
    return evaluate_interval(
        QuantReg(rng.normal(size=n) - stats.norm.ppf(tau), X), tau, term, 0, rng
    )


def simulate_few_rows(kind, count, tau, rng):
    """Simulate 200 rows, of which ``count`` form a level or are noisy outliers near x = 100."""
    x, e = rng.normal(size=200), rng.normal(size=200) - stats.norm.ppf(tau)
    if kind == "level":
        x = 1.0 * (np.arange(200) < count)
    else:
        x[:count] = 100 * rng.uniform(0.8, 1.2, count)
        e *= 1 + np.abs(x)
    return evaluate_interval(QuantReg.from_formula("y ~ x", {"x": x, "y": e}), tau, "x", 0, rng)


def summarize_runs(runs):
    successful = runs.dropna()
    required_length = 2 * successful.error.abs().quantile(0.95)
    return {
        "coverage": 100 * (successful.error.abs() < successful.length / 2).mean(),
        "length": successful.length.mean() / required_length,
        "failed": 100 * (1 - len(successful) / len(runs)),
        "bias": runs.bias.mean(),
        "bias of centre": successful.error.mean(),
    }


STUDIES = {
    "lag": (
        simulate_lag,
        [
            *product([140], (7, 30), (0.3, 0.8), [0.5], ["plain"]),
            (20, 15, 0.5, 0.5, "plain"),
            (500, 7, 0.5, 0.5, "plain"),
            (140, 7, 0.5, 0.8, "plain"),
            (140, 4, 0.8, 0.5, "plain"),
            (140, 7, 0.8, 0.5, "zero start"),
            (140, 7, 0.5, 0.5, "feedback"),
            (50, 7, 0.8, 0.5, "dummies"),
        ],
    ),
    "long": (
        simulate_long_panel,
        [
            *product([10], [200], (0, 0.9), ["time"]),
            *product((5, 19, 20), [60], [0.9], ["time"]),
            (10, 200, 0.9, "no time"),
            (20, 40, 0.5, "shocks"),
        ],
    ),
    "slopes": (
        simulate_random_slopes,
        [
            *product((8, 12, 19, 20), [30], (0, 0.25, 0.5), ["absorbed"]),
            *product([8], [10], (0, 1), ["absorbed"]),
            *product((4, 5), [30], [0.5], ["absorbed"]),
            *product([10], [30], (0, 0.5), ["time", "dummies"]),
            *product([30], (99, 101), [0.25], ["absorbed"]),
        ],
    ),
    "scaling": (
        simulate_scaling,
        [
            *product((100, 101), [5], [0.8], ["dummies"]),
            *product((19, 20), [5], [0.8], ["dummies"]),
            *product([10], (39, 41), [0.9], ["absorbed"]),
            *product([200], [5], (0.95, 0.97), ["absorbed"]),
        ],
    ),
    "series": (simulate_series, product((19, 20), [50])),
    "columns": (
        simulate_columns,
        [*product([600], (59, 60), [0.5], [1]), *product([200], (15, 16), [0.05], (0, 1))],
    ),
    "rows": (
        simulate_few_rows,
        [
            *product(["level"], (9, 10), [0.1]),
            ("level", 2, 0.5),
            *product(["outliers"], [2], (0.1, 0.25, 0.5)),
        ],
    ),
}

if __name__ == "__main__":
    caption = "with the length relative to the length that gives 95% coverage"
    main(__doc__, STUDIES, 1981, caption, 500, summarize_runs)
