"""Coverage and length of the default confidence intervals under survey designs.

Each sample is drawn from one finite population, whose own fit is the truth. Prints the tables of
docs/validation.md. Pass study names to run a subset.
"""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.linalg import hadamard
from studies import main

from qrci import AdditiveQuantReg, QuantReg, SurveyDesign
from qrci.inference import Boot

TAUS = [0.5, 0.9]
METHODS = ["Rao-Wu", "brr", "fay", "calibrated fay", "sdr", "bootstrap"]
SUBPOPULATIONS = ["all", "a tenth", "7 strata", "a fifth of PSUs"]
DRAW_COUNT, FAY_RHO = 199, 0.5
# The strata, the PSUs in each, and the rows in each PSU.
SHAPE = (31, 60, 80)


@cache
def create_population(stratum_count, psu_count, row_count):
    """Return arrays by stratum, PSU and row. Strata and PSUs shift both x and the error."""
    rng = np.random.default_rng(1)
    shape = (stratum_count, psu_count, row_count)

    def draw_normal():
        parts = (rng.normal(size=shape[:depth] + (1,) * (3 - depth)) for depth in (1, 2, 3))
        return sum(np.sqrt(share) * x for share, x in zip((0.1, 0.1, 0.8), parts, strict=True))

    x, z, error = 2 * stats.norm.cdf(draw_normal()), rng.normal(size=shape), draw_normal()
    stratum, psu, _ = np.indices(shape)
    return {
        "y": x + z + (1 + x / 2) * np.exp(error / 2),
        "x": x,
        "z": z,
        "stratum": stratum,
        "psu": psu,
        # The weights are informative: a large error makes a row up to 4 times as likely.
        "probability": 0.2 + 0.6 * stats.norm.cdf(error),
        "all": np.ones(shape, dtype=bool),
        "a tenth": rng.random(shape) < 0.1,
        "7 strata": stratum % 5 == 0,
        "a fifth of PSUs": np.broadcast_to(rng.random((*shape[:2], 1)) < 0.2, shape),
    }


def fit_model(rows, subpopulation, **arguments):
    X = np.column_stack([np.ones(rows["x"].size), rows["x"].ravel(), rows["z"].ravel()])
    mask = rows[subpopulation].ravel()
    return QuantReg(rows["y"].ravel(), X, subpopulation=mask, **arguments).fit(TAUS)


@cache
def compute_truth(shape, subpopulation):
    return fit_model(create_population(*shape), subpopulation).raw.coef


def draw_psus(shape, sample_size, rng):
    """Return a simple random sample of PSUs from each stratum, numbered within it."""
    psus = rng.random(shape[:2]).argsort(axis=1)[:, :sample_size]
    strata = np.arange(shape[0])[:, None]
    rows = {name: values[strata, psus] for name, values in create_population(*shape).items()}
    return rows | {"psu": np.indices(rows["y"].shape)[1]}


def create_replicates(method, stratum, psu, rng):
    """Return each row's multipliers for two PSUs in each stratum, and the design's arguments."""
    H, units = stratum.max() + 1, 2 * stratum + psu
    if method == "sdr":
        signs = hadamard(2 ** int(2 * H + 1).bit_length())
        return 1 + (signs[units + 1] - signs[units + 2]) / 8**0.5, {"method": "sdr"}
    if method == "jackknife":
        signs = np.eye(H)[stratum] * (2 * psu - 1)[:, None]
        return 1 + signs, {"method": "jackknife", "scale": 1}
    if method == "bootstrap":
        signs = rng.choice([-1, 1], (H, DRAW_COUNT))
    else:
        signs = hadamard(2 ** int(H).bit_length())[1:]
    signs = signs[stratum] * (2 * psu - 1)[:, None]
    if method.endswith("fay"):
        return 1 + (1 - FAY_RHO) * signs, {"method": "fay", "fay_rho": FAY_RHO}
    return 1 + signs, {"method": method}


def calibrate_weights(weights, cells):
    """Scale each column of weights to the same total in each cell: the cells have equal sizes."""
    totals = np.array([weights[cells == cell].sum(axis=0) for cell in range(cells.max() + 1)])
    return weights / totals[cells] * totals.mean()


def evaluate_intervals(result, truth, method):
    inference = result.infer(method)
    errors = (result.raw.coef - truth)[:, :2]
    bounds = inference.conf_int().to_numpy().reshape(len(TAUS), -1, 2)[:, :2] - truth[:, :2, None]
    outcomes = {}
    for (k, tau), (j, term) in product(enumerate(TAUS), enumerate(["intercept", "slope"])):
        lower, upper = bounds[k, j]
        outcomes["coverage", tau, term] = np.nan if np.isnan(lower) else 100 * (lower < 0 < upper)
        outcomes["length", tau, term] = upper - lower
        outcomes["error", tau, term] = errors[k, j]
    return outcomes


def draw_two_psus(shape, method, rng):
    """Draw 2 PSUs from each stratum, and half their rows. Return the rows, design and method."""
    rows = draw_psus(shape, 2, rng)
    is_sampled = rng.random(rows["y"].shape) < rows["probability"]
    rows = {name: values[is_sampled] for name, values in rows.items()}
    weights = shape[1] / 2 / rows["probability"]
    if method == "Rao-Wu":
        design = SurveyDesign(weights=weights, strata=rows["stratum"], psu=rows["psu"])
        return rows, design, Boot(n_boot=DRAW_COUNT, rng=rng, n_jobs=1)
    multipliers, arguments = create_replicates(method, rows["stratum"], rows["psu"], rng)
    weights = np.column_stack([weights, weights[:, None] * multipliers])
    if method.startswith("calibrated"):
        weights = calibrate_weights(weights, (8 * stats.norm.cdf(rows["z"])).astype(int))
    design = SurveyDesign(weights=weights[:, 0], replicate_weights=weights[:, 1:], **arguments)
    return rows, design, Boot(n_jobs=1)


def simulate_two_psus(method, subpopulation, rng):
    rows, design, inference_method = draw_two_psus(SHAPE, method, rng)
    result = fit_model(rows, subpopulation, survey=design)
    return evaluate_intervals(result, compute_truth(SHAPE, subpopulation), inference_method)


def simulate_jackknife(psu_size, se, rng):
    """Drop one PSU of a pair in each replicate. "unchecked" avoids the limit on the PSUs' size."""
    shape = (15, 60, 2 * psu_size)
    rows, design, method = draw_two_psus(shape, "jackknife", rng)
    design = replace(design, method="bootstrap") if se == "unchecked" else design
    result = fit_model(rows, "all", survey=design)
    return evaluate_intervals(result, compute_truth(shape, "all"), se if se == "ker" else method)


def simulate_large_fraction(psu_size, fraction, subpopulation, rng):
    """Draw a large ``fraction`` of the PSUs in each of 10 strata, with all their rows."""
    shape = (10, 20 if psu_size > 1 else 400, psu_size)
    rows = draw_psus(shape, round(fraction * shape[1]), rng)
    labels = {"strata": rows["stratum"].ravel(), "psu": rows["psu"].ravel()}
    result = fit_model(rows, subpopulation, survey=SurveyDesign(fpc=shape[1], **labels))
    method = Boot(n_boot=DRAW_COUNT, rng=rng, n_jobs=1)
    return evaluate_intervals(result, compute_truth(shape, subpopulation), method)


def simulate_weights_alone(subpopulation, rng):
    """Draw about 2,500 rows independently."""
    population = create_population(*SHAPE)
    is_sampled = rng.random(SHAPE) < population["probability"] / 30
    rows = {name: values[is_sampled] for name, values in population.items()}
    result = fit_model(rows, subpopulation, survey=SurveyDesign(weights=30 / rows["probability"]))
    method = Boot(n_boot=DRAW_COUNT, rng=rng, n_jobs=1)
    return evaluate_intervals(result, compute_truth(SHAPE, subpopulation), method)


def simulate_other_inference(method, rng):
    """Return whether each further test or interval, at the median, includes the truth."""
    rows, design, se = draw_two_psus(SHAPE, method, rng)
    truth, frame = compute_truth(SHAPE, "all"), pd.DataFrame({x: rows[x] for x in "xyz"})
    # A level without an effect, in about 5 rows of each of 3 PSUs.
    in_psus = (rows["stratum"] < 3) & (rows["psu"] == 0)
    is_rare = in_psus & (rng.random(len(frame)) < 0.125)
    frame["rare"] = 1.0 * is_rare
    frame.loc[is_rare, "y"] = truth[0, 0] + frame[["x", "z"]] @ truth[0, 1:]
    frame.loc[is_rare, "y"] += rng.normal(size=is_rare.sum())
    path = QuantReg.from_formula("y ~ x + z + rare", frame, survey=design).fit(TAUS, se=se)
    additive = AdditiveQuantReg.from_formula("y ~ s(x, k=8) + z", frame, survey=design).fit()
    band = path.conf_int(simultaneous=True).xs("x", level=1).to_numpy()
    lower, upper = additive.conf_int().loc["z"]
    rare_pvalue = path.pvalues[0.5].iloc[-1]
    joint = path[0.5].wald_test((np.eye(3, 4), truth[0]))
    return {
        "Wald test of 3 terms": joint.pvalue > 0.05,
        "equal slopes of z": path.test_equal_slopes("z").pvalue > 0.05,
        "band over taus": ((band[:, 0] < truth[:, 1]) & (truth[:, 1] < band[:, 1])).all(),
        "level in 3 PSUs": np.nan if np.isnan(rare_pvalue) else rare_pvalue > 0.05,
        "additive, slope of z": lower < truth[0, 2] < upper,
    }


def summarize_runs(runs):
    if not isinstance(runs.columns[0], tuple):
        return 100 * runs.astype(float).mean()
    runs.columns = pd.MultiIndex.from_tuples(runs.columns)
    lengths = runs["length"].mean() / (2 * runs["error"].abs().quantile(0.95))
    return pd.concat({"coverage": runs["coverage"].mean(), "length": lengths})


STUDIES = {
    "two-psus": (simulate_two_psus, list(product(METHODS, SUBPOPULATIONS))),
    "fraction": (simulate_large_fraction, list(product([1, 20], [0.5, 0.8], SUBPOPULATIONS[:2]))),
    "rows": (simulate_weights_alone, [("all",), ("a tenth",)]),
    "jackknife": (
        simulate_jackknife,
        [(5, "unchecked"), (20, "unchecked"), (20, "ker"), (160, "boot")],
    ),
    "other": (simulate_other_inference, [("Rao-Wu",), ("fay",)]),
}

if __name__ == "__main__":
    caption = "with the length relative to that of the fixed interval that covers 95%"
    main(__doc__, STUDIES, 1988, caption, 500, summarize_runs)
