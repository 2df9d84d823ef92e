"""The level and power of the marginal effect test: the tables of docs/validation.md.

Cases 1 to 6 are those of Wang, McKeague and Qian (2018). Every test uses 299 resamples.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from hiv_study import read_stanford_table
from joblib import Parallel, delayed

from qrci import errors, qmet

N, QUARTILES = 200, (0.25, 0.5, 0.75)


def draw_normal_predictors(rng, p):
    """Return p standard normal columns with pairwise correlation 0.5."""
    return (rng.normal(size=(N, p)) + rng.normal(size=(N, 1))) / np.sqrt(2)


def draw_case(number, p, rng):
    X, e = draw_normal_predictors(rng, p).clip(-2, 2), rng.normal(size=N)
    x = X[:, 0]
    y_case_3 = X[:, :10] @ np.repeat([0.25, -0.15], 5) + rng.standard_t(2, N)
    responses = [e, x / 3 + e, y_case_3, (1 + 0.45 * x) * e, x**2 / 3 + e, (x**2 + x) / 3 + e]
    return responses[number - 1], X


def draw_indicators(rng):
    X = rng.random((N, 100)) < np.linspace(0.02, 0.3, 100)
    return (1 + X[:, -1] + X[:, 0]) * rng.normal(size=N), X


def draw_genotypes(rng):
    return rng.normal(size=N), rng.binomial(2, rng.uniform(0.05, 0.5, 100), (N, 100))


def draw_skewed_predictors(rng):
    return rng.normal(size=N), np.exp(draw_normal_predictors(rng, 100))


def draw_unclipped_predictors(rng):
    return rng.standard_t(3, N), draw_normal_predictors(rng, 10)


def draw_tied_response(rng):
    return rng.poisson(3, N), draw_case(1, 100, rng)[1]


def draw_permuted_rows(y, X, rng):
    return rng.permutation(y)[: N - 10], X[rng.choice(len(y), N - 10, replace=False)]


def draw_hidden_predictor(effect, rng):
    """Draw data in which ``effect=-0.5`` makes the marginal slope of the second predictor 0."""
    X = draw_normal_predictors(rng, 100)
    return X[:, 0] + effect * X[:, 1] + (1 + 0.3 * X[:, 0].clip(-2, 2)) * rng.normal(size=N), X


def generate_level_cells(hiv_path):
    for p in (10, 100):
        for tau in (0.5, 0.75, QUARTILES):
            yield f"case 1, p = {p}", partial(draw_case, 1, p), tau, {}
    for tau in (0.5, 0.75):
        yield "case 1, p = 1000", partial(draw_case, 1, 1000), tau, {}
    yield "case 1, p = 100", partial(draw_case, 1, 100), 0.9, {}
    yield "case 4, p = 100", partial(draw_case, 4, 100), 0.5, {}
    yield "case 4, p = 100, score", partial(draw_case, 4, 100), 0.5, {"method": "score"}
    yield "heteroscedastic indicators", draw_indicators, 0.5, {}
    designs = {
        "genotypes": draw_genotypes,
        "lognormal predictors": draw_skewed_predictors,
        "normal predictors, t(3) errors": draw_unclipped_predictors,
        "Poisson response": draw_tied_response,
    }
    if hiv_path:
        y, X = read_stanford_table(hiv_path)
        designs["shuffled HIV data"] = partial(draw_permuted_rows, y.to_numpy(), X.to_numpy())
    for name, design in designs.items():
        for tau in (0.5, 0.75):
            yield name, design, tau, {}
    yield "given the only predictor", partial(draw_hidden_predictor, 0), 0.5, {"given": [0]}
    yield "case 1, p = 100, quadratic", partial(draw_case, 1, 100), 0.5, {"basis": 2}


def generate_power_cells():
    for p in (10, 100, 1000):
        for number, tau in ((2, 0.5), (2, 0.75), (3, 0.5), (3, 0.75), (4, 0.75), (6, 0.5)):
            for method in ("auto", "bonferroni", "cpb", "aov")[: 3 if p > N else 4]:
                yield (
                    f"case {number}, p = {p}",
                    partial(draw_case, number, p),
                    tau,
                    {"method": method},
                )
        for number in (2, 3, 4):
            yield f"case {number}, p = {p}", partial(draw_case, number, p), QUARTILES, {}
    for method in ("bonferroni", "cpb", "aov"):
        yield "case 1, p = 100", partial(draw_case, 1, 100), 0.5, {"method": method}
    for basis in (None, "quadratic", "spline"):
        yield "case 5, p = 100", partial(draw_case, 5, 100), 0.5, {"basis": basis}
    yield "hidden predictor", partial(draw_hidden_predictor, -0.5), 0.5, {"given": [0]}


def run_replication(design, tau, options, seed):
    rng = np.random.default_rng(seed)
    if options.get("method") not in ("aov", "bonferroni"):
        options = options | {"n_boot": 299}
    with warnings.catch_warnings(action="ignore", category=errors.InferenceWarning):
        test = qmet.marginal_test(*design(rng), tau, rng=rng, n_jobs=1, **options)
    return test.pvalue <= 0.05, test.method == "adaptive"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["level", "power"])
    parser.add_argument("--runs", type=int, help="by default, 2000 for level and 500 for power")
    parser.add_argument("--hiv", help="a Stanford table, which is permuted to give a null design")
    args = parser.parse_args()
    cells = generate_level_cells(args.hiv) if args.study == "level" else generate_power_cells()
    run_count = args.runs or (2000 if args.study == "level" else 500)
    print("design | tau | options | rejected % | Monte Carlo standard error | adaptive %")
    for name, design, tau, options in cells:
        jobs = (delayed(run_replication)(design, tau, options, [2018, i]) for i in range(run_count))
        rejected, adaptive = pd.DataFrame(Parallel(-1)(jobs)).mean()
        standard_error = np.sqrt(rejected * (1 - rejected) / run_count)
        percentages = (f"{100 * value:.1f}" for value in (rejected, standard_error, adaptive))
        print(name, tau, options, *percentages, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
