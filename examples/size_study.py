"""The size of each test at the 5% level, and the non-coverage rate of each interval.

Prints tables of docs/validation.md. Pass study names to run a subset.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import special
from studies import compute_percentages, main

from qrci import QuantReg, errors, qmet, simulation
from qrci.inference import RNID, Boot

TAUS, DRAW_COUNTS = (0.1, 0.5, 0.9), (200, 999)


def create_model(y, columns, **options):
    return QuantReg(y, np.column_stack([np.ones(len(y)), columns]), **options)


def encode_dummies(codes):
    return codes[:, None] == np.arange(1, codes.max() + 1)


def draw_clustered_normal(rng, groups, correlation):
    """Return standard normal values with the given correlation within ``groups``."""
    row_noise, cluster_noise = (
        rng.normal(size=len(groups)),
        rng.normal(size=groups.max() + 1)[groups],
    )
    return np.sqrt(1 - correlation) * row_noise + np.sqrt(correlation) * cluster_noise


def create_tau_grid(tau_count):
    return np.arange(1, tau_count + 1) / (tau_count + 1)


def run_test(test, *args, **options):
    """Return 1 if ``test`` rejects at 5%, 0 if not, and NaN if it raises `InferenceError`."""
    try:
        return float(test(*args, **options).pvalue <= 0.05)
    except errors.InferenceError:
        return np.nan


def simulate_one_tau(design, tau, rng):
    """Test x1, whose coefficient in the best linear approximation is 0, with each method."""
    x, z, e = rng.normal(size=(3, 300))
    if design == "survey":
        y, X, true_params, weights, *_ = simulation.DESIGNS["survey"](rng, 300, tau)
        result = create_model(
            y - X @ true_params + z, np.column_stack([X[:, 1], z]), weights=weights
        ).fit(tau)
    else:
        noise = {
            "iid": e,
            "scale exp(x)": np.exp(x) * (e - special.ndtri(tau)),
            "curved": x**2 + e / 2,
        }
        result = create_model(z + noise[design], np.column_stack([x, z])).fit(tau)
    return {
        **{f"t, {B}": run_test(result.t_test, "x1", n_boot=B, rng=rng) for B in DRAW_COUNTS},
        "t, nid": run_test(result.t_test, "x1", se="nid"),
        "rank": run_test(result.rank_test, "x1"),
        "rank, rnid": run_test(result.rank_test, "x1", se="rnid"),
        "rank, riid": run_test(result.rank_test, "x1", se="riid"),
        **{
            f"LR, {B}": run_test(result.lr_test, "x1", se=Boot(n_boot=B, rng=rng))
            for B in DRAW_COUNTS
        },
        "LR, nid": run_test(result.lr_test, "x1", se="nid"),
    }


def simulate_many_restrictions(design, tau, rng):
    """Test all coefficients except the intercept jointly."""
    groups, scale = None, 1
    if design == "20 years, 50 clusters of 50":
        groups, columns = np.arange(2500) // 50, encode_dummies(rng.integers(20, size=2500))
    elif design == "20 years, 50 clusters of 20":
        groups, columns = np.arange(1000) // 20, encode_dummies(np.arange(1000) % 20)
    elif design == "5 arms, 30 clusters of 20":
        columns = encode_dummies((groups := np.arange(600) // 20) % 5)
    elif design == "3 columns, 12 clusters of 30":
        groups = np.arange(360) // 30
        columns = np.column_stack([draw_clustered_normal(rng, groups, 0.5) for _ in range(3)])
    elif design == "8 columns, 300 rows":
        columns = rng.normal(size=(300, 8))
    else:
        columns = encode_dummies(levels := np.arange(1000) % 10)
        scale = np.geomspace(1, 6, 10)[levels]
    n, q = columns.shape
    e = (
        rng.normal(size=n)
        if groups is None or n == 2500
        else draw_clustered_normal(rng, groups, 0.5)
    )
    result = create_model(scale * (e - special.ndtri(tau)), columns, groups=groups).fit(tau)
    test = partial(run_test, result.wald_test, np.eye(q + 1)[1:])
    return {f"boot, {B}": test(n_boot=B, rng=rng) for B in DRAW_COUNTS} | {"nid": test(se="nid")}


def simulate_across_taus(design, tau_count, rng, draw_counts=DRAW_COUNTS):
    """Test equal slopes and no effect of x1, and check whether the band for x1 excludes 0."""
    groups, scale = None, 1
    if design == "50 clusters of 50, 6 columns":
        groups, columns = np.arange(2500) // 50, rng.normal(size=(2500, 6))
    elif design == "15 clusters of 40, 2 columns":
        groups = np.arange(600) // 40
        columns = np.column_stack([draw_clustered_normal(rng, groups, 0.5) for _ in range(2)])
    elif design.startswith("300 x 4"):
        columns = rng.uniform(0, 3, (300, 4))
        scale = 1 + columns[:, 0] / 2 * design.endswith("(power)")
    else:
        columns = rng.normal(size=[int(size) for size in design.split(" x ")])
    e = (
        draw_clustered_normal(rng, groups, 0.5)
        if design.startswith("15")
        else rng.normal(size=len(columns))
    )
    model, metrics = create_model(scale * e, columns, groups=groups), {}
    methods = {str(B): Boot(n_boot=B, rng=rng, n_jobs=1) for B in draw_counts} | {"nid": "nid"}
    for label, method in methods.items():
        path = model.fit(create_tau_grid(tau_count), se=method)
        band = path.conf_int(simultaneous=True).xs("x1", level="term")
        metrics[f"equal slopes, {label}"] = run_test(path.test_equal_slopes)
        metrics[f"no effect, {label}"] = run_test(path.test_no_effect, "x1")
        metrics[f"band, {label}"] = not ((band[0] < 0) & (band[1] > 0)).all()
    return metrics


def create_curve_design(design):
    """Return a fixed design matrix, the error scale of each row, and the clusters or None."""
    rng, groups = np.random.default_rng(1), None
    if design == "spline, 133 rows":
        x, terms = rng.beta(1.5, 2.5, 133), "ns(x, 10)"
        scale = np.interp(x, [0.2, 0.3, 0.5, 1], [2, 22, 30, 10])
    elif design == "line, 30 rows":
        x, terms, scale = rng.uniform(size=30), "x", 1
    elif design == "cubic, 60 rows":
        x, terms, scale = rng.normal(size=60), "poly(x, 3)", 1
    elif design == "spline, 200 rows":
        terms, scale = "bs(x, df=6)", 1 + 2 * (x := rng.uniform(size=200))
    else:
        groups = np.arange(200) // 20
        x, terms, scale = draw_clustered_normal(rng, groups, 0.5), "ns(x, 3)", 1
    return QuantReg.from_formula(f"y ~ {terms}", {"x": x, "y": np.cos(x)}).exog, scale, groups


def simulate_curve_band(design, tau, rng):
    """Return whether the band misses the true curve, 0, and its half-width in standard errors."""
    X, scale, groups = create_curve_design(design)
    e = rng.normal(size=len(X)) if groups is None else draw_clustered_normal(rng, groups, 0.5)
    result = QuantReg(scale * (e - special.ndtri(tau)), X, groups=groups).fit(tau)
    curve = result.get_prediction(n_boot=300, rng=rng, n_jobs=1)
    half_width = curve.conf_int(simultaneous=True)[1] - curve.effect
    return {
        "misses": (curve.effect.abs() > half_width).any(),
        "max_t": (curve.effect.abs() / curve.se).max(),
        "mean": half_width.mean() / curve.se.mean(),
        "widest": (half_width / curve.se).max(),
    }


def simulate_wide_panel(unit_count, period_count, tau, rng):
    """Test x, which scales the errors and has no effect at tau, in a model with period dummies."""
    unit, period = np.divmod(np.arange(unit_count * period_count), period_count)
    x, z, e = rng.normal(size=(3, len(unit)))
    z = (x + z) / np.sqrt(2) + x**2 / 2
    y = rng.normal(size=unit_count)[unit] + z + np.exp(x / 2) * (e - special.ndtri(tau))
    data = {"y": y, "x": x, "z": z, "unit": unit, "period": period}
    result = QuantReg.from_formula("y ~ x + z + C(period) | unit", data).fit(tau)
    boot = Boot(n_boot=100, rng=int(rng.integers(2**32)), n_jobs=1)
    return {
        "rank": run_test(result.rank_test, "x", se=boot),
        "LR": run_test(result.lr_test, "x", se=boot),
    }


def simulate_curvature(curvature, tau, rng):
    """Test x on both sides of the pretest by which `rank_test` switches from rnid to boot."""
    x, z, e = rng.normal(size=(3, 300))
    result = create_model(z + curvature * x**2 + e, np.column_stack([x, z])).fit(tau)
    test = result.rank_test("x1")
    return {
        "uses boot": "boot" in test.name,
        "default": test.pvalue <= 0.05,
        "rnid": run_test(result.rank_test, "x1", se="rnid"),
    }


def simulate_unbalanced_panel(long_count, effect, rng):
    """Compare taus 0.8 and 0.95 on 200 units of 5 rows, and ``long_count`` units of 25 rows."""
    unit = np.repeat(np.arange(200 + long_count), [5] * 200 + [25] * long_count)
    x = rng.uniform(size=len(unit))
    data = {"y": (1 + effect * x) * rng.normal(size=len(unit)), "x": x, "unit": unit}
    path = QuantReg.from_formula("y ~ x | unit", data).fit([0.8, 0.95])
    return {"equal slopes": run_test(path.test_equal_slopes, n_boot=60, rng=rng, n_jobs=1)}


def summarize_runs(runs):
    """Return percentages, and a band's median widths relative to the width with 95% coverage."""
    if "max_t" not in runs:
        return compute_percentages(runs)
    widths = runs[["mean", "widest"]].median() / runs["max_t"].quantile(0.95)
    return pd.concat([compute_percentages(runs[["misses"]]), widths])


def simulate_integer_response(n, tau, rng):
    """Return whether the interval for a dummy excludes 0, and whether its p-value disagrees."""
    result, metrics = create_model(np.round(rng.normal(50, 10, n)), np.arange(n) % 2).fit(tau), {}
    methods = {"boot": "boot", "riid": "riid", "rnid": "rnid", "R's rnid": RNID(interpolate=True)}
    for label, method in methods.items():
        table = result.infer(method).summary_frame()
        lower, upper, pvalue = table.loc["x1", ["lower", "upper", "pvalue"]]
        metrics[f"{label} misses"] = misses = lower > 0 or upper < 0
        metrics[f"{label} disagrees"] = misses != (pvalue <= 0.05)
    return metrics


def simulate_prediction(n, p, rng):
    """Return the coverage of a 90% prediction interval on 500 new observations."""
    columns, e, metrics = rng.normal(size=(n + 500, p - 1)), rng.normal(size=n + 500), {}
    for label, X, noise in [
        ("normal", columns, e),
        ("heteroscedastic t(3)", columns, np.exp(columns[:, 0] / 2) * rng.standard_t(3, n + 500)),
        ("curved", columns, columns[:, 0] ** 2 + e / 2),
        ("one factor", encode_dummies(np.arange(n + 500) % p), e),
    ]:
        y, X_new = X.sum(axis=1) + noise, np.column_stack([np.ones(500), X[n:]])
        intervals = create_model(y[:n], X[:n]).fit().prediction_interval(X_new, 0.1)
        metrics[label] = np.mean((intervals.lower <= y[n:]) & (y[n:] <= intervals.upper))
    return metrics


def simulate_screening(design, tau, rng):
    """Return whether forward selection selects the true predictor, column 40, or a null one."""
    if design == "five-point scale":
        X = rng.normal(size=(300, 50))
        y = np.round(3 + X[:, 40] / 4 + 0.7 * rng.normal(size=300)).clip(1, 5)
    else:
        X = rng.random((300, 201)) < np.where(np.arange(201) == 40, 0.5, 0.02)
        y = 0.8 * X[:, 40] + rng.lognormal(0, 1.5, 300)
    selected = qmet.forward_select(y, X, tau, n_boot=299, rng=rng, n_jobs=1).selected
    return {
        "first is true predictor": selected[:1] == [40],
        "first is noise": selected[:1] not in ([], [40]),
        "any is noise": bool(set(selected) - {40}),
    }


RESTRICTION_DESIGNS = [
    "20 years, 50 clusters of 50",
    "20 years, 50 clusters of 20",
    "5 arms, 30 clusters of 20",
    "3 columns, 12 clusters of 30",
    "8 columns, 300 rows",
    "10 levels of unequal scale, 1,000 rows",
]
PATH_DESIGNS = [
    ("3000 x 6", 19),
    ("50 clusters of 50, 6 columns", 5),
    ("15 clusters of 40, 2 columns", 9),
    ("300 x 4", 19),
    ("300 x 4 (power)", 19),
    ("300 x 4 (power)", 3),
]
CURVE_DESIGNS = [
    "spline, 133 rows",
    "line, 30 rows",
    "cubic, 60 rows",
    "spline, 200 rows",
    "spline, 10 clusters",
]
STUDIES = {
    "one_tau": (simulate_one_tau, product(["iid", "scale exp(x)", "curved", "survey"], TAUS)),
    "many_restrictions": (simulate_many_restrictions, product(RESTRICTION_DESIGNS, TAUS)),
    "across_taus": (simulate_across_taus, PATH_DESIGNS),
    "largest_200": (partial(simulate_across_taus, draw_counts=[200]), [("4000 x 16", 49)]),
    "largest_999": (partial(simulate_across_taus, draw_counts=[999]), [("4000 x 16", 49)]),
    "curve_bands": (simulate_curve_band, product(CURVE_DESIGNS, [0.1, 0.5])),
    "wide_panels": (simulate_wide_panel, [(22, 30, 0.8), (31, 30, 0.8), (32, 15, 0.8)]),
    "curvature": (simulate_curvature, product([0, 0.1, 0.2, 0.4, 0.8], [0.75, 0.9])),
    "unbalanced_panels": (simulate_unbalanced_panel, product([2, 3, 20], [0, 4])),
    "whole_numbers": (simulate_integer_response, product([200], TAUS)),
    "prediction": (simulate_prediction, [(30, 3), (150, 31), (300, 10), (1000, 30), (5000, 5)]),
    "screening": (simulate_screening, product(["five-point scale", "rare indicators"], [0.5])),
}


if __name__ == "__main__":
    main(
        __doc__,
        STUDIES,
        1999,
        "in percent; NaN where the method raises InferenceError",
        summarize=summarize_runs,
    )
