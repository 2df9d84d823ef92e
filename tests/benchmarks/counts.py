"""Benchmarks of count models, compared with a loop over R's quantreg on as many jitters."""

from functools import partial

import numpy as np
from harness import (
    find_fastest_r_method,
    get_exact_r_methods,
    make_data,
    print_timing,
    time_job,
    to_formula_data,
)

from qrci import CountQuantReg

JITTER_COUNT, COLUMN_COUNT = 50, 6
# R's loop is timed on this many jitters, and scaled.
R_JITTER_COUNT = 5


def _make_counts(n, mean):
    """Return negative binomial counts, and X with an intercept column."""
    rng, X = np.random.default_rng([24, n]), make_data(n, COLUMN_COUNT)[1]
    means = mean * np.exp(X[:, 1:] @ np.linspace(-0.3, 0.3, COLUMN_COUNT - 1))
    return rng.poisson(means * rng.gamma(2, 0.5, n)), X


def _fit_counts(create_model, tau):
    return create_model().fit(tau)


def _create_jobs(y, X, tau):
    frame, formula = to_formula_data(y, X)
    constructors = {
        "formula": partial(CountQuantReg.from_formula, formula, frame),
        "arrays": partial(CountQuantReg, y, X),
    }
    return {name: partial(_fit_counts, create, tau) for name, create in constructors.items()}


def benchmark_counts(sizes=(2000, 100_000)):
    """The default fit of 50 jitters. R is given the design matrix, and does not parse a formula."""
    for n in sizes:
        for mean, tau in [(3, 0.5), (1, 0.9), (30, 0.5)]:
            y, X = _make_counts(n, mean)
            response = f"log(pmax(y + runif(n) - {tau}, 1e-5))"
            code = f"for (j in 1:{R_JITTER_COUNT}) rq.fit(X, {response}, {tau}, method = 'METHOD')"
            methods = dict.fromkeys([*["br"] * (n <= 2000), *get_exact_r_methods(n)])
            method, seconds = find_fastest_r_method(code, methods, y, X)
            peer_times = {method: seconds * JITTER_COUNT / R_JITTER_COUNT}
            for name, job in _create_jobs(y, X, tau).items():
                label = f"{n:,} rows, mean {mean}, tau {tau}, {name}"
                print_timing(label, time_job(job), **peer_times)


def benchmark_count_scaling(sizes=(10_000, 100_000, 1_000_000)):
    """The fit at the median, and a bootstrap draw on one thread."""
    for n in sizes:
        job, draw_count = _create_jobs(*_make_counts(n, 3), 0.5)["arrays"], 32
        print_timing(f"{n:,} rows, fit", time_job(job))
        bootstrap = partial(job().infer, n_boot=draw_count, n_jobs=1)
        print_timing(f"{n:,} rows, each draw", time_job(bootstrap) / draw_count)
