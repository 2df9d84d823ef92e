"""Benchmarks of the location-scale fit, compared with the exact panel fit and with R's sfn."""

from functools import partial

import numpy as np
import pandas as pd
from harness import print_timing, time_job, time_r_code

from qrci import LocationScaleQuantReg, QuantReg

COLUMNS = ["x", "z", "w"]
FACTORS = ["unit", "year", "region"]
# R gets a prebuilt sparse matrix of the columns and the units' dummies.
R_SETUP = """
suppressMessages(library(SparseM)); unit <- as.integer(X[, 5]); L <- max(unit)
A <- new("matrix.csr", ra = c(t(cbind(X[, 2:4], 1))), ja = as.integer(rbind(1, 2, 3, 3 + unit)),
         ia = as.integer(1 + 4 * 0:n), dimension = as.integer(c(n, 3 + L)))
"""


def _make_panel(n, is_balanced):
    """Return a panel of about ten rows a unit. An unbalanced one has shuffled rows."""
    rng = np.random.default_rng([25, n])
    unit = np.arange(n) // 10
    if not is_balanced:
        sizes = rng.lognormal(size=n // 10)
        unit = pd.factorize(rng.choice(n // 10, n, p=sizes / sizes.sum()))[0]
    frame = pd.DataFrame(rng.uniform(0, 3, (n, 3)), columns=COLUMNS)
    y = rng.normal(size=n)[unit] + frame.x + (1 + frame.x) * rng.normal(size=n)
    return frame.assign(y=y, unit=unit, year=np.arange(n) % 10, region=rng.integers(50, size=n))


def _create_constructors(model_class, frame, factors):
    formula = f"y ~ {' + '.join(COLUMNS)} | {' + '.join(factors)}"
    arrays = frame.y.to_numpy(), frame[COLUMNS].to_numpy()
    return {
        "formula": partial(model_class.from_formula, formula, frame),
        "arrays": partial(model_class, *arrays, absorb=frame[factors]),
    }


def _time_fit(create_model, tau):
    return time_job(lambda: create_model().fit(tau), 0.2)


def benchmark_location_scale(sizes=(1000, 30_000, 1_000_000)):
    """The default fit at one tau, beside 19 taus, the exact fit at one tau and sfn's."""
    for n in sizes:
        for factor_count, is_balanced in ((1, True), (2, False), (3, False)):
            frame, factors = _make_panel(n, is_balanced), FACTORS[:factor_count]
            peers = {}
            if factor_count == 1:
                X = np.column_stack([np.ones(n), frame[COLUMNS], frame.unit + 1])
                code = "rq.fit.sfn(A, y, 0.9)"
                peers["sfn"] = time_r_code(code, frame.y, X, setup=R_SETUP, timeout=30)
            exact = _create_constructors(QuantReg, frame, factors)
            for name, create in _create_constructors(LocationScaleQuantReg, frame, factors).items():
                if name == "arrays" and n > 100_000:
                    continue
                peers["QuantReg"] = _time_fit(exact[name], 0.9)
                peers["19 taus"] = _time_fit(create, np.arange(1, 20) / 20)
                label = f"{n:,} rows, {factor_count} factors, {name}"
                print_timing(label, _time_fit(create, 0.9), **peers)
